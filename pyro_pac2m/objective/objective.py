"""The loss's formula: from the particles of one step to a loss with the right gradient."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_pac2m.bounds import Blend, Bound, robust_factors
from pyro_pac2m.engines.precision import is_autocast_on
from pyro_pac2m.engines.push import cost_of_invalid
from pyro_pac2m.engines.runner import Particles
from pyro_pac2m.objective.kinds import kinds_of
from pyro_pac2m.objective.mean_term import (
    ELBO_PER_MEAN_WEIGHT,
    MomentTraceMaker,
    mean_term,
    why_no_mean_term,
)
from pyro_pac2m.objective.score_function import score_surrogate
from pyro_pac2m.objective.terms import Summands
from pyro_pac2m.points.description import Description
from pyro_pac2m.points.enumeration import sum_out
from pyro_pac2m.points.points import Points, assemble
from pyro_pac2m.points.roles import Layout, Role, Selection, assign_roles
from pyro_pac2m.points.run import TraceMaker
from pyro_pac2m.points.sites import FIXED_DENSITY, aligned

#: A log-probability of zero can come out this far above it by rounding.
_LOG_MAX_SLACK = 1e-5
_PLAIN, _MOMENTS = TraceMaker(), MomentTraceMaker()


class Estimate(NamedTuple):
    """A step's loss, and what it was made of."""

    #: Its ``backward()`` gives the training gradient.
    loss: Tensor
    summands: Summands
    #: For each point, whether it is above the bound's ``log_max``. None if there is no such limit.
    is_too_likely: Tensor | None
    points: Points
    particles: Particles
    #: Why a share of the ELBO stands in for the mean term, if it does.
    why_no_mean_term: str | None = None

    @property
    def num_invalid(self) -> int:
        """How many particles were left out, because the model was invalid there."""
        return len(self.particles.invalid)


@dataclass(frozen=True)
class Objective:
    """A loss as a formula, without any state: ``-Σ_i w_i · bound(l[:, i]) + kl_weight · KL``.

    ``l[k, i]`` is the log-likelihood of point ``i`` under particle ``k``, and ``selection`` says
    what makes a point. Eager and compiled steps both call :meth:`estimate`.
    """

    bound: Bound
    #: The loss's arguments of these names. In a graph the weights are tensors.
    kl_weight: Tensor | float = 1.0
    selection: Selection = Selection()
    robustness: Tensor | float = 0.0
    #: Whether that is above zero, which in a graph its value cannot tell.
    is_robust: bool = False
    mean_weight: Tensor | float = 0.0
    #: Likewise, whether that is above zero.
    has_mean_term: bool = False
    #: Whether an ELBO counts the density of what the model itself imputes, as Trace_ELBO does.
    counts_imputations: bool = True

    @property
    def is_elbo(self) -> bool:
        """Whether it is the ELBO, at any ``kl_weight``."""
        return type(self.bound) is Bound and not (self.is_robust or self.has_mean_term)

    @property
    def trace_maker(self) -> TraceMaker:
        """How the model must be run for this objective."""
        return _MOMENTS if self.has_mean_term else _PLAIN

    def weights(self) -> dict[str, Any]:
        """The numbers that a user may change on every step, by name."""
        own = ["kl_weight", "robustness"]
        if self.has_mean_term:
            own.append("mean_weight")
        of_bound = {name: getattr(self.bound, name) for name in self.bound.annealed}
        return {name: getattr(self, name) for name in own} | of_bound

    def with_weights(self, weights: dict[str, Any]) -> "Objective":
        """The same objective, with other values for its :meth:`weights`."""
        own = dict(weights)
        of_bound = {name: own.pop(name) for name in self.bound.annealed}
        return replace(self, bound=replace(self.bound, **of_bound), **own)

    def points(self, particles: Particles) -> Points:
        """Each point's log-likelihood under each particle."""
        sites, count = aligned(particles.sites), particles.count
        layout = assign_roles(sum_out(sites, count), particles.description, self.selection)
        if not (self.is_elbo and self.counts_imputations):
            _set_imputations_apart(layout, particles.description, also_guided=not self.is_elbo)
        return assemble(layout, count)

    def estimate(self, particles: Particles) -> Estimate:
        """The loss on these particles. If none was valid, it is infinite and has no gradient."""
        if not particles.count:
            return _without_particles(particles)
        devices = (s.log_prob.device.type for s in particles.sites[::-1] if s.log_prob is not None)
        device = next(devices, "cpu")
        with torch.autocast(device, enabled=False) if is_autocast_on(device) else nullcontext():
            return self._estimate(particles)

    def _estimate(self, particles: Particles) -> Estimate:
        points = self.points(particles)
        bound, obstacle = self._bound_for(points, bool(particles.setup.ensemble_size))
        per_point, kl = bound(points.log_lik), points.kl.mean()
        if self.has_mean_term and not obstacle:
            share = self.mean_weight
            per_point = (1 - share) * per_point - mean_term(points, share)
        factors = None
        if self.is_robust:
            kinds = kinds_of(points)
            factors = robust_factors(points.log_lik, points.weight, self.robustness, kinds)
            per_point = factors * per_point.masked_fill(factors == 0, 0.0)  # even if it is -inf

        loss = self.kl_weight * kl - (points.weight * per_point).sum()
        if points.outside_points is None:
            outside_points = kl.new_zeros(())
        else:
            outside_points = points.outside_points.mean()
            loss = loss - outside_points

        # Two more terms add to the gradient, and not to the value.
        surrogate = score_surrogate(points, particles.description, self.kl_weight, bound, factors)
        if surrogate is not None:
            loss = loss - _GradientOnly.apply(surrogate)
        if isinstance(particles.push, Tensor):
            loss = loss + _GradientOnly.apply(cost_of_invalid(points) * particles.push.to(loss))

        terms = points.log_lik, points.weight, per_point, kl, outside_points
        summands = Summands(*map(Tensor.detach, terms))
        if factors is not None:
            summands = summands._replace(factors=factors.detach())
        return Estimate(loss, summands, _too_likely(points, bound), points, particles, obstacle)

    def _bound_for(self, points: Points, is_ensemble: bool) -> tuple[Bound, str | None]:
        """The bound for these points, and the reason if it has to stand in for the mean term."""
        bound = self.bound.for_ensemble() if is_ensemble else self.bound
        obstacle = why_no_mean_term(points.layout, is_ensemble) if self.has_mean_term else None
        if obstacle:
            bound = Blend(ELBO_PER_MEAN_WEIGHT * self.mean_weight, bound)
        return bound, obstacle


