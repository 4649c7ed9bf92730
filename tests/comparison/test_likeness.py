"""Comparison.of, and that only scores of the same held-out points and kind are ranked."""

import pickle
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.optim import Adam
from scipy import stats

from comparison.scripts import of_arguments, rows
from pyro_pac2m import Comparison, PAC2Bayes, PAC2Warning, PACmBayes, compare, evaluate, fit
from zoo import data, location, standard

pytestmark = pytest.mark.filterwarnings("ignore:More draws", "ignore:Every particle")

QUICK = {"num_steps": 2, "num_samples": 20, "progress": False}
ELBO = {"ELBO": PAC2Bayes(2, variance_weight=0)}
COUNTS = torch.tensor([0.0, 2, 0, 1, 0, 0, 3, 1])


def maker(model):
    return lambda: (model, AutoNormal(model))


def own_loop(model, train, loss=None, steps=2):
    guide = AutoNormal(model)
    svi = SVI(model, guide, Adam({"lr": 0.1}), loss or Trace_ELBO())
    for _ in range(steps):
        svi.step(*train)
    return guide


def scored(model, test, **options):
    """Under a guide with a store and a start of its own."""
    pyro.clear_param_store()
    train = test if isinstance(test, tuple) else test[0]
    return evaluate(model, own_loop(model, train), test, num_samples=20, **options)


def with_likelihood(likelihood):
    def model(y):
        fn = likelihood(pyro.sample("rate", dist.LogNormal(0.0, 1.0)))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", fn, obs=y)

    return model


poisson = with_likelihood(dist.Poisson)
normal = with_likelihood(lambda rate: dist.Normal(rate, 1.0))


def binned_normal(y):
    fn = dist.Normal(pyro.sample("rate", dist.LogNormal(0.0, 1.0)), 1.0)
    with pyro.plate("rows", len(y)):
        pyro.factor("y", (fn.cdf(y + 0.5) - fn.cdf(y - 0.5)).log())


class RoundedNormal(dist.Normal):
    def log_prob(self, value):
        return (self.cdf(value + 0.5) - self.cdf(value - 0.5)).log()


def by_compare(models, test):
    makes = {name: maker(model) for name, model in models.items()}
    return compare(makes, (test.flip(0),), (test,), losses=ELBO, **QUICK)


def by_folds(models, test):
    makes = {name: maker(model) for name, model in models.items()}
    return compare(makes, (test,), folds=2, losses=ELBO, **QUICK)


def by_evaluations(models, test):
    return Comparison.of({name: scored(model, (test,)) for name, model in models.items()})


def by_pickles(models, test):
    scores = {name: scored(model, (test,)) for name, model in models.items()}
    return Comparison.of(pickle.loads(pickle.dumps(scores)))


ROUTES = [by_compare, by_folds, by_evaluations, by_pickles]


def test_evaluations_give_the_table_verdict_and_plot_of_compare():
    train, test = (3 * data(40),), (3 * torch.randn(100),)
    losses = {"ELBO": PAC2Bayes(variance_weight=0), "ours": PAC2Bayes()}
    options = QUICK | {"num_steps": 25, "lr": 0.2}
    whole = compare(maker(location), train, test, losses=losses, **options)
    scores = {name: fit.evaluate(test, num_samples=20, seed=0) for name, fit in whole.fits.items()}
    result = pickle.loads(pickle.dumps(Comparison.of(scores)))
    assert list(result.table) == list(whole.table) and result.reference == "ELBO"
    of_training = ["seconds", "status"]
    pd.testing.assert_frame_equal(*(c.table.drop(columns=of_training) for c in (result, whole)))
    assert result.winners == ["ours"] and result.verdict[:80] == whole.verdict[:80]
    assert not result.fits and result.history.empty and "converged" not in result.verdict
    assert "ours" in repr(result) and "<table" in result._repr_html_()
    figure = result.plot()
    assert [len(axes.lines) >= 3 for axes in figure.axes] == [True, True]
    plt.close(figure)


