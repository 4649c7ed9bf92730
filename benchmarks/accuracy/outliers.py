"""A line with three outliers: y = x + N(0, 1) on 300 rows, of which three have 40 added.

The 2,000 test rows are clean. "Clean" is the ELBO's fit on the rows before they were spoiled.
"""

import argparse
import warnings
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal

from benchmarks.common.records import resume, summarise
from pyro_pac2m import PAC2Bayes, PACmBayes, compare, tune

LOSSES = {
    "Trace_ELBO": PAC2Bayes(variance_weight=0),
    "PAC2Bayes": PAC2Bayes(),
    "PACmBayes": PACmBayes(),
    "PAC2Bayes, robust": PAC2Bayes(robustness=0.03),
    "PACmBayes, robust": PACmBayes(robustness=0.03),
}


def model(x, y, noise):
    weight = pyro.sample("weight", dist.Normal(0.0, 3.0).expand([2]).to_event(1))
    scale = 1.0 if noise == "fixed" else pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(weight[0] + weight[1] * x, scale), obs=y)


def run(noise, seed):
    torch.manual_seed(seed)
    x, line = torch.randn(2300), partial(model, noise=noise)
    clean, test = zip(x.split([300, 2000]), (x + torch.randn(2300)).split([300, 2000]), strict=True)
    spoiled = clean[0], clean[1] + 40 * (torch.arange(300) < 3)

    def make():
        return line, AutoNormal(line)

    rows = summarise(
        compare(make, clean, test, losses={"clean": LOSSES["Trace_ELBO"]}, progress=False)
    )
    rows += summarise(compare(make, spoiled, test, losses=LOSSES, progress=False))
    tuned = tune(make, spoiled, progress=False)
    scores = tuned.evaluate(test, seed=0)
    return [
        *rows,
        {"loss": "tune", "mlpd": scores.mlpd, "rmse": scores.rmse, "choice": tuned.choice},
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "More draws")
    seeds = range(parser.parse_args().seeds)
    jobs = [{"noise": noise, "seed": seed} for seed in seeds for noise in ("fixed", "learned")]
    print(resume("outliers", jobs, run)[["noise", "loss", "mlpd", "rmse", "choice"]].to_string())


if __name__ == "__main__":
    main()
