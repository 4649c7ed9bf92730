"""Doctor visits: a Poisson regression on counts that vary far more than a Poisson allows.

The data are the RAND Health Insurance Experiment's (public domain), through statsmodels.
"""

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.optim import Adam
from statsmodels.datasets import randhie
from tqdm.auto import trange

from figures import save
from pyro_pac2m import PAC2Bayes, PACmBayes, evaluate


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


def main(num_steps=1500):
    train, test = load()
    losses = {"Trace_ELBO": Trace_ELBO(), "PAC2Bayes": PAC2Bayes(), "PACmBayes": PACmBayes()}
    scores, predictions = {}, {}
    for name, loss in losses.items():
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        guide = AutoNormal(model)
        svi = SVI(model, guide, Adam({"lr": 0.01}), loss=loss)  # the only line that differs
        for _ in trange(num_steps, desc=name):
            svi.step(*train)
        scores[name] = evaluate(model, guide, test, num_samples=4000)
        predictions[name] = Predictive(model, guide=guide, num_samples=200)(test[0])["visits"]

    print("\nHeld-out log density a point (higher is better), gain, and coverage of 90% intervals")
    for name, score in scores.items():
        gain = score.mlpd - scores["Trace_ELBO"].mlpd
        print(f"{name:<11}{score.mlpd:8.3f}{gain:+8.3f}{score.coverage_90:6.0%}")
    plot(test[1], predictions)
    return scores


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
    axes.set(ylim=(2e-4, 0.5), title="One Poisson regression, three losses")
    axes.legend()
    save(figure, "quickstart")


if __name__ == "__main__":
    main()
