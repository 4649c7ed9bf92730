"""Gives every batch the same draws of the parameters, and noise of its own."""

import hashlib
from collections.abc import Collection
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger

from pyro_pac2m._runtime.random_state import PrivateStream, TorchState
from pyro_pac2m.points.program import current_particles


class SharedDraws(Messenger):
    """Keeps the generator's state before each shared draw, since the draws may be far larger.

    The loop would need a state for each particle, so its later particles get seeds instead.
    """

    def __init__(self, predicts: bool, is_one_call: bool) -> None:
        super().__init__()
        #: Where each device's state lies in one buffer. As small tensors between a chunk's large
        #: ones, the states would fragment the heap: a million rows then took 3 GB.
        self._states: dict[tuple[Any, ...], dict[torch.device, slice]] = {}
        self._buffer = bytearray()
        self._stream: PrivateStream | None = None
        self._predicts, self._is_needed = predicts, predicts or not is_one_call

    def begin(self, seed: int, batch: int) -> None:
        """Call this inside the sandbox of a chunk."""
        self._stream, self._seed, self._batch = PrivateStream.innermost(), seed, batch

    def around(self, shared: Collection[str], in_guide: bool) -> "SharedDraws":
        """The handler for a run of the guide or of the model, which is about to start."""
        self._shared, self._in_guide = shared, in_guide
        self._switch("", is_shared=True)  # for what is drawn outside any site, as by a network
        return self

    def _pyro_sample(self, msg: Any) -> None:
        if self._in_guide and type(msg["fn"]) is dist.Delta:
            return
        self._switch(msg["name"], msg["name"] in self._shared)

    def _pyro_post_sample(self, msg: Any) -> None:
        is_shared = bool(msg["infer"].get("shared_noise"))  # a layer's weights are drawn next
        if not self._in_guide and (self._predicts or is_shared):
            self._switch(f"after {msg['name']}", is_shared)

    def _switch(self, name: str, is_shared: bool) -> None:
        is_check = PrivateStream.innermost() is not self._stream  # of an engine
        if self._stream is None or is_check or not self._is_needed:
            return
        particles = current_particles()
        particle = f" {particles}" if isinstance(particles, int) and particles else ""
        key = self._seed, particle, self._in_guide, name
        if self._batch and is_shared and key in self._states:
            stored = {device: self._buffer[at] for device, at in self._states[key].items()}
            self._stream.reseed(
                {d: torch.frombuffer(b, dtype=torch.uint8) for d, b in stored.items()}
            )
            return
        if self._batch or particle or (self._predicts and name and not self._in_guide):
            text = f"{self._seed} {name} {'' if is_shared else self._batch}{particle}"
            text += " in the guide" * self._in_guide
            self._stream.reseed(int(hashlib.sha256(text.encode()).hexdigest()[:15], 16))
        if is_shared and not particle:
            self._states[key] = {}
            for device, state in TorchState().states.items():
                start = len(self._buffer)
                self._buffer += state.numpy().tobytes()
                self._states[key][device] = slice(start, len(self._buffer))
