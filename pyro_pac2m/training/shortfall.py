"""How far the loss would still fall if the parameters went on as they were going.

A falling rate freezes a fit wherever it is, so a flat curve proves nothing. The direction of the
last, slow drift still points downhill, though, and a search along it needs no learning rate. Only
gradients are used, since the value of PAC2Bayes is not what its gradient descends.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from itertools import cycle, pairwise
from typing import Any

import torch
from torch import Tensor

from pyro_pac2m._runtime.autograd import quiet_gradients
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.objective.step import Step
from pyro_pac2m.points.program import Call

#: The parts of the training over which the parameters are averaged. The drift joins the two means.
_WINDOWS = ((0.3, 0.65), (0.65, 1.0))
#: How far to look, in multiples of the drift. A tiny rate leaves a tiny drift.
_DISTANCES = (0.0, *(3.0**power for power in range(20)))
_REPLICATES = 8


class Drift:
    """Follows the parameters from checkpoint to checkpoint."""

    def __init__(self) -> None:
        self._sums: list[dict[Tensor, tuple[Tensor, int]]] = [{} for _ in _WINDOWS]
        self._calls: deque[Call] = deque(maxlen=_REPLICATES)

    def note(self, progress: float, call: Call, params: Iterable[Tensor]) -> None:
        """Take in a checkpoint that lies this share of the way through the training."""
        self._calls.append(call)
        for (begin, end), sums in zip(_WINDOWS, self._sums, strict=True):
            for param in params if begin < progress <= end else ():
                total, count = sums.get(param, (0.0, 0))
                sums[param] = total + param.detach(), count + 1

    def means(self) -> list[dict[Tensor, Tensor]]:
        """The parameters' means in the two windows."""
        return [{p: total / n for p, (total, n) in sums.items()} for sums in self._sums]

    def shortfall(self, step: Step, early: Any, late: Any, enough: float) -> float:
        """A cautious estimate in nats, up to about ``enough``. The parameters end as they were."""
        drift = {p: late[p] - early[p] for p in late if p in early and p.requires_grad}
        final = {param: param.detach().clone() for param in drift}

        def slopes_at(distance: float) -> Tensor:
            for param in drift:
                param.data.copy_(late[param] + distance * drift[param])
            return self._slopes(step, drift)

        try:
            return _descent(slopes_at, enough) if drift else 0.0
        finally:
            for param, value in final.items():
                param.data.copy_(value)

    def _slopes(self, step: Step, drift: dict[Tensor, Tensor]) -> Tensor:
        """The loss's derivative along the drift, under several draws and batches."""
        slopes = []
        for seed, call in zip(range(_REPLICATES), cycle(self._calls)):
            with sandbox(call, seed), torch.enable_grad():
                gradients = quiet_gradients(step(call).loss, list(drift))
            pairs = zip(gradients, drift.values(), strict=True)
            slopes.append(sum(float((g.to_dense() * d).sum()) for g, d in pairs))
        return torch.tensor(slopes, device="cpu")


def _descent(slopes_at: Callable[[float], Tensor], enough: float) -> float:
    """The slope's integral up to where it reaches zero, less two errors of the draws."""
    gains, best, before = torch.zeros(_REPLICATES, device="cpu"), 0.0, slopes_at(0.0)
    for begin, end in pairwise(_DISTANCES):
        if not before.mean() < 0 or best > enough:
            break
        try:
            after = slopes_at(end)
        except (ArithmeticError, RuntimeError, ValueError):
            break  # the search has left the region where the model is valid
        share = (
            min(1.0, float(before.mean() / (before - after).mean())) if after.mean() > 0 else 1.0
        )
        gains -= share * (end - begin) * (before + share * (after - before) / 2)
        best = max(best, float(gains.mean() - 2 * gains.std() / math.sqrt(_REPLICATES)))
        before = after
    return best
