"""A fit, as a list of stages: prepare, optimum, train, keep the means, check.

The optimum is the ELBO's. Training starts there, and its means are the ones that are kept. Where
whole passes cannot find it, training starts from the given values, and stochastic steps find the
optimum afterwards, if there are means to keep. The check judges the parameters as the training has
left them, since the move of the means leaves the loss's own optimum on purpose.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
import torch

from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m.bounds import Bound
from pyro_pac2m.data.advice import advising
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.data.origin import Origin
from pyro_pac2m.losses import PointwiseLoss
from pyro_pac2m.scoring.chance import for_joint_draws
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.training.auto import AutoUpdate
from pyro_pac2m.training.convergence import Verdict
from pyro_pac2m.training.coordinates import Coordinates
from pyro_pac2m.training.loop import CallbackError, Loop, most_auto_steps
from pyro_pac2m.training.means.moving import keep_means, why_no_means
from pyro_pac2m.training.optimum.stochastic_steps import (
    by_stochastic_steps,
    is_as_good,
    near_start,
    without_outliers,
)
from pyro_pac2m.training.optimum.whole_passes import coordinates_of, find_start
from pyro_pac2m.training.problem import Problem, prepare
from pyro_pac2m.training.snapshot import Snapshot, exploring, undone_by_errors
from pyro_pac2m.training.stages import CHECK, MEANS, OPTIMUM, PREPARE, TRAIN, Stages
from pyro_pac2m.training.start import Start
from pyro_pac2m.training.stores import Parameters
from pyro_pac2m.training.updates import Update
from pyro_pac2m.training.validation import Validation
from pyro_pac2m.training.width import check_width

#: The share of the joint draws is found on so many parts of the data.
_PARTS_FOR_SHARING = 8
#: The results of the searches for the ELBO's optimum, by the kind of search and of ELBO.
KnownStarts = dict[Hashable, Start]


@dataclass
class Job:
    """What ``fit`` has been asked to do."""

    model: Function
    guide: Function
    data: Batches
    loss: Any
    #: The number of steps and their optimiser. None means "auto".
    schedule: tuple[int, Update] | None = None
    seed: int | None = None
    keeps_means: bool = True
    validation: Validation | None = None
    callback: Callable[[int, float], Any] | None = None
    #: The starts that other fits have found for this very model, guide, data and initial values.
    known_starts: KnownStarts = field(default_factory=dict)


class Trained(NamedTuple):
    """What a fit leaves behind, beside the parameters' values."""

    history: pd.DataFrame
    verdict: Verdict
    parameters: Parameters
    #: How far the rows of a prediction share their draws, for the guide to remember.
    sharing: Origin


def train(job: Job, stages: Stages) -> Trained:
    """Run the stages. If one raises under "auto", the parameters end as they were."""
    problem = _prepared(job, stages)
    try:
        with undone_by_errors(problem.state if job.schedule is None else ()):
            route = _plain if job.schedule else _auto
            history, verdict = route(job, problem, stages)
            is_widened = isinstance(job.loss, PointwiseLoss) and _has_correction(job.loss)
            sharing = _sharing(job, problem, stages) if is_widened else {}
            return Trained(
                history, verdict, Parameters.of(problem.call, problem.named_params), sharing
            )
    except CallbackError as carrier:
        of_callback = carrier.error
    raise of_callback


def keep_means_of(job: Job, stages: Stages) -> Origin:
    """Keep the means of a guide that has been trained already. Returns the share of its draws."""
    problem = _prepared(job, stages)
    with undone_by_errors(problem.state):
        with stages.running(MEANS) as stage:
            obstacle = why_no_means(problem)
        if obstacle:
            stage.end("skipped", obstacle)
        else:
            space = coordinates_of(problem)
            start = _start(job, problem, space, stages)
            _keep_means(job, problem, space, start, stages, most_auto_steps(problem))
        return _sharing(job, problem, stages)


def _prepared(job: Job, stages: Stages) -> Problem:
    with stages.running(PREPARE) as stage, advising(job.model, job.data):
        is_auto = job.schedule is None
        problem = prepare(
            job.model,
            job.guide,
            job.data,
            job.loss,
            job.seed,
            is_auto=is_auto,
            tick=stages.tick,
        )
        stage.end("done", problem.data.note)
        if job.validation is not None and job.validation.keeps_best:
            job.validation.check_start(problem.call, problem.state)
    return problem


def _plain(job: Job, problem: Problem, stages: Stages) -> tuple[pd.DataFrame, Verdict]:
    """A loop over the given number of steps, with the given optimiser."""
    assert job.schedule is not None
    for name in (OPTIMUM, MEANS):
        stages[name].end("skipped", 'It belongs to num_steps="auto".')
    loop = _trained(job, problem, job.schedule[1], job.schedule[0], stages)
    return _checked(loop, stages, has_open_shapes=False)


