"""What ``diagnose`` returns, and its verdict, which claims no more than the test shows."""

import html
import textwrap
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from pyro_pac2m._runtime.messages import listed, pyplot
from pyro_pac2m._runtime.stored import Stored

_SHOWN = 12


@dataclass(repr=False)
class Diagnosis(Stored):
    """Where a model is wrong. It prints as the top of its table and its verdict."""

    #: One row for each latent element that the likelihood reads, the largest ``gain`` first. That
    #: is the nats gained if the element may vary from point to point, and ``spread`` the standard
    #: deviation that it then takes, in unconstrained space. ``p_value`` is corrected for the
    #: number of rows. A site of more than 32 elements has only one row, and a smaller site of
    #: group effects has one more, for all its elements at once.
    table: pd.DataFrame
    #: Labels of the table, the strongest first. It is empty if nothing stands out.
    suspects: list[str]
    #: The points that the fit explains worst: their ``score``, and ``is_outlier`` for those that
    #: lie far beyond the others. The index holds positions. It is named ``row``, or ``point`` if
    #: the points do not come from one table, or ``shuffled row`` for a loader that shuffles.
    worst_points: pd.DataFrame
    #: What stands out, and what to try.
    verdict: str
    #: As for :func:`evaluate`, on these data.
    calibration: pd.DataFrame | None

    def plot(self) -> Any:
        """A matplotlib figure of the gains and the calibration."""
        figure, (gains, calibration) = pyplot().subplots(
            1, 2, figsize=(10, 4), layout="constrained"
        )
        shown = self.table.head(_SHOWN).iloc[::-1]
        colours = ["C3" if label in self.suspects else "lightgrey" for label in shown.index]
        gains.barh(list(shown.index), shown["gain"], color=colours)
        gains.set(title="If one latent varied from point to point", xlabel="nats gained")
        calibration.plot([0, 1], [0, 1], color="grey", linestyle=":")
        if self.calibration is not None:
            calibration.plot(self.calibration["claimed"], self.calibration["observed"], ".-")
        calibration.set(title="Calibration", xlabel="claimed share", ylabel="observed share")
        return figure

    def __repr__(self) -> str:
        table = self.table.head(_SHOWN).to_string(float_format="{:.3g}".format)
        return (f"{table}\n\n" if len(self.table) else "") + textwrap.fill(self.verdict, 100)

    def _repr_html_(self) -> str:
        table = self.table.head(_SHOWN).to_html(float_format="{:.3g}".format)
        return f"{table}<p>{html.escape(self.verdict)}</p>"


_ROBUST = "PAC2Bayes(robustness=0.03)"
_TIME = (
    "The test does not look for correlation between rows, so if they are in time order, check the "
    "residuals for that first."
)
_WIDER = {
    "Poisson": "NegativeBinomial",
    "Binomial": "BetaBinomial",
    "Normal": "StudentT",
    "Exponential": "Weibull",
}


@dataclass
class Findings:
    """What the diagnosis has learned so far."""

    num_points: int
    converged: bool | None
    #: Why the test does not apply, if it does not.
    obstacle: str | None = None
    #: Those of the data sites' distributions, such as "Poisson".
    families: set[str] = field(default_factory=set)
    suspects: list[str] = field(default_factory=list)
    #: Their positions. The index is named for what it counts, such as "row".
    outliers: pd.Index = field(default_factory=lambda: pd.Index([]))
    #: Whether the other points pass the test, once the outliers are left out.
    rest_fits: bool = False
    #: A site whose scale counts its points more than once.
    weighted: str | None = None
    has_whole_sites: bool = False
    #: The nats by which the best centre beats the guide's, and how many elements were refitted.
    centre_gap: float = 0.0
    num_free: int = 0

    def verdict(self, table: pd.DataFrame) -> str:
        """What stands out, what to try, and at most one caveat."""
        if self.obstacle:
            return (
                f"The test cannot apply, because {self.obstacle}. To learn whether another loss "
                "helps, run compare."
            )
        return " ".join(filter(None, [*self._finding(table), _TIME, self._caveat()]))

    def _finding(self, table: pd.DataFrame) -> list[str]:
        family = min(self.families) if len(self.families) == 1 else None
        wider = f", such as {_WIDER[family]}" if family in _WIDER else ""
        far = self._far_points()
        if far and (self.rest_fits or not self.suspects):
            rest = ", and the test finds no misfit in the others" if self.rest_fits else ""
            return [
                f"{far}{rest}.",
                f"Check those outliers; if they must stay, try {_ROBUST}, or a likelihood with "
                f"heavier tails{wider}.",
            ]
        if not self.suspects:
            return [
                f"In {self.num_points} points, no latent stands out as wanting to vary from point "
                "to point.",
                "The test looks for extra spread only. With several modes, skew or a missing "
                "feature, another loss or guide may still gain much, which compare would show.",
            ]
        name, (gain, spread, _) = self.suspects[0], table.to_numpy()[0]
        advice = "Try PACmBayes()"
        if far:
            advice = f"But {far} and may sway that, so check the data; then try {_ROBUST}"
        return [
            f"The data as a whole vary more than the model allows (p = {_p(table)}), and letting "
            f"'{name}' vary from point to point, by about {spread:.2g}, would gain most: "
            f"{gain / self.num_points:.2g} nats per point.",
            f"{advice}, or change the model: give each point its own '{name}', or use a wider "
            f"likelihood{wider}.",
        ]

    def _far_points(self) -> str | None:
        rows, count = self.outliers.tolist(), len(self.outliers)
        if not rows:
            return None
        named = f"{self.outliers.name}{'s' * (count > 1)} {listed(rows)}"
        named = named if count <= 5 else "see worst_points"
        return (
            f"{count} of the {self.num_points} points {'lies' if count == 1 else 'lie'} far "
            f"from the model ({named})"
        )

    def _caveat(self) -> str | None:
        is_far = self.centre_gap > max(5.0, self.num_free, 0.01 * self.num_points)
        if self.converged is False:
            return "The fit had not converged, so the test refitted its centre; train for longer."
        if self.has_whole_sites:
            return "The large sites were tested as wholes at the guide's centre, so this is rough."
        if is_far:
            return (
                f"The guide's centre is {self.centre_gap:.0f} nats short of the best one, where "
                "the test was made, so an ELBO fit would not have converged."
            )
        return None


def _p(table: pd.DataFrame) -> str:
    return f"{max(table['p_value'].min(), 1e-99):.1g}"