@pytest.mark.parametrize("bad", [{}, [1.0], {"a": 1.0}])
def test_anything_but_evaluations_is_refused(bad):
    with pytest.raises(TypeError, match="dict of the results of evaluate"):
        Comparison.of(bad)


@pytest.mark.parametrize("clears", [False, True])
@pytest.mark.parametrize("has_more_latents", [False, True])
def test_guides_that_share_their_names_are_refused_and_the_cure_works(clears, has_more_latents):
    def larger(y):
        standard("spare")
        location(y)

    models, guides, in_time = {"a": location, "b": larger if has_more_latents else location}, {}, {}
    for name, model in models.items():
        if clears:
            pyro.clear_param_store()
        guides[name] = own_loop(model, (data(),))
        in_time[name] = evaluate(model, guides[name], (data(9),), num_samples=20)
    too_late = {n: evaluate(models[n], guides[n], (data(9),), num_samples=20) for n in models}
    with pytest.raises(ValueError, match="'AutoNormal.locs.mu'.*clear_param_store.*right after"):
        Comparison.of(too_late)
    assert set(Comparison.of(in_time).table.index) == {"a", "b"}


def test_fits_in_one_store_keep_their_own_values_and_can_be_compared():
    fits = [fit(location, AutoNormal(location), (data(),), num_steps=2) for _ in range(2)]
    scores = {number: each.evaluate((data(9),), num_samples=20) for number, each in enumerate(fits)}
    assert len(Comparison.of(scores).table) == 2
    with pytest.raises(
        ValueError, match="'1' was evaluated on the data that its guide was trained"
    ):
        Comparison.of({1: fits[1].evaluate((data(),), num_samples=20)})


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda y: y[1:], "8 against 7"),
        (lambda y: y.flip(0), "other values at point 0"),
        (lambda y: y.index_fill(0, torch.tensor([5]), 9.0), "other values at point 5"),
    ],
)
def test_evaluations_of_other_points_are_refused(change, why):
    scores = {"a": scored(normal, (COUNTS,)), "b": scored(normal, (change(COUNTS),))}
    with pytest.raises(ValueError, match=f"'a' and 'b' score different points.*{why}"):
        Comparison.of(scores)


def test_batches_containers_precision_and_names_do_not_make_the_points_different():
    y = 1000 * data(9).exp()

    def renamed(y):
        mu = standard("centre")
        pyro.sample("outcome", dist.Normal(mu, 1.0).expand(y.shape).to_event(1), obs=y)

    scores = {"a": scored(location, (y,)), "b": scored(location, [(p,) for p in y.split(4)])}
    scores["c"] = scored(renamed, (y,))
    torch.set_default_dtype(torch.float32)
    pyro.clear_param_store()
    guide = own_loop(location, (y.float(),))
    scores["d"] = evaluate(location, guide, (pd.Series(y.numpy()),), num_samples=20)
    assert len(Comparison.of(scores).table) == 4


def test_models_that_differ_only_in_a_later_batch_are_refused():
    def clipped(y):
        location(y.clamp(max=2.5))

    makes = {"a": maker(location), "b": maker(clipped)}
    with pytest.raises(ValueError, match="other values at point 6"):
        compare(makes, (data(),), [(p,) for p in COUNTS.split(4)], losses=ELBO, **QUICK)


@pytest.mark.parametrize("route", ROUTES)
def test_a_density_is_not_ranked_against_probabilities(route):
    with pytest.raises(ValueError, match="'Normal' scores a density and 'Poisson' a probability"):
        route({"Poisson": poisson, "Normal": normal}, COUNTS)


def test_a_point_mass_at_zero_is_a_probability():
    def inflate(rate):
        return dist.ZeroInflatedDistribution(dist.Normal(rate, 1.0), gate=torch.tensor(0.3))

    models = {"plain": normal, "inflated": with_likelihood(inflate)}
    with pytest.raises(ValueError, match="'inflated' a probability, first at point 1"):
        by_evaluations(models, COUNTS[1:])
    assert len(by_evaluations(models, COUNTS + 1).table) == 2


