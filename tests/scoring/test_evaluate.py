"""Held-out scores against closed forms."""

import math
from contextlib import nullcontext

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoDiagonalNormal, AutoNormal, AutoNormalMessenger
from pyro.infer.reparam import LocScaleReparam, TransformReparam
from torch.utils.data import DataLoader, TensorDataset

from pyro_pac2m import PAC2Bayes, PAC2Warning, compare, evaluate, log_likelihood
from pyro_pac2m.scoring import planning
from zoo import ZOO, N, data, groups, location, location_guide, standard

PREDICTIVE_SD = math.sqrt(1 + 0.7**2)


def predictive(sd=PREDICTIVE_SD):
    return dist.Normal(0.2, sd)


def test_normal_predictive_with_its_intervals():
    y = predictive().sample([2000])
    result = evaluate(location, location_guide, (y,), num_samples=2000)
    exact = predictive().log_prob(y)
    assert abs(result.elpd - exact.sum()) < 4 * result.mcse < 20
    assert result.mlpd == pytest.approx(result.elpd / 2000)
    assert result.se == pytest.approx(float(exact.std()) * math.sqrt(2000), rel=0.05)
    assert (result.coverage_50, result.coverage_90) == pytest.approx((0.5, 0.9), abs=0.03)
    widths = 2 * 0.6745 * PREDICTIVE_SD, 2 * 1.6449 * PREDICTIVE_SD
    assert (result.width_50, result.width_90) == pytest.approx(widths, rel=0.03)
    assert result.crps == pytest.approx(PREDICTIVE_SD / math.sqrt(math.pi), rel=0.04)
    assert result.accuracy is None and "coverage_90" in repr(result)


@pytest.mark.slow
def test_the_monte_carlo_error_is_the_spread_over_seeds():
    y = data(50) + 0.5
    results = [
        evaluate(location, location_guide, (y,), num_samples=2000, seed=s) for s in range(25)
    ]
    spread = torch.tensor([result.elpd for result in results]).std()
    assert 0.6 < spread / torch.tensor([result.mcse for result in results]).mean() < 1.6


def test_gamma_poisson_predictive_is_calibrated_despite_ties():
    def model(y):
        rate = pyro.sample("rate", dist.Exponential(1.0))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    exact = dist.GammaPoisson(torch.tensor(6.0), torch.tensor(3.0))
    y = exact.sample([2000])
    result = evaluate(
        model, lambda y: pyro.sample("rate", dist.Gamma(6.0, 3.0)), (y,), num_samples=2000
    )
    assert result.mlpd == pytest.approx(float(exact.log_prob(y).mean()), abs=0.01)
    assert (result.coverage_50, result.coverage_90) == pytest.approx((0.5, 0.9), abs=0.03)


@pytest.mark.parametrize("family", ["Bernoulli", "Categorical", "OneHotCategorical"])
def test_beta_bernoulli_predictive_with_accuracy(family):
    labels = (torch.arange(100) < 60).long()
    y = {"Bernoulli": labels.double(), "Categorical": labels}.get(family, torch.eye(2)[labels])

    def model(y):
        p = pyro.sample("p", dist.Beta(1.0, 1.0))
        with pyro.plate("data", len(y)):
            pyro.sample(
                "y",
                getattr(dist, family)(p if family == "Bernoulli" else torch.stack([1 - p, p])),
                obs=y,
            )

    result = evaluate(
        model, lambda y: pyro.sample("p", dist.Beta(8.0, 2.0)), (y,), num_samples=4000
    )
    assert result.elpd == pytest.approx(60 * math.log(0.8) + 40 * math.log(0.2), abs=1.5)
    assert (result.accuracy, result.calibration_error) == pytest.approx((0.6, 0.2), abs=0.01)
    assert result.coverage_90 is None


def fixed(*args, **kwargs):
    pyro.sample("mu", dist.Delta(torch.tensor(0.2)))


def training_idioms(y, idiom):
    likelihood = dist.Normal(standard("mu"), 1.0)
    if idiom == "sequential":
        for i in pyro.plate("data", len(y), subsample_size=2):
            pyro.sample(f"y_{i}", likelihood, obs=y[i])
    elif idiom == "batch of a loader":
        with pyro.plate("data", 1000, subsample_size=len(y)):
            pyro.sample("y", likelihood, obs=y)
    elif idiom == "scale and penalty":
        pyro.factor("penalty", torch.tensor(-5.0))
        with pyro.plate("data", len(y)), poutine.scale(scale=7.0):
            pyro.sample("y", likelihood, obs=y)
    else:
        with pyro.plate("data", len(y), subsample_size=50 if idiom == "large batch" else 2):
            pyro.sample("y", likelihood, obs=pyro.subsample(y, event_dim=0))


