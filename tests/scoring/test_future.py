"""Scores of a time series' future, against a Kalman filter."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.contrib.forecast import ForecastingModel
from pyro.infer.autoguide import AutoDelta, AutoMultivariateNormal, AutoNormal
from pyro.infer.reparam import HaarReparam, LocScaleReparam

from pyro_pac2m import PAC2Bayes, PAC2Warning, compare, evaluate, fit, log_likelihood, predict
from zoo import ZOO, data, standard

STEP, NOISE, PAST, ALL = 0.5, 0.7, 8, 11


def series():
    return data(ALL).cumsum(0)


def kalman(y):
    """Each future value's log density given the past, and that of all of them together."""
    mean = variance = 0.0
    for value in y[:PAST].tolist():
        variance += STEP**2
        gain = variance / (variance + NOISE**2)
        mean, variance = mean + gain * (value - mean), variance * (1 - gain)
    ahead = torch.arange(1, len(y) - PAST + 1)
    covariance = variance + STEP**2 * torch.minimum(ahead, ahead[:, None])
    covariance = covariance + NOISE**2 * torch.eye(len(ahead))
    each = dist.Normal(mean, covariance.diag().sqrt()).log_prob(y[PAST:])
    return each, dist.MultivariateNormal(mean + 0 * y[PAST:], covariance).log_prob(y[PAST:])


def exact_steps(y):
    """The posterior of the steps, given the values ``y``."""
    sums = torch.ones(len(y), len(y)).tril()
    precision = sums.T @ sums / NOISE**2 + torch.eye(len(y)) / STEP**2
    mean = torch.linalg.solve(precision, sums.T @ y / NOISE**2)
    steps = dist.MultivariateNormal(mean, precision_matrix=precision)
    return pyro.sample("joint", steps, infer={"is_auxiliary": True})


def walk(y):
    with pyro.plate("time", len(y)):
        step = pyro.sample("step", dist.Normal(0.0, STEP))
        pyro.sample("y", dist.Normal(step.cumsum(-1), NOISE), obs=y)


def walk_guide(y):
    steps = exact_steps(y)
    with pyro.plate("time", len(y)):
        pyro.sample("step", dist.Delta(steps))


def event_walk(y):
    step = pyro.sample("step", dist.Normal(0.0, STEP).expand([len(y)]).to_event(1))
    pyro.sample("y", dist.Normal(step.cumsum(-1), NOISE).to_event(1), obs=y)


def event_guide(y):
    pyro.sample("step", dist.Delta(exact_steps(y), event_dim=1))


def haar_guide(y):
    pyro.sample(
        "step_haar", dist.Delta(dist.transforms.HaarTransform()(exact_steps(y)), event_dim=1)
    )


def loop_walk(y):
    level = 0.0
    for t in pyro.markov(range(len(y))):
        level = pyro.sample(f"level_{t}", dist.Normal(level, STEP))
        pyro.sample(f"y_{t}", dist.Normal(level, NOISE), obs=y[t])


def loop_guide(y):
    for t, level in enumerate(exact_steps(y).cumsum(-1).unbind(-1)):
        pyro.sample(f"level_{t}", dist.Delta(level))


class Level(ForecastingModel):
    def model(self, zero_data, covariates):
        with self.time_plate:
            drift = pyro.sample("drift", dist.Normal(zero_data, STEP).to_event(1))
        self.predict(dist.Normal(0.0, NOISE), drift.cumsum(-2))


def level_guide(y, covariates):
    steps = exact_steps(y[:, 0])
    with pyro.plate("time", len(y)):
        pyro.sample("drift", dist.Delta(steps[:, None], event_dim=1))


def as_columns(y):
    return y[:, None], torch.zeros(len(y), 0)


@pytest.mark.parametrize(
    ("model", "guide", "arguments"),
    [
        (walk, walk_guide, lambda y: (y,)),
        (event_walk, event_guide, lambda y: (y,)),
        (poutine.reparam(event_walk, {"step": HaarReparam()}), haar_guide, lambda y: (y,)),
        (loop_walk, loop_guide, lambda y: (y,)),
        (Level(), level_guide, as_columns),
    ],
)
def test_the_future_under_the_exact_posterior(model, guide, arguments):
    y = series()
    result = evaluate(model, guide, arguments(y), past=arguments(y[:PAST]), num_samples=20_000)
    torch.testing.assert_close(result.pointwise, kalman(y)[0], atol=0.06, rtol=0)


