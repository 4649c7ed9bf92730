"""A fast engine never changes an answer, and never damages a model."""

import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_sample
from pyro.optim import Adam
from torch import nn

from harness import Draws, K, load_store
from pyro_pac2m import PAC2Bayes, PAC2Warning
from pyro_pac2m._runtime.vmap import is_batched, unbatch
from pyro_pac2m.engines import guard
from zoo import GUIDES, ZOO, N, data, location, location_guide, regression, schools, standard


def through(function):
    def model(y):
        mean = function(standard("mu"))
        with pyro.plate("data", N):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    return model


def checked_engine(model, guide=location_guide):
    draws = Draws(PAC2Bayes(K, variance_weight=0), model, guide, data())
    draws.assert_matches(draws.elbo())
    return draws.explanation.engine


def test_an_uninitialised_guide_starts_on_the_fast_engine():
    guide, loss, args = AutoNormal(regression), PAC2Bayes(), (data(N, 3), data())
    SVI(regression, guide, Adam({}), loss).step(*args)
    assert loss.explain(regression, guide, *args).engine == "vmap"
    assert guide.locs.weight.shape == (3,) and np.isfinite(
        Trace_ELBO().loss(regression, guide, *args)
    )


@pytest.mark.parametrize("vectorize", [None, True])
def test_a_parameter_that_is_made_later_has_its_plain_shape(vectorize):
    model = through(lambda mu: mu + pyro.param("offset", lambda: mu.detach() + torch.randn(())))
    loss = PAC2Bayes(vectorize_particles=vectorize)
    for _ in range(3):
        pyro.clear_param_store()
        loss.loss_and_grads(model, location_guide, data())
        assert pyro.param("offset").shape == () and pyro.param("offset").grad is not None
        loss.loss(model, location_guide, data())


@pytest.mark.parametrize("start", [0, 2])
def test_a_kept_tensor_is_plain_afterwards(start):
    box, loss = SimpleNamespace(step=0, average=torch.zeros(())), PAC2Bayes()

    def keep(mu):
        if box.step >= start:
            box.mu, box.average = mu, 0.9 * box.average + 0.1 * mu.detach()
        return mu

    model = through(keep)
    for box.step in range(4):
        loss.loss_and_grads(model, location_guide, data())
    assert loss.explain(model, location_guide, data()).engine == "vmap"
    assert not is_batched(box.mu) and box.mu.shape == box.average.shape == ()
    assert np.isfinite(Trace_ELBO().loss(model, location_guide, data()))


def test_a_running_average_that_feeds_back_runs_in_the_loop():
    box = SimpleNamespace(average=torch.zeros(()))

    def feed_back(mu):
        box.average = 0.5 * box.average + 0.5 * mu.detach()
        return mu + box.average

    assert PAC2Bayes().explain(through(feed_back), location_guide, data()).engine == "loop"
    assert box.average.shape == ()


@pytest.mark.parametrize("name", GUIDES)
@pytest.mark.filterwarnings("ignore::pyro_pac2m.PAC2Warning")
def test_a_trained_guide_predicts_and_survives_saving(name, tmp_path):
    """Flows keep caches, and messenger guides their traces."""
    guide = GUIDES[name](schools)
    svi = SVI(schools, guide, Adam({"lr": 0.01}), PAC2Bayes(K))
    for _ in range(3):
        svi.step(data())

    def predict(guide):
        pyro.set_rng_seed(1)
        return Predictive(schools, guide=guide, num_samples=3, return_sites=["theta"])(data())

    before = predict(guide)
    assert np.isfinite(Trace_ELBO().loss(schools, guide, data()))
    pyro.get_param_store().save(tmp_path / "store")
    pyro.clear_param_store()
    pyro.set_rng_seed(0)  # a flow's permutation is no parameter
    load_store(tmp_path / "store")
    fresh = GUIDES[name](schools)
    fresh(data())
    if name in ("AutoIAFNormal", "AutoNormalizingFlow", "AutoStructured"):
        # Pyro does not load plain modules from the store.
        fresh.load_state_dict(guide.state_dict())
    torch.testing.assert_close(predict(fresh), before)


@pytest.mark.parametrize("draw", [np.random.rand, random.random, np.random.default_rng(0).random])
def test_outside_randomness_runs_in_the_loop(draw):
    loss = PAC2Bayes()
    assert loss.explain(through(lambda mu: mu + draw()), location_guide, data()).engine == "loop"


