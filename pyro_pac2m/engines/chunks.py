"""Runs particles a few at a time, and recomputes their activations in the backward pass."""

from contextlib import nullcontext

from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from pyro_pac2m._runtime.dispatch import DispatchMode
from pyro_pac2m._runtime.interrupts import Restoring, RestoringSavedTensorHooks
from pyro_pac2m.engines.bookmark import Bookmark
from pyro_pac2m.engines.engine import Engine, Loop, joined
from pyro_pac2m.engines.precision import close
from pyro_pac2m.engines.random_numbers import ChunkNumbers, RecordedNumbers
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.run import ModelRun, RunSetup


def run_in_chunks(engine: Engine, setup: RunSetup, call: Call, total: int, size: int) -> ModelRun:
    """Run ``total`` particles, with the activations of ``size`` alive at a time."""
    chunks = numbers_of_chunks(total, size)
    runs = [run_chunk(engine, setup, call, numbers) for numbers in chunks]
    return joined(runs, [len(numbers.particles) for numbers in chunks])


def numbers_of_chunks(total: int, size: int) -> list[RecordedNumbers]:
    """The random numbers of ``total`` particles, for chunks of at most ``size``."""
    shared: dict[int, Tensor] = {}
    starts = range(0, total, size)
    return [ChunkNumbers(range(start, min(start + size, total)), total, shared) for start in starts]


def run_chunk(engine: Engine, setup: RunSetup, call: Call, numbers: RecordedNumbers) -> ModelRun:
    """As ``engine.run``, but the backward pass runs the particles again for their activations."""
    chunk = _Chunk(engine, setup, call, numbers)
    # RestoringSavedTensorHooks lies outside Restoring, to end last. After Ctrl-C, Restoring
    # closes the half-run checkpoint, which pops the topmost saved-tensor hook on trust that this is
    # its own. In the other order its own would be gone by then, and it would pop one of the user's.
    #
    # A rerun must not stop early, or it would count as failed.
    with RestoringSavedTensorHooks(), Restoring(), set_checkpoint_early_stop(False):
        return checkpoint(chunk, use_reentrant=False, preserve_rng_state=False)


class _Chunk:
    """The function that torch checkpoints. Each backward pass calls it again."""

    def __init__(
        self, engine: Engine, setup: RunSetup, call: Call, numbers: RecordedNumbers
    ) -> None:
        self._engine, self._setup, self._call, self._numbers = engine, setup, call, numbers
        self._bookmark = Bookmark(engine, call)
        #: In the loop: the sites' summed log-probs in the forward pass, which a rerun must match.
        self._totals: list[Tensor] = []
        self._is_loop, self._has_run = isinstance(engine, Loop), False

    def __call__(self) -> ModelRun:
        if self._has_run:
            return self._again()
        self._has_run = True
        # Torch computes some operations otherwise under a mode, and the rerun will have one.
        with DispatchMode() if self._is_loop else nullcontext():
            run = self._engine.run(self._setup, self._call, self._numbers)
        self._totals = _totals(run) if self._is_loop else []
        return run

    def _again(self) -> ModelRun:
        self._numbers.rewind()  # which is all the randomness of a fast engine
        with self._bookmark.going_back() if self._is_loop else self._bookmark.with_handlers():
            run = self._engine.run(self._setup, self._call, self._numbers)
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
