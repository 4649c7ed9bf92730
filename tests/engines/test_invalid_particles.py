"""A particle at which the model is invalid is left out, and the guide is pushed back."""

import math
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO, autoguide
from pyro.optim import Adam

from harness import ENGINES, FORMULAS, LOSSES, ROUTES, compiled_steps, expected_loss, gradients
from pyro_pac2m import AutoEnsemble, AutoMixture, PAC2Bayes, PACmBayes, PointwiseLoss, evaluate
from pyro_pac2m.bounds import Bound
from pyro_pac2m.engines import choice
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.engines.compiling import kernel
from pyro_pac2m.engines.push import COST_PER_GAIN, LEAST_GAIN
from pyro_pac2m.engines.runner import RunnerCache
from pyro_pac2m.engines.sifting import OnInvalid
from pyro_pac2m.objective import objective as steps
from pyro_pac2m.objective.objective import Objective
from pyro_pac2m.points.call import Call

K = 8
Y = torch.tensor([0.0, 1.0, 3.0, 0.0, 2.0], dtype=torch.float64)


@pytest.fixture(autouse=True)
def graph_only(monkeypatch):
    monkeypatch.setattr(kernel, "compile_graph", lambda graph, *_: graph)


def gain():
    """A parameter of the model, which all particles share and so a NaN of one would spoil."""
    return pyro.param("gain", torch.tensor(1.5))


def by_factorisation(a):
    root = torch.linalg.cholesky((gain() * a)[..., None, None])[..., 0, 0]
    return dist.Poisson(root)


#: Likelihoods that are invalid where ``a`` is negative, each in a way of its own.
LIKELIHOODS = {
    "argument": lambda a: dist.Poisson(gain() * a),
    "root": lambda a: dist.Normal(0.0, (gain() * a).sqrt()),
    "support": lambda a: dist.Uniform(-9.0, 3 + gain() * a.tanh()),
    "factorisation": by_factorisation,
    "unvalidated": lambda a: dist.Normal((gain() * a).log(), 1.0, validate_args=False),
}


def model_with(likelihood):
    def model():
        fn = likelihood(pyro.sample("a", dist.Normal(1.0, 2.0)))
        with pyro.plate("rows", len(Y)):
            pyro.sample("y", fn, obs=Y)

    return model


def guide():
    loc = pyro.param("loc", torch.tensor(1.0))
    pyro.sample("a", dist.Normal(loc, pyro.param("scale", torch.tensor(1.0))))


def drawn_at(seed, options, count=K):
    """The particles of that seed, read from a model that is valid everywhere."""

    def showing():
        a = pyro.sample("a", dist.Normal(1.0, 2.0))
        with pyro.plate("rows", 2):
            pyro.factor("y", a)

    loss = PointwiseLoss(count, bound=Bound(), **options | {"compile": False})
    pyro.set_rng_seed(seed)
    loss.loss(showing, guide)
    return loss.stepper.summands.log_lik[:, 0]


def by_hand(make, likelihood, drawn):
    loc, scale = pyro.param("loc"), pyro.param("scale")
    q, is_valid = dist.Normal(loc, scale), drawn > 0
    valid = loc + scale * ((drawn[is_valid] - loc) / scale).detach()
    log_lik = likelihood(valid[:, None]).log_prob(Y)
    kl = q.log_prob(valid) - dist.Normal(1.0, 2.0).log_prob(valid)
    gained = (log_lik.exp().mean(0).log() - log_lik).sum(1).median().abs().detach()
    push = (
        COST_PER_GAIN
        * (gained + LEAST_GAIN * len(Y))
        * q.log_prob(drawn[~is_valid]).sum()
        / len(drawn)
    )
    return expected_loss(FORMULAS[make], log_lik, 1.0, kl) + (push - push.detach())


@pytest.mark.sweep
@pytest.mark.parametrize("make", LOSSES)
@pytest.mark.parametrize("way", LIKELIHOODS)
@pytest.mark.parametrize("route", ROUTES)
def test_each_step_is_the_bound_of_the_valid_particles_with_the_push(route, way, make, caplog):
    model, loss, counts = model_with(LIKELIHOODS[way]), make(K, **ROUTES[route]), []
    for seed in range(12 if route == "compiled" else 5):
        drawn = drawn_at(seed, ROUTES[route])
        pyro.set_rng_seed(seed)
        got, want = loss.differentiable_loss(model, guide), by_hand(make, LIKELIHOODS[way], drawn)
        torch.testing.assert_close((got, gradients(got)), (want, gradients(want)))
        counts.append(int((drawn < 0).sum()))
    assert max(counts) > 0 and not caplog.records
    assert loss.explain(model, guide).engine == route.replace("compiled", "vmap").split()[0]
    assert (compiled_steps(loss) > 0) == (route == "compiled")


