"""Folds that run the model on all its data, and mask the points that they hold out.

This serves any model, wherever it keeps its data and however it reads their positions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.rows import longest
from pyro_pac2m.points.points import Points
from pyro_pac2m.points.sites import Site
from pyro_pac2m.scoring.cells import parts_of_points, point_of_each_cell
from pyro_pac2m.scoring.plan import Located
from pyro_pac2m.scoring.request import Request, Rows
from pyro_pac2m.tools.comparison.folds import Fold, Places
from pyro_pac2m.tools.comparison.leaks import WatchedRun
from pyro_pac2m.tools.comparison.masks import Masks, SiteMask
from pyro_pac2m.tools.comparison.splitting import Split, Splitting
from pyro_pac2m.tools.comparison.starting import Make, started
from pyro_pac2m.tools.comparison.survey import Survey, survey
from pyro_pac2m.tools.comparison.unconverted import UnconvertedOutcomes


class _Sides(NamedTuple):
    """One fold's flags, for each point that the models do not mask themselves."""

    is_kept: np.ndarray
    is_held: np.ndarray
    places: Places


class _PointRows(NamedTuple):
    """For each point that can be held out: the first and last row that it reads, or -1."""

    first: np.ndarray
    last: np.ndarray
    num_rows: int


def masked_folds(
    makes: Mapping[Any, Make],
    data: Batches,
    surveys: Mapping[Any, Survey],
    splitting: Splitting,
    request: Request,
    seed: int,
) -> dict[Any, list[Fold]]:
    """Each model's folds. They all hold out the same points.

    :param surveys: Those of the models on all the data, which have been found to be alike.
    """
    request = replace(request, rows=Rows.MASKED_IN_TRAINING)
    runs = {
        name: WatchedRun(make, data, surveys[name].plan, request.selection, seed)
        for name, make in makes.items()
    }
    for name, run in runs.items():
        _check_same_points(run, surveys[name])
    unconverted = {
        name: UnconvertedOutcomes(make, data, surveys[name], request.selection, seed)
        for name, make in makes.items()
    }
    first = next(iter(makes))
    in_arguments = unconverted[first].located()
    sides = _sides_of_folds(runs[first], in_arguments, surveys[first], data, splitting)
    folds = {}
    for name, make in makes.items():
        checked = runs[name], unconverted[name], surveys[name]
        folds[name] = [_fold(data, request, *checked, each) for each in sides]
        with started(make, data, seed) as (model, guide, _):  # for what a score would refuse
            survey(folds[name][0].test_masks.on_model(model), guide, data, request, seed)
    return folds


def _check_same_points(run: WatchedRun, whole: Survey) -> None:
    """A score undoes the reparameterisers of observed sites, and training does not."""
    if not torch.equal(run.points.weight.cpu() > 0, whole.located.is_counted):
        raise ValueError(
            f"folds cannot hold out points of '{min(whole.plan.data)}', because training and "
            "scoring do not have the same ones, as when a reparameteriser mixes the observed "
            "values or a mask is random. Pass test data in place of folds."
        )


