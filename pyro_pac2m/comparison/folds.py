"""Splits the rows of the data for cross-validation."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m.arguments import checked_count
from pyro_pac2m.data.batches import Batch, Batches
from pyro_pac2m.tensors import map_tensors, tensors_in


class Split(NamedTuple):
    train: Batches
    test: Batches
    #: The test rows' positions in the data, under cross-validation.
    rows: np.ndarray | None = None
    #: Their groups, if groups are kept together.
    groups: np.ndarray | None = None
    #: The data before they were split.
    whole: Batches | None = None


def make_splits(train: Any, test: Any, folds: int | None, groups: Any) -> list[Split]:
    if (test is None) == (folds is None):
        raise ValueError("Pass either test data or folds=K, to have held-out points to score.")
    data = Batches(train, "train")
    if folds is None:
        if groups is not None:
            raise ValueError("groups says which rows stay together in a fold, so it needs folds=K.")
        return [Split(data, Batches(test, "test"))]
    if data.single is None:
        raise ValueError("folds needs train as a tuple or dict of arrays, not as batches.")

    arrays = [tensor for tensor in tensors_in(data.single) if tensor.dim()]
    if not arrays:
        raise ValueError("folds needs arrays in train to split. Pass the data as arguments.")
    num_rows = max(map(len, arrays))
    labels = np.arange(num_rows) if groups is None else pd.factorize(np.asarray(groups))[0]
    if len(labels) != num_rows or (labels < 0).any():
        raise ValueError(f"groups needs one label, not missing, for each of the {num_rows} rows.")
    num_units = labels.max() + 1
    if checked_count("folds", folds, least=2) > num_units:
        unit = "rows" if groups is None else "groups"
        raise ValueError(f"folds={folds} is more than the {num_units} {unit}. Use fewer folds.")

    fold_of_row = (np.random.default_rng(0).permutation(num_units) % folds)[labels]
    splits = []
    for fold in range(folds):
        held, kept = np.flatnonzero(fold_of_row == fold), np.flatnonzero(fold_of_row != fold)
        parts = (Batches(_take(data.single, rows, num_rows)) for rows in (kept, held))
        splits.append(
            Split(next(parts), next(parts), held, None if groups is None else labels[held], data)
        )
    return splits


def _take(batch: Batch, rows: np.ndarray, num_rows: int) -> Batch:
    def take(tensor: Tensor) -> Tensor:
        return tensor[torch.from_numpy(rows)] if tensor.shape[:1] == (num_rows,) else tensor

    return map_tensors(take, batch)
