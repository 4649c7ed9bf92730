"""Fits all of the normal distribution but the centre of the shared latents.

At the ELBO's optimum, the mean gradient is zero and the precision equals the mean curvature. In a
*round*, the grouped latents take Newton's step and the precision becomes the measured curvature.
For a linear model one round is exact, and for others a few rounds *settle* the distribution.

Distances are in standard deviations of the normal.
"""

import math
from typing import NamedTuple

import torch
from scipy import sparse
from torch import Tensor

from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m.tools.reports.density import Density
from pyro_pac2m.tools.reports.gaussian import matrix_function
from pyro_pac2m.tools.reports.multilevel.derivatives import Derivatives, derivatives_at
from pyro_pac2m.tools.reports.multilevel.noise import Offsets, Scale, frozen_noise
from pyro_pac2m.tools.reports.multilevel.precision import Precision
from pyro_pac2m.tools.reports.multilevel.structure import Structure

#: A change of the ELBO by fewer nats than this may be rounding, or the noise of the frozen draws.
NOISY_NATS = 10.0
#: A round lets no variance grow by more than this factor. Far from the optimum, the curvature may
#: be zero or negative.
_MOST_GROWTH = 10
#: The shared latents' curvature means nothing until a typical grouped latent is off by less.
_ROUGHLY_SETTLED = 0.1
#: Under a wider tolerance than this, the shared latents are far from their optimum, and their
#: scale is not worth settling.
_NEAR = 1.0
#: At least this share of what is still off is taken to reach the shared gradient.
_LEAST_PASSED_ON = 0.1
#: A miss that is smaller than the first number is too noisy to adapt a share by, and so is a
#: remainder below the second, which may come from the changes of other latents.
_LEAST_MISS, _LEAST_REMAINDER = 0.01, 0.3
#: Settling takes two or three rounds as a rule, and up to twenty from a poor start.
_MOST_ROUNDS = 40


class Position(NamedTuple):
    """A normal distribution, with what has been measured at its draws."""

    centre: Tensor
    scale: Scale
    offsets: Offsets
    derivatives: Derivatives
    #: The negative ELBO, and its gradient in the centre.
    value: float
    gradient: Tensor


class Round(NamedTuple):
    """A position, and what a whole round would make of it."""

    position: Position
    #: The grouped latents' step, and the new scale.
    step: Tensor
    scale: Scale
    #: The logarithms of the curvature over the precision: the diagonal for the grouped latents,
    #: and a matrix for the shared ones.
    grouped_misses: Tensor
    shared_misses: Tensor
    #: The lengths of all that is off in the grouped latents, and in the shared part of the scale.
    grouped_length: float
    shared_length: float
    #: The root of the shared latents' covariance, and the gradient in their centre where the
    #: grouped latents follow it.
    shared_root: Tensor
    shared_gradient: Tensor


