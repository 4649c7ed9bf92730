"""The shortcut for a multivariate normal, against torch's own density."""

import pyro.distributions as dist
import pytest
import torch

from pyro_pac2m.engines import normal


@pytest.mark.parametrize("shape", [(5, 3), (5, 4, 3)])
def test_one_solve_gives_each_particles_density_and_gradient(shape):
    factor = (torch.randn(3, 3).tril(-1) + 2 * torch.eye(3)).requires_grad_()
    fn, values = dist.MultivariateNormal(torch.randn(3), scale_tril=factor), torch.randn(shape)
    ours = torch.vmap(lambda value: normal.log_prob({"value": value}, fn, True))(values)
    torch.testing.assert_close(ours, fn.log_prob(values))
    gradients = (torch.autograd.grad(d.sum(), factor)[0] for d in (ours, fn.log_prob(values)))
    torch.testing.assert_close(*(gradient.tril() for gradient in gradients))
