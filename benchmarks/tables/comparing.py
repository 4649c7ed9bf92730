"""The tables about compare and tune."""

import pandas as pd

from benchmarks.common.records import read
from benchmarks.tables.panel import count

RELEASES = {"earlier": "Version 0.2.0", "this": "This version"}


def comparing_time():
    seconds = read("comparing").set_index("release").rename(index=RELEASES)
    table = seconds.map("{:.2f}".format).rename(columns="`{}` (s)".format)
    in_fits = seconds["compare"] / (seconds["fit"] + seconds["evaluate"])
    table["`compare`, in fits with their scoring"] = in_fits.map("{:.1f}".format)
    return table.rename_axis("").reset_index()


def coverage_verdicts():
    found = read("coverage_verdicts")
    groups = found.groupby(["counts", "losses"], sort=False)
    table = pd.DataFrame({"Coverage": groups["coverage"].median().map("{:.2f}".format)})
    table["Named"] = groups["is_named"].agg(count)
    return table.rename_axis(["Counts", "Rows beside the ELBO"]).reset_index()


TABLES = (comparing_time, coverage_verdicts)
