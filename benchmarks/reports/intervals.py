"""How often the 90% intervals of summary and predict_totals cover the truth.

Each repeat draws 300 training rows, and 3,300 new ones, from a simulation or with replacement from
a real set. To save time, all repeats of a set train at once, as the cells of a plate. They share no
parameter, so each gets the steps that it would get alone.
"""

import argparse
import warnings
from contextlib import nullcontext
from functools import cache, partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal, init_to_feasible

from benchmarks.common import panel_data
from benchmarks.common.records import resume
from pyro_pac2m import PAC2Bayes, PACmBayes, fit, predict_totals, summary

REPEATS, BLOCK, TRAIN, NEW, GROUPS = 100, 20, 300, (300, 3000), 30
SLOPES = torch.tensor([0.3, -0.2, 0.1])
LOSSES = {
    "ELBO": lambda: PAC2Bayes(variance_weight=0),
    "PAC2Bayes": PAC2Bayes,
    "blend": lambda: PACmBayes(elbo_weight=0.1),
    "mean term": lambda: PACmBayes(mean_weight=0.4),
}
#: The model of each set. The names with a space in them are simulated.
FAMILIES = {
    "Poisson counts": "Poisson",
    "overdispersed counts": "Poisson",
    "even noise": "normal",
    "uneven noise": "normal",
    "groups, uneven noise": "multilevel",
    **dict.fromkeys(["NMES1988", "medpar", "quakes", "Affairs"], "Poisson"),
    "CPS1985": "normal",
}


def model(x, group, y=None, *, family):
    repeats = x.shape[:-2]
    with pyro.plate("repeats", len(x), dim=-2) if repeats else nullcontext():
        weight = pyro.sample("weight", dist.Normal(0.0, 3.0).expand([x.shape[-1]]).to_event(1))
        link = (weight.reshape(*repeats, 1, -1) @ x.mT).squeeze(-2)
        if family == "multilevel":
            between = pyro.sample("between", dist.LogNormal(0.0, 1.0))
            with pyro.plate("groups", GROUPS):
                link = link + pyro.sample("effect", dist.Normal(0.0, between)).gather(-1, group)
        if family != "Poisson":
            noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", x.shape[-2]):
            likelihood = (
                dist.Poisson(link.exp()) if family == "Poisson" else dist.Normal(link, noise)
            )
            pyro.sample("y", likelihood, obs=y)


def simulate(name, rows):
    x, group = torch.randn(rows, 3), torch.arange(rows) % GROUPS
    if "groups" in name:
        x[:, 1] = torch.randn(GROUPS)[group]  # a feature of the group, not of the row
    mean = 1.2 + x @ SLOPES
    if "counts" in name:
        excess = dist.Gamma(2.0, 2.0).sample([rows]) if "overdispersed" in name else 1.0
        y = torch.poisson(mean.exp() * excess)
    else:
        y = mean + torch.randn(rows) * (0.2 + 0.8 * x[:, 0].abs() if "uneven" in name else 1.0)
    if "groups" in name:
        y = y + 0.7 * torch.randn(GROUPS)[group]
    return torch.cat([torch.ones(rows, 1), x], 1), group, y


@cache
def repeats_of(name):
    """Features, groups and outcomes, each with the repeats first and the training rows leading."""
    torch.manual_seed(list(FAMILIES).index(name))
    rows = TRAIN + sum(NEW)
    if name not in panel_data.SETS:
        samples = [simulate(name, rows) for _ in range(REPEATS)]
        return [torch.stack(column) for column in zip(*samples, strict=True)]
    x, y, _ = (torch.cat(parts) for parts in zip(*panel_data.load(name, 0), strict=True))
    if FAMILIES[name] == "normal":
        y = y - y.min()  # so that a width can be a share of the total
    picked = torch.randint(len(x), (REPEATS, rows))
    return x[picked], torch.zeros_like(picked), y[picked]


@cache
def trained(name, loss):
    regression = partial(model, family=FAMILIES[name])
    train = tuple(column[:, :TRAIN].contiguous() for column in repeats_of(name))
    with pyro.get_param_store().scope():
        guide = AutoNormal(regression, init_loc_fn=init_to_feasible)
        options = {"num_steps": 800, "lr": 0.1, "final_lr": 0.001, "seed": 0, "progress": False}
        fit(regression, guide, train, loss=LOSSES[loss](), **options)
    return guide.state_dict()


def fits(name, loss, block):
    """For each repeat of the block: the model, its guide, the training rows and the new rows."""
    regression, state = partial(model, family=FAMILIES[name]), trained(name, loss)
    for repeat in range(block * BLOCK, (block + 1) * BLOCK):
        train, new = zip(*(c[repeat].tensor_split([TRAIN]) for c in repeats_of(name)), strict=True)
        pyro.clear_param_store()
        guide = AutoNormal(regression)
        guide(*train)
        own = guide.state_dict()
        guide.load_state_dict({key: state[key][repeat].view_as(own[key]) for key in own})
        yield regression, guide, train, new


def slopes(name, loss, block):
    """Each slope's interval against the slope that made the data."""
    rows = []
    for regression, guide, train, _ in fits(name, loss, block):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            table = summary(regression, guide, train, loss=LOSSES[loss](), sites=["weight"])[1:]
        miss = (table["estimate"] - SLOPES.numpy()).abs()
        covered = {"covered": miss < table["upper"] - table["estimate"]}
        covered["covered_by_guide"] = miss < 1.645 * table["spread"]
        rows.append(pd.DataFrame(covered).assign(warned=bool(caught)))
    return [pd.concat(rows).mean().to_dict()]


def totals(name, loss, block):
    """One call gives the totals of 300 new rows and of 3,000 others."""
    rows = []
    for regression, guide, train, new in fits(name, loss, block):
        by = np.repeat(["300", "3000"], NEW)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            table = predict_totals(regression, guide, new, train=train, loss=LOSSES[loss](), by=by)
        covered = table["observed"].between(table["lower"], table["upper"])
        width = (table["upper"] - table["lower"]) / table["observed"].abs()
        found = [covered.add_prefix("covered_"), width.add_prefix("width_")]
        rows.append({**pd.concat(found).astype(float), "warned": bool(caught)})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["slopes", "totals"])
    parser.add_argument("--losses", nargs="+", default=list(LOSSES), choices=list(LOSSES))
    parser.add_argument("--sets", nargs="+", choices=list(FAMILIES))
    args = parser.parse_args()
    torch.set_num_threads(1)
    names = [name for name in FAMILIES if name not in panel_data.SETS]
    if args.check == "totals":
        names = [name for name in FAMILIES if name not in ("even noise", "uneven noise")]
    jobs = [
        {"name": name, "loss": loss, "block": block}
        for loss in args.losses
        for name in args.sets or names
        for block in range(REPEATS // BLOCK)
    ]
    table = resume(args.check, jobs, {"slopes": slopes, "totals": totals}[args.check])
    grouped = table.drop(columns="block").groupby(["name", "loss"], sort=False)
    medians = grouped.median().filter(like="width").add_prefix("median_")
    print(grouped.mean().join(medians).round(2).to_string())


if __name__ == "__main__":
    main()
