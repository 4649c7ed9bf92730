"""elbo_weight and robustness, against their formulas."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI
from pyro.optim import Adam

from harness import ENGINES, FORMULAS, LOSSES, PLAIN_PACM, Draws, K, compiled_steps, gradients
from pyro_pac2m import AutoEnsemble, PAC2Bayes, PAC2Warning, PACmBayes, fit
from pyro_pac2m.engines.compiling import kernel
from zoo import ZOO, N, data, location, location_guide, standard

SCALES = [0.0, 1.0, 2.0, 0.5, 1.0, 3.0]


def blend(log_lik):
    return 0.8 * log_lik.exp().mean().log() + 0.2 * log_lik.mean()


def weighted(y):
    mu, scale = standard("mu"), torch.tensor(SCALES)
    with pyro.plate("data", N), poutine.mask(mask=scale > 0), poutine.scale(scale=scale.clamp(0.1)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def expected(formula, log_lik, kl, weights, robustness):
    robust = weights * log_lik.detach().exp().mean(0) ** robustness
    return (
        kl.mean()
        - robust @ torch.stack(list(map(formula, log_lik.T))) * weights.sum() / robust.sum()
    )


@pytest.mark.parametrize("vectorize", ENGINES.values(), ids=ENGINES)
@pytest.mark.parametrize(
    ("make", "formula", "options"),
    [
        (PLAIN_PACM, blend, {"elbo_weight": 0.2}),
        (PLAIN_PACM, blend, {"elbo_weight": 0.2, "robustness": 0.4}),
        (PLAIN_PACM, torch.mean, {"elbo_weight": 1}),
        (PAC2Bayes, FORMULAS[PAC2Bayes], {"robustness": 1}),
    ],
)
def test_value_and_gradient_follow_the_formula(vectorize, make, formula, options):
    loss = make(K, vectorize_particles=vectorize, **options)
    draws = Draws(loss, weighted, location_guide, 2 * data())
    mus = torch.stack([guide.nodes["mu"]["value"] for _, guide in draws.traces()])
    log_q = dist.Normal(pyro.param("loc"), pyro.param("scale")).log_prob(mus)
    log_lik = dist.Normal(mus[:, None], 1.0).log_prob(2 * data())
    kl = log_q - dist.Normal(0.0, 1.0).log_prob(mus)
    draws.assert_matches(expected(formula, log_lik, kl, torch.tensor(SCALES), loss.robustness))
    terms = loss.terms
    torch.testing.assert_close(
        terms.kl - terms.expected_log_likelihood - terms.correction, draws.loss
    )


def test_with_an_ensemble():
    guide = AutoEnsemble(location, 3)
    got = PACmBayes(elbo_weight=0.2, robustness=0.5, mean_weight=0).differentiable_loss(
        location, guide, data()
    )
    mus = guide.members.mu
    log_lik, kl = dist.Normal(mus[:, None], 1.0).log_prob(data()), -dist.Normal(0, 1).log_prob(mus)
    want = expected(blend, log_lik, kl, torch.ones(N), 0.5)
    torch.testing.assert_close((got, gradients(got)), (want, gradients(want)))


def test_a_discrete_guides_score_term_is_weighted_like_its_points():
    """Beyond Trace_ELBO's, a draw's reward is (factor - 1) times its own share of the mean."""
    y, logits = data(), pyro.param("logits", torch.zeros(N))

    def model():
        with pyro.plate("data", N):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Bernoulli(0.5)), 1.0), obs=y)

    def guide():
        with pyro.plate("data", N):
            pyro.sample("z", dist.Bernoulli(logits=pyro.param("logits")))

    draws = Draws(PAC2Bayes(K, variance_weight=0, robustness=0.5), model, guide)
    z = torch.stack([trace.nodes["z"]["value"] for _, trace in draws.traces()])
    log_q = dist.Bernoulli(logits=logits).log_prob(z)
    log_lik = dist.Normal(z, 1.0).log_prob(y) - math.log(2) - log_q
    factors = log_lik.detach().exp().mean(0).sqrt()
    extra = factors / factors.mean() - 1
    share = (log_lik - (log_lik.sum(0) - log_lik) / (K - 1)).detach() / K
    score = (extra * share * log_q).sum()
    draws.assert_matches(draws.elbo() - extra @ log_lik.mean(0) - (score - score.detach()))


@pytest.mark.parametrize("name", ["minibatch", "subsampled_bernoulli"])
@pytest.mark.parametrize("option", [{"compile": True}, {"particle_chunk": 2}])
def test_annealed_when_compiled_or_chunked(name, option, monkeypatch):
    monkeypatch.setattr(kernel, "compile_graph", lambda graph, *_: graph)
    case, losses = ZOO[name](), [PACmBayes(5, mean_weight=0), PLAIN_PACM(5, **option)]
    for step in range(1, 5):
        results = []
        for loss in losses:
            loss.elbo_weight, loss.robustness = step / 5, step / 10
            pyro.set_rng_seed(step)
            value = loss.differentiable_loss(case.model, case.guide, *case.args)
            results.append((value, gradients(value)))
        torch.testing.assert_close(*results)
    assert compiled_steps(losses[1]) == 3 * ("compile" in option)


def test_robust_weights_are_free_of_the_datas_units():
    def in_units(y, unit):
        mu = standard("mu")
        with pyro.plate("data", N):
            pyro.sample("y", dist.Normal(unit * mu, unit), obs=unit * y)

    results = []
    for unit in (1.0, 1e6):
        pyro.set_rng_seed(0)
        loss = PACmBayes(robustness=0.5, mean_weight=0).differentiable_loss(
            in_units, location_guide, data(), unit
        )
        results.append(gradients(loss))
    torch.testing.assert_close(*results)


IS_SEEN = torch.tensor([True, False, True, True, False, False])


def censored_by_masks(time, rate):
    with pyro.plate("data", N):
        pyro.sample("time", dist.Exponential(rate).mask(IS_SEEN), obs=time)
        with poutine.mask(mask=~IS_SEEN):
            pyro.factor("survived", -rate * time)


def censored_in_two_plates(time, rate):
    with pyro.plate("seen", 3):
        pyro.sample("time", dist.Exponential(rate), obs=time[[0, 2, 3]])
    with pyro.plate("censored", 3):
        pyro.factor("survived", -rate * time[[1, 4, 5]])


def censored_in_a_loop(time, rate):
    for row, is_seen in zip(pyro.plate("data", N), IS_SEEN.tolist(), strict=True):
        if is_seen:
            pyro.sample(f"time_{row}", dist.Exponential(rate), obs=time[row])
        else:
            pyro.factor(f"survived_{row}", -rate * time[row])


def censored_by_masks_in_a_loop(time, rate):
    for row in pyro.plate("data", N):
        pyro.sample(f"time_{row}", dist.Exponential(rate).mask(IS_SEEN[row]), obs=time[row])
        with poutine.mask(mask=~IS_SEEN[row]):
            pyro.factor(f"survived_{row}", -rate * time[row])


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    "observe",
    [censored_by_masks, censored_in_two_plates, censored_in_a_loop, censored_by_masks_in_a_loop],
)
def test_densities_and_probabilities_are_weighed_apart(observe, compiles, monkeypatch):
    monkeypatch.setattr(kernel, "compile_graph", lambda graph, *_: graph)

    def model(time, unit):
        observe(unit * time, standard("mu").exp() / unit)

    time, guide = data().abs(), AutoEnsemble(model, 3)
    loss = PACmBayes(elbo_weight=0.2, robustness=0.5, compile=compiles, mean_weight=0)
    for unit in map(torch.tensor, (1.0, 1e3, 1e7)):
        got = loss.differentiable_loss(model, guide, time, unit)
        mus = guide.members.mu
        log_lik = IS_SEEN * mus[:, None] - mus[:, None].exp() * time
        halves = (log_lik[:, kind] for kind in (IS_SEEN, ~IS_SEEN))
        kl = -dist.Normal(0, 1).log_prob(mus) / 2
        want = sum(expected(blend, half, kl, torch.ones(3), 0.5) for half in halves)
        torch.testing.assert_close(gradients(got), gradients(want))
    assert bool(compiled_steps(loss)) == compiles


@pytest.mark.parametrize("make", LOSSES)
def test_robustness_ignores_outliers_and_impossible_points(make):
    y = torch.cat([data(50) - data(50).mean(), torch.tensor([60.0, 1e200])])
    options = {"num_steps": 100, "lr": 0.1, "final_lr": 0.01, "progress": False}
    result = fit(location, location_guide, (y,), loss=make(robustness=0.03), **options)
    assert abs(pyro.param("loc")) < 0.15 and result.history["loss"].abs().max() < 1e3


def test_it_warns_once_when_a_few_points_take_all_the_weight():
    def images(y):
        mu = standard("mu")
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(mu, 1.0).expand([500]).to_event(1), obs=y)

    y, loss = (
        data(40, 500) * torch.linspace(0.1, 3, 40)[:, None],
        PACmBayes(robustness=0.1, mean_weight=0),
    )
    with pytest.warns(PAC2Warning, match=r"weight on about \d\.\d of these 40 points") as caught:
        for _ in range(3):
            loss.loss(images, location_guide, y)
    assert len(caught) == 1
    PACmBayes(robustness=0.1 / 500, mean_weight=0).loss(images, location_guide, y)


@pytest.mark.parametrize("name", ["elbo_weight", "robustness"])
@pytest.mark.parametrize("value", [-0.1, 1.5, math.nan, "much", None])
def test_a_value_out_of_range_is_refused_and_changes_nothing(name, value):
    with pytest.raises(ValueError, match=name):
        PACmBayes(**{name: value})
    loss = PACmBayes(**{name: 0.5})
    with pytest.raises(ValueError, match=name):
        setattr(loss, name, value)
    assert getattr(loss, name) == 0.5


@pytest.mark.slow
def test_it_warns_once_when_an_ensemble_collapses_and_the_cure_works():
    def model(y):
        mu, sigma = standard("mu"), standard("log_sigma").exp()
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(mu, sigma), obs=y)

    def gain(loss):
        pyro.clear_param_store()
        svi = SVI(model, AutoEnsemble(model, 2), Adam({"lr": 0.05}), loss)
        for _ in range(256):
            svi.step(y)
        return (loss.terms.log_predictive - loss.terms.expected_log_likelihood) / len(y)

    y = torch.arange(40) % 2 + 0.2 * data(40)
    with pytest.warns(PAC2Warning, match=r"collapsed.*PACmBayes\(mean_weight=0\)") as seen:
        assert gain(PAC2Bayes()) < 0.002
    assert len(seen) == 1 and gain(PACmBayes(mean_weight=0)) > 1
