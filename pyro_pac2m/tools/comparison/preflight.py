"""Makes the folds of a comparison, and raises what would spoil it before anything is trained."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.rows import longest
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.tools.comparison.folds import Fold
from pyro_pac2m.tools.comparison.likeness import (
    check_alike,
    check_outcomes_are_new,
    check_rows_are_new,
)
from pyro_pac2m.tools.comparison.masking import masked_folds
from pyro_pac2m.tools.comparison.slicing import sliced_folds
from pyro_pac2m.tools.comparison.splitting import Splitting
from pyro_pac2m.tools.comparison.starting import Make, check_fresh, started
from pyro_pac2m.tools.comparison.survey import Survey, for_training_rows, survey


def folds_of_models(
    makes: Mapping[Any, Make],
    train: Batches,
    test: Any,
    folds: Any,
    groups: Any,
    request: Request,
    seed: int,
) -> dict[Any, list[Fold]]:
    """By the name of each model, its folds. Test data make a single one.

    The arguments are those of :func:`compare`. The ``request`` says how to score.
    """
    if (test is None) == (folds is None):
        raise ValueError("Pass either test data or folds=K, to have held-out points to score.")
    if folds is None and groups is not None:
        raise ValueError(
            "groups labels the rows of train, so it needs folds=K. For a fixed test set, join "
            "it to train, and pass folds=[(train_positions, test_positions)]."
        )
    if folds is not None and train.single is None:
        raise ValueError("folds needs train as one tuple or dict of arguments, and not in batches.")
    for make in makes.values():
        check_fresh(make, train, seed)
    request = replace(request, may_lack_names=True)  # which is checked for all the models at once
    if folds is None:
        test = Batches(test, "test", train.convert, train.columns).fixed()
        fold = _fold_of_test_data(makes, train, test, request, seed)
        return {name: [fold] for name in makes}
    return _cross_validation(makes, train, Splitting(folds, groups, train), request, seed)


def _cross_validation(
    makes: Mapping[Any, Make], data: Batches, splitting: Splitting, request: Request, seed: int
) -> dict[Any, list[Fold]]:
    """Slices for each model that they leave as it is, and masks for the others.

    So a model's folds do not depend on its company, unless its slices would hold out other points
    than the masks do, as when those hold out the single cells of a table.
    """
    of_all_rows = replace(for_training_rows(request), num_rows=longest(data.single) or None)
    surveys = _surveys(makes, data, data, of_all_rows, seed)
    check_alike(surveys)
    sliced = {}
    for name, make in makes.items():
        if folds := sliced_folds(make, data, surveys[name], splitting, request, seed):
            sliced[name] = folds
    unsliced = {name: make for name, make in makes.items() if name not in sliced}
    if not unsliced:
        return sliced
    masked = masked_folds(unsliced, data, surveys, splitting, request, seed)
    common = next(iter(masked.values()))
    if apart := {n: makes[n] for n, own in sliced.items() if not _hold_out_alike(own, common)}:
        masked = masked_folds(unsliced | apart, data, surveys, splitting, request, seed)
    return sliced | masked


def _hold_out_alike(sliced: list[Fold], masked: list[Fold]) -> bool:
    """Whether each fold scores the same rows in the same order both ways."""
    return len(sliced) == len(masked) and all(
        np.array_equal(ours.places.rows, theirs.places.rows)  # type: ignore[arg-type]
        for ours, theirs in zip(sliced, masked, strict=True)
    )


def _fold_of_test_data(
    makes: Mapping[Any, Make], train: Batches, test: Batches, request: Request, seed: int
) -> Fold:
    trained = _surveys(makes, train, train, for_training_rows(request), seed)
    latents_of_rows = [latent for each in trained.values() for latent in each.plan.of_rows]
    if latents_of_rows:
        if train.single is None or test.single is None:
            latent = min(latents_of_rows)
            raise ValueError(
                f"'{latent}' has one value for each training row or step in time, which held-out "
                f"rows must not borrow. For unrelated rows, pass from_prior=['{latent}'], or a "
                "pattern. For a series, pass the whole series as one tuple of test data."
            )
        request = replace(request, past=train.single)
    tested = _surveys(makes, train, test, request, seed)
    check_alike(tested)
    for name in makes:
        check_outcomes_are_new(trained[name], tested[name])
    if request.past is None:
        check_rows_are_new(train, test, next(iter(tested.values())).subject)
    return Fold(train, test, request)


def _surveys(
    makes: Mapping[Any, Make], train: Batches, data: Batches, request: Request, seed: int
) -> dict[Any, Survey]:
    """Each model's survey of ``data``, with a guide that was started on ``train``."""
    surveys = {}
    for name, make in makes.items():
        with started(make, train, seed) as (model, guide, _):
            surveys[name] = survey(model, guide, data, request, seed)
    if unknown := frozenset.intersection(*(each.plan.unknown_names for each in surveys.values())):
        raise ValueError(
            f"from_prior names '{min(unknown)}', but none of the models has such a latent. Give "
            "the name of its pyro.sample statement."
        )
    return surveys
