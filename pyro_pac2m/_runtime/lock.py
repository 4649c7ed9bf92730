"""Pyro's handlers and its parameter store belong to the process, so threads must take turns."""

import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_LOCK = threading.RLock()


def exclusive(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A decorator: only one thread at a time is inside any function that has it."""

    @functools.wraps(function)
    def locked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with _LOCK:
            return function(*args, **kwargs)

    return locked
