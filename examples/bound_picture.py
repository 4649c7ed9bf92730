"""Coin flips of bias 0.6 under a mixture of two models: the first-order bound always picks one.

An ensemble of 50 members, of which a share ρ is the first model, makes each expectation exact.
"""

import matplotlib.pyplot as plt
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

from figures import save
from pyro_pac2m import AutoEnsemble, PAC2Bayes

FLIPS, MEMBERS = torch.tensor([1.0] * 6 + [0.0] * 4), 50


def model(flips):
    bias = pyro.sample("bias", dist.Uniform(0.0, 1.0))
    with pyro.plate("flips", len(flips)):
        pyro.sample("flip", dist.Bernoulli(bias), obs=flips)


def curves(first, second):
    pyro.clear_param_store()
    guide, plain, tight = AutoEnsemble(model, MEMBERS), PAC2Bayes(tight=False), PAC2Bayes()
    guide(FLIPS)
    rows = {}
    for count in range(MEMBERS + 1):
        guide.members.bias = torch.where(torch.arange(MEMBERS) < count, first, second)
        for loss in (plain, tight):
            loss.loss(model, guide, FLIPS)
        mean = tight.terms.expected_log_likelihood.item()
        rows[count / MEMBERS] = {
            "first order": mean,
            "second order": mean + plain.terms.correction.item(),
            "second order, tight": mean + tight.terms.correction.item(),
            "cross-entropy": tight.terms.log_predictive.item(),
        }
    return -pd.DataFrame(rows).T / len(FLIPS)


def main():
    figure, row = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    cases = {"Well specified": (0.6, 0.4), "Misspecified": (0.7, 0.45)}
    for axes, (title, biases) in zip(row, cases.items(), strict=True):
        table = curves(*biases)
        table.plot(
            ax=axes,
            title=f"{title}: biases {biases}",
            xlabel="weight ρ of the first",
            ylabel="nats a flip",
        )
        axes.plot(table.idxmin(), table.min(), "k*", markersize=9)
        print(title, pd.DataFrame({"best ρ": table.idxmin(), "value": table.min()}), sep="\n")
    save(figure, "bound_picture")


if __name__ == "__main__":
    main()
