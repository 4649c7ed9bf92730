"""Doctor visits: a Poisson regression on counts that vary far more than a Poisson allows.

The data are the RAND Health Insurance Experiment's (public domain), through statsmodels.
"""

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal
from statsmodels.datasets import randhie

from figures import save
from pyro_pac2m import PAC2Bayes, PACmBayes, compare, fit


def model(x, y=None):
    weight = pyro.sample("weight", dist.Normal(0.0, 3.0).expand([x.shape[1]]).to_event(1))
    bias = pyro.sample("bias", dist.Normal(0.0, 3.0))
    with pyro.plate("people", len(x)):
        pyro.sample("visits", dist.Poisson((x @ weight + bias).exp()), obs=y)


def load(rows=1000):
    table = randhie.load_pandas().data.sample(2 * rows, random_state=0)
    y = torch.tensor(table.pop("mdvis").to_numpy(), dtype=torch.float32)
    x = torch.tensor(table.to_numpy(), dtype=torch.float32)
    x = (x - x[:rows].mean(0)) / x[:rows].std(0)
    return (x[:rows], y[:rows]), (x[rows:], y[rows:])


def main(num_steps="auto", lr=None):
    (train, test), training = load(), {"num_steps": num_steps, "lr": lr}

    # Under "auto" there is no learning rate and no number of steps to choose.
    pyro.set_rng_seed(0)
    trained = fit(model, AutoNormal(model), train, loss=PAC2Bayes(), **training)
    print(trained, trained.evaluate(test, num_samples=30_000), sep="\n", end="\n\n")

    # Did that loss help? This trains under each loss, on equal terms.
    losses = {
        "Trace_ELBO": PAC2Bayes(variance_weight=0),  # the ELBO with as many particles
        "PAC2Bayes": PAC2Bayes(),  # the safe swap
        "mean term": PACmBayes(mean_weight=0.4),  # most gain, sound mean
        "PACmBayes": PACmBayes(),  # look at its RMSE before you use it
    }
    result = compare(lambda: (model, AutoNormal(model)), train, test, losses=losses, **training)
    print(result)
    plot(test[1], {name: one.predict(test[:1])["visits"] for name, one in result.fits.items()})


def plot(observed, predictions, most=20):
    def shares(counts):
        tally = counts.flatten().clamp(max=most).long().bincount(minlength=most + 1)
        return tally.numpy() / counts.numel()

    figure, axes = plt.subplots(figsize=(7.5, 4), layout="constrained")
    axes.bar(range(most + 1), shares(observed), color="lightgrey", label="observed (held out)")
    for name, counts in predictions.items():
        axes.plot(shares(counts), "o-", markersize=4, label=name)
    axes.set(xlabel="doctor visits in a year", ylabel="share of people", yscale="log")
    axes.set_xticks(range(0, most + 1, 5), [*range(0, most, 5), f"{most}+"])
    axes.set(ylim=(2e-4, 0.5), title="One Poisson regression, four losses")
    axes.legend()
    save(figure, "quickstart")


if __name__ == "__main__":
    main()
