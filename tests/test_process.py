"""Training leaves the rest of the process alone: other threads, and all that Ctrl-C cuts short."""

import gc
import itertools
import math
import random
import sys
import threading
import traceback
import warnings
from collections import deque

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI
from pyro.infer.autoguide import AutoNormal
from pyro.optim import Adam

from process_state import process_state
from pyro_pac2m import PAC2Bayes, evaluate, fit
from zoo import ZOO, data, location, location_guide, schools


class Neighbour:
    """Holds a model, and has another thread work in the middle of each of its runs."""

    def __init__(self, work):
        self.work, self.results, self.errors = work, [], []
        self.rows, self.recent, self.count, self.totals = [], deque(), 0, torch.zeros(1)

    def model(self, y):
        thread = threading.Thread(target=self._work_once)
        thread.start()
        thread.join()
        schools(y)

    def guide(self, y):
        location_guide()
        pyro.sample("tau", dist.Beta(pyro.param("a", torch.tensor(2.0)), 2.0))
        with pyro.plate("schools", len(y)):
            pyro.sample("theta", dist.Normal(0.0, 1.0))

    def _work_once(self):
        try:
            self.results.append(self.work(self))
        except Exception as error:
            self.errors.append(error)


def beside(work, **options):
    neighbour, loss = Neighbour(work), PAC2Bayes()
    call = neighbour.model, neighbour.guide
    fit(*call, (data(),), loss=loss, progress=False, **{"num_steps": 3} | options)
    evaluate(*call, (data(),), num_samples=300)
    assert loss.explain(*call, data()).engine == "vmap" and not neighbour.errors
    return neighbour


@pytest.mark.filterwarnings("ignore:More draws")
def test_another_thread_keeps_what_it_writes():
    def write(holder):
        holder.rows.append(0), holder.recent.append(0), holder.totals.add_(1)
        holder.count += 1

    found = beside(write)
    assert len(found.results) == len(found.rows) == len(found.recent) == found.count == found.totals


@pytest.mark.filterwarnings("ignore:More draws")
@pytest.mark.parametrize("draw", [np.random.rand, random.random])
@pytest.mark.parametrize("num_steps", [3, pytest.param("auto", marks=pytest.mark.slow)])
def test_another_thread_keeps_its_random_stream(draw, num_steps):
    draws = beside(lambda _: draw(), num_steps=num_steps).results
    assert len(set(draws)) == len(draws)


@pytest.mark.filterwarnings("ignore:More draws")
def test_another_thread_can_sample_validate_and_warn():
    def work(_):
        with pytest.raises(ValueError):
            torch.distributions.Normal(0.0, -1.0)
        with pytest.raises(UserWarning):  # the tests' filter makes an error of it
            warnings.warn("from the other thread", stacklevel=1)
        return gc.isenabled() and 0 <= torch.distributions.Beta(0.4, 0.4).sample() <= 1

    assert all(beside(work).results)


def test_another_threads_torch_stream_is_not_rewound_by_the_checks():
    neighbour = Neighbour(lambda _: torch.rand(()).item())
    SVI(neighbour.model, neighbour.guide, Adam({}), PAC2Bayes()).step(data())
    assert len(set(neighbour.results)) == len(neighbour.results) > 5


@pytest.mark.parametrize("seed", [None, 3])
def test_a_fit_never_seeds_every_back_end(seed, monkeypatch):
    """``torch.manual_seed`` also sets the seed that CUDA, MPS and XPU will start with."""
    seeds, before = [], torch.initial_seed()
    for module in (torch, torch.cuda, torch.mps, torch.xpu):
        for name in ("manual_seed", "manual_seed_all"):
            monkeypatch.setattr(module, name, seeds.append, raising=False)
    loss = PAC2Bayes(particle_chunk=8)
    fit(schools, AutoNormal(schools), (data(),), loss=loss, num_steps=3, seed=seed, progress=False)
    assert not seeds and torch.initial_seed() == before


def test_the_monitor_does_not_move_the_noise_of_an_unseeded_fit():
    fit(location, location_guide, (data(),), num_steps=4, progress=False)
    after_fit = torch.rand(())
    pyro.set_rng_seed(0)
    for _ in range(4):
        PAC2Bayes().loss(location, location_guide, data())
    assert torch.rand(()) == after_fit


def interrupted(step, at):
    """Ctrl-C at the start of a function call, where Python checks for it. Gives the calls made."""
    calls = itertools.count()

    def strike(frame, event, arg):
        if not frame.f_code.co_flags & 0x20 and next(calls) >= at:  # a generator may be closing
            callers = {caller.f_code.co_name for caller, _ in traceback.walk_stack(frame)}
            if not callers & {"__del__", "remove", "cb"}:  # Python drops a finaliser's errors
                raise KeyboardInterrupt

    sys.settrace(strike)
    try:
        step()
    finally:
        sys.settrace(None)
    return next(calls)


@pytest.mark.parametrize(
    ("name", "options", "is_first"),
    [("Beta_guide", {}, False), ("vae", {}, True), ("minibatch", {"particle_chunk": 2}, False)],
)
def test_ctrl_c_leaves_nothing_behind(name, options, is_first):
    case, used = ZOO[name](), PAC2Bayes(4, **options)

    def step():
        loss = PAC2Bayes(4, **options) if is_first else used
        pyro.set_rng_seed(0)
        return loss.loss(case.model, case.guide, *case.args)

    step()
    want, before, calls = step(), process_state(), interrupted(step, math.inf)
    for at in random.Random(0).sample(range(calls - 20), 80):
        with pytest.raises(KeyboardInterrupt):
            interrupted(step, at)
        assert process_state() == before, at
    assert step() == want


@pytest.mark.parametrize(("method", "event"), [("__enter__", "return"), ("__exit__", "call")])
def test_ctrl_c_at_the_edge_of_a_chunk_leaves_just_the_users_hooks(method, event):
    case, loss, saved = ZOO["minibatch"](), PAC2Bayes(4, particle_chunk=2), []
    hooks = torch.autograd.graph.saved_tensors_hooks
    loss.loss(case.model, case.guide, *case.args)
    before = process_state()

    def strike(frame, kind, arg):
        if frame.f_code is getattr(hooks, method).__code__ and kind == event:
            raise KeyboardInterrupt

    with hooks(lambda tensor: saved.append(tensor) or tensor.detach(), lambda packed: packed):
        sys.setprofile(strike)
        try:
            with pytest.raises(KeyboardInterrupt):
                loss.differentiable_loss(case.model, case.guide, *case.args)
        finally:
            sys.setprofile(None)
        saved.clear()
        torch.zeros((), requires_grad=True).exp()
        assert len(saved) == 1
    assert process_state() == before
