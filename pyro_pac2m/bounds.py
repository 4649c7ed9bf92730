"""Lower bounds on the log predictive density.

A bound takes the log-likelihoods ``[K, N]`` of K particles, and returns one value per point.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

#: How far the stand-in for the likelihood's maximum lies above the best particle.
MARGIN = 0.1
#: Nearer to zero than this, the formula of ``h(α)`` loses digits, and its series takes over.
_SERIES_RADIUS = 0.3
#: At that radius, so many terms are exact in double precision.
_SERIES_TERMS = 14


@dataclass(frozen=True)
class Bound:
    """The mean log-likelihood, which is the ELBO's bound. Subclasses tighten it."""

    #: The fields that may change on every step. A compiled graph gets them as tensors.
    annealed: ClassVar[tuple[str, ...]] = ()
    #: If set, the bound holds only for log-likelihoods below this.
    log_max: float | None = field(default=None, kw_only=True)

    def __call__(self, log_lik: Tensor) -> Tensor:
        return log_lik.sum(0) / log_lik.shape[0]  # Tensor.mean's backward pass divides all K rows

    def advantage(self, log_lik: Tensor) -> Tensor:
        """``[K, N]``: how much each particle adds to the bound, which discrete guides need.

        Row k is the bound less a baseline that does not depend on particle k. By default that is
        the bound with the other particles' mean in its place.
        """
        others = mean_without_each(log_lik)
        rows = range(len(log_lik))
        baselines = [
            self(torch.cat([log_lik[:k], others[k, None], log_lik[k + 1 :]])) for k in rows
        ]
        return self(log_lik) - torch.stack(baselines)

    def for_ensemble(self) -> "Bound":
        """The bound for particles that are the whole guide, rather than a sample from it."""
        return self


@dataclass(frozen=True)
class SecondOrder(Bound):
    """``mean(l) + variance_weight · h · var(exp(l - M))``, from Masegosa (2020)."""

    annealed = ("variance_weight",)
    variance_weight: Tensor | float = 1.0
    #: Whether ``h`` is the paper's function of the mean likelihood, rather than ½.
    tight: bool = True
    #: The variance divides by K less this.
    ddof: int = 1

    def __call__(self, log_lik: Tensor) -> Tensor:
        term = variance_term(log_lik, tight=self.tight, log_max=self.log_max, ddof=self.ddof)
        return super().__call__(log_lik) + self.variance_weight * term

    def advantage(self, log_lik: Tensor) -> Tensor:
        term = variance_term(log_lik, tight=self.tight, log_max=self.log_max)
        others = variance_term_without_each(log_lik, tight=self.tight, log_max=self.log_max)
        return log_lik.mean(0) - mean_without_each(log_lik) + self.variance_weight * (term - others)

    def for_ensemble(self) -> Bound:
        return replace(self, ddof=0)


@dataclass(frozen=True)
class LogMeanExp(Bound):
    """``log mean exp(l)``, from Morningstar, Alemi and Dillon (2020)."""

    def __call__(self, log_lik: Tensor) -> Tensor:
        return log_mean_exp(log_lik)

    def advantage(self, log_lik: Tensor) -> Tensor:
        return log_mean_exp(log_lik) - log_mean_exp_without_each(log_lik)


@dataclass(frozen=True)
class Blend(Bound):
    """``(1 - elbo_weight) · log mean exp(l) + elbo_weight · mean(l)``.

    The first term asks only that some particle fits a point. The second charges for every particle,
    which restrains their tails, and so keeps the predictive mean sound.
    """

    annealed = ("elbo_weight",)
    elbo_weight: Tensor | float = 0.1
    #: What stands in the first term.
    tighter: Bound = LogMeanExp()

    def __call__(self, log_lik: Tensor) -> Tensor:
        share = self.elbo_weight
        return (1 - share) * self.tighter(log_lik) + (share / len(log_lik)) * log_lik.sum(0)

    def advantage(self, log_lik: Tensor) -> Tensor:
        of_mean = log_lik.mean(0) - mean_without_each(log_lik)
        return (1 - self.elbo_weight) * self.tighter.advantage(log_lik) + self.elbo_weight * of_mean


