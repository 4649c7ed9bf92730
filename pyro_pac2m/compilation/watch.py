"""Notices when Python state that a graph has baked in changes."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
import pyro
from pyro import poutine
from torch import Tensor

from pyro_pac2m._internals.pyro_runtime import stored_param
from pyro_pac2m.isolation.reachable import SCALARS, Reachable, Slot, Snapshot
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
            before = Snapshot(Reachable(roots))
            run()
            rewritten = before.changed()
            _refuse_python_effects(before, rewritten)
        #: The unconstrained parameters that a run uses, by name.
        self.params = params_in(params.trace)
        addresses = {slot.address for slot in rewritten}
        self.rewritten = [slot._replace(value=slot.now()) for slot in rewritten]
        reachable = Reachable(roots, skip=lambda slot: slot.address in addresses)
        stored = [name for name in self.params if name in pyro.get_param_store()]
        reachable.slots += [Slot(_Store(), name, self.params[name]) for name in stored]
        self._snapshot = Snapshot(reachable)
        values = [slot.value for slot in reachable.slots] + objects
        self._tensors = [value for value in values if isinstance(value, Tensor)]
        self._trainable = list(map(_requires_grad, self._tensors))
        self._arrays = [(v, v.tobytes()) for v in values if isinstance(v, np.ndarray)]

    def change(self) -> str | None:
        """What has changed, if anything."""
        if changed := self._snapshot.changed():
            return f"'{changed[0].key}'"
        if self._snapshot.resized():
            return "the length of a list or dict"
        if list(map(_requires_grad, self._tensors)) != self._trainable:
            return "a tensor's requires_grad"
        if any(array.tobytes() != contents for array, contents in self._arrays):
            return "a NumPy array"
        return None


class _Store:
    __getitem__ = staticmethod(stored_param)


def _refuse_python_effects(before: Snapshot, rewritten: list[Slot]) -> None:
    """A graph runs no Python, so a counter or a log in the model would stop for good."""
    for slot in rewritten:
        if isinstance(slot.value, SCALARS):
            raise NotCompilable(f"the model changes '{slot.key}' each time it runs")
    if before.added():
        raise NotCompilable("the model adds to a list or dict each time it runs")
