"""Which sites read which latents, and which guide sites read the data.

``pyro.ops.provenance`` answers the same question with a tensor subclass, which would stay behind
in any object that the model writes to. A torch function mode leaves the tensors as they are.
"""

from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pyro_pac2m._internals.dispatch import base_of, without_function_modes
from pyro_pac2m.messages import calling_module
from pyro_pac2m.structure.description import Description
from pyro_pac2m.structure.program import Call
from pyro_pac2m.structure.sites import Kind, Site
from pyro_pac2m.structure.tape import Tape
from pyro_pac2m.tensors import READS_VALUES, tensors_in

#: Names of latents, and ids of the tensors that existed before the run.
Tags = frozenset[str | int]
#: The tag of indices that are drawn outside any sample site.
RANDOM_INDEX = -1

_READS_ONLY_SHAPES = {"new", "new_zeros", "new_ones", "new_empty", "new_full"} | {
    f"{stem}_like" for stem in ("zeros", "ones", "empty", "full", "rand", "randn")
}
# Of these, the other tensor lends only its shape, dtype or device.
_READ_ARGUMENTS = {
    **dict.fromkeys(["expand_as", "view_as", "reshape_as", "type_as", "to"], slice(1)),
    "new_tensor": slice(1, None),
}


class Provenance(TorchFunctionMode):
    """Follows one plain run. Enter it with its ``messenger``, then call :meth:`describe`."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        #: The latents whose values the user's own code reads in Python, and those read as numbers.
        self.steering: set[Any] = set()
        self.read_as_numbers: set[Any] = set()
        self._tags = WeakIdKeyDictionary()
        self._roots: list[Tensor] = []  # kept alive, so that their ids stay their own
        self._sources: dict[str, Tags] = {}
        self.messenger = _TagLatents(self, tape)

    def tags(self, value: Any) -> Tags:
        """All that the tensors in ``value`` were computed from."""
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
        if func in READS_VALUES and not calling_module().startswith(("torch.", "pyro.")):
            self.steering |= self.tags(args[0])
            if func is not Tensor.__bool__:
                self.read_as_numbers |= self.tags(args[0])
        elif name == "broadcast_tensors":
            for output, source in zip(outputs, tensors_in(args), strict=True):
                self._tags[output] = self.tags(source)
        elif outputs:
            read = args[_READ_ARGUMENTS[name]] if name in _READ_ARGUMENTS else [args, kwargs]
            tags = frozenset() if name in _READS_ONLY_SHAPES else self.tags(read)
            if func in (torch.randint, torch.randperm, torch.multinomial):
                tags |= {RANDOM_INDEX}
            for output in outputs:
                self._tags[output], base = tags, base_of(output)
                if base is not None and args and output is args[0]:  # wrote to a view
                    self._tags[base] = tags | self.tags(base)
        return result

    def restart(self, value: Any, latent: str | None) -> None:
        """Forget where a site's value came from: it is that latent, or a plate's indices."""
        if latent is not None:
            self._sources.setdefault(latent, self.tags(value))
        for tensor in tensors_in(value):
            self._tags[tensor] = frozenset([] if latent is None else [latent])

    def describe(self, sites: list[Site], call: Call) -> Description:
        """What the run that gave these sites has shown."""
        in_model = {site.name for site in sites if not site.in_guide}
        observed = {s.name: _roots(self.tags(s.value)) for s in sites if s.value is not None}
        inputs = [tensor for tensor in call.tensors() if tensor.is_floating_point()]
        data = _roots(self.tags(inputs)).union(*observed.values())
        parents, amortised, roots_read = {}, {}, dict[str, Tags]()
        for site in sites:
            tags = self.tags(site.log_prob)
            is_draw = site.in_guide and site.kind is Kind.LATENT
            if is_draw:
                tags |= self._sources.get(site.name, frozenset())
            read = parents[site.in_guide, site.name] = _latents(tags) - {site.name}
            if is_draw:
                # An auxiliary site is a step in drawing the latent that follows it.
                roots = _roots(tags).union(*(roots_read.get(p, ()) for p in read - in_model))
                roots_read[site.name] = roots
                if roots & data:
                    amortised[site.name] = frozenset(n for n in observed if observed[n] & roots)
        arguments = _roots(self.tags([t for t in call.tensors() if t.dtype is not torch.bool]))
        readers = (s.name for s in sites if not s.in_guide and self.tags(s.log_prob) & arguments)
        return Description(parents, {}, amortised, frozenset(readers), _latents(self.steering))


def _roots(tags: Tags) -> Tags:
    return frozenset(tag for tag in tags if isinstance(tag, int) and tag != RANDOM_INDEX)


def _latents(tags: Any) -> frozenset[str]:
    return frozenset(tag for tag in tags if isinstance(tag, str))


class _TagLatents(Messenger):
    def __init__(self, provenance: Provenance, tape: Tape) -> None:
        super().__init__()
        self._provenance, self._tape = provenance, tape

    def _pyro_post_sample(self, msg: Any) -> None:
        with without_function_modes():
            if site_is_subsample(msg):
                self._provenance.restart(msg["value"], None)
            elif not msg["is_observed"] and isinstance(msg["value"], Tensor):
                self._provenance.restart(msg["value"], msg["name"])
                self._tape.follow(msg["name"], msg["value"])
