"""Torch's recurrent layers, spelled in plain operations that vmap can run.

Torch keeps these spellings for its compiler, with no public route to them. If one is missing, a
model whose recurrent layer holds or reads a latent runs in the loop.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor


def decomposed(kind: str, *args: Any) -> Any:
    """``torch.gru(*args)`` for the kind "gru", and likewise "lstm", "rnn_tanh" and "rnn_relu"."""
    is_packed = isinstance(args[1], Tensor) and not args[1].is_floating_point()
    if kind == "lstm" and not is_packed:
        return _lstm(*args)
    overload = getattr(getattr(torch.ops.aten, kind), "data" if is_packed else "input")
    return import_module("torch._decomp").decomposition_table[overload](*args)


def _lstm(x: Tensor, state: Any, params: Any, has_biases: bool, *options: Any) -> Any:
    """Torch's own spelling would choose a fused kernel, which has no gradient under vmap."""
    parts = import_module("torch._decomp.decompositions")
    layers = parts.gather_params(params, has_biases, state[0].size(2) != state[1].size(2))
    starts = list(zip(*state, strict=True))
    output, ends = parts._rnn_helper(x, starts, layers, has_biases, *options, parts.one_layer_lstm)
    hidden, cells = map(torch.stack, zip(*ends, strict=True))
    return output, hidden.view_as(state[0]), cells.view_as(state[1])  # torch 2.6 adds a dim
