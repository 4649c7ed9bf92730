"""A fit keeps what it has learned: through later training, and in another process."""

import copy
import math
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal

from pyro_pac2m import Fit, PAC2Bayes, compare, fit, predict, to_bayesian
from zoo import data, location, location_guide, standard

pytestmark = pytest.mark.filterwarnings("ignore:More draws")
QUICK = {"num_steps": 5, "lr": 0.2, "progress": False}
SCRIPT = """
import pickle, sys, torch
torch.set_default_dtype(torch.float64)
fits, test = pickle.load(sys.stdin.buffer)
print(*(fit.evaluate(test, num_samples=20, seed=0).mlpd for fit in fits))
"""


def network():
    return torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1)).double()


NET, OTHER = network(), network()


def with_networks(y):
    x, mean = torch.arange(len(y))[:, None] * 1.0, standard("mu")
    for name, net in [("net", NET), ("other", OTHER)]:
        mean = mean + pyro.module(name, net.train(len(y) > 4))(x)[:, 0]
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def score(result):
    return result.evaluate((data(4) + 3,), num_samples=20, seed=0).mlpd


@pytest.mark.slow
def test_a_fit_takes_its_parameters_to_another_process():
    test, fits = (data(4) + 3,), []
    pairs = [(location, location_guide), *((m, AutoNormal(m)) for m in (location, with_networks))]
    for pair in pairs:
        pyro.clear_param_store()
        fits.append(fit(*pair, (data() + 3,), **QUICK))
    scores = list(map(score, fits))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output(
        [sys.executable, "-c", SCRIPT], input=pickle.dumps((fits, test)), env=environment
    )
    assert list(map(float, printed.split())) == pytest.approx(scores)


def with_offset(y):
    offset = pyro.param("offset", torch.zeros(()))
    pyro.poutine.trace(location)(y - offset)
    return offset


def test_a_loaded_model_keeps_its_own_parameters():
    result = fit(with_offset, AutoNormal(with_offset), (data() + 3,), num_steps=3, lr=0.2)
    offset, saved = pyro.param("offset").item(), pickle.dumps(result)
    pyro.clear_param_store()
    assert pickle.loads(saved).model(data()).item() == offset != 0


@pytest.mark.parametrize("route", [lambda f: f, copy.copy, lambda f: pickle.loads(pickle.dumps(f))])
@pytest.mark.parametrize("clears", [False, True])
@pytest.mark.parametrize("kind", ["hand-written", "networks"])
@pytest.mark.sweep
def test_later_training_changes_no_answer(kind, clears, route):
    model = with_networks if kind == "networks" else location
    guide = AutoNormal(model) if kind == "networks" else location_guide
    first = fit(model, guide, (data() + 3,), **QUICK)
    want = score(first)
    if clears:
        pyro.clear_param_store()
    second = fit(model, guide, (data() - 3,), **QUICK)
    live = copy.deepcopy((NET.state_dict(), dict(pyro.get_param_store().named_parameters())))
    assert score(route(first)) == want != score(second)
    now = NET.state_dict(), dict(pyro.get_param_store().named_parameters())
    torch.testing.assert_close(now, live)


def test_a_fit_keeps_a_parameter_that_was_hidden_from_training():
    def model(y):
        with pyro.poutine.block():
            offset = pyro.param("offset", torch.zeros(())).detach()
        location(y - offset)

    pyro.param("offset", torch.tensor(3.0)), pyro.param("unrelated", torch.zeros(9))
    result = fit(model, location_guide, (data() + 3,), **QUICK)
    want = score(result)
    pyro.clear_param_store()
    assert score(result) == want > -2.5 and "unrelated" not in result._parameters.store["params"]


@pytest.mark.parametrize("source", ["compare", "pickle"])
def test_training_goes_on_from_any_fit(source):
    train = (data() + 3,)
    if source == "compare":
        found = compare(
            lambda: (location, location_guide), train, (data(),), num_samples=9, **QUICK
        )
        first = found.fits["PAC2Bayes"]
    else:
        stored = pickle.dumps(fit(with_networks, AutoNormal(with_networks), train, **QUICK))
        fit(with_networks, AutoNormal(with_networks), (data() - 9,), **QUICK)
        first = pickle.loads(stored)
    pyro.clear_param_store()
    want, optim = score(first), pyro.optim.Adam(lambda name: {"lr": 1e-4})
    second = fit(first.model, first.guide, train, num_steps=1, optim=optim)
    assert optim.get_state().keys() == first.guide.own_store["params"].keys()
    assert score(first) == want != score(second) == pytest.approx(want, abs=0.1)


def test_a_module_that_is_gone_is_named(monkeypatch):
    stored = pickle.dumps(fit(with_networks, AutoNormal(with_networks), (data(),), **QUICK))
    monkeypatch.setitem(globals(), "OTHER", None)
    opened = pickle.loads(stored)
    assert len(opened.history) == QUICK["num_steps"]
    with pytest.raises(ValueError, match="has trained 'other.*is not found here"):
        opened.evaluate((data(),))
    monkeypatch.undo()
    assert math.isfinite(pickle.loads(stored).evaluate((data(),)).elpd)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine without a GPU")
