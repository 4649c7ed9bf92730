"""Reads a fit's data, in whatever container they come, into parts.

Data that are the same in each epoch and fit in memory are kept whole, and joined where that is
right. Of all others a random sample is kept, and the steps read from the source.
"""

import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice, repeat

import numpy as np
import torch

from pyro_pac2m._runtime.invalid import without_validation
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m._runtime.tensors import tensors_in
from pyro_pac2m.data.batches import MOST_KEPT_BYTES, Batches, copy_of, size_of
from pyro_pac2m.data.conversion import Batch, as_arguments
from pyro_pac2m.data.loaders import in_random_order, with_last_batch
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.minibatch import SeededBatches
from pyro_pac2m.points.run import RunSetup
from pyro_pac2m.points.stacking import same_values
from pyro_pac2m.scoring.trial import Trial
from pyro_pac2m.training.batching.joining import joined_parts
from pyro_pac2m.training.batching.parts import (
    Part,
    Sample,
    TrainingData,
    from_memory,
    shuffled,
    with_shares_of_one,
)
from pyro_pac2m.training.batching.scaling import Scaling, scaling_of
from pyro_pac2m.training.batching.subsampling import DrawnPlates, whole_plate_parts

#: A source without a length that gives more batches than this is a stream.
MOST_BATCHES_READ_AHEAD = 10_000
#: The number of batches that stand for data which are not kept whole.
SAMPLE_SIZE = 256


