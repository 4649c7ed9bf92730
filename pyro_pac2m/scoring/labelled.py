"""What the user gives for each row, such as labels and weights, and the rows' own index."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m._runtime.containers import arrays_in
from pyro_pac2m._runtime.messages import warn
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.conversion import as_arguments
from pyro_pac2m.data.groups import named_column

_FEW_GROUPS = 15


class FrameIndex:
    """The index of the frames among the data. Make this before the batches are read."""

    def __init__(self, batches: Batches) -> None:
        self._batches, self._indexes = batches, list[list[pd.Index]]()
        if batches.single is not None:
            self._note(batches.given)
        elif isinstance(batches.source, Iterator):
            batches.source = map(self._note, batches.source)
        elif isinstance(batches.source, list):
            for item in batches.source:
                self._note(item)

    def of(self, count: int) -> pd.Index:
        """That of so many rows. Without frames, their positions."""
        found = self._found(count)
        return pd.RangeIndex(count) if found is None else found

    def column(self, name: str, values: Any, count: int) -> pd.DataFrame:
        """An argument with a value for each row, or as a frame several."""
        if isinstance(values, str):
            values = named_column(name, values, self._batches, count)
        values = values.detach().cpu().numpy() if isinstance(values, Tensor) else values
        frame = pd.DataFrame(values) if np.ndim(values) else pd.DataFrame()
        if len(frame) != count or frame.isna().any(axis=None):
            found = f"{len(frame)} values" if np.ndim(values) else f"{values!r}: pass the column"
            raise ValueError(
                f"{name} needs one value, not missing, for each of the {count} rows. Got {found}."
            )
        if self._batches.in_order().is_shuffled:
            raise ValueError(f"{name} cannot follow a loader's sampler. Pass the rows in order.")
        index = self._found(count) if isinstance(values, pd.Series | pd.DataFrame) else None
        if index is not None and not index.equals(frame.index):
            if index.is_unique and index.isin(frame.index).all():
                return frame.loc[index].reset_index(drop=True)
            warn(
                f"{name} has another index than the data, and rows are paired by position. If "
                "that is right, pass it .to_numpy()."
            )
        return frame.reset_index(drop=True)

    def coded(self, name: str, labels: Any, count: int) -> tuple[Tensor, pd.Index]:
        """A number for each row's label, and the labels in order."""
        frame = self.column(name, labels, count)
        grouped = frame.groupby(list(frame.columns), observed=True)
        index = grouped.size().index
        index.names = [None if column == 0 else column for column in index.names]
        return torch.tensor(grouped.ngroup().to_numpy(), device="cpu"), index

    def clusters(self, groups: Any, count: int) -> Tensor:
        """A code for each row. Rows are taken to be independent only where their codes differ."""
        if groups is None:
            return torch.arange(count, device="cpu")
        codes, labels = self.coded("groups", groups, count)
        if len(labels) < 2:
            raise ValueError("groups has a single label, and errors need independent groups.")
        if len(labels) < _FEW_GROUPS:
            warn(f"groups has only {len(labels)} labels, so the errors may well be too small.")
        return codes

    def _note(self, item: Any) -> Any:
        arrays = arrays_in(tuple(as_arguments(item)))
        self._indexes.append([a.index for a in arrays if isinstance(a, pd.DataFrame | pd.Series)])
        return item

    def _found(self, count: int) -> pd.Index | None:
        joined = (first.append(rest) for first, *rest in zip(*self._indexes, strict=False))
        return next((index for index in joined if len(index) == count), None)
