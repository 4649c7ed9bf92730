"""Data as a sequence of calls' arguments, which can be gone through any number of times."""

import copy
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import count, islice, product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader

from pyro_pac2m._runtime.containers import arrays_in
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m._runtime.tensors import map_tensors, tensors_in
from pyro_pac2m.data.conversion import Batch, Columns, as_arguments, converted
from pyro_pac2m.data.loaders import unshuffled

#: Batches are kept in memory up to this size. A generator that passes it is a stream.
MOST_KEPT_BYTES = 1_000_000_000
#: About what a batch's Python objects take, beside its arrays.
_OVERHEAD_BYTES = 4_000


class Batches:
    """One call's arguments, or a source of several.

    :param data: A tuple or a mapping of arguments, or an iterable of either.
    :param name: What error messages call the data.
    :param convert: Whether arrays and frames become tensors.
    :param columns: The columns that frames must have. It learns those of frames that it lacks.
    """

    def __init__(
        self, data: Any, name: str = "data", convert: bool = True, columns: Columns | None = None
    ) -> None:
        self.name, self.convert = name, convert
        self.columns = {} if columns is None else columns
        #: The first batch as it was given, once it has been read.
        self.given: Batch | None = None
        #: The batch that was read last, as it was given.
        self.latest: Batch | None = None
        #: The only batch, if the data are one call's arguments.
        self.single: Batch | None = None
        #: After :meth:`in_order`: whether a loader's rows are still in another order than theirs.
        self.is_shuffled: bool | None = None
        self.source = data
        #: What a generator has given so far, since it can be read only once. None for other
        #: sources, and for a generator that has passed the limit.
        self._kept: list[Batch] | None = [] if isinstance(data, Iterator) else None
        self._kept_bytes = 0
        if isinstance(data, tuple | Mapping) or hasattr(data, "__array__"):
            self.single = self._batch(data)
            return
        is_arguments = isinstance(data, list) and any(
            isinstance(item, int | float) or hasattr(item, "__array__") for item in data
        )
        if is_arguments or isinstance(data, str) or not isinstance(data, Iterable):
            cure = f" If its items are the arguments, pass tuple({name})." if is_arguments else ""
            raise TypeError(
                f"{name} must be the model's arguments: a tuple such as (x, y), a dict of keyword "
                f"arguments, or an iterable of these, such as a DataLoader. Got {type(data)}.{cure}"
            )

    def __iter__(self) -> Iterator[Batch]:
        if self.single is not None:
            yield self.single
            return
        had_begun, is_empty = self.given is not None, not self._kept
        yield from self._kept or ()
        for item in self.source:
            batch, is_empty = self._batch(item), False
            if self._kept is not None:
                self._kept.append(copy_of(batch))
                self._kept_bytes += size_of(batch)
                if self._kept_bytes > MOST_KEPT_BYTES:
                    self._kept = None
            yield batch
        if is_empty and had_begun:
            raise ValueError(
                f"{self.name} has ended, and was too large to keep for another pass. Pass a list, "
                "a DataLoader, or a generator that never ends."
            )
        if is_empty:
            raise ValueError(f"{self.name} is empty. For a model without arguments, pass ().")

    def in_order(self) -> "Batches":
        """The same data, with a DataLoader's rows in their own order, as a score needs them."""
        if self.is_shuffled is not None or not isinstance(self.source, DataLoader):
            return self
        ordered = copy.copy(self)
        ordered.source, is_in_order = unshuffled(self.source, self.name)
        ordered.is_shuffled = not is_in_order
        return ordered

    @property
    def num_batches(self) -> int | None:
        """How many batches one pass has, if the source says."""
        try:
            return 1 if self.single is not None else len(self.source)
        except TypeError:
            return None

    def epochs(
        self, seed: int | None, num_epochs: int | None = None
    ) -> Generator[Batch, None, None]:
        """The batches of so many passes, by default without end. Close the generator after use.

        :param seed: With one, the order is the same whatever else draws at random, and a loader's
            own generator is put back afterwards.
        """
        samplers = [part for part in _parts(self.source)[1:] if hasattr(part, "set_epoch")]
        first = getattr(samplers[0], "epoch", 0) if samplers else 0

        def set_epoch(epoch: int) -> "Batches":
            for sampler in samplers:  # or a DistributedSampler would repeat its first order
                sampler.set_epoch(epoch)
            return self

        numbers = islice(count(first), num_epochs)
        stream = (batch for epoch in numbers for batch in set_epoch(epoch))
        if seed is None or self.single is not None:
            yield from stream
            return
        generators = (getattr(part, "generator", None) for part in _parts(self.source))
        states = {g: g.get_state() for g in generators if isinstance(g, torch.Generator)}
        seeded = Seeded(seed)
        try:
            while True:
                with seeded:
                    batch = next(stream, None)
                if batch is None:
                    return
                yield batch
        finally:
            set_epoch(first)
            for generator, state in states.items():
                generator.set_state(state)

    def first(self, seed: int | None) -> Batch:
        """The first batch of :meth:`epochs`."""
        with closing(self.epochs(seed)) as stream:
            return next(stream)

    def read_ahead(self, seed: int | None, most_batches: int) -> tuple[list[Batch], bool]:
        """Copies of the first batches, as far as the limits go, and whether those are all.

        A generator still gives these batches afterwards.
        """
        batches, num_bytes = list[Batch](), 0
        with closing(self.epochs(seed, num_epochs=1)) as stream:
            for batch in stream:
                batches.append(copy_of(batch) if self._kept is None else self._kept[len(batches)])
                num_bytes += size_of(batch)
                if len(batches) > most_batches or num_bytes > MOST_KEPT_BYTES:
                    break
            else:
                return batches, True
        if isinstance(self.source, Iterator) and self._kept is None:
            self.source = _resumed(deque(batches), self.source)
        return batches, False

    def from_source(self, source: Any) -> "Batches":
        """The same data from another source, such as a copy of their loader."""
        return Batches(source, self.name, self.convert, self.columns)

    def like(self, batch: Batch) -> "Batches":
        """Other arguments that have been through the same conversion, such as some of the rows."""
        part = Batches(batch, self.name, False, self.columns)
        part.convert, part.given, part.latest = self.convert, self.given, self.latest
        return part

    def fixed(self) -> "Batches":
        """The data in a form that gives every reader the same batches in the same order."""
        if self.single is not None:
            return self
        ordered = self.in_order()
        batches, are_all = ordered.read_ahead(seed=0, most_batches=sys.maxsize)
        if are_all:
            fixed = self.from_source(batches)
        elif isinstance(ordered.source, Iterator):
            fixed = self.from_source(list(map(copy_of, ordered)))  # it cannot be read again
        else:
            fixed = self.from_source(_ReadAgain(ordered))
        fixed.given, fixed.is_shuffled = ordered.given, ordered.is_shuffled
        return fixed

    def labels_in_order(self, labels: Mapping[str, Any] | None) -> dict[str, Any]:
        """Labels that are the columns of a frame move with it, back into the training order."""
        frames = (a for a in arrays_in(tuple(self.given or ())) if isinstance(a, pd.DataFrame))
        pairs = product((list(frame.columns) for frame in frames), self.columns.values())
        moved = [known for given, known in pairs if known != given and set(known) == set(given)]

        def ordered(names: Any) -> Any:
            if not (pd.api.types.is_list_like(names) and all(map(np.isscalar, names))):
                return names
            known = next((known for known in moved if set(names) <= set(known)), None)
            return names if known is None else sorted(names, key=known.index)

        return {site: ordered(names) for site, names in (labels or {}).items()}

    def _batch(self, item: Any) -> Batch:
        batch = self.latest = as_arguments(item)
        self.given = self.given or batch
        return converted(batch, self.name, self.columns) if self.convert else batch


