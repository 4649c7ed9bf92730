"""Readies a guide that has never been called, and the modes of its networks, for a score."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import pyro
from pyro.infer.autoguide import AutoGuide
from torch import nn

from pyro_pac2m._runtime.pyro_runtime import copy_of_autoguide, without_sites
from pyro_pac2m._runtime.random_state import PrivateStream
from pyro_pac2m._runtime.reachable import Reachable
from pyro_pac2m.points.call import Call
from pyro_pac2m.scoring.recording import record
from pyro_pac2m.scoring.request import Request

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def set_up(call: Call, request: Request) -> None:
    """Call an autoguide that has never been called, so that it finds its parameters in the store.

    Left to itself, it would take a site that is to be predicted for a latent and give it new
    parameters. So such sites are hidden from it.
    """
    guide = call.guide
    if not isinstance(guide, AutoGuide) or guide.prototype_trace is not None:
        return
    hidden: frozenset[str] = frozenset()
    if request.predicts and _missing_parameters(call, hidden):
        without_guide = call._replace(guide=lambda *args, **kwargs: None)
        hidden = record(without_guide, replace(request, past=None)).outcomes
        if names := _missing_parameters(call, hidden):
            raise ValueError(
                f"This guide has never been called, and on these data it would need the parameter "
                f"'{names[0]}', which the store lacks or has in another shape. Call it once on the "
                "training data, as in guide(*train), before you predict."
            )
    # The recording that follows meets any error again, and reports it with its cause.
    with suppress(Exception), PrivateStream(), without_sites(guide, hidden):
        guide(*call.args, **call.kwargs)


def _missing_parameters(call: Call, hidden: frozenset[str]) -> list[str]:
    """The parameters that the guide would not find, where the store has others of its own.

    :param hidden: The sites that the guide is not to see.
    """
    stored = {name: param.shape for name, param in pyro.get_param_store().named_parameters()}
    # A guide that cannot be copied or run shows no missing parameter. The recording runs the real
    # one, and reports its error.
    with suppress(Exception), PrivateStream(), pyro.get_param_store().scope():
        guide = copy_of_autoguide(call.guide)
        with without_sites(guide, hidden):
            guide(*call.args, **call.kwargs)
        held, made = set(guide.parameters()), pyro.get_param_store().named_parameters()
        wanted = {name: param.shape for name, param in made if param in held}
        if stored.keys() & wanted.keys():
            return [name for name, shape in wanted.items() if stored.get(name) != shape]
    return []


def modules_in_training(roots: Any) -> list[nn.Module]:
    """The modules in training mode that ``roots``, such as a model and its guide, can reach."""
    found = Reachable.of(roots).objects
    return [item for item in found if isinstance(item, nn.Module) and item.training]


def _mixes_rows(module: nn.Module) -> bool:
    """Whether it has running statistics, and in training mode uses those of the batch."""
    return isinstance(module, _BATCH_NORMS) and module.track_running_stats


@contextmanager
def in_eval_mode(modules: list[nn.Module], request: Request) -> Iterator[None]:
    """In the block, the batch norms among ``modules`` are in eval mode.

    Under the request's ``eval_mode``, all of the modules are.
    """
    chosen = [m for m in modules if m.training and (request.eval_mode or _mixes_rows(m))]
    try:
        for module in chosen:
            module.training = False  # train() would also wake the parts that the user has frozen
        yield
    finally:
        for module in chosen:
            module.training = True
