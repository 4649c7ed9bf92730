"""Trace_ELBO's surface, the formula, minibatches, and bad input."""

import copy
import inspect
import math
import pickle
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import ELBO, SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.optim import Adam

from harness import (
    ENGINES,
    FORMULAS,
    LOSSES,
    PLAIN_PACM,
    Draws,
    assert_unchanged,
    expected_loss,
    gradients,
    paper_formula,
    snapshot,
)
from pyro_pac2m import PAC2Bayes, PACmBayes
from zoo import N, Network, data, location, location_guide, regression, standard

engines = pytest.mark.parametrize("vectorize", ENGINES.values(), ids=ENGINES)
losses = pytest.mark.parametrize("make", LOSSES)


def location_terms(draws, y):
    mus = torch.stack([guide.nodes["mu"]["value"] for _, guide in draws.traces()])
    log_q = dist.Normal(pyro.param("loc"), pyro.param("scale")).log_prob(mus)
    return dist.Normal(mus[:, None], 1.0).log_prob(y), log_q - dist.Normal(0.0, 1.0).log_prob(mus)


@engines
@pytest.mark.parametrize("count", [2, 3, N, 16])
@pytest.mark.parametrize(
    ("make", "formula"),
    [
        *FORMULAS.items(),
        (partial(PAC2Bayes, tight=False), partial(paper_formula, tight=False)),
        (partial(PAC2Bayes, log_max=-0.5), partial(paper_formula, log_max=-0.5)),
        (partial(PAC2Bayes, variance_weight=3), lambda x: 3 * paper_formula(x) - 2 * x.mean()),
    ],
)
def test_value_and_gradient_follow_the_formula(vectorize, count, make, formula):
    loss = make(count, vectorize_particles=vectorize, kl_weight=0.3)
    draws = Draws(loss, location, location_guide, data())
    log_lik, kl = location_terms(draws, data())
    draws.assert_matches(expected_loss(formula, log_lik, 1.0, 0.3 * kl))
    terms = loss.terms
    assert not any(term.requires_grad for term in terms)
    torch.testing.assert_close(terms.expected_log_likelihood, log_lik.mean(0).sum())
    torch.testing.assert_close(terms.kl, kl.mean())
    torch.testing.assert_close(terms.log_predictive, log_lik.exp().mean(0).log().sum())
    total = 0.3 * terms.kl - terms.expected_log_likelihood - terms.correction
    torch.testing.assert_close(total, draws.loss)


@losses
def test_constructor_takes_elbos_arguments_in_order(make):
    ours, theirs = (list(inspect.signature(cls).parameters) for cls in (make, ELBO))
    assert ours[: len(theirs)] == theirs
    loss = make(3, 1, None, True, False, True, {}, True, -0.5)
    assert isinstance(loss, ELBO) and loss.retain_graph and loss.tail_adaptive_beta == -0.5
    assert loss.terms is None
    assert loss.explain(location, location_guide, data()).engine == "plate"
    with pytest.warns(DeprecationWarning):
        assert make(max_iarange_nesting=2).max_plate_nesting == 2


@losses
@engines
def test_all_entry_points_agree_under_one_seed(make, vectorize):
    def seeded(method):
        pyro.set_rng_seed(1)
        return getattr(make(vectorize_particles=vectorize), method)(
            location, location_guide, data()
        )

    value, tensor = seeded("loss"), seeded("differentiable_loss")
    assert isinstance(value, float) and value == tensor.item() == seeded("loss_and_grads")
    stored = [p.grad[None] for _, p in sorted(pyro.get_param_store().named_parameters())]
    torch.testing.assert_close(torch.cat(stored), gradients(tensor))


