"""The tables about intervals and diagnoses."""

import pandas as pd

from benchmarks.common.records import read
from benchmarks.reports.intervals import BLOCK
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
    groups = read("slopes").groupby("name", sort=False)
    table = pd.DataFrame({"Repeats": BLOCK * groups.size()})
    table["Coverage"] = groups["covered"].mean().map("{:.2f}".format)
    return table.rename_axis("Design").reset_index()


def totals():
    groups = read("totals").groupby(["name", "part"], sort=False)
    columns = groups["covered"].mean(), groups["width"].median(), groups["width"].max()
    table = pd.concat(columns, axis=1).map("{:.2f}".format).reset_index()
    return table.set_axis(["Data", "Total of", "Coverage", "Median width", "Widest"], axis=1)


def draws():
    """The ideal interval holds 90% of a normal with the deviation of the misses."""
    groups = read("draws").groupby(["sharing", "name", "loss", "part"], sort=False)
    widths = groups["width"].median() / (2 * 1.645 * groups["miss"].std())
    cells = groups["covered"].mean().map("{:.2f}".format) + widths.map(" / {:.1f}".format)
    table = cells["in part"].unstack()[["total", "segment", "contrast"]].rename(columns=str.title)
    table["Total, whole draws"] = cells["whole"].unstack()["total"]
    return table.rename_axis(["Data", "Loss"]).reset_index()


def forecast():
    cells = read("forecast").set_index(["loss", "sharing"])["deviation"].map("{:.2f}".format)
    table = as_grid(cells).set_axis(["By default", "`per_row=False`"], axis=1)
    return table.rename_axis("Fit").reset_index()


def components():
    table = read("components").set_index(["name", "component"])
    cells = table[["statsmodels", "guide", "estimate", "se"]].map("{:.3g}".format).reset_index()
    return cells.set_axis(
        ["Data", "Component", "statsmodels", "The guide", "`estimate`", "`se`"], axis=1
    )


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


def groups_agreement():
    table = read("groups_agreement")
    table["gap"] = (table["estimate"] - table["their_estimate"]).abs() / table["their_se"]
    table["ratio"] = table["se"] / table["their_se"]
    groups = table.groupby("name", sort=False)
    low, high = groups["ratio"].min(), groups["ratio"].max()
    cells = {
        "Groups": groups["groups"].first().map("{:,}".format),
        "Largest gap, in errors": groups["gap"].max().map("{:.2f}".format),
        "Ratio of errors": low.map("{:.2f}".format) + high.map(" to {:.2f}".format),
    }
    names = {"single": "Simulated", "nested": "Simulated, nested", "crossed": "Simulated, crossed"}
    return pd.DataFrame(cells).rename(names).rename_axis("Data").reset_index()


def groups_coverage():
    names = {"slopes": "Slopes", "deviations": "Deviations", "effects": "Effects"}
    names |= {"half": "Total of 500 groups", "segments": "Of 50", "new": "Of 100 new"}
    table = read("groups_coverage").groupby("name", sort=False)[list(names)].mean()
    # A share such as 0.895 must not be rounded by the order in which pandas has summed it.
    cells = table.round(9).map("{:.2f}".format, na_action="ignore").rename(columns=names)
    return cells.rename_axis("Design").reset_index()


def groups_scaling():
    table = read("groups_scaling")
    table["layout"] += table["batched"].map({False: "", True: ", in batches"})
    table = table.set_index(["layout", "groups", "call"])
    seconds = as_rows(table["seconds"].map("{:.1f}".format))
    megabytes = as_rows(table["added_MB"].clip(lower=0).map(" ({:,.0f})".format))
    cells = (seconds + megabytes).rename_axis(["Layout", "Groups"]).reset_index()
    return cells.assign(Groups=cells["Groups"].map("{:,}".format))


def as_rows(cells):
    """The last level as columns, with everything in the order in which it appears."""
    return cells.unstack().loc[cells.index.droplevel(-1).unique(), cells.index.unique(-1)]


TABLES = (
    diagnosis,
    diagnosis_time,
    slopes,
    totals,
    draws,
    forecast,
    components,
    summary_errors,
    report_sizes,
    groups_agreement,
    groups_coverage,
    groups_scaling,
)
