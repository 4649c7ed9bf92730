"""Turns arrays and frames into tensors, and refuses those whose labels disagree."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_numeric_dtype

from pyro_pac2m._runtime.messages import warn

#: For each argument that was a frame, by its position or keyword: the frame's columns.
Columns = dict[int | str, list[Any]]
#: Single precision has only about a hundred values within this share of a number's size.
_TOO_NARROW = 1e-5
#: A column whose spread is below this share of its size is a constant, up to double's rounding.
_ONLY_ROUNDING = 1e-13


class Batch(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def as_arguments(item: Any) -> Batch:
    """The arguments in one item of the user's data.

    A mapping holds keyword arguments, and a tuple or list positional ones. All else is one
    argument.
    """
    if isinstance(item, Batch):
        return item
    if isinstance(item, Mapping):
        return Batch((), dict(item))
    return Batch(tuple(item) if isinstance(item, tuple | list) else (item,), {})


def converted(batch: Batch, name: str, columns: Columns) -> Batch:
    """The batch with tensors in place of its NumPy arrays and pandas objects.

    :param name: What messages call the data.
    :param columns: A frame is put in the order of its entry here. One that has none is added.
    """
    named: dict[Any, Any] = {**dict(enumerate(batch.args)), **batch.kwargs}
    _check_indexes({f"{name}[{key!r}]": value for key, value in named.items()})
    # A frame may have been passed by position in training, and by keyword now.
    unclaimed = [names for key, names in columns.items() if key not in named]
    for key, value in named.items():
        label = f"{name}[{key!r}]"
        if isinstance(value, pd.DataFrame):
            if key not in columns:
                columns[key] = _claim(list(value.columns), unclaimed)
            value = _in_order(value, columns[key], label)
        named[key] = _tensor(value, label)
    return Batch(tuple(named.pop(position) for position in range(len(batch.args))), named)


def _check_indexes(named: dict[str, Any]) -> None:
    """Refuse pandas objects of one length whose indexes differ, since tensors pair by position."""
    first: dict[int, tuple[str, pd.Index]] = {}
    for label, value in named.items():
        if isinstance(value, pd.DataFrame | pd.Series):
            other, index = first.setdefault(len(value), (label, value.index))
            if not index.equals(value.index):
                raise ValueError(
                    f"{other} and {label} have as many rows but not the same index. To pair them "
                    "by label, align them first, as in y.loc[x.index]. To pair them by position, "
                    "pass one of them .to_numpy()."
                )


def _claim(names: list[Any], unclaimed: list[list[Any]]) -> list[Any]:
    """Take the known columns that share most names with these. Without any, these are new."""

    def likeness(known: list[Any]) -> tuple[int, int]:
        return len({*known} & {*names}), -len(known)

    best = max(unclaimed, key=likeness, default=[])
    if not {*best} & {*names}:
        return names
    unclaimed.remove(best)
    return best


def _in_order(frame: pd.DataFrame, expected: list[Any], label: str) -> Any:
    """The frame with the ``expected`` columns. Renamed ones only warn, and other changes raise."""
    names = list(frame.columns)
    if names != expected and set(names) == set(expected) and frame.columns.is_unique:
        return frame[expected]
    if names != expected:
        message = (
            f"{label} has other columns than the training data: it lacks "
            f"{[name for name in expected if name not in names]}, and adds "
            f"{[name for name in names if name not in expected]}."
        )
        has_moved = any(a != b and a in expected for a, b in zip(names, expected, strict=False))
        if has_moved or len(names) != len(expected):
            raise ValueError(f"{message} Give it the same ones, as with .reindex(columns=...).")
        warn(f"{message} They are matched by position. If that is right, rename them.")
    return frame


def _tensor(value: Any, name: str) -> Any:
    """An array or a pandas object as a tensor, and any other value as it is.

    Frames and real numbers get torch's default dtype. Integers and booleans keep their kind.
    """
    if isinstance(value, pd.api.extensions.ExtensionArray) and is_numeric_dtype(value.dtype):
        value = pd.Series(value)
    columns = value.columns.tolist() if isinstance(value, pd.DataFrame) else None
    if isinstance(value, pd.DataFrame | pd.Series):
        value = _array(value, name)
    if not isinstance(value, np.ndarray):
        return value
    if np.ma.is_masked(value):
        raise ValueError(
            f"{name} is a masked array, and a tensor would lose its mask. Drop the masked rows, or "
            "pass both array.filled(0) and ~array.mask, and give the latter to poutine.mask."
        )
    dtypes = {"f": torch.get_default_dtype(), "i": torch.long, "u": torch.long, "b": torch.bool}
    if value.dtype.kind not in dtypes:
        raise TypeError(
            f"{name} is an array of {value.dtype}. Convert it to numbers, or pass convert=False "
            "if the model wants it as it is."
        )
    if value.dtype == np.float64 and dtypes["f"] is torch.float32 and value.size > 1:
        _check_precision(value.reshape(len(value), -1), name, columns)
    return torch.tensor(np.array(value, order="C"), dtype=dtypes[value.dtype.kind])


def _check_precision(table: np.ndarray, name: str, columns: list[Any] | None) -> None:
    """Warn of a column, such as a time stamp, whose spread is small beside its size."""
    low, high = np.fmin.reduce(table), np.fmax.reduce(table)
    with np.errstate(all="ignore"):
        share = (high - low) / np.maximum(abs(low), abs(high))
    for place in np.flatnonzero((share > _ONLY_ROUNDING) & (share < _TOO_NARROW)):
        exact = np.unique(table[:, place])
        if len(rounded := np.unique(exact.astype(np.float32))) < len(exact):
            where = f", column {columns[place] if columns else int(place)!r},"
            warn(
                f"{name}{where if columns or table.shape[1] > 1 else ''} has {len(exact)} "
                f"different values near {exact[0]:.3g}, which float32 merges into {len(rounded)}. "
                "Subtract an offset first, or call torch.set_default_dtype(torch.float64)."
            )
            return


def _array(value: pd.DataFrame | pd.Series, name: str) -> np.ndarray:
    """The numbers of a frame or a series, with NaN for missing values."""
    frame = value if isinstance(value, pd.DataFrame) else value.to_frame()
    if bad := [column for column, dtype in frame.dtypes.items() if not is_numeric_dtype(dtype)]:
        raise TypeError(
            f"{name} has columns that are not numeric: {bad}. Drop them, or encode them: "
            "features with pandas.get_dummies, and group labels, before you split the rows, with "
            "pandas.factorize(labels, use_na_sentinel=False)[0], which gives a missing label a "
            "group of its own. If the model reads the frame, pass convert=False."
        )
    if isinstance(value, pd.Series) and value.dtype.kind in "biu" and not value.hasnans:
        return value.to_numpy(bool if value.dtype.kind == "b" else int)
    return value.to_numpy(float, na_value=np.nan)
