"""Lets a model write a random value into a tensor that all particles share, as in ``mean += z``."""

from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from pyro_pac2m._runtime import vmap
from pyro_pac2m._runtime.tensors import tensors_in

STALE_VIEW = "another view of this tensor has been written to"
OLDER_TENSOR = "this tensor is older than the run"


class Writes:
    """Gives each particle a copy of such a tensor, just before the write.

    Only memory that this run has made is copied. A write to any other, such as the data or a
    running total, would reach the next particle in the loop, and is refused.
    """

    def __init__(self, count: int) -> None:
        self._count, self._made = count, WeakSet[Any]()
        #: By the memory that has missed a write: the tensor as it was, and as it is now.
        self._left: dict[Any, tuple[Tensor, Tensor]] = {}

    @property
    def were_needed(self) -> bool:
        """Whether any tensor has been copied."""
        return bool(self._left)

    def call(self, func: Any, run: Any, args: Any, kwargs: Any) -> Any:
        """Call ``run``, which is the torch function ``func`` or its substitute."""
        first = _memory(args[0]) if args else None
        inputs = partial(tensors_in, [args, kwargs])
        is_stale = self._left and any(_memory(tensor) in self._left for tensor in inputs())
        if is_stale and not self._puts_back(func, args):
            raise RuntimeError(STALE_VIEW)
        if first is not None and _writes(func) and any(map(vmap.is_batched, inputs())):
            if first not in self._made:
                raise RuntimeError(OLDER_TENSOR)
            self._left[first] = vmap.spread(args[0], self._count), args[0]
        result = run(*args, **kwargs)
        if (memory := _memory(result)) not in (None, first) and _allocates(func):
            self._made.add(memory)
        return result

    def _puts_back(self, func: Any, args: Any) -> bool:
        """Whether this is the second half of ``a[key] += z``, which mends ``a``."""
        if func is not Tensor.__setitem__ or _memory(args[0]) not in self._left:
            return False
        old, new = self._left[_memory(args[0])]
        return args[2] is new and args[0][args[1]].is_set_to(old)


def _memory(value: Any) -> Any:
    """The storage itself, since an older one may get a new wrapper with the id of a dead one."""
    is_plain = isinstance(value, Tensor) and not vmap.is_batched(value)
    return value.untyped_storage() if is_plain and value.layout is torch.strided else None


@cache
def _writes(func: Any) -> bool:
    """By torch's convention for names. It passes ``+=`` on as ``add_``."""
    name = getattr(func, "__name__", "")
    return name in ("__setitem__", "__iand__", "__ior__") or name[-1:] == "_" != name[-2:-1]


def _allocates(func: Any) -> bool:
    """These may return memory that is older than the run, though not their first argument's."""
    return getattr(func, "__name__", "") not in ("__get__", "as_tensor", "asarray", "einsum")
