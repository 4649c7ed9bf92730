"""Lets Python read a tensor's value, and has the graph check that it is the same each step.

This keeps argument validation, and branches on data, in force inside the graph.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from pyro_pac2m._internals import vmap

_READS_VALUES = {
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__),
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__),
}
# These read the tensors in a list out of the tracer's sight.
_READS_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}


class Assumptions(TorchFunctionMode):
    """Enter it with its ``hidden_reads``, then ask for the :meth:`conditions`."""

    def __init__(self) -> None:
        super().__init__()
        self._truths: list[Tensor] = []
        self._reads: list[tuple[Tensor, Tensor]] = []
        self.hidden_reads = _HiddenReads(self._reads)

    def conditions(self) -> list[Tensor]:
        # Not compared at the read itself, since tracing is off inside ``torch.Tensor([...])``.
        return self._truths + [(tensor == seen).all() for tensor, seen in self._reads]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch._is_all_true:
            return vmap.unbatch(args[0]).all()
        if func in _READS_LISTS:
            return _built_from_tensors(func(*args, **kwargs), [*args, *kwargs.values()])
        if func not in _READS_VALUES:
            return func(*args, **kwargs)
        tensor = args[0]
        with _disable_current_modes():
            result, seen = func(*args, **kwargs), tensor.detach().clone()
        if func is Tensor.__bool__:
            self._truths.append(tensor.any() if result else ~tensor.any())
        else:
            self._reads.append((tensor, seen))
        return result


class _HiddenReads(TorchDispatchMode):
    """Sees torch itself take a tensor for a number, as in ``torch.full(shape, tensor)``."""

    def __init__(self, reads: list[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self._reads = reads

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output not in func.tags:
            return func(*args, **(kwargs or {}))
        with _disable_current_modes():
            self._reads += [(arg, arg.clone()) for arg in args if isinstance(arg, Tensor)]
            return func(*args, **(kwargs or {}))


def _built_from_tensors(result: Tensor, arguments: list[Any]) -> Tensor:
    """``result`` anew, as a function of any tensors in the list that it was made from."""
    items = tree_leaves([a for a in arguments if isinstance(a, list | tuple)])
    if not any(isinstance(item, Tensor) for item in items):
        return result
    parts = (torch.as_tensor(item, dtype=result.dtype, device=result.device) for item in items)
    return torch.cat([part.detach().reshape(-1) for part in parts]).reshape(result.shape)