def test_a_fit_from_a_gpu_opens_without_one(monkeypatch):
    result = fit(location, AutoNormal(location), (data(),), **QUICK)
    with monkeypatch.context() as patch:  # each tensor is stored as a GPU's would be
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        plain = pickle.dumps(result)
        patch.setattr(Fit, "_is_on_accelerator", lambda self: True)
        stored = pickle.dumps(result)
    with pytest.raises(RuntimeError, match="CUDA"):
        pickle.loads(plain)
    assert score(pickle.loads(stored)) == score(result)


def test_an_autoguide_goes_on_from_its_own_fit_once_the_store_is_cleared():
    first = fit(location, AutoNormal(location), (data() + 3,), **QUICK)
    want = first.guide.median()["mu"].item()
    pyro.clear_param_store()
    fit(location, AutoNormal(location), (data() - 3,), **QUICK)
    pyro.clear_param_store()
    again = fit(first.model, first.guide, (data() + 3,), num_steps=1, lr=1e-4)
    assert again.guide.median()["mu"].item() == pytest.approx(want, abs=1e-3)


def from_compare(train):
    losses = {"only": PAC2Bayes()}
    make = lambda: (location, AutoNormal(location))  # noqa: E731
    return compare(make, train, (-train[0],), losses=losses, num_samples=9, **QUICK).fits["only"]


SOURCES = {
    "fit": lambda train: fit(location, AutoNormal(location), train, seed=0, **QUICK),
    "compare": from_compare,
    "pickle": lambda train: pickle.loads(pickle.dumps(from_compare(train))),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_method_is_the_function_with_the_same_defaults(source):
    train = (data() + 3,)
    result, options = SOURCES[source](train), {"num_samples": 8, "seed": 0}
    draws = result.predict(train, **options)
    torch.testing.assert_close(draws, predict(result.model, result.guide, train, **options))
    assert draws["y"].std(0).min() > 0


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_fit_keeps_its_dtype(source, dtype):
    train = (data().numpy(),)
    torch.set_default_dtype(dtype)
    result = SOURCES[source](train)
    torch.set_default_dtype(other := ({torch.float32, torch.float64} - {dtype}).pop())
    assert result.predict(train, num_samples=2)["y"].dtype == dtype
    assert torch.get_default_dtype() == other


def test_a_fit_keeps_its_loss():
    result = fit(location, location_guide, (data(),), loss=(loss := PAC2Bayes(4)), **QUICK)
    loss.kl_weight = 10.0
    assert result.loss.kl_weight == 1 and result.loss.terms == loss.terms


def test_a_fit_keeps_parameters_that_are_in_no_store():
    with pyro.settings.context(module_local_params=True):
        guide = AutoNormal(location)
        first = fit(location, guide, (data() + 3,), **QUICK)
        want = score(first)
        second = fit(location, guide, (data() - 3,), **QUICK)
        assert score(first) == score(pickle.loads(pickle.dumps(first))) == want != score(second)


def test_ctrl_c_leaves_the_best_checkpoint():
    def stop(step, loss):
        if step == 40:
            raise KeyboardInterrupt

    guide, options = AutoNormal(location), {"num_steps": 50, "lr": 0.1, "progress": False}
    held = {"validation": (torch.ones(20),), "patience": 50, "callback": stop}
    with pytest.raises(KeyboardInterrupt):
        fit(location, guide, (torch.full((50,), 4.0),), seed=0, **options, **held)
    assert guide.median()["mu"].item() == pytest.approx(1, abs=0.2)


def test_threads_get_the_answers_of_their_own_fits():
    fits = [from_compare((data() + shift,)) for shift in (3, -3)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(score, fits * 3)) == list(map(score, fits)) * 3


class Centred(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, y):
        location(y - self.centre)


@pytest.mark.parametrize("route", [lambda f: f, lambda f: pickle.loads(pickle.dumps(f))])
def test_a_fit_keeps_a_buffer_that_is_assigned_anew(route):
    model = Centred()
    result = fit(model, location_guide, (data() + 3,), **QUICK)
    want = score(result)
    model.centre = torch.tensor(5.0)
    assert score(route(result)) == want and model.centre == 5


LAYER = None


def with_layer(y):
    mean = standard("mu") + LAYER(torch.ones(len(y), 1))[:, 0]
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def test_a_fit_opens_before_its_network_is_converted(monkeypatch):
    monkeypatch.setitem(globals(), "LAYER", to_bayesian(torch.nn.Linear(1, 1)))
    result = fit(with_layer, location_guide, (data() + 3,), **QUICK)
    want, stored = score(result), pickle.dumps(result)
    pyro.clear_param_store()
    monkeypatch.setitem(globals(), "LAYER", torch.nn.Linear(1, 1))
    opened = pickle.loads(pickle.dumps(pickle.loads(stored)))
    with pytest.raises(ValueError, match="call to_bayesian"):
        score(opened)
    to_bayesian(LAYER)
    assert score(opened) == want
