"""What the parameters stand for, and the parameters as one vector."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoContinuous, AutoDelta, AutoGuide, init_to_median
from pyro.infer.autoguide.effect import AutoMessenger
from torch import Tensor, nn
from torch.distributions import Normal, TransformedDistribution, constraints, transform_to

from pyro_pac2m._runtime.autograd import leaves_of
from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.invalid import without_validation
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m._runtime.sandbox import Quiet
from pyro_pac2m.guides.ensemble import AutoEnsemble
from pyro_pac2m.points.distributions import core
from pyro_pac2m.points.program import Call
from pyro_pac2m.training.stores import buffers_of

_SOFTPLUS = type(dist.constraints.softplus_positive)
_ONE_SIDED = (constraints.greater_than, constraints.greater_than_eq, constraints.less_than)


class GuideParts(NamedTuple):
    """The guide's parameters, by what they do."""

    locations: set[Tensor]
    #: All that set a spread. Those of the next two fields are among them.
    spreads: set[Tensor]
    #: Each scale of a normal, with its location.
    scales: dict[Tensor, Tensor]
    #: An autoguide's other parameters: correlations, flows, a mixture's components.
    shapes: set[Tensor]
    #: Each matrix that correlates the latents, with the scale that multiplies its rows.
    correlations: dict[Tensor, Tensor]
    #: Those of them that are whole Cholesky factors.
    factors: set[Tensor]
    #: The locations that began at the median of a few draws from the prior.
    drawn: set[Tensor]
    #: The locations of an ensemble.
    members: set[Tensor]


def guide_parts(call: Call, params: Iterable[Tensor]) -> GuideParts:
    """The parts among ``params``. Autoguides name theirs, and one run shows any other guide's."""
    parts, guide = GuideParts(set(), set(), {}, set(), {}, set(), set(), set()), call.guide
    inner, unknown = poutine.unwrap(guide), set(params)
    for module in inner.modules() if isinstance(inner, nn.Module) else ():
        if isinstance(module, AutoGuide | AutoMessenger):
            _read_autoguide(module, parts, unknown)
    parts.shapes.difference_update(parts.locations, parts.scales)
    parts.spreads.update(parts.shapes, parts.scales)
    unknown -= parts.locations | parts.spreads
    if unknown and guide is not None:
        trace = poutine.trace(guide).get_trace(*call.args, **call.kwargs)
        for _, site in trace.iter_stochastic_nodes():
            _read_site(site["fn"], parts, unknown)
        parts.locations.difference_update(parts.spreads)
    return parts


def _read_autoguide(guide: Any, parts: GuideParts, trained: set[Tensor]) -> None:
    own = {name: param for name, param in guide.named_parameters() if param in trained}
    init = getattr(guide, "init_loc_fn", None)
    if isinstance(guide, AutoContinuous):  # which keeps it only in the handler around its model
        with suppress(AttributeError, TypeError):  # a pickle has lost its model
            init = guide.model.args[0].init_fn
    parts.shapes.update(own.values())
    parts.members.update(own.values() if isinstance(guide, AutoEnsemble) else ())
    for name, param in own.items():
        head, _, site = name.partition(".")
        scale = own.get(f"scales.{site}" if head == "locs" else "scale_unconstrained")
        if head in ("loc", "locs") or isinstance(guide, AutoDelta | AutoEnsemble):
            parts.locations.add(param)
            parts.drawn.update([param] if init is init_to_median else ())
            if scale is not None and scale.shape == param.shape:
                parts.scales[scale] = param
        elif head in ("scale_tril_unconstrained", "cov_factor") and scale is not None:
            parts.correlations[param] = scale
            parts.factors.update(() if head == "cov_factor" else [param])


def _read_site(fn: Any, parts: GuideParts, unknown: set[Tensor]) -> None:
    while isinstance(fn := core(fn), TransformedDistribution):
        fn = fn.base_dist
    found: dict[bool, set[Tensor]] = {True: set(), False: set()}
    for name, value in vars(fn).items():
        if isinstance(value, Tensor) and value.requires_grad:
            is_location = name == "loc" or isinstance(fn, dist.Delta)
            found[is_location] |= unknown.intersection(leaves_of([value.clone()]))
    parts.locations.update(found[True])
    parts.spreads.update(found[False])
    if isinstance(fn, Normal) and len(found[True]) == len(found[False]) == 1:
        (location,), (scale,) = found.values()
        if location.shape == scale.shape and _constraints().get(scale) is constraints.positive:
            parts.scales[scale] = location


