"""Refuses to rank scores that are not of the same held-out points, or not of the same kind."""

from collections import Counter
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m._runtime.containers import arrays_in, digest, map_arrays
from pyro_pac2m._runtime.tensors import leaves_in
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.rows import longest
from pyro_pac2m.points.sites import Site
from pyro_pac2m.scoring.cells import elements_by_cell, present_cells
from pyro_pac2m.scoring.evaluate import Evaluation
from pyro_pac2m.scoring.subject import Subject
from pyro_pac2m.tools.comparison.data_tape import have_equal_values
from pyro_pac2m.tools.comparison.evidence import LEAST_UNITS
from pyro_pac2m.tools.comparison.survey import Survey

# Two models may compute the same values in other ways, and so round them differently in single
# precision. This is relative to the values' size.
_ROUNDING = 1e-5
# Rows that coincide prove nothing unless this share of them are unique, since the estimate of a
# small share is rough, and unless chance would give that only once in a million comparisons.
_LEAST_UNIQUE, _NO_CHANCE = 0.5, 1e-6


def check_alike(surveys: Mapping[Any, Survey]) -> None:
    """Refuse models that would score different things on the same data."""
    check_same_subject({name: each.subject for name, each in surveys.items()})
    located = {name: each.located.rows for name, each in surveys.items()}
    first_rows = {name: rows[0] for name, rows in located.items() if rows is not None}
    for (name, rows), (other_name, other_rows) in combinations(first_rows.items(), 2):
        if not torch.equal(rows, other_rows):
            raise _different_points(name, other_name, "they are of other rows")


def check_same_subject(subjects: Mapping[Any, Subject]) -> None:
    """Refuse scores of different points, and a density against probabilities."""
    for (name, ours), (other_name, theirs) in combinations(subjects.items(), 2):
        if len(ours.values) != len(theirs.values):
            counts = f"{len(ours.values)} against {len(theirs.values)}"
            raise _different_points(name, other_name, counts)
        if (point := _first_difference(ours.values, theirs.values)) is not None:
            raise _different_points(name, other_name, f"they observe other values at point {point}")
        if (point := _first_difference(ours.is_density, theirs.is_density)) is not None:
            dense, discrete = (name, other_name) if ours.is_density[point] else (other_name, name)
            raise ValueError(
                f"'{dense}' scores a density and '{discrete}' a probability, first at point "
                f"{point}. A density has units and can exceed one, so the two cannot be ranked. "
                f"Let '{dense}' score the probability of each value's bin, in a pyro.factor inside "
                "its plate. A plain difference of two cdfs rounds to zero in the tails, so take "
                "the form in the manual's recipe 'A continuous model of counts'."
            )


def check_outcomes_are_new(train: Survey, test: Survey) -> None:
    """Refuse test data under which the model observes its training outcomes again.

    Equal values alone do not show that, since sorted labels may be equal in both parts. They do if
    they are measurements, or if the model does not take them from its arguments.
    """
    trained = {site.name: site for site in train.recording.modelled}
    for site in test.recording.modelled:
        if site.name not in trained or not _observe_the_same(site, trained[site.name]):
            continue
        if site.name in test.plan.observed_elsewhere:
            raise ValueError(
                f"'{site.name}' observes the same values in test as in train, so its score would "
                "not be held-out. The model takes them from elsewhere than its arguments, as under "
                "poutine.condition. Give it all the data and pass folds=5 in place of test, or let "
                "it take the values as an argument. If they are not meant to be scored, leave the "
                "site out of data_sites=[...]."
            )
        if site.name in test.plan.data and _are_measurements(site):
            raise _not_held_out(f"'{site.name}' observes the same values in test as in train")
    ours, theirs = (list(map(digest, leaves_in(s.recording.call[2:]))) for s in (train, test))
    if ours == theirs and None not in ours:
        raise _not_held_out("test holds the same arguments as train")


def check_rows_are_new(train: Batches, test: Batches, tested: Subject) -> None:
    """Refuse test rows that all train too, in any order, or that include all the training rows.

    :param tested: What the test data are scored on. Labels may coincide throughout by design, as on
        one grid of doses, so this judges only outcomes that take many values.
    """
    outcomes = tested.values[~tested.values.isnan()]
    if train.single is None or test.single is None or len(outcomes.unique()) < LEAST_UNITS:
        return
    (train_rows, settings), (test_rows, test_settings) = map(_rows_and_settings, (train, test))
    if settings != test_settings:  # such an argument may choose among the rows
        return
    if _is_drawn_from(test_rows, train_rows):
        raise _not_held_out("Every row of test is also a row of train")
    if _is_drawn_from(train_rows, test_rows):
        raise _not_held_out("Every row of train is also a row of test")


