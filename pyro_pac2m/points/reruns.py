"""Runs a model again and again, to see what changes by chance."""

from contextlib import nullcontext
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from pyro_pac2m._runtime.random_state import TorchState
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.minibatch import Minibatch, different_data
from pyro_pac2m.points.run import ModelRun, RunSetup
from pyro_pac2m.points.sites import Kind, Site
from pyro_pac2m.points.stacking import same_values

#: A batch of one binary label repeats by chance half of the time, and in all of these runs once in
#: two thousand times.
_RERUNS = 12
#: A GPU may add up in another order on each run. Other rows change a factor by far more than this.
_TOLERANCE = 1e-3


def reruns(setup: RunSetup, call: Call, same_latents: bool, same_noise: bool) -> list[list[Site]]:
    """The sites of several plain runs on one minibatch, which leave no trace.

    :param same_latents: Whether all the runs get the same values of the latents.
    :param same_noise: Whether all the runs get the same numbers from torch's generators.
    """
    latents = _SameLatents()
    with sandbox(call), Minibatch(), latents if same_latents else nullcontext():
        setup = setup.run_until_known(call).setup
        latents.are_valid = True
        start, runs = TorchState(), []
        for _ in range(_RERUNS):
            if same_noise:
                start.restore()
            runs.append(setup.run_until_known(call).sites)
    return runs


def check_same_data(run: ModelRun, call: Call) -> None:
    """Refuse data that the model draws at random.

    A residual differs between particles too, and rightly so. The test is therefore to run the model
    again on the same latents. A factor shows no data, and dropout may rightly change it.
    """
    if any(site.varies for site in run.sites):
        _compare(reruns(run.setup, call, same_latents=True, same_noise=False), Kind.OBSERVED)
    if any(site.kind is Kind.FACTOR and site.plates for site in run.sites):
        _compare(reruns(run.setup, call, same_latents=True, same_noise=True), Kind.FACTOR)


def _compare(runs: list[list[Site]], kind: Kind) -> None:
    """Raise unless all runs agree: in their data for ``Kind.OBSERVED``, else in their factors."""
    first, *others = (
        {s.name: s for s in run if not s.in_guide and s.kind in (Kind.OBSERVED, Kind.FACTOR)}
        for run in runs
    )
    for other in others:
        for name in first | other:
            if name not in first or name not in other or not _agree(first[name], other[name], kind):
                raise different_data(f"site '{name}'")


def _agree(first: Site, second: Site, kind: Kind) -> bool:
    if kind is Kind.OBSERVED:
        return same_values(first.value, second.value) and same_values(first.present, second.present)
    a, b = first.log_prob, second.log_prob
    if not first.plates or a is None or b is None:
        return True
    return a.shape == b.shape and torch.allclose(a, b, _TOLERANCE, _TOLERANCE, equal_nan=True)


class _SameLatents(Messenger):
    """Keeps the latest value of each latent, and gives it to each run once ``are_valid`` is set."""

    def __init__(self) -> None:
        super().__init__()
        #: Set once a run has gone through, and so has shown the model to be valid at the values.
        self.are_valid = False
        self._values: dict[object, Any] = {}

    def _pyro_sample(self, msg: Any) -> None:
        if self.are_valid and msg["value"] is None and _key(msg) in self._values:
            msg["value"], msg["done"] = self._values[_key(msg)], True

    def _pyro_post_sample(self, msg: Any) -> None:
        if msg.get("drawn_from_fn") and not site_is_subsample(msg):
            self._values[_key(msg)] = msg["value"]


def _key(msg: Any) -> object:
    """In scoring, guide and model each draw a local latent, for training and for test points."""
    return msg["name"], getattr(msg["fn"], "batch_shape", None)
