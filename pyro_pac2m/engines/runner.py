"""Runs one model and guide step after step, and turns to the loop whenever it is in doubt."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any

from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_pac2m._runtime.messages import NotCompilable, is_out_of_memory
from pyro_pac2m._runtime.random_state import OtherState, PrivateStream, TorchState
from pyro_pac2m.engines.choice import Choice, Chooser, Settings
from pyro_pac2m.engines.chunks import run_in_chunks
from pyro_pac2m.engines.draws import Draws
from pyro_pac2m.engines.engine import Engine, Loop, ParticlePlate, joined
from pyro_pac2m.points.analysis import Analyses, Description, may_have_locals
from pyro_pac2m.points.minibatch import Minibatch
from pyro_pac2m.points.program import Call, ModelRun, Outdated, Program, Tracer
from pyro_pac2m.points.reruns import check_same_data
from pyro_pac2m.points.sites import Site

_MAX_RELATIVES, _MAX_RUNNERS = 3, 16
_PLAIN = Tracer()


@dataclass(frozen=True)
class Particles:
    """The sites of one step, with what is known of the model."""

    sites: list[Site]
    count: int
    description: Description
    program: Program
    choice: Choice


class Runner:
    """Runs one model, guide and kind of arguments, on the engine that its chooser trusts.

    :param choice: An engine that has been checked on such calls already.
    """

    def __init__(self, program: Program, settings: Settings, choice: Choice | None = None) -> None:
        self._program, self._settings, self._chooser = program, settings, Chooser(settings)
        self._analyses, self._description = Analyses(), Description()
        self._steps, self._chooser.choice = 0, choice

    def run(self, call: Call, particles: range | None = None) -> Particles:
        """The sites of ``particles`` (by default all), on one minibatch."""
        self._steps += 1
        start, minibatch, choice = TorchState(), Minibatch(), self._chooser.choice
        run = partial(self._run, call, particles, minibatch)
        result = choice and self._as_before(choice.engine, call, run)
        if result is None:
            if choice is not None:
                start.restore()
            result, choice = self._afresh(call, run, start)
        assert choice is not None
        self._chooser.report_loop(choice, self._count)
        lists = isinstance(choice.engine, ParticlePlate)
        if self._settings.is_training:  # scoring has analysed the model beforehand
            self._description = self._analyses.describe(call, result, start, minibatch)
            lists = lists or may_have_locals(result.sites)
        elif self._steps == 1:
            check_same_data(result, call)
        self._program = replace(result.program, lists_operations=lists)
        return Particles(result.sites, self._count, self._description, self._program, choice)

    def fixed(self) -> Callable[[Call], Particles] | None:
        """:meth:`run` without its checks, for a graph. None until an engine has been chosen."""
        choice, description, count = self._chooser.choice, self._description, self._count
        if choice is None:
            return None
        if (self._settings.chunk or count) < count:
            raise NotCompilable("a graph cannot recompute the chunks of particle_chunk")
        if isinstance(choice.engine, Loop) and count > 1:
            raise NotCompilable(f"the particles run in a loop ({choice.reason})")
        program = replace(self._program, lists_operations=False)

        def run(call: Call) -> Particles:
            description.fits(call)  # the graph then assumes the values that this reads
            with Minibatch():
                sites = choice.engine.run(program, call, Draws(range(count))).sites
            return Particles(sites, count, description, program, choice)

        return run

    @property
    def _count(self) -> int:
        return self._program.ensemble_size or self._settings.num_particles

    def _as_before(
        self, engine: Engine, call: Call, run: Callable[[Engine], ModelRun]
    ) -> ModelRun | None:
        """The run, or None if the engine can no longer be trusted with this model."""
        other = None if isinstance(engine, Loop) else OtherState()
        try:
            result = run(engine)
        except Exception as error:
            if is_out_of_memory(error) or (other is None and not isinstance(error, Outdated)):
                raise
            return None
        if other is None or self._chooser.still_trusts(
            self._program, call, result, self._steps, other
        ):
            return result
        return None

    def _afresh(
        self, call: Call, run: Callable[[Engine], ModelRun], start: TorchState
    ) -> tuple[ModelRun, Choice]:
        """Do as on a first step, so that the result does not depend on earlier ones."""
        other = OtherState()
        if self._settings.vectorize is not False or self._settings.chunk is not None:
            self._warm_up(call)
        choice = self._chooser.choose(self._program, call)
        if choice.engine.draws_outside_torch:
            other.restore()
        while True:
            try:
                result = run(choice.engine)
                break
            except Outdated as news:
                self._program = news.program
            except Exception as error:
                # The loop shows a model's own fault in words that the user knows. It would need
                # as much memory as a fast engine.
                if isinstance(choice.engine, Loop) or is_out_of_memory(error):
                    raise
                choice = self._chooser.fall_back(error)
            start.restore()
        self._chooser.note_checked(call, result)
        return result, choice

    def _run(
        self, call: Call, particles: range | None, minibatch: Minibatch, engine: Engine
    ) -> ModelRun:
        program, count, chunk = self._program, self._count, self._settings.chunk
        minibatch.drawn.clear()
        with minibatch:
            if particles is None and chunk is not None and chunk < count:
                return run_in_chunks(engine, program, call, count, chunk, minibatch)
            if particles is None and isinstance(engine, Loop):
                runs = [program.run(call)]  # an ensemble tells its size in the first run
                count = runs[0].program.ensemble_size or self._settings.num_particles
                runs += [runs[0].program.run(call, index) for index in range(1, count)]
                return joined(runs, [1] * count)
            return engine.run(program, call, Draws(particles or range(count)))

    def _warm_up(self, call: Call) -> None:
        """One plain run, which initialises parameters and shows the user's own errors."""
        program = self._program
        try:
            with PrivateStream(), Minibatch():
                self._program = program.run_until_known(call).program
        except Exception as error:
            # Told the nesting, a vectorised Trace_ELBO never runs a model without its plate.
            if not (self._chooser.settings.vectorize and math.isfinite(program.declared_nesting)):
                raise
            try:
                with PrivateStream(), Minibatch():
                    self._program = replace(program, needs_plate=True).run_until_known(call).program
            except Exception:
                raise error from None


