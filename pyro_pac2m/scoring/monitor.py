"""Watches a plain run of a model: how it uses its plates' indices, and what it allocates."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_pac2m._internals.dispatch import base_of
from pyro_pac2m.scoring.handlers import WholePlates
from pyro_pac2m.tensors import tensors_in


class Monitor(TorchFunctionMode):
    """Enter it inside ``plates``."""

    def __init__(self, plates: WholePlates) -> None:
        super().__init__()
        self.plates = plates.plates
        self.indexing_plates: set[str] = set()
        #: Plates whose indices picked rows from a tensor of another length, with that length.
        self.misfits: dict[str, int] = {}
        self.allocated = 0
        self.calls_autograd = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self.calls_autograd |= name in ("grad", "backward")
        if name not in ("__get__", "size", "__len__", "dim"):
            given = set(map(id, tensors_in([args, kwargs])))
            for plate, (size, indices) in self.plates.items():
                if id(indices) in given:
                    self.indexing_plates.add(plate)
                    if (length := _indexed_length(name, args, indices)) not in (None, size):
                        self.misfits[plate] = length or 0
        result = func(*args, **(kwargs or {}))
        for output in tensors_in(result):
            if base_of(output) is None and output.layout is torch.strided:
                self.allocated += output.nbytes
        return result


def _indexed_length(operation: str, args: Any, index: Tensor) -> int | None:
    if operation == "index_select" and len(args) == 3:
        return int(args[0].shape[args[1]])
    if operation != "__getitem__" or args[0] is index:
        return None
    keys = [k for k in (args[1] if isinstance(args[1], tuple) else [args[1]]) if k is not None]
    at = next((i for i, key in enumerate(keys) if key is index), None)
    if at is None:
        return None
    return int(args[0].shape[at - len(keys) if any(k is ... for k in keys[:at]) else at])
