"""Checks on public arguments. Each takes the argument's name, for its error, and its value."""

import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any

#: Counts above these are slips, which would otherwise hang or exhaust the memory.
LIMITS = {
    "num_particles": 10**6,
    "num_members": 10**4,
    "num_samples": 10**7,
    "num_steps": 10**8,
    "seeds": 10**4,
}


def checked_count(name: str, value: Any, least: int = 1) -> int:
    """The value as an integer, from ``least`` up to the argument's limit, if it has one."""
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    if name in LIMITS and int(value) > LIMITS[name]:
        raise ValueError(f"{name} must be at most {LIMITS[name]:,}, not {int(value):,}.")
    return int(value)


def checked_names(name: str, value: Any, least: int = 1) -> tuple[str, ...] | None:
    """None, one name or several, as None or a tuple of at least ``least`` names."""
    if value is None:
        return None
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if len(names) < least or not all(isinstance(item, str) for item in names):
        raise ValueError(f"{name} must be None or a list of one or more names, not {value!r}.")
    return names


def checked_number(name: str, value: Any) -> float:
    """The value as a float, which must be finite."""
    try:
        number = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError):  # it is no number, and is refused below
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{name} must be a finite number, not {value!r}.")
    return number


def checked_weight(name: str, value: Any) -> float:
    """The value as a float, which must be finite and not negative."""
    weight = checked_number(name, value)
    if weight < 0:
        raise ValueError(f"{name} must be zero or more, not {value!r}.")
    return weight


def checked_share(name: str, value: Any) -> float:
    """The value as a float from 0 to 1."""
    share = checked_number(name, value)
    if not 0 <= share <= 1:
        raise ValueError(f"{name} must lie between 0 and 1, not {value!r}.")
    return share


def tail_of(prob: Any) -> float:
    """The probability on each side of a central interval, from the public argument ``prob``."""
    if not 0 < checked_number("prob", prob) < 1:
        raise ValueError(f"prob must lie between 0 and 1, such as 0.9, not {prob!r}.")
    return (1 - float(prob)) / 2
