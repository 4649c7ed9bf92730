"""Trains one row of a comparison, and scores it on one fold."""

import copy
import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyro

from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m._runtime.messages import NotConverged, first_line
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.origin import recall, remember, using_origin
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.scoring.evaluate import Evaluation, score
from pyro_pac2m.tools.comparison.folds import Fold
from pyro_pac2m.tools.comparison.masks import NO_MASKS, Masks
from pyro_pac2m.tools.comparison.starting import Make, started
from pyro_pac2m.tools.fit import run_job, selection_of
from pyro_pac2m.tools.fitted import Fit
from pyro_pac2m.training.pipeline import Job, KnownStarts
from pyro_pac2m.training.stores import carrying
from pyro_pac2m.training.updates import schedule


class Row(NamedTuple):
    """One row of the table: a model with its guide, and a loss."""

    #: The model's key in a dict of ``make`` functions, or None if there is only one.
    model_name: Any
    make: Make
    loss: Any


class Training(NamedTuple):
    """The arguments of :func:`fit` that all rows share."""

    num_steps: Any = None
    optim: Any = None
    lr: float | None = None
    final_lr: float | None = None
    compile: bool = False
    keep_means: bool = True
    progress: bool = False


@dataclass
class Run:
    """One row's fit and score on one fold and seed, or why it has none."""

    name: Any
    seed: int
    fold: int
    #: None after an error, and where the user has brought the evaluation.
    fit: Fit | None = None
    evaluation: Evaluation | None = None
    error: Exception | None = None
    #: The error in a few words, and whether numbers went wrong in it rather than code.
    failure: str = ""
    has_diverged: bool = True


def fresh_fit(
    row: Row,
    train: Batches,
    seed: int,
    selection: Selection,
    training: Training,
    masks: Masks = NO_MASKS,
    known_starts: KnownStarts | None = None,
) -> Fit:
    """:func:`fit`, from the start that the seed gives to every row, in a store of its own.

    :param selection: What the fit's methods count as the points, unless it is empty.
    :param masks: They hold only in training. The result has the user's own model and guide.
    :param known_starts: What other rows have found for the same model, data and seed.
    """
    steps = schedule(training.num_steps, training.optim, training.lr, training.final_lr)
    with started(row.make, train, seed) as (model, guide, _):
        masked_model, masked_guide = masks.on_model(model), masks.on_guide(guide)
        # A guide that is a plain function is shared by all runs, and keeps no trace of this one.
        with using_origin(masked_guide, {}):
            loss = copy.deepcopy(row.loss)
            job = Job(masked_model, masked_guide, train, loss, steps, seed, training.keep_means)
            job.known_starts = {} if known_starts is None else known_starts
            result = run_job(job, training.progress, training.compile)
            origin = recall(masked_guide)
        store = pyro.get_param_store().get_state()
    model, guide = carrying((model, guide), store)
    remember(guide, origin)
    counted = selection if any(selection) else selection_of(row.loss)
    return replace(result, model=model, guide=guide, _selection=tuple(counted))


def trained_and_scored(
    run: Run, row: Row, fold: Fold, training: Training, num_samples: int, known_starts: KnownStarts
) -> Run:
    """A copy of the run with its fit and score, or with its error.

    :param known_starts: What other rows have found for the same model, fold and seed.
    """
    request, seed = fold.request, run.seed
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NotConverged)  # the verdict names such fits
            result = fresh_fit(
                row, fold.train, seed, request.selection, training, fold.train_masks, known_starts
            )
        with result.in_use() as (model, guide):
            masked_model = fold.test_masks.on_model(model)
            evaluation = score(masked_model, guide, fold.test, num_samples, request, seed)
        if evaluation.pointwise.isnan().any():
            raise FloatingPointError("the held-out score is NaN")
    except Exception as error:
        # One row's failure must not lose the others. The verdict reports it, and if all the rows
        # fail, compare raises it.
        has_diverged = is_invalid_here(error)
        failure = ("" if has_diverged else f"{type(error).__name__}: ") + first_line(error)
        return replace(run, error=error, failure=failure, has_diverged=has_diverged)
    return replace(run, fit=result, evaluation=evaluation)
