"""Readies a guide that has never been called, and a network's batch norms, for a score."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import pyro
from pyro.infer.autoguide import AutoGuide
from torch import nn

from pyro_pac2m._internals.pyro_runtime import copy_of_autoguide, without_sites
from pyro_pac2m.isolation.random_state import PrivateStream
from pyro_pac2m.isolation.reachable import Reachable
from pyro_pac2m.scoring.recording import record
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.structure.program import Call


def set_up(call: Call, request: Request) -> None:
    """It would take the site that is to be predicted for a latent, and give it new parameters."""
    guide = call.guide
    if not isinstance(guide, AutoGuide) or guide.prototype_trace is not None:
        return
    hidden: frozenset[str] = frozenset()
    if request.predicts and _untrained(call, hidden):
        alone = call._replace(guide=lambda *args, **kwargs: None)
        hidden = record(alone, replace(request, past=None)).outcomes
        if names := _untrained(call, hidden):
            raise ValueError(
                f"This guide has never been called, and on these data it would need the parameter "
                f"'{names[0]}', which the store lacks or has in another shape. Call it once on the "
                "training data, as in guide(*train), before you predict."
            )
    with suppress(Exception), PrivateStream(), without_sites(guide, hidden):
        guide(*call.args, **call.kwargs)  # the recording reports errors


def _untrained(call: Call, hidden: frozenset[str]) -> list[str]:
    """The parameters that the guide would not find, where the store has others of its own."""
    stored = {name: param.shape for name, param in pyro.get_param_store().named_parameters()}
    with suppress(Exception), PrivateStream(), pyro.get_param_store().scope():
        guide = copy_of_autoguide(call.guide)
        with without_sites(guide, hidden):
            guide(*call.args, **call.kwargs)
        held, made = set(guide.parameters()), pyro.get_param_store().named_parameters()
        wanted = {name: param.shape for name, param in made if param in held}
        if stored.keys() & wanted.keys():
            return [name for name, shape in wanted.items() if stored.get(name) != shape]
    return []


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