@dataclass(frozen=True)
class Custom(Bound):
    """Any callable as a bound, with its result checked."""

    function: Callable[[Tensor], Tensor]
    #: For a loss's own method: the loss's attributes, which a compiled graph must watch.
    reads: tuple[Any, ...] = field(default=(), compare=False)
    #: Differs once one of those has been replaced.
    version: tuple[Any, ...] = ()

    def __call__(self, log_lik: Tensor) -> Tensor:
        result = self.function(log_lik)
        if not isinstance(result, Tensor) or result.shape != log_lik.shape[1:]:
            found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result)
            raise ValueError(
                f"bound must return one value per point, a tensor of shape ({log_lik.shape[1]},), "
                f"for log-likelihoods of shape {tuple(log_lik.shape)}, but it returned {found}. "
                "Reduce over dim 0, the particles, and over nothing else."
            )
        return result


def robust_factors(
    log_lik: Tensor, weight: Tensor, robustness: Tensor | float, kinds: Tensor | None = None
) -> Tensor:
    """``[N]``: constants in proportion to ``p̄ ** robustness`` that keep each kind's total weight.

    ``p̄`` is the particles' mean likelihood. Before they are normalised, the factors are the
    gradient of the t-logarithm of Zecchin et al. (2022), with ``t = 1 - robustness``.
    ``kinds`` labels the points with numbers below N. By default all are of one kind.
    """

    def over_kind(values: Tensor, reduce: str) -> Tensor:
        if kinds is None:
            return getattr(values, reduce)(0) if len(values) else values
        return values.scatter_reduce(0, kinds, values, reduce, include_self=False)[kinds]

    weight = weight.detach()
    exponents = (robustness * log_mean_exp(log_lik.detach())).masked_fill(weight == 0, -math.inf)
    factors = (exponents - over_kind(exponents, "amax")).exp()
    factors = factors * (over_kind(weight, "sum") / over_kind(weight * factors, "sum"))
    return factors.nan_to_num(1.0)  # where no point of a kind counts, or none is possible


def mean_without_each(log_lik: Tensor) -> Tensor:
    """``[K, ...]``: row k is the mean of all particles but k."""
    is_impossible = log_lik.isneginf()
    finite = log_lik.masked_fill(is_impossible, 0.0)
    mean = finite.mean(0)
    others = mean + (mean - finite) / (len(log_lik) - 1)
    return others.masked_fill(is_impossible.sum(0) > is_impossible, -math.inf)


def log_mean_exp(log_lik: Tensor) -> Tensor:
    """The log of the particles' mean likelihood."""
    best = log_lik.detach().amax(0)
    # Spelled out, because logsumexp has a NaN gradient where every particle has zero likelihood.
    total = (log_lik - best.clamp(min=torch.finfo(best.dtype).min)).exp_().sum(0)
    # The best particle alone adds 1, so the floor acts only there, and any below 1 would do.
    return total.clamp(min=0.5).log() + (best - math.log(len(log_lik)))


def log_mean_exp_without_each(log_lik: Tensor) -> Tensor:
    """``[K, ...]``: row k is :func:`log_mean_exp` of all particles but k."""
    nothing = torch.full_like(log_lik[:1], -math.inf)
    before = torch.cat([nothing, log_lik[:-1].logcumsumexp(0)])
    after = torch.cat([log_lik[1:].flip(0).logcumsumexp(0).flip(0), nothing])
    return torch.logaddexp(before, after) - math.log(len(log_lik) - 1)


