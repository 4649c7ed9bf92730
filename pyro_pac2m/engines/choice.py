"""Chooses the fastest engine that gives the loop's answer."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from pyro_pac2m._internals import vmap
from pyro_pac2m.engines.engine import Engine, Loop, ParticlePlate
from pyro_pac2m.engines.guard import Disagreement, Objection, check_engine, draws_outside_torch
from pyro_pac2m.engines.vmap import Vmap
from pyro_pac2m.messages import warn
from pyro_pac2m.structure.program import Call, Program

# vmap keeps particles apart by construction, so a few show all that many would.
_VMAP_PROBE = 3


@dataclass(frozen=True)
class Settings:
    """What the user has asked of the engines."""

    num_particles: int
    vectorize: bool | None = None
    chunk: int | None = None
    max_plate_nesting: float = math.inf
    is_training: bool = True
    reports_loop: bool = True
    #: The guard compares densities, so it cannot vouch for other values under the plate.
    allows_plate: bool = True


class Choice(NamedTuple):
    """An engine, and why."""

    engine: Engine
    reason: str


def choose_engine(program: Program, call: Call, settings: Settings) -> Choice:
    """Check the engines on this call, the fastest first."""
    count = program.ensemble_size or settings.num_particles
    objections: dict[str, Objection] = {}
    for engine in _candidates(program, settings, objections) if count > 1 else ():
        probe = _VMAP_PROBE if isinstance(engine, Vmap) else min(count, settings.chunk or count)
        try:
            check_engine(
                engine, program, call, probe, settings.is_training or torch.is_grad_enabled()
            )
        except Objection as objection:
            objections[engine.name] = type(objection)(str(objection))  # without its tensors
            continue
        objections.pop(engine.name, None)
        break
    else:
        is_open = bool(objections) or settings.chunk is not None
        engine = Loop(is_open and draws_outside_torch(program, call))
    if settings.vectorize and "plate" in objections:
        outcome = "gives wrong results" if type(objections["plate"]) is Disagreement else "fails"
        warn(
            f"vectorize_particles=True {outcome} for this model ({objections['plate']}), so the "
            f"{engine.name} engine runs it instead. Leave vectorize_particles at None, or "
            "make the model broadcast over a leading particle dim."
        )
    reasons = [f"not {name}: {objection}" for name, objection in objections.items()]
    if count == 1:
        reasons = ["there is one particle"]
    elif settings.vectorize is not None and not objections:
        reasons = [f"vectorize_particles={settings.vectorize} asks for it"]
    elif not isinstance(engine, Loop):
        reasons.insert(0, "it matches the loop on the same draws")
    return Choice(engine, "; ".join(reasons))


def _candidates(
    program: Program, settings: Settings, objections: dict[str, Objection]
) -> list[Engine]:
    if settings.vectorize is False:
        return []
    vmaps = [Vmap(), Vmap(has_substitutes=True), Vmap(has_substitutes=True, has_shortcuts=False)]
    if name := vmap.missing_name():
        objections["vmap"] = Objection(_report_missing(name))
    if name or program.needs_plate:
        vmaps = []
    plate = [ParticlePlate()] if settings.allows_plate else []
    return [*plate, *vmaps] if settings.vectorize else [*vmaps, *plate]


@cache
def _report_missing(name: str) -> str:
    """Cached, so that the user is told once."""
    warn(
        f"torch {torch.__version__} lacks {name}, so the fastest engine cannot run. Results are "
        "as right, but slower. Upgrade pyro-pac2m, or use a version of torch that it was tested on."
    )
    return f"this torch lacks {name}"
