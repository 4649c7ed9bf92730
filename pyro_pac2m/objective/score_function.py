"""Gradient terms for guide sites that cannot be reparameterised, such as discrete ones.

Such a draw passes no gradient on. Its score, the gradient of its log q, is multiplied instead by a
reward: the part of the objective that the draw can affect.
"""

from dataclasses import replace

import torch
from torch import Tensor

from pyro_pac2m.bounds import Bound, mean_without_each
from pyro_pac2m.points.description import Description
from pyro_pac2m.points.plates import Plates, cell_shape, compact, project
from pyro_pac2m.points.points import Points, assemble
from pyro_pac2m.points.roles import Layout, Placement
from pyro_pac2m.points.sites import Kind


def score_surrogate(
    points: Points,
    description: Description,
    kl_weight: Tensor | float,
    bound: Bound,
    factors: Tensor | None,
) -> Tensor | None:
    """A term whose gradient, added to the bound's pathwise one, makes that unbiased.

    It is None if all the guide's sites are reparameterised. The ELBO within the bound gets
    Trace_ELBO's plate-wise estimator. The correction beyond it gets one of its own, from how much
    each particle adds to it at each point.

    :param factors: The robust weights, if any. They count as constants.
    """
    placements = points.layout.placements
    scored = [p for p in placements if p.site.score_function is not None]
    if not scored:
        return None
    count = len(points.log_lik)
    with torch.no_grad():
        # An impossible draw must not make NaN of a bound that the other particles keep finite.
        finite = replace(points.layout, placements=list(map(_made_finite, placements)))
        rewards = _elbo_rewards(finite.placements, description, kl_weight, count)
        gains = _correction_rewards(points, finite, bound, factors)
    # Where a latent reaches other cells of a plate, a draw can affect all of that plate's rewards.
    crossed = set(description.mixed.values())
    total = points.kl.new_zeros(())
    for placement in scored:
        site, plates = placement.site, placement.plates
        assert site.score_function is not None and site.log_prob is not None
        own = [
            (source, gain) for source, gain in gains.items() if not _apart(source, plates, crossed)
        ]
        reward = sum(
            project(tensor, tuple(p for p in source if p.name not in crossed), plates)
            for source, tensor in (*rewards.items(), *own)
        )
        total = total + (reward * project(site.score_function, plates, plates)).sum()
        # The bound holds -log q, whose gradient is only noise in the ELBO: take it out.
        noise = site.log_prob if site.entropy_term is None else site.log_prob - site.entropy_term
        total = total + _share(placement, kl_weight) * site.scaled(noise).sum() / len(noise)
    return total


def _made_finite(placement: Placement) -> Placement:
    """The placement with zero in place of each log-prob of minus infinity."""
    log_prob = placement.site.log_prob
    finite = None if log_prob is None else log_prob.masked_fill(log_prob.isneginf(), 0.0)
    return replace(placement, site=replace(placement.site, log_prob=finite))


def _share(placement: Placement, kl_weight: Tensor | float) -> Tensor | float:
    """What the site's log-prob counts for in the loss."""
    return kl_weight if placement.group is None else 1.0


def _elbo_rewards(
    placements: list[Placement], description: Description, kl_weight: Tensor | float, count: int
) -> dict[Plates, Tensor]:
    """The ELBO's terms by particle and cell, summed for each set of plates."""
    # Trace_ELBO leaves out every site that only the guide has. Those that a score-function draw
    # affects must count, or the gradient is biased.
    counted = {p.site.name for p in placements if not p.site.in_guide}
    affected: set[str] = set()
    for site in (p.site for p in placements if p.site.in_guide):
        is_draw = site.kind is Kind.LATENT and site.score_function is not None
        if is_draw or affected & description.of(site):
            affected.add(site.name)
    counted |= affected

    rewards: dict[Plates, Tensor] = {}
    for placement in placements:
        site = placement.site
        if site.log_prob is not None and site.name in counted:
            source = placement.plates if site.in_guide else site.plates
            target = compact(tuple(plate for plate in source if plate.dim is not None))
            factor = _share(placement, kl_weight) * (-1 if site.in_guide else 1) / count
            term = project(site.scaled(), source, target) * factor
            rewards[target] = rewards.get(target, 0.0) + term
    return rewards


def _correction_rewards(
    points: Points, finite: Layout, bound: Bound, factors: Tensor | None
) -> dict[Plates, Tensor]:
    """By each group's plates: how much each particle adds to the bound beyond the ELBO."""
    log_lik = points.log_lik.detach()
    if (type(bound) is Bound and factors is None) or len(log_lik) == 1:
        return {}
    counted = assemble(finite, len(log_lik)).log_lik
    in_elbo = counted.mean(0) - mean_without_each(counted)
    # Where a baseline is infinite, zero serves. Where the bound is, there is no gradient to have.
    advantage = bound.advantage(log_lik)
    advantage = advantage.where(advantage.isfinite(), bound(log_lik).nan_to_num(0.0, 0.0, 0.0))
    advantage = advantage if factors is None else advantage * factors
    weighted = (advantage - in_elbo) * points.weight
    return {
        plates: weighted[:, points.spans[key]].reshape(len(weighted), *cell_shape(plates))
        for key, plates in points.layout.groups.items()
    }


def _apart(first: Plates, second: Plates, crossed: set[str]) -> bool:
    """Whether they lie in different iterations of a plate whose iterations are independent."""
    others = (a for a in first for b in second if a.name == b.name and a.iteration != b.iteration)
    return any(plate.name not in crossed for plate in others)
