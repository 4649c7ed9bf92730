"""Checks a fast engine against the loop, on the same draws, in value and gradient."""

from contextlib import nullcontext

import torch
from torch import Tensor

from pyro_pac2m._runtime.autograd import leaves_of, quiet_gradients
from pyro_pac2m._runtime.messages import is_out_of_memory
from pyro_pac2m._runtime.random_state import OtherState
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.engines.engine import Engine, ParticlePlate, joined
from pyro_pac2m.engines.noise import ReplayedNoise
from pyro_pac2m.engines.obstacles import obstacle
from pyro_pac2m.engines.precision import (
    Precision,
    WithoutAutocast,
    close,
    largest_finite,
    rounding_of,
    within,
)
from pyro_pac2m.engines.random_numbers import RecordedNumbers
from pyro_pac2m.engines.sifting import OnInvalid, Sifter
from pyro_pac2m.points.analysis import analyse
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.minibatch import Minibatch
from pyro_pac2m.points.reruns import reruns
from pyro_pac2m.points.run import ENOUGH_DRAWS, RunSetup
from pyro_pac2m.points.sites import Site

#: In bfloat16, a ReLU that rounds to the other side of zero moves a right gradient by up to 10%.
_COARSE_GRADIENT_ERROR = 0.15
#: A gradient is a sum of terms that cancel, so it may round this many times as much as a value.
_GRADIENT_SLACK = 20
#: A gradient that is truly zero comes out as the rounding of terms as large as the other gradients.
#: It may be this many units in their last place.
_ULPS_OF_ZERO = 100


class Objection(Exception):
    """Why an engine must not run this model."""


class Disagreement(Objection):
    """The engine runs without an error, and gives another answer than the loop."""


class TooFewValid(Exception):
    """The model is invalid at nearly all draws, so nothing can be said of the engine."""


def check_engine(engine: Engine, setup: RunSetup, call: Call, count: int, gradients: bool) -> None:
    """Raise :class:`Objection` unless ``engine`` gives what ``count`` plain runs give on the call.

    Particles at which the model is invalid are left out of both. If that leaves too few, even among
    more, it raises :class:`TooFewValid`. The check leaves no trace in tensors or random state.

    :param gradients: Whether to compare those too.
    """
    precision = Precision()
    try:
        _check(engine, setup, call, count, gradients, precision)
    except Disagreement as disagreement:
        if not precision.is_coarse:
            raise
        # Large logits in bfloat16 round by more than any safe tolerance. Full precision can tell.
        try:
            with WithoutAutocast():
                _check(engine, setup, call, count, gradients, Precision())
        except Objection:
            raise disagreement from None


def _check(
    engine: Engine, setup: RunSetup, call: Call, count: int, gradients: bool, precision: Precision
) -> None:
    """One comparison. ``precision`` notes whether the plain runs rounded coarsely."""
    minibatch, other = Minibatch(), OtherState()
    is_inferring = torch.is_inference_mode_enabled()
    with torch.inference_mode(False) if is_inferring else nullcontext():
        try:
            with sandbox(call), torch.set_grad_enabled(gradients), minibatch:
                fast, numbers = _valid_run(engine, setup, call, count)
                fast_gradients = _gradients(fast, len(numbers.particles))
            if other.has_moved() and draws_outside_torch(setup, call):
                raise Disagreement("the model draws from Python's or NumPy's generator")
            with sandbox(call), torch.set_grad_enabled(gradients), minibatch:
                with precision:
                    plain = _replay(setup, call, numbers)
                plain_gradients = _gradients(plain, len(numbers.particles))
            _compare_values(fast, plain, precision.is_coarse)
            _compare_gradients(fast_gradients, plain_gradients, precision.is_coarse)
            # Under a plate, Python would decide for all particles at once, though maybe not yet.
            if isinstance(engine, ParticlePlate) and (read := analyse(setup, call).steering):
                raise Disagreement(f"the model reads the value of '{min(read)}' in Python")
        except (Objection, TooFewValid):
            raise
        except Exception as error:
            # Under a fast engine the model's code can raise anything. That only rules the engine
            # out: if the fault is the model's own, the loop raises it next.
            if is_out_of_memory(error):
                raise
            raise Objection(obstacle(error, isinstance(engine, ParticlePlate))) from None


