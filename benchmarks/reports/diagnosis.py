"""How often diagnose flags a right model, and how often it finds a fault that was planted.

Each regression has 500 rows, an intercept and four features, and is fitted by the ELBO.
"""

import argparse
import time
from functools import partial

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

from benchmarks.common.panel_data import model
from benchmarks.common.records import resume, write
from pyro_pac2m import PAC2Bayes, diagnose, fit

ROWS, FEATURES, TRIALS = 500, 4, 10
#: By likelihood and fault, the label that should come first.
CASES = {
    **{(family, "none"): None for family in ("normal", "Poisson", "binomial", "Bernoulli")},
    ("normal", "varying slope"): "weight[2]",
    ("normal", "heavy tails"): "spread",
    ("Poisson", "varying slope"): "weight[2]",
    ("Poisson", "overdispersion"): "weight[0]",
    ("binomial", "varying slope"): "weight[2]",
    ("binomial", "overdispersion"): "weight[0]",
    ("Bernoulli", "varying slope"): "weight[2]",
}
#: The standard deviation of a varying slope.
SLOPE_SPREAD = {"normal": 1.0, "Poisson": 0.4, "binomial": 0.7, "Bernoulli": 3.0}


def simulate(family, fault, rows=ROWS, features=FEATURES):
    x = torch.cat([torch.ones(rows, 1), torch.randn(rows, features)], 1)
    weight = torch.randn(features + 1) * (0.3 if family == "Poisson" else 0.7)
    weight[0] += family == "Poisson"
    link = x @ weight
    if fault == "varying slope":
        link = link + SLOPE_SPREAD[family] * torch.randn(rows) * x[:, 2]
    elif fault == "overdispersion":
        link = link + 0.7 * torch.randn(rows)
    likelihood = {
        "normal": lambda: (
            dist.StudentT(3.0, link) if fault == "heavy tails" else dist.Normal(link, 1)
        ),
        "Poisson": lambda: dist.Poisson(link.exp()),
        "binomial": lambda: dist.Binomial(TRIALS, logits=link),
        "Bernoulli": lambda: dist.Bernoulli(logits=link),
    }[family]()
    return x, likelihood.sample(), torch.full((rows,), float(TRIALS))


def run(family, fault, seed):
    pyro.clear_param_store()
    torch.manual_seed(seed)
    data, regression = simulate(family, fault), partial(model, family=family)
    guide, options = AutoNormal(regression), {"num_steps": 150, "lr": 0.15, "final_lr": 0.005}
    fit(regression, guide, data, loss=PAC2Bayes(variance_weight=0), progress=False, **options)
    suspects = diagnose(regression, guide, data).suspects
    return [{"flagged": bool(suspects), "first": suspects[:1] == [CASES[family, fault]]}]


def timing():
    rows, regression = [], partial(model, family="normal")
    for count in (1_000, 1_000, 10_000, 100_000):  # the first loads torch's lazy parts
        pyro.clear_param_store()
        data, guide = simulate("normal", "varying slope", count, 9), AutoNormal(regression)
        svi = SVI(regression, guide, pyro.optim.Adam({"lr": 0.02}), Trace_ELBO())
        times = [time.perf_counter()]
        for _ in range(1000):
            svi.step(*data)
        times.append(time.perf_counter())
        diagnose(regression, guide, data)
        rows.append((count, times[1] - times[0], time.perf_counter() - times[1]))
    write("diagnosis_time", pd.DataFrame(rows[1:], columns=["rows", "steps_s", "diagnose_s"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=20)
    parser.add_argument("--timing", action="store_true", help="time it instead")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.timing:
        return timing()
    jobs = [{"family": a, "fault": b, "seed": s} for s in range(args.sets) for a, b in CASES]
    print(resume("diagnosis", jobs, run).groupby(["family", "fault"])[["flagged", "first"]].mean())


if __name__ == "__main__":
    main()