@losses
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_svi_trains_with_keyword_arguments(make, dtype):
    torch.set_default_dtype(dtype)
    x = torch.randn(200, 2)
    y = x @ torch.tensor([1.0, -2.0]) + 0.5 * torch.randn(200)
    guide, loss = AutoNormal(regression), make(8)
    svi = SVI(regression, guide, Adam({"lr": 0.05}), loss=loss)
    before = svi.evaluate_loss(x, y=y)
    for _ in range(150):
        svi.step(x, y=y)
    assert svi.evaluate_loss(x, y=y) < before and loss.terms.kl.dtype == dtype
    assert guide.median()["weight"].tolist() == pytest.approx([1.0, -2.0], abs=0.2)


@losses
@pytest.mark.parametrize("local_params", [False, True])
def test_elbo_module_trains_with_a_torch_optimiser(make, local_params):
    with pyro.settings.context(module_local_params=local_params):
        model, args = Network(), (data(N, 2), data())
        loss = make(4)
        module = loss(model, AutoNormal(model))
        module(*args)
        assert loss.explain(module.model, module.guide, *args).engine == "vmap"
        start = [p.detach().clone() for p in module.parameters()]
        optimiser = torch.optim.SGD(module.parameters(), lr=0.01)
        module(*args).backward()
        optimiser.step()
        assert not any(map(torch.equal, start, module.parameters()))
        draws = Draws(PAC2Bayes(4, variance_weight=0), module.model, module.guide, *args)
        draws.assert_matches(draws.elbo())


def test_a_model_may_have_arguments_named_model_and_guide():
    def model(y, model, guide):
        location(y)

    assert math.isfinite(PAC2Bayes().loss(model, location_guide, data(), model=1, guide=2))


def test_second_derivatives_are_right():
    draws = Draws(PACmBayes(3, mean_weight=0), location, location_guide, data())
    log_lik, kl = location_terms(draws, data())
    want = expected_loss(FORMULAS[PLAIN_PACM], log_lik, 1.0, kl)
    curvatures = [
        gradients(torch.autograd.grad(loss, draws.params[0], create_graph=True)[0])
        for loss in (draws.loss, want)
    ]
    torch.testing.assert_close(*curvatures)


def test_weights_can_be_annealed():
    loss = PAC2Bayes(variance_weight=0)
    for kl_weight, variance_weight in [(0.0, 0.0), (0.5, 1.0), (torch.tensor(2.0), 0.25)]:
        loss.kl_weight, loss.variance_weight = kl_weight, variance_weight
        fresh = PAC2Bayes(kl_weight=float(kl_weight), variance_weight=variance_weight)
        values = []
        for each in (loss, fresh):
            pyro.set_rng_seed(0)
            values.append(each.loss(location, location_guide, data()))
        assert values[0] == values[1]


@pytest.mark.parametrize("loss", [PACmBayes(1, mean_weight=0), PAC2Bayes(1, variance_weight=0)])
def test_one_particle_is_the_elbo(loss):
    draws = Draws(loss, location, location_guide, data())
    draws.assert_matches(draws.elbo())


def test_a_used_loss_can_be_copied_and_pickled():
    loss = PAC2Bayes(kl_weight=0.5)
    loss.loss_and_grads(lambda y: location(y), location_guide, data())
    for clone in (copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))):
        assert clone.kl_weight == 0.5 and clone.terms.kl == loss.terms.kl


@losses
@engines
@pytest.mark.parametrize("spelling", ["subsample", "scale"])
def test_minibatches_average_to_the_full_loss(make, vectorize, spelling):
    y = data(7)

    def model(rows):
        mu = standard("mu")
        if spelling == "subsample":
            with pyro.plate("data", 7, subsample=rows):
                pyro.sample("y", dist.Normal(mu, 1.0), obs=y[rows])
        else:
            with pyro.plate("data", len(rows)), poutine.scale(scale=7 / len(rows)):
                pyro.sample("y", dist.Normal(mu, 1.0), obs=y[rows])

    loss = make(3, vectorize_particles=vectorize)

    def at(rows):
        pyro.set_rng_seed(0)
        return loss.differentiable_loss(model, location_guide, rows)

    full = at(torch.arange(7))
    average = sum(at(rows) * len(rows) / 7 for rows in torch.arange(7).split(3))
    torch.testing.assert_close((average, gradients(average)), (full, gradients(full)))


