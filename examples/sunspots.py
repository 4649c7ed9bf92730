"""The whole way on yearly sunspot numbers: fit, diagnose, repair, compare, forecast and report.

The data are the US National Geophysical Data Center's (public domain), through statsmodels.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from statsmodels.api import OLS
from statsmodels.datasets import sunspots

from figures import save
from pyro_pac2m import PAC2Bayes, PACmBayes, compare, fit

TEST_YEARS = 50


def load():
    """The features of each year, and its number of sunspots."""
    spots = sunspots.load_pandas().data.set_index("YEAR")["SUNACTIVITY"]
    lags = {"last year": spots.shift(1), "last change": spots.diff().shift(1)}
    x = pd.DataFrame({"constant": 1.0, **lags, "nine years before": spots.shift(9)}).dropna()
    return x, spots[x.index]


def weights(name, x, scale):
    return pyro.sample(name, dist.Normal(0.0, scale).expand([x.shape[1]]).to_event(1))


def even_noise(x, y=None):
    mean, noise = x @ weights("weight", x, 100.0), pyro.sample("noise", dist.LogNormal(3.0, 1.0))
    with pyro.plate("years", len(x)):
        pyro.sample("spots", dist.Normal(mean, noise), obs=y)


def uneven_noise(x, y=None):
    """The repair: the noise may grow or shrink with each feature."""
    mean, noise = x @ weights("weight", x, 100.0), (x @ weights("growth", x, 3.0)).exp()
    with pyro.plate("years", len(x)):
        pyro.sample("spots", dist.Normal(mean, noise), obs=y)


def main():
    x, y = load()
    known = len(x) - TEST_YEARS
    train, test = (x.iloc[:known], y.iloc[:known]), (x.iloc[known:], y.iloc[known:])

    print("1. An ordinary ELBO fit, and its diagnosis")
    first = fit(even_noise, AutoNormal(even_noise), train, loss=Trace_ELBO(), seed=0)
    diagnosis = first.diagnose(train, labels={"weight": x.columns})
    print(diagnosis)
    save(diagnosis.plot(), "sunspots_diagnosis")

    print("\n2. The swap against the repair. Each fold tests the 50 years after its training years")
    models = {
        "even noise": lambda: (even_noise, AutoNormal(even_noise)),
        "uneven noise": lambda: (uneven_noise, AutoNormal(uneven_noise)),
    }
    losses = {"Trace_ELBO": PAC2Bayes(variance_weight=0), "PACmBayes": PACmBayes()}
    folds = [(range(end), range(end, end + 50)) for end in range(known - 150, known, 50)]
    print(compare(models, train, folds=folds, losses=losses))

    print(f"\n3. Forecasts of the last {TEST_YEARS} years, each one year ahead")
    pyro.clear_param_store()
    final = fit(*models["even noise"](), train, loss=PACmBayes(), seed=0)
    fits = {"Trace_ELBO": first, "PACmBayes": final}
    for name, one in fits.items():
        print(name, one.evaluate(test, seed=0), sep="\n")
    plot(test[1], {name: one.predict_rows(test[:1]) for name, one in fits.items()})

    print("\n4. The totals of those forecasts, and the effects beside those of least squares")
    phase = np.where(test[0]["last change"] > 0, "after a rise", "after a fall")
    print(final.predict_totals(test, train=train, by=phase).round())
    ols = OLS(train[1], train[0]).fit(cov_type="HC0")
    effects = final.summary(train, sites=["weight"], labels={"weight": x.columns})
    print(effects.assign(ols=ols.params.to_numpy(), ols_se=ols.bse.to_numpy()).round(3))


def plot(observed, forecasts):
    figure, panels = plt.subplots(2, figsize=(8, 5), sharex=True, sharey=True, layout="constrained")
    for axes, (name, rows) in zip(panels, forecasts.items(), strict=True):
        band = rows.index, rows["lower"], rows["upper"]
        axes.fill_between(*band, alpha=0.35, lw=0, label="90% interval")
        axes.plot(rows["median"], lw=1)
        axes.plot(observed, "k.", label="observed")
        axes.set(title=name, ylabel="sunspot number")
    panels[0].legend(ncols=2)
    save(figure, "sunspots")


if __name__ == "__main__":
    main()
