"""Trains and scores the rows of a comparison on one fold and one seed."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyro
import torch

from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.messages import first_line
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m._runtime.tensors import map_tensors
from pyro_pac2m.data.advice import advising
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.data.spool import size_of
from pyro_pac2m.points.minibatch import SeededBatches
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.scoring.evaluate import Evaluation, score
from pyro_pac2m.tools.comparison.preflight import Fold, Make, start
from pyro_pac2m.tools.fitted import Fit
from pyro_pac2m.training.convergence import is_divergence
from pyro_pac2m.training.loop import Training
from pyro_pac2m.training.schedule import Schedule
from pyro_pac2m.training.start import Start

_BLOCK_BYTES, _BLOCK_STEPS = 128_000_000, 2000


@dataclass
class Run:
    """One row's fit and score on one fold and seed, or why it has none."""

    name: Any
    seed: int
    fold: int
    fit: Fit | None = None
    evaluation: Evaluation | None = None
    error: Exception | None = None
    failure: str = ""
    has_diverged: bool = True


@dataclass(frozen=True)
class Protocol:
    """What is the same for all runs."""

    schedule: Schedule
    selection: Selection
    compile: bool
    bar: Any


class Contender:
    """One run under way, with a parameter store and a random stream of its own."""

    def __init__(
        self, name: Any, make: Make, loss: Any, train: Batches, seed: int, protocol: Protocol
    ) -> None:
        self._name, self._make, self._seed, self._protocol = name, make, seed, protocol
        self._loss, self._seeded = copy.deepcopy(loss), Seeded(seed)
        self._train = train
        if protocol.compile:
            self._loss.compile = True
        self._store: Any = {"params": {}, "constraints": {}}
        self._training: Training | None = None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Switch to this run's parameters and random numbers."""
        self._protocol.bar.set_description(str(self._name))
        with Restoring(), pyro.get_param_store().scope(self._store), self._seeded:
            yield

    def advance(self, block: list[Batch], starts: dict[int, Start | None]) -> bool:
        """Train on these batches. True once the training has ended.

        :param starts: Under "auto", the start that the rows of each ``make`` share.
        """
        if self._training is None:
            model, guide, _ = start(self._make, block[0])  # so that all start alike
            protocol, schedule = self._protocol, self._protocol.schedule
            self._training = Training(
                *(model, guide, self._train, self._loss, schedule.update(), schedule.max_steps),
                *(protocol.selection, protocol.bar),
                around_step=partial(SeededBatches, self._seed),
                start=starts.get(id(self._make)),
            )
        with advising(self._training.model, self._train):
            self._training.advance(block)
        starts[id(self._make)] = self._training.start
        return self._training.is_done

    def finish(self, warns: bool) -> Fit:
        """The fit, in the global store. :meth:`kept` gives it its own."""
        assert self._training is not None
        return self._training.finish(warns)

    def kept(self, fit: Fit) -> Fit:
        """The fit, for use outside this run's turn."""
        return fit.in_store(self._store)


def run_fold(
    rows: Mapping[Any, tuple[Make, Any]],
    fold: Fold,
    number: int,
    seed: int,
    protocol: Protocol,
    num_samples: int,
) -> Iterator[Run]:
    """Each row's run, as it ends. The rows take turns on the very same batches."""
    train, test = fold.split.train, fold.split.test
    contenders = {name: Contender(name, *row, train, seed, protocol) for name, row in rows.items()}
    starts: dict[int, Start | None] = {}
    for block in blocks(train, seed, protocol.schedule.max_steps):
        for name, contender in list(contenders.items()):
            try:
                with contender.turn():
                    if not contender.advance(block, starts):
                        continue
                    fit = contender.finish(warns=False)  # the verdict names unfinished fits
                    result = score(fit.model, fit.guide, test, num_samples, fold.request, seed)
                if result.pointwise.isnan().any():
                    raise FloatingPointError("the held-out score is NaN")
                run = Run(name, seed, number, contender.kept(fit), result)
            except Exception as error:
                diverged = is_divergence(error)
                why = (
                    first_line(error)
                    if diverged
                    else f"{type(error).__name__}: {first_line(error)}"
                )
                run = Run(name, seed, number, error=error, failure=why, has_diverged=diverged)
            del contenders[name]
            yield run
        if not contenders:
            return


def blocks(train: Batches, seed: int, num_steps: int) -> Iterator[list[Batch]]:
    """The batches of all steps, read once, in lists of a bounded size."""
    if train.single is not None:
        yield [train.single] * num_steps
        return
    block, size = [], 0
    with closing(train.forever(seed)) as stream:
        for step in range(1, num_steps + 1):
            block.append(map_tensors(torch.clone, next(stream)))  # a source may reuse its tensors
            size += size_of(block[-1])
            if size > _BLOCK_BYTES or len(block) == _BLOCK_STEPS or step == num_steps:
                yield block
                block, size = [], 0
