"""Gradients for discrete guides, against sums over every outcome of every particle."""

import itertools
import math
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO
from pyro.poutine.messenger import Messenger

from harness import FORMULAS, PLAIN_PACM, paper_formula
from pyro_pac2m import PAC2Bayes, PACmBayes, PointwiseLoss

Y = [0.0, 1.0]


def risk_averse(log_lik):
    return log_lik.mean(0) - 0.3 * log_lik.var(0) + 0.1 * log_lik[0].tanh()


CASES = {
    "custom": (partial(PointwiseLoss, bound=risk_averse), risk_averse),
    "mean": (partial(PAC2Bayes, variance_weight=0), torch.mean),
    "default": (PAC2Bayes, FORMULAS[PAC2Bayes]),
    "PAC2": (
        partial(PAC2Bayes, tight=False, log_max=3.0),
        partial(paper_formula, tight=False, log_max=3.0),
    ),
    "blend": (
        partial(PLAIN_PACM, elbo_weight=0.3),
        lambda log_lik: 0.7 * FORMULAS[PLAIN_PACM](log_lik) + 0.3 * log_lik.mean(),
    ),
    "PACm": (PLAIN_PACM, FORMULAS[PLAIN_PACM]),
}


class Force(Messenger):
    """Gives the guide's draws these values, in order, and adds up their log-probability."""

    def __init__(self, values):
        super().__init__()
        self.values, self.log_prob = itertools.cycle(values), 0.0

    def _pyro_sample(self, msg):
        if msg["value"] is None and isinstance(msg["fn"], dist.Bernoulli):
            shape = msg["fn"].batch_shape
            msg["value"] = torch.tensor([next(self.values) for _ in range(shape.numel())]).reshape(
                shape
            )
            self.log_prob = self.log_prob + msg["fn"].log_prob(msg["value"]).sum()


def make_problem(spelling):
    """A global coin, and a local one for each of two points out of ten."""
    logits = pyro.param("logits", torch.tensor([0.3, -0.6, 0.9]))
    slope = pyro.param("slope", torch.tensor(1.5))

    def cells():
        plate = pyro.plate("data", 10, subsample=torch.arange(2))
        if spelling == "sequential":
            yield from plate
        else:
            with plate:
                yield slice(0, 2)

    def model():
        shared = pyro.sample("shared", dist.Bernoulli(0.4))
        for i in cells():
            z = pyro.sample(f"z_{i}", dist.Bernoulli(0.3))
            pyro.sample(f"y_{i}", dist.Bernoulli(logits=slope * z - shared), obs=torch.tensor(Y)[i])

    def guide():
        if spelling == "auxiliary":
            flip = pyro.sample(
                "flip", dist.Bernoulli(logits=logits[2]), infer={"is_auxiliary": True}
            )
            shared = pyro.sample("shared", dist.Delta(flip))
        else:
            shared = pyro.sample("shared", dist.Bernoulli(logits=logits[2]))
        for i in cells():
            pyro.sample(f"z_{i}", dist.Bernoulli(logits=logits[:2][i] + shared))

    return model, guide, [logits, slope]


def exact_objective(formula, outcome, logits, slope):
    shared, z = outcome[:, :1], outcome[:, 1:]
    log_q_shared = dist.Bernoulli(logits=logits[2]).log_prob(shared)
    log_q = dist.Bernoulli(logits=logits[:2] + shared).log_prob(z)
    log_lik = dist.Bernoulli(logits=slope * z - shared).log_prob(torch.tensor(Y))
    log_lik = log_lik + dist.Bernoulli(0.3).log_prob(z) - log_q
    kl = (log_q_shared - dist.Bernoulli(0.4).log_prob(shared)).mean()
    return (log_q.sum() + log_q_shared.sum()).exp(), 0.5 * kl - 5 * sum(map(formula, log_lik.T))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("spelling", "count"), [("plate", 3), ("sequential", 2), ("auxiliary", 2)])
def test_the_expected_gradient_is_exact(name, spelling, count):
    if name not in ("default", "PAC2", "custom"):
        count = 2  # only a variance needs three for a baseline
    make, formula = CASES[name]
    model, guide, params = make_problem(spelling)
    loss = make(count, vectorize_particles=False, kl_weight=0.5)
    with pyro.validation_enabled(False):
        loss.loss(model, guide)
        exact = estimated = 0.0
        for outcome in itertools.product([0.0, 1.0], repeat=3 * count):
            chance, value = exact_objective(
                formula, torch.tensor(outcome).reshape(count, 3), *params
            )
            with Force(outcome):
                estimated = estimated + chance.detach() * loss.differentiable_loss(model, guide)
            exact = exact + chance * value
    torch.testing.assert_close(estimated, exact)
    torch.testing.assert_close(*(torch.autograd.grad(x, params) for x in (estimated, exact)))


