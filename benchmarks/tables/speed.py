"""The tables of time and memory."""

import pandas as pd

from benchmarks.common.records import read

BASELINE = "Trace_ELBO, 1 particle"


def speed():
    return with_multiples(read("speed"))


def gpu():
    return with_multiples(read("gpu"))


def with_multiples(steps):
    ms = steps.pivot_table("ms", "step", "model", sort=False)
    table = ms.map("{:.2f}".format) + (ms / ms.loc[BASELINE]).map(" ({:.2f}×)".format)
    return table.rename_axis("Step").reset_index()


def speed_headline():
    ms = read("speed").pivot_table("ms", "step", "model", sort=False)
    rows = {"`PAC2Bayes()`": "PAC2Bayes", "`PAC2Bayes(compile=True)`": "PAC2Bayes, compiled"}
    table = (ms / ms.loc[BASELINE]).loc[list(rows.values())].map("{:.2f}×".format)
    table.columns = ["Linear model", "8-50-1 network", "784-20-10 network"]
    return table.set_axis(list(rows)).rename_axis("").reset_index()


def answers():
    steps = read("answers").pivot_table("steps", "job", "way", sort=False)
    table = steps[["ours", "statsmodels", "NumPyro"]].rename(columns={"ours": "pyro-pac2m"})
    table = table.map(lambda cost: f"{cost:,.{0 if cost >= 10 else 1}f}")
    return table.rename_axis("Answer").reset_index()


def growth():
    table = read("answers").set_index(["way", "job"])
    larger = table.loc["ours, ten times the rows"]
    usual = table.loc["ours"].loc[larger.index]
    columns = {
        f"{unit}{size}": part[column].clip(lower=0).map(f"{{:,.{digits}f}}".format)
        for column, unit, digits in (("seconds", "Seconds", 1), ("MB", "MB", 0))
        for size, part in (("", usual), (" at ten times the rows", larger))
    }
    return pd.DataFrame(columns).rename_axis("Answer").reset_index()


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


def cold_start():
    table = read("cold_start").pivot_table("seconds", "way", "model", sort=False)
    return table.map("{:.1f}".format).rename_axis("Seconds for 2,000 steps").reset_index()


def reach():
    counts = read("reach")["engine"].value_counts()
    shares = (counts / counts.sum()).map("{:.0%}".format)
    return pd.DataFrame({"Cases": counts, "Share": shares}).rename_axis("Engine").reset_index()


def known_models():
    table = read("known_models")
    cost = (table["ours_ms"] / table["elbo_ms"]).map("{:.1f}×".format)
    return pd.DataFrame({"Model": table["model"], "Engine": table["engine"], "Step": cost})


def scaling():
    table = read("scaling").set_index("case").map("{:,.0f}".format).reset_index()
    return table.set_axis(["Case", "Size", "ms", "ms at ten times the size"], axis=1)


def memory():
    table = read("memory")
    for column in ("points", "chunk", "MB", "ms"):
        table[column] = table[column].map("{:,.0f}".format, na_action="ignore")
    names = {"case": "Case", "points": "Points", "particles": "Particles", "chunk": "Chunk"}
    return table.rename(columns=names)


def scoring():
    table = read("scoring").rename(columns={"what": "What", "value": "Cost"})
    return table.map(lambda value: value if isinstance(value, str) else f"{value:.3g}")


def vae_particles():
    gains = read("vae_particles").groupby("loss")["gain"].mean()
    cells = {
        f"{count} particles": {
            n: f"{gains[f'{n}({count})']:+.3f}" for n in ("PAC2Bayes", "PACmBayes")
        }
        for count in (2, 4, 8, 16)
    }
    return pd.DataFrame(cells).rename_axis("Gain per picture").reset_index()


TABLES = (speed, speed_headline, compilation, cold_start, reach, known_models)
TABLES += (answers, growth, scaling, memory, scoring, vae_particles, gpu)
