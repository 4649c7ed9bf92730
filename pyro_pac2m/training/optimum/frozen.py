"""The ELBO of some parts of the data, as an ordinary function of the parameters.

Its noise is frozen, as in Giordano, Ingram and Broderick (2024), *Black Box Variational Inference
with a Deterministic Objective*. L-BFGS can then minimise it.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pyro_pac2m._runtime.autograd import quiet_gradients
from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m.engines.runner import RunnerCache
from pyro_pac2m.objective.objective import Estimate
from pyro_pac2m.points.call import Call
from pyro_pac2m.scoring.sobol_noise import SobolNoise
from pyro_pac2m.training.batching.parts import Sample
from pyro_pac2m.training.coordinates import Coordinates
from pyro_pac2m.training.problem import Problem

#: The last few evaluations are kept, since a search often asks for the same point again.
_REMEMBERED = 4
#: Columns of noise are made in sets of at least this many, which then serve the next small sites.
_LEAST_SET = 64


class BalancedNoise(SobolNoise):
    """Normal noise in opposite pairs, whose columns are orthonormal in sets of half the draws.

    For up to that many latents, the ELBO of a normal posterior is then exact.
    """

    def __init__(self, num_draws: int, seed: int, num_latents: int = 0) -> None:
        super().__init__([num_draws], seed)
        self._num_pairs = num_draws // 2
        self._set_size = min(self._num_pairs, max(num_latents, _LEAST_SET))
        self.reseed(seed)

    def reseed(self, seed: int) -> None:
        """Give every site other noise from here on."""
        self._generator = torch.Generator().manual_seed(seed)
        self._spare = torch.empty(self._num_pairs, 0, dtype=torch.double, device="cpu")
        self._blocks.clear()

    def _next_columns(self, width: int) -> Tensor:
        num_sets = math.ceil(max(0, width - self._spare.shape[1]) / self._set_size)
        shape = num_sets, self._num_pairs, self._set_size
        sets = torch.randn(shape, generator=self._generator, dtype=torch.double, device="cpu")
        table = torch.cat([self._spare, *torch.linalg.qr(sets).Q * math.sqrt(self._num_pairs)], 1)
        self._spare = table[:, width:]
        return torch.cat([table[:, :width], -table[:, :width]])


@dataclass
class FrozenDraws:
    """Runs the ELBO's step on the same draws each time.

    :param is_balanced: Whether the guide's normal noise is balanced. That keeps a table of it,
        which is too large for a big network.
    """

    problem: Problem
    num_draws: int
    is_balanced: bool = True
    seed: int = 0
    #: Whether the last run drew from NumPy or ``random``, which must then be frozen too.
    _draws_outside_torch: bool = False
    _runners: RunnerCache = field(default_factory=RunnerCache)
    _guides: dict[int, tuple[Any, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        num_latents = sum(map(Tensor.numel, self.problem.guide_params.locations))
        self._noise = BalancedNoise(self.num_draws, self.seed, num_latents)

    def reseed(self, seed: int) -> None:
        """Freeze other draws. The engine that has been chosen stays."""
        self.seed = seed
        self._noise.reseed(seed)

    def frozen(self) -> Seeded:
        """The context in which all other noise, such as dropout, is the same each time."""
        return Seeded(self.seed, only_torch=not self._draws_outside_torch)

    def estimate(self, call: Call) -> Estimate:
        """The ELBO's step on one call."""
        self.problem.tick()
        if self.is_balanced:
            if id(call.guide) not in self._guides:
                self._guides[id(call.guide)] = call.guide, self._noise(call.guide)
            call = call._replace(guide=self._guides[id(call.guide)][1])
        runner = self._runners.get(call, self.problem.settings(self.num_draws))
        estimate = self.problem.elbo.estimate(runner.run(call))
        self._draws_outside_torch = estimate.particles.choice.engine.draws_outside_torch
        return estimate


class FrozenElbo:
    """From a point to the negative ELBO and its gradient, or to None where it is not defined.

    The unit is the nat of the guide's entropy. A normal guide's best scale along a direction is
    then that in which this function curves by one.
    """

    def __init__(self, draws: FrozenDraws, sample: Sample, space: Coordinates) -> None:
        self.draws, self.sample, self.space = draws, sample, space
        problem = draws.problem
        self._kl_weight = float(problem.elbo.kl_weight)
        self._unit = problem.size.loss_per_nat * self._kl_weight
        self._known: deque[tuple[Tensor, tuple[float, Tensor] | None]] = deque(maxlen=_REMEMBERED)
        self.num_evaluations = 0

    def __call__(self, point: Tensor) -> tuple[float, Tensor] | None:
        for known, result in self._known:
            if torch.equal(known, point):
                return result
        result = self._evaluate(point)
        self._known.append((point.clone(), result))
        return result

    def value(self, point: Tensor) -> float:
        """The value alone, which is infinite where the model is not valid."""
        return (self(point) or (math.inf,))[0]

    def forget(self) -> None:
        """Call this when the draws, or a parameter outside the coordinates, have changed."""
        self._known.clear()

    def _evaluate(self, point: Tensor) -> tuple[float, Tensor] | None:
        self.num_evaluations += 1
        self.space.write(point)
        value, gradient = 0.0, torch.zeros_like(point)
        try:
            with self.draws.frozen():
                for part in self.sample.parts:
                    with part.running() as call:
                        estimate = self.draws.estimate(call)
                        by_param = quiet_gradients(estimate.loss, self.space.params)
                    value += part.share * self._precise_loss(estimate)
                    gradient += part.share * self.space.gradient(by_param)
        except Exception as error:
            if not is_invalid_here(error):
                raise
            return None
        is_finite = math.isfinite(value) and gradient.isfinite().all()
        return (value / self._unit, gradient / self._unit) if is_finite else None

    def _precise_loss(self, estimate: Estimate) -> float:
        """Summed in float32, the loss would be too coarse for a line search."""
        found = estimate.summands
        terms = found.weight, found.per_point, found.kl, found.outside_points
        weight, per_point, kl, outside_points = (term.cpu().double() for term in terms)
        return float(self._kl_weight * kl - outside_points - weight @ per_point)
