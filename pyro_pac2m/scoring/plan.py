"""All that is known of one batch before it is scored, as frozen data, and its points' layout."""

import enum
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from pyro_pac2m.points.description import Description, Names
from pyro_pac2m.points.enumeration import sum_out
from pyro_pac2m.points.roles import Layout, Role, Selection, assign_roles
from pyro_pac2m.points.sites import Kind, Site, aligned


class Located(NamedTuple):
    """Where the points lie in the data. The tensors are on the CPU."""

    #: For each point, whether it is not masked.
    is_counted: Tensor
    #: For each point, the first and the last row whose values it observes, or -1 for none.
    first_row: Tensor
    last_row: Tensor

    @property
    def num_points(self) -> int:
        """The number of points that are not masked."""
        return int(self.is_counted.sum())

    @property
    def rows(self) -> tuple[Tensor, Tensor] | None:
        """The first and last rows of the points that are not masked. None if one has no row."""
        first, last = self.first_row[self.is_counted], self.last_row[self.is_counted]
        return (first, last) if bool((last >= 0).all()) else None


class Measure(enum.Enum):
    """What a site's log-prob is the logarithm of. Scores of different kinds cannot be compared."""

    PROBABILITY = enum.auto()
    DENSITY = enum.auto()
    #: A continuous distribution that is inflated at zero.
    DENSITY_BUT_AT_ZERO = enum.auto()
    #: The distribution does not say.
    UNKNOWN = enum.auto()


class NewGroups(NamedTuple):
    """The slices of a latent that come from its prior, while the others keep the guide's values."""

    #: Counted from the right.
    dim: int
    positions: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """How to run a guide and its model on one batch, and what their sites are.

    The defaults are those of the run that is recorded to make the plan.
    """

    # How to run the guide and the model.

    #: The plates that lose their ``subsample_size``. None means all.
    whole_plates: Names | None = None
    may_enumerate: bool = True
    #: Latents whose values in the guide are not used, or for ``new_groups`` only in part.
    from_prior: Names = frozenset()
    new_groups: Mapping[str, NewGroups] = field(default_factory=dict)
    #: Whether the guide's densities count, as they do in an importance weight.
    weighs_guide: bool = True
    #: If set, the guide is stopped once it has drawn these.
    stop_after: Names | None = None
    #: The observed sites for which to draw replicates. None means all that can be drawn.
    replicated: Names | None = None
    #: The latents, of guide and model, that all batches share.
    shared: Names = frozenset()
    #: Whether the model or the guide takes derivatives itself.
    needs_autograd: bool = True
    #: How many draws may run at once.
    largest_chunk: int = 1

    # What the sites are.

    #: Which latents each site reads.
    description: Description = Description()
    #: The data sites, and those among them that were given no values.
    data: Names = frozenset()
    outcomes: Names = frozenset()
    #: The sites that the guide has drawn.
    guided: Names = frozenset()
    #: The latents that belong to one point, and those that the model marks for enumeration.
    local: Names = frozenset()
    enumerated: Names = frozenset()
    #: The guide's other latents that belong to the training rows, such as the steps of a walk.
    of_rows: Names = frozenset()
    #: The data sites that have a scale for each cell.
    weighted: Names = frozenset()
    #: The data sites whose observed values are computed from latents or parameters.
    residuals: Names = frozenset()
    #: The data sites whose observed values do not come from the arguments, as under
    #: ``poutine.condition``. Constants, such as the zero of a soft constraint, do not count.
    observed_elsewhere: Names = frozenset()
    #: The name under which each data site's errors are reported. A loop over rows gives one name.
    pooled: Mapping[str, str] = field(default_factory=dict)
    #: For a site under ``obs_mask``, the data site that Pyro makes of it.
    observed_parts: Mapping[str, str] = field(default_factory=dict)
    #: The sites that one statement makes for many points in turn, be they given values or not.
    steps: Names = frozenset()
    #: For each site of the model, its distribution's family, such as "Poisson", and its support.
    families: Mapping[str, str] = field(default_factory=dict)
    supports: Mapping[str, object] = field(default_factory=dict)
    #: For each data site, whether it has a density or probabilities.
    measures: Mapping[str, Measure] = field(default_factory=dict)
    #: For each site of the model, the latents that its value or its density reads.
    reads: Mapping[str, Names] = field(default_factory=dict)
    #: The tensors of the parameters that the guide and the model read, by name.
    parameters: Mapping[str, Tensor] = field(default_factory=dict)
    #: What the user asked to take from the prior, and this model lacks.
    unknown_names: Names = frozenset()

    # What follows the rows.

    num_rows: int = 0
    #: By site and by "log_prob" or a key of its extras: the dim of the rows, from the right.
    row_dims: Mapping[tuple[str, str], int] = field(default_factory=dict)
    #: The deterministic sites that sum over the rows, or pair them with each other.
    of_all_rows: Names = frozenset()
    #: Whether more rows give more sites, as in a loop over time.
    has_site_for_each_row: bool = False
    #: A latent that ties the rows together although it is no parameter, such as a random walk.
    dependence: str | None = None
    #: Only if the request ``locates``.
    located: Located | None = None
    #: What the user must be warned of.
    warnings: tuple[str, ...] = ()


def scored_layout(
    sites: list[Site],
    count: int,
    description: Description,
    selection: Selection,
    weighted: Collection[str] = (),
) -> Layout:
    """Place the sites of ``count`` particles among the points, as a score counts them.

    Regularisers are no part of a score, and nor are scales.

    :param description: Which latents each site reads.
    :param selection: Which sites and plates count as data.
    :param weighted: The sites that keep their scale, but for the part that subsampling adds.
    """

    def unscaled(site: Site) -> Site:
        ratio = math.prod(plate.ratio for plate in site.plates)
        plates = site.plates if ratio == 1 else tuple(replace(p, ratio=1.0) for p in site.plates)
        scale = site.scale / ratio if site.name in weighted else 1.0
        return replace(site, scale=scale, plates=plates)

    summed = sum_out(aligned(list(map(unscaled, sites))), count)
    layout = assign_roles(summed, description, selection)
    for placement in layout.placements:
        site = placement.site
        is_counted = placement.role is Role.DATA or site.kind is Kind.LATENT
        if not (is_counted or site.in_guide or site.summed_sites):
            placement.group = None
    return layout
