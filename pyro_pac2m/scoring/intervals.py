"""The arithmetic of intervals."""

from typing import Any

from pyro_pac2m._runtime.arguments import checked_number


def tail_of(prob: Any) -> float:
    """The probability on each side of a central interval."""
    if not 0 < checked_number("prob", prob) < 1:
        raise ValueError(f"prob must lie between 0 and 1, such as 0.9, not {prob!r}.")
    return (1 - float(prob)) / 2
