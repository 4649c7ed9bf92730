"""Tells whether a fit has finished.

A falling rate freezes a fit wherever it is, so a flat curve proves nothing. The one question is
whether a step could still gain ``MAX_SHORTFALL``, and its answer depends on no units. Only
gradients are used, since the value of PAC2Bayes is not what its gradient descends.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr, stdtrit
from torch import Tensor

from pyro_pac2m._runtime.autograd import quiet_gradients, without_hooks
from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m._runtime.messages import first_line
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m.points.call import Call
from pyro_pac2m.training.batching.parts import Sample
from pyro_pac2m.training.coordinates import Coordinates
from pyro_pac2m.training.gradients import loss_and_grads
from pyro_pac2m.training.problem import Problem
from pyro_pac2m.training.snapshot import exploring

#: A fit whose loss could still fall by more than this, in nats per point, has not converged.
MAX_SHORTFALL = 0.003
#: A slope is measured on at least so many sets of draws, and on at least two for each part.
_LEAST_GRADIENTS = 4
#: A slope counts if it is this many standard errors below zero, which chance does 2% of the time.
_SURE_ERRORS = 2.0
#: The draws that find a direction and those that judge it have seeds this far apart.
_SEEDS_APART = 2**24
#: A curve is judged on its last checkpoints, in blocks of this many.
_BLOCK = 5
#: A curve that moves less than this from block to block, in nats per point, is level.
_LEVEL = 0.01


class Verdict(NamedTuple):
    """The result of the check."""

    #: None if the check could not be made.
    has_converged: bool | None
    #: Why it has not, or why that is not known.
    reason: str = ""


def check_slopes(
    problem: Problem, sample: Sample, space: Coordinates, point: Tensor, directions: list[Tensor]
) -> Verdict:
    """Whether the loss surely falls by ``MAX_SHORTFALL`` along a direction, or down its slope.

    The parameters end as they were.
    """
    if not space.size:
        return Verdict(True)
    with exploring(problem.state):
        # The way down a sample's own slope would seem to gain, so other parts must judge it.
        first, rest = (sample, sample) if sample.is_whole else sample.halves()
        slopes = _Slopes(problem, rest, space, first_seed=_SEEDS_APART)
        try:
            directions = [*directions, _Slopes(problem, first, space, 0).downhill(point)]
            here = slopes.along(directions, point)
        except Exception as error:
            if not is_invalid_here(error):
                raise
            return Verdict(None, f"its gradient could not be measured ({first_line(error)}).")
        shortfall = MAX_SHORTFALL * problem.size.num_points * problem.size.loss_per_nat
        for direction, slope in zip(directions, here, strict=True):
            # A parabola that is still falling at this distance has more than that to gain.
            if slope.is_negative and slopes.fall(direction, point, 2 * shortfall / -slope.mean):
                return Verdict(False, "it could still gain")
    return Verdict(True)


class _Slope(NamedTuple):
    """The slope of the loss along one direction."""

    mean: float
    #: How far that mean may be off by chance.
    margin: float

    @property
    def is_negative(self) -> bool:
        return self.mean + self.margin < 0


class _Slopes:
    """Measures the loss's slopes on the parts of a sample, each time on new draws."""

    def __init__(
        self, problem: Problem, sample: Sample, space: Coordinates, first_seed: int
    ) -> None:
        self._problem, self._sample, self._space = problem, sample, space
        self._num_passes = max(2, math.ceil(_LEAST_GRADIENTS / len(sample.parts)))
        self._seeds = count(first_seed)

    def downhill(self, point: Tensor) -> Tensor:
        """The way down, with each coordinate in the units that its gradients suggest."""
        self._space.write(point)
        mean, square = torch.zeros_like(point), torch.zeros_like(point)
        for _ in range(self._num_passes):
            for part in self._sample.parts:
                with part.running() as call:
                    gradient = self._gradient(call)
                mean += part.share * gradient
                square += part.share * gradient.square()
        return (-mean / square).nan_to_num(0.0, 0.0, 0.0)

    def along(self, directions: Sequence[Tensor], point: Tensor) -> list[_Slope]:
        """The slope along each of the directions."""
        self._space.write(point)
        parts, matrix = self._sample.parts, torch.stack(list(directions))
        found = np.zeros((len(directions), len(parts), self._num_passes))
        for number in range(self._num_passes):
            for position, part in enumerate(parts):
                with part.running() as call:
                    slopes = matrix @ self._gradient(call)
                found[:, position, number] = part.share * slopes.cpu().numpy()
        if self._sample.is_whole or len(parts) == 1:  # only the draws add noise
            variances = found.var(2, ddof=1).sum(1) / self._num_passes
            num_errors = _SURE_ERRORS
        else:
            variances = found.mean(2).var(1, ddof=1) * len(parts)
            # A few parts give a rough error, and they are the same in each check.
            num_errors = stdtrit(len(parts) - 1, ndtr(_SURE_ERRORS))
        margins = num_errors * np.sqrt(variances)
        return list(map(_Slope, found.mean(2).sum(1).tolist(), margins.tolist()))

    def fall(self, direction: Tensor, point: Tensor, distance: float) -> bool:
        """Whether the loss still falls along the direction, that far from the point."""
        try:
            return self.along([direction], point + distance * direction)[0].is_negative
        except Exception as error:
            if not is_invalid_here(error):
                raise
            return False  # the step has left the region where the model is valid

    def _gradient(self, call: Call) -> Tensor:
        problem, params = self._problem, self._space.params
        problem.tick()
        with Seeded(next(self._seeds), only_torch=True):
            if problem.objective is not None and problem.why_no_elbo is None:
                estimate = problem.estimate(call)
                if estimate.particles.error is not None and not estimate.particles.count:
                    raise estimate.particles.error
                by_param: Iterable[Tensor] = quiet_gradients(estimate.loss, params)
            else:
                by_param = self._through_the_loss(call)
        gradient = self._space.gradient(by_param)
        if not gradient.isfinite().all():
            raise FloatingPointError("it is not finite")
        return gradient

    def _through_the_loss(self, call: Call) -> list[Tensor]:
        params = self._space.params
        try:
            with without_hooks(params):
                loss_and_grads(self._problem.loss, call)
            return [torch.zeros_like(p) if p.grad is None else p.grad for p in params]
        finally:
            for param in self._problem.named_params.values():
                param.grad = None


