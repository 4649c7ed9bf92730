"""Turns what users pass as data into the model's arguments."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_numeric_dtype
from torch import Tensor

from pyro_pac2m.isolation.random_state import Seeded

_ARRAYS = (Tensor, np.ndarray, pd.DataFrame, pd.Series)


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Batches:
    """Data that can be gone through any number of times, one call's arguments at a time."""

    def __init__(self, data: Any, name: str = "data") -> None:
        self._name = name
        self._source: Iterable[Any] = ()
        self._seen: list[Batch] = []
        #: The only batch, if the data are one call's arguments.
        self.single = _batch(data, name) if isinstance(data, (tuple, dict, *_ARRAYS)) else None
        if self.single is not None:
            return
        is_arguments = isinstance(data, list) and any(isinstance(x, _ARRAYS) for x in data)
        if is_arguments or isinstance(data, str) or not isinstance(data, Iterable):
            raise TypeError(
                f"{name} must be the model's arguments: a tuple such as (x, y), a dict of keyword "
                f"arguments, or an iterable of these, such as a DataLoader. Got {type(data)}."
            )
        self._source = data

    @classmethod
    def of(cls, data: Any, name: str = "data") -> "Batches":
        return data if isinstance(data, Batches) else cls(data, name)

    def __iter__(self) -> Iterator[Batch]:
        if self.single is not None:
            yield self.single
            return
        yield from self._seen
        is_empty = not self._seen
        for item in self._source:
            batch, is_empty = _batch(item, self._name), False
            if isinstance(self._source, Iterator):  # it can be read only once
                self._seen.append(batch)
            yield batch
        if is_empty:
            raise ValueError(f"{self._name} is empty. For a model without arguments, pass ().")

    def forever(self, seed: int | None) -> Iterator[Batch]:
        """Epoch after epoch. With a seed, the order is the same whatever else draws at random."""
        stream = (batch for _ in iter(int, 1) for batch in self)
        if seed is None or self.single is not None:
            yield from stream
            return
        generator = getattr(self._source, "generator", None)
        generator_state = None if generator is None else generator.get_state()
        seeded = Seeded(seed)
        try:
            while True:
                with seeded:
                    batch = next(stream)
                yield batch
        finally:
            if generator is not None:
                generator.set_state(generator_state)


def _batch(item: Any, name: str) -> Batch:
    if isinstance(item, Batch):
        return item
    if isinstance(item, dict):
        return Batch((), {key: _convert(value, f"{name}[{key!r}]") for key, value in item.items()})
    items = item if isinstance(item, tuple | list) else (item,)
    return Batch(tuple(_convert(value, f"{name}[{i}]") for i, value in enumerate(items)), {})


def _convert(value: Any, name: str) -> Any:
    """Frames and real numbers get torch's default dtype; integers and booleans keep their kind."""
    if isinstance(value, pd.DataFrame | pd.Series):
        frame = value if isinstance(value, pd.DataFrame) else value.to_frame()
        bad = [column for column, dtype in frame.dtypes.items() if not is_numeric_dtype(dtype)]
        if bad:
            raise TypeError(
                f"{name} has columns that are not numeric: {bad}. Drop them, or encode them, "
                "for example with pandas.get_dummies or pandas.factorize."
            )
        keeps_kind = (
            isinstance(value, pd.Series) and value.dtype.kind in "biu" and not value.hasnans
        )
        dtype = {"b": bool}.get(frame.dtypes.iloc[0].kind, int) if keeps_kind else float
        value = value.to_numpy(dtype) if keeps_kind else value.to_numpy(dtype, na_value=np.nan)
    if not isinstance(value, np.ndarray):
        return value
    dtypes = {"f": torch.get_default_dtype(), "i": torch.long, "u": torch.long, "b": torch.bool}
    if value.dtype.kind not in dtypes:
        raise TypeError(f"{name} is an array of {value.dtype}. Convert it to numbers.")
    return torch.from_numpy(value.copy()).to(dtypes[value.dtype.kind])
