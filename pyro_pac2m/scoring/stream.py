"""Per-point log-likelihoods of held-out data, a chunk of draws at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor

from pyro_pac2m.data.batches import Batch
from pyro_pac2m.engines.runner import Plan, Settings
from pyro_pac2m.isolation.random_state import preserved_random_state
from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.scoring.survey import Survey
from pyro_pac2m.structure.points import assemble
from pyro_pac2m.structure.program import Call
from pyro_pac2m.structure.roles import Selection

# What one chunk may allocate in all. Little of it is alive at one time.
_CHUNK_BYTES = 200_000_000
_MAX_CHUNK = 250


class Chunk(NamedTuple):
    draws: range
    #: ``[draws, points]``, masked points included.
    log_lik: Tensor
    #: ``[points]``: which are not masked.
    counted: Tensor
    #: By site: ``[draws, elements, 1 + columns]``.
    replicates: dict[str, Tensor]


class Scorer:
    def __init__(
        self,
        model: Callable[..., Any],
        guide: Callable[..., Any],
        first: Batch,
        num_samples: int,
        local: str,
        selection: Selection,
        replicate: bool,
    ) -> None:
        self._model, self._guide = model, guide
        self._survey = survey = Survey(local, selection, replicate)
        program = survey.program
        call = Call(model, guide, *first)
        if isinstance(guide, AutoGuide) and guide.prototype_trace is None:
            with preserved_random_state(), suppress(Exception):  # the survey reports errors
                guide(*first.args, **first.kwargs)
        survey.update(call)
        self.labels = program.labels

        #: An ensemble's members take turns, so each round of this many draws is exact.
        self.round = program.ensemble_size or 1
        self.num_samples = math.ceil(num_samples / self.round) * self.round
        largest = max(1, min(_MAX_CHUNK, _CHUNK_BYTES // max(1, survey.allocated)))
        self._chunk = math.ceil(self.num_samples / math.ceil(self.num_samples / largest))
        self._plan = Plan(program, Settings(self._chunk, is_training=False))
        # Each batch gets the same draws of the parameters.
        self._seeds = torch.randint(2**62, (self.num_samples,), device="cpu").tolist()

    def chunks(self, batch: Batch) -> Iterator[Chunk]:
        call = Call(self._model, self._guide, *batch)
        self._survey.update(call)
        for start in range(0, self.num_samples, self._chunk):
            with sandbox(call), torch.set_grad_enabled(self._survey.needs_autograd):
                torch.manual_seed(self._seeds[start])
                sites = self._plan.run(call, range(start, start + self._chunk)).sites
                points = assemble(self._survey.layout(sites, self._chunk), self._chunk)
            draws = range(start, min(start + self._chunk, self.num_samples))
            replicates = {
                site.name: site.replicate.detach().expand(self._chunk, -1, -1)[: len(draws)]
                for site in sites
                if site.replicate is not None and site.replicate.numel() and not site.varies
            }
            yield Chunk(draws, points.log_lik.detach()[: len(draws)], points.weight > 0, replicates)