class Drift:
    """The parameters' means in the second and the last third of a given number of steps."""

    def __init__(self) -> None:
        self._sums: list[dict[Tensor, tuple[Tensor, int]]] = [{}, {}]

    def note(self, progress: float, params: Iterable[Tensor]) -> None:
        """Take in a checkpoint that lies this share of the way through the training."""
        if progress <= 1 / 3:
            return
        sums = self._sums[progress > 2 / 3]
        for param in params:
            total, count = sums.get(param, (0.0, 0))
            sums[param] = total + param.detach(), count + 1

    def means(self, space: Coordinates) -> list[Tensor]:
        """As points. Where the training did not get so far, the present values stand in."""
        now, points = {param: param.data for param in space.params}, []
        try:
            for sums in self._sums:
                for param, value in now.items():
                    total, count = sums.get(param, (value, 1))
                    param.data = total / count
                points.append(space.read())
        finally:
            for param, value in now.items():
                param.data = value
        return points


def has_settled(scores: Sequence[float]) -> bool:
    """False if the curve of the checkpoints still moved to new ground at the end."""
    curve = np.array([score for score in scores if not math.isnan(score)])
    if len(curve) < 2 * _BLOCK:
        return not len(curve)  # too short to have settled, unless it could not be measured
    before, after = curve[-2 * _BLOCK : -_BLOCK], curve[-_BLOCK:]
    # At a constant learning rate, a settled fit wanders smoothly within its earlier range.
    earlier = curve[-4 * _BLOCK : -_BLOCK]
    if earlier.min() <= after.mean() <= earlier.max():
        return True
    # Second differences are free of a trend, and have six times the variance of the noise.
    noise = float(np.std(np.diff(curve[-2 * _BLOCK :], n=2))) / math.sqrt(6)
    error = noise * math.sqrt(2 / _BLOCK)
    return bool(abs(after.mean() - before.mean()) <= max(_LEVEL, 3 * error))
