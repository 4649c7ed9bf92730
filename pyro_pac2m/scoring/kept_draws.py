"""Keeps all draws of many cells in bounded memory, so that their quantiles are exact.

Draws arrive a few at a time for all cells, and a quantile needs all draws of one cell. So they are
written down in pieces, one for each block of cells, and are read back block by block.
"""

import math
import weakref
from collections.abc import Iterator, Sequence
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

#: Beyond this many bytes, the draws move from memory to a temporary file.
_MOST_BYTES_IN_MEMORY = 64_000_000
#: A block has about so many draws in all. Its readers hold a few tensors of that size.
_DRAWS_IN_A_BLOCK = 2_000_000
#: Whole numbers are written in the first of these types that holds them, since writing and reading
#: take time in proportion to the bytes.
_TYPES_FOR_COUNTS = (np.uint8, np.uint16)


class _Piece(NamedTuple):
    """Where the file holds some of the draws of one block, as ``[draws, cells]``."""

    position: int
    num_draws: int
    dtype: np.dtype


class KeptDraws:
    """All draws of some cells. Call :meth:`add` for each chunk, and then :meth:`sorted_blocks`.

    :param expected_count: How many draws of each cell will come, which sets the size of a block.
    """

    def __init__(self, expected_count: int) -> None:
        self._file = SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._cells_in_a_block = max(1, _DRAWS_IN_A_BLOCK // expected_count)
        #: By the first cell of each block.
        self._pieces: dict[int, list[_Piece]] = {}
        self._num_cells = 0
        self._dtype: np.dtype = np.dtype(np.float32)
        self._may_be_counts = True
        #: The number of draws that each cell has so far.
        self.count = 0

    def add(self, draws: Tensor) -> None:
        """Take in more draws of all the cells, as ``[draws, cells]``."""
        dtype = torch.float64 if draws.element_size() > 4 else torch.float32
        array = draws.detach().cpu().to(dtype).numpy()
        self.count += len(array)
        self._num_cells, self._dtype = array.shape[1], array.dtype
        for start in range(0, self._num_cells, self._cells_in_a_block):
            part = self._compact(array[:, start : start + self._cells_in_a_block])
            piece = _Piece(self._file.tell(), len(part), part.dtype)
            self._pieces.setdefault(start, []).append(piece)
            self._file.write(part.data)

    def sorted_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Each block's cells, and their draws in rising order, as ``[cells, draws]`` on the CPU."""
        for start, pieces in self._pieces.items():
            stop = min(start + self._cells_in_a_block, self._num_cells)
            by_draw = np.concatenate([self._read(piece, stop - start) for piece in pieces])
            by_cell = by_draw.T.astype(self._dtype, order="C")
            by_cell.sort()  # several times as fast as torch
            yield slice(start, stop), torch.from_numpy(by_cell)

    def _compact(self, part: np.ndarray) -> np.ndarray:
        """The same numbers in contiguous memory, and in a smaller type if one holds them."""
        if self._may_be_counts:
            for dtype in _TYPES_FOR_COUNTS:
                with np.errstate(invalid="ignore"):  # what does not fit fails the comparison
                    counts = part.astype(dtype, order="C")
                if (counts == part).all():
                    return counts
            self._may_be_counts = False
        return np.ascontiguousarray(part)

    def _read(self, piece: _Piece, num_cells: int) -> np.ndarray:
        self._file.seek(piece.position)
        data = self._file.read(piece.num_draws * num_cells * piece.dtype.itemsize)
        return np.frombuffer(data, piece.dtype).reshape(piece.num_draws, num_cells)


def quantiles(sorted_draws: Tensor, levels: Sequence[float]) -> Tensor:
    """For each level and cell, the least draw that has this share of the draws at or below it.

    :param sorted_draws: A block from :meth:`KeptDraws.sorted_blocks`.
    :return: ``[levels, cells]``, in double precision.
    """
    count = sorted_draws.shape[1]
    # Without the rounding, a product such as 0.07 * 100 would lie just above 7.
    ranks = [max(1, math.ceil(round(level * count, 9))) - 1 for level in levels]
    return sorted_draws[:, ranks].T.double()
