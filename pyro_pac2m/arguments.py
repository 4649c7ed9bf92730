"""Checks on arguments, with errors that name them."""

import math
from numbers import Integral
from typing import Any


def checked_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def checked_number(name: str, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{name} must be a finite number, not {value!r}.")
    return number


def checked_weight(name: str, value: Any) -> float:
    weight = checked_number(name, value)
    if weight < 0:
        raise ValueError(f"{name} must be zero or more, not {value!r}.")
    return weight
