"""The statistics of a comparison: paired differences with honest errors, and harm to the mean."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

#: Below this many independent units nothing is judged, and below the next the errors are rough.
LEAST_UNITS, ENOUGH_UNITS = 10, 100
# A difference is clear beyond this many errors. Below 4 nats the error itself is unreliable, by
# the rule of thumb used with R's loo.
_CLEAR_ERRORS, _CLEAR_NATS = 2.0, 4.0
# An RMSE is harmed above the first ratio if a paired test agrees, and above the second in any
# case: one huge error makes the test's own error as large as the difference.
_HARM_IF_CLEAR, _HARM = 1.1, 1.25


class Difference(NamedTuple):
    """One row's summed score less another's."""

    gain: float
    #: From the choice of test points.
    error: float
    #: From the seeds and the draws.
    noise: float
    num_units: int
    #: The share of the gain that comes from its two largest points.
    share_of_two: float

    @property
    def is_clear(self) -> bool:
        """Whether it stands out from all three kinds of noise."""
        if self.num_units < LEAST_UNITS:
            return False
        # Student's t at the same level, to first order in the degrees of freedom.
        errors = _CLEAR_ERRORS * (1 + (_CLEAR_ERRORS**2 + 1) / (4 * (self.num_units - 1)))
        size = abs(self.gain)
        return math.isinf(size) or size > max(
            _CLEAR_NATS, errors * math.hypot(self.error, self.noise)
        )

    @property
    def rests_on_two_points(self) -> bool:
        """Whether a difference that could matter is mostly that of one or two points."""
        is_judged = self.num_units >= LEAST_UNITS and _CLEAR_NATS < abs(self.gain) < math.inf
        return is_judged and self.share_of_two > 0.5


def error_of_sum(scores: pd.Series, units: np.ndarray | None) -> float:
    """The points of one unit, such as a group, are not independent."""
    with np.errstate(invalid="ignore"):
        centred = scores.to_numpy() - scores.to_numpy().mean()
    totals = centred if units is None else np.bincount(pd.factorize(units)[0], centred)
    if len(totals) < 2 or not np.isfinite(totals).all():
        return math.nan
    return float(totals.std(ddof=1) * math.sqrt(len(totals)))


def paired(
    scores: pd.Series, others: pd.Series, units: np.ndarray | None, noise: float, trimmed: float
) -> Difference:
    """A point that is impossible under both counts as a tie, and so do the ``trimmed`` ends."""
    differences = (scores - others).mask(scores == others, 0.0)
    if ends := math.ceil(trimmed * len(differences)):
        ranks = differences.rank(method="first")
        differences = differences.where((ends < ranks) & (ranks <= len(ranks) - ends), 0.0)
        noise = 0.0  # which the points at the ends dominate
    gain = (
        float(differences.sum()) if differences.abs().max() < math.inf else _infinite(differences)
    )
    largest = (differences * math.copysign(1, gain)).nlargest(2).sum()
    share = largest / abs(gain) if 0 < abs(gain) < math.inf else 0.0
    count = len(scores) if units is None else len(np.unique(units))
    return Difference(gain, error_of_sum(differences, units), noise, count, share)


def harm(
    squares: dict[str, np.ndarray], reference: dict[str, np.ndarray]
) -> tuple[str, float] | None:
    """The site whose mean is most harmed against the reference's, with the ratio of the RMSEs."""
    found: dict[str, float] = {}
    # Two models may name their one observed site differently.
    names: Any = (
        zip(squares, reference, strict=True) if len(squares) == len(reference) == 1 else None
    )
    for name, other in names or ((name, name) for name in squares if name in reference):
        ours, theirs = squares[name], reference[other]
        if len(ours) != len(theirs) or len(ours) < LEAST_UNITS or not 0 < theirs.mean() < math.inf:
            continue
        ratio, excess = math.sqrt(ours.mean() / theirs.mean()), ours - theirs
        if ratio > _HARM or (
            ratio > _HARM_IF_CLEAR
            and excess.sum() > _CLEAR_ERRORS * error_of_sum(pd.Series(excess), None)
        ):
            found[name] = ratio
    return max(found.items(), key=lambda item: item[1], default=None)


def _infinite(differences: pd.Series) -> float:
    balance = int((differences == math.inf).sum() - (differences == -math.inf).sum())
    return math.copysign(math.inf, balance) if balance else math.nan
