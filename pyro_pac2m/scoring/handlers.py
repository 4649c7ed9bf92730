"""Handlers that make a model that was written for training show each test point once, as it is."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_pac2m._runtime.plate_rows import set_plate_rows
from pyro_pac2m._runtime.pyro_runtime import ENUMERATED_BY_DIM, BeforeReparam
from pyro_pac2m._runtime.random_state import PrivateStream
from pyro_pac2m.points.distributions import core
from pyro_pac2m.points.recorder import Recorder
from pyro_pac2m.points.run import current_particles

#: Sixty bits, which torch's generators take on every device.
_HEX_DIGITS_OF_A_SEED = 15


class PlateDoesNotFit(ValueError):
    """A plate has another size than the scored data, most often that of the training data."""

    @classmethod
    def named(cls, name: str, size: int, found: str) -> "PlateDoesNotFit":
        """The error for this plate, where ``found`` says what the data are like."""
        return cls(
            f"Plate '{name}' has size {size}, which does not fit the data being scored ({found}). "
            f"Take its size from the data, as in pyro.plate('{name}', len(x)), and pass "
            "an outcome as a vector, not as a column."
        )


class WholePlates(Messenger):
    """Makes plates cover all their rows, whatever their ``subsample_size``.

    :param names: The plates to change. None means all.
    :param recorder: If given, it is told of each plate, and observed values that do not fill their
        plate are refused. By broadcasting, one row would otherwise be scored many times.
    """

    def __init__(self, names: Collection[str] | None, recorder: Recorder | None = None) -> None:
        super().__init__()
        self._names, self._recorder = names, recorder

    def _pyro_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            if self._recorder is not None and msg["is_observed"]:
                _check_fit(msg)
        elif msg["value"] is None:
            name, fn, msg["own_indices"] = msg["name"], msg["fn"], None
            if fn.subsample_size is not None and (self._names is None or name in self._names):
                msg["own_indices"] = torch.arange(fn.size, device=fn.device)
                set_plate_rows(msg, msg["own_indices"])
                if self._recorder is not None:
                    self._recorder.has_widened_plate = True

    def _pyro_post_sample(self, msg: Any) -> None:
        if "own_indices" in msg and self._recorder is not None:
            indices = msg["value"] if msg["own_indices"] is None else msg["own_indices"]
            self._recorder.note_plate(msg["name"], int(msg["fn"].size), indices)


def _check_fit(message: Any) -> None:
    fn, value = message["fn"], message["value"]
    if not isinstance(value, Tensor) or isinstance(core(fn), dist.Delta | dist.Unit):
        return
    cells = value.shape[: value.dim() - len(getattr(fn, "event_shape", ()))]
    for frame in message["cond_indep_stack"]:
        has_dim = frame.dim is not None and -frame.dim <= len(cells)
        if has_dim and frame.size > 1 and cells[frame.dim] != frame.size:
            found = f"'{message['name']}' has {cells[frame.dim]} values along it"
            raise PlateDoesNotFit.named(frame.name, frame.size, found)


class OriginalObservations(BeforeReparam):
    """Takes reparameterisers off observed sites, since they drop an observation's Jacobian."""

    def __init__(self) -> None:
        super().__init__()
        #: The message that is being reparameterised, with its distribution and value as written.
        self._original: Any = None

    def before_reparam(self, message: Any) -> None:
        has_density = not isinstance(core(message["fn"]), dist.Stable)
        if self._original is None and message["is_observed"] and has_density:
            self._original = message, message["fn"], message["value"]

    def _pyro_sample(self, msg: Any) -> None:
        if self._original is None:
            return
        if msg is not self._original[0]:
            msg["stop"] = True  # the reparameteriser's own site
            return
        (_, fn, value), self._original = self._original, None
        if fn.event_shape == msg["fn"].event_shape:
            fn = fn.expand(torch.broadcast_shapes(fn.batch_shape, msg["fn"].batch_shape))
        msg.update(fn=fn, value=value, is_observed=True)


class GuideFinished(Exception):
    """The guide has drawn all that is wanted of it."""


