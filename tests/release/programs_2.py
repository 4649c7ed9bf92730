"""The functions that the second release's pickles name. They must stay as they are."""

import pandas as pd
import pyro
import pyro.distributions as dist
from pyro.infer.autoguide import AutoNormal

from zoo import data, location, standard


def tempered(log_lik):
    return 2 * (log_lik / 2).logsumexp(0)


def walk(y):
    with pyro.plate("time", len(y)):
        pyro.sample("y", dist.Normal(standard("step").cumsum(-1), 1.0), obs=y)


def by_group(group, y):
    with pyro.plate("groups", 3):
        effect = standard("effect")
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(effect[group], 1.0), obs=y)


def make():
    return location, AutoNormal(location)


def table(columns="ab"):
    frame = pd.DataFrame(data(40, 2).numpy(), columns=["a", "b"])
    return frame[list(columns)], frame["a"] * (1 + data(40).flip(0).numpy())
