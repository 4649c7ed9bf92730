"""A model and a guide together with their arguments, as the package passes them around."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from pyro_pac2m._runtime.containers import arrays_in
from pyro_pac2m._runtime.tensors import tensors_in


class Call(NamedTuple):
    """A model, its guide, and the arguments that both are called with."""

    model: Callable[..., Any]
    guide: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[Tensor]:
        """The tensors among the arguments."""
        return list(tensors_in([self.args, self.kwargs]))

    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of the arrays among the arguments, in any container."""
        arrays = arrays_in((self.args, self.kwargs))
        return tuple(tuple(getattr(array, "shape", None) or [len(array)]) for array in arrays)
