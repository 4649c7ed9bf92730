"""Our losses beside the ELBO, the tempered ELBO and the repaired model, on real regressions.

The tempered ELBO's kl_weight is chosen on a third of the training rows. The repaired model, for
Poisson regressions, is a negative binomial under the ELBO. For normal ones it is a Student t.
The parts behind the README's table also fit the sets that played no part in tuning.
"""

import argparse
import warnings

import pyro
import torch
from pyro.infer import SVI
from pyro.infer.autoguide import AutoNormal
from pyro.optim import ClippedAdam

import pyro_pac2m
from benchmarks.common.panel_data import REGRESSIONS, SETS, UNTUNED_SETS, load, model_of
from benchmarks.common.records import resume, summarise
from pyro_pac2m import (
    AutoMixture,
    PAC2Bayes,
    PACmBayes,
    compare,
    evaluate,
    fit,
    predict_rows,
    tune,
)

KL_WEIGHTS = [0.1, 1.0, 10.0, 100.0, 1000.0]
OURS = {"PAC2Bayes": PAC2Bayes, "PACmBayes": PACmBayes}
STEPS, FIRST_RATE, LAST_RATE = 1000, 0.08, 0.002


def elbo(kl_weight=1.0):
    return PAC2Bayes(variance_weight=0, kl_weight=kl_weight)


def total(name, split, rows):
    """The mean prediction of the training rows, in the outcome's own units."""
    family = REGRESSIONS[name][0]
    mean = rows["prob[1]" if family == "Bernoulli" else "mean"].mean()
    raw = load(name, split, standardise=False)[0][1]
    return float(mean * raw.std(correction=0) + raw.mean()) if family == "normal" else mean


def maker(name, family=None, guide=AutoNormal):
    """Makes the set's model, under another likelihood if one is given, and a new guide for it."""
    model = model_of(name, family)
    return lambda: (model, guide(model))


def contest(name, split, losses, make=None, **options):
    """A row for each loss, from one comparison."""
    train, test = load(name, split)
    options = {"seeds": [split], "progress": False} | options
    found, rows = compare(make or maker(name), train, test, losses=losses, **options), []
    for row in summarise(found):
        predicted = total(name, split, found.fits[row["loss"]].predict_rows(train))
        coverage = found.table.loc[row["loss"]].get("coverage_90")
        rows.append(row | {"coverage": coverage, "total": predicted})
    return rows


def run_losses(name, split):
    return contest(name, split, {"Trace_ELBO": elbo(), **{n: loss() for n, loss in OURS.items()}})


def run_unkept(name, split):
    losses = {f"{n}, means not kept": loss() for n, loss in OURS.items()}
    return contest(name, split, losses, keep_means=False)


def run_loop(name, split):
    """The swap alone, in a user's own loop, and then the same guide after ``keep_means``."""
    (train, test), rows = load(name, split), []

    def scored(label, pair):
        scores = evaluate(*pair, test, seed=split)
        found = {"mlpd": scores.mlpd, "rmse": scores.rmse, "coverage": scores.coverage_90}
        return {"loss": label, **found, "total": total(name, split, predict_rows(*pair, train))}

    for label, loss in OURS.items():
        pyro.clear_param_store()
        pyro.set_rng_seed(split)
        pair, decay = maker(name)(), (LAST_RATE / FIRST_RATE) ** (1 / STEPS)
        svi = SVI(*pair, ClippedAdam({"lr": FIRST_RATE, "lrd": decay, "clip_norm": 1e9}), loss())
        for _ in range(STEPS):
            svi.step(*train)
        rows.append(scored(f"{label}, own loop", pair))
        pyro_pac2m.keep_means(*pair, train, loss(), progress=False)
        rows.append(scored(f"{label}, own loop and keep_means", pair))
    return rows


def run_others(name, split):
    """The two that can harm the mean, with the ELBO for the verdict."""
    train, _ = load(name, split)
    third, tempered = len(train[0]) // 3, {weight: elbo(weight) for weight in KL_WEIGHTS}
    inner = (tuple(column[part] for column in train) for part in (slice(third, None), slice(third)))
    found = compare(maker(name), *inner, losses=tempered, seeds=[split], progress=False)
    losses = {"Trace_ELBO": elbo(), "tempered ELBO": elbo(found.table.index[0])}
    rows = contest(name, split, losses | {"no mean term": PACmBayes(mean_weight=0)})
    return [row for row in rows if row["loss"] != "Trace_ELBO"]


def run_repaired(name, split):
    if REGRESSIONS[name][0] == "Poisson":
        return contest(name, split, {"repaired": elbo()}, maker(name, "negative binomial"))
    return contest(name, split, {"Student t": elbo()}, maker(name, "Student t"))


def run_mixture(name, split):
    return contest(name, split, {"mixture": PACmBayes()}, maker(name, guide=AutoMixture))


def run_tune(name, split):
    train, test = load(name, split)
    result = tune(maker(name), train, seeds=[split], progress=False)
    scores = result.evaluate(test, seed=split)
    return [{"choice": result.choice, "mlpd": scores.mlpd, "rmse": scores.rmse}]


def run_diagnose(name, split):
    train, _ = load(name, split)
    with pyro.get_param_store().scope():
        found = fit(*maker(name)(), train, loss=elbo(), seed=split, progress=False)
        found = found.diagnose(train)
    foretold = found.table["gain"].max() / len(train[0])
    return [{"flagged": bool(found.suspects), "foretold": foretold}]


def jobs_for(splits, names, families=None):
    names = [name for name in names if families is None or REGRESSIONS[name][0] in families]
    return [{"name": name, "split": split} for split in range(splits) for name in names]


TUNED = [name for name, (_, _, is_in_panel) in SETS.items() if is_in_panel]
PARTS = {
    "losses": (run_losses, jobs_for(3, [*SETS, *UNTUNED_SETS])),
    "loop": (run_loop, jobs_for(3, [*TUNED, *UNTUNED_SETS])),
    "repaired": (
        run_repaired,
        jobs_for(3, TUNED, ["normal", "Poisson"]) + jobs_for(3, UNTUNED_SETS, ["Poisson"]),
    ),
    "unkept": (run_unkept, jobs_for(3, TUNED)),
    "others": (run_others, jobs_for(3, TUNED)),
    "mixture": (run_mixture, jobs_for(3, TUNED, ["normal", "Poisson"])),
    "tune": (run_tune, jobs_for(1, TUNED)),
    "diagnose": (run_diagnose, jobs_for(1, SETS)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "More draws")
    for part in parser.parse_args().parts:
        run, jobs = PARTS[part]
        print(resume(f"panel_{part}", jobs, run).to_string(index=False))


if __name__ == "__main__":
    main()
