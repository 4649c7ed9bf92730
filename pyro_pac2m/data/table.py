"""The rows of the data: their number, their index, and what the user gives for each."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m._runtime.containers import (
    arrays_in,
)
from pyro_pac2m._runtime.messages import warn
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.conversion import Batch, as_arguments

_FEW_GROUPS = 15
_LABELLED = (pd.DataFrame, pd.Series)


class Table:
    """The rows of some batches. Make this before they are read, since that drops their index."""

    def __init__(self, batches: Batches) -> None:
        self._batches, self._indexes = batches, list[list[pd.Index]]()
        if batches.single is not None:
            self._note(batches.given)
        elif isinstance(batches.source, Iterator):
            batches.source = map(self._note, batches.source)
        elif isinstance(batches.source, list):
            for item in batches.source:
                self._note(item)

    def index(self, count: int) -> pd.Index:
        """That of the frames with so many rows. Without any, the rows' positions."""
        found = self._labels(count)
        return pd.RangeIndex(count) if found is None else found

    def column(self, name: str, values: Any, count: int) -> pd.DataFrame:
        """The argument ``name``, with a line for each row. Pandas objects are matched by index.

        :param values: They may also be the name of a column or keyword of the data.
        """
        if self._batches.in_order().is_shuffled:
            raise ValueError(f"{name} cannot follow a loader's sampler. Pass the rows in order.")
        values = self._named(name, values, count) if isinstance(values, str) else values
        values = values.detach().cpu().numpy() if isinstance(values, Tensor) else values
        frame = pd.DataFrame(values) if np.ndim(values) else pd.DataFrame()
        frame = values.to_frame(index=False) if isinstance(values, pd.MultiIndex) else frame
        index = self._labels(count) if isinstance(values, _LABELLED) else None
        if index is not None and not index.equals(frame.index):
            if not (frame.index.is_unique and index.isin(frame.index).all()):
                raise ValueError(
                    f"{name} has another index than {self._batches.name}, so it cannot be matched "
                    f"to the rows. To pair them by position, pass {name}.to_numpy()."
                )
            frame = frame.loc[index]
        if len(frame) != count:
            raise ValueError(
                f"{name} needs one value for each of the {count} rows, and has {len(frame)}. Pass "
                "a column, the name of one, or a frame of several."
            )
        if len(gaps := frame.index[frame.isna().any(axis=1)]):
            raise ValueError(
                f"{name} has a missing value in row {gaps.tolist()[0]!r} ({len(gaps)} in all). "
                "Fill them in."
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

    def _named(self, argument: str, name: str, count: int) -> Any:
        args, kwargs = self._batches.given or Batch((), {})
        frames = (pd.DataFrame(a) for a in arrays_in((args, kwargs)) if isinstance(a, _LABELLED))
        found = [kwargs[name]] if name in kwargs else []
        found += [frame[name] for frame in frames if name in frame and len(frame) == count]
        if not found:
            raise ValueError(
                f"{argument}={name!r} is no column or keyword of {self._batches.name}. Pass the "
                f"values themselves, as in {argument}=frame[{name!r}]."
            )
        return found[0]

    def _note(self, item: Any) -> Any:
        arrays = arrays_in(as_arguments(item))
        self._indexes.append([array.index for array in arrays if isinstance(array, _LABELLED)])
        return item

    def _labels(self, count: int) -> pd.Index | None:
        whole = (first.append(rest) for first, *rest in zip(*self._indexes, strict=False))
        return next((index for index in whole if len(index) == count), None)
