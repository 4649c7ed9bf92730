"""Cheaper arithmetic for the commonest distributions under vmap.

Most of a network's step goes into its Normal sites, and most of a regression's into its likelihood.
The functions here work on the plain tensors behind vmap's, and make fewer passes over them. The
loop never comes here, so the guard checks these shortcuts against Pyro's own log-probs.
"""

import math
from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from pyro.ops.special import log_binomial
from torch import Tensor
from torch.distributions import Independent
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from pyro_pac2m._runtime import vmap
from pyro_pac2m._runtime.pyro_runtime import validates
from pyro_pac2m.engines.noise import FreshNoise

_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)
#: Up to this many numbers, calling an autograd function costs more than its fewer passes save.
_SMALL_SIZE = 4096
#: Above this, ``softplus(x)`` is ``x`` to the last digit even in double precision.
_SOFTPLUS_IS_LINEAR = 40.0


def draw_normal(message: Any, noise: FreshNoise) -> bool:
    """Draw the site's value if it is a reparameterised Normal, and return whether it was."""
    fn = message["fn"]
    normal = _normal_inside(fn)
    if normal is None or not fn.has_rsample or message["args"] or message["kwargs"]:
        return False
    return draw_normal_from(message, noise.standard_normal(normal.loc))


def draw_normal_from(message: Any, standard: Tensor) -> bool:
    """If the site is a Normal, give it the value for this noise, and return whether it was.

    :param standard: Plain standard normal noise, ``[particles, *shape]``. The message keeps it, for
        :func:`log_prob`.
    """
    if (normal := _normal_inside(message["fn"])) is None:
        return False
    message["standard_noise"] = standard
    loc, scale = _plain(normal.loc), _plain(normal.scale)
    message["value"], message["done"] = vmap.batch(torch.addcmul(loc, standard, scale)), True
    return True


def log_prob(message: Any, fn: Any, in_guide: bool) -> Tensor | None:
    """The log-prob of the message's value under ``fn``, or None if no shortcut applies.

    It is None for a value that would fail validation too, since Pyro has the message for that.
    """
    if not isinstance(message["value"], Tensor):
        return None
    if type(fn) is dist.MultivariateNormal:
        return _multivariate_log_prob(message["value"], fn)
    if type(fn) in _OF_LOGITS and not in_guide:
        return _log_prob_of_successes(message["value"], fn)
    return _normal_log_prob(message, fn, in_guide)


def _normal_log_prob(message: Any, fn: Any, in_guide: bool) -> Tensor | None:
    normal, value = _normal_inside(fn), message["value"]
    if normal is None or value.shape != normal.loc.shape:
        return None
    event_dims, scale = len(fn.event_shape), _plain(normal.scale)
    if in_guide and "standard_noise" in message:
        # The draw's dependence on loc and scale cancels in its own standardised value.
        return vmap.batch(_density(message["standard_noise"], scale, event_dims))
    if in_guide or not (vmap.is_batched(value) or vmap.is_batched(normal.loc)):
        return None
    value, loc = _plain(value), _plain(normal.loc)
    if not value.dtype == loc.dtype == scale.dtype:
        return None
    if validates(normal) and message["is_observed"] and value.isnan().any():
        return None
    if max(value.numel(), loc.numel()) <= _SMALL_SIZE:
        return vmap.batch(_density((value - loc) / scale, scale, event_dims))
    return vmap.batch(vmap.outside(_NormalLogProb.apply, value, loc, scale, event_dims))


def _multivariate_log_prob(value: Tensor, fn: dist.MultivariateNormal) -> Tensor | None:
    """One solve for all the particles that share a covariance. vmap would copy it for each."""
    factor = fn.scale_tril
    if vmap.is_batched(factor) or factor.dim() != 2 or value.shape[-1:] != fn.event_shape:
        return None
    residual = value - fn.loc
    if not vmap.is_batched(residual) or residual.dtype != factor.dtype:
        return None
    residual = vmap.unbatch(residual)
    if validates(fn) and residual.isnan().any():
        return None
    vectors = residual.reshape(-1, len(factor))
    standard = torch.linalg.solve_triangular(factor.mT, vectors, upper=True, left=False)
    return vmap.batch(_density(standard.reshape(residual.shape), factor.diagonal(), 1))


def _log_prob_of_successes(value: Tensor, fn: Any) -> Tensor | None:
    """For Bernoulli and Binomial data, of which only the logits differ between the particles."""
    logits, trials = fn.logits, getattr(fn, "total_count", value)
    if not vmap.is_batched(logits) or vmap.is_batched(value) or vmap.is_batched(trials):
        return None
    if value.shape != logits.shape or value.dtype != logits.dtype:
        return None
    if validates(fn) and not fn.support.check(value).all():
        return None
    # vmap's ``x @ w`` leaves the particles last in memory, which slows all that follows.
    logits = vmap.unbatch(logits).contiguous()
    return vmap.batch(vmap.outside(_OF_LOGITS[type(fn)], fn, logits, value))


def _bernoulli(fn: dist.Bernoulli, logits: Tensor, value: Tensor) -> Tensor:
    """Torch's own formula, in the one operation that vmap would take apart into ten."""
    return -binary_cross_entropy_with_logits(logits, value.expand_as(logits), reduction="none")


def _binomial(fn: dist.Binomial, logits: Tensor, value: Tensor) -> Tensor:
    """Pyro's own formula, with a softplus for the nine operations in which Pyro spells it."""
    normaliser = fn.total_count * softplus(logits, threshold=_SOFTPLUS_IS_LINEAR)
    coefficient = log_binomial(fn.total_count, value, tol=fn.approx_log_prob_tol)
    return value * logits - normaliser + coefficient


_OF_LOGITS: dict[type, Callable[[Any, Tensor, Tensor], Tensor]] = {
    dist.Bernoulli: _bernoulli,
    dist.Binomial: _binomial,
}


def _plain(tensor: Tensor) -> Tensor:
    """A site's tensors have one shape, so those that the particles share broadcast as they are."""
    return vmap.unbatch(tensor) if vmap.is_batched(tensor) else tensor


def _normal_inside(fn: Any) -> dist.Normal | None:
    """The Normal that ``fn`` is, with or without ``.to_event``, or None."""
    while type(fn) in (dist.Independent, Independent):
        fn = fn.base_dist
    return fn if type(fn) is dist.Normal else None


def _density(standard: Tensor, scale: Tensor, event_dims: int) -> Tensor:
    """A normal's log-density from its standardised value, summed over the last ``event_dims``."""
    # The constant is a tensor, because torch converts a Python number anew in each operation.
    size = math.prod(standard.shape[standard.dim() - event_dims :])
    constant = standard.new_full((), -size * _LOG_ROOT_2PI)
    if not event_dims:
        return torch.addcmul(constant, standard, standard, value=-0.5).sub_(scale.log())
    event = list(range(-event_dims, 0))
    return constant.sub((standard * standard).sum(event), alpha=0.5).sub_(scale.log().sum(event))


class _NormalLogProb(torch.autograd.Function):
    """``Normal.log_prob``, in a third of the passes over memory that autograd makes for it."""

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
