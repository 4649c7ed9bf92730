"""Looks for a bias in each loss's totals and parameters, on simulated regressions that are right.

Each has an intercept, one slope and 1,000 training rows. ``total`` is the predicted total of the
training rows, and the parameters are the guide's medians. Compare them with the ELBO's row.
"""

import argparse
import warnings
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal

from benchmarks.common.records import resume
from pyro_pac2m import PAC2Bayes, PACmBayes, fit

ROWS, TEST_ROWS, SLOPE, END_OF_STUDY = 1000, 3000, 0.5, 3.0
#: The likelihood, from the linear predictor and the spread; the true intercept; the true spread.
CASES = {
    "rare counts": (lambda link, _: dist.Poisson(link.exp()), -3.0, None),
    "counts": (lambda link, _: dist.Poisson(link.exp()), 1.5, None),
    "binomial": (lambda link, _: dist.Binomial(5, logits=link), -2.0, None),
    "negative binomial": (lambda link, s: dist.NegativeBinomial(s, logits=link - s.log()), 1, 1.0),
    "gamma": (lambda link, s: dist.Gamma(s, s / link.exp()), 0.0, 2.0),
    "log-normal": (dist.LogNormal, 0.0, 1.0),
    "wide log-normal": (dist.LogNormal, 0.0, 2.0),
    "normal": (dist.Normal, 2.0, 1.0),
    "censored": (lambda link, _: dist.Exponential((-link).exp()), 2.0, None),
}
LOSSES = {
    "Trace_ELBO": {"loss": PAC2Bayes(variance_weight=0)},
    "PAC2Bayes": {"loss": PAC2Bayes()},
    "PACmBayes": {"loss": PACmBayes()},
    "PACmBayes, means not kept": {"loss": PACmBayes(), "keep_means": False},
    "PACmBayes, robust": {"loss": PACmBayes(robustness=0.03)},
}


def model(x, y, case):
    likelihood, _, true_spread = CASES[case]
    weight = pyro.sample("weight", dist.Normal(0.0, 3.0).expand([2]).to_event(1))
    spread = true_spread and pyro.sample("spread", dist.LogNormal(0.0, 1.0))
    fn = likelihood(weight[0] + weight[1] * x, spread)
    with pyro.plate("rows", len(x)):
        if case == "censored":
            is_seen = y < END_OF_STUDY
            pyro.sample("y", fn.mask(is_seen), obs=y.clamp(max=END_OF_STUDY))
            with pyro.poutine.mask(mask=~is_seen):
                pyro.factor("survived", -fn.rate * END_OF_STUDY)
        else:
            pyro.sample("y", fn, obs=y)


def predicted_total(guide, x, case):
    """For censored times, the expected number of events."""
    with pyro.plate("draws", 4000, dim=-1):
        draws = {name: value.detach() for name, value in guide().items()}
    weight, spread = draws["weight"], draws.get("spread", torch.ones(1))
    fn = CASES[case][0](weight[:, :1] + weight[:, 1:] * x, spread[:, None])
    means = fn.cdf(torch.tensor(END_OF_STUDY)) if case == "censored" else fn.mean
    return means.mean(0).sum().item()


def run(case, seed, loss):
    likelihood, intercept, spread = CASES[case]
    torch.manual_seed(seed)
    x = torch.randn(ROWS + TEST_ROWS)
    y = likelihood(intercept + SLOPE * x, torch.tensor(spread or 1.0)).sample()
    regression = partial(model, case=case)
    with pyro.get_param_store().scope():
        guide, train = AutoNormal(regression), (x[:ROWS], y[:ROWS])
        found = fit(regression, guide, train, seed=seed, progress=False, **LOSSES[loss])
        mlpd = found.evaluate((x[ROWS:], y[ROWS:]), num_samples=400, seed=seed).mlpd
        total, centre = predicted_total(guide, train[0], case), guide.median()
    intercept, slope = centre["weight"].tolist()
    row = {"mlpd": mlpd, "total": total, "intercept": intercept, "slope": slope}
    return [row | {"spread": centre["spread"].item() if spread else None}]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "More draws")
    seeds = parser.parse_args().seeds
    jobs = [
        {"case": case, "seed": seed, "loss": loss}
        for seed in range(2 * seeds)
        for case in (CASES if seed < seeds else ["wide log-normal"])  # whose totals are noisy
        for loss in LOSSES
    ]
    print(resume("bias", jobs, run).to_string(index=False))


if __name__ == "__main__":
    main()