class GuideRecorder(Messenger):
    """Keeps the ``messages`` of a guide's draws and factors.

    :param stop_after: Once the guide has drawn these, :class:`GuideFinished` is raised. None lets
        it run to its end.
    :param runs_model: Whether the guide runs the model, whose factors are then not the guide's.
    """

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
    """Replays a guide's values, but not those for another number of points than the model has.

    :param drawn: The guide's messages, by name.
    :param is_strict: Whether the plan has made sure that all fit, as this batch must then too.
    """

    def __init__(self, drawn: Mapping[str, Any], is_strict: bool = False) -> None:
        super().__init__()
        self._drawn, self._is_strict = drawn, is_strict

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and not callable(msg["fn"]):  # Pyro cannot draw from torch's own
            msg["fn"] = dist.Independent(msg["fn"], 0)
        node = self._drawn.get(msg["name"])
        if node is None or msg["is_observed"] or site_is_subsample(msg):
            return
        if _fits(node["value"], msg):
            msg.update(value=node["value"], infer=node["infer"], done=True)
        elif self._is_strict and node["value"].numel() != msg["fn"].shape().numel():
            raise ValueError(
                f"The guide's values of '{msg['name']}' do not fit one of these batches. Give the "
                f"model the same number of them in all, or pass from_prior=['{msg['name']}']."
            )


def _fits(value: Any, message: Any) -> bool:
    """Whether the value has the site's size along each of its dims, but for enumerated ones."""
    fn = message["fn"]
    if not isinstance(value, Tensor) or not hasattr(fn, "batch_shape"):
        return True
    needed, event_dims = fn.batch_shape + fn.event_shape, len(fn.event_shape)
    plate_dims = {frame.dim for frame in message["cond_indep_stack"] if frame.size > 0}
    enumerated_dims = message["infer"].get(ENUMERATED_BY_DIM, {})
    for dim in range(-len(needed), 0):
        size = value.shape[dim] if -dim <= value.dim() else 1
        batch_dim = dim + event_dims
        is_outside_plates = batch_dim < 0 and batch_dim not in plate_dims
        may_differ = is_outside_plates and (needed[dim] == 1 or batch_dim in enumerated_dims)
        if size != needed[dim] and not may_differ:
            return False
    return True


class SharedDraws(Messenger):
    """Seeds each site, so that all batches get the same parameters, and noise of their own.

    :param shared: The sites whose draws must be the same in all batches.
    """

    def __init__(self, shared: Collection[str]) -> None:
        super().__init__()
        self._shared = shared
        # Those of the current chunk.
        self._stream: PrivateStream | None = None
        self._seed = self._batch_number = 0
        # Those of the current run: its side, and how many shared and other seeds it has used.
        self._in_guide = True
        self._counts = {True: 0, False: 0}

    def begin(self, seed: int, batch_number: int) -> None:
        """Start a chunk, whose ``seed`` is the same for all batches. Call this in its sandbox."""
        self._stream, self._seed, self._batch_number = PrivateStream.innermost(), seed, batch_number

    @property
    def is_under_way(self) -> bool:
        """Whether this run is the chunk's own, and not an engine's check."""
        return self._stream is not None and PrivateStream.innermost() is self._stream

    def around(self, in_guide: bool) -> "SharedDraws":
        """The handler for a run of the guide or of the model, which is about to start."""
        self._in_guide, self._counts = in_guide, {True: 0, False: 0}
        self._reseed(is_shared=True)  # for what is drawn outside any site, as by a network
        return self

    def _pyro_sample(self, msg: Any) -> None:
        if not (self._in_guide and type(msg["fn"]) is dist.Delta):
            self._reseed(msg["name"] in self._shared)

    def _pyro_post_sample(self, msg: Any) -> None:
        if not self._in_guide:  # after a Bayesian layer's site, its weights are drawn
            self._reseed(bool(msg["infer"].get("shared_noise")))

    def _reseed(self, is_shared: bool) -> None:
        """Give the draws that follow a seed of their own, which is the batch's unless shared."""
        # Shared draws are counted apart, since batches may differ in how many others they have.
        self._counts[is_shared] += 1
        if self._stream is None or not self.is_under_way:
            return
        particles = current_particles()
        particle = particles if isinstance(particles, int) else None  # only the loop needs it
        owner = is_shared or self._batch_number
        key = self._seed, particle, self._in_guide, self._counts[is_shared], owner
        digits = hashlib.sha256(repr(key).encode()).hexdigest()
        self._stream.reseed(int(digits[:_HEX_DIGITS_OF_A_SEED], 16))
