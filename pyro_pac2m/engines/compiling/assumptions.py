"""Lets Python read a tensor's value, and has the graph check that it is the same each step.

This keeps argument validation, and branches on data, in force inside the graph.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_pac2m._runtime import vmap
from pyro_pac2m._runtime.dispatch import DispatchMode, is_all_true
from pyro_pac2m._runtime.tensors import READS_VALUES
from pyro_pac2m._runtime.tracing import untraced

#: These read the tensors in a list out of the sight of torch's tracer.
_READS_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}


class Assumptions(TorchFunctionMode):
    """Notes each value that Python reads from a tensor while a graph is traced.

    Enter it together with its ``hidden_reads``, and then ask for the :meth:`conditions`.
    """

    def __init__(self) -> None:
        super().__init__()
        #: The conditions of the branches that Python took.
        self._truths: list[Tensor] = []
        #: Each tensor that Python read as numbers, with the value that it had.
        self._reads: list[tuple[Tensor, Tensor]] = []
        self.hidden_reads = _HiddenReads(self._reads)

    def conditions(self) -> list[Tensor]:
        """What must be true for the graph to be right."""
        # Not compared at the read itself, since tracing is off inside ``torch.Tensor([...])``.
        return self._truths + [(tensor == seen).all() for tensor, seen in self._reads]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is is_all_true:
            return vmap.unbatch(args[0]).all()
        if func in _READS_LISTS:
            return _built_from_tensors(func(*args, **kwargs), [*args, *kwargs.values()])
        if func not in READS_VALUES:
            return func(*args, **kwargs)
        tensor = args[0]
        with untraced():
            result, seen = func(*args, **kwargs), tensor.detach().clone()
        if func is Tensor.__bool__:
            self._truths.append(tensor.any() if result else ~tensor.any())
        else:
            self._reads.append((tensor, seen))
        return result


class _HiddenReads(DispatchMode):
    """Sees torch itself take a tensor for a number, as in ``torch.full(shape, tensor)``."""

    def __init__(self, reads: list[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self._reads = reads

    def perform(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.data_dependent_output not in op.tags:
            return op(*args, **kwargs)
        with untraced():
            self._reads += [(arg, arg.clone()) for arg in args if isinstance(arg, Tensor)]
            return op(*args, **kwargs)


def _built_from_tensors(result: Tensor, arguments: list[Any]) -> Tensor:
    """``result`` anew, as a function of any tensors in the list that it was made from."""
    items = _leaves([a for a in arguments if isinstance(a, list | tuple)])
    if not any(isinstance(item, Tensor) for item in items):
        return result
    pieces = (torch.as_tensor(item, dtype=result.dtype, device=result.device) for item in items)
    return torch.cat([piece.detach().reshape(-1) for piece in pieces]).reshape(result.shape)


def _leaves(value: Any) -> list[Any]:
    is_nested = isinstance(value, list | tuple)
    return [leaf for item in value for leaf in _leaves(item)] if is_nested else [value]
