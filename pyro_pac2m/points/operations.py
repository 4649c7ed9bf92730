"""Tells whether two runs of a model took the same path, by the torch functions that they call."""

from typing import Any

from torch.overrides import TorchFunctionMode

from pyro_pac2m._runtime.tensors import tensors_in

#: The functions whose whole-number arguments decide which cells reach which.
_MOVES_CELLS = {"roll", "narrow", "pad", "diff", "unfold", "__getitem__", "__setitem__"}


class Operations(TorchFunctionMode):
    """Lists the torch functions that are called inside it."""

    def __init__(self) -> None:
        super().__init__()
        self._listed: list[Any] = []

    def digest(self) -> int:
        """A number that is equal for two runs that took the same path."""
        return hash(tuple(self._listed))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self._listed.append(name)
        if name in _MOVES_CELLS:
            self._list_move(name, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)

    def _list_move(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if name in ("__getitem__", "__setitem__") and type(args[1]) is int:
            return  # a single index is how a Python loop picks its rows from a minibatch
        self._listed.append(_whole_numbers([args, list(kwargs.values())]))
        if name == "roll":  # it wraps around, so some sizes leave each cell in its place
            self._listed.append(next(tensors_in([args, kwargs])).shape)


def _whole_numbers(value: Any) -> Any:
    """The ints in nested arguments and slices, with None in place of everything else."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list):
        return tuple(map(_whole_numbers, value))
    return value if type(value) is int else None
