"""Which draws the rows and the batches share, and which are each their own."""

import pickle
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import (
    AutoDelta,
    AutoDiagonalNormal,
    AutoGuideList,
    AutoNormal,
    AutoNormalMessenger,
)
from pyro.infer.reparam import LocScaleReparam, SplitReparam
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from pyro_pac2m import PAC2Warning, evaluate, fit, log_likelihood, predict, to_arviz
from zoo import data, standard


def line(x, y=None):
    mean = standard("slope") * x
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(mean, 0.1), obs=y)


def known(*args, **kwargs):
    pyro.sample("slope", dist.Normal(2.0, 0.5))


def filled(site, value):
    return torch.full(site["fn"].shape(), value)


def at(model, value, *args, kind=AutoDelta):
    """A guide that holds this value for every latent."""
    guide = kind(model, init_loc_fn=partial(filled, value=value))
    guide(*args)
    return guide


@pytest.mark.parametrize("is_looped", [False, True])
@pytest.mark.parametrize("source", ["guide", "prior"])
def test_batches_share_a_parameter_that_is_drawn_after_their_own_latents(is_looped, source):
    def model(y):
        with (rows := pyro.plate("rows", len(y))):
            z = standard("z")
        w = standard("w")
        with rows:
            pyro.sample(
                "y", dist.Normal((w if not is_looped or w < 99 else 0) + 1e-9 * z, 1), obs=y
            )

    def guide(y):
        with pyro.plate("rows", len(y)):
            pyro.sample("z", dist.Normal(y, 1.0))
        if source == "guide":
            standard("w")

    batches = [(torch.ones(20),), (torch.ones(3),)]
    matrix = log_likelihood(model, guide, batches, num_samples=30)
    torch.testing.assert_close(matrix[:, 0], matrix[:, -1])
    z = predict(model, guide, batches, num_samples=30, local="guide")["z"]
    assert z.unique().numel() == z.numel() == 30 * 23


@pytest.mark.parametrize("total", [lambda x: x.sum(), len, lambda x: x[:, None] * x])
def test_what_spans_a_batch_is_not_passed_off_as_that_of_all(total):
    def model(x):
        pyro.deterministic("total", standard("slope") * total(x))

    with pytest.warns(PAC2Warning, match="its own 'total'.*all the rows at once"):
        assert set(predict(model, known, [(torch.ones(4),)] * 2, num_samples=3)) == {"slope"}


def test_a_mean_that_differs_between_batches_is_left_out():
    def model(x):
        line(x)
        pyro.deterministic("mean", x.mean())

    with pytest.warns(PAC2Warning, match="its own 'mean'"):
        found = predict(model, known, [(torch.ones(4),), (torch.zeros(4),)], num_samples=3)
    assert set(found) == {"slope", "y"}


def test_batches_that_hide_their_rows_in_objects_are_joined():
    batches = [(SimpleNamespace(x=x),) for x in torch.arange(7.0).split(4)]
    y = predict(lambda batch: line(batch.x), known, batches, num_samples=500)["y"]
    torch.testing.assert_close(y.mean(0), 2 * torch.arange(7.0), atol=0.1, rtol=0.05)


