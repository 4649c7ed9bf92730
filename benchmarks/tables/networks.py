"""The tables about neural networks."""

import pandas as pd

from benchmarks.common.records import read
from benchmarks.tables.layout import as_grid

# Masegosa (2020), for MAP or the ELBO, PAC² and PAC²_T.
PAPER_FASHION = {
    ("classification", "MAP"): (-0.412, None, None),
    ("classification", "mean field"): (-0.360, -0.356, -0.361),
    ("classification", "ensemble of 3"): (None, -0.348, -0.407),
    ("binary pixels", "MAP"): (-104.7, None, None),
    ("binary pixels", "mean field"): (-103.2, -99.9, -100.7),
    ("normal pixels", "MAP"): (-420_285, None, None),
    ("normal pixels", "mean field"): (-414_233, -396_682, -409_604),
}
MC_DROPOUT = {"concrete": -2.93, "energy": -1.21, "power": -2.80, "wine-red": -0.93, "yacht": -1.25}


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


def gain(row, digits):
    return f"{row['gain']:+,.{digits}f} ± {row['gain_se']:,.{digits}f}"


def uci():
    columns = {}
    for name, part in read("uci").groupby("name"):
        scores = part.pivot(index="split", columns="loss", values=["mlpd", "tuned"])
        elbo = scores["mlpd", "ELBO"]
        column = {"ELBO": f"{elbo.mean():.3f} ± {elbo.sem():.3f}"}
        for label, key in {
            "Gain: tempered ELBO, tuned": ("tuned", "ELBO"),
            "Gain: PAC2Bayes": ("mlpd", "PAC2Bayes"),
            "Gain: PAC2Bayes, tuned": ("tuned", "PAC2Bayes"),
            "Gain: PACmBayes": ("mlpd", "PACmBayes"),
            "Gain: PACmBayes, tuned": ("tuned", "PACmBayes"),
        }.items():
            gains = scores[key] - elbo
            column[label] = gain({"gain": gains.mean(), "gain_se": gains.sem()}, 3)
        best = scores["tuned", "PACmBayes"]
        column["PACmBayes, tuned"] = f"{best.mean():.3f} ± {best.sem():.3f}"
        column["MC dropout (published)"] = f"{MC_DROPOUT[name]:.2f}"
        columns[name] = column
    return pd.DataFrame(columns).rename_axis("").reset_index()


def fashion():
    results = pd.concat([read("fashion"), read("fashion_tempered")])
    rows, results = [], results.set_index(["task", "guide", "loss"]).sort_index()
    for (task, guide), published in PAPER_FASHION.items():
        part = results.loc[task, guide]
        digits = {"classification": 3, "binary pixels": 1, "normal pixels": 0}[task]
        beside = dict(zip(["Trace_ELBO", "PAC²", "PAC2Bayes"], published, strict=True))
        row = {"Task": task, "Guide": guide}
        for loss in ("Trace_ELBO", "tempered ELBO", "PAC²", "PAC2Bayes", "PACmBayes"):
            row[loss] = ""
            if loss in part.index:
                cell = [f"{part.loc[loss, 'mlpd']:,.{digits}f}"]
                cell += [] if loss == "Trace_ELBO" else [f"gain {gain(part.loc[loss], digits)}"]
                cell += [f"paper {beside[loss]:,.{digits}f}"] if beside.get(loss) else []
                cell += [f"weight {part.loc[loss, 'kl_weight']:g}"] if "tempered" in loss else []
                row[loss] = "<br>".join(cell)
        rows.append(row)
    return pd.DataFrame(rows)


def peers():
    """Errors are over the splits where there are five, and else over the test rows."""
    groups = read("peers").groupby(["method", "name"], sort=False)
    errors = groups["mlpd"].sem().where(groups.size() >= 5, groups["se"].mean())
    cells = groups["mlpd"].mean().map("{:.3f}".format) + errors.map(" ± {:.3f}".format)
    cells += groups["seconds"].mean().map("<br>{:.0f} s".format)
    return as_grid(cells).T.rename_axis("Data").reset_index()


def trained():
    results = read("trained")
    scores = results.pivot_table("mlpd", ["data", "split"], "method", sort=False)
    gains = scores.sub(scores["plain"], axis=0).groupby("data", sort=False)
    table = gains.mean().map("{:+.3f}".format) + gains.sem().map(" ± {:.3f}".format)
    table["plain"] = scores["plain"].groupby("data").mean().map("{:.3f}".format)
    table.loc["Mean seconds"] = results.groupby("method")["seconds"].mean().map("{:.1f}".format)
    return table.rename_axis("Data").reset_index()


def serving():
    ms = read("serving").set_index("call")["ms"]
    cells = (1000 * ms).map("{:.0f}".format) + (ms / ms.iloc[0]).map(" ({:.1f}×)".format)
    return cells.rename("Microseconds").rename_axis("Call").reset_index()


TABLES = (trained, serving, networks, ordinary_code, distributions, uci, fashion, peers)
