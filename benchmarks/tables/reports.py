"""The tables about intervals and diagnoses."""

import pandas as pd

from benchmarks.common.records import read
from benchmarks.tables.layout import as_grid
from benchmarks.tables.panel import count


def diagnosis():
    groups = read("diagnosis").groupby(["family", "fault"], sort=False)
    table = groups[["flagged", "first"]].agg(count).reset_index()
    table.loc[table["fault"] == "none", "first"] = ""
    return table.set_axis(["Likelihood", "Fault", "Flagged", "Ranked first"], axis=1)


def diagnosis_time():
    table = read("diagnosis_time").round(1)
    return table.set_axis(["Rows", "1,000 steps of Trace_ELBO (s)", "`diagnose` (s)"], axis=1)


def slopes():
    means = read("slopes").groupby(["name", "loss"], sort=False).mean()
    cells = means["covered"].map("{:.2f}".format) + means["covered_by_guide"].map(
        " ({:.2f})".format
    )
    return as_grid(cells).rename_axis("Data").reset_index()


def totals():
    groups, cells = read("totals").groupby(["name", "loss"], sort=False), {}
    for rows in (300, 3000):
        covered, width = groups[f"covered_{rows}"].mean(), groups[f"width_{rows}"].median()
        text = covered.map("{:.2f}".format) + width.map(" / {:.2f}".format)
        cells |= {f"{loss}, {rows:,} rows": part for loss, part in as_grid(text).items()}
    return pd.DataFrame(cells).rename_axis("Data").reset_index()


def summary_errors():
    groups = read("summary_errors").groupby("against", sort=False)
    table = pd.DataFrame({"Sets": groups.size()})
    for name in ("se", "spread"):
        low, high = groups[f"{name}_min"].min(), groups[f"{name}_max"].max()
        table[f"`{name}`"] = low.map("{:.2f}".format) + high.map(" to {:.2f}".format)
    return table.rename_axis("Against").reset_index()


def report_sizes():
    table = read("report_sizes").set_index("case")
    cells = table.map("{:,.0f}".format).assign(seconds=table["seconds"].map("{:.1f}".format))
    names = ["Call", "Rows", "Features", "Seconds", "MB added", "MB in all"]
    return cells.reset_index().set_axis(names, axis=1)


TABLES = (diagnosis, diagnosis_time, slopes, totals, summary_errors, report_sizes)
