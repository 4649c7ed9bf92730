"""Chooses the fastest engine that gives the loop's answer, and knows when to check again."""

import logging
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch

from pyro_pac2m._runtime import vmap
from pyro_pac2m._runtime.messages import warn
from pyro_pac2m._runtime.random_state import OtherState
from pyro_pac2m.engines.engine import Engine, Loop, ParticlePlate
from pyro_pac2m.engines.guard import (
    Disagreement,
    Objection,
    TooFewValid,
    check_engine,
    draws_outside_torch,
)
from pyro_pac2m.engines.obstacles import obstacle
from pyro_pac2m.engines.sifting import OnInvalid
from pyro_pac2m.engines.vmap import Vmap
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.points.run import ModelRun, RunSetup

_LOG = logging.getLogger("pyro_pac2m")
#: The particles in a check of vmap. It keeps them apart by construction, so a few show all that
#: many would.
_VMAP_PROBE = 3
#: After so many steps on which a fast engine has failed and the loop has not, the loop stays.
_MAX_FAILURES = 3


@dataclass(frozen=True)
class Settings:
    """What a loss, a fit or a prediction asks of the engines."""

    num_particles: int
    #: The losses' ``vectorize_particles`` and ``particle_chunk``.
    vectorize: bool | None = None
    chunk: int | None = None
    max_plate_nesting: float = math.inf
    #: Whether the runner must analyse the model, and check gradients even while they are off.
    is_training: bool = True
    #: Whether to log that the particles need the loop.
    reports_loop: bool = True
    #: The guard compares densities, so it cannot vouch for other values under the plate.
    allows_plate: bool = True
    #: What makes a point, if only each point's own distribution matters to the caller.
    selection: Selection | None = None
    #: What becomes of a particle at which the model is invalid.
    on_invalid: OnInvalid = OnInvalid.RAISE
    #: Whether the guide's normal noise is spread over the particles as a Latin hypercube.
    is_stratified: bool = False


class Choice(NamedTuple):
    """An engine, and the reason for it."""

    engine: Engine
    #: For ``explain`` and the log.
    reason: str
    #: Whether the particle plate was tried, and could not be trusted.
    rejects_plate: bool = False


#: For one step only: the next will check the engines again.
UNDECIDED = Choice(Loop(), "the model is invalid at too many draws to check a faster engine")


class Chooser:
    """Keeps the choice of an engine for one model, guide and kind of arguments."""

    def __init__(self, settings: Settings) -> None:
        #: The engine for the next step. None means that it must be chosen anew.
        self.choice: Choice | None = None
        #: The user's, less a wish for the plate that could not be met.
        self.settings = settings
        self._has_reported_loop = False
        self._failures = 0
        #: The step of the last check. The next for a moved generator waits for twice that step.
        self._checked_at = 0
        #: The paths and shapes on which the particle plate has been checked.
        self._checked_forms: set[Hashable] = set()
        self._first_generators: OtherState | None = None
        self._generators_are_used = False

    def choose(self, setup: RunSetup, call: Call) -> Choice:
        """Check the engines on this call, and keep the first that passes."""
        choice = choose_engine(setup, call, self.settings)
        if self.settings.vectorize and choice.rejects_plate:
            self.settings = replace(self.settings, vectorize=None)  # the user has been told
        self.choice = None if choice is UNDECIDED else choice
        return choice

    def generators_before_step(self) -> OtherState:
        """The state of Python's and NumPy's generators, for :meth:`still_trusts` to compare.

        Reading it is slow. So until anything draws from them, the first reading serves all steps.
        """
        if self._generators_are_used:
            return OtherState()
        self._first_generators = self._first_generators or OtherState()
        return self._first_generators

    def still_trusts(
        self, setup: RunSetup, call: Call, run: ModelRun, step: int, before: OtherState
    ) -> bool:
        """Whether the fast engine's ``run`` can stand. It is checked again when that is due.

        That is if the model may have drawn from Python's or NumPy's generator, and for the plate
        also on a new path or shape.

        :param step: How many runs the runner has made.
        :param before: The result of :meth:`generators_before_step`.
        """
        assert self.choice is not None
        engine = self.choice.engine
        is_due = step >= 2 * self._checked_at and before.has_moved()
        # Since the first reading, the user's own loop may have drawn. That postpones no check.
        postpones = self._generators_are_used or not is_due
        self._generators_are_used |= is_due
        if isinstance(engine, ParticlePlate):
            # Particles that a model mixes may agree at the start, or mix at some sizes only.
            is_new = self._form(call, run) not in self._checked_forms
            is_due |= is_new or step.bit_count() == 1  # at steps 1, 2, 4, 8 and so on
        if is_due:
            self._checked_at = step if postpones else self._checked_at
            if self.choose(setup, call).engine != engine:
                return False
            self.note_checked(call, run)
        return True

    def note_checked(self, call: Call, run: ModelRun) -> None:
        """Remember that the last check covers runs like this one."""
        self._checked_forms.add(self._form(call, run))

    def fall_back(self, error: Exception) -> Choice:
        """The loop, for a step on which the fast engine raised ``error``. After a few, it stays."""
        choice = Choice(Loop(), f"the fast engine failed during training ({obstacle(error)})")
        self._failures += 1
        self.choice = choice if self._failures >= _MAX_FAILURES else None
        return choice

    def report_loop(self, choice: Choice, count: int) -> None:
        """Say once that ``count`` particles need the loop, unless the user has asked for it.

        It is logged rather than warned of, since the model is in order and the result is right.
        """
        if self._has_reported_loop or not isinstance(choice.engine, Loop):
            return
        is_forced = self.settings.vectorize is not False and count > 1 and choice is not UNDECIDED
        if is_forced and self.settings.reports_loop:
            self._has_reported_loop = True
            _LOG.warning("The particles run in a loop, which is slow (%s).", choice.reason)

    def _form(self, call: Call, run: ModelRun) -> Hashable:
        return run.operations, None if self.settings.vectorize else call.shapes()


