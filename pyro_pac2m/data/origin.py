"""What a guide was trained on, as far as later data must be matched against it."""

import zlib
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pyro_pac2m.data.batches import Batches
from pyro_pac2m.tensors import tensors_in

#: Plain data: ``convert``, the frames' ``columns``, and the tensors' ``digests``.
Origin = dict[str, Any]
_ELEMENTS = 4096
_of_guide: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()


def origin_of(batches: Batches) -> Origin:
    """Call this once the batches have been read."""
    digests = digests_of(batches.single) if batches.single else set()
    return {"convert": batches.convert, "columns": dict(batches.columns), "digests": digests}


def remember(guide: Any, origin: Origin) -> None:
    """So that the functions that get only a guide can match their data too."""
    with suppress(TypeError):  # not every callable can be referred to weakly
        _of_guide[getattr(guide, "__self__", guide)] = origin


def recall(guide: Any) -> Origin | None:
    """The origin of the guide's last fit, if there was one."""
    with suppress(TypeError):
        return _of_guide.get(getattr(guide, "__self__", guide))
    return None


def batches_for(guide: Any, data: Any, convert: bool, name: str = "data") -> Batches:
    """The data, with their columns in the order of the guide's last fit.

    Other columns are no error here, since the guide may have been trained again by other means.
    """
    if isinstance(data, Batches):
        return data
    known = (recall(guide) or {}).get("columns", {})
    return Batches(data, name, convert, {f"trained {key}": names for key, names in known.items()})


def is_training_data(batches: Batches, origin: Origin | None) -> bool:
    """Whether every tensor among the data is one that the fit had."""
    if origin is None or batches.single is None:
        return False
    return origin["digests"] is None or digests_of(batches.single) <= origin["digests"]


def is_other_data(batches: Batches, origin: Origin | None) -> bool:
    """Whether the fit is known not to have had these data. Its batches leave no digests."""
    return bool(origin and origin["digests"]) and not is_training_data(batches, origin)


def digests_of(value: Any) -> set[tuple[Any, ...]]:
    """For each dense tensor, its shape and a checksum of evenly spaced elements."""
    return {_digest(tensor) for tensor in tensors_in(value) if tensor.layout is torch.strided}


def _digest(tensor: Tensor) -> tuple[Any, ...]:
    elements = tensor.detach().flatten()[:: tensor.numel() // _ELEMENTS + 1]
    return (*tensor.shape, zlib.crc32(elements.cpu().double().numpy().tobytes()))
