"""mean_weight, against its formula."""

import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoNormal

from harness import ENGINES, Draws, K, compiled_steps, gradients
from pyro_pac2m import AutoEnsemble, PACmBayes, fit
from pyro_pac2m.engines.compiling import kernel
from pyro_pac2m.objective.mean_term import FAMILIES
from pyro_pac2m.points.outcomes import moments
from zoo import ZOO, N, location_guide, standard

A = 0.4


def formula(log_lik, y, mean, variance, counts=1.0, weights=1.0):
    """The sum of the points' f, from ``[K, N, elements]``.

    ``counts`` says how much each element counts in its point, and ``weights`` each point.
    """
    bound = (counts * log_lik).sum(-1).exp().mean(0).log()
    squares = (y - mean.mean(0)) ** 2 / variance.detach().mean(0)
    shares = (torch.as_tensor(weights)[..., None] * counts).expand_as(squares)
    dispersion = ((shares * squares).sum() / shares.sum()).detach().clamp(min=1)
    return (weights * (1 - A) * bound).sum() - A / 2 * (shares * squares).sum() / dispersion.sqrt()


def normal_formula(mus, y, counts=1.0, weights=1.0):
    mean = mus[:, None, None].expand(-1, *y.shape)
    return formula(normal(mean).log_prob(y), y, mean, (2 * mean).exp(), counts, weights)


def normal(mu):
    return dist.Normal(mu, mu.exp())


def table():
    """They vary more than the model says, so the dispersion is above 1."""
    return 5 * torch.arange(3.0 * N).reshape(N, 3).sin()


def holes():
    return torch.arange(3 * N).reshape(N, 3) % 4 > 0


def plain(mu):
    with pyro.plate("data", N):
        pyro.sample("y", normal(mu), obs=table()[:, 0])


def plate_free(mu):
    pyro.sample("y", normal(mu[..., None].expand(*mu.shape, N)).to_event(1), obs=table()[:, 0])


def sequential(mu):
    for row in pyro.plate("data", N):
        pyro.sample(f"y_{row}", normal(mu), obs=table()[row, 0])


def masked_and_scaled(mu):
    scale = torch.arange(N) / 2
    with pyro.plate("data", N), poutine.mask(mask=scale > 0), poutine.scale(scale=scale.clamp(0.1)):
        pyro.sample("y", normal(mu), obs=table()[:, 0].where(scale > 0, 1e30))


def minibatch(mu):
    with pyro.plate("data", N, subsample_size=2) as rows:
        pyro.sample("y", normal(mu), obs=table()[rows, 0])


def holes_in_events(mu):
    with pyro.plate("data", N):
        fn = normal(mu[..., None].expand(*mu.shape, 3)).mask(holes()).to_event(1)
        pyro.sample("y", fn, obs=table())


def nans_in_events(mu):
    mean = mu[..., None].expand(*mu.shape, 3)
    with pyro.plate("data", N):
        fn = dist.NanMaskedNormal(mean, mean.exp()).to_event(1)
        pyro.sample("y", fn, obs=table().where(holes(), torch.nan))


def several_sites(mu):
    with pyro.plate("data", N):
        for column, scale in enumerate([2.0, 1.0, 0.5]):
            with poutine.scale(scale=scale):
                pyro.sample(f"y_{column}", normal(mu), obs=table()[:, column])


def underdispersed(mu):
    with pyro.plate("data", N):
        pyro.sample("y", normal(mu), obs=table()[:, 0] / 50)


def first_column(mus, weights=1.0):
    return normal_formula(mus, table()[:, :1], weights=weights)


TOTALS = {
    plain: lambda mus, _: first_column(mus),
    underdispersed: lambda mus, _: normal_formula(mus, table()[:, :1] / 50),
    plate_free: lambda mus, _: first_column(mus),
    sequential: lambda mus, _: first_column(mus),
    masked_and_scaled: lambda mus, _: first_column(mus, torch.arange(N) / 2),
    minibatch: lambda mus, draws: first_column(
        mus, N / 2 * draws.indices("data").bincount(None, N)
    ),
    holes_in_events: lambda mus, _: normal_formula(mus, table(), holes()),
    nans_in_events: lambda mus, _: normal_formula(mus, table(), holes()),
    several_sites: lambda mus, _: normal_formula(mus, table(), torch.tensor([1.0, 0.5, 0.25]), 2.0),
}


def model_of(observe):
    return lambda: observe(standard("mu"))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("observe", TOTALS)
