"""Splits the rows of the data for cross-validation."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from pyro_pac2m._runtime.arguments import checked_count
from pyro_pac2m._runtime.containers import arrays_in
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.rows import longest, taken
from pyro_pac2m.data.table import Table


@dataclass(frozen=True)
class Split:
    """Data to train on, and data to score."""

    train: Batches
    test: Batches
    #: Under cross-validation: all the rows, and the positions of the two parts among them.
    whole: Batches | None = None
    train_rows: np.ndarray | None = None
    test_rows: np.ndarray | None = None
    #: With ``groups``: a number for each row's group.
    labels: np.ndarray | None = None

    def with_past(self, latent: str) -> "Split":
        """The split whose test data begin with the training data, for this latent's sake."""
        if self.whole is None or self.train_rows is None or self.test_rows is None:
            if self.train.single and self.test.single:
                return self
        elif (np.diff(rows := np.concatenate([self.train_rows, self.test_rows])) == 1).all():
            return replace(self, test=taken(self.whole, rows), test_rows=rows)
        raise ValueError(
            f"'{latent}' has one value for each training row or step in time, which held-out rows "
            f"must not borrow. For unrelated rows, pass from_prior=['{latent}'], or a pattern. For "
            "a series, let each fold's test rows directly follow its training rows, or pass the "
            "whole series as one tuple of test data."
        )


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
    if data.single is None or not (count := longest(data.single)):
        raise ValueError("folds needs train as a tuple or dict of arrays, which it can split.")
    if groups is not None:
        column = Table(data).column("groups", groups, count)
        if column.shape[1] > 1:
            raise ValueError("groups needs one label for each row here, so pass a single column.")
        groups = column.to_numpy()[:, 0]
    labels, splits = None if groups is None else pd.factorize(groups)[0], []
    for fold, pair in enumerate(_pairs(folds, data, groups, observed)):
        kept, held = _checked_pair(pair, fold, count)
        splits.append(Split(taken(data, kept), taken(data, held), data, kept, held, labels))
    if not splits:
        raise ValueError("folds gives no pair of train and test rows. Has it been used up?")
    return splits


def _pairs(folds: Any, data: Batches, groups: Any, observed: Callable[[Batches], Any]) -> Any:
    positions = np.arange(longest(data.single))
    if hasattr(folds, "split") and not isinstance(folds, str | Tensor):
        values = observed(data)
        if values is None:  # the last column stands in, where the model observes no single value
            columns = [a for a in arrays_in(data.single) if np.shape(a) == positions.shape]
            values = next((a.cpu() if isinstance(a, Tensor) else a for a in columns[::-1]), None)
        return folds.split(
            positions[:, None], values if values is None else np.ravel(values), groups
        )
    if isinstance(folds, Iterable) and not isinstance(folds, str):
        return folds
    labels = positions if groups is None else pd.factorize(groups)[0]
    num_units = labels.max() + 1
    if checked_count("folds", folds, least=2) > num_units:
        unit = "rows" if groups is None else "groups"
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
