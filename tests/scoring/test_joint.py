"""Sums of draws against closed forms, with guides that are written down."""

import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch.utils.data import DataLoader, TensorDataset

from pyro_pac2m import PAC2Bayes, PAC2Warning, fit, predict, to_arviz
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.origin import recall
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.scoring import chance
from zoo import standard

ROWS = 400


def level(x, y=None):
    mean = pyro.deterministic("mean", standard("level") * x)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def wide(*args):
    """As our losses would fit noise of deviation 3."""
    pyro.sample("level", dist.Normal(0.0, 8**0.5))


def training(rows=ROWS):
    y = torch.randn(rows)
    return torch.ones(rows), 3 * y / y.square().mean().sqrt()


def chance_of(model, guide, data):
    return chance.chance_to_share(model, guide, Batches(data), Selection())


def test_a_total_counts_the_noise_once_and_the_fits_error_once():
    train, options = training(), {"num_samples": 3000, "seed": 0}
    whole = predict(level, wide, train[:1], **options)
    found = predict(level, wide, train[:1], train=train, **options)
    assert whole["y"].sum(1).var() == pytest.approx(8 * ROWS**2, rel=0.05)
    assert found["y"].sum(1).var() == pytest.approx(2 * 9 * ROWS, rel=0.12)
    assert torch.equal(found["y"].sort(0).values, whole["y"].sort(0).values)
    assert (found["y"] - found["mean"].reshape(-1, ROWS)).std() == pytest.approx(1, abs=0.01)
    tree = to_arviz(level, wide, train[:1], train=train, **options)
    assert np.array_equal(tree["predictions"]["y"][0], found["y"])


def test_the_chance_is_the_same_in_batches_in_samples_and_beside_local_noise(monkeypatch):
    def with_local(x, y=None):
        mean = standard("level") * x
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean + 0.99 * standard("z"), 0.14), obs=y)

    train, expected = training(), pytest.approx((9 / (8 * ROWS)) ** 0.5, rel=0.25)
    assert chance_of(level, wide, train) == pytest.approx((9 / (8 * ROWS)) ** 0.5, rel=0.05)
    assert chance_of(level, wide, DataLoader(TensorDataset(*train), 20, shuffle=True)) == expected
    assert chance_of(with_local, wide, train) == expected
    monkeypatch.setattr(chance, "_MOST_ELEMENTS", 200)
    assert chance_of(level, wide, train) == expected


def test_the_exact_posterior_keeps_its_draws_nearly_whole():
    def exact(*args):
        pyro.sample("level", dist.Normal(0.0, (1 + ROWS) ** -0.5))

    x, y = training()
    assert chance_of(level, exact, (x, y / 3)) > 0.95


def test_classes_are_read_as_yes_or_no():
    def model_of(likelihood):
        def model(x, y):
            logit = standard("level") * x
            with pyro.plate("rows", len(x)):
                pyro.sample("y", likelihood(logit), obs=y)

        return model

    train = torch.ones(ROWS), torch.arange(ROWS) % 2
    two = model_of(lambda logit: dist.Categorical(logits=torch.stack([0 * logit, logit], -1)))
    yes = chance_of(
        model_of(lambda logit: dist.Bernoulli(logits=logit)), wide, (train[0], 1.0 * train[1])
    )
    assert 0.03 < yes < 0.1 and yes / 1.5 < chance_of(two, wide, train) <= yes


def test_a_fit_keeps_the_chance_on_every_route_unless_it_is_the_elbos():
    train, options = training(), {"num_steps": 60, "lr": 0.2, "final_lr": 0.02, "seed": 0}
    result = fit(level, AutoNormal(level), train, **options)
    found = result.predict(train[:1], seed=0)["y"]
    assert found.sum(1).std() == pytest.approx((2 * 9 * ROWS) ** 0.5, rel=0.2)
    others = (
        predict(level, result.guide, train[:1], seed=0),
        predict(level, result.guide, train[:1], seed=0, train=train),
        pickle.loads(pickle.dumps(result)).predict(train[:1], seed=0),
    )
    assert all(torch.equal(other["y"], found) for other in others)
    for elbo in Trace_ELBO(), PAC2Bayes(2, variance_weight=0):
        fit(level, result.guide, train, loss=elbo, num_steps=1)
        assert "chance" not in recall(result.guide)
    assert torch.equal(result.predict(train[:1], seed=0)["y"], found)
    with pytest.raises(ValueError, match="leave per_row at None"):
        result.predict(train[:1], train=train, per_row=True)


