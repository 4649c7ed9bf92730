"""Raises, before any time is spent on training, what would spoil a comparison."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine

from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m.data.advice import advising
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.data.rows import longest, taken
from pyro_pac2m.points.program import Call, Program, params_in
from pyro_pac2m.scoring.plan import Located, Plan
from pyro_pac2m.scoring.request import Request, Rows
from pyro_pac2m.scoring.stream import Function, needs_past, planned
from pyro_pac2m.tools.comparison.folds import Split

Make = Callable[[], tuple[Function, Function]]


@dataclass(frozen=True)
class Fold:
    """A split, with how it is scored."""

    split: Split
    request: Request
    #: Under cross-validation, each scored point's row, if that could be told.
    rows: np.ndarray | None = None


def checked_folds(
    makes: Mapping[Any, Make], splits: list[Split], request: Request, seed: int, is_whole: bool
) -> list[Fold]:
    """The folds to run. ``is_whole`` says that each row must give its points in some fold."""
    for make in makes.values():
        _check_fresh(make, splits[0].train, seed)
    request = replace(request, may_lack_names=len(makes) > 1)
    latents = [_needs_past(make, splits[0].train, request, seed) for make in makes.values()]
    if latent := next(filter(None, latents), None):
        continued = [split.with_past(latent) for split in splits]
        return [_fold(makes, s, replace(request, past=s.train.single), seed) for s in continued]
    folds = [_fold(makes, split, request, seed) for split in splits]
    for make in makes.values() if splits[0].whole else ():
        _check_parts(make, splits[0], request, seed, is_whole)
    return folds


def _needs_past(make: Make, train: Batches, request: Request, seed: int) -> str | None:
    with started(make, train, seed) as (model, guide, _):
        return needs_past(Call(model, guide, *train.first(seed)), request)


def observed_values(make: Make, batches: Batches, request: Request) -> np.ndarray | None:
    """The value that the model observes in each row, if it observes just one."""
    with started(make, batches, 0) as (model, guide, _):
        call = Call(model, guide, *batches.first(0))
        request = replace(request, rows=Rows.TRAINING, may_lack_names=True)
        plan, found = _located(call, request, longest(call[2:]))
    is_one_each = found.rows is not None and len(found.is_counted) == plan.num_rows
    if found.values is None or not (is_one_each or found.num_points == plan.num_rows):
        return None
    in_order = found.first_row.argsort() if is_one_each else slice(None)
    return found.values[0][in_order].nan_to_num(neginf=torch.nan).numpy()


def _located(call: Call, request: Request, num_rows: int | None) -> tuple[Plan, Located]:
    plan, _ = planned(call, replace(request, locates=True, num_rows=num_rows, replicates=False))
    assert plan.located is not None
    return plan, plan.located


def _start(make: Make, batch: Batch) -> tuple[Function, Function, dict[torch.Tensor, str]]:
    pair = make() if _takes_no_arguments(make) else None
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(map(callable, pair))):
        raise TypeError(
            "make must be a function that returns a fresh (model, guide), such as "
            "`lambda: (model, AutoNormal(model))`, or a dict of such functions by name."
        )
    model, guide = pair
    with poutine.trace(param_only=True) as traced:
        Program().run_until_known(Call(model, guide, *batch))
    params = {param: name for name, param in params_in(traced.trace).items()}
    for param in params:  # it may be a view of a tensor of the user's, as under init_to_value
        param.data = param.data.clone()
    return model, guide, params


def _takes_no_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    return True


@contextmanager
def started(make: Make, train: Batches, seed: int) -> Iterator[Any]:
    """A fresh model and guide, and their parameters, in an empty store."""
    with Restoring(), pyro.get_param_store().scope(), Seeded(seed):
        with advising(lambda *args, **kwargs: make()[0](*args, **kwargs), train):
            made = _start(make, train.first(seed))
        yield made


def _check_fresh(make: Make, train: Batches, seed: int) -> None:
    with started(make, train, seed) as first, started(make, train, seed) as second:
        if shared := [name for param, name in first[2].items() if param in second[2]]:
            raise ValueError(
                f"make() returns the same parameter '{shared[0]}' each time, so one run would leak "
                "into the next. Create the guide and every module inside make, and give "
                "pyro.param a fresh initial tensor."
            )


def _fold(makes: Mapping[Any, Make], split: Split, request: Request, seed: int) -> Fold:
    num_rows = None if split.test_rows is None else len(split.test_rows)
    found: dict[Any, Located] = {}
    unknown = set(request.from_prior)
    for name, make in makes.items():
        with started(make, split.train, seed) as (model, guide, _), advising(model, split.test):
            call = Call(model, guide, *split.test.in_order().first(seed))
            plan, found[name] = _located(call, request, num_rows)
        unknown &= plan.unknown_names
    (first_name, first), *others = found.items()
    if unknown:
        raise ValueError(
            f"from_prior names '{min(unknown)}', but none of the models has such a latent. Give "
            "the name of its pyro.sample statement."
        )
    for name, other in others:
        if why := _difference(first, other):
            raise ValueError(
                f"'{first_name}' and '{name}' score different points ({why}), so their scores "
                "cannot be compared. Let both observe the same values, in the same units and "
                "plates, or choose what counts with data_sites=[...] and data_plates=[...]."
            )
    return Fold(split, request, _rows(first, split))


def _difference(first: Located, second: Located) -> str | None:
    if first.num_points != second.num_points:
        return f"{first.num_points} against {second.num_points}"
    if first.rows and second.rows and not torch.equal(first.rows[0], second.rows[0]):
        return "they are of other rows"
    if first.values and second.values:
        pairs = zip(first.values, second.values, strict=True)
        if not all(a.shape == b.shape and torch.allclose(a, b) for a, b in pairs):
            return "they observe other values"
    return None


def _rows(located: Located, split: Split) -> np.ndarray | None:
    if split.whole is None or split.test_rows is None:
        return None
    labels = split.labels
    if located.rows is not None:
        first, last = (split.test_rows[rows.numpy()] for rows in located.rows)
        if labels is None or (labels[first] == labels[last]).all():
            return first
    elif located.num_points == len(split.test_rows):
        return split.test_rows
    if labels is None:
        return None
    raise ValueError(
        "groups cannot count in the errors, because the scored points do not each come from one "
        "group's rows of the data. Let the model observe tensors that it takes from its arguments."
    )


def _check_parts(make: Make, split: Split, request: Request, seed: int, is_whole: bool) -> None:
    assert split.whole and split.train_rows is not None and split.test_rows is not None
    both = taken(split.whole, np.sort(np.concatenate([split.train_rows, split.test_rows])))
    with started(make, split.train, seed) as (model, guide, _):
        calls = (Call(model, guide, *part.first(seed)) for part in (split.train, split.test, both))
        kept, held, total = (_located(call, request, None)[1].num_points for call in calls)
    if held + kept > total or (is_whole and held + kept < total):
        raise ValueError(
            f"folds splits the longest arrays by row, which leaves {kept} points to train "
            f"and {held} to test out of {total}, so some would be both or neither. Pass test data "
            "instead, or leave the observations that are not split out of data_sites=[...]."
        )