def test_outside_randomness_that_starts_later_is_drawn_for_each_particle():
    box, loss, drawn = SimpleNamespace(is_on=False), PAC2Bayes(5), []

    def noise(mu):
        if box.is_on:
            drawn.append(np.random.rand())
            return 0 * mu + drawn[-1]
        return mu

    loss.loss(model := through(noise), location_guide, data())
    box.is_on = True
    loss.loss(model, location_guide, data())
    means = torch.tensor(drawn[-5:])[:, None]
    torch.testing.assert_close(
        loss.stepper.summands.log_lik, dist.Normal(means, 1).log_prob(data())
    )
    assert len(means.unique()) == 5


def by_float(mu):
    try:
        return mu * float(mu.detach())
    except (RuntimeError, ValueError):
        return mu


def detached_if_possible(mu):
    try:
        return torch.tensor(mu.item()) + 0.5 * (mu - mu.detach())
    except RuntimeError:
        return mu


def ignores_the_result_of_a_draw(mu):
    noise = torch.zeros(())
    noise.normal_()
    return mu + noise


@pytest.mark.parametrize(
    "function",
    [
        lambda mu: 2 * mu if mu.requires_grad else mu,
        lambda mu: mu.detach() if mu.requires_grad else mu,
        by_float,
        detached_if_possible,
        ignores_the_result_of_a_draw,
        lambda mu: mu if mu > 0 else -2 * mu,
    ],
)
def test_code_that_vmap_changes_gets_the_right_answer(function):
    assert checked_engine(through(function)) != "vmap"


def test_running_statistics_move_once_a_step_as_under_trace_elbo():
    def run(loss, steps):
        norm, box = nn.BatchNorm1d(1), SimpleNamespace(total=torch.zeros(()))

        def scaled(mu):
            box.total = box.total + 1
            return mu * norm(data()[:, None])[:, 0]

        model = through(scaled)
        for _ in range(steps):
            loss.loss(model, location_guide, data())
        return norm.state_dict(), box.total

    # The first step has one plain run before it. The guard's own runs leave no trace in tensors.
    torch.testing.assert_close(run(PAC2Bayes(), 5), run(Trace_ELBO(), 6))


def test_a_counter_that_changes_the_answer_runs_in_the_loop():
    box = SimpleNamespace(calls=0)

    def annealed(mu):
        box.calls += 1
        return mu * box.calls / 10

    assert PAC2Bayes().explain(through(annealed), location_guide, data()).engine == "loop"


def test_a_later_error_is_the_models_own():
    box, loss = SimpleNamespace(size=N), PAC2Bayes()
    model = through(lambda mu: mu + torch.zeros(box.size))
    loss.loss(model, location_guide, data())
    box.size = N + 1
    with pytest.raises(ValueError, match="Shape mismatch inside plate"):
        loss.loss(model, location_guide, data())
    box.size = N
    assert loss.explain(model, location_guide, data()).engine == "vmap"


def test_a_requested_plate_that_mixes_particles_is_refused():
    model, loss = (
        through(lambda mu: mu.sum()),
        PAC2Bayes(K, vectorize_particles=True, variance_weight=0),
    )
    with pytest.warns(PAC2Warning, match="vectorize_particles=True gives wrong results.*'y'"):
        draws = Draws(loss, model, location_guide, data())
    draws.assert_matches(draws.elbo())


def test_mixing_that_starts_later_is_found():
    box, loss = SimpleNamespace(share=0.0), PAC2Bayes(vectorize_particles=True)
    model = through(lambda mu: mu + box.share * mu.mean())
    loss.loss(model, location_guide, data())
    box.share = 1.0
    with pytest.warns(PAC2Warning, match="wrong results"):
        loss.loss(model, location_guide, data())


@pytest.mark.parametrize("scale", [1e-3, 1e-4, 1e-5, 1e-6])
def test_rounding_under_a_narrow_guide_keeps_the_fast_engine(scale, float32):
    guide = AutoNormal(regression, init_loc_fn=init_to_sample, init_scale=scale)
    explanation = PAC2Bayes().explain(regression, guide, data(N, 3), data())
    assert explanation.engine == "vmap", explanation.reason


@pytest.mark.parametrize("name", ["plain", "vae", "Gamma_guide", "residuals", "factors_everywhere"])
def test_probing_leaves_no_trace_in_random_state(name):
    case, loss, seen = ZOO[name](), PAC2Bayes(), []
    for _ in range(2):
        pyro.set_rng_seed(3)
        value = loss.loss(case.model, case.guide, *case.args)
        seen.append((value, torch.rand(()).item(), np.random.rand(), random.random()))
    assert seen[0] == seen[1]


def test_vmap_draws_what_pyros_particle_plate_draws():
    values = []
    for loss in (PAC2Bayes(variance_weight=0), Trace_ELBO(16, 1, vectorize_particles=True)):
        pyro.set_rng_seed(0)
        values.append(loss.loss(location, location_guide, data()))
    assert values[0] == pytest.approx(values[1])


