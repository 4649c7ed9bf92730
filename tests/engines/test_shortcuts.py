"""The shortcuts under vmap, against torch's and Pyro's own densities."""

import pyro.distributions as dist
import pytest
import torch

from pyro_pac2m._runtime import vmap
from pyro_pac2m._runtime.invalid import without_validation
from pyro_pac2m.engines import shortcuts


@pytest.mark.parametrize("shape", [(5, 3), (5, 4, 3)])
def test_one_solve_gives_each_particles_density_and_gradient(shape):
    factor = (torch.randn(3, 3).tril(-1) + 2 * torch.eye(3)).requires_grad_()
    fn, values = dist.MultivariateNormal(torch.randn(3), scale_tril=factor), torch.randn(shape)
    ours = torch.vmap(lambda value: shortcuts.log_prob({"value": value}, fn, True))(values)
    torch.testing.assert_close(ours, fn.log_prob(values))
    gradients = (torch.autograd.grad(d.sum(), factor)[0] for d in (ours, fn.log_prob(values)))
    torch.testing.assert_close(*(gradient.tril() for gradient in gradients))


def by_shortcut(make, parameters, value):
    """``[particles, ...]``: the shortcut's log-prob for each particle's parameters."""

    def run(index):
        message = {"value": value, "is_observed": True}
        with without_validation():  # which torch 2.6 can do under vmap only with the engine's help
            fn = make(vmap.batch(parameters))
        found = shortcuts.log_prob(message, fn, False)
        return None if found is None else vmap.unbatch(found)

    return vmap.run(run, torch.arange(len(parameters)))


FAMILIES = {
    "Bernoulli": lambda a: dist.Bernoulli(logits=a),
    "Bernoulli of probs": lambda a: dist.Bernoulli(a.sigmoid()),
    "Binomial": lambda a: dist.Binomial(7, logits=a),
    "Binomial of probs": lambda a: dist.Binomial(7, a.sigmoid()),
    "Normal": lambda a: dist.Normal(a, 1 + a.square()),
}


@pytest.mark.parametrize("size", [9, 2000])  # a small and a large Normal take different ways
@pytest.mark.parametrize("name", FAMILIES)
def test_a_shortcut_has_pyros_density_and_two_derivatives(name, size):
    make, value = FAMILIES[name], (torch.arange(size) % 2).double()
    parameters = torch.linspace(-60, 60, 3 * size).double().reshape(3, size).add(0.1)
    parameters.requires_grad_()
    found = []
    for density in (by_shortcut(make, parameters, value), make(parameters).log_prob(value)):
        (slope,) = torch.autograd.grad(density.sum(), parameters, create_graph=True)
        found.append((density, slope, torch.autograd.grad(slope.sum(), parameters)[0]))
    torch.testing.assert_close(*found, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_value_outside_the_support_is_left_to_pyros_message(name):
    assert by_shortcut(FAMILIES[name], torch.zeros(3, 2), torch.tensor([1.0, torch.nan])) is None
