"""What the analysis of a model has found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pyro_pac2m.points.call import Call
from pyro_pac2m.points.sites import Site

#: Names of sites.
Names = frozenset[str]


@dataclass(frozen=True)
class Description:
    """Which sites read which latents, and which read the data."""

    #: For each site, keyed by (in_guide, name): the other latents that its density reads.
    parents: Mapping[tuple[bool, str], Names] = field(default_factory=dict)
    #: The latents that are read across the cells of one of their plates, with that plate's name.
    mixed: Mapping[str, str] = field(default_factory=dict)
    #: The guide's latents that are computed from the model's inputs or observations, each with
    #: the observed sites whose values it reads.
    amortised: Mapping[str, Names] = field(default_factory=dict)
    #: The model's sites whose densities read its arguments.
    reads_arguments: Names = frozenset()
    #: The latents whose values the user's own Python code reads, as in an ``if``.
    steering: Names = frozenset()
    #: The arguments that hold indices, if ``mixed`` depends on their values.
    indices: list[Any] | None = None

    def of(self, site: Site) -> Names:
        """The latents that the site's density reads. A sum also reads the sites it replaces."""
        if site.summed_sites:
            return frozenset(site.summed_sites).union(
                *(self.parents.get((False, name), ()) for name in site.summed_sites)
            )
        return self.parents.get((site.in_guide, site.name), frozenset())

    def fits(self, call: Call) -> bool:
        """Whether it holds for this call, which it does unless it rests on other indices."""
        return self.indices is None or self.indices == indices_in(call)


def indices_in(call: Call) -> list[Any]:
    """The values of the arguments that can pick cells."""
    return [tensor.tolist() for tensor in call.tensors() if not tensor.is_floating_point()]
