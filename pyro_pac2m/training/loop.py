"""The steps of one fit, and their history."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from pyro import poutine
from pyro.infer import ELBO
from torch import Tensor

from pyro_pac2m._runtime.autograd import has_hooks
from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.messages import warn
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.losses import PointwiseLoss
from pyro_pac2m.points.minibatch import SeededBatches
from pyro_pac2m.points.program import Call, params_in
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.training.auto import WINDOW, AutoUpdate
from pyro_pac2m.training.convergence import (
    MAX_SHORTFALL,
    Progress,
    has_collapsed,
    has_settled,
    is_divergence,
)
from pyro_pac2m.training.coordinates import GuideParts
from pyro_pac2m.training.start import find_start, initialised
from pyro_pac2m.training.updates import Adam, Update
from pyro_pac2m.training.validation import Validation

_CHECKPOINTS = 50


class Trained(NamedTuple):
    """What a training run leaves behind, beside the parameters' values."""

    history: pd.DataFrame
    seconds: float
    #: Why the fit has not converged, and the cure. None if it has.
    shortcoming: str | None
    #: The last call, and by name the tensors that any call has trained.
    call: Call
    params: dict[str, Tensor]


@dataclass
class Training:
    """Takes up to ``num_steps`` steps on batches of ``data``, and keeps their history."""

    model: Function
    guide: Function
    data: Batches
    loss: Any
    update: Update
    num_steps: int
    selection: Selection
    bar: Any
    validation: Validation | None = None
    callback: Callable[[int, float], Any] | None = None
    #: With a seed, a plate's minibatch depends on it and the step alone, whatever the loss.
    seed: int | None = None

    def __post_init__(self) -> None:
        self._losses: list[float] = []
        self._checks: dict[int, dict[str, float]] = {}
        self._rates: list[float] = []
        self._auto = self.update if isinstance(self.update, AutoUpdate) else None
        steps = np.linspace(0, self.num_steps - 1, _CHECKPOINTS).round().astype(int).tolist()
        self._checkpoints = {
            0,
            *(range(WINDOW - 1, self.num_steps, WINDOW) if self._auto else steps),
        }
        self._params: dict[str, Tensor] = {}
        self._first_values: dict[Tensor, Tensor] = {}
        self._progress: Progress | None = None
        self._seconds = 0.0

    def run(self, batches: Iterable[Batch]) -> Trained:
        """Train, and end with the best parameters if that was asked for, even after Ctrl-C."""
        try:
            with Restoring():
                self._advance(batches)
        except KeyboardInterrupt:
            if self.validation is not None:
                self.validation.restore_best()
            raise
        return self._finish()

    def _advance(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            step, call = len(self._losses), Call(self.model, self.guide, *batch)
            self._call, start = call, time.perf_counter()
            if self._auto and not step:
                self._begin(self._auto, call)
            self._losses.append(self._guarded_step(step, call))
            self._seconds += time.perf_counter() - start
            self.bar.update()
            stops = bool(self._auto and self._auto.has_settled) or step + 1 == self.num_steps
            if stops or step in self._checkpoints:
                stops |= self._check(step, call)
            if self.callback is not None:
                stops |= _is_true(self.callback(step, self._losses[-1]))
            if stops:
                return

    def _finish(self) -> Trained:
        history = pd.DataFrame({"loss": self._losses}).rename_axis("step")
        history = history.join(pd.DataFrame.from_dict(self._checks, "index"))
        reason = self._why_unfinished(history["log_predictive"])
        if self.validation is not None:
            self.validation.restore_best()
        cure = (
            'Call fit again with num_steps="auto", to go on from here.'
            if self._auto
            else 'Try num_steps="auto", which needs no learning rate and stops by itself.'
        )
        shortcoming = reason and f"{reason}. {cure}"
        return Trained(history, self._seconds, shortcoming, self._call, self._params)

    def _why_unfinished(self, log_predictive: pd.Series) -> str | None:
        assert self._progress is not None
        first = self._first_values.items()
        if self.validation is not None and not self.validation.is_finite:
            return (
                "its validation score is not finite, so some row of validation is impossible "
                "under the model (evaluate(...).pointwise shows which)"
            )
        if len(log_predictive) > 1 and first and all(torch.equal(*pair) for pair in first):
            return None if self._auto else "its parameters never moved"
        if has_collapsed(self._rates):
            return f"its learning rate collapsed to {self._rates[-1]:.1g}"
        if self.validation is not None and self.validation.has_stalled:
            return None
        if not (self._auto.has_settled if self._auto else has_settled(log_predictive)):
            return f"it had not settled after {len(log_predictive):,} steps"
        means = (self._auto or self._progress.drift).means()
        if self._progress.shortfall(self.loss, *means) > MAX_SHORTFALL:
            return "its parameters were still drifting towards a better loss"
        return None

    def _begin(self, auto: AutoUpdate, call: Call) -> None:
        params = initialised(call, self.loss)
        if self.validation is not None:
            self.validation.check_start(call, params.values())
        self.bar.set_postfix_str("finding a start", refresh=False)
        start = find_start(call, params, self.data, self.bar.update)
        auto.begin(start, params, GuideParts(self.guide))

    def _check(self, step: int, call: Call) -> bool:
        """Measure the fit. True if it is time to stop."""
        params = dict.fromkeys(self._params.values())
        self._progress = progress = self._progress or Progress(call, self.selection)
        progress.drift.note(0.0 if self._auto else (step + 1) / self.num_steps, call, params)
        found = self._checks[step] = {"log_predictive": progress.log_predictive()}
        if not step:
            self._first_values = {param: param.detach().clone() for param in params}
            if progress.is_unscaled and getattr(self.loss, "kl_weight", 1) == 1:
                _warn_of_unscaled(self.data)
        if self.validation is not None:
            found["validation"] = self.validation.check(call, params)
        self._rates.append(self.update.rate)
        mean_loss = np.mean(self._losses[-max(1, self.num_steps // _CHECKPOINTS) :])
        score = found.get("validation", found["log_predictive"])
        self.update.watch(-float(mean_loss) if math.isnan(score) else score)
        self.bar.set_postfix({name: f"{value:.3f}" for name, value in found.items()}, refresh=False)
        return self.validation is not None and self.validation.has_stalled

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
                self.validation.stream(call)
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


def _warn_of_unscaled(data: Batches) -> None:
    if (data.num_batches or 1) > 1:
        warn(
            f"The batches are not scaled up: {data.name} has {data.num_batches} of them, but each "
            "is weighed against the prior as if it were all the data. Give the plate its full "
            "size, as in pyro.plate(name, total_rows, subsample=torch.arange(len(x))), or put it "
            "inside poutine.scale(scale=total_rows / len(x))."
        )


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
