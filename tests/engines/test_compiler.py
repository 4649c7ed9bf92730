"""A compiled step is the eager step, whatever changes between steps."""

import copy
import os
import subprocess
import sys
import warnings
from collections import deque
from dataclasses import make_dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI
from pyro.infer.autoguide import AutoNormal
from pyro.optim import Adam
from torch import nn

from harness import assert_unchanged, compiled_steps, snapshot
from pyro_pac2m import PAC2Bayes, PAC2Warning, PACmBayes, PointwiseLoss, fit
from pyro_pac2m.engines.compiling import kernel
from zoo import ZOO, N, Network, data, location, location_guide, standard

GLOBAL_SHIFT = 0.0


@pytest.fixture(autouse=True)
def graph_only(request, monkeypatch):
    """What can go stale is the captured graph. Tests named inductor also build the C++."""
    if "inductor" not in request.node.name:
        monkeypatch.setattr(kernel, "compile_graph", lambda graph, *_: graph)


class Twins:
    """Steps a compiled loss and an eager one on the same draws, and compares them."""

    def __init__(self, model, guide=location_guide, make=PAC2Bayes, **options):
        self.model, self.guide, self.steps = model, guide, 0
        self.compiled, self.eager = make(4, compile=True, **options), make(4, **options)

    def step(self, *args, times=1, **kwargs):
        for _ in range(times):
            self.steps += 1
            results = [
                self._run(loss, args, kwargs) for loss in (self.eager, self.eager, self.compiled)
            ]
            torch.testing.assert_close(results[2], results[1])

    def _run(self, loss, args, kwargs):
        pyro.set_rng_seed(self.steps)
        with poutine.trace(param_only=True) as seen:
            value = loss.loss_and_grads(self.model, self.guide, *args, **kwargs)
        grads = {}
        for name, node in seen.trace.nodes.items():
            param = node["value"].unconstrained()
            grads[name], param.grad = param.grad, None
        return value, grads, loss.terms

    @property
    def compiled_steps(self):
        return compiled_steps(self.compiled)


def shifted(shift):
    def model(y, *args, **kwargs):
        mean = standard("mu") + shift(*args, **kwargs)
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    return model


@pytest.mark.slow
def test_inductor_with_minibatches_new_data_and_annealing():
    def model(x, y):
        weight = standard("weight", 3, 2)
        with pyro.plate("data", len(x), subsample_size=8) as rows:
            mean = nn.functional.linear(x[rows], weight).tanh().sum(-1)
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y[rows])

    twins = Twins(model, AutoNormal(model))
    for step in range(1, 7):
        for loss in (twins.compiled, twins.eager):
            loss.kl_weight, loss.variance_weight = step / 6, 6 / step
        twins.step(torch.randn(50, 2), torch.randn(50))
    assert twins.compiled_steps == 5


def test_inductor_reads_the_tensors_that_a_model_holds_afresh():
    shift, table = torch.zeros(()), data(N, 2)
    numbers = [1.0]
    twins = Twins(shifted(lambda: shift + table[:, 1] * torch.tensor(numbers[0])))
    twins.step(data(), times=5)
    shift.add_(1)
    twins.step(data())
    assert twins.compiled_steps == 5
    table.data = table.T.contiguous().T  # the same object and values, in another layout
    twins.step(data())
    assert twins.compiled_steps == 5
    table.data = table.contiguous()
    numbers[0] = 2.0  # the compiler's cache must tell the two graphs apart
    twins.step(data(), times=3)
    assert twins.compiled_steps == 7


@pytest.mark.slow
def test_inductor_makes_the_eager_steps_bernoulli_draws():
    case = ZOO["subsampled_bernoulli"]()
    twins = Twins(case.model, case.guide, PACmBayes)
    twins.step(*case.args, times=4)
    assert twins.compiled_steps == 3


