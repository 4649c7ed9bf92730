"""Turns the arguments ``folds`` and ``groups`` into positions to train on and to hold out."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from pyro_pac2m._runtime.arguments import checked_count
from pyro_pac2m._runtime.containers import arrays_in
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.table import Table
from pyro_pac2m.scoring.subject import Subject


class Split(NamedTuple):
    """The positions of the rows that train, and of those that are scored."""

    kept: np.ndarray
    held: np.ndarray


class Splitting:
    """The user's ``folds`` and ``groups``, to be applied once the number of rows is known.

    :param data: The data, in which ``groups`` may name a column.
    """

    def __init__(self, folds: Any, groups: Any, data: Batches) -> None:
        self._is_splitter = hasattr(folds, "split") and not isinstance(folds, str | Tensor)
        is_pairs = isinstance(folds, Iterable) and not (self._is_splitter or isinstance(folds, str))
        self._is_number = not (self._is_splitter or is_pairs)
        if self._is_number:
            folds = checked_count("folds", folds, least=2)
        # A generator can be read only once, and masks may be needed after slices were tried.
        self._folds: Any = list(folds) if is_pairs else folds
        self._groups, self._data = groups, data
        # By the number of rows. A splitter may shuffle anew in each call, and all models need the
        # same folds.
        self._given_splits: dict[int, list[Split]] = {}

    @property
    def refers_to_rows(self) -> bool:
        """Whether the user has said anything about rows. A plain number of folds does not."""
        return not self._is_number or self._groups is not None

    def group_codes(self, num_rows: int) -> np.ndarray | None:
        """A number for each row's group. None without ``groups``."""
        labels = self._labels(num_rows)
        return None if labels is None else pd.factorize(labels)[0]

    def splits(self, num_rows: int, point_rows: np.ndarray | None, subject: Subject) -> list[Split]:
        """One for each fold.

        :param point_rows: Each point's row, if known. With the ``subject``, it tells a splitter
            the observed values, by which it may stratify.
        """
        if self._is_number:
            codes = self.group_codes(num_rows)
            if codes is None:
                return self.at_random(np.arange(num_rows), "rows")
            return self.at_random(codes, "groups")
        if num_rows in self._given_splits:
            return self._given_splits[num_rows]
        pairs = self._folds
        if self._is_splitter:
            values = self._values_of_rows(num_rows, point_rows, subject)
            pairs = self._folds.split(np.arange(num_rows)[:, None], values, self._labels(num_rows))
        splits = [_checked_split(pair, fold, num_rows) for fold, pair in enumerate(pairs)]
        if not splits:
            raise ValueError("folds gives no pair of train and test rows. Has it been used up?")
        self._given_splits[num_rows] = splits
        return splits

    def at_random(self, units: np.ndarray, plural: str) -> list[Split]:
        """Deal the units out to the number of folds, the same way in every call.

        :param units: For each position, the number of its unit, from zero.
        :param plural: What the units are, for a message.
        """
        num_folds, num_units = self._folds, units.max() + 1
        if num_folds > num_units:
            raise ValueError(
                f"folds={num_folds} is more than the {num_units} {plural}. Use fewer folds."
            )
        fold_of = (np.random.default_rng(0).permutation(num_units) % num_folds)[units]
        return [
            Split(np.flatnonzero(fold_of != fold), np.flatnonzero(fold_of == fold))
            for fold in range(num_folds)
        ]

    def _labels(self, num_rows: int) -> np.ndarray | None:
        if self._groups is None:
            return None
        column = Table(self._data).column("groups", self._groups, num_rows)
        if column.shape[1] > 1:
            raise ValueError("groups needs one label for each row here, so pass a single column.")
        return column.to_numpy()[:, 0]

    def _values_of_rows(
        self, num_rows: int, point_rows: np.ndarray | None, subject: Subject
    ) -> np.ndarray | None:
        """The value that each row observes. Where there is no single one, the last column."""
        observed = subject.values.numpy()
        is_one_each = point_rows is not None and len(np.unique(point_rows)) == len(observed)
        if is_one_each and not np.isnan(observed).any():
            values = np.full(num_rows, observed.min())  # a row without a point may go anywhere
            values[point_rows] = observed
            return values
        columns = [a for a in arrays_in(self._data.single) if np.shape(a) == (num_rows,)]
        return _as_numpy(columns[-1]) if columns else None


def _checked_split(pair: Any, fold: int, num_rows: int) -> Split:
    try:
        kept, held = (
            np.arange(num_rows)[part if isinstance(part, slice) else _as_numpy(part)]
            for part in pair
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
    # Torch cannot take a view that runs backwards. Masks score the rows in the data's order.
    return Split(kept.copy(), np.sort(held))


def _as_numpy(array: Any) -> np.ndarray:
    """NumPy cannot read a tensor on an accelerator."""
    return array.detach().cpu().numpy() if isinstance(array, Tensor) else np.asarray(array)