def variance_term(
    log_lik: Tensor, *, tight: bool = True, log_max: float | None = None, ddof: int = 1
) -> Tensor:
    """``[N]``: ``h(α) · var(r)`` if ``tight``, else ``½ · var(r)``, where ``r = exp(l - M)``.

    ``α`` is the log of the mean of ``r``, and ``h(α) = α / (1 - e^α)² + 1 / (e^α (1 - e^α))``.

    :param log_max: ``M``. By default it lies ``MARGIN`` above each point's best particle.
    :param ddof: The variance divides by the number of particles less this.
    """
    best = log_lik.detach().amax(0).clamp(min=torch.finfo(log_lik.dtype).min)
    ratio = (log_lik - best).exp_()
    # Spelled out, because Tensor.var is several times slower along the first dimension. mse_loss
    # subtracts and squares in one pass, also in its gradient.
    count = log_lik.shape[0]
    mean = ratio.sum(0) / count
    squares = mse_loss(ratio, mean.expand_as(ratio), reduction="none")
    coefficient = _coefficient(best, mean.detach(), count, tight, log_max)
    return squares.sum(0) * (coefficient / (count - ddof))


def variance_term_without_each(
    log_lik: Tensor, *, tight: bool = True, log_max: float | None = None
) -> Tensor:
    """``[K, ...]``: row k is :func:`variance_term` of all particles but k, with their own M and h.

    A baseline that read particle k, even through those, would bias its gradient.
    """
    others = len(log_lik) - 1
    if others < 2:
        return torch.zeros_like(log_lik)
    first, second = log_lik.topk(2, dim=0).values.clamp(min=torch.finfo(log_lik.dtype).min)
    best = torch.where(log_lik == first, second, first)
    mean = (log_mean_exp_without_each(log_lik) - best).exp()
    mean_square = (log_mean_exp_without_each(2 * log_lik) / 2 - best).exp().square()
    variance = (mean_square - mean.square()) * others / (others - 1)
    return variance * _coefficient(best, mean, others, tight, log_max)


def _coefficient(
    best: Tensor, mean_ratio: Tensor, count: int, tight: bool, log_max: float | None
) -> Tensor | float:
    """The weight of the variance of the likelihoods, where these are relative to the best one.

    ``r`` is that ratio times ``exp(gap)``. Moving this factor into the coefficient keeps both
    finite where ``r`` would underflow and ``h`` overflow. M and h get no gradient: the method
    depends on that.
    """
    mean_ratio = mean_ratio.clamp(min=1 / count)  # acts only where all likelihoods are zero
    if log_max is None:
        return _coefficient_at_margin(mean_ratio) if tight else 0.5 * math.exp(-2 * MARGIN)
    gap = (best - log_max).clamp(max=0)
    if not tight:
        return 0.5 * (2 * gap).exp()
    return _scaled_h(mean_ratio.log() + gap) * gap.exp() / mean_ratio


def _coefficient_at_margin(mean_ratio: Tensor) -> Tensor:
    """``h(α) · exp(2 · gap)`` for ``gap = -MARGIN``, in few operations, since most steps need it.

    With ``u = exp(-α) - 1``, the paper's ``h(α)`` is ``(u - log(1 + u)) / (1 - exp(α))²``.
    """
    shortfall = math.exp(MARGIN) - mean_ratio
    u = shortfall / mean_ratio
    return (u - u.log1p()) / (shortfall * shortfall)


def _scaled_h(alpha: Tensor) -> Tensor:
    """``h(α) · exp(α)`` for ``α ≤ 0``, which lies between ½ and 1."""
    expm1 = alpha.expm1()
    far_from_zero = (alpha * alpha.exp() - expm1) / expm1.square()
    # Numerator and denominator both vanish like α², so each is divided by it as a series.
    small = alpha.clamp(min=-_SERIES_RADIUS)
    numerator = root = torch.zeros_like(alpha)
    for power in reversed(range(_SERIES_TERMS)):
        numerator = numerator * small + (power + 1) / math.factorial(power + 2)
        root = root * small + 1 / math.factorial(power + 1)
    return torch.where(alpha > -_SERIES_RADIUS, numerator / root.square(), far_from_zero)
