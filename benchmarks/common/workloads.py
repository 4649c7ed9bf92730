"""The models on which speed and memory are measured."""

import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule, PyroSample
from torch import nn

BATCH = 100


def linear(x, y):
    weight = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    bias = pyro.sample("bias", dist.Normal(0.0, 1.0))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(x @ weight + bias, noise), obs=y)


def broadcasting_linear(x, y):
    """The same model, rewritten for Pyro's particle plate."""
    weight = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    bias = pyro.sample("bias", dist.Normal(0.0, 1.0))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    mean = weight @ x.T
    with pyro.plate("data", len(x)):
        pyro.sample(
            "y",
            dist.Normal(mean.squeeze(-2) + bias if mean.dim() > 1 else mean + bias, noise),
            obs=y,
        )


class BayesianLinear(PyroModule[nn.Linear]):
    def __init__(self, inputs, outputs, device=None):
        super().__init__(inputs, outputs)
        prior = dist.Normal(torch.zeros((), device=device), 1.0)
        self.weight = PyroSample(prior.expand([outputs, inputs]).to_event(2))
        self.bias = PyroSample(prior.expand([outputs]).to_event(1))


class BroadcastingLinear(BayesianLinear):
    """``nn.Linear`` takes no batch of weights, so the particle plate needs this."""

    def forward(self, x):
        weight = self.weight
        return x @ (weight.squeeze(-3) if weight.dim() > 2 else weight).mT + self.bias


class Network(PyroModule):
    """One hidden layer: regression with one output, else classification."""

    def __init__(self, inputs, hidden, outputs, batch=BATCH, layer=BayesianLinear, device=None):
        super().__init__()
        self.first, self.second = layer(inputs, hidden, device), layer(hidden, outputs, device)
        self.batch, self.is_regression = batch, outputs == 1
        if self.is_regression:
            self.noise = PyroSample(dist.LogNormal(torch.zeros((), device=device), 1.0))

    def forward(self, x, y):
        rows = pyro.plate("data", len(x), subsample_size=self.batch, device=x.device)
        output = self.second(self.first(x[rows.indices]).relu())
        if self.is_regression:
            likelihood = dist.Normal(output.squeeze(-1), self.noise)
        else:
            likelihood = dist.Categorical(logits=output)
        with rows as index:
            pyro.sample("y", likelihood, obs=y[index])


#: Inputs, hidden units (None for the linear model) and outputs.
SHAPES = {"linear": (8, None, 1), "8-50-1": (8, 50, 1), "784-20-10": (784, 20, 10)}


def make_data(inputs, outputs, rows=1000, device=None):
    x = torch.randn(rows, inputs, device=device)
    if outputs == 1:
        return x, x[:, 0] + torch.randn(rows, device=device)
    return x, x[:, :outputs].argmax(1)


def make_model(name, broadcasting=False):
    inputs, hidden, outputs = SHAPES[name]
    if hidden is None:
        return broadcasting_linear if broadcasting else linear
    return Network(
        inputs, hidden, outputs, layer=BroadcastingLinear if broadcasting else BayesianLinear
    )
