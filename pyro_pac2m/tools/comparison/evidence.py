"""The statistics of a comparison: paired differences with honest errors, the mean and the level."""

import math
from collections.abc import Iterator
from typing import NamedTuple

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
# A level matters once it is further off than the reference's by this share of the values' size.
_LEVEL = 0.05
#: The intervals whose coverage is judged claim so much. They cover far less if they miss twice as
#: often as they claim to.
CLAIMED_COVERAGE, FAR_LESS_COVERAGE = 0.9, 0.8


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
    def is_clear_gain(self) -> bool:
        """Whether the row is clearly better than the other."""
        return self.is_clear and self.gain > 0

    @property
    def rests_on_two_points(self) -> bool:
        """Whether a difference that could matter is mostly that of one or two points."""
        is_judged = self.num_units >= LEAST_UNITS and _CLEAR_NATS < abs(self.gain) < math.inf
        return is_judged and self.share_of_two > 0.5


class Errors(NamedTuple):
    """How a row's predictions miss the elements of one site, averaged over the seeds."""

    #: Each element's predictive mean less its value, and the square of that.
    misses: np.ndarray
    squares: np.ndarray
    crps: float
    #: The values. A stored comparison may lack them.
    observed: np.ndarray | None


class Level(NamedTuple):
    """How far a predicted total is off."""

    site: str
    #: The mean miss, and the reference's.
    bias: float
    reference: float
    #: The mean value. None if values can be negative, so that a share of it means nothing.
    mean: float | None


def error_of_sum(scores: pd.Series, units: np.ndarray | None) -> float:
    """The standard error of the scores' sum.

    :param units: A label for each point. Points with one label, as of a group, are not independent.
    """
    with np.errstate(invalid="ignore"):
        centred = scores.to_numpy() - scores.to_numpy().mean()
    totals = centred if units is None else np.bincount(pd.factorize(units)[0], centred)
    if len(totals) < 2 or not np.isfinite(totals).all():
        return math.nan
    return float(totals.std(ddof=1) * math.sqrt(len(totals)))


def paired(
    scores: pd.Series, others: pd.Series, units: np.ndarray | None, noise: float, trimmed: float
) -> Difference:
    """The difference of two rows' scores on the same points.

    A point counts as a tie if it is impossible under both, or has an infinite density under either.

    :param units: As for :func:`error_of_sum`.
    :param noise: The error of the sum that comes from the seeds and the draws.
    :param trimmed: The share of the differences, at each end, that count as ties too.
    """
    is_tie = (scores == others) | (scores == math.inf) | (others == math.inf)
    differences = (scores - others).mask(is_tie, 0.0)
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


def harm(errors: dict[str, Errors], reference: dict[str, Errors]) -> tuple[str, float] | None:
    """The site whose mean is most harmed against the reference's, with the ratio of the RMSEs."""
    found: dict[str, float] = {}
    for name, ours, theirs in _matched(errors, reference):
        ratio = math.sqrt(ours.squares.mean() / theirs.squares.mean())
        if ratio > _HARM or (ratio > _HARM_IF_CLEAR and _is_clear(ours.squares - theirs.squares)):
            found[name] = ratio
    return max(found.items(), key=lambda item: item[1], default=None)


def level(
    errors: dict[str, Errors], reference: dict[str, Errors], units: np.ndarray | None
) -> Level | None:
    """The first site whose predicted total is clearly off, where the reference's is not."""
    for name, ours, theirs in _matched(errors, reference):
        if ours.observed is None:
            continue
        own = units if units is not None and len(units) == len(ours.misses) else None
        bias, other = float(ours.misses.mean()), float(theirs.misses.mean())
        is_further = abs(bias) - abs(other) > _LEVEL * np.abs(ours.observed).mean()
        # The training rows' chance moves both rows' levels, and the test does not count it.
        is_shared = abs(other) > abs(bias) / 2 and _is_clear(theirs.misses, own)
        if is_further and _is_clear(ours.misses, own) and not is_shared:
            return _level(name, ours, theirs)
    return None


def means(errors: dict[str, Errors], reference: dict[str, Errors]) -> tuple[float, Level] | None:
    """For the first site: the ratio of the RMSEs, and the level, whether or not they are off."""
    for name, ours, theirs in _matched(errors, reference):
        return math.sqrt(ours.squares.mean() / theirs.squares.mean()), _level(name, ours, theirs)
    return None


def covers_far_less(coverage: float, num_units: int) -> bool:
    """Whether the 90% intervals cover far less than that, beyond chance on so many units."""
    if num_units < LEAST_UNITS:
        return False
    error = math.sqrt(CLAIMED_COVERAGE * (1 - CLAIMED_COVERAGE) / num_units)
    return coverage <= min(FAR_LESS_COVERAGE, CLAIMED_COVERAGE - _CLEAR_ERRORS * error)


def _level(site: str, ours: Errors, theirs: Errors) -> Level:
    values = ours.observed
    mean = values.mean() if values is not None and values.min() >= 0 < values.max() else None
    return Level(site, float(ours.misses.mean()), float(theirs.misses.mean()), mean)


def _matched(
    errors: dict[str, Errors], reference: dict[str, Errors]
) -> Iterator[tuple[str, Errors, Errors]]:
    """The sites on which two rows can be judged."""
    if len(errors) == len(reference) == 1:  # two models may name their one site differently
        reference = dict(zip(errors, reference.values(), strict=True))
    for name in filter(reference.__contains__, errors):
        ours, theirs = errors[name].squares, reference[name].squares
        if len(ours) == len(theirs) >= LEAST_UNITS and 0 < theirs.mean() < math.inf:
            yield name, errors[name], reference[name]


def _is_clear(terms: np.ndarray, units: np.ndarray | None = None) -> bool:
    """Whether the sum of the terms is clearly not zero."""
    return abs(terms.sum()) > _CLEAR_ERRORS * error_of_sum(pd.Series(terms), units)


def _infinite(differences: pd.Series) -> float:
    """The gain where some points are impossible. The row with fewer is infinitely better."""
    balance = int((differences == math.inf).sum() - (differences == -math.inf).sum())
    return math.copysign(math.inf, balance) if balance else math.nan
