"""The guide's noise from Sobol points: the right distribution, steady, and the same everywhere."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_pac2m.engines.engine import Loop, ParticlePlate
from pyro_pac2m.engines.random_numbers import RandomNumbers
from pyro_pac2m.engines.vmap import Vmap
from pyro_pac2m.guides.mixture import Mixture
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.run import RunSetup, TraceMaker
from pyro_pac2m.scoring.sobol_noise import SobolNoise


def families():
    loc, factor = torch.tensor([1.0, -2.0]), torch.tensor([[1.0, 0.0], [0.6, 0.5]])
    normal = dist.Normal(loc, factor[1]).to_event(1)
    return {
        "normal": normal,
        "full": dist.MultivariateNormal(loc, scale_tril=factor),
        "low rank": dist.LowRankMultivariateNormal(loc, factor[:, :1], factor[1]),
        "transformed": dist.TransformedDistribution(normal, dist.transforms.SigmoidTransform()),
        "mixture": Mixture(torch.stack([loc, -loc / 2]), factor + 0.1),
    }


class Values(TraceMaker):
    def finish(self, site, message, lift):
        site.extras["value"] = lift(message["value"], site.event_dims)


def drawn(fn, sizes, particles, engine=None, seed=0):
    """Two sites from ``fn``, side by side."""

    def both():
        pyro.sample("a", fn)
        with pyro.plate("one", 1):
            pyro.sample("b", fn)

    call = Call(both, SobolNoise(sizes, seed)(both), (), {})
    run = (engine or Vmap(has_substitutes=True)).run(
        RunSetup(Values(), deepest_plate=1), call, RandomNumbers(particles)
    )
    return torch.cat(
        [site.extras["value"].reshape(len(particles), -1) for site in run.sites[2:]], 1
    )


@pytest.mark.parametrize("family", families())
def test_the_draws_have_the_familys_moments_on_every_engine_and_in_any_chunk(family):
    fn = families()[family]
    draws, plain = drawn(fn, [1000], range(1000)), fn.sample([200_000])
    torch.testing.assert_close(draws.mean(0), plain.mean(0).repeat(2), atol=0.015, rtol=0)
    expected = torch.block_diag(*[plain.T.cov()] * 2)
    torch.testing.assert_close(draws.T.cov(), expected, atol=0.04, rtol=0)
    for engine in (Loop(), ParticlePlate(), Vmap(has_substitutes=True)):
        torch.testing.assert_close(drawn(fn, [1000], range(7, 10), engine), draws[7:10])


def test_a_skewed_mean_is_steady_and_right():
    fn = dist.Normal(0.0, 1.0)
    logs = [drawn(fn, [1000], range(1000), seed=s) @ torch.tensor([0.3, 1.4]) for s in range(10)]
    means = torch.stack(logs).exp().mean(1) / math.exp(2.05 / 2)
    assert means.max() / means.min() < 1.05 and means.mean() == pytest.approx(1, abs=0.01)


def test_each_of_several_sets_is_even_by_itself():
    sets = drawn(dist.Normal(0.0, 1.0), [64, 64], range(128))[:, 0].reshape(2, 64)
    slices = (64 * torch.special.ndtr(sets)).long().sort().values
    assert slices.tolist() == [list(range(64))] * 2 and sets.unique().numel() == 128


def test_a_subclass_or_a_huge_site_keeps_its_own_sampler():
    class Positive(dist.Normal):
        def rsample(self, sample_shape=()):
            return super().rsample(sample_shape).abs()

    assert drawn(Positive(0.0, 1.0), [20], range(20)).min() > 0
    huge = drawn(dist.Normal(0.0, 1.0).expand([30_000]).to_event(1), [3], range(3))
    assert huge.std() == pytest.approx(1, abs=0.01)


def test_the_columns_of_a_wide_site_are_even_and_unrelated():
    draws = drawn(dist.Normal(0.0, 1.0).expand([150]).to_event(1), [1000], range(1000))
    assert draws.mean(0).abs().max() < 1e-5
    excess = draws.T.cov() - torch.eye(300)
    assert excess.square().mean().sqrt() < 1.1 / 1000**0.5
