"""particle_chunk changes memory, and nothing else."""

import gc
import sys
import weakref
from types import SimpleNamespace

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from torch.multiprocessing.reductions import StorageWeakRef

from harness import LOSSES, gradients
from pyro_pac2m import AutoEnsemble, PAC2Bayes
from pyro_pac2m._runtime.vmap import unbatch
from zoo import ZOO, N, data, location, location_guide, standard

NAMES = [
    *("minibatch", "dropout_network", "vae", "subsampled_bernoulli", "subsampled_groups"),
    *("enumerated_hidden_markov", "AutoNormalMessenger", "sites_that_come_and_go"),
    *("Dirichlet_guide", "Gamma_guide", "Categorical_guide", "stable_observed"),
]


def run(loss, model, guide, *args):
    loss.loss(model, guide, *args)
    pyro.set_rng_seed(1)
    value = loss.differentiable_loss(model, guide, *args)
    return value, gradients(value), torch.rand(())


@pytest.mark.parametrize("make", LOSSES)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep
def test_same_loss_gradient_and_random_state(make, name):
    case = ZOO[name]()
    for vectorize in (None, False):
        whole, chunked = (
            run(
                make(7, vectorize_particles=vectorize, particle_chunk=c),
                case.model,
                case.guide,
                *case.args,
            )
            for c in (None, 3)
        )
        torch.testing.assert_close(chunked, whole)


def test_an_ensemble_in_chunks():
    guide = AutoEnsemble(location, 5)
    whole, chunked = (run(PAC2Bayes(particle_chunk=c), location, guide, data()) for c in (None, 2))
    torch.testing.assert_close(chunked, whole)


def test_handlers_that_are_gone_by_the_backward_pass_still_count():
    results = []
    for chunk in (None, 2):
        pyro.set_rng_seed(0)
        with poutine.mask(mask=torch.tensor(True)), poutine.scale(scale=0.5):
            value = PAC2Bayes(particle_chunk=chunk).differentiable_loss(
                location, location_guide, data()
            )
        results.append(gradients(value))
    torch.testing.assert_close(*results)


def test_chunks_that_cannot_share_a_stream_still_draw_apart():
    drawn = []

    def guide(y):
        shape = pyro.sample("mu", dist.Normal(pyro.param("loc", torch.tensor(0.0)), 1e-9)).exp()
        drawn.append(unbatch(pyro.sample("rate", dist.Gamma(shape, 1.0))).detach())

    def model(y):
        pyro.sample("rate", dist.Exponential(1.0))
        location(y)

    PAC2Bayes(8, particle_chunk=2, variance_weight=0).loss(model, guide, data())
    assert torch.cat(drawn[-4:]).sort().values.diff().min() > 1e-6


@pytest.mark.parametrize(("chunk", "alive"), [(None, 8), (2, 0)])
def test_activations_are_freed(chunk, alive):
    storages = []

    def model(y):
        hidden = (standard("mu") * torch.ones(N, 50)).tanh()
        plain = unbatch(hidden)
        storages.append((StorageWeakRef(plain.untyped_storage()), len(plain)))
        with pyro.plate("data", N):
            pyro.sample("y", dist.Normal(hidden.mean(-1), 1.0), obs=y)

    value = PAC2Bayes(8, particle_chunk=chunk).differentiable_loss(model, location_guide, data())
    assert value.requires_grad
    gc.collect()  # in torch 2.6 a first attempt fails, and Pyro ties its error into a cycle
    assert sum(count for storage, count in storages if not storage.expired()) == alive


def test_a_model_with_a_memory_is_refused():
    box = SimpleNamespace(calls=0)

    def model(y):
        box.calls += 1
        mu = standard("mu")
        with pyro.plate("data", N):
            pyro.sample("y", dist.Normal(mu * box.calls, 1.0), obs=y)

    with pytest.raises(RuntimeError, match="particle_chunk=None"):
        PAC2Bayes(4, particle_chunk=2).loss_and_grads(model, location_guide, data())


def test_a_step_keeps_no_graph():
    kept = []

    def model(y):
        kept.append(weakref.ref(y))
        location(y)

    loss = PAC2Bayes()
    loss.loss(model, location_guide, data())
    kept.clear()
    for _ in range(3):
        loss.loss_and_grads(model, location_guide, data())
    assert [ref() for ref in kept] == [None] * len(kept)


def test_ctrl_c_anywhere_in_a_checkpoint_leaves_the_users_saved_tensor_hooks():
    loss, packed = PAC2Bayes(2, particle_chunk=1), []
    loss.loss(location, location_guide, data())

    def is_interrupted(lines_left):
        def tracer(frame, event, argument):
            nonlocal lines_left
            if frame.f_code.co_name != "checkpoint":
                return None
            lines_left -= event == "line"
            if lines_left == 0:
                raise KeyboardInterrupt
            return tracer

        before = sys.gettrace()
        sys.settrace(tracer)
        try:
            loss.loss(location, location_guide, data())
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    for line in range(1, 25):
        with torch.autograd.graph.saved_tensors_hooks(packed.append, lambda saved: saved):
            assert is_interrupted(line)
            packed.clear()
            torch.ones((), requires_grad=True).exp()
            assert packed
