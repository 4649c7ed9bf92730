"""One row through a 64-100-10 network from to_torch, against the plain network."""

import torch
from torch import nn

from benchmarks.common.records import write
from benchmarks.common.timing import race, repeating, use_one_core
from pyro_pac2m import to_bayesian, to_torch


def main():
    use_one_core()
    plain, net = (nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 10)) for _ in "ab")
    row = torch.randn(1, 64)
    calls = {"The plain network": plain, "`to_torch(net)`": to_torch(to_bayesian(net))}
    calls["`to_torch(net, num_samples=32)`"] = to_torch(net, num_samples=32)
    with torch.no_grad():
        table = race({name: repeating(lambda f=f: f(row)) for name, f in calls.items()}, rounds=10)
    write("serving", table["ms"].rename_axis("call").reset_index())


if __name__ == "__main__":
    main()
