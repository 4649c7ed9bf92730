"""The rows of the data: their number, their index, and what the user gives for each."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m._runtime.containers import arrays_in
from pyro_pac2m._runtime.messages import warn
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.conversion import as_arguments

#: With fewer clusters than this, their errors are known to be too small.
_FEW_GROUPS = 15
_LABELLED = (pd.DataFrame, pd.Series)


class _Notes(NamedTuple):
    """What is kept of one batch, as the user gave it."""

    #: That of each frame or series.
    indexes: list[pd.Index]
    #: By name, the keywords and columns that have it.
    named: dict[str, list[Any]]


class Table:
    """The rows of some batches. Make this before they are read, since that drops their index.

    :param arguments: Those that :meth:`column` will be given. Of several batches, only the columns
        that these name are kept.
    """

    def __init__(self, batches: Batches, arguments: Iterable[Any] = ()) -> None:
        ordered = batches.in_order()
        self._batches, self._is_shuffled = batches, ordered.is_shuffled
        self._names = [argument for argument in arguments if isinstance(argument, str)]
        self._notes: list[_Notes] = []
        source = batches.source
        if batches.single is not None:
            self._note(batches.given)
        elif isinstance(source, Iterator):
            batches.source = map(self._note, source)
        elif isinstance(source, list):
            for item in source:
                self._note(item)
        elif ordered is batches:  # any but a loader that has yet to be put in order
            # Another pass could give another order, so the notes come from the reader's own.
            batches.source = _Watched(source, self._notes.clear, self._note)

    def index(self, count: int) -> pd.Index:
        """That of the frames with so many rows. Without any, the rows' positions."""
        found = self._labels(count)
        return pd.RangeIndex(count) if found is None else found

    def column(self, name: str, values: Any, count: int) -> pd.DataFrame:
        """The argument ``name``, with a line for each row. Pandas objects are matched by index.

        :param values: They may also be the name of a column or keyword of the data.
        :param count: The number of rows.
        """
        if self._is_shuffled:
            raise ValueError(f"{name} cannot follow a loader's sampler. Pass the rows in order.")
        if isinstance(values, str):
            frame = self._named(name, values, count)
        else:
            frame = _as_frame(values)
            frame = self._aligned(name, frame, count) if isinstance(values, _LABELLED) else frame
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
        """A number for each row's label, and the labels in order. Arguments as for ``column``."""
        frame = self.column(name, labels, count)
        positions = list(range(frame.shape[1]))  # since two columns may have one name
        grouped = frame.set_axis(positions, axis=1).groupby(positions, observed=True)
        index = grouped.size().index
        index.names = [None if column == 0 else column for column in frame.columns]
        return torch.tensor(grouped.ngroup().to_numpy(), device="cpu"), index

    def clusters(self, groups: Any, count: int) -> Tensor:
        """A code for each row. Rows are taken to be independent only where their codes differ."""
        codes, labels = self.coded("groups", groups, count)
        if len(labels) < 2:
            raise ValueError("groups has a single label, and errors need independent groups.")
        if len(labels) < _FEW_GROUPS:
            warn(f"groups has only {len(labels)} labels, so the errors may well be too small.")
        return codes

    def _aligned(self, name: str, frame: pd.DataFrame, count: int) -> pd.DataFrame:
        """The frame's lines in the order of the data's index, if the data have one."""
        index = self._labels(count)
        if index is None or index.equals(frame.index):
            return frame
        if not (frame.index.is_unique and index.isin(frame.index).all()):
            raise ValueError(
                f"{name} has another index than {self._batches.name}, so it cannot be matched "
                f"to the rows. To pair them by position, pass {name}.to_numpy()."
            )
        return frame.loc[index]

    def _named(self, argument: str, name: str, count: int) -> pd.DataFrame:
        """The keyword or column of that name, from all the batches."""
        if self._batches.single is not None:
            by_batch = [_having_name(self._batches.given, name)]
        else:
            by_batch = [notes.named.get(name, []) for notes in self._notes]
        found = [pd.concat(map(_as_frame, parts)) for parts in zip(*by_batch, strict=False)]
        if not found:
            raise ValueError(
                f"{argument}={name!r} is no column or keyword of {self._batches.name}. Pass the "
                f"values themselves, as in {argument}=frame[{name!r}]."
            )
        return next((frame for frame in found if len(frame) == count), found[0])

    def _note(self, item: Any) -> Any:
        arrays = arrays_in(as_arguments(item))
        indexes = [array.index for array in arrays if isinstance(array, _LABELLED)]
        # Copies, since a source may fill the same arrays again for its next batch.
        named = {n: [_as_frame(v).copy() for v in _having_name(item, n)] for n in self._names}
        self._notes.append(_Notes(indexes, named))
        return item

    def _labels(self, count: int) -> pd.Index | None:
        by_batch = (notes.indexes for notes in self._notes)
        whole = (first.append(rest) for first, *rest in zip(*by_batch, strict=False))
        return next((index for index in whole if len(index) == count), None)


class _Watched:
    """A source of batches that tells when a pass begins, and shows each batch as it is read."""

    def __init__(self, source: Any, begin: Callable[[], None], note: Callable[[Any], Any]) -> None:
        self._source, self._begin, self._note = source, begin, note

    def __iter__(self) -> Iterator[Any]:
        self._begin()
        return map(self._note, self._source)

    def __len__(self) -> int:
        return len(self._source)


def _having_name(item: Any, name: str) -> list[Any]:
    """The batch's keyword of that name, and then the columns of its frames that have it."""
    batch = as_arguments(item)
    frames = (pd.DataFrame(array) for array in arrays_in(batch) if isinstance(array, _LABELLED))
    keywords = [batch.kwargs[name]] if name in batch.kwargs else []
    return keywords + [frame[name] for frame in frames if name in frame]


def _as_frame(values: Any) -> pd.DataFrame:
    """It is empty for a single value."""
    if isinstance(values, pd.MultiIndex):
        return values.to_frame(index=False, allow_duplicates=True)
    values = values.detach().cpu().numpy() if isinstance(values, Tensor) else values
    return pd.DataFrame(values) if np.ndim(values) else pd.DataFrame()
