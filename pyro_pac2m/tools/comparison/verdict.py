"""Puts a comparison into words: first the finding, then what to ship, then the caveats."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyro_pac2m._runtime.messages import listed
from pyro_pac2m.tools.comparison.evidence import ENOUGH_UNITS, LEAST_UNITS, Difference, Level


class Harm(NamedTuple):
    """How a row harms the predictive mean."""

    site: str
    #: Its RMSE over the reference's.
    ratio: float
    #: What to try instead, unless a row of the table already does that.
    cure: str | None


class Undercoverage(NamedTuple):
    """The best row's 90% intervals cover far less than that."""

    coverage: float
    #: What to do about it, as a sentence.
    advice: str


@dataclass
class Verdict:
    """All that a verdict says. The dicts are by row, best first, and leave out the reference."""

    reference: Any
    best: Any
    differences: dict[Any, Difference]
    num_points: int
    #: "points", "rows" or "groups": whichever are independent.
    unit: str
    harms: dict[Any, Harm]
    #: The rows whose predicted total is clearly off.
    levels: dict[Any, Level]
    #: If the best row is not the reference: its RMSE over the reference's, and its level.
    means: tuple[float, Level] | None
    undercoverage: Undercoverage | None
    #: By row, the reference included: how many points have a score of -inf, and the labels of
    #: those that have +inf.
    impossible: dict[Any, int]
    spikes: dict[Any, list[Any]]
    #: Whole sentences on the runs themselves.
    caveats: list[str]

    def text(self) -> str:
        """A few plain sentences."""
        sentences = self._finding() + (self._harm() + self._level() or self._sound())
        sentences += self._coverage() + self._spikes() + self._evidence() + self.caveats
        return " ".join(sentence.rstrip(".") + "." for sentence in sentences)

    def _finding(self) -> list[str]:
        reference, differences = self.reference, self.differences
        own = differences.get(self.best)
        if self.best != reference and not (own and own.is_clear_gain):
            return [f"{reference} has no usable score, and {self.best} ranks first of the others"]
        if not differences:
            return ["There is nothing to compare"]
        count = next(iter(differences.values())).num_units
        if count < LEAST_UNITS:
            return [f"With {count} held-out {self.unit}, there are too few to judge"]
        better = [name for name, found in differences.items() if found.is_clear_gain]
        worse = [name for name, found in differences.items() if found.is_clear and found.gain < 0]
        sentences = [f"Nothing predicts held-out data clearly better than {reference}"]
        if better:
            sentences = [
                f"{better[0]} predicts held-out data better than {reference}, "
                f"by {self._margins(better[:1])} nats per point"
            ]
        if others := better[1:]:
            sentences += [
                f"So {_verb(others, 'does', 'do')} {listed(others)}, by {self._margins(others)}"
            ]
        if worse:
            sentences += [
                f"{listed(worse)} {_verb(worse, 'is', 'are')} worse, by {self._margins(worse)}"
            ]
        return sentences

    def _harm(self) -> list[str]:
        sentences, best = [], self.differences.get(self.best)
        for name, (site, ratio, cure) in self.harms.items():
            size = f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.3g}"
            wins = self.differences[name].is_clear_gain
            sentences.append(
                f"{'But ' if wins else ''}{name} harms the predictive mean of '{site}': its RMSE "
                f"is {size} times that of {self.reference}"
            )
            if cure and wins and (best is None or best.gain < self.differences[name].gain):
                sentences.append(f"To keep the gain without the harm, try {cure}")
        if sentences:
            use = " for single points" if self.best in self.levels else ""
            sentences.append(f"Of these rows, ship {self.best}{use}")
        return sentences

    def _level(self) -> list[str]:
        sentences = []
        for site, shared in {level.site: level for level in self.levels.values()}.items():
            misses = listed(
                f"{_off(level.bias, level.mean)} under {name}"
                for name, level in self.levels.items()
                if level.site == site
            )
            sentences.append(
                f"The predicted total of '{site}' is {misses}, against "
                f"{_off(shared.reference, shared.mean)} under {self.reference}"
            )
        if sentences:
            winners = (name for name, found in self.differences.items() if found.is_clear_gain)
            sound = (name for name in winners if name not in self.levels | self.harms)
            best = next(sound, self.reference)
            sentences.append(f"The best row with no sign of a wrong level is {best}")
            sentences.append("For any row, predict_totals corrects the level")
        return sentences

    def _sound(self) -> list[str]:
        if self.means is None:
            return []
        ratio, level = self.means
        return [
            f"{self.best} keeps the mean of '{level.site}': its RMSE is {ratio:.2f} times that of "
            f"{self.reference}, and its predicted total is {_off(level.bias, level.mean)}, "
            f"against {_off(level.reference, level.mean)}"
        ]

    def _coverage(self) -> list[str]:
        if self.undercoverage is None:
            return []
        coverage, advice = self.undercoverage
        return [
            f"The 90% intervals of {self.best} cover only {coverage:.0%} of the held-out values",
            advice,
        ]

    def _spikes(self) -> list[str]:
        if not self.spikes:
            return []
        names, points = list(self.spikes), next(iter(self.spikes.values()))
        more = f" and {len(points) - 1} more" if points[1:] else ""
        return [
            f"{listed(names)} {_verb(names, 'scores', 'score')} +inf, which wins nothing: the "
            f"density is infinite at point {points[0]}{more}",
            "That is a fault of the model, so score the probability of each rounded value's bin, "
            "or use a bounded density",
        ]

    def _evidence(self) -> list[str]:
        sentences = []
        if self.impossible:
            sentences.append(
                f"The score is infinite for {listed(self.impossible)}, because up to "
                f"{max(self.impossible.values())} of the held-out points have zero density; look "
                "for bad values in the data"
            )
        if fragile := [name for name, d in self.differences.items() if d.rests_on_two_points]:
            sentences.append(f"One or two points carry most of the difference of {listed(fragile)}")
        count = min((found.num_units for found in self.differences.values()), default=0)
        if LEAST_UNITS <= count < ENOUGH_UNITS:
            sentences.append(
                f"There are only {count} held-out {self.unit}, too few for exact errors"
            )
        return sentences

    def _margins(self, names: list[Any]) -> str:
        """The sizes of the rows' differences per point, each with its error."""
        pairs = [(abs(self.differences[n].gain), self.differences[n].error) for n in names]
        return listed(
            "infinitely many"
            if math.isinf(gain)
            else f"{gain / self.num_points:.3f} ± {error / self.num_points:.3f}"
            for gain, error in pairs
        )


def _off(bias: float, mean: float | None) -> str:
    """How far a total is off: in percent of the values' mean, if that has a meaning."""
    side = "too high" if bias > 0 else "too low"
    if mean is None:
        return f"{side} by {abs(bias):.2g} per value"
    return f"{abs(bias) / mean:,.{0 if abs(bias) > 0.1 * mean else 1}%} {side}"


def _verb(names: list[Any], singular: str, plural: str) -> str:
    return singular if len(names) == 1 else plural
