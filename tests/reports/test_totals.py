import pickle
from collections import deque

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_feasible

from pyro_pac2m import PACmBayes, fit, predict_rows, predict_totals
from regressions import counts, least_squares, line, regression, solved_guide

ELBO, Z = Trace_ELBO(), 1.6449


def errors_of(table):
    return (table["upper"] - table["lower"]) / (2 * Z)


def untrained(model, data, train, **options):
    """The table needs a guide only as a start."""
    guide = AutoNormal(model, init_loc_fn=init_to_feasible)
    guide(*train)
    return predict_totals(model, guide, data, train=train, **options)


@pytest.mark.parametrize("is_clustered", [False, True])
def test_a_line_matches_the_closed_form_by_segment(is_clustered):
    (x, y), (new_x, new_y) = line(), line(90)
    groups = torch.arange(200) % (20 if is_clustered else 200)
    y = x[:, 1] + 2 * torch.randn(200)[groups].sign()  # so the noise is the same in all rows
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
        assert errors_of(row) == pytest.approx(float(error), rel=0.15 if is_clustered else 0.03)


def test_under_our_loss_a_total_has_the_level_and_the_error_of_a_sample_mean():
    x, y = counts()
    train, loss = (x[:, :1], y, True), PACmBayes()
    options = {"num_steps": 150, "lr": 0.1, "final_lr": 0.002, "seed": 0}
    result = fit(regression, AutoNormal(regression), train, loss=loss, **options)
    new = (torch.ones(600, 1), None, True)
    table = predict_totals(regression, result.guide, new, train=train, loss=loss)
    assert list(table.columns) == ["predicted", "lower", "upper"]
    assert table.loc["total", "predicted"] == pytest.approx(3 * float(y.sum()), rel=1e-6)
    expected = float(y.std()) * (600 + 600**2 / 200) ** 0.5
    assert errors_of(table)["total"] == pytest.approx(expected, rel=0.02)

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
    with pytest.raises(ValueError, match="masks some rows of 'z', so pass weights"):
        predict_totals(model, guide, (x, y, seen), train=(x, y, seen))
    table = predict_totals(model, guide, (x, y, seen), train=(x, y, seen), weights=seen)
    np.testing.assert_allclose(table[["predicted", "observed"]], y[50:].sum(), atol=0.01)


def test_a_noisy_segment_is_wide_and_a_quiet_one_narrow():
    x = torch.stack([torch.ones(1000), 1.0 * (torch.arange(1000) < 100)], 1)
    y, new = (1 + 9 * x[:, 1]) * torch.randn(1000), x[90:110]
    table = untrained(regression, (new,), (x, y), by=new[:, 1])
    expected = [float(y[100:].std()) * 10.1**0.5, float(y[:100].std()) * 11**0.5]
    np.testing.assert_allclose(errors_of(table), expected, rtol=0.1)


def test_a_new_group_adds_its_effect_and_a_known_one_does_not():
    def model(group, y=None, size=20):
        with pyro.plate("groups", size):
            effect = pyro.sample("effect", dist.Normal(0.0, 2.0))
        with pyro.plate("rows", len(group)):
            pyro.sample("y", dist.Normal(effect[group], 1.0), obs=y)

    group, new = torch.arange(400) // 20, 20 * (torch.arange(20) // 10)
    train, options = (group, 2 * torch.randn(20)[group] + torch.randn(400)), {"by": new}
    table = untrained(model, (new, None, 21), train, from_prior={"effect": [20]}, **options)
    np.testing.assert_allclose(errors_of(table), [15**0.5, 410**0.5], rtol=0.12)
    assert table.loc[0, "predicted"] == pytest.approx(float(train[1][:20].sum()) / 2.025, abs=0.3)


def walk(y):
    with pyro.plate("steps", len(y)):
        level = pyro.sample("step", dist.Normal(0.0, 1.0)).cumsum(-1)
        pyro.sample("y", dist.Normal(level, 0.1), obs=y)


def looped(y):
    a, last = pyro.sample("a", dist.Normal(1.0, 0.001)), y[0]
    for t in range(1, len(y)):
        last = pyro.sample(f"y_{t}", dist.Normal(a * last, 1.0), obs=y[t])


@pytest.mark.parametrize("model", [walk, looped])
def test_a_forecast_adds_up_the_rows_after_the_past(model):
    y = torch.randn(12).sign().cumsum(0)
    table = untrained(model, (y,), (y[:8],), past=(y[:8],), num_samples=4000)
    assert table.loc["total", "predicted"] == pytest.approx(4 * float(y[7]), abs=0.4)
    assert errors_of(table)["total"] == pytest.approx(30**0.5, rel=0.06)  # 4² + 3² + 2² + 1²
    assert table.loc["total", "observed"] == y[8:].sum()


