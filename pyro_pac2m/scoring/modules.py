"""Keeps a point's score from depending on its batch through batch norm."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from pyro_pac2m.isolation.reachable import Reachable

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def training_norms(roots: Any) -> list[nn.Module]:
    """The batch norms that have running statistics, and would use those of the batch."""
    found = (item for item in Reachable([roots]).objects if isinstance(item, _BATCH_NORMS))
    return [norm for norm in found if norm.training and norm.track_running_stats]


@contextmanager
def in_eval_mode(modules: list[nn.Module]) -> Iterator[None]:
    """For modules that are in training mode."""
    try:
        for module in modules:
            module.eval()
        yield
    finally:
        for module in modules:
            module.train()
