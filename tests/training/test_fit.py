import math
import sys

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, RenyiELBO, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.optim import Adam, ExponentialLR
from torch.utils.data import DataLoader, TensorDataset

from harness import assert_unchanged, snapshot
from pyro_pac2m import PAC2Bayes, PACmBayes, fit
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.engines.compiling import kernel
from pyro_pac2m.training.convergence import has_settled
from zoo import N, data, location, location_guide, regression


def quiet_fit(*args, **options):
    return fit(*args, progress=False, **options)


@pytest.mark.parametrize(
    "make",
    [
        PAC2Bayes,
        Trace_ELBO,
        TraceMeanField_ELBO,
        RenyiELBO,
        lambda: Trace_ELBO().differentiable_loss,
    ],
)
@pytest.mark.parametrize(
    "optim", [lambda: None, lambda: Adam({"lr": 0.01}), lambda: lambda p: torch.optim.Adam(p, 0.01)]
)
def test_it_takes_the_steps_of_svi(make, optim):
    svi = SVI(location, location_guide, Adam({"lr": 0.01}), make())
    want = [svi.step(data()) for _ in range(5)], snapshot()
    pyro.clear_param_store()
    result = quiet_fit(
        location, location_guide, (data(),), loss=make(), optim=optim(), num_steps=5, seed=0
    )
    torch.testing.assert_close((result.history["loss"].tolist(), snapshot()), want)


@pytest.mark.parametrize("start", [data(3, 2), data(2, 3).T, data(3, 2).float()])
def test_the_default_optimiser_is_adam_for_any_layout_and_changing_parameters(start):
    def guide(y, with_extra):
        shift = pyro.param("extra", start.clone()).sin().sum() if with_extra else 0.0
        pyro.sample("mu", dist.Normal(pyro.param("loc", torch.zeros(())) + shift, 1.0))

    def model(y, with_extra):
        location(y)

    batches, results = [(data(), True), (data(), False), (data(), True)], []
    for optim in (None, Adam({"lr": 0.01})):
        pyro.clear_param_store()
        quiet_fit(model, guide, batches, optim=optim, num_steps=7, seed=0)
        results.append(snapshot())
    torch.testing.assert_close(*results)


def test_it_finds_the_conjugate_posterior_and_says_when_it_has():
    y = data() + 5
    options = {"loss": PAC2Bayes(variance_weight=0), "seed": 0}
    assert not quiet_fit(location, location_guide, (y,), num_steps=100, **options).converged
    assert quiet_fit(
        location, location_guide, (y,), num_steps=500, lr=0.1, final_lr=0.001, **options
    ).converged
    assert pyro.param("loc").item() == pytest.approx(float(y.sum()) / (N + 1), abs=0.03)
    assert pyro.param("scale").item() == pytest.approx((N + 1) ** -0.5, abs=0.03)


@pytest.mark.parametrize("phase", np.linspace(0, 6, 7))
@pytest.mark.parametrize("slope", [0.0, 0.02, -0.02])
def test_a_smooth_wander_has_converged_and_a_trend_has_not(phase, slope):
    checkpoints = np.arange(50)
    curve = slope * checkpoints + 0.02 * np.sin(phase + checkpoints / 2)
    assert has_settled(pd.Series(curve)) == (slope == 0)


@pytest.mark.parametrize(
    "source", [list, iter, lambda b: DataLoader(TensorDataset(torch.cat([y for (y,) in b])), 4)]
)
def test_it_goes_round_the_batches(source):
    sizes = []

    def loss(model, guide, y):
        sizes.append(len(y))
        return Trace_ELBO().differentiable_loss(model, guide, y)

    quiet_fit(
        location, location_guide, source([(y,) for y in data(10).split(4)]), loss=loss, num_steps=7
    )
    assert sizes == [4, 4, 2, 4, 4, 2, 4]


def test_a_nan_stops_it_before_the_parameters_are_spoiled():
    batches = [(data(),), (data(),), (data() * math.nan,)]
    with pyro.validation_enabled(False), pytest.warns(UserWarning, match="NaN"):
        with pytest.raises(FloatingPointError, match="At step 2"):
            quiet_fit(location, location_guide, batches, num_steps=5)
    assert all(value.isfinite() for value in snapshot().values())


