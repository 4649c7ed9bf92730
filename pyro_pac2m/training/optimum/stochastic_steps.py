"""The route of stochastic steps to the ELBO's optimum, which serves any model and any data."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m._runtime.messages import first_line
from pyro_pac2m._runtime.sandbox import Quiet
from pyro_pac2m.engines.runner import RunnerCache
from pyro_pac2m.engines.sifting import OnInvalid
from pyro_pac2m.objective.objective import Objective
from pyro_pac2m.points.call import Call
from pyro_pac2m.scoring.sobol_noise import SobolNoise
from pyro_pac2m.training.auto import AutoUpdate
from pyro_pac2m.training.convergence import Verdict
from pyro_pac2m.training.coordinates import Coordinates
from pyro_pac2m.training.curvature import Basis, measured_basis
from pyro_pac2m.training.lbfgs import minimise
from pyro_pac2m.training.loop import Loop
from pyro_pac2m.training.optimum.frozen import FrozenDraws, FrozenElbo
from pyro_pac2m.training.problem import Problem
from pyro_pac2m.training.snapshot import Snapshot, exploring
from pyro_pac2m.training.stages import Stages
from pyro_pac2m.training.start import Start
from pyro_pac2m.training.validation import Validation

#: The draws of a step, as many as the losses have by default.
_NUM_DRAWS = 16
#: Two optima are compared on so many sets of those, and are alike within so many nats per point.
_JUDGING_SETS, _AS_GOOD = 16, 0.01


def by_stochastic_steps(
    problem: Problem,
    space: Coordinates,
    start: Start,
    num_steps: int,
    stages: Stages,
    validation: Validation | None = None,
) -> Start:
    """Train under the ELBO from ``start``, in at most so many steps, until it settles.

    The parameters end as they were. With ``validation``, the result is the best checkpoint.
    """
    try:
        point, verdict = _settled(
            problem, problem.elbo, space, start, num_steps, stages, validation
        )
        start = start._replace(point=point)
        data = problem.data.kept
        if validation is None and start.is_near and data.is_whole and len(data.parts) > 1:
            start = start._replace(point=_without_batch_noise(problem, space, start))
    except Exception as error:
        if not is_invalid_here(error):
            raise
        # These steps were ours and not the user's loss's, so their failure only ends the search.
        return start._replace(note=f"Stochastic steps under the ELBO failed: {first_line(error)}.")
    if not verdict.has_converged:
        return start._replace(note=f"Under the ELBO, {verdict.reason.split('. ')[0].rstrip('.')}.")
    return start._replace(is_optimum=True, is_exact=True, note=f"Stochastic steps. {start.note}")


def without_outliers(
    problem: Problem, space: Coordinates, start: Start, num_steps: int, stages: Stages
) -> Start:
    """From the ELBO's optimum, the point that the ELBO reaches under the loss's ``robustness``.

    At the optimum a learned noise is wide enough to cover the outliers. Our losses would widen the
    guide until those seem likely, and then never discount them. The parameters end as they were.
    """
    assert problem.objective is not None
    robust = replace(problem.elbo, robustness=problem.objective.robustness, is_robust=True)
    try:
        point, _ = _settled(problem, robust, space, start, num_steps, stages)
    except Exception as error:
        if not is_invalid_here(error):
            raise
        return start  # these steps were ours, and the user's loss may well train from there
    return start._replace(point=point, is_optimum=False, is_exact=False)


def _settled(
    problem: Problem,
    elbo: Objective,
    space: Coordinates,
    start: Start,
    num_steps: int,
    stages: Stages,
    validation: Validation | None = None,
) -> tuple[Tensor, Verdict]:
    """The point at which steps under ``elbo`` end, and whether they have converged there."""
    under_elbo = replace(problem, loss=_QuietElbo(problem, elbo))
    validation = validation and validation.afresh()
    before = Snapshot(problem.state)
    try:
        with Quiet():
            update = AutoUpdate(problem, space, start, is_exact=False)
            loop = Loop(
                under_elbo,
                update,
                num_steps,
                stages,
                validation=validation,
                scores_training_data=False,
            )
            loop.run()
            verdict = loop.verdict()
        if validation is not None:
            validation.restore_best()
        return space.read(), verdict
    finally:
        before.restore()


def is_as_good(problem: Problem, space: Coordinates, start: Start, other: Start) -> bool:
    """Whether the ELBO at the start is about as good as at the other, or better, on fresh draws."""
    with exploring(problem.state):
        draws = FrozenDraws(problem, _NUM_DRAWS, is_balanced=False)
        elbo, excess = FrozenElbo(draws, problem.data.kept, space), 0.0
        for seed in range(_JUDGING_SETS):
            draws.reseed(seed)
            elbo.forget()
            excess += (elbo.value(start.point) - elbo.value(other.point)) / _JUDGING_SETS
    return excess < _AS_GOOD * problem.size.num_points


def near_start(problem: Problem, space: Coordinates, start: Start) -> Start:
    """The start with the basis that holds at its point, on all the data that are kept.

    A sample of the batches may lack whole groups, and the basis of a far start has gone stale.
    """
    with exploring(problem.state):
        draws = FrozenDraws(problem, _NUM_DRAWS, is_balanced=False)
        elbo = FrozenElbo(draws, problem.data.kept, space)
        basis = measured_basis(elbo, start.point, Basis.of(start.basis.units), space.is_log)
    holds = start.is_near and basis.is_like(start.basis)
    return start._replace(basis=start.basis if holds else basis, is_near=True)


def _without_batch_noise(problem: Problem, space: Coordinates, start: Start) -> Tensor:
    """The point after whole passes have moved its locations, if fresh draws find that better.

    A group that one batch holds gets one step in an epoch, and may still lag when the rate falls.
    """
    with exploring(problem.state):
        elbo = FrozenElbo(FrozenDraws(problem, _NUM_DRAWS), problem.data.kept, space)
        basis = start.basis.restricted(~space.mask(problem.guide_params.spreads))
        moved = minimise(elbo, start.point, basis, space.is_log)
        elbo.draws.reseed(1)
        elbo.forget()
        return min(start.point, moved, key=elbo.value)


class _QuietElbo:
    """The ELBO as a loss, on new draws in each step that have little noise and no bias."""

    def __init__(self, problem: Problem, elbo: Objective) -> None:
        self._elbo = elbo
        self._settings = replace(problem.settings(_NUM_DRAWS), on_invalid=OnInvalid.PUSH_BACK)
        self._noise, self._runners = _PairedNoise([_NUM_DRAWS], 0), RunnerCache()
        self._guide: tuple[Any, Any] = None, None
        self.retain_graph = getattr(problem.loss, "retain_graph", None)

    def __call__(self, model: Any, guide: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        if guide is not self._guide[0]:
            self._guide = guide, self._noise(guide)
        self._noise.renew()
        call = Call(model, self._guide[1], args, kwargs)
        return self._elbo.estimate(self._runners.get(call, self._settings).run(call)).loss


class _PairedNoise(SobolNoise):
    """Normal noise in opposite pairs, with one draw in each of as many equally likely strata.

    A scale's gradient is the location's times the noise. On one batch that product is large, and
    only opposite draws cancel it. The strata steady the rest, which is the noise's square.
    """

    def renew(self) -> None:
        """Give every site new noise."""
        self._blocks.clear()

    def _next_columns(self, width: int) -> Tensor:
        shape = self._sizes[0] // 2, width
        strata, within, sides = torch.rand(3, *shape, dtype=torch.double, device="cpu")
        # Below one half, and above zero, where the quantile would be infinite.
        levels = (strata.argsort(0) + 1 - within) / self._sizes[0]
        half = torch.special.ndtri(levels).where(sides < 0.5, -torch.special.ndtri(levels))
        return torch.cat([half, -half])
