"""Runs only those particles at which the model is valid.

Our losses widen the guide, so a rate such as ``a + b * x`` can turn negative for one particle.
The run then fails, and is made again here on the same random numbers, without that particle. So
none of its numbers enters the graph, where even a weight of zero would let a NaN into the gradient.
"""

import enum
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from itertools import cycle
from typing import NamedTuple

from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m._runtime.messages import is_out_of_memory
from pyro_pac2m.engines.bookmark import Bookmark
from pyro_pac2m.engines.chunks import numbers_of_chunks, run_chunk
from pyro_pac2m.engines.engine import Engine, Loop, joined
from pyro_pac2m.engines.noise import ReplayedNoise
from pyro_pac2m.engines.random_numbers import RecordedNumbers, Sampler
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.run import ModelRun, OutdatedSetup, RunSetup


class OnInvalid(enum.Enum):
    """What a runner does with a particle at which the model is invalid.

    That is one for which a distribution refuses an argument or a value, or a factorisation fails.
    With Pyro's validation off, a distribution refuses nothing. In no case is the engine to blame,
    so it is not checked again.
    """

    #: Raise the model's own error, as Trace_ELBO does.
    RAISE = enum.auto()
    #: Leave the particle out and name it in ``Particles.invalid``. This never raises the model's
    #: error, even if no particle is left, so it suits a search among wild parameters.
    MARK = enum.auto()
    #: As MARK, but put a valid particle in its place, so that the sites keep their shape.
    REPLACE = enum.auto()
    #: Leave it out, and give ``Particles.push``. Raise the model's error if hardly any is valid.
    PUSH_BACK = enum.auto()


class _Origin(NamedTuple):
    """Where a particle's random numbers came from."""

    bookmark: Bookmark
    #: The draws of the run that had the particle. The loop records none.
    numbers: RecordedNumbers


class Sifter:
    """Runs particles on one engine, finds the invalid ones, and can repeat any of them alone.

    :param known_invalid: Particles to leave out because their log-densities are not finite.
    """

    def __init__(
        self,
        engine: Engine,
        setup: RunSetup,
        call: Call,
        on_invalid: OnInvalid,
        known_invalid: Collection[int] = (),
    ) -> None:
        self._engine, self._setup, self._call = engine, setup, call
        self._on_invalid, self._known_invalid = on_invalid, known_invalid
        self._origins: dict[int, _Origin] = {}
        #: The numbers of the invalid particles, and of those in the result, in its order.
        self.invalid: set[int] = set()
        self.kept: list[int] = []
        #: The model's own error at the first of the invalid particles.
        self.error: Exception | None = None

    def run(self, particles: range, chunk: int | None = None) -> ModelRun | None:
        """The sites of the valid ones among ``particles``, or None if there are none to give.

        An error that no invalid particle explains is raised.

        :param chunk: The most particles whose activations are kept at a time.
        """
        is_loop = isinstance(self._engine, Loop)
        if is_loop:
            shares = [RecordedNumbers([particle]) for particle in particles]
        elif chunk:
            shares = numbers_of_chunks(len(particles), chunk)
        else:
            shares = [RecordedNumbers(particles)]
        runs: dict[tuple[int, ...], ModelRun] = {}
        for numbers in shares:
            if (found := self._run_together(numbers, is_chunk=bool(chunk))) is not None:
                valid, run = found
                runs[tuple(valid.particles)] = run
        if not runs:
            return None
        groups = [(particle,) for particle in self._to_run(particles)] if is_loop else list(runs)
        self.kept = [particle for group in groups for particle in group]
        return joined([runs[group] for group in groups], [len(group) for group in groups])

    def numbers_of(self, particle: int) -> RecordedNumbers:
        """The random numbers of the last run that had this particle."""
        return self._origins[particle].numbers

    def repeat(self, particle: int, handler: Messenger | None = None) -> ModelRun:
        """A plain run of the particle on the same random numbers, which leaves no trace.

        :param handler: It goes around the guide and the model.
        """
        bookmark, numbers = self._origins[particle]
        noise = ReplayedNoise(
            numbers.record, numbers.particles.index(particle), len(numbers.particles)
        )
        with bookmark.going_back(), handler or nullcontext():
            with nullcontext() if isinstance(self._engine, Loop) else noise:
                return self._setup.run(self._call, particle)

    def _run_together(
        self, numbers: RecordedNumbers, is_chunk: bool
    ) -> tuple[RecordedNumbers, ModelRun] | None:
        """Run these particles, and again without those that prove invalid, until none does."""
        engine, setup, call, wanted = self._engine, self._setup, self._call, numbers.particles
        while True:
            self._origins |= dict.fromkeys(
                numbers.particles, _Origin(Bookmark(engine, call), numbers)
            )
            try:
                with Restoring():
                    if is_chunk:
                        run = run_chunk(engine, setup, call, numbers)
                    else:
                        run = engine.run(setup, call, numbers)
            except Exception as error:  # raised again unless invalid particles explain it
                if not (invalid := self._invalid_among(numbers, error)):
                    raise
            else:
                if not (invalid := set(numbers.particles).intersection(self._known_invalid)):
                    return numbers, run
                self.error = self.error or FloatingPointError("a log-density is not finite")
            self.invalid |= invalid
            if self._on_invalid is OnInvalid.RAISE or self.invalid.issuperset(wanted):
                return None
            numbers = numbers.only(self._to_run(wanted))

    def _to_run(self, particles: Sequence[int]) -> list[int]:
        """The valid ones among these particles.

        Under ``REPLACE`` they also stand in for the others, in turn, as an ensemble's members must.
        """
        valid = [particle for particle in particles if particle not in self.invalid]
        if self._on_invalid is not OnInvalid.REPLACE:
            return valid
        stand_ins = cycle(valid)
        return [next(stand_ins) if p in self.invalid else p for p in particles]

    def _invalid_among(self, numbers: RecordedNumbers, error: Exception) -> set[int]:
        """The particles that explain why their run has failed with ``error``, if any do."""
        if is_out_of_memory(error) or isinstance(error, OutdatedSetup):
            return set()
        if isinstance(self._engine, Loop):
            if not is_invalid_here(error):
                return set()
            self.error = self.error or error
            return set(numbers.particles)
        # Under vmap a failed validation can fail again as it words its message, so the error's
        # kind says nothing. A plain run of one of the suspects has the last word.
        with self._origins[numbers.particles[0]].bookmark.going_back():
            suspects = self._engine.failing_particles(
                self._setup, self._call, _OnlyRecorded(numbers)
            )
        if suspects and self._is_invalid(min(suspects)):
            return suspects
        return set(filter(self._is_invalid, numbers.particles)) if is_invalid_here(error) else set()

    def _is_invalid(self, particle: int) -> bool:
        """Whether the model is invalid at this particle, as far as its numbers were recorded."""
        try:
            self.repeat(particle)
        except Exception as error:  # any other error says nothing here, and the real run shows it
            if is_invalid_here(error):
                self.error = self.error or error
                return True
        return False


class _OnlyRecorded(RecordedNumbers):
    """Gives a run the recorded numbers of another, and ends it when it wants more."""

    def __init__(self, numbers: RecordedNumbers) -> None:
        super().__init__(numbers.particles)
        self.record = numbers.record

    def _fresh(self, sampler: Sampler, inputs: Sequence[Tensor], differs: bool) -> Tensor:
        raise EOFError("the recorded run did not get this far")
