"""Keeps the values of tensors, so that runs at other values can be undone."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.invalid import without_validation
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m._runtime.sandbox import Quiet


class Snapshot:
    """The values that some tensors have now."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        self._values = [tensor.detach().clone() for tensor in self._tensors]

    def restore(self) -> None:
        """Give them those values again."""
        for tensor, value in zip(self._tensors, self._values, strict=True):
            tensor.data.copy_(value)
        torch.clear_autocast_cache()  # or autocast would go on using the old values


@contextmanager
def undone_by_errors(tensors: Iterable[Tensor]) -> Iterator[None]:
    """If the block raises, the tensors end as they were. After Ctrl-C they stay as they are."""
    before = Snapshot(tensors)
    try:
        yield
    except Exception:
        before.restore()
        raise


@contextmanager
def exploring(tensors: Iterable[Tensor], validates: bool = True) -> Iterator[None]:
    """For quiet runs at other values. The tensors and torch's random stream end as they were.

    :param validates: False turns Pyro's validation off, which saves a fifth of the time. Some
        invalid values then go unnoticed, such as a Poisson's negative rate where its count is zero.
    """
    before = Snapshot(tensors)
    try:
        with Restoring(), Quiet(), Seeded(0, only_torch=True), torch.enable_grad():
            with nullcontext() if validates else without_validation():
                yield
    finally:
        before.restore()
