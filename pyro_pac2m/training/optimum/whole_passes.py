"""The route of whole passes to the ELBO's optimum: L-BFGS on frozen draws of all the data.

It is quick and exact for a few thousand parameters. Where it does not apply, or its result fails
on fresh draws, it gives a start for stochastic steps instead, and says why.
"""

import math

import torch
from torch import Tensor

from pyro_pac2m.engines.engine import Loop
from pyro_pac2m.objective.objective import Estimate
from pyro_pac2m.points.sites import Kind
from pyro_pac2m.training.batching.parts import Sample
from pyro_pac2m.training.coordinates import Coordinates
from pyro_pac2m.training.curvature import Basis, measured_basis
from pyro_pac2m.training.lbfgs import minimise
from pyro_pac2m.training.optimum.covariance import descend_whitened, from_curvature
from pyro_pac2m.training.optimum.descent import (
    FreshTest,
    Position,
    descend,
    on_fresh_draws,
    polished,
)
from pyro_pac2m.training.optimum.frozen import FrozenDraws, FrozenElbo
from pyro_pac2m.training.optimum.initial_values import shrunk, unread_normals, widened
from pyro_pac2m.training.optimum.plateaus import better_ground, plateau_at
from pyro_pac2m.training.problem import Problem
from pyro_pac2m.training.snapshot import exploring
from pyro_pac2m.training.start import Start

# Each of these limits picks the route, and stochastic steps reach the same optimum beyond it.

#: The most locations, scales and parameters of the model.
MOST_COORDINATES = 20_000
#: The most that are no normal's location or scale. More are a network's, which L-BFGS overfits.
_MOST_POINT_ESTIMATES = 100
#: The most numbers in a guide's further parameters, and the most latents under a full covariance.
_MOST_SHAPES, _MOST_CORRELATED = 2000, 1000
#: The most parts in a pass. The search begins on a few of them.
MOST_PARTS, _FIRST_PARTS = 256, 8
#: The most coordinates whose whole Hessian is measured, at one evaluation for each.
_MOST_MIXED = 200

#: The draws with which a search begins. Without balanced noise, a step's usual number serves.
_FIRST_DRAWS, _PLAIN_DRAWS = 32, 16
#: Draws are added by this factor, as long as one call has no more than so many densities.
_MORE_DRAWS, _MOST_DRAWS, _MOST_DENSITIES = 4, 2048, 300_000
#: A full covariance needs two draws for each latent, and may go up to this many densities.
_MOST_DENSITIES_FOR_COVARIANCE = 20_000_000
#: Fresh draws disagree if a step on them would gain this much, in nats for each coordinate. Up to
#: the second figure, in all, is let pass.
_GAIN_PER_COORDINATE, _GAIN_LET_PASS = 0.02, 0.25
#: Frozen draws have been overfitted if fresh ones are worse by this many nats per point, and by
#: the second figure in all.
_OVERFIT_PER_POINT, _LEAST_OVERFIT = 0.05, 5.0
#: An optimum is exact if no slope on fresh draws puts it further away, in deviations.
_EXACT_SLOPE = 0.15
#: The first guess at a unit. One that is too small costs a pass, where one too large overflows.
_FIRST_UNIT = 0.01


def coordinates_of(problem: Problem) -> Coordinates:
    """All parameters, with the small locations first, since the leading ones get a Hessian."""
    guide = problem.guide_params
    spreads = guide.spreads
    ranks = {p: (p in guide.shapes, p in spreads, p.numel()) for p in problem.params}
    return Coordinates(sorted(ranks, key=ranks.__getitem__))


def find_start(problem: Problem, space: Coordinates) -> Start:
    """The ELBO's optimum if whole passes reach it, and otherwise a start for stochastic steps.

    The parameters end as they were.
    """
    point = space.read()
    given = Start(point, Basis.of(torch.ones_like(point)), float(problem.elbo.kl_weight))
    if problem.why_no_elbo is not None:
        return given._replace(note=f"The model has no ELBO here: {problem.why_no_elbo}.")
    if not space.size:
        return given._replace(note="There is no parameter to train.")
    # Few models can turn invalid unnoticed, so only those pay for a search that validates.
    with exploring(problem.state, validates=False):
        start = _Search(problem, space).run(given)
    with exploring(problem.state):
        if _is_valid(problem, space, start.point):
            return start
        space.write(given.point)
        return _Search(problem, space).run(given)


