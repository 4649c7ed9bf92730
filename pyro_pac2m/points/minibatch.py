"""The handlers that give all the particles of a step one and the same minibatch.

The losses compare the particles point by point, so each must see the same rows.
"""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.replay_messenger import ReplayMessenger
from pyro.poutine.util import site_is_subsample

from pyro_pac2m._runtime import vmap
from pyro_pac2m._runtime.messages import warn
from pyro_pac2m._runtime.pyro_runtime import HANDLERS
from pyro_pac2m._runtime.tensors import tensor_of
from pyro_pac2m.points.sites import PARTICLE_PLATE


def different_data(where: str) -> ValueError:
    """The error for particles of one step that saw different data."""
    return ValueError(
        f"The particles saw different data at {where}, but the loss compares them point by "
        "point. The model or guide probably draws its own minibatch. Let Pyro draw it, with "
        "`pyro.plate(name, size, subsample_size=...) as index`, or draw it outside and pass "
        "it in as an argument."
    )


def picks_rows(msg: Any) -> bool:
    """Whether the message holds a plate's indices of rows.

    Floats index nothing: Pyro reads only their length.
    """
    value = msg["value"]
    return site_is_subsample(msg) and not (torch.is_tensor(value) and value.is_floating_point())


def is_guides_draw(msg: Any) -> bool:
    """From a handler around a training run: whether the site is a latent that the guide draws."""
    return not (msg["is_observed"] or msg.get("is_in_model") or site_is_subsample(msg))


class DrawnOnce(Messenger):
    """A handler that draws something once in a step, and gives it to every run of that step."""

    def __init__(self) -> None:
        super().__init__()
        #: What has used its random numbers. A repeated run forgets its own entries, and so draws
        #: for them again and throws that away. Its other draws then come out the same as before.
        self.drawn: set[Hashable] = set()


class Minibatch(DrawnOnce):
    """Draws each plate's indices once, and gives them to every run inside it.

    :param like: Another such handler, whose indices this one starts with.
    """

    def __init__(self, like: "Minibatch | None" = None) -> None:
        super().__init__()
        #: By a plate's name, size and subsample_size.
        self.indices: dict[tuple[str, int, int | None], Any] = dict(like.indices) if like else {}

    def _pyro_sample(self, msg: Any) -> None:
        if not picks_rows(msg) or msg["name"] == PARTICLE_PLATE:
            return
        fn, given = msg["fn"], msg["value"]
        size = fn.subsample_size
        key = (msg["name"], int(fn.size), None if size is None else int(size))
        if given is not None:  # by the user, or if it is done, by an inner handler
            if not msg["done"] and not _same(given, self.indices.setdefault(key, given)):
                raise different_data(f"plate '{msg['name']}'")
            return
        if key not in self.drawn:
            self.drawn.add(key)
            self.indices.setdefault(key, vmap.outside(fn.sample))
        msg["value"], msg["done"] = self.indices[key], True


class SeededBatches(Messenger):
    """Makes a step's minibatch depend on the seed and the step alone, whatever the loss."""

    def __init__(self, seed: int, step: int) -> None:
        super().__init__()
        self._seed = hash((seed, step)) % 2**63  # a generator takes no larger seed
        self._generator: torch.Generator | None = None
        #: By a plate's name.
        self.indices: dict[str, Any] = {}
        #: For each plate whose rows were drawn here: its size, its subsample_size and its device.
        self.drawn: dict[str, tuple[int, int, Any]] = {}

    @classmethod
    def active(cls) -> "SeededBatches | None":
        """The one around the current step, if any."""
        return next((handler for handler in HANDLERS if isinstance(handler, cls)), None)

    def rows(self, name: str, plate: tuple[int, int, Any]) -> torch.Tensor:
        """The indices of this step's minibatch for the plate ``name``.

        :param plate: Its size, its subsample_size and its device.
        """
        if name not in self.indices:
            size, batch_size, device = self.drawn[name] = plate
            self._generator = self._generator or torch.Generator().manual_seed(self._seed)
            draw = partial(torch.randperm, size, generator=self._generator, device="cpu")
            self.indices[name] = vmap.outside(draw)[:batch_size].to(device)
        return self.indices[name]

    def _pyro_sample(self, msg: Any) -> None:
        if not picks_rows(msg):
            return
        name, size, batch_size = msg["name"], msg["fn"].size, msg["fn"].subsample_size
        if msg["value"] is not None and not msg["done"]:  # the user's own indices
            self.indices[name] = msg["value"]
            return
        if batch_size is not None and batch_size < size:
            self.rows(name, (size, batch_size, msg["fn"].device))
        if name in self.indices and (msg["done"] or batch_size is not None):
            msg["value"], msg["done"] = self.indices[name], True


class ReplayGuide(ReplayMessenger):
    """Pyro's replay, with a warning where the guide's minibatch overrides the model's."""

    def _pyro_sample(self, msg: Any) -> None:
        given, msg["is_in_model"] = msg["value"], True
        super()._pyro_sample(msg)
        is_replaced = given is not None and msg["value"] is not given and site_is_subsample(msg)
        if is_replaced and not vmap.is_active() and not _same(given, msg["value"]):
            warn(
                f"The model gives plate '{msg['name']}' its rows, but the guide draws other rows "
                "for it, and those override the model's. The latents then belong to other rows "
                "than the data. Give the guide's plate the same subsample: for an autoguide, pass "
                "create_plates, a function of the model's arguments that returns the plate."
            )


def _same(first: Any, second: Any) -> bool:
    """Whether two plates' indices are equal. Those that differ between particles never are."""
    if isinstance(first, torch.Tensor) and vmap.is_batched(first):
        return False
    return first is second or torch.equal(tensor_of(first), tensor_of(second))
