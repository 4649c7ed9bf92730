"""The tree for ArviZ: its groups, its types and its dims."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.contrib.autoname import scope

from pyro_pac2m import to_arviz
from zoo import data, location, location_guide, mixture, standard


def counts(y, is_seen):
    rate = standard("mu").exp()
    with pyro.plate("rows", len(is_seen)), poutine.mask(mask=is_seen):
        pyro.deterministic("each", rate * is_seen)
        pyro.deterministic("pairs", rate * torch.ones(len(is_seen), 2, dtype=torch.bfloat16))
        pyro.sample("y", dist.Poisson(rate), obs=y)


def tree_of(y, is_seen):
    return to_arviz(counts, location_guide, (y, is_seen), num_samples=40)


def test_counts_are_integers_and_masked_ones_have_no_replicates():
    y = torch.arange(5.0)
    tree = tree_of(y, y >= 0)
    assert tree["posterior_predictive"]["y"].dtype == tree["observed_data"]["y"].dtype == np.int64
    is_missing = tree_of(y, y < 3)["posterior_predictive"]["y"].isnull()
    assert is_missing.values[0].tolist() == [(y >= 3).tolist()] * 40


def test_a_deterministic_site_gets_its_plates_dim():
    posterior = tree_of(torch.ones(5), torch.ones(5) > 0)["posterior"]
    assert posterior["each"].dims == ("chain", "draw", "rows")
    assert posterior["pairs"].dims == ("chain", "draw", "rows", "pairs_dim_0")


def test_a_site_without_values_is_a_prediction():
    tree = tree_of(None, torch.ones(5) > 0)
    assert tree["predictions"]["y"].shape == (1, 40, 5) and "y" not in tree["posterior"]


@pytest.mark.parametrize("batches", [1, 2])
def test_an_enumerated_latent_is_summed_out_on_the_same_draws(batches):
    y = data(6)
    rows = [(part,) for part in y.chunk(batches)]
    tree = to_arviz(mixture, lambda y: standard("locs", 2), rows, num_samples=30)
    locs = torch.tensor(tree["posterior"]["locs"].values[0])[:, None]
    exact = (dist.Normal(locs, 1.0).log_prob(y[:, None]).exp() @ torch.tensor([0.3, 0.7])).log()
    torch.testing.assert_close(torch.tensor(tree["log_likelihood"]["y"].values[0]), exact)
    assert tree["log_likelihood"]["y"].dims[2] == "data" and "z" not in tree["posterior"]


def test_scoped_names_are_spelled_with_dots():
    model, guide = (scope(part, prefix="part") for part in (location, location_guide))
    tree = to_arviz(model, guide, (data(),), num_samples=2)
    assert list(tree["posterior"]) == ["part.mu"] and list(tree["log_likelihood"]) == ["part.y"]


def test_arviz_reads_the_tree():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        arviz = pytest.importorskip("arviz")
        tree = tree_of(torch.arange(5.0), torch.ones(5) > 0)
        given = arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree
        table = arviz.summary(given, var_names=["mu", "each"], kind="stats", round_to="none")
    assert float(table.loc["mu", "mean"]) == pytest.approx(float(tree["posterior"]["mu"].mean()))
    assert len(table) == 6
