"""Where the loop remains, the message quotes the user's line, and its way out works."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize

from harness import Draws
from pyro_pac2m import PAC2Bayes
from zoo import N, data, location_guide, standard

OLD = torch.zeros(())


class OldStyle(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


class NewStyle(OldStyle):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: 2 * x)
    setup_context = staticmethod(lambda ctx, inputs, output: None)


def pair(mu):
    return torch.stack([mu, -mu])


def derivative(mu):
    return torch.autograd.grad(mu.sin(), mu, create_graph=True)[0]


#: The words of each way out, the code that needs it, and the code that takes it.
CASES = {
    "torch.where for the branch": (
        lambda mu: mu if mu > 0 else -mu,
        lambda mu: torch.where(mu > 0, mu, -mu),
    ),
    "Keep it a tensor": (
        lambda mu: torch.tensor([mu.item(), 1.0]).sum(),
        lambda mu: torch.stack([mu, torch.ones(())]).sum(),
    ),
    "Use torch's functions": (
        lambda mu: torch.as_tensor(mu.detach().numpy().clip(-9, 9)),
        lambda mu: mu.clip(-9, 9),
    ),
    "Keep the size fixed": (
        lambda mu: pair(mu)[pair(mu) > 0].sum(),
        lambda mu: torch.where(pair(mu) > 0, pair(mu), 0).sum(),
    ),
    "Write into a clone": (
        lambda mu: OLD.copy_(mu.detach()) + mu,
        lambda mu: OLD.clone().copy_(mu.detach()) + mu,
    ),
    "torch.rand": (
        lambda mu: mu + torch.randperm(N),
        lambda mu: mu + torch.rand(N).argsort(),
    ),
    "setup_context": (
        lambda mu: OldStyle.apply(mu).sum(),
        lambda mu: NewStyle.apply(mu).sum(),
    ),
    "as a formula": (lambda mu: derivative(mu), torch.cos),
    "distribution Wishart": (
        lambda mu: dist.Wishart(3 + mu.exp(), torch.eye(2)).mean.sum(),
        lambda mu: 2 * (3 + mu.exp()),
    ),
}


def with_mean(function):
    def model(y):
        mean = function(standard("mu"))
        with pyro.plate("data", N):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    return model


@pytest.mark.parametrize("way_out", CASES)
def test_the_reason_has_the_line_and_a_way_out_that_works(way_out):
    slow, fast = (
        PAC2Bayes(3).explain(with_mean(f), location_guide, data()) for f in CASES[way_out]
    )
    assert slow.engine != "vmap" and fast.engine == "vmap"
    reason = slow.reason.partition("not vmap: ")[2].partition("; not plate")[0]
    assert way_out in reason and "of test_obstacles.py, `" in reason


def root(value):
    return torch.tensor(optimize.brentq(lambda z: z**3 + z - value, -99, 99, xtol=1e-14))


class OldSolver(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.root = root(value.item())
        return ctx.root.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (3 * ctx.root**2 + 1)


class Solver(torch.autograd.Function):
    forward = staticmethod(lambda value: root(value.detach().numpy()))
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(output))
    backward = staticmethod(lambda ctx, gradient: gradient / (3 * ctx.saved_tensors[0] ** 2 + 1))


class SolverWithGeneratedRule(Solver):
    generate_vmap_rule = True


class SolverForEachParticle(Solver):
    @staticmethod
    def vmap(info, in_dims, values):
        return torch.stack([Solver.apply(value) for value in values.unbind(in_dims[0])]), 0


SOLVER_CALLS = {
    "item": lambda mu: root(mu.item()),
    "numpy": lambda mu: root(mu.detach().numpy()),
    "tensor": lambda mu: root(mu.detach()),
    "old function": lambda mu: OldSolver.apply(mu),
    "function": lambda mu: Solver.apply(mu),
    "generated rule": lambda mu: SolverWithGeneratedRule.apply(mu),
}


@pytest.mark.filterwarnings("ignore:__array_wrap__")  # NumPy's, about torch
@pytest.mark.parametrize("way", SOLVER_CALLS)
def test_any_call_of_a_solver_is_told_to_keep_the_loop_or_to_write_a_vmap_method(way, caplog):
    model = with_mean(SOLVER_CALLS[way])
    told = Draws(
        PAC2Bayes(3, variance_weight=0, vectorize_particles=False), model, location_guide, data()
    )
    told.assert_matches(told.elbo())
    assert not caplog.records
    PAC2Bayes(3).loss(model, location_guide, data())
    (record,) = caplog.records
    assert "vectorize_particles=False" in record.message and "a vmap method" in record.message
    assert record.message.count(".py") == record.message.count("of test_obstacles.py") > 0


def test_a_solver_with_a_vmap_method_runs_on_the_fast_engine():
    draws = Draws(
        PAC2Bayes(3, variance_weight=0),
        with_mean(SolverForEachParticle.apply),
        location_guide,
        data(),
    )
    assert draws.explanation.engine == "vmap"
    draws.assert_matches(draws.elbo())


def test_the_loop_is_logged_once_with_the_line_to_blame(caplog):
    def mean(mu):
        return mu if mu > 0 else -mu

    model, loss = with_mean(mean), PAC2Bayes(4)
    for _ in range(3):
        loss.loss(model, location_guide, data())
    number = mean.__code__.co_firstlineno + 1
    (record,) = caplog.records
    assert f"line {number} of test_obstacles.py, `return mu if mu > 0 else -mu`," in record.message
    assert "github" not in record.message
