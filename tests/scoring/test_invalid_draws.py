"""Predictions and scores leave out the draws at which the model is invalid."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_pac2m import (
    AutoEnsemble,
    PAC2Warning,
    evaluate,
    log_likelihood,
    predict,
    predict_rows,
)
from pyro_pac2m.scoring import stream

X = torch.tensor([0.0, 0.0, 1.0, -1.0], dtype=torch.float64)
Y = torch.tensor([0.0, 1.0, 4.0, 2.0], dtype=torch.float64)
LOC = 2.0
INVALID = "The model is invalid at [0-9]+ of the guide's .*Expected parameter rate"


def model(x, y=None):
    a = pyro.sample("a", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Poisson(a + x), obs=y)


def in_the_loop(x, y=None):
    a = pyro.sample("a", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Poisson((a if a > 0 else 1 * a) + x), obs=y)


def guide_at(loc):
    return lambda *args: pyro.sample("a", dist.Normal(loc, 1.0))


def valid_values():
    """A fine, evenly weighted grid of the guide's values above 1, where all of X has a rate."""
    values = LOC + torch.special.ndtri((torch.arange(100_000) + 0.5) / 100_000)
    return values[values > 1, None]


@pytest.mark.parametrize(("function", "count"), [(model, 2000), (in_the_loop, 200)])
def test_a_score_is_that_of_the_valid_draws_and_one_warning_counts_the_others(function, count):
    with pytest.warns(PAC2Warning, match=INVALID) as caught:
        scores = evaluate(function, guide_at(LOC), (X, Y), num_samples=count, seed=0)
    log_lik = dist.Poisson(valid_values() + X).log_prob(Y)
    want = log_lik.logsumexp(0) - math.log(len(log_lik))
    torch.testing.assert_close(scores.pointwise, want, rtol=0, atol=1.5 / count**0.5)
    (warning,) = caught
    assert int(str(warning.message).split()[5]) / count == pytest.approx(0.1587, abs=0.02)


def test_without_validation_the_draws_that_score_nan_are_left_out():
    with pytest.warns(PAC2Warning, match=INVALID):
        want = log_likelihood(model, guide_at(LOC), (X, Y), seed=0)
    with pyro.validation_enabled(False), pytest.warns(PAC2Warning, match="is not finite"):
        got = log_likelihood(model, guide_at(LOC), (X, Y), seed=0)
    torch.testing.assert_close(got, want)


def test_a_dependent_support_is_no_error(float32):
    class Custom(dist.Normal):
        support = dist.constraints.dependent

    def custom(x, y=None):
        a = pyro.sample("a", dist.Normal(0.0, 5.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", Custom(a + x, 1.0, validate_args=False), obs=y)

    rows = predict_rows(custom, guide_at(LOC), (X.float(), Y.float()))
    assert rows["mean"].tolist() == pytest.approx((LOC + X).tolist(), abs=0.01)


def test_a_table_has_the_moments_of_the_valid_draws():
    with pytest.warns(PAC2Warning, match=INVALID):
        rows = predict_rows(model, guide_at(LOC), (X,), num_samples=4000)
    rates = valid_values() + X
    assert rows["mean"].tolist() == pytest.approx(rates.mean(0).tolist(), abs=0.02)
    sd = (rates.mean(0) + rates.var(0)).sqrt()
    assert rows["sd"].tolist() == pytest.approx(sd.tolist(), abs=0.02)


def test_draws_stay_joint_where_batches_differ_in_which_are_invalid():
    def showing(x):
        rate = pyro.sample("a", dist.Normal(0.0, 5.0)) + x
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Poisson(pyro.deterministic("rate", rate, event_dim=0)))

    with pytest.warns(PAC2Warning, match=INVALID):
        draws = predict(showing, guide_at(LOC), [(X[:2],), (X[2:],)], num_samples=500, seed=0)
    assert draws["y"].shape == (500, 4) and (draws["a"] > 1).all()
    torch.testing.assert_close(draws["rate"], draws["a"] + X)


@pytest.mark.parametrize("size", [1, 2])
def test_a_chunk_without_a_valid_draw_takes_further_draws(size, monkeypatch):
    monkeypatch.setattr(stream, "_CAUTIOUS_CHUNK", size)
    with pytest.warns(PAC2Warning, match=INVALID):
        draws = predict(model, guide_at(1.0), [(X[:2],), (X[2:],)], num_samples=24, seed=0)
    assert len(draws["a"]) == 24 and (draws["a"] > 1).all()


def test_the_valid_members_of_an_ensemble_keep_equal_shares():
    guide = AutoEnsemble(model, 3, init_loc_fn=lambda site: torch.tensor(3.0))
    guide(X, Y)
    guide.members.a = torch.tensor([-1.0, 2.0, 3.0])
    with pytest.warns(PAC2Warning, match="invalid at 20 of the guide's 60"):
        draws = predict(model, guide, (X,), num_samples=60)
    assert (draws["a"] == 2).sum() == (draws["a"] == 3).sum() == 30


@pytest.mark.parametrize("loc", [-0.6, -9.0])
def test_a_guide_that_is_invalid_nearly_everywhere_gets_the_models_error(loc):
    with pytest.raises(ValueError, match="Expected parameter rate"):
        log_likelihood(model, guide_at(loc), (X, Y), seed=0)


def test_bad_data_in_a_later_batch_get_the_models_error():
    with pytest.raises(ValueError, match="to be within the support"):
        evaluate(model, guide_at(9.0), [(X, Y), (X, -Y)])


def test_the_cure_that_the_warning_names_works():
    def bounded(x, y=None):
        a = pyro.sample("a", dist.Normal(0.0, 5.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Poisson(torch.nn.functional.softplus(a + x)), obs=y)

    assert log_likelihood(bounded, guide_at(LOC), (X, Y)).isfinite().all()
