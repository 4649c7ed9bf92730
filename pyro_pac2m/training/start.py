"""Brings the parameters near the ELBO's optimum, whatever the units of the data.

With its noise frozen the ELBO is an ordinary function, which L-BFGS can descend. See Giordano,
Ingram and Broderick (2024), *Black Box Variational Inference with a Deterministic Objective*.
"""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from pyro.infer.autoguide import init_to_median
from torch import Tensor

from pyro_pac2m._internals.autograd import quiet_gradients
from pyro_pac2m._internals.interrupts import Restoring
from pyro_pac2m.isolation.random_state import OtherState, Seeded, TorchState
from pyro_pac2m.isolation.sandbox import Quiet
from pyro_pac2m.objective.step import Step
from pyro_pac2m.structure.minibatch import SeededBatches
from pyro_pac2m.structure.program import Call
from pyro_pac2m.training.convergence import elbo_step
from pyro_pac2m.training.coordinates import Coordinates, GuideParts, measured_units
from pyro_pac2m.training.stores import buffers_of

#: With more numbers than these, in all or outside an autoguide, a fit is left to Adam.
MAX_NUMBERS, MAX_OTHER_NUMBERS = 5000, 100
MAX_EVALUATIONS = 2000
_ITERATIONS = 40
# A round that gains less than this, in nats, is the last.
_GAIN = 0.05
_TINY, _MAX_LOG_MOVE, _WALL = 1e-4, 8.0, 100.0
# The first scale of Pyro's autoguides, and of the low-rank one.
_DEFAULT_SCALES = (0.1, 0.1 * math.sqrt(0.5))
# The draws must outnumber the latents several times, or correlations would be fitted to them.
_DRAWS, _DRAWS_FOR_CORRELATIONS, _MAX_CORRELATED = 16, 64, 16


class Start(NamedTuple):
    """Where Adam begins. Parameters go by name, so that another copy of the guide can use it."""

    values: dict[str, Tensor]
    #: For each element, the move that changes the ELBO by about half a nat at its optimum.
    units: dict[str, Tensor]
    #: The points' total weight, or NaN if the ELBO cannot be computed.
    num_points: float
    #: Whether L-BFGS has served.
    is_near: bool


def find_start(call: Call, params: dict[str, Tensor], is_whole: bool, tick: Any) -> Start:
    """The start for ``params``, which end as they were.

    :param is_whole: Whether the call has all the data.
    :param tick: Called at each evaluation of the ELBO.
    """
    saved = [(tensor, tensor.detach().clone()) for tensor in (*params.values(), *buffers_of(call))]
    try:
        with Restoring(), Quiet(), Seeded(0), torch.enable_grad():
            return _search(call, params, is_whole, tick)
    finally:
        for tensor, value in saved:
            tensor.data.copy_(value)
        torch.clear_autocast_cache()