def _too_likely(points: Points, bound: Bound) -> Tensor | None:
    """For each point, whether a particle lies above the bound's ``log_max``, if it has one."""
    if bound.log_max is None:
        return None
    excess = points.log_lik.detach().amax(0) - bound.log_max
    return (points.weight > 0) & (excess > _LOG_MAX_SLACK)


def _without_particles(particles: Particles) -> Estimate:
    """The estimate of a step that has no valid particle."""
    points = assemble(Layout([], {}), 0)
    infinite, zero = points.weight.new_full((), torch.inf), points.weight.new_zeros(())
    summands = Summands(points.log_lik, points.weight, points.weight, infinite, zero)
    return Estimate(infinite, summands, None, points, particles)


def _set_imputations_apart(layout: Layout, description: Description, also_guided: bool) -> None:
    """Take out of the points what ``obs_mask`` imputes and nothing reads, as a mask would.

    Such a value would ask every particle to fit it. The guide's imputations still learn.

    :param also_guided: Whether to do that also where the guide draws the imputed values.
    """
    imputed = [p for p in layout.placements if FIXED_DENSITY in p.site.extras]
    if not imputed:
        return
    guided = {p.site.name: p.site for p in layout.placements if p.site.in_guide}
    modelled = {p.site.name: p.site for p in layout.placements if not p.site.in_guide}
    read = description.steering.union(*map(description.of, modelled.values()))
    for placement in imputed:
        name, density = placement.site.name, placement.site.extras[FIXED_DENSITY]
        is_unread = (False, name) in description.parents and name not in read
        if not is_unread or (name in guided and not also_guided):
            continue
        placement.site = replace(placement.site, log_prob=density if name in guided else None)
        auxiliaries = description.of(guided[name]) - modelled.keys() if name in guided else set()
        for own in (p for p in layout.placements if p.site.name in {name, *auxiliaries}):
            own.role, own.group = Role.PARAMETER, None


class _GradientOnly(torch.autograd.Function):
    """Zero, with the gradient of its input. Unlike ``x - x.detach()`` it is zero for infinite x."""

    @staticmethod
    def forward(ctx: object, value: Tensor) -> Tensor:
        return torch.zeros_like(value)

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        return gradient
