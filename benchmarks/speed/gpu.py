"""A 784-400-10 network at batch 1,024: 16 particles beside Trace_ELBO's one."""

import argparse

import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

from benchmarks.common.timing import repeating
from benchmarks.common.workloads import Network, make_data
from pyro_pac2m import PAC2Bayes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    device = torch.device(args.device)
    data = make_data(784, 10, 60_000, device)
    losses = {
        "Trace_ELBO": Trace_ELBO(),
        "PAC2Bayes": PAC2Bayes(),
        "compiled": PAC2Bayes(compile=True),
    }
    for name, loss in losses.items():
        pyro.clear_param_store()
        model = Network(784, 400, 10, batch=1024, device=device)
        svi = SVI(model, AutoNormal(model), pyro.optim.Adam({"lr": 0.001}), loss)
        run = repeating(lambda svi=svi: svi.step(*data))  # the returned float waits for the device
        run(args.steps)
        print(f"{name}: {1000 * run(args.steps) / args.steps:.2f} ms a step")


if __name__ == "__main__":
    main()
