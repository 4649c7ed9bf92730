"""Trains one row of a comparison, and scores it on one fold."""

import copy
import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyro

from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m._runtime.messages import NotConverged, first_line
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.origin import lent, recall, remember
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.scoring.evaluate import Evaluation, score
from pyro_pac2m.tools.comparison.folds import Fold
from pyro_pac2m.tools.comparison.masks import NO_MASKS, Masks
from pyro_pac2m.tools.comparison.starting import Make, started
from pyro_pac2m.tools.fit import fit, selection_of
from pyro_pac2m.tools.fitted import Fit
from pyro_pac2m.training.stores import carrying


class Row(NamedTuple):
    """One row of the table: a model with its guide, and a loss."""

    #: The model's key in a dict of ``make`` functions, or None if there is only one.
    model_name: Any
    make: Make
    loss: Any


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
    masks: Masks = NO_MASKS,
    **options: Any,
) -> Fit:
    """:func:`fit`, from the start that the seed gives to every row, in a store of its own.

    :param selection: What the fit's methods count as the points, unless it is empty.
    :param masks: They hold only in training. The result has the user's own model and guide.
    :param options: More arguments of :func:`fit`.
    """
    with started(row.make, train, seed) as (model, guide, _):
        masked_model, masked_guide = masks.on_model(model), masks.on_guide(guide)
        # A guide that is a plain function is shared by all runs, and keeps no trace of this one.
        with lent(masked_guide, {}):
            loss = copy.deepcopy(row.loss)
            result = fit(masked_model, masked_guide, train, loss=loss, seed=seed, **options)
            origin = recall(masked_guide)
        store = pyro.get_param_store().get_state()
    model, guide = carrying((model, guide), store)
    remember(guide, origin)
    counted = selection if any(selection) else selection_of(row.loss)
    return replace(result, model=model, guide=guide, _selection=tuple(counted))


def trained_and_scored(run: Run, row: Row, fold: Fold, num_samples: int, **options: Any) -> Run:
    """A copy of the run with its fit and score, or with its error.

    :param options: More arguments of :func:`fit`.
    """
    request, seed = fold.request, run.seed
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NotConverged)  # the verdict names such fits
            result = fresh_fit(
                row, fold.train, seed, request.selection, fold.train_masks, **options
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
