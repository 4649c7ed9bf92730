"""Extra runs of a model that leave no trace."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from pyro_pac2m.isolation.random_state import preserved_random_state
from pyro_pac2m.isolation.reachable import Reachable
from pyro_pac2m.structure.program import Call
from pyro_pac2m.structure.stacking import same_values

# Running statistics are small; a tensor above this size is taken to be data, and not copied.
_MAX_COPIED = 100_000


@contextmanager
def sandbox(call: Call) -> Iterator[None]:
    """Silence warnings, and afterwards put back random state, counters and running statistics."""
    reachable = Reachable(call)
    slots = [slot for slot in reachable.slots if _is_running_state(slot.value)]
    copies = [
        (slot.value, slot.value.clone())
        for slot in slots
        if isinstance(slot.value, Tensor) and slot.value.numel() <= _MAX_COPIED
    ]
    try:
        with preserved_random_state(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for tensor, copy in copies:
            if tensor.shape == copy.shape and not same_values(tensor, copy):
                tensor.data.copy_(copy)
        for slot in slots:
            now = slot.now()
            if now is not slot.value and type(now) is type(slot.value):
                slot.container[slot.key] = slot.value
        for container, length in reachable.containers:
            if type(container) is list:
                del container[length:]


def _is_running_state(value: object) -> bool:
    if type(value) is Tensor:
        is_dense = value.layout is torch.strided and 0 not in value.stride()
        return is_dense and not value.requires_grad
    return type(value) in (int, float)
