"""A reducer that keeps the sites' values under all draws, joined over the batches."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyro_pac2m.data.origin import batches_for, digests_of, is_training_data, recall
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.rows import num_rows, with_more_rows
from pyro_pac2m.scoring.stream import Chunk, Function, Stream
from pyro_pac2m.structure.sites import Site

#: What is kept of a site, by kind. Each tensor has the particles first.
Pick = Callable[[Site], dict[str, Tensor]]


def prediction_stream(
    model: Function,
    guide: Function,
    data: Any,
    num_samples: int,
    request: Request,
    past: Any,
    convert: bool,
) -> Stream:
    """The stream for predictions. On the training data, every latent keeps the guide's value."""
    batches = batches_for(guide, data, convert)
    is_trained = is_training_data(batches, recall(guide))
    if past is not None:
        request = request.with_past(past, guide, convert)
        is_trained = bool(batches.single) and digests_of(batches.single) == digests_of(request.past)
    request = replace(request, predicts=True, is_training_data=is_trained)
    request = replace(request, past=None) if is_trained else request
    return Stream(model, guide, batches, num_samples, request)


class Values:
    """Collects what ``pick`` takes of each of the model's sites."""

    def __init__(self, stream: Stream, pick: Pick) -> None:
        self._stream, self._pick = stream, pick
        self._batches: list[dict[tuple[str, str], Tensor]] = []
        #: The sites of the first chunk, by name.
        self.sites: dict[str, Site] = {}

    def add(self, chunk: Chunk) -> None:
        picked = self._picked(chunk.sites)
        if not self._batches:
            self.sites, self._call = {site.name: site for site in chunk.sites}, chunk.call
            self._survey = self._stream.survey
        if chunk.draws.start == 0:
            count = self._stream.num_samples
            self._batches.append({k: t.new_empty(count, *t.shape[1:]) for k, t in picked.items()})
        kept = self._batches[-1]
        for key, tensor in list(kept.items()):
            if key in picked and picked[key].shape[1:] == tensor.shape[1:]:
                tensor[chunk.draws.start : chunk.draws.stop] = chunk.rows(picked[key])
            else:  # only some draws have it, or its shape is random
                del kept[key]

    def end_batch(self) -> None:
        """Nothing is left to do."""

    def result(self) -> dict[tuple[str, str], Tensor]:
        """By kind and site. What follows the rows is joined along them; the rest is the same."""
        first, *others = self._batches
        if not others:
            return first
        rows = num_rows(self._call, list(self.sites.values()))
        sites = with_more_rows(self._call, self._survey.program, rows, len(self.sites))
        longer = None if sites is None else self._picked(sites)
        if any(batch.keys() != first.keys() for batch in (*others, longer or first)):
            raise ValueError(
                "The model makes a site for each row, so the draws of several batches cannot be "
                "joined. Pass all the rows at once, as a tuple."
            )
        joined = {}
        for key, tensor in first.items():
            if longer is not None:
                dims = [
                    d for d in range(1, tensor.dim()) if longer[key].shape[d] != tensor.shape[d]
                ]
            else:
                is_shared = key[1] in self._survey.recipe.shared
                dims = [
                    d for d in range(1, tensor.dim()) if tensor.shape[d] == rows and not is_shared
                ]
            joined[key] = torch.cat([b[key] for b in self._batches], dims[0]) if dims else tensor
        return joined

    def _picked(self, sites: list[Site]) -> dict[tuple[str, str], Tensor]:
        return {(kind, s.name): t for s in sites for kind, t in self._pick(s).items()}
