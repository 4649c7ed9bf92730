"""Makes a model that was written for training show each test point once, as it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.reparam_messenger import ReparamMessenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_pac2m.structure.dependencies import tensors_in
from pyro_pac2m.structure.distributions import core


class PlateDoesNotFit(ValueError):
    def __init__(self, name: str, size: int, found: str) -> None:
        super().__init__(
            f"Plate '{name}' has size {size}, which does not fit the data being scored ({found}). "
            f"Take its size from the data, as in pyro.plate('{name}', len(x))."
        )


@contextmanager
def whole_data(is_widened: Callable[[str], bool]) -> Iterator[None]:
    """Lift ``subsample_size`` from plates, and reparameterisers from observed sites.

    Neither is open to a handler: a plate checks its indices against its own argument, and
    reparameterisers drop the Jacobian of an observation, which would shift its score.
    """
    subsample, reparameterise = SubsampleMessenger._subsample, ReparamMessenger._pyro_sample

    def widened(name: str, size: Any, batch_size: Any, given: Any, *rest: Any) -> Any:
        is_lifted = given is None and is_widened(name)
        return subsample(name, size, None if is_lifted else batch_size, given, *rest)

    def latents_only(handler: ReparamMessenger, msg: Any) -> None:
        if not msg["is_observed"] or isinstance(core(msg["fn"]), dist.Stable):
            reparameterise(handler, msg)

    with patch.object(SubsampleMessenger, "_subsample", staticmethod(widened)):
        with patch.object(ReparamMessenger, "_pyro_sample", latents_only):
            yield


class RunMonitor(TorchFunctionMode):
    """Watches a plain run: how it uses its plates' indices, and how much it allocates."""

    def __init__(self) -> None:
        super().__init__()
        self.messenger = _PlateLog(self)
        #: By id, each plate's indices, with the plate's name and size.
        self.plates: dict[int, tuple[Tensor, str, int]] = {}
        self.indexing_plates: set[str] = set()
        #: Plates whose indices picked rows from a tensor of another length, with both lengths.
        self.misfits: dict[str, tuple[int, int]] = {}
        self.allocated = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name not in ("__get__", "size", "__len__", "dim"):
            for tensor in tensors_in([args, kwargs]):
                if id(tensor) in self.plates:
                    _, plate, size = self.plates[id(tensor)]
                    self.indexing_plates.add(plate)
                    length = _indexed_length(name, args, tensor)
                    if length not in (None, size):
                        self.misfits[plate] = (size, length)
        result = func(*args, **(kwargs or {}))
        for output in tensors_in(result):
            if output._base is None and output.layout is torch.strided:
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


class _PlateLog(Messenger):
    def __init__(self, monitor: RunMonitor) -> None:
        super().__init__()
        self._monitor = monitor

    def _pyro_sample(self, msg: Any) -> None:
        msg["indices_were_given"] = msg["value"] is not None

    def _pyro_post_sample(self, msg: Any) -> None:
        if site_is_subsample(msg) and not msg["indices_were_given"]:
            self._monitor.plates[id(msg["value"])] = (msg["value"], msg["name"], msg["fn"].size)
