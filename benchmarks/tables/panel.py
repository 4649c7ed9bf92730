"""The manual's tables and picture for the panel, and its tables for choosing a loss."""

import matplotlib.pyplot as plt
import pandas as pd

from benchmarks.common.panel_data import LARGE_COUNTS, REGRESSIONS, SETS, UNTUNED_SETS
from benchmarks.common.records import read

ELBO = "Trace_ELBO"
OURS = ["PAC2Bayes", "PACmBayes"]
#: Those that were rows of a comparison with the ELBO, and so have a verdict.
LOSSES = ["tempered ELBO", *OURS, "no mean term"]
PARTS = ["losses", "unkept", "loop", "repaired", "others", "mixture"]
PANEL = [name for name, (_, _, is_in_panel) in SETS.items() if is_in_panel]
EVERY = [*PANEL, *UNTUNED_SETS]
CONTROLS = ["randhie", "penguins", "anes96"]


def by_fit(column, names=PANEL):
    """One row for each set and split, and one column for each loss."""
    fits = pd.concat(read(f"panel_{part}") for part in PARTS)
    return fits.pivot(index=["name", "split"], columns="loss", values=column).loc[names]


def gains(names=PANEL):
    scores = by_fit("mlpd", names)
    return scores.sub(scores[ELBO], axis=0)


def ratios(column, names=PANEL):
    """Without the sets that lack the column, as class labels lack a CRPS."""
    errors = by_fit(column, names).dropna(subset=ELBO)
    return errors.div(errors[ELBO], axis=0)


def times(ratio):
    return (
        f"{ratio:.2f}×" if ratio < 100 else f"{ratio:.0e}×".replace("e+0", "e").replace("e+", "e")
    )


def median_and_least(coverage):
    return coverage.median().map("{:.2f}, ".format) + coverage.min().map("{:.2f}".format)


def count(is_true):
    return f"{is_true.sum()} of {len(is_true)}"


GAP = "Median share of the gap to the repaired model closed"
GAIN, HARM = "Mean gain over the ELBO", "Fits whose RMSE is above 1.1× the ELBO's"
TOTAL = "Training total against the ELBO's, median and worst"
COVERAGE = "Coverage of 90% intervals, median and least"
COUNTS_COVERED = "Coverage on counts alone"
MEDIAN_GAIN = "Median gain over the ELBO"
OF_COUNTS = "The same on counts alone"


def figures(names=PANEL):
    """One row for each figure, and one column for each way to fit."""
    gain, rmse, misses = gains(names), ratios("rmse", names), (ratios("total", names) - 1).abs()
    poisson = [name for name in names if REGRESSIONS[name][0] == "Poisson"]
    coverage = by_fit("coverage", names)

    def median_and_worst(misses):
        return misses.median().map("{:.1%}, ".format) + misses.max().map(share)

    rows = {
        GAP: gain.div(gain["repaired"], axis=0).median().map("{:.0%}".format),
        GAIN: gain.mean().map("{:+.3f}".format),
        MEDIAN_GAIN: gain.median().map("{:+.3f}".format),
        "Gain on the worst set": gain.groupby("name").mean().min().map("{:+.3f}".format),
        COVERAGE: median_and_least(coverage),
        COUNTS_COVERED: median_and_least(coverage.loc[poisson]),
        HARM: (rmse > 1.1).apply(count),
        "Largest RMSE": rmse.max().map(times),
        "Median CRPS": ratios("crps", names).median().map(times),
        TOTAL: median_and_worst(misses),
        OF_COUNTS: median_and_worst(misses.loc[poisson]),
    }
    return pd.DataFrame(rows).T.rename_axis("")


def share(miss):
    return f"{miss:.1%}" if miss < 1 else times(1 + miss)


def panel():
    return figures()[LOSSES].reset_index()


def kept_means():
    columns = [name for loss in OURS for name in (loss, f"{loss}, means not kept")]
    return figures().loc[[GAIN, HARM, TOTAL, OF_COUNTS], columns].reset_index()


def headline():
    """The tuned and the untuned sets together."""
    ways = {"": "`fit`", ", own loop and keep_means": "loop and `keep_means`"}
    ways[", own loop"] = "loop alone"
    names = {ELBO: f"`{ELBO}`"}
    names |= {loss + way: f"`{loss}`, {label}" for loss in OURS for way, label in ways.items()}
    headers = {
        GAP: "Gap closed",
        MEDIAN_GAIN: "Gain",
        COVERAGE: "Coverage of 90% intervals: median, least",
        HARM: "RMSE above 1.1× the ELBO's",
        OF_COUNTS: "Total of counts off the ELBO's: median, worst",
    }
    table = figures(EVERY).loc[list(headers), list(names)]
    table.loc[[GAP, MEDIAN_GAIN, HARM, OF_COUNTS], ELBO] = ""  # which are measured against it
    return table.rename(index=headers, columns=names).T.rename_axis("").reset_index()


