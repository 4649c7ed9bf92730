"""Finds the centre of the shared latents that maximises the ELBO.

With everything else settled, the ELBO is a function of these few latents alone, much like a
marginal likelihood. Newton's method with the measured curvature would be as slow as EM for a
variance component, since it ignores how the scale follows the centre. L-BFGS learns the difference.

Distances are in standard deviations of the normal.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pyro_pac2m.tools.reports.gaussian import NOT_FINITE, Memory, corrected
from pyro_pac2m.tools.reports.multilevel.noise import Scale
from pyro_pac2m.tools.reports.multilevel.precision import Precision, diagonal
from pyro_pac2m.tools.reports.multilevel.settling import NOISY_NATS, Position, Round, Settler

#: The search ends when the shared latents are this close to their optimum.
TOLERANCE = 0.03
#: It takes about ten steps from a trained guide, and up to fifty from a poor start.
_MOST_STEPS, _MEMORY = 100, 20
#: After a step, the gradient is settled to within this share of the change that it should make.
_SHARE_OF_CHANGE = 0.1
#: The shared latents start so many times narrower, since they are far better known than a guide
#: may say, and the start is settled to within the second number.
_NARROWER, _FIRST_TOLERANCE = 10, 3.0
#: The guess at the deviations is narrowed or widened up to so many times, each by at most the
#: second number, since rounding may hide all the curvature from draws that are too narrow.
_MOST_GUESSES, _MOST_CHANGE = 5, 100
#: A step is too long if the slope at its end is uphill, and this share as steep as at its start.
_OVERSHOOT = 0.8


def start_of(settler: Settler, centre: Tensor, deviations: Tensor) -> Round:
    """A roughly settled position with this centre, from a guess at each latent's deviation."""
    shared, is_grouped = settler.structure.shared, settler.structure.slot_of_column >= 0
    deviations = deviations.index_copy(0, shared, deviations[shared] / _NARROWER)
    for _ in range(_MOST_GUESSES):
        if here := _independent(settler, centre, deviations):
            break
        deviations = deviations / 10  # the model is invalid at some draw
    else:
        raise FloatingPointError(NOT_FINITE)
    # Rounds cannot mend a guess that is far off. A guide without spread gives one too narrow. For
    # the weight of a column with large values, a guide may give one so wide that the shared draws
    # drown the groups' curvature.
    for _ in range(_MOST_GUESSES):
        curvatures = torch.from_numpy(here.derivatives.grouped.diagonal()) * deviations.square()
        curvatures[shared] = here.derivatives.shared.diagonal()
        factors = (curvatures.abs().rsqrt() / _NARROWER).clamp(1 / _MOST_CHANGE, _MOST_CHANGE)
        factors[is_grouped] = factors[is_grouped].clamp(min=1)
        if factors.max() < _NARROWER and factors.min() > 1 / _NARROWER:
            break
        deviations = deviations * factors
        if not (better := _independent(settler, centre, deviations)):
            break
        here = better
    start = settler.settled(here, _FIRST_TOLERANCE)[0]
    if start.shared_distance > _FIRST_TOLERANCE:
        return start
    # The first step will be short, and L-BFGS must not take what settling changes for its effect.
    return settler.settled(start.position, _SHARE_OF_CHANGE * start.shared_distance)[0]


def _independent(settler: Settler, centre: Tensor, deviations: Tensor) -> Position | None:
    """The position whose latents are independent, unless the model is invalid there."""
    structure = settler.structure
    precisions = deviations**-2 * (structure.slot_of_column >= 0)
    shared = deviations.new_zeros(len(deviations), len(structure.shared))
    shared[structure.shared] = deviations[structure.shared].diag()
    grouped = Precision(diagonal(precisions.numpy()), structure, precisions)
    return settler.measured(centre, Scale(shared, grouped))


def steps_to_optimum(settler: Settler, here: Round, memory: Memory) -> Iterator[Round]:
    """Move the shared latents until they are within the tolerance, or no step gains.

    It gives the start, and then where each step that gains has led.

    :param memory: Earlier steps to learn from. The search adds its own.
    """
    # A step of this length changes each term by about a nat, which is as far as one can trust.
    radius, stretch = math.sqrt(settler.structure.reads.shape[1]), 1.0
    centre, scale = settler.next_distribution(here)
    has_failed = False
    yield here
    for _ in range(_MOST_STEPS):
        gradient, root = here.shared_gradient, here.shared_root
        step = -stretch * corrected(gradient, memory, (root @ root.T).mv)
        distance = math.sqrt(max(-float(gradient @ step), 0.0))
        if (distance < TOLERANCE and stretch == 1) or radius < TOLERANCE / 10:
            return
        length = min(radius, distance)
        step = step * length / distance
        in_noise = torch.linalg.solve(root, step)
        moved = settler.measured(centre + here.scale.shared @ in_noise, scale)
        there = None
        if moved is not None and _is_plausible(here, moved, in_noise):
            change = max(float((root.T @ gradient).norm()) * length / distance, TOLERANCE / 10)
            there = settler.settled(moved, _SHARE_OF_CHANGE * change)[0]
        if there is None or not _gains(here, there, step):
            if has_failed:  # twice in a row, so the new scale may be to blame as well as the step
                centre, scale = here.position.centre, here.position.scale
            radius, has_failed = length / 3, True
            continue
        difference = there.shared_gradient - gradient
        if step @ difference > 0:
            memory[:], stretch = [*memory[1 - _MEMORY :], (step, difference)], 1.0
        else:  # a negative curvature teaches L-BFGS nothing, and the steps must grow
            stretch *= 4
        here, radius, has_failed = there, max(radius, 3 * length), False
        centre, scale = settler.next_distribution(here)
        yield here


def _is_plausible(here: Round, moved: Position, in_noise: Tensor) -> bool:
    """Whether a step is worth settling. With its old scale, it may cost half its square in nats."""
    return moved.value < here.position.value + float(in_noise @ in_noise) + NOISY_NATS


def _gains(here: Round, there: Round, step: Tensor) -> bool:
    """Near the optimum the values are too noisy to tell, but the slopes are not."""
    slope, rise = float(here.shared_gradient @ step), there.position.value - here.position.value
    if -slope > NOISY_NATS:
        return rise < 0
    return rise < NOISY_NATS and bool(there.shared_gradient @ step < -_OVERSHOOT * slope)
