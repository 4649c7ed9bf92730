"""The training data as parts, each of which stands for all the rows."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from pyro_pac2m.data.advice import advising
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.minibatch import SeededBatches


@dataclass(frozen=True, eq=False)
class Part:
    """One call of the model, scaled so that its loss is an estimate of that of all the data."""

    call: Call
    #: The loss of all the data is the sum of the parts' losses, each times its share.
    share: float = 1.0
    #: If the call's plates draw their own rows: the seed that makes them draw the same each time.
    seed: int | None = None
    #: Its data as the user gave them, by which an error can name a row and a column.
    source: Batches | None = None

    @contextmanager
    def running(self) -> Iterator[Call]:
        """The context in which to run the call."""
        rows = nullcontext() if self.seed is None else SeededBatches(self.seed, 0)
        with self.advising(), rows:
            yield self.call

    def advising(self) -> AbstractContextManager[None]:
        """A context that adds to an error what may be wrong with this part's data."""
        return nullcontext() if self.source is None else advising(self.call.model, self.source)


@dataclass(frozen=True)
class Sample:
    """Some parts, whose shares sum to one. They are in a random order."""

    parts: list[Part]
    #: Whether they hold every row once, so that a pass over them has no sampling error.
    is_whole: bool

    def of_at_most(self, count: int) -> "Sample":
        """The same sample each time, of so many of the parts."""
        if len(self.parts) <= count:
            return self
        return Sample(with_shares_of_one(self.parts[:count]), is_whole=False)

    def halves(self) -> tuple["Sample", "Sample"]:
        """Two samples that share no part, unless there is only one."""
        halves = self.parts[::2], self.parts[1::2] or self.parts
        first, second = (Sample(with_shares_of_one(half), is_whole=False) for half in halves)
        return first, second


@dataclass(frozen=True)
class TrainingData:
    """What to measure a fit on, and what to take its steps on."""

    #: All the data, or where they are endless, too large or new in each epoch, a sample of them.
    kept: Sample
    #: Makes an endless sequence of parts for the steps. Their shares have a mean of one.
    for_steps: Callable[[], Generator[Part, None, None]]
    #: The number of steps that go through all the rows once. For a stream it is one.
    steps_per_epoch: int
    #: How the data were read, in a sentence.
    note: str


def with_shares_of_one(parts: list[Part]) -> list[Part]:
    """The parts, with their shares scaled to sum to one."""
    total = sum(part.share for part in parts)
    return [replace(part, share=part.share / total) for part in parts]


def shuffled(parts: list[Part], generator: np.random.Generator) -> list[Part]:
    """The parts in a random order."""
    return [parts[position] for position in generator.permutation(len(parts))]


def from_memory(parts: list[Part], seed: int, note: str) -> TrainingData:
    """Data that these parts hold in full. Each epoch takes them in a new order of our own."""
    kept = shuffled(with_shares_of_one(parts), np.random.default_rng(seed))
    for_epoch = [replace(part, share=part.share * len(kept)) for part in kept]

    def for_steps() -> Generator[Part, None, None]:
        generator = np.random.default_rng(seed)
        while True:
            yield from shuffled(for_epoch, generator)

    return TrainingData(Sample(kept, is_whole=True), for_steps, len(kept), note)
