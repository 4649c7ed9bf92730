"""Keeps batches for another pass, in memory up to a size and on disk beyond it."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_pac2m._runtime.tensors import map_tensors, tensors_in

_MEMORY_BYTES = 32_000_000
# What a batch is taken to hold beside its arrays.
_OVERHEAD_BYTES = 4_000


class _Place(NamedTuple):
    offset: int


class Spool:
    """A list of batches whose large part lies in a temporary file."""

    def __init__(self) -> None:
        self._batches: list[Any] = []
        self._file: Any = None
        self.num_bytes = 0

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        return (map_tensors(self._read, batch, _Place) for batch in self._batches)

    def append(self, batch: Any) -> None:
        """Keep a copy, since a source may fill the same tensors again for its next batch."""
        self.num_bytes += size_of(batch)
        keep = _copy if self.num_bytes <= _MEMORY_BYTES else self._write
        self._batches.append(map_tensors(keep, batch))

    def _write(self, tensor: Tensor) -> Tensor | _Place:
        if tensor.requires_grad:
            return tensor
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        place = _Place(self._file.seek(0, 2))
        pickle.dump(tensor.clone(), self._file)  # a view would take its whole base along
        return place

    def _read(self, place: _Place) -> Tensor:
        self._file.seek(place.offset)
        return pickle.load(self._file)


def size_of(batch: Any) -> int:
    """About how many bytes a batch holds."""
    dense = [tensor for tensor in tensors_in(batch) if tensor.layout is torch.strided]
    arrays = [a for a in (*batch.args, *batch.kwargs.values()) if isinstance(a, np.ndarray)]
    return _OVERHEAD_BYTES + sum(t.nbytes for t in dense) + sum(a.nbytes for a in arrays)


def _copy(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else tensor.clone()
