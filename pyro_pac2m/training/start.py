"""Brings the parameters near the ELBO's optimum, whatever the units of the data.

With its noise frozen the ELBO is an ordinary function, which L-BFGS can descend. See Giordano,
Ingram and Broderick (2024), *Black Box Variational Inference with a Deterministic Objective*.
"""

import math
from contextlib import closing, suppress
from itertools import islice
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import init_to_median
from torch import Tensor

from pyro_pac2m._runtime.autograd import quiet_gradients
from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.random_state import OtherState, Seeded, TorchState
from pyro_pac2m._runtime.sandbox import Quiet
from pyro_pac2m._runtime.tensors import map_tensors
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.losses import PointwiseLoss
from pyro_pac2m.points.minibatch import SeededBatches
from pyro_pac2m.points.program import Call, Program, params_in
from pyro_pac2m.training.convergence import elbo_step
from pyro_pac2m.training.coordinates import Coordinates, GuideParts, measured_units
from pyro_pac2m.training.stores import buffers_of

#: With more numbers than these, in all or outside an autoguide, a fit is left to Adam.
MAX_NUMBERS, MAX_OTHER_NUMBERS = 5000, 100
MAX_EVALUATIONS, MAX_BATCHES = 2000, 32
_ITERATIONS = 40
# A round that gains less than this, in nats, is the last.
_GAIN = 0.05
_TINY, _MAX_LOG_MOVE, _WALL = 1e-4, 8.0, 100.0
# The first scale of Pyro's autoguides, and of the low-rank one.
_DEFAULT_SCALES = (0.1, 0.1 * math.sqrt(0.5))
# The draws must outnumber the latents several times, or correlations would be fitted to them.
_DRAWS, _DRAWS_PER_LATENT, _MAX_DRAWS, _MAX_DENSITIES = 16, 4, 512, 1e7


class Start(NamedTuple):
    """Where Adam begins. Parameters go by name, so that another copy of the guide can use it."""

    values: dict[str, Tensor]
    #: For each element, the move that changes the ELBO by about half a nat at its optimum.
    units: dict[str, Tensor]
    #: The points' total weight, or NaN if the ELBO cannot be computed.
    num_points: float
    #: Whether L-BFGS has served.
    is_near: bool


def initialised(call: Call, loss: Any) -> dict[str, Tensor]:
    """The trainable parameters by name, after one run, whose numbers may well overflow."""
    model, guide, args, kwargs = call
    with poutine.trace(param_only=True) as traced, Quiet(), pyro.validation_enabled(False):
        if isinstance(loss, PointwiseLoss):  # without choosing an engine on such numbers
            Program(declared_nesting=loss.max_plate_nesting).run_until_known(call)
        else:
            getattr(loss, "loss", loss)(model, guide, *args, **kwargs)
    return {name: p for name, p in params_in(traced.trace).items() if p.requires_grad}


def find_start(call: Call, params: dict[str, Tensor], data: Batches, tick: Any) -> Start:
    """The start for ``params``, which end as they were. ``call`` is the first batch of ``data``.

    :param tick: Called at each evaluation of the ELBO.
    """
    saved = [(tensor, tensor.detach().clone()) for tensor in (*params.values(), *buffers_of(call))]
    try:
        # Out of bounds, a NaN is cheap. An error would make the engines check themselves anew.
        with Restoring(), Quiet(), Seeded(0), torch.enable_grad(), pyro.validation_enabled(False):
            return _search(call, params, data, tick)
    finally:
        for tensor, value in saved:
            tensor.data.copy_(value)
        torch.clear_autocast_cache()