@pytest.mark.parametrize(
    "idiom", ["sequential", "batch of a loader", "scale and penalty", "small batch", "large batch"]
)
def test_every_point_is_scored_once_in_order(idiom):
    got = log_likelihood(training_idioms, fixed, {"y": data(7), "idiom": idiom}, num_samples=3)
    torch.testing.assert_close(got, predictive(1.0).log_prob(data(7)).expand(3, 7))


def test_masked_points_are_dropped():
    def model(y):
        mu = standard("mu")
        with pyro.plate("data", N), poutine.mask(mask=y < 1e3):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    y = data().index_fill(0, torch.tensor([1, 4]), 1e6)
    result = evaluate(model, fixed, (y,))
    torch.testing.assert_close(result.pointwise, predictive(1.0).log_prob(y[y < 1e3]))
    assert result.crps < 2 and log_likelihood(model, fixed, (y,)).shape == (1000, 4)


def test_batches_and_chunks_make_one_matrix(monkeypatch):
    monkeypatch.setattr(planning, "_MAX_CHUNK", 7)
    y = data(10)
    whole = log_likelihood(location, location_guide, (y,), num_samples=30, seed=0)
    loader = DataLoader(TensorDataset(y), batch_size=4, generator=torch.Generator())
    torch.testing.assert_close(
        log_likelihood(location, location_guide, loader, num_samples=30, seed=0), whole
    )
    assert whole.shape == (30, 10) and len(whole.unique(dim=0)) == 30


@pytest.mark.filterwarnings("ignore:More draws")
def test_evaluate_is_the_mean_of_the_matrix():
    arguments = location, location_guide, (data(),)
    matrix = log_likelihood(*arguments, num_samples=101, seed=0)
    torch.testing.assert_close(
        evaluate(*arguments, num_samples=101, seed=0).pointwise, matrix.exp().mean(0).log()
    )


@pytest.mark.parametrize("rows", [1, 5, 20])
@pytest.mark.parametrize("batch", [None, 4])
def test_a_plate_size_that_is_baked_in_is_an_error(rows, batch):
    def model(y):
        mu = standard("mu")
        with pyro.plate("data", 10, subsample_size=batch) as index:
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y[index] if batch else y)

    with pytest.raises(ValueError, match=r"Plate 'data' has size 10.*len\(x\)"):
        evaluate(model, location_guide, (data(rows),))


@pytest.mark.parametrize("config", [LocScaleReparam(0.0), TransformReparam()])
def test_a_reparameterised_observation_keeps_its_density(config):
    family = dist.Normal if isinstance(config, LocScaleReparam) else dist.LogNormal

    @poutine.reparam(config={"y": config})
    def model(y):
        mu = standard("mu")
        with pyro.plate("data", N):
            pyro.sample("y", family(mu, 3.0), obs=y)

    y = data().exp()
    torch.testing.assert_close(evaluate(model, fixed, (y,)).pointwise, family(0.2, 3.0).log_prob(y))


def noisy(y):
    mu = standard("mu")
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(mu, 1.0)), 1.0), obs=y)


def encoder(y):
    fixed()
    with pyro.plate("data", len(y)):
        pyro.sample("z", dist.Normal((y + 0.2) / 2, math.sqrt(0.5)))


def table_guide(y):
    fixed()
    with pyro.plate("data", len(y)):
        pyro.sample("z", dist.Normal(pyro.param("locs", torch.full((N,), 9.0)), 0.1))


@pytest.mark.parametrize("rows", [N, N + 3])
@pytest.mark.parametrize(
    "kind", [AutoNormal, AutoDelta, AutoDiagonalNormal, AutoNormalMessenger, encoder, table_guide]
)
@pytest.mark.sweep
def test_local_latents_come_from_their_prior(rows, kind):
    guide = kind
    if isinstance(kind, type):
        init = {"mu": torch.tensor(0.2), "z": torch.full((N,), 9.0)}
        narrow = {} if kind is AutoDelta else {"init_scale": 1e-6}
        guide = kind(noisy, init_loc_fn=lambda site: init[site["name"]], **narrow)
    poutine.trace(lambda: guide(data()))()
    got = evaluate(noisy, guide, (data(rows),), num_samples=8000).pointwise
    torch.testing.assert_close(
        got, predictive(math.sqrt(2)).log_prob(data(rows)), atol=0.06, rtol=0
    )


