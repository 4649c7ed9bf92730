"""What Pyro's wrappers around a distribution hide: its core, its mask and its factors."""

from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import Independent, TransformedDistribution

from pyro_pac2m._runtime.pyro_runtime import mask_of

_WRAPPERS = (Independent, dist.MaskedDistribution, ExpandedDistribution)
_NAN_MASKED = (dist.NanMaskedNormal, dist.NanMaskedMultivariateNormal)


def core(fn: Any) -> Any:
    """The distribution inside ``.to_event``, ``.mask`` and ``.expand``."""
    while isinstance(fn, _WRAPPERS):
        fn = fn.base_dist
    return fn


def own_mask(fn: Any, value: Tensor) -> Tensor | bool:
    """Where the distribution's own ``.mask`` or NaN rule counts ``value``, over its batch shape."""
    if isinstance(fn, _NAN_MASKED):
        return _any_in_event(value.isfinite(), fn.event_dim)
    if not isinstance(fn, _WRAPPERS):
        return True
    mask = own_mask(fn.base_dist, value)
    if isinstance(fn, Independent):
        return _any_in_event(mask, fn.reinterpreted_batch_ndims)
    if isinstance(fn, dist.MaskedDistribution):
        return joint_mask(mask, mask_of(fn))
    return mask


def joint_mask(first: Tensor | bool, second: Tensor | bool) -> Tensor | bool:
    """Where both masks are true. Each may be a tensor or a plain bool."""
    if first is False or second is False:
        return False
    return second if first is True else first if second is True else first & second


def factorise(fn: Any) -> tuple[Any, int]:
    """``fn`` with its independent event dims turned into batch dims, and their number."""
    if isinstance(fn, Independent):
        base, freed = factorise(fn.base_dist)
        return base, freed + fn.reinterpreted_batch_ndims
    if isinstance(fn, dist.MaskedDistribution):
        base, freed = factorise(fn.base_dist)
        if freed:
            return dist.MaskedDistribution(base, widen(mask_of(fn), freed)), freed
    elif type(fn) in (TransformedDistribution, dist.TransformedDistribution):
        base, freed = factorise(fn.base_dist)
        if freed and all(t.domain.event_dim == t.codomain.event_dim == 0 for t in fn.transforms):
            return dist.TransformedDistribution(base, fn.transforms), freed
    return fn, 0


def widen(value: Any, dims: int) -> Any:
    """Append ``dims`` dims of size 1 to a tensor; numbers pass through."""
    if dims and isinstance(value, Tensor):
        return value.reshape(value.shape + (1,) * dims)
    return value


def _any_in_event(mask: Tensor | bool, event_dims: int) -> Tensor | bool:
    """Whether any element of each event counts."""
    if isinstance(mask, bool) or not event_dims:
        return mask
    return torch.any(mask, list(range(-min(event_dims, mask.dim()), 0)))