@pytest.mark.parametrize(
    "binned", [binned_normal, with_likelihood(partial(RoundedNormal, scale=1))]
)
def test_probabilities_of_bins_can_be_ranked_against_a_count_model(binned):
    result = by_compare({"Poisson": poisson, "Normal": binned}, COUNTS)
    assert (result.pointwise < 0).all().all() and len(result.table) == 2


def test_the_recipe_that_the_refusal_names_is_exact_far_into_the_tails():
    with pytest.raises(ValueError, match="recipe 'A continuous model of counts'"):
        by_evaluations({"Poisson": poisson, "Normal": normal}, COUNTS)
    recipes = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
    code = recipes.split("## A continuous model of counts")[1].split("```python")[1]
    names = {}
    exec(code.split("def rounded_visits")[0], names)
    y = torch.tensor([0.0, 1, 6, 12, 30], dtype=torch.float32)
    mean = torch.zeros_like(y, requires_grad=True)
    got = names["log_probability_of_bin"](mean, 1.0, y)
    exact = np.log(stats.norm.sf(y.double() - 0.5) - stats.norm.sf(y.double() + 0.5))
    np.testing.assert_allclose(got.detach(), exact, rtol=1e-5)
    assert torch.autograd.grad(got.sum(), mean)[0].isfinite().all()


def test_evaluate_warns_of_an_infinite_density_and_it_wins_nothing():
    spiked = with_likelihood(lambda rate: dist.Gamma(0.3, rate))
    waits = torch.linspace(0, 3, 40).roll(7)
    scores = {"true": scored(with_likelihood(dist.Exponential), (waits,))}
    pyro.clear_param_store()
    with pytest.warns(PAC2Warning, match="infinite at point 7"):
        scores["spiked"] = evaluate(
            spiked, own_loop(spiked, (waits + 1,)), (waits,), num_samples=20
        )
    result = Comparison.of(scores)
    assert result.winners == [] and result.best == "true" and "at point 7" in result.verdict
    plt.close(result.plot())


def test_a_score_of_nan_is_refused():
    score = scored(location, (data(),))
    score.pointwise[2] = torch.nan
    with pytest.raises(ValueError, match="'a' is NaN at point 2"):
        Comparison.of({"a": score})


@pytest.mark.parametrize("holder", ["condition", "global", "global array"])
def test_test_data_that_bring_the_training_outcomes_again_are_refused(holder):
    (x, y), (new_x, _) = rows(8), rows(8, seed=1)
    array = y.numpy()
    model = {
        "condition": poutine.condition(of_arguments, data={"y": y}),
        "global": lambda x: of_arguments(x, y),
        "global array": lambda x: of_arguments(x, torch.tensor(array)),
    }[holder]
    with pytest.raises(ValueError, match="'y' observes the same values.*folds=5"):
        compare(maker(model), (x,), (new_x + 1,), losses=ELBO, **QUICK)
    assert len(compare(maker(model), (x,), folds=5, losses=ELBO, **QUICK).pointwise) == 8


def test_the_training_data_or_their_outcomes_are_refused_as_test_data():
    x, y = rows(12)
    with pytest.raises(ValueError, match="'y' observes the same values.*other rows as test"):
        compare(maker(of_arguments), (x, y), (-x, y.numpy()), losses=ELBO, **QUICK)
    for model in (poisson, binned_normal):
        with pytest.raises(ValueError, match="same arguments as train.*other rows as test"):
            compare(maker(model), (COUNTS,), (COUNTS.clone(),), losses=ELBO, **QUICK)


@pytest.mark.parametrize("convert", [True, False])
@pytest.mark.parametrize(
    ("kept", "held"),
    [(slice(None), slice(None, None, -1)), (slice(None), slice(15)), (slice(15), slice(None))],
    ids=["in another order", "all the rows train", "all the rows are tested"],
)
def test_test_rows_that_also_train_are_refused(kept, held, convert):
    frame = pd.DataFrame(torch.stack(rows(30), 1).numpy())
    make = maker(
        lambda table: of_arguments(*(table if convert else torch.tensor(table.values.copy())).T)
    )
    options = {"losses": ELBO, "convert": convert, **QUICK}
    with pytest.raises(ValueError, match="is also a row of.*other rows as test"):
        compare(make, (frame[kept],), (frame[held],), **options)
    assert len(compare(make, (frame[:15],), (frame[15:],), **options).pointwise) == 15


