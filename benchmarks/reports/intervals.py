"""How often the 90% intervals of summary and predict_totals cover the truth.

Each case draws new data for each repeat. Both functions make their own fit, so to save time they
start here from a guide that has not been trained.
"""

import argparse
import warnings
from functools import cache, partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoNormal, init_to_feasible

from benchmarks.common import panel_data
from benchmarks.common.records import resume
from pyro_pac2m import predict_totals, summary

BLOCK, TRAIN, NEW, GROUPS = 50, 300, (300, 3000), 30
SLOPES = torch.tensor([0.3, -0.2, 0.1])


def regression(x, y=None, group=None, size=GROUPS, *, family, prior=10.0):
    link = x @ pyro.sample("weight", dist.Normal(0.0, prior).expand([x.shape[1]]).to_event(1))
    if group is not None:
        between = pyro.sample("between", dist.LogNormal(0.0, 1.0))
        with pyro.plate("groups", size):
            link = link + pyro.sample("effect", dist.Normal(0.0, between))[group]
    if family == "normal":
        likelihood = dist.Normal(link, pyro.sample("noise", dist.LogNormal(0.0, 3.0)))
    else:
        likelihood = (
            dist.Poisson(link.exp()) if family == "Poisson" else dist.Bernoulli(logits=link)
        )
    with pyro.plate("rows", len(x)):
        pyro.sample("y", likelihood, obs=y)


NORMAL, POISSON, BERNOULLI = (
    partial(regression, family=family) for family in ("normal", "Poisson", "Bernoulli")
)


def with_ones(*columns):
    return torch.column_stack([torch.ones(len(columns[0])), *columns]).float()


def simulated(kind, rows):
    """A model and its data, whose weights after the first are SLOPES."""
    x, group = torch.randn(rows, 3), torch.arange(rows) % GROUPS
    if kind == "groups":
        x[:, 1] = torch.randn(GROUPS)[group]  # a feature of the group, not of the row
    mean = 1.2 + x @ SLOPES
    if kind in ("Poisson", "overdispersed"):
        excess = 1.0 if kind == "Poisson" else dist.Gamma(2.0, 2.0).sample([rows])
        return POISSON, (with_ones(x), torch.poisson(mean.exp() * excess))
    if kind == "Bernoulli":
        return BERNOULLI, (with_ones(x), torch.bernoulli(mean.sigmoid()))
    y = mean + torch.randn(rows) * (1.0 if kind == "even" else 0.2 + 0.8 * x[:, 0].abs())
    if kind == "groups":
        return NORMAL, (with_ones(x), y + 0.7 * torch.randn(GROUPS)[group], group)
    return NORMAL, (with_ones(x), y)


# Effects. Each case gives a model, its data, the true values of the last weights, and options.


def slopes_of(kind, rows):
    return *simulated(kind, rows), SLOPES, {}


def many_weights():
    x = with_ones(torch.randn(30, 14))
    return NORMAL, (x, x.sum(1) + torch.randn(30)), torch.ones(15), {}


def lone_row():
    x = with_ones(torch.randn(200), torch.arange(200) == 0)
    return NORMAL, (x, x.sum(1) + torch.randn(200)), [1.0], {}


def lone_cluster():
    group = torch.arange(300) % GROUPS
    x = with_ones(group == 0)
    y = x.sum(1) + torch.randn(GROUPS)[group] + torch.randn(300)
    return NORMAL, (x, y), [1.0], {"groups": group}


def two_counts():
    x = with_ones(torch.arange(2))
    return POISSON, (x, torch.poisson((x @ torch.tensor([4.0, 0.3])).exp())), [0.3], {}


def rare_level():
    """The level's five counts are all zero in three repeats out of five."""
    x = with_ones(torch.arange(100) < 5)
    return POISSON, (x, torch.poisson((x @ torch.tensor([1.0, -3.3])).exp())), [-3.3], {}


def steep_slope():
    """About half of the samples are separated."""
    x = with_ones(torch.randn(30))
    return BERNOULLI, (x, torch.bernoulli((8 * x[:, 1]).sigmoid())), [8.0], {}


