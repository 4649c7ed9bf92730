"""Stratified particles: the guide's normal noise comes from a Latin hypercube.

Each coordinate has one draw in each of K equally likely strata. Any one particle is still an exact
draw from the guide, so the particles' mean likelihood is unbiased, and its log is a lower bound.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_pac2m._runtime import vmap
from pyro_pac2m._runtime.dispatch import without_dispatch_modes, without_function_modes
from pyro_pac2m._runtime.pyro_runtime import HANDLERS
from pyro_pac2m.engines.noise_table import NoiseTable
from pyro_pac2m.points.minibatch import DrawnOnce, is_guides_draw

#: Sites share blocks of noise, since at these sizes each of torch's operations costs more than its
#: arithmetic does. A small first block serves most models, and any other is at least large.
_SMALL_BLOCK, _LARGE_BLOCK = 32, 512


class Strata(NoiseTable, DrawnOnce):
    """The noise of one step with ``count`` particles. Every run of that step goes inside it."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count
        self._blocks: list[Tensor] = []
        #: By a site's name and width: the number of its block, and its first column there.
        self._places: dict[tuple[str, int], tuple[int, int]] = {}
        #: How many columns of the last block have been given to sites.
        self._taken = 0

    def serves(self, message: Any) -> bool:
        return is_guides_draw(message)

    def noise_of(self, name: str, width: int, like: Tensor, particles: Tensor) -> Tensor:
        if (name, width) not in self._places:
            self._places[name, width] = self._new_place(width, like)
        number, start = self._places[name, width]
        block = self._blocks[number]
        if number not in self.drawn:  # in a repeated run, which must use up the same numbers
            self._draw(number, block.shape[1], like)
        table = block.narrow(1, start, width)
        # A run has each particle at most once, and in order.
        if particles.numel() == self._count:
            return table
        return table[(particles % self._count).to(table.device)]

    def _new_place(self, width: int, like: Tensor) -> tuple[int, int]:
        """Reserve ``width`` columns, in a new block if the last is full."""
        if not self._blocks or self._taken + width > self._blocks[-1].shape[1]:
            is_small = not self._blocks and width <= _SMALL_BLOCK
            size = _SMALL_BLOCK if is_small else max(width, _LARGE_BLOCK)
            self._blocks.append(self._draw(len(self._blocks), size, like))
            self._taken = 0
        self._taken += width
        return len(self._blocks) - 1, self._taken - width

    def _draw(self, number: int, width: int, like: Tensor) -> Tensor:
        self.drawn.add(number)
        with without_function_modes():  # or an engine would draw it for each particle
            return vmap.outside(latin_hypercube, self._count, width, like.dtype, like.device)

    def __enter__(self) -> "Strata":
        HANDLERS.insert(0, self)  # outermost, so that every other handler has had its say
        return self

    def __exit__(self, *exception: object) -> None:
        HANDLERS.remove(self)


def latin_hypercube(count: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """``[count, width]``: rows of independent standard normals, with stratified columns.

    A column's levels are evenly spaced on a circle, in a fixed order, and rotated at random. The
    rotations alone make a row's entries uniform and independent. Shuffling each column anew would
    take ten times as long as drawing it.
    """
    dtype = torch.promote_types(dtype, torch.float32)
    block = min(width, _LARGE_BLOCK)
    spaced = _spaced_levels(count, block, dtype, device)
    turns = torch.rand(math.ceil(width / block), block, dtype=dtype, device=device)
    levels = (spaced + turns).frac_()
    edge = 1 - torch.finfo(dtype).eps  # at the levels 0 and 1 the normal would be infinite
    # The normal's quantiles. erfinv is five times as fast as ndtri, which Apple's MPS lacks.
    quantiles = levels.mul_(2).sub_(1).clamp_(-edge, edge).erfinv().mul_(math.sqrt(2))
    return quantiles.flatten(1)[:, :width]


@lru_cache
def _spaced_levels(count: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """``[count, 1, width]``: each column has the multiples of ``1 / count``, in its own order."""
    orders = np.random.default_rng(width).random((count, 1, width)).argsort(0)
    with without_dispatch_modes():  # so that a graph takes it for a constant
        return torch.from_numpy(orders / count).to(dtype).to(device)
