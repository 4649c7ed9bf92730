"""Times whole answers for a Poisson regression, beside statsmodels and NumPyro, on one core.

The unit is a step of Trace_ELBO on 1,000 rows and 10 weights, timed before and after each answer.
Linux only: it reads /proc for the memory.
"""

import argparse
import statistics
import time
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import statsmodels.api as sm
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal

from benchmarks.common.records import write
from benchmarks.common.timing import svi_steps, use_one_core
from benchmarks.speed.memory import megabytes
from pyro_pac2m import PAC2Bayes, fit

#: By name: the kind of answer, the rows and the weights.
JOBS = {
    "`fit`, 1,000 × 10": ("fit", 1000, 10),
    "`predict_rows`, one row": ("predict", 1, 10),
    "`predict_rows`, 100,000 rows": ("predict", 100_000, 10),
    "`summary`, 10,000 × 100": ("summary", 10_000, 100),
}


def model(x, y=None):
    weight = pyro.sample("weight", dist.Normal(0.0, 3.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Poisson((x @ weight).exp()), obs=y)


@cache
def counts(rows, columns):
    """They vary more than a Poisson allows."""
    rng = np.random.default_rng(0)
    weight = np.r_[1.0, 0.5 * rng.normal(size=columns - 1) / np.sqrt(columns)]
    x = np.c_[np.ones(rows), rng.normal(size=(rows, columns - 1))]
    return x, rng.poisson(np.exp(x @ weight) * rng.gamma(2.0, 0.5, rows)).astype(float)


def ours(kind, rows, columns):
    def trained(data, loss):
        pyro.clear_param_store()
        return fit(model, AutoNormal(model), data, loss=loss, seed=0, progress=False)

    data = counts(rows, columns)
    if kind == "fit":
        return lambda: trained(data, None)
    if kind == "summary":
        result = trained(data, PAC2Bayes(variance_weight=0))
        return lambda: result.summary(data)
    result = trained(counts(1000, columns), None)
    return lambda: result.predict_rows(data[:1])


def by_statsmodels(kind, rows, columns):
    """Its table is part of its fit, and its interval is that of a row's mean alone."""

    def trained(x, y):
        return sm.GLM(y, x, sm.families.Poisson()).fit(cov_type="HC0")

    data = counts(rows, columns)
    if kind != "predict":
        return lambda: trained(*data).conf_int()
    result = trained(*counts(1000, columns))
    return lambda: result.get_prediction(data[0]).summary_frame()


def by_numpyro(kind, rows, columns):
    from benchmarks.speed.numpyro_baseline import poisson_answer

    train = counts(1000 if kind == "predict" else rows, columns)
    return poisson_answer(kind, train, counts(rows, columns)[0])


def in_steps(answer, step, repeats):
    """The median cost of the answer, and its peak memory."""
    costs = []
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    for _ in range(repeats):
        unit, start = step(), time.perf_counter()
        answer()
        seconds = time.perf_counter() - start
        costs.append((2 * seconds / (unit + step()), seconds))
    steps, seconds = map(statistics.median, zip(*costs, strict=True))
    return {"steps": steps, "seconds": seconds, "MB": megabytes("VmHWM") - before}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-numpyro", action="store_true")
    parser.add_argument("--no-growth", action="store_true")
    args = parser.parse_args()
    use_one_core()
    data = [torch.tensor(part, dtype=torch.float32) for part in counts(1000, 10)]
    steps, store = svi_steps(model, AutoNormal(model), Trace_ELBO(), data), None

    def step():
        nonlocal store
        with pyro.get_param_store().scope(store) as store:
            return steps(50) / 50

    step()
    ways = {"ours": ours, "statsmodels": by_statsmodels}
    ways |= {} if args.no_numpyro else {"NumPyro": by_numpyro}
    found = []
    for job, (kind, rows, columns) in JOBS.items():
        for way, make in ways.items():
            answer = make(kind, rows, columns)
            answer()  # the first call loads and compiles
            found.append({"job": job, "way": way} | in_steps(answer, step, 3 if rows > 1 else 15))
        if rows > 1 and not args.no_growth:
            larger = in_steps(ours(kind, 10 * rows, columns), step, 1)
            found.append({"job": job, "way": "ours, ten times the rows"} | larger)
    write("answers", pd.DataFrame(found))


if __name__ == "__main__":
    main()
