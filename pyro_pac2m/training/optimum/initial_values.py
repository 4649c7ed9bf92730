"""Brings the guide's initial values to where an optimiser can work, whatever the data's units."""

import math

import torch
from torch import Tensor

from pyro_pac2m._runtime.autograd import quiet_gradients
from pyro_pac2m.objective.objective import Estimate
from pyro_pac2m.training.coordinates import Coordinates
from pyro_pac2m.training.curvature import Basis
from pyro_pac2m.training.guide_parameters import GuideParameters
from pyro_pac2m.training.optimum.frozen import FrozenElbo

#: Scales and locations are divided by this, at most so often, while that gains enough.
_SHRINKAGE, _MOST_SHRINKAGES = 10.0, 20
#: Enough is one nat per point. Locations that the user has chosen are shrunk only if the model
#: overflows there whatever the scales, which a loss above this many nats per point counts as.
_OVERFLOW = 1e20


def shrunk(elbo: FrozenElbo, point: Tensor, guide: GuideParameters, num_points: float) -> Tensor:
    """The point with smaller scales and locations, where a raw column makes those far too large."""
    space = elbo.space
    is_scale = space.mask(guide.scales) & space.is_log
    worst = _OVERFLOW * num_points
    for locations in (guide.started_at_random, guide.locations):
        is_shrunk, found = space.mask(locations), point
        for _ in range(_MOST_SHRINKAGES):
            narrower = found - math.log(_SHRINKAGE) * is_scale
            nearer_zero = [at.where(~is_shrunk, at / _SHRINKAGE) for at in (found, narrower)]
            if (value := elbo.value(found)) > worst:
                found = nearer_zero[-1]
            elif (
                elbo.value(best := min(narrower, *nearer_zero, key=elbo.value)) < value - num_points
            ):
                found = best
            else:
                break
        if elbo.value(found) <= worst:
            return found
    return point


def widened(space: Coordinates, point: Tensor, basis: Basis, guide: GuideParameters) -> Tensor:
    """With scales that suit the curvature. Under tiny ones, a hierarchy's spread would collapse."""
    point, units = point.clone(), space.split(basis.units)
    logs, is_log = space.split(point), space.split(space.is_log)
    for scale, location in guide.scales.items():
        best = units[location].log()
        logs[scale].copy_(best.where(is_log[scale] & (logs[scale] < best - 1), logs[scale]))
    return point


def unread_normals(estimate: Estimate, space: Coordinates, guide: GuideParameters) -> Tensor:
    """Marks the normals of latents that the model masks. Their entropy would grow without end."""
    is_unread = space.mask(())
    dense = [site for site in estimate.particles.sites if site.log_prob is not None]
    sites = [site for site in dense if site.log_prob is not None and site.log_prob.requires_grad]
    if not (guide.scales and {site.in_guide for site in sites} == {True, False}):
        return is_unread

    def is_read(in_guide: bool, params: list[Tensor]) -> tuple[Tensor, ...]:
        terms = [site.scaled().flatten() for site in sites if site.in_guide == in_guide]
        # With equal weights, the gradients of opposite draws could cancel.
        total = torch.stack([(term * (1 + torch.rand_like(term))).sum() for term in terms]).sum()
        return tuple(gradient != 0 for gradient in quiet_gradients(total, params))

    scales, locations = list(guide.scales), list(guide.scales.values())
    marks = space.split(is_unread)
    found = zip(scales, locations, is_read(True, scales), is_read(False, locations), strict=True)
    for scale, location, has_entropy, is_in_model in found:
        marks[scale].copy_(has_entropy & ~is_in_model)
        marks[location].copy_(marks[scale])
    return is_unread
