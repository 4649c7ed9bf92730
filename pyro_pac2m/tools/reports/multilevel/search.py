"""Finds the centre of the shared latents that maximises the ELBO.

With everything else settled, the ELBO is a function of these few latents alone, much like a
marginal likelihood. Newton's method with the measured curvature would be as slow as EM for a
variance component, since it ignores how the scale follows the centre. L-BFGS learns the difference.

Distances are in standard deviations of the normal.
"""

import math

import torch
from torch import Tensor

from pyro_pac2m.tools.reports.gaussian import NOT_FINITE, Memory, corrected
from pyro_pac2m.tools.reports.multilevel.noise import Scale
from pyro_pac2m.tools.reports.multilevel.precision import Precision, diagonal
from pyro_pac2m.tools.reports.multilevel.settling import NOISY_NATS, Round, Settler

#: The search ends when the shared latents are this close to their optimum.
TOLERANCE = 0.03
#: It takes about ten steps from a trained guide, and up to fifty from a poor start.
_MOST_STEPS, _MEMORY = 100, 20
#: After a step, the gradient is settled to within this share of the change that it should make.
_SHARE_OF_CHANGE = 0.1
#: The shared latents start so many times narrower than the guide, since they are far better known
#: than it may say, and the start is settled to within the second number.
_NARROWER, _FIRST_TOLERANCE = 10, 3.0
#: A step is too long if the slope at its end is uphill, and this share as steep as at its start.
_OVERSHOOT = 0.8


def start_of(settler: Settler) -> Round:
    """At the guide's centre, with its deviations, or with smaller ones if those are invalid."""
    density, structure = settler.density, settler.structure
    for power in range(5):
        deviations = density.start_scale / 10**power
        precisions = deviations**-2 * (structure.slot_of_column >= 0)
        shared = deviations.new_zeros(len(deviations), len(structure.shared))
        shared[structure.shared] = deviations[structure.shared].diag() / _NARROWER
        scale = Scale(shared, Precision(diagonal(precisions.numpy()), structure, precisions))
        if here := settler.measured(density.start, scale):
            return settler.settled(here, _FIRST_TOLERANCE)[0]
    raise FloatingPointError(NOT_FINITE)


def optimum(settler: Settler, here: Round, memory: Memory) -> Round:
    """Move the shared latents until they are within the tolerance, or no step gains.

    :param memory: Earlier steps to learn from. The search adds its own.
    """
    # A step of this length changes each term by about a nat, which is as far as one can trust.
    radius, stretch = math.sqrt(settler.structure.reads.shape[1]), 1.0
    centre, scale = settler.next_distribution(here)
    for _ in range(_MOST_STEPS):
        gradient, root = here.shared_gradient, here.shared_root
        step = -stretch * corrected(gradient, memory, (root @ root.T).mv)
        distance = math.sqrt(max(-float(gradient @ step), 0.0))
        if (distance < TOLERANCE and stretch == 1) or radius < TOLERANCE / 10:
            break
        length = min(radius, distance)
        step = step * length / distance
        expected = max(float((root.T @ gradient).norm()) * length / distance, TOLERANCE / 10)
        moved = settler.measured(centre + here.scale.shared @ torch.linalg.solve(root, step), scale)
        there = moved and settler.settled(moved, _SHARE_OF_CHANGE * expected)[0]
        if there is None or not _gains(here, there, step):
            # The new scale may be to blame as well as the step.
            centre, scale, radius = here.position.centre, here.position.scale, length / 3
            continue
        change = there.shared_gradient - gradient
        if step @ change > 0:
            memory[:], stretch = [*memory[1 - _MEMORY :], (step, change)], 1.0
        else:  # a negative curvature teaches L-BFGS nothing, and the steps must grow
            stretch *= 4
        here, radius = there, max(radius, 3 * length)
        centre, scale = settler.next_distribution(here)
    return here


def _gains(here: Round, there: Round, step: Tensor) -> bool:
    """Near the optimum the values are too noisy to tell, but the slopes are not."""
    slope, rise = float(here.shared_gradient @ step), there.position.value - here.position.value
    if -slope > NOISY_NATS:
        return rise < 0
    return rise < NOISY_NATS and bool(there.shared_gradient @ step < -_OVERSHOOT * slope)
