"""What ``diagnose`` returns."""

import html
import textwrap
from dataclasses import dataclass
from typing import Any

import pandas as pd

from pyro_pac2m._internals.stored import Stored
from pyro_pac2m.messages import pyplot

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
