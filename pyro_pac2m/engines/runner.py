"""Runs all the particles of a step on a trusted engine, and turns to the loop when in doubt."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m._runtime.messages import NotCompilable, is_out_of_memory
from pyro_pac2m._runtime.random_state import OtherState, PrivateStream, TorchState
from pyro_pac2m.engines.choice import UNDECIDED, Choice, Chooser, Settings
from pyro_pac2m.engines.chunks import run_in_chunks
from pyro_pac2m.engines.engine import Engine, Loop, ParticlePlate, joined
from pyro_pac2m.engines.push import push_term
from pyro_pac2m.engines.random_numbers import RandomNumbers
from pyro_pac2m.engines.sifting import OnInvalid, Sifter
from pyro_pac2m.engines.strata import Strata
from pyro_pac2m.points.analysis import Analyses, Description, may_have_locals
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.minibatch import Minibatch
from pyro_pac2m.points.reruns import check_same_data
from pyro_pac2m.points.run import ENOUGH_DRAWS, ModelRun, OutdatedSetup, RunSetup, TraceMaker
from pyro_pac2m.points.sites import Site

#: After so many runners for calls that differ only in their wrappers or texts, such calls share
#: one. Otherwise a loop that wraps its model anew for each step would check an engine on each.
_MAX_RELATIVES = 3
#: A loss object keeps the runners of this many kinds of call, since each keeps its model alive.
_MAX_RUNNERS = 16
#: Of a list among the arguments, so many items tell its kind. Reading all would slow each step.
_MAX_ITEMS = 8
_PLAIN = TraceMaker()


@dataclass(frozen=True)
class Particles:
    """The result of :meth:`ParticleRunner.run`: a step's sites, and what we know of the model."""

    sites: list[Site]
    #: How many particles the sites have. It is 0, with no sites, if none was valid.
    count: int
    description: Description
    setup: RunSetup
    choice: Choice
    #: The numbers of the particles at which the model was invalid, which the sites lack.
    invalid: tuple[int, ...] = ()
    #: The model's own error at one of those.
    error: Exception | None = field(default=None, repr=False)
    #: Under ``OnInvalid.PUSH_BACK``: their sum of ``log q``, over the number of all particles.
    push: Tensor | float = 0.0
    #: The random state at which the run began. None in a graph.
    start: TorchState | None = field(default=None, repr=False)
    #: The numbers of the particles that the sites have, in their order. Empty in a graph.
    kept: Sequence[int] = ()


class _Request(NamedTuple):
    """What one call of :meth:`ParticleRunner.run` was given, and what its attempts share."""

    call: Call
    particles: range | None
    known_invalid: Collection[int]
    #: The random state from which each attempt begins.
    start: TorchState
    minibatch: Minibatch


class _Result(NamedTuple):
    """What an engine made of a request."""

    #: None if no particle was valid.
    run: ModelRun | None
    #: None if the first attempt had no invalid particle.
    sifter: Sifter | None = None


