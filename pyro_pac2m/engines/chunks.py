"""Runs particles a few at a time, and recomputes their activations in the backward pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from pyro.poutine.runtime import _PYRO_STACK
from torch.utils.checkpoint import checkpoint

from pyro_pac2m.engines.base import Engine, Loop
from pyro_pac2m.engines.guard import close
from pyro_pac2m.isolation.random_state import RandomState, preserved_random_state
from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.structure.minibatch import Minibatch
from pyro_pac2m.structure.program import Call, Program
from pyro_pac2m.structure.sites import Site
from pyro_pac2m.structure.stacking import stack


def run_in_chunks(
    engine: Engine, program: Program, call: Call, total: int, size: int, minibatch: Minibatch
) -> list[Site]:
    chunks = split(total, size)
    start, runs = _Start(minibatch), []
    for particles in chunks:
        if isinstance(engine, Loop):  # the other engines pick their rows from one shared stream
            start = _Start(minibatch)
        chunk = _Chunk(engine, program, call, particles, total, start)
        if torch.is_grad_enabled():
            runs.append(checkpoint(chunk, use_reentrant=False, early_stop=False))
        else:
            runs.append(chunk())
    return stack(runs, [len(particles) for particles in chunks])


def split(total: int, size: int) -> list[range]:
    return [range(start, min(start + size, total)) for start in range(0, total, size)]


class _Start:
    """All that a run depends on beside its arguments: random state and Pyro's handlers."""

    def __init__(self, minibatch: Minibatch) -> None:
        self._minibatch, self._drawn = minibatch, set(minibatch.drawn)
        self._random, self._handlers = RandomState(), list(_PYRO_STACK)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        self._random.restore()
        self._minibatch.drawn = set(self._drawn)
        outer, _PYRO_STACK[:] = list(_PYRO_STACK), self._handlers
        try:
            yield
        finally:
            _PYRO_STACK[:] = outer


class _Chunk:
    def __init__(
        self,
        engine: Engine,
        program: Program,
        call: Call,
        particles: range,
        total: int,
        start: _Start,
    ) -> None:
        self._engine, self._call, self._start = engine, call, start
        self._arguments = (program, call, particles, total)
        self._first_totals: list[torch.Tensor] | None = None

    def __call__(self) -> list[Site]:
        is_rerun = self._first_totals is not None
        with ExitStack() as contexts:
            if is_rerun:
                is_loop = isinstance(self._engine, Loop)
                contexts.enter_context(sandbox(self._call) if is_loop else preserved_random_state())
            with self._start.resumed():
                sites = self._engine.run(*self._arguments)
        # The guard has vouched for the other engines; the loop also gets models with a memory.
        totals = [
            site.log_prob.detach().sum()
            for site in sites
            if site.log_prob is not None and isinstance(self._engine, Loop)
        ]
        if self._first_totals is None:
            self._first_totals = totals
        elif len(totals) != len(self._first_totals) or not all(
            map(close, totals, self._first_totals)
        ):
            raise RuntimeError(
                "particle_chunk runs the model again in the backward pass, and this model gave "
                "another result then, because it changes its own state or has a random generator "
                "of its own. Use particle_chunk=None."
            )
        return sites
