"""Fits all of the normal distribution but the centre of the shared latents.

At the ELBO's optimum, the mean gradient is zero and the precision equals the mean curvature. In a
*round*, the grouped latents take Newton's step and the precision becomes the measured curvature.
For a linear model one round is exact, and for others a few rounds *settle* the distribution.

That fails for a shared latent whose posterior is far from normal, such as a level whose counts are
all zero. A *careful* settler therefore has more draws, and finds the shared latents' scale by the
search that small models use.

Distances are in standard deviations of the normal.
"""

import math
from typing import NamedTuple

import torch
from scipy import sparse
from torch import Tensor

from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m.tools.reports.density import Density
from pyro_pac2m.tools.reports.gaussian import Gaussian, matrix_function, optimum
from pyro_pac2m.tools.reports.multilevel.derivatives import Derivatives, derivatives_at
from pyro_pac2m.tools.reports.multilevel.noise import Offsets, Scale, frozen_noise, shared_effect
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
_NEAR = 0.1
#: So are they beyond this distance, even if a short step has asked for a narrow tolerance.
_NEAR_DISTANCE = 3.0
#: At least this share of what is still off is taken to reach the shared gradient.
_LEAST_PASSED_ON = 0.1
#: A round that leaves less than this share of a miss has worked. The rest may come from the changes
#: of other latents.
_SMALL_REMAINDER = 0.3
#: The shared scale needs care if a round leaves more than half of a miss that is this long.
_CLEAR_MISS = 0.1
#: A careful settler has so many quartets more than there are shared latents.
_SPARE_QUARTETS = 32
#: Settling takes two or three rounds as a rule, and up to twenty from a poor start.
_MOST_ROUNDS = 40
#: It also ends when so many rounds have not cut the misses by this factor. A kink in the density,
#: such as a Laplace distribution's, leaves some misses for good.
_PATIENCE, _LEAST_GAIN = 5, 1.5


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
    #: For each grouped latent, the logarithm of its curvature over its precision.
    misses: Tensor
    #: The lengths of all that is off in the grouped latents, and in the shared part of the scale.
    grouped_length: float
    shared_length: float
    #: Whether the shared scale asks to grow by more than a round allows.
    is_held_back: bool
    #: The root of the shared latents' covariance, and the gradient in their centre where the
    #: grouped latents follow it.
    shared_root: Tensor
    shared_gradient: Tensor

    @property
    def shared_distance(self) -> float:
        """The length of Newton's step for the shared latents."""
        return float((self.shared_gradient @ self.shared_root).norm())


class NeedsCare(Exception):
    """Rounds do not settle the scale of the shared latents, but a careful settler may."""