@pytest.mark.slow
def test_a_trained_guide_through_a_reparameteriser():
    model, y = poutine.reparam(walk, {"step": LocScaleReparam(0.0)}), series()
    options = {"num_steps": 400, "lr": 0.1, "final_lr": 0.005, "progress": False}
    loss = PAC2Bayes(variance_weight=0)
    trained = fit(model, AutoMultivariateNormal(model), (y[:PAST],), loss=loss, **options)
    result = trained.evaluate((y,), past=(y[:PAST],), num_samples=10_000)
    torch.testing.assert_close(result.pointwise, kalman(y)[0], atol=0.15, rtol=0)
    with pytest.raises(ValueError, match="their future, pass the training data as past"):
        trained.evaluate((y[PAST:],))


def test_a_joint_likelihood_is_scored_given_its_start():
    class Filtered(ForecastingModel):
        def model(self, zero_data, covariates):
            start, step, noise = (
                dist.Normal(torch.zeros(1), scale).to_event(1) for scale in (1e-6, STEP, NOISE)
            )
            eye, duration = torch.eye(1), len(zero_data)
            self.predict(
                dist.GaussianHMM(start, eye, step, eye, noise, duration=duration), zero_data
            )

    y = series()
    result = evaluate(
        Filtered(), lambda *_: None, as_columns(y), past=as_columns(y[:PAST]), num_samples=2
    )
    assert result.elpd == pytest.approx(float(kalman(y)[1]), abs=1e-4)


def test_cells_that_were_masked_in_training_are_the_ones_scored():
    def model(y, seen):
        with poutine.mask(mask=seen):
            walk(y)

    y, seen = series(), torch.arange(ALL) != 4
    guide = AutoDelta(model)
    level = guide(y, seen)["step"].cumsum(0)[4]
    result = evaluate(model, guide, (y, seen | True), past=(y, seen), num_samples=2)
    assert result.elpd == pytest.approx(dist.Normal(level, NOISE).log_prob(y[4]).item())


def test_what_does_not_extend_the_past_is_refused():
    y = series()
    for given in (y[PAST:], y.flip(0)):
        with pytest.raises(ValueError, match="training data followed by their future"):
            evaluate(walk, walk_guide, (given,), past=(y[:PAST],))


def test_the_training_rows_are_scored_with_the_guides_latents():
    y = series()
    guide = AutoDelta(walk, init_loc_fn=lambda site: torch.ones(site["fn"].shape()))
    guide(y)
    exact = dist.Normal(torch.ones(len(y)).cumsum(0), NOISE).log_prob(y)
    torch.testing.assert_close(
        log_likelihood(walk, guide, (y,), past=(y,), num_samples=1)[0], exact
    )


@pytest.mark.parametrize("hides_values", [False, True])
def test_masked_cells_of_the_training_rows_are_scored_with_their_latents(hides_values):
    def model(y, mask):
        with pyro.plate("users", len(y), dim=-2):
            taste = standard("taste")
            with pyro.plate("films", y.shape[1]), pyro.poutine.mask(mask=mask):
                pyro.sample("y", dist.Normal(taste, 1.0), obs=y)

    y, mask = torch.randn(4, 6), torch.rand(4, 6) < 0.5
    train, test = ((y * m if hides_values else y, m) for m in (mask, ~mask))
    guide = AutoDelta(model, init_loc_fn=lambda site: torch.ones(site["fn"].shape()))
    guide(*train)
    with pytest.raises(ValueError, match="'taste'.*masked cells.*past="):
        evaluate(model, guide, test)
    got = log_likelihood(model, guide, test, past=train, num_samples=1)[0]
    torch.testing.assert_close(got, dist.Normal(1.0, 1.0).log_prob(y[~mask]))


def test_a_future_that_cannot_be_drawn_or_set_apart_is_refused():
    def process(y):
        prior = dist.MultivariateNormal(0 * y, torch.eye(len(y)) + 1)
        pyro.sample("y", dist.Normal(pyro.sample("f", prior), 1.0).to_event(1), obs=y)

    with pytest.raises(ValueError, match="future of 'f'.*independent steps"):
        evaluate(process, AutoNormal(process), (series(),), past=(series()[:PAST],))
    case = ZOO["enumerated_hidden_markov"]()
    y, lengths, _ = case.args
    with pytest.raises(ValueError, match="enumerated variable joins them"):
        evaluate(case.model, case.guide, (y, lengths), past=(y[:, :2], lengths))