def _search(call: Call, params: dict[str, Tensor], data: Batches, tick: Any) -> Start:
    parts = GuideParts(call.guide)
    free = {name: param for name, param in params.items() if param not in parts.shapes}
    if not free:
        return Start({}, {}, math.nan, False)
    calls, is_whole = [call], data.single is not None
    has_few_batches = (data.num_batches or math.inf) <= MAX_BATCHES
    if not is_whole and has_few_batches and _count(free.values()) <= MAX_OTHER_NUMBERS:
        with closing(data.forever(0)) as stream:  # a source may reuse its tensors
            epoch = [map_tensors(torch.clone, b) for b in islice(stream, data.num_batches)]
        calls, is_whole = [Call(call.model, call.guide, *batch) for batch in epoch], True
    elbo = _FrozenElbo(calls, free, parts, _DRAWS, tick)
    space, first = elbo.space, _first_point(elbo)
    if elbo(first) is None:
        return Start({}, {}, math.nan, False)  # the first step will say what is wrong
    units = elbo.units_at(first)
    others = {*space.params} - {*parts.locations, *parts.scales}
    is_small = _count(space.params) <= MAX_NUMBERS and _count(others) <= MAX_OTHER_NUMBERS
    found = _descend(elbo, first, units) if is_small and is_whole and elbo.is_smooth else None
    if found is None or (others and not elbo.holds_afresh(found[0])):
        widened = _widened(elbo, first, units.clamp(max=_DEFAULT_SCALES[0]))
        return elbo.start_at(widened.where(first == math.log(_TINY), first), units, False)

    point, units = found
    # The members of an ensemble have all found the same optimum.
    point = point + space.mask(parts.members) * units * torch.randn_like(point)
    start = elbo.start_at(point, units, True)
    draws = _DRAWS_PER_LATENT * max(_DRAWS, _count(parts.locations))
    if parts.correlations and draws <= min(_MAX_DRAWS, _MAX_DENSITIES / max(1, elbo.num_points)):
        free |= {name: param for name, param in params.items() if param in parts.correlations}
        elbo = _FrozenElbo(calls, free, parts, draws, tick)
        point = elbo.space.read()
        point, units = _descend(elbo, point, elbo.units_at(point))
        return elbo.start_at(point, units, True) if elbo.holds_afresh(point) else start
    return start


def _count(params: Any) -> int:
    return sum(param.numel() for param in params)


class _FrozenElbo:
    """The negative ELBO and its gradient, averaged over the calls, on the same draws each time."""

    def __init__(
        self, calls: list[Call], params: dict[str, Tensor], parts: GuideParts, draws: int, tick: Any
    ) -> None:
        self._step, self._calls, self._tick = elbo_step(calls[0], draws), calls, tick
        self._params, self.space, self.parts = params, Coordinates(params), parts
        self.is_log = self.space.mask(self.space.transforms)
        self._noise = TorchState(), OtherState()
        self._last: tuple[Tensor, tuple[float, Tensor] | None] | None = None
        self.evaluations, self.num_points, self.is_smooth = 0, math.nan, False

    def __call__(self, point: Tensor) -> tuple[float, Tensor] | None:
        """None where the model is not valid."""
        if self._last is None or not torch.equal(point, self._last[0]):
            for state in self._noise:
                state.restore()
            self._last = point.clone(), self._evaluate(point)
        return self._last[1]

    def value(self, point: Tensor) -> float:
        found = self(point)
        return math.inf if found is None else found[0]

    def gradient(self, point: Tensor) -> Tensor | None:
        found = self(point)
        return None if found is None else found[1]

    def units_at(self, point: Tensor, guess: Tensor | None = None) -> Tensor:
        # Along the log of a tiny scale the ELBO is straight, so curvature says nothing there.
        is_scale, ones = self.space.mask(self.parts.scales), torch.ones_like(point)
        guess = (0.01 * ones if guess is None else guess).where(~is_scale, 0.1)
        limits = ones.where(self.is_log, math.inf)
        return ones.where(is_scale, measured_units(self.gradient, point, guess, limits))

    def start_at(self, point: Tensor, units: Tensor, is_near: bool) -> Start:
        self.space.write(point)
        named, unit_of = self._params.items(), self.space.split(units)
        return Start(
            {name: param.detach().clone() for name, param in named},
            {name: unit_of[param].to(param) for name, param in named},
            self.num_points,
            is_near,
        )

    def holds_afresh(self, point: Tensor) -> bool:
        """Whether other draws give about the same value. A flexible guide can learn its own."""
        self._last = None
        frozen, fresh = self(point), self._evaluate(point)
        return bool(frozen and fresh and fresh[0] - frozen[0] < 10 + len(point))

    def _evaluate(self, point: Tensor) -> tuple[float, Tensor] | None:
        self.evaluations += 1
        self._tick()
        self.space.write(point)
        torch.clear_autocast_cache()
        found = [result for call in self._calls if (result := self._of_batch(call))]
        if len(found) < len(self._calls):
            return None
        values, gradients = zip(*found, strict=True)
        return sum(values) / len(values), torch.stack(gradients).mean(0)

    def _of_batch(self, call: Call) -> tuple[float, Tensor] | None:
        with suppress(ArithmeticError, RuntimeError, ValueError):
            with SeededBatches(0, 0) as minibatch:
                estimate = self._step(call)
            gradient = self.space.gradient(quiet_gradients(estimate.loss, self.space.params))
            # Summed in float32, the value would be too coarse for a line search.
            _, *summands = estimate.summands[:5]
            weight, per_point, kl, outside_points = (s.cpu().double() for s in summands)
            value = float(kl - outside_points - (weight * per_point).sum())
            if math.isfinite(value) and gradient.isfinite().all():
                scores = (site.score_function for site in estimate.particles.sites)
                is_discrete = any(score is not None and score.requires_grad for score in scores)
                self.is_smooth = not (is_discrete or minibatch.drawn)
                self.num_points = float(weight.sum())
                return value, gradient
        return None


