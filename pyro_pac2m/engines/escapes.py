"""Makes plain again the batched tensors that a model keeps after a run under vmap.

Such a tensor, on ``self`` or in a cache, would crash the next plain run. It becomes the last
particle's value, as a loop would have left it.
"""

from typing import Any

from torch import Tensor

from pyro_pac2m._runtime import vmap
from pyro_pac2m._runtime.reachable import Changes, Reachable, Slot
from pyro_pac2m._runtime.tensors import map_tensors, tensors_in
from pyro_pac2m.points.call import Call


class Escapes:
    """Remembers what a model can reach, so that only what changes has to be searched."""

    def __init__(self) -> None:
        self._roots: tuple[Any, ...] = ()
        #: By address, the slots that runs have written. They are searched after every run.
        self._rewritten: dict[Any, Slot] = {}
        self._snapshot: Changes

    def prepare(self, call: Call) -> None:
        """Before a run: note what the call's model and guide can reach, unless that is known."""
        if self._roots != (call.model, call.guide):
            self._rewritten = {}
            self._remember((call.model, call.guide))

    def repair(self, call: Call) -> None:
        """After the run, whether or not it failed: make plain each batched tensor left behind."""
        changed, added = self._snapshot.changed(), self._snapshot.added()
        self._rewritten |= {slot.address: slot for slot in changed}
        slots = [Slot(s.container, s.key, s.now()) for s in (*self._rewritten.values(), *added)]
        slots += Reachable([call.args, call.kwargs, *(slot.value for slot in slots)]).slots
        for slot in slots:
            held = tensors_in(slot.value) if isinstance(slot.value, Tensor | tuple) else ()
            if any(map(vmap.is_batched, held)):
                slot.container[slot.key] = map_tensors(_last_particle, slot.value)
        if changed or added:
            self._remember(self._roots)

    def _remember(self, roots: tuple[Any, ...]) -> None:
        reachable = Reachable(roots, skip=lambda slot: slot.address in self._rewritten)
        self._rewritten = {slot.address: slot._replace(value=None) for slot in reachable.skipped}
        self._snapshot, self._roots = Changes(reachable), roots


def _last_particle(tensor: Tensor) -> Tensor:
    return vmap.unbatch(tensor)[-1] if vmap.is_batched(tensor) else tensor