LOADERS = {
    "shuffle": lambda rows: DataLoader(rows, 4, shuffle=True),
    "batch_sampler": lambda rows: DataLoader(
        rows, batch_sampler=BatchSampler(RandomSampler(rows), 4, False)
    ),
    "sampler of batches": lambda rows: DataLoader(
        rows, None, sampler=BatchSampler(RandomSampler(rows), 4, False)
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_shuffling_loader_gives_its_rows_in_order(kind):
    x = torch.arange(10.0)
    found = predict(line, at(line, 2.0, x, x), LOADERS[kind](TensorDataset(x)), num_samples=50)
    torch.testing.assert_close(found["y"].mean(0), 2 * x, atol=0.1, rtol=0)


def test_a_loader_that_loses_or_repeats_rows_says_so():
    rows = TensorDataset(data(10), data(10))
    with pytest.warns(PAC2Warning, match="drop_last=True, which leaves out 2 of its 10 rows"):
        log_likelihood(line, known, DataLoader(rows, 4, drop_last=True), num_samples=2)
    loader = DataLoader(rows, 4, sampler=RandomSampler(rows, replacement=True))
    with pytest.warns(PAC2Warning, match="another order than theirs"):
        log_likelihood(line, known, loader, num_samples=2)


@pytest.mark.parametrize("batches", [1, 2])
def test_per_row_keeps_each_row_and_makes_the_rows_independent(batches):
    rows = [(torch.ones(20 // batches), torch.ones(20 // batches))] * batches
    shared, own = (predict(line, known, rows, seed=0, per_row=flag)["y"] for flag in (False, True))
    assert torch.equal(shared.sort(0).values, own.sort(0).values)
    assert shared.sum(1).var() == pytest.approx(400 * 0.25, rel=0.15)
    assert own.sum(1).var() == pytest.approx(20 * 0.26, rel=0.15)
    tree = to_arviz(line, known, rows, seed=0, per_row=True)
    draws, log_lik = (tree[g]["y"].values[0] for g in ("posterior_predictive", "log_likelihood"))
    assert np.array_equal(draws, own) and np.corrcoef(draws[:, 0], log_lik[:, 0])[0, 1] < -0.8


def test_per_row_refuses_a_series():
    def walk(y):
        with pyro.plate("time", len(y)):
            pyro.sample("y", dist.Normal(standard("step").cumsum(-1), 1.0), obs=y)

    with pytest.raises(ValueError, match="'step' ties them together.*per_row=False"):
        predict(walk, at(walk, 0.0, data()), (data(),), past=(data(),), per_row=True)


def schools(school, count, y=None):
    scale = pyro.sample("effect_scale", dist.LogNormal(0.0, 3.0))
    with pyro.plate("schools", count):
        effect = pyro.sample("effect", dist.Normal(0.0, scale))
        slope = pyro.sample("slope", dist.Normal(effect, 1.0))
    with pyro.plate("rows", len(school)):
        pyro.sample("y", dist.Normal(slope[school], 1.0), obs=y)


@pytest.mark.parametrize("is_centred", [True, False])
@pytest.mark.parametrize("new", [[1, 3], torch.tensor([False, True, False, True]), {3, 1}])
def test_known_and_new_groups_in_one_call(is_centred, new):
    model = schools if is_centred else poutine.reparam(schools, {"effect": LocScaleReparam(0.0)})
    guide, school = at(model, 2.0, torch.arange(3), 3, data(3)), torch.arange(4)
    options = {"from_prior": {"effect": new}, "num_samples": 4000}
    y = predict(model, guide, (school, 4), **options)["y"]
    mean, sd = torch.tensor([2.0, 0, 2, 0]), torch.tensor([1.0, 6, 1, 6]).sqrt()
    torch.testing.assert_close(y.mean(0), mean, atol=0.15, rtol=0)
    torch.testing.assert_close(y.std(0), sd, atol=0, rtol=0.06)
    scores = evaluate(model, guide, (school, 4, data(4)), **options).pointwise
    torch.testing.assert_close(scores, dist.Normal(mean, sd).log_prob(data(4)), atol=0.08, rtol=0)


@pytest.mark.parametrize(
    ("new", "message"),
    [([3], r"positions \[4\].*range\(3, 5\)"), ([3, 4, 5], "only 5 groups"), (["a"], "positions")],
)
def test_new_groups_that_do_not_fit_are_refused(new, message):
    guide = at(schools, 2.0, torch.arange(3), 3, data(3))
    with pytest.raises(ValueError, match=message):
        predict(schools, guide, (torch.arange(4), 5), from_prior={"effect": new})


def test_from_prior_draws_a_split_latent_whole():
    def plain(x):
        pyro.sample("y", dist.Normal(pyro.sample("w", dist.Normal(x, 2.0).to_event(1)).sum(), 1.0))

    model, x = poutine.reparam(plain, {"w": SplitReparam([1, 2], -1)}), torch.ones(3)
    guide = at(poutine.block(model, hide=["y"]), 9.0, x)
    found = predict(model, guide, (x,), from_prior=["w"], num_samples=3000)
    assert (found["y"].mean(), found["y"].var()) == pytest.approx((3, 13), rel=0.1)
    assert found["w"].std() == pytest.approx(2, rel=0.05) and "w_split_0" not in found


def as_polars(tensor):
    return polars.DataFrame(tensor.numpy())


def noisy(x, y=None):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Normal(0.0, 3.0))
        pyro.sample("y", dist.Normal(z, 1.0), obs=None if y is None else torch.as_tensor(y))


@pytest.mark.parametrize(
    "form", [torch.clone, torch.Tensor.numpy, pd.DataFrame, torch.Tensor.tolist, as_polars]
)
def test_rows_are_new_unless_they_are_given_as_the_past(form):
    x, y = torch.ones(5000, 2), data(5000)
    other = x.clone()
    other[4321, 1] = 2
    guide = at(noisy, 7.0, x, y)
    result = fit(
        noisy, guide, (form(x), y), num_steps=1, convert=False, loss=pyro.infer.Trace_ELBO()
    )
    for each in (result, pickle.loads(pickle.dumps(result))):
        known = each.predict((form(x),), past=(form(x), y), num_samples=2)["z"]
        assert known.mean() == pytest.approx(7, abs=0.1)
        assert each.predict((form(x),), num_samples=2)["z"].std() == pytest.approx(3, abs=0.2)
        with pytest.raises(ValueError, match="not the data that the guide was trained on"):
            each.predict((form(other),), past=(form(other), y))
        with pytest.raises(ValueError, match="must begin with the training rows, but their 'x'"):
            each.predict((form(other),), past=(form(x), y))
    halves = [(form(half),) for half in x.split(3000)]
    known = result.predict(halves, past=(form(x), y), num_samples=2)["z"]
    assert known.mean() == pytest.approx(7, abs=0.1)


def listed(model):
    guide = AutoGuideList(model)
    guide.append(AutoNormal(model))
    return guide


@pytest.mark.parametrize("kind", [AutoNormal, AutoDiagonalNormal, AutoNormalMessenger, listed])
def test_a_guide_whose_store_was_reloaded_predicts_as_before(kind):
    guide, options = kind(line), {"num_samples": 5, "seed": 0}
    fit(line, guide, (data(), data()), num_steps=3)
    before = predict(line, guide, (data(2),), **options)
    state = pickle.dumps(pyro.get_param_store().get_state())
    pyro.clear_param_store()
    pyro.get_param_store().set_state(pickle.loads(state))
    names = set(pyro.get_param_store())
    torch.testing.assert_close(predict(line, kind(line), (data(2),), **options), before)
    assert set(pyro.get_param_store()) == names


def test_noise_from_numpy_is_new_in_every_draw():
    def model(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(torch.tensor(np.random.randn(len(x))), 0.01))

    y = predict(model, lambda x: None, (data(),), num_samples=200)["y"]
    assert y.std(0).mean() == pytest.approx(1, abs=0.1)


def test_groups_are_not_taken_for_rows_where_they_are_as_many():
    def model(group, feature):
        with pyro.plate("groups", len(feature)):
            effect = pyro.sample("effect", dist.Normal(feature, 1.0))
        with pyro.plate("rows", len(group)):
            pyro.sample("y", dist.Normal(effect[group], 1.0))

    batch = torch.arange(4), data(4)
    guide = at(poutine.block(model, hide=["y"]), 3.0, *batch)
    found = predict(model, guide, [batch] * 2, num_samples=5, per_row=True)
    assert found["effect"].shape == (5, 4) and found["y"].shape == (5, 8)


def test_batches_may_be_declared_the_training_data():
    x, y = torch.ones(8), data(8)
    loader = DataLoader(TensorDataset(x, y), 3, shuffle=True)
    z = predict(noisy, at(noisy, 7.0, x, y), loader, past=loader, num_samples=2)["z"]
    assert torch.equal(z, torch.full((2, 8), 7.0))
