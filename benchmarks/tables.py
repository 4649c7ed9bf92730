"""Rewrites the tables of the manual and the README from the CSV files in results/."""

import re
from itertools import zip_longest
from pathlib import Path

import pandas as pd

import network_tables
import panel_tables
import raw_tables
from results import read

DOCS = Path(__file__).parents[1] / "docs"
PLACE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

TOYS = ["line", "sinusoid", "two modes", "line, right noise"]
# Masegosa (2020), for the line, the sinusoid and the two modes.
PAPER_TOYS = {
    ("2 particles", "Trace_ELBO"): (-12.99, -50.20, -18.82),
    ("2 particles", "PAC²"): (-9.71, -36.03, -12.72),
    ("2 particles", "PAC²_T"): (-6.93, -24.55, -8.55),
    ("ensemble of 3", "PAC²"): (None, -39.16, -13.30),
    ("ensemble of 3", "PAC²_T"): (None, -15.88, -4.00),
}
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
BASELINE = "Trace_ELBO, 1 particle"


def gain(row, digits):
    return f"{row['gain']:+,.{digits}f} ± {row['gain_se']:,.{digits}f}"


def speed():
    ms = read("speed").pivot_table("ms", "step", "model", sort=False)
    table = ms.map("{:.2f}".format) + (ms / ms.loc[BASELINE]).map(" ({:.2f}×)".format)
    return table.rename_axis("Step").reset_index()


def compilation():
    rows = []
    for model, part in read("speed").groupby("model", sort=False):
        ms, start_up = (part.set_index("step")[column] for column in ("ms", "start_up_s"))
        seconds = start_up["PAC2Bayes, compiled"]
        steps = 1000 * seconds / (ms["PAC2Bayes"] - ms["PAC2Bayes, compiled"])
        ratios = (ms["fit, compiled"] / ms[["NumPyro, jitted", "NumPyro, scanned"]]).map(
            "{:.2f}×".format
        )
        rows.append((model, f"{seconds:.0f}", f"{round(steps, -2):,.0f}", *ratios))
    rivals = ["`fit` against NumPyro's jitted step", "Against its scan"]
    return pd.DataFrame(rows, columns=["Model", "Seconds to compile", "Pays after steps", *rivals])


def reach():
    counts = read("reach")["engine"].value_counts()
    shares = (counts / counts.sum()).map("{:.0%}".format)
    return pd.DataFrame({"Cases": counts, "Share": shares}).rename_axis("Engine").reset_index()


def memory():
    table = read("memory")
    for column in ("points", "chunk", "MB", "ms"):
        table[column] = table[column].map("{:,.0f}".format, na_action="ignore")
    names = {"case": "Case", "points": "Points", "particles": "Particles", "chunk": "Chunk"}
    return table.rename(columns=names)


def paper():
    rows, results = [], read("paper")
    order = ["Trace_ELBO", "PAC²", "PAC²_T", "PAC²_T × 3", "PAC2Bayes", "blend", "PACmBayes"]
    results["setting"] = results["setting"].str.removesuffix(", blend")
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
    order = [
        "clean",
        "Trace_ELBO",
        "PAC2Bayes",
        "blend",
        "mean term",
        "PAC2Bayes, robust",
        "blend, robust",
        "mean term, robust",
        "tune",
    ]
    return cells.filter(order, axis=0).T.rename_axis("Noise").reset_index()


def diagnosis():
    groups = read("diagnosis").groupby(["family", "fault"], sort=False)
    table = groups[["flagged", "first"]].agg(panel_tables.count).reset_index()
    table.loc[table["fault"] == "none", "first"] = ""
    return table.set_axis(["Likelihood", "Fault", "Flagged", "Ranked first"], axis=1)


def diagnosis_time():
    table = read("diagnosis_time").round(1).astype(object)
    return table.set_axis(["Rows", "1,000 steps of Trace_ELBO (s)", "`diagnose` (s)"], axis=1)


def scoring():
    table = read("scoring").rename(columns={"what": "What", "value": "Cost"})
    return table.map(lambda value: value if isinstance(value, str) else f"{value:.3g}")