def test_outcomes_that_are_read_from_the_arguments_are_refused():
    def lagged(y):
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        with pyro.plate("steps", len(y) - 1):
            pyro.sample("y", dist.Normal(a * y[:-1], 1.0), obs=y[1:])

    y = torch.randn(6)
    with pytest.raises(ValueError, match="write a loop"):
        untrained(lagged, (y,), (y,))


def test_rows_of_a_joint_likelihood_stay_correlated():
    def model(y):
        a = pyro.sample("a", dist.Normal(0.0, 0.001))
        pyro.sample("y", dist.MultivariateNormal(a.expand(len(y)), torch.eye(len(y)) + 1), obs=y)

    y = torch.randn(6)
    assert errors_of(untrained(model, (y,), (y,)))["total"] == pytest.approx(42**0.5, rel=0.1)


def test_frequency_times_severity_is_a_deterministic_site():
    def model(one, count=None, size=None):
        rate, mean = pyro.sample("both", dist.LogNormal(0.0, 3.0).expand([2]).to_event(1))
        with pyro.plate("rows", len(one)):
            count = pyro.sample("count", dist.Poisson(rate), obs=count)
            with poutine.mask(mask=count > 0):
                shape = count.clamp(min=1)
                size = pyro.sample("size", dist.Gamma(shape, shape / mean), obs=size)
            pyro.deterministic("cost", count * size, event_dim=0)

    count = torch.poisson(torch.full([400], 0.7))
    size = dist.Gamma(count.clamp(min=1), count.clamp(min=1) / 5).sample()
    train, cost = (torch.ones(400), count, size), count * size
    for new in (train, train[:1]):
        table = untrained(model, new, train, site="cost")
        assert table.loc["total", "predicted"] == pytest.approx(float(cost.sum()), rel=0.01)
        assert errors_of(table)["total"] == pytest.approx(float(cost.std()) * 800**0.5, rel=0.06)
        assert list(table.get("observed", [])) == pytest.approx(
            [float(cost.sum())] * (new is train)
        )
        with pytest.raises(ValueError, match=r"one of \['count', 'size'\] or a deterministic"):
            untrained(model, new, train)
        table = untrained(model, new, train, site="count")
        assert table.loc["total", "predicted"] == pytest.approx(float(count.sum()), rel=0.01)
        assert ("observed" in table) == (new is train)