def test_a_model_that_runs_only_under_the_particle_plate():
    model, values = through(lambda mu: mu[:, 0, None]), []
    for loss in (PAC2Bayes(4, 1, None, True, variance_weight=0), Trace_ELBO(4, 1, None, True)):
        pyro.set_rng_seed(0)
        values.append(loss.loss(model, location_guide, data()))
    assert values[0] == pytest.approx(values[1])


def test_handlers_around_the_step_apply():
    loss = PAC2Bayes()
    pyro.set_rng_seed(0)
    plain = loss.loss(location, location_guide, data())
    pyro.set_rng_seed(0)
    with poutine.scale(scale=0.5):
        assert loss.loss(location, location_guide, data()) == pytest.approx(plain / 2)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model, step: (poutine.scale(model, 1 + step), "text"),
        lambda model, step: (poutine.condition(model, {"y": data() + step}), "text"),
        lambda model, step: (partial(model), "text"),
        lambda model, step: (lambda *args: model(*args), "text"),
        lambda model, step: (model, f"text {step}"),
    ],
)
def test_a_call_that_is_new_on_each_step_soon_takes_one_run_a_step(wrap):
    calls = []

    def model(y, text):
        calls.append(None)
        schools(y)

    loss, guide = PAC2Bayes(), AutoNormal(model)
    for step in range(8):
        calls.clear()
        wrapped, text = wrap(model, step)
        loss.loss(wrapped, guide, data(), text)
    assert len(calls) == 1


def test_the_loop_is_logged_once_with_its_reason(caplog):
    model, loss = through(lambda mu: torch.tensor(mu.item())), PAC2Bayes(variance_weight=0)
    for _ in range(3):
        loss.loss(model, location_guide, data())
        loss.loss(location, location_guide, data())
    PAC2Bayes(vectorize_particles=False).loss(model, location_guide, data())
    (record,) = caplog.records
    assert record.name == "pyro_pac2m" and "loop" in record.message and ".item()" in record.message


def test_vmap_steps_aside_when_torch_lacks_a_private_name(monkeypatch):
    monkeypatch.delattr(torch._C._functorch, "_add_batch_dim")
    with pytest.warns(PAC2Warning, match="lacks torch._C._functorch._add_batch_dim") as caught:
        engines = [checked_engine(location), checked_engine(through(lambda mu: mu.sum()))]
    assert engines == ["plate", "loop"] and len(caught) == 1


@pytest.mark.parametrize("vectorize", [None, True])
@pytest.mark.filterwarnings("ignore:vectorize_particles=True gives wrong results")
def test_a_branch_that_is_not_taken_yet_never_gets_the_plate(vectorize):
    model = through(lambda mu: mu * 99 / mu.abs().max() if mu.abs().max() > 99 else mu)
    explanation = PAC2Bayes(vectorize_particles=vectorize).explain(model, location_guide, data())
    assert explanation.engine == "loop" and "reads the value of 'mu'" in explanation.reason


def test_a_branch_that_starts_later_is_found_at_once():
    box, loss = SimpleNamespace(is_on=False), PAC2Bayes(vectorize_particles=True)
    model = through(lambda mu: mu - mu.mean() if box.is_on else mu)
    for _ in range(5):  # the next regular check is three steps away
        loss.loss(model, location_guide, data())
    box.is_on = True
    with pytest.warns(PAC2Warning, match="wrong results"):
        loss.loss(model, location_guide, data())


@pytest.mark.parametrize("barrier", [lambda mu: torch.where(mu > 0, 0, -3), lambda mu: mu > 0])
def test_a_factor_that_is_no_float(barrier):
    def with_barrier(mu):
        pyro.factor("barrier", barrier(mu))
        return mu

    assert checked_engine(through(with_barrier)) == "vmap"


def test_the_guards_own_trouble_means_the_loop(monkeypatch):
    monkeypatch.setattr(guard, "close", lambda *_, **__: 1 / 0)
    assert checked_engine(location) == "loop"


@pytest.mark.parametrize("is_first_step", [True, False])
def test_running_out_of_memory_names_a_cure_that_works(is_first_step):
    box = SimpleNamespace(is_tight=is_first_step)

    def hungry(mu):
        if box.is_tight and len(unbatch(mu)) > 4:
            torch.empty(2**55)
        return mu

    model, loss = through(hungry), PAC2Bayes()
    if not is_first_step:
        loss.loss(model, location_guide, data())
    box.is_tight = True
    with pytest.raises(torch.OutOfMemoryError, match="16 particles.*particle_chunk=4"):
        loss.loss_and_grads(model, location_guide, data())
    assert np.isfinite(PAC2Bayes(particle_chunk=4).loss_and_grads(model, location_guide, data()))