@losses
@engines
def test_all_particles_share_pyros_minibatch(make, vectorize):
    y, seen = data(100), []

    def model():
        mu = standard("mu")
        with pyro.plate("data", 100, subsample_size=3) as rows:
            seen.append(rows)
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y[rows])

    loss = make(3, vectorize_particles=vectorize)
    draws = Draws(loss, model, location_guide)
    rows = seen[-1]
    log_lik, kl = location_terms(draws, y[rows])
    draws.assert_matches(expected_loss(FORMULAS[make], log_lik, 100 / 3, kl))
    batches = set()
    for _ in range(5):
        loss.loss(model, location_guide)
        batches.add(tuple(seen[-1].tolist()))
    assert len(batches) == 5


@losses
@engines
def test_huge_log_likelihoods_give_finite_gradients(make, vectorize, float32):
    loss = make(vectorize_particles=vectorize)
    value = loss.differentiable_loss(location, location_guide, torch.tensor([14142.0, 0.0]))
    assert 9e7 < value < 1.1e8 and gradients(value).isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_particles": 1}, "num_particles=1.*variance_weight=0"),
        ({"num_particles": 0}, "num_particles"),
        ({"num_particles": 10**9}, "num_particles must be at most 1,000,000"),
        ({"num_particles": 2.5}, "num_particles"),
        ({"kl_weight": -1}, "kl_weight must be zero or more"),
        ({"variance_weight": -1}, "variance_weight"),
        ({"variance_weight": math.nan}, "variance_weight"),
        ({"log_max": math.inf}, "log_max"),
        ({"particle_chunk": 0}, "particle_chunk"),
        ({"vectorize_particles": "vmap"}, "vectorize_particles"),
        ({"data_plates": []}, "data_plates"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        PAC2Bayes(**arguments)


def test_a_refused_weight_leaves_the_old_one():
    loss = PAC2Bayes(1, variance_weight=0)
    for name, value in [("kl_weight", -1), ("variance_weight", 1)]:
        with pytest.raises(ValueError, match=name):
            setattr(loss, name, value)
    assert (loss.kl_weight, loss.variance_weight) == (1, 0)


def assert_step_fails(loss, model, match, *args):
    location_guide()
    before = snapshot()
    with pytest.raises(ValueError, match=match):
        SVI(model, location_guide, Adam({}), loss).step(*args)
    assert_unchanged(before)


@engines
def test_a_likelihood_above_log_max_is_an_error(vectorize):
    loss = PAC2Bayes(log_max=-2.0, vectorize_particles=vectorize)
    assert_step_fails(loss, location, "site 'y'.*above log_max=-2", data())


INDEX_DRAWS = {
    "randint": lambda: torch.randint(50, (5,)),
    "randperm": lambda: torch.randperm(50)[:5],
    "rand": lambda: torch.rand(50).argsort()[:5],
    "numpy": lambda: torch.from_numpy(np.random.choice(50, 5)),
    "generator": lambda rng=np.random.default_rng(0): torch.from_numpy(rng.choice(50, 5)),  # noqa: B008
}


@pytest.mark.parametrize("vectorize", [None, False])
@pytest.mark.parametrize("draw", INDEX_DRAWS)
@pytest.mark.parametrize("spelling", ["obs", "subsample", "mask", "loop"])
@pytest.mark.sweep
def test_a_model_that_draws_its_own_batch_is_an_error(vectorize, draw, spelling):
    y = data(50)

    def model():
        likelihood, rows = dist.Normal(standard("mu"), 1.0), INDEX_DRAWS[draw]()
        if spelling == "loop":
            for i in set(rows.tolist()):
                pyro.sample(f"y_{i}", likelihood, obs=y[i])
        elif spelling == "mask":
            with pyro.plate("data", 50), poutine.mask(mask=(torch.arange(50) == rows[0])):
                pyro.sample("y", likelihood, obs=y)
        else:
            with (
                pyro.plate("data", 50, subsample=rows)
                if spelling == "subsample"
                else pyro.plate("data", 5)
            ):
                pyro.sample("y", likelihood, obs=y[rows])

    loss = PAC2Bayes(vectorize_particles=vectorize)
    assert_step_fails(loss, model, "different data at (site 'y|plate 'data').*subsample_size")


@engines
def test_a_plate_may_take_its_length_from_the_predictions(vectorize):
    def model(stand_in, rows, x=data(), y=data() + 1):  # noqa: B008
        mu, at = standard("mu"), rows()
        with pyro.plate("effects", len(x)):
            mean = mu * x[at] + standard("effect")
        with pyro.plate("data", 50, subsample=stand_in(mean.movedim(-1, 0))):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y[at])

    guide, values, count = AutoNormal(model), [], len(data())
    guide(lambda mean: mean, lambda: ...)
    for stand_in in (lambda mean: mean, lambda mean: torch.arange(count)):
        pyro.set_rng_seed(0)
        values.append(
            PAC2Bayes(4, vectorize_particles=vectorize).loss(model, guide, stand_in, lambda: ...)
        )
    assert values[0] == pytest.approx(values[1])
    with pytest.raises(ValueError, match="^The particles saw different data at site 'y', but"):
        PAC2Bayes().loss(model, guide, lambda mean: mean, lambda: torch.randperm(count))
    with pytest.raises(ValueError, match="^The particles saw different data at plate 'data', but"):
        PAC2Bayes().loss(model, guide, lambda mean: torch.randperm(count), lambda: ...)


