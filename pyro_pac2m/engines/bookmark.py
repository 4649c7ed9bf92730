"""Lets a plain run be repeated on the same random numbers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.pyro_runtime import HANDLERS
from pyro_pac2m._runtime.random_state import OtherState, TorchState
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.engines.engine import Engine
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.minibatch import DrawnOnce


class Bookmark:
    """Notes Pyro's handlers and the random state, just before a run of ``call`` on ``engine``."""

    def __init__(self, engine: Engine, call: Call) -> None:
        self._call, self._handlers = call, list(HANDLERS)
        self._drawn = {h: set(h.drawn) for h in HANDLERS if isinstance(h, DrawnOnce)}
        self._torch_state = TorchState()
        self._other_state = OtherState() if engine.draws_outside_torch else None

    @contextmanager
    def with_handlers(self) -> Iterator[None]:
        """Inside this, Pyro's handlers are those that the run had."""
        present = list(HANDLERS)
        with Restoring():
            HANDLERS[:] = self._handlers
            try:
                yield
            finally:
                HANDLERS[:] = present

    @contextmanager
    def going_back(self) -> Iterator[None]:
        """A run inside this gets the same handlers and random numbers, and leaves no trace."""
        with self.with_handlers(), ExitStack() as contexts:
            for handler, drawn in self._drawn.items():
                contexts.callback(setattr, handler, "drawn", handler.drawn)
                handler.drawn = set(drawn)
            contexts.enter_context(sandbox(self._call, self._torch_state))
            if self._other_state is not None:
                contexts.callback(OtherState().restore)
                self._other_state.restore()
            yield
