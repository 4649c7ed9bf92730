"""Chooses the engine for a model, and falls back to the loop whenever it is in doubt."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from pyro.poutine.scale_messenger import ScaleMessenger
from torch import Tensor

from pyro_pac2m.engines.base import Engine, Loop, ParticlePlate, Vmap
from pyro_pac2m.engines.chunks import run_in_chunks
from pyro_pac2m.engines.guard import OUTSIDE_RANDOMNESS, Disagreement, Objection, check_engine
from pyro_pac2m.isolation.random_state import RandomState, preserved_random_state
from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.messages import NotCompilable, first_line, warn
from pyro_pac2m.structure import same_data
from pyro_pac2m.structure.dependencies import Dependencies, Provenance, tensors_in
from pyro_pac2m.structure.minibatch import Minibatch
from pyro_pac2m.structure.mixing import mixed_latents
from pyro_pac2m.structure.program import Call, Program
from pyro_pac2m.structure.sites import Kind, Site
from pyro_pac2m.structure.stacking import stack

# vmap keeps particles apart by construction, so a few show all that many would.
_VMAP_PROBE = 3
_VMAPS = (Vmap(), Vmap(watches_all=True), Vmap(watches_all=True, has_shortcuts=False))
_MAX_FAILURES = 3


@dataclass(frozen=True)
class Settings:
    num_particles: int
    vectorize: bool | None = None
    chunk: int | None = None
    max_plate_nesting: float = math.inf
    is_training: bool = True


@dataclass(frozen=True)
class Particles:
    """The sites of one step, with what is known of the model."""

    sites: list[Site]
    count: int
    dependencies: Dependencies
    #: Whether the particles are an ensemble's members, rather than draws.
    is_ensemble: bool


class Plan:
    """What is known about running one model and guide on one kind of arguments."""

    def __init__(self, program: Program, settings: Settings) -> None:
        self.program, self.settings = program, settings
        self.engine: Engine | None = None
        self.reason = ""
        self.dependencies = Dependencies()
        self._varying_sites: set[str] = set()
        self._checked_factors = False
        self._steps = self._failures = 0
        self._plate_shapes: set[Hashable] = set()
        self._start = RandomState()

    @property
    def count(self) -> int:
        return self.program.ensemble_size or self.settings.num_particles

    def run(self, call: Call, particles: range | None = None) -> Particles:
        """The sites of ``particles`` (by default all), on one minibatch."""
        self.prepare(call)
        sites = self._run_or_fall_back(call, particles)
        self.vet(call, sites)
        return self._particles(sites)

    def _particles(self, sites: list[Site]) -> Particles:
        return Particles(sites, self.count, self.dependencies, bool(self.program.ensemble_size))

    def fixed(self) -> Callable[[Call], Particles] | None:
        """:meth:`run` without its checks, for a graph. None until an engine has been chosen."""
        if self.settings.chunk is not None and self.settings.chunk < self.count:
            raise NotCompilable("a graph cannot recompute the chunks of particle_chunk")
        if isinstance(self.engine, Loop) and self.count > 1:
            raise NotCompilable(f"the particles run in a loop ({self.reason})")
        return (lambda call: self._particles(self.run_engine(call))) if self.engine else None

    def run_engine(
        self, call: Call, particles: range | None = None, engine: Engine | None = None
    ) -> list[Site]:
        engine = engine or self.engine
        assert engine is not None
        chunk = self.settings.chunk
        with Minibatch() as minibatch:
            if particles is not None:
                return engine.run(self.program, call, particles, len(particles))
            if chunk is not None and chunk < self.count:
                return run_in_chunks(engine, self.program, call, self.count, chunk, minibatch)
            if not isinstance(engine, Loop):
                return engine.run(self.program, call, range(self.count), self.count)
            runs: list[list[Site]] = []
            while len(runs) < self.count:  # an ensemble tells its size in the first run
                runs.append(self.program.run(call, len(runs)))
            return stack(runs, [1] * len(runs))

    def prepare(self, call: Call) -> None:
        """Choose the engine, if there is none or it is due for another check."""
        self._steps += 1
        if self.settings.vectorize is False and self.settings.chunk is None:
            self.engine, self.reason = Loop(), "vectorize_particles=False asks for it"
        elif self.engine is None:
            self._warm_up(call)
            self._choose(call)
        elif isinstance(self.engine, ParticlePlate):
            # Particles that a model mixes may agree at the start, or mix at some sizes only.
            is_due = self._steps & (self._steps - 1) == 0
            is_new = self.settings.vectorize is None and shapes_of(call) not in self._plate_shapes
            if is_due or is_new:
                with sandbox(call), Minibatch():
                    self.program.run(call)  # a bad batch is no fault of the engine
                self._choose(call)

    def _warm_up(self, call: Call) -> None:
        """One plain run, which initialises parameters and shows the user's own errors."""
        try:
            with preserved_random_state(), Minibatch():
                self.program.run(call)
        except Exception as error:
            # Told the nesting, a vectorised Trace_ELBO never runs a model without its plate.
            has_nesting = math.isfinite(self.program.declared_nesting)
            if not (self.settings.vectorize and has_nesting) or self.program.needs_plate:
                raise
            self.program.needs_plate = True
            try:
                self._warm_up(call)
            except Exception:
                self.program.needs_plate = False
                raise error from None

    def vet(self, call: Call, sites: list[Site]) -> None:
        """Study, once, each site that needs more than its trace to be read rightly."""
        varying = {site.name for site in sites if site.varies}
        if not varying <= self._varying_sites:
            same_data.check_observations(self.program, call)
            self._varying_sites |= varying
        if not self._checked_factors and any(s.kind is Kind.FACTOR and s.plates for s in sites):
            same_data.check_factors(self.program, call)
            self._checked_factors = True
        known = self.dependencies.parents
        if any(_needs_study(s) and (s.in_guide, s.name) not in known for s in sites):
            self.study(call, sites)
            if self.settings.is_training:
                self.dependencies.mixed |= mixed_latents(
                    self.program, call, sites, self.dependencies
                )

    def study(self, call: Call, sites: list[Site]) -> list[Site]:
        """Learn which sites read which, from one plain run on the minibatch that ``sites`` had."""
        provenance = Provenance()
        with sandbox(call), Minibatch(), provenance.messenger:
            self._start.restore()
            with provenance:
                run = self.program.run(call)
            provenance.record(run, (call.args, call.kwargs), into=self.dependencies)
        for site in sites:
            self.dependencies.parents.setdefault((site.in_guide, site.name), frozenset())
        return run

    def _run_or_fall_back(self, call: Call, particles: range | None) -> list[Site]:
        self._start = RandomState()
        if isinstance(self.engine, Loop):
            return self.run_engine(call, particles)
        try:
            sites = self.run_engine(call, particles)
            if not self._start.moved_outside_torch():
                return sites
            reason = OUTSIDE_RANDOMNESS
        except Exception as error:
            reason = first_line(error)
        # If the fault is the model's, the loop raises it in the words that the user knows.
        self._start.restore()
        with preserved_random_state(), Minibatch():
            self.program.run(call)
        sites = self.run_engine(call, particles, Loop())
        self._failures += 1
        self.engine = Loop() if self._failures >= _MAX_FAILURES else None
        self.reason = f"the fast engine failed during training ({reason})"
        return sites

    def _choose(self, call: Call) -> None:
        self.engine = None
        if self.count == 1:
            self.engine, self.reason = Loop(), "there is one particle"
        elif self.settings.vectorize is False:
            self.engine, self.reason = Loop(), "vectorize_particles=False asks for it"
        elif self.settings.vectorize:
            self._choose_requested_plate(call)
        else:
            self._choose_fastest(call)

    def _check(self, engine: Engine, call: Call) -> None:
        count = min(self.count, self.settings.chunk or self.count)
        count = _VMAP_PROBE if isinstance(engine, Vmap) else count
        gradients = self.settings.is_training or torch.is_grad_enabled()
        check_engine(engine, self.program, call, count, gradients)

    def _choose_fastest(self, call: Call) -> None:
        objections: dict[str, str] = {}
        vmaps = () if self.program.needs_plate else _VMAPS
        for engine in (*vmaps, ParticlePlate()):
            try:
                self._check(engine, call)
            except Objection as objection:
                objections[engine.name] = f"not {engine.name}: {objection}"
                continue
            objections.pop(engine.name, None)
            self._plate_shapes.add(shapes_of(call))
            self.engine = engine
            self.reason = "; ".join(["it matches the loop on the same draws", *objections.values()])
            return
        self.engine, self.reason = Loop(), "; ".join(objections.values())

    def _choose_requested_plate(self, call: Call) -> None:
        try:
            self._check(ParticlePlate(), call)
        except Objection as objection:
            self._choose_without_plate(call, objection)
        else:
            self.engine, self.reason = ParticlePlate(), "vectorize_particles=True asks for it"

    def _choose_without_plate(self, call: Call, objection: Objection) -> None:
        self.settings = replace(self.settings, vectorize=None)
        self._choose_fastest(call)
        assert self.engine is not None
        outcome = "gives wrong results" if isinstance(objection, Disagreement) else "fails"
        warn(
            f"vectorize_particles=True {outcome} for this model ({objection}), so the "
            f"{self.engine.name} engine runs it instead. Leave vectorize_particles at None, or "
            "make the model broadcast over a leading particle dim."
        )


