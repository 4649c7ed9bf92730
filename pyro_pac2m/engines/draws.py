"""Where the random numbers of a run on a fast engine come from."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pyro_pac2m._runtime.random_state import PrivateStream

#: Accepts any leading dims on its inputs, and keeps them.
Sampler = Callable[..., Tensor]


class Draws:
    """Fresh random numbers for ``particles``."""

    def __init__(self, particles: range) -> None:
        self.particles = particles

    def take(self, sampler: Sampler, inputs: Sequence[Tensor], differs: bool) -> Tensor:
        """One row for each particle. ``differs`` says that their distributions may differ."""
        return sampler(*inputs)


class RecordedDraws(Draws):
    """Fresh random numbers that are kept, for the loop to replay."""

    def __init__(self, particles: range) -> None:
        super().__init__(particles)
        self.record: list[Tensor] = []

    def take(self, sampler: Sampler, inputs: Sequence[Tensor], differs: bool) -> Tensor:
        drawn = sampler(*inputs)
        self.record.append(drawn.detach().clone())
        return drawn


class ChunkDraws(Draws):
    """A chunk's rows of the numbers that one run of all ``total`` particles would draw.

    The first chunk draws for all, into ``shared``. After :meth:`rewind`, the rows repeat.
    """

    def __init__(self, particles: range, total: int, shared: dict[int, Tensor]) -> None:
        super().__init__(particles)
        self._total, self._shared = total, shared
        self._rows: list[Tensor] = []
        self.rewind()

    def rewind(self) -> None:
        """Start again at the first draw."""
        self._position = 0

    def take(self, sampler: Sampler, inputs: Sequence[Tensor], differs: bool) -> Tensor:
        if self._position == len(self._rows):
            with torch.no_grad():
                self._rows.append(self._first_time(sampler, inputs, differs))
        self._position += 1
        return as_drawn_by(sampler, inputs, self._rows[self._position - 1])

    def _first_time(self, sampler: Sampler, inputs: Sequence[Tensor], differs: bool) -> Tensor:
        if differs or inputs[0].shape[:1] != (len(self.particles),):
            return sampler(*inputs)  # no chunk can know the others' distributions
        if self._position not in self._shared:
            for_all = (tensor[:1].expand(self._total, *tensor.shape[1:]) for tensor in inputs)
            self._shared[self._position] = sampler(*for_all)
        return self._shared[self._position][self.particles.start : self.particles.stop]


def as_drawn_by(sampler: Sampler, inputs: Sequence[Tensor], values: Tensor) -> Tensor:
    """``values``, with the implicit gradient that they would have as Gamma or Dirichlet draws."""
    if not any(tensor.requires_grad for tensor in inputs):
        return values.clone()
    with PrivateStream(0):
        drawn = sampler(*inputs)
    drawn.data.copy_(values)  # beneath autograd
    return drawn