@pytest.mark.parametrize("route", ROUTES)
def test_stratified_particles_are_left_out_as_on_any_other_route(route):
    model, losses = model_with(LIKELIHOODS["root"]), [PACmBayes(K, **ROUTES[route]), PACmBayes(K)]
    for seed in range(3):  # one stratum lies wholly outside
        results = []
        for loss in losses:
            pyro.set_rng_seed(seed)
            value = loss.differentiable_loss(model, guide)
            results.append((value, gradients(value)))
            assert len(loss.stepper.summands.log_lik) in (K - 2, K - 1)
        torch.testing.assert_close(*results)


def test_an_invalid_particle_is_no_reason_to_check_the_engine_again(monkeypatch):
    model, loss = model_with(LIKELIHOODS["argument"]), PAC2Bayes(K)
    loss.loss(model, guide)
    monkeypatch.setattr(choice, "choose_engine", lambda *_: pytest.fail("it was checked again"))
    call = Call(model, guide, (), {})
    estimates = [loss.stepper.estimate(call) for _ in range(10)]
    assert sum(estimate.num_invalid > 0 for estimate in estimates) > 3
    assert all(len(e.summands.log_lik) + e.num_invalid == K for e in estimates)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_plain_elbo_raises_on_just_those_steps_and_keeps_its_engine(engine, caplog):
    options = ROUTES[engine]
    model, loss = model_with(LIKELIHOODS["argument"]), PAC2Bayes(4, variance_weight=0, **options)
    raised = 0
    for seed in range(12):
        is_valid = (drawn_at(seed, options, 4) > 0).all()
        pyro.set_rng_seed(seed)
        if is_valid:
            last = loss.stepper.estimate(Call(model, guide, (), {}))
        else:
            raised += 1
            with pytest.raises(ValueError, match="Expected parameter rate"):
                loss.loss(model, guide)
    assert raised > 3 and last.particles.choice.engine.name == engine and not caplog.records


@pytest.mark.parametrize("route", ROUTES)
def test_a_model_that_is_invalid_nearly_everywhere_raises_its_own_error(route, caplog):
    model, loss = model_with(LIKELIHOODS["argument"]), PAC2Bayes(**ROUTES[route])
    for loc in (-4.0, 6.0, -4.0, 6.0):
        pyro.get_param_store()["loc"] = torch.tensor(loc)
        if loc > 0:
            assert math.isfinite(loss.loss_and_grads(model, guide))
            continue
        with pytest.raises(ValueError, match="Expected parameter rate .* of distribution Poisson"):
            loss.loss_and_grads(model, guide)
        assert pyro.param("loc").unconstrained().grad is None
    assert not caplog.records


def test_two_particles_are_drawn_again_until_both_are_valid():
    model, loss = model_with(LIKELIHOODS["argument"]), PAC2Bayes(2)
    call = Call(model, guide, (), {})
    estimates = [loss.stepper.estimate(call) for _ in range(20)]
    assert any(estimate.num_invalid for estimate in estimates)
    assert all(e.particles.count == 2 and e.loss.isfinite() for e in estimates)


def test_an_error_of_the_users_own_is_raised():
    def likelihood(a):
        if a < 0:
            raise ValueError("my own")
        return dist.Poisson(a)

    with pytest.raises(ValueError, match="my own"):
        PAC2Bayes(64).loss(model_with(likelihood), guide)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_search_learns_which_particles_are_invalid_and_gets_no_error(engine):
    # With y = 0, a negative rate would have a finite log-prob.
    def model():
        rate = pyro.sample("a", dist.Normal(1.0, 2.0))
        with pyro.plate("rows", 2):
            pyro.sample("y", dist.Poisson(rate), obs=torch.zeros(2))

    call, settings = (
        Call(model, guide, (), {}),
        Settings(K, ENGINES[engine], on_invalid=OnInvalid.MARK),
    )
    runner, counts = RunnerCache().get(call, settings), []
    for seed, loc in enumerate([-9.0, 0.0, 9.0, -9.0, 0.3]):
        pyro.get_param_store()["loc"] = torch.tensor(loc)
        negative = (drawn_at(seed, ROUTES[engine]) < 0).nonzero().flatten().tolist()
        pyro.set_rng_seed(seed)
        estimate = Objective(Bound()).estimate(runner.run(call))
        assert list(estimate.particles.invalid) == negative
        assert estimate.loss.isfinite() == (len(negative) < K)
        counts.append(estimate.num_invalid)
    assert counts[0] == K and 0 < counts[1] < K and counts[2] == 0
    assert estimate.particles.choice.engine.name == engine


def two_latents():
    a, other = (pyro.sample(name, dist.Normal(0.0, 5.0)) for name in ("a", "other"))
    with pyro.plate("rows", len(Y)):
        pyro.sample("y", dist.Poisson(a + 0 * other), obs=Y)