def test_a_fit_that_cannot_find_the_chance_ends_well_and_its_predictions_say_so(monkeypatch):
    def failing(*args):
        raise ValueError("no room")

    monkeypatch.setattr(chance, "least_chance", failing)
    result = fit(level, AutoNormal(level), training(10), num_steps=1)
    with pytest.warns(PAC2Warning, match="too wide.*no room.*per_row=False"):
        result.predict((torch.ones(2),), num_samples=2)
    result.predict((torch.ones(2),), num_samples=2, per_row=False)


def test_a_new_groups_effect_stays_shared_and_the_guides_spread_does_not():
    def model(group, size):
        mean = standard("level")
        with pyro.plate("groups", size):
            effect = standard("effect")
        with pyro.plate("rows", len(group)):
            pyro.sample("y", dist.Normal(mean + effect[group], 1.0))

    def guide(*args):
        wide()
        with pyro.plate("groups", 1):
            pyro.sample("effect", dist.Normal(0.0, 1.0))

    group = torch.arange(300) // 100
    options = {"from_prior": {"effect": [1, 2]}, "per_row": True, "num_samples": 2500}
    sums = predict(model, guide, (group, 3), **options)["y"].reshape(-1, 3, 100).sum(-1)
    known, new = (100 * 10) ** 0.5, (100**2 + 100 * 9) ** 0.5
    assert sums.std(0).tolist() == pytest.approx([known, new, new], rel=0.2)
    assert torch.corrcoef(sums.T).triu(1).abs().max() < 0.1


def series(y, horizon=0):
    carry, last, path = standard("carry"), y[0], []
    for t in range(1, len(y) + horizon):
        last = pyro.sample(
            f"y_{t}", dist.Normal(carry * last, 1.0), obs=y[t] if t < len(y) else None
        )
        path.append(last)
    return torch.stack(path)


def carry_guide(*args):
    pyro.sample("carry", dist.Normal(0.5, 0.5))


@pytest.mark.parametrize("form", ["past", "no values"])
def test_each_step_of_a_forecast_takes_a_new_draw(form):
    past = torch.tensor([0.3, -0.2, 4.0])
    data, options = (past, 6), {"num_samples": 4000, "return_sites": ["y_3", "y_8", "_RETURN"]}
    if form == "past":
        data, options["past"] = (torch.cat([past, torch.full((6,), torch.nan)]),), (past,)
    found = predict(series, carry_guide, data, per_row=True, **options)
    squares = [0.5**h * 16 + 2 * (1 - 0.5**h) for h in range(1, 7)]  # from E carry² = 0.5
    path = found["_RETURN"][:, 2:]
    assert path.square().mean(0).tolist() == pytest.approx(squares, rel=0.15)
    assert (path[:, 1] * path[:, 0]).mean() == pytest.approx(0.5 * squares[0], rel=0.1)
    assert torch.equal(found["y_3"], path[:, 0]) and torch.equal(found["y_8"], path[:, -1])
    whole = predict(series, carry_guide, data, per_row=False, **options)
    assert whole["y_8"].square().mean() > 20 * squares[-1]


def test_the_rows_of_a_loop_share_in_part_too():
    def looped(x):
        mean = standard("level")
        for row in pyro.plate("rows", len(x)):
            pyro.sample(f"y_{row}", dist.Normal(mean * x[row], 1.0))

    found = predict(looped, wide, (torch.ones(10),), per_row=True)
    assert sum(found[f"y_{row}"] for row in range(10)).var() == pytest.approx(90, rel=0.15)


def test_arviz_keeps_a_site_that_is_named_like_its_own_dims():
    def model():
        with pyro.plate("chain", 2):
            pyro.sample("y", dist.Normal(standard("draw"), 1.0), obs=torch.zeros(2))

    posterior = to_arviz(model, lambda: None, (), num_samples=3)["posterior"]
    assert posterior["draw_"].dims == ("chain", "draw", "chain_dim")