def test_an_exact_encoder_gives_the_marginal_likelihood_in_every_draw():
    got = log_likelihood(noisy, encoder, (data(9),), local="guide", num_samples=5)
    torch.testing.assert_close(got, predictive(math.sqrt(2)).log_prob(data(9)).expand(5, 9))
    assert evaluate(noisy, encoder, (data(9),), local="guide").coverage_90 is None


@pytest.mark.parametrize("rows", [N, N + 3])
def test_a_table_of_training_latents_is_no_proposal(rows):
    with pytest.raises(ValueError, match="local='guide' needs.*'z'"):
        evaluate(noisy, table_guide, (data(rows),), local="guide")


def test_a_guide_that_reads_the_scored_values_is_refused():
    def guide(y):
        pyro.sample("mu", dist.Normal(y.mean(), 0.1))

    with pytest.raises(ValueError, match="computes 'mu' from the values observed at 'y'"):
        evaluate(location, guide, (data(),))


def test_known_groups_use_their_latents_and_new_groups_the_prior():
    guide = AutoNormal(
        groups, init_loc_fn=lambda site: torch.ones(site["fn"].shape()), init_scale=1e-9
    )
    guide(data(3, 2))
    more = torch.cat([data(3, 2), data(3, 4)], 1)
    known = log_likelihood(groups, guide, (more, 2), past=(data(3, 2),), num_samples=2)
    torch.testing.assert_close(known[0], dist.Normal(1.0, 1.0).log_prob(data(3, 4)).flatten())
    for rows in (3, 4):
        with pytest.raises(ValueError, match=r"'effect' has one.*data_plates=\['groups'\]"):
            evaluate(groups, guide, (data(rows, 2),))
    new = evaluate(groups, guide, (data(4, 2),), data_plates=["groups"], num_samples=8000)
    exact = dist.MultivariateNormal(torch.ones(2), torch.eye(2) + 1).log_prob(data(4, 2))
    torch.testing.assert_close(new.pointwise, exact, atol=0.06, rtol=0)


def test_enumerated_latents_are_summed_out():
    def guide(y):
        pyro.sample("locs", dist.Delta(torch.tensor([-1.0, 2.0]), event_dim=1))

    got = log_likelihood(ZOO["enumerated_mixture"]().model, guide, (data(9),), num_samples=2)
    each = dist.Normal(torch.tensor([-1.0, 2.0]), 1.0).log_prob(data(9)[:, None]).exp()
    torch.testing.assert_close(got[1], (each @ torch.tensor([0.3, 0.7])).log())


def test_it_warns_when_more_draws_would_change_the_answer():
    with pytest.warns(PAC2Warning, match="More draws.*num_samples"):
        evaluate(location, location_guide, (data(50) + 8,), num_samples=100)


WHOLE = {
    "minibatch": 100,
    "subsampled_sequential_plate": N,
    "subsampled_groups": 15,
    "create_plates": 15,
}
WHOLE |= {
    "groups_as_points": 5,
    "subsampled_bernoulli": N,
    "enumerated_hidden_markov": 5,
    "haar_observed": N,
}


IN_TIME = {"markov_chain": "state_*", "forecast": "drift", "recurrent_network": "inputs"}
IN_TIME |= {"haar_latent": "steps", "haar_observed": "steps"}


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_idiom_can_be_scored(name):
    case = ZOO[name]()
    PAC2Bayes(2, vectorize_particles=False).loss(case.model, case.guide, *case.args)
    options = case.options | {"from_prior": IN_TIME.get(name)}
    if name in ("hierarchical", "subsampled_groups", "matrix_factorisation", "create_plates"):
        options["past"] = case.args  # each row is a unit with latents of its own
    result = evaluate(case.model, case.guide, case.args, num_samples=4, **options)
    assert len(result.pointwise) == WHOLE.get(name, case.points) and math.isfinite(result.elpd)


def test_scoring_leaves_running_statistics_alone():
    norm = torch.nn.BatchNorm1d(1)
    evaluate(lambda y: location(norm(y[:, None])[:, 0].detach()), fixed, (data() + 1,))
    assert norm.running_mean == 0 and norm.num_batches_tracked == 0


