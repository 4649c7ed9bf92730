"""A step on a GPU: 16 particles beside Trace_ELBO's one, on a small and on a large network."""

import argparse

import pandas as pd
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal

from benchmarks.common.records import write
from benchmarks.common.timing import race, svi_steps
from benchmarks.common.workloads import Network, make_data
from pyro_pac2m import PAC2Bayes

#: The sizes of the layers, the rows in a batch, and the rows in all.
NETWORKS = {
    "8-50-1, batches of 100": ((8, 50, 1), 100, 1000),
    "784-400-10, batches of 1,024": ((784, 400, 10), 1024, 60_000),
}
LOSSES = {
    "Trace_ELBO, 1 particle": Trace_ELBO,
    "PAC2Bayes": PAC2Bayes,
    "PAC2Bayes, compiled": lambda: PAC2Bayes(compile=True),
}


def timed(name, device):
    """Each step returns a float, and so it has waited for the device."""
    sizes, batch, num_rows = NETWORKS[name]
    data = make_data(sizes[0], sizes[-1], num_rows, device)
    contenders = {}
    for label, make_loss in LOSSES.items():
        model = Network(*sizes, batch=batch, device=device)
        contenders[label] = svi_steps(model, AutoNormal(model), make_loss(), data)
    return race(contenders, rounds=15).rename_axis("step").reset_index().assign(model=name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = torch.device(parser.parse_args().device)
    write("gpu", pd.concat([timed(name, device) for name in NETWORKS]))


if __name__ == "__main__":
    main()
