"""The tables of docs/networks.md."""

import pandas as pd

from results import read


def networks():
    ms = read("networks").pivot_table("ms", "step", "network", sort=False)
    table = ms.map("{:.1f}".format) + (ms / ms.iloc[0]).map(" ({:.2f}×)".format)
    return table.rename_axis("Step").reset_index()


def ordinary_code():
    table = read("ordinary_code")
    ratios = table["ratio"].map("{:.1f}×".format)
    return pd.DataFrame({"Model": table["model"], "Engine": table["engine"], "Step": ratios})


def distributions():
    rows = []
    for use, part in read("distributions").query("engine != 'none'").groupby("use"):
        slow = part["distribution"][part["engine"] != "vmap"]
        rows.append((use.title(), f"{len(part) - len(slow)} of {len(part)}", ", ".join(slow)))
    return pd.DataFrame(rows, columns=["Role", "On vmap", "The others"])


TABLES = (networks, ordinary_code, distributions)
