"""Minimises a function of a vector by L-BFGS, in a basis that removes the coordinates' units."""

import math

import torch
from torch import Tensor

from pyro_pac2m.training.curvature import Basis, Function

#: The steps of one call. The basis goes stale as the point moves, so the caller then measures anew.
_MOST_STEPS = 40
#: No logarithm moves further than this in one call, or its value could overflow.
_MOST_LOG_MOVE = 8.0
#: A slope below this along every move means that the minimum is a fiftieth of a deviation away.
_FLAT_SLOPE = 0.02
#: A step that gains less, in nats, is lost in the rounding of the value.
_LEAST_GAIN = 1e-4
#: The line search cannot interpolate towards infinity, but it backs off from a flat wall. This is
#: the wall's height, where the whole gain that is expected is about one.
_WALL = 100.0


def minimise(function: Function, origin: Tensor, basis: Basis, is_log: Tensor) -> Tensor:
    """The best point that a run of L-BFGS from ``origin`` finds.

    :param function: In nats, or None where it is not defined.
    :param is_log: Which coordinates are logarithms.
    """
    if (first := function(origin)) is None:
        return origin
    best_value, best_point = first[0], origin
    # The minimum may be a million moves away. It is brought to about one, with the same curvature.
    distance = max(1.0, float(basis.slopes(first[1]).abs().max()))
    units = distance * basis.units
    basis = Basis(units.where(~is_log, units.clamp(max=1.0)), distance * basis.matrix)
    amounts = torch.zeros_like(origin, requires_grad=True)

    def closure() -> float:
        nonlocal best_value, best_point
        step = basis.move(amounts.detach())
        bent = (step / _MOST_LOG_MOVE).tanh() * is_log
        point = origin + step.where(~is_log, _MOST_LOG_MOVE * bent)
        value, gradient = function(point) or (math.inf, torch.zeros_like(origin))
        if value < best_value:
            best_value, best_point = value, point
        rise = (value - first[0]) / distance**2
        amounts.grad = basis.slopes(gradient * (1 - bent**2)) / distance**2 * (rise < _WALL)
        return min(rise, _WALL)

    torch.optim.LBFGS(
        [amounts],
        max_iter=_MOST_STEPS,
        tolerance_grad=_FLAT_SLOPE / distance,
        tolerance_change=_LEAST_GAIN / distance**2,
        line_search_fn="strong_wolfe",
    ).step(closure)
    return best_point