def check_evaluations(evaluations: Mapping[Any, Evaluation]) -> None:
    """Refuse evaluations of the training data, or of guides that share their parameters."""
    for name, evaluation in evaluations.items():
        if evaluation.is_of_training_data:
            raise ValueError(
                f"'{name}' was evaluated on the data that its guide was trained on, which favours "
                "whatever overfits. Evaluate on held-out data, or let compare cross-validate."
            )
        if len(gaps := evaluation.pointwise.isnan().nonzero()):
            raise ValueError(
                f"The score of '{name}' is NaN at point {int(gaps[0])}. Its training has probably "
                "diverged, so train it again with a lower learning rate, or leave it out."
            )
    for (name, ours), (other_name, theirs) in combinations(evaluations.items(), 2):
        if shared := _shared_parameters(ours, theirs):
            raise ValueError(
                f"'{name}' and '{other_name}' were evaluated with the same {shared}. Guides whose "
                "parameters have the same names share them through Pyro's store, as two autoguides "
                "of one class do, so both scores are those of the guide that was trained last. "
                "Call pyro.clear_param_store() before each loop, and evaluate right after it."
            )


def subject_or_stand_in(evaluation: Evaluation) -> Subject:
    """What the score is of. For one that an earlier release stored, as much as its errors show."""
    if evaluation.subject is not None:
        return evaluation.subject
    unknown = torch.full(evaluation.pointwise.shape, torch.nan, dtype=torch.float64, device="cpu")
    tables = list(evaluation.errors.values())
    has_one_value_each = len(tables) == 1 and tables[0].shape == (len(unknown), 4)
    return Subject(tables[0][:, 3] if has_one_value_each else unknown, unknown)


def _shared_parameters(ours: Evaluation, theirs: Evaluation) -> str | None:
    """What shows that the two have read one set of parameters, in words."""
    if ours.subject is None or theirs.subject is None:  # an earlier release kept no digests
        return "scores" if torch.equal(ours.pointwise.cpu(), theirs.pointwise.cpu()) else None
    digests, other_digests = ours.parameter_digests, theirs.parameter_digests
    names = [name for name in digests if name in other_digests]
    # Some may be equal by right, if one loop went on from the other and trained only the rest.
    if names and all(digests[name] == other_digests[name] for name in names):
        return f"values of '{names[0]}'" + (" and other parameters" if names[1:] else "")
    return None


def _first_difference(first: Tensor, second: Tensor) -> int | None:
    """The first position at which both are known and differ by more than rounding."""
    first, second = first.double(), second.double()
    size = first.abs() + first.abs().nanmedian()
    positions = ((first - second).abs() > _ROUNDING * size).nonzero()
    return int(positions[0]) if len(positions) else None


def _observe_the_same(site: Site, other: Site) -> bool:
    """Whether the two sites have equal values, and some cell that neither of them masks."""
    if site.value is None or other.value is None or site.value.shape != other.value.shape:
        return False
    ours, theirs = elements_by_cell(site, site.value), elements_by_cell(other, other.value)
    if not have_equal_values(ours, theirs):
        return False
    return bool((present_cells(site) & present_cells(other)).any())


def _are_measurements(site: Site) -> bool:
    """Whether most of the site's values differ, so that no chance could give them twice."""
    assert site.value is not None
    return len(site.value.cpu().unique()) >= max(LEAST_UNITS, site.value.numel() / 2)


def _rows_and_settings(data: Batches) -> tuple[list[Any], list[str | None]]:
    """A digest of each row of one call's longest arrays, and of each of its other arguments."""
    num_rows = longest(data.single)
    hashes = [_row_hashes(array) for array in arrays_in(data.single) if len(array) == num_rows]
    others = map_arrays(lambda array: None if len(array) == num_rows else array, data.single)
    return list(zip(*hashes, strict=True)), list(map(digest, leaves_in(others)))


def _row_hashes(array: Any) -> list[Any]:
    if isinstance(array, Tensor) and array.layout is torch.strided:
        rows = array.detach().cpu()[..., None].flatten(1)
        rows = rows.clone(memory_format=torch.contiguous_format)
        return [hash(row.tobytes()) for row in rows.view(torch.uint8).numpy()]
    if isinstance(array, pd.DataFrame | pd.Series):
        array = array.to_numpy()
    if isinstance(array, np.ndarray | list):
        return [digest(row) or object() for row in array]
    return [object() for _ in range(len(array))]  # rows that cannot be read equal no others


def _is_drawn_from(rows: list[Any], pool: list[Any]) -> bool:
    """Whether all the rows are in the pool, where new rows could not all be so by chance.

    By Good and Turing's rule, a new row is unlike all of the pool about as often as the pool's own
    rows are unlike all its others.
    """
    counts, distinct = Counter(pool), set(rows)
    if not distinct or not distinct <= counts.keys():
        return False
    share_of_unique = sum(count == 1 for count in counts.values()) / len(pool)
    return share_of_unique >= _LEAST_UNIQUE and (1 - share_of_unique) ** len(distinct) < _NO_CHANCE


def _not_held_out(why: str) -> ValueError:
    return ValueError(
        f"{why}, so the scores would not be held-out, and would favour whatever overfits. Pass "
        "other rows as test, or folds=5 in its place."
    )


def _different_points(name: Any, other_name: Any, why: str) -> ValueError:
    return ValueError(
        f"'{name}' and '{other_name}' score different points ({why}), so their scores cannot be "
        "compared. Let both observe the same values, in the same order, units and plates, or "
        "choose what counts with data_sites=[...] and data_plates=[...]."
    )
