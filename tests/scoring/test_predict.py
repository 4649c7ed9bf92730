"""Predictions against closed forms and Pyro's Predictive, and their form for ArviZ."""

import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from pyro.infer.autoguide import AutoNormal, AutoNormalMessenger
from torch.utils.data import DataLoader, TensorDataset

from pyro_pac2m import AutoEnsemble, PAC2Warning, fit, predict, to_arviz
from zoo import ZOO, standard


def line(x, y=None):
    mean = pyro.deterministic("mean", standard("slope") * x)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def known_guide(*args):
    pyro.sample("slope", dist.Normal(2.0, 0.5))


def test_draws_match_the_closed_form_and_follow_the_seed():
    x = torch.tensor([0.0, 1.0, 4.0])
    state = torch.get_rng_state()
    draws = predict(line, known_guide, (x, torch.zeros(3)), num_samples=4000, seed=1)
    torch.testing.assert_close(draws["y"].mean(0), 2 * x, atol=0.12, rtol=0)
    torch.testing.assert_close(draws["y"].var(0), 1 + 0.25 * x**2, atol=0, rtol=0.08)
    torch.testing.assert_close(draws["mean"].reshape(-1, 3), draws["slope"] * x)
    again = predict(line, known_guide, (x, torch.zeros(3)), num_samples=4000, seed=1)
    assert torch.equal(again["y"], draws["y"]) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("guide", [AutoNormal, AutoEnsemble, AutoNormalMessenger])
def test_shapes_are_those_of_predictive(guide):
    x = torch.randn(5)
    result = fit(line, guide(line), (x, x), num_steps=1)
    got = result.predict((x[:3],), num_samples=7)
    expected = Predictive(line, guide=known_guide, num_samples=7)(x[:3])
    assert {n: t.shape for n, t in got.items()} == {n: t.shape for n, t in expected.items()}
    assert torch.equal(result.predict((x, x), num_samples=2, observed="keep")["y"], x.expand(2, 5))


def test_a_loaders_batches_share_the_parameters_but_not_the_noise():
    x = torch.ones(10)
    draws = predict(line, known_guide, DataLoader(TensorDataset(x), 4), num_samples=300)
    assert draws["y"].shape == (300, 10) and draws["slope"].shape == (300, 1)
    torch.testing.assert_close(draws["mean"].reshape(300, 10), draws["slope"] * x)
    correlations = torch.corrcoef((draws["y"] - draws["slope"]).T) - torch.eye(10)
    assert correlations.abs().max() < 0.25


def test_a_misspelt_site_is_named():
    with pytest.warns(PAC2Warning, match="'slop'"):
        predict(line, known_guide, (torch.ones(2),), num_samples=2, return_sites=["slop"])


def test_new_groups_come_from_the_prior():
    def model(group, y=None):
        with pyro.plate("groups", 3):
            effect = pyro.sample("effect", dist.Normal(0.0, 2.0))
        with pyro.plate("rows", len(group)):
            pyro.sample("y", dist.Normal(effect[group], 1.0), obs=y)

    def guide(*args):
        with pyro.plate("groups", 3):
            pyro.sample("effect", dist.Normal(5.0, 0.1))

    group = torch.tensor([0, 0, 1])
    y = predict(model, guide, (group,), num_samples=4000, from_prior=["effect"])["y"]
    expected = 4.0 * (group == group[:, None]) + torch.eye(3)
    torch.testing.assert_close(y.T.cov(), expected, atol=0.35, rtol=0)
    assert predict(model, guide, (group,))["y"].mean() == pytest.approx(5, abs=0.1)


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.filterwarnings("ignore::pyro_pac2m.PAC2Warning")
def test_what_fit_trains_predict_runs(name):
    case = ZOO[name]()
    if case.warns:
        warnings.filterwarnings("ignore", f"(?s).*{case.warns}")
    pyro.poutine.trace(case.guide)(*case.args)
    draws = predict(case.model, case.guide, case.args, num_samples=1, past=case.args)
    assert draws and all(len(tensor) == 1 for tensor in draws.values())


def test_the_groups_for_arviz_are_of_the_same_draws():
    x, y = torch.randn(2, 6)
    tree = to_arviz(line, known_guide, (x, y), num_samples=300, seed=0)
    log_lik, slope = tree["log_likelihood"]["y"], tree["posterior"]["slope"]
    assert log_lik.dims == tree["posterior_predictive"]["y"].dims == ("chain", "draw", "rows")
    assert slope.dims == ("chain", "draw") and tree["observed_data"]["y"].dims == ("rows",)
    mean = torch.tensor(slope.values)[..., None] * x
    torch.testing.assert_close(torch.tensor(log_lik.values), dist.Normal(mean, 1.0).log_prob(y))
    torch.testing.assert_close(torch.tensor(tree["observed_data"]["y"].values), y)
    noise = torch.tensor(tree["posterior_predictive"]["y"].values) - mean
    assert noise.std() == pytest.approx(1, abs=0.06)


def test_masked_cells_are_nan_for_arviz():
    x, y = torch.randn(2, 4)
    mask = torch.tensor([True, False, True, True])

    def model(x, y):
        mean = standard("slope") * x
        with pyro.plate("rows", len(x)), pyro.poutine.mask(mask=mask):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    tree = to_arviz(model, known_guide, (x, y), num_samples=3)
    assert tree["observed_data"]["y"].isnull().values.tolist() == (~mask).tolist()
    assert tree["log_likelihood"]["y"].isnull().values[0].tolist() == [(~mask).tolist()] * 3


@pytest.mark.parametrize("batches", [1, 2])
def test_the_loop_gives_distinct_draws_with_the_right_spread(batches):
    def model(x):
        slope = standard("slope")
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(slope * x if slope > -99 else x, 1.0))

    y = predict(model, known_guide, [(torch.zeros(4),)] * batches, num_samples=300)["y"]
    assert y.unique().numel() == y.numel() and y.std() == pytest.approx(1, abs=0.06)