class ParticleRunner:
    """Runs the particles of one model, guide and kind of arguments, step after step.

    It has an engine chosen and checked, leaves out invalid particles, and keeps the description of
    the model up to date.

    :param setup: What is known of the model so far.
    :param choice: An engine that has been checked on such calls already.
    """

    def __init__(self, setup: RunSetup, settings: Settings, choice: Choice | None = None) -> None:
        self._setup, self._settings, self._chooser = setup, settings, Chooser(settings)
        self._analyses, self._description = Analyses(), Description()
        self._chooser.choice = choice
        self._steps = 0

    def run(
        self, call: Call, particles: range | None = None, known_invalid: Collection[int] = ()
    ) -> Particles:
        """The sites of ``particles`` (by default all), on one minibatch.

        ``Settings.on_invalid`` says what becomes of those at which the model is invalid.

        :param known_invalid: Particles that raise no error, but whose log-densities are not finite.
        """
        on_invalid = self._settings.on_invalid
        try:
            found = self._valid_particles(call, particles, known_invalid)
        except Exception as error:
            # A run that studies the model gives up with the model's own error after many invalid
            # draws. Under MARK that only means that no particle is valid.
            if on_invalid is not OnInvalid.MARK or not is_invalid_here(error):
                raise
            everyone = tuple(particles or range(self._count))
            return Particles([], 0, self._description, self._setup, UNDECIDED, everyone, error)
        if found.error is not None and on_invalid is OnInvalid.RAISE:
            raise found.error
        if found.invalid and on_invalid is OnInvalid.PUSH_BACK:
            return self._with_enough_valid(found, call, particles)
        return found

    def for_graph(self) -> Callable[[Call], Particles] | None:
        """:meth:`run` without its checks, for a graph. None until an engine has been chosen."""
        choice, description, count = self._chooser.choice, self._description, self._count
        if choice is None:
            return None
        if (self._settings.chunk or count) < count:
            raise NotCompilable("a graph cannot recompute the chunks of particle_chunk")
        if isinstance(choice.engine, Loop) and count > 1:
            raise NotCompilable(f"the particles run in a loop ({choice.reason})")
        setup = replace(self._setup, lists_operations=False)

        def run(call: Call) -> Particles:
            description.fits(call)  # the graph then assumes the values that this reads
            with self._one_step(Minibatch()):
                sites = choice.engine.run(setup, call, RandomNumbers(range(count))).sites
            return Particles(sites, count, description, setup, choice)

        return run

    @property
    def _count(self) -> int:
        return self._setup.ensemble_size or self._settings.num_particles

    @contextmanager
    def _one_step(self, minibatch: Minibatch) -> Iterator[None]:
        """Enter the handlers that draw what all particles share: the minibatch and the strata."""
        minibatch.drawn.clear()
        with minibatch, Strata(self._count) if self._settings.is_stratified else nullcontext():
            yield

    def _with_enough_valid(
        self, found: Particles, call: Call, particles: range | None
    ) -> Particles:
        """A bound needs two draws. A few particles may lack them by chance, and are drawn again."""
        is_ensemble, tried = bool(self._setup.ensemble_size), self._count
        while found.count < (1 if is_ensemble else min(2, self._count)):
            if is_ensemble or tried >= ENOUGH_DRAWS:
                assert found.error is not None
                raise found.error
            again, tried = self._valid_particles(call, particles, ()), tried + self._count
            found = replace(
                again,
                invalid=found.invalid + again.invalid,
                error=found.error or again.error,
                push=found.push + again.push,
            )
        return found

    def _valid_particles(
        self, call: Call, particles: range | None, known_invalid: Collection[int]
    ) -> Particles:
        """One attempt at the particles. It gives the valid ones, however few."""
        self._steps += 1
        request = _Request(call, particles, known_invalid, TorchState(), Minibatch())
        choice, result = self._chooser.choice, None
        if choice is not None:
            result = self._on_chosen_engine(choice.engine, request)
            if result is None:
                request.start.restore()
        if choice is None or result is None:
            result, choice = self._on_new_choice(request)
        self._chooser.report_loop(choice, self._count)
        if result.run is not None:
            self._learn_from(result.run, choice.engine, request)
        sites = [] if result.run is None else result.run.sites
        known = self._description, self._setup, choice
        if (sifter := result.sifter) is None:
            kept: Sequence[int] = particles or range(self._count)
            return Particles(sites, self._count, *known, start=request.start, kept=kept)
        push: Tensor | float = 0.0
        if self._settings.on_invalid is OnInvalid.PUSH_BACK and torch.is_grad_enabled():
            push = push_term(sifter, bool(self._setup.ensemble_size)) / self._count
        invalid, kept = tuple(sorted(sifter.invalid)), sifter.kept
        return Particles(sites, len(kept), *known, invalid, sifter.error, push, request.start, kept)

    def _learn_from(self, run: ModelRun, engine: Engine, request: _Request) -> None:
        """Keep what the run has shown of the model, and analyse that where it is news."""
        lists = isinstance(engine, ParticlePlate)
        if self._settings.is_training:  # scoring has analysed the model beforehand
            self._description = self._analyses.describe(
                request.call, run, request.start, request.minibatch
            )
            lists = lists or may_have_locals(run.sites)
        elif self._steps == 1:
            check_same_data(run, request.call)
        self._setup = run.setup
        if lists != run.setup.lists_operations:
            self._setup = replace(run.setup, lists_operations=lists)

    def _on_chosen_engine(self, engine: Engine, request: _Request) -> _Result | None:
        """The result on the engine of the last step, or None if that can no longer be trusted."""
        other = None if isinstance(engine, Loop) else self._chooser.generators_before_step()
        try:
            result = self._run_on(engine, request)
        except Exception as error:
            if is_out_of_memory(error) or (other is None and not isinstance(error, OutdatedSetup)):
                raise
            return None  # the caller starts afresh, and so meets again any fault of the model's own
        if other is None or result.run is None:
            return result
        is_trusted = self._chooser.still_trusts(
            self._setup, request.call, result.run, self._steps, other
        )
        return result if is_trusted else None

    def _on_new_choice(self, request: _Request) -> tuple[_Result, Choice]:
        """Choose an engine as on a first step, and run on it. Earlier steps have no say."""
        call, other = request.call, OtherState()
        if self._settings.vectorize is not False or self._settings.chunk is not None:
            self._warm_up(call)
        choice = self._chooser.choose(self._setup, call)
        if choice.engine.draws_outside_torch:
            other.restore()
        while True:
            try:
                result = self._run_on(choice.engine, request)
                break
            except OutdatedSetup as news:
                self._setup = news.setup
            except Exception as error:
                # The loop shows a model's own fault in words that the user knows. It would need
                # as much memory as a fast engine.
                if isinstance(choice.engine, Loop) or is_out_of_memory(error):
                    raise
                choice = self._chooser.fall_back(error)
            request.start.restore()
        if result.run is not None:
            self._chooser.note_checked(call, result.run)
        return result, choice

    def _run_on(self, engine: Engine, request: _Request) -> _Result:
        """Run all particles at once. Only if that fails are the invalid ones looked for."""
        if not request.known_invalid:
            try:
                with Restoring():
                    return _Result(self._run_all(engine, request))
            except Exception as error:  # the sifter raises it again unless a particle explains it
                if not self._may_be_invalid(engine, error):
                    raise
            request.start.restore()
        if self._setup.enumerates is None:  # no run has told an ensemble's size yet
            self._warm_up(request.call)
        on_invalid = self._settings.on_invalid
        sifter = Sifter(engine, self._setup, request.call, on_invalid, request.known_invalid)
        with self._one_step(request.minibatch):
            run = sifter.run(request.particles or range(self._count), self._chunk_for(request))
        return _Result(run, sifter)

    def _may_be_invalid(self, engine: Engine, error: Exception) -> bool:
        """Whether to look for invalid particles after this error of a run of all."""
        if isinstance(engine, Loop):
            return is_invalid_here(error) and self._settings.on_invalid is not OnInvalid.RAISE
        return not (is_out_of_memory(error) or isinstance(error, OutdatedSetup))

    def _run_all(self, engine: Engine, request: _Request) -> ModelRun:
        """Run the particles on the engine, in chunks if the settings ask for that."""
        setup, call, count = self._setup, request.call, self._count
        with self._one_step(request.minibatch):
            if chunk := self._chunk_for(request):
                return run_in_chunks(engine, setup, call, count, chunk)
            if request.particles is None and isinstance(engine, Loop):
                runs = [setup.run(call)]  # an ensemble tells its size in the first run
                count = runs[0].setup.ensemble_size or self._settings.num_particles
                runs += [runs[0].setup.run(call, index) for index in range(1, count)]
                return joined(runs, [1] * count)
            return engine.run(setup, call, RandomNumbers(request.particles or range(count)))

    def _chunk_for(self, request: _Request) -> int | None:
        """The size of the chunks, or None if the particles run in one."""
        chunk = self._settings.chunk
        return chunk if request.particles is None and chunk and chunk < self._count else None

    def _warm_up(self, call: Call) -> None:
        """One plain run, which initialises parameters and shows the user's own errors."""
        setup = self._setup
        try:
            with PrivateStream(), Minibatch():
                self._setup = setup.run_until_known(call).setup
        except Exception as error:
            # Told the nesting, a vectorised Trace_ELBO never runs a model without its plate.
            if not (self._chooser.settings.vectorize and math.isfinite(setup.declared_nesting)):
                raise
            try:
                with PrivateStream(), Minibatch():
                    self._setup = replace(setup, needs_plate=True).run_until_known(call).setup
            except Exception:  # the plate was no cure, so the first error is the one to show
                raise error from None


