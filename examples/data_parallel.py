"""Data-parallel training. Run it with: torchrun --standalone --nproc-per-node=2 data_parallel.py"""

import pyro
import pyro.distributions as dist
import torch
import torch.distributed
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample
from torch.nn.parallel import DistributedDataParallel

from pyro_pac2m import PAC2Bayes

ROWS = 10_000


class Regression(PyroModule):
    def __init__(self):
        super().__init__()
        self.weight = PyroSample(dist.Normal(0.0, 1.0).expand([2]).to_event(1))

    def forward(self, x, y):
        mean = x @ self.weight
        # Each process scales its own batch up to the whole data set.
        with pyro.plate("data", len(x)), pyro.poutine.scale(scale=ROWS / len(x)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def make_module_and_data():
    pyro.set_rng_seed(0)  # the same in all processes, so that they draw the same particles
    x = torch.randn(ROWS, 2)
    y = x @ torch.tensor([1.0, -2.0]) + 2 * torch.randn(ROWS)
    model = Regression()
    module = PAC2Bayes()(model, AutoNormal(model))
    module(x[:10], y[:10])  # creates the parameters
    return module, x, y


def main(epochs=5):
    torch.distributed.init_process_group("gloo")
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    module, x, y = make_module_and_data()
    parallel = DistributedDataParallel(module)
    optimiser = torch.optim.Adam(parallel.parameters(), lr=0.05)
    for _ in range(epochs):
        for rows in torch.randperm(ROWS)[rank::size].split(100):
            optimiser.zero_grad()
            parallel(x[rows], y[rows]).backward()
            optimiser.step()
    print(f"process {rank}: weight {module.guide.median()['weight']}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
