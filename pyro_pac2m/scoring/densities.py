"""Reducers of the log-likelihoods: to a matrix, and to scores with their Monte Carlo error."""

import math

import torch
from torch import Tensor

from pyro_pac2m._runtime.devices import moved_to
from pyro_pac2m.scoring.stream import Chunk, Stream


class Matrix:
    """Collects ``[draws, points]``, without the masked points."""

    def __init__(self, num_rows: int) -> None:
        self._num_rows, self._columns = num_rows, list[Tensor]()

    def add(self, chunk: Chunk) -> None:
        log_lik, counted = chunk.rows(chunk.points.log_lik), chunk.points.weight > 0
        if chunk.draws.start == 0:
            self._batch, self._counted = self._start(log_lik), counted
        self._counted = self._counted | counted
        self._update(chunk.draws, log_lik)

    def end_batch(self) -> None:
        self._columns.append(
            self._batch if self._counted.all() else self._batch[:, self._counted.cpu()]
        )

    def result(self) -> Tensor:
        """All batches' columns."""
        return self._columns[0] if len(self._columns) == 1 else torch.cat(self._columns, 1)

    def _start(self, log_lik: Tensor) -> Tensor:
        return log_lik.new_empty(self._num_rows, log_lik.shape[1])

    def _update(self, draws: range, log_lik: Tensor) -> None:
        self._batch[draws.start : draws.stop] = log_lik


class Scores(Matrix):
    """Collects ``[groups, points]``: the log of the summed likelihood in each group of draws."""

    def __init__(self, stream: Stream) -> None:
        self._group_of_draw = torch.repeat_interleave(torch.tensor(stream.sets, device="cpu"))
        super().__init__(len(stream.sets))

    def summary(self) -> tuple[Tensor, float, float]:
        """Each point's score; then the standard error of their sum, and its downward bias.

        Those come from leaving out each group of draws. All points share the draws, so their errors
        do not average out as independent ones would.
        """
        sums, sizes = self.result(), self._group_of_draw.bincount().tolist()
        if not sums.shape[1]:
            raise ValueError("Every point of these data is masked or past, so there is no score.")
        pointwise, count = sums.logsumexp(0) - math.log(sum(sizes)), len(sizes)
        elpd, pointwise = pointwise.sum(), moved_to(self._device, pointwise)
        if count == 1:
            return pointwise, math.nan, math.nan
        others = (torch.cat([sums[:group], sums[group + 1 :]]) for group in range(count))
        estimates = torch.stack(
            [
                (rest.logsumexp(0) - math.log(sum(sizes) - size)).sum()
                for rest, size in zip(others, sizes, strict=True)
            ]
        )
        error = math.sqrt(count - 1) * float(estimates.std(correction=0))
        return pointwise, error, (count - 1) * float(elpd - estimates.mean())

    def _start(self, log_lik: Tensor) -> Tensor:
        shape = (self._num_rows, log_lik.shape[1])
        self._device = log_lik.device
        return torch.full(shape, -math.inf, dtype=torch.float64, device="cpu")  # MPS has no float64

    def _update(self, draws: range, log_lik: Tensor) -> None:
        groups = self._group_of_draw[draws.start : draws.stop]
        for group in groups.unique().tolist():
            total = log_lik[groups == group].logsumexp(0).cpu()
            self._batch[group] = self._batch[group].logaddexp(total)
