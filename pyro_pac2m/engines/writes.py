"""Lets a model write a random value into a tensor that all particles share, as in ``mean += z``."""

from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from pyro_pac2m._runtime import vmap
from pyro_pac2m._runtime.tensors import tensors_in

#: The messages of the two refusals, by which ``obstacle`` knows them.
STALE_VIEW = "another view of this tensor has been written to"
OLDER_TENSOR = "this tensor is older than the run"


class Writes:
    """Gives each of ``count`` particles a copy of such a tensor, just before the write.

    Only memory that this run has made is copied. A write to any other, such as the data or a
    running total, would reach the next particle in the loop, and is refused.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        #: The memory that this run has allocated.
        self._made = WeakSet[Any]()
        #: By the memory that has missed a write: the tensor as it was, and as it is now.
        self._left: dict[Any, tuple[Tensor, Tensor]] = {}

    @property
    def were_needed(self) -> bool:
        """Whether any tensor has been copied."""
        return bool(self._left)

    def call(self, func: Any, run: Any, args: Any, kwargs: Any) -> Any:
        """Call ``run``, which is the torch function ``func`` or its substitute."""
        target = _memory(args[0]) if args else None
        inputs = partial(tensors_in, [args, kwargs])
        is_stale = self._left and any(_memory(tensor) in self._left for tensor in inputs())
        if is_stale and not self._puts_back(func, args):
            raise RuntimeError(STALE_VIEW)
        if target is not None and _writes(func) and any(map(vmap.is_batched, inputs())):
            if target not in self._made:
                raise RuntimeError(OLDER_TENSOR)
            self._left[target] = vmap.spread(args[0], self._count), args[0]
        result = run(*args, **kwargs)
        if (memory := _memory(result)) not in (None, target) and _allocates(func):
            self._made.add(memory)
        return result

    def _puts_back(self, func: Any, args: Any) -> bool:
        """Whether this is the second half of ``a[key] += z``, which mends ``a``."""
        if func is not Tensor.__setitem__ or _memory(args[0]) not in self._left:
            return False
        old, new = self._left[_memory(args[0])]
        return args[2] is new and args[0][args[1]].is_set_to(old)


def _memory(value: Any) -> Any:
    """The storage of a tensor that all particles share, or None for anything else.

    An id would not do, since an older storage may get a new wrapper with the id of a dead one.
    """
    is_plain = isinstance(value, Tensor) and not vmap.is_batched(value)
    return value.untyped_storage() if is_plain and value.layout is torch.strided else None


@cache
def _writes(func: Any) -> bool:
    """Whether the function writes in place, by its name. Torch passes ``+=`` on as ``add_``."""
    name = getattr(func, "__name__", "")
    ends_in_one_underscore = name.endswith("_") and not name.endswith("__")
    return ends_in_one_underscore or name in ("__setitem__", "__iand__", "__ior__")


def _allocates(func: Any) -> bool:
    """Whether a result that is no view of the first argument has new memory.

    The functions listed here may return memory that is older than the run.
    """
    return getattr(func, "__name__", "") not in ("__get__", "as_tensor", "asarray", "einsum")
