"""Gives every loss of a comparison the same minibatches."""

import copy
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from pyro_pac2m._internals import vmap
from pyro_pac2m.losses import PointwiseLoss
from pyro_pac2m.messages import warn


def arrange(losses: dict[str, Any], model_subsamples: bool) -> tuple[dict[str, Any], bool]:
    """The losses to run, and whether each step needs :class:`SameBatches` around it.

    A compiled step allows no handler around it. Losses that draw alike need none, since one seed
    gives them the same batches.
    """
    compiled = [
        name for name, loss in losses.items() if isinstance(loss, PointwiseLoss) and loss.compile
    ]
    if not compiled:
        return losses, True
    draws = {
        (loss.num_particles, loss.vectorize_particles, loss.particle_chunk)
        if isinstance(loss, PointwiseLoss)
        else None
        for loss in losses.values()
    }
    if len(draws) == 1 or not model_subsamples:
        return losses, False
    warn(
        "compile=True is set, but steps run eagerly, because these losses would draw different "
        "minibatches. Use this package's losses with one num_particles (the ELBO is "
        "PAC2Bayes(variance_weight=0)), or pass batches in place of subsample_size."
    )
    losses = copy.deepcopy(losses)
    for name in compiled:
        losses[name].compile = False
    return losses, True


class SameBatches(Messenger):
    """Makes a step's minibatch depend on the seed and the step alone, whatever the loss."""

    def __init__(self, seed: int, step: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(hash((seed, step)) % 2**63)
        self._indices: dict[str, Any] = {}

    def _pyro_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            return
        name, size, batch_size = msg["name"], msg["fn"].size, msg["fn"].subsample_size
        if msg["value"] is not None and not msg["done"]:  # the user's own indices
            self._indices[name] = msg["value"]
            return
        if name not in self._indices and batch_size is not None and batch_size < size:
            order = vmap.outside(
                lambda: torch.randperm(size, generator=self._generator, device="cpu")
            )
            self._indices[name] = order[:batch_size].to(msg["fn"].device)
        if name in self._indices and (msg["done"] or batch_size is not None):
            msg["value"], msg["done"] = self._indices[name], True
