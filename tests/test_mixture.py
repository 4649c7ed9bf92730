"""AutoMixture, against torch's own mixture and against quadrature."""

import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoGuideList, AutoNormal, init_to_value
from pyro.optim import Adam

from harness import ENGINES, Draws, K, compiled_steps, gradients
from pyro_pac2m import AutoMixture, PAC2Bayes, PAC2Warning, PACmBayes, evaluate, fit
from pyro_pac2m.engines.compiling import kernel
from zoo import data, location


def model(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 3.0))
    sigma = pyro.sample("sigma", dist.LogNormal(0.0, 1.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(mu, sigma), obs=y)


def uneven(model, count=3):
    guide = AutoMixture(model, count, init_scale=0.4)
    guide(data())
    guide.components.data += 0.5 * torch.randn_like(guide.components)
    return guide


def torch_mixture(guide):
    free = guide.components
    offsets, log_widths = torch.cat([free, -free.sum(0, keepdim=True)]).unbind(1)
    normals = dist.Normal(guide.loc + guide.scale * offsets, guide.scale * log_widths.exp())
    return dist.MixtureSameFamily(dist.Categorical(torch.ones(len(offsets))), normals.to_event(1))


def test_density_draws_and_quantiles_are_those_of_the_mixture():
    guide = uneven(model)
    truth, levels = torch_mixture(guide), [0.05, 0.5, 0.9]
    ours, theirs = guide.get_posterior().sample([50_000]), truth.sample([50_000])
    torch.testing.assert_close(guide.get_posterior().log_prob(ours), truth.log_prob(ours))
    standard = guide.get_base_dist().log_prob((ours - guide.loc) / guide.scale)
    torch.testing.assert_close(standard - guide.scale.log().sum(), truth.log_prob(ours))
    found = guide.quantiles(levels)
    unconstrained = torch.stack([found["mu"], found["sigma"].log()], 1)
    for draws in (ours, theirs):
        below = (draws[:, None] < unconstrained).double().mean(0)
        assert (below - torch.tensor(levels)[:, None]).abs().max() < 0.01
    torch.testing.assert_close(guide.median(), {name: found[name][1] for name in found})


def test_the_gradient_is_unbiased():
    guide, y = uneven(location), data()
    grid = torch.linspace(-10, 10, 4001)[:, None]
    log_q = torch_mixture(guide).log_prob(grid)
    log_p = dist.Normal(0, 1).log_prob(grid[:, 0]) + dist.Normal(grid, 1).log_prob(y).sum(1)
    exact = (log_q.exp() * (log_q - log_p)).sum() * 0.005
    elbo = Trace_ELBO(200_000, max_plate_nesting=1, vectorize_particles=True)
    found = elbo.differentiable_loss(location, guide, y)
    torch.testing.assert_close(
        (found, gradients(found)), (exact, gradients(exact)), rtol=0.02, atol=0.02
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_every_engine_gives_the_elbo(engine):
    loss = PAC2Bayes(K, vectorize_particles=ENGINES[engine], variance_weight=0)
    draws = Draws(loss, model, uneven(model), data())
    assert draws.explanation.engine == engine
    draws.assert_matches(draws.elbo())


@pytest.mark.parametrize("option", [{"compile": True}, {"particle_chunk": 2}])
def test_compiled_or_chunked(option, monkeypatch):
    monkeypatch.setattr(kernel, "compile_graph", lambda graph, *_: graph)
    guide, losses = uneven(model), [PACmBayes(5, mean_weight=0.4, **o) for o in ({}, option)]
    for step in range(3):
        results = []
        for loss in losses:
            pyro.set_rng_seed(step)
            value = loss.differentiable_loss(model, guide, data())
            results.append((value, gradients(value)))
        torch.testing.assert_close(*results)
    assert compiled_steps(losses[1]) == 2 * ("compile" in option)


def test_it_starts_where_it_is_told_and_survives_a_pickle():
    start = init_to_value(values={"mu": torch.tensor(7.0), "sigma": torch.tensor(2.0)})
    guide = AutoMixture(model, init_loc_fn=start, init_scale=1e-4)
    guide(data())
    median = guide.median()
    assert abs(median["mu"] - 7) < 1e-3 and abs(median["sigma"] - 2) < 1e-3
    stored = pickle.dumps(guide)
    pyro.clear_param_store()
    assert b"pyro_pac2m.guides.mixture" not in stored
    torch.testing.assert_close(pickle.loads(stored).median(), median)
    draws = Predictive(model, guide=pickle.loads(stored), num_samples=5, parallel=True)(data())
    assert (draws["mu"] - 7).abs().max() < 1e-2


def test_in_a_list_of_guides():
    guide = AutoGuideList(model)
    guide.append(AutoMixture(poutine.block(model, expose=["mu"])))
    guide.append(AutoNormal(poutine.block(model, hide=["mu"])))
    svi, y = SVI(model, guide, Adam({"lr": 0.1}), Trace_ELBO()), 1 + data(50)
    for _ in range(150):
        svi.step(y)
    assert abs(guide.median()["mu"] - y.mean()) < 0.4
    assert PACmBayes().explain(model, guide, y).engine == "vmap"


def test_a_subsampled_latent_is_refused_and_the_cure_works():
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 3.0))
        with pyro.plate("data", len(y), subsample_size=4) as rows:
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(mu, 1.0)), 0.1), obs=y[rows])

    guide, y = AutoMixture(model), torch.arange(8.0)
    for _ in range(2):
        with pytest.raises(ValueError, match="'z' lies in the subsampled plate 'data'"):
            guide(y)
    assert not pyro.get_param_store()
    guide = AutoGuideList(model)
    guide.append(AutoMixture(poutine.block(model, hide=["z"])))
    guide.append(AutoNormal(poutine.block(model, hide=["mu"])))
    svi = SVI(model, guide, Adam({"lr": 0.2}), Trace_ELBO())
    for _ in range(150):
        svi.step(y)
    assert (guide.median()["z"] - y).abs().max() < 0.6


