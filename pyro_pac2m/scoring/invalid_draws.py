"""Counts the draws of a prediction or a score at which the model is invalid."""

from pyro_pac2m._runtime.invalid import root_cause
from pyro_pac2m._runtime.messages import first_line
from pyro_pac2m.engines.runner import Particles
from pyro_pac2m.points.run import ENOUGH_DRAWS

#: With fewer valid draws than this share the model's own error is raised. Training asks the same.
_LEAST_VALID = 2 / ENOUGH_DRAWS


class InvalidDraws:
    """The numbers of the invalid ones among a stream's ``num_samples`` draws, over all batches."""

    def __init__(self, num_samples: int) -> None:
        self._num_samples = num_samples
        self.numbers: set[int] = set()
        self._reason = ""

    def add(self, particles: Particles, draws: range) -> list[int]:
        """Take in a run that serves these ``draws``, and return those that it has replaced.

        Raises the model's own error once it is clear that hardly any draw is valid.
        """
        if particles.error is None:
            return []
        replaced = [
            number for number in draws if not particles.count or number in particles.invalid
        ]
        self.numbers.update(replaced)
        self._reason = self._reason or first_line(root_cause(particles.error))
        if len(self.numbers) > (1 - _LEAST_VALID) * max(self._num_samples, ENOUGH_DRAWS):
            raise particles.error
        return replaced

    def message(self) -> str:
        """The warning that says how many draws were left out, and why."""
        return (
            f"The model is invalid at {len(self.numbers):,} of the guide's {self._num_samples:,} "
            f"draws, which are left out, and valid draws take their places ({self._reason}). To "
            "keep every draw valid, bound that argument in the model, as with exp or softplus."
        )