def test_value_and_gradient_follow_the_formula(observe, engine):
    loss = PACmBayes(K, vectorize_particles=ENGINES[engine], mean_weight=A)
    draws = Draws(loss, model_of(observe), location_guide)
    assert draws.explanation.warning is None
    assert draws.explanation.engine == engine or observe is nans_in_events
    mus = torch.stack([guide.nodes["mu"]["value"] for _, guide in draws.traces()])
    log_q = dist.Normal(pyro.param("loc"), pyro.param("scale")).log_prob(mus)
    kl = (log_q - dist.Normal(0.0, 1.0).log_prob(mus)).mean()
    draws.assert_matches(kl - TOTALS[observe](mus, draws))
    terms = loss.terms
    torch.testing.assert_close(
        terms.kl - terms.expected_log_likelihood - terms.correction, draws.loss
    )


def test_with_an_ensemble_and_counts():
    def model(y):
        rate = standard("mu").exp()
        with pyro.plate("data", N):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    guide, y = AutoEnsemble(model, 3), torch.arange(N)
    got = pickle.loads(pickle.dumps(PACmBayes(mean_weight=A))).differentiable_loss(model, guide, y)
    mus, y = guide.members.mu, y[:, None].double()
    rate = mus[:, None, None].exp()
    total = formula(dist.Poisson(rate).log_prob(y), y, rate, rate)
    want = -dist.Normal(0, 1).log_prob(mus).mean() - total
    torch.testing.assert_close((got, gradients(got)), (want, gradients(want)))


@pytest.mark.parametrize("observe", [minibatch, masked_and_scaled, holes_in_events])
@pytest.mark.parametrize("option", [{"compile": True}, {"particle_chunk": 2}])
def test_annealed_when_compiled_or_chunked(observe, option, monkeypatch):
    monkeypatch.setattr(kernel, "compile_graph", lambda graph, *_: graph)
    model, losses = model_of(observe), [PACmBayes(5, mean_weight=0), PACmBayes(5, **option)]
    for step in range(1, 5):
        results = []
        for loss in losses:
            loss.mean_weight = step / 5
            pyro.set_rng_seed(step)
            value = loss.differentiable_loss(model, location_guide)
            results.append((value, gradients(value)))
        torch.testing.assert_close(*results)
    assert compiled_steps(losses[1]) == 3 * ("compile" in option)


def family_with(cls, p):
    """An instance whose parameters depend on the positive scalar ``p``."""
    pair, share, name = p * torch.tensor([1.0, 2.0]), p / (1 + p), cls.__name__
    special = {
        "AsymmetricLaplace": lambda: cls(p, p, 2 * p),
        "BetaBinomial": lambda: cls(p, 2 * p, 5),
        "Binomial": lambda: cls(5, logits=p),
        "Dirichlet": lambda: cls(pair),
        "Geometric": lambda: cls(share),
        "LowRankMultivariateNormal": lambda: cls(pair, pair[:, None], pair),
        "MultivariateNormal": lambda: cls(pair, p * torch.eye(2)),
        "NegativeBinomial": lambda: cls(p, share),
        "ZeroInflatedNegativeBinomial": lambda: cls(p, probs=share, gate=share),
        "ZeroInflatedPoisson": lambda: cls(p, gate=share),
    }
    arguments = [p] if name in ("Chi2", "Exponential", "HalfNormal", "Poisson") else [2 * p, p]
    return special.get(name, lambda: cls(*arguments))()


@pytest.mark.parametrize(
    "cls",
    sorted((c for c in FAMILIES if issubclass(c, dist.Distribution)), key=str),
    ids=lambda cls: cls.__name__,
)
def test_each_family_has_the_moments_of_its_draws_and_keeps_its_engine(cls):
    fn = family_with(cls, torch.tensor(1.5))
    y = fn.sample([40_000])
    standardised = (y - fn.mean) / fn.variance.sqrt()
    assert standardised.mean(0).abs().max() < 0.03 and (standardised.var(0) - 1).abs().max() < 0.08

    def model():
        fn = family_with(cls, standard("mu").exp())
        with pyro.plate("data", N):
            pyro.sample("y", fn, obs=y[:N])

    found = PACmBayes(2, mean_weight=A).explain(model, location_guide)
    assert found.warning is None
    assert (
        found.engine == "vmap"
        or PACmBayes(2, mean_weight=0).explain(model, location_guide).engine != "vmap"
    )


class Censored(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value).where(value < 0, (1 - self.cdf(value)).log())


def observing(make):
    def model():
        mu = standard("mu")
        with pyro.plate("data", N):
            pyro.sample("y", make(mu).expand([N]), obs=(table()[:, 0] > 0).double())

    return model, location_guide, ()


