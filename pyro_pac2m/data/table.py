"""The rows of the data: their number and index, what the user gives for each, and their parts."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyro_pac2m._runtime.containers import (
    arrays_in,
    column_digests,
    concatenated,
    digest,
    map_arrays,
    picked,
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


def longest(batch: Any) -> int:
    """The length of the longest array."""
    return max(map(len, arrays_in(batch)), default=0)


def taken(data: Batches, rows: np.ndarray) -> Batches:
    """These rows of one call's longest arrays, beside its other arguments."""
    count = longest(data.single)
    return data.like(map_arrays(lambda a: picked(a, rows) if len(a) == count else a, data.single))


def doubled(batch: Batch, num_rows: int) -> Batch:
    """The batch with all its rows twice, which keeps any cycle that they have, such as weeks."""
    return map_arrays(lambda a: concatenated([a, a]) if len(a) == num_rows else a, batch)


def joined(batches: Iterable[Batch], most_rows: float) -> Batch | None:
    """One call with the rows of the batches' longest arrays, beside the first's other arguments.

    It is None if there are more rows than that, or if the batches differ in more than their rows.
    """
    parts, total = [], 0
    for batch in batches:
        parts.append(batch)
        if (total := total + longest(batch)) > most_rows:
            return None
    lengths = list(map(longest, parts))

    def join(arrays: tuple[Any, ...]) -> Any:
        if list(map(len, arrays)) == lengths:
            return concatenated(arrays)
        if len(set(map(digest, arrays))) > 1:
            raise ValueError("an argument differs, and does not hold the rows")
        return arrays[0]

    try:
        whole = iter([join(arrays) for arrays in zip(*map(arrays_in, parts), strict=True)])
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None
    return map_arrays(lambda _: next(whole), parts[0])


def check_begins_with(model: Callable[..., Any], batch: Batch, past: Batch) -> None:
    """Refuse arguments that do not begin with those of the past."""
    new, old = (_by_name(model, arguments) for arguments in (batch, past))
    for name in new.keys() & old.keys():
        for ours, theirs in zip(arrays_in(new[name]), arrays_in(old[name]), strict=False):
            is_tensor = isinstance(ours, Tensor) and ours.dim() == np.ndim(theirs)
            start = ours[tuple(map(slice, np.shape(theirs)))] if is_tensor else ours[: len(theirs)]
            if not {*column_digests(start)} <= {*column_digests(theirs)}:
                raise ValueError(
                    f"With past=..., the data must begin with the training rows, but their "
                    f"'{name}' does not. Pass those rows followed by their future. To give the "
                    "training rows other inputs, pass their observed values too."
                )


def _by_name(model: Callable[..., Any], batch: Batch) -> dict[str, Any]:
    function = model.forward if isinstance(model, nn.Module) else model
    return inspect.signature(function).bind_partial(*batch.args, **batch.kwargs).arguments
