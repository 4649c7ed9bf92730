"""Takes the rows of a call's arguments apart, and puts them together."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyro_pac2m._runtime.containers import (
    arrays_in,
    column_digests,
    concatenated,
    digest,
    map_arrays,
    picked,
)
from pyro_pac2m._runtime.tensors import leaves_in
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.conversion import Batch


def longest(batch: Any) -> int:
    """The length of the longest array."""
    return max(map(len, arrays_in(batch)), default=0)


def taken(data: Batches, rows: np.ndarray) -> Batches:
    """These rows of one call's longest arrays, beside its other arguments."""
    count = longest(data.single)
    return data.like(map_arrays(lambda a: picked(a, rows) if len(a) == count else a, data.single))


def doubled(batch: Batch, num_rows: int) -> Batch:
    """The batch with all its rows twice, which keeps any cycle that they have, such as weeks."""
    return map_arrays(lambda a: concatenated([a, a]) if len(a) == num_rows else a, batch)


def joined(batches: Iterable[Batch], most_rows: float) -> Batch | None:
    """One call that has the rows of all the batches, and the other arguments that they share.

    The rows are those of each batch's longest arrays. The result is None if there are more than
    ``most_rows``, or if the batches differ in anything else, such as the number of a group.
    Whether the model reads the joined rows as it reads the batches is for ``are_separable`` to say.
    """
    parts, num_rows = [], 0
    for batch in batches:
        parts.append(batch)
        num_rows += longest(batch)
        if num_rows > most_rows:
            return None
    if not all(_have_equal_settings(parts[0], part) for part in parts[1:]):
        return None
    lengths = list(map(longest, parts))
    columns = []
    for arrays in zip(*map(arrays_in, parts), strict=True):
        if list(map(len, arrays)) == lengths and _can_be_joined(arrays):
            columns.append(concatenated(arrays))
        elif all(_are_equal(arrays[0], array) for array in arrays[1:]):
            columns.append(arrays[0])
        else:
            return None
    unplaced = iter(columns)
    return map_arrays(lambda _: next(unplaced), parts[0])


def _have_equal_settings(first: Batch, second: Batch) -> bool:
    """Whether they have the same keywords, arrays in the same places, and equal other values."""
    if list(first.kwargs) != list(second.kwargs):
        return False
    ours, theirs = (list(leaves_in(map_arrays(lambda _: ..., b))) for b in (first, second))
    return len(ours) == len(theirs) and all(map(_are_equal, ours, theirs))


def _are_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    contents = digest(first)
    return contents is not None and contents == digest(second)


def _can_be_joined(arrays: Sequence[Any]) -> bool:
    """Whether they are of one type, and their rows of one shape."""
    forms = {(type(array), tuple(getattr(array, "shape", ()))[1:]) for array in arrays}
    is_compressed = any(
        isinstance(array, Tensor) and array.layout not in (torch.strided, torch.sparse_coo)
        for array in arrays
    )
    return len(forms) == 1 and not is_compressed


def check_begins_with(model: Callable[..., Any], batch: Batch, past: Batch) -> None:
    """Refuse arguments that do not begin with those of the past."""
    new, old = (_by_name(model, arguments) for arguments in (batch, past))
    for name in new.keys() & old.keys():
        for ours, theirs in zip(arrays_in(new[name]), arrays_in(old[name]), strict=False):
            is_tensor = isinstance(ours, Tensor) and ours.dim() == np.ndim(theirs)
            start = ours[tuple(map(slice, np.shape(theirs)))] if is_tensor else ours[: len(theirs)]
            if not {*column_digests(start)} <= {*column_digests(theirs)}:
                raise ValueError(
                    f"With past=..., the data must begin with the training rows, but their "
                    f"'{name}' does not. Pass those rows followed by their future. To give the "
                    "training rows other inputs, pass their observed values too."
                )


def _by_name(model: Callable[..., Any], batch: Batch) -> dict[str, Any]:
    function = model.forward if isinstance(model, nn.Module) else model
    return inspect.signature(function).bind_partial(*batch.args, **batch.kwargs).arguments