def test_gradients_are_about_as_quiet_as_trace_elbos():
    y = torch.randn(100)

    def model():
        with pyro.plate("data", 100):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Bernoulli(0.5)), 1.0), obs=y)

    def guide():
        with pyro.plate("data", 100):
            pyro.sample("z", dist.Bernoulli(logits=pyro.param("logits", torch.zeros(100))))

    def deviation(loss):
        losses = (loss.differentiable_loss(model, guide) for _ in range(60))
        return (
            torch.stack([torch.autograd.grad(x, pyro.param("logits"))[0] for x in losses])
            .std(0)
            .mean()
        )

    reference = deviation(Trace_ELBO(8, vectorize_particles=True))
    assert deviation(PAC2Bayes(8, variance_weight=0)) < 1.05 * reference
    assert deviation(PAC2Bayes(8)) < 1.3 * reference
    assert deviation(PACmBayes(8, mean_weight=0)) < 1.3 * reference


def chained(spelling, logit):
    """Each point reads the coin of the point before it, against what its plate declares."""
    y = torch.tensor([0.0, 4.0])

    def model():
        if spelling == "sequential":
            before = torch.tensor(0.0)
            for t in pyro.plate("time", 2):
                pyro.sample(f"y{t}", dist.Normal(4 * before, 1.0), obs=y[t])
                before = pyro.sample(f"z{t}", dist.Bernoulli(0.5))
        else:
            with pyro.plate("time", 2):
                z = pyro.sample("z", dist.Bernoulli(0.5))
                pyro.sample("y", dist.Normal(4 * torch.cat([0 * z[:1], z[:1]]), 1.0), obs=y)

    def guide():
        if spelling == "sequential":
            for t in pyro.plate("time", 2):
                pyro.sample(f"z{t}", dist.Bernoulli(logits=logit[t]))
        else:
            with pyro.plate("time", 2):
                pyro.sample("z", dist.Bernoulli(logits=logit))

    def log_lik(z):
        return dist.Normal(4 * torch.stack([0 * z[:, 0], z[:, 0]], 1), 1.0).log_prob(y)

    return model, guide, log_lik


def gradients_over_all_outcomes(model, guide, logit, objective):
    """The estimator's mean over all outcomes of two particles' coins, and the true gradient."""
    loss, exact, estimated = PACmBayes(2, vectorize_particles=False, mean_weight=0), 0.0, 0.0
    loss.loss(model, guide)
    for outcome in itertools.product([0.0, 1.0], repeat=2 * len(logit)):
        z = torch.tensor(outcome).reshape(2, -1)
        log_q = dist.Bernoulli(logits=logit).log_prob(z)
        value = objective(z, (log_q + math.log(2)).sum(1).mean())
        with Force(outcome):
            (gradient,) = torch.autograd.grad(loss.differentiable_loss(model, guide), logit)
        exact = exact + log_q.sum().exp() * value
        estimated = estimated + log_q.sum().exp().detach() * gradient
    return estimated, torch.autograd.grad(exact, logit)[0]


@pytest.mark.parametrize("spelling", ["sequential", "vectorised"])
def test_a_coin_that_another_point_reads_gets_the_right_gradient(spelling):
    logit = torch.tensor([0.3, -0.4], requires_grad=True)
    model, guide, log_lik = chained(spelling, logit)

    def objective(z, kl):
        points = log_lik(z)
        if spelling == "sequential":  # nothing reads the last coin, so it is local
            local = -math.log(2) - dist.Bernoulli(logits=logit[1]).log_prob(z[:, 1])
            points, kl = points + torch.stack([0 * local, local], 1), kl + local.mean()
        return kl - points.exp().mean(0).log().sum()

    torch.testing.assert_close(*gradients_over_all_outcomes(model, guide, logit, objective))


@pytest.mark.filterwarnings("ignore:All the data")
def test_an_impossible_draw_leaves_the_gradient_finite():
    logit = torch.tensor([0.3], requires_grad=True)

    def model():
        z = pyro.sample("z", dist.Bernoulli(0.5).expand([1]).to_event(1))
        with pyro.plate("data", 1):
            pyro.factor("y", z.log())

    def guide():
        pyro.sample("z", dist.Bernoulli(logits=logit).to_event(1))

    loss, values = PACmBayes(4, mean_weight=0), []
    for _ in range(20):
        values.append(loss.differentiable_loss(model, guide))
    # Descent raises the logit, since only a draw of 1 is possible.
    assert -math.inf < torch.autograd.grad(sum(values), logit)[0] < 0
