"""Reads an outcome's moments, probabilities, draws and values from the message of its site."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Multinomial, OneHotCategorical

from pyro_pac2m._runtime.tensors import tensor_of
from pyro_pac2m.points.distributions import core
from pyro_pac2m.points.outcomes import (
    check_sampler,
    class_probs,
    counted,
    fresh_draw,
    is_angle,
    moments,
)
from pyro_pac2m.points.run import add_particle_dim
from pyro_pac2m.points.sites import Lift


def read_outcome(
    message: Any, lift: Lift, draws: bool = True, observes: bool = True
) -> dict[str, Tensor]:
    """What a site says of each of its elements, with the particles first.

    Numbers have a ``mean``, a ``variance`` and a ``draw``. Where the moments are unknown, the draw
    stands in for the mean. Classes have ``probs`` along a last dim, and moments only if they are
    yes or no.

    :param draws: Whether the caller needs the whole distribution, and not only the moments.
    :param observes: Whether to give the ``observed`` values too, which are NaN where masked.
    """
    fn, value = message["fn"], tensor_of(message["value"])
    if is_angle(fn):
        raise ValueError(
            f"'{message['name']}' is an angle, whose mean and quantiles depend on where the circle "
            "is cut. Call predict, and average the sine and cosine of its draws."
        )
    shape = fn.batch_shape + fn.event_shape
    if shape != value.shape:
        shape = torch.broadcast_shapes(shape, value.shape)
    cache_class_probs(fn)
    probs, known_moments, event_dims = class_probs(fn), moments(fn), len(fn.event_shape)
    found: dict[str, Tensor] = {}
    if known_moments is not None:
        found["mean"], found["variance"] = known_moments
    if probs is None and (draws or known_moments is None):
        check_sampler(fn)
        found["draw"] = fresh_draw(fn, value) if message["is_observed"] else value
        if known_moments is None:
            mean = found["mean"] = as_real(found["draw"])
            found["variance"] = torch.zeros((), dtype=mean.dtype, device=mean.device)
    if observes and message["is_observed"]:
        found["observed"] = as_real(value).where(counted(message | {"value": value}), math.nan)
    if isinstance(core(fn), OneHotCategorical):  # it is read as a Categorical would be
        labels = torch.arange(shape[-1], device=value.device)
        found = {"observed": (found["observed"] * labels).sum(-1)} if "observed" in found else {}
        shape, event_dims = shape[:-1], event_dims - 1
    found = {key: lift(tensor.expand(shape), event_dims) for key, tensor in found.items()}
    if probs is not None and draws:
        found["probs"] = lift(probs.expand(*shape, probs.shape[-1]), event_dims + 1)
    return found


def as_real(tensor: Tensor) -> Tensor:
    """A copy in floating point. Integers and booleans get torch's default dtype."""
    return 1.0 * tensor


def cache_class_probs(fn: Any) -> None:
    """Give a Categorical that was made from logits its ``probs``, as it would itself when asked.

    Torch's softmax is ten times slower than this on the CPU if there are only a few classes.
    """
    fn = core(fn)
    if type(fn) in (Categorical, dist.Categorical) and "probs" not in vars(fn):
        weights = fn.logits.exp()  # the logits have been normalised, so this cannot overflow
        fn.probs = weights / weights.sum(-1, keepdim=True)


def can_draw(message: Any, for_score: bool) -> bool:
    """Whether new values can be drawn for an observed site.

    :param for_score: Whether they must also be comparable with the observed values. A Multinomial's
        are not if it has another total, nor a Bernoulli's if it observes fractions.
    """
    inner, value = core(message["fn"]), message["value"]
    try:
        if not for_score:
            return fresh_draw(message["fn"], value) is not None
        observed = read_outcome(message, add_particle_dim)["observed"]
    except (RuntimeError, AttributeError, AssertionError, TypeError, ValueError):
        # A class without a sampler, or one that cannot expand, fails in one of these ways. The
        # site is then scored without replicates.
        return False
    if isinstance(inner, Multinomial | dist.DirichletMultinomial):  # log_prob ignores total_count
        return bool((value.sum(-1) == inner.total_count).all())
    has_fractions = isinstance(inner, Bernoulli) and bool((observed.nan_to_num().frac() != 0).any())
    return observed.numel() > 0 and not has_fractions