def _needs_study(site: Site) -> bool:
    return site.kind is Kind.LATENT and (bool(site.plates) or site.score_function is not None)


def shapes_of(call: Call) -> Hashable:
    return tuple(tensor.shape for tensor in tensors_in([call.args, call.kwargs]))


class Runners:
    """The plans of one loss object, which may serve several models."""

    _CAPACITY = 16

    def __init__(self) -> None:
        self._plans: list[tuple[Any, Plan]] = []

    def get(self, call: Call, settings: Settings) -> Plan:
        key = (
            *map(identity, (call.model, call.guide)),
            _kind([call.args, call.kwargs]),
            settings,
        )
        for known, plan in self._plans:
            if known == key:
                return plan
        plan = Plan(Program(settings.max_plate_nesting), settings)
        self._plans = [(key, plan), *self._plans[: self._CAPACITY - 1]]
        return plan


def identity(fn: Any) -> Any:
    """What stays the same when a training loop wraps its model anew for each step."""
    wrapping: Any = getattr(fn.func, "args", ()) if isinstance(fn, partial) else ()
    if len(wrapping) == 2 and isinstance(wrapping[0], ScaleMessenger):
        return identity(wrapping[1])
    owner = getattr(fn, "__self__", fn)
    return fn, getattr(owner, "training", None)


def _kind(value: Any) -> Any:
    """The side of an argument that may steer a model's control flow."""
    if isinstance(value, Tensor):
        return value.dim(), value.dtype, value.device
    if isinstance(value, dict):
        return [(key, _kind(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        kinds = [_kind(item) for item in value[:8]]
        return kinds if any(kind != kinds[0] for kind in kinds) else kinds[:1]
    return value if isinstance(value, bool | str | None) else type(value)
