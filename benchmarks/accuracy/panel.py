"""Our losses beside the ELBO, the tempered ELBO and the repaired model, on real regressions.

The tempered ELBO's kl_weight is chosen on a third of the training rows. The repaired model, for
Poisson regressions, is a negative binomial under the ELBO. For normal ones it is a Student t.
"""

import argparse
import warnings

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI
from pyro.infer.autoguide import AutoNormal
from pyro.optim import ClippedAdam

from benchmarks.common.panel_data import SETS, load, maker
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
    mean = rows["prob[1]" if SETS[name][0] == "Bernoulli" else "mean"].mean()
    raw = load(name, split, standardise=False)[0][1]
    return float(mean * raw.std(correction=0) + raw.mean()) if SETS[name][0] == "normal" else mean


def contest(name, split, losses, make=None, **options):
    train, test = load(name, split)
    make, options = make or maker(SETS[name][0]), {"seeds": [split], "progress": False} | options
    found = compare(make, train, test, losses=losses, **options)
    return [
        row | {"total": total(name, split, found.fits[row["loss"]].predict_rows(train))}
        for row in summarise(found)
    ]


def run_losses(name, split):
    return contest(name, split, {"Trace_ELBO": elbo(), **{n: loss() for n, loss in OURS.items()}})


def run_unkept(name, split):
    losses = {f"{n}, means not kept": loss() for n, loss in OURS.items()}
    return contest(name, split, losses, keep_means=False)


def run_loop(name, split):
    """The swap alone, in a user's own loop."""
    (train, test), rows = load(name, split), []
    for label, loss in OURS.items():
        pyro.clear_param_store()
        pyro.set_rng_seed(split)
        pair, decay = maker(SETS[name][0])(), (LAST_RATE / FIRST_RATE) ** (1 / STEPS)
        svi = SVI(*pair, ClippedAdam({"lr": FIRST_RATE, "lrd": decay, "clip_norm": 1e9}), loss())
        for _ in range(STEPS):
            svi.step(*train)
        scores = evaluate(*pair, test, seed=split)
        row = {"loss": f"{label}, own loop", "mlpd": scores.mlpd, "rmse": scores.rmse}
        rows.append(row | {"total": total(name, split, predict_rows(*pair, train))})
    return rows


def run_others(name, split):
    """The two that can harm the mean, with the ELBO for the verdict."""
    train, _ = load(name, split)
    third, tempered = len(train[0]) // 3, {weight: elbo(weight) for weight in KL_WEIGHTS}
    inner = (tuple(column[part] for column in train) for part in (slice(third, None), slice(third)))
    found = compare(maker(SETS[name][0]), *inner, losses=tempered, seeds=[split], progress=False)
    losses = {"Trace_ELBO": elbo(), "tempered ELBO": elbo(found.table.index[0])}
    rows = contest(name, split, losses | {"no mean term": PACmBayes(mean_weight=0)})
    return [row for row in rows if row["loss"] != "Trace_ELBO"]


def student(x, y, trials):
    weight = pyro.sample("weight", dist.Normal(0.0, 3.0).expand([x.shape[1]]).to_event(1))
    spread = pyro.sample("spread", dist.LogNormal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.StudentT(4.0, x @ weight, spread), obs=y)


def run_repaired(name, split):
    if SETS[name][0] == "Poisson":
        return contest(name, split, {"repaired": elbo()}, maker("negative binomial"))
    return contest(name, split, {"Student t": elbo()}, lambda: (student, AutoNormal(student)))


def run_mixture(name, split):
    model = maker(SETS[name][0])()[0]
    return contest(name, split, {"mixture": PACmBayes()}, lambda: (model, AutoMixture(model)))


def run_tune(name, split):
    train, test = load(name, split)
    result = tune(maker(SETS[name][0]), train, seeds=[split], progress=False)
    scores = result.evaluate(test, seed=split)
    return [{"choice": result.choice, "mlpd": scores.mlpd, "rmse": scores.rmse}]


def run_diagnose(name, split):
    train, _ = load(name, split)
    with pyro.get_param_store().scope():
        found = fit(*maker(SETS[name][0])(), train, loss=elbo(), seed=split, progress=False)
        found = found.diagnose(train)
    foretold = found.table["gain"].max() / len(train[0])
    return [{"flagged": bool(found.suspects), "foretold": foretold}]


def jobs_for(splits, families=None, extras=False):
    names = [name for name in SETS if families is None or SETS[name][0] in families]
    names = [name for name in names if extras or SETS[name][2]]
    return [{"name": name, "split": split} for split in range(splits) for name in names]


PARTS = {
    "losses": (run_losses, jobs_for(3, extras=True)),
    "unkept": (run_unkept, jobs_for(3)),
    "loop": (run_loop, jobs_for(3)),
    "repaired": (run_repaired, jobs_for(3, ["normal", "Poisson"])),
    "others": (run_others, jobs_for(3)),
    "mixture": (run_mixture, jobs_for(3, ["normal", "Poisson"])),
    "tune": (run_tune, jobs_for(1)),
    "diagnose": (run_diagnose, jobs_for(1, extras=True)),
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
