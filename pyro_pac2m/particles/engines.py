"""Three ways to run a program for several particles. All return sites with the particles first."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_pac2m.particles import batching
from pyro_pac2m.particles.noise import FreshNoise, Noise
from pyro_pac2m.particles.program import Call, Program
from pyro_pac2m.particles.stacking import stack
from pyro_pac2m.points.sites import PARTICLE_PLATE, Site


class Engine:
    name: ClassVar[str]

    def run(
        self, program: Program, call: Call, particles: range, total: int, tape: list | None = None
    ) -> list[Site]:
        """Run ``particles`` out of ``total``, and append their random draws to ``tape``."""
        raise NotImplementedError


class Loop(Engine):
    """One plain run a particle: slow, and right for every model."""

    name = "loop"

    def run(
        self, program: Program, call: Call, particles: range, total: int, tape: list | None = None
    ) -> list[Site]:
        return stack([program.run(call, index) for index in particles], [1] * len(particles))


class ParticlePlate(Engine):
    """Pyro's own way: a plate to the left of the model's, over which the model must broadcast."""

    name = "plate"

    def run(
        self, program: Program, call: Call, particles: range, total: int, tape: list | None = None
    ) -> list[Site]:
        nesting = program.nesting

        def plate() -> AbstractContextManager[Any]:
            return pyro.plate(PARTICLE_PLATE, len(particles), dim=-1 - nesting)

        def lift(tensor: Tensor, event_dims: int) -> Tensor:
            dim = -1 - nesting - event_dims
            return tensor.movedim(dim, 0) if tensor.dim() >= -dim else tensor.unsqueeze(0)

        index = torch.arange(particles.start, particles.stop).reshape(-1, *[1] * nesting)
        noise = FreshNoise(particles, total, vmapped=False, tape=tape)
        needs_noise = tape is not None or len(particles) < total
        with _NoNewParams(), everywhere(noise) if needs_noise else nullcontext():
            return program.run(call, index, lift, plate)


@dataclass
class Vmap(Engine):
    """The unchanged model under ``torch.func.vmap``."""

    name = "vmap"
    #: Whether to look for random operations outside ``pyro.sample`` too, which costs time.
    watches_all: bool = False

    def run(
        self, program: Program, call: Call, particles: range, total: int, tape: list | None = None
    ) -> list[Site]:
        noise = FreshNoise(particles, total, vmapped=True, tape=tape)
        sites: list[Site] = []

        def run_batch(index: Tensor) -> None:
            with _NoNewParams(), self.watching(noise):
                sites.extend(program.run(call, index, lambda tensor, _: batching.unbatch(tensor)))

        batching.vmap(run_batch, torch.arange(particles.start, particles.stop))
        return sites

    def watching(self, noise: Noise) -> AbstractContextManager[None]:
        return everywhere(noise) if self.watches_all else _at_sample_sites(noise)


@contextmanager
def everywhere(noise: Noise) -> Iterator[None]:
    with noise.owning_dirichlet(), noise:
        yield


@contextmanager
def _at_sample_sites(noise: Noise) -> Iterator[None]:
    switch = _NoiseSwitch(noise)
    try:
        with noise.owning_dirichlet(), switch:
            yield
    finally:
        switch.turn_off()


class _NoiseSwitch(Messenger):
    """Keeps a noise mode on only while a sample site draws its value."""

    def __init__(self, noise: Noise) -> None:
        super().__init__()
        self._noise, self._is_on = noise, False

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and not self._is_on:
            self._noise.__enter__()
            self._is_on = True

    def _pyro_post_sample(self, msg: Any) -> None:
        self.turn_off()

    def turn_off(self) -> None:
        if self._is_on:
            self._is_on = False
            self._noise.__exit__(None, None, None)


class _NoNewParams(Messenger):
    """A parameter made from a batch of particles would stay in the store with the wrong shape."""

    def _pyro_param(self, msg: Any) -> None:
        store = pyro.get_param_store()
        if msg["name"] not in store and getattr(msg["fn"], "__self__", None) is store:
            raise RuntimeError(f"the parameter '{msg['name']}' is not initialised yet")
