"""Scoring beside an accelerator, as far as that can be shown without one."""

from types import SimpleNamespace

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_pac2m import diagnose, evaluate
from pyro_pac2m._runtime import random_state
from pyro_pac2m.scoring.replay import row_of
from zoo import data


def test_a_particles_row_is_picked_on_the_tables_device():
    assert row_of(torch.empty(3, 2, device="meta"), torch.tensor(4)).is_meta


@pytest.mark.filterwarnings("ignore:More draws")
@pytest.mark.slow
def test_results_do_not_lean_on_the_default_device():
    """Whatever is made on the default device would be a meta tensor, which has no values."""
    y, zero, one = 2 * data(40), torch.zeros(()), torch.ones(())

    def model(y):
        mu = pyro.sample("mu", dist.Normal(zero, one))
        with pyro.plate("data", len(y), device="cpu"):
            pyro.sample("y", dist.Normal(mu, one), obs=y)

    def guide(y):
        pyro.sample("mu", dist.Normal(zero, one))

    def results():
        found = diagnose(model, guide, (y,), num_samples=20)
        score = evaluate(model, guide, (y[:2] * 0,), seed=0).elpd
        return found.suspects, found.worst_points.index[0], round(score, 1)

    expected = results()
    with torch.device("meta"):
        assert results() == expected


def test_a_seed_reaches_an_accelerator_that_has_not_started(monkeypatch):
    seeds = []
    module = SimpleNamespace(is_initialized=lambda: False, manual_seed_all=seeds.append)
    monkeypatch.setattr(random_state, "_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    torch.default_generator.manual_seed(11)
    with random_state.Seeded(5):
        assert seeds == [5]
    assert seeds == [5, 11]