@dataclass(frozen=True)
class Reader:
    """Reads the data of one fit."""

    #: The user's model and guide, on the first batch.
    call: Call
    source: Batches
    setup: RunSetup
    #: The plates that drew their own rows in that call.
    drawn: DrawnPlates
    #: The fit's seed, under which a loader is read.
    seed: int | None
    #: Whether batches may be joined and reordered. A plain loop takes them as they come.
    may_rearrange: bool

    @property
    def _order(self) -> int:
        """The seed of the order that we give the batches."""
        return self.seed or 0

    def read(self) -> TrainingData:
        """The data as parts. Raises ValueError if a batch's scale cannot be known."""
        if self.source.single is None:
            return self._batches()
        if not self.drawn:
            return from_memory([Part(self.call, source=self.source)], self._order, "One call.")
        return self._subsampled_call()

    def _subsampled_call(self) -> TrainingData:
        if self.may_rearrange:
            parts = whole_plate_parts(self.call, self.drawn, self.setup, self._order)
            if parts is not None:
                note = f"All rows of the subsampled plates, in {_count(len(parts), 'call')}."
                return from_memory(parts, self._order, note)
        part = Part(self.call, source=self.source)
        sample = [replace(part, seed=seed) for seed in range(SAMPLE_SIZE)]
        per_epoch = max(math.ceil(size / subsample) for size, subsample, _ in self.drawn.values())
        return TrainingData(
            Sample(with_shares_of_one(sample), is_whole=False),
            lambda: (step for step in repeat(part)),
            per_epoch,
            "One call, whose plates draw their own minibatches.",
        )

    def _batches(self) -> TrainingData:
        batches, num_batches = self._kept_batches()
        other = batches[1] if len(batches) > 1 else None
        scaling = Scaling()
        if num_batches != 1:
            first = Call(self.call.model, self.call.guide, *batches[0])
            scaling = scaling_of(first, other, num_batches, self.setup.declared_nesting)
        is_whole = len(batches) == num_batches
        if self.may_rearrange and is_whole and (parts := self._joined(batches, scaling)):
            note = f"{num_batches:,} batches, joined into {_count(len(parts), 'call')}."
            return from_memory(parts, self._order, note)

        scaled = scaling.applied(self.call, num_batches or 1)
        draws_rows = self._plates_pick_rows()
        parts = [
            Part(
                Call(scaled.model, scaled.guide, *batch),
                scaling.share_of(batch) if num_batches else 1.0,
                seed=position if draws_rows else None,
                source=self._as_given(batch, position if is_whole else None),
            )
            for position, batch in enumerate(batches)
        ]
        is_whole = is_whole and not draws_rows
        if self.may_rearrange and is_whole:
            if self._repeats(self.source, batches):
                note = f"{_count(len(parts), 'batch')}, kept apart."
                return from_memory(parts, self._order, note)
            is_whole = False
        note = "A stream." if num_batches is None else f"{_count(num_batches, 'batch')}, as read."
        kept = with_shares_of_one(shuffled(parts, np.random.default_rng(self._order)))
        sample = Sample(kept, is_whole)
        return TrainingData(sample, lambda: self._from_source(scaled), num_batches or 1, note)

    def _kept_batches(self) -> tuple[list[Batch], int | None]:
        """All batches or a random sample of them, and their number, which a stream lacks."""
        num_batches = self.source.num_batches
        if num_batches is None:
            batches, are_all = self.source.read_ahead(self.seed, MOST_BATCHES_READ_AHEAD)
            return (batches, len(batches)) if are_all else (batches[:SAMPLE_SIZE], None)
        if isinstance(self.source.source, list):  # which the user holds in memory already
            return list(self.source), num_batches
        most = max(1, MOST_KEPT_BYTES // size_of(Batch(self.call.args, self.call.kwargs)))
        # A plain loop only measures itself on the batches, so a sample will do.
        if num_batches <= (most if self.may_rearrange else min(most, SAMPLE_SIZE)):
            batches = _epoch(self.source, self.seed)
            return batches, len(batches)
        return self._sample(min(most, SAMPLE_SIZE), num_batches), num_batches

    def _sample(self, count: int, num_batches: int) -> list[Batch]:
        if (loader := in_random_order(self.source.source)) is not None:
            with closing(self.source.from_source(loader).epochs(self.seed)) as stream:
                return list(map(copy_of, islice(stream, count)))
        chosen = set(np.random.default_rng(self._order).choice(num_batches, count, replace=False))
        epoch = enumerate(self.source.epochs(self.seed, num_epochs=1))
        return [copy_of(batch) for position, batch in epoch if position in chosen]

    def _joined(self, batches: list[Batch], scaling: Scaling) -> list[Part] | None:
        source = self.source
        # A shuffled loader drops other rows in each epoch, so all of them are its data.
        if (loader := with_last_batch(source.source)) is not None:
            source = source.from_source(loader)
            batches = _epoch(source, self.seed)
        if len(batches) == 1 or not self._repeats(source, batches):
            return None
        return joined_parts(self.call, batches, scaling, self.setup, self._order)

    def _repeats(self, source: Batches, batches: list[Batch]) -> bool:
        """Whether another epoch has the same rows, unlike one that augments or resamples them."""
        if isinstance(source.source, list):
            return True
        again = islice(source.epochs(self.seed, num_epochs=2), len(batches), None)
        return sum(map(_checksum, again)) % 2**64 == sum(map(_checksum, batches)) % 2**64

    def _plates_pick_rows(self) -> bool:
        """Whether the model reads the indices that its plates draw. Many only take their scale."""
        if not self.drawn:
            return False
        trial, runs = Trial(0, 1e-3, max_plate_nesting=self.setup.declared_nesting), []
        with sandbox(self.call, 0), without_validation():
            for seed in range(2):
                with SeededBatches(seed, 0):
                    sites = trial.run(self.call)
                runs.append([site.log_prob for site in sites if site.log_prob is not None])
        return not all(map(same_values, *runs))

    def _as_given(self, batch: Batch, position: int | None) -> Batches:
        part = self.source.like(batch)
        is_in_list = position is not None and isinstance(self.source.source, list)
        part.latest = as_arguments(self.source.source[position]) if is_in_list else batch
        return part

    def _from_source(self, scaled: Call) -> Generator[Part, None, None]:
        source = self.source
        if self.may_rearrange and (loader := in_random_order(source.source)) is not None:
            source = source.from_source(loader)
        with closing(source.epochs(self.seed)) as stream:
            for batch in stream:
                yield Part(Call(scaled.model, scaled.guide, *batch), source=source)


def _epoch(source: Batches, seed: int | None) -> list[Batch]:
    return list(map(copy_of, source.epochs(seed, num_epochs=1)))


def _checksum(batch: Batch) -> int:
    """The sum of its numbers' bits, which does not depend on the order of the rows."""
    dense = (tensor.detach().cpu().to_dense() for tensor in tensors_in(batch))
    real = (torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in dense)
    return sum(int(tensor.double().view(torch.int64).sum()) for tensor in real)


def _count(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("ch") else "s"
    return f"{number:,} {noun}{plural * (number != 1)}"
