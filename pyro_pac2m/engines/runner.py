"""Runs one model and guide step after step, and turns to the loop whenever it is in doubt."""

import logging
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any

from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_pac2m.engines.choice import Choice, Settings, choose_engine
from pyro_pac2m.engines.chunks import run_in_chunks
from pyro_pac2m.engines.draws import Draws
from pyro_pac2m.engines.engine import Engine, Loop, ParticlePlate, joined
from pyro_pac2m.isolation.random_state import OtherState, PrivateStream, TorchState
from pyro_pac2m.messages import NotCompilable, first_line, is_out_of_memory
from pyro_pac2m.structure.analysis import Analyses, Description, may_have_locals
from pyro_pac2m.structure.minibatch import Minibatch
from pyro_pac2m.structure.program import Call, Outdated, Program, Run
from pyro_pac2m.structure.reruns import check_same_data
from pyro_pac2m.structure.sites import Site

_LOG = logging.getLogger("pyro_pac2m")
_MAX_FAILURES, _MAX_RELATIVES, _MAX_RUNNERS = 3, 3, 16


@dataclass(frozen=True)
class Particles:
    """The sites of one step, with what is known of the model."""

    sites: list[Site]
    count: int
    description: Description
    program: Program
    choice: Choice


class Runner:
    """Keeps an engine and the analyses for one model, guide and kind of arguments."""

    def __init__(self, program: Program, settings: Settings) -> None:
        self._program, self._settings = program, settings
        self._choice: Choice | None = None
        self._analyses, self._description = Analyses(), Description()
        self._steps = self._failures = self._checked_at = 0
        self._checked_forms: set[Hashable] = set()

    def run(self, call: Call, particles: range | None = None) -> Particles:
        """The sites of ``particles`` (by default all), on one minibatch."""
        self._steps += 1
        start, minibatch, choice = TorchState(), Minibatch(), self._choice
        run = partial(self._run, call, particles, minibatch)
        result = choice and self._as_before(choice.engine, call, run)
        if result is None:
            if choice is not None:
                start.restore()
            result, choice = self._afresh(call, run, start)
        assert choice is not None
        self._report_loop(choice)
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
        choice, description, count = self._choice, self._description, self._count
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

    def _as_before(self, engine: Engine, call: Call, run: Callable[[Engine], Run]) -> Run | None:
        """The run, or None if the engine can no longer be trusted with this model."""
        other = None if isinstance(engine, Loop) else OtherState()
        try:
            result = run(engine)
        except Exception as error:
            if is_out_of_memory(error) or (other is None and not isinstance(error, Outdated)):
                raise
            return None
        is_doubled = self._steps >= 2 * self._checked_at
        is_due = other is not None and is_doubled and other.has_moved()
        if isinstance(engine, ParticlePlate):
            # Particles that a model mixes may agree at the start, or mix at some sizes only.
            is_new = self._form(call, result) not in self._checked_forms
            is_due |= is_new or self._steps & (self._steps - 1) == 0
        if is_due:
            self._checked_at = self._steps
            if self._choose(call).engine != engine:
                return None
            self._checked_forms.add(self._form(call, result))
        return result

    def _afresh(
        self, call: Call, run: Callable[[Engine], Run], start: TorchState
    ) -> tuple[Run, Choice]:
        """Do as on a first step, so that the result does not depend on earlier ones."""
        other = OtherState()
        if self._settings.vectorize is not False or self._settings.chunk is not None:
            self._warm_up(call)
        choice, has_failed = self._choose(call), False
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
                reason = f"the fast engine failed during training ({first_line(error)})"
                choice, has_failed = Choice(Loop(), reason), True
            start.restore()
        self._checked_forms.add(self._form(call, result))
        if has_failed:
            self._failures += 1
            self._choice = choice if self._failures >= _MAX_FAILURES else None
        return result, choice

    def _run(
        self, call: Call, particles: range | None, minibatch: Minibatch, engine: Engine
    ) -> Run:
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

    def _choose(self, call: Call) -> Choice:
        self._choice = choose_engine(self._program, call, self._settings)
        if self._settings.vectorize and "not plate" in self._choice.reason:
            self._settings = replace(self._settings, vectorize=None)  # the user has been told
        return self._choice

    def _warm_up(self, call: Call) -> None:
        """One plain run, which initialises parameters and shows the user's own errors."""
        program = self._program
        try:
            with PrivateStream(), Minibatch():
                self._program = program.run_until_known(call).program
        except Exception as error:
            # Told the nesting, a vectorised Trace_ELBO never runs a model without its plate.
            if not (self._settings.vectorize and math.isfinite(program.declared_nesting)):
                raise
            try:
                with PrivateStream(), Minibatch():
                    self._program = replace(program, needs_plate=True).run_until_known(call).program
            except Exception:
                raise error from None

    def _report_loop(self, choice: Choice) -> None:
        """Logged rather than warned of, since the model is in order and the result is right."""
        is_forced = self._settings.vectorize is not False and self._count > 1
        if isinstance(choice.engine, Loop) and is_forced and self._settings.reports_loop:
            self._settings = replace(self._settings, reports_loop=False)
            _LOG.warning("The particles run in a loop, which is slow (%s).", choice.reason)

    def _form(self, call: Call, run: Run) -> Hashable:
        return run.operations, None if self._settings.vectorize else call.shapes()


class Runners:
    """The runners of one loss object, which may serve several models."""

    def __init__(self) -> None:
        self._runners: list[tuple[Any, Any, Runner]] = []

    def get(self, call: Call, settings: Settings) -> Runner:
        """The runner for this call. Calls that differ on every step come to share one."""
        key = (*map(_identity, call[:2]), _kind(call[2:], str), settings)
        for known, _, runner in self._runners:
            if known == key:
                return runner
        family = (*map(_origin, call[:2]), _kind(call[2:], type), settings)
        relatives = [runner for _, known, runner in self._runners if known == family]
        if len(relatives) >= _MAX_RELATIVES:
            return relatives[0]
        runner = Runner(Program(declared_nesting=settings.max_plate_nesting), settings)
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