def known_models():
    table = read("known_models")
    cost = (table["ours_ms"] / table["elbo_ms"]).map("{:.1f}×".format)
    return pd.DataFrame({"Model": table["model"], "Engine": table["engine"], "Step": cost})


def scaling():
    table = read("scaling").set_index("case").map("{:,.0f}".format).reset_index()
    return table.set_axis(["Case", "Size", "ms", "ms at ten times the size"], axis=1)


def cold_start():
    table = read("cold_start").pivot_table("seconds", "way", "model", sort=False)
    return table.map("{:.1f}".format).rename_axis("Seconds for 2,000 steps").reset_index()


def vae_particles():
    gains = read("vae_particles").groupby("loss")["gain"].mean()
    cells = {
        f"{count} particles": {
            n: f"{gains[f'{n}({count})']:+.3f}" for n in ("PAC2Bayes", "PACmBayes")
        }
        for count in (2, 4, 8, 16)
    }
    return pd.DataFrame(cells).rename_axis("Gain per picture").reset_index()


def uci_tune():
    tuned, others = read("uci_tune").set_index(["name", "split"])["mlpd"], read("uci")
    others = others.set_index(["loss", "name", "split"]).sort_index()
    rows = {
        "ELBO": others.loc["ELBO", "mlpd"].loc[tuned.index],
        "PACmBayes, tuned": others.loc["PACmBayes", "tuned"].loc[tuned.index],
        "`tune`": tuned,
    }
    groups = pd.DataFrame(rows).groupby("name")
    table = groups.mean().map("{:.3f}".format) + groups.sem().map(" ± {:.3f}".format)
    return table.T.rename_axis("").reset_index()


def speed_headline():
    ms = read("speed").pivot_table("ms", "step", "model", sort=False)
    rows = {"`PAC2Bayes()`": "PAC2Bayes", "`PAC2Bayes(compile=True)`": "PAC2Bayes, compiled"}
    table = (ms / ms.loc[BASELINE]).loc[list(rows.values())].map("{:.2f}×".format)
    table.columns = ["Linear model", "8-50-1 network", "784-20-10 network"]
    return table.set_axis(list(rows)).rename_axis("").reset_index()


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
    results = pd.concat([read("fashion"), read("fashion_tempered"), read("fashion_blend")])
    rows, results = [], results.set_index(["task", "guide", "loss"]).sort_index()
    for (task, guide), published in PAPER_FASHION.items():
        part = results.loc[task, guide]
        digits = {"classification": 3, "binary pixels": 1, "normal pixels": 0}[task]
        beside = dict(zip(["Trace_ELBO", "PAC²", "PAC2Bayes"], published, strict=True))
        row = {"Task": task, "Guide": guide}
        for loss in ("Trace_ELBO", "tempered ELBO", "PAC²", "PAC2Bayes", "blend", "PACmBayes"):
            row[loss] = ""
            if loss in part.index:
                cell = [f"{part.loc[loss, 'mlpd']:,.{digits}f}"]
                cell += [] if loss == "Trace_ELBO" else [f"gain {gain(part.loc[loss], digits)}"]
                cell += [f"paper {beside[loss]:,.{digits}f}"] if beside.get(loss) else []
                cell += [f"weight {part.loc[loss, 'kl_weight']:g}"] if "tempered" in loss else []
                row[loss] = "<br>".join(cell)
        rows.append(row)
    return pd.DataFrame(rows)


TABLES = {
    table.__name__: table
    for table in (
        *(speed, speed_headline, compilation, cold_start, reach, known_models, scaling, memory),
        *(paper, rescoring, uci, uci_tune, fashion, outliers, vae_particles),
        *(diagnosis, diagnosis_time, scoring),
        *network_tables.TABLES,
        *raw_tables.TABLES,
        *panel_tables.TABLES,
    )
}


def markdown(table):
    rows = [table.columns, ["---"] * table.shape[1], *table.fillna("").to_numpy()]
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)


def main():
    panel_tables.draw(DOCS / "images" / "panel.png")
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        text = PLACE.sub(
            lambda m: f"{m[1]}\n{markdown(TABLES[m[2]]())}\n{m[3]}", page.read_text("utf-8")
        )
        page.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