def _first_point(elbo: _FrozenElbo) -> Tensor:
    """The present point, but for those of Pyro's defaults that a raw column makes explode."""
    space, parts, point = elbo.space, elbo.parts, elbo.space.read()
    for param, logs in space.split(point).items():
        is_default = any((logs - math.log(s)).abs().lt(1e-5).all() for s in _DEFAULT_SCALES)
        if is_default and param in parts.scales and param in space.transforms:
            logs.fill_(math.log(_TINY))

    # The median of a few draws from a wide prior is far out.
    drawn = space.mask({p for p, init in parts.locations.items() if init is init_to_median})
    for _ in range(8 if drawn.any() else 0):
        before, nearer = elbo.value(point), point.where(~drawn, point / 10)
        if math.isfinite(before) and not elbo.value(nearer) < before - abs(before) / 2:
            break
        point = nearer
    return point


def _descend(elbo: _FrozenElbo, point: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds of L-BFGS, each in the units that hold where it begins."""
    gain = math.inf
    while gain > _GAIN and elbo.evaluations < MAX_EVALUATIONS:
        before, point = elbo.value(point), _round(elbo, point, units)
        units = elbo.units_at(point, units)
        point = min(point, _widened(elbo, point, units), key=elbo.value)
        gain = before - elbo.value(point)
    return point, units


def _widened(elbo: _FrozenElbo, point: Tensor, units: Tensor) -> Tensor:
    """With scales that suit the curvature. Under tiny ones, a hierarchy's spread would collapse."""
    space, parts = elbo.space, elbo.parts
    point, unit_of = point.clone(), space.split(units)
    for param, logs in space.split(point).items():
        if param in space.transforms and parts.scales.get(param) in unit_of:
            best = unit_of[parts.scales[param]].log()
            logs.copy_(logs.where(logs > best - 1, best))
    return point


def _round(elbo: _FrozenElbo, origin: Tensor, units: Tensor) -> Tensor:
    """The best point that L-BFGS finds."""
    first, is_log = elbo(origin), elbo.is_log
    if first is None:
        return origin
    best, best_point, move = first[0], origin, torch.zeros_like(origin, requires_grad=True)
    # The optimum may be a million units away. It is brought to about one, with the same curvature.
    distance = max(1.0, float((first[1] * units).abs().max()))
    units = (distance * units).where(~is_log, (distance * units).clamp(max=1.0))

    def closure() -> float:
        nonlocal best, best_point
        step = units * move.detach()
        bent = (step / _MAX_LOG_MOVE).tanh() * is_log
        point = origin + step.where(~is_log, _MAX_LOG_MOVE * bent)
        value, gradient = elbo(point) or (math.inf, origin)
        if value < best:
            best, best_point = value, point
        rise = (value - first[0]) / distance**2
        # The line search cannot interpolate towards infinity, but backs off from a flat wall.
        move.grad = gradient * units * (1 - bent**2) / distance**2 * (rise < _WALL)
        return min(rise, _WALL)

    torch.optim.LBFGS(
        [move],
        max_iter=_ITERATIONS,
        max_eval=2 * _ITERATIONS,
        tolerance_change=1e-5 / distance**2,
        line_search_fn="strong_wolfe",
    ).step(closure)
    return best_point
