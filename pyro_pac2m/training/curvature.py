"""Measures how a function of a vector curves, so that the units of its coordinates drop out.

Curvature comes from differences of the gradient. Unlike second derivatives, those exist for every
operation, and they see a kink such as a Laplace density's.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

#: From a point to its value and gradient, or None where the function is not finite.
Function = Callable[[Tensor], tuple[float, Tensor] | None]

#: Each pass of the balancing tries so many random moves, of this share of the units.
_NUM_PROBES, _PROBE_LENGTH = 4, 0.1
#: A pass changes a unit by at most this factor, so the passes together span twelve powers of ten.
_MOST_UNIT_CHANGE, _MOST_UNIT_PASSES = 30.0, 8
#: Units within this factor of the right ones serve L-BFGS and Adam as well.
_UNIT_TOLERANCE = 3.0
#: A difference quotient's error is relative to the largest curvature. So the Hessian is measured
#: again in its own basis, at most so often, until its eigenvalues are within this factor of one.
_MOST_HESSIAN_PASSES, _HESSIAN_TOLERANCE = 3, 30.0
#: One pass trusts no eigenvalue below this, and the ridge keeps a flat direction's move finite.
_LEAST_EIGENVALUE, _RIDGE = 1e-4, 1e-9
#: The length of a difference quotient's step, in moves. Far from the minimum it is this share of
#: the slope, since a shorter step's change would be lost in the gradient's rounding.
_QUOTIENT_STEP, _QUOTIENT_SHARE_OF_SLOPE = 0.2, 1e-4


class Basis(NamedTuple):
    """Moves along each of which the function curves by about one.

    ``matrix`` holds those of the leading coordinates, as columns. Each of the other coordinates
    moves alone, by its entry in ``units``.
    """

    units: Tensor
    matrix: Tensor

    @classmethod
    def of(cls, units: Tensor) -> "Basis":
        """In which every coordinate moves alone."""
        return cls(units, units.new_empty(0, 0))

    def move(self, amounts: Tensor) -> Tensor:
        """The sum of so much of each move."""
        return self._times(self.matrix, amounts)

    def slopes(self, gradient: Tensor) -> Tensor:
        """The function's slope along each move."""
        return self._times(self.matrix.T, gradient)

    def newton_step(self, gradient: Tensor) -> Tensor:
        """The way to the minimum, if the function were quadratic."""
        return -self.move(self.slopes(gradient))

    def gain_left(self, gradient: Tensor) -> float:
        """How far the function would fall on that way."""
        return float(self.slopes(gradient).square().sum()) / 2

    def is_like(self, other: "Basis") -> bool:
        """Whether the two have about the same units."""
        return _within(self.units / other.units, _UNIT_TOLERANCE)

    def restricted(self, may_move: Tensor) -> "Basis":
        """The same moves, with all coordinates held but those that ``may_move`` marks."""
        return Basis(self.units * may_move, self.matrix * may_move[: len(self.matrix), None])

    def _times(self, matrix: Tensor, vector: Tensor) -> Tensor:
        result = self.units * vector
        if size := len(matrix):
            result[:size] = matrix @ vector[:size]
        return result


def measured_basis(
    function: Function, point: Tensor, guess: Basis, is_log: Tensor, num_mixed: int = 0
) -> Basis:
    """The basis at ``point``, with a matrix for the first ``num_mixed`` coordinates.

    The units cost a few evaluations of the function, and the matrix one for each of its columns.

    :param guess: The basis to begin with, which is returned where the function is not defined.
    :param is_log: Which coordinates are logarithms.
    """
    if (here := function(point)) is None:
        return guess

    def change(move: Tensor) -> Tensor | None:
        there = function(point + move)
        # Along the log of a tiny value the function is straight, but a step of one is large.
        return None if there is None else there[1] - here[1] + is_log * move

    units = _balanced_units(change, here[1], guess.units)
    own = units[:num_mixed]
    is_alike = len(guess.matrix) == num_mixed and _within(
        own / guess.units[:num_mixed], _UNIT_TOLERANCE
    )
    basis = Basis(units, guess.matrix if is_alike else own.diag())
    for _ in range(_MOST_HESSIAN_PASSES if num_mixed else 0):
        if (hessian := _hessian(change, here[1], basis)) is None:
            break
        relative = basis.matrix / own[:, None]
        values, vectors = torch.linalg.eigh(hessian + _RIDGE * relative.T @ relative)
        values = values.abs().clamp(min=_LEAST_EIGENVALUE)
        basis = Basis(units, basis.matrix @ (vectors * values.rsqrt()) @ vectors.T)
        if _within(values, _HESSIAN_TOLERANCE):
            break
    return basis


def _balanced_units(
    change: Callable[[Tensor], Tensor | None], gradient: Tensor, units: Tensor
) -> Tensor:
    """Balances the rows of the Hessian by Ruiz's method, from a few random moves in each pass."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(_MOST_UNIT_PASSES):
        squares = torch.zeros_like(units)
        for _ in range(_NUM_PROBES):
            noise = torch.rand(len(units), generator=generator, device="cpu").to(units) - 0.5
            direction = noise + 0.75 * noise.sign()  # of size 0.75 to 1.25, so that no two cancel
            if (found := change(_PROBE_LENGTH * units * direction)) is None:
                squares.fill_(torch.inf)
                break
            squares += (units * found / _PROBE_LENGTH).square() / _NUM_PROBES
        factors = squares.pow(-0.25).clamp(1 / _MOST_UNIT_CHANGE, _MOST_UNIT_CHANGE)
        factors[(squares == 0) & (gradient == 0)] = 1.0  # what nothing reads would grow for ever
        units = units * factors
        if _within(factors, _UNIT_TOLERANCE):
            break
    return units


def _hessian(
    change: Callable[[Tensor], Tensor | None], gradient: Tensor, basis: Basis
) -> Tensor | None:
    """Among the moves of the basis's matrix."""
    size, columns = len(basis.matrix), []
    step = max(
        _QUOTIENT_STEP, _QUOTIENT_SHARE_OF_SLOPE * float(basis.slopes(gradient)[:size].norm())
    )
    for move in basis.matrix.T:
        found = change(torch.cat([step * move, gradient.new_zeros(len(gradient) - size)]))
        if found is None:
            return None
        columns.append(basis.slopes(found)[:size] / step)
    hessian = torch.stack(columns)
    is_unread = hessian.abs().amax(0) < 1e-12  # such a move would grow for ever
    return (hessian + hessian.T) / 2 + is_unread.diag()


def _within(ratios: Tensor, factor: float) -> bool:
    return bool((ratios.log().abs() < math.log(factor)).all())
