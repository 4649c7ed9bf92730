"""The picture of a comparison."""

from typing import Any

import pandas as pd

from pyro_pac2m._runtime.messages import pyplot

# In inches, so that three panels fill a notebook's width.
_PANEL_WIDTH, _PANEL_HEIGHT = 13 / 3, 4


def plot_comparison(
    table: pd.DataFrame,
    history: pd.DataFrame,
    calibrations: dict[str, pd.DataFrame | None],
    reference: str,
) -> Any:
    """A figure of the gains, the calibration and, if there is a history, the training curves.

    :param calibrations: By row, the claimed against the observed frequencies.
    """
    num_panels = 3 if len(history) else 2
    size = (_PANEL_WIDTH * num_panels, _PANEL_HEIGHT)
    figure, panels = pyplot().subplots(1, num_panels, figsize=size, layout="constrained")
    names = dict.fromkeys([*history["name"].unique(), *calibrations])
    colours = {name: f"C{number}" for number, name in enumerate(names)}
    _plot_gains(panels[0], table, reference, colours)
    quantity = "coverage" if "coverage_90" in table else "accuracy"
    _plot_calibration(panels[1], calibrations, quantity, colours)
    if len(history):
        _plot_training(panels[2], history, colours)
    return figure


def _plot_gains(axes: Any, table: pd.DataFrame, reference: str, colours: dict[Any, str]) -> None:
    for position, (name, row) in enumerate(table.iterrows()):
        axes.errorbar(
            row["elpd_diff"], position, xerr=2 * row["dse"], fmt="o", capsize=4, c=colours.get(name)
        )
    axes.axvline(0, color="grey", linestyle=":")
    axes.set_yticks(range(len(table)), [str(name) for name in table.index])
    axes.set(ylim=(len(table) - 0.5, -0.5), title="Held-out gain")
    axes.set_xlabel(f"elpd minus that of {reference}, ± 2 dse")


def _plot_calibration(
    axes: Any, curves: dict[str, pd.DataFrame | None], quantity: str, colours: dict[Any, str]
) -> None:
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    for name, curve in curves.items():
        if curve is not None:
            axes.plot(curve["claimed"], curve["observed"], ".-", color=colours[name])
    axes.set(xlabel=f"claimed {quantity}", ylabel=f"observed {quantity}")
    is_empty = all(curve is None for curve in curves.values())
    axes.set_title("Calibration" + (": not available" if is_empty else ""))


def _plot_training(axes: Any, history: pd.DataFrame, colours: dict[Any, str]) -> None:
    curves = history.groupby(["step", "name"])["log_predictive"].mean().dropna()
    for name in colours if len(curves) else ():
        own = curves[curves.index.isin([name], "name")].droplevel(1)
        axes.plot(own, c=colours[name], label=name)
    # The first tenth of the steps would flatten the rest, so it does not set the limits.
    settled = curves[curves.index.get_level_values("step") >= history["step"].max() / 10]
    if settled.max() > settled.min() > -float("inf"):
        margin = 0.25 * (settled.max() - settled.min())
        axes.set_ylim(settled.min() - margin, settled.max() + margin)
        axes.legend()
    axes.set(xlabel="step", ylabel="log predictive density per point", title="Training data")
