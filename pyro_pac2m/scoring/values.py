"""A reducer that keeps the sites' values under all draws, joined over the batches."""

from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from pyro_pac2m._runtime.messages import listed, warn
from pyro_pac2m.data.origin import batches_for
from pyro_pac2m.points.sites import Site
from pyro_pac2m.scoring.plan import Plan
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.stream import Chunk, Function, Stream

#: Chooses the tensors to keep of a site, by "log_prob" or the key of its extras. Each has the
#: particles first.
Pick = Callable[[Site], dict[str, Tensor]]
#: By the site's name and that key, with the draws first.
DrawsBySite = dict[tuple[str, str], Tensor]
#: Batches agree on a site's draws within these relative and absolute tolerances. They have the same
#: seed, so only single precision's rounding sets them apart.
_SAME_DRAWS = {"rtol": 1e-4, "atol": 1e-6}


def prediction_stream(
    model: Function,
    guide: Function,
    data: Any,
    num_samples: int,
    request: Request,
    past: Any,
    convert: bool,
) -> Stream:
    """A stream that predicts ``data``. The arguments are those of :func:`predict`, unchecked.

    :param request: Its ``predicts`` and its ``past`` are set here.
    """
    request = replace(request, predicts=True).with_past(past, guide, convert)
    return Stream(model, guide, batches_for(guide, data, convert), num_samples, request)


class SiteValues:
    """A reducer that keeps, under all draws, what ``pick`` takes of each of the model's sites.

    A tensor that only some draws have, or whose shape is random, is left out.
    """

    def __init__(self, stream: Stream, pick: Pick) -> None:
        self._num_samples, self._pick = stream.num_samples, pick
        #: What has been kept of each batch so far.
        self.batches: list[DrawsBySite] = []
        #: As in the plan. Batches are joined along these dims.
        self.row_dims = dict(stream.plan.row_dims)
        self._plans: list[Plan] = []
        #: The draws at which the model is invalid on some batch.
        self._replaced: set[int] = set()
        #: The sites of the first chunk, by name.
        self.sites: dict[str, Site] = {}

    def add(self, chunk: Chunk) -> None:
        picked = {(s.name, key): t for s in chunk.sites for key, t in self._pick(s).items()}
        self._replaced.update(chunk.replaced)
        if not self.batches:
            self.sites = {site.name: site for site in chunk.sites}
        if chunk.draws.start == 0:
            self._plans.append(chunk.plan)
            empty = {key: t.new_empty(self._num_samples, *t.shape[1:]) for key, t in picked.items()}
            self.batches.append(empty)
        kept = self.batches[-1]
        for key, tensor in list(kept.items()):
            if key in picked and picked[key].shape[1:] == tensor.shape[1:]:
                tensor[chunk.draws.start : chunk.draws.stop] = chunk.rows(picked[key])
            else:  # only some draws have it, or its shape is random
                del kept[key]

    def end_batch(self) -> None:
        """Nothing is left to do."""

    def result(self) -> DrawsBySite:
        """The draws of all batches, joined along their rows."""
        return self.batches[0] if len(self.batches) == 1 else self._joined()

    def _joined(self) -> DrawsBySite:
        plan, first = self._plans[0], self.batches[0]
        if plan.has_site_for_each_row or any(b.keys() != first.keys() for b in self.batches):
            raise ValueError(
                "The model makes a site for each row, so the draws of several batches cannot be "
                "joined. Pass all the rows at once, as a tuple."
            )
        self._replace_in_all_batches()
        joined, left_out = {}, dict[str, None]()
        for key, tensor in first.items():
            parts = [batch[key] for batch in self.batches]
            is_of_all_rows = any(key[0] in each.of_all_rows for each in self._plans)
            if key in self.row_dims and not is_of_all_rows:
                joined[key] = torch.cat(parts, self.row_dims[key])
            elif not is_of_all_rows and all(_same(part, tensor) for part in parts[1:]):
                joined[key] = tensor
            else:
                left_out[f"'{key[0]}'"] = None
        if left_out:
            warn(
                f"Each batch has its own {listed(left_out)}, which cannot be joined along the "
                "rows and is left out. Pass all the rows at once, as a tuple, or choose other "
                "sites with return_sites=[...]."
            )
        return joined

    def _replace_in_all_batches(self) -> None:
        """Where one batch has replaced a draw, all take the same one, so that draws stay joint."""
        if not self._replaced:
            return
        valid = [draw for draw in range(self._num_samples) if draw not in self._replaced]
        if not valid:
            raise ValueError(
                "The model is invalid at each of the draws on some batch. Raise num_samples."
            )
        stand_ins = list(islice(cycle(valid), len(self._replaced)))
        for batch in self.batches:
            for tensor in batch.values():
                tensor[sorted(self._replaced)] = tensor[stand_ins]


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(
        first, second, equal_nan=True, **_SAME_DRAWS
    )
