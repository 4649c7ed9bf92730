"""The tables about raw data and the sign of convergence."""

import pandas as pd

from benchmarks.common.records import read
from benchmarks.tables.panel import count


def raw_data():
    results = read("raw_data").query("not case.str.startswith('Nile')")
    worst = results.groupby("case", sort=False)[["distance", "seconds"]].max()
    cells = worst["distance"].map("{:.2f}".format), worst["seconds"].map("{:.1f}".format)
    return pd.concat(cells, axis=1).reset_index().set_axis(["Data", "Distance", "Seconds"], axis=1)


def local_level():
    results = read("raw_data").query("case.str.startswith('Nile') and seed == 0")
    truth = results[["true_first", "true_second"]].dropna().iloc[0]
    rows = [["statsmodels", "", *truth.map("{:.0f}".format), ""]]
    for row in results.sort_values("case", kind="stable").itertuples():
        cells = f"{row.first:.0f}", f"{row.second:.0f}", f"{row.distance:.1f}"
        rows.append([row.guide, row.case.removeprefix("Nile, "), *cells])
    return pd.DataFrame(rows, columns=["Fit", "Latents", "Noise", "Step", "Distance"])


def raw_panel():
    results, rows = read("raw_panel"), []
    scores = results.pivot(index="name", columns="columns", values="mlpd")
    for columns in ("raw", "centred"):
        gaps, part = (
            scores[columns] - scores["standardised"],
            results[results["columns"] == columns],
        )
        misses = ", ".join(f"{name} {gap:+.2f}" for name, gap in gaps[gaps.abs() > 0.02].items())
        rows.append([columns, count(part["converged"].eq(True)), count(gaps.abs() <= 0.02), misses])
    return pd.DataFrame(rows, columns=["Columns", "Converged", "Within 0.02", "The others"])


def unseen():
    """How much higher the loss ends under "auto" than after the plain steps."""
    results = read("unseen")
    values = results.pivot(index=["name", "loss"], columns="schedule", values="value")
    excess = (values["auto"] - values["plain"]).unstack()
    cells = excess.loc[results["name"].unique(), results["loss"].unique()].map("{:+.3f}".format)
    return cells.rename_axis("Model").reset_index()


def convergence():
    table, labels = read("convergence"), ["under 0.003", "0.003 to 0.03", "0.03 to 0.1", "over 0.1"]
    bins = pd.cut(table["shortfall"], [-1, 0.003, 0.03, 0.1, float("inf")], labels=labels)
    flagged = table["converged"].ne(True).groupby(bins, observed=True).agg(count)
    return flagged.reset_index().set_axis(
        ["True shortfall per point", "Called unconverged"], axis=1
    )


TABLES = (raw_data, local_level, raw_panel, unseen, convergence)
