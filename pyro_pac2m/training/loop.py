"""The training stage: takes the steps, and says when to stop."""

import math
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m.points.minibatch import SeededBatches
from pyro_pac2m.training.auto import AutoUpdate
from pyro_pac2m.training.batching.parts import Part, Sample
from pyro_pac2m.training.convergence import Drift, Verdict, check_slopes, has_settled
from pyro_pac2m.training.coordinates import Coordinates
from pyro_pac2m.training.gradients import NotFinite, take_step
from pyro_pac2m.training.history import History
from pyro_pac2m.training.problem import Problem
from pyro_pac2m.training.stages import CHECK, Stages
from pyro_pac2m.training.updates import Update
from pyro_pac2m.training.validation import Validation

#: "auto" gives up after so many steps, or after so many epochs if that is longer.
MAX_STEPS, _MAX_EPOCHS = 20_000, 100
#: The number of checkpoints in a plain loop, and under "auto" the steps between two.
_CHECKPOINTS = 50
#: A checkpoint runs one batch for so many steps since the last one. The check at the end runs each
#: of its batches about ten times, and takes one for the second number of steps.
_STEPS_PER_CHECKPOINT_PART, _STEPS_PER_FINAL_PART = 4, 10
#: The fewest batches for a checkpoint, and for the check at the end.
_LEAST_CHECKPOINT_PARTS, _LEAST_FINAL_PARTS = 8, 64


