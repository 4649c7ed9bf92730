"""Lower bounds on the log predictive density, as pure tensor functions.

Each takes the log-likelihoods ``[K, ...]`` of K particles and returns one value a point, ``[...]``.
"""

import math

import torch
from torch import Tensor

#: How far the stand-in for the likelihood's maximum lies above the best particle.
MARGIN = 0.1
_SERIES_RADIUS = 0.3
_SERIES_TERMS = 14


def log_mean_exp(log_lik: Tensor) -> Tensor:
    """The log of the particles' mean likelihood."""
    return log_lik.logsumexp(0) - math.log(len(log_lik))


def log_mean_exp_without_each(log_lik: Tensor) -> Tensor:
    """``[K, ...]``: row k is :func:`log_mean_exp` of all particles but k."""
    nothing = torch.full_like(log_lik[:1], -math.inf)
    before = torch.cat([nothing, log_lik[:-1].logcumsumexp(0)])
    after = torch.cat([log_lik[1:].flip(0).logcumsumexp(0).flip(0), nothing])
    return torch.logaddexp(before, after) - math.log(len(log_lik) - 1)


def variance_term(
    log_lik: Tensor, *, tight: bool = True, log_max: float | None = None, ddof: int = 1
) -> Tensor:
    """``h(α) · var(r)`` if ``tight``, else ``½ · var(r)``, where ``r = exp(l - M)``."""
    squares, coefficient = _squares_and_coefficient(log_lik, tight, log_max)
    return squares.sum(0) * (coefficient / (len(log_lik) - ddof))


def variance_term_without_each(
    log_lik: Tensor, *, tight: bool = True, log_max: float | None = None
) -> Tensor:
    """``[K, ...]``: row k is :func:`variance_term` of all particles but k, at the same M and h."""
    count = len(log_lik)
    if count < 3:
        return torch.zeros_like(log_lik)
    squares, coefficient = _squares_and_coefficient(log_lik, tight, log_max)
    return coefficient * (squares.sum(0) - squares * count / (count - 1)) / (count - 2)


def _squares_and_coefficient(
    log_lik: Tensor, tight: bool, log_max: float | None
) -> tuple[Tensor, Tensor | float]:
    """The squared deviations of the likelihoods, relative to the best particle's, and their weight.

    ``r`` is that ratio times ``exp(gap)``. Moving this factor into the coefficient keeps both
    finite where ``r`` would underflow and ``h`` overflow. M and h get no gradient: the method
    depends on that.
    """
    best = log_lik.detach().amax(0).clamp(min=torch.finfo(log_lik.dtype).min)
    ratio = (log_lik - best).exp_()
    # Spelled out, because Tensor.var is several times slower along the first dimension, and so
    # that the backward pass divides and negates sums rather than all K rows.
    minus_mean = ratio.sum(0) / -len(log_lik)
    squares = (ratio + minus_mean).square()
    if log_max is None and not tight:
        return squares, 0.5 * math.exp(-2 * MARGIN)
    gap = -MARGIN if log_max is None else (best - log_max).clamp(max=0)
    if not tight:
        return squares, 0.5 * torch.as_tensor(2 * gap).exp()
    # The clamp acts only where every particle has zero likelihood.
    mean_ratio = (-minus_mean.detach()).clamp(min=1 / len(log_lik))
    alpha = mean_ratio.log() + gap
    if log_max is None:
        return squares, _scaled_h(alpha) * math.exp(-MARGIN) / mean_ratio
    return squares, _scaled_h_near_zero_too(alpha) * torch.as_tensor(gap).exp() / mean_ratio


def _scaled_h(alpha: Tensor) -> Tensor:
    """``h(α) · exp(α)``, which lies between ½ and 1. Accurate for ``α ≤ -MARGIN``."""
    expm1 = alpha.expm1()
    return (alpha * alpha.exp() - expm1) / expm1.square()


def _scaled_h_near_zero_too(alpha: Tensor) -> Tensor:
    # Numerator and denominator both vanish like α², so each is divided by it as a series.
    small = alpha.clamp(min=-_SERIES_RADIUS)
    numerator = root = torch.zeros_like(alpha)
    for power in reversed(range(_SERIES_TERMS)):
        numerator = numerator * small + (power + 1) / math.factorial(power + 2)
        root = root * small + 1 / math.factorial(power + 1)
    return torch.where(alpha > -_SERIES_RADIUS, numerator / root.square(), _scaled_h(alpha))
