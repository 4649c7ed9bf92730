"""Copies of a DataLoader that read its rows in another way: in order, in full, or at random."""

import copy
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from pyro_pac2m._runtime.messages import warn
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m._runtime.tensors import leaves_in


def unshuffled(loader: DataLoader[Any], name: str) -> tuple[DataLoader[Any], bool]:
    """The loader, or a copy that does not shuffle; and whether its rows are now in order."""
    if isinstance(loader.dataset, IterableDataset):
        if loader.drop_last:
            _warn_of_dropped_rows(name, "the rows of its last batch")
        return loader, True
    outer = _sampler_of_batches(loader)
    is_batched = type(outer) is BatchSampler
    inner: Any = outer.sampler if is_batched else outer
    with Seeded(0):
        rows = list(_detached(inner))
    if is_batched and outer.drop_last and len(rows) % outer.batch_size:
        _warn_of_dropped_rows(name, f"{len(rows) % outer.batch_size} of its {len(rows)} rows")
    if isinstance(inner, SequentialSampler | list | range):  # the order is the user's choice
        return loader, True
    if _only_shuffles(inner):
        rows.sort()
    flat = list(leaves_in(rows))
    is_in_order = all(first < second for first, second in pairwise(flat))
    if not is_in_order:
        warn(
            f"The {type(inner).__name__} of {name} reads its rows in another order than theirs, "
            f"beginning with {flat[:3]}, and the results follow that order. To have each row "
            "once and in its place, pass DataLoader(dataset, batch_size)."
        )
    sampler = BatchSampler(rows, outer.batch_size, outer.drop_last) if is_batched else rows
    return _with_sampler(loader, sampler), is_in_order


def with_last_batch(source: Any) -> DataLoader[Any] | None:
    """A copy of a loader with ``drop_last=True`` that drops nothing. None for other sources."""
    if not (_has_sampler(source) and type(source.batch_sampler) is BatchSampler):
        return None
    batched = source.batch_sampler
    if not batched.drop_last:
        return None
    return _with_sampler(source, BatchSampler(batched.sampler, batched.batch_size, False))


def in_random_order(source: Any) -> DataLoader[Any] | None:
    """A copy of a loader that gives the same batches in a new order in each epoch.

    It is None for a source that can only be read from start to end.
    """
    if not _has_sampler(source):
        return None
    return _with_sampler(source, _Shuffled(_sampler_of_batches(source)))


class _Shuffled:
    """A sampler's items, in an order that comes from torch's generator."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        items = list(self.sampler)
        return (items[i] for i in torch.randperm(len(items), device="cpu").tolist())


def _has_sampler(source: Any) -> bool:
    return isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset)


def _sampler_of_batches(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _with_sampler(loader: DataLoader[Any], sampler: Any) -> DataLoader[Any]:
    other = _detached(loader)  # a DataLoader refuses a new sampler as an attribute
    slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(other).update({slot: sampler, "persistent_workers": False})
    return other


def _detached(part: Any) -> Any:
    """A copy that leaves the user's own generator where it is."""
    part = copy.copy(part)
    if isinstance(generator := getattr(part, "generator", None), torch.Generator):
        part.generator = generator.clone_state()
    return part


def _only_shuffles(sampler: Any) -> bool:
    if isinstance(sampler, RandomSampler):
        return not sampler.replacement
    return isinstance(sampler, SubsetRandomSampler | DistributedSampler)


def _warn_of_dropped_rows(name: str, which: str) -> None:
    warn(f"{name} has drop_last=True, which leaves out {which}. Pass drop_last=False to have all.")
