"""num_steps="auto" against closed forms, in units that defeat a fixed learning rate."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO, autoguide
from pyro.infer.autoguide import AutoNormal, init_to_value
from torch.distributions import constraints

from harness import assert_unchanged, snapshot
from pyro_pac2m import AutoEnsemble, PAC2Bayes, PAC2Warning, PACmBayes, fit
from pyro_pac2m.training import loop

pytestmark = pytest.mark.filterwarnings("ignore:More draws")
ROWS, NOISE, PRIOR = 60, 200.0, 1e4
slow = pytest.mark.slow


def elbo():
    return PAC2Bayes(4, variance_weight=0)


def auto(model, guide, data, **options):
    return fit(model, guide, data, **{"loss": elbo(), "num_steps": "auto", "seed": 0} | options)


def line(x, y, batch_size=None):
    weight = pyro.sample("weight", dist.Normal(0.0, PRIOR).expand([2]).to_event(1))
    with pyro.plate("rows", len(x), subsample_size=batch_size) as rows:
        pyro.sample("y", dist.Normal(x[rows] @ weight, NOISE), obs=y[rows])


def raw_line():
    x = torch.stack([torch.ones(ROWS), 3000 + 1000 * torch.randn(ROWS)], 1)
    return x, x @ torch.tensor([5000.0, 0.2]) + NOISE * torch.randn(ROWS)


def posterior(x, y):
    covariance = (x.T @ x / NOISE**2 + torch.eye(2) / PRIOR**2).inverse()
    return covariance @ x.T @ y / NOISE**2, covariance


def distance(found, x, y):
    mean, covariance = posterior(x, y)
    return ((found - mean).abs() / covariance.diag().sqrt()).max()


@pytest.mark.parametrize(
    "kind",
    [
        *("AutoNormal", "AutoDelta"),
        *(
            pytest.param(f"Auto{name}", marks=slow)
            for name in (
                "DiagonalNormal",
                "MultivariateNormal",
                "LowRankMultivariateNormal",
                "NormalMessenger",
            )
        ),
    ],
)
def test_an_autoguide_finds_the_exact_posterior(kind, float32):
    x, y = raw_line()
    guide = getattr(autoguide, kind)(line)
    assert auto(line, guide, (x, y)).converged
    assert distance(guide.median(x, y)["weight"], x, y) < 0.2
    covariance = posterior(x, y)[1]
    if kind == "AutoNormal":
        best = covariance.inverse().diag().rsqrt()
        torch.testing.assert_close(guide.scales.weight, best, rtol=0.2, atol=0)
    if kind == "AutoMultivariateNormal":
        found = guide.get_posterior().covariance_matrix
        torch.testing.assert_close(found, covariance, rtol=0.4, atol=0)


def test_it_serves_a_hand_written_guide_under_pyros_loss():
    def guide(x, y):
        loc = pyro.param("loc", torch.zeros(2))
        scale = pyro.param("scale", torch.ones(2), constraint=constraints.positive)
        pyro.sample("weight", dist.Normal(loc, scale).to_event(1))

    x, y = raw_line()
    assert auto(line, guide, (x, y), loss=Trace_ELBO()).converged
    assert distance(pyro.param("loc"), x, y) < 0.3


@slow
def test_it_serves_minibatches():
    x, y = raw_line()
    guide = AutoNormal(line)
    assert auto(line, guide, (x, y, 20)).converged
    assert distance(guide.median()["weight"], x, y) < 0.5


@slow
def test_it_serves_a_discrete_guide():
    def model():
        on = pyro.sample("on", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(on, 1.0), obs=torch.tensor(1.5))

    def guide():
        pyro.sample("on", dist.Bernoulli(logits=pyro.param("logit", torch.zeros(()))))

    auto(model, guide, (), loss=PAC2Bayes(variance_weight=0))
    assert pyro.param("logit").item() == pytest.approx(1.0, abs=0.25)


@pytest.mark.parametrize("side", [-1.0, 1.0])
def test_it_keeps_a_chosen_start(side):
    def model():
        root = pyro.sample("root", dist.Normal(0.0, 100.0))
        pyro.sample("y", dist.Normal(root**2, 1.0), obs=torch.tensor(400.0))

    guide = AutoNormal(model, init_loc_fn=init_to_value(values={"root": torch.tensor(3 * side)}))
    auto(model, guide, ())
    assert guide.median()["root"].item() == pytest.approx(20 * side, abs=0.05)


def test_a_seed_repeats_it_and_leaves_the_random_state_alone():
    data, histories = raw_line(), []
    for _ in range(2):
        pyro.clear_param_store()
        state = torch.rand(1), torch.get_rng_state()
        stop = {"callback": lambda step, loss: step == 5}
        histories.append(auto(line, AutoNormal(line), data, **stop).history)
        assert torch.equal(torch.get_rng_state(), state[1])
    assert histories[0].equals(histories[1])


@slow
def test_the_members_of_an_ensemble_come_apart():
    x, y = raw_line()
    y = y + 1000 * (2 * (torch.arange(ROWS) % 2) - 1)
    auto(line, AutoEnsemble(line, 2), (x, y), loss=PACmBayes(mean_weight=0))
    levels = pyro.param("AutoEnsemble.members.weight") @ x.mean(0)
    assert levels.sort().values.tolist() == pytest.approx([4600, 6600], abs=200)


def test_at_its_limit_it_says_so(monkeypatch):
    monkeypatch.setattr(loop, "MAX_STEPS", 5)
    monkeypatch.setattr(loop, "_MAX_EPOCHS", 1)
    with pytest.warns(PAC2Warning, match="could still gain after 5 steps"):
        assert not auto(line, AutoNormal(line), raw_line()).converged


@pytest.mark.parametrize("option", [{"lr": 0.1}, {"final_lr": 0.1}, {"optim": torch.optim.Adam}])
def test_it_refuses_the_settings_that_it_would_not_use(option):
    with pytest.raises(ValueError, match=f"cannot use {min(option)}"):
        auto(line, AutoNormal(line), raw_line(), **option)


def test_an_interrupt_during_the_start_leaves_the_parameters():
    data, calls = raw_line(), []

    def model(x, y):
        calls.append(None)
        if len(calls) == 30:
            raise KeyboardInterrupt
        line(x, y)

    guide = AutoNormal(model)
    guide(*data)
    before = snapshot()
    with pytest.raises(KeyboardInterrupt):
        auto(model, guide, data)
    assert_unchanged(before)


@slow
def test_a_loader_and_a_start_from_a_wide_prior_reach_the_optimum(float32):
    def counts(x, y):
        bias, slope = (pyro.sample(name, dist.Normal(0.0, 100.0)) for name in ("bias", "slope"))
        with pyro.plate("rows", 90, subsample=torch.arange(len(x))):
            pyro.sample("y", dist.Poisson((bias + slope * x).exp()), obs=y)

    x = 70.0 + 10 * (torch.arange(90) % 2)
    y = torch.poisson((0.05 * x - 2).exp())
    guide = autoguide.AutoDiagonalNormal(counts)
    assert auto(counts, guide, list(zip(x.split(30), y.split(30), strict=True))).converged
    totals = y.view(-1, 2).sum(0)
    slope, error = totals.log().diff() / 10, totals.reciprocal().sum().sqrt() / 10
    assert abs(guide.median()["slope"] - slope) < 0.3 * error


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(s, marks=slow) for s in range(3, 24))])
def test_units_origins_and_batches_do_not_change_the_elbos_fit(seed, float32):
    """In single precision, against least squares in double precision."""
    torch.manual_seed(seed)
    sizes, unit = 10.0 ** torch.randint(-3, 6, [3]), 10.0 ** int(torch.randint(-3, 6, []))
    plain = torch.randn(120, 3)
    x = torch.column_stack([torch.ones(120), sizes * (plain + 10.0 ** torch.randint(-1, 3, [3]))])
    y = unit * (plain.sum(1) + torch.randn(120) + 10.0 ** int(torch.randint(3, [])))

    def model(x, y):
        weight = pyro.sample("weight", dist.Normal(0.0, 1e9 * unit).expand([4]).to_event(1))
        noise = pyro.sample("noise", dist.LogNormal(0.0, 30.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ weight, noise), obs=y)

    data = list(zip(x.split(30), y.split(30), strict=True)) if seed % 2 else (x, y)
    result = auto(model, AutoNormal(model), data)
    found = {name: value.double() for name, value in result.guide.median().items()}
    design = torch.column_stack([torch.ones(120), plain]).double()
    best = design @ torch.linalg.lstsq(design, y.double()[:, None]).solution[:, 0]
    noise = (y - best).square().sum().div(116).sqrt()
    assert result.converged and (x.double() @ found["weight"] - best).norm() < 0.5 * noise
    assert abs(found["noise"] / noise - 1) < 0.05


def test_a_failed_fit_leaves_the_parameters_as_they_were():
    def fragile(x, y):
        if len(history) == 3:
            raise OSError("the disk is full")
        line(x, y)

    data, history, guide = raw_line(), [], AutoNormal(line)
    guide(*data)
    before = snapshot()
    with pytest.raises(OSError):
        auto(fragile, guide, data, callback=lambda *step: history.append(step))
    assert_unchanged(before)


@slow
def test_a_model_that_draws_from_numpy_reaches_the_posterior():
    def jittered(x, y):
        line(x + torch.tensor(np.random.normal(0, 0.001, x.shape)), y)

    (x, y), guide = raw_line(), AutoNormal(jittered)
    assert auto(jittered, guide, (x, y)).converged
    assert distance(guide.median()["weight"], x, y) < 0.1
