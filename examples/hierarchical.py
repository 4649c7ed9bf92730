"""A regression with an intercept for each firm, cross-validated over the firms' years.

The data are Grunfeld's investment panel (public domain), through statsmodels.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal
from statsmodels.datasets import grunfeld

from figures import save
from pyro_pac2m import PAC2Bayes, compare

FIRMS = 11


def model(firm, x, y=None):
    weight = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("firms", FIRMS):
        intercept = pyro.sample("intercept", dist.Normal(0.0, spread))
    with pyro.plate("years", len(firm)):
        pyro.sample("investment", dist.Normal(intercept[firm] + x @ weight, noise), obs=y)


def load():
    table = grunfeld.load_pandas().data
    numbers = table[["value", "capital", "invest"]].to_numpy(np.float32)
    numbers = torch.tensor((numbers - numbers.mean(0)) / numbers.std(0))
    return torch.tensor(pd.factorize(table["firm"])[0]), numbers[:, :2], numbers[:, 2]


def main(**training):
    data = load()
    print(PAC2Bayes().explain(model, AutoNormal(model), *data), end="\n\n")
    result = compare(lambda: (model, AutoNormal(model)), data, folds=3, **training)
    print(result)
    save(result.plot(), "hierarchical")


if __name__ == "__main__":
    main()
