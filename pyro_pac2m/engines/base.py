"""Three ways to run a program for several particles. All return sites with the particles first."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import pyro
import torch
from pyro.infer import autoguide
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _PYRO_STACK
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution

from pyro_pac2m._internals import vmap
from pyro_pac2m.engines import normal
from pyro_pac2m.engines.noise import FreshNoise, Noise
from pyro_pac2m.structure.program import Call, Program, inside, particle_plate
from pyro_pac2m.structure.sites import Site
from pyro_pac2m.structure.stacking import stack

# Their constraints make their distributions valid, and a NaN in them shows in the loss.
_SOUND_GUIDES = (
    autoguide.AutoNormal,
    autoguide.AutoDiagonalNormal,
    autoguide.AutoMultivariateNormal,
    autoguide.AutoLowRankMultivariateNormal,
)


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
        lift, plate = particle_plate(len(particles), nesting)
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
    #: Whether Normal sites take the shortcuts, which round otherwise than a very narrow Normal.
    has_shortcuts: bool = True

    def run(
        self, program: Program, call: Call, particles: range, total: int, tape: list | None = None
    ) -> list[Site]:
        noise = FreshNoise(particles, total, vmapped=True, tape=tape)
        sites: list[Site] = []

        if type(call.guide) in _SOUND_GUIDES:
            call = call._replace(guide=inside(_without_validation, call.guide))

        def run_batch(index: Tensor) -> None:
            sampler = _Sampler(noise, self)
            shortcut = normal.log_prob if self.has_shortcuts else None
            with everywhere(noise) if self.watches_all else noise.owning_dirichlet(), sampler:
                sites.extend(program.run(call, index, _unbatch, shortcut=shortcut))

        vmap.run(run_batch, torch.arange(particles.start, particles.stop))
        return sites


@contextmanager
def everywhere(noise: Noise) -> Iterator[None]:
    with noise.owning_dirichlet(), noise:
        yield


def _unbatch(tensor: Tensor, event_dims: int) -> Tensor:
    return vmap.unbatch(tensor)


@contextmanager
def _without_validation() -> Iterator[None]:
    before, Distribution._validate_args = Distribution._validate_args, False
    try:
        yield
    finally:
        Distribution._validate_args = before


class _NoNewParams(Messenger):
    """A parameter made from a batch of particles would stay in the store with the wrong shape."""

    def _pyro_param(self, msg: Any) -> None:
        store = pyro.get_param_store()
        if msg["name"] not in store and getattr(msg["fn"], "__self__", None) is store:
            raise RuntimeError(f"the parameter '{msg['name']}' is not initialised yet")


class _Sampler(_NoNewParams):
    """Draws each sample site's value under vmap, with the noise mode on for just that long."""

    def __init__(self, noise: FreshNoise, engine: Vmap) -> None:
        super().__init__()
        self._noise, self._engine = noise, engine

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is not None or site_is_subsample(msg):
            return
        if self._engine.has_shortcuts and normal.draw(msg, self._noise):
            return
        with nullcontext() if self._engine.watches_all else self._noise:
            msg["value"], msg["done"] = msg["fn"](*msg["args"], **msg["kwargs"]), True

    def __enter__(self) -> "_Sampler":
        _PYRO_STACK.insert(0, self)  # outermost, so that every other handler has had its say
        return self

    def __exit__(self, *exception: object) -> None:
        _PYRO_STACK.remove(self)
