"""UCI regression with one hidden layer of 50 ReLU units, on the standard splits.

DIR holds NAME.csv (columns x0, ..., y) and NAME.test.txt (a line of test rows for each split).
In each split, a tenth of the training rows choose kl_weight; the fit is then repeated on all.
"""

import argparse
import math
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal

from benchmarks.common.records import resume
from pyro_pac2m import PAC2Bayes, PACmBayes, evaluate, fit

SETS = ["concrete", "energy", "power", "wine-red", "yacht"]
HIDDEN, BATCH = 50, 100
TRAINING = {"num_steps": 6000, "lr": 0.02, "final_lr": 0.001, "progress": False}
KL_WEIGHTS = [1.0, 0.2, 0.04]
LOSSES = {
    "ELBO": lambda: PAC2Bayes(variance_weight=0, compile=True),
    "PAC2Bayes": lambda: PAC2Bayes(compile=True),
    "PACmBayes": lambda: PACmBayes(mean_weight=0, compile=True),
}


def model(x, y):
    def weights(name, *shape):
        return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))

    w1, b1 = weights("w1", HIDDEN, x.shape[1]), weights("b1", HIDDEN, 1)
    w2, b2 = weights("w2", HIDDEN), weights("b2")
    noise = pyro.sample("noise", dist.LogNormal(-1.0, 1.0))
    with pyro.plate("rows", len(x), subsample_size=BATCH) as rows:
        mean = w2 @ (w1 @ x[rows].T + b1).relu() + b2
        pyro.sample("y", dist.Normal(mean, noise), obs=y[rows])


def start(site):
    return torch.tensor(0.5) if site["name"] == "noise" else 0.1 * torch.randn(site["fn"].shape())


@cache
def compiled(name, loss):
    """One guide and loss for all fits on a set, so that it is compiled once."""
    return make()[1], LOSSES[loss](), {"params": {}, "constraints": {}}


def standardised(train, test):
    """Both as features and target, and the log of the target's scale."""
    mean, deviation = train.mean(0), train.std(0)
    train, test = (((t - mean) / deviation) for t in (train, test))
    train, test = ((t[:, :-1].contiguous(), t[:, -1].contiguous()) for t in (train, test))
    return train, test, math.log(deviation[-1])


def make():
    return model, AutoNormal(model, init_loc_fn=start, init_scale=0.01)


def score(name, loss_name, kl_weight, train, test, seed):
    """Each test row's log density, in the target's own units."""
    train, test, log_scale = standardised(train, test)
    guide, loss, store = compiled(name, loss_name)
    with pyro.get_param_store().scope():
        pyro.set_rng_seed(seed)
        _, fresh = make()
        fresh(*train)
    with pyro.get_param_store().scope(store):
        guide(*train)
        guide.load_state_dict(fresh.state_dict())
        loss.kl_weight = kl_weight
        fit(model, guide, train, loss=loss, seed=seed, **TRAINING)
        return evaluate(model, guide, test, seed=seed).pointwise - log_scale


def load(folder, name, split):
    table = torch.tensor(pd.read_csv(Path(folder, f"{name}.csv")).to_numpy(), dtype=torch.float32)
    held = np.loadtxt(Path(folder, f"{name}.test.txt"), dtype=int)[split]
    kept = np.random.default_rng(split).permutation(np.setdiff1d(np.arange(len(table)), held))
    return table[kept], table[held]


def run(folder, name, split):
    train, test = load(folder, name, split)
    validation, rest = train[: len(train) // 10], train[len(train) // 10 :]
    rows = []
    for loss in LOSSES:
        best = max(KL_WEIGHTS, key=lambda w: score(name, loss, w, rest, validation, split).mean())
        scores = {w: score(name, loss, w, train, test, split).mean().item() for w in {1.0, best}}
        rows.append({"loss": loss, "mlpd": scores[1.0], "kl_weight": best, "tuned": scores[best]})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="DIR", required=True)
    parser.add_argument("--splits", type=int, default=20)
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "More draws")
    jobs = [{"name": name, "split": split} for split in range(args.splits) for name in SETS]
    print(resume("uci", jobs, partial(run, args.data)).to_string(index=False))


if __name__ == "__main__":
    main()
