"""A training loop for any Pyro loss."""

import copy
from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import Any

from pyro.infer import ELBO
from tqdm.auto import tqdm

from pyro_pac2m._internals.interrupts import Restoring
from pyro_pac2m.arguments import checked_count
from pyro_pac2m.data.advice import advising
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.origin import origin_of
from pyro_pac2m.isolation.random_state import Seeded
from pyro_pac2m.losses import PAC2Bayes, PointwiseLoss
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.structure.roles import Selection
from pyro_pac2m.training.loop import Training
from pyro_pac2m.training.result import Fit
from pyro_pac2m.training.updates import make_update
from pyro_pac2m.training.validation import Validation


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
    validation: Any = None,
    patience: int | None = None,
    callback: Callable[[int, float], Any] | None = None,
    convert: bool = True,
) -> Fit:
    """Train ``guide`` in the current parameter store, as a loop over ``SVI.step`` would.

    :param data: The model's arguments: a tuple, a dict, or an iterable of either, such as a
        DataLoader.
    :param loss: Any Pyro loss. By default ``PAC2Bayes()``.
    :param optim: A ``pyro.optim`` optimiser, or a function from a list of parameters to a torch
        optimiser. By default a fused Adam. A ``pyro.optim`` scheduler advances once per step.
    :param lr: The default optimiser's learning rate, 0.01 unless given.
    :param final_lr: If given, the rate falls geometrically to this.
    :param seed: If given, the fit is repeatable and the global random state is left alone.
    :param compile: Compile the loss, which must be one of this package's.
    :param validation: Held-out data, like ``data``. They are scored at 50 evenly spaced
        checkpoints, into the column ``validation`` of the history. For a latent time series, pass
        the training data followed by their future.
    :param patience: Stop after this many checkpoints in a row without a better validation score,
        and in any case end with the parameters of the best one.
    :param callback: Called after each step with its number and its loss. True stops the fit.
    :param convert: Whether NumPy arrays and pandas objects in the data become tensors.
    :raises FloatingPointError: If the loss is NaN or a gradient is not finite. The parameters keep
        their last values.
    """
    num_steps = checked_count("num_steps", num_steps)
    loss = prepare_loss(PAC2Bayes() if loss is None else loss, compile)
    update = make_update(optim, lr, final_lr, num_steps)
    selection = loss.stepper.objective.selection if isinstance(loss, PointwiseLoss) else Selection()
    batches, validator = Batches(data, "data", convert), None
    if patience is not None and validation is None:
        raise ValueError("patience needs validation data, since the loss is no guide to stopping.")
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function of the step and its loss, not {callback!r}.")
    if validation is not None:
        validator = Validation(
            Batches(validation, "validation", convert, batches.columns),
            batches,
            Request("either", selection, replicates=False),
            None if patience is None else checked_count("patience", patience),
        )
    with Restoring(), Seeded(seed), progress_bar(num_steps, progress) as bar:
        training = Training(
            model, guide, loss, update, num_steps, selection, bar, validator, callback
        )
        with closing(batches.forever(seed)) as stream, advising(model, batches):
            training.advance(stream)
        return training.finish(origin_of(batches))


def prepare_loss(loss: Any, compile: bool) -> Any:
    """The loss, checked, and if it is to be compiled a copy that is."""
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


def progress_bar(total: int, progress: Any) -> Any:
    """A bar that shows only on a terminal or in a notebook, or ``progress`` if that is a bar."""
    if not isinstance(progress, tqdm):
        return tqdm(total=total, disable=None if progress else True)
    if not progress.n:  # its maker has counted its own last fit
        progress.total = (progress.total or 0) + total
    return nullcontext(progress)
