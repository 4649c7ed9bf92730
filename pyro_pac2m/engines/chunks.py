"""Runs particles a few at a time, and recomputes their activations in the backward pass."""

from contextlib import ExitStack

from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from pyro_pac2m._runtime.dispatch import DispatchMode
from pyro_pac2m._runtime.interrupts import Restoring, RestoringSavedTensorHooks
from pyro_pac2m._runtime.pyro_runtime import HANDLERS
from pyro_pac2m._runtime.random_state import OtherState, TorchState
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.engines.draws import ChunkDraws
from pyro_pac2m.engines.engine import Engine, Loop, joined
from pyro_pac2m.engines.guard import close
from pyro_pac2m.points.minibatch import Minibatch
from pyro_pac2m.points.program import Call, ModelRun, Program


def run_in_chunks(
    engine: Engine, program: Program, call: Call, total: int, size: int, minibatch: Minibatch
) -> ModelRun:
    """Run ``total`` particles, with the activations of ``size`` alive at a time."""
    shared: dict[int, Tensor] = {}
    parts = [range(start, min(start + size, total)) for start in range(0, total, size)]
    runs = []
    for particles in parts:
        chunk = _Chunk(engine, program, call, ChunkDraws(particles, total, shared), minibatch)
        # A rerun that stopped early would count as failed.
        with RestoringSavedTensorHooks(), Restoring(), set_checkpoint_early_stop(False):
            runs.append(checkpoint(chunk, use_reentrant=False, preserve_rng_state=False))
    return joined(runs, [len(particles) for particles in parts])


class _Chunk:
    """Called for the forward pass, and again for each backward pass."""

    def __init__(
        self, engine: Engine, program: Program, call: Call, draws: ChunkDraws, minibatch: Minibatch
    ) -> None:
        self._engine, self._program, self._call, self._draws = engine, program, call, draws
        self._minibatch, self._drawn = minibatch, set(minibatch.drawn)
        self._handlers, self._totals = list(HANDLERS), list[Tensor]()
        self._is_loop, self._has_run = isinstance(engine, Loop), False
        self._start = (TorchState(), OtherState()) if self._is_loop else None

    def __call__(self) -> ModelRun:
        if self._has_run:
            return self._again()
        self._has_run = True
        # Torch computes some operations otherwise under a mode, and the rerun will have one.
        with DispatchMode() if self._is_loop else ExitStack():
            run = self._engine.run(self._program, self._call, self._draws)
        self._totals = _totals(run) if self._is_loop else []
        return run

    def _again(self) -> ModelRun:
        self._draws.rewind()
        with Restoring(), ExitStack() as contexts:
            contexts.callback(HANDLERS.__setitem__, slice(None), list(HANDLERS))
            HANDLERS[:] = self._handlers
            if self._start is not None:
                self._minibatch.drawn = set(self._drawn)  # to use the same random numbers
                contexts.enter_context(sandbox(self._call, self._start[0]))
                if self._engine.draws_outside_torch:
                    contexts.callback(OtherState().restore)
                    self._start[1].restore()
            run = self._engine.run(self._program, self._call, self._draws)
        # The guard has vouched for the other engines; the loop also gets models with a memory.
        totals = _totals(run) if self._is_loop else []
        if len(totals) != len(self._totals) or not all(map(close, totals, self._totals)):
            raise RuntimeError(
                "particle_chunk runs the model again in the backward pass, and this model gave "
                "another result then, because it changes its own state or has a random generator "
                "of its own. Use particle_chunk=None."
            )
        return run


def _totals(run: ModelRun) -> list[Tensor]:
    return [site.log_prob.detach().sum() for site in run.sites if site.log_prob is not None]