class _ReadAgain:
    """Batches that are too large to keep, and so are read under the same seed in each pass."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Batch]:
        return self._batches.epochs(seed=0, num_epochs=1)


def size_of(batch: Batch) -> int:
    """About how many bytes a batch holds."""
    dense = [tensor for tensor in tensors_in(batch) if tensor.layout is torch.strided]
    arrays = [a for a in (*batch.args, *batch.kwargs.values()) if isinstance(a, np.ndarray)]
    return _OVERHEAD_BYTES + sum(t.nbytes for t in dense) + sum(a.nbytes for a in arrays)


def copy_of(batch: Batch) -> Batch:
    """A copy to keep, since a source may fill the same tensors again for its next batch."""
    return map_tensors(lambda tensor: tensor if tensor.requires_grad else tensor.clone(), batch)


def _resumed(read: deque[Batch], rest: Iterator[Any]) -> Iterator[Any]:
    """A generator from its start again. Each batch that was read ahead is let go once given."""
    while read:
        yield read.popleft()
    # With `yield from`, closing this generator would close the user's too.
    for item in rest:  # noqa: UP028
        yield item


def _parts(source: Any) -> list[Any]:
    """A loader, and the samplers that decide its order."""
    batched = getattr(source, "batch_sampler", None)
    return [source, getattr(source, "sampler", None), batched, getattr(batched, "sampler", None)]
