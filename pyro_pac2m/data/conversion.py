"""Turns arrays and frames into tensors, and notices where their labels disagree."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_numeric_dtype

from pyro_pac2m.messages import warn

#: For each argument that was a frame, by its position or keyword: the frame's columns.
Columns = dict[int | str, list[Any]]


class Batch(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def as_arguments(item: Any) -> Batch:
    """A dict holds keyword arguments, a tuple or list positional ones, and all else is one."""
    if isinstance(item, Batch):
        return item
    if isinstance(item, dict):
        return Batch((), dict(item))
    return Batch(tuple(item) if isinstance(item, tuple | list) else (item,), {})


def converted(batch: Batch, name: str, columns: Columns) -> Batch:
    """The batch with tensors for its arrays. Frames are matched to ``columns``, or added to it."""
    named: dict[Any, Any] = {**dict(enumerate(batch.args)), **batch.kwargs}
    _check_indexes({f"{name}[{key!r}]": value for key, value in named.items()})
    for key, value in named.items():
        label = f"{name}[{key!r}]"
        if isinstance(value, pd.DataFrame):
            value = _in_known_order(value, key, label, columns)
        named[key] = _tensor(value, label)
    return Batch(tuple(named.pop(position) for position in range(len(batch.args))), named)


def _check_indexes(named: dict[str, Any]) -> None:
    first: dict[int, tuple[str, pd.Index]] = {}
    for label, value in named.items():
        if isinstance(value, pd.DataFrame | pd.Series):
            other, index = first.setdefault(len(value), (label, value.index))
            if not index.equals(value.index):
                warn(
                    f"{other} and {label} have as many rows but not the same index, and rows are "
                    "paired by position. If they should be paired by label, align them first, as "
                    "in y.loc[x.index]. If position is right, pass one of them .to_numpy()."
                )


def _in_known_order(frame: pd.DataFrame, key: int | str, label: str, known: Columns) -> Any:
    names = list(frame.columns)
    # A frame may have been passed by position in training, and by keyword now.
    for earlier in [known[key]] if key in known else known.values():
        if names != earlier and set(names) == set(earlier) and frame.columns.is_unique:
            known.setdefault(key, earlier)
            return frame[earlier]
    expected = known.setdefault(key, names)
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
    """Frames and real numbers get torch's default dtype; integers and booleans keep their kind."""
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
    return torch.tensor(np.array(value, order="C"), dtype=dtypes[value.dtype.kind])


def _array(value: pd.DataFrame | pd.Series, name: str) -> np.ndarray:
    frame = value if isinstance(value, pd.DataFrame) else value.to_frame()
    if bad := [column for column, dtype in frame.dtypes.items() if not is_numeric_dtype(dtype)]:
        raise TypeError(
            f"{name} has columns that are not numeric: {bad}. Drop them, or encode them: "
            "features with pandas.get_dummies, and group labels with .astype('category').cat.codes "
            "before you split the rows. If the model reads the frame, pass convert=False."
        )
    if isinstance(value, pd.Series) and value.dtype.kind in "biu" and not value.hasnans:
        return value.to_numpy(bool if value.dtype.kind == "b" else int)
    return value.to_numpy(float, na_value=np.nan)
