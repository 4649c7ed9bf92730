"""Turns the arrays and frames among a model's arguments into tensors.

A tensor has no labels, so this is the last place at which they can be used. Columns are put in the
order of the training data, and pandas objects whose rows do not match are refused.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_numeric_dtype

from pyro_pac2m._runtime.messages import warn

#: For each argument that was a frame, by its position or keyword: the frame's columns.
Columns = dict[int | str, list[Any]]
#: A column whose range is below this share of its size may lose values in single precision, which
#: has only about a hundred of them in such a range.
_TOO_NARROW = 1e-5
#: A column whose range is below this share of its size is a constant, up to double's rounding.
_ONLY_ROUNDING = 1e-13


class Batch(NamedTuple):
    """The arguments of one call, as in ``model(*batch.args, **batch.kwargs)``."""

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

    Only the arguments themselves are converted. An array inside a dict or a list stays as it is.

    :param name: What messages call the data, such as ``"validation"``.
    :param columns: The columns that the frames had in the training data, or in an earlier batch. A
        frame is put in that order. The columns of a frame that is not known yet are added here.
    """
    # Each argument under its key, which is its position or its keyword.
    arguments: dict[Any, Any] = {**dict(enumerate(batch.args)), **batch.kwargs}
    labels = {key: f"{name}[{key!r}]" for key in arguments}
    _check_indexes({labels[key]: value for key, value in arguments.items()})
    # A frame may have been passed by position in training, and by keyword now.
    of_absent_frames = [names for key, names in columns.items() if key not in arguments]
    results = {}
    for key, value in arguments.items():
        if isinstance(value, pd.DataFrame):
            if key not in columns:
                columns[key] = _take_best_match(list(value.columns), of_absent_frames)
            value = _in_order(value, columns[key], labels[key])
        results[key] = _as_tensor(value, labels[key])
    args = tuple(results[position] for position in range(len(batch.args)))
    return Batch(args, {keyword: results[keyword] for keyword in batch.kwargs})


def _check_indexes(by_label: dict[str, Any]) -> None:
    """Refuse pandas objects of one length whose indexes differ, since tensors pair by position."""
    first_of_length: dict[int, tuple[str, pd.Index]] = {}
    for label, value in by_label.items():
        if isinstance(value, pd.DataFrame | pd.Series):
            other, index = first_of_length.setdefault(len(value), (label, value.index))
            if not index.equals(value.index):
                raise ValueError(
                    f"{other} and {label} have as many rows but not the same index. To pair them "
                    "by label, align them first, as in y.loc[x.index]. To pair them by position, "
                    "pass one of them .to_numpy()."
                )


def _take_best_match(names: list[Any], candidates: list[list[Any]]) -> list[Any]:
    """The columns to expect of a frame that has these ``names`` and comes under a new key.

    They are those of the candidate that shares most names with it, which is removed from the
    candidates. If none shares a name, the frame is a new one, and keeps its own columns.
    """

    def likeness(candidate: list[Any]) -> tuple[int, int]:
        num_shared = len(set(candidate) & set(names))
        return num_shared, -len(candidate)  # in a tie, the one with the fewest other columns wins

    best = max(candidates, key=likeness, default=[])
    if set(best).isdisjoint(names):
        return names
    candidates.remove(best)
    return best


def _in_order(frame: pd.DataFrame, expected: list[Any], label: str) -> pd.DataFrame:
    """The frame with its columns in the ``expected`` order.

    Columns that have only been renamed are matched by position, with a warning. Any other
    difference raises ValueError.
    """
    names = list(frame.columns)
    if names == expected:
        return frame
    if set(names) == set(expected):
        _check_no_repeats(names, expected, label)
        return frame.loc[:, expected]
    lacking = [name for name in expected if name not in names]
    added = [name for name in names if name not in expected]
    message = (
        f"{label} has other columns than the training data: it lacks {lacking}, and adds {added}."
    )
    has_moved_a_column = any(
        name in expected and name != name_in_training
        for name, name_in_training in zip(names, expected, strict=False)
    )
    if has_moved_a_column or len(names) != len(expected):
        raise ValueError(f"{message} Give it the same ones, as with .reindex(columns=...).")
    warn(f"{message} They are matched by position. If that is right, rename them.")
    return frame


def _check_no_repeats(names: list[Any], expected: list[Any], label: str) -> None:
    """Refuse to match columns by name where one name stands for several of them."""
    for columns in (names, expected):
        if repeated := [name for name, count in Counter(columns).items() if count > 1]:
            raise ValueError(
                f"{label} has the columns {names}, and the training data had {expected}. They "
                f"cannot be matched by name, because several are called {repeated[0]!r}. Give each "
                "column a name of its own, or pass the columns in the order of the training data."
            )