@pytest.mark.slow
def test_inductor_fit_takes_the_steps_of_the_eager_fit():
    results = []
    for compile in (False, True):
        pyro.clear_param_store()
        loss = PAC2Bayes()
        options = {"loss": loss, "num_steps": 20, "seed": 0, "progress": False}
        result = fit(location, location_guide, (data(),), compile=compile, **options)
        results.append((snapshot(), result.history["loss"].tolist()))
    torch.testing.assert_close(*results)
    assert compiled_steps(loss) == 19


@pytest.mark.slow
def test_inductor_without_a_compiler_runs_eagerly(tmp_path):
    program = (
        "from zoo import *; from pyro_pac2m import PAC2Bayes; loss = PAC2Bayes(compile=True)\n"
        "for _ in range(4): print(loss.loss_and_grads(location, location_guide, data()))"
    )
    environment = os.environ | {
        "CXX": str(tmp_path / "none"),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path),
    }
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parents[1],
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    assert len(done.stdout.split()) == 4
    assert done.stderr.count("PAC2Warning") == 1 and "C++ compiler" in done.stderr


@pytest.mark.parametrize(
    "name",
    [
        *("pyro_sample_network", "dropout_network", "value_kept_on_self", "vae", "Beta_guide"),
        *("subsampled_bernoulli", "enumerated_mixture", "continuous_obs_mask", "AutoIAFNormal"),
        *("AutoNormalMessenger", "AutoMultivariateNormal", "subsampled_groups", "matrix_product"),
    ],
)
def test_idioms(name):
    case = ZOO[name]()
    twins = Twins(case.model, case.guide, PACmBayes)
    twins.step(*case.args, times=3)
    assert twins.compiled_steps == 2


@pytest.mark.parametrize("name", ["plain", "subsampled_bernoulli"])
def test_a_bounds_settings_and_parameters_are_never_stale(name):
    case, box = ZOO[name](), SimpleNamespace(share=0.5)

    def bound(log_lik):
        heat = pyro.param("heat", torch.tensor(0.5))
        return box.share * (heat * log_lik).logsumexp(0) / heat

    twins = Twins(case.model, case.guide, PointwiseLoss, bound=bound)
    twins.step(*case.args, times=6)
    pyro.param("heat").unconstrained().data += 1
    twins.step(*case.args)
    assert twins.compiled_steps == 6
    box.share = 0.25
    twins.step(*case.args, times=3)
    assert twins.compiled_steps == 8


@pytest.mark.parametrize(
    ("name", "value"), [("tight", False), ("log_max", 0.0), ("num_particles", 3)]
)
def test_a_losss_settings_are_never_stale(name, value):
    twins = Twins(location)
    twins.step(data(), times=6)
    for loss in (twins.compiled, twins.eager):
        setattr(loss, name, value)
    twins.step(data(), times=3)
    assert twins.compiled_steps == 7


def test_svi_steps_the_parameters():
    results = []
    for compile in (False, True):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        svi = SVI(location, location_guide, Adam({"lr": 0.1}), PAC2Bayes(compile=compile))
        results.append(
            ([svi.step(data()) for _ in range(6)], svi.evaluate_loss(data()), snapshot())
        )
    torch.testing.assert_close(*results)


def test_gradients_reach_the_arguments_through_the_elbo_module():
    upstream, losses = (
        torch.tensor(2.0, requires_grad=True),
        [PAC2Bayes(compile=c) for c in (False, True)],
    )
    for step in range(3):
        results = []
        for loss in losses:
            pyro.set_rng_seed(step)
            value = 3 * loss(location, location_guide)(upstream * data())
            results.append(
                torch.autograd.grad(value, [upstream, pyro.param("loc").unconstrained()])
            )
        torch.testing.assert_close(*results)
    assert compiled_steps(losses[1]) == 2


