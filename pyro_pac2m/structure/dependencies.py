"""Which sites read which latents, and which guide sites read the data.

``pyro.ops.provenance`` answers the same question with a tensor subclass, which would stay behind
in any object that the model writes to. A torch function mode leaves the tensors as they are.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pyro_pac2m.structure.sites import Kind, Site

#: Names of latents, and ids of the tensors that existed before the run.
Tags = frozenset[str | int]

_READS_ONLY_SHAPES = {"new", "new_zeros", "new_ones", "new_empty", "new_full"} | {
    f"{stem}_like" for stem in ("zeros", "ones", "empty", "full", "rand", "randn")
}
# Of these, the other tensor lends only its shape, dtype or device.
_READ_ARGUMENTS = {
    **dict.fromkeys(["expand_as", "view_as", "reshape_as", "type_as", "to"], slice(1)),
    "new_tensor": slice(1, None),
}


@dataclass
class Dependencies:
    #: For each site, keyed by (in_guide, name): the other latents that its density reads.
    parents: dict[tuple[bool, str], frozenset[str]] = field(default_factory=dict)
    #: The latents that are read across the cells of their own plate.
    mixed: set[str] = field(default_factory=set)
    #: The guide's latents that are computed from the model's inputs or observations.
    amortised: set[str] = field(default_factory=set)
    #: For each of those, the observed sites whose values it reads.
    reads: dict[str, set[str]] = field(default_factory=dict)

    def of(self, site: Site) -> frozenset[str]:
        if site.members:
            return frozenset(site.members).union(
                *(self.parents.get((False, name), ()) for name in site.members)
            )
        return self.parents.get((site.in_guide, site.name), frozenset())


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


class Provenance(TorchFunctionMode):
    """Follows one plain run. Enter it with its ``messenger``, then call :meth:`record`."""

    def __init__(self) -> None:
        super().__init__()
        self._tags = WeakIdKeyDictionary()
        self._roots: list[Tensor] = []  # kept alive, so that their ids stay their own
        self._sources: dict[str, Tags] = {}
        self.messenger = _TagLatents(self)

    def tags(self, value: Any) -> Tags:
        found: Tags = frozenset()
        for tensor in tensors_in(value):
            if tensor not in self._tags:
                self._roots.append(tensor)
                self._tags[tensor] = frozenset(() if tensor.requires_grad else [id(tensor)])
            found |= self._tags[tensor]
        return found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        result = func(*args, **(kwargs or {}))
        written = args[0] if name == "__setitem__" else result
        outputs = list(tensors_in(written))
        if name == "broadcast_tensors":
            for output, source in zip(outputs, tensors_in(args), strict=True):
                self._tags[output] = self.tags(source)
        elif outputs:
            read = args[_READ_ARGUMENTS[name]] if name in _READ_ARGUMENTS else [args, kwargs]
            tags = frozenset() if name in _READS_ONLY_SHAPES else self.tags(read)
            for output in outputs:
                self._tags[output] = tags
                if output._base is not None and args and output is args[0]:  # wrote to a view
                    self._tags[output._base] = tags | self.tags(output._base)
        return result

    def tag_latent(self, name: str, value: Any) -> None:
        self._sources.setdefault(name, self.tags(value))
        self.retag(value, frozenset([name]))

    def retag(self, value: Any, tags: Tags) -> None:
        for tensor in tensors_in(value):
            self._tags[tensor] = tags

    def record(self, sites: Iterable[Site], arguments: Any, into: Dependencies) -> None:
        sites = list(sites)
        in_model = {site.name for site in sites if not site.in_guide}
        observed = {s.name: _roots(self.tags(s.value)) for s in sites if s.value is not None}
        inputs = [tensor for tensor in tensors_in(arguments) if tensor.is_floating_point()]
        data = _roots(self.tags(inputs)).union(*observed.values())
        roots_read: dict[str, Tags] = {}
        for site in sites:
            tags = self.tags(site.log_prob)
            is_draw = site.in_guide and site.kind is Kind.LATENT
            if is_draw:
                tags |= self._sources.get(site.name, frozenset())
            parents = frozenset(t for t in tags if isinstance(t, str) and t != site.name)
            key = (site.in_guide, site.name)
            into.parents[key] = parents | into.parents.get(key, frozenset())
            if is_draw:
                # An auxiliary site is a step in drawing the latent that follows it.
                roots = _roots(tags).union(*(roots_read.get(p, ()) for p in parents - in_model))
                roots_read[site.name] = roots
                if roots & data:
                    into.amortised.add(site.name)
                    into.reads[site.name] = {name for name in observed if observed[name] & roots}


def _roots(tags: Tags) -> Tags:
    return frozenset(tag for tag in tags if isinstance(tag, int))


class _TagLatents(Messenger):
    def __init__(self, provenance: Provenance) -> None:
        super().__init__()
        self._provenance = provenance

    def _pyro_post_sample(self, msg: Any) -> None:
        with torch._C.DisableTorchFunction():
            if site_is_subsample(msg):
                self._provenance.retag(msg["value"], frozenset())
            elif not msg["is_observed"]:
                self._provenance.tag_latent(msg["name"], msg["value"])
