"""Reducers of the log-likelihoods: to a matrix, and to scores with their Monte Carlo error."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from pyro_pac2m._runtime.devices import moved_to
from pyro_pac2m.scoring.stream import Chunk, Stream


class _ByPoint(ABC):
    """A reducer whose result has a column for each point that is not masked."""

    def __init__(self) -> None:
        self._of_batches: list[Tensor] = []
        self._of_this_batch = torch.empty(0, device="cpu")
        self._is_counted = torch.empty(0, device="cpu")

    def add(self, chunk: Chunk) -> None:
        log_lik, is_counted = chunk.rows(chunk.points.log_lik), chunk.points.weight > 0
        if chunk.draws.start == 0:
            self._of_this_batch, self._is_counted = self._start(log_lik), is_counted
        self._is_counted = self._is_counted | is_counted  # a mask may follow the draws
        self._update(self._of_this_batch, chunk.draws, log_lik)

    def end_batch(self) -> None:
        table, is_counted = self._of_this_batch, self._is_counted.cpu()
        self._of_batches.append(table if is_counted.all() else table[:, is_counted])

    def result(self) -> Tensor:
        """The columns of all batches."""
        tables = self._of_batches
        return tables[0] if len(tables) == 1 else torch.cat(tables, 1)

    @abstractmethod
    def _start(self, log_lik: Tensor) -> Tensor:
        """A new table for the batch whose first chunk has these log-likelihoods."""

    @abstractmethod
    def _update(self, table: Tensor, draws: range, log_lik: Tensor) -> None:
        """Put the log-likelihoods of these draws into the batch's table."""


class LogLikelihoods(_ByPoint):
    """A reducer that keeps all log-likelihoods, as ``[draws, points]``."""

    def __init__(self, num_samples: int) -> None:
        super().__init__()
        self._num_samples = num_samples

    def _start(self, log_lik: Tensor) -> Tensor:
        return log_lik.new_empty(self._num_samples, log_lik.shape[1])

    def _update(self, table: Tensor, draws: range, log_lik: Tensor) -> None:
        table[draws.start : draws.stop] = log_lik


class Scores(_ByPoint):
    """A reducer that keeps the log of the summed likelihoods, as ``[sets of draws, points]``."""

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._sizes = stream.sets
        self._set_of_draw = torch.repeat_interleave(torch.tensor(stream.sets, device="cpu"))
        self._device = torch.device("cpu")

    def summary(self) -> tuple[Tensor, float, float]:
        """Each point's score; then the standard error of their sum, and its downward bias.

        Those come from leaving out each set of draws in turn, which is the jackknife. All points
        share the draws, so their errors do not average out as independent ones would.
        """
        sums, num_sets, num_draws = self.result(), len(self._sizes), sum(self._sizes)
        if not sums.shape[1]:
            raise ValueError("Every point of these data is masked or past, so there is no score.")
        pointwise = sums.logsumexp(0) - math.log(num_draws)
        error = bias = math.nan
        if num_sets > 1:
            totals = sums.new_empty(num_sets)
            for left_out, size in enumerate(self._sizes):
                others = torch.cat([sums[:left_out], sums[left_out + 1 :]])
                totals[left_out] = (others.logsumexp(0) - math.log(num_draws - size)).sum()
            error = math.sqrt(num_sets - 1) * float(totals.std(correction=0))
            bias = (num_sets - 1) * float(pointwise.sum() - totals.mean())
        return moved_to(self._device, pointwise), error, bias

    def _start(self, log_lik: Tensor) -> Tensor:
        self._device = log_lik.device
        shape = (len(self._sizes), log_lik.shape[1])
        return torch.full(shape, -math.inf, dtype=torch.float64, device="cpu")

    def _update(self, table: Tensor, draws: range, log_lik: Tensor) -> None:
        sets = self._set_of_draw[draws.start : draws.stop]
        for number in sets.unique().tolist():
            table[number] = table[number].logaddexp(log_lik[sets == number].logsumexp(0).cpu())