class Settler:
    """Measures and settles normal distributions, for a density with this structure."""

    def __init__(self, density: Density, structure: Structure, is_careful: bool = False) -> None:
        self.density, self.structure, self.is_careful = density, structure, is_careful
        self.noise = frozen_noise(structure, spare_quartets=_SPARE_QUARTETS * is_careful)
        # The share of its change that a round makes in the grouped latents. It is cut where rounds
        # overshoot, as they do for groups whose counts are all zero.
        self._share = 1.0

    def measured(self, centre: Tensor, scale: Scale) -> Position | None:
        """The position with this centre and scale. None if the model is invalid at some draw."""
        offsets = scale.offsets(self.noise)
        try:
            found = derivatives_at(
                self.density,
                self.structure,
                centre,
                scale.shared,
                offsets,
                is_careful=self.is_careful,
            )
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

        :raises NeedsCare: Only if this settler is not careful.
        """
        self._share = min(1.0, max(2 * self._share, 0.25))
        rough = _ROUGHLY_SETTLED * math.sqrt(len(here.centre))
        now, passed_on = self._round_at(here), 1.0
        lengths: list[float] = []
        for _ in range(_MOST_ROUNDS):
            is_rough = now.grouped_length > rough
            is_near = tolerance < _NEAR and now.shared_distance < _NEAR_DISTANCE
            moves_shared = (is_near or self.is_careful) and not is_rough
            length = math.hypot(now.grouped_length, now.shared_length * moves_shared)
            lengths.append(length)
            has_stalled = (
                len(lengths) > _PATIENCE and length > lengths[-1 - _PATIENCE] / _LEAST_GAIN
            )
            if (passed_on * length < tolerance or has_stalled) and not is_rough:
                break
            there = self._after(now, moves_shared, tolerance)
            has_failed = there is None or there.value > now.position.value + NOISY_NATS
            before, now = now, now if there is None or has_failed else self._round_at(there)
            if moves_shared and not self.is_careful and _is_stuck(before, now):
                raise NeedsCare
            if has_failed:
                self._share /= 4
                continue
            # This round shows how much of a miss reaches the gradient.
            change = now.shared_root.T @ (now.shared_gradient - before.shared_gradient)
            passed_on = float(change.norm()) / (length * self._share)
            passed_on = min(1.0, max(passed_on, _LEAST_PASSED_ON))
            self._adapt_share(before, now)
        return now, passed_on * length

    def next_distribution(self, now: Round) -> tuple[Tensor, Scale]:
        """The centre and the scale after the present share of the round."""
        here, grouped = now.position, now.scale.grouped
        if self._share < 1:
            old = here.scale.grouped.matrix
            grouped = self._precision(old + self._share * (grouped.matrix - old), here.scale)
        return here.centre + self._share * now.step, Scale(now.scale.shared, grouped)

    def _round_at(self, here: Position) -> Round:
        """What the derivatives at the position ask for."""
        scale, found = here.scale, here.derivatives
        diagonals = (torch.from_numpy(m.diagonal()) for m in (found.grouped, scale.grouped.matrix))
        misses = torch.div(*diagonals).clamp(min=1 / _MOST_GROWTH).log()
        misses[self.structure.shared] = 0.0
        grouped = self._precision(found.grouped, scale)

        # The grouped latents follow the shared ones so as to cancel their curvature with them.
        # What remains for the shared ones is the Schur complement.
        solved = grouped.solve(torch.cat([here.gradient[:, None], found.across], 1))
        step, shift = -solved[:, 0], solved[:, 1:]
        cancelled = found.across.T @ shift
        remaining = found.shared - cancelled
        shared_misses = matrix_function(
            lambda values: values.abs().clamp(min=1 / _MOST_GROWTH).log(), remaining
        )
        shared = scale.shared - shift
        if not self.is_careful:
            shared = shared @ matrix_function(torch.exp, -shared_misses / 2)
        root = shared[self.structure.shared]
        return Round(
            position=here,
            step=step,
            scale=Scale(shared, grouped),
            misses=misses,
            grouped_length=abs(float(misses.square().sum() / 2 - here.gradient @ step)) ** 0.5,
            shared_length=abs(float(shared_misses.square().sum() / 2 + cancelled.trace())) ** 0.5,
            is_held_back=bool((torch.linalg.eigvalsh(remaining).abs() < 1 / _MOST_GROWTH).any()),
            shared_root=root,
            shared_gradient=torch.linalg.solve(root.T, here.gradient @ shared),
        )

    def _after(self, now: Round, moves_shared: bool, tolerance: float) -> Position | None:
        """The position after the round."""
        centre, scale = self.next_distribution(now)
        if not moves_shared:
            scale = scale._replace(shared=now.position.scale.shared)
        elif self.is_careful and now.shared_length > tolerance:
            scale = self._with_best_shared_scale(centre, scale, min(tolerance, _NEAR))
        return self.measured(centre, scale)

    def _with_best_shared_scale(self, centre: Tensor, scale: Scale, tolerance: float) -> Scale:
        """The scale whose shared part maximises the ELBO, while all else stays."""
        offsets, noise = scale.offsets(self.noise), self.noise.shared.T

        def energy(draws: Tensor) -> tuple[float, Tensor]:
            table = offsets._replace(shared=draws[: len(noise)] @ scale.shared.T).around(centre)
            value, gradients = self.density.energy(table)
            effects = shared_effect(gradients @ scale.shared)
            return value, torch.cat([effects, -effects])  # their mean is zero, so the centre stays

        start = Gaussian(torch.zeros_like(noise[0]), torch.ones_like(noise[0]).diag())
        found = optimum(energy, start, torch.cat([noise, -noise]), tolerance)
        return scale._replace(shared=scale.shared @ found.gaussian.scale)

    def _precision(self, matrix: sparse.csr_array, old: Scale) -> Precision:
        return Precision(matrix, self.structure, old.grouped.pivots / _MOST_GROWTH)

    def _adapt_share(self, before: Round, now: Round) -> None:
        """The secant rule: take the share that would have cancelled the last round's misses."""
        left = float(now.misses @ before.misses / 2 - now.position.gradient @ before.step)
        is_telling = before.grouped_length > max(before.shared_length, 1e-6)
        if not is_telling:  # the shared scale has made the misses
            self._share = min(1.0, 2 * self._share)
        elif abs(left := left / before.grouped_length**2) > _SMALL_REMAINDER:
            factor = 1 / min(max(1 - left, 0.25), 4.0)
            self._share = min(1.0, factor * self._share)


def _is_stuck(before: Round, after: Round) -> bool:
    """Whether the round has failed to mend a miss that lay in the shared scale."""
    is_clear = before.shared_length > max(_CLEAR_MISS, before.grouped_length)
    return is_clear and not before.is_held_back and after.shared_length > before.shared_length / 2
