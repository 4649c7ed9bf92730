"""The loop and the particle plate. Every engine returns sites with the particles first."""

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
    """A way to run a setup for several particles."""

    name: ClassVar[str]
    #: Whether the model draws from NumPy's or Python's generator. Only then may we rewind those.
    draws_outside_torch: bool = False

    def run(self, setup: RunSetup, call: Call, numbers: RandomNumbers) -> ModelRun:
        """Run the particles of ``numbers``."""
        raise NotImplementedError

    def failing_particles(self, setup: RunSetup, call: Call, numbers: RandomNumbers) -> set[int]:
        """Those that fail a distribution's validation, if this engine can tell them in one run."""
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
        with (
            NoNewParams(),
            nullcontext() if type(numbers) is RandomNumbers else FreshNoise(numbers, False),
        ):
            return setup.run(call, index, lift, plate)


class NoNewParams(Messenger):
    """A parameter made from a batch of particles would stay in the store with the wrong shape."""

    def _pyro_param(self, msg: Any) -> None:
        store = pyro.get_param_store()
        if msg["name"] not in store and getattr(msg["fn"], "__self__", None) is store:
            raise RuntimeError(f"the parameter '{msg['name']}' is not initialised yet")


def joined(runs: list[ModelRun], counts: list[int]) -> ModelRun:
    """Runs of ``counts`` particles each, as one."""
    operations = frozenset().union(*(run.operations for run in runs))
    deepest = max((run.setup for run in runs), key=lambda setup: setup.nesting)
    return ModelRun(stack([run.sites for run in runs], counts), deepest, operations)