def changes(monkeypatch):
    """By name: a model, and a change that a graph would miss."""
    box, config, closed = SimpleNamespace(shift=0.0), {"shifts": [0.0]}, torch.zeros(())
    rows, table, dropout = np.zeros(N, dtype=int), data(), nn.Dropout(0.5)
    holder = type("Holder", (), {"shift": 0.0})
    slotted, recent = make_dataclass("Slotted", ["shift"], slots=True)(0.0), deque([0.0], 1)
    slotted.__class__.__module__ = __name__

    options, long = {0.0}, [0.0] * 2000
    lookup, pair = dict.fromkeys(range(2000), 0.0), (np.zeros(1), None)

    def rebind():
        nonlocal closed
        closed = torch.ones(())

    def reload():
        state = copy.deepcopy(pyro.get_param_store().get_state())
        state["params"]["loc"].data += 1
        pyro.clear_param_store()
        pyro.get_param_store().set_state(state)

    return {
        "attribute": (lambda: box.shift, lambda: setattr(box, "shift", 1.0)),
        "class attribute": (lambda: holder.shift, lambda: setattr(holder, "shift", 1.0)),
        "slot": (lambda: slotted.shift, lambda: setattr(slotted, "shift", 1.0)),
        "set": (lambda: max(options), lambda: options.clear() or options.add(1.0)),
        "long list": (lambda: long[1500], lambda: long.__setitem__(1500, 1.0)),
        "long dict": (lambda: lookup[1500], lambda: lookup.update({1500: 1.0})),
        "array in a tuple": (lambda: float(pair[0][0]), lambda: pair[0].fill(1)),
        "environment": (
            lambda: float(os.environ.get("PAC2_TEST_SHIFT", "0")),
            lambda: monkeypatch.setenv("PAC2_TEST_SHIFT", "1"),
        ),
        "deque": (lambda: recent[-1], lambda: recent.append(1.0)),
        "tensor in a list": (lambda: torch.tensor([[closed, 1]]).sum(), lambda: closed.add_(1)),
        "tensor in as_tensor": (lambda: torch.as_tensor((closed,)), lambda: closed.add_(1)),
        "tensor in new_tensor": (lambda: table.new_tensor([closed]), lambda: closed.add_(1)),
        "tensor read by Tensor": (lambda: torch.Tensor([closed]), lambda: closed.add_(1)),
        "tensor read as a fill": (lambda: torch.full((1,), closed), lambda: closed.add_(1)),
        "tensor read as a factor": (lambda: table.add(table, alpha=closed), lambda: closed.add_(1)),
        "branch on equality": (
            lambda: float(torch.equal(closed, torch.zeros(()))),
            lambda: closed.add_(1),
        ),
        "container": (lambda: config["shifts"][-1], lambda: config["shifts"].append(1.0)),
        "global": (
            lambda: GLOBAL_SHIFT,
            lambda: monkeypatch.setitem(globals(), "GLOBAL_SHIFT", 1.0),
        ),
        "rebound tensor": (lambda: closed, rebind),
        "tensor in place": (lambda: closed, lambda: closed.add_(1)),
        "tensor read in Python": (lambda: closed.item(), lambda: closed.add_(1)),
        "branch on a tensor": (lambda: 2.0 if closed > 0 else 0.0, lambda: closed.add_(1)),
        "eval": (lambda: dropout(table), dropout.eval),
        "NumPy indices": (lambda: table[rows], lambda: rows.fill(3)),
        "reloaded store": (lambda: 0.0, reload),
        "cleared store": (lambda: 0.0, pyro.clear_param_store),
        "frozen parameter": (
            lambda: 0.0,
            lambda: pyro.param("loc").unconstrained().requires_grad_(False),
        ),
    }


@pytest.mark.parametrize("name", changes(None))
def test_nothing_is_frozen(name, monkeypatch):
    shift, change = changes(monkeypatch)[name]
    twins = Twins(shifted(shift))
    twins.step(data(), times=6)  # the next check against the eager path is three steps away
    assert twins.compiled_steps == 5
    change()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PAC2Warning)
        twins.step(data(), times=4)
    if not name.startswith(("tensor read", "branch")):
        assert twins.compiled_steps > 6


