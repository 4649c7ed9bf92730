"""Moments are read only where they belong to the density."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_pac2m import PACmBayes
from pyro_pac2m.points.outcomes import class_probs, moments

RATE = torch.tensor([0.5, 2.0])


class Positive(dist.Poisson):
    def log_prob(self, value):
        return super().log_prob(value) - (-torch.expm1(-self.rate)).log()


class PositiveWithMean(Positive):
    mean = property(lambda self: self.rate / -torch.expm1(-self.rate))


class PositiveWithMoments(PositiveWithMean):
    variance = property(lambda self: self.mean * (1 + self.rate - self.mean))


class Renamed(dist.Poisson):
    pass


def inflated(base):
    return dist.ZeroInflatedDistribution(base, gate=torch.tensor(0.3))


@pytest.mark.parametrize(
    ("fn", "least"),
    [
        (dist.Poisson(RATE), 0),
        (torch.distributions.Poisson(RATE), 0),
        (Renamed(RATE), 0),
        (PositiveWithMoments(RATE), 1),
        (inflated(dist.Poisson(RATE)), 0),
    ],
)
def test_trusted_moments_are_those_of_the_density(fn, least):
    values = torch.arange(least, 40.0)[:, None]
    probs = fn.log_prob(values).exp()
    mean = (probs * values).sum(0)
    expected = mean, (probs * (values - mean).square()).sum(0)
    torch.testing.assert_close(moments(fn), expected, check_dtype=False, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "fn",
    [
        Positive(RATE),
        Positive(RATE).to_event(1).mask(True),
        PositiveWithMean(RATE),
        inflated(Positive(RATE)),
        dist.MixtureSameFamily(dist.Categorical(RATE), Positive(RATE)),
        dist.FoldedDistribution(dist.Normal(RATE, 1.0)),
        dist.VonMises(RATE, 1.0),
        dist.Categorical(RATE),
    ],
)
def test_inherited_or_senseless_moments_are_not_read(fn):
    assert moments(fn) is None


def test_a_subclass_has_the_class_probabilities_of_its_own_density():
    class Mislabelled(dist.Bernoulli):
        def log_prob(self, value):
            return (0.1 + 0.8 * super().log_prob(value).exp()).log()

    assert class_probs(Mislabelled(torch.tensor(0.75))).tolist() == pytest.approx([0.3, 0.7])


class Own(dist.TorchDistribution):
    """A unit normal that claims no mean for its last element."""

    arg_constraints, support = {}, dist.constraints.real
    mean = property(lambda self: self.loc + torch.tensor([0.0, math.nan]))
    variance = property(lambda self: torch.ones_like(self.loc))

    def __init__(self, loc):
        self.loc = loc
        super().__init__(loc.shape)

    def log_prob(self, value):
        return dist.Normal(self.loc, 1.0).log_prob(value)


@pytest.mark.filterwarnings("ignore:All particles")
def test_the_mean_term_takes_a_users_own_moments_where_they_are_finite():
    def model():
        with pyro.plate("rows", 2):
            pyro.sample("y", Own(pyro.param("loc", torch.zeros(2))), obs=torch.tensor([2.0, 3.0]))

    with_term, without = (
        PACmBayes(2, mean_weight=weight).loss(model, lambda: None) for weight in (0.4, 0)
    )
    dispersion = 2.0**2  # of the one element that has moments
    assert with_term == pytest.approx(0.6 * without + 0.4 * 2.0**2 / 2 / dispersion**0.5)
