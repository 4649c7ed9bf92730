"""Notices when Python state that a graph has baked in changes."""

from collections.abc import Callable
from operator import attrgetter, getitem, is_
from typing import Any

import numpy as np
import pyro
from pyro import poutine
from torch import Tensor

from pyro_pac2m.isolation.reachable import SCALARS, Reachable, Slot
from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.messages import NotCompilable
from pyro_pac2m.structure.program import Call, params_in

_requires_grad = attrgetter("requires_grad")


class Watch:
    """All that the model and guide can reach, but for what each run writes anew."""

    def __init__(self, run: Callable[[], Any], call: Call, objects: list[Any]) -> None:
        roots = [call.model, call.guide, *objects]
        with sandbox(call), poutine.trace(param_only=True) as params:
            run()
            before = Reachable(roots)
            run()
            rewritten = [slot for slot in before.slots if not _holds(slot)]
            _refuse_python_effects(before, rewritten)
        #: The unconstrained parameters that a run uses, by name.
        self.params = params_in(params.trace)
        addresses = {slot.address for slot in rewritten}
        self.rewritten = [slot._replace(value=slot.now()) for slot in rewritten]
        reachable = Reachable(roots, skip=lambda slot: slot.address in addresses)
        stored = _Store()
        self._slots = reachable.slots + [
            Slot(stored, name, param)
            for name, param in self.params.items()
            if name in pyro.get_param_store()
        ]
        self._containers, self._keys, self._values = (
            [slot[column] for slot in self._slots] for column in range(3)
        )
        self._sized = [container for container, _ in reachable.containers]
        self._lengths = [length for _, length in reachable.containers]
        self._tensors = [value for value in self._values if isinstance(value, Tensor)]
        self._trainable = list(map(_requires_grad, self._tensors))
        arrays = [v for v in self._values + objects if isinstance(v, np.ndarray)]
        self._arrays = [(array, array.tobytes()) for array in arrays]

    def change(self) -> str | None:
        """What has changed, if anything."""
        try:
            same = all(map(is_, map(getitem, self._containers, self._keys), self._values))
        except (LookupError, ValueError):
            same = False
        if not same:
            changed = next((slot for slot in self._slots if not _holds(slot)), None)
            if changed is not None:
                return f"'{changed.key}'"
            self._values = [slot.now() for slot in self._slots]  # equal numbers, new objects
        if list(map(len, self._sized)) != self._lengths:
            return "the length of a list or dict"
        if list(map(_requires_grad, self._tensors)) != self._trainable:
            return "a tensor's requires_grad"
        if any(array.tobytes() != contents for array, contents in self._arrays):
            return "a NumPy array"
        return None


class _Store:
    def __getitem__(self, name: str) -> Tensor:
        return pyro.get_param_store()._params[name]


def _holds(slot: Slot) -> bool:
    now = slot.now()
    is_same_scalar = isinstance(now, SCALARS) and type(now) is type(slot.value)
    return now is slot.value or bool(is_same_scalar and now == slot.value)


def _refuse_python_effects(before: Reachable, rewritten: list[Slot]) -> None:
    """A graph runs no Python, so a counter or a log in the model would stop for good."""
    for slot in rewritten:
        if isinstance(slot.value, SCALARS):
            raise NotCompilable(f"the model changes '{slot.key}' each time it runs")
    if any(len(container) > length for container, length in before.containers):
        raise NotCompilable("the model adds to a list or dict each time it runs")