def _as_tensor(value: Any, label: str) -> Any:
    """An array or a pandas object as a tensor, and any other value as it is.

    Real numbers get torch's default dtype, and so does every frame, whatever its columns hold.
    Otherwise integers stay integers and booleans stay booleans, unless some are missing.
    """
    if isinstance(value, pd.api.extensions.ExtensionArray) and is_numeric_dtype(value.dtype):
        value = pd.Series(value)
    columns = value.columns.tolist() if isinstance(value, pd.DataFrame) else None
    if isinstance(value, pd.DataFrame | pd.Series):
        value = _as_array(value, label)
    if not isinstance(value, np.ndarray):
        return value
    if np.ma.is_masked(value):
        raise ValueError(
            f"{label} is a masked array, and a tensor would lose its mask. Drop the masked rows, "
            "or pass both array.filled(0) and ~array.mask, and give the latter to poutine.mask."
        )
    # NumPy's kinds: floats, signed and unsigned integers, and booleans.
    by_kind = {"f": torch.get_default_dtype(), "i": torch.long, "u": torch.long, "b": torch.bool}
    if value.dtype.kind not in by_kind:
        raise TypeError(
            f"{label} is an array of {value.dtype}. Convert it to numbers, or pass convert=False "
            "if the model wants it as it is."
        )
    dtype = by_kind[value.dtype.kind]
    _check_range(value, dtype, label)
    if value.dtype == np.float64 and dtype is torch.float32 and value.size > 1:
        _check_precision(value.reshape(len(value), -1), label, columns)
    # The copy is for arrays with negative strides, such as x[::-1], which torch refuses.
    return torch.tensor(np.array(value, order="C"), dtype=dtype)


def _check_range(array: np.ndarray, dtype: torch.dtype, label: str) -> None:
    """Refuse numbers that the tensor's dtype would turn into infinities or negative integers."""
    if array.dtype == np.uint64 and (array > np.uint64(torch.iinfo(dtype).max)).any():
        raise ValueError(
            f"{label} holds integers that are too large for a tensor. If they are labels, number "
            "them from zero with pandas.factorize. Otherwise convert them with .astype(float)."
        )
    if dtype.is_floating_point and array.dtype.itemsize > dtype.itemsize:
        sizes = abs(array[np.isfinite(array)])
        if (sizes > torch.finfo(dtype).max).any():
            raise ValueError(
                f"{label} holds {sizes.max():.3g}, which is too large for {dtype}. Take larger "
                "units or logarithms, or call torch.set_default_dtype(torch.float64)."
            )


def _check_precision(table: np.ndarray, label: str, columns: list[Any] | None) -> None:
    """Warn of the first column whose values lie so close together that float32 merges some.

    Time stamps are such a column, since their range is small beside their size.

    :param table: The numbers in double precision, of shape ``[rows, columns]``.
    :param columns: The columns' names, if they come from a frame.
    """
    low, high = np.fmin.reduce(table), np.fmax.reduce(table)  # which pass over NaN
    with np.errstate(all="ignore"):  # a column of zeros gives NaN, and so is no suspect
        relative_range = (high - low) / np.maximum(abs(low), abs(high))
    is_suspect = (relative_range > _ONLY_ROUNDING) & (relative_range < _TOO_NARROW)
    for position in np.flatnonzero(is_suspect):
        exact = np.unique(table[:, position])
        rounded = np.unique(exact.astype(np.float32))
        if len(rounded) == len(exact):
            continue
        if columns:
            subject = f"{label}, column {columns[position]!r},"
        else:
            subject = f"{label}, column {position}," if table.shape[1] > 1 else label
        warn(
            f"{subject} has {len(exact)} different values near {exact[0]:.3g}, which float32 "
            f"merges into {len(rounded)}. Subtract an offset first, or call "
            "torch.set_default_dtype(torch.float64)."
        )
        return


def _as_array(value: pd.DataFrame | pd.Series, label: str) -> np.ndarray:
    """The numbers of a frame or a series, with NaN for missing values."""
    frame = value if isinstance(value, pd.DataFrame) else value.to_frame()
    not_numeric = [column for column, dtype in frame.dtypes.items() if not is_numeric_dtype(dtype)]
    if not_numeric:
        raise TypeError(
            f"{label} has columns that are not numeric: {not_numeric}. Drop them, or encode them: "
            "features with pandas.get_dummies, and group labels, before you split the rows, with "
            "pandas.factorize(labels, use_na_sentinel=False)[0], which gives a missing label a "
            "group of its own. If the model reads the frame, pass convert=False."
        )
    if any(dtype.kind == "c" for dtype in frame.dtypes):
        raise TypeError(
            f"{label} holds complex numbers, and would lose their imaginary parts. Pass the real "
            "and the imaginary parts as columns of their own."
        )
    if isinstance(value, pd.Series) and not value.hasnans:
        if value.dtype.kind == "b":
            return value.to_numpy(bool)
        if value.dtype.kind in "iu":
            return value.to_numpy(np.int64 if value.dtype.kind == "i" else np.uint64)
    return value.to_numpy(float, na_value=np.nan)
