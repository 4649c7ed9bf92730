"""A training loop for any Pyro loss."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import torch
from pyro.infer import ELBO
from tqdm.auto import tqdm

from pyro_pac2m._runtime.arguments import checked_count
from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.lock import exclusive
from pyro_pac2m._runtime.messages import MeansNotKept, NotConverged, warn
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.origin import origin_of, remember
from pyro_pac2m.losses import PAC2Bayes, PointwiseLoss
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.tools.fitted import Fit
from pyro_pac2m.training.pipeline import Job, train
from pyro_pac2m.training.stages import CHECK, MEANS, Stages
from pyro_pac2m.training.stores import opened
from pyro_pac2m.training.updates import schedule
from pyro_pac2m.training.validation import Validation


@exclusive
def fit(
    model: Function,
    guide: Function,
    data: Any,
    *,
    loss: Any = None,
    num_steps: int | Literal["auto"] | None = None,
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
    eval_mode: bool = False,
    keep_means: bool = True,
) -> Fit:
    """Train ``guide`` in the current parameter store, as a loop over ``SVI.step`` would.

    ``Fit.stages`` says what was done. A fit that has not converged, or could not be checked, or
    could not keep its means, warns and says why.

    >>> import pyro, torch
    >>> from pyro.distributions import Normal
    >>> from pyro.infer.autoguide import AutoNormal
    >>> def model(y):
    ...     level = pyro.sample("level", Normal(0.0, 1000.0))
    ...     with pyro.plate("rows", len(y)):
    ...         pyro.sample("y", Normal(level, 1.0), obs=y)
    >>> result = fit(model, AutoNormal(model), (torch.linspace(249, 251, 50),))
    >>> result.converged, round(result.guide.median()["level"].item())
    (True, 250)

    :param data: The model's arguments: a tuple, a mapping, or an iterable of either, such as a
        DataLoader.
    :param loss: Any Pyro loss. By default ``PAC2Bayes()``.
    :param num_steps: A number, or ``"auto"``, which finds its own start and learning rates in any
        units of the data, and stops when the fit has settled, or after 20,000 steps or 100
        epochs, whichever is more. By default
        ``"auto"``, but 2,000 if ``optim``, ``lr`` or ``final_lr`` is given.
    :param optim: A ``pyro.optim`` optimiser or scheduler, or a function from a list of parameters
        to a torch one. By default a fused Adam. A scheduler advances once per step, but
        ``ReduceLROnPlateau`` once per checkpoint, on the validation score or the training score.
    :param lr: The default optimiser's learning rate, 0.01 unless given.
    :param final_lr: If given, the rate falls geometrically to this.
    :param seed: If given, the fit is repeatable and the global random state is left alone.
    :param compile: Compile the loss, which must be one of this package's.
    :param validation: Held-out data, like ``data``. They are scored at 50 evenly spaced
        checkpoints (under ``"auto"``, every 50 steps), into the column ``validation`` of the
        history. Under ``"auto"`` the fit ends at the best checkpoint, and the values that it was
        given count as one. For a latent time series, pass the training data and their future.
    :param patience: Stop after this many checkpoints in a row without a better validation score,
        and in any case end at the best one, of which the given values are the first.
    :param callback: Called after each step with its number and its loss. True stops the fit.
    :param convert: Whether NumPy arrays and pandas objects in the data become tensors.
    :param eval_mode: Score ``validation`` without dropout. Batch norm uses its running statistics
        there in any case.
    :param keep_means: Under ``"auto"``, end as :func:`keep_means` does, so that the predictions
        have the ELBO's means. ``Fit.kept_means`` says whether that was done.
    :raises FloatingPointError: If the loss is NaN or a gradient is not finite. Under ``"auto"``
        the parameters are then as they were before the call, and otherwise as before that step.
    """
    steps = schedule(num_steps, optim, lr, final_lr)
    loss = checked_loss(PAC2Bayes() if loss is None else loss, compile)
    batches = data if isinstance(data, Batches) else Batches(data, "data", convert)
    if guide is None and isinstance(loss, ELBO):
        raise TypeError("guide is None. For an empty guide, pass lambda *args, **kwargs: None.")
    if patience is not None and validation is None:
        raise ValueError("patience needs validation data, since the loss is no guide to stopping.")
    if eval_mode and validation is None:
        raise ValueError("eval_mode is for the validation score, so it needs validation data.")
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function of the step and its loss, not {callback!r}.")
    job = Job(model, guide, batches, loss, steps, seed, keep_means, callback=callback)
    if validation is not None:
        job.validation = Validation(
            validation,
            batches,
            Request("either", selection_of(loss), replicates=False, eval_mode=eval_mode),
            None if patience is None else checked_count("patience", patience),
            keeps_best=steps is None,
        )
    return run_job(job, progress, compile)


def run_job(job: Job, progress: bool, compile: bool) -> Fit:
    """:func:`fit`, once its arguments have been checked."""
    loss, selection = job.loss, selection_of(job.loss)
    with Restoring(), opened(job.model, job.guide) as (model, guide), Seeded(job.seed):
        total = job.schedule[0] if job.schedule else None
        with progress_bar(total, progress) as bar, _compiled(loss, compile):
            stages = Stages(bar)
            history, verdict, parameters, sharing = train(
                replace(job, model=model, guide=guide), stages
            )
        remember(job.guide, origin := origin_of(job.data) | sharing)
    if verdict.has_converged is None:
        warn(f"The fit has not been shown to have converged, since {verdict.reason}", NotConverged)
    elif not verdict.has_converged:
        warn(f"The fit has not converged: {verdict.reason}", NotConverged)
    if stages[MEANS].status == "failed":
        warn(f"The fit has not kept the ELBO's means. {stages[MEANS].note}", MeansNotKept)
    return Fit(
        job.model,
        job.guide,
        copy.copy(loss),
        history,
        seconds=stages.seconds_without(CHECK),
        converged=verdict.has_converged,
        kept_means=stages[MEANS].status == "done",
        _selection=tuple(selection),
        _origin=origin,
        _parameters=parameters,
        _dtype=torch.get_default_dtype(),
        _stages=stages.as_tuples(),
    )


def checked_loss(loss: Any, compile: bool) -> Any:
    """The loss, if it is one, and can be compiled where that is asked for."""
    if isinstance(loss, type) or not (isinstance(loss, ELBO) or callable(loss)):
        raise TypeError(f"A loss must be an object such as Trace_ELBO(), not {loss!r}.")
    if compile and not (isinstance(loss, PointwiseLoss) or getattr(loss, "compile", False)):
        raise ValueError(
            f"compile=True cannot compile {type(loss).__name__}. For a compiled ELBO, use "
            "PAC2Bayes(variance_weight=0)."
        )
    return loss


def selection_of(loss: Any) -> Selection:
    """What the loss counts as the points."""
    return loss.stepper.objective.selection if isinstance(loss, PointwiseLoss) else Selection()


@contextmanager
def _compiled(loss: Any, compile: bool) -> Iterator[None]:
    """The user's own object is trained, since a callback may change its settings."""
    if not compile or loss.compile:
        yield
        return
    try:
        loss.compile = True
        yield
    finally:
        loss.compile = False


def progress_bar(total: int | None, progress: bool, unit: str = "it") -> Any:
    """A bar that shows only on a terminal or in a notebook."""
    return tqdm(total=total, unit=unit, disable=None if progress else True)
