"""The diagnosis finds planted faults, and says when it cannot apply."""

import math
import pickle

import matplotlib
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta, AutoMultivariateNormal, AutoNormal
from torch.utils.data import DataLoader, TensorDataset

from harness import assert_unchanged, snapshot
from pyro_pac2m import PAC2Bayes, diagnose, fit
from zoo import standard

ROWS = 400


def normal(x, y):
    mean, noise = x @ standard("weight", x.shape[1]), pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(mean, noise), obs=y)


def poisson(x, y):
    rate = (x @ standard("weight", x.shape[1])).exp()
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Poisson(rate), obs=y)


def features():
    x = torch.cat([torch.ones(ROWS, 1), torch.randn(ROWS, 2)], 1)
    return x, x @ torch.tensor([1.0, 0.4, -0.3]), torch.randn(ROWS)


def trained(model, data, guide=AutoNormal, num_steps=60):
    guide, loss = guide(model), PAC2Bayes(2, variance_weight=0)
    fit(model, guide, data, loss=loss, num_steps=num_steps, lr=0.15, final_lr=0.01)
    return guide


@pytest.mark.parametrize(
    ("model", "simulate", "first"),
    [
        (normal, lambda x, link, e: link + e, None),
        (normal, lambda x, link, e: link + e * x[:, 2] + torch.randn(ROWS), "weight[2]"),
        (normal, lambda x, link, e: dist.StudentT(3.0, link).sample(), "noise"),
        (poisson, lambda x, link, e: torch.poisson(link.exp()), None),
        (poisson, lambda x, link, e: torch.poisson((link + 0.6 * e * x[:, 1]).exp()), "weight[1]"),
        (poisson, lambda x, link, e: torch.poisson((link + 0.7 * e).exp()), "weight[0]"),
    ],
)
def test_a_planted_fault_comes_first_and_a_right_model_has_none(model, simulate, first, float32):
    torch.manual_seed(1)  # the test has a level of 5%, and seed 0 gives such a false alarm
    x, link, noise = features()
    data = (x, simulate(x, link, noise))
    found = diagnose(model, trained(model, data), data)
    assert found.suspects[:1] == ([first] if first else [])
    assert (f"'{first}'" if first else "no latent stands out") in found.verdict


@pytest.mark.parametrize("guide", [AutoNormal, AutoDelta, AutoMultivariateNormal])
def test_gain_and_spread_match_the_closed_form_under_any_guide(guide):
    def model(y):
        mean = standard("mean")
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    y = 1.5 * torch.randn(ROWS)
    variance = float(y.var(correction=0))
    gain, spread, p_value = diagnose(model, trained(model, (y,), guide), (y,)).table.loc["mean"]
    assert spread == pytest.approx((variance - 1) ** 0.5, rel=0.03) and p_value < 1e-6
    assert gain == pytest.approx(ROWS / 2 * (variance - 1 - math.log(variance)), rel=0.02)


def test_a_few_outliers_are_told_from_a_misfit_of_the_whole():
    x, link, noise = features()
    y = (link + noise).index_add(0, torch.tensor([7, 250]), torch.tensor([40.0, 30.0]))
    found = diagnose(normal, trained(normal, (x, y)), [(x[:100], y[:100]), (x[100:], y[100:])])
    assert found.worst_points.query("is_outlier").index.tolist() == [7, 250]
    assert "rows 7 and 250" in found.verdict and "robustness" in found.verdict


def test_an_outlier_is_named_beside_a_misfit_of_the_whole():
    x, link, noise = features()
    y = link + noise * (0.5 + x[:, 2].abs())
    y[120] = 30.0
    verdict = diagnose(normal, trained(normal, (x, y)), (x, y)).verdict
    assert "as a whole" in verdict and "row 120" in verdict and "robustness=0.03" in verdict


def test_batches_give_the_table_of_all_rows_and_nothing_changes():
    x, link, noise = features()
    y = link + noise * x[:, 1]
    guide = trained(normal, (x, y))
    before, state = snapshot(), torch.get_rng_state()
    whole = diagnose(normal, guide, (x, y))
    parts = diagnose(normal, guide, list(zip(x.split(150), y.split(150), strict=True)))
    pd.testing.assert_series_equal(parts.table["gain"], whole.table["gain"], rtol=1e-3, atol=0.05)
    assert_unchanged(before)
    assert torch.equal(state, torch.get_rng_state())
    assert repr(pickle.loads(pickle.dumps(whole))) == repr(whole)
    matplotlib.use("agg")
    assert len(whole.plot().axes[0].patches) == len(whole.table) == 4


def test_a_large_site_gets_one_row():
    x = torch.randn(ROWS, 40)
    data = (x, x[:, 0] + torch.randn(ROWS))
    found = diagnose(normal, trained(normal, data), data)
    assert set(found.table.index) == {"weight", "noise"} and "as wholes" in found.verdict