@pytest.mark.parametrize("how", ["test data", "rolling folds"])
def test_compare_scores_a_future_that_follows_its_training_data(how):
    def make():
        return walk, filtering_guide

    y, options = series(), {"losses": {"a": PAC2Bayes()}, "num_steps": 1, "num_samples": 20_000}
    if how == "test data":
        result = compare(make, (y[:PAST],), (y,), **options)
    else:
        result = compare(make, (y,), folds=[(range(PAST), range(PAST, ALL))], **options)
        assert list(result.pointwise.index) == list(range(PAST, ALL))
    assert result.pointwise["a"].tolist() == pytest.approx(kalman(y)[0].tolist(), abs=0.06)
    with pytest.raises(ValueError, match="'step'.*directly follow its training rows"):
        compare(make, (y,), folds=2, **options)


@pytest.mark.parametrize("model", [walk, event_walk, loop_walk])
@pytest.mark.parametrize("slip", ["one more", "one fewer", "a slid window", "another series"])
@pytest.mark.sweep
def test_a_past_that_the_fit_did_not_have_is_refused(model, slip):
    y = series()
    trained = fit(model, AutoNormal(model), (y[:PAST],), num_steps=1)
    whole, length = {
        "one more": (y, PAST + 1),
        "one fewer": (y, PAST - 1),
        "a slid window": (y[1:], PAST),
        "another series": (-y, PAST),
    }[slip]
    past = (whole[:length],)
    for use, given in [("evaluate", (whole,)), ("predict", (whole,)), ("predict", past)]:
        with pytest.raises(
            ValueError, match="not the data that the guide was trained on.*new guide"
        ):
            getattr(trained, use)(given, past=past)
    pyro.clear_param_store()
    again = fit(model, AutoNormal(model), past, num_steps=1)
    scores = log_likelihood(model, again.guide, (whole,), past=past, num_samples=2)
    assert scores.shape == (2, len(whole) - length)


def test_a_past_of_another_length_is_refused_after_the_users_own_loop():
    y, guide = series(), AutoNormal(walk)
    guide(y[:PAST])
    with pytest.raises(ValueError, match="its values of 'step' belong to those alone"):
        evaluate(walk, guide, (y,), past=(y[: PAST + 1],))


def filtering_guide(y):
    pyro.param("unused", torch.zeros(()))
    walk_guide(y)


def test_a_guide_that_computes_its_latents_takes_any_past():
    y = series()
    trained = fit(walk, filtering_guide, (-y[:5],), num_steps=1)
    result = trained.evaluate((y,), past=(y[:PAST],), num_samples=20_000)
    torch.testing.assert_close(result.pointwise, kalman(y)[0], atol=0.06, rtol=0)


def test_validation_scores_the_future_of_the_training_data():
    y = series()
    trained = fit(walk, filtering_guide, (y[:PAST],), num_steps=1, validation=(y,))
    expected = float(kalman(y)[0].mean())
    assert trained.history["validation"].item() == pytest.approx(expected, abs=0.15)


def test_an_unrelated_series_is_validated_in_a_callback():
    y, guide, scores = series()[:PAST], AutoNormal(walk), []
    with pytest.raises(ValueError, match="training points' 'step'.*from_prior in a callback"):
        fit(walk, guide, (y,), num_steps=1, validation=(-y,))

    def callback(step, loss):
        scores.append(evaluate(walk, guide, (-y,), from_prior=["step"], num_samples=20_000))

    fit(walk, guide, (y,), num_steps=1, callback=callback)
    spread = (STEP**2 * torch.arange(1, PAST + 1) + NOISE**2).sqrt()
    expected = dist.Normal(0.0, spread).log_prob(-y)
    torch.testing.assert_close(scores[0].pointwise, expected, atol=0.15, rtol=0)


def test_from_prior_may_name_a_latent_that_only_the_future_has():
    y = series()
    options = {"past": (y[:PAST],), "num_samples": 20_000, "seed": 0}
    named = evaluate(loop_walk, loop_guide, (y,), from_prior=[f"level_{PAST}"], **options)
    torch.testing.assert_close(named.pointwise, kalman(y)[0], atol=0.06, rtol=0)
    with pytest.raises(ValueError, match="'levl', but the model has no such latent"):
        log_likelihood(loop_walk, loop_guide, (y,), from_prior=["levl"], **options)


def autoregression(y):
    before = torch.tensor(0.0)
    for t in range(len(y)):
        before = pyro.sample(f"y{t}", dist.Normal(0.5 * before, 1.0), obs=y[t])