def _auto(job: Job, problem: Problem, stages: Stages) -> tuple[pd.DataFrame, Verdict]:
    """Training from the ELBO's optimum until it settles, and then the move of the means."""
    space = coordinates_of(problem)
    start = _start(job, problem, space, stages)
    if start.is_near and problem.objective is not None and problem.objective.is_robust:
        with stages.running(OPTIMUM):
            start = without_outliers(problem, space, start, most_auto_steps(problem), stages)
    is_exact = start.is_exact and problem.loss_is_elbo
    update = AutoUpdate(problem, space, _apart(problem, space, start), is_exact)
    loop = _trained(job, problem, update, most_auto_steps(problem), stages)
    if not (start.is_near or loop.was_stopped or job.validation) and _can_be_refined(problem):
        _refine(problem, space, start, stages)
    has_open_shapes = _has_open_shapes(problem, start)
    history, verdict = _checked(loop, stages, has_open_shapes)

    with stages.running(MEANS) as stage:
        obstacle = _why_not_asked(job, problem) or why_no_means(problem)
    if obstacle:
        stage.end("skipped", obstacle)
    else:
        # A user who has stopped the training would not wait much longer for the ELBO's.
        was_cut_short = loop.was_stopped and not (job.validation and job.validation.has_stalled)
        num_steps = len(history) if was_cut_short else most_auto_steps(problem)
        _keep_means(job, problem, space, start, stages, num_steps)
    if verdict.has_converged and has_open_shapes and stages[OPTIMUM].status == "failed":
        # Only under the ELBO can the width of such a guide be tested.
        reason = "the same steps could not fit this guide under the ELBO. Centre and scale the "
        verdict = Verdict(None, f"{reason}columns, or use AutoMultivariateNormal.")
        stages[CHECK].end("failed", f"Convergence is not known, since {verdict.reason}")
    return history, verdict


def _has_open_shapes(problem: Problem, start: Start) -> bool:
    """Whether the guide's correlations, or a flow's weights, are left to stochastic steps."""
    guide = problem.guide_params
    return bool(guide.shapes - guide.components) and not start.has_fitted_shapes


def _unless_too_wide(problem: Problem, space: Coordinates, start: Start) -> Start:
    """The start, which is no optimum after all if the guide is far wider than the posterior."""
    with exploring(problem.state):
        space.write(start.point)
        verdict = check_width(problem, is_under_elbo=True)
    if verdict.has_converged is False:
        return start._replace(is_optimum=False, note=f"Under the ELBO, {verdict.reason}")
    return start


def _start(job: Job, problem: Problem, space: Coordinates, stages: Stages) -> Start:
    with stages.running(OPTIMUM) as stage:
        note = "Its search was shared with another row. " * (_key(problem) in job.known_starts)
        start = _found_start(job, problem, space, stages)
        if start.is_near and not start.is_exact and _can_be_refined(problem):
            start = _finished(job, problem, space, start, stages)
        if start.is_optimum:
            stage.end("done", note + start.note)
        elif problem.loss_is_elbo:
            stage.end("done", f"The training finds it by stochastic steps. {start.note}")
        else:
            stage.end("skipped", f"It is needed only for the means. {start.note}")
    return start


def _found_start(job: Job, problem: Problem, space: Coordinates, stages: Stages) -> Start:
    """By whole passes. If their optimum may be a poor one, stochastic steps get a try too."""

    def search() -> Start:
        start = find_start(problem, space)
        if start.rival is not None:
            num_steps = most_auto_steps(problem)
            found = by_stochastic_steps(problem, space, start.rival, num_steps, stages)
            if start.has_collapsed:
                if is_as_good(problem, space, found, start):
                    return start.rival
            elif not is_as_good(problem, space, start, found):
                return near_start(problem, space, found)
        return near_start(problem, space, start) if start.is_from_sample else start

    return _once(job, _key(problem), search)


def _finished(job: Job, problem: Problem, space: Coordinates, near: Start, stages: Stages) -> Start:
    """The optimum that stochastic steps reach from the start that whole passes have found."""

    def search() -> Start:
        return by_stochastic_steps(problem, space, near, most_auto_steps(problem), stages)

    return _once(job, ("finished", _key(problem)), search)


def _key(problem: Problem) -> Hashable:
    """What tells one ELBO of a model from another."""
    return float(problem.elbo.kl_weight), problem.elbo.selection


def _once(job: Job, key: Hashable, search: Callable[[], Start]) -> Start:
    """Search, unless another fit has. Its own random stream makes both ways give the same fit."""
    if key not in job.known_starts:
        with Seeded(job.seed):
            job.known_starts[key] = search()
    return job.known_starts[key]


def _can_be_refined(problem: Problem) -> bool:
    """Whether the loss is the ELBO of a guide whose noise our own steps of it can quieten."""
    guide = problem.guide_params
    has_normal_noise = bool(guide.scales or guide.flow_weights)
    return problem.loss_is_elbo and has_normal_noise and problem.why_no_elbo is None


