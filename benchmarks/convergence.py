"""How often a fit's `converged` is wrong, on regressions whose best guide is known exactly.

There are 30 weights and 80 rows. The features share one factor, to which noise of a given size is
added: the smaller that is, the slower the fit.
"""

import argparse
from itertools import product

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal

from pyro_pac2m import PAC2Bayes, fit
from results import resume

ROWS, WEIGHTS, NOISE = 80, 30, 0.3


def model(x, y):
    weight = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([WEIGHTS]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ weight, NOISE), obs=y)


def shortfall(guide, x, y):
    """How far the guide's ELBO lies below the best mean-field one, in nats per point."""
    precision = x.T @ x / NOISE**2 + torch.eye(WEIGHTS)
    gap = guide.locs.weight - torch.linalg.solve(precision, x.T @ y / NOISE**2)
    ratio = guide.scales.weight.square() * precision.diag()
    return (gap @ precision @ gap + (ratio - 1 - ratio.log()).sum()).item() / (2 * ROWS)


def run(own_noise, num_steps, final_lr, seed):
    pyro.clear_param_store()
    torch.manual_seed(seed)
    x = torch.randn(ROWS, 1) + own_noise * torch.randn(ROWS, WEIGHTS)
    y = x @ torch.randn(WEIGHTS) + NOISE * torch.randn(ROWS)
    guide, loss = AutoNormal(model), PAC2Bayes(variance_weight=0, compile=True)
    options = {"num_steps": num_steps, "lr": 0.05, "final_lr": final_lr, "progress": False}
    result = fit(model, guide, (x, y), loss=loss, **options)
    return [{"converged": result.converged, "shortfall": shortfall(guide, x, y)}]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    torch.set_num_threads(1)
    grid = [0.15, 0.4, 1.0], [600, 2500, 10_000], [1e-3, 1e-4], range(parser.parse_args().seeds)
    names = ["own_noise", "num_steps", "final_lr", "seed"]
    table = resume("convergence", [dict(zip(names, j, strict=True)) for j in product(*grid)], run)
    print(table.groupby(names[:3])[["converged", "shortfall"]].mean())


if __name__ == "__main__":
    main()