def test_a_longer_batch_may_bring_new_local_latents():
    def model(y):
        for i in pyro.plate("data", len(y)):
            pyro.sample(f"y_{i}", dist.Normal(0 * standard(f"z_{i}") + 0.2, 1.0), obs=y[i])

    def guide(y):
        for i in pyro.plate("data", len(y)):
            pyro.sample(f"z_{i}", dist.Normal(y[i], 0.1))

    got = log_likelihood(model, guide, [(part,) for part in data(5).split([2, 3])], num_samples=2)
    torch.testing.assert_close(got[0], predictive(1.0).log_prob(data(5)))


@pytest.mark.parametrize(
    ("likelihood", "y"),
    [
        (lambda mu: dist.Bernoulli(logits=mu), [0.25, 1.0]),
        (lambda mu: dist.Multinomial(9, logits=mu * torch.arange(2)), [[1.0, 2.0], [4.0, 4.0]]),
    ],
)
def test_there_is_no_calibration_for_values_that_the_likelihood_cannot_draw(likelihood, y):
    def model(y):
        mu = standard("mu")
        pyro.sample("none", dist.Normal(mu, 1.0).expand([0]).to_event(1), obs=torch.zeros(0))
        with pyro.plate("data", 2):
            pyro.sample("y", likelihood(mu), obs=y)

    with pyro.validation_enabled(False):
        result = evaluate(model, fixed, (torch.tensor(y),))
    assert len(result.pointwise) == 2 and result.accuracy is result.crps is None


@pytest.mark.filterwarnings("ignore:More draws")
@pytest.mark.parametrize(
    "observe",
    [
        lambda y, z: pyro.factor("y", dist.Normal(z, 1.0).log_prob(y)),
        lambda y, z: pyro.sample("y", dist.Normal(0.0, 1.0), obs=y - z),
    ],
)
@pytest.mark.parametrize("make_guide", [AutoNormal, AutoDelta, AutoDiagonalNormal])
def test_a_factor_or_residual_with_local_latents_on_another_size(observe, make_guide):
    def model(y):
        with pyro.plate("data", len(y)):
            observe(y, standard("z"))

    guide, y = make_guide(model), data(5)
    guide(data(8))
    result = evaluate(model, guide, (y,), num_samples=5000)
    exact = dist.Normal(0.0, math.sqrt(2)).log_prob(y)
    torch.testing.assert_close(result.pointwise, exact, atol=0.06, rtol=0)


def test_a_guide_that_draws_the_training_points_first_is_told_the_cure():
    def model(y):
        mu = standard("mu")
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(mu + standard("z"), 1.0), obs=y)

    def guide(y):
        with pyro.plate("data", len(y)):
            pyro.sample("z", dist.Normal(torch.zeros(8), 1.0))
        standard("mu")

    with pytest.raises(ValueError, match="draw 'mu' and the other global latents first"):
        evaluate(model, guide, (data(5),))


def counts(y):
    rate = standard("mu").exp()
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Poisson(rate), obs=y)


def test_errors_come_from_the_likelihoods_own_mean_and_the_median():
    y = torch.tensor([0.0, 1.0, 7.0])
    result, mean = evaluate(counts, fixed, (y,)), math.exp(0.2)
    assert result.rmse == pytest.approx(float((mean - y).square().mean().sqrt()))
    assert result.bias == pytest.approx(mean - float(y.mean()))
    assert result.mae == pytest.approx(7 / 3) and "rmse" in repr(result)  # the median is 1


@pytest.mark.parametrize(
    ("likelihood", "centre", "tolerance"),
    [
        (lambda mu: dist.StudentT(3.0, mu, 1.0), 0.2, 1e-9),
        (lambda mu: dist.Cauchy(mu, 1.0), 0.2, 0.1),  # it has no mean, so the median serves
        (lambda mu: dist.Bernoulli(mu), 0.2, 1e-9),
        (lambda mu: dist.FoldedDistribution(dist.Normal(mu + 9, 1.0)), 9.2, 0.1),
    ],
)
def test_the_mean_of_other_likelihoods(likelihood, centre, tolerance):
    def model(y):
        fn = likelihood(standard("mu"))
        with pyro.plate("data", len(y)):
            pyro.sample("y", fn, obs=y)

    assert evaluate(model, fixed, (torch.ones(9),)).bias == pytest.approx(centre - 1, abs=tolerance)


def test_sites_are_reported_apart_unless_a_loop_made_them():
    def model(y):
        mu = standard("mu")
        with pyro.plate("data", len(y)):
            pyro.sample("y1", dist.Normal(mu, 1.0), obs=y)
            pyro.sample("y2", dist.Normal(100 * mu, 100.0), obs=100 * y)

    y = data()
    bias = 0.2 - float(y.mean())
    assert evaluate(model, fixed, (y,)).bias == pytest.approx({"y1": bias, "y2": 100 * bias})
    assert evaluate(training_idioms, fixed, (y, "sequential")).bias == pytest.approx(bias)