def one_warning(match, run):
    with pytest.warns(PAC2Warning, match=f"steps run eagerly, because.*{match}") as caught:
        run()
    assert len(caught) == 1


@pytest.mark.parametrize("how", ["argument", "attribute", "array"])
def test_a_value_that_changes_each_step_runs_eagerly(how):
    box = SimpleNamespace(shift=0.0)
    twins = Twins(shifted(lambda shift=0.0: box.shift + float(shift)))

    def run():
        for step in range(14):
            box.shift = float(step) if how == "attribute" else 0.0
            shift = {"argument": float(step), "attribute": 0.0, "array": np.array(step)}[how]
            twins.step(data(), shift=shift)

    one_warning("keeps changing", run)


def test_a_smaller_last_batch_and_a_tensor_argument_stay_compiled():
    twins = Twins(shifted(lambda shift: shift))
    for epoch in range(3):
        for batch in data(10).split(4):
            twins.step(batch, torch.tensor(float(epoch)))
    assert twins.compiled_steps == 7


def test_eight_sizes_that_take_turns_are_all_compiled_without_a_warning():
    loss, model = PAC2Bayes(4, compile=True), shifted(lambda: 0.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", PAC2Warning)
        for size in 2 * list(range(2, 10)):
            loss.loss_and_grads(model, location_guide, data(size))
    assert compiled_steps(loss) == 8


def test_code_is_reused_unless_it_was_built_without_deterministic_algorithms(monkeypatch):
    built_as_deterministic = []

    def compile_graph(graph, *_):
        built_as_deterministic.append(torch.are_deterministic_algorithms_enabled())
        return graph

    monkeypatch.setattr(kernel, "compile_graph", compile_graph)
    try:
        for is_deterministic in (False, False, True):
            torch.use_deterministic_algorithms(is_deterministic)
            Twins(shifted(lambda: 0.0)).step(data(), times=2)
    finally:
        torch.use_deterministic_algorithms(False)
    assert built_as_deterministic == [False, True]


def test_batches_of_many_sizes_compile_only_the_usual_one():
    def model(y):
        mu = standard("mu")
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    loss = PAC2Bayes(4, compile=True)
    with pytest.warns(PAC2Warning, match="keeps changing"):
        for size in 2 * list(range(2, 14)):
            loss.loss_and_grads(model, location_guide, data(size))
    assert compiled_steps(loss) == 0
    for _ in range(12):
        loss.loss_and_grads(model, location_guide, data(5))
    assert compiled_steps(loss) > 0


def test_a_tensor_argument_inside_a_list_stays_compiled():
    twins = Twins(shifted(lambda shift: torch.tensor([shift, 10.0]).prod()))
    for step in range(7):
        twins.step(data(), torch.tensor(float(step > 4)))
    assert twins.compiled_steps == 6


def test_state_that_no_walk_finds_is_caught_by_the_periodic_check(tmp_path):
    twins = Twins(shifted(lambda: float((tmp_path / "flag").exists())))
    twins.step(data(), times=4)
    (tmp_path / "flag").touch()
    one_warning("no longer matches", lambda: twins.step(data(), times=2))


@pytest.mark.parametrize(
    ("state", "read"),
    [
        (pd.DataFrame({"a": [0.0]}), lambda state: state["a"].iloc[0]),
        ({"frame": pd.Series([0.0])}, lambda state: state["frame"].iloc[0]),
        (bytearray(1), lambda state: state[0]),
        ([[0.0]] * 2000, lambda state: state[7][0]),
        (Path(__file__), lambda state: len(state.read_text()) * 0),
    ],
)
def test_state_that_cannot_be_watched_is_not_compiled(state, read):
    twins = Twins(shifted(lambda: float(read(state))))
    one_warning("cannot be watched", lambda: twins.step(data(), times=3))
    assert twins.compiled_steps == 0


def counts(box):
    box.calls += 1
    return 0.0


def carries(box):
    box.tensor = box.tensor + 1
    return box.tensor.clamp(max=0)


@pytest.mark.parametrize(
    ("shift", "options", "reason"),
    [
        (counts, {}, "changes 'calls'"),
        (carries, {}, "carries 'tensor'"),
        (lambda box: box.log.append(1) or 0.0, {}, "adds to a list"),
        (lambda box: np.random.rand(), {}, "loop"),
        (lambda box: torch.arange(3.0)[torch.arange(3) > 0].sum(), {}, "depends on the data"),
        (lambda box: 0.0, {"particle_chunk": 2}, "particle_chunk"),
    ],
)
def test_what_cannot_be_compiled_says_why(shift, options, reason):
    box = SimpleNamespace(calls=0, tensor=torch.zeros(()), log=[])
    twins = Twins(shifted(lambda: shift(box)), **options)
    one_warning(reason, lambda: twins.step(data(), times=4))
    assert twins.compiled_steps == 0


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse_coo, torch.Tensor.to_sparse_csr])
def test_a_sparse_argument_runs_eagerly(sparse):
    twins = Twins(shifted(lambda matrix: matrix @ data()))
    matrix = sparse(torch.eye(N))
    one_warning("sparse", lambda: twins.step(data(), matrix, times=3))


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("how", ["loss_and_grads", "differentiable_loss"])
def test_a_gradient_hook_runs_once_a_step(compile, how):
    location_guide(data())
    loc, loss, seen = pyro.param("loc").unconstrained(), PAC2Bayes(compile=compile), []
    loc.register_hook(lambda gradient: seen.append(gradient.item()) or 0.1 * gradient)
    for step in range(5):
        value = getattr(loss, how)(location, location_guide, data())
        if how == "differentiable_loss":
            value.backward()
        assert len(seen) == step + 1 and loc.grad.item() == pytest.approx(0.1 * seen[-1])
        loc.grad = None
    assert compiled_steps(loss) == 4 * compile


