"""Doctor visits: a Poisson regression on counts that vary far more than a Poisson allows.

The data are the RAND Health Insurance Experiment's (public domain), through statsmodels.
"""

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
from pyro.infer.autoguide import AutoNormal
from statsmodels.datasets import randhie

from figures import save
from pyro_pac2m import compare, fit


def model(x, y=None):
    weight = pyro.sample("weight", dist.Normal(0.0, 3.0).expand([x.shape[1]]).to_event(1))
    bias = pyro.sample("bias", dist.Normal(0.0, 3.0))
    with pyro.plate("people", len(x)):
        pyro.sample("visits", dist.Poisson((x @ weight + bias).exp()), obs=y)


def load(rows=2000):
    """Training and test rows, as raw frames."""
    table = randhie.load_pandas().data.sample(2 * rows, random_state=0)
    return [(part.drop(columns="mdvis"), part["mdvis"]) for part in (table[:rows], table[rows:])]


def main(**training):
    train, test = load()
    pyro.set_rng_seed(0)
    trained = fit(model, AutoNormal(model), train, **training)
    print(trained, trained.predict_rows((test[0][:3],)).round(2), sep="\n", end="\n\n")

    # Did the loss help? This trains under the ELBO and both of ours, on equal terms.
    result = compare(lambda: (model, AutoNormal(model)), train, test, **training)
    print(result)
    plot(test[1], {name: one.predict(test[:1])["visits"] for name, one in result.fits.items()})


def plot(observed, predictions, most=20):
    def shares(counts):
        counts = np.asarray(counts).ravel().clip(max=most).astype(int)
        return np.bincount(counts, minlength=most + 1) / len(counts)

    figure, axes = plt.subplots(figsize=(7.5, 4), layout="constrained")
    axes.bar(range(most + 1), shares(observed), color="lightgrey", label="observed (held out)")
    for name, counts in predictions.items():
        axes.plot(shares(counts), "o-", markersize=4, label=name)
    axes.set(xlabel="doctor visits in a year", ylabel="share of people", yscale="log")
    axes.set_xticks(range(0, most + 1, 5), [*range(0, most, 5), f"{most}+"])
    axes.set(ylim=(2e-4, 0.5), title="One Poisson regression, three losses")
    axes.legend()
    save(figure, "quickstart")


if __name__ == "__main__":
    main()
