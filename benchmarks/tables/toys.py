"""The tables of simulated problems."""

from itertools import zip_longest

import pandas as pd

from benchmarks.common.records import read

TOYS = ["line", "sinusoid", "two modes", "line, right noise"]


# Masegosa (2020), for the line, the sinusoid and the two modes.
PAPER_TOYS = {
    ("2 particles", "Trace_ELBO"): (-12.99, -50.20, -18.82),
    ("2 particles", "PAC²"): (-9.71, -36.03, -12.72),
    ("2 particles", "PAC²_T"): (-6.93, -24.55, -8.55),
    ("ensemble of 3", "PAC²"): (None, -39.16, -13.30),
    ("ensemble of 3", "PAC²_T"): (None, -15.88, -4.00),
}


def paper():
    rows, results = [], read("paper")
    order = ["Trace_ELBO", "PAC²", "PAC²_T", "PAC²_T × 3", "PAC2Bayes", "PACmBayes"]
    for setting in (
        "2 particles",
        "ensemble of 3",
        "16 particles",
        "64 particles",
        "ensemble of 16",
    ):
        for loss in order:
            part = results[(results["setting"] == setting) & (results["loss"] == loss)]
            row, published = {"Guide": setting, "Loss": loss}, PAPER_TOYS.get((setting, loss), ())
            for toy, figure in zip_longest(TOYS, published):
                scores = part.loc[part["toy"] == toy, "mlpd"]
                text = f"{scores.mean():.2f} ± {scores.std():.2f}" if len(scores) else ""
                beside = f" (paper {figure:.2f})" if figure else ""
                row[toy.capitalize()] = text + beside
            rows += [row] if len(part) else []
    return pd.DataFrame(rows)


def rescoring():
    table = read("paper_rescoring").set_index("toy").map("{:.2f}".format)
    table.columns = ["Mean", "Standard deviation", "Best of 40"]
    return table.rename(str.capitalize).rename_axis("Toy").reset_index()


def outliers():
    means = read("outliers").groupby(["loss", "noise"])[["mlpd", "rmse"]].mean()
    cells = (means["mlpd"].map("{:.2f}".format) + means["rmse"].map(" / {:.2f}".format)).unstack()
    losses = ["PAC2Bayes", "PACmBayes"]
    order = ["clean", "Trace_ELBO", *losses, *(f"{loss}, robust" for loss in losses), "tune"]
    return cells.filter(order, axis=0).T.rename_axis("Noise").reset_index()


TABLES = (paper, rescoring, outliers)