def test_counts_that_have_all_been_seen_in_training_are_held_out():
    train, test = torch.poisson(torch.full((2000,), 20.0)), torch.arange(12.0, 28.0)
    assert torch.isin(test, train).all()
    assert len(compare(maker(poisson), (train,), (test,), losses=ELBO, **QUICK).pointwise) == 16


def test_evaluations_of_outcomes_that_were_not_passed_in_get_a_caveat():
    x, y = rows(8)
    model = poutine.condition(of_arguments, data={"y": y})
    assert "'y' did not come from the data" in Comparison.of({"a": scored(model, (x,))}).verdict
    assert "did not come" not in Comparison.of({"a": scored(of_arguments, (x, y))}).verdict


def test_equal_labels_of_other_rows_and_other_cells_of_one_array_are_held_out():
    labels = torch.tensor([0.0, 0, 0, 1, 1, 1])
    result = compare(maker(of_arguments), (data(), labels), (-data(), labels), losses=ELBO, **QUICK)
    assert len(result.pointwise) == 6

    def masked(is_seen):
        mu = standard("mu")
        with pyro.plate("rows", 6), poutine.mask(mask=is_seen):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=data())

    is_seen = torch.arange(6) < 4
    assert len(compare(maker(masked), (is_seen,), (~is_seen,), losses=ELBO, **QUICK).pointwise) == 2


def truncated(y, is_truncated=None):
    fn = dist.Normal(standard("mu"), 1.0)
    with pyro.plate("rows", len(y)):
        pyro.sample("y", fn, obs=y)
        with poutine.mask(mask=True if is_truncated is None else is_truncated):
            pyro.factor("normaliser", -torch.special.log_ndtr(fn.loc))


def test_a_sites_own_mean_does_not_disqualify_a_model_that_a_factor_truncates():
    draws = torch.randn(3000) - 1
    y = draws[draws > 0][:400]
    makes = {"plain": maker(location), "true": maker(truncated)}
    result = compare(makes, (y[:200],), (y[200:],), losses=ELBO, num_samples=100, progress=False)
    assert result.fits["true with ELBO"].guide.median()["mu"] < -0.5  # far from the values' mean
    assert result.best == "true with ELBO" and "harms" not in result.verdict
    assert result.table.loc["true with ELBO", ["rmse", "bias", "coverage_90"]].isna().all()


@pytest.mark.parametrize("batch_size", [8, 4])
def test_only_the_points_without_a_factor_count_in_the_errors(batch_size):
    y, is_truncated = data(8).abs(), torch.arange(8) > 4
    batches = list(zip(y.split(batch_size), is_truncated.split(batch_size), strict=True))
    with pytest.warns(PAC2Warning, match="over only 5 of the 8 points"):
        score = scored(truncated, batches)
    np.testing.assert_allclose(score.errors["y"][:, 3], y[:5])


@pytest.mark.slow
def test_the_verdict_names_intervals_that_miss_and_its_advice_widens_them():
    y = torch.poisson(20 * dist.Gamma(2.0, 2.0).sample([600]))
    train, test = (y[:300],), (y[300:],)
    losses = ELBO | {"PAC2Bayes": PAC2Bayes()}
    result = compare(maker(poisson), train, test, losses=losses, progress=False)
    assert "intervals of PAC2Bayes cover only" in result.verdict
    assert "try PACmBayes()" in result.verdict
    losses["PACmBayes"] = PACmBayes()
    result = compare(maker(poisson), train, test, losses=losses, progress=False)
    assert result.best == "PACmBayes" and result.table["coverage_90"].iloc[0] > 0.75