def with_a_factor():
    plain(mu := standard("mu"))
    pyro.factor("survived", -mu.exp())


def from_zoo(name):
    case = ZOO[name]()
    return case.model, case.guide, case.args


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: observing(lambda mu: dist.Bernoulli(logits=mu)), "'y' holds classes"),
        (lambda: observing(lambda mu: dist.Cauchy(mu, 1.0)), "finite mean"),
        (lambda: observing(lambda mu: Censored(mu.expand(N), 1.0)), "finite mean"),
        (lambda: (with_a_factor, location_guide, ()), "the factor 'survived'"),
        (lambda: from_zoo("vae"), "is local"),
        (lambda: from_zoo("subsampled_bernoulli"), "without rsample"),
    ],
)
def test_other_models_get_the_blend_and_explain_says_so(make, reason):
    model, guide, args = make()
    loss = PACmBayes(K, mean_weight=A)
    warning = loss.explain(model, guide, *args).warning
    assert "acts as elbo_weight=0.1" in warning and reason in warning
    results, blend = [], PACmBayes(K, elbo_weight=0.1, mean_weight=0)
    blend.stepper.settings = loss.stepper.settings  # for the same stratified particles
    for each in (loss, blend):
        pyro.set_rng_seed(0)
        value = each.differentiable_loss(model, guide, *args)
        results.append((value, gradients(value)))
    torch.testing.assert_close(*results)


def test_it_holds_back_the_total_of_overdispersed_counts():
    def model(y):
        rate = pyro.sample("mu", dist.Normal(0.0, 3.0)).exp()
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    y = dist.GammaPoisson(0.5, 0.1).sample([200])
    options = {"num_steps": 300, "lr": 0.1, "final_lr": 0.005, "progress": False}
    misses = []
    for weight in (A, 0):
        pyro.clear_param_store()
        guide, loss = AutoNormal(model), PACmBayes(mean_weight=weight)
        fit(model, guide, (y,), loss=loss, keep_means=False, **options)
        assert guide.scales.mu > 0.7
        misses.append(abs((guide.locs.mu + guide.scales.mu**2 / 2).exp() / y.mean() - 1).item())
    assert misses[0] < 0.25 and misses[0] < misses[1] / 2


@pytest.mark.slow
@pytest.mark.parametrize(("mean", "shape"), [(20, 2.0), (3000, 2.0)])
def test_its_intervals_cover_overdispersed_counts_of_any_size(mean, shape, float32):
    def model(y):
        rate = pyro.sample("mu", dist.Normal(0.0, 10.0)).exp()
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    train, test = dist.GammaPoisson(shape, shape / mean).sample([2, 500])
    result = fit(model, AutoNormal(model), (train,), loss=PACmBayes(), seed=0, progress=False)
    assert 0.85 < result.evaluate((test,), num_samples=4000, seed=0).coverage_90 < 0.97


def test_successes_and_failures_count_alike_where_a_probability_rounds_to_one(float32):
    def model(sign, successes):
        logits = sign * standard("mu") * torch.tensor([30.0, 1.0, -1.0])
        with pyro.plate("data", 3):
            pyro.sample("y", dist.Binomial(5, logits=logits), obs=successes)

    def guide(*args):
        pyro.sample("mu", dist.Normal(pyro.param("loc", torch.tensor(0.7)), 0.01))

    results, y = [], torch.tensor([4.0, 3.0, 1.0])
    for args in [(1, y), (-1, 5 - y)]:
        pyro.set_rng_seed(0)
        value = PACmBayes().differentiable_loss(model, guide, *args)
        results.append((value, gradients(value)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda logits: dist.Binomial(7, logits=logits),
        lambda logits: dist.Geometric(logits=logits),
        lambda logits: dist.ZeroInflatedPoisson(0 * logits + 5000, gate_logits=logits),
        lambda logits: dist.ZeroInflatedNegativeBinomial(3, logits=0 * logits, gate_logits=logits),
    ],
)
def test_moments_in_single_precision_hold_at_large_logits(make):
    logits = torch.tensor([-20.0, -1.0, 2.0, 20.0])
    precise, got = make(logits), moments(make(logits.float()))
    want = precise.mean.float(), precise.variance.float()
    torch.testing.assert_close(got, want, rtol=1e-4, atol=0, check_dtype=False)


@pytest.mark.parametrize("value", [-0.1, 1, 2, float("nan"), "0.4"])
def test_a_bad_weight_is_refused_and_the_old_one_stays(value):
    loss = PACmBayes(mean_weight=A)
    with pytest.raises(ValueError, match="mean_weight must"):
        loss.mean_weight = value
    assert loss.mean_weight == A
