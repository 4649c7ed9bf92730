"""Finds and replaces the tensors inside tuples, lists and dicts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

#: The methods through which Python reads a tensor's value.
READS_VALUES = {
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__),
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__),
}


def tensor_of(value: Any) -> Tensor:
    """The value as a tensor. Unlike ``torch.as_tensor``, this never moves one to the default
    device.
    """
    return value if isinstance(value, Tensor) else torch.as_tensor(value)


def leaves_in(value: Any) -> Iterator[Any]:
    """Each item inside the value that is no tuple, list or mapping, in order."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves_in(item)
    else:
        yield value


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Each tensor inside tuples, lists and dicts, in order.

    It does not use :func:`leaves_in`, which is slower, since the modes call it on every operation.
    """
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def map_tensors(function: Callable[[Any], Any], value: Any, kind: Any = Tensor) -> Any:
    """A copy of the containers, with ``function`` applied to each tensor or other ``kind``."""
    if isinstance(value, kind):
        return function(value)
    if type(value) is dict:
        return {key: map_tensors(function, item, kind) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, item, kind) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_tensors(function, item, kind) for item in value))
    return value


@contextmanager
def default_dtype(dtype: torch.dtype | None) -> Iterator[None]:
    """In the block, this is torch's default dtype. None leaves the default as it is."""
    outer = torch.get_default_dtype()
    try:
        torch.set_default_dtype(dtype or outer)
        yield
    finally:
        torch.set_default_dtype(outer)