def censored(time, event, spelling):
    rate = standard("mu").exp()
    with pyro.plate("events", int(event.sum())):
        pyro.sample("time", dist.Exponential(rate), obs=time[event])
    with pyro.plate("others", int((~event).sum())) if spelling != "loose" else nullcontext():
        if spelling == "label":
            survival = dist.Bernoulli((-rate * time[~event]).exp())
            pyro.sample("censored", survival, obs=torch.ones_like(time[~event]))
        else:
            pyro.factor("censored", -rate * time[~event])


TIMES = torch.tensor([0.3, 0.5, 1.0, 0.1, 1.0], dtype=torch.float64)


def test_a_likelihood_outside_every_plate_is_not_left_out_silently():
    with pytest.warns(PAC2Warning, match="'censored' reads the data.*put it in a plate"):
        assert len(evaluate(censored, fixed, (TIMES, TIMES < 1, "loose")).pointwise) == 3
    evaluate(censored, fixed, (TIMES, TIMES < 1, "loose"), data_sites=["time"])


@pytest.mark.parametrize("spelling", ["factor", "label"])
def test_it_says_when_coverage_is_over_some_of_the_points(spelling):
    with pytest.warns(PAC2Warning, match="over only 3 of the 5 points"):
        result = evaluate(censored, fixed, (TIMES, TIMES < 1, spelling))
    assert result.elpd == pytest.approx(3 * 0.2 - math.exp(0.2) * float(TIMES.sum()))
    assert "over only 3 of the 5" in repr(result)


def test_a_batch_that_is_all_padding_adds_nothing():
    def model(y, seen):
        with poutine.mask(mask=seen):
            training_idioms(y, "scale and penalty")

    batches = [(data(1), torch.tensor(True)), (data(1), torch.tensor(False))]
    assert len(evaluate(model, fixed, batches).pointwise) == 1


def test_a_likelihood_that_cannot_draw_is_scored():
    def chain(mu):
        return dist.DiscreteHMM(torch.zeros(2), torch.zeros(2, 2), dist.Normal(mu * data(2), 1.0))

    def model(y):
        likelihood = chain(standard("mu"))
        with pyro.plate("sequences", len(y)):
            pyro.sample("y", likelihood, obs=y)

    result = evaluate(model, fixed, (data(3, 4),), num_samples=4)
    torch.testing.assert_close(result.pointwise, chain(0.2).log_prob(data(3, 4)))


def test_absurd_counts_are_refused_at_once():
    with pytest.raises(ValueError, match="num_samples must be at most"):
        evaluate(location, fixed, (data(),), num_samples=10**9)


def test_columns_that_a_loop_makes_keep_their_own_errors():
    def model(y):
        with pyro.plate("rows", len(y)):
            for j in range(5):
                pyro.sample(f"y{j}", dist.Normal(0.0, 1.0), obs=y[:, j])

    y = data(8, 5)
    exact = {f"y{j}": -float(mean) for j, mean in enumerate(y.mean(0))}
    assert evaluate(model, lambda y: None, (y,), num_samples=2).bias == pytest.approx(exact)


def test_data_sites_takes_the_parts_of_a_site_and_not_its_namesakes():
    @poutine.reparam(config={"y": LocScaleReparam(0.0)})
    def model(y):
        location(y)
        pyro.sample("y_total", dist.Normal(0.0, 1.0), obs=y.sum())

    assert PAC2Bayes(data_sites=["y"]).explain(model, location_guide, data()).num_points == N


def test_compare_scores_batch_norm_with_its_running_statistics():
    def make():
        norm = torch.nn.BatchNorm1d(1, affine=False, momentum=1.0)

        def model(x):
            pyro.param("unused", torch.zeros(()))
            with pyro.plate("data", len(x)):
                pyro.sample("y", dist.Normal(norm(x[:, None])[:, 0], 1.0), obs=0 * x)

        return model, lambda x: None

    x, options = data(12).sort().values, {"losses": {"a": Trace_ELBO()}, "num_steps": 1}
    result = compare(make, (x,), [(part,) for part in x.split(2)], num_samples=2, **options)
    exact = dist.Normal((x - x.mean()) / x.std(), 1.0).log_prob(0 * x)
    assert result.pointwise["a"].tolist() == pytest.approx(exact.tolist(), abs=1e-3)
