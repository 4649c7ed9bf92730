"""From the sites of all particles to a loss with the right gradient."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pyro_pac2m._internals.stored import by_public_name
from pyro_pac2m.bounds import log_mean_exp
from pyro_pac2m.objective.score_function import score_surrogate
from pyro_pac2m.structure.dependencies import Dependencies
from pyro_pac2m.structure.enumeration import sum_out
from pyro_pac2m.structure.points import Points, assemble
from pyro_pac2m.structure.roles import Selection, assign_roles
from pyro_pac2m.structure.sites import Site

#: The weights that a user may change between steps. A compiled graph gets them as tensors.
Weights = dict[str, Tensor | float]


class Terms(NamedTuple):
    """The parts of a loss, as detached scalars on the scale of the whole data set.

    ``loss = -expected_log_likelihood - correction + kl_weight * kl``
    """

    #: The ELBO's data term, with log p - log q of the local latents.
    expected_log_likelihood: Tensor
    #: What the bound adds to that, ``variance_weight`` included.
    correction: Tensor
    #: The parameters' KL divergence from the prior, less the regularisers.
    kl: Tensor
    #: The log predictive density of the training data. Watch this rather than the loss.
    log_predictive: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return by_public_name(self, *self)


class Parts(NamedTuple):
    """What the terms are computed from, detached. Most steps never ask for them."""

    log_lik: Tensor
    weight: Tensor
    per_point: Tensor
    kl: Tensor
    unattached: Tensor

    def terms(self) -> Terms:
        mean = self.log_lik.mean(0)
        return Terms(
            expected_log_likelihood=(self.weight * mean).sum() + self.unattached,
            correction=(self.weight * (self.per_point - mean)).sum(),
            kl=self.kl,
            log_predictive=(self.weight * log_mean_exp(self.log_lik)).sum(),
        )


class Bound(Protocol):
    def _bound(self, log_lik: Tensor, weights: Weights, ddof: int) -> Tensor: ...
    def _advantage(self, log_lik: Tensor, weights: Weights) -> Tensor | None: ...


@dataclass
class Outcome:
    loss: Tensor
    parts: Parts
    points: Points


def read_points(
    sites: list[Site], count: int, dependencies: Dependencies, selection: Selection
) -> Points:
    for site in sites:
        if site.log_prob is not None and site.log_prob.element_size() < 4:
            site.log_prob = site.log_prob.float()  # autocast's types lose the variance
    return assemble(assign_roles(sum_out(sites, count), dependencies, selection), count)


def evaluate_objective(
    bound: Bound, points: Points, dependencies: Dependencies, weights: Weights, ddof: int
) -> Outcome:
    log_lik, weight, kl_weight = points.log_lik, points.weight, weights["kl_weight"]
    per_point, kl = bound._bound(log_lik, weights, ddof), points.kl.mean()
    loss = kl_weight * kl - (weight * per_point).sum()
    unattached = kl.new_zeros(())
    if points.unattached is not None:
        unattached = points.unattached.mean()
        loss = loss - unattached
    surrogate = score_surrogate(
        points, dependencies, kl_weight, lambda detached: bound._advantage(detached, weights)
    )
    if surrogate is not None:
        loss = loss - _GradientOnly.apply(surrogate)
    parts = (part.detach() for part in (log_lik, weight, per_point, kl, unattached))
    return Outcome(loss, Parts(*parts), points)


class _GradientOnly(torch.autograd.Function):
    """Zero, with the gradient of its input. Unlike ``x - x.detach()`` it is zero for infinite x."""

    @staticmethod
    def forward(ctx: object, value: Tensor) -> Tensor:
        return torch.zeros_like(value)

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        return gradient
