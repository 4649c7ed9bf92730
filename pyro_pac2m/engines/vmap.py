"""The vmap engine, which runs the unchanged model once for all particles.

To the model each latent looks like one draw. Behind it, torch's vmap keeps a row for each particle.
"""

from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pyro.distributions import Delta
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_pac2m._runtime import vmap
from pyro_pac2m._runtime.dispatch import is_all_true, without_function_modes
from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.invalid import is_validating
from pyro_pac2m._runtime.pyro_runtime import HANDLERS, UnderVmap
from pyro_pac2m._runtime.sandbox import Quiet
from pyro_pac2m.engines import shortcuts
from pyro_pac2m.engines.engine import Engine, NoNewParams
from pyro_pac2m.engines.escapes import Escapes
from pyro_pac2m.engines.noise import FreshNoise
from pyro_pac2m.engines.output_draws import OutputDraws
from pyro_pac2m.engines.random_numbers import RandomNumbers
from pyro_pac2m.engines.substitutes import AUTOGRAD_FUNCTIONS
from pyro_pac2m.engines.writes import Writes
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.run import ModelRun, RunSetup


@dataclass(frozen=True)
class Vmap(Engine):
    """Runs each of the model's operations once, for all particles.

    The chooser tries it in three forms, from the cheapest to the one that takes the most models.
    """

    name = "vmap"
    #: Whether to take over operations outside ``pyro.sample`` too, which costs time.
    has_substitutes: bool = False
    #: Whether Normal sites take the shortcuts, which round otherwise than a very narrow Normal.
    has_shortcuts: bool = True
    #: These three carry what the engine has learnt of the model from one run to the next.
    escapes: Escapes = field(default_factory=Escapes, compare=False)
    output_draws: OutputDraws = field(default_factory=OutputDraws, compare=False)
    #: Whether runs so far wrote in place. Watching for that costs time, so it stops if none did.
    has_written: set[bool] = field(default_factory=set, compare=False)

    def run(self, setup: RunSetup, call: Call, numbers: RandomNumbers) -> ModelRun:
        return self._run(setup, call, numbers)

    def failing_particles(self, setup: RunSetup, call: Call, numbers: RandomNumbers) -> set[int]:
        checks = _FailedChecks(len(numbers.particles))
        # Past a failed check, the model's own code may raise anything on the invalid numbers. The
        # checks so far still stand, and the caller confirms them in a plain run.
        with suppress(Exception):
            self._run(setup, call, numbers, checks)
        return {numbers.particles[place] for place in checks.places}

    def _run(
        self,
        setup: RunSetup,
        call: Call,
        numbers: RandomNumbers,
        checks: "_FailedChecks | None" = None,
    ) -> ModelRun:
        """As :meth:`run`. With ``checks``, failed validations are noted there and not raised."""
        writes = None if self.has_written == {False} else Writes(len(numbers.particles))
        noise = FreshNoise(numbers, True, writes)
        shortcut = shortcuts.log_prob if self.has_shortcuts else None

        def run_batch(index: Tensor) -> ModelRun:
            with ExitStack() as contexts:
                if self.has_substitutes:
                    for function, substitute in AUTOGRAD_FUNCTIONS.items():
                        contexts.enter_context(UnderVmap(function, partial(substitute, noise)))
                    contexts.enter_context(noise)
                    contexts.enter_context(self.output_draws)
                if checks is not None:
                    contexts.enter_context(checks)
                contexts.enter_context(_Sampler(noise, self))
                return setup.run(call, index, _unbatch, shortcut=shortcut)

        self.escapes.prepare(call)
        try:
            with Restoring(), Quiet("There is a performance drop"):
                return vmap.run(run_batch, numbers.index("cpu"))
        finally:
            self.has_written.add(writes is not None and writes.were_needed)
            self.escapes.repair(call)


def _unbatch(tensor: Tensor, event_dims: int) -> Tensor:
    """The ``Lift`` of a run under vmap."""
    return vmap.unbatch(tensor)


class _Sampler(NoNewParams):
    """Draws each sample site's value under vmap, with the noise mode on for just that long."""

    def __init__(self, noise: FreshNoise, engine: Vmap) -> None:
        super().__init__()
        self._noise, self._engine = noise, engine

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is not None or site_is_subsample(msg):
            return
        if self._engine.has_shortcuts and shortcuts.draw_normal(msg, self._noise):
            return
        # With substitutes the mode is on already, and a Delta draws no random number.
        is_mode_needed = not self._engine.has_substitutes and type(msg["fn"]) is not Delta
        with self._noise if is_mode_needed else nullcontext():
            msg["value"], msg["done"] = msg["fn"](*msg["args"], **msg["kwargs"]), True

    def __enter__(self) -> "_Sampler":
        HANDLERS.insert(0, self)  # outermost, so that every other handler has had its say
        return self

    def __exit__(self, *exception: object) -> None:
        HANDLERS.remove(self)


class _FailedChecks(TorchFunctionMode):
    """Lets each validation pass, and notes the particles for which it would have failed.

    :param count: The number of particles in the run.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count
        #: The places of those particles in the run.
        self.places: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_check = func is is_all_true or func is Tensor.__bool__
        if not (is_check and is_validating()):
            return func(*args, **(kwargs or {}))
        with without_function_modes():
            is_valid = vmap.unbatch(args[0].all()).expand(self._count).tolist()
        self.places.update(place for place, passes in enumerate(is_valid) if not passes)
        return True
