"""A training loop for any Pyro loss."""

import copy
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro.infer import ELBO, Predictive
from pyro.optim import PyroOptim
from torch import Tensor
from tqdm.auto import tqdm

from pyro_pac2m._internals.interrupts import Restoring
from pyro_pac2m._internals.stored import Stored
from pyro_pac2m.arguments import checked_count, checked_number
from pyro_pac2m.bounds import Bound
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.engines.runner import Runners
from pyro_pac2m.isolation.random_state import Seeded
from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.losses import PAC2Bayes, PointwiseLoss
from pyro_pac2m.objective.step import Objective, Step
from pyro_pac2m.scoring.evaluate import Evaluation, evaluate
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.structure.program import Call
from pyro_pac2m.structure.roles import Selection
from pyro_pac2m.training.optimisers import FusedAdam, TorchOptimiser, Update, take_step

_CHECKPOINTS, _MONITOR_DRAWS = 50, 16
# A change over the last fifth of training, in nats a point, that counts as still moving.
_DRIFT = 0.01


@dataclass(repr=False)
class Fit(Stored):
    """A trained model and guide."""

    model: Function
    guide: Function
    loss: Any
    #: Indexed by step: ``loss``, and at checkpoints ``log_predictive``, the training data's log
    #: predictive density a point. Unlike the loss, that can be compared between losses.
    history: pd.DataFrame
    #: The time spent in training steps.
    seconds: float
    _selection: tuple[Any, Any] = (None, None)

    @property
    def converged(self) -> bool:
        """False if ``log_predictive`` still moved to new ground, beyond its noise, at the end."""
        curve = self.history["log_predictive"].dropna().to_numpy()
        if len(curve) < 10:
            return not len(curve)  # too short to have settled, unless it could not be measured
        before, after = curve[-10:-5], curve[-5:]
        # At a constant learning rate, a settled fit wanders smoothly within its earlier range.
        if curve[-20:-5].min() <= after.mean() <= curve[-20:-5].max():
            return True
        noise = float(np.std(np.diff(curve[-10:], n=2))) / math.sqrt(6)
        return bool(abs(after.mean() - before.mean()) <= max(_DRIFT, 3 * noise * math.sqrt(2 / 5)))

    def predict(self, data: Any, *, num_samples: int = 1000, **options: Any) -> dict[str, Tensor]:
        """Draws from :class:`pyro.infer.Predictive`. Pass None for the values to predict."""
        batch = Batches(data).single
        if batch is None:
            raise TypeError("predict takes one call's arguments: a tuple or a dict.")
        predictive = Predictive(self.model, guide=self.guide, num_samples=num_samples, **options)
        return predictive(*batch.args, **batch.kwargs)

    def evaluate(self, data: Any, **options: Any) -> Evaluation:
        """:func:`evaluate` for this fit, by default with its ``data_plates`` and ``data_sites``."""
        plates, sites = self._selection
        options = {"data_plates": plates, "data_sites": sites} | options
        return evaluate(self.model, self.guide, data, **options)

    def _from_format_1(self, state: dict[str, Any]) -> dict[str, Any]:
        return state | {"_selection": tuple(state["_selection"])}

    def __repr__(self) -> str:
        state = "converged" if self.converged else "not converged"
        return f"Fit({type(self.loss).__name__}, {len(self.history)} steps, {state})"


def fit(
    model: Function,
    guide: Function,
    data: Any,
    *,
    loss: Any = None,
    num_steps: int = 2000,
    optim: Any = None,
    lr: float | None = None,
    final_lr: float | None = None,
    seed: int | None = None,
    progress: bool = True,
    compile: bool = False,
) -> Fit:
    """Train ``guide`` in the current parameter store, as a loop over ``SVI.step`` would.

    :param data: The model's arguments: a tuple, a dict, or an iterable of either, such as a
        DataLoader. NumPy arrays and pandas objects in them become tensors.
    :param loss: Any Pyro loss. By default ``PAC2Bayes()``.
    :param optim: A ``pyro.optim`` optimiser, or a function from a list of parameters to a torch
        optimiser. By default a fused Adam. A ``pyro.optim`` scheduler steps once a step.
    :param lr: The default optimiser's learning rate, 0.01 unless given.
    :param final_lr: If given, the rate falls geometrically to this.
    :param seed: If given, the fit is repeatable and the global random state is left alone.
    :param compile: Compile the loss, which must be one of this package's.
    :raises FloatingPointError: If the loss is NaN or a gradient is not finite. The parameters keep
        their last values.
    """
    num_steps = checked_count("num_steps", num_steps)
    loss = prepare_loss(PAC2Bayes() if loss is None else loss, compile)
    update = make_update(optim, lr, final_lr, num_steps)
    selection = loss.stepper.objective.selection if isinstance(loss, PointwiseLoss) else Selection()
    with (
        Restoring(),
        Seeded(seed),
        tqdm(total=num_steps, disable=None if progress else True) as bar,
    ):
        return run_training(
            model, guide, Batches.of(data), loss, update, num_steps, seed, selection, bar
        )


