"""Cheaper arithmetic for Normal sites under vmap, where most of a network's step goes into them.

The loop never comes here, so the guard checks these shortcuts against Pyro's own log-probs.
"""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Independent

from pyro_pac2m._runtime import vmap
from pyro_pac2m._runtime.pyro_runtime import validates
from pyro_pac2m.engines.noise import FreshNoise

_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)


def draw(message: Any, noise: FreshNoise) -> bool:
    """Draw the site's value if it is a reparameterised Normal, and keep its standard noise."""
    fn = message["fn"]
    normal = _normal(fn)
    if normal is None or not fn.has_rsample or message["args"] or message["kwargs"]:
        return False
    return draw_from(message, noise.standard_normal(normal.loc))


def draw_from(message: Any, standard: Tensor) -> bool:
    """If the site is a Normal, give it the value for this plain ``[particles, *shape]`` noise."""
    if (normal := _normal(message["fn"])) is None:
        return False
    message["standard_noise"] = standard
    loc, scale = _plain(normal.loc), _plain(normal.scale)
    message["value"], message["done"] = vmap.batch(torch.addcmul(loc, standard, scale)), True
    return True


def log_prob(message: Any, fn: Any, in_guide: bool) -> Tensor | None:
    """The site's log-prob, or None if no shortcut applies."""
    if type(fn) is dist.MultivariateNormal:
        return _multivariate_log_prob(message, fn)
    normal, value = _normal(fn), message["value"]
    if normal is None or not isinstance(value, Tensor) or value.shape != normal.loc.shape:
        return None
    event_dims, scale = len(fn.event_shape), _plain(normal.scale)
    if in_guide and "standard_noise" in message:
        # The draw's dependence on loc and scale cancels in its own standardised value.
        return vmap.batch(_density(message["standard_noise"], scale, event_dims))
    if in_guide or not (vmap.is_batched(value) or vmap.is_batched(normal.loc)):
        return None
    plain = _plain(value), _plain(normal.loc), scale
    if not value.dtype == normal.loc.dtype == scale.dtype:
        return None
    if validates(normal) and message["is_observed"] and plain[0].isnan().any():
        return None  # Pyro has the message for it
    return vmap.batch(vmap.outside(_LogProb.apply, *plain, event_dims))


def _multivariate_log_prob(message: Any, fn: dist.MultivariateNormal) -> Tensor | None:
    """One solve for all the particles that share a covariance. vmap would copy it for each."""
    factor, value = fn.scale_tril, message["value"]
    if vmap.is_batched(factor) or factor.dim() != 2 or value.shape[-1:] != fn.event_shape:
        return None
    residual = value - fn.loc
    if not vmap.is_batched(residual) or residual.dtype != factor.dtype:
        return None
    residual = vmap.unbatch(residual)
    if validates(fn) and residual.isnan().any():
        return None  # Pyro has the message for it
    rows = residual.reshape(-1, len(factor))
    standard = torch.linalg.solve_triangular(factor.mT, rows, upper=True, left=False)
    return vmap.batch(_density(standard.reshape(residual.shape), factor.diagonal(), 1))


def _plain(tensor: Tensor) -> Tensor:
    """A site's tensors have one shape, so those that the particles share broadcast as they are."""
    return vmap.unbatch(tensor) if vmap.is_batched(tensor) else tensor


def _normal(fn: Any) -> dist.Normal | None:
    while type(fn) in (dist.Independent, Independent):
        fn = fn.base_dist
    return fn if type(fn) is dist.Normal else None


def _density(standard: Tensor, scale: Tensor, event_dims: int) -> Tensor:
    # The constant is a tensor, because torch converts a Python number anew in each operation.
    size = math.prod(standard.shape[standard.dim() - event_dims :])
    constant = standard.new_full((), -size * _LOG_ROOT_2PI)
    if not event_dims:
        return torch.addcmul(constant, standard, standard, value=-0.5).sub_(scale.log())
    event = list(range(-event_dims, 0))
    return constant.sub((standard * standard).sum(event), alpha=0.5).sub_(scale.log().sum(event))


class _LogProb(torch.autograd.Function):
    """A third of the passes over memory that autograd makes for ``Normal.log_prob``."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, loc: Tensor, scale: Tensor, event_dims: int) -> Tensor:
        narrow_scale = _unexpanded(scale, event_dims)
        standard = (value - loc).div_(narrow_scale)
        ctx.save_for_backward(value, loc, scale, standard)
        ctx.event_dims = event_dims
        return _density(standard, narrow_scale, event_dims)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        value, loc, scale, standard = ctx.saved_tensors
        if torch.is_grad_enabled():  # for second derivatives
            standard = (value - loc) / scale
        else:
            scale = _unexpanded(scale)
        needs_value, needs_loc, needs_scale, _ = ctx.needs_input_grad
        slope = gradient.reshape(gradient.shape + (1,) * ctx.event_dims) / scale
        by_value = standard * -slope if needs_value else None
        by_loc = standard * slope if needs_loc or needs_scale else None
        by_scale = (by_loc * standard).sub_(slope) if needs_scale else None
        return by_value, by_loc if needs_loc else None, by_scale, None


def _unexpanded(tensor: Tensor, kept_dims: int = 0) -> Tensor:
    """``tensor`` with size 1 wherever it only repeats itself, but for its last ``kept_dims``."""
    strides = tensor.stride()[: tensor.dim() - kept_dims]
    if 0 not in strides:
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]
