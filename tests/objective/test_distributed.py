"""Two processes under DistributedDataParallel against one on the joined batch."""

import sys

import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.distributed
import torch.multiprocessing
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch.nn.parallel import DistributedDataParallel

from pyro_pac2m import PAC2Bayes, PACmBayes

ROWS = 8


class Regression(PyroModule):
    def __init__(self):
        super().__init__()
        self.weight = PyroSample(dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        self.noise = PyroParam(torch.tensor(1.0), dist.constraints.positive)

    def forward(self, x, y):
        likelihood = dist.Normal(x @ self.weight, self.noise)
        with pyro.plate("data", len(x)), pyro.poutine.scale(scale=ROWS / len(x)):
            pyro.sample("y", likelihood, obs=y)


def gradients(rows, wrap):
    results = []
    # The mean term is left out, since each process measures the dispersion on its own rows.
    for loss in (PAC2Bayes(), PACmBayes(mean_weight=0), PAC2Bayes(particle_chunk=4)):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        x, y, model = torch.randn(ROWS, 2)[rows], torch.randn(ROWS)[rows], Regression()
        module = loss(model, AutoNormal(model))
        module.guide(x, y)
        wrapped = wrap(module)
        for _ in range(2):
            module.zero_grad()
            wrapped(x, y).backward()
            results.append({name: p.grad.clone() for name, p in module.named_parameters()})
    return results


def worker(rank, folder):
    torch.set_default_dtype(torch.float64)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(gradients(slice(rank, None, 2), DistributedDataParallel), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_the_averaged_gradient_is_that_of_the_joined_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(worker, (tmp_path,), nprocs=2)
    want = gradients(slice(None), lambda module: module)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), want)
