"""Tells which particles fail a distribution's validation, in one run under vmap."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_pac2m._runtime import vmap
from pyro_pac2m._runtime.dispatch import is_all_true, without_function_modes
from pyro_pac2m._runtime.invalid import is_validating


class FailedChecks(TorchFunctionMode):
    """Lets each validation pass, and notes the particles for which it would have failed.

    :param count: The number of particles in the run.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count
        #: The places of those particles in the run.
        self.places: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_check = func is is_all_true or func is Tensor.__bool__
        if not (is_check and is_validating()):
            return func(*args, **(kwargs or {}))
        with without_function_modes():
            is_valid = vmap.unbatch(args[0].all()).expand(self._count).tolist()
        self.places.update(place for place, passes in enumerate(is_valid) if not passes)
        return True
