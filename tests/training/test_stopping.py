"""Validation, patience, callbacks, and the sign of an unfinished fit."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta, AutoNormal

from pyro_pac2m import PAC2Bayes, fit
from pyro_pac2m.training.convergence import has_settled
from zoo import location, standard


def elbo(count=1):
    return PAC2Bayes(count, variance_weight=0)


def test_patience_stops_and_restores_the_best_parameters():
    # The mean travels from 0 to 4, past the validation data at 1.
    train, held = (torch.full((50,), 4.0),), (torch.full((5,), 1.0),)
    guide = AutoDelta(location, init_loc_fn=lambda site: torch.zeros(()))
    result = fit(
        location, guide, train, loss=elbo(), num_steps=100, lr=0.05, validation=held, patience=3
    )
    scores = result.history["validation"].dropna()
    assert len(scores) == scores.argmax() + 4 and len(result.history) < 40 and result.converged
    assert guide.median()["mu"].item() == pytest.approx(1, abs=0.06)
    assert result.evaluate(held).mlpd == pytest.approx(scores.max())


def test_validation_alone_changes_no_step():
    def losses(**options):
        pyro.clear_param_store()
        data = (torch.arange(9.0),)
        return fit(location, AutoNormal(location), data, num_steps=5, seed=0, **options).history

    watched = losses(validation=(torch.ones(3),))
    assert watched["loss"].equals(losses()["loss"]) and watched["validation"].notna().all()


@pytest.mark.parametrize("kind", [bool, np.bool_, torch.tensor])
def test_a_callback_sees_each_step_and_can_stop(kind):
    seen = []

    def callback(step, loss):
        seen.append(loss)
        return kind(step == 3)

    result = fit(location, AutoNormal(location), (torch.randn(9),), callback=callback)
    assert result.history["loss"].tolist() == seen and len(seen) == 4


def test_patience_needs_validation_data():
    with pytest.raises(ValueError, match="needs validation"):
        fit(location, AutoNormal(location), (torch.randn(9),), patience=2)


@pytest.mark.parametrize(("shared", "converged"), [(1.0, False), (0.0, True)])
def test_a_falling_rate_does_not_hide_an_unfinished_fit(shared, converged):
    def model(x, y):
        mean = x @ standard("weight", 30)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, 0.3), obs=y)

    x = shared * torch.randn(80, 1) + 0.15 * torch.randn(80, 30)
    y = x @ torch.randn(30) + 0.3 * torch.randn(80)
    guide = AutoNormal(model)
    result = fit(model, guide, (x, y), loss=elbo(16), num_steps=600, lr=0.1, final_lr=1e-4)
    assert has_settled(result.history["log_predictive"])  # the curve alone shows nothing
    precision = x.T @ x / 0.09 + torch.eye(30)
    gap = guide.median()["weight"] - torch.linalg.solve(precision, x.T @ y / 0.09)
    assert result.converged == converged == (gap @ precision @ gap / 2 / 80 < 0.01)
