"""Measures a fit as it trains, and tells whether it has converged."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_pac2m.bounds import Bound
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.engines.runner import Runners
from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.objective.step import Objective, Step
from pyro_pac2m.structure.program import Call
from pyro_pac2m.structure.roles import Selection

_DRAWS = 16
# A change over the last fifth of training, in nats per point, that counts as still moving.
_DRIFT = 0.01


class Progress:
    """Measures on the first batch and on fixed draws, so that only the parameters move it."""

    def __init__(self, call: Call, selection: Selection, loss: Any) -> None:
        self._call = call
        runner = Runners().get(call, Settings(_DRAWS, reports_loop=False))
        self._step = Step(Objective(Bound(), selection=selection), runner.run)

    def log_predictive(self) -> float:
        """The batch's log predictive density per point."""
        with sandbox(self._call, 0), torch.no_grad():
            try:
                summands = self._step(self._call).summands
            except (ValueError, RuntimeError):
                return math.nan  # another loss may train a model that has no points
            return float(summands.terms().log_predictive / summands.weight.sum())

    def shortfall(self) -> float:
        return 0.0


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
