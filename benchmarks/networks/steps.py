"""A step of a network from to_bayesian, against Trace_ELBO's on the same one with PyroSample."""

import time
from itertools import pairwise

import pandas as pd
import pyro
import pyro.distributions as dist
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule
from torch import nn

from benchmarks.common.records import write
from benchmarks.common.timing import race, use_one_core
from benchmarks.common.workloads import BATCH, BayesianLinear, make_data
from pyro_pac2m import PAC2Bayes, PACmBayes
from pyro_pac2m.guides.networks import to_bayesian

SHAPES = [(784, 400, 10), (784, 400, 400, 10)]
BASELINE = "PyroSample, Trace_ELBO, 1 particle"


def steps(shape, converts, loss):
    layer = nn.Linear if converts else BayesianLinear
    parts = [part for sizes in pairwise(shape) for part in (layer(*sizes), nn.ReLU())][:-1]
    net = to_bayesian(nn.Sequential(*parts)) if converts else PyroModule[nn.Sequential](*parts)

    def model(x, y):
        logits = net(x)
        with pyro.plate("data", 60_000, subsample=y):
            pyro.sample("y", dist.Categorical(logits=logits), obs=y)

    guide = (lambda x, y: None) if converts else AutoNormal(model)
    batches = zip(*(part.split(BATCH) for part in make_data(784, 10)), strict=True)
    return cpu_timed(model, guide, loss, list(batches))


def cpu_timed(model, guide, loss, batches):
    """A contender for ``race``, in CPU seconds."""
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.001}), loss)

    def run(count):
        start = time.process_time()
        for step in range(count):
            svi.step(*batches[step % len(batches)])
        return time.process_time() - start

    return run


def main():
    use_one_core()
    pyro.set_rng_seed(0)
    tables = []
    for shape in SHAPES:
        contenders = {
            BASELINE: steps(shape, False, Trace_ELBO()),
            "PyroSample, PAC2Bayes": steps(shape, False, PAC2Bayes()),
            "to_bayesian, Trace_ELBO, 1 particle": steps(shape, True, Trace_ELBO()),
            "to_bayesian, PAC2Bayes": steps(shape, True, PAC2Bayes()),
            "to_bayesian, PACmBayes": steps(shape, True, PACmBayes()),
        }
        table = race(contenders, rounds=10, warm_up=5).rename_axis("step")
        table["ratio"] = table["ms"] / table["ms"][BASELINE]
        tables.append(table.reset_index().assign(network="-".join(map(str, shape))))
    write("networks", pd.concat(tables))


if __name__ == "__main__":
    main()
