"""Our losses beside the ELBO, the tempered ELBO and the repaired model, on real regressions.

The tempered ELBO's kl_weight is chosen on a third of the training rows. The repaired model, for
Poisson regressions, is a negative binomial under the ELBO. For normal ones it is a Student t.
"""

import argparse
import warnings

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal

from benchmarks.common.panel_data import SETS, load, maker
from benchmarks.common.records import resume, summarise
from pyro_pac2m import AutoMixture, PAC2Bayes, PACmBayes, compare, fit, tune

KL_WEIGHTS = [0.1, 1.0, 10.0, 100.0, 1000.0]
TRAINING = {"num_steps": 1000, "lr": 0.08, "final_lr": 0.002, "progress": False}


def elbo(kl_weight=1.0):
    return PAC2Bayes(variance_weight=0, kl_weight=kl_weight)


def run_losses(name, split):
    family, (train, test) = SETS[name][0], load(name, split)

    def contest(losses, train, test, family=family):
        return compare(maker(family), train, test, losses=losses, seeds=[split], **TRAINING)

    third = len(train[0]) // 3
    inner = (tuple(column[part] for column in train) for part in (slice(third, None), slice(third)))
    best = contest({weight: elbo(weight) for weight in KL_WEIGHTS}, *inner).table.index[0]
    losses = {
        "Trace_ELBO": elbo(),
        "tempered ELBO": elbo(best),
        "PAC2Bayes": PAC2Bayes(),
        "blend": PACmBayes(elbo_weight=0.1),
        "robust blend": PACmBayes(elbo_weight=0.1, robustness=0.03),
        "PACmBayes": PACmBayes(),
    }
    rows = summarise(contest(losses, train, test))
    if family == "Poisson":
        rows += summarise(contest({"repaired": elbo()}, train, test, "negative binomial"))
    return rows


def student(x, y, trials):
    weight = pyro.sample("weight", dist.Normal(0.0, 3.0).expand([x.shape[1]]).to_event(1))
    spread = pyro.sample("spread", dist.LogNormal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.StudentT(4.0, x @ weight, spread), obs=y)


#: Rows that are fitted one at a time: the loss, the guide, and the likelihoods (None for all).
ROWS = {
    "mean term": (PACmBayes(mean_weight=0.4), AutoNormal, None),
    "mixture": (PACmBayes(mean_weight=0.4), AutoMixture, ["normal", "Poisson"]),
    "Student t": (elbo(), AutoNormal, ["normal"]),
    "blend again": (PACmBayes(elbo_weight=0.1), AutoNormal, ["Poisson"]),
}


def predicted_total(guide, x):
    """A Poisson regression's, in closed form, since draws of it have a heavy tail."""
    if hasattr(guide, "components"):
        locs, scales = guide.get_posterior().locs, guide.get_posterior().scales
    else:
        locs, scales = guide.locs.weight[None], guide.scales.weight[None]
    return (locs @ x.T + scales**2 @ x.T**2 / 2).exp().mean(0).sum().item()


def run_row(name, split, loss):
    family, (train, test), (objective, guide, _) = SETS[name][0], load(name, split), ROWS[loss]
    model = student if loss == "Student t" else maker(family)()[0]
    found = compare(
        lambda: (model, guide(model)),
        train,
        test,
        losses={loss: objective},
        seeds=[split],
        **TRAINING,
    )
    row = {column: summarise(found)[0][column] for column in ("mlpd", "rmse", "crps", "status")}
    if family == "Poisson":
        row["total"] = predicted_total(found.fits[loss].guide, train[0]) / train[1].sum().item()
    return [row]


def run_tune(name, split):
    train, test = load(name, split)
    result = tune(maker(SETS[name][0]), train, seeds=[split], **TRAINING)
    scores = result.evaluate(test, seed=split)
    return [{"choice": result.choice, "mlpd": scores.mlpd, "rmse": scores.rmse}]


def run_diagnose(name, split):
    train, _ = load(name, split)
    with pyro.get_param_store().scope():
        found = fit(*maker(SETS[name][0])(), train, loss=elbo(), seed=split, **TRAINING)
        found = found.diagnose(train)
    foretold = found.table["gain"].max() / len(train[0])
    return [{"flagged": bool(found.suspects), "foretold": foretold}]


def splits(count, families=None, **rest):
    names = [name for name in SETS if families is None or SETS[name][0] in families]
    return [{"name": name, "split": split, **rest} for split in range(count) for name in names]


#: By part: its file, what it runs, and its jobs.
PARTS = {
    "losses": ("panel", run_losses, splits(3)),
    **{row: ("panel_rows", run_row, splits(3, ROWS[row][2], loss=row)) for row in ROWS},
    "tune": ("panel_tune", run_tune, [job for job in splits(1) if SETS[job["name"]][2]]),
    "diagnose": ("panel_diagnose", run_diagnose, splits(1)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "More draws")
    for file, run, jobs in map(PARTS.get, parser.parse_args().parts):
        print(resume(file, jobs, run).to_string(index=False))


if __name__ == "__main__":
    main()
