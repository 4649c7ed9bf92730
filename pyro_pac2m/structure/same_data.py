"""Tells data that the model draws at random from observed values that follow the latents.

A residual or a reparameterised observation differs between particles, and rightly so. The test is
therefore to run the model again on the same latents.
"""

from collections.abc import Callable
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch.overrides import TorchFunctionMode

from pyro_pac2m.isolation.random_state import RandomState
from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.structure.minibatch import DifferentData, Minibatch
from pyro_pac2m.structure.program import Call, Program
from pyro_pac2m.structure.sites import Kind, Site
from pyro_pac2m.structure.stacking import same_values

# A batch of one binary label repeats by chance half of the time.
_RERUNS = 12


def check_observations(program: Program, call: Call) -> None:
    """Raise :class:`DifferentData` if observed values or masks change on the same latents."""
    with sandbox(call), Minibatch(), _SameLatents():
        first, *others = (program.run(call) for _ in range(_RERUNS))
    for other in others:
        _compare(
            first,
            other,
            lambda a, b: same_values(a.value, b.value) and same_values(a.present, b.present),
        )


def check_factors(program: Program, call: Call) -> None:
    """A factor shows no data, so look for a change in it when only index draws are fresh."""
    runs = []
    with sandbox(call), Minibatch(), _SameLatents(), _FreshIndices():
        program.run(call)
        state = RandomState()
        for _ in range(3):
            state.restore_torch()
            runs.append([site for site in program.run(call) if site.plates])
    for other in runs[1:]:
        _compare(runs[0], other, lambda a, b: _similar(a.log_prob, b.log_prob))


def _similar(first: Any, second: Any) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 1e-3, 1e-3, True)


def _compare(first: list[Site], second: list[Site], agree: Callable[[Site, Site], bool]) -> None:
    ours, theirs = (
        {s.name: s for s in run if not s.in_guide and s.kind in (Kind.OBSERVED, Kind.FACTOR)}
        for run in (first, second)
    )
    for name in ours | theirs:
        if name not in ours or name not in theirs or not agree(ours[name], theirs[name]):
            raise DifferentData(f"site '{name}'")


class _SameLatents(Messenger):
    def __init__(self) -> None:
        super().__init__()
        self._values: dict[object, Any] = {}

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and _key(msg) in self._values:
            msg["value"], msg["done"] = self._values[_key(msg)], True

    def _pyro_post_sample(self, msg: Any) -> None:
        if msg.get("drawn_from_fn") and not site_is_subsample(msg):
            self._values[_key(msg)] = msg["value"]


def _key(msg: Any) -> object:
    """In scoring, guide and model each draw a local latent, for training and for test points."""
    return msg["name"], getattr(msg["fn"], "batch_shape", None)


class _FreshIndices(TorchFunctionMode):
    """Draws indices from a generator of their own, while dropout and the like repeat."""

    def __init__(self) -> None:
        super().__init__()
        self._seeds = iter(range(2**31))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.randint, torch.randperm, torch.multinomial):
            return func(*args, **(kwargs or {}))
        state = RandomState()
        torch.manual_seed(next(self._seeds))
        try:
            return func(*args, **(kwargs or {}))
        finally:
            state.restore_torch()
