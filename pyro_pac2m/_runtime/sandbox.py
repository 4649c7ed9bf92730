"""Extra runs of a model, which leave its tensors and the random state as they were."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pyro_pac2m._runtime.dispatch import traits_of, without_dispatch_modes
from pyro_pac2m._runtime.interrupts import Restoring, Scope
from pyro_pac2m._runtime.random_state import PrivateStream, Samplers, TorchState
from pyro_pac2m._runtime.reachable import Reachable
from pyro_pac2m._runtime.tensors import tensors_in


@contextmanager
def sandbox(
    roots: Any, start: TorchState | int | None = None, samplers: Samplers | None = None
) -> Iterator[None]:
    """Run quietly on a private random stream, and then undo what this thread did to tensors.

    Python's own objects, such as counters and lists, stay as the run left them. Nothing tells
    this thread's changes to those from another thread's.

    :param roots: The model and whatever else may hold a running statistic, or a walk from them
        since which nothing has run.
    :param start: As for :class:`PrivateStream`, like ``samplers``.
    """
    slots = [slot for slot in Reachable.of(roots).slots if type(slot.value) is Tensor]
    journal = _Journal(start, samplers)
    try:
        with Restoring(), Quiet(), journal:
            yield
    finally:
        torch.clear_autocast_cache()  # in torch 2.6, it would keep casts that have no gradient
        for tensor, copy in reversed(journal.overwritten):
            tensor.data.copy_(copy)
        for slot in slots:  # as after self.total = self.total + x
            now = slot.now()
            if type(now) is Tensor and journal.has_made(now):
                slot.container[slot.key] = slot.value


class Quiet(Scope):
    """Ignores this thread's warnings that begin with ``start``, by default all.

    ``warnings.catch_warnings`` would silence other threads too.
    """

    def __init__(self, start: str = "") -> None:
        self._start, self._thread = start, threading.get_ident()
        self._filters: Any = warnings.filters
        self._filter = ("ignore", self, Warning, None, 0)

    def match(self, message: str) -> bool:
        """Stands in for the filter's regular expression."""
        return threading.get_ident() == self._thread and message.startswith(self._start)

    def begin(self) -> None:
        self._filters.insert(0, self._filter)

    def end(self) -> None:
        self._thread = -1  # in case the list has been copied
        if self._filter in self._filters:
            self._filters.remove(self._filter)


class _Journal(PrivateStream):
    """Notes which memory this thread allocates, and saves any other that it overwrites."""

    def __init__(self, start: TorchState | int | None, samplers: Samplers | None) -> None:
        super().__init__(start, samplers)
        #: Each tensor from outside that was written to, with a copy from before the write.
        self.overwritten: list[tuple[Tensor, Tensor]] = []
        self._made: set[int] = set()

    def has_made(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._made

    def perform(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        traits = traits_of(op)
        if traits.writes:
            named = traits.named(args, kwargs)
            for tensor in tensors_in([named.get(name) for name in traits.writes]):
                if not self.has_made(tensor):
                    with without_dispatch_modes():  # or a graph would keep the copying
                        self.overwritten.append((tensor, tensor.detach().clone()))
        result = super().perform(op, args, kwargs) if traits.is_random else op(*args, **kwargs)
        if traits.allocates:
            if isinstance(result, Tensor):  # as nearly always, and this runs on every operation
                self._made.add(_address(result))
            else:
                self._made.update(map(_address, tensors_in(result)))
        return result


def _address(tensor: Tensor) -> int:
    """Where the tensor's memory begins, which is the same for all its views."""
    try:
        return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()
    except RuntimeError:  # it is sparse, or has no memory of its own
        return id(tensor)
