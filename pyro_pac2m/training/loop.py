"""A training run that can be paused, so that several can take turns on the same batches."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyro
import torch
from pyro import poutine
from pyro.infer import ELBO
from pyro.optim import PyroLRScheduler
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pyro_pac2m._internals.autograd import has_hooks
from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.data.origin import Origin, remember
from pyro_pac2m.losses import PointwiseLoss
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.structure.program import Call, params_in
from pyro_pac2m.structure.roles import Selection
from pyro_pac2m.training.convergence import Progress, has_settled
from pyro_pac2m.training.result import Fit
from pyro_pac2m.training.updates import FusedAdam, Update
from pyro_pac2m.training.validation import Validation

_CHECKPOINTS = 50
# A shorter fit has no slow drift to follow, and the search would cost much of its time.
_LEAST_DRIFT_STEPS = 200


@dataclass
class Training:
    """Takes up to ``num_steps`` steps, and keeps their history."""

    model: Function
    guide: Function
    loss: Any
    update: Update
    num_steps: int
    selection: Selection
    bar: Any
    validation: Validation | None = None
    callback: Callable[[int, float], Any] | None = None
    around_step: Callable[[int], AbstractContextManager[Any]] = lambda step: nullcontext()

    def __post_init__(self) -> None:
        self._losses: list[float] = []
        self._checks: dict[int, dict[str, float]] = {}
        steps = np.linspace(0, self.num_steps - 1, _CHECKPOINTS)
        self._checkpoints = set(steps.round().astype(int).tolist())
        self._params: dict[str, Tensor] = {}
        self._progress: Progress | None = None
        self._seconds, self.is_done = 0.0, False

    def advance(self, batches: Iterable[Batch]) -> None:
        """One step on each batch, until they or the training end."""
        for batch in () if self.is_done else batches:
            step, call = len(self._losses), Call(self.model, self.guide, *batch)
            start = time.perf_counter()
            try:
                with self.around_step(step):
                    self._losses.append(self._step(call))
            except FloatingPointError as error:
                raise FloatingPointError(f"At step {step}, {error}") from None
            self._seconds += time.perf_counter() - start
            self.bar.update()
            stops = step in self._checkpoints and self._check(step, call)
            if self.callback is not None:
                stops |= _is_true(self.callback(step, self._losses[-1]))
            if stops or step + 1 == self.num_steps:
                self.is_done = True
                return

    def finish(self, origin: Origin) -> Fit:
        """The fit, with the best parameters restored if that was asked for."""
        assert self._progress is not None
        history = pd.DataFrame({"loss": self._losses}).rename_axis("step")
        history = history.join(pd.DataFrame.from_dict(self._checks, "index"))
        shortfall = math.nan
        if len(history) >= _LEAST_DRIFT_STEPS and has_settled(history["log_predictive"]):
            shortfall = self._progress.shortfall(self.loss)
        if self.validation is not None:
            self.validation.restore_best()
        state: Any = pyro.get_param_store().get_state()
        own = {part: {n: v for n, v in state[part].items() if n in self._params} for part in state}
        remember(self.guide, origin)
        details = {"origin": origin, "params": own, "shortfall": shortfall}
        details["stopped_early"] = self.validation is not None and self.validation.has_stalled
        selection = (self.selection.plates, self.selection.sites)
        return Fit(self.model, self.guide, self.loss, history, self._seconds, selection, details)

    def _check(self, step: int, call: Call) -> bool:
        """Measure the fit. True if it is time to stop."""
        self._progress = self._progress or Progress(call, self.selection)
        self._progress.drift.note(
            (step + 1) / self.num_steps, call, dict.fromkeys(self._params.values())
        )
        found = self._checks[step] = {"log_predictive": self._progress.log_predictive()}
        if self.validation is not None:
            found["validation"] = self.validation.check(call, self._params.values())
        self.bar.set_postfix({name: f"{value:.3f}" for name, value in found.items()}, refresh=False)
        return self.validation is not None and self.validation.has_stalled

    def _step(self, call: Call) -> float:
        """As ``SVI.step``, but a NaN loss or a bad gradient raises before the parameters change."""
        loss, update = self.loss, self.update
        compiles = isinstance(loss, PointwiseLoss) and loss.compile
        if compiles and (known := loss.stepper.compiled(call)):
            value, params = known.value, list(known.params.values())
            self._params.update(known.params)
            if isinstance(update, FusedAdam) and not any(map(has_hooks, params)):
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
                raise FloatingPointError("the loss is NaN. Try a smaller learning rate.")
            self._check_gradients(params)
            update(params)
            torch.clear_autocast_cache()
            if isinstance(update, PyroLRScheduler):
                watches_loss = update.pt_scheduler_constructor is ReduceLROnPlateau
                update.step(*[value] if watches_loss else [])
        finally:
            for param in params:
                param.grad = None
        return value

    def _check_gradients(self, params: list[Tensor]) -> None:
        zeros = {p: (p.grad * 0).sum() for p in params if p.grad is not None}  # NaN if not finite
        if sum(zeros.values()) != 0:
            name = next(name for name, p in self._params.items() if zeros.get(p, 0) != 0)
            raise FloatingPointError(
                f"the gradient of '{name}' is not finite. Try a smaller learning rate, or look for "
                "a root or a logarithm of zero in the model."
            )


def _is_true(answer: Any) -> bool:
    """A count, such as ``file.write`` returns, is no request to stop."""
    return (answer.item() if isinstance(answer, np.generic | Tensor) else answer) is True


def _loss_and_grads(loss: Any, call: Call) -> float:
    model, guide, args, kwargs = call
    if isinstance(loss, PointwiseLoss) and loss.compile:  # its graph has declined this step
        value: Any = loss.stepper.eager(call, backward=True, retain_graph=loss.retain_graph)[1]
    elif isinstance(loss, ELBO):
        value = loss.loss_and_grads(model, guide, *args, **kwargs)  # type: ignore[attr-defined]
    else:
        value = loss(model, guide, *args, **kwargs)
        value.backward()
    value = value[0] if isinstance(value, tuple) else value
    return value.item() if isinstance(value, Tensor) else float(value)
