"""What the user is told."""

import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch

from harness import LOSSES
from pyro_pac2m import PAC2Bayes, PAC2Warning
from zoo import ZOO, N, data, location, location_guide, standard


def explain(name):
    case = ZOO[name]()
    return PAC2Bayes(**case.options).explain(case.model, case.guide, *case.args)


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        ("vae", {"z": "local", "x": "data"}),
        ("hierarchical", {"mu": "parameter", "effect": "parameter", "y": "data"}),
        ("groups_as_points", {"effect": "local"}),
        (
            "factors_everywhere",
            {"penalty": "regulariser", "twice": "ignored", "likelihood": "data"},
        ),
        ("loc_scale_observed", {"y": "ignored", "y_decentered": "data"}),
        ("enumerated_mixture", {"z": "local", "y": "data"}),
        ("easyguide", {"theta": "local"}),
        ("AutoNormalMessenger", {"theta": "local"}),
        ("AutoMultivariateNormal", {"theta": "parameter"}),
        ("neutra", {"theta": "regulariser"}),
    ],
)
def test_roles(name, roles):
    assert explain(name).sites["role"][list(roles)].to_dict() == roles


def test_it_prints_points_engine_and_alternatives():
    explanation = explain("subsampled_groups")
    assert (explanation.num_points, explanation.total_weight) == (6, 15)
    for text in (repr(explanation), explanation._repr_html_()):
        assert "groups (2) × items (3)" in text and "data_plates=['groups']" in text
        assert "Points: 6, of total weight 15" in text and "Engine: vmap" in text
    assert "not vmap" in explain("sites_that_come_and_go").reason


@pytest.mark.parametrize("make", LOSSES)
@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("no data", "obs="),
        ("multivariate_likelihood", "pyro.plate"),
        ("AutoDelta", "AutoNormal"),
        ("variational_gp_gaussian", "Gaussian-likelihood GP"),
    ],
)
def test_one_warning_with_the_cure_when_the_loss_cannot_help(make, name, cure):
    case = ZOO["plain" if name == "no data" else name]()
    args = (
        (lambda: standard("mu"), location_guide)
        if name == "no data"
        else (case.model, case.guide, *case.args)
    )
    loss = make()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        values = [loss.loss_and_grads(*args) for _ in range(3)]
    assert [w.category for w in caught] == [PAC2Warning] and caught[0].filename == __file__
    assert cure in str(caught[0].message) and torch.tensor(values).isfinite().all()


def test_ordinary_models_get_no_warning():
    def starts_at_zero(y):
        mean = standard("mu") * pyro.param("gain", torch.tensor(0.0))
        with pyro.plate("data", N):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    def one_row_at_a_time(y):
        mu = standard("mu")
        with pyro.plate("data", N, subsample_size=1) as rows:
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y[rows])

    for model in (location, starts_at_zero, one_row_at_a_time):
        assert PAC2Bayes().explain(model, location_guide, data()).warning is None
