"""The picture of a comparison."""

from typing import Any

import pandas as pd

from pyro_pac2m._runtime.messages import pyplot


def plot_comparison(
    table: pd.DataFrame,
    history: pd.DataFrame,
    calibrations: dict[str, pd.DataFrame | None],
    reference: str,
) -> Any:
    """Three panels: the gains, the calibration and the training curves."""
    figure, (gains, calibration, training) = pyplot().subplots(
        1, 3, figsize=(13, 4), layout="constrained"
    )
    colours = {name: f"C{i}" for i, name in enumerate(history["name"].unique())}

    for position, (name, row) in enumerate(table.iterrows()):
        gains.errorbar(
            row["elpd_diff"], position, xerr=2 * row["dse"], fmt="o", capsize=4, c=colours.get(name)
        )
    gains.axvline(0, color="grey", linestyle=":")
    gains.set_yticks(range(len(table)), [str(name) for name in table.index])
    gains.set(ylim=(len(table) - 0.5, -0.5), title="Held-out gain")
    gains.set_xlabel(f"elpd minus that of {reference}, ± 2 dse")

    calibration.plot([0, 1], [0, 1], color="grey", linestyle=":")
    for name, curve in calibrations.items():
        if curve is not None:
            calibration.plot(curve["claimed"], curve["observed"], ".-", color=colours[name])
    quantity = "coverage" if "coverage_90" in table else "accuracy"
    calibration.set(xlabel=f"claimed {quantity}", ylabel=f"observed {quantity}")
    is_empty = all(curve is None for curve in calibrations.values())
    calibration.set_title("Calibration" + (": not available" if is_empty else ""))

    curves = history.groupby(["step", "name"])["log_predictive"].mean().dropna()
    for name in colours if len(curves) else ():
        training.plot(
            curves[curves.index.isin([name], "name")].droplevel(1), c=colours[name], label=name
        )
    settled = curves[curves.index.get_level_values("step") >= history["step"].max() / 10]
    if settled.max() > settled.min() > -float("inf"):  # the first steps would flatten the rest
        margin = 0.25 * (settled.max() - settled.min())
        training.set_ylim(settled.min() - margin, settled.max() + margin)
        training.legend()
    training.set(xlabel="step", ylabel="log predictive density per point", title="Training data")
    return figure
