"""The whole way on yearly sunspot numbers: fit, diagnose, repair, compare, forecast and report.

The data are the US National Geophysical Data Center's (public domain), through statsmodels.
"""

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from statsmodels.datasets import sunspots

from figures import save
from pyro_pac2m import PAC2Bayes, PACmBayes, compare, fit

LAGS, UNIT, TEST_YEARS = (1, 2, 9), 100.0, 50
FEATURES = ["constant", "last year", "last change", "nine years before"]


def load():
    """The years, and as data the level, last year's change and the level nine years before."""
    table = sunspots.load_pandas().data
    series, years = torch.tensor(table["SUNACTIVITY"].to_numpy("float32")) / UNIT, table["YEAR"]
    last, second, ninth = (series[LAGS[-1] - lag : -lag] for lag in LAGS)
    x = torch.stack([torch.ones_like(last), last, last - second, ninth], 1)
    return years[LAGS[-1] :].to_numpy(), (x, series[LAGS[-1] :])


def mean_of(x):
    return x @ pyro.sample("weight", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))


def even_noise(x, y=None):
    mean, noise = mean_of(x), pyro.sample("noise", dist.LogNormal(-2.0, 1.0))
    with pyro.plate("years", len(x)):
        pyro.sample("spots", dist.Normal(mean, noise), obs=y)


def uneven_noise(x, y=None):
    """The repair: the noise may grow or shrink with each feature."""
    mean = mean_of(x)
    growth = pyro.sample("growth", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("years", len(x)):
        pyro.sample("spots", dist.Normal(mean, (x @ growth - 2).exp()), obs=y)


def main(num_steps=1000, lr=0.05):
    years, data = load()
    known = len(years) - TEST_YEARS
    train, test = zip(*(column.split([known, TEST_YEARS]) for column in data), strict=True)
    training = {"num_steps": num_steps, "lr": lr, "final_lr": 0.001}

    print("1. An ordinary ELBO fit, and its diagnosis")
    first = fit(even_noise, AutoNormal(even_noise), train, loss=Trace_ELBO(), seed=0, **training)
    diagnosis = first.diagnose(train, labels={"weight": FEATURES})
    print(diagnosis)
    save(diagnosis.plot(), "sunspots_diagnosis")

    print("\n2. The swap against the repair. Each fold tests the 50 years after its training years")
    models = {
        "even noise": lambda: (even_noise, AutoNormal(even_noise)),
        "uneven noise": lambda: (uneven_noise, AutoNormal(uneven_noise)),
    }
    losses = {"Trace_ELBO": PAC2Bayes(variance_weight=0), "mean term": PACmBayes(mean_weight=0.4)}
    folds = [(range(end), range(end, end + 50)) for end in range(known - 150, known, 50)]
    result = compare(models, train, folds=folds, losses=losses, **training)
    print(result)

    print(f"\n3. Forecasts of the last {TEST_YEARS} years, each one year ahead")
    name, loss = result.best.split(" with ")
    with pyro.get_param_store().scope():
        final = fit(*models[name](), train, loss=losses[loss], seed=0, **training)
        forecasts = {result.best: final.predict(test[:1], seed=0)["spots"]}
        print(result.best, final.evaluate(test, seed=0), sep="\n")
    forecasts["even noise with Trace_ELBO"] = first.predict(test[:1], seed=0)["spots"]
    print("\nThe first fit", first.evaluate(test, seed=0), sep="\n")
    plot(years[known:], test[1], forecasts)

    print("\n4. The effects, and the totals of those forecasts")
    print(final.summary(train, sites=["weight"], labels={"weight": FEATURES}).round(2))
    phase = np.where(test[0][:, 2] > 0, "after a rise", "after a fall")
    print((UNIT * final.predict_totals(test, train=train, by=phase)).round())


def plot(years, observed, forecasts):
    figure, panels = plt.subplots(2, figsize=(8, 5), sharex=True, sharey=True, layout="constrained")
    for axes, (name, draws) in zip(panels, reversed(forecasts.items()), strict=False):
        low, middle, high = UNIT * draws.quantile(torch.tensor([0.05, 0.5, 0.95]), 0)
        axes.fill_between(years, low, high, alpha=0.35, lw=0, label="90% interval")
        axes.plot(years, middle, lw=1)
        axes.plot(years, UNIT * observed, "k.", label="observed")
        axes.set(title=name, ylabel="sunspot number")
    panels[0].legend(ncols=2)
    save(figure, "sunspots")


if __name__ == "__main__":
    main()
