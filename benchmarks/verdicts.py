"""How often compare claims a gain for a Poisson regression, on Poisson and overdispersed counts."""

import argparse

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal

from pyro_pac2m import compare
from results import resume

ROWS, FEATURES = 300, 3


def model(x, y):
    weight = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([FEATURES]).to_event(1))
    bias = pyro.sample("bias", dist.Normal(0.0, 3.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Poisson((x @ weight + bias).exp()), obs=y)


def run(counts, seed):
    torch.manual_seed(seed)
    x = torch.randn(2 * ROWS, FEATURES)
    rate = (x @ (0.3 * torch.randn(FEATURES)) + 1.2).exp()
    if counts == "overdispersed":
        rate = rate * dist.Gamma(2.0, 2.0).sample([2 * ROWS])
    train, test = zip(x.split(ROWS), torch.poisson(rate).split(ROWS), strict=True)
    result = compare(
        lambda: (model, AutoNormal(model)),
        train,
        test,
        num_steps=400,
        lr=0.1,
        final_lr=0.002,
        seeds=[seed],
        progress=False,
    )
    return [{"claims_gain": bool(result.winners), "converged": "converged" not in result.verdict}]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=40)
    args = parser.parse_args()
    torch.set_num_threads(1)
    kinds = ["well specified", "overdispersed"]
    jobs = [{"counts": counts, "seed": seed} for seed in range(args.sets) for counts in kinds]
    print(resume("verdicts", jobs, run).groupby("counts")[["claims_gain", "converged"]].mean())


if __name__ == "__main__":
    main()
