"""A plain function is a complete loss."""

import pickle
from dataclasses import dataclass

import pyro
import pytest
import torch
from pyro.infer import SVI
from pyro.optim import Adam

from harness import ENGINES, Draws, K, assert_unchanged, compiled_steps, gradients, snapshot
from pyro_pac2m import AutoEnsemble, PAC2Bayes, PACmBayes, PointwiseLoss
from pyro_pac2m.engines.compiling import kernel
from zoo import ZOO, data, location, location_guide


def log_mean_exp(log_lik):
    return log_lik.exp().mean(0).log()


@pytest.mark.parametrize("vectorize", ENGINES.values(), ids=ENGINES)
@pytest.mark.parametrize("name", ["vae", "subsampled_bernoulli"])
def test_the_mean_is_the_elbo(name, vectorize):
    case = ZOO[name]()
    loss = PointwiseLoss(K, vectorize_particles=vectorize, bound=lambda log_lik: log_lik.mean(0))
    draws = Draws(loss, case.model, case.guide, *case.args)
    draws.assert_matches(draws.elbo())


@pytest.mark.parametrize("chunk", [None, 2])
@pytest.mark.parametrize("is_ensemble", [False, True])
def test_a_function_gives_the_loss_that_is_built_in(chunk, is_ensemble):
    guide, results = AutoEnsemble(location) if is_ensemble else location_guide, []
    for loss in (
        PACmBayes(5, mean_weight=0),
        PointwiseLoss(5, bound=log_mean_exp, particle_chunk=chunk),
    ):
        pyro.set_rng_seed(0)
        value = loss.differentiable_loss(location, guide, data())
        results.append((value, gradients(value), loss.terms))
    torch.testing.assert_close(*results)


@dataclass
class Shifted:
    shift: float = 0.0

    def __call__(self, log_lik):
        return log_lik.mean(0) + self.shift


def test_the_bound_and_its_settings_can_change_between_steps():
    loss, values = PointwiseLoss(bound=Shifted()), []
    for change in (
        lambda: 0,
        lambda: setattr(loss.bound, "shift", 1.0),
        lambda: setattr(loss, "bound", Shifted(3.0)),
    ):
        change()
        pyro.set_rng_seed(0)
        values.append(loss.loss(location, location_guide, data(2)))
    assert [values[0] - value for value in values] == pytest.approx([0, 2, 6])


@pytest.mark.parametrize(
    ("bound", "found"),
    [
        (lambda x: x.mean(), r"shape \(\)"),
        (lambda x: x, r"shape \(16, 6\)"),
        (lambda x: x.mean(1), r"shape \(16,\)"),
        (lambda x: x.mean(0, keepdim=True), r"shape \(1, 6\)"),
        (lambda x: x.max(0), "<class"),
    ],
)
def test_a_wrong_result_is_named(bound, found):
    location_guide()
    before = snapshot()
    with pytest.raises(ValueError, match=rf"one value per point.*\(6,\).*returned {found}"):
        SVI(location, location_guide, Adam({}), PointwiseLoss(bound=bound)).step(data())
    assert_unchanged(before)


@pytest.mark.parametrize("bound", [None, 1.0, Shifted])
def test_what_is_no_function_is_refused(bound):
    with pytest.raises(TypeError, match="bound must be a function"):
        PointwiseLoss(bound=bound)


def value_and_gradient(loss):
    pyro.set_rng_seed(0)
    value = loss.differentiable_loss(location, location_guide, data())
    return value, gradients(value)


class Halved(PACmBayes):
    def bound(self, log_lik):
        return super().bound(log_lik) / 2


@pytest.mark.parametrize("option", [{}, {"compile": True}, {"particle_chunk": 2}])
def test_the_bound_of_a_subclass_is_used(option, monkeypatch):
    monkeypatch.setattr(kernel, "compile_graph", lambda graph, *_: graph)
    expected = value_and_gradient(PointwiseLoss(4, bound=lambda x: x.exp().mean(0).log() / 2))
    loss = pickle.loads(pickle.dumps(Halved(4, mean_weight=0, **option)))
    for _ in range(3):
        torch.testing.assert_close(value_and_gradient(loss), expected)
    assert compiled_steps(loss) == 2 * ("compile" in option)


def test_a_graph_follows_what_the_bound_of_a_subclass_reads(monkeypatch):
    monkeypatch.setattr(kernel, "compile_graph", lambda graph, *_: graph)

    class Scaled(PointwiseLoss):
        first = 1.0

        def bound(self, log_lik):
            return self.first * self.second * self.others[0] * log_lik.mean(0)

    eager, compiled = Scaled(4), Scaled(4, compile=True)
    for loss in (eager, compiled):
        loss.second, loss.others = 1.0, [1.0]
    for change in (
        lambda loss: None,
        lambda loss: setattr(Scaled, "first", 2.0),
        lambda loss: setattr(loss, "second", 3.0),
        lambda loss: loss.others.__setitem__(0, 4.0),
    ):
        change(eager), change(compiled)
        before = compiled_steps(compiled)
        for _ in range(3):
            torch.testing.assert_close(value_and_gradient(compiled), value_and_gradient(eager))
        assert compiled_steps(compiled) > before


@pytest.mark.parametrize("make", [PAC2Bayes, PACmBayes])
def test_a_bound_that_would_be_ignored_is_refused(make):
    with pytest.raises(AttributeError, match=r"PointwiseLoss\(bound="):
        make().bound = torch.mean


@pytest.mark.parametrize("compiles", [False, True])
def test_a_setting_that_a_subclass_computes_is_read_on_each_step(compiles, monkeypatch):
    monkeypatch.setattr(kernel, "compile_graph", lambda graph, *_: graph)
    schedule = [0.0]

    class Annealed(PAC2Bayes):
        kl_weight = property(lambda self: schedule[-1], lambda self, value: None)

    loss = Annealed(4, compile=compiles)
    for weight in (0.2, 0.5, 1.0):
        schedule.append(weight)
        expected = value_and_gradient(PAC2Bayes(4, kl_weight=weight))
        torch.testing.assert_close(value_and_gradient(loss), expected)
