"""The reports and the diagnosis give the CPU's answer for data on an accelerator."""

from contextlib import nullcontext

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_pac2m import diagnose, predict_totals, summary
from pyro_pac2m.tools.reports import method
from stand_in_device import stand_in_device

GROUPS = 40


def model(group, x, y=None):
    one = x.new_ones(())
    weight = pyro.sample("weight", dist.Normal(0 * one, 3 * one).expand([2]).to_event(1))
    between = pyro.sample("between", dist.LogNormal(0 * one, one))
    with pyro.plate("groups", GROUPS, device=x.device):
        effect = pyro.sample("effect", dist.Normal(0 * one, between))
    with pyro.plate("rows", len(x), device=x.device):
        rate = (weight[0] + weight[1] * x + effect[group]).exp()
        pyro.sample("y", dist.Poisson(rate), obs=y)


def guide(group, x, y=None):
    one = x.new_ones(())
    pyro.sample("weight", dist.Normal(one / 2, one / 20).expand([2]).to_event(1))
    pyro.sample("between", dist.LogNormal(-one / 2, one / 20))
    with pyro.plate("groups", GROUPS, device=x.device):
        pyro.sample("effect", dist.Normal(0 * one, one / 20))


def answer(name, data):
    labels = data[0] // 2
    if name == "diagnose":
        return diagnose(model, guide, data, num_samples=20).table.loc[["weight[1]"], ["gain"]]
    if name == "summary":
        return summary(model, guide, data, groups=labels).drop(columns="spread")
    batches = list(zip(*(part.split(100) for part in data), strict=True))
    return predict_totals(model, guide, batches, train=batches, by=labels % 2, num_samples=100)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:More draws")
@pytest.mark.parametrize("is_default", [False, True])
@pytest.mark.parametrize(
    ("name", "is_sparse"),
    [("diagnose", False), *((n, s) for n in ("summary", "totals") for s in (False, True))],
)
def test_data_on_a_device_without_float64(name, is_sparse, is_default, float32, monkeypatch):
    monkeypatch.setattr(method, "ALWAYS_FULL", 0 if is_sparse else 500)
    group, x = torch.arange(200) % GROUPS, torch.randn(200)
    link = 0.5 + x * (0.5 + 0.4 * torch.randn(200)) + 0.6 * torch.randn(GROUPS)[group]
    data = group, x, torch.poisson(link.exp())
    expected = answer(name, data)
    with stand_in_device() as device, torch.device(device) if is_default else nullcontext():
        found = answer(name, tuple(part.to(device) for part in data))
    tolerance = 0.3 if name == "diagnose" else 0.03  # its large site stays at the guide's centre
    pd.testing.assert_frame_equal(found, expected, rtol=tolerance, atol=0.01)