def choose_engine(setup: RunSetup, call: Call, settings: Settings) -> Choice:
    """The first engine that the guard passes on this call, or else the loop.

    It is ``UNDECIDED`` if the model is invalid at too many draws to tell.
    """
    count = setup.ensemble_size or settings.num_particles
    checks_gradients = settings.is_training or torch.is_grad_enabled()
    objections: dict[str, Objection] = {}
    candidates = _candidates(setup, settings, objections) if count > 1 else []
    for engine in candidates:
        probe = _VMAP_PROBE if isinstance(engine, Vmap) else min(count, settings.chunk or count)
        try:
            check_engine(engine, setup, call, probe, checks_gradients)
        except TooFewValid:
            return UNDECIDED
        except Objection as objection:
            objections[engine.name] = type(objection)(str(objection))  # without its tensors
            continue
        objections.pop(engine.name, None)  # which were to a cheaper form of the same engine
        break
    else:
        may_be_repeated = bool(objections) or settings.chunk is not None
        engine = Loop(may_be_repeated and draws_outside_torch(setup, call))
    if isinstance(engine, Vmap) and settings.selection is not None:
        engine.output_draws.decide(setup, call, settings.selection)
    if settings.vectorize and "plate" in objections:
        _warn_of_plate(objections["plate"], engine)
    reason = _reason(engine, count, settings, objections)
    return Choice(engine, reason, rejects_plate="plate" in objections)


def _warn_of_plate(objection: Objection, instead: Engine) -> None:
    outcome = "gives wrong results" if type(objection) is Disagreement else "fails"
    warn(
        f"vectorize_particles=True {outcome} for this model ({objection}), so the "
        f"{instead.name} engine runs it instead. Leave vectorize_particles at None, or "
        "make the model broadcast over a leading particle dim."
    )


def _reason(
    engine: Engine, count: int, settings: Settings, objections: dict[str, Objection]
) -> str:
    """Why this engine was chosen, in words."""
    if count == 1:
        return "there is one particle"
    if settings.vectorize is not None and not objections:
        return f"vectorize_particles={settings.vectorize} asks for it"
    reasons = [] if isinstance(engine, Loop) else ["it matches the loop on the same draws"]
    reasons += [f"not {name}: {objection}" for name, objection in objections.items()]
    return "; ".join(reasons)


def _candidates(
    setup: RunSetup, settings: Settings, objections: dict[str, Objection]
) -> list[Engine]:
    """The fast engines in the order to try them. A vmap that torch lacks joins ``objections``."""
    if settings.vectorize is False:
        return []
    vmaps = [Vmap(), Vmap(has_substitutes=True), Vmap(has_substitutes=True, has_shortcuts=False)]
    if name := vmap.missing_name():
        objections["vmap"] = Objection(_report_missing(name))
    if name or setup.needs_plate:
        vmaps = []
    plate = [ParticlePlate()] if settings.allows_plate else []
    return [*plate, *vmaps] if settings.vectorize else [*vmaps, *plate]


@cache
def _report_missing(name: str) -> str:
    """Warn that torch lacks ``name``, and return the objection. It is cached, to warn once."""
    warn(
        f"torch {torch.__version__} lacks {name}, so the fastest engine cannot run. Results are "
        "as right, but slower. Upgrade pyro-pac2m, or use a version of torch that it was tested on."
    )
    return f"this torch lacks {name}"
