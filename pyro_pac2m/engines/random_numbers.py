"""Where the random numbers of a run on a fast engine come from."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pyro_pac2m._runtime.random_state import PrivateStream

#: One of torch's random operations. It accepts any leading dims on its inputs, and keeps them.
Sampler = Callable[..., Tensor]


class RandomNumbers:
    """Fresh random numbers, for the particles of one run.

    :param particles: Which of a step's particles the run is to have, counted from 0.
    """

    def __init__(self, particles: Sequence[int]) -> None:
        self.particles = particles

    def index(self, device: str | None = None) -> Tensor:
        """Those particles as a tensor on ``device``."""
        if isinstance(self.particles, range):
            return torch.arange(self.particles.start, self.particles.stop, device=device)
        return torch.tensor(self.particles, device=device)

    def take(self, sampler: Sampler, inputs: Sequence[Tensor], differs: bool) -> Tensor:
        """The result of one random operation, with a row for each particle.

        :param inputs: The sampler's arguments, each with a row for each particle.
        :param differs: Whether the particles' distributions may differ from one another.
        """
        return sampler(*inputs)


class RecordedNumbers(RandomNumbers):
    """Random numbers that are kept, so that the run can be repeated for any of its particles."""

    def __init__(self, particles: Sequence[int]) -> None:
        super().__init__(particles)
        #: The result of each random operation so far, with a row for each particle.
        self.record: list[Tensor] = []
        self.rewind()

    def rewind(self) -> None:
        """Start again at the first operation. Beyond the end of the record, numbers are fresh."""
        self._position = 0

    def only(self, particles: Sequence[int]) -> "RecordedNumbers":
        """A rewound copy for some of these particles, of which any may come more than once."""
        place_of = {particle: place for place, particle in enumerate(self.particles)}
        places = [place_of[particle] for particle in particles]
        chosen = copy.copy(self)
        chosen.particles, chosen.record = particles, [rows[places] for rows in self.record]
        chosen.rewind()
        return chosen

    def take(self, sampler: Sampler, inputs: Sequence[Tensor], differs: bool) -> Tensor:
        if self._position == len(self.record):
            with torch.no_grad():
                self.record.append(self._fresh(sampler, inputs, differs))
        self._position += 1
        return as_drawn_by(sampler, inputs, self.record[self._position - 1])

    def _fresh(self, sampler: Sampler, inputs: Sequence[Tensor], differs: bool) -> Tensor:
        return sampler(*inputs)


class ChunkNumbers(RecordedNumbers):
    """A chunk's rows of the numbers that one run of all ``total`` particles would draw.

    :param shared: Where the first chunk puts what it draws for all, by the draw's position.
    """

    def __init__(self, particles: Sequence[int], total: int, shared: dict[int, Tensor]) -> None:
        super().__init__(particles)
        self._total, self._shared = total, shared

    def _fresh(self, sampler: Sampler, inputs: Sequence[Tensor], differs: bool) -> Tensor:
        if differs or inputs[0].shape[:1] != (len(self.particles),):
            return sampler(*inputs)  # no chunk can know the others' distributions
        if self._position not in self._shared:
            for_all = (tensor[:1].expand(self._total, *tensor.shape[1:]) for tensor in inputs)
            self._shared[self._position] = sampler(*for_all)
        if isinstance(self.particles, range):  # a view, which takes no memory
            return self._shared[self._position][self.particles.start : self.particles.stop]
        return self._shared[self._position][list(self.particles)]


def as_drawn_by(sampler: Sampler, inputs: Sequence[Tensor], values: Tensor) -> Tensor:
    """``values``, with the implicit gradient that they would have as Gamma or Dirichlet draws."""
    if not any(tensor.requires_grad for tensor in inputs):
        return values.clone()
    with PrivateStream(0):
        drawn = sampler(*inputs)
    drawn.data.copy_(values)  # beneath autograd, so that the backward pass reads these values
    return drawn
