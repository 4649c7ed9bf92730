"""Data as a sequence of calls' arguments, which can be gone through any number of times."""

import copy
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import count, product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader

from pyro_pac2m._runtime.containers import arrays_in
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m.data.conversion import Batch, Columns, as_arguments, converted
from pyro_pac2m.data.loaders import unshuffled
from pyro_pac2m.data.spool import Spool, size_of  # noqa: F401

# A generator that has given more than this is taken to be endless, and is no longer kept.
_MAX_KEPT_BYTES = 1_000_000_000


class Batches:
    """One call's arguments, or a source of several.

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
        self.source, self._kept = data, Spool() if isinstance(data, Iterator) else None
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
            if self._kept is not None:  # it can be read only once
                self._kept.append(batch)
                self._kept = self._kept if self._kept.num_bytes < _MAX_KEPT_BYTES else None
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

    def forever(self, seed: int | None) -> Generator[Batch, None, None]:
        """Epoch after epoch. With a seed, the order is the same whatever else draws at random."""
        samplers = [part for part in _parts(self.source)[1:] if hasattr(part, "set_epoch")]
        first = getattr(samplers[0], "epoch", 0) if samplers else 0

        def set_epoch(epoch: int) -> "Batches":
            for sampler in samplers:  # or a DistributedSampler would repeat its first order
                sampler.set_epoch(epoch)
            return self

        stream = (batch for epoch in count(first) for batch in set_epoch(epoch))
        if seed is None or self.single is not None:
            yield from stream
            return
        generators = (getattr(part, "generator", None) for part in _parts(self.source))
        states = {g: g.get_state() for g in generators if isinstance(g, torch.Generator)}
        seeded = Seeded(seed)
        try:
            while True:
                with seeded:
                    batch = next(stream)
                yield batch
        finally:
            set_epoch(first)
            for generator, state in states.items():
                generator.set_state(state)

    def first(self, seed: int) -> Batch:
        """The first batch of :meth:`forever`."""
        with closing(self.forever(seed)) as stream:
            return next(stream)

    def like(self, batch: Batch) -> "Batches":
        """Other arguments that have been through the same conversion, such as some of the rows."""
        part = Batches(batch, self.name, False, self.columns)
        part.convert, part.given, part.latest = self.convert, self.given, self.latest
        return part

    def fixed(self) -> "Batches":
        """One pass, kept, so that every reader gets the same batches in the same order."""
        if self.single is not None:
            return self
        spool, ordered = Spool(), self.in_order()
        with Seeded(0):
            for batch in ordered:
                spool.append(batch)
        fixed = Batches(spool, self.name, self.convert, self.columns)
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


def _parts(source: Any) -> list[Any]:
    """A loader, and the samplers that decide its order."""
    batched = getattr(source, "batch_sampler", None)
    return [source, getattr(source, "sampler", None), batched, getattr(batched, "sampler", None)]
