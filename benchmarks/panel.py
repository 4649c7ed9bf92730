"""Our losses beside the ELBO, the tempered ELBO and the repaired model, on real regressions.

The tempered ELBO's kl_weight is chosen on a third of the training rows. The repaired model, for
Poisson regressions, is a negative binomial under the ELBO.
"""

import argparse
import warnings

import pyro
import torch

from panel_data import SETS, load, maker
from pyro_pac2m import PAC2Bayes, PACmBayes, compare, fit, tune
from results import resume, summarise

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


#: By part: its file, its job, and its number of splits.
PARTS = {
    "losses": ("panel", run_losses, 3),
    "tune": ("panel_tune", run_tune, 1),
    "diagnose": ("panel_diagnose", run_diagnose, 1),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "More draws")
    for file, run, splits in map(PARTS.get, parser.parse_args().parts):
        jobs = [{"name": name, "split": split} for split in range(splits) for name in SETS]
        print(resume(file, jobs, run).to_string(index=False))


if __name__ == "__main__":
    main()