def test_arrays_and_frames_become_tensors(float32):
    frame = pd.DataFrame({"a": [1, 2], "b": [True, False], "c": pd.array([1, None], dtype="Int64")})
    given = frame, frame["a"], frame["b"], np.array([0.5, 1.5])[::-1], 3
    x, index, mask, y, number = Batches(given).single.args
    torch.testing.assert_close(x, torch.tensor([[1, 1, 1], [2, 0, math.nan]]), equal_nan=True)
    assert (index.dtype, mask.dtype, y.dtype, number) == (torch.long, torch.bool, torch.float32, 3)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (
            (pd.DataFrame({"a": [1.0], "city": ["x"], "kind": pd.Categorical([1])}),),
            {},
            r"\['city', 'kind'\]",
        ),
        ((np.array(["a"]),), {}, r"data\[0\]"),
        ([np.zeros((3, 2)), np.zeros(3)], {}, "a tuple such as"),
        ([], {}, "empty"),
        ((), {"num_steps": 0}, "num_steps"),
        ((), {"lr": -1}, "lr"),
        ((), {"lr": 0.1, "optim": Adam({})}, "With optim"),
        ((), {"loss": Trace_ELBO}, r"Trace_ELBO\(\)"),
        ((), {"loss": Trace_ELBO(), "compile": True}, "variance_weight=0"),
    ],
)
def test_bad_input_is_named(given, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quiet_fit(regression, location_guide, given, **options)


@pytest.mark.parametrize("progress", [True, False])
@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_progress_bar_shows_only_on_a_terminal(progress, is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    fit(location, location_guide, (data(),), num_steps=3, progress=progress)
    assert ("3/3" in capsys.readouterr().err) == (progress and is_terminal)


@pytest.mark.parametrize("loss", [Trace_ELBO(), PAC2Bayes(), PAC2Bayes(compile=True)])
def test_a_gradient_that_is_not_finite_is_never_applied(loss, monkeypatch):
    monkeypatch.setattr(kernel, "compile_graph", lambda graph, *_: graph)

    def model(y, gate):
        location(y + (gate * pyro.param("root", torch.ones(()))).sqrt())

    good, bad = (data(), torch.tensor(1.0)), (data(), torch.tensor(0.0))
    quiet_fit(model, location_guide, good, loss=loss, num_steps=3)
    before = snapshot()
    with pytest.raises(FloatingPointError, match="At step 0, the gradient of 'root' is not finite"):
        quiet_fit(model, location_guide, bad, loss=loss, num_steps=3)
    assert_unchanged(before)


def test_under_autocast_it_follows_its_own_updates(float32):
    def bias(caches):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        layer = torch.nn.Linear(1, 1)

        def model(y):
            location(y - pyro.module("layer", layer)(torch.ones(N, 1))[:, 0].float())

        with torch.autocast("cpu", cache_enabled=caches):
            quiet_fit(model, location_guide, (data(),), num_steps=9, lr=0.5)
        return layer.bias.item()

    assert bias(True) == bias(False)


def test_sparse_gradients_train_with_the_default_optimiser():
    table = torch.nn.Embedding(N + 1, 1, sparse=True)
    start = table.weight.detach().clone()

    def model(y):
        location(y - pyro.module("table", table)(torch.arange(N))[:, 0])

    result = quiet_fit(model, location_guide, (data(),), num_steps=2)
    assert (table.weight != start)[:, 0].tolist() == [True] * N + [False]
    assert result.loss.explain(model, location_guide, data()).engine == "vmap"


def test_a_scheduler_steps():
    optim = ExponentialLR({"optimizer": torch.optim.SGD, "optim_args": {"lr": 0.08}, "gamma": 0.5})
    quiet_fit(location, location_guide, (data(),), optim=optim, num_steps=3)
    assert [scheduler.get_last_lr() for scheduler in optim.optim_objs.values()] == [[0.01]] * 2


def test_a_compiled_fit_trains_the_given_loss_and_calls_a_subclass(monkeypatch):
    monkeypatch.setattr(kernel, "compile_graph", lambda graph, *_: graph)

    class Counting(PAC2Bayes):
        calls = 0

        def loss_and_grads(self, *args):
            Counting.calls += 1
            return super().loss_and_grads(*args)

    def anneal(step, value):
        loss.kl_weight = step + 2.0

    for loss in (PAC2Bayes(), Counting()):
        options = {"loss": loss, "compile": True, "callback": anneal, "num_steps": 4}
        last = quiet_fit(location, location_guide, (data(),), **options).history["loss"].iloc[-1]
        data_term, correction, kl, _ = loss.terms
        assert last == pytest.approx(float(4 * kl - data_term - correction))
        assert loss.stepper.compiler.compiled_steps and not loss.compile
    assert Counting.calls == 4


@pytest.mark.parametrize("loss", [PAC2Bayes, PACmBayes])
def test_an_obs_mask_that_nothing_reads_trains_as_a_mask_does(loss):
    def model(y, seen, imputes):
        level = pyro.sample("level", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(y)), poutine.mask(mask=imputes or seen):
            pyro.sample("y", dist.Normal(level, 1.0), obs=y, obs_mask=seen if imputes else None)

    y, seen, spreads = 3 * torch.randn(100), torch.arange(100) < 50, []
    for imputes in (False, True):
        pyro.clear_param_store()
        guide = fit(model, AutoNormal(model), (y, seen, imputes), loss=loss(), seed=0).guide
        spreads.append(guide.scales.level.item())
    assert spreads[1] == pytest.approx(spreads[0], rel=0.15)