def _valid_run(
    engine: Engine, setup: RunSetup, call: Call, count: int
) -> tuple[list[Site], RecordedNumbers]:
    """The sites and the draws of the valid particles. It takes two to show that they are mixed."""
    for attempt in (count, count + ENOUGH_DRAWS):
        sifter = Sifter(engine, setup, call, OnInvalid.MARK)
        run = sifter.run(range(attempt))
        if run is not None and len(sifter.kept) >= min(2, count):
            return run.sites, sifter.numbers_of(sifter.kept[0])
    raise TooFewValid


def draws_outside_torch(setup: RunSetup, call: Call) -> bool:
    """Whether the model uses Python's or NumPy's generator.

    Other threads may move those too. So it must also give different results on the same numbers
    from torch.
    """
    state = OtherState()
    try:
        first, *others = reruns(setup, call, same_latents=False, same_noise=True)
        for other in others:
            _compare_values(first, other)
            # A site that is drawn has the same density wherever it is centred.
            extras = ([t for s in run for t in s.extras.values()] for run in (first, other))
            if not all(close(a.float(), b.float()) for a, b in zip(*extras, strict=True)):
                raise Disagreement("a value differs")
    except Exception:
        # Either the runs disagree, or the model has raised, as it may on numbers that change. The
        # real run will show any fault of its own.
        return state.has_moved()
    return False


def _replay(setup: RunSetup, call: Call, numbers: RecordedNumbers) -> list[Site]:
    """The sites of the loop, with each particle on the numbers that a fast engine drew for it."""
    runs, count = [], len(numbers.particles)
    for place, particle in enumerate(numbers.particles):
        with ReplayedNoise(numbers.record, place, count):
            runs.append(setup.run(call, particle))
    return joined(runs, [1] * count).sites


def _compare_gradients(
    fast: dict[Tensor, Tensor], plain: dict[Tensor, Tensor], coarse: bool
) -> None:
    """Raise :class:`Disagreement` unless the gradients, by their leaves, agree."""
    if len(fast) != len(plain):
        raise Disagreement("a gradient differs from the loop's")
    largest = max(map(largest_finite, plain.values()), default=0.0)
    for leaf in fast.keys() & plain.keys():
        precise = torch.promote_types(leaf.dtype, torch.float32)
        got, want = fast[leaf].to(precise), plain[leaf].to(precise)
        noise = _ULPS_OF_ZERO * torch.finfo(precise).eps * largest
        agrees = within(got, want, _GRADIENT_SLACK * rounding_of(want), noise)
        if coarse and not agrees:  # single entries may then be far off, but not the whole
            agrees = bool((got - want).norm() <= _COARSE_GRADIENT_ERROR * want.norm())
        if not agrees:
            raise Disagreement("a gradient differs from the loop's")


def _terms(site: Site) -> list[Tensor]:
    """The site's share in the loss, as ``[particles, cells]``."""
    terms = [] if site.log_prob is None else [site.scaled(), site.score_function]
    return [term.reshape(len(term), -1) for term in terms if term is not None]


def _compare_values(fast: list[Site], plain: list[Site], coarse: bool | None = None) -> None:
    """Raise :class:`Disagreement` unless both have the same sites and log-probs."""
    if [(s.name, s.plates) for s in fast] != [(s.name, s.plates) for s in plain]:
        raise Disagreement("its sites differ from the loop's")
    for ours, theirs in zip(fast, plain, strict=True):
        for got, expected in zip(_terms(ours), _terms(theirs), strict=False):
            if got.shape[1] != expected.shape[1] or not close(got, expected, coarse):
                raise Disagreement(f"the log-prob of '{ours.name}' differs from the loop's")


def _gradients(sites: list[Site], count: int) -> dict[Tensor, Tensor]:
    """Gradients of a sum that weighs each particle differently, so that mixing them shows."""
    totals = [term.sum(1) for site in sites for term in _terms(site)]
    total = sum((t * torch.arange(1, count + 1, device=t.device)).sum() for t in totals)
    if not isinstance(total, Tensor) or not total.requires_grad:
        return {}
    leaves = leaves_of([total])
    return dict(zip(leaves, map(Tensor.to_dense, quiet_gradients(total, leaves)), strict=True))
