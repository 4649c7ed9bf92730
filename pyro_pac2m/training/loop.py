"""The steps of one fit, and their history."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from pyro import poutine
from pyro.infer import ELBO, Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO
from torch import Tensor

from pyro_pac2m._runtime.autograd import has_hooks
from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.invalid import without_validation
from pyro_pac2m._runtime.sandbox import Quiet, sandbox
from pyro_pac2m.bounds import Bound
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.engines.runner import Runners
from pyro_pac2m.losses import PointwiseLoss
from pyro_pac2m.objective.step import Estimate, Objective, Step
from pyro_pac2m.points.minibatch import SeededBatches
from pyro_pac2m.points.program import Call, Program, params_in
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.training.auto import AutoUpdate
from pyro_pac2m.training.convergence import (
    REPLICATES,
    Drift,
    could_gain,
    has_settled,
    is_divergence,
)
from pyro_pac2m.training.coordinates import Coordinates, Snapshot
from pyro_pac2m.training.elbo import INVALID, BatchScale, batch_scale, prior_scale
from pyro_pac2m.training.means import keep_means
from pyro_pac2m.training.start import Optimum, find_start
from pyro_pac2m.training.stores import buffers_of
from pyro_pac2m.training.updates import Adam, Update
from pyro_pac2m.training.validation import Validation

#: The most steps of "auto".
MAX_STEPS = 20_000
#: The number of checkpoints, and under "auto" the steps between two.
_CHECKPOINTS = 50
_ELBOS = (Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO)


class Trained(NamedTuple):
    """What a training run leaves behind, beside the parameters' values."""

    history: pd.DataFrame
    seconds: float
    #: Why the fit has not converged, and the cure. None if it has.
    shortcoming: str | None
    kept_means: bool
    #: The last call, and by name the tensors that any call has trained.
    call: Call
    params: dict[str, Tensor]