class CallbackError(BaseException):
    """Carries an error of the user's callback past the code that would undo the training."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def most_auto_steps(problem: Problem) -> int:
    """The number of steps at which "auto" gives up."""
    return max(MAX_STEPS, _MAX_EPOCHS * problem.data.steps_per_epoch)


@dataclass
class Loop:
    """Takes up to ``num_steps`` steps of the problem's loss."""

    problem: Problem
    update: Update
    num_steps: int
    stages: Stages
    #: With a seed, a plate's minibatch depends on it and the step alone, whatever the loss.
    seed: int | None = None
    validation: Validation | None = None
    callback: Callable[[int, float], Any] | None = None
    scores_training_data: bool = True
    #: Whether the callback or the validation's patience has ended the training.
    was_stopped: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self._auto = self.update if isinstance(self.update, AutoUpdate) else None
        if self._auto:
            self._interval = _CHECKPOINTS
            self._checkpoints = {0, *range(_CHECKPOINTS - 1, self.num_steps, _CHECKPOINTS)}
        else:
            self._interval = max(1, self.num_steps // _CHECKPOINTS)
            spaced = np.linspace(0, self.num_steps - 1, _CHECKPOINTS).round().astype(int)
            self._checkpoints = set(spaced.tolist())
        most_parts = max(_LEAST_CHECKPOINT_PARTS, self._interval // _STEPS_PER_CHECKPOINT_PART)
        self.history = History(self.problem, most_parts)
        self._drift = Drift()
        #: The loss's count of pushed steps when the training began.
        self._num_pushed_steps = self.problem.num_pushed_steps
        #: That of the check at which "auto" ended, if it has ended at one.
        self._verdict: Verdict | None = None

    def run(self) -> None:
        """Train. After Ctrl-C the parameters are the best that validation has kept, if any."""
        try:
            with Restoring(), closing(self.problem.data.for_steps()) as parts:
                for step, part in enumerate(islice(parts, self.num_steps)):
                    if not self._goes_on_after(step, part):
                        break
        except KeyboardInterrupt:
            if self.validation is not None:
                self.validation.restore_best()
            raise

    def verdict(self) -> Verdict:
        """Whether the training has converged, judged where it has left the parameters."""
        if self.scores_training_data:
            self.history.score_last_on(self._final_sample())
        if self.validation is not None and not self.validation.is_finite:
            return Verdict(
                False,
                "its validation score is not finite, so some row of validation is impossible "
                "under the model. evaluate(...).pointwise shows which.",
            )
        if self.validation is not None and self.validation.has_stalled:
            return Verdict(True, "The validation score had stopped rising.")
        verdict = self._verdict or Verdict(False)
        if not self._auto and has_settled(self.history.curve):
            space = Coordinates(self.problem.params)
            early, late = self._drift.means(space)
            verdict = check_slopes(self.problem, self._final_sample(), space, late, [late - early])
        if verdict.has_converged is not False:
            return verdict
        has_come_to_rest = self._verdict or (not self._auto and has_settled(self.history.curve))
        if has_come_to_rest and self.problem.num_pushed_steps > self._num_pushed_steps:
            # The rare pushes balance the slope, but the check's few draws have met none.
            return Verdict(
                None,
                "it has come to rest at the edge of the values at which the model is valid, where "
                "no slope can tell. A link such as exp or softplus has no edge, and often predicts "
                "better.",
            )
        cure = 'Try num_steps="auto", which needs no learning rate and stops by itself.'
        cure = "Call fit again, to go on from here." if self._auto else cure
        return Verdict(
            False, f"it could still gain after {len(self.history.losses):,} steps. {cure}"
        )

    def _goes_on_after(self, step: int, part: Part) -> bool:
        if step == 0 and self.validation is not None:
            self.validation.open(self.problem.call)  # bad data must leave the parameters alone
        loss = self._step(step, part)
        self.history.losses.append(loss)
        self.problem.tick()
        has_finished = step + 1 == self.num_steps or self._has_auto_finished()
        if has_finished or step in self._checkpoints:
            self._checkpoint(step)
        self.was_stopped = self.validation is not None and self.validation.has_stalled
        if self.callback is not None and self._callback_stops(step, loss):
            self.was_stopped = True
            if not (has_finished or step in self._checkpoints):
                self._checkpoint(step)
        return not (has_finished or self.was_stopped)

    def _step(self, step: int, part: Part) -> float:
        """Under "auto", a step that finds the model invalid is taken again at a lower rate."""
        while True:
            rows = nullcontext() if self.seed is None else SeededBatches(self.seed, step)
            try:
                with part.advising(), rows:
                    return self._step_with_cure(step, part)
            except Exception as error:
                if not (self._auto and is_invalid_here(error) and self._auto.recover()):
                    raise

    def _step_with_cure(self, step: int, part: Part) -> float:
        problem = self.problem
        try:
            return take_step(problem.loss, part.call, self.update, problem.named_params, part.share)
        except NotFinite as error:
            raise FloatingPointError(f"At step {step}, {error}. {self._cure()}") from None

    def _cure(self) -> str:
        if not self._auto:
            return 'Try num_steps="auto" or a smaller learning rate.'
        if self.problem.guide_params.started_at_random:
            return "Try the guide's init_loc_fn=init_to_feasible, or other starting values."
        return "Centre and scale the columns, or give the parameters other starting values."

    def _has_auto_finished(self) -> bool:
        """Once "auto" has settled, it ends unless the check finds more to gain and it may go on."""
        auto = self._auto
        if auto is None or not auto.has_settled:
            return False
        directions = [auto.basis.newton_step(auto.gradient), auto.mean - auto.earlier_mean]
        with self.stages.running(CHECK):
            sample = self._final_sample()
            verdict = check_slopes(self.problem, sample, auto.space, auto.mean, directions)
        if verdict.has_converged is False and auto.resume():
            return False
        self._verdict = verdict
        return True

    def _checkpoint(self, step: int) -> None:
        problem = self.problem
        if not self.scores_training_data:
            if self.validation is not None:
                self.validation.check(problem.call, problem.state)
            return
        with self.stages.running(CHECK):
            held_out = None
            if self.validation is not None:
                held_out = self.validation.check(problem.call, problem.state)
            scores = self.history.add_checkpoint(held_out)
        if not self._auto:
            self._drift.note((step + 1) / self.num_steps, problem.params)
        score = scores.get("validation", scores["log_predictive"])
        if math.isnan(score):
            score = -float(np.mean(self.history.losses[-self._interval :]))
        self.update.watch(score)
        self.stages.show(scores)

    def _final_sample(self) -> Sample:
        """All the batches, unless the training has hardly been through them."""
        count = len(self.history.losses) // (1 if self._auto else _STEPS_PER_FINAL_PART)
        return self.problem.data.kept.of_at_most(max(_LEAST_FINAL_PARTS, count))

    def _callback_stops(self, step: int, loss: float) -> bool:
        assert self.callback is not None
        try:
            answer = self.callback(step, loss)
        except Exception as error:
            raise CallbackError(error) from None
        # A count, such as file.write returns, is no request to stop.
        return (answer.item() if isinstance(answer, np.generic | Tensor) else answer) is True
