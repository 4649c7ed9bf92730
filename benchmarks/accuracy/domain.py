"""Models that are invalid at some values of their latents, under the ELBO and under our losses.

Each has a line ``a + b x`` where its likelihood needs a positive number or a probability. It trains
on 300 simulated rows, in a plain loop or with ``fit``. The share of the trained guide at which
some training row is invalid has a closed form, but for the small chance of failing at both ends.
"""

import math
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_mean
from pyro.optim import Adam

from benchmarks.common.records import resume
from pyro_pac2m import PAC2Bayes, PACmBayes, evaluate, fit

ROWS, STEPS, RATE = 300, 2000, 0.02
LOSSES = {"Trace_ELBO": Trace_ELBO, "PAC2Bayes": PAC2Bayes, "PACmBayes": PACmBayes}
#: By name: the likelihood of the line, the priors' centres, the sign that the line must have, and
#: the data as a function of a generator and of x.
CASES = {
    "Poisson with a linear rate": (
        dist.Poisson,
        (5.0, 1.0),
        1,
        lambda r, x: r.poisson((4 + 6 * x) * r.gamma(1.5, 1 / 1.5, len(x))),
    ),
    "The same, with counts in the hundreds": (
        lambda line: dist.Poisson(50 * line),
        (5.0, 1.0),
        1,
        lambda r, x: r.poisson(50 * (4 + 6 * x) * r.gamma(1.5, 1 / 1.5, len(x))),
    ),
    "Normal with a linear scale": (
        lambda line: dist.Normal(0.0, line),
        (2.0, 1.0),
        1,
        lambda r, x: (1 + x) * r.standard_t(2.5, len(x)),
    ),
    "Bernoulli under a log link": (
        lambda line: dist.Bernoulli(line.exp()),
        (-1.5, 0.0),
        -1,
        lambda r, x: r.random(len(x)) < np.exp(x - 1.5),
    ),
}


def train_guide(model, guide, data, way, loss, seed):
    if way == "fit":
        fit(model, guide, data, loss=loss, seed=seed, progress=False)
        return
    svi = SVI(model, guide, Adam({"lr": RATE}), loss)
    for _ in range(STEPS):
        svi.step(*data)


def run(case, way, loss, seed):
    likelihood, centres, sign, simulate = CASES[case]

    def model(x, y=None):
        line = pyro.sample("line", dist.Normal(torch.tensor(centres), 5.0).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", likelihood(line[0] + line[1] * x), obs=y)

    generator = np.random.default_rng(seed)
    x = generator.uniform(0, 1, ROWS + 1000)
    x, y = (torch.tensor(column, dtype=torch.float32) for column in (x, simulate(generator, x)))
    train, test = (x[:ROWS], y[:ROWS]), (x[ROWS:], y[ROWS:])
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    guide = AutoNormal(model, init_loc_fn=init_to_mean)
    try:
        train_guide(model, guide, train, way, LOSSES[loss](), seed)
    except ValueError:  # a draw was invalid, which the table counts as a failure
        return [{"mlpd": math.nan, "invalid": math.nan}]
    ends = torch.tensor([[1.0, 1.0], [train[0].min(), train[0].max()]]).T
    line = dist.Normal(sign * ends @ guide.locs.line, (ends * guide.scales.line).norm(dim=1))
    invalid = torch.special.ndtr((-line.loc / line.scale).double()).sum().item()
    return [{"mlpd": evaluate(model, guide, test, seed=seed).mlpd, "invalid": invalid}]


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    jobs = [
        {"case": case, "way": way, "loss": loss, "seed": seed}
        for case in CASES
        for way in ("SVI loop", "fit")
        for loss in LOSSES
        for seed in range(3)
    ]
    print(resume("domain", jobs, run).to_string(index=False))


if __name__ == "__main__":
    main()
