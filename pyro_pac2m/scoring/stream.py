"""Held-out data under a guide's draws, as a stream of chunks that reducers consume."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor

from pyro_pac2m.arguments import checked_count
from pyro_pac2m.data.advice import advising
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.engines.runner import Runner
from pyro_pac2m.isolation.random_state import PrivateStream
from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.scoring.handlers import SiteSeeds
from pyro_pac2m.scoring.layout import layout_of
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.survey import survey
from pyro_pac2m.structure.points import assemble
from pyro_pac2m.structure.program import Call
from pyro_pac2m.structure.sites import Site

Function = Callable[..., Any]


class Chunk(NamedTuple):
    """One batch under some of the draws."""

    call: Call
    draws: range
    sites: list[Site]
    #: None in a prediction.
    points: Any

    def rows(self, tensor: Tensor) -> Tensor:
        """A tensor of these sites or points, with one row for each of the draws."""
        return tensor.detach()[: len(self.draws)].expand(len(self.draws), *tensor.shape[1:])


class Reducer(Protocol):
    """Keeps what it needs of each chunk."""

    def add(self, chunk: Chunk) -> None:
        """Take in the next draws of the current batch."""

    def end_batch(self) -> None:
        """The batch has had all its draws."""


class Stream:
    """The chunks of all batches. Each batch gets the same draws of the parameters."""

    def __init__(
        self,
        model: Function,
        guide: Function,
        batches: Batches,
        num_samples: int,
        request: Request,
        seed: int | None = None,
    ) -> None:
        num_samples = checked_count("num_samples", num_samples)
        batches = batches.in_order()
        self._pair, self._batches, self._request = (model, guide), batches, request
        unread = iter(batches)
        batch = next(unread)
        self._unread: Iterator[Batch] | None = chain([batch], unread)
        first = Call(model, guide, *batch)
        if isinstance(guide, AutoGuide) and guide.prototype_trace is None:
            with suppress(Exception), PrivateStream():  # the survey reports errors
                args, kwargs = request.past or batch
                guide(*args, **kwargs)
        with advising(model, batches):
            self.survey, self._shapes = survey(first, request), first.shapes()

        #: An ensemble's members take turns, so each round of this many draws is exact.
        self.round = self.survey.program.ensemble_size or 1
        self.num_samples = math.ceil(num_samples / self.round) * self.round
        largest = self.survey.largest_chunk
        self._size = math.ceil(self.num_samples / math.ceil(self.num_samples / largest))
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        seeds = torch.randint(2**62, (self.num_samples,), generator=generator, device="cpu")
        self._seeds = seeds[:: self._size].tolist()
        self._runner: Runner | None = None

    def feed(self, *reducers: Reducer) -> None:
        """Give every chunk to every reducer."""
        batches, self._unread = self._unread or self._batches, None
        for number, batch in enumerate(batches):
            call = Call(*self._pair, *batch)
            if call.shapes() != self._shapes:  # another size may add sites
                self.survey, self._shapes = survey(call, self._request), call.shapes()
                self._runner = None
            for chunk in self._chunks(call, number):
                for reducer in reducers:
                    reducer.add(chunk)
            for reducer in reducers:
                reducer.end_batch()

    def _chunks(self, call: Call, number: int) -> Iterator[Chunk]:
        found, size, predicts = self.survey, self._size, self._request.predicts
        settings = Settings(size, is_training=False, reports_loop=False, allows_plate=not predicts)
        runner = self._runner = self._runner or Runner(found.program, settings)
        for start, seed in zip(range(0, self.num_samples, size), self._seeds, strict=True):
            seeded = call
            if predicts:
                seeded = call._replace(
                    model=SiteSeeds(found.recipe.shared, seed, number)(call.model)
                )
            with sandbox(call, seed), torch.set_grad_enabled(found.needs_autograd):
                sites = runner.run(seeded, range(start, start + size)).sites
                points = None
                if not predicts:
                    points = assemble(
                        layout_of(sites, size, found.description, self._request), size
                    )
            yield Chunk(call, range(start, min(start + size, self.num_samples)), sites, points)