def test_an_unfinished_fit_is_named():
    x, link, noise = features()
    data = (x, 3 * link + noise)
    assert "converged" in diagnose(normal, trained(normal, data, num_steps=2), data).verdict
    assert (
        "had not converged"
        in fit(normal, AutoNormal(normal), data, num_steps=2).diagnose(data).verdict
    )


def test_it_says_when_it_cannot_apply():
    def local(y):
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(standard("z"), 1.0), obs=y)

    y = torch.randn(50)
    found = diagnose(local, trained(local, (y,), num_steps=2), (y,))
    assert "'z' already varies" in found.verdict and found.table.empty and not found.suspects
    pyro.clear_param_store()
    data = (torch.randn(8, 2), y[:8])
    assert "8 points" in diagnose(normal, trained(normal, data, num_steps=2), data).verdict


def test_the_rest_of_an_unfinished_fit_is_not_taken_for_a_gain():
    x, _, noise = features()
    x[:, 1] = 35 + 9 * x[:, 1]  # an age, as it comes
    data = (x, 20 + 0.5 * x[:, 1] + noise)
    found = diagnose(normal, trained(normal, data, num_steps=20), data, converged=True)
    assert not found.suspects and "converged" in found.verdict


def test_overdispersion_that_all_groups_share_names_their_site():
    def model(group, y):
        with pyro.plate("groups", 20):
            effect = pyro.sample("effect", dist.Normal(2.5, 0.5))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Poisson(effect[group].exp()), obs=y)

    group = torch.arange(ROWS) % 20
    data = (group, torch.poisson((2.5 + torch.randn(20)[group] / 2 + torch.randn(ROWS) / 5).exp()))
    assert diagnose(model, trained(model, data), data).suspects == ["effect"]


def test_rounding_is_not_taken_for_overdispersion(float32):
    x = torch.ones(ROWS, 1)
    data = (x, torch.poisson(torch.full((ROWS,), 15.0).exp()))
    found = diagnose(poisson, lambda *_: pyro.sample("weight", dist.Delta(15 * x[0], 0, 1)), data)
    assert "no latent stands out" in found.verdict and not found.suspects


def test_a_simplex_and_a_shuffled_loader_get_honest_labels():
    def model(y):
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Categorical(shares), obs=y)

    y = torch.randint(3, (60,))
    found = diagnose(model, trained(model, (y,)), DataLoader(TensorDataset(y), 30, shuffle=True))
    assert set(found.table.index) == {f"shares (unconstrained coordinate {i})" for i in (0, 1)}
    assert found.worst_points.index.name == "row"


@pytest.mark.parametrize("spread", [0.0, 0.1])
@pytest.mark.slow
def test_frequency_weights_give_the_table_of_the_rows_that_they_count(spread):
    def model(y, weight=1.0):
        rate = standard("b").exp()
        with pyro.plate("rows", len(y)), pyro.poutine.scale(scale=weight):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    y = torch.poisson((4 + spread * torch.randn(ROWS)).exp())
    values, counts = y.unique(return_counts=True)
    guide = trained(model, (y,))
    rows, counted = (diagnose(model, guide, given) for given in [(y,), (values, 1.0 * counts)])
    pd.testing.assert_frame_equal(counted.table, rows.table, rtol=0.01, atol=0.01)
    assert counted.suspects == rows.suspects == ["b"] * (spread > 0)
    assert "whole rows" in diagnose(model, guide, (values, counts / 3)).verdict


def test_the_verdict_claims_only_what_was_tested_and_uses_the_labels():
    x = torch.ones(ROWS, 1)
    data = (x, torch.randn(ROWS) / 4 + torch.arange(ROWS) % 2 * 2)  # two modes
    found = diagnose(normal, trained(normal, data), data, labels={"weight": ["intercept"]})
    assert "extra spread only" in found.verdict and "correlation between rows" in found.verdict
    assert set(found.table.index) == {"weight[intercept]", "noise"}


def test_batches_that_are_series_of_their_own_are_not_joined():
    def model(y):
        mean = standard("rho") * y[:-1]
        with pyro.plate("rows", len(y) - 1):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y[1:])

    batches = [(torch.randn(16),), (torch.randn(16),)]
    assert "In 30 points" in diagnose(model, trained(model, batches), batches).verdict


@pytest.mark.parametrize(("shape", "is_flagged"), [(1e6, False), (1.0, True)])
def test_a_support_may_follow_another_latent(shape, is_flagged):
    def model(y):
        top = pyro.sample("top", dist.LogNormal(2.0, 0.3))
        rate = pyro.sample("rate", dist.Uniform(0.0, top))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    y = torch.poisson(dist.Gamma(shape, shape / 2).sample([300]))
    found = fit(model, AutoNormal(model), (y,), loss=PAC2Bayes(variance_weight=0)).diagnose((y,))
    assert bool(found.suspects) == is_flagged and "rate" in found.table.index