def firms_by_years():
    firm, year = np.divmod(np.arange(750), 25)
    x, noise = (torch.randn(30)[firm] + torch.randn(25)[year] + torch.randn(750) / 2 for _ in "xe")
    return NORMAL, (with_ones(x), x + noise), [1.0], {"groups": np.c_[firm, year]}


EFFECTS = {
    "30 rows, 15 weights": many_weights,
    "A level with one row of 200": lone_row,
    "One treated cluster of 30": lone_cluster,
    "Two counts, two weights": two_counts,
    "100 rows, uneven noise": partial(slopes_of, "uneven", 100),
    "100 overdispersed counts": partial(slopes_of, "overdispersed", 100),
    "A level whose counts are often all zero": rare_level,
    "30 rows that are often separated": steep_slope,
    "30 firms by 25 years, clustered both ways": firms_by_years,
    "300 Poisson counts": partial(slopes_of, "Poisson", TRAIN),
    "300 overdispersed counts": partial(slopes_of, "overdispersed", TRAIN),
    "300 rows, even noise": partial(slopes_of, "even", TRAIN),
    "300 rows, uneven noise": partial(slopes_of, "uneven", TRAIN),
    "300 rows in 30 groups, uneven noise": partial(slopes_of, "groups", TRAIN),
}


# Totals. Each case gives a model, its training data, the new data, and options.


def split(model, data, **options):
    train, new = zip(*(column.tensor_split([TRAIN]) for column in data), strict=True)
    return model, train, new, {"by": np.repeat(["300 rows", "3,000 rows"], NEW)} | options


def totals_of(kind):
    return split(*simulated(kind, TRAIN + sum(NEW)))


@cache
def whole_set(name):
    x, y, _ = (torch.cat(parts) for parts in zip(*panel_data.load(name, 0), strict=True))
    return x, y - y.min()  # so that a width can be a share of the total


def resampled(name, model):
    x, y = whole_set(name)
    picked = torch.randint(len(x), [TRAIN + sum(NEW)])
    return split(partial(model, prior=3.0), (x[picked], y[picked]))


def noisy_segment():
    is_noisy = torch.arange(2 * TRAIN) % 5 == 0
    x = with_ones(torch.randn(2 * TRAIN), is_noisy)
    y = 10 + x[:, 1] + (1 + 9 * is_noisy) * torch.randn(2 * TRAIN)
    return split(NORMAL, (x, y), by=np.where(is_noisy[TRAIN:], "noisy", "quiet"))


def new_groups():
    group = torch.cat([torch.arange(TRAIN + 60) % GROUPS, GROUPS + torch.arange(60) % 3])
    x = with_ones(torch.randn(len(group)))
    y = torch.poisson((1.5 + 0.3 * x[:, 1] + 0.5 * torch.randn(GROUPS + 3)[group]).exp())
    by = np.repeat(["30 known groups", "3 new groups"], 60)
    model, train, new, options = split(POISSON, (x, y, group), by=by)
    return model, train, (*new, GROUPS + 3), options | {"from_prior": {"effect": range(30, 33)}}


def local_level(y):
    start = pyro.sample("start", dist.Normal(0.0, 2 * y[0].abs() + 10))
    step, noise = pyro.sample("scales", dist.LogNormal(0.0, 3.0).expand([2]).to_event(1))
    with pyro.plate("years", len(y)):
        level = start + pyro.sample("steps", dist.Normal(0.0, step)).cumsum(-1)
        pyro.sample("y", dist.Normal(level, noise), obs=y)


def autoregression(y):
    mean, lag = pyro.sample("weight", dist.Normal(0.0, 30.0).expand([2]).to_event(1))
    noise, last = pyro.sample("noise", dist.LogNormal(0.0, 3.0)), y[0]
    for t in range(1, len(y)):
        last = pyro.sample(f"y_{t}", dist.Normal(mean + lag * last, noise), obs=y[t])


def forecast(model, known, ahead):
    y = torch.randn(known + ahead)
    for t in range(1, len(y)):
        y[t] += y[t - 1] * (1.0 if model is local_level else 0.5)
    y = y + 20 + torch.randn(len(y)) if model is local_level else y + 2
    return model, (y[:known],), (y,), {"past": (y[:known],), "by": [f"{ahead} steps"] * len(y)}


