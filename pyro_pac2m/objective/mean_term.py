"""The quasi-likelihood score of the predictive mean, which ``mean_weight`` adds to the bound."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_pac2m.points.distributions import widen
from pyro_pac2m.points.outcomes import counted, family, moments
from pyro_pac2m.points.points import Points, assemble
from pyro_pac2m.points.roles import Layout, Placement, Role
from pyro_pac2m.points.run import TraceMaker
from pyro_pac2m.points.sites import Kind, Lift, Site

#: Where the term cannot be had, each unit of ``mean_weight`` adds this much ``elbo_weight``.
ELBO_PER_MEAN_WEIGHT = 0.25
#: Numbers whose mean and variance are finite for all parameters. LogNormal and Weibull are left
#: out: their mean has no finite average over an uncertain shape, which inflates totals.
_FAMILY_NAMES = """
    AsymmetricLaplace Beta BetaBinomial Binomial Chi2 Dirichlet Exponential Gamma GammaPoisson
    Geometric Gumbel HalfNormal Laplace Logistic LowRankMultivariateNormal
    MultivariateNormal NanMaskedNormal NegativeBinomial Normal Poisson
    ZeroInflatedNegativeBinomial ZeroInflatedPoisson
"""
FAMILIES = frozenset(
    getattr(module, name)
    for module in (dist, torch.distributions)
    for name in _FAMILY_NAMES.split()
    if hasattr(module, name)
)
#: A class that a user builds on these has only such moments as the user has written.
_BASES = (
    dist.TorchDistribution,
    torch.distributions.Distribution,
    torch.distributions.ExponentialFamily,
)


@dataclass(frozen=True)
class MomentTraceMaker(TraceMaker):
    """Keeps each observed element's ``residual`` and ``variance`` among its site's ``extras``."""

    def finish(self, site: Site, message: Any, lift: Lift) -> None:
        fn, value = message["fn"], message["value"]
        if message["infer"].get("shared_noise"):  # a network's KL, which is no likelihood
            site.kind = Kind.DENSITY
        nearest = family(fn)
        is_known_finite = nearest in FAMILIES
        if (
            site.kind is not Kind.OBSERVED
            or site.enum_ids
            or not (is_known_finite or nearest in _BASES)
        ):
            return
        if (found := moments(fn)) is None:
            return
        mean, variance = found
        residual = (value.to(mean.dtype) if value.dtype is torch.bool else value) - mean
        event_dims = len(fn.event_shape)
        if site.present is not None or not is_known_finite:
            mask = counted(message) & (is_known_finite or (mean + variance).isfinite())
            residual, variance = residual.where(mask, 0.0), variance.where(mask, 0.0)
        if isinstance(message["scale"], Tensor):  # which may repeat the site, as it does log_prob
            residual, _ = torch.broadcast_tensors(residual, widen(message["scale"], event_dims))
        if variance.shape != residual.shape:
            residual, variance = torch.broadcast_tensors(residual, variance)
        site.extras["residual"] = lift(residual, event_dims)
        site.extras["variance"] = lift(variance, event_dims)


def why_no_mean_term(layout: Layout, is_ensemble: bool) -> str | None:
    """In words, what keeps the term from being a fair score of this model's mean, or None."""
    # The choice of an ensemble's member has a score function, but is not random.
    scored = [p.site for p in layout.placements if p.site.score_function is not None]
    if len(scored) > is_ensemble:
        return f"the guide draws '{scored[-1].name}' without rsample"
    for placement in layout.placements:
        site = placement.site
        if site.kind is Kind.ENUMERATED:
            return f"'{site.name}' is summed out"
        if site.kind is Kind.FACTOR and not site.in_guide:
            return f"the factor '{site.name}' may be part of the likelihood"
        if placement.role is Role.LOCAL and (site.in_guide or site.kind is not Kind.LATENT):
            return f"'{site.name}' is local to a point, and not simply drawn from its prior"
        if placement.role is Role.DATA and "residual" not in site.extras:
            return f"'{site.name}' holds classes, or has no sure finite mean and variance"
    return None


def mean_term(points: Points, mean_weight: Tensor | float) -> Tensor:
    """``[N]``: ``mean_weight · (y - μ̄)² / (2 v̄ √φ)``, summed over each point's elements.

    The dispersion φ is the mean of ``(y - μ̄)² / v̄`` over the batch, at least 1, and has no
    gradient. Without it, data that vary a hundred times as much as the model says would give the
    term a hundred times its weight, and it would keep the guide narrow.
    """
    data = [_with_squares(p) for p in points.layout.placements if p.role is Role.DATA]
    if not data:
        return torch.zeros_like(points.weight)
    layout = Layout([placement for placement, _ in data], points.layout.groups)
    squares = assemble(layout, 1).log_lik.squeeze(0)
    num_elements = reduce(add, (count for _, count in data))
    total = torch.dot(squares.detach(), points.weight.detach().to(squares.dtype))
    dispersion = total.div_(num_elements).nan_to_num_(1.0).clamp_(min=1.0)  # all masked is 0 / 0
    return squares * (dispersion.rsqrt_() * (mean_weight / 2))


def _with_squares(placement: Placement) -> tuple[Placement, Tensor]:
    """The site as one particle, with the squared standard residuals in place of its log-prob.

    With it comes the number of its elements that are not masked, each times its scale.
    """
    site = placement.site
    assert site.log_prob is not None
    cells, dtype, device = site.log_prob.shape[1:], site.log_prob.dtype, site.log_prob.device

    def in_cells(elements: Tensor) -> Tensor:
        if elements.numel() != cells.numel():
            elements = elements.reshape(*cells, -1).sum(-1)
        return elements.reshape(1, *cells)

    residual, variance = (site.extras[name].to(device, dtype) for name in ("residual", "variance"))
    variance = variance.detach().mean(0)  # which is zero where the element is masked
    per_deviation = variance.clamp(min=torch.finfo(dtype).tiny).rsqrt_().div_(residual.shape[0])
    squares = (residual.sum(0) * per_deviation).square()  # the residual's own square can overflow
    scale = site.scale.amax(0, keepdim=True) if isinstance(site.scale, Tensor) else site.scale
    single = replace(site, log_prob=in_cells(squares), scale=scale)
    count = single.scaled(in_cells(variance.sign())).detach().sum()
    return Placement(single, placement.role, placement.plates, placement.group), count
