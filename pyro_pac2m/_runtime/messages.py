"""The package's warnings, and helpers that word messages and tell errors apart."""

import inspect
import os
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any

import pyro
import torch

#: The folders of this package, of Pyro and of torch.
_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep
    for path in (os.path.dirname(__file__), pyro.__file__, torch.__file__)
)
#: The modules through which a call passes on its way to a function mode.
_RELAYS = ("pyro_pac2m.", "torch.overrides", "torch._tensor", "torch.utils._device", "torch.fx.")
#: An error that is quoted in a message is cut after so many characters.
_LONGEST_QUOTE = 200


class PAC2Warning(UserWarning):
    """The result is right, but probably not what you wanted. The message says what to change.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", PAC2Warning)  # such warnings now raise
    """


class NotConverged(PAC2Warning):
    """A fit has stopped short."""


class MeansNotKept(PAC2Warning):
    """A fit could not move its means back to the ELBO's."""


class NotCompilable(Exception):
    """A step cannot be compiled, and must run eagerly. The message says why."""


def is_library(frame: FrameType) -> bool:
    """Whether the frame runs code of torch, Pyro, this package, or a context manager's wrapper."""
    module = frame.f_globals.get("__name__", "").partition(".")[0]
    return frame.f_code.co_filename.startswith(_LIBRARIES) or module == "contextlib"


def warn(message: str, category: type[Warning] = PAC2Warning) -> None:
    """Warn, pointing at the user's own line."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def calling_module() -> str:
    """From inside a torch function mode: the module whose code called the function."""
    frame: Any = inspect.currentframe()
    while (name := frame.f_globals.get("__name__", "")).startswith(_RELAYS):
        frame = frame.f_back
    return name


def listed(names: Iterable[Any]) -> str:
    """The names in a phrase, as in "a, b and c". If one holds a comma, semicolons part them."""
    *most, last = map(str, names)
    separator = "; " if any("," in name for name in (*most, last)) else ", "
    return f"{separator.join(most)} and {last}" if most else last


def first_line(error: BaseException) -> str:
    """The first line of an error's message, cut short, to be quoted in another message."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return (lines[0] if lines else type(error).__name__)[:_LONGEST_QUOTE].rstrip(".:")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error says that memory has run out, on any device."""
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    # The CPU's allocator says "can't" or "cannot", in a plain RuntimeError.
    return is_typed or (isinstance(error, RuntimeError) and "t allocate memory" in str(error))


def pyplot() -> Any:
    """``matplotlib.pyplot``, which is imported only when it is asked for, since it is an extra."""
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError(
            "Plotting needs matplotlib, the `plot` extra of pyro-pac2m: pip install matplotlib"
        ) from error
    return plt
