"""With a mean term, each coordinate of the guide's noise has one particle in each stratum."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import autoguide
from scipy import stats

from harness import ROUTES, compiled_steps, gradients
from pyro_pac2m import AutoMixture, PAC2Bayes, PACmBayes
from pyro_pac2m.engines.compiling import kernel
from pyro_pac2m.engines.strata import latin_hypercube

K = 8
CPU = torch.device("cpu")
#: With these, the sites take a small block, share a large one, and need a wider one.
WIDTHS = (3, 40, 2, 600)


@pytest.fixture(autouse=True)
def graph_only(request, monkeypatch):
    if "inductor" not in request.node.name:
        monkeypatch.setattr(kernel, "compile_graph", lambda graph, *_: graph)


def showing():
    """Each coordinate of the latents is the log-likelihood of a point, as the KL is zero."""
    for width in WIDTHS:
        with pyro.plate(f"coordinates {width}", width):
            pyro.factor(f"shown {width}", pyro.sample(f"z{width}", dist.Normal(0.0, 1.0)))


def same_as_prior():
    loc = pyro.param("loc", torch.zeros(()))
    for width in WIDTHS:
        with pyro.plate(f"coordinates {width}", width):
            pyro.sample(f"z{width}", dist.Normal(loc, 1.0))


def strata_of(noise):
    return (len(noise) * torch.special.ndtr(noise)).long()


def is_stratified(noise):
    return bool((strata_of(noise).sort(0).values == torch.arange(len(noise))[:, None]).all())


def shown_by(loss):
    loss.loss_and_grads(showing, same_as_prior)
    return loss.stepper.summands.log_lik


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_has_the_same_stratified_particles(route):
    loss, reference = PACmBayes(K, **ROUTES[route]), PACmBayes(K, vectorize_particles=False)
    steps = []
    for seed in range(3):
        found = []
        for each in (reference, loss):
            pyro.set_rng_seed(seed)
            found.append(shown_by(each))
        torch.testing.assert_close(*found)
        steps.append(found[1])
    assert steps[0].shape == (K, sum(WIDTHS)) and all(map(is_stratified, steps))
    assert len(torch.cat(steps).unique()) == 3 * K * sum(WIDTHS)
    assert (compiled_steps(loss) > 0) == (route == "compiled")


@pytest.mark.slow
def test_inductor_keeps_the_strata():
    loss = PACmBayes(K, compile=True)
    assert all(is_stratified(shown_by(loss)) for _ in range(4)) and compiled_steps(loss) == 3


@pytest.mark.parametrize("loss", [PAC2Bayes(K), PACmBayes(K, mean_weight=0)], ids=type)
def test_the_published_bounds_keep_independent_particles(loss):
    strata = strata_of(shown_by(loss))
    filled = torch.nn.functional.one_hot(strata, K).any(0).sum(-1)
    assert filled.double().mean() == pytest.approx(K * (1 - (1 - 1 / K) ** K), abs=0.15)


@pytest.mark.parametrize("width", [3, 515])
def test_one_particle_is_a_draw_of_independent_standard_normals(width):
    """The widest has columns that share their order."""
    rows = torch.stack([latin_hypercube(4, width, torch.float64, CPU)[1] for _ in range(2000)])
    first, last = rows[:, 0], rows[:, min(512, width - 1)]
    assert min(stats.kstest(column, "norm").pvalue for column in (first, last)) > 0.01
    cells = [(5 * torch.special.ndtr(column)).long() for column in (first, last)]
    assert stats.chisquare((5 * cells[0] + cells[1]).bincount(minlength=25)).pvalue > 0.01


@pytest.mark.parametrize("width", [3, 515])
@pytest.mark.parametrize("turn", [0.0, 1 - 2**-24])
def test_the_outermost_draws_are_finite(width, turn, monkeypatch):
    monkeypatch.setattr(torch, "rand", lambda *size, **options: torch.full(size, turn, **options))
    assert latin_hypercube(K, width, torch.float32, CPU).isfinite().all()


def regression(y):
    level, noise = (
        pyro.sample("level", dist.Normal(0.0, 1.0)),
        pyro.sample("noise", dist.Gamma(2, 2)),
    )
    with pyro.plate("rows", len(y), subsample_size=4) as rows:
        pyro.sample("y", dist.Normal(level, noise), obs=y[rows])


def with_a_gamma(y):
    pyro.sample("level", dist.Normal(pyro.param("loc", torch.zeros(())), 1.0))
    pyro.sample("noise", dist.Gamma(pyro.param("shape", torch.tensor(3.0)), 2.0))


GUIDES = [
    autoguide.AutoNormal,
    autoguide.AutoMultivariateNormal,
    autoguide.AutoLowRankMultivariateNormal,
    autoguide.AutoNormalMessenger,
    autoguide.AutoIAFNormal,
    AutoMixture,
]


@pytest.mark.sweep
@pytest.mark.parametrize("make", GUIDES, ids=lambda make: make.__name__)
@pytest.mark.parametrize("route", [route for route in ROUTES if route != "loop"])
def test_each_kind_of_guide_gets_the_loops_loss_and_gradient(route, make):
    guide, y = make(regression), 3 * torch.arange(9.0).sin()
    guide(y)
    losses = PACmBayes(K, **ROUTES[route]), PACmBayes(K, vectorize_particles=False)
    for seed in range(3):
        results = []
        for loss in losses:
            pyro.set_rng_seed(seed)
            value = loss.differentiable_loss(regression, guide, y)
            results.append((value, gradients(value, list(guide.parameters()))))
        torch.testing.assert_close(*results)


def test_a_chunk_of_the_loop_repeats_the_draws_that_follow_the_strata():
    results, y = [], 3 * torch.arange(9.0).sin()
    for chunk in (None, 3):
        pyro.set_rng_seed(0)
        loss = PACmBayes(K, vectorize_particles=False, particle_chunk=chunk)
        value = loss.differentiable_loss(regression, with_a_gamma, y)
        results.append((value, gradients(value)))
    torch.testing.assert_close(*results)