def untuned():
    """The figures of ``fit`` on the sets that set the defaults, and on those that did not."""
    parts = {"tuned": figures(PANEL), "untuned": figures(list(UNTUNED_SETS))}
    columns = {f"{loss}, {kind}": part[loss] for loss in OURS for kind, part in parts.items()}
    return pd.DataFrame(columns).drop(index=GAIN).reset_index()


def guides():
    rows = {}
    for family, repaired in {"normal": "Student t", "Poisson": "repaired"}.items():
        names = [name for name in PANEL if SETS[name][0] == family]
        gain, rmse = gains(names), ratios("rmse", names)
        beyond = gain.sub(gain[repaired], axis=0).mean()
        rows[f"{family} sets: mean gain over the repaired model"] = beyond.map("{:+.3f}".format)
        rows[f"{family} sets: RMSE above 1.1× the ELBO's"] = (rmse > 1.1).apply(count)
    return pd.DataFrame(rows).T[["PACmBayes", "mixture"]].rename_axis("").reset_index()


def bias():
    """Each loss's predicted total against the ELBO's, and in brackets the same for the spread."""
    fits = read("bias")
    cases, losses = fits["case"].unique(), fits["loss"].unique()
    fits = fits.set_index(["case", "seed", "loss"]).unstack()
    total, spread = (
        (fits[c].div(fits[c][ELBO], axis=0) - 1).groupby("case").mean() for c in ("total", "spread")
    )
    cells = total.map("{:+.1%}".format) + spread.map(lambda s: f"<br>({s:+.1%})" if s == s else "")
    return cells.loc[cases, losses].drop(columns=ELBO).rename_axis("Data").reset_index()


def multilevel():
    fits = read("multilevel").set_index(["name", "split", "loss"]).unstack()
    scores, errors, totals = (fits[column] for column in ("mlpd", "rmse", "total"))
    gain = scores.sub(scores[ELBO], axis=0).groupby("name").mean().map("{:+.2f}".format)
    rmse = errors.div(errors[ELBO], axis=0).groupby("name").mean().map(times)
    total = (totals.div(totals[ELBO], axis=0) - 1).groupby("name").mean().map("{:+.1%}".format)
    return (
        (gain + "<br>" + rmse + ", " + total).drop(columns=ELBO).rename_axis("Data").reset_index()
    )


def seeds():
    moves = read("seeds").set_index(["name", "loss", "varied"])
    cells = moves["median"].map("{:.1%}, ".format) + moves["worst"].map("{:.1%}".format)
    table = cells.unstack()[["prediction", "fit and prediction"]].reset_index()
    return table.set_axis(["Data", "Loss", "Seed of the prediction", "Both seeds"], axis=1)


def modes():
    scores = read("modes").pivot_table("mlpd", "data", "row", sort=False)
    return scores.map("{:.2f}".format).rename_axis("Data").reset_index()


def panel_sets():
    names = [*SETS, *UNTUNED_SETS]
    gain, rmse, crps = (
        table.groupby("name").mean()
        for table in (gains(names), ratios("rmse", names), ratios("crps", names))
    )
    table = pd.DataFrame({"Likelihood": {name: REGRESSIONS[name][0] for name in names}})
    table["ELBO"] = by_fit("mlpd", names)[ELBO].groupby("name").mean().map("{:.2f}".format)
    for loss in ["tempered ELBO", *OURS, "repaired"]:
        errors = rmse[loss].dropna().map(times)
        errors += (", " + crps[loss].dropna().map(times)).reindex(errors.index, fill_value="")
        text = gain[loss].dropna().map("{:+.3f}".format)
        table[loss] = text + ("<br>" + errors).dropna().reindex(text.index, fill_value="")
    return table.loc[names].rename_axis("Data").reset_index()


def harm():
    rmse = ratios("rmse")[LOSSES].stack()
    named = by_fit("harms")[LOSSES].stack().loc[rmse.index].astype(bool)
    wins = by_fit("wins", CONTROLS)[OURS].stack().astype(bool)
    simulated = read("verdicts").query("counts != 'rare'")
    claims = simulated.groupby("counts", sort=False)["claims_gain"].apply(count)
    sums = read("verdicts").sum(numeric_only=True).astype(int)
    rows = {
        "Harm, where the RMSE is above 1.5× the ELBO's": count(named[rmse > 1.5]),
        "Harm, where the RMSE is below 1.05× the ELBO's": count(named[rmse < 1.05]),
        "A gain, on the panel's three controls": count(wins),
        **{f"A gain, on simulated {kind} counts": text for kind, text in claims.items()},
        "A wrong level, where the total is over 15% off": f"{sums.off_named} of {sums.off}",
        "A wrong level, where it is under 5% off": f"{sums.sound_named} of {sums.sound}",
    }
    return pd.DataFrame(rows.items(), columns=["The verdict names", "How often"])


