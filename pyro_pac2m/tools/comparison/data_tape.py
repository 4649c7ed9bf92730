"""Records what a model and its guide compute from the data, wherever those are kept.

The data may be arguments, globals, attributes or the values of ``poutine.condition``. All have in
common that no operation of the run has computed them, and that is how they are found.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_pac2m._runtime.dispatch import traits_of, without_function_modes
from pyro_pac2m._runtime.messages import calling_module
from pyro_pac2m._runtime.tensors import READS_VALUES, tensors_in
from pyro_pac2m.points.tape import Tape


class DataTape(Tape):
    """A tape that follows every array which comes into the run from outside torch's operations.

    Its keys are numbers. It also follows single numbers if they are observed. What is computed
    before the run, or by NumPy or pandas, looks like further data to it.
    """

    def __init__(self) -> None:
        super().__init__()
        #: The tensors whose values the user's Python code has read, as by ``float(...)``.
        self.read_in_python: list[Tensor] = []
        # A tensor in each memory that the run has filled, and the views that it has met of others.
        self._computed: dict[Any, Tensor] = {}
        self._known_views: set[Hashable] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record all that runs in the block."""
        with _ObservedNumbers(self), self, _PythonReads(self.read_in_python):
            yield

    def may_be_read_by(self, tensor: Tensor) -> list[int]:
        """The keys of the followed tensors that it was computed from, or shares memory with."""
        return sorted(key for key in self._tags_of(tensor) if isinstance(key, int))

    def copies_of(self, key: int) -> list[int]:
        """The keys of the arrays with the same contents, as when one column is converted twice."""
        array = self.sources[key]
        if array.numel() == 1:
            return [key]
        return [
            other
            for other, candidate in self.sources.items()
            if isinstance(other, int) and (other == key or have_equal_values(array, candidate))
        ]

    def take_as_data(self) -> None:
        """Treat what has so far been computed from no array as if it came from outside."""
        computed = self._computed.items()
        self._computed = {memory: each for memory, each in computed if self.may_be_read_by(each)}

    def follow_number(self, value: Tensor) -> None:
        """Follow an observed single number, unless it comes from an array that is followed."""
        is_from_outside = value.untyped_storage() not in self._computed
        if value.numel() == 1 and is_from_outside and not self.may_be_read_by(value):
            self.follow(len(self.sources), value)

    def perform(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for tensor in tensors_in([args, kwargs]):
            if self._is_new_array(tensor):
                self._known_views.add(_view(tensor))
                self.follow(len(self.sources), tensor)
        result = super().perform(op, args, kwargs)
        # This operation is how torch.tensor(...) brings values in, and it computes nothing.
        is_computed = traits_of(op).allocates and traits_of(op).name != "lift_fresh"
        for tensor in (each for each in tensors_in(result) if each.layout is torch.strided):
            if is_computed:
                self._computed[tensor.untyped_storage()] = tensor
            elif tensor.untyped_storage() not in self._computed:
                self._known_views.add(_view(tensor))
        return result

    def _is_new_array(self, tensor: Tensor) -> bool:
        if tensor.layout is not torch.strided or tensor.numel() < 2 or tensor.requires_grad:
            return False
        is_computed = tensor.untyped_storage() in self._computed
        return not is_computed and _view(tensor) not in self._known_views


def _view(tensor: Tensor) -> Hashable:
    """Equal for tensors that show the same elements of one memory in the same way."""
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()


def have_equal_values(first: Tensor, second: Tensor) -> bool:
    """Whether two dense tensors have one shape and the same numbers, in single precision."""
    if first.shape != second.shape:
        return False
    first, second = first.detach().cpu().float(), second.detach().cpu().float()
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


class _ObservedNumbers(Messenger):
    """Shows the tape the observed values, since a list of single numbers is data too."""

    def __init__(self, tape: DataTape) -> None:
        super().__init__()
        self._tape = tape

    def _pyro_post_sample(self, msg: Any) -> None:
        value = msg["value"]
        if msg["is_observed"] and isinstance(value, Tensor):
            with without_function_modes():
                if value.layout is torch.strided:
                    self._tape.follow_number(value)


class _PythonReads(TorchFunctionMode):
    """Lists the tensors whose values leave torch, after which no tape can follow them."""

    def __init__(self, found: list[Tensor]) -> None:
        super().__init__()
        self._found = found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Torch and Pyro read values only to validate them.
        if func in READS_VALUES and not calling_module().startswith(("torch.", "pyro.")):
            self._found.append(args[0])
        elif func in (torch.tensor, torch.as_tensor) and args and not isinstance(args[0], Tensor):
            self._found.extend(tensors_in(args[0]))  # as in torch.tensor([y.min(), y.max()])
        return func(*args, **(kwargs or {}))
