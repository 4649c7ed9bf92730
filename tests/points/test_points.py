"""Each spelling of a model gives the loss that is written out here by hand."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO, config_enumerate
from pyro.infer.autoguide import (
    AutoDiagonalNormal,
    AutoHierarchicalNormalMessenger,
    AutoNormal,
    AutoNormalMessenger,
)
from pyro.infer.reparam import LocScaleReparam

from harness import ENGINES, FORMULAS, LOSSES, PLAIN_PACM, Draws, K, expected_loss, gradients
from pyro_pac2m import PAC2Bayes, PACmBayes
from zoo import ZOO, N, data, groups, location, location_guide, normal_guide, schools, standard

engines = pytest.mark.parametrize("vectorize", ENGINES.values(), ids=ENGINES)
losses = pytest.mark.parametrize("make", LOSSES)
SPELLINGS = {}


def spelling(weights=1.0, cells=lambda log_lik: log_lik, plate=True, **options):
    """``cells`` turns the ``[K, N]`` log-likelihoods of the N values into those of the points."""

    def register(observe):
        SPELLINGS[observe.__name__] = (observe, weights, cells, plate, options)

    return register


def normal(mu):
    return dist.Normal(mu, 1.0)


def pairs(log_lik):
    return log_lik.reshape(K, 3, 2).sum(-1)


def widened(mu, dims=1):
    return mu.reshape(mu.shape + (1,) * dims)


def seen():
    return torch.arange(N) % 3 != 0


MASKED = [0.0, 1.0, 1.0] * 2


@spelling()
def sizeless_plate(mu, y):
    with pyro.plate("data"):
        pyro.sample("y", normal(mu), obs=y)


@spelling()
def nested_plates(mu, y):
    with pyro.plate("outer", 2), pyro.plate("inner", 3):
        pyro.sample("y", normal(mu), obs=y.reshape(3, 2))


@spelling()
def unrelated_plates_on_one_dim(mu, y):
    for name, part in zip("ab", y.split(3), strict=True):
        with pyro.plate(f"plate_{name}", 3):
            pyro.sample(name, normal(mu), obs=part)


@spelling()
def sizeless_name_used_again(mu, y):
    for name, part in zip("ab", y.split([4, 2]), strict=True):
        with pyro.plate("data"):
            pyro.sample(name, normal(mu), obs=part)


@spelling()
def sequential_plate(mu, y):
    for i in pyro.plate("data", N):
        pyro.sample(f"y_{i}", normal(mu), obs=y[i])


@spelling()
def sequential_around_vectorised(mu, y):
    for i in pyro.plate("outer", 2):
        with pyro.plate(f"inner_{i}", 3):
            pyro.sample(f"y_{i}", normal(mu), obs=y.reshape(2, 3)[i])


@spelling()
def python_loop(mu, y):
    for i in range(N):
        pyro.sample(f"y_{i}", normal(mu), obs=y[i])


@spelling()
def markov_loop(mu, y):
    for i in pyro.markov(range(N)):
        pyro.sample(f"y_{i}", normal(mu), obs=y[i])


@spelling()
def to_event(mu, y):
    pyro.sample("y", normal(widened(mu, 2) * torch.ones(3, 2)).to_event(2), obs=y.reshape(3, 2))


@spelling()
def transformed_event(mu, y):
    base = normal(widened(mu) + torch.ones(N)).to_event(1)
    pyro.sample(
        "y", dist.TransformedDistribution(base, dist.transforms.AffineTransform(-1, 1)), obs=y
    )


@spelling(plate=False, max_plate_nesting=0)
def no_plate(mu, y):
    pyro.sample("y", normal(mu), obs=y)


@spelling()
def conditioned(mu, y):
    with poutine.condition(data={"y": y}), pyro.plate("data", N):
        pyro.sample("y", normal(mu))


@spelling()
def factor_in_a_plate(mu, y):
    with pyro.plate("data", N):
        pyro.factor("y", normal(mu).log_prob(y))


@spelling(plate=False, data_sites=["y"], max_plate_nesting=0)
def named_factor(mu, y):
    pyro.factor("y", normal(mu).log_prob(y))


@spelling()
def beside_deterministic(mu, y):
    with pyro.plate("data", N):
        pyro.sample("y", normal(pyro.deterministic("mean", mu + 0 * y, event_dim=0)), obs=y)


@spelling(data_sites=["y"])
def reparameterised(mu, y):
    with poutine.reparam(config={"y": LocScaleReparam(0.0)}), pyro.plate("data", N):
        pyro.sample("y", normal(mu), obs=y)


@spelling(weights=2.0)
def same_rows_twice(mu, y):
    with pyro.plate("data", 2 * N):
        pyro.sample("y", normal(mu), obs=y.repeat(2))


@spelling(cells=pairs)
def two_sites_in_a_plate_entered_twice(mu, y):
    plate = pyro.plate("data", 3)
    for column in range(2):
        with plate:
            pyro.sample(f"y_{column}", normal(mu), obs=y[column::2])


@spelling(cells=pairs)
def sequential_plate_iterated_twice(mu, y):
    plate = pyro.plate("data", 3)
    for column in range(2):
        for i in plate:
            pyro.sample(f"y_{column}_{i}", normal(mu), obs=y[2 * i + column])


@spelling(cells=pairs)
def event_in_a_plate(mu, y):
    with pyro.plate("data", 3):
        pyro.sample("y", normal(widened(mu) * torch.ones(2)).to_event(1), obs=y.reshape(3, 2))


@spelling(cells=pairs, data_plates=["rows"])
def named_plate(mu, y):
    with pyro.plate("rows", 3), pyro.plate("columns", 2):
        pyro.sample("y", normal(mu), obs=y.reshape(3, 2).T)


@spelling(weights=5.0, cells=lambda log_lik: 4 * pairs(log_lik), data_plates=["rows"])
def subsampling_inside_a_point(mu, y):
    with pyro.plate("rows", 15, subsample=torch.arange(3)):
        with pyro.plate("columns", 8, subsample=torch.arange(2)):
            pyro.sample("y", normal(mu), obs=y.reshape(3, 2).T)


@spelling(weights=MASKED)
def poutine_mask(mu, y):
    with pyro.plate("data", N), poutine.mask(mask=seen()):
        pyro.sample("y", normal(mu), obs=y)


@spelling(weights=MASKED)
def distribution_mask(mu, y):
    with pyro.plate("data", N):
        pyro.sample("y", normal(mu).mask(seen()), obs=y)


@spelling(weights=MASKED)
def mask_under_to_event(mu, y):
    pyro.sample("y", normal(widened(mu)).mask(seen()).to_event(1), obs=y)


@spelling(weights=MASKED)
def nan_masked(mu, y):
    with pyro.plate("data", N):
        pyro.sample("y", dist.NanMaskedNormal(mu, 1.0), obs=y.where(seen(), math.nan))


@spelling(weights=[0.0, 0.5, 1.0, 1.5, 2.0, 2.5])
def tensor_scale_with_a_zero(mu, y):
    with pyro.validation_enabled(False):
        scale = poutine.scale(scale=torch.arange(N) / 2)
    with pyro.plate("data", N), scale:
        pyro.sample("y", normal(mu), obs=y)


@spelling(plate=False)
def a_branch_for_each_sign(mu, y):
    with pyro.plate("data", N):
        pyro.sample("high" if mu > 0 else "low", normal(mu), obs=y)


@spelling()
def a_mask_for_each_sign(mu, y):
    with pyro.plate("data", N):
        for name, mask in [("high", mu > 0), ("low", mu <= 0)]:
            with poutine.mask(mask=mask):
                pyro.sample(name, normal(mu), obs=y)


@losses
@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.sweep
def test_spelling(make, name):
    observe, weights, cells, plate, options = SPELLINGS[name]
    for vectorize in [None, False, True][: 2 + plate]:
        loss = make(K, vectorize_particles=vectorize, **options)
        draws = Draws(loss, lambda y: observe(standard("mu"), y), location_guide, data())
        mus = torch.stack(
            draws.each(lambda *_: poutine.trace(location_guide).get_trace().nodes["mu"]["value"])
        )
        log_q = dist.Normal(pyro.param("loc"), pyro.param("scale")).log_prob(mus)
        log_lik, kl = normal(mus[:, None]).log_prob(data()), log_q - normal(0.0).log_prob(mus)
        draws.assert_matches(expected_loss(FORMULAS[make], cells(log_lik), weights, kl))
        if isinstance(weights, list):
            assert draws.explanation.num_points == sum(weight > 0 for weight in weights)


def log_probs(draws, name, guide=False):
    sites = (pair[guide].nodes[name] for pair in draws.traces())
    return torch.stack([site["unscaled_log_prob"] for site in sites])


def log_ratio(draws, name, auxiliary=True):
    ratio = log_probs(draws, name) - log_probs(draws, name, guide=True)
    return ratio - log_probs(draws, f"{name}_unconstrained", guide=True) if auxiliary else ratio


@losses
@pytest.mark.parametrize(
    "name", ["vae", "beta_vae", "vae_with_pixel_plate", "vae_without_data_plate"]
)
def test_an_image_and_its_code_are_one_point(make, name):
    case = ZOO[name]()
    draws = Draws(make(K, kl_weight=0.0), case.model, case.guide, *case.args)
    code = log_ratio(draws, "z", auxiliary=False).reshape(K, N)
    images = [model.nodes["x"] for model, _ in draws.traces()]
    pixels = torch.stack(
        [getattr(x["fn"], "base_dist", x["fn"]).log_prob(x["value"]) for x in images]
    )
    log_lik = pixels.sum(-1) + (4.0 if name == "beta_vae" else 1.0) * code
    draws.assert_matches(expected_loss(FORMULAS[make], log_lik, 1.0, [0.0]))


@losses
@engines
def test_eight_schools_has_a_local_latent(make, vectorize):
    loss = make(K, vectorize_particles=vectorize, kl_weight=0.5)
    draws = Draws(loss, schools, normal_guide(schools), data())
    log_lik = log_probs(draws, "y") + log_ratio(draws, "theta")
    kl = -log_ratio(draws, "mu") - log_ratio(draws, "tau")
    draws.assert_matches(expected_loss(FORMULAS[make], log_lik, 1.0, 0.5 * kl))


@losses
@engines
@pytest.mark.parametrize("by_group", [False, True])
def test_subsampled_groups(make, vectorize, by_group):
    loss = make(K, vectorize_particles=vectorize, data_plates=["groups"] if by_group else None)
    draws = Draws(loss, groups, normal_guide(groups), data(5, 3), 2)
    log_lik, effect, kl = log_probs(draws, "y"), log_ratio(draws, "effect"), -log_ratio(draws, "mu")
    if by_group:
        log_lik = log_lik.sum(-1, keepdim=True) + effect
    else:
        kl = kl - 2.5 * effect.sum((1, 2))
    draws.assert_matches(expected_loss(FORMULAS[make], log_lik.reshape(K, -1), 2.5, kl))


def test_importance_weighting_reaches_the_marginal_likelihood():
    def model(y):
        for i in pyro.plate("data", len(y)):
            pyro.sample(f"y_{i}", normal(standard(f"z_{i}")), obs=y[i])

    def guide(y):
        for i in pyro.plate("data", len(y)):
            pyro.sample(f"z_{i}", dist.Normal(0.3, 1.2))

    exact = -dist.Normal(0.0, math.sqrt(2)).log_prob(data()).sum()
    assert PACmBayes(20_000, mean_weight=0).loss(model, guide, data()) == pytest.approx(
        float(exact), abs=0.06
    )


def roles(model, guide, *args, **options):
    return PAC2Bayes(**options).explain(model, guide, *args).sites["role"].to_dict()


def test_a_latent_under_a_joint_guide_is_a_parameter():
    """Its log q cannot be split over the points, and log p alone would give no bound."""
    draws = Draws(PACmBayes(K, mean_weight=0), schools, AutoDiagonalNormal(schools), data())
    kl = [
        g.log_prob_sum() - m.log_prob_sum() + m.nodes["y"]["log_prob_sum"]
        for m, g in draws.traces()
    ]
    draws.assert_matches(expected_loss(FORMULAS[PLAIN_PACM], log_probs(draws, "y"), 1.0, kl))


def test_a_latent_that_other_points_read_is_a_parameter():
    def model(y):
        with pyro.plate("groups", 2):
            effect, private = standard("effect"), standard("private")
            pyro.sample("summary", normal(effect + private), obs=y[:2])
        with pyro.plate("people", N):
            pyro.sample("y", normal(effect[torch.arange(N) % 2]), obs=y)

    found = roles(model, AutoNormal(model), data())
    assert (found["effect"], found["private"]) == ("parameter", "local")


def test_a_latent_in_a_plate_below_the_point_is_local():
    def model(y):
        with pyro.plate("data", N):
            with pyro.plate("code", 2):
                z = standard("z")
            pyro.sample("y", normal(z.sum(-2)), obs=y)

    assert roles(model, AutoNormal(model), data())["z"] == "local"


def test_reading_only_the_datas_shape_is_not_amortisation():
    def guide(y):
        location_guide()
        with pyro.plate("groups", 3, dim=-2):
            pyro.sample(
                "effect", normal(y.new_zeros(3, 1) + torch.zeros_like(y[:, :1]) + y.new_tensor(0.1))
            )

    assert roles(groups, guide, data(3, 2))["effect"] == "parameter"


@losses
def test_unnamed_observations_and_loose_factors_count_as_prior(make):
    def model(y):
        mu = standard("mu")
        pyro.factor("penalty", -mu.abs())
        pyro.sample("hint", normal(mu), obs=torch.tensor(1.0))
        with pyro.plate("data", N):
            pyro.sample("y", normal(mu), obs=y)

    draws = Draws(make(K, data_sites=["y"], kl_weight=0.5), model, location_guide, data())
    kl = -log_ratio(draws, "mu", False) - log_probs(draws, "penalty") - log_probs(draws, "hint")
    draws.assert_matches(expected_loss(FORMULAS[make], log_probs(draws, "y"), 1.0, 0.5 * kl))


@losses
@engines
def test_a_masked_nan_adds_no_nan_to_trace_elbos(make, vectorize):
    def model(y):
        mu = standard("mu")
        with pyro.plate("data", 2), poutine.mask(mask=~y.isnan()):
            pyro.sample("y", normal(mu), obs=y)

    with pyro.validation_enabled(False):
        args = model, location_guide, torch.tensor([math.nan, 1.0])
        ours = make(vectorize_particles=vectorize).differentiable_loss(*args)
        theirs = Trace_ELBO().differentiable_loss(*args)
    assert ours.isfinite() and (gradients(ours).isnan() <= gradients(theirs).isnan()).all()


@losses
@engines
@pytest.mark.filterwarnings("ignore:Found vars in model but not guide")
def test_a_partly_observed_site_that_the_guide_omits(make, vectorize):
    def model(y):
        mu = standard("mu")
        with pyro.plate("data", N):
            pyro.sample("y", dist.Bernoulli(logits=mu), obs=y, obs_mask=seen())

    def guide(y):
        pyro.sample("mu", normal(pyro.param("loc", torch.tensor(0.1))).has_rsample_(False))

    draws = Draws(make(K, vectorize_particles=vectorize), model, guide, torch.ones(N))
    assert draws.explanation.num_points == 4 and gradients(draws.loss).isfinite().all()
    kl = -log_ratio(draws, "mu", False)  # as under a mask, since nothing reads the imputations
    want = expected_loss(FORMULAS[make], log_probs(draws, "y_observed"), MASKED, kl)
    torch.testing.assert_close(draws.loss, want)


@losses
@engines
def test_a_mixture_is_summed_out_for_each_point(make, vectorize):
    case = ZOO["enumerated_mixture"]()
    draws = Draws(make(K, vectorize_particles=vectorize), case.model, case.guide, *case.args)
    traces = draws.each(lambda _, guide, args, __: poutine.trace(guide).get_trace(*args))
    locs = torch.stack([trace.nodes["locs"]["value"] for trace in traces])
    each = normal(locs[:, None]).log_prob(data()[:, None]).exp()
    kl = [
        t.log_prob_sum() - normal(0.0).log_prob(x).sum() for t, x in zip(traces, locs, strict=True)
    ]
    draws.assert_matches(
        expected_loss(FORMULAS[make], (each @ pyro.param("weights")).log(), 1.0, kl)
    )


@losses
@engines
def test_a_hidden_markov_model_matches_the_forward_algorithm(make, vectorize):
    case = ZOO["enumerated_hidden_markov"]()
    y, lengths, _ = case.args
    draws = Draws(make(K, vectorize_particles=vectorize), case.model, case.guide, y, lengths)
    traces = draws.each(lambda _, guide, args, __: poutine.trace(guide).get_trace(*args))
    stays = [trace.nodes["stay"]["value"] for trace in traces]

    def forward(stay, sequence):
        belief = torch.tensor([1.0, 0.0])
        for tones in sequence:
            moved = stay * belief + (1 - stay) * belief.flip(0)
            belief = moved * normal(torch.tensor([[0.0], [1.0]])).log_prob(tones).sum(1).exp()
        return belief.sum().log()

    sequences = [row[:length] for row, length in zip(y, lengths, strict=True)]
    log_lik = torch.stack([torch.stack([forward(s, row) for row in sequences]) for s in stays])
    kl = [
        t.log_prob_sum() - dist.Beta(2.0, 2.0).log_prob(s)
        for t, s in zip(traces, stays, strict=True)
    ]
    draws.assert_matches(expected_loss(FORMULAS[make], log_lik, 1.0, kl))


def test_what_cannot_be_summed_for_each_point_says_why():
    @config_enumerate
    def switch(y):
        z = pyro.sample("z", dist.Bernoulli(0.5))
        with pyro.plate("data", N):
            pyro.sample("y", normal(z), obs=y)

    with pytest.raises(ValueError, match="'z' cannot be summed out per data point.*in the guide"):
        PAC2Bayes().loss(switch, lambda y: None, data())

    @config_enumerate
    def uneven(y):
        with pyro.plate("data", N):
            z = pyro.sample("z", dist.Bernoulli(0.5))
            with poutine.scale(scale=2.0):
                pyro.sample("y", normal(z), obs=y)

    with pytest.raises(ValueError, match="'z' and 'y' share an enumerated variable but not"):
        PAC2Bayes().loss(uneven, lambda y: None, data())
    case = ZOO["enumerated_hidden_markov"]()
    with pytest.raises(ValueError, match="data_plates names 'tones_0'.*enumerated"):
        PAC2Bayes(data_plates=["sequences", "tones_0"]).loss(case.model, case.guide, *case.args)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_plates": ["rows"]}, r"data_plates names 'rows'.*\['data'\]"),
        ({"data_sites": ["x"]}, r"data_sites names 'x'.*\['y'\]"),
        ({"data_sites": ["mu"]}, "data_sites names 'mu'"),
    ],
)
def test_unknown_names_are_errors(options, message):
    with pytest.raises(ValueError, match=message):
        PAC2Bayes(**options).loss(location, location_guide, data())


@pytest.mark.parametrize("vectorize", [None, False])
@pytest.mark.parametrize("nesting", [math.inf, 1, 2])
@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize("dim", [-1, None])
def test_an_undeclared_dim_is_an_error(vectorize, nesting, validate, dim):
    def model(y):
        mean = standard("mu") * torch.ones(N, 1)
        with pyro.plate("data", N) if dim else poutine.scale(scale=1.0):
            pyro.sample("y", normal(mean), obs=y)

    loss = PAC2Bayes(max_plate_nesting=nesting, vectorize_particles=vectorize)
    with pyro.validation_enabled(validate), pytest.raises(ValueError, match="site ['\"]y['\"]"):
        loss.loss(model, location_guide, data())


@pytest.mark.parametrize("kind", [AutoNormal, AutoNormalMessenger])
@pytest.mark.parametrize(
    "mix", [lambda z: z.cumsum(-1), lambda z: z.roll(2, -1), lambda z: z - z.mean()]
)
def test_a_latent_that_is_read_across_its_own_plate_is_a_parameter(kind, mix):
    def model(y):
        with pyro.plate("time", N):
            pyro.sample("y", normal(mix(standard("step")) + standard("noise")), obs=y)

    found = roles(model, kind(model), data())
    assert (found["step"], found["noise"]) == ("parameter", "local")


def test_a_guide_that_reads_only_covariates_keeps_the_points():
    def model(u, y):
        with pyro.plate("groups", 3, dim=-2):
            effect = pyro.sample("effect", normal(u))
            with pyro.plate("items", 2, dim=-1):
                pyro.sample("y", normal(effect), obs=y)

    guide = AutoHierarchicalNormalMessenger(model)
    assert PAC2Bayes().explain(model, guide, data(3, 1), data(3, 2)).num_points == 6