@pytest.mark.parametrize(("stand_in", "observed"), [(99.0, "draw"), (torch.nan, "keep")])
def test_a_forecast_reads_its_own_draws_and_not_the_stand_ins(stand_in, observed):
    y = torch.tensor([1.0, 8.0, stand_in, stand_in])
    options = {"past": (y[:2],), "observed": observed, "num_samples": 4000}
    draws = predict(autoregression, lambda y: None, (y,), **options)
    future = torch.stack([draws["y2"], draws["y3"]])
    torch.testing.assert_close(future.mean(1), torch.tensor([4.0, 2.0]), atol=0.08, rtol=0)
    torch.testing.assert_close(
        future.cov(), torch.tensor([[1, 0.5], [0.5, 1.25]]), atol=0.1, rtol=0
    )


@pytest.mark.parametrize("model", [walk, event_walk])
def test_nan_stands_for_the_future_and_the_latents_keep_their_past(model):
    y, guide = series().index_fill(0, torch.arange(PAST, ALL), torch.nan), AutoDelta(model)
    steps = guide(y[:PAST])["step"].detach()
    draws = predict(model, guide, (y,), past=(y[:PAST],), observed="keep", num_samples=4000)
    assert torch.equal(draws["y"][0, :PAST], y[:PAST])
    torch.testing.assert_close(draws["step"].reshape(-1, ALL)[0, :PAST], steps)
    spread = (STEP**2 * torch.arange(1, 4) + NOISE**2).sqrt()
    torch.testing.assert_close(draws["y"][:, PAST:].std(0), spread, atol=0, rtol=0.06)


def test_a_horizon_may_be_a_number():
    def model(y, horizon=0):
        level = standard("step", len(y) + horizon).cumsum(-1)
        pyro.sample("y", dist.Normal(level[: len(y)], NOISE).to_event(1), obs=y)
        pyro.deterministic("last", level[-1])

    trained = fit(model, AutoNormal(model, init_scale=1e-6), (series(),), num_steps=1)
    last = trained.predict((series(), 4), past=(series(),), num_samples=4000)["last"]
    assert last.std() == pytest.approx(2, rel=0.06)


@pytest.mark.parametrize("is_summed", [False, True])
def test_a_data_factor_outside_a_plate_has_only_its_future_scored(is_summed):
    def model(y):
        terms = dist.Normal(0.0, 1.0).log_prob(y)
        pyro.factor("f", terms.sum() if is_summed else terms)

    y, options = series(), {"data_sites": ["f"], "num_samples": 2}
    result = evaluate(model, lambda y: None, (y,), past=(y[:PAST],), **options)
    assert result.elpd == pytest.approx(float(dist.Normal(0.0, 1.0).log_prob(y[PAST:]).sum()))


def test_a_series_without_its_values_is_not_restarted():
    def model(time, y=None):
        with pyro.plate("time", len(time)):
            pyro.sample("y", dist.Normal(standard("step").cumsum(-1), NOISE), obs=y)

    time = torch.arange(ALL)
    trained = fit(model, AutoNormal(model), (time[:PAST], series()[:PAST]), num_steps=1)
    with pytest.raises(ValueError, match="pass the training data as past"):
        trained.predict((time[PAST:],))
    for future in (time + PAST, time[:PAST] + PAST):
        with pytest.raises(ValueError, match="must begin with the training rows.*'time'"):
            trained.predict({"time": future}, past=(time[:PAST], series()[:PAST]))
    draws = trained.predict((time,), past=(time[:PAST], series()[:PAST]), num_samples=3)
    assert draws["y"].shape == (3, ALL)


def test_a_forecast_that_would_forget_its_past_is_refused():
    def chain(y):
        state = torch.zeros(())
        for t in pyro.markov(range(len(y))):
            fn = dist.Bernoulli(0.01 + 0.98 * state)
            state = pyro.sample(f"s{t}", fn, infer={"enumerate": "parallel"})
            pyro.sample(f"y{t}", dist.Normal(10 * state, 1.0), obs=y[t])

    def joint(y):
        pyro.sample("y", dist.MultivariateNormal(torch.zeros(len(y)), torch.eye(len(y))), obs=y)

    y = torch.tensor([10.0, 10.0, torch.nan])
    for model, message in [(chain, "'s0', which the model enumerates"), (joint, "one joint")]:
        with pytest.raises(ValueError, match=message):
            predict(model, lambda y: None, (y,), past=(y[:2],))
    with pytest.warns(PAC2Warning, match="future of 'y' cannot be drawn"):
        predict(joint, lambda y: None, (y.nan_to_num(),), past=(y[:2],))
