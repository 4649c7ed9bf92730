"""Splits the rows of the data for cross-validation."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m._runtime.arguments import checked_count
from pyro_pac2m._runtime.tensors import map_tensors, tensors_in
from pyro_pac2m.data.batches import Batches, is_foreign_frame
from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.data.groups import group_labels


@dataclass(frozen=True)
class Split:
    """Data to train on, and data to score."""

    train: Batches
    test: Batches
    #: Under cross-validation: all the rows, and the positions of the two parts among them.
    table: "Table | None" = None
    train_rows: np.ndarray | None = None
    test_rows: np.ndarray | None = None

    def with_past(self, latent: str) -> "Split":
        """The split whose test data begin with the training data, for this latent's sake."""
        if self.table is None or self.train_rows is None or self.test_rows is None:
            if self.train.single and self.test.single:
                return self
        elif (np.diff(rows := np.concatenate([self.train_rows, self.test_rows])) == 1).all():
            return Split(self.train, self.table.take(rows), self.table, self.train_rows, rows)
        raise ValueError(
            f"'{latent}' has one value for each training row or step in time, which held-out rows "
            f"must not borrow. For unrelated rows, pass from_prior=['{latent}'], or a pattern. For "
            "a series, let each fold's test rows directly follow its training rows, or pass the "
            "whole series as one tuple of test data."
        )


class Table:
    """One call's arguments, whose longest arrays hold the rows."""

    def __init__(self, data: Batches, groups: Any) -> None:
        if data.single is None:
            raise ValueError("folds needs train as a tuple or dict of arrays, not as batches.")
        self._data, self._batch = data, data.single
        values = [*data.single.args, *data.single.kwargs.values()]
        self._arrays = [t for t in tensors_in(values) if t.dim()] + list(filter(_is_array, values))
        if not self._arrays:
            raise ValueError("folds needs arrays in train to split. Pass the data as arguments.")
        self.num_rows = max(map(len, self._arrays))
        #: Each row's group, as the user has labelled it, and as a number.
        self.groups = None if groups is None else group_labels(groups, data, self.num_rows)
        self.labels = None if self.groups is None else pd.factorize(self.groups)[0]

    def take(self, rows: np.ndarray) -> Batches:
        """These rows of the longest arrays, beside the other arguments."""

        def of_tensor(tensor: Tensor) -> Tensor:
            is_split = tensor.shape[:1] == (self.num_rows,)
            return tensor[torch.from_numpy(rows)] if is_split else tensor

        def of(value: Any) -> Any:
            if not (_is_array(value) and len(value) == self.num_rows):
                return map_tensors(of_tensor, value)
            if isinstance(value, list):
                return [value[row] for row in rows]
            return value.iloc[rows] if isinstance(value, pd.DataFrame | pd.Series) else value[rows]

        args, kwargs = self._batch
        part = Batch(tuple(map(of, args)), {key: of(value) for key, value in kwargs.items()})
        return self._data.like(part)

    def target(self) -> Any:
        """The last array with one value per row, for a model that observes no single value."""
        columns = [a for a in self._arrays if len(a) == self.num_rows and np.ndim(a) == 1]
        last = columns[-1] if columns else None
        return last.detach().cpu().numpy() if isinstance(last, Tensor) else last


def make_splits(
    train: Any,
    test: Any,
    folds: Any,
    groups: Any,
    convert: bool,
    observed: Callable[[Batches], np.ndarray | None],
) -> list[Split]:
    """The splits that the arguments of ``compare`` ask for.

    :param observed: Gives each row's observed value, by which a splitter may stratify.
    """
    if (test is None) == (folds is None):
        raise ValueError("Pass either test data or folds=K, to have held-out points to score.")
    data = Batches(train, "train", convert)
    if folds is None:
        if groups is not None:
            raise ValueError(
                "groups labels the rows of train, so it needs folds=K. For a fixed test set, join "
                "it to train, and pass folds=[(train_positions, test_positions)]."
            )
        data.first(0)  # whose columns the test data must have
        return [Split(data, Batches(test, "test", convert, data.columns).fixed())]
    table, splits = Table(data, groups), []
    for fold, pair in enumerate(_pairs(folds, table, lambda: observed(data))):
        kept, held = _checked_pair(pair, fold, table.num_rows)
        splits.append(Split(table.take(kept), table.take(held), table, kept, held))
    if not splits:
        raise ValueError("folds gives no pair of train and test rows. Has it been used up?")
    return splits


def _pairs(folds: Any, table: Table, observed: Callable[[], Any]) -> Iterable[Any]:
    positions = np.arange(table.num_rows)
    if hasattr(folds, "split") and not isinstance(folds, str | Tensor):
        values = observed()
        target = table.target() if values is None else values.reshape(-1)
        return folds.split(positions[:, None], target, table.groups)
    if isinstance(folds, Iterable) and not isinstance(folds, str):
        return folds
    labels = positions if table.labels is None else table.labels
    num_units = labels.max() + 1
    if checked_count("folds", folds, least=2) > num_units:
        unit = "rows" if table.labels is None else "groups"
        raise ValueError(f"folds={folds} is more than the {num_units} {unit}. Use fewer folds.")
    fold_of_row = (np.random.default_rng(0).permutation(num_units) % folds)[labels]
    return [(fold_of_row != fold, fold_of_row == fold) for fold in range(folds)]


def _checked_pair(pair: Any, fold: int, num_rows: int) -> tuple[np.ndarray, np.ndarray]:
    try:
        kept, held = (
            np.arange(num_rows)[p if isinstance(p, slice) else np.asarray(p)] for p in pair
        )
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"Fold {fold} of folds is no pair of train and test positions among the {num_rows} "
            f"rows ({error}). Pass a number, a splitter, or a list of such pairs."
        ) from None
    if kept.ndim != 1 or held.ndim != 1 or not (len(kept) and len(held)):
        raise ValueError(f"Fold {fold} of folds needs a list of rows to train, and one to test.")
    if len(shared := np.intersect1d(kept, held)):
        raise ValueError(f"Fold {fold} of folds has row {shared[0]} in both train and test.")
    return kept, held


def _is_array(value: Any) -> bool:
    """Other than a tensor: what ``convert=False`` leaves, and what is never converted."""
    if isinstance(value, list):
        return not any(isinstance(item, Tensor) and item.dim() for item in value[:1])
    is_known = isinstance(value, pd.DataFrame | pd.Series | np.ndarray) or is_foreign_frame(value)
    return is_known and len(value.shape) > 0
