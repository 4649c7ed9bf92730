"""Handlers that make a model that was written for training show each test point once, as it is."""

import hashlib
from collections.abc import Collection
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_pac2m._internals.pyro_runtime import ENUMERATED_BY_DIM, BeforeReparam, widen_plate
from pyro_pac2m.isolation.random_state import PrivateStream
from pyro_pac2m.structure.distributions import core
from pyro_pac2m.structure.program import current_particles


class WholePlates(Messenger):
    """Lifts ``subsample_size`` from the plates in ``names``, or from all if that is None.

    :param sizes: Plates that get another size as well.
    """

    def __init__(self, names: Collection[str] | None, sizes: dict[str, int]) -> None:
        super().__init__()
        self._names, self._sizes = names, sizes
        #: By name, the size and the indices of each plate that was not given its indices.
        self.plates: dict[str, tuple[int, Tensor]] = {}

    def _pyro_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg) or msg["value"] is not None:
            return
        name, fn = msg["name"], msg["fn"]
        is_lifted = fn.subsample_size is not None and (self._names is None or name in self._names)
        msg["own_indices"] = None
        if is_lifted or name in self._sizes:
            msg["own_indices"] = torch.arange(self._sizes.get(name, fn.size), device=fn.device)
            widen_plate(msg, msg["own_indices"])

    def _pyro_post_sample(self, msg: Any) -> None:
        if "own_indices" in msg:
            indices = msg["value"] if msg["own_indices"] is None else msg["own_indices"]
            self.plates[msg["name"]] = int(msg["fn"].size), indices


class OriginalObservations(BeforeReparam):
    """Takes reparameterisers off observed sites, since they drop an observation's Jacobian."""

    def __init__(self) -> None:
        super().__init__()
        self._original: Any = None

    def before_reparam(self, message: Any) -> None:
        has_density = not isinstance(core(message["fn"]), dist.Stable)
        if self._original is None and message["is_observed"] and has_density:
            self._original = dict(message)

    def _pyro_sample(self, msg: Any) -> None:
        if self._original is None:
            return
        if msg["name"] != self._original["name"]:
            msg["stop"] = True  # the reparameteriser's own site
            return
        fn, value, self._original = self._original["fn"], self._original["value"], None
        if fn.event_shape == msg["fn"].event_shape:
            fn = fn.expand(torch.broadcast_shapes(fn.batch_shape, msg["fn"].batch_shape))
        msg.update(fn=fn, value=value, is_observed=True)


class GuideFinished(Exception):
    """The guide has drawn all that is wanted of it."""


class GuideRecorder(Messenger):
    """Keeps a guide's draws and factors, and stops it once it has drawn ``stop_after``."""

    def __init__(self, stop_after: Collection[str] | None, runs_model: bool) -> None:
        super().__init__()
        self.messages: list[Any] = []
        self._missing = None if stop_after is None else set(stop_after)
        self._runs_model = runs_model

    def _pyro_post_sample(self, msg: Any) -> None:
        is_factor = msg["infer"].get("is_auxiliary") and not self._runs_model
        if site_is_subsample(msg) or (msg["is_observed"] and not is_factor):
            return
        self.messages.append(msg.copy())
        if self._missing is not None:
            self._missing.discard(msg["name"])
            if not self._missing:
                raise GuideFinished


class ReplayWhatFits(Messenger):
    """Replays a guide's values, but not those for another number of points than the model has."""

    def __init__(self, guide_trace: Trace) -> None:
        super().__init__()
        self._nodes: Any = guide_trace.nodes

    def _pyro_sample(self, msg: Any) -> None:
        node = self._nodes.get(msg["name"])
        if node is None or msg["is_observed"] or site_is_subsample(msg):
            return
        if _fits(node["value"], msg):
            msg.update(value=node["value"], infer=node["infer"], done=True)


def _fits(value: Any, message: Any) -> bool:
    """Whether the value has the site's size along each of its dims, but for enumerated ones."""
    fn = message["fn"]
    if not isinstance(value, Tensor) or not hasattr(fn, "batch_shape"):
        return True
    needed, event_dims = fn.batch_shape + fn.event_shape, len(fn.event_shape)
    fixed = {frame.dim for frame in message["cond_indep_stack"] if frame.size > 0}
    free = message["infer"].get(ENUMERATED_BY_DIM, {})
    for dim in range(-len(needed), 0):
        size, batch_dim = value.shape[dim] if -dim <= value.dim() else 1, dim + event_dims
        may_differ = (
            batch_dim < 0 and batch_dim not in fixed and (needed[dim] == 1 or batch_dim in free)
        )
        if size != needed[dim] and not may_differ:
            return False
    return True


class SiteSeeds(Messenger):
    """Gives the ``shared`` latents the same draws in every batch, and all else different ones."""

    def __init__(self, shared: Collection[str], seed: int, batch: int) -> None:
        super().__init__()
        self._shared, self._seed, self._batch = shared, seed, batch

    def _pyro_sample(self, msg: Any) -> None:
        self._reseed(msg["name"], msg["name"] in self._shared)

    def _pyro_post_sample(self, msg: Any) -> None:
        self._reseed(f"after {msg['name']}", False)

    def _reseed(self, name: str, is_shared: bool) -> None:
        key = f"{self._seed} {name} {'' if is_shared else self._batch}"
        if isinstance(particle := current_particles(), int):
            key += f" {particle}"
        PrivateStream.innermost().reseed(int(hashlib.sha256(key.encode()).hexdigest()[:15], 16))