@pytest.mark.parametrize("site", ["y", "y_observed"])
def test_counts_under_obs_mask_have_the_total_of_the_seen_rows(site):
    def model(y, is_seen):
        rate = pyro.sample("rate", dist.LogNormal(0.0, 3.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Poisson(rate), obs=y, obs_mask=is_seen)

    is_seen = torch.arange(200) < 150
    data = torch.poisson(torch.full([200], 3.0)) * is_seen, is_seen
    guide = AutoNormal(poutine.block(model, hide=["y_unobserved"]))
    guide(*data)
    table = predict_totals(model, guide, data, train=data, weights=~is_seen, site=site)
    assert table.loc["total", "predicted"] == pytest.approx(float(data[0].sum()) / 3, rel=0.01)
    rows = predict_rows(model, guide, data, site=site, num_samples=10, seed=0)
    assert len(rows) == 200 and rows["mean"].nunique() == 1


def test_a_level_that_the_model_misses_is_corrected():
    def model(one, y=None):
        centre = pyro.sample("centre", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(one)):
            pyro.sample("y", dist.LogNormal(centre, 0.3), obs=y)

    y = dist.Exponential(1.0).sample([300])
    table = untrained(model, (torch.ones(300),), (torch.ones(300), y))
    assert table.loc["total", "predicted"] == pytest.approx(float(y.sum()))
    assert errors_of(table)["total"] == pytest.approx(float(y.std()) * 600**0.5, rel=0.05)


@pytest.mark.slow
def test_labels_in_another_order_are_aligned_and_bad_ones_named():
    x, y = line(20)
    guide, frame = solved_guide(x, y), pd.DataFrame(x.numpy())

    def totals(**options):
        return predict_totals(regression, guide, (frame,), train=(x, y), loss=ELBO, **options)

    pd.testing.assert_frame_equal(totals(weights=frame[1][::-1]), totals(weights=x[:, 1]))
    with pytest.raises(ValueError, match="by has another index"):
        totals(by=(frame[1] > 1).set_axis(range(1, 21)))
    with pytest.raises(ValueError, match="by needs one value for each of the 20 rows, and has 1"):
        totals(by=["north"])
    with pytest.raises(ValueError, match=r"by has a missing value in row 19 \(1 in all"):
        totals(by=["north"] * 19 + [None])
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
    assert errors_of(table)["total"] == pytest.approx((3 / 16 * 125) ** 0.5, rel=0.02)
    row = predict_totals(model, guide, (x[:5],), train=(x, 1 - y * (torch.arange(400) < 40))).iloc[
        0
    ]
    assert row["lower"] < row["predicted"] < row["upper"] == 5


def test_censored_rows_leave_the_model_uncorrected():
    def model(time, is_seen):
        rate = pyro.sample("rate", dist.LogNormal(0.0, 3.0))
        with pyro.plate("rows", len(time)):
            pyro.sample("time", dist.Exponential(rate).mask(is_seen), obs=time)
            pyro.factor("survived", -rate * time * ~is_seen)

    time = dist.Exponential(1.0).sample([400]).clamp(max=0.7)
    data = time, time < 0.7
    table = untrained(model, data, data, weights=torch.ones(400) / 400)
    assert table.loc["total", "predicted"] == pytest.approx(
        float(time.sum() / data[1].sum()), rel=0.01
    )


def test_classes_have_no_total():
    x, y = line(20)

    def model(x, y=None):
        logits = pyro.sample("logits", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Categorical(logits=logits), obs=y)

    with pytest.raises(ValueError, match="classes or angles"):
        untrained(model, (x,), (x, (y > 0).long()))


class Reread:
    """A source of the user's own, which gives its batches in another order on each pass."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        self.batches = self.batches[::-1]
        return iter(self.batches)


@pytest.mark.parametrize(
    "holder", [list, deque, iter, Reread, lambda batches: dict(enumerate(batches)).values()]
)
def test_batches_in_any_holder_keep_their_index_and_their_columns(holder):
    x, y = line(40)
    frame = pd.DataFrame({"one": 1.0, "north": (x[:, 1] > 1).double().numpy()})
    outcome, train = pd.Series(y.numpy()), (torch.tensor(frame.to_numpy()), y)
    batches = [(part, outcome[part.index]) for _, part in frame.groupby("north")]
    options = {"by": "north", "weights": outcome.abs(), "num_samples": 10}
    table = predict_totals(
        regression, solved_guide(*train), holder(batches), train=train, **options
    )
    expected = (outcome * outcome.abs()).groupby(frame["north"]).sum()
    pd.testing.assert_series_equal(table["observed"], expected, check_names=False)


def test_two_labels_may_have_one_name():
    x, y = line(40)
    age = pd.Series(x[:, 1].numpy(), name="age")
    bands = pd.concat([age > 0, age > 1], axis=1)
    for by in (bands, pd.MultiIndex.from_frame(bands)):
        table = predict_totals(regression, solved_guide(x, y), (x, y), train=(x, y), by=by)
        assert table.index.names == ["age", "age"] and len(table) == 3
        assert table.loc[(True, True), "observed"] == pytest.approx(float(y[x[:, 1] > 1].sum()))


def test_durations_as_weights_need_a_unit():
    (x, y), days = line(20), pd.Series(pd.to_timedelta(np.arange(20), unit="D"))

    def total(weights):
        return predict_totals(regression, solved_guide(x, y), (x, y), train=(x, y), weights=weights)

    for weights in (days, days.to_numpy(), days.astype(object), days.astype("category")):
        with pytest.raises(ValueError, match=r"durations.*weights / pandas.Timedelta\(days=1\)"):
            total(weights)
    observed = total(days / pd.Timedelta(days=1))["observed"].item()
    assert observed == pytest.approx(float(y @ torch.arange(20.0)))


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_total_of_a_mixture_stays_within_its_components_support(is_masked):
    def model(one, y=None):
        logits = pyro.sample("logit", dist.Normal(0.0, 3.0)) * one
        if is_masked:
            parts = (dist.Binomial(2, logits=logits + shift) for shift in (-1, 1))
            family = dist.MaskedMixture(torch.arange(len(one)) % 2 == 0, *parts)
        else:
            parts = dist.Binomial(2, logits=torch.stack([logits - 1, logits + 1], -1))
            shares = dist.Categorical(torch.ones(len(one), 2))
            family = dist.MixtureSameFamily(shares, parts, validate_args=False)  # for torch 2.6
        with pyro.plate("rows", len(one)):
            pyro.sample("y", family, obs=y)

    y, one = (torch.arange(100) % 10 == 0).double(), torch.ones(100)
    assert untrained(model, (one[:1],), (one, y))["lower"].item() == 0
    assert untrained(model, (one[:1],), (one, 2 - y))["upper"].item() == 2
