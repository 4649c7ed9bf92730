"""A plain function is a complete loss."""

from dataclasses import dataclass

import pyro
import pytest
import torch
from pyro.infer import SVI
from pyro.optim import Adam

from harness import ENGINES, Draws, K, assert_unchanged, gradients, snapshot
from pyro_pac2m import AutoEnsemble, PAC2Bayes, PACmBayes, PointwiseLoss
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
    for loss in (PACmBayes(5), PointwiseLoss(5, bound=log_mean_exp, particle_chunk=chunk)):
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


def test_a_hook_that_nothing_calls_is_refused():
    class Hooked(PAC2Bayes):
        def _bound(self, log_lik, weights, ddof):
            return log_lik.mean(0)

    with pytest.raises(TypeError, match=r"PointwiseLoss\(bound="):
        Hooked()
