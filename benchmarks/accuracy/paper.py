"""The toy problems of Masegosa (2020): at the paper's settings, and at this package's defaults."""

import argparse
from functools import partial

import pyro
import torch
from pyro.infer.autoguide import AutoMultivariateNormal, init_to_sample

from benchmarks.common.records import resume, summarise
from examples import toys
from pyro_pac2m import AutoEnsemble, PAC2Bayes, PACmBayes, compare, fit, log_likelihood
from pyro_pac2m.bounds import log_mean_exp

#: The model, its usual guide, and the data.
TOYS = {
    "line": (toys.line, AutoMultivariateNormal, partial(toys.line_data, 5.0)),
    "line, right noise": (toys.line, AutoMultivariateNormal, partial(toys.line_data, 1.0)),
    "sinusoid": (toys.network, toys.narrow_guide, partial(toys.sinusoid_data, 10.0)),
    "two modes": (toys.network, toys.narrow_guide, toys.two_modes_data),
}
PAPERS = {
    "Trace_ELBO": PAC2Bayes(2, variance_weight=0),
    "PAC²": PAC2Bayes(2, tight=False),
    "PAC²_T": PAC2Bayes(2),
}
DEFAULTS = {
    "Trace_ELBO": PAC2Bayes(variance_weight=0),
    "PAC2Bayes": PAC2Bayes(),
    "PACmBayes": PACmBayes(mean_weight=0),
}
#: Ensemble members, losses, the networks' batch size, and predictive draws.
SETTINGS = {
    "2 particles": (None, PAPERS, None, 100),
    "ensemble of 3": (3, PAPERS | {"PAC²_T × 3": PAC2Bayes(variance_weight=3)}, None, 3),
    "16 particles": (None, DEFAULTS, 1000, 1000),
    "64 particles": (None, {"PACmBayes": PACmBayes(64, mean_weight=0)}, 250, 1000),
    "ensemble of 16": (16, {"PACmBayes": PACmBayes(mean_weight=0)}, 1000, 16),
}
RESCORINGS = 40
LINE_SETTINGS = {"line": ["2 particles", "16 particles"], "line, right noise": ["16 particles"]}


def run(toy, setting, seed):
    model, guide, simulate = TOYS[toy]
    members, losses, batch, draws = SETTINGS[setting]
    if members:
        guide = partial(AutoEnsemble, num_members=members, init_loc_fn=init_to_sample)
    torch.manual_seed(seed)
    train, test = simulate(), simulate(size=10_000)
    result = compare(
        lambda: (model, guide(model)),
        train if model is toys.line else (*train, batch),
        test,
        losses=losses,
        num_steps=5000,
        seeds=[seed],
        num_samples=draws,
        compile=True,
        progress=False,
    )
    return summarise(result)


def run_rescoring(toy):
    """One fit of PAC²_T at the paper's settings, scored again and again with its 100 draws."""
    model, make_guide, simulate = TOYS[toy]
    torch.manual_seed(0)
    train, test = simulate(), simulate(size=10_000)
    with pyro.get_param_store().scope():
        guide = make_guide(model)
        fit(model, guide, train, loss=PAC2Bayes(2, compile=True), num_steps=5000, progress=False)
        draws = log_likelihood(model, guide, test, num_samples=RESCORINGS * 100)
    scores = torch.stack([log_mean_exp(part).mean() for part in draws.split(100)])
    statistics = {"mean": scores.mean(), "sd": scores.std(), "best": scores.max()}
    return [{name: value.item() for name, value in statistics.items()}]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    jobs = [
        {"toy": toy, "setting": setting, "seed": seed}
        for seed in range(args.seeds)
        for toy in TOYS
        for setting in SETTINGS
        if setting in LINE_SETTINGS.get(toy, SETTINGS)
    ]
    print(resume("paper", jobs, run).groupby(["toy", "setting", "loss"])["mlpd"].mean())
    jobs = [{"toy": toy} for toy in TOYS if "right noise" not in toy]
    print(resume("paper_rescoring", jobs, run_rescoring))


if __name__ == "__main__":
    main()
