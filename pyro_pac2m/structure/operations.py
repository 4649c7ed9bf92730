"""A digest of the operations that a model performs, to tell when it takes another path."""

from typing import Any

from torch.overrides import TorchFunctionMode

# Their whole-number arguments decide which cells reach which.
_MOVES_CELLS = {"roll", "narrow", "pad", "diff", "unfold", "__getitem__", "__setitem__"}


class Operations(TorchFunctionMode):
    """Lists the torch functions that are called inside it."""

    def __init__(self) -> None:
        super().__init__()
        self._listed: list[Any] = []

    def digest(self) -> int:
        """Equal for two runs that took the same path."""
        return hash(tuple(self._listed))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self._listed.append(name)
        # A single index is left out, since it is how a loop picks its rows from a minibatch.
        if name in _MOVES_CELLS and not (name.startswith("__") and type(args[1]) is int):
            self._listed.append(_numbers([args, kwargs and list(kwargs.values())]))
        return func(*args, **(kwargs or {}))


def _numbers(value: Any) -> Any:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list):
        return tuple(map(_numbers, value))
    return value if type(value) is int else None
