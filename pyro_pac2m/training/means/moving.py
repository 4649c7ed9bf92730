"""The stage that keeps the means: moves the guide until its means are the ELBO's.

Our losses improve each row's distribution, but they let its mean drift. The locations move first,
which leaves the spread that training has found. The scales shrink too only if that is not enough,
since it costs coverage.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m._runtime.messages import first_line
from pyro_pac2m.objective.objective import Estimate
from pyro_pac2m.points.roles import Role
from pyro_pac2m.points.sites import Kind
from pyro_pac2m.training.coordinates import Coordinates
from pyro_pac2m.training.curvature import Basis, measured_basis
from pyro_pac2m.training.lbfgs import minimise
from pyro_pac2m.training.means.measuring import MANY_DRAWS, SOME_DRAWS, Means, Meter, NoMeans, Rough
from pyro_pac2m.training.means.movable import Movable, latents_of_groups, movable_in
from pyro_pac2m.training.means.targets import Targets
from pyro_pac2m.training.problem import Problem
from pyro_pac2m.training.snapshot import exploring
from pyro_pac2m.training.start import Start

#: The cost of moving the locations, as a share of the ELBO's. It holds still what the means do not
#: depend on.
_STIFFNESS = 0.01
#: The cost of changing a log-scale by one, in nats. A row that is 1.4 times off costs as much.
_COST_OF_SCALE = 2.0
#: The rounds end once every total is this near. The move has failed if one stays beyond the second.
_TOTAL_AIM, _TOTAL_LIMIT = 0.004, 0.015
#: The scales may shrink if the locations leave a row further off than this factor.
_ROW_AIM = 1.3
#: Each round corrects the few draws' error anew. One is enough for locations under a log link.
_MOST_ROUNDS = 4
#: Pyro's Predictive fails at a draw for which the model is invalid, so at most this share may be.
_MOST_INVALID = 0.0005
#: While more are, or a total stays off, the spreads go these shares of their way to the ELBO's,
#: one after the other. At the ELBO's own spreads its means can always be reached.
_NARROWINGS = (0.04, 0.04, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5, 1.0)


class Result(NamedTuple):
    """How the stage has ended."""

    status: str
    note: str


def why_no_means(problem: Problem) -> str | None:
    """What in the loss or the model leaves no means to keep, if anything."""
    objective = problem.objective
    if problem.why_no_elbo is not None:
        return f"The model has no ELBO here: {problem.why_no_elbo}."
    if objective is not None and objective.is_robust:
        return "Robustness is asked to move the means."
    if objective is not None and not objective.kl_weight:
        return "Without a KL term, the ELBO has no optimum."
    if not problem.params:
        return "There is no parameter to move."
    with exploring(problem.state):
        estimate = _first_estimate(problem)
    guided = {site.name for site in estimate.particles.sites if site.in_guide}
    for placement in estimate.points.layout.placements:
        site = placement.site
        is_local = placement.role is Role.LOCAL and not site.in_guide
        if site.kind is Kind.ENUMERATED or (is_local and site.name in guided):
            return f"The rows' own '{site.name}' would take up the move, and new rows lack it."
    data = [p.site for p in estimate.points.layout.placements if p.role is Role.DATA]
    if not any(site.kind is Kind.OBSERVED for site in data):
        return "The model observes no outcome that has a mean."
    return None


def keep_means(problem: Problem, space: Coordinates, optimum: Start) -> Result:
    """Move the parameters. Unless the result is "done", they end as they were."""
    try:
        with exploring(problem.state):
            point, result = _search(problem, space, optimum)
    except NoMeans:
        return Result("skipped", "No outcome's distribution says what its mean is.")
    except Exception as error:
        if not is_invalid_here(error):
            raise
        return Result("failed", f"The model is not valid at some draws: {first_line(error)}.")
    if result.status == "done":
        space.write(point)
    return result


def _first_estimate(problem: Problem) -> Estimate:
    with problem.data.kept.parts[0].running() as call:
        estimate = problem.elbo_estimate(call)
        if estimate.particles.error is not None and not estimate.particles.count:
            raise estimate.particles.error
    return estimate


def _search(problem: Problem, space: Coordinates, optimum: Start) -> tuple[Tensor, Result]:
    trained, estimate = space.read(), _first_estimate(problem)
    with problem.data.kept.parts[0].running() as call:
        groups, movable = (
            latents_of_groups(call, estimate),
            movable_in(problem, space, call, estimate),
        )
    meter = Meter(problem, estimate, groups)
    at_first = meter.means(MANY_DRAWS)
    space.write(optimum.point)
    # A new group's effect is far from narrow, and needs as many draws under the ELBO.
    targets = Targets(meter.means(MANY_DRAWS if groups else SOME_DRAWS), meter.rough(), at_first)
    if targets.is_empty:
        return trained, Result("skipped", "No outcome has a finite mean.")

    space.write(trained)
    move = _Move(meter, targets, space, movable, optimum.basis, at_first)
    moves_scales = targets.is_too_spread(move.rough.log_spread) or not movable.locations.any()
    if not moves_scales:
        move.run(with_scales=False)
        moves_scales = not move.has_arrived(with_rows=True)
    if moves_scales:
        move.run(with_scales=True)
    for share in _NARROWINGS if (movable.scales | movable.others).any() else ():
        is_near = targets.worst_total(move.means.mean)[0] <= _TOTAL_LIMIT
        is_measurable = not targets.is_too_spread(move.rough.log_spread)
        if is_near and is_measurable and move.means.invalid_share < _MOST_INVALID:
            break
        moves_scales = True
        move.narrow(optimum.point, share)
        move.run(with_scales=False)

    error, name = targets.worst_total(move.means.mean)
    if not error <= _TOTAL_LIMIT:
        note = f"No move brought the total of {name} nearer than {error:.1%} to the ELBO's, so "
        note += f"none was made. It is {targets.described(at_first.mean, name)}."
        return trained, Result("failed", note)
    note = "Moved the locations" + (" and shrank some scales." if moves_scales else ".")
    note += f" Totals are within {error:.1%} of the ELBO's"
    if not targets.holds_rows:
        note += ". The rows keep their own means, which fit the data better"
    elif (factor := targets.worst_row(move.means.mean)) > 1:
        note += f", and rows within a factor of {factor:.2f}"
    return move.point(), Result("done", f"{note}.")


class _Move:
    """A move from the present parameters, as one vector.

    Its first part has the amounts of the ELBO's basis by which the locations move, and its second
    the change of each scale or other spread.
    """

    def __init__(
        self,
        meter: Meter,
        targets: Targets,
        space: Coordinates,
        movable: Movable,
        basis: Basis,
        means: Means,
    ) -> None:
        self._meter, self._targets, self._space = meter, targets, space
        self._origin, self._basis = space.read(), basis.restricted(movable.locations)
        self._is_spread = movable.scales | movable.others
        self._only_falls = movable.scales[self._is_spread]
        self._move = self._origin.new_zeros(space.size + len(self._only_falls))
        #: The means after the move so far, under many draws and under a few.
        self.means, self.rough = means, meter.rough()

    def point(self, move: Tensor | None = None) -> Tensor:
        """Where a move leads, by default the one so far."""
        amounts, changes = self._split(self._move if move is None else move)
        point = self._origin + self._basis.move(amounts)
        point[self._is_spread] += changes
        return point

    def has_arrived(self, with_rows: bool) -> bool:
        """Whether the totals are near enough, and if asked, the rows too."""
        targets, mean = self._targets, self.means.mean
        if with_rows and not targets.worst_row(mean) < _ROW_AIM:
            return False
        return targets.worst_total(mean)[0] < _TOTAL_AIM

    def run(self, with_scales: bool) -> None:
        """Rounds of L-BFGS on the few draws, each judged on the many."""
        no_logs = torch.zeros_like(self._move, dtype=torch.bool)
        basis = Basis.of(torch.ones_like(self._move))

        def cost(move: Tensor) -> tuple[float, Tensor] | None:
            return self._cost(move, with_scales)

        for _ in range(_MOST_ROUNDS):
            if with_scales:  # the ELBO's basis says nothing of how the means follow a scale
                basis = measured_basis(cost, self._move, basis, no_logs)
            self._move = minimise(cost, self._move, basis, no_logs)
            self._space.write(self.point())
            self.means = self._meter.means(MANY_DRAWS)
            self.rough = self._meter.rough()
            if self.has_arrived(with_rows=with_scales):
                return

    def narrow(self, elbos: Tensor, share: float) -> None:
        """Move the spreads this share of their way to those of the point ``elbos``."""
        amounts, changes = self._split(self._move)
        way = (elbos - self.point())[self._is_spread]
        way = way.where(~self._only_falls, way.clamp(max=0))
        self._move = torch.cat([amounts, changes + share * way])
        self._space.write(self.point())
        self.means, self.rough = self._meter.means(MANY_DRAWS), self._meter.rough()

    def _split(self, move: Tensor) -> tuple[Tensor, Tensor]:
        amounts, changes = move[: self._space.size], move[self._space.size :]
        return amounts, changes.where(~self._only_falls, changes.clamp(max=0))

    def _cost(self, move: Tensor, with_scales: bool) -> tuple[float, Tensor] | None:
        space, targets = self._space, self._targets

        def misfit(now: Rough) -> Tensor:
            mean = targets.corrected(self.rough.mean, self.means.mean, now.mean)
            far_rows = targets.cost_of_far_rows(mean, now.log_spread) if with_scales else 0.0
            return targets.cost(mean) + far_rows

        space.write(self.point(move))
        try:
            value, by_param = self._meter.differentiated(misfit, space.params)
        except Exception as error:
            if not is_invalid_here(error):
                raise
            return None
        gradient, (amounts, changes) = space.gradient(by_param), self._split(move)
        value += _STIFFNESS * float(amounts @ amounts) / 2 + _COST_OF_SCALE * float(
            changes @ changes
        )
        of_amounts = self._basis.slopes(gradient) + _STIFFNESS * amounts
        of_changes = gradient[self._is_spread] + 2 * _COST_OF_SCALE * changes
        is_at_limit = self._only_falls & (changes == 0) & (of_changes < 0)
        of_changes = of_changes.masked_fill(is_at_limit | (not with_scales), 0.0)
        slopes = torch.cat([of_amounts, of_changes])
        return (value, slopes) if math.isfinite(value) and slopes.isfinite().all() else None