def _is_valid(problem: Problem, space: Coordinates, point: Tensor) -> bool:
    space.write(point)
    for part in problem.data.kept.of_at_most(MOST_PARTS).parts:
        with part.running() as call:
            if problem.elbo_estimate(call).num_invalid:
                return False
    return True


class _Search:
    """One search. It fits the locations and scales first, and an autoguide's shapes after those."""

    def __init__(self, problem: Problem, space: Coordinates) -> None:
        self._problem, self._guide, self._space = problem, problem.guide_params, space
        # A flow has nothing but shapes. They only get a start for stochastic steps.
        self._free = Coordinates(
            [p for p in space.params if p not in self._guide.shapes] or space.params
        )
        is_small = self._free.size <= MOST_COORDINATES
        self._few_draws = FrozenDraws(problem, _FIRST_DRAWS if is_small else _PLAIN_DRAWS, is_small)
        self._draws = self._few_draws
        self._first_parts = problem.data.kept.of_at_most(_FIRST_PARTS)
        self._all_parts = problem.data.kept.of_at_most(MOST_PARTS)
        self._densities_per_draw = 1
        self._is_in_loop = self._is_mixture = self._has_collapsed = False

    def run(self, given: Start) -> Start:
        """Search from the ``given`` values."""
        free, guide, num_points = self._free, self._guide, self._problem.size.num_points
        rough = FrozenElbo(self._few_draws, self._first_parts, free)
        initial = free.read()
        point = shrunk(rough, initial, guide, num_points)
        if rough(point) is None:  # the first step will say what is wrong
            return given._replace(note="The ELBO is not finite at the start.")
        obstacle = self._look_at_model(point)
        rough.forget()
        units = Basis.of(torch.full_like(point, _FIRST_UNIT))
        basis = measured_basis(rough, point, units, free.is_log)
        no_wider = widened(free, point, basis, guide).minimum(initial)
        far = self._start(free, Position(no_wider.where(free.is_log, point), basis))
        if obstacle is not None:
            return far._replace(note=obstacle)

        self._add_draws(2 * self._noise_size(), self._most_densities())
        position = self._on_all_parts(self._on_first_parts(Position(point, basis), rough))
        if position is None:
            return far._replace(note="Whole passes overfit their frozen draws.")
        position, fresh = self._tested(free, position)
        if self._is_overfitted(fresh):
            return far._replace(note="Whole passes overfit their frozen draws.")
        if not position.has_settled and not self._is_level(free, position):
            return far._replace(note="Whole passes did not settle.")
        start = self._with_shapes(position, fresh)
        if self._has_collapsed:
            rival = far._replace(note="Whole passes switched many latents off.")
            return start._replace(rival=rival, has_collapsed=True)
        if self._is_mixture:
            # Its components start alike. L-BFGS then often drops one, where noise parts them.
            rival = far._replace(note="Whole passes found a poorer optimum of the mixture.")
            return start._replace(rival=rival)
        return start

    def _look_at_model(self, point: Tensor) -> str | None:
        """Note what one run shows of the model. Returns why whole passes do not suit it, if so."""
        free, guide = self._free, self._guide
        free.write(point)
        is_unread = ~free.mask(())
        for part in self._all_parts.parts:
            with self._few_draws.frozen(), part.running() as call:
                estimate = self._few_draws.estimate(call)
            is_unread &= unread_normals(estimate, free, guide)
            if not is_unread.any():
                break
        free.is_held = is_unread if is_unread.any() else None
        self._densities_per_draw = len(estimate.summands.weight) + free.size
        self._is_in_loop = isinstance(estimate.particles.choice.engine, Loop)
        self._is_mixture = any(
            site.is_mixture or site.kind is Kind.ENUMERATED
            for site in estimate.particles.sites
            if not site.in_guide
        )
        return self._obstacle(estimate)

    def _obstacle(self, estimate: Estimate) -> str | None:
        free, guide, particles = self._free, self._guide, estimate.particles
        scores = (site.score_function for site in particles.sites)
        if any(score is not None and score.requires_grad for score in scores):
            return "The guide has latents without rsample."
        if guide.flow_weights:
            # L-BFGS would bend it at will between the frozen draws, and leave it with wild tails.
            return "The guide is a flow."
        encoded = {site.name for site in particles.sites if site.in_guide and site.plates}
        if guide.others - guide.shapes and encoded & particles.description.amortised.keys():
            return "The guide has an encoder."
        num_of_model = int((~free.mask(guide.locations | guide.spreads)).sum())
        num_of_guide = int(free.mask(guide.others).sum())
        if num_of_model > _MOST_POINT_ESTIMATES or num_of_guide > _MOST_SHAPES:
            return "There are many parameters outside the guide's normals."
        return "There are many parameters." if free.size > MOST_COORDINATES else None

    def _on_first_parts(self, position: Position, rough: FrozenElbo) -> Position | None:
        """The optimum of a few parts, or None if the first round shows that it is overfitted."""
        elbo = self._elbo(self._free, self._first_parts)
        has_given_up = False

        def gives_up(position: Position) -> bool:
            nonlocal has_given_up
            if self._draws.num_draws < 2 * self._noise_size():
                has_given_up = self._is_overfitted(on_fresh_draws(elbo, position))
            return has_given_up

        cheap = elbo if self._draws is self._few_draws else rough
        position = descend(elbo, cheap, position, self._num_mixed(), gives_up)
        if has_given_up:
            return None
        plateau = plateau_at(cheap, position.point)
        self._has_collapsed = plateau.has_collapsed
        if (elsewhere := better_ground(cheap, position.point, plateau)) is not None:
            basis = measured_basis(cheap, elsewhere, position.basis, self._free.is_log)
            other = descend(elbo, cheap, Position(elsewhere, basis), self._num_mixed())
            position = min(position, other, key=lambda found: elbo.value(found.point))
        return position

    def _on_all_parts(self, position: Position | None) -> Position | None:
        """The first parts may lack whole groups, so the basis is kept only if it still holds."""
        if position is None or self._first_parts.parts is self._all_parts.parts:
            return position
        free, elbo = self._free, self._elbo(self._free, self._all_parts)
        cheap = FrozenElbo(self._few_draws, self._all_parts, free)
        point = shrunk(cheap, position.point, self._guide, self._problem.size.num_points)
        basis = measured_basis(cheap, point, position.basis, free.is_log)
        if basis.is_like(position.basis):
            point = minimise(elbo, point, position.basis, free.is_log)
            if (found := polished(elbo, Position(point, position.basis))).has_settled:
                return found
        return descend(elbo, cheap, Position(point, basis), self._num_mixed())

    def _tested(self, space: Coordinates, position: Position) -> tuple[Position, FreshTest]:
        """Add draws while fresh ones disagree with the frozen ones, as far as that is cheap."""
        while True:
            fresh = on_fresh_draws(self._elbo(space, self._all_parts), position)
            if self._agrees(fresh, space):
                return position, fresh
            if not self._add_draws(_MORE_DRAWS * self._draws.num_draws, _MOST_DENSITIES):
                return position, fresh
            # What the draws have missed lies in the tails, which the new ones may find too far.
            elbo = self._elbo(space, self._all_parts)
            point = shrunk(elbo, position.point, self._guide, self._problem.size.num_points)
            position = descend(elbo, elbo, position._replace(point=point), self._num_mixed())

    def _with_shapes(self, position: Position, fresh: FreshTest) -> Start:
        """Fit the rest of an autoguide's parameters, if that can be done and holds."""
        guide, space = self._guide, self._space
        is_complete = self._free.size == space.size
        start = self._start(self._free, position)._replace(is_near=True)
        start = self._judged(start, position, fresh, is_complete)
        if is_complete or not self._can_fit_shapes():
            return start
        space.is_held = start.is_held
        elbo = self._elbo(space, self._all_parts)
        before = Position(start.point, start.basis)
        found = before._replace(
            point=min(start.point, from_curvature(space, before, guide), key=elbo.value)
        )
        if guide.shapes == guide.cholesky_factors.keys():
            found = descend_whitened(elbo, found, guide)
            moves = start.basis.restricted(~space.mask(guide.spreads))
            fresh = on_fresh_draws(elbo, found._replace(basis=moves))
        else:
            num_mixed = space.size if space.size <= _MOST_MIXED else self._num_mixed()
            basis = measured_basis(elbo, found.point, found.basis, space.is_log, num_mixed)
            found = descend(elbo, elbo, found._replace(basis=basis), num_mixed)
            fresh = on_fresh_draws(elbo, found)
        gain = elbo.value(start.point) - elbo.value(found.point)
        if not fresh.excess < gain:
            return start
        return self._judged(start._replace(point=found.point), found, fresh, is_complete=True)

    def _judged(
        self, start: Start, position: Position, fresh: FreshTest, is_complete: bool
    ) -> Start:
        """The start, with what is known of it. ``is_complete`` says that no parameter was held."""
        if not self._all_parts.is_whole:
            is_from_sample = self._all_parts is not self._problem.data.kept
            note = "Whole passes found a start on a sample of the batches."
            return start._replace(is_from_sample=is_from_sample, note=note)
        holds = self._agrees(fresh, self._free)
        is_optimum = start.is_optimum or (position.has_settled and holds)
        if not is_optimum:
            return start._replace(note="Whole passes found a start, which fresh draws would move.")
        has_fitted_shapes = is_complete and position.has_settled and holds
        is_exact = has_fitted_shapes and not self._guide.members
        is_exact = is_exact and fresh.steepest < _EXACT_SLOPE and fresh.excess < 1
        note = f"Whole passes on {self._draws.num_draws:,} frozen draws."
        return start._replace(
            is_optimum=True, has_fitted_shapes=has_fitted_shapes, is_exact=is_exact, note=note
        )

    def _start(self, space: Coordinates, position: Position) -> Start:
        """The position in the coordinates of all the parameters."""
        whole, guide = self._space, self._guide
        space.write(position.point)
        point, units = whole.read(), whole.extended(position.basis.units, space, fill=1.0)
        parts = whole.split(units)
        for factor, scale in (guide.cholesky_factors | guide.low_rank_factors).items():
            # The noise of a whole row adds up, and a step of one in an entry is already large.
            parts[factor].copy_(parts[scale][:, None].clamp(max=1) / math.sqrt(len(factor)))
        is_held = None if space.is_held is None else whole.extended(space.is_held, space, False)
        basis = Basis(units, position.basis.matrix.to(units))
        return Start(point, basis, float(self._problem.elbo.kl_weight), is_held)

    def _elbo(self, space: Coordinates, sample: Sample) -> FrozenElbo:
        return FrozenElbo(self._draws, sample, space)

    def _add_draws(self, num_draws: int, most_densities: int) -> bool:
        """Go on with so many draws, if that is more and still cheap."""
        is_cheap = num_draws * self._densities_per_draw <= most_densities and not self._is_in_loop
        if not (is_cheap and self._draws.num_draws < num_draws <= _MOST_DRAWS):
            return False
        self._draws = FrozenDraws(self._problem, num_draws)
        return True

    def _noise_size(self) -> int:
        """With twice as many draws, no frozen noise is left for a normal guide to exploit."""
        ranks = sum(factor.shape[-1] for factor in self._guide.low_rank_factors)
        return ranks + sum(map(Tensor.numel, self._guide.scales))

    def _most_densities(self) -> int:
        has_shapes = bool(self._guide.shapes - self._guide.components)
        return _MOST_DENSITIES_FOR_COVARIANCE if has_shapes else _MOST_DENSITIES

    def _can_fit_shapes(self) -> bool:
        guide = self._guide
        if not guide.shapes or guide.components or self._draws.num_draws < 2 * self._noise_size():
            return False
        if guide.shapes == guide.cholesky_factors.keys():
            return self._noise_size() <= _MOST_CORRELATED
        return sum(map(Tensor.numel, guide.shapes)) <= _MOST_SHAPES

    def _num_mixed(self) -> int:
        """As many whole parameters as the limit allows. A normal's scales are nearly apart."""
        num_mixed = 0
        for param in self._free.params:
            size = Coordinates([param]).size
            if param in self._guide.scales or num_mixed + size > _MOST_MIXED:
                break
            num_mixed += size
        return num_mixed

    def _agrees(self, fresh: FreshTest, space: Coordinates) -> bool:
        return fresh.gain < _GAIN_LET_PASS + _GAIN_PER_COORDINATE * space.size

    def _is_overfitted(self, fresh: FreshTest) -> bool:
        return fresh.excess > self._large_gain()

    def _is_level(self, space: Coordinates, position: Position) -> bool:
        """Whether little is left to gain. A model that detaches a latent misleads a line search."""
        found = self._elbo(space, self._all_parts)(position.point)
        return found is not None and position.basis.gain_left(found[1]) < self._large_gain()

    def _large_gain(self) -> float:
        return max(_LEAST_OVERFIT, _OVERFIT_PER_POINT * self._problem.size.num_points)
