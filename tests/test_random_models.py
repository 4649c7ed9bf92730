"""Random models, against a formula that goes through their cells one by one."""

import itertools
import math
import random
from contextlib import ExitStack

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

from harness import FORMULAS, LOSSES, Draws, K, expected_loss
from pyro_pac2m import evaluate, log_likelihood


class RandomModel:
    """Up to three nested plates, with a latent in the first few and one or two observed sites."""

    def __init__(self, seed):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.sizes = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
        self.depth = rng.randint(0, len(self.sizes))  # of the latent z
        self.batch = rng.choice([None, rng.randint(1, self.sizes[0])])
        self.sites = {}
        for name in ["a", "b"][: rng.randint(1, 2)]:
            uniform = torch.rand(3, *self.sizes, generator=generator)
            mask = rng.choice([True, uniform[0] < 0.7, uniform[0] < 0.1])
            scale = rng.choice([1.0, 2.5, 0.5 + uniform[1]])
            self.sites[name] = (4 * uniform[2] - 2, mask, scale)

    def plates(self):
        batches = [self.batch, None, None]
        count = len(self.sizes)
        return [pyro.plate(f"p{i}", n, batches[i], dim=i - count) for i, n in enumerate(self.sizes)]

    def latent(self, plates, fn):
        with ExitStack() as stack:
            for plate in plates[: self.depth]:
                stack.enter_context(plate)
            return pyro.sample("z", fn)

    def model(self):
        plates = self.plates()
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        z, rows = self.latent(plates, dist.Normal(mu, 0.5)), plates[0].indices
        for name, parts in self.sites.items():
            y, mask, scale = (p[rows] if torch.is_tensor(p) else p for p in parts)
            with ExitStack() as stack:
                for context in (*plates, poutine.mask(mask=mask), poutine.scale(scale=scale)):
                    stack.enter_context(context)
                pyro.sample(name, dist.Normal(z, 1.0), obs=y)

    def guide(self):
        loc = pyro.param("loc", torch.tensor([0.2, -0.3]))
        pyro.sample("mu", dist.Normal(loc[0], 0.7))
        self.latent(self.plates(), dist.Normal(loc[1], 0.6))

    def observations(self, cell):
        """The value and the scale of each site that is not masked in this cell."""
        at = [
            [p[cell] if torch.is_tensor(p) else p for p in parts] for parts in self.sites.values()
        ]
        return [(y, scale) for y, mask, scale in at if mask]

    def cells(self, rows):
        return itertools.product(rows, *map(range, self.sizes[1:]))

    def particle(self, trace, rows):
        """Each point's log-likelihood and weight, the KL, and the terms of no point."""
        loc, mu, z = pyro.param("loc"), trace.nodes["mu"]["value"], trace.nodes["z"]["value"]
        ratios = dist.Normal(mu, 0.5).log_prob(z) - dist.Normal(loc[1], 0.6).log_prob(z)
        kl = dist.Normal(loc[0], 0.7).log_prob(mu) - dist.Normal(0.0, 1.0).log_prob(mu)
        factor, is_local = self.sizes[0] / len(rows), self.depth == len(self.sizes)
        if not is_local:
            kl = kl - ratios.sum() * (factor if self.depth else 1)
        log_liks, weights, shape = [], [], (len(rows), *self.sizes[1:])
        for place, cell in zip(self.cells(range(len(rows))), self.cells(rows), strict=True):
            local = ratios.expand(shape)[place] * is_local
            seen = self.observations(cell)
            if not seen:
                kl = kl - factor * local
                continue
            terms = sum(s * dist.Normal(z.expand(shape)[place], 1.0).log_prob(y) for y, s in seen)
            weights.append(factor * max(float(scale) for _, scale in seen))
            log_liks.append(factor * (terms + local) / weights[-1])
        return torch.stack(log_liks) if log_liks else torch.zeros(0), weights, kl

    def score(self, cell):
        """The cell's exact predictive density. Its values share one z."""
        y = torch.stack([y for y, _ in self.observations(cell)])
        is_local = self.depth == len(self.sizes)
        mean, variance = (0.2, 0.7**2 + 0.5**2) if is_local else (-0.3, 0.6**2)
        return dist.MultivariateNormal(mean + 0 * y, variance + torch.eye(len(y))).log_prob(y)


@pytest.mark.filterwarnings("ignore:All the data")
@pytest.mark.parametrize("seed", range(40))
def test_the_loss(seed):
    case, make = RandomModel(seed), LOSSES[seed % len(LOSSES)]
    loss = make(K, vectorize_particles=[None, True, False][seed % 3])
    draws = Draws(loss, case.model, case.guide)
    traces = draws.each(lambda _, guide, *__: poutine.trace(guide).get_trace())
    rows = draws.indices("p0").tolist()
    log_liks, (weights, *_), kls = zip(*(case.particle(t, rows) for t in traces), strict=True)
    draws.assert_matches(expected_loss(FORMULAS[make], torch.stack(log_liks), weights, kls))


@pytest.mark.filterwarnings("ignore:More draws")
@pytest.mark.parametrize("seed", range(40))
def test_the_score(seed):
    case = RandomModel(seed)
    cells = [cell for cell in case.cells(range(case.sizes[0])) if case.observations(cell)]
    assert log_likelihood(case.model, case.guide, (), num_samples=2).shape == (2, len(cells))
    if not cells:
        with pytest.raises(ValueError, match="masked"):
            evaluate(case.model, case.guide, ())
        return
    result = evaluate(case.model, case.guide, (), num_samples=3000)
    exact = torch.stack([case.score(cell) for cell in cells])
    torch.testing.assert_close(result.pointwise, exact, atol=0.12, rtol=0)
    assert math.isfinite(result.crps)