def claims(x, count=None, size=None):
    weight = pyro.sample("weight", dist.Normal(0.0, 3.0).expand([x.shape[1], 2]).to_event(2))
    rate, mean = (x @ weight).exp().unbind(-1)
    with pyro.plate("policies", len(x)):
        count = pyro.sample("count", dist.Poisson(rate), obs=count)
        with poutine.mask(mask=count > 0):
            shape = count.clamp(min=1)
            size = pyro.sample("size", dist.Gamma(shape, shape / mean), obs=size)
        pyro.deterministic("cost", count * size, event_dim=0)


def frequency_and_severity():
    """The counts are overdispersed, which the model does not allow."""
    x = with_ones(torch.randn(TRAIN + 330))
    count = torch.poisson((0.3 * x[:, 1] - 0.5).exp() * dist.Gamma(2.0, 2.0).sample([len(x)]))
    size = dist.Gamma(count.clamp(min=1), count.clamp(min=1) / (1 + 0.2 * x[:, 1]).exp()).sample()
    by = np.repeat(["30 rows", "300 rows"], [30, 300])
    return split(claims, (x, count, size), by=by, site="cost")


TOTALS = {
    "Overdispersed counts": partial(totals_of, "overdispersed"),
    "Yes or no": partial(totals_of, "Bernoulli"),
    "NMES1988": partial(resampled, "NMES1988", POISSON),
    "Affairs": partial(resampled, "Affairs", POISSON),
    "CPS1985": partial(resampled, "CPS1985", NORMAL),
    "A segment with ten times the noise": noisy_segment,
    "Counts in groups": new_groups,
    "Frequency times severity": frequency_and_severity,
    "Forecast of a random walk": partial(forecast, local_level, 40, 10),
    "Forecast of an autoregression": partial(forecast, autoregression, 25, 5),
}


def table_of(function, model, data, **options):
    """With a column that says whether it warned."""
    pyro.clear_param_store()
    guide = AutoNormal(model, init_loc_fn=init_to_feasible)
    guide(*options.get("train", data))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return function(model, guide, data, **options).assign(warned=bool(caught))


def slopes(name, block):
    rows = []
    for repeat in range(block * BLOCK, (block + 1) * BLOCK):
        torch.manual_seed(repeat)
        model, data, truth, options = EFFECTS[name]()
        table = table_of(summary, model, data, sites=["weight"], **options)[-len(truth) :]
        covered = (table["lower"] < np.asarray(truth)) & (np.asarray(truth) < table["upper"])
        rows.append({"covered": covered.mean(), "warned": table["warned"].mean()})
    return [pd.DataFrame(rows).mean().to_dict()]


def totals(name, block):
    rows = []
    for repeat in range(block * BLOCK, (block + 1) * BLOCK):
        torch.manual_seed(repeat)
        model, train, new, options = TOTALS[name]()
        table = table_of(predict_totals, model, new, train=train, **options)
        table["covered"] = table["observed"].between(table["lower"], table["upper"])
        table["width"] = (table["upper"] - table["lower"]) / table["observed"].abs()
        rows.append(table[["covered", "width", "warned"]].astype(float))
    return pd.concat(rows).rename_axis("part").reset_index().to_dict("records")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["slopes", "totals"])
    parser.add_argument("--repeats", type=int, default=100, help=f"a multiple of {BLOCK}")
    parser.add_argument("--cases", nargs="+", choices=[*EFFECTS, *TOTALS])
    args = parser.parse_args()
    torch.set_num_threads(1)
    run, cases = (slopes, EFFECTS) if args.check == "slopes" else (totals, TOTALS)
    blocks = range(args.repeats // BLOCK)
    jobs = [{"name": name, "block": block} for name in args.cases or cases for block in blocks]
    table = resume(args.check, jobs, run).drop(columns="block")
    print(table.groupby(list(table.select_dtypes(exclude="number")), sort=False).mean().round(2))


if __name__ == "__main__":
    main()
