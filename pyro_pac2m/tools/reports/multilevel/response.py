"""The curvature of the settled ELBO in the shared latents, which gives their linear response.

The normal's own curvature is one in the coordinates of its noise. It is too high wherever the scale
follows the centre, as that of the group effects follows their deviation. The true curvature comes
from small steps in those directions, after each of which the rest is settled again.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_pac2m.tools.reports.gaussian import NOT_FINITE, matrix_function
from pyro_pac2m.tools.reports.multilevel.noise import even
from pyro_pac2m.tools.reports.multilevel.settling import NeedsCare, Round, Settler

#: The length of a step, in deviations. A longer one would see the skew of a small grouping's
#: deviation, and a shorter one would need more rounds of settling.
STEP = 0.25
#: The gradient is settled to within this share of what a step changes.
ACCURACY = 0.02
#: Where it cannot be, as under a kink, the steps grow up to this length.
_LONGEST_STEP = 4.0
#: A direction is measured if the curvature seems too high by this much, up to so many of them.
_BENT, _MOST_BENT = 0.02, 24
#: A direction with a lower curvature is measured again, by longer steps to both sides. That happens
#: for a deviation near zero, and for groups with many rows whose effects are standardised.
_FLAT, _FLATTEST = 0.1, 1e-6


class Curvatures(NamedTuple):
    """Two curvatures, in the coordinates of the shared noise."""

    #: Where the whole scale follows the centre.
    settled: Tensor
    #: Where only that of the clustered latents does. It is the curvature of the marginal model in
    #: which these latents are integrated out.
    marginal: Tensor


def curvatures_at(settler: Settler, here: Round, doubt: float, is_clustered: Tensor) -> Curvatures:
    """Measure both at a settled position.

    :param doubt: How far the position's gradient may be off.
    :param is_clustered: For each column of a table, whether its groups count as clusters.
    """
    probe = _Probe(settler, here, is_clustered)
    # Where the scale follows the centre, the gradient has a part that is even in the noise.
    bends = even(here.position.derivatives.gradients @ here.scale.shared)
    sizes, directions = torch.linalg.eigh((bends - bends.mean(0)).T @ bends / len(bends))
    directions = directions[:, sizes > _BENT][:, -_MOST_BENT:]
    step = min(max(doubt / ACCURACY, STEP), _LONGEST_STEP)
    changes = directions.new_zeros(2, *directions.shape)
    for number, direction in enumerate(directions.T):
        changes[..., number] = probe.products(direction, step, assumed=1.0)

    within = directions.T @ changes[0]
    sizes, axes = torch.linalg.eigh((within + within.T) / 2)
    directions, changes, steps = directions @ axes, changes @ axes, torch.full_like(sizes, step)
    for number, (size, direction) in enumerate(zip(sizes.tolist(), directions.T, strict=True)):
        assumed = 1.0
        while abs(size) < _FLAT * assumed and assumed > _FLATTEST:
            # The last measurement could not tell a lower curvature than this from zero.
            assumed = max(abs(size), ACCURACY * assumed)
            steps[number] = max(step, STEP / assumed**0.5)
            changes[..., number] = probe.products(direction, float(steps[number]), assumed)
            size = float(direction @ changes[0, :, number])
    return Curvatures(*(_completed(directions, part, steps) for part in changes))


class _Probe:
    """Takes steps from one position."""

    def __init__(self, settler: Settler, here: Round, is_clustered: Tensor) -> None:
        self._settler, self._here = settler, here
        self._centre, self._scale = settler.next_distribution(here)
        noise = settler.noise.grouped
        self._clustered_noise = noise * is_clustered[:, None]
        self._other_noise = noise - self._clustered_noise
        self._other_offsets = here.position.scale.grouped.draw(self._other_noise)[0].T

    def products(self, direction: Tensor, step: float, assumed: float) -> Tensor:
        """``[2, shared latents]``: each of the two curvatures, times the direction.

        A step that is longer than the usual one goes to both sides, which cancels a skew.

        :param assumed: About how high the curvature is.
        """
        ahead = self._gradients(step * direction, step * assumed)
        if step <= STEP:
            return (ahead - self._here.shared_gradient @ self._here.shared_root) / step
        return (ahead - self._gradients(-step * direction, step * assumed)) / (2 * step)

    def _gradients(self, step: Tensor, change: float) -> Tensor:
        """``[2, shared latents]``: the gradient after the step, for each of the two curvatures.

        :param change: About how much the step changes it.
        """
        settler, here = self._settler, self._here
        moved = settler.measured(self._centre + self._scale.shared @ step, self._scale)
        if moved is None:
            raise FloatingPointError(NOT_FINITE) if settler.is_careful else NeedsCare
        there = settler.settled(moved, ACCURACY * change)[0]
        settled, position = there.shared_gradient @ here.shared_root, there.position

        # Put back the part of the draws that does not belong to the clustered latents.
        clustered = position.scale.grouped.draw(self._clustered_noise)[0].T
        offsets = here.position.offsets._replace(grouped=clustered + self._other_offsets)
        gradient = settler.density.energy(offsets.around(position.centre))[1].mean(0)
        return torch.stack([settled, settled + (gradient - position.gradient) @ here.scale.shared])


def _completed(directions: Tensor, changes: Tensor, steps: Tensor) -> Tensor:
    """The positive definite matrix that has these products with the directions, and is else one."""
    within = directions.T @ changes
    across = changes - directions @ within
    # Each entry is measured twice, and the longer step measures it better.
    weighted = within * steps**2
    within = (weighted + weighted.T) / (steps[:, None] ** 2 + steps**2)
    lacking = torch.diag(torch.ones_like(steps)) - within
    inverse = matrix_function(lambda values: (values > _BENT) / values.clamp(min=_BENT), lacking)
    matrix = directions @ (across.T - lacking @ directions.T) + across @ directions.T
    matrix -= across @ inverse @ across.T  # Nyström's extension to the other directions
    return matrix_function(lambda values: (1 + values).abs().clamp(min=_FLATTEST), matrix)
