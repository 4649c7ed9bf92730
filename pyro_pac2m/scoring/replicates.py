"""Draws from an observed site's distribution, for calibration."""

import math
from typing import Any

import torch
from pyro.distributions import DirichletMultinomial
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Multinomial, OneHotCategorical, StudentT

from pyro_pac2m.points.distributions import core, factorise
from pyro_pac2m.points.sites import Lift


def can_draw(message: Any, as_given: bool) -> bool:
    """Whether the site can draw values, and if ``as_given``, values like those observed."""
    inner, value = core(message["fn"]), message["value"]
    try:
        observed = draw(message, lambda tensor, _: tensor.unsqueeze(0), None)["observed"]
    except (RuntimeError, AttributeError, AssertionError, TypeError, ValueError):
        return False
    if not as_given:
        return True
    if isinstance(inner, Multinomial | DirichletMultinomial):  # log_prob ignores total_count
        return bool((value.sum(-1) == inner.total_count).all())
    has_fractions = isinstance(inner, Bernoulli) and bool((observed.nan_to_num().frac() != 0).any())
    return observed.numel() > 0 and not has_fractions


def draw(message: Any, lift: Lift, present: Tensor | None) -> dict[str, Tensor]:
    """The ``observed`` elements, NaN where masked, and for each a ``draw`` or a label's ``probs``.

    Each is ``[particles, elements, columns]``, and so is the ``mean`` if the distribution has one.
    """
    fn, freed = factorise(message["fn"])
    inner, value = core(fn), message["value"]
    event_dims = freed
    if isinstance(inner, Bernoulli):
        name, predicted = "probs", torch.stack([1 - inner.probs, inner.probs], -1)
    elif isinstance(inner, Categorical | OneHotCategorical):
        name, predicted = "probs", inner.probs
        value = value.argmax(-1) if isinstance(inner, OneHotCategorical) else value
    else:
        name, predicted = "draw", inner.sample().unsqueeze(-1)
        event_dims += fn.event_dim
    value, predicted = torch.broadcast_tensors(value.to(predicted.dtype).unsqueeze(-1), predicted)
    mean, shape = _mean(inner), predicted.shape
    observed, predicted = lift(value[..., :1], event_dims + 1)[:1], lift(predicted, event_dims + 1)
    if present is not None:
        is_counted = present.any(0).reshape(1, -1, 1)
        observed = observed.reshape(1, is_counted.numel(), -1).where(is_counted, math.nan)
    extras = {"observed": observed.reshape(1, -1, 1)}
    extras[name] = predicted.reshape(len(predicted), -1, predicted.shape[-1])
    if mean is not None:
        mean = lift(mean.unsqueeze(-1).expand(shape[:-1] + (1,)), event_dims + 1)
        extras["mean"] = mean.reshape(len(mean), -1, 1)
    return extras


def values(message: Any, lift: Lift, redraws: bool) -> dict[str, Tensor]:
    """The site's ``value``, and if it ``redraws``, a fresh ``draw`` of the same shape."""
    fn, value = message["fn"], message["value"]
    if not isinstance(value, Tensor):
        return {}
    found = {"value": lift(value, 0)}
    if redraws:
        drawn = fresh_draw(fn, value)
        if "stand_ins" in message:  # which have been drawn, and read by later sites
            drawn = torch.where(message["stand_ins"], value, drawn)
        found["draw"] = lift(drawn, 0)
    return found


def fresh_draw(fn: Any, like: Tensor) -> Tensor:
    """A draw for each of the value's cells."""
    cells = like.shape[: like.dim() - len(fn.event_shape)]
    return fn.expand(torch.broadcast_shapes(fn.batch_shape, cells)).sample()


def _mean(fn: Any) -> Tensor | None:
    if isinstance(fn, StudentT):  # its own writes in place, which vmap cannot
        return fn.loc.where(fn.df > 1, math.nan)
    try:
        return None if isinstance(fn, Categorical | OneHotCategorical) else fn.mean
    except (RuntimeError, AttributeError):  # which includes NotImplementedError
        return None
