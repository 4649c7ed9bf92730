"""Gives a plate other rows than its ``subsample_size`` asks for. Pyro has no public way to."""

import inspect
from typing import Any

from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor


def set_plate_rows(message: Any, indices: Tensor) -> None:
    """Make the plate that is sending ``message`` from its constructor take just ``indices``.

    It keeps its full size, and so scales its sites up from that many rows. The constructor checks
    a handler's indices against ``subsample_size``. So it gets some that pass, and this one object
    is corrected by the constructor's last assignment.
    """
    frame: Any = inspect.currentframe()
    while frame.f_code is not SubsampleMessenger.__init__.__code__:
        frame = frame.f_back
    plate = frame.f_locals["self"]
    cls = type(plate)

    def finish(self: Any, given: Tensor | None) -> None:
        if given is not None:
            self.__class__ = cls
            self.subsample_size, self._indices = len(indices), indices

    # For the rest of its constructor, the plate has a class that sees the assignment of _indices.
    plate.__class__ = type(cls.__name__, (cls,), {"_indices": property(None, finish)})
    placeholder = range(message["fn"].subsample_size or 1)
    message.update(value=placeholder, done=True, stop=True)
