import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal

from pyro_pac2m import PAC2Warning, PACmBayes, fit
from pyro_pac2m.tools.reports.totals import predict_totals
from regressions import counts, least_squares, line, regression, solved_guide

ELBO, Z = Trace_ELBO(), 1.6449


def errors_of(table):
    return (table["upper"] - table["lower"]) / (2 * Z)


@pytest.mark.parametrize("is_clustered", [False, True])
def test_a_line_matches_the_closed_form_by_segment(is_clustered):
    (x, y), (new_x, new_y) = line(), line(90)
    groups = torch.arange(200) % (20 if is_clustered else 200)
    y = y + 2 * torch.randn(200)[groups] * is_clustered
    by = np.arange(90) % 10 if is_clustered else np.where(new_x[:, 1] > 1, "high", "low")
    weights = torch.rand(90)
    options = {"by": by, "weights": weights, "groups": groups if is_clustered else None}
    guide = solved_guide(x, y)
    table = predict_totals(regression, guide, (new_x, new_y), train=(x, y), loss=ELBO, **options)
    weight, covariance = least_squares(x, y, groups)
    noise = torch.zeros(200).index_add(0, groups, y - x @ weight).square().sum() / 200
    assert list(table.index) == sorted(set(by))
    for label, row in table.iterrows():
        own = weights * torch.tensor(by == label)
        error = (own @ new_x @ covariance @ new_x.T @ own + noise * own.square().sum()).sqrt()
        assert row["predicted"] == pytest.approx(float(own @ new_x @ weight), abs=1e-3)
        assert row["observed"] == pytest.approx(float(own @ new_y))
        assert errors_of(row) == pytest.approx(float(error), rel=0.03)


def test_under_the_blend_a_total_has_the_level_and_the_error_of_a_sample_mean():
    x, y = counts()
    train, loss = (x[:, :1], y, True), PACmBayes(elbo_weight=0.1)
    options = {"num_steps": 150, "lr": 0.1, "final_lr": 0.002, "seed": 0}
    result = fit(regression, AutoNormal(regression), train, loss=loss, **options)
    new = (torch.ones(600, 1), None, True)
    table = predict_totals(regression, result.guide, new, train=train, loss=loss)
    assert list(table.columns) == ["predicted", "lower", "upper"]
    assert table.loc["total", "predicted"] == pytest.approx(3 * float(y.sum()), rel=1e-6)
    expected = float(y.std()) * (600 + 600**2 / 200) ** 0.5
    assert errors_of(table)["total"] == pytest.approx(expected, rel=0.01)

    loaded = pickle.loads(pickle.dumps(result))
    pd.testing.assert_frame_equal(loaded.predict_totals(new, train=train), table)
    pd.testing.assert_frame_equal(loaded.summary(train), result.summary(train))
    pd.testing.assert_frame_equal(loaded.predict_rows(new), result.predict_rows(new))


def test_batches_containers_and_units_change_nothing():
    (x, y), (new_x, _) = line(), line(50)
    guide, by = solved_guide(x, y), pd.DataFrame({"a": np.arange(50) % 2, "b": np.arange(50) < 9})
    table = predict_totals(regression, guide, (new_x,), train=(x, y), loss=ELBO, by=by)
    assert table.index.names == ["a", "b"] and len(table) == 4
    frame = pd.DataFrame(new_x.numpy())
    new = iter([{"x": frame[:20]}, {"x": frame[20:]}])
    train = [(x[:150].numpy(), y[:150].numpy()), (x[150:].numpy(), y[150:].numpy())]
    cents = predict_totals(
        regression, guide, new, train=train, loss=ELBO, by=by, weights=[100] * 50
    )
    pd.testing.assert_frame_equal(cents, 100 * table)


def test_masked_training_rows_do_not_count():
    def model(x, y=None, seen=True):
        weight = pyro.sample("weight", dist.Normal(0.0, 100.0).expand([2]).to_event(1))
        with pyro.plate("other name", len(x)), poutine.mask(mask=seen):
            pyro.sample("z", dist.Normal(x @ weight, 1.0), obs=y)

    x, y = line()
    seen = torch.arange(200) >= 50
    guide, new = solved_guide(x[50:], y[50:]), (x[:20],)
    table = predict_totals(model, guide, new, train=(x, y.where(seen, 99.0), seen), loss=ELBO)
    expected = predict_totals(regression, guide, new, train=(x[50:], y[50:]), loss=ELBO)
    pd.testing.assert_frame_equal(table, expected, rtol=0.01)


