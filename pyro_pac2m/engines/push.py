"""The term whose gradient moves a guide away from the particles at which the model is invalid.

The chance of an invalid draw has the gradient ``E[is_invalid(θ) ∇ log q(θ)]``, with θ held fixed.
So the term is the sum of ``log q`` over the invalid particles, times a cost.

The push has to outweigh what the loss gains by widening the guide. That is a hundred nats a point
on large overdispersed counts, and next to nothing under a model that is about right. A fixed cost
would be too weak for the first, and in the second each push would throw the guide far off.
"""

from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m.bounds import log_mean_exp
from pyro_pac2m.engines.sifting import Sifter
from pyro_pac2m.points.distributions import core
from pyro_pac2m.points.minibatch import is_guides_draw
from pyro_pac2m.points.points import Points

#: A guide that was invalid everywhere would pay this many times what its spread gains. The invalid
#: mass settles near a tenth of the inverse, well below one draw in a thousand.
COST_PER_GAIN = 300.0
#: The least gain that is assumed, in nats per point. The KL widens even a guide that gains nothing.
LEAST_GAIN = 0.01


def cost_of_invalid(points: Points) -> Tensor:
    """What the loss charges for each unit of the guide's mass at which the model is invalid.

    The gain is how far the particles together predict better than the median one. A mean would
    follow a particle at the edge of the domain, whose log-likelihood has no lower limit.
    """
    log_lik, weight = points.log_lik.detach(), points.weight.detach()
    gain = ((log_mean_exp(log_lik) - log_lik) * weight).sum(1).median().nan_to_num(0.0, 0.0, 0.0)
    num_points = weight.sum()
    return COST_PER_GAIN * (gain.abs() + LEAST_GAIN * num_points.where(num_points > 0, 1.0))


def push_term(sifter: Sifter, is_ensemble: bool) -> Tensor | float:
    """The sum of ``log q`` over the sifter's invalid particles. Only its gradient has a meaning.

    :param is_ensemble: Whether the particles are an ensemble's members, which share no parameters.
    """
    invalid = [_guide_at(sifter, particle) for particle in sorted(sifter.invalid)]
    total: Tensor | float = sum(density for guide in invalid for density in guide.log_densities)
    if any(guide.without_density for guide in invalid):
        valid = [_guide_at(sifter, particle) for particle in sifter.kept]
        total = total + _pull(invalid, valid, is_ensemble)
    return total


class _HeldGuide(Messenger):
    """Cuts the guide's draws off from its parameters, and keeps their log-densities."""

    def __init__(self) -> None:
        super().__init__()
        self.log_densities: list[Tensor] = []
        #: The values that still depend on the parameters, since they have no density to hold them
        #: by. They are an ensemble's members, or computed from noise, as AutoStructured's are.
        self.without_density: dict[str, Tensor] = {}

    def _pyro_post_sample(self, msg: Any) -> None:
        value = msg["value"]
        if not (is_guides_draw(msg) and isinstance(value, Tensor)):
            return
        if (density := _log_density(msg["fn"], value.detach())) is not None:
            self.log_densities.append(density)
            msg["value"] = value.detach()
        elif value.requires_grad:
            self.without_density[msg["name"]] = value


def _log_density(fn: Any, value: Tensor) -> Tensor | None:
    """The summed log-density of a value, or None if it has no finite one."""
    if isinstance(core(fn), dist.Delta):
        return None
    try:
        density = fn.log_prob(value).sum()
    except (KeyError, NotImplementedError, ValueError):
        return None  # a flow that has no inverse, or a value that was rounded onto its boundary
    return density if density.isfinite() else None


def _guide_at(sifter: Sifter, particle: int) -> _HeldGuide:
    """The guide's densities and values at one particle, from a plain run on its numbers."""
    guide = _HeldGuide()
    try:
        sifter.repeat(particle, guide)
    except Exception as error:
        if not is_invalid_here(error):  # that error is expected, and comes after the draws
            raise
    return guide


def _pull(invalid: list[_HeldGuide], valid: list[_HeldGuide], is_ensemble: bool) -> Tensor | float:
    """Draws the invalid particles' values toward the valid ones, in units of their spread.

    If the values are independent normals, this has about the gradient of their ``log q``.
    """
    total: Tensor | float = 0.0
    if not valid:
        return total
    for name, first in invalid[0].without_density.items():
        found = [guide.without_density.get(name) for guide in invalid + valid]
        alike = [value for value in found if value is not None and value.shape == first.shape]
        if len(alike) < len(found):
            continue
        values = torch.stack(alike)
        centre, spread = values[len(invalid) :].detach().mean(0), values.detach().std(0)
        distances = ((values - centre) / spread.where(spread > 0, torch.inf)).square() / 2
        total = total + distances[: len(invalid)].sum()
        # Draws share their parameters, so without this baseline every spread would shrink.
        if not is_ensemble:
            total = total - len(invalid) * distances[len(invalid) :].mean(0).sum()
    return total