def prepare_loss(loss: Any, compile: bool) -> Any:
    if isinstance(loss, type) or not (isinstance(loss, ELBO) or callable(loss)):
        raise TypeError(f"A loss must be an object such as Trace_ELBO(), not {loss!r}.")
    if not compile or getattr(loss, "compile", False):
        return loss
    if not isinstance(loss, PointwiseLoss):
        raise ValueError(
            f"compile=True cannot compile {type(loss).__name__}. For a compiled ELBO, use "
            "PAC2Bayes(variance_weight=0)."
        )
    loss = copy.copy(loss)
    loss.compile = True
    return loss


def make_update(optim: Any, lr: float | None, final_lr: float | None, num_steps: int) -> Update:
    if optim is None:
        first = checked_number("lr", 0.01 if lr is None else lr)
        last = first if final_lr is None else checked_number("final_lr", final_lr)
        if min(first, last) <= 0:
            raise ValueError(f"lr and final_lr must be above zero, not {lr} and {final_lr}.")
        return FusedAdam(first, last, num_steps)
    if lr is not None or final_lr is not None:
        raise ValueError("lr and final_lr set the default optimiser. With optim, set them there.")
    if not callable(optim):
        raise TypeError(
            "optim must be a pyro.optim optimiser, or a function that builds a torch one, such as "
            f"`lambda params: torch.optim.Adam(params)`. Got {type(optim)}."
        )
    return optim if isinstance(optim, PyroOptim) else TorchOptimiser(optim)


def run_training(
    model: Function,
    guide: Function,
    batches: Batches,
    loss: Any,
    update: Update,
    num_steps: int,
    seed: int | None,
    selection: Selection,
    bar: Any,
    around_step: Callable[[int], AbstractContextManager[Any]] | None = None,
) -> Fit:
    losses, curve = np.empty(num_steps), np.full(num_steps, np.nan)
    checkpoints = set(np.linspace(0, num_steps - 1, _CHECKPOINTS).round().astype(int).tolist())
    monitor, seconds = None, 0.0
    with closing(batches.forever(seed)) as stream:  # type: ignore[type-var]
        for step, batch in zip(range(num_steps), stream, strict=False):
            call, start = Call(model, guide, *batch), time.perf_counter()
            try:
                with around_step(step) if around_step else nullcontext():
                    losses[step] = take_step(loss, update, call)
            except FloatingPointError as error:
                raise FloatingPointError(f"At step {step}, {error}") from None
            seconds += time.perf_counter() - start
            bar.update()
            if step in checkpoints:
                monitor = monitor or _Monitor(call, selection)
                curve[step] = monitor.log_predictive()
                bar.set_postfix(log_predictive=f"{curve[step]:.3f}", refresh=False)
    history = pd.DataFrame({"loss": losses, "log_predictive": curve}).rename_axis("step")
    return Fit(model, guide, loss, history, seconds, (selection.plates, selection.sites))


class _Monitor:
    """Measures on the first batch and on fixed draws, so that only the parameters move it."""

    def __init__(self, call: Call, selection: Selection) -> None:
        self._call = call
        runner = Runners().get(call, Settings(_MONITOR_DRAWS, reports_loop=False))
        self._step = Step(Objective(Bound(), selection=selection), runner.run)

    def log_predictive(self) -> float:
        """The batch's log predictive density per point."""
        with sandbox(self._call, 0), torch.no_grad():
            try:
                summands = self._step(self._call).summands
            except (ValueError, RuntimeError):
                return math.nan  # another loss may train a model that has no points
            return float(summands.terms().log_predictive / summands.weight.sum())
