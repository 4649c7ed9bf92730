"""How often a fit's `converged` is wrong, on regressions whose best guide is known exactly.

There are 30 weights and 80 rows. The columns are independent, share a factor, lie away from zero,
or are raw, with means and deviations from 0.01 to 1,000.
"""

import argparse
import warnings
from itertools import product

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal

from benchmarks.common.records import resume
from pyro_pac2m import PAC2Bayes, fit

ROWS, WEIGHTS, NOISE = 80, 30, 0.3
SIZES = torch.logspace(-2, 3, WEIGHTS)
COLUMNS = {
    "independent": lambda x: x,
    "correlated": lambda x: torch.randn(ROWS, 1) + 0.3 * x,
    "not centred": lambda x: 3 + x,
    "raw": lambda x: SIZES * (1 + x),
}
SCHEDULES = {
    "short": {"num_steps": 150, "lr": 0.2, "final_lr": 0.002},
    "tiny rate": {"num_steps": 200, "lr": 1e-6},
    "falling": {"num_steps": 600, "lr": 0.1, "final_lr": 1e-4},
    "long": {"num_steps": 2000, "lr": 0.1, "final_lr": 1e-3},
    "constant": {"num_steps": 2000},
    "auto": {},
}


def model(x, y):
    weight = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([WEIGHTS]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ weight, NOISE), obs=y)


def shortfall(guide, x, y):
    """How far the guide's ELBO lies below the best mean-field one, in nats per point."""
    x, y = x.double(), y.double()
    precision = x.T @ x / NOISE**2 + torch.eye(WEIGHTS)
    gap = guide.locs.weight - torch.linalg.solve(precision, x.T @ y / NOISE**2)
    ratio = guide.scales.weight.square() * precision.diag()
    return (gap @ precision @ gap + (ratio - 1 - ratio.log()).sum()).item() / (2 * ROWS)


def run(columns, schedule, seed):
    pyro.clear_param_store()
    torch.manual_seed(seed)
    x = COLUMNS[columns](torch.randn(ROWS, WEIGHTS))
    y = x @ (torch.randn(WEIGHTS) / x.std(0).clamp(min=1)) + NOISE * torch.randn(ROWS)
    guide, loss = AutoNormal(model), PAC2Bayes(variance_weight=0)
    result = fit(model, guide, (x, y), loss=loss, progress=False, **SCHEDULES[schedule])
    return [{"converged": result.converged, "shortfall": shortfall(guide, x, y)}]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    grid = product(range(parser.parse_args().seeds), COLUMNS, SCHEDULES)
    jobs = [{"columns": columns, "schedule": name, "seed": seed} for seed, columns, name in grid]
    table = resume("convergence", jobs, run)
    print(table.groupby(["columns", "schedule"])[["converged", "shortfall"]].mean())


if __name__ == "__main__":
    main()