class RunnerCache:
    """The runners of one loss object, which may serve several models."""

    def __init__(self) -> None:
        #: Each with its exact key and its family's. The newest comes first.
        self._runners: list[tuple[Any, Any, ParticleRunner]] = []

    def get(
        self, call: Call, settings: Settings, trace_maker: TraceMaker = _PLAIN
    ) -> ParticleRunner:
        """The runner for calls like this one, made if there is none yet.

        Calls that differ on every step, but only in their wrappers or texts, come to share one.
        """
        functions, arguments = (call.model, call.guide), (call.args, call.kwargs)
        key = (*map(_identity, functions), _kind(arguments, str), settings, trace_maker)
        for known, _, runner in self._runners:
            if known == key:
                return runner
        family = (*map(_origin, functions), _kind(arguments, type), settings, trace_maker)
        relatives = [runner for _, known, runner in self._runners if known == family]
        if len(relatives) >= _MAX_RELATIVES:
            return relatives[0]
        runner = ParticleRunner(
            RunSetup(trace_maker, declared_nesting=settings.max_plate_nesting), settings
        )
        self._runners = [(key, family, runner), *self._runners[: _MAX_RUNNERS - 1]]
        return runner


def _identity(fn: Any) -> Any:
    """A model or guide, and whether it is a module in training mode."""
    return fn, getattr(getattr(fn, "__self__", fn), "training", None)


def _origin(fn: Any) -> Any:
    """What stays the same when a training loop wraps its model anew for each step."""
    if isinstance(fn, partial):
        has_handler = len(fn.args) == 2 and isinstance(fn.args[0], Messenger)
        return _origin(fn.args[1] if has_handler else fn.func)
    return fn.__code__ if isinstance(fn, FunctionType) else _identity(fn)


def _kind(value: Any, of_text: Callable[[str], Any]) -> Any:
    """What of an argument may steer a model's control flow: types and flags, but no sizes.

    :param of_text: Says what counts of a string: its value with ``str``, or nothing with ``type``.
    """
    if isinstance(value, Tensor):
        return value.dim(), value.dtype, value.device
    if isinstance(value, dict):
        return [(key, _kind(item, of_text)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        kinds = [_kind(item, of_text) for item in value[:_MAX_ITEMS]]
        return kinds if any(kind != kinds[0] for kind in kinds) else kinds[:1]
    if isinstance(value, str):
        return of_text(value)
    return value if isinstance(value, bool | None) else type(value)
