"""Repeats and joins the rows of a call's arguments."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

from pyro_pac2m._runtime.containers import (
    arrays_in,
    column_digests,
    concatenated,
    digest,
    map_arrays,
)
from pyro_pac2m.data.conversion import Batch


def longest(batch: Any) -> int:
    """The length of the longest array."""
    return max(map(len, arrays_in(batch)), default=0)


def doubled(batch: Batch, num_rows: int) -> Batch:
    """The batch with all its rows twice, which keeps any cycle that they have, such as weeks."""
    return map_arrays(lambda a: concatenated([a, a]) if len(a) == num_rows else a, batch)


def joined(batches: Iterable[Batch], most_rows: float) -> Batch | None:
    """One call with the rows of the batches' longest arrays, beside the first's other arguments.

    It is None if there are more rows than that, or if the batches differ in more than their rows.
    """
    parts, total = [], 0
    for batch in batches:
        parts.append(batch)
        if (total := total + longest(batch)) > most_rows:
            return None
    lengths = list(map(longest, parts))

    def join(arrays: tuple[Any, ...]) -> Any:
        if list(map(len, arrays)) == lengths:
            return concatenated(arrays)
        if len(set(map(digest, arrays))) > 1:
            raise ValueError("an argument differs, and does not hold the rows")
        return arrays[0]

    try:
        whole = iter([join(arrays) for arrays in zip(*map(arrays_in, parts), strict=True)])
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None
    return map_arrays(lambda _: next(whole), parts[0])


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
