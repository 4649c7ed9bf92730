"""The toy problems of Masegosa (2020). Every model assumes noise of standard deviation 1."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal

from pyro_pac2m import PAC2Bayes

HIDDEN = 20


def grid(size):
    return torch.linspace(-10.5, 10.5, size)


def line_data(noise, size=100):
    x = grid(size)
    return x, 1 + x + noise * torch.randn(size)


def sinusoid_data(noise, size=10_000):
    x = grid(size)
    return x, 7 * torch.sin(0.75 * x) + 0.5 * x + 1 + noise * torch.randn(size)


def two_modes_data(noise=1.0, size=10_000):
    x, y = sinusoid_data(noise, size)
    return x, (y - 1) * (2 * torch.randint(2, (size,)) - 1)


def weights(name, *shape):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))


def line(x, y=None):
    mean = pyro.deterministic("mean", weights("intercept") + weights("slope") * x)
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def network(x, y=None, batch=None):
    w1, b1, w2 = weights("w1", HIDDEN), weights("b1", HIDDEN), weights("w2", HIDDEN)
    b2 = weights("b2")
    with pyro.plate("data", len(x), subsample_size=batch) as rows:
        hidden = torch.tanh(w1[:, None] * x[rows] + b1[:, None])
        mean = pyro.deterministic("mean", w2 @ hidden + b2, event_dim=0)
        pyro.sample("y", dist.Normal(mean, 1.0), obs=None if y is None else y[rows])


def narrow_guide(model):
    return AutoNormal(model, init_loc_fn=lambda site: site["fn"].sample(), init_scale=0.01)


def paper_losses():
    """The paper's three at its two particles, and this package's default."""
    return {
        "ELBO": PAC2Bayes(2, variance_weight=0),
        "PAC²": PAC2Bayes(2, tight=False),
        "PAC²_T": PAC2Bayes(2),
        "PAC2Bayes()": PAC2Bayes(),
    }
