"""Gives a plate other rows than its ``subsample_size`` asks for. Pyro has no public way to.

It relies on the order of Pyro's ``SubsampleMessenger.__init__``, which does three things:

1. It sends a sample message for its indices, checks their number against ``subsample_size``, and
   stores that size.
2. It calls its parent's constructor, which sets ``_indices`` to None.
3. It sets ``_indices`` to the message's value.

The check would refuse our rows. So the message gets a placeholder that passes, and the last
assignment is caught to put in the real rows and their number.
"""

import inspect
from typing import Any

from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor


def set_plate_rows(message: Any, indices: Tensor) -> None:
    """Make the plate that is sending ``message`` from its constructor take just ``indices``.

    It keeps its full size, and so scales its sites up from that many rows. Only this one plate
    object is changed.

    :param message: The plate's subsample message, in a handler's ``_pyro_sample``. It is stopped
        here, so that no handler further out sees the placeholder.
    :param indices: The rows that the plate is to have, of any number.
    """
    plate = _plate_under_construction(message["name"])
    own_class = type(plate)

    def set_indices(self: Any, assigned: Any) -> None:
        if assigned is None:  # the parent's constructor, and not yet the last assignment
            return
        self.__class__ = own_class
        self.subsample_size, self._indices = len(indices), indices

    # For the rest of its constructor, the plate has a class that sees the assignment of _indices.
    watching = {"_indices": property(fset=set_indices)}
    plate.__class__ = type(own_class.__name__, (own_class,), watching)
    # Only the placeholder's length is read. Without a subsample_size, any length passes.
    asked_for = message["fn"].subsample_size
    placeholder = range(1 if asked_for is None else asked_for)
    message.update(value=placeholder, done=True, stop=True)


def _plate_under_construction(name: str) -> Any:
    """Find the plate on the call stack, since its message does not refer to it."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is SubsampleMessenger.__init__.__code__:
            return frame.f_locals["self"]
        frame = frame.f_back
    raise RuntimeError(
        f"The rows of the plate '{name}' cannot be set, because they were not asked for by the "
        "constructor of pyro.plate. Use pyro.plate itself, and a version of Pyro that pyro_pac2m "
        "supports."
    )
