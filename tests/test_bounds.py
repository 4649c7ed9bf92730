import math
from decimal import Context, Decimal, localcontext

import pytest
import torch

from harness import paper_formula
from pyro_pac2m import bounds


def random_log_liks(seed):
    torch.manual_seed(seed)
    return torch.randn(2 + seed % 7, 200) * torch.logspace(-3, 2, 200) - 3


@pytest.mark.parametrize("count", [2, 3, 16])
@pytest.mark.parametrize("tight", [True, False])
@pytest.mark.parametrize("log_max", [None, 0.0])
def test_value_and_gradient_are_the_papers(count, tight, log_max):
    log_lik = (-3 * torch.rand(count, 5)).requires_grad_()
    got = log_lik.mean(0) + bounds.variance_term(log_lik, tight=tight, log_max=log_max)
    want = torch.stack([paper_formula(column, tight, log_max) for column in log_lik.T])
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(f.sum(), log_lik) for f in (got, want)))


@pytest.mark.parametrize("seed", range(14))
@pytest.mark.parametrize("known_maximum", [False, True])
def test_bounds_are_ordered(seed, known_maximum):
    log_lik = random_log_liks(seed)
    log_lik = -log_lik.abs() if known_maximum else log_lik
    options = {"ddof": 0, "log_max": 0.0 if known_maximum else None}
    mean = log_lik.mean(0)
    plain, tight = (mean + bounds.variance_term(log_lik, tight=t, **options) for t in (False, True))
    for lower, upper in [(mean, plain), (plain, tight), (tight, bounds.log_mean_exp(log_lik))]:
        assert (lower <= upper + 1e-12).all()


@pytest.mark.parametrize("seed", range(7))
def test_a_constant_passes_through(seed):
    log_lik, shift = random_log_liks(seed), 100 * torch.randn(200)
    for f in (
        bounds.log_mean_exp,
        lambda x: x.mean(0) + bounds.variance_term(x),
        lambda x: x.mean(0) + bounds.variance_term(x, tight=False),
    ):
        torch.testing.assert_close(f(log_lik + shift), f(log_lik) + shift)


@pytest.mark.parametrize("level", [1e-6, 1e-3, 0.1, 0.14, 0.16, 1.0, 20.0, 60.0])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-11)])
def test_h_keeps_its_digits_near_zero_and_far_below(level, dtype, tolerance):
    log_lik = torch.tensor([-level, -3 * level], dtype=dtype)
    with localcontext(Context(prec=80)):
        first, second = (Decimal(value).exp() for value in log_lik.tolist())
        mean = (first + second) / 2
        h = mean.ln() / (1 - mean) ** 2 + 1 / (mean * (1 - mean))
        # Rounding in the likelihoods themselves is not h's, so compare h alone.
        best = log_lik.max()
        coefficient = bounds._coefficient(best, (log_lik - best).exp().mean(), 2, True, 0.0)
        assert float(coefficient) == pytest.approx(float(h * first**2), rel=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("log_max", [None, 0.0])
@pytest.mark.parametrize(
    "values", [[-1e8, -1e8], [-1e8, -1.0], [-2.0] * 3, [0.0, 0.0], [-200, -201]]
)
def test_extremes_stay_finite(dtype, log_max, values):
    log_lik = torch.tensor(values, dtype=dtype, requires_grad=True)
    for tight in (True, False):
        term = bounds.variance_term(log_lik, tight=tight, log_max=log_max)
        assert 0 <= term < 1.01
        assert torch.autograd.grad(term, log_lik)[0].isfinite().all()


def test_an_impossible_point_adds_no_nan():
    assert bounds.variance_term(torch.full((3,), -math.inf)) == 0


def test_leaving_one_out_matches_brute_force():
    log_lik = torch.randn(5, 3)
    log_lik[0, 0] = 900.0
    others = [torch.cat([log_lik[:k], log_lik[k + 1 :]]) for k in range(5)]
    want = torch.stack([bounds.log_mean_exp(rest) for rest in others])
    torch.testing.assert_close(bounds.log_mean_exp_without_each(log_lik), want)
    for options in ({}, {"tight": False}, {"log_max": 901.0}):
        want = torch.stack([bounds.variance_term(rest, **options) for rest in others])
        torch.testing.assert_close(bounds.variance_term_without_each(log_lik, **options), want)
