"""Scores held-out data during a fit, and keeps the parameters that did best."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from pyro_pac2m.data.batches import Batches
from pyro_pac2m.isolation.reachable import Reachable
from pyro_pac2m.scoring.densities import Scores
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.stream import Stream
from pyro_pac2m.structure.program import Call

_DRAWS = 200


class Validation:
    """Uses the same draws at every check, so that only the parameters move the score."""

    def __init__(self, batches: Batches, request: Request, patience: int | None) -> None:
        self._batches, self._request, self._patience = batches, request, patience
        self._best, self._checks_since_best = -math.inf, 0
        self._saved: list[tuple[Tensor, Tensor]] = []
        self._stream: Stream | None = None

    @property
    def has_stalled(self) -> bool:
        """Whether the patience has run out."""
        return self._patience is not None and self._checks_since_best >= self._patience

    def check(self, call: Call, params: Iterable[Tensor]) -> float:
        """The score per point now."""
        if self._stream is None:
            batches = self._batches.fixed()
            self._stream = Stream(call.model, call.guide, batches, _DRAWS, self._request, seed=0)
        self._stream.feed(scores := Scores(self._stream))
        score = float(scores.summary()[0].mean())
        self._checks_since_best += 1
        if score > self._best:
            self._best, self._checks_since_best = score, 0
            if self._patience is not None:
                modules = [m for m in Reachable(call[:2]).objects if isinstance(m, torch.nn.Module)]
                buffers = [buffer for module in modules for buffer in module.buffers(recurse=False)]
                self._saved = [(tensor, tensor.detach().clone()) for tensor in (*params, *buffers)]
        return score

    def restore_best(self) -> None:
        """Put back the parameters and running statistics of the best check, given a patience."""
        with torch.no_grad():
            for tensor, saved in self._saved:
                tensor.copy_(saved)
