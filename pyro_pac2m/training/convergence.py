"""Tells whether a fit has finished.

A falling rate freezes a fit wherever it is, so a flat curve proves nothing. The one question is
whether a step could still gain ``MAX_SHORTFALL``, and its answer depends on no units. Only
gradients are used, since the value of PAC2Bayes is not what its gradient descends.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import cycle

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m._runtime.autograd import quiet_gradients
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m.objective.step import Step
from pyro_pac2m.points.program import Call
from pyro_pac2m.training.coordinates import Coordinates, exploring
from pyro_pac2m.training.elbo import INVALID

#: A fit whose loss could still fall by more than this, in nats per point, has not converged.
MAX_SHORTFALL = 0.003
#: The number of sets of draws, each with a batch, on which a gradient is measured.
REPLICATES = 8


def could_gain(
    step: Step, calls: Sequence[Call], space: Coordinates, point: Tensor, directions: list[Tensor]
) -> bool:
    """Whether the loss surely falls by ``MAX_SHORTFALL`` along a direction, or down its slope."""
    weights: list[float] = []

    def gradients(at: Tensor, first_seed: int) -> Tensor:
        space.write(at)
        found = []
        for seed, call in zip(range(first_seed, first_seed + REPLICATES), cycle(calls)):
            with Seeded(seed, only_torch=True):
                estimate = step(call)
            weights.append(float(estimate.summands.weight.sum()))
            found.append(space.gradient(quiet_gradients(estimate.loss, space.params)))
        return torch.stack(found)

    def falls_far(direction: Tensor, here: Tensor) -> bool:
        if not _is_negative(slopes := here @ direction):
            return False
        # A parabola that is still falling there has more than that to gain.
        distance = 2 * MAX_SHORTFALL * max(1.0, *weights) / -float(slopes.mean())
        return _is_negative(gradients(point + distance * direction, REPLICATES) @ direction)

    with exploring(calls[0], space.params):
        try:
            here = gradients(point, 0)
            some, rest = here.chunk(2)
            downhill = (-some.mean(0) / some.square().mean(0)).nan_to_num(0.0, 0.0, 0.0)
            return any(falls_far(way, here) for way in directions) or falls_far(downhill, rest)
        except INVALID:
            return False  # the step has left the region where the model is valid


def _is_negative(replicates: Tensor) -> bool:
    """By two standard errors."""
    return bool(replicates.mean() + 2 * replicates.std() / math.sqrt(len(replicates)) < 0)


class Drift:
    """The parameters' means in the second and the last third of a given number of steps."""

    def __init__(self) -> None:
        self._sums: list[dict[Tensor, tuple[Tensor, int]]] = [{}, {}]

    def note(self, progress: float, params: Iterable[Tensor]) -> None:
        """Take in a checkpoint that lies this share of the way through the training."""
        sums = self._sums[progress > 0.65]
        for param in params if progress > 0.3 else ():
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


def has_settled(log_predictive: pd.Series) -> bool:
    """False if the curve still moved to new ground, beyond its noise, at the end."""
    curve = log_predictive.dropna().to_numpy()
    if len(curve) < 10:
        return not len(curve)  # too short to have settled, unless it could not be measured
    before, after = curve[-10:-5], curve[-5:]
    # At a constant learning rate, a settled fit wanders smoothly within its earlier range.
    if curve[-20:-5].min() <= after.mean() <= curve[-20:-5].max():
        return True
    noise = float(np.std(np.diff(curve[-10:], n=2))) / math.sqrt(6)
    return bool(abs(after.mean() - before.mean()) <= max(0.01, 3 * noise * math.sqrt(2 / 5)))


def is_divergence(error: BaseException) -> bool:
    """Whether numbers went wrong, rather than code."""
    while error.__cause__ is not None:
        error = error.__cause__
    # torch has no class of its own for a distribution's invalid parameter.
    is_invalid = isinstance(error, ValueError) and str(error).startswith("Expected parameter")
    return is_invalid or isinstance(error, FloatingPointError | torch.linalg.LinAlgError)