class Settler:
    """Measures and settles normal distributions, for a density with this structure."""

    def __init__(self, density: Density, structure: Structure) -> None:
        self.density, self.structure = density, structure
        self.noise = frozen_noise(structure)
        # The share of its change that a round makes, for the grouped latents and for the scale of
        # each shared one. It is cut where rounds overshoot, as for counts that are all zero.
        self._share = 1.0
        self._shared_shares = density.start.new_ones(len(structure.shared))

    def measured(
        self, centre: Tensor, scale: Scale, offsets: Offsets | None = None
    ) -> Position | None:
        """The position with this centre and scale. None if the model is invalid at some draw."""
        offsets = offsets or scale.offsets(self.noise)
        try:
            found = derivatives_at(self.density, self.structure, centre, scale.shared, offsets)
        except (ArithmeticError, RuntimeError, ValueError) as error:
            if not is_invalid_here(error):
                raise
            return None
        entropy = float(scale.shared[self.structure.shared].slogdet()[1]) - offsets.log_det / 2
        value, gradient = found.energy - entropy, found.gradients.mean(0)
        return Position(centre, scale, offsets, found, value, gradient)

    def settled(self, here: Position, tolerance: float) -> tuple[Round, float]:
        """The last round, and how much further rounds may still change the shared gradient.

        It goes on until that is below the tolerance, if it can.
        """
        self._share = min(1.0, max(2 * self._share, 0.25))
        rough = _ROUGHLY_SETTLED * math.sqrt(len(here.centre))
        now, passed_on = self.round_at(here), 1.0
        for _ in range(_MOST_ROUNDS):
            is_rough = now.grouped_length > rough
            moves_shared = tolerance < _NEAR and not is_rough
            length = math.hypot(now.grouped_length, now.shared_length * moves_shared)
            if passed_on * length < tolerance and not is_rough:
                break
            there = self._after(now, moves_shared)
            if there is None or there.value > now.position.value + NOISY_NATS:
                self._share /= 4
                self._shared_shares /= 4 if moves_shared else 1
                continue
            before, now = now, self.round_at(there)
            # This round shows how much of a miss reaches the gradient.
            change = now.shared_root.T @ (now.shared_gradient - before.shared_gradient)
            passed_on = min(
                1.0, max(float(change.norm()) / (length * self._share), _LEAST_PASSED_ON)
            )
            self._adapt_shares(before, now, moves_shared)
        return now, passed_on * length

    def round_at(self, here: Position) -> Round:
        """What the derivatives at the position ask for."""
        scale, found = here.scale, here.derivatives
        diagonals = (torch.from_numpy(m.diagonal()) for m in (found.grouped, scale.grouped.matrix))
        grouped_misses = torch.div(*diagonals).clamp(min=1 / _MOST_GROWTH).log()
        grouped_misses[self.structure.shared] = 0.0
        grouped = self._precision(found.grouped, scale)

        # The grouped latents follow the shared ones so as to cancel their curvature with them.
        # What remains for the shared ones is the Schur complement.
        solved = grouped.solve(torch.cat([here.gradient[:, None], found.across], 1))
        step, shift = -solved[:, 0], solved[:, 1:]
        cancelled = found.across.T @ shift
        shared_misses = matrix_function(
            lambda values: values.abs().clamp(min=1 / _MOST_GROWTH).log(), found.shared - cancelled
        )
        damping = self._shared_shares.sqrt()
        growth = matrix_function(torch.exp, -damping[:, None] * shared_misses * damping / 2)
        shared = (scale.shared - shift) @ growth
        root = shared[self.structure.shared]
        return Round(
            position=here,
            step=step,
            scale=Scale(shared, grouped),
            grouped_misses=grouped_misses,
            shared_misses=shared_misses,
            grouped_length=abs(float(grouped_misses.square().sum() / 2 - here.gradient @ step))
            ** 0.5,
            shared_length=abs(float(shared_misses.square().sum() / 2 + cancelled.trace())) ** 0.5,
            shared_root=root,
            shared_gradient=torch.linalg.solve(root.T, here.gradient @ shared),
        )

    def next_distribution(self, now: Round) -> tuple[Tensor, Scale]:
        """The centre and the scale after the present share of the round."""
        here, grouped = now.position, now.scale.grouped
        if self._share < 1:
            old = here.scale.grouped.matrix
            grouped = self._precision(old + self._share * (grouped.matrix - old), here.scale)
        return here.centre + self._share * now.step, Scale(now.scale.shared, grouped)

    def _after(self, now: Round, moves_shared: bool) -> Position | None:
        centre, scale = self.next_distribution(now)
        shared = scale.shared if moves_shared else now.position.scale.shared
        return self.measured(centre, Scale(shared, scale.grouped))

    def _precision(self, matrix: sparse.csr_array, old: Scale) -> Precision:
        return Precision(matrix, self.structure, old.grouped.pivots / _MOST_GROWTH)

    def _adapt_shares(self, before: Round, now: Round, moves_shared: bool) -> None:
        """By how much of the last round's misses is left, with its sign."""
        left = now.grouped_misses @ before.grouped_misses / 2 - now.position.gradient @ before.step
        left = left / max(before.grouped_length**2, 1e-12)
        self._share = float(_next_share(left.new_tensor(self._share), left))
        if moves_shared:
            old = before.shared_misses.diagonal()
            left = (now.shared_misses.diagonal() / old).where(old.abs() > _LEAST_MISS, 0.0)
            self._shared_shares = _next_share(self._shared_shares, left)


def _next_share(shares: Tensor, left: Tensor) -> Tensor:
    """The secant rule: the share that would have cancelled a miss of which ``left`` remains.

    It changes by at most a factor of four.
    """
    factors = (1 / (1 - left.clamp(max=0.75))).clamp(min=0.25)
    return (shares * factors.where(left.abs() > _LEAST_REMAINDER, 1.0)).clamp(max=1)
