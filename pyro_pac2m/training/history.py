"""The history of a fit: each step's loss, and the scores at checkpoints."""

import math

import numpy as np
import pandas as pd

from pyro_pac2m.training.batching.parts import Sample
from pyro_pac2m.training.problem import Problem


class History:
    """Collects what ``Fit.history`` shows.

    :param most_parts: The checkpoints score a random sample of at most so many batches, which is
        the same each time, so that its error does not move the curve.
    """

    def __init__(self, problem: Problem, most_parts: int) -> None:
        self._problem, self._sample = problem, problem.data.kept.of_at_most(most_parts)
        self.losses: list[float] = []
        #: The training score at each checkpoint, on that sample.
        self.curve: list[float] = []
        self._checkpoints: dict[int, dict[str, float]] = {}

    def add_checkpoint(self, validation: float | None) -> dict[str, float]:
        """Score the parameters as the last step has left them, and return the new columns."""
        columns = self._scored(self._sample)
        self.curve.append(columns["log_predictive"])
        if validation is not None:
            columns["validation"] = validation
        self._checkpoints[len(self.losses) - 1] = columns
        return columns

    def score_last_on(self, sample: Sample) -> None:
        """Score the last checkpoint again on more of the data, if these are more."""
        if len(sample.parts) > len(self._sample.parts):
            self._checkpoints[len(self.losses) - 1] |= {"log_predictive_se": 0.0}
            self._checkpoints[len(self.losses) - 1] |= self._scored(sample)

    def frame(self) -> pd.DataFrame:
        """One row for each step."""
        losses = pd.DataFrame({"loss": self.losses}).rename_axis("step")
        return losses.join(pd.DataFrame.from_dict(self._checkpoints, "index"))

    def _scored(self, sample: Sample) -> dict[str, float]:
        """The log predictive density per point, and its standard error if it is of a sample."""
        totals, weights = np.zeros((2, len(sample.parts)))
        for position, part in enumerate(sample.parts):
            with part.running() as call:
                estimate = self._problem.measured(call)
            if estimate is None:
                return {"log_predictive": math.nan}
            totals[position] = part.share * float(estimate.summands.terms().log_predictive)
            weights[position] = part.share * float(estimate.summands.weight.sum())
        if not (weights.sum() > 0 and np.isfinite(totals).all()):
            return {"log_predictive": -math.inf if np.isneginf(totals).any() else math.nan}
        mean = float(totals.sum() / weights.sum())
        if sample.is_whole or len(totals) == 1:
            return {"log_predictive": mean}
        error = np.std(totals - mean * weights, ddof=1) * math.sqrt(len(totals)) / weights.sum()
        return {"log_predictive": mean, "log_predictive_se": float(error)}
