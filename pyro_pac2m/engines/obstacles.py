"""Says which line of a model a fast engine could not run, and what to write instead."""

import linecache
import os
import traceback
from types import FrameType

from torch.distributions import Distribution

from pyro_pac2m._runtime.messages import first_line, is_library
from pyro_pac2m.engines.writes import OLDER_TENSOR, STALE_VIEW

#: No spelling lets vmap run a solver, so every cause that a solver can have ends with this.
_FOR_A_SOLVER = (
    "Code outside torch, such as a SciPy solver, takes one particle at a time. Either keep the "
    "loop for it, with vectorize_particles=False on the loss, or put it in an autograd.Function "
    "with a setup_context method and a vmap method that calls it for each particle"
)
_WITHOUT_RULE = (
    "calls an autograd.Function that has no rule for vmap. If it is written in torch, give it a "
    f"setup_context method and generate_vmap_rule = True. {_FOR_A_SOLVER}"
)
#: The line to quote is the user's call of these, and none of their own.
_NUMERICAL_LIBRARIES = ("numpy", "scipy")
#: Torch raises a plain RuntimeError for all of these, so only its words tell them apart.
_CAUSES = {
    "data-dependent control flow": "branches on a random value. Use torch.where for the branch",
    ".item()": (
        "reads a random value with .item() or the like. Keep it a tensor: index with it, or use "
        f"torch.stack or torch.where. {_FOR_A_SOLVER}"
    ),
    "doesn't have storage": (
        f"takes a random value out of torch. Use torch's functions on it. {_FOR_A_SOLVER}"
    ),
    "dynamic shape": (
        "makes a tensor whose size depends on a random value. Keep the size fixed, and select with "
        "torch.where or poutine.mask"
    ),
    OLDER_TENSOR: (
        "writes a random value into a tensor that outlives the run. Write into a clone of it, or "
        "use `a = a + b`"
    ),
    STALE_VIEW: "reads a tensor that was changed through another view. Use `a = a + b` there",
    "randomness error": (
        "draws random numbers in a way that is not covered. Draw them with torch.rand, torch.randn "
        "or pyro.sample"
    ),
    "autograd.Function": _WITHOUT_RULE,
    "does not have vmap support": _WITHOUT_RULE,
    "require grad": "takes a derivative. Write the derivative out as a formula",
    "requires_grad": "takes a derivative. Write the derivative out as a formula",
}
_OTHER_CAUSE = "uses an operation that cannot run for all particles at once. Try another spelling"


def obstacle(error: BaseException, under_plate: bool = False) -> str:
    """In words, the line and the cause of an error that only a fast engine has raised.

    :param under_plate: Whether that engine was the particle plate, rather than vmap.
    """
    frames = list(traceback.walk_tb(error.__traceback__))
    last_own = max((at for at, (frame, _) in enumerate(frames) if _is_users(frame)), default=-1)
    line = _quoted(*frames[last_own]) if last_own >= 0 else None
    inner = (frame.f_locals.get("self") for frame, _ in frames[last_own + 1 :])
    names = [type(fn).__name__ for fn in inner if isinstance(fn, Distribution)]
    if under_plate and (line or names):
        return f"{line or names[-1]} does not broadcast over the particles"
    if names:
        return (
            f"the distribution {names[-1]}{f' in {line}' if line else ''} cannot run for all "
            "particles at once. Use another one, or write its log-density in a pyro.factor"
        )
    if line is None:
        return first_line(error)
    cause = next((cause for words, cause in _CAUSES.items() if words in str(error)), _OTHER_CAUSE)
    return f"{line} {cause}"


def _is_users(frame: FrameType) -> bool:
    """Whether the frame runs the user's own code."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return not (is_library(frame) or package in _NUMERICAL_LIBRARIES)


def _quoted(frame: FrameType, line: int) -> str:
    path = frame.f_code.co_filename
    code = linecache.getline(path, line).strip()
    return f"line {line} of {os.path.basename(path)}" + (f", `{code}`," if code else "")
