"""Measures a fit as it trains, and tells whether it has converged."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO

from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.bounds import Bound
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.engines.runner import Runners
from pyro_pac2m.losses import PointwiseLoss
from pyro_pac2m.objective.step import Objective, Step
from pyro_pac2m.points.program import Call
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.training.shortfall import Drift

_DRAWS = 16
# A change over the last fifth of training, in nats per point, that counts as still moving.
_DRIFT = 0.01
# A learning rate below this share of its peak has collapsed.
_COLLAPSED = 1e-4
#: A fit whose loss could still fall by more than this, in nats per point, has not converged.
MAX_SHORTFALL = 0.003


def elbo_step(call: Call, draws: int = _DRAWS, selection: Selection | None = None) -> Step:
    """The ELBO, on the fastest engine for calls like this one."""
    runner = Runners().get(call, Settings(draws, reports_loop=False, selection=selection))
    return Step(Objective(Bound(), selection=selection or Selection()), runner.run)


class Progress:
    """Measures on the first batch and on fixed draws, so that only the parameters move it."""

    def __init__(self, call: Call, selection: Selection) -> None:
        self._call, self._total_weight = call, math.nan
        self._elbo = elbo_step(call, selection=selection)
        self.drift = Drift()
        #: Whether there is a prior, against which each point of the batch counts just once.
        self.is_unscaled = False

    def log_predictive(self) -> float:
        """The batch's log predictive density per point."""
        with sandbox(self._call, 0), torch.no_grad():
            try:
                summands = self._elbo(self._call).summands
            except (ValueError, RuntimeError):
                return math.nan  # another loss may train a model that has no points
            weight = summands.weight
            self._total_weight = float(weight.sum())
            self.is_unscaled = bool(summands.kl != 0 and ((weight == 1) | (weight == 0)).all())
            return float(summands.terms().log_predictive / summands.weight.sum())

    def shortfall(self, loss: Any, early: Any, late: Any) -> float:
        """What going on from ``early`` to ``late`` and beyond would gain per point, or NaN."""
        if isinstance(loss, PointwiseLoss):
            step = loss.stepper.step_for(self._call)
        elif isinstance(loss, Trace_ELBO | TraceEnum_ELBO | TraceGraph_ELBO):
            step = self._elbo
        else:
            return math.nan
        try:
            enough = MAX_SHORTFALL * self._total_weight
            return self.drift.shortfall(step, early, late, enough) / self._total_weight
        except (ArithmeticError, RuntimeError, ValueError):
            return math.nan  # the search has left the region where the model is valid


def is_divergence(error: BaseException) -> bool:
    """Whether numbers went wrong, rather than code."""
    while error.__cause__ is not None:
        error = error.__cause__
    # torch has no class of its own for a distribution's invalid parameter.
    is_invalid = isinstance(error, ValueError) and str(error).startswith("Expected parameter")
    return is_invalid or isinstance(error, FloatingPointError | torch.linalg.LinAlgError)


def has_collapsed(rates: list[float]) -> bool:
    """Whether the learning rate was next to nothing all through the last fifth of training."""
    return max(rates[-max(1, len(rates) // 5) :]) < _COLLAPSED * max(rates)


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
    return bool(abs(after.mean() - before.mean()) <= max(_DRIFT, 3 * noise * math.sqrt(2 / 5)))
