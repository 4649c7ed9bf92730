"""Notices when Python state that a graph has baked in changes."""

import array
import io
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from operator import attrgetter, is_
from typing import Any

import numpy as np
import pyro
from pyro import poutine
from torch import Tensor

from pyro_pac2m._runtime.messages import NotCompilable
from pyro_pac2m._runtime.pyro_runtime import stored_param
from pyro_pac2m._runtime.reachable import SCALARS, Changes, Reachable, Slot, has_slots
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.run import params_in

#: The types whose state lies outside any attribute or item.
_OPAQUE = (bytearray, array.array, memoryview, io.IOBase, Iterator)
_requires_grad = attrgetter("requires_grad")


class Watch:
    """A snapshot of all that the model and guide can reach, but for what each run writes anew.

    It raises :class:`NotCompilable` for a model whose state it could not watch.

    :param run: Takes one eager step. It is called twice, in a sandbox.
    :param objects: Other things that the step reads, such as arguments that are no tensors.
    """

    def __init__(self, run: Callable[[], Any], call: Call, objects: list[Any]) -> None:
        roots = [call.model, call.guide, *objects]
        with sandbox(call), poutine.trace(param_only=True) as params:
            run()
            before = Changes(Reachable(roots))
            _refuse_files(run)
            rewritten = before.changed()
            _refuse_python_effects(before, rewritten)
        #: The unconstrained parameters that a run uses, by name.
        self.params = params_in(params.trace)
        addresses = {slot.address for slot in rewritten}
        #: The slots that each run writes anew, which are not watched.
        self.rewritten = [slot._replace(value=slot.now()) for slot in rewritten]
        reachable = Reachable(roots, skip=lambda slot: slot.address in addresses)
        stored = [name for name in self.params if name in pyro.get_param_store()]
        reachable.slots += [Slot(_Store(), name, self.params[name]) for name in stored]
        self._snapshot = Changes(reachable)
        values = [slot.value for slot in reachable.slots] + objects
        self._tensors = [value for value in values if isinstance(value, Tensor)]
        self._trainable = list(map(_requires_grad, self._tensors))
        values += [item for held in reachable.objects if type(held) is tuple for item in held]
        self._arrays = [(v, v.tobytes()) for v in values if isinstance(v, np.ndarray)]
        # Their items have no slots, so each is compared whole.
        self._bulk = [(c, _items(c)) for c in reachable.containers if not has_slots(c)]
        _refuse_hidden_state(reachable, objects)

    def change(self) -> str | None:
        """In words, what has changed since the snapshot, or None if nothing has."""
        if changed := self._snapshot.changed():
            return f"'{changed[0].key}'"
        if self._snapshot.resized():
            return "the length of a list or dict"
        if list(map(_requires_grad, self._tensors)) != self._trainable:
            return "a tensor's requires_grad"
        if any(array.tobytes() != contents for array, contents in self._arrays):
            return "a NumPy array"
        if not all(all(map(is_, _items(bulk), items)) for bulk, items in self._bulk):
            return "an item of a set, or of a long list or dict"
        return None


class _Store:
    """Pyro's parameter store as a container for a ``Slot``."""

    __getitem__ = staticmethod(stored_param)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class _Opened(threading.local):
    """The files that this thread opens, for as long as ``files`` is a list."""

    files: list[Any] | None = None


@cache
def _opened() -> _Opened:
    """Python reports every file that is opened, by whatever function, to a hook that stays."""
    opened = _Opened()

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and opened.files is not None:
            opened.files.append(arguments[0])

    sys.addaudithook(hook)
    return opened


def _refuse_files(run: Callable[[], Any]) -> None:
    """Raise if ``run`` opens a file. It has run before, so its imports do not count."""
    files = _opened().files = []
    try:
        run()
    finally:
        _opened().files = None
    if files:
        raise NotCompilable(f"the model opens {files[0]!r}, and a file cannot be watched")


def _refuse_hidden_state(reachable: Reachable, arguments: list[Any]) -> None:
    """Raise where a change could not be seen, since a graph would go stale without a word."""
    if not reachable.is_complete:
        raise NotCompilable("the model holds too many Python objects to watch them all")
    named = [(f"'{s.key}'", s.value) for s in reachable.slots if s.key in reachable.names]
    for name, value in named + [("an argument", argument) for argument in arguments]:
        if any(map(_is_opaque, Reachable([value]).objects if _is_data(value) else [value])):
            raise NotCompilable(
                f"changes inside {name}, a {type(value).__name__}, cannot be watched "
                "(pass the model the values that it needs, as tensors)"
            )


def _is_data(value: Any) -> bool:
    return isinstance(value, dict | list | tuple)


def _is_opaque(value: Any) -> bool:
    """Whether it has state that no walk through Python's objects finds."""
    if isinstance(value, dict | list | tuple | deque) and not has_slots(value):
        return not all(isinstance(item, (*SCALARS, Tensor)) for item in _items(value))
    is_frame = hasattr(type(value), "__array__") and not isinstance(value, Tensor | np.ndarray)
    return (is_frame and not isinstance(value, SCALARS)) or isinstance(value, _OPAQUE)


def _refuse_python_effects(before: Changes, rewritten: list[Slot]) -> None:
    """Raise if the model counts or logs. A graph runs no Python, so that would stop for good."""
    for slot in rewritten:
        if isinstance(slot.value, SCALARS):
            raise NotCompilable(f"the model changes '{slot.key}' each time it runs")
    if before.added():
        raise NotCompilable("the model adds to a list or dict each time it runs")
