"""Checks indices in Python, for runs of a model on arguments that its author never meant.

On the CPU an index out of bounds raises an error. On CUDA it ends the process's use of the device.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pyro_pac2m._runtime.dispatch import DispatchMode, traits_of

#: The operations that take a list of ``indices``, one for each dim, in which -1 is the last entry.
_ADVANCED_INDEXING = {"index", "index_put", "_index_put_impl", "_unsafe_index"}


class CheckedIndices(DispatchMode):
    """Raises IndexError for an index out of bounds, before any kernel has seen it."""

    def perform(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        traits = traits_of(op)
        for index, least, size in _indices(traits.name.rstrip("_"), traits.named(args, kwargs)):
            if not index.is_meta and bool(((index < least) | (index >= size)).any()):
                raise IndexError(f"an index of {traits.name} is out of bounds for size {size}")
        return op(*args, **kwargs)


def _indices(name: str, arguments: dict[str, Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Each tensor of positions that the operation takes, with the least and the number allowed."""
    table, index = arguments.get("self"), arguments.get("index")
    if name in ("embedding", "_embedding_bag"):
        yield arguments["indices"], 0, len(arguments["weight"])
    elif not isinstance(table, Tensor):
        return
    elif name in _ADVANCED_INDEXING:
        dim = 0
        for part in arguments["indices"]:
            is_mask = part is not None and part.dtype in (torch.bool, torch.uint8)
            if part is not None and not is_mask and dim < table.dim():
                yield part, -table.shape[dim], table.shape[dim]
            dim += part.dim() if is_mask else 1
    elif name in ("take", "put") and isinstance(index, Tensor):
        yield index, -table.numel(), table.numel()
    elif isinstance(index, Tensor) and "dim" in arguments and table.dim():  # gather, scatter, ...
        size = table.shape[arguments["dim"]]
        yield index, -size if name == "index_fill" else 0, size
