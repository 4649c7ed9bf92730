"""Reads a DataLoader's rows in their own order, as a score or a prediction needs them."""

import copy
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
    slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
    outer: Any = getattr(loader, slot)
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
    ordered = _detached(loader)  # a DataLoader refuses a new sampler as an attribute
    sampler = BatchSampler(rows, outer.batch_size, outer.drop_last) if is_batched else rows
    vars(ordered).update({slot: sampler, "persistent_workers": False})
    return ordered, is_in_order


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
