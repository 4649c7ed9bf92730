"""The ELBO of all the data, as an ordinary function of the parameters.

Its noise is frozen, as in Giordano, Ingram and Broderick (2024), *Black Box Variational Inference
with a Deterministic Objective*.
"""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any, NamedTuple

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_pac2m._runtime.autograd import quiet_gradients
from pyro_pac2m._runtime.random_state import OtherState, TorchState
from pyro_pac2m._runtime.tensors import map_tensors
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.rows import joined, longest
from pyro_pac2m.objective.step import Estimate, Step
from pyro_pac2m.points.minibatch import SeededBatches
from pyro_pac2m.points.program import Call
from pyro_pac2m.points.roles import Role
from pyro_pac2m.scoring.quiet import QuietNoise
from pyro_pac2m.training.coordinates import Coordinates

#: What a model raises at values that it cannot take.
INVALID = (ArithmeticError, RuntimeError, ValueError)
#: Data beyond either limit are not gone through whole.
_MOST_BATCHES, _MOST_NUMBERS = 1024, 20_000_000


class BatchScale(Messenger):
    """Multiplies the scale of the sites in ``priors`` by one factor, and all others' by another."""

    def __init__(self, priors: set[str], of_priors: float, of_rows: float) -> None:
        super().__init__()
        self._priors, self._factors = priors, (of_rows, of_priors)

    def around(self, call: Call) -> Call:
        """The call with its model and guide in this handler."""
        if not hasattr(self, "_pair"):  # the same objects each time, so that they keep their engine
            self._pair = self(call.model), self(call.guide)
        return Call(*self._pair, *call[2:])

    def _pyro_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            msg["scale"] = msg["scale"] * self._factors[msg["name"] in self._priors]


def batch_scale(estimate: Estimate, num_batches: int) -> BatchScale | None:
    """What makes each batch stand for all, if the model weighs a batch as it weighs its priors."""
    weights, layout = estimate.summands.weight, estimate.points.layout
    weights = weights[weights > 0].unique()
    if len(weights) != 1 or any(p.ratio != 1 for plates in layout.groups.values() for p in plates):
        return None
    priors, weight = _prior_scales(estimate), float(weights)
    alike = {name for name, scale in priors.items() if math.isclose(scale, weight, rel_tol=1e-5)}
    if not alike:
        return None
    if weight > 1:  # the batch's own scale lies around these, as around the call of a network
        return BatchScale(alike, 1 / num_batches, 1.0)
    return BatchScale(set(priors), 1.0, num_batches)


def _prior_scales(estimate: Estimate) -> dict[str, float]:
    """The scale of each density that is there once for all the rows."""
    amortised = estimate.particles.description.amortised
    return {
        p.site.name: float(torch.as_tensor(p.site.scale).max())
        for p in estimate.points.layout.placements
        if p.group is None and p.role is not Role.DATA and p.site.log_prob is not None
        if not (p.site.plates and p.site.name in amortised)
    }


class Part(NamedTuple):
    """A batch, with the rows that its subsampled plates are to take."""

    call: Call
    rows: dict[str, Tensor] = {}
    seed: int = 0

    def minibatch(self) -> SeededBatches:
        """The handler to run it in."""
        handler = SeededBatches(self.seed, 0)
        handler.indices.update(self.rows)
        return handler


def parts_of(
    call: Call, data: Batches, scale: BatchScale | None, step: Step
) -> tuple[list[Part], bool]:
    """Batches whose mean ELBO is that of the data, and whether they hold all the rows."""
    scaled = scale.around if scale else lambda call: call
    with Part(call).minibatch() as minibatch:
        weight = _relative_weight(step(scaled(call)))
    if data.single is not None and len(minibatch.drawn) == 1:
        ((name, (size, batch_size, device)),) = minibatch.drawn.items()
        if (count := math.ceil(size / batch_size)) <= _MOST_BATCHES:
            order = torch.randperm(size, device=device).repeat(2)[: count * batch_size]
            return [Part(call, {name: rows}) for rows in order.split(batch_size)], True
    if data.single is not None and not minibatch.drawn:
        return [Part(call)], True

    count, numbers = data.num_batches or _MOST_BATCHES + 1, sum(map(Tensor.numel, call.tensors()))
    is_whole = count <= _MOST_BATCHES and count * numbers <= _MOST_NUMBERS and not minibatch.drawn
    with closing(data.forever(0)) as stream:  # a source may reuse its tensors
        batches = [map_tensors(torch.clone, b) for b in islice(stream, count if is_whole else 8)]
    if is_whole and (rows := joined(batches, most_rows=100_000)) is not None:
        # One call is far quicker than many, if the model weighs it by its size.
        whole, wanted = Call(*call[:2], *rows), weight * longest(call[2:]) / longest(rows)
        with suppress(*INVALID, IndexError):
            if math.isclose(_relative_weight(step(whole)), 1 if scale else wanted, rel_tol=0.01):
                return [Part(whole)], True
    calls = (scaled(Call(*call[:2], *batch)) for batch in batches)
    return [Part(call, seed=seed) for seed, call in enumerate(calls)], is_whole


