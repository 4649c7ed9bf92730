"""Treats tensors, arrays, frames and lists alike: their rows, and digests of their contents."""

import hashlib
import io
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor


def is_array(value: Any) -> bool:
    """Whether the value has rows: a tensor, array, frame or column, or a list of plain values."""
    if isinstance(value, list):
        return bool(value) and (type(value[0]) is list or not arrays_in(value[0]))
    return hasattr(value, "__array__") and len(getattr(value, "shape", ())) > 0


def arrays_in(value: Any) -> list[Any]:
    """Each array inside tuples, lists and mappings, in order."""
    found: list[Any] = []
    map_arrays(found.append, value)
    return found


def map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of the containers, with ``function`` applied to each array."""
    if is_array(value):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_arrays(function, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_arrays(function, item) for item in value))
    if type(value) in (tuple, list):
        return type(value)(map_arrays(function, item) for item in value)
    return value


def picked(array: Any, rows: np.ndarray) -> Any:
    """The rows at these positions, in a container of the same kind and on the same device."""
    if isinstance(array, Tensor):
        index = torch.as_tensor(rows, device=array.device)
        return array.index_select(0, index) if array.is_sparse else array[index]
    if isinstance(array, list):
        return [array[row] for row in rows]
    return array.iloc[rows] if isinstance(array, pd.DataFrame | pd.Series) else array[rows]


def concatenated(parts: Sequence[Any]) -> Any:
    """The rows of arrays of one kind, one after another."""
    first = parts[0]
    if isinstance(first, Tensor):
        return torch.cat(list(parts))
    if isinstance(first, pd.DataFrame | pd.Series):
        return pd.concat(parts, ignore_index=not parts[0].index.name)
    if isinstance(first, list):
        return [row for part in parts for row in part]
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    library = sys.modules[type(first).__module__.partition(".")[0]]
    return library.concat(parts)  # as polars has


def column_digests(array: Any) -> Iterator[bytes]:
    """A hash of each of the array's columns of numbers, the same in any container and precision."""
    if hasattr(array, "columns"):
        for name in dict.fromkeys(array.columns):
            column = array[name]
            yield from column_digests(column.to_numpy())
        return
    table = _numbers(array)
    if table is not None and table.ndim and table.size:
        # Single precision, so that a column has the same hash after it has become a tensor.
        columns = table.reshape(len(table), -1).T.astype(np.float32, order="C")
        yield from (hashlib.sha256(column.data).digest() for column in columns)


def digest(value: Any) -> str | None:
    """A hash of all of the value, which is the same for equal numbers in any array.

    It is None for an object that cannot be read.
    """
    table = _numbers(value)
    if table is not None:
        numbers = np.where(np.isnan(table), np.nan, table + 0.0)  # one NaN, and one zero
        return f"{table.shape} {hashlib.sha256(np.ascontiguousarray(numbers).data).hexdigest()}"
    if isinstance(value, Tensor):
        entries = value.detach().to_sparse_coo().coalesce()
        return f"{digest(entries.indices())} {digest(entries.values())}"
    contents = io.BytesIO()
    try:
        _Contents(contents).dump(np.asarray(value).tolist() if is_array(value) else value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError):
        return None  # these are the ways in which pickle refuses an object
    return hashlib.sha256(contents.getbuffer()).hexdigest()


def _numbers(value: Any) -> np.ndarray | None:
    """The value as an array of doubles. None if it is sparse, or no array of numbers."""
    if isinstance(value, Tensor):
        if value.layout is not torch.strided:
            return None
        tensor = value.detach().cpu()
        return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().numpy()
    try:
        return np.asarray(value, float) if is_array(value) else None
    except (RuntimeError, TypeError, ValueError):  # it holds text, objects or ragged lists
        return None


class _Contents(pickle.Pickler):
    """Pickles only an object's contents.

    A plain pickle also depends on where tensors lie in memory, and on which objects are shared.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # which writes a shared object out each time

    def persistent_id(self, item: Any) -> str | None:
        return digest(item) if isinstance(item, Tensor) else None