def _constraints() -> dict[Tensor, Any]:
    state = pyro.get_param_store().get_state()
    return {param: state["constraints"][name] for name, param in state["params"].items()}


class Coordinates:
    """Parameters as one vector, in which a value with one bound is the log of its distance from it.

    The vector is in double precision on the CPU, unless it is a large network's.
    """

    def __init__(self, params: Iterable[Tensor]) -> None:
        self.params = list(dict.fromkeys(params))
        self._sizes, known = [param.numel() for param in self.params], _constraints()
        self._softplus = {
            p: transform_to(known[p]) for p in self.params if isinstance(known.get(p), _SOFTPLUS)
        }
        self._like = torch.empty(0, dtype=torch.double, device="cpu")
        if sum(self._sizes) > 10_000:
            largest = max(self.params, key=Tensor.numel)
            self._like = largest.new_empty(0, dtype=torch.promote_types(largest.dtype, torch.float))
        one_sided = {p for p in self.params if isinstance(known.get(p), _ONE_SIDED)}
        self.is_log = self.mask(one_sided | self._softplus.keys())
        #: The coordinates whose gradient is taken for zero, if any.
        self.is_held: Tensor | None = None

    def read(self) -> Tensor:
        """Where the parameters are."""
        maps = self._softplus
        return self.joined([maps[p](p.detach()).log() if p in maps else p for p in self.params])

    def write(self, point: Tensor) -> None:
        """Move the parameters there."""
        for param, part in self.split(point).items():
            transform = self._softplus.get(param)
            param.data.copy_(part if transform is None else transform.inv(part.exp()))
        torch.clear_autocast_cache()  # or autocast would go on using the old values

    def gradient(self, by_param: Iterable[Tensor]) -> Tensor:
        """The gradient in these coordinates, from that of each parameter."""
        parts = dict(zip(self.params, by_param, strict=True))
        for param, transform in self._softplus.items():
            per_log = transform(param.detach()) / param.detach().sigmoid()
            parts[param] = parts[param] * per_log.nan_to_num(1.0, 1.0)
        found = self.joined(parts.values())
        return found if self.is_held is None else found.masked_fill_(self.is_held, 0.0)

    def mask(self, chosen: Container[Tensor]) -> Tensor:
        """Which coordinates belong to the ``chosen`` parameters."""
        return self.joined(torch.full_like(p, p in chosen) for p in self.params).bool()

    def joined(self, parts: Iterable[Tensor]) -> Tensor:
        """One vector, from a tensor for each parameter."""
        flat = (part.detach().to_dense().to(self._like.device).flatten() for part in parts)
        return torch.cat([self._like, *(part.to(self._like.dtype) for part in flat)])

    def split(self, vector: Tensor) -> dict[Tensor, Tensor]:
        """The reverse of :meth:`joined`, as views."""
        pairs = zip(self.params, vector.split(self._sizes), strict=True)
        return {param: part.view(param.shape) for param, part in pairs}


class Snapshot:
    """The values of some tensors."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = list(tensors)
        self._values = [tensor.detach().clone() for tensor in self.tensors]

    def restore(self) -> None:
        """Give them those values again."""
        for tensor, value in zip(self.tensors, self._values, strict=True):
            tensor.data.copy_(value)
        torch.clear_autocast_cache()


@contextmanager
def exploring(call: Call, params: Iterable[Tensor]) -> Iterator[None]:
    """For quiet runs at other values, which leave parameters, buffers and torch's stream alone."""
    before = Snapshot([*params, *buffers_of(call)])
    try:
        # Out of bounds, a NaN is cheap. An error would make the engines check themselves anew.
        with Restoring(), Quiet(), Seeded(0, only_torch=True), torch.enable_grad():
            with without_validation():
                yield
    finally:
        before.restore()