def spaced(parts: list[Part], count: int) -> list[Part]:
    """At most so many of them, from all over the data."""
    return parts[:: math.ceil(len(parts) / count)]


def prior_scale(estimate: Estimate) -> float:
    """The factor that the whole model has been given."""
    scales, guided = (
        _prior_scales(estimate),
        {s.name for s in estimate.particles.sites if s.in_guide},
    )
    return min((scales[name] for name in scales.keys() & guided or scales), default=1.0) or 1.0


def _relative_weight(estimate: Estimate) -> float:
    weights = estimate.summands.weight
    return float(weights.max()) / prior_scale(estimate) if len(weights) else math.nan


class BalancedNoise(QuietNoise):
    """Normal noise in opposite pairs, whose columns are orthonormal in sets of half the draws.

    For up to that many latents, the ELBO of a normal posterior is then exact.
    """

    def __init__(self, draws: int, seed: int) -> None:
        super().__init__([draws], seed)
        self._half, self._generator = draws // 2, torch.Generator().manual_seed(seed)
        self._spare = torch.empty(self._half, 0, dtype=torch.double, device="cpu")

    def _next_columns(self, width: int) -> Tensor:
        shape = math.ceil(width / self._half), self._half, self._half
        sets = torch.randn(shape, generator=self._generator, dtype=torch.double, device="cpu")
        table = torch.cat([self._spare, *torch.linalg.qr(sets).Q * math.sqrt(self._half)], 1)
        self._spare = table[:, width:]
        return torch.cat([table[:, :width], -table[:, :width]])


class FrozenElbo:
    """From a point to the negative ELBO, in units of ``nat``, and its gradient.

    It gives None where the model is not valid.
    """

    def __init__(
        self, step: Step, parts: Sequence[Part], space: Coordinates, nat: float, tick: Any
    ) -> None:
        self.step, self.parts, self.space, self.nat, self._tick = step, parts, space, nat, tick
        self._noise, self._other_noise = TorchState(), OtherState()
        self._draws_outside_torch = False
        self._known: deque[tuple[Tensor, tuple[float, Tensor] | None]] = deque(maxlen=4)
        self.evaluations = 0

    def __call__(self, point: Tensor) -> tuple[float, Tensor] | None:
        for known, result in self._known:
            if torch.equal(known, point):
                return result
        self._known.append((point.clone(), result := self._evaluate(point)))
        return result

    def value(self, point: Tensor) -> float:
        """Infinite where the model is not valid."""
        return (self(point) or (math.inf,))[0]

    def forget(self) -> None:
        """Call this when a parameter outside the coordinates has changed."""
        self._known.clear()

    def has_drawn(self) -> bool:
        """Whether the last evaluation took random numbers from torch."""
        now = TorchState().states
        return not all(torch.equal(now[at], state) for at, state in self._noise.states.items())

    def _evaluate(self, point: Tensor) -> tuple[float, Tensor] | None:
        self.evaluations += 1
        self._tick()
        self.space.write(point)
        self._noise.restore()
        if self._draws_outside_torch:
            self._other_noise.restore()
        value, gradient = 0.0, torch.zeros_like(point)
        for part in self.parts:
            try:
                with part.minibatch():
                    estimate = self.step(part.call)
                self._draws_outside_torch = estimate.particles.choice.engine.draws_outside_torch
                gradient += self.space.gradient(quiet_gradients(estimate.loss, self.space.params))
            except INVALID:
                return None
            # Summed in float32, the value would be too coarse for a line search.
            weight, per_point, kl, outside = (s.cpu().double() for s in estimate.summands[1:5])
            value += float(self.step.objective.kl_weight * kl - outside - weight @ per_point)
        unit = self.nat * len(self.parts)
        is_finite = math.isfinite(value) and gradient.isfinite().all()
        return (value / unit, gradient / unit) if is_finite else None
