"""From the error of the latents to the errors and intervals of sites, by the delta method."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

#: From a table of latents to ``[rows of the table, elements]``: the values that are reported.
Values = Callable[[Tensor], Tensor]

#: The step of the differences that give a site's slopes, in the latents' deviations.
_STEP = 0.1
#: A value that is flat around the centre is a step function if it changes this far away, by more
#: than the second number's share, which rounding may give.
_FAR, _ROUNDING = 4.0, 1e-5
#: The model runs on at most so many pairs of rows at a time, and on fewer if they would hold more
#: than the second number of latents and values.
_MOST_PAIRS, _MOST_NUMBERS = 1000, 2_000_000


class LatentErrors(NamedTuple):
    """The error of the latents' centre, as a random combination of some directions."""

    centre: Tensor
    #: ``[directions, columns]``. Each is about one deviation long.
    directions: Tensor
    #: That of the directions' coefficients.
    covariance: Tensor


def estimates(
    values: Values, errors: LatentErrors, quantile: float, has_own_ends: bool = True
) -> dict[str, Tensor]:
    """The columns ``estimate``, ``se``, ``lower`` and ``upper``.

    An interval's ends are values at latents on either side of the centre, so they lie within the
    site's support.

    :param quantile: How many errors the interval reaches to each side.
    :param has_own_ends: Whether those latents lie in the direction that moves each element most,
        which takes two runs of the model for each. Otherwise the directions must be equally likely
        draws of the error, among which each element finds its ends.
    """
    estimate = values(errors.centre[None])[0]
    sides = _Sides(values, errors.centre, len(estimate))
    slopes = estimate.new_empty(len(errors.directions), len(estimate))
    is_flat = torch.ones_like(estimate, dtype=torch.bool)
    for own, above, below in sides.of(errors.directions, _STEP):
        slopes[own] = (above - below) / (2 * _STEP)
        # A step function, such as `a > 0`, is flat on one side at least.
        is_flat &= ((above == estimate) | (below == estimate)).all(0)
    if has_own_ends:
        coefficients = errors.covariance @ slopes
        error = (coefficients * slopes).sum(0).sqrt()
        per_error = (coefficients / error).T.nan_to_num(0.0)
        ends = _own_ends(sides, errors.directions, per_error, quantile)
    else:
        error = slopes.norm(dim=0) / math.sqrt(len(slopes))
        in_errors = slopes.div_(error).nan_to_num_(1.0)
        ends = _ends_among_draws(sides, errors.directions, in_errors, quantile)
    ends = torch.cat([ends, estimate[None]])
    columns = {"se": error, "lower": ends.amin(0), "upper": ends.amax(0)}

    is_step = torch.zeros_like(is_flat)
    for _, *far in sides.of(errors.directions, _FAR) if is_flat.any() else ():
        is_step |= ~torch.cat(far).isclose(estimate, rtol=_ROUNDING, atol=0).all(0) & is_flat
    columns = {name: column.masked_fill(is_step, math.nan) for name, column in columns.items()}
    return {"estimate": estimate} | columns


class _Sides:
    """Takes the values on both sides of the centre, for a few directions at a time."""

    def __init__(self, values: Values, centre: Tensor, num_values: int) -> None:
        self._values, self._centre = values, centre
        self.block = max(1, min(_MOST_PAIRS, _MOST_NUMBERS // (len(centre) + num_values)))

    def of(self, directions: Tensor, step: float) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some of the directions, and the values after a step along and against each."""
        for start in range(0, len(directions), self.block):
            own = slice(start, start + self.block)
            yield own, *self.after(step * directions[own])

    def after(self, moves: Tensor) -> tuple[Tensor, Tensor]:
        """The values after each move, and after its opposite."""
        table = torch.cat([self._centre + moves, self._centre - moves])
        above, below = self._values(table).chunk(2)
        return above, below


def _own_ends(sides: _Sides, directions: Tensor, coefficients: Tensor, quantile: float) -> Tensor:
    """``[2, elements]``. Each row of the coefficients moves its element by one error."""
    ends = coefficients.new_empty(2, len(coefficients))
    for start in range(0, len(coefficients), sides.block):
        own = slice(start, start + sides.block)
        found = sides.after(quantile * coefficients[own] @ directions)
        ends[:, own] = torch.stack([side[:, own].diagonal() for side in found])
    return ends


def _ends_among_draws(sides: _Sides, draws: Tensor, moves: Tensor, quantile: float) -> Tensor:
    """``[2, elements]``, by interpolation between the two draws that move each by about one error.

    That is exact for a monotone function of a linear combination, such as a rate or a chance.

    :param moves: ``[draws, elements]``: how far each draw moves each element, in its errors.
    """
    sizes = moves.abs()
    low, of_low = sizes.where(sizes <= 1, 0.0).max(0)
    high, of_high = sizes.where(sizes >= 1, math.inf).min(0)
    share = ((1 - low) / (high - low)).nan_to_num(0.0)
    ends = moves.new_zeros(2, moves.shape[1])
    for own, above, below in sides.of(draws, quantile):
        for picked, weights in ((of_low, 1 - share), (of_high, share)):
            (elements,) = ((picked >= own.start) & (picked < own.stop)).nonzero(as_tuple=True)
            cells = picked[elements] - own.start, elements
            found = torch.stack([above[cells], below[cells]])
            # The first end is on the side on which the draw raises the element.
            found = found.where(moves[picked[elements], elements] > 0, found.flip(0))
            ends[:, elements] += weights[elements] * found
    return ends