class Runners:
    """The runners of one loss object, which may serve several models."""

    def __init__(self) -> None:
        self._runners: list[tuple[Any, Any, Runner]] = []

    def get(self, call: Call, settings: Settings, tracer: Tracer = _PLAIN) -> Runner:
        """The runner for this call. Calls that differ on every step come to share one."""
        key = (*map(_identity, call[:2]), _kind(call[2:], str), settings, tracer)
        for known, _, runner in self._runners:
            if known == key:
                return runner
        family = (*map(_origin, call[:2]), _kind(call[2:], type), settings, tracer)
        relatives = [runner for _, known, runner in self._runners if known == family]
        if len(relatives) >= _MAX_RELATIVES:
            return relatives[0]
        runner = Runner(Program(tracer, declared_nesting=settings.max_plate_nesting), settings)
        self._runners = [(key, family, runner), *self._runners[: _MAX_RUNNERS - 1]]
        return runner


def _identity(fn: Any) -> Any:
    return fn, getattr(getattr(fn, "__self__", fn), "training", None)


def _origin(fn: Any) -> Any:
    """What stays the same when a training loop wraps its model anew for each step."""
    if isinstance(fn, partial):
        has_handler = len(fn.args) == 2 and isinstance(fn.args[0], Messenger)
        return _origin(fn.args[1] if has_handler else fn.func)
    return fn.__code__ if isinstance(fn, FunctionType) else _identity(fn)


def _kind(value: Any, of_text: Callable[[str], Any]) -> Any:
    """The side of an argument that may steer a model's control flow."""
    if isinstance(value, Tensor):
        return value.dim(), value.dtype, value.device
    if isinstance(value, dict):
        return [(key, _kind(item, of_text)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        kinds = [_kind(item, of_text) for item in value[:8]]
        return kinds if any(kind != kinds[0] for kind in kinds) else kinds[:1]
    if isinstance(value, str):
        return of_text(value)
    return value if isinstance(value, bool | None) else type(value)
