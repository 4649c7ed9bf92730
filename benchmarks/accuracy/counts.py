"""Poisson regressions on large overdispersed counts, beside a negative binomial.

Ten real sets, which played no part in tuning, are split twice as the panel's are. Simulated
negative binomial counts, with 400 rows to train and 1,000 to test, have means from 5 to 5,000.
"""

import warnings

import numpy as np
import pyro
import torch

from benchmarks.common.panel_data import LARGE_COUNTS, load, maker
from benchmarks.common.records import resume
from pyro_pac2m import PAC2Bayes, PACmBayes, fit

#: By name: the likelihood and the loss.
FITS = {
    "Trace_ELBO": ("Poisson", lambda: PAC2Bayes(variance_weight=0)),
    "PAC2Bayes": ("Poisson", PAC2Bayes),
    "PACmBayes": ("Poisson", PACmBayes),
    "repaired": ("negative binomial", lambda: PAC2Bayes(variance_weight=0)),
}
#: By name: the mean, and the shape of the gamma noise on the rate.
SIMULATED = {
    f"mean {mean:,}, shape {shape}": (mean, shape)
    for mean in (5, 50, 500, 5000)
    for shape in (1, 5)
}
ROWS, SLOPES = 400, [0.4, -0.2, 0.1]


def simulate(mean, shape, seed):
    generator = np.random.default_rng([mean, shape, seed])
    x = generator.normal(size=(ROWS + 1000, len(SLOPES)))
    y = generator.poisson(mean * np.exp(x @ SLOPES) * generator.gamma(shape, 1 / shape, len(x)))
    ones = np.ones(len(x))
    columns = [torch.tensor(a, dtype=torch.float32) for a in (np.c_[ones, x], y, ones)]
    return tuple(c[:ROWS] for c in columns), tuple(c[ROWS:] for c in columns)


def run(name, split):
    train, test = simulate(*SIMULATED[name], split) if name in SIMULATED else load(name, split)
    rows = []
    for label, (family, loss) in FITS.items():
        pyro.clear_param_store()
        found = fit(*maker(family)(), train, loss=loss(), seed=split, progress=False)
        scores = found.evaluate(test, seed=split)
        row = {"mlpd": scores.mlpd, "rmse": scores.rmse, "coverage": scores.coverage_90}
        rows.append({"loss": label, "mean": train[1].mean().item()} | row)
    return rows


def main():
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "More draws")
    names = [*LARGE_COUNTS, *SIMULATED]
    jobs = [{"name": name, "split": split} for split in range(2) for name in names]
    print(resume("counts", jobs, run).to_string(index=False))


if __name__ == "__main__":
    main()