def _refine(problem: Problem, space: Coordinates, start: Start, stages: Stages) -> None:
    """Take the noise of the loss's own draws out of a fit that it has trained from afar."""
    with stages.running(OPTIMUM) as stage:
        start = near_start(problem, space, start._replace(point=space.read()))
        start = by_stochastic_steps(problem, space, start, most_auto_steps(problem), stages)
        if start.is_optimum:
            space.write(start.point)
            stage.end("done", start.note)


def _apart(problem: Problem, space: Coordinates, start: Start) -> Start:
    """The members of an ensemble have all found the same optimum, and must begin apart."""
    members = problem.guide_params.members
    if not (members and start.is_near):
        return start
    noise = start.basis.move(torch.randn_like(start.point))
    return start._replace(point=start.point + space.mask(members) * noise)


def _trained(job: Job, problem: Problem, update: Update, num_steps: int, stages: Stages) -> Loop:
    with stages.running(TRAIN) as stage:
        loop = Loop(problem, update, num_steps, stages, job.seed, job.validation, job.callback)
        loop.run()
        stage.end("done", "It was stopped early." if loop.was_stopped else "")
    return loop


def _checked(loop: Loop, stages: Stages, has_open_shapes: bool) -> tuple[pd.DataFrame, Verdict]:
    """The history and the verdict. The parameters then go to the validation's best, if it has one.

    :param has_open_shapes: Whether the guide's correlations have been left to stochastic steps.
    """
    with stages.running(CHECK) as stage:
        verdict = loop.verdict()
        if verdict.has_converged and has_open_shapes and not loop.was_stopped:
            verdict = check_width(loop.problem, loop.problem.loss_is_elbo)
        if verdict.has_converged is None:
            stage.end("failed", f"Convergence is not known, since {verdict.reason}")
        elif verdict.has_converged:
            stage.end("done", verdict.reason or "No step could gain more.")
        else:
            stage.end("done", f"It has not converged: {verdict.reason}")
    if loop.validation is not None:
        loop.validation.restore_best()
    return loop.history.frame(), verdict


def _why_not_asked(job: Job, problem: Problem) -> str | None:
    """What in the arguments leaves the means as they are, if anything."""
    if not job.keeps_means:
        return "keep_means is False."
    if problem.loss_is_elbo:
        return "The loss is the ELBO, so the means are its own."
    if problem.objective is None:
        return "The loss is neither the ELBO nor one of this package's."
    if job.validation is not None and job.validation.prefers_start:
        return "The validation score prefers the values that the fit was given."
    return None


def _keep_means(
    job: Job, problem: Problem, space: Coordinates, start: Start, stages: Stages, num_steps: int
) -> None:
    """Finish the search for the ELBO's optimum, in at most ``num_steps``, and move the guide."""
    validation = job.validation
    with stages.running(OPTIMUM) as stage:
        if start.kl_weight != problem.elbo.kl_weight:  # a callback has changed it since
            start = _found_start(job, problem, space, stages)
        if not start.is_optimum:
            if start.is_near and validation is None and num_steps == most_auto_steps(problem):
                start = _finished(job, problem, space, start, stages)
            else:
                # In a network, the optimum nearest to the trained guide takes the smallest move.
                start = start if start.is_near else start._replace(point=space.read())
                start = by_stochastic_steps(problem, space, start, num_steps, stages, validation)
            if start.is_optimum and _has_open_shapes(problem, start):
                start = _unless_too_wide(problem, space, start)
            start = start if start.is_near else near_start(problem, space, start)
            stage.end("done" if start.is_optimum else "failed", start.note)
    with stages.running(MEANS) as stage:
        if not start.is_optimum:
            stage.end("failed", f"The ELBO's optimum was not found. {start.note}")
            return
        trained = Snapshot(problem.state)
        stage.end(*keep_means(problem, space, start))
        if validation and stage.status == "done" and not validation.beats_start(problem.call):
            trained.restore()
            stage.end("skipped", "It would make the validation score worse than at the start.")


def _has_correction(loss: PointwiseLoss) -> bool:
    """Whether its bound is another than the ELBO's, and so widens the guide."""
    return type(loss.stepper.objective.bound) is not Bound


def _sharing(job: Job, problem: Problem, stages: Stages) -> Origin:
    """How far the rows of a prediction must share their draws, for their sums to be right."""
    rows, fraction = job.data, 1.0
    if job.data.single is None:
        parts = problem.data.kept.parts[:_PARTS_FOR_SHARING]
        batches = [Batch(part.call.args, part.call.kwargs) for part in parts]
        rows = job.data.like(batches[0]) if len(batches) == 1 else Batches(batches, convert=False)
        fraction = len(parts) / max(len(problem.data.kept.parts), problem.data.steps_per_epoch)
    with stages.running(MEANS):
        return for_joint_draws(job.model, job.guide, rows, fraction, problem.elbo.selection)
