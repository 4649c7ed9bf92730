"""Minimises a function of a vector, whatever the units of its coordinates.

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

    def _times(self, matrix: Tensor, vector: Tensor) -> Tensor:
        result = self.units * vector
        if size := len(matrix):
            result[:size] = matrix @ vector[:size]
        return result


def measured_basis(
    function: Function, point: Tensor, guess: Basis, is_log: Tensor, num_mixed: int = 0
) -> Basis:
    """The basis at ``point``, with a matrix for the first ``num_mixed`` coordinates."""
    if (here := function(point)) is None:
        return guess

    def change(move: Tensor) -> Tensor | None:
        there = function(point + move)
        # Along the log of a tiny value the function is straight, but a step of one is large.
        return None if there is None else there[1] - here[1] + is_log * move

    units = _balanced_units(change, here[1], guess.units)
    own = units[:num_mixed]
    is_alike = len(guess.matrix) == num_mixed and _within(own / guess.units[:num_mixed], 3.0)
    basis = Basis(units, guess.matrix if is_alike else own.diag())
    for _ in range(3 if num_mixed else 0):
        if (hessian := _hessian(change, here[1], basis)) is None:
            break
        relative = basis.matrix / own[:, None]  # the ridge keeps a flat direction's move finite
        values, vectors = torch.linalg.eigh(hessian + 1e-9 * relative.T @ relative)
        values = values.abs().clamp(min=1e-4)
        basis = Basis(units, basis.matrix @ (vectors * values.rsqrt()) @ vectors.T)
        if _within(values, 30.0):  # otherwise the largest has drowned the smallest in its error
            break
    return basis


def _balanced_units(
    change: Callable[[Tensor], Tensor | None], gradient: Tensor, units: Tensor, probes: int = 4
) -> Tensor:
    """Balances the rows of the Hessian by Ruiz's method, from a few random moves in each pass."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(8):
        squares = torch.zeros_like(units)
        for _ in range(probes):
            noise = torch.rand(len(units), generator=generator, device="cpu").to(units) - 0.5
            if (found := change(0.1 * units * (noise + 0.75 * noise.sign()))) is None:
                squares.fill_(torch.inf)
                break
            squares += (10 * units * found).square() / probes
        factors = squares.pow(-0.25).clamp(1 / 30, 30)
        factors[(squares == 0) & (gradient == 0)] = 1.0  # what nothing reads would grow for ever
        units = units * factors
        if _within(factors, 3.0):
            break
    return units


def _hessian(
    change: Callable[[Tensor], Tensor | None], gradient: Tensor, basis: Basis
) -> Tensor | None:
    """Among the moves of the basis's matrix."""
    size, columns = len(basis.matrix), []
    # Far from the minimum, a short step's change would be lost in the gradient's rounding.
    step = max(0.2, 1e-4 * float(basis.slopes(gradient)[:size].norm()))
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


def minimise(function: Function, origin: Tensor, basis: Basis, is_log: Tensor) -> Tensor:
    """The best point of up to 40 steps of L-BFGS, over which no logarithm moves by more than 8."""
    if (first := function(origin)) is None:
        return origin
    best, best_point, amounts = first[0], origin, torch.zeros_like(origin, requires_grad=True)
    # The minimum may be a million moves away. It is brought to about one, with the same curvature.
    distance = max(1.0, float(basis.slopes(first[1]).abs().max()))
    units = distance * basis.units
    basis = Basis(units.where(~is_log, units.clamp(max=1.0)), distance * basis.matrix)

    def closure() -> float:
        nonlocal best, best_point
        step = basis.move(amounts.detach())
        bent = (step / 8).tanh() * is_log
        point = origin + step.where(~is_log, 8 * bent)
        value, gradient = function(point) or (math.inf, origin)
        if value < best:
            best, best_point = value, point
        rise, wall = (value - first[0]) / distance**2, 100.0
        # The line search cannot interpolate towards infinity, but backs off from a flat wall.
        amounts.grad = basis.slopes(gradient * (1 - bent**2)) / distance**2 * (rise < wall)
        return min(rise, wall)

    torch.optim.LBFGS(
        [amounts],
        max_iter=40,
        tolerance_grad=0.02 / distance,
        tolerance_change=1e-4 / distance**2,
        line_search_fn="strong_wolfe",
    ).step(closure)
    return best_point