def _search(call: Call, params: dict[str, Tensor], is_whole: bool, tick: Any) -> Start:
    parts = GuideParts(call.guide)
    is_correlated = bool(parts.correlations) and _count(parts.locations) <= _MAX_CORRELATED
    fixed = parts.shapes - parts.correlations if is_correlated else parts.shapes
    free = {name: param for name, param in params.items() if param not in fixed}
    if not free:
        return Start({}, {}, math.nan, False)
    space = Coordinates(free)
    others = {*space.params} - {*parts.locations, *parts.scales, *parts.correlations}
    is_small = _count(space.params) <= MAX_NUMBERS and _count(others) <= MAX_OTHER_NUMBERS
    is_small &= is_whole
    step = elbo_step(call, _DRAWS_FOR_CORRELATIONS if is_correlated and is_small else _DRAWS)
    elbo = _FrozenElbo(step, call, space, tick)
    first = _first_point(elbo, space, parts)
    if elbo(first) is None:
        return Start({}, {}, math.nan, False)  # the first step will say what is wrong

    # Along the log of a tiny scale the ELBO is straight, so curvature says nothing there.
    is_scale, ones = space.mask(parts.scales), torch.ones_like(first)
    is_log = space.mask(space.transforms)
    limits = ones.where(is_log, math.inf)

    def remeasured(point: Tensor, units: Tensor) -> Tensor:
        return ones.where(
            is_scale, measured_units(elbo.gradient, point, units.where(~is_scale, 0.1), limits)
        )

    point, units = first, remeasured(first, 0.01 * ones)
    is_near = is_small and elbo.is_smooth
    if is_near:
        found, gain = (point, units), math.inf
        while gain > _GAIN and elbo.evaluations < MAX_EVALUATIONS:
            before, best = elbo.value(found[0]), _round(elbo, *found, is_log)
            fresh = remeasured(best, found[1])
            found = min(best, _widened(best, fresh, space, parts), key=elbo.value), fresh
            gain = before - elbo.value(found[0])
        # A flexible guide can learn its few draws by heart.
        is_near = not (others or is_correlated) or elbo.holds_afresh(found[0])
        point, units = found if is_near else (point, units)
    if is_near and parts.members:  # they have all found the same optimum
        point = point + space.mask(parts.members) * units * torch.randn_like(point)
    space.write(point)
    by_param = space.split(units)
    return Start(
        {name: param.detach().clone() for name, param in free.items()},
        {name: by_param[param].to(param) for name, param in free.items()},
        elbo.num_points,
        is_near,
    )


def _count(params: Any) -> int:
    return sum(param.numel() for param in params)


class _FrozenElbo:
    """The negative ELBO and its gradient, on the same draws and the same minibatch each time."""

    def __init__(self, step: Step, call: Call, space: Coordinates, tick: Any) -> None:
        self._step, self._call, self._space, self._tick = step, call, space, tick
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

    def holds_afresh(self, point: Tensor) -> bool:
        """Whether other draws give about the same value."""
        self._last = None
        frozen, fresh = self(point), self._evaluate(point)
        return bool(frozen and fresh and fresh[0] - frozen[0] < 10 + len(point))

    def _evaluate(self, point: Tensor) -> tuple[float, Tensor] | None:
        self.evaluations += 1
        self._tick()
        self._space.write(point)
        torch.clear_autocast_cache()
        with suppress(ArithmeticError, RuntimeError, ValueError):
            with SeededBatches(0, 0) as minibatch:
                estimate = self._step(self._call)
            gradient = self._space.gradient(quiet_gradients(estimate.loss, self._space.params))
            # Summed in float32, the value would be too coarse for a line search.
            _, *summands = estimate.summands[:5]
            weight, per_point, kl, outside_points = (s.cpu().double() for s in summands)
            value = float(kl - outside_points - (weight * per_point).sum())
            if math.isfinite(value) and gradient.isfinite().all():
                is_discrete = any(s.score_function is not None for s in estimate.particles.sites)
                self.is_smooth = not (is_discrete or minibatch.drawn)
                self.num_points = float(weight.sum())
                return value, gradient
        return None


def _first_point(elbo: _FrozenElbo, space: Coordinates, parts: GuideParts) -> Tensor:
    """The present point, but for those of Pyro's defaults that a raw column makes explode."""
    point = space.read()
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


def _widened(point: Tensor, units: Tensor, space: Coordinates, parts: GuideParts) -> Tensor:
    """With scales that suit the curvature. Under tiny ones, a hierarchy's spread would collapse."""
    point, unit_of = point.clone(), space.split(units)
    for param, logs in space.split(point).items():
        if param in space.transforms and parts.scales.get(param) in unit_of:
            best = unit_of[parts.scales[param]].log()
            logs.copy_(logs.where(logs > best - 1, best))
    return point


def _round(elbo: _FrozenElbo, origin: Tensor, units: Tensor, is_log: Tensor) -> Tensor:
    """The best point that L-BFGS finds."""
    first = elbo(origin)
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
