import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import init_to_feasible, init_to_value
from pyro.optim import Adam

from harness import ENGINES, FORMULAS, PLAIN_PACM, expected_loss, gradients, load_store
from pyro_pac2m import AutoEnsemble, PAC2Bayes, PACmBayes, evaluate, fit
from zoo import ZOO, N, data, location, regression, schools


def exact_second_order(log_lik):
    r = (log_lik - log_lik.max().detach() - 0.1).exp()
    mean = r.mean().detach()
    h = mean.log() / (1 - mean) ** 2 + 1 / (mean * (1 - mean))
    return log_lik.mean() + h * r.var(correction=0)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("members", [1, 3, 20])
@pytest.mark.parametrize(
    ("make", "formula"), [(PAC2Bayes, exact_second_order), (PLAIN_PACM, FORMULAS[PLAIN_PACM])]
)
def test_the_members_are_the_particles(engine, members, make, formula):
    guide, loss = AutoEnsemble(location, members), make(vectorize_particles=ENGINES[engine])
    got = loss.differentiable_loss(location, guide, data())
    mus = guide.members.mu
    log_lik = dist.Normal(mus[:, None], 1.0).log_prob(data())
    want = expected_loss(formula, log_lik, 1.0, -dist.Normal(0.0, 1.0).log_prob(mus))
    torch.testing.assert_close((got, gradients(got)), (want, gradients(want)))
    assert loss.explain(location, guide, data()).engine == (engine if members > 1 else "loop")


def constrained(y):
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    pyro.sample("correlation", dist.LKJCholesky(2))
    with pyro.plate("data", N):
        pyro.sample("y", dist.Normal(weights[..., 0], noise), obs=y)


@pytest.mark.parametrize("init", [{}, {"init_loc_fn": init_to_feasible}])
def test_members_start_apart_and_keep_their_constraints(init):
    guide = AutoEnsemble(constrained, 4, **init)
    guide(data())
    for name in ("weights", "noise", "correlation"):
        assert len(getattr(guide.members, name).unique(dim=0)) == 4
    fit(constrained, guide, (data(),), num_steps=5, progress=False)
    torch.testing.assert_close(guide.members.weights.sum(-1), torch.ones(4))
    assert (guide.members.noise > 0).all() and guide.median(data())["weights"].shape == (3,)


@pytest.mark.parametrize(("size", "spread"), [(0.02, 0.002), (1e-5, 1e-6), (0, 0.1), (50, 0.1)])
def test_members_stay_near_the_weights_that_they_start_at(size, spread):
    start = size * torch.randn(2000)

    def model():
        pyro.sample("w", dist.Normal(0.0, 1.0).expand([2000]).to_event(1))

    guide = AutoEnsemble(model, init_loc_fn=init_to_value(values={"w": start}))
    guide()
    assert (guide.members.w - start).std().item() == pytest.approx(spread, rel=0.1)


@pytest.mark.parametrize(
    "name", ["subsampled_groups", "pyro_sample_network", "loc_scale_latent", "matrix_factorisation"]
)
def test_it_takes_the_models_that_auto_delta_takes(name):
    case = ZOO[name]()
    guide, loss = AutoEnsemble(case.model, 3), PAC2Bayes()
    SVI(case.model, guide, Adam({}), loss).step(*case.args)
    explanation = loss.explain(case.model, guide, *case.args)
    assert (explanation.engine, explanation.num_particles) == ("vmap", 3)
    assert "local" not in set(explanation.sites["role"])


def test_under_trace_elbo_each_member_finds_the_mode():
    guide = AutoEnsemble(location, 3)
    fit(
        location,
        guide,
        (data(),),
        loss=Trace_ELBO(),
        num_steps=500,
        lr=0.05,
        final_lr=0.005,
        progress=False,
    )
    assert guide.members.mu.tolist() == pytest.approx([float(data().sum()) / (N + 1)] * 3, abs=0.01)


def test_pacm_fits_the_mixture():
    y = torch.cat([torch.full((30,), -5.0), torch.full((30,), 5.0)])
    guide = AutoEnsemble(location, 2, init_loc_fn=init_to_value(values={"mu": torch.tensor(0.0)}))
    fit(location, guide, (y,), loss=PACmBayes(mean_weight=0), num_steps=300, lr=0.1, progress=False)
    assert sorted(guide.members.mu.tolist()) == pytest.approx(
        [-5 * 30 / 30.5, 5 * 30 / 30.5], abs=0.02
    )


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_draws_whole_members_uniformly(parallel):
    guide = AutoEnsemble(schools, 3)
    guide(data())
    draws = Predictive(schools, guide=guide, num_samples=300, parallel=parallel)(data())
    picked = (draws["tau"].reshape(-1, 1) == guide.members.tau).long().argmax(1)
    assert picked.bincount().tolist() == pytest.approx([100] * 3, abs=30)
    torch.testing.assert_close(draws["theta"].reshape(-1, N), guide.members.theta[picked])


def test_evaluate_averages_over_the_members_exactly():
    guide = AutoEnsemble(location, 3)
    result = evaluate(location, guide, (data(),), num_samples=50)
    exact = dist.Normal(guide.members.mu[:, None], 1.0).log_prob(data()).exp().mean(0).log()
    torch.testing.assert_close(result.pointwise, exact)
    assert result.mcse < 1e-10


def test_it_saves_and_loads_under_fixed_names(tmp_path):
    args = data(N, 3), data()
    guide = AutoEnsemble(regression, 4)
    fit(regression, guide, args, num_steps=3, progress=False)
    # Users have stored these names and shapes, so they must not change.
    stored = {name: value.shape for name, value in pyro.get_param_store().items()}
    assert stored == {"AutoEnsemble.members.weight": (4, 3), "AutoEnsemble.members.noise": (4,)}
    state = {name: value.clone() for name, value in guide.state_dict().items()}
    assert {name: value.shape for name, value in state.items()} == {
        "members.weight_unconstrained": (4, 3),
        "members.noise_unconstrained": (4,),
    }
    want = PAC2Bayes().loss(regression, guide, *args)
    pyro.get_param_store().save(tmp_path / "store")
    torch.save(guide, tmp_path / "guide")

    pyro.clear_param_store()
    load_store(tmp_path / "store")
    from_store = AutoEnsemble(regression, 4)
    assert PAC2Bayes().loss(regression, from_store, *args) == want

    pyro.clear_param_store()
    from_state = AutoEnsemble(regression, 4)
    from_state(*args)
    from_state.load_state_dict(state)
    assert PAC2Bayes().loss(regression, from_state, *args) == want

    pyro.clear_param_store()
    assert (
        PAC2Bayes().loss(regression, torch.load(tmp_path / "guide", weights_only=False), *args)
        == want
    )


def test_a_store_of_another_size_is_an_error():
    AutoEnsemble(location, 5)(data())
    with pytest.raises(ValueError, match="5 members.*clear_param_store"):
        poutine.trace(AutoEnsemble(location, 3)).get_trace(data())
    with pytest.raises(ValueError, match="num_members"):
        AutoEnsemble(location, 0)
