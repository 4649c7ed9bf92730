"""Spreads the guide's normal noise evenly over the draws, so that a mean over them is steady.

All rows share the draws of the parameters, so their Monte Carlo errors add up in a total.
"""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from pyro_pac2m._runtime import vmap
from pyro_pac2m._runtime.dispatch import without_dispatch_modes, without_function_modes
from pyro_pac2m._runtime.random_state import random_seed
from pyro_pac2m.engines.noise_table import NoiseTable

#: Among more columns than this, some pairs of a thousand Sobol points are plainly correlated. So
#: each further run of columns has the points in an order of its own.
_JOINT_COLUMNS = 128
#: Columns are made and cached in panels of this many, so that a small guide needs only a few.
_PANEL = 16
#: Beyond these, the points take more time and memory than their even spread is worth.
_MOST_COLUMNS, _MOST_NUMBERS = 512, 4_000_000
#: Fewer slices than this would cut off too much of the tails.
_LEAST_SLICES = 256
#: A Sobol point is the number of one of so many cells of the unit interval.
_CELLS = 2**SobolEngine.MAXBIT


class SobolNoise(NoiseTable):
    """Draws a guide's normal sites from scrambled Sobol points, one for each particle.

    Put it around the guide, as in ``SobolNoise([512], seed)(guide)``, and run that on any engine.
    A particle has the same noise in every run. Sites of other families, and those for which no
    columns are left, are drawn as usual.

    :param sizes: Those of independent sets of points, which the particles take in turn.
    :param names: The sites to draw. By default all.
    """

    def __init__(
        self, sizes: Sequence[int], seed: int, names: Collection[str] | None = None
    ) -> None:
        super().__init__()
        self._sizes, self._seed, self._names = tuple(sizes), seed, names
        self._blocks: dict[tuple[str, int], Tensor | None] = {}
        self._used = 0

    def serves(self, message: Any) -> bool:
        return self._names is None or message["name"] in self._names

    def noise_of(self, name: str, width: int, like: Tensor, particles: Tensor) -> Tensor | None:
        if (name, width) not in self._blocks:
            with without_function_modes(), without_dispatch_modes(), torch.inference_mode(False):
                block = vmap.outside(self._next_columns, width)
                self._blocks[name, width] = None if block is None else block.to(like.dtype)
        block = self._blocks[name, width]
        return None if block is None else block[particles.cpu() % len(block)]

    def _next_columns(self, width: int) -> Tensor | None:
        """``[particles, width]`` on the CPU, for the next site. None if no columns are left."""
        start, stop = self._used, self._used + width
        if not width or stop > min(_MOST_COLUMNS, _MOST_NUMBERS // sum(self._sizes)):
            return None
        self._used, numbers = stop, range(start // _PANEL, math.ceil(stop / _PANEL))
        with torch.device("cpu"):
            panels = [_normal_points(self._sizes, self._seed, number) for number in numbers]
        return torch.cat(panels, 1).narrow(1, start % _PANEL, width)


class NoNoise(SobolNoise):
    """Holds the sites that :class:`SobolNoise` would draw at their centres."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__([1], 0, names)

    def _next_columns(self, width: int) -> Tensor:
        return torch.zeros(1, width, device="cpu")


@lru_cache(_MOST_COLUMNS // _PANEL)
def _normal_points(sizes: tuple[int, ...], seed: int, panel: int) -> Tensor:
    """``[sum(sizes), _PANEL]``. Each set is shuffled, so that any part of it is a fair sample."""
    run, start = divmod(panel * _PANEL, _JOINT_COLUMNS)
    # The panels of a run share their order. Negative keys keep it apart from the panels' own seeds,
    # and begin at -2 since Python hashes -1 as -2.
    order = torch.Generator().manual_seed(hash((seed, -2 - run)))
    shifts = torch.Generator().manual_seed(hash((seed, panel)))
    engine = SobolEngine(start + _PANEL, True, random_seed(shifts))
    cells = (_CELLS * engine.draw(max(sizes), dtype=torch.double)[:, start:]).long()
    sets = [  # each with random bits flipped, which keeps it even and makes it independent
        cells[torch.randperm(size, generator=order)]
        ^ torch.randint(_CELLS, (_PANEL,), generator=shifts)
        for size in sizes
    ]
    points = (torch.cat(sets).double() + 0.5) / _CELLS
    if len(sizes) > 1 or len(points) < _LEAST_SLICES:
        return torch.special.ndtri(points)
    # What is left of the error comes from the outermost points, so each moves to its slice's mean.
    edges = torch.special.ndtri(torch.linspace(0, 1, len(points) + 1, dtype=torch.double))
    means = -(-edges.square() / 2).exp().diff()
    return (means / means.std(correction=0))[points.argsort(0).argsort(0)]
