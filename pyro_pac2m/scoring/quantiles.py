"""Quantiles of each cell's draws, in bounded memory."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

# The draws are kept while they number no more than this, or the least number for each cell.
_MAX_KEPT, _LEAST_DRAWS = 20_000_000, 16
# A histogram's bins are even in asinh((draw - centre) / width), up to this reach on each side.
_BINS, _REACH = 96, 6.0
_BLOCK = 1000


class Quantiles:
    """Exact while all draws fit in memory. Beyond that, from a histogram for each cell.

    The first draws place the bins. Near the centre they are an eighth of the width apart.
    """

    def __init__(self, count: int, cells: int, is_discrete: bool) -> None:
        self._count, self._is_discrete = count, is_discrete
        self._room = min(count, max(_LEAST_DRAWS, _MAX_KEPT // cells))
        self._seen = 0

    def add(self, draws: Tensor) -> None:
        """Take in ``[draws, cells]``."""
        draws = 1.0 * draws.detach().cpu()
        if not self._seen:
            self._kept = draws.new_empty(self._room, draws.shape[1])
        room = max(0, self._room - self._seen)
        self._kept[self._seen : self._seen + len(draws)] = draws[:room]
        if self._seen <= self._room < self._seen + len(draws):
            self._start_histogram()
        self._seen += len(draws)
        for draw in draws[room:]:
            self._count_in(draw)

    def result(self, levels: list[float]) -> Tensor:
        """``[levels, cells]``: the least value that at least this share of the draws reach."""
        found = self._kept.new_empty(len(levels), self._kept.shape[1])
        if self._room == self._count:
            ranks = [max(1, math.ceil(level * self._count - 1e-9)) - 1 for level in levels]
            for target, block in _blocks(found, self._kept):
                target.copy_(block.T.contiguous().sort().values[:, ranks].T)
            return found
        wanted = self._count * torch.tensor(levels, device="cpu")
        for target, counts in _blocks(found, self._counts):
            filled = (wanted[:, None, None] - (counts.cumsum(0) - counts)) / counts.clamp(min=1)
            target.copy_(filled.where(counts > 0, filled.sign()).clamp_(0, 1).sum(1))
        reached = (found * (2 * _REACH / _BINS) - _REACH).sinh()
        found = (self._centre + self._width * reached).clamp(self._least, self._most)
        return found.round() if self._is_discrete else found

    def _start_histogram(self) -> None:
        self._centre, width = both = self._kept.new_empty(2, self._kept.shape[1])
        for target, block in _blocks(both, self._kept):
            target[0] = block.median(0).values
            target[1] = (block - target[0]).abs().mean(0)
        self._width = width.clamp(min=1.0) if self._is_discrete else width.where(width > 0, 1.0)
        self._least, self._most = self._centre.clone(), self._centre.clone()
        dtype = torch.int16 if self._count < 2**15 else torch.int32
        self._counts = torch.zeros(_BINS, len(width), dtype=dtype, device="cpu")
        for draw in self._kept:
            self._count_in(draw)
        self._kept = self._kept.new_empty(0, len(width))

    def _count_in(self, draw: Tensor) -> None:
        self._least.clamp_(max=draw)
        self._most.clamp_(min=draw)
        place = (draw - self._centre).div_(self._width).asinh_().add_(_REACH)
        bins = place.mul_(_BINS / (2 * _REACH)).nan_to_num_().clamp_(0, _BINS - 1).long()[None]
        self._counts.scatter_add_(0, bins, self._counts.new_ones(()).expand(bins.shape))


def _blocks(target: Tensor, source: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """A few columns at a time. Results are written in place, or they would fragment the heap."""
    return zip(target.split(_BLOCK, 1), source.split(_BLOCK, 1), strict=True)