@pytest.mark.filterwarnings("ignore:More draws")
@pytest.mark.slow
def test_it_covers_two_modes_with_one_normal_likelihood():
    y = 4.0 * (torch.arange(200) % 2) + 0.3 * data(200)
    options = {"num_steps": 300, "lr": 0.1, "final_lr": 0.01, "progress": False}
    guide = fit(model, AutoMixture(model), (y,), loss=PACmBayes(mean_weight=0.4), **options).guide
    one_normal = dist.Normal(y.mean(), y.std()).log_prob(y).mean()
    assert evaluate(model, guide, (y,), seed=0).mlpd > one_normal + 0.7


def test_it_warns_of_rounded_values_but_not_of_counts_or_masked_fillers():
    def observing(fn, y):
        def model():
            mu = pyro.sample("mu", dist.LogNormal(0.0, 1.0))
            with pyro.plate("data", len(y)):
                pyro.sample("y", fn(mu), obs=y)

        AutoMixture(model)()

    y = data(100).abs()
    with pytest.warns(PAC2Warning, match=r"'y' has a continuous.*of its values are 1\."):
        observing(lambda mu: dist.Normal(mu, 1.0), y.ceil())
    observing(lambda mu: dist.Normal(mu, 1.0), y.ceil() + torch.rand(100) - 0.5)
    observing(dist.Poisson, y.ceil())
    observing(lambda mu: dist.Normal(mu, 1.0).mask(y > 1), y.where(y > 1, 0.0))


def test_the_number_of_components_is_checked():
    with pytest.raises(ValueError, match="num_components must be an integer of at least 2"):
        AutoMixture(model, 1)
    AutoMixture(model, 3)(data())
    with pytest.raises(ValueError, match="has 3 components, not 4"):
        AutoMixture(model, 4)(data())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:More draws")
def test_an_automatic_fit_parts_the_components_in_any_unit():
    def in_thousands(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1e4))
        sigma = pyro.sample("sigma", dist.LogNormal(5.0, 3.0))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(mu, sigma), obs=y)

    y = 1000 * (5 + 4.0 * (torch.arange(200) % 2) + 0.3 * data(200))
    options = {"loss": PACmBayes(mean_weight=0.4), "num_steps": "auto", "progress": False}
    result = fit(in_thousands, AutoMixture(in_thousands), (y,), **options)
    one_normal = dist.Normal(y.mean(), y.std()).log_prob(y).mean()
    assert result.evaluate((y,), seed=0).mlpd > one_normal + 0.7