def walk(y):
    with pyro.plate("steps", len(y)):
        level = pyro.sample("step", dist.Normal(0.0, 1.0)).cumsum(-1)
        pyro.sample("y", dist.Normal(level, 1.0), obs=y)


def lagged(y):
    a = pyro.sample("a", dist.Normal(0.0, 1.0))
    with pyro.plate("steps", len(y) - 1):
        pyro.sample("y", dist.Normal(a * y[:-1], 1.0), obs=y[1:])


def looped(y):
    a = pyro.sample("a", dist.Normal(0.0, 1.0))
    for t in range(1, len(y)):
        pyro.sample(f"y_{t}", dist.Normal(a * y[t - 1], 1.0), obs=y[t])


def correlated(y):
    a = pyro.sample("a", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.MultivariateNormal(a.expand(len(y)), torch.eye(len(y)) + 1), obs=y)


@pytest.mark.parametrize("model", [walk, lagged, looped, correlated])
def test_dependent_rows_are_refused(model):
    y, guide = torch.randn(6), AutoNormal(model)
    guide(y)
    with pytest.raises(ValueError, match="Use predict"):
        predict_totals(model, guide, (y,), train=(y,), loss=ELBO)


@pytest.mark.slow
def test_labels_in_another_order_are_aligned_and_bad_ones_named():
    x, y = line(20)
    guide, frame = solved_guide(x, y), pd.DataFrame(x.numpy())

    def totals(**options):
        return predict_totals(regression, guide, (frame,), train=(x, y), loss=ELBO, **options)

    pd.testing.assert_frame_equal(totals(weights=frame[1][::-1]), totals(weights=x[:, 1]))
    with pytest.raises(ValueError, match="by has another index"):
        totals(by=(frame[1] > 1).set_axis(range(1, 21)))
    with pytest.raises(ValueError, match="by needs one value, not missing, for each of the 20"):
        totals(by=["north"])
    with pytest.raises(ValueError, match="by='region' is no column or keyword of data"):
        totals(by="region")
    with pytest.raises(ValueError, match="weights must hold"):
        totals(weights=["a"] * 20)


def test_events_without_a_plate_get_a_binomial_interval():
    def model(x, y=None):
        logit = pyro.sample("logit", dist.Normal(0.0, 10.0))
        pyro.sample("y", dist.Bernoulli(logits=logit * x).to_event(1), obs=y)

    def guide(x, y=None):
        pyro.sample("logit", dist.Normal(pyro.param("loc", torch.tensor(-1.1)), 0.1))

    x, y = torch.ones(400), (torch.arange(400) % 4 == 0).double()
    table = predict_totals(model, guide, (x[:100],), train=(x, y), loss=ELBO)
    assert table.loc["total", "predicted"] == pytest.approx(25)
    assert errors_of(table)["total"] == pytest.approx((3 / 16 * 125) ** 0.5, rel=0.01)
    with pytest.raises(ValueError, match="same value in every training row"):
        predict_totals(model, guide, (x,), train=(x, 0 * y), loss=ELBO)


def test_censored_outcomes_are_refused():
    def model(time, is_seen):
        rate = pyro.sample("rate", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", len(time)):
            pyro.sample("time", dist.Exponential(rate).mask(is_seen), obs=time)
            pyro.factor("survived", -rate * time * ~is_seen)

    time, guide = torch.rand(20), AutoNormal(model)
    data = time, time < 0.7
    guide(*data)
    with pytest.raises(ValueError, match="censored"):
        predict_totals(model, guide, data, train=data, loss=ELBO)


@pytest.mark.slow
def test_a_row_that_swamps_a_total_is_named_and_clipping_cures_it():
    x, y = counts()
    train, loss = (x, y, True), PACmBayes(elbo_weight=0.1)
    options = {"num_steps": 150, "lr": 0.1, "final_lr": 0.002, "seed": 0}
    result = fit(regression, AutoNormal(regression), train, loss=loss, **options)
    new = x.index_put((torch.tensor(7), torch.tensor(1)), torch.tensor(15.0))
    with pytest.warns(PAC2Warning, match="Row 7 of data"):
        result.predict_totals((new, None, True), train=train)
    table = result.predict_totals((new.clamp(max=3), None, True), train=train)
    assert errors_of(table)["total"] < 0.15 * y.sum()