def panel_tune():
    tuned = read("panel_tune").set_index(["name", "split"]).loc[PANEL]
    scores, errors = (by_fit(column).loc[tuned.index] for column in ("mlpd", "rmse"))
    rows = []
    for label, score, error in [
        ("`PACmBayes()`", scores["PACmBayes"], errors["PACmBayes"]),
        ("`tune`", tuned["mlpd"], tuned["rmse"]),
    ]:
        gain, ratio = score - scores[ELBO], (error / errors[ELBO]).dropna()
        rows.append((label, f"{gain.mean():+.3f}", f"{gain.min():+.3f}", count(ratio > 1.1)))
    return pd.DataFrame(rows, columns=["", "Mean gain", "Worst gain", "RMSE above 1.1×"])


def panel_diagnose():
    found = read("panel_diagnose").set_index(["name", "split"])
    found["gain"] = gains(list(SETS))["PACmBayes"]
    rows = {
        label: {
            "Fits": str(len(part)),
            "Median gain of PACmBayes": f"{part['gain'].median():+.3f}",
            "It gains over 0.02": count(part["gain"] > 0.02),
            "Rank correlation of the foretold and the held-out gain": (
                f"{part['foretold'].rank().corr(part['gain'].rank()):.2f}"
            ),
        }
        for label, part in {
            "Flagged": found[found["flagged"]],
            "Not flagged": found[~found["flagged"]],
            "All": found,
        }.items()
    }
    return pd.DataFrame(rows).rename_axis("").reset_index()


def large_counts():
    fits = read("counts").set_index(["name", "split", "loss"]).unstack()
    is_real, rows = fits.index.isin(LARGE_COUNTS, level="name"), {}
    for kind, part in {"Real": fits[is_real], "Simulated": fits[~is_real]}.items():
        beyond = part["mlpd"].sub(part["mlpd"]["repaired"], axis=0).mean()
        rmse = part["rmse"].div(part["rmse"][ELBO], axis=0).max()
        rows[f"{kind}: mean score less the repaired model's"] = beyond.map("{:+.3f}".format)
        rows[f"{kind}: {COVERAGE.lower()}"] = median_and_least(part["coverage"])
        rows[f"{kind}: largest RMSE against the ELBO's"] = rmse.map(times)
    return pd.DataFrame(rows).T[[ELBO, *OURS, "repaired"]].rename_axis("").reset_index()


def outside_the_domain():
    """Each cell has the mean score, and below it the largest invalid share, or the failures."""

    def cell(seeds):
        if failures := seeds["mlpd"].isna().sum():
            return f"fails on {failures} of {len(seeds)}"
        return f"{seeds['mlpd'].mean():.2f}<br>{seeds['invalid'].max():.2%}"

    groups = read("domain").groupby(["case", "way", "loss"], sort=False)
    cells = pd.Series({key: cell(seeds) for key, seeds in groups})
    table = cells.unstack().loc[cells.index.droplevel(2).unique(), [ELBO, *OURS]]
    return table.rename_axis(["Model", "Trained by"]).reset_index()


def draw(path):
    """Each fit's gain against the harm to its mean."""
    rmse = ratios("rmse")
    gain = gains().loc[rmse.index]
    figure, panels = plt.subplots(
        1, len(LOSSES), figsize=(10, 3.2), sharex=True, sharey=True, layout="constrained"
    )
    for axes, loss in zip(panels, LOSSES, strict=True):
        axes.axhspan(1.1, 13, color="C3", alpha=0.08, lw=0)
        axes.axvline(0, color="grey", lw=0.8)
        axes.scatter(gain[loss], rmse[loss].clip(upper=10), s=14, alpha=0.7)
        axes.set_xscale("symlog", linthresh=0.1)
        axes.set_xticks([-0.1, 0, 0.1, 1], ["−0.1", "0", "0.1", "1"])
        axes.set(title=loss, xlabel="gain in nats per point", yscale="log", ylim=(0.7, 13))
    panels[0].set_yticks([1, 2, 5, 10], ["1×", "2×", "5×", "10× or more"])
    panels[0].minorticks_off()
    panels[0].set_ylabel("RMSE against the ELBO's")
    figure.savefig(path, dpi=110)


TABLES = (panel, headline, untuned, panel_sets, harm, panel_tune, panel_diagnose)
TABLES += (kept_means, guides, bias, multilevel, seeds, modes, large_counts, outside_the_domain)
