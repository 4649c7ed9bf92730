"""Takes an outcome out of a run, and reduces its draws to moments and quantiles."""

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


def read(message: Any, lift: Lift, draws: bool = True, observes: bool = True) -> dict[str, Tensor]:
    """What a site says of each of its elements, with the particles first.

    Numbers have a ``mean``, a ``variance`` and a ``draw``. Where the moments are unknown, the draw
    stands in for the mean. Classes have ``probs`` along a last dim, and moments only if they are
    yes or no. The ``observed`` values are NaN where they are masked.

    :param draws: Whether the caller needs the whole distribution, and not only the moments.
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
    probs, known, event_dims = class_probs(fn), moments(fn), len(fn.event_shape)
    found = dict(zip(("mean", "variance"), known or (), strict=False))
    if probs is None and (draws or not known):
        check_sampler(fn)
        drawn = found["draw"] = fresh_draw(fn, value) if message["is_observed"] else value
        if not known:
            found["mean"] = 1.0 * drawn
            found["variance"] = torch.zeros((), dtype=found["mean"].dtype, device=drawn.device)
    if observes and message["is_observed"]:
        found["observed"] = (1.0 * value).where(counted(message | {"value": value}), math.nan)
    if isinstance(core(fn), OneHotCategorical):
        labels = torch.arange(shape[-1], device=value.device)
        found = {key: (found[key] * labels).sum(-1) for key in found.keys() & {"observed"}}
        shape, event_dims = shape[:-1], event_dims - 1
    found = {key: lift(tensor.expand(shape), event_dims) for key, tensor in found.items()}
    if probs is not None and draws:
        found["probs"] = lift(probs.expand(*shape, probs.shape[-1]), event_dims + 1)
    return found


def cache_class_probs(fn: Any) -> None:
    """Give a Categorical that was made from logits its ``probs``, as it would itself when asked.

    Torch's softmax is ten times slower than this on the CPU if there are only a few classes.
    """
    fn = core(fn)
    if type(fn) in (Categorical, dist.Categorical) and "probs" not in vars(fn):
        weights = fn.logits.exp()  # the logits have been normalised, so this cannot overflow
        fn.probs = weights / weights.sum(-1, keepdim=True)


def can_draw(message: Any, as_given: bool) -> bool:
    """Whether the site can draw values, and if ``as_given``, values to hold against its own."""
    inner, value = core(message["fn"]), message["value"]
    try:
        if not as_given:
            return fresh_draw(message["fn"], value) is not None
        observed = read(message, add_particle_dim)["observed"]
    except (RuntimeError, AttributeError, AssertionError, TypeError, ValueError):
        return False
    if isinstance(inner, Multinomial | dist.DirichletMultinomial):  # log_prob ignores total_count
        return bool((value.sum(-1) == inner.total_count).all())
    has_fractions = isinstance(inner, Bernoulli) and bool((observed.nan_to_num().frac() != 0).any())
    return observed.numel() > 0 and not has_fractions


class Moments:
    """The mean and the variance of a mixture over draws, without the draws."""

    def __init__(self) -> None:
        self._count = 0

    def add(self, means: Tensor, variances: Tensor | None, draws: Tensor | None = None) -> None:
        """Take in more components. Their ``draws`` stand in for moments that are not finite."""
        means, variances = means.detach(), None if variances is None else variances.detach()
        if not self._count:
            self._sums = torch.zeros(2, *means.shape[1:], dtype=torch.double, device="cpu")
            self._lacking = torch.zeros_like(self._sums, dtype=torch.int32)
        spread = 0.0 if variances is None else variances.sum(0)
        if draws is not None and not (means.sum(0) + spread).isfinite().all():
            assert variances is not None
            is_finite = torch.stack([means.isfinite(), variances.isfinite()])
            self._lacking += (~is_finite).sum(1).cpu()
            means = means.where(is_finite[0], draws)
            spread = variances.where(is_finite.all(0), (draws - means).square()).sum(0)
        if not self._count:  # sums about a value near the mean lose no digits
            self._origin = 1.0 * means[0]
        centred = means - self._origin
        self._count += len(means)
        self._sums[0] += centred.sum(0).cpu()
        self._sums[1] += (centred.square_().sum(0) + spread).cpu()

    def result(self) -> tuple[Tensor, Tensor]:
        """In double precision, on the CPU. What most components lack, the mixture lacks too."""
        shift, square = self._sums / self._count
        has_mean, has_variance = 2 * self._lacking <= self._count
        variance = (square - shift.square()).clamp(min=0).where(has_variance, math.inf)
        mean = self._origin.cpu() + shift
        return mean.where(has_mean, math.nan), variance.where(has_mean, math.nan)
