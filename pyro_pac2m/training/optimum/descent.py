"""Rounds of L-BFGS on the frozen ELBO, and the test of their result on fresh draws."""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from pyro_pac2m.training.curvature import Basis, measured_basis
from pyro_pac2m.training.lbfgs import minimise
from pyro_pac2m.training.optimum.frozen import FrozenElbo
from pyro_pac2m.training.optimum.initial_values import widened

#: A gain below this, in nats, is none. It is that of moving one latent by a third of a deviation.
NEGLIGIBLE_GAIN = 0.05
#: A search that has not settled after so many rounds is left to stochastic steps.
MOST_ROUNDS = 12
#: The number of sets of fresh draws. Three give a rough error too.
_FRESH_SETS = 3
#: Newton's method needs no value, so it goes on where rounding has stopped the line search.
_NEWTON_STEPS = 3


class Position(NamedTuple):
    """A point, and the basis that holds near it."""

    point: Tensor
    basis: Basis
    #: Whether a further round would gain nothing.
    has_settled: bool = False


def descend(
    elbo: FrozenElbo,
    cheap: FrozenElbo,
    start: Position,
    num_mixed: int,
    gives_up: Callable[[Position], bool] = lambda position: False,
) -> Position:
    """Minimise in rounds, each in the basis that is measured where it begins.

    :param cheap: The same ELBO on fewer draws, which is enough to measure the curvature.
    :param num_mixed: The number of leading coordinates whose whole Hessian is measured.
    :param gives_up: Asked after the first round.
    """
    space, guide = elbo.space, elbo.draws.problem.guide_params
    point, basis, before = start.point, start.basis, math.inf
    for number in range(MOST_ROUNDS):
        point = min(point, widened(space, point, basis, guide), key=elbo.value)
        point = minimise(elbo, point, basis, space.is_log)
        if before - elbo.value(point) < NEGLIGIBLE_GAIN:
            return polished(elbo, Position(point, basis))
        if number == 0 and gives_up(Position(point, basis)):
            break
        before = elbo.value(point)
        basis = measured_basis(cheap, point, basis, space.is_log, num_mixed)
    return Position(point, basis)


def polished(elbo: FrozenElbo, position: Position) -> Position:
    """After a few of Newton's steps. It has settled if the gradient is then all but zero."""
    point, basis, _ = position

    def gain_left(point: Tensor) -> float:
        found = elbo(point)
        return math.inf if found is None else basis.gain_left(found[1])

    for _ in range(_NEWTON_STEPS):
        if gain_left(point) > NEGLIGIBLE_GAIN / 10 and (found := elbo(point)):
            point = min(point, point + basis.newton_step(found[1]), key=gain_left)
    return Position(point, basis, gain_left(point) < NEGLIGIBLE_GAIN * (10 + len(point)))


class FreshTest(NamedTuple):
    """How a point fares on draws that it was not fitted to. All figures are in nats."""

    #: By how much the loss is surely higher there.
    excess: float
    #: What a Newton step on one set of those draws would gain, on average.
    gain: float
    #: The largest slope along a move of the basis, on all sets together.
    steepest: float


def on_fresh_draws(elbo: FrozenElbo, position: Position) -> FreshTest:
    """Evaluate the position on a few other sets of as many draws."""
    frozen_value, seed, found = elbo.value(position.point), elbo.draws.seed, []
    for fresh in range(1, 1 + _FRESH_SETS):
        elbo.draws.reseed(seed + fresh)
        elbo.forget()
        found.append(elbo(position.point))
    elbo.draws.reseed(seed)
    elbo.forget()
    valid = [result for result in found if result is not None]
    if len(valid) < len(found):
        return FreshTest(math.inf, math.inf, math.inf)
    values, gradients = zip(*valid, strict=True)
    error = statistics.stdev(values) / math.sqrt(len(values))
    mean_gradient: Tensor = sum(gradients[1:], gradients[0]) / len(gradients)
    return FreshTest(
        excess=statistics.mean(values) - 2 * error - frozen_value,
        gain=statistics.mean(map(position.basis.gain_left, gradients)),
        steepest=float(position.basis.slopes(mean_gradient).abs().max()),
    )
