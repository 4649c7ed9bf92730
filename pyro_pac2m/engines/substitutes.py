"""Operations that vmap lacks, each with a substitute. The guard checks these like all the rest."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_pac2m._runtime import vmap
from pyro_pac2m._runtime.invalid import is_validating
from pyro_pac2m._runtime.pyro_runtime import DIRICHLET, SAFE_LOG
from pyro_pac2m._runtime.tensors import map_tensors, tensors_in
from pyro_pac2m._runtime.vmap import decomposed

#: The names of torch's recurrent layers.
RECURRENT = ("gru", "lstm", "rnn_tanh", "rnn_relu")


def _new(func: Any, template: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For ``Tensor.new``, with which ``rsample`` makes its buffers."""
    return func(vmap.unbatch(template), *args, **kwargs)


def _data(func: Any, tensor: Tensor) -> Tensor:
    """For ``Tensor.data``, which Pyro's enumeration reads."""
    return tensor.detach() if vmap.is_batched(tensor) else func(tensor)


def _is_valid(func: Any, tensor: Tensor) -> bool:
    """For ``bool(tensor)`` in a validation, which must then hold for all particles.

    Some distributions, and all in torch 2.6, validate with a plain ``if not valid.all()``.
    """
    return func(vmap.unbatch(tensor).all() if is_validating() else tensor)


def _set_item(func: Any, tensor: Tensor, key: Any, value: Any) -> Any:
    """For ``tensor[mask] = number``, as in ``Multinomial.log_prob``."""
    is_mask = isinstance(key, Tensor) and key.dtype is torch.bool and vmap.is_batched(key)
    if not (is_mask and isinstance(value, int | float)):
        return func(tensor, key, value)
    tensor.masked_fill_(key[(..., *[None] * (tensor.dim() - key.dim()))], value)


def _batch_norm(
    func: Any, x: Tensor, mean: Tensor | None, variance: Tensor | None, *args: Any, **kwargs: Any
) -> Tensor:
    """Each particle has its own batch statistics. The running ones take in their mean, once."""
    if not (kwargs["training"] and vmap.is_batched(x)) or mean is None or variance is None:
        return func(x, mean, variance, *args, **kwargs)
    result = func(x, None, None, *args, **kwargs)
    statistics = torch.var_mean(x.detach(), [0, *range(2, x.dim())])
    for running, now in zip((variance, mean), statistics, strict=True):
        running.lerp_(vmap.unbatch(now).mean(0).to(running), kwargs["momentum"])
    return result


def _recurrent_layer(kind: str, func: Any, *args: Any) -> Any:
    """For a recurrent layer that reads a latent: torch's own spelling in simple operations."""
    return decomposed(kind, *args) if any(map(vmap.is_batched, tensors_in(args))) else func(*args)


def _recurrent_cell(kind: str, func: Any, x: Tensor, state: Any, *weights: Tensor | None) -> Any:
    """A cell is a layer over one step in time."""
    given = [weight for weight in weights if weight is not None]
    if not any(map(vmap.is_batched, tensors_in([x, state, given]))):
        return func(x, state, *weights)
    start = map_tensors(lambda tensor: tensor[None], state)
    # One layer, without dropout, in one direction, and with time first.
    has_biases = len(given) > 2
    _, *end = decomposed(kind, x[None], start, given, has_biases, 1, 0.0, False, False, False)
    return tuple(tensor[0] for tensor in end) if kind == "lstm" else end[0][0]


def _safe_log(noise: Any, original: Any, x: Tensor) -> Tensor:
    """It works element by element, so it can run on all particles as on one tensor."""
    result = vmap.outside(original, vmap.unbatch(x))
    return vmap.batch(result) if vmap.is_batched(x) else result[0]


def _dirichlet(noise: Any, original: Any, concentration: Tensor) -> Tensor:
    """For the sampler of Dirichlet and Beta, which draws like any other random operation."""
    return noise.draw(original, concentration, reads_inputs=True)


#: Each substitute gets the original and its arguments.
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    Tensor.new: _new,
    Tensor.data.__get__: _data,  # type: ignore[attr-defined]
    Tensor.__bool__: _is_valid,
    Tensor.__setitem__: _set_item,
    torch.nn.functional.batch_norm: _batch_norm,
    **{getattr(torch, kind): partial(_recurrent_layer, kind) for kind in RECURRENT},
    **{getattr(torch, f"{kind}_cell"): partial(_recurrent_cell, kind) for kind in RECURRENT},
}
#: Old-style autograd functions. Each substitute also gets the engine's noise first.
AUTOGRAD_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {DIRICHLET: _dirichlet, SAFE_LOG: _safe_log}
