"""Finds the latents on which the likelihood hardly depends at an optimum, and a way off from there.

A decay rate that starts at 50 for 0.3 is on such a plateau: the curve is zero at every row, so no
gradient points the way. The guide then stays near the prior, whose draws may find better ground.
The units of a network that L-BFGS has switched off are on one too.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_pac2m._runtime.autograd import quiet_gradients
from pyro_pac2m.training.optimum.frozen import FrozenElbo

#: A latent is flat if the data tell less about it than this share of what the guide knows.
_FLAT_SHARE = 0.01
#: It is switched off if they tell this share of what they tell at its draws.
_SWITCHED_OFF = 0.1
#: The points are dealt into so many hands, and each gives one random sum of log-likelihoods.
_NUM_HANDS = 4
#: The candidates lie this many of the guide's deviations away, to reach the prior's tails.
_NUM_CANDIDATES, _WIDENING = 200, 2.5
#: A few hundred candidates cannot search more dimensions than this.
_MOST_FLAT = 8
#: A candidate is judged with the flat latents' scales at this share, so that it is nearly a point.
_NARROWING = 0.01


class Plateau(NamedTuple):
    """The latents that are flat at the guide's centre, though not at all its draws."""

    is_switched_off: Tensor
    #: The guide's deviation, at the coordinate of each location.
    deviations: Tensor

    @property
    def has_collapsed(self) -> bool:
        """Whether more latents are switched off than a search among candidates could revive."""
        return int(self.is_switched_off.sum()) > _MOST_FLAT


def plateau_at(elbo: FrozenElbo, point: Tensor) -> Plateau:
    """Which of the guide's normal latents the data say next to nothing about."""
    space, guide = elbo.space, elbo.draws.problem.guide_params
    deviations = torch.zeros_like(point)
    for scale, location in guide.scales.items():
        space.split(deviations)[location].copy_(space.split(point)[scale].exp())
    # At the guide's centre, since the few draws in its tails may well reach the plateau's edge.
    at_centre = _information(elbo, point + math.log(_NARROWING) * space.mask(guide.scales)).sum(0)
    is_flat = (deviations > 0) & (at_centre * deviations.square() < _FLAT_SHARE)
    if not is_flat.any():
        return Plateau(is_flat, deviations)
    at_draws = _information(elbo, point)
    # A latent that is as flat at every draw is simply one that the data say little about.
    is_flat &= at_centre < _SWITCHED_OFF * at_draws.sum(0)
    # One that only a point or two read has no gradient wherever it fits those exactly.
    is_widely_read = (at_draws > 0).sum(0) > _NUM_HANDS // 2
    return Plateau(is_flat & is_widely_read, deviations)


def better_ground(elbo: FrozenElbo, point: Tensor, plateau: Plateau) -> Tensor | None:
    """A point at which the flat latents fit the data better, if one is found."""
    space, guide = elbo.space, elbo.draws.problem.guide_params
    is_flat, deviations = plateau.is_switched_off, plateau.deviations
    if not is_flat.any() or plateau.has_collapsed:
        return None
    narrow = point.clone()
    for scale, location in guide.scales.items():
        space.split(narrow)[scale].add_(math.log(_NARROWING) * space.split(is_flat)[location])
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(_NUM_CANDIDATES, int(is_flat.sum()), generator=generator, device="cpu")
    moves = _WIDENING * deviations[is_flat] * noise.to(point)
    best = min((narrow.masked_scatter(is_flat, narrow[is_flat] + m) for m in moves), key=elbo.value)
    return best if elbo.value(best) < elbo.value(narrow) - 1 else None


def _information(elbo: FrozenElbo, point: Tensor) -> Tensor:
    """``[hands, coordinates]``: the sum over a hand's points of their squared gradients."""
    space, total = elbo.space, point.new_zeros(_NUM_HANDS, len(point))
    loss_per_nat = elbo.draws.problem.size.loss_per_nat
    space.write(point)
    with elbo.draws.frozen():
        for part in elbo.sample.parts:
            with part.running() as call:
                points = elbo.draws.estimate(call).points
            if not points.log_lik.requires_grad:
                continue
            terms = points.log_lik * (points.weight / loss_per_nat / len(points.log_lik)).sqrt()
            signed = terms * torch.randn_like(terms).sign()
            for hand in range(_NUM_HANDS):
                of_hand = signed[:, hand::_NUM_HANDS].sum()
                gradient = space.gradient(quiet_gradients(of_hand, space.params))
                total[hand] += part.share * gradient.square()
    return total