@pytest.mark.parametrize("after_accumulation", [False, True])
def test_fit_runs_a_hook_that_came_after_the_graph(after_accumulation):
    options = {"loss": PAC2Bayes(compile=True), "num_steps": 4, "progress": False}
    fit(location, location_guide, (data(),), **options)
    loc, before = pyro.param("loc").unconstrained(), snapshot()

    def clear(param):
        param.grad.zero_()

    if after_accumulation:
        loc.register_post_accumulate_grad_hook(clear)
    else:
        loc.register_hook(torch.zeros_like)
    fit(location, location_guide, (data(),), **options)
    assert loc == before["loc"] and snapshot()["scale"] != before["scale"]
    assert compiled_steps(options["loss"]) == 7


def test_a_handler_around_the_step_is_honoured():
    twins = Twins(location)
    twins.step(data(), times=3)
    with poutine.scale(scale=0.5):
        one_warning("handler", lambda: twins.step(data()))


@pytest.mark.parametrize(
    ("options", "bad", "message"),
    [({}, torch.nan, "support"), ({"log_max": -5.0}, 0.2, "log_max")],
)
def test_bad_data_is_an_error_that_changes_nothing(options, bad, message):
    svi = SVI(location, location_guide, Adam({}), PAC2Bayes(compile=True, **options))
    for _ in range(6):
        svi.step(data() + 20)
    before = snapshot()
    with pytest.raises(ValueError, match=message):
        svi.step(torch.full((N,), bad))
    assert_unchanged(before)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="inductor fails, and steps run eagerly")
@pytest.mark.slow
def test_inductor_moves_running_statistics_once_a_step():
    def run(compile):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        model = Network()
        model.norm = nn.BatchNorm1d(2)
        loss = PAC2Bayes(compile=compile)

        def normalised(x, y):
            model(model.norm(x), y)

        guide = AutoNormal(normalised)
        for _ in range(6):
            loss.loss_and_grads(normalised, guide, data(N, 2), data())
        assert compiled_steps(loss) == 5 * compile
        return model.norm.state_dict()

    torch.testing.assert_close(run(True), run(False))
