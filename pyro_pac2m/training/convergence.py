"""Measures a fit as it trains, and tells whether it has converged."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO

from pyro_pac2m.bounds import Bound
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.engines.runner import Runners
from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.losses import PointwiseLoss
from pyro_pac2m.objective.step import Objective, Step
from pyro_pac2m.structure.program import Call
from pyro_pac2m.structure.roles import Selection
from pyro_pac2m.training.shortfall import Drift

_DRAWS = 16
# A change over the last fifth of training, in nats per point, that counts as still moving.
_DRIFT = 0.01
#: A fit whose loss could still fall by more than this, in nats per point, has not converged.
MAX_SHORTFALL = 0.003


class Progress:
    """Measures on the first batch and on fixed draws, so that only the parameters move it."""

    def __init__(self, call: Call, selection: Selection) -> None:
        self._call, self._total_weight = call, math.nan
        runner = Runners().get(call, Settings(_DRAWS, reports_loop=False))
        self._elbo = Step(Objective(Bound(), selection=selection), runner.run)
        self.drift = Drift()

    def log_predictive(self) -> float:
        """The batch's log predictive density per point."""
        with sandbox(self._call, 0), torch.no_grad():
            try:
                summands = self._elbo(self._call).summands
            except (ValueError, RuntimeError):
                return math.nan  # another loss may train a model that has no points
            self._total_weight = float(summands.weight.sum())
            return float(summands.terms().log_predictive / summands.weight.sum())

    def shortfall(self, loss: Any) -> float:
        """What more training would gain, in nats per point. NaN if that cannot be told."""
        if isinstance(loss, PointwiseLoss):
            step = loss.stepper.step_for(self._call)
        elif isinstance(loss, Trace_ELBO | TraceEnum_ELBO | TraceGraph_ELBO):
            step = self._elbo
        else:
            return math.nan
        try:
            return self.drift.shortfall(step) / self._total_weight
        except (ArithmeticError, RuntimeError, ValueError):
            return math.nan  # the search has left the region where the model is valid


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