@dataclass
class Training:
    """Takes the steps on batches of ``data``, and keeps their history."""

    model: Function
    guide: Function
    data: Batches
    loss: Any
    #: The number of steps and their optimiser. None means "auto".
    schedule: tuple[int, Update] | None
    bar: Any
    keeps_means: bool = True
    validation: Validation | None = None
    callback: Callable[[int, float], Any] | None = None
    #: With a seed, a plate's minibatch depends on it and the step alone, whatever the loss.
    seed: int | None = None

    def __post_init__(self) -> None:
        self.num_steps, self.update = self.schedule or (MAX_STEPS, AutoUpdate())
        self._auto = self.update if isinstance(self.update, AutoUpdate) else None
        steps = np.linspace(0, self.num_steps - 1, _CHECKPOINTS).round().astype(int).tolist()
        regular = range(_CHECKPOINTS - 1, self.num_steps, _CHECKPOINTS)
        self._checkpoints = {0, *(regular if self._auto else steps)}
        self._losses: list[float] = []
        self._checks: dict[int, dict[str, float]] = {}
        self._params: dict[str, Tensor] = {}
        self._calls: deque[Call] = deque(maxlen=REPLICATES)
        self._scale: BatchScale | None = None
        self._optimum: Optimum | None = None
        self._given: list[Snapshot] = []
        self._runners, self._drift, self._seconds = Runners(), Drift(), 0.0
        self._is_finished = False

    def run(self, batches: Iterable[Batch]) -> Trained:
        """Train, and end with the best parameters if that was asked for, even after Ctrl-C."""
        try:
            with Restoring():
                self._advance(batches)
        except KeyboardInterrupt:
            if self.validation is not None:
                self.validation.restore_best()
            raise
        history = pd.DataFrame({"loss": self._losses}).rename_axis("step")
        history = history.join(pd.DataFrame.from_dict(self._checks, "index"))
        shortcoming = self._shortcoming(history["log_predictive"])
        if self.validation is not None:
            self.validation.restore_best()
        began, kept_means = time.perf_counter(), self._keep_means()
        seconds = self._seconds + time.perf_counter() - began
        return Trained(history, seconds, shortcoming, kept_means, self._call, self._params)

    def _advance(self, batches: Iterable[Batch]) -> None:
        for step, batch in enumerate(batches):
            self._call = Call(self.model, self.guide, *batch)
            try:
                stops = self._take_step(step)
            except Exception:
                for snapshot in self._given:
                    snapshot.restore()
                raise
            if self.callback is not None:
                stops |= _is_true(self.callback(step, self._losses[-1]))
            if stops:
                return

    def _take_step(self, step: int) -> bool:
        """True if it was the last."""
        began = time.perf_counter()
        if not step:
            self._begin(self._call)
        self._calls.append(self._scaled(self._call))
        self._losses.append(self._guarded_step(step, self._calls[-1]))
        self._seconds += time.perf_counter() - began
        self.bar.update()
        stops = step + 1 == self.num_steps
        if (auto := self._auto) and auto.has_settled:
            ways = [auto.basis.newton_step(auto.gradient), auto.mean - auto.earlier_mean]
            self._is_finished = not self._could_gain(auto.space, auto.mean, ways)
            stops |= self._is_finished or not auto.resume()
        return (self._check(step) or stops) if stops or step in self._checkpoints else False

    def _scaled(self, call: Call) -> Call:
        return self._scale.around(call) if self._scale else call

    def _begin(self, call: Call) -> None:
        self._first, num_batches = call, self.data.num_batches or 1
        keeps_best = self.validation is not None and self.validation.keeps_best
        params: list[Tensor] = []
        if self._auto:
            self._given.append(Snapshot(buffers_of(call)))
            params = list(dict.fromkeys(_initialised(call, self.loss)))
            self._given.append(Snapshot(params))
        elif num_batches > 1 or keeps_best:
            with suppress(Exception):  # the first step will say what is wrong
                params = _initialised(call, None)
        estimate = self._weigh_batches(call, num_batches) if self._auto or num_batches > 1 else None
        if self.validation is not None and keeps_best:
            self.validation.check_start(call, params)
        if self._auto:
            self.bar.set_postfix_str("finding a start", refresh=False)
            objective = self._objective or Objective(Bound())
            start = find_start(call, params, self.data, self._scale, objective, self.bar.update)
            weight = (
                float(estimate.summands.weight.sum()) / prior_scale(estimate) if estimate else 0
            )
            self._auto.begin(start, weight, is_optimum=start.is_exact and self._is_elbo)
            self._optimum = start.optimum

    def _weigh_batches(self, call: Call, num_batches: int) -> Estimate | None:
        """Make each batch stand for all, and give the estimate on the first."""
        with without_validation():  # before the start is found, numbers may overflow
            estimate = self._estimate(call)
            if estimate and num_batches > 1 and (scale := batch_scale(estimate, num_batches)):
                self._scale, self._first = scale, scale.around(call)
                return self._estimate(self._first)
        return estimate

    @property
    def _objective(self) -> Objective | None:
        """None for a loss of which nothing is known."""
        if isinstance(self.loss, PointwiseLoss):
            return self.loss.stepper.objective
        return Objective(Bound()) if type(self.loss) in _ELBOS else None

    @property
    def _is_elbo(self) -> bool:
        return bool((known := self._objective) and known.is_elbo and known.kl_weight > 0)

    def _step_for(self, call: Call) -> Step:
        """The loss's own step, or for Pyro's losses the ELBO's on the fast engine."""
        if isinstance(self.loss, PointwiseLoss):
            return self.loss.stepper.step_for(call)
        return self._elbo_step(call)

    def _elbo_step(self, call: Call) -> Step:
        selection = (self._objective or Objective(Bound())).selection
        settings = Settings(16, reports_loop=False, selection=selection)
        return Step(Objective(Bound(), selection=selection), self._runners.get(call, settings).run)

    def _estimate(self, call: Call) -> Estimate | None:
        """The ELBO's, on fixed draws. Another loss may train a model that has none."""
        with suppress(*INVALID, TypeError), sandbox(call, 0), torch.no_grad():
            return self._elbo_step(call)(call)
        return None

    def _check(self, step: int) -> bool:
        """Measure the fit on its first batch. True if it is time to stop."""
        params, found = dict.fromkeys(self._params.values()), {"log_predictive": math.nan}
        if estimate := self._estimate(self._first):
            summands = estimate.summands
            found["log_predictive"] = float(summands.terms().log_predictive / summands.weight.sum())
        if self.validation is not None:
            found["validation"] = self.validation.check(self._call, params)
        self._checks[step] = found
        self._drift.note(0.0 if self._auto else (step + 1) / self.num_steps, params)
        mean_loss = np.mean(self._losses[-max(1, self.num_steps // _CHECKPOINTS) :])
        score = found.get("validation", found["log_predictive"])
        self.update.watch(-float(mean_loss) if math.isnan(score) else score)
        self.bar.set_postfix({name: f"{value:.3f}" for name, value in found.items()}, refresh=False)
        return self.validation is not None and self.validation.has_stalled

    def _could_gain(self, space: Coordinates, point: Tensor, ways: list[Tensor]) -> bool:
        if not (space.params and self._objective):
            return False
        return could_gain(self._step_for(self._calls[-1]), self._calls, space, point, ways)

    def _shortcoming(self, log_predictive: pd.Series) -> str | None:
        if self.validation is not None and not self.validation.is_finite:
            return (
                "its validation score is not finite, so some row of validation is impossible "
                "under the model. evaluate(...).pointwise shows which."
            )
        if self._is_finished or (self.validation is not None and self.validation.has_stalled):
            return None
        reason = f"it could still gain after {len(log_predictive):,} steps."
        if self._auto:
            return f"{reason} Call fit again, to go on from here."
        space = Coordinates(param for param in self._params.values() if param.requires_grad)
        early, late = self._drift.means(space)
        if has_settled(log_predictive) and not self._could_gain(space, late, [late - early]):
            return None
        return f'{reason} Try num_steps="auto", which needs no learning rate and stops by itself.'

    def _keep_means(self) -> bool:
        optimum, objective = self._optimum, self._objective
        if not (self.keeps_means and optimum and objective) or self._is_elbo:
            return False
        # Robustness is asked to move the mean, and another kl_weight has another optimum.
        if objective.is_robust or objective.kl_weight != optimum.kl_weight:
            return False
        if self.validation is not None and self.validation.prefers_start:
            return False
        self.bar.set_postfix_str("keeping the means", refresh=False)
        kept = keep_means(
            optimum, self._step_for(self._calls[-1]), self._calls[-1], self.bar.update
        )
        if kept and self.validation is not None and not self.validation.beats_start(self._call):
            self.validation.restore_best()
            return False
        return kept

    def _guarded_step(self, step: int, call: Call) -> float:
        while True:
            try:
                with nullcontext() if self.seed is None else SeededBatches(self.seed, step):
                    return self._step(call)
            except Exception as error:
                if self._auto and is_divergence(error) and self._auto.recover():
                    continue
                if isinstance(error, FloatingPointError):
                    raise FloatingPointError(f"At step {step}, {error}") from None
                raise

    def _step(self, call: Call) -> float:
        """As ``SVI.step``, but a NaN loss or a bad gradient raises before the parameters change."""
        loss, update = self.loss, self.update
        if _is_compiled(loss) and (known := loss.stepper.compiled(call)):
            value, params = known.value, list(known.params.values())
            self._params.update(known.params)
            if isinstance(update, Adam | AutoUpdate) and not any(map(has_hooks, params)):
                update.apply(params, known.gradients[: len(params)])
                torch.clear_autocast_cache()  # or autocast would go on using the old values
                return value
            known.backward(loss.retain_graph)
        else:
            with poutine.trace(param_only=True) as captured:
                value = _loss_and_grads(loss, call)
            self._params.update(used := params_in(captured.trace))
            params = list(dict.fromkeys(used.values()))
        try:
            if math.isnan(value):
                raise FloatingPointError(f"the loss is NaN. {self._cure}.")
            self._check_gradients(params)
            if self.validation is not None:  # bad validation data must leave the parameters alone
                self.validation.stream(self._call)
            update(params)
            torch.clear_autocast_cache()
        finally:
            for param in params:
                param.grad = None
        return value

    @property
    def _cure(self) -> str:
        if self._auto:
            return "Try the guide's init_loc_fn=init_to_feasible, or other starting values"
        return 'Try num_steps="auto" or a smaller learning rate'

    def _check_gradients(self, params: list[Tensor]) -> None:
        zeros = {p: (p.grad * 0).sum() for p in params if p.grad is not None}  # NaN if not finite
        if sum(zeros.values()) != 0:
            name = next(name for name, p in self._params.items() if zeros.get(p, 0) != 0)
            raise FloatingPointError(
                f"the gradient of '{name}' is not finite. {self._cure}, or look for a root or a "
                "logarithm of zero in the model."
            )


def _initialised(call: Call, loss: Any) -> list[Tensor]:
    """The trainable parameters, after one run, whose numbers may well overflow."""
    with poutine.trace(param_only=True) as traced, Quiet(), without_validation():
        if loss is None or isinstance(loss, PointwiseLoss):  # without choosing an engine on those
            nesting = getattr(loss, "max_plate_nesting", math.inf)
            Program(declared_nesting=nesting).run_until_known(call)
        else:
            getattr(loss, "loss", loss)(call.model, call.guide, *call.args, **call.kwargs)
    return [param for param in params_in(traced.trace).values() if param.requires_grad]


def _is_compiled(loss: Any) -> bool:
    """A subclass with its own ``loss_and_grads`` must be called, and then compiles by itself."""
    is_ours = getattr(type(loss), "loss_and_grads", None) is PointwiseLoss.loss_and_grads
    return is_ours and loss.compile


def _is_true(answer: Any) -> bool:
    """A count, such as ``file.write`` returns, is no request to stop."""
    return (answer.item() if isinstance(answer, np.generic | Tensor) else answer) is True


def _loss_and_grads(loss: Any, call: Call) -> float:
    model, guide, args, kwargs = call
    if _is_compiled(loss):  # its graph has declined this step
        value: Any = loss.stepper.eager(call, backward=True, retain_graph=loss.retain_graph)[1]
    elif isinstance(loss, ELBO):
        value = loss.loss_and_grads(model, guide, *args, **kwargs)  # type: ignore[attr-defined]
    else:
        value = loss(model, guide, *args, **kwargs)
        value.backward()
    value = value[0] if isinstance(value, tuple) else value
    return value.item() if isinstance(value, Tensor) else float(value)