def _sides_of_folds(
    run: WatchedRun, in_arguments: Located, whole: Survey, data: Batches, splitting: Splitting
) -> list[_Sides]:
    """Which points each fold trains on, and which it scores.

    :param in_arguments: The rows of the arguments that each point reads.
    """
    is_free = run.can_be_held_out()
    if not is_free.any():
        raise ValueError(
            f"folds has no points of '{min(whole.plan.data)}' to split. Either its values form one "
            "point, as under a joint distribution, or they come from no array of data. For a "
            "series, pass it as an argument, and let each fold's test rows directly follow its "
            "training rows. Otherwise pass test data in place of folds."
        )
    rows = _rows_of_points(run, in_arguments, is_free, longest(data.single))
    has_row = rows.first >= 0
    has_one_point_per_row = has_row.all() and len(np.unique(rows.first)) == len(rows.first)
    if splitting.refers_to_rows or has_one_point_per_row:
        subject = whole.subject.only(is_free[whole.located.is_counted])
        splits = splitting.splits(rows.num_rows, rows.first if has_row.all() else None, subject)
        codes = splitting.group_codes(rows.num_rows)
    else:
        # Single cells are held out, so that each row's latents are trained on its other cells.
        rows, codes = _one_row_each(len(rows.first)), None
        splits = splitting.at_random(rows.first, "points")

    free = is_free[whole.located.is_counted].numpy().nonzero()[0]
    sides = []
    for split in splits:
        is_kept = np.ones(whole.located.num_points, dtype=bool)
        is_held = np.zeros_like(is_kept)
        is_kept[free], is_held[free] = _points_on_each_side(rows, split)
        held_rows = rows.first[is_held[free]]
        if len(held_rows):  # the model itself may mask all the rows that a fold tests
            places = Places(held_rows, None if codes is None else codes[held_rows])
            sides.append(_Sides(is_kept, is_held, places))
    if not sides:
        raise ValueError("No fold holds out a point, since the model observes none in their rows.")
    return sides


def _rows_of_points(
    run: WatchedRun, in_arguments: Located, is_free: Tensor, num_argument_rows: int
) -> _PointRows:
    """The rows are those of the arguments, or of the outcomes if the model keeps them elsewhere."""
    for located, num_rows in ((in_arguments, num_argument_rows), run.rows_of_outcomes()):
        first, last = located.first_row[is_free].numpy(), located.last_row[is_free].numpy()
        if (first >= 0).any():
            return _PointRows(first, last, num_rows)
    return _one_row_each(int(is_free.sum()))


def _one_row_each(num_points: int) -> _PointRows:
    return _PointRows(np.arange(num_points), np.arange(num_points), num_points)


def _points_on_each_side(rows: _PointRows, split: Split) -> tuple[np.ndarray, np.ndarray]:
    """Whether each point trains, and whether it is scored. One without a row always trains."""
    if len(np.unique(split.kept)) < len(split.kept):
        raise ValueError(
            "A fold trains on a row twice, which masks cannot do, and this model's rows cannot be "
            "sliced. Name each row at most once in a fold."
        )
    is_held = np.isin(rows.first, split.held)
    if (is_held != np.isin(rows.last, split.held)).any():
        raise ValueError(
            "A point reads several rows of the data, and a fold holds out only some of them. Pass "
            "folds as a number without groups, or give those rows one label in groups."
        )
    is_kept = np.isin(rows.first, split.kept) & np.isin(rows.last, split.kept)
    return is_kept | (rows.first < 0), is_held


def _fold(
    data: Batches,
    request: Request,
    run: WatchedRun,
    unconverted: UnconvertedOutcomes,
    whole: Survey,
    sides: _Sides,
) -> Fold:
    """One model's fold, if it does not leak."""
    counted = whole.located.is_counted
    is_kept, is_held = torch.ones_like(counted), torch.zeros_like(counted)
    is_kept[counted], is_held[counted] = map(torch.from_numpy, (sides.is_kept, sides.is_held))
    modelled = whole.recording.modelled
    known = frozenset(site.name for site in (*run.sites, *modelled))
    train_masks = _masks(run.sites, run.points, is_kept, known)
    run.check_no_leak(is_held, train_masks)
    unconverted.check_no_leak(is_held, train_masks)
    test_masks = _masks(modelled, whole.points, is_held, known)
    return Fold(data, data, request, sides.places, train_masks, test_masks)


def _masks(sites: Sequence[Site], points: Points, counts: Tensor, known: frozenset[str]) -> Masks:
    """The masks under which only the points that ``counts`` flags have a density."""
    of_sites, parts = {}, list(parts_of_points(sites, points))
    for placement in parts:
        site = placement.site
        assert site.log_prob is not None
        cells = counts[point_of_each_cell(placement, points)].to(site.log_prob.device)
        iterations = {p.name: p.iteration for p in site.plates if p.iteration is not None}
        of_sites[site.name] = SiteMask(cells, iterations)
    return Masks(of_sites, known, reaches_guide=any(part.site.in_guide for part in parts))
