"""Trains one row of a comparison, and scores it on one fold."""

import copy
import warnings
from dataclasses import dataclass, replace
from typing import Any

import pyro

from pyro_pac2m._runtime.messages import NotConverged, first_line
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.origin import lent, recall, remember
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.scoring.evaluate import Evaluation, score
from pyro_pac2m.tools.comparison.preflight import Fold, Make, started
from pyro_pac2m.tools.fit import fit, selection_of
from pyro_pac2m.tools.fitted import Fit
from pyro_pac2m.training.convergence import is_divergence
from pyro_pac2m.training.stores import carrying

#: A function that makes a model and its guide, and the loss for them.
Row = tuple[Make, Any]


@dataclass
class Run:
    """One row's fit and score on one fold and seed, or why it has none."""

    name: Any
    seed: int
    fold: int
    fit: Fit | None = None
    evaluation: Evaluation | None = None
    error: Exception | None = None
    failure: str = ""
    has_diverged: bool = True


def fresh_fit(row: Row, train: Batches, seed: int, selection: Selection, **options: Any) -> Fit:
    """:func:`fit`, from the start that the seed gives to every row, in a store of its own."""
    make, loss = row
    with started(make, train, seed) as (model, guide, _), lent(guide, {}):
        result = fit(model, guide, train, loss=copy.deepcopy(loss), seed=seed, **options)
        origin, store = recall(guide), pyro.get_param_store().get_state()
    model, guide = carrying((model, guide), store)
    remember(guide, origin)
    counted = selection if any(selection) else selection_of(loss)
    return replace(result, model=model, guide=guide, _selection=tuple(counted))


def scored(run: Run, row: Row, fold: Fold, num_samples: int, **options: Any) -> Run:
    """The run with its fit and score, or with its error."""
    split, request = fold.split, fold.request
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NotConverged)  # the verdict names such fits
            result = fresh_fit(row, split.train, run.seed, request.selection, **options)
        with result.in_use() as pair:
            evaluation = score(*pair, split.test, num_samples, request, run.seed)
        if evaluation.pointwise.isnan().any():
            raise FloatingPointError("the held-out score is NaN")
    except Exception as error:
        has_diverged = is_divergence(error)
        failure = ("" if has_diverged else f"{type(error).__name__}: ") + first_line(error)
        return replace(run, error=error, failure=failure, has_diverged=has_diverged)
    return replace(run, fit=result, evaluation=evaluation)
