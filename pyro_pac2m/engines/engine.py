"""What an engine is, and the two simple ones: the loop and the particle plate.

Every engine returns sites with the particles first. The third engine is in ``vmap.py``.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import pyro
from pyro.poutine.messenger import Messenger

from pyro_pac2m.engines.noise import FreshNoise
from pyro_pac2m.engines.random_numbers import RandomNumbers
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.run import ModelRun, RunSetup, particle_plate
from pyro_pac2m.points.stacking import stack


@dataclass(frozen=True)
class Engine:
    """A way to run a guide and its model for several particles."""

    #: As ``explain`` shows it.
    name: ClassVar[str]
    #: Whether the model draws from NumPy's or Python's generator. Only then may we rewind those.
    draws_outside_torch: bool = False

    def run(self, setup: RunSetup, call: Call, numbers: RandomNumbers) -> ModelRun:
        """Run the call for ``numbers.particles``. A fast engine draws through ``numbers``."""
        raise NotImplementedError

    def failing_particles(self, setup: RunSetup, call: Call, numbers: RandomNumbers) -> set[int]:
        """The particles that fail a validation, if this engine can tell them in one run."""
        return set()


class Loop(Engine):
    """One plain run per particle: slow, and right for every model."""

    name = "loop"

    def run(self, setup: RunSetup, call: Call, numbers: RandomNumbers) -> ModelRun:
        runs = [setup.run(call, index) for index in numbers.particles]
        return joined(runs, [1] * len(runs))


class ParticlePlate(Engine):
    """Pyro's own way: a plate to the left of the model's, over which the model must broadcast."""

    name = "plate"

    def run(self, setup: RunSetup, call: Call, numbers: RandomNumbers) -> ModelRun:
        lift, plate = particle_plate(len(numbers.particles), setup.nesting)
        index = numbers.index().reshape(-1, *[1] * setup.nesting)
        are_fresh = type(numbers) is RandomNumbers  # which torch can then draw by itself
        with NoNewParams(), nullcontext() if are_fresh else FreshNoise(numbers, is_vmapped=False):
            return setup.run(call, index, lift, plate)


class NoNewParams(Messenger):
    """Refuses to create a parameter during a run of many particles.

    One that was made from a batch of particles would stay in the store with the wrong shape.
    """

    def _pyro_param(self, msg: Any) -> None:
        store = pyro.get_param_store()
        if msg["name"] not in store and getattr(msg["fn"], "__self__", None) is store:
            raise RuntimeError(f"the parameter '{msg['name']}' is not initialised yet")


def joined(runs: list[ModelRun], counts: list[int]) -> ModelRun:
    """Several runs as one. ``counts`` has the number of particles in each."""
    operations = frozenset().union(*(run.operations for run in runs))
    deepest = max((run.setup for run in runs), key=lambda setup: setup.nesting)
    return ModelRun(stack([run.sites for run in runs], counts), deepest, operations)