NEAR_THE_EDGE = {"init_loc_fn": lambda site: torch.tensor(0.1)}
GUIDES = {
    name: partial(getattr(autoguide, name), **NEAR_THE_EDGE)
    for name in [
        "AutoNormal",
        "AutoMultivariateNormal",
        "AutoLowRankMultivariateNormal",
        "AutoNormalMessenger",
        "AutoStructured",
        "AutoGaussian",
    ]
} | {"AutoMixture": partial(AutoMixture, **NEAR_THE_EDGE)}


def share_invalid(guide, count=300):
    with torch.no_grad(), pyro.validation_enabled(False):
        return sum(bool(guide()["a"] < 0) for _ in range(count)) / count


@pytest.mark.parametrize("name", GUIDES)
def test_the_push_alone_moves_each_kind_of_guide_inside(name):
    guide = GUIDES[name](two_latents)
    with pyro.validation_enabled(False):
        guide()
    before = share_invalid(guide, 100)
    flat = PointwiseLoss(bound=lambda log_lik: 0 * log_lik.mean(0), kl_weight=0)
    svi = SVI(two_latents, guide, Adam({"lr": 0.02}), flat)
    for _ in range(20):
        svi.step()
    assert before > 0.08 and share_invalid(guide, 100) < 0.03


def test_an_invalid_member_of_an_ensemble_is_pulled_back_to_the_others():
    guide = AutoEnsemble(two_latents, 3, **NEAR_THE_EDGE)
    guide()
    guide.members.a = torch.tensor([1.0, -0.2, 2.0])
    svi = SVI(two_latents, guide, Adam({"lr": 0.05}), PACmBayes())
    for _ in range(10):
        svi.step()
    assert (guide.members.a > 0).all()


def test_the_mean_push_is_the_gradient_of_the_invalid_mass(monkeypatch):
    monkeypatch.setattr(steps, "cost_of_invalid", lambda points: 1.0)
    flat = PointwiseLoss(64, bound=lambda log_lik: 0 * log_lik.mean(0), kl_weight=0)
    model = model_with(dist.Poisson)
    found = torch.stack([gradients(flat.differentiable_loss(model, guide)) for _ in range(30)])
    mass = dist.Normal(pyro.param("loc"), pyro.param("scale")).cdf(torch.zeros(()))
    errors = found.mean(0) - gradients(mass)
    assert (errors.abs() < 3 * found.std(0) / len(found) ** 0.5).all()


@pytest.mark.parametrize("engine", ["vmap", "loop"])
def test_the_valid_particles_keep_their_minibatch_and_their_local_latents(engine):
    def model(sign):
        a = pyro.sample("a", dist.Normal(1.0, 2.0))
        with pyro.plate("rows", len(Y), subsample_size=3) as rows:
            noise = pyro.sample("noise", dist.Gamma(2.0, 2.0))
            pyro.sample("y", dist.Poisson(sign(a) * noise), obs=Y[rows])

    def local_guide(sign):
        guide()
        with pyro.plate("rows", len(Y), subsample_size=3) as rows:
            pyro.sample("noise", dist.Gamma(pyro.param("shapes", 1 + Y)[rows], 2.0))

    found = []
    for sign in (torch.abs, torch.clone):
        loss, call = PAC2Bayes(16, **ROUTES[engine]), Call(model, local_guide, (sign,), {})
        pyro.set_rng_seed(1)
        found.append(loss.stepper.estimate(call))
    assert found[1].num_invalid and gradients(found[1].loss).isfinite().all()
    kept = list(found[1].particles.kept)
    torch.testing.assert_close(found[1].summands.log_lik, found[0].summands.log_lik[kept])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pyro_pac2m.PAC2Warning")
@pytest.mark.parametrize("make", [PAC2Bayes, PACmBayes])
def test_the_swap_trains_a_linear_rate_to_a_better_score_and_ends_inside(make, float32):
    def model(x, y=None):
        a, b = pyro.sample("a", dist.Normal(5.0, 5.0)), pyro.sample("b", dist.Normal(1.0, 5.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Poisson(a + b * x), obs=y)

    x = torch.rand(600)
    y, scores = dist.GammaPoisson(1.5, 1.5 / (4 + 6 * x)).sample(), []
    for loss in (Trace_ELBO(), make()):
        pyro.clear_param_store()
        guide = autoguide.AutoNormal(model, init_loc_fn=autoguide.init_to_mean)
        svi = SVI(model, guide, Adam({"lr": 0.02}), loss)
        for _ in range(2000):
            svi.step(x[:300], y[:300])
        scores.append(evaluate(model, guide, (x[300:], y[300:])).mlpd)
    with torch.no_grad(), pyro.plate("draws", 200_000, dim=-2):
        drawn = poutine.trace(guide).get_trace(x, y).nodes
    rates = drawn["a"]["value"] + drawn["b"]["value"] * torch.stack([x.min(), x.max()])
    assert scores[1] > scores[0] + 0.2 and (rates < 0).any(1).float().mean() < 0.001