@pytest.mark.parametrize("draw", ["randint", "randperm", "numpy", "generator"])
def test_a_factor_on_its_own_batch_is_an_error(draw):
    def model(y):
        mu = standard("mu")
        with pyro.plate("data", 5):
            pyro.factor("fit", -((y[INDEX_DRAWS[draw]()] - mu) ** 2))

    assert_step_fails(PAC2Bayes(), model, "different data at site 'fit'", data(50))


@losses
@engines
def test_a_nan_loss_warns_and_names_the_site(make, vectorize):
    with pyro.validation_enabled(False), pytest.warns(UserWarning, match="NaN: loss.*'y'"):
        loss = make(vectorize_particles=vectorize)
        assert math.isnan(loss.loss(location, location_guide, torch.tensor([1.0, math.nan])))


@engines
def test_invalid_data_later_on_gets_pyros_own_error(vectorize):
    loss, bad = PAC2Bayes(vectorize_particles=vectorize), data().fill_(math.nan)
    loss.loss(location, location_guide, data())
    for each in (Trace_ELBO(), loss):
        assert_step_fails(each, location, "(?s)log_prob at site 'y'.*support", bad)


@losses
@engines
def test_a_point_that_no_particle_allows_leaves_the_others_gradient(make, vectorize):
    def model(y):
        mu = standard("mu")
        with pyro.plate("data", len(y)):
            pyro.factor("y", torch.where(y < 99, -((y - mu) ** 2), -math.inf))

    results = []
    for y in (torch.tensor([0.0, 1.0]), torch.tensor([0.0, 1.0, 100.0])):
        pyro.set_rng_seed(0)
        value = make(vectorize_particles=vectorize).differentiable_loss(model, location_guide, y)
        results.append(gradients(value))
    assert value == math.inf
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.bool, torch.long])
@pytest.mark.parametrize(
    "family", [lambda f: dist.Bernoulli(logits=f), lambda f: dist.Normal(f, 1)]
)
def test_a_target_that_is_no_float_gives_the_loss_of_floats(dtype, family):
    def model(y):
        likelihood = family(standard("mu"))
        with pyro.plate("data", N):
            pyro.sample("y", likelihood, obs=y)

    values = []
    for y in ((data() > 0).to(dtype), (data() > 0).double()):
        pyro.set_rng_seed(0)
        values.append(PAC2Bayes().loss(model, location_guide, y))
    assert values[0] == pytest.approx(values[1])
