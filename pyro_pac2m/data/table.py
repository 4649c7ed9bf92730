"""Repeats and joins the rows of a call's arguments."""

from collections.abc import Iterable
from typing import Any

from pyro_pac2m._runtime.containers import arrays_in, concatenated, digest, map_arrays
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
