"""One regression, written in each of the shapes that ordinary scripts have.

Each function takes the data, and returns the model and the arguments that it is called with.
"""

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.nn import PyroModule

from zoo import standard

SHAPES = {}


def shape(build):
    SHAPES[build.__name__] = build
    return build


def line(x):
    weight = standard("weight", 2)
    return weight[..., 0] + weight[..., 1] * x


def rows(count, seed=0):
    """The feature is a row's position, so that a model may also take it from there."""
    x = torch.arange(count) / count
    return x, 1 + 2 * x + torch.randn(count, generator=torch.Generator().manual_seed(seed))


def of_arguments(x, y=None):
    mean = line(x)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


@shape
def arguments(x, y):
    return of_arguments, (x, y)


@shape
def globals_(x, y):
    return lambda: of_arguments(x, y), ()


@shape
def columns_of_one_global(x, y):
    table = torch.stack([x, y], 1)
    return lambda: of_arguments(table[:, 0], table[:, 1]), ()


@shape
def global_arrays_of_numpy(x, y):
    x, y = x.numpy(), y.numpy()
    return lambda: of_arguments(torch.from_numpy(x), torch.tensor(y)), ()


@shape
def indices_into_globals(x, y):
    return lambda index: of_arguments(x[index], y[index]), (torch.arange(len(y)),)


class Holder(PyroModule):
    def __init__(self, x, y):
        super().__init__()
        self.x = x
        self.register_buffer("y", y)

    def forward(self):
        of_arguments(self.x, self.y)


@shape
def in_self(x, y):
    return Holder(x, y), ()


@shape
def conditioned(x, y):
    return poutine.condition(of_arguments, data={"y": y}), (x,)


def dated(y):
    of_arguments(torch.arange(len(y)) / len(y), y)


@shape
def time_by_position(x, y):
    return dated, (y,)


@shape
def fixed_plate(x, y):
    size = len(y)

    def model(x, y):
        mean = line(x)
        with pyro.plate("rows", size):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    return model, (x, y)


@shape
def without_a_plate(x, y):
    return lambda: pyro.sample("y", dist.Normal(line(x), 1.0).to_event(1), obs=y), ()


@shape
def by_a_factor(x, y):
    def model():
        fn = dist.Normal(line(x), 1.0)
        with pyro.plate("rows", len(y)):
            pyro.factor("y", fn.log_prob(y))

    return model, ()


@shape
def list_of_numbers(x, y):
    numbers = [value.clone() for value in y]

    def model():
        mean = line(x)
        for i in pyro.plate("rows", len(numbers)):
            pyro.sample(f"y_{i}", dist.Normal(mean[i], 1.0), obs=numbers[i])

    return model, ()


@shape
def with_a_soft_constraint(x, y):
    def model(x, y):
        of_arguments(x, y)
        pyro.sample("constraint", dist.Normal(0.0, 1e-3), obs=torch.tensor(0.0))

    return model, (x, y)


def subsampled(x, y):
    size = len(y)

    def model(x, y):
        mean = line(x)
        with pyro.plate("rows", size, subsample_size=size // 3) as index:
            pyro.sample("y", dist.Normal(mean[..., index], 1.0), obs=y[index])

    return model, (x, y)


def subsampled_loop(x, y):
    def model():
        mean = line(x)
        for i in pyro.plate("rows", len(y), subsample_size=len(y) // 3):
            pyro.sample(f"y_{i}", dist.Normal(mean[i], 1.0), obs=y[i])

    return model, ()


def exact_scores(x, y, kept):
    """Each row's log predictive density under the exact posterior given the kept rows."""
    design = torch.stack([torch.ones_like(x), x], 1)
    covariance = (torch.eye(2) + design[kept].T @ design[kept]).inverse()
    mean = design @ covariance @ design[kept].T @ y[kept]
    variance = 1 + (design @ covariance * design).sum(1)
    return dist.Normal(mean, variance.sqrt()).log_prob(y)
