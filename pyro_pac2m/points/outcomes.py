"""Reads a likelihood: its moments, its classes' probabilities, its draws and what it observes.

The mean term, the scores and the tables all read it here, so that they agree.
"""

import math
from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    OneHotCategorical,
    StudentT,
    VonMises,
)

from pyro_pac2m._runtime.tensors import tensor_of
from pyro_pac2m.points.distributions import core, factorise, joint_mask, own_mask, widen

_ANGLES = (VonMises, dist.SineBivariateVonMises, dist.SineSkewed)


def moments(fn: Any) -> tuple[Tensor, Tensor] | None:
    """The mean and variance of each element, which need not be finite. None if they are unknown."""
    fn = core(fn)
    if is_angle(fn) or isinstance(fn, Categorical) or not defines(fn, "mean", "variance"):
        return None
    if type(fn).mean is StudentT.mean:  # which writes in place, as vmap cannot
        return _student_moments(fn)
    if exact := _WITH_COMPLEMENTS.get(type(fn)):
        return exact(fn)
    try:
        return tensor_of(fn.mean), tensor_of(fn.variance)
    except (AttributeError, NotImplementedError):  # the two ways in which a class lacks a moment
        return None


def _student_moments(fn: Any) -> tuple[Tensor, Tensor]:
    excess = (fn.df - 2).where(fn.df > 2, 1.0)
    variance = (fn.scale**2 * fn.df / excess).where(fn.df > 2, math.inf)
    return fn.loc.where(fn.df > 1, math.nan), variance


def _chances(probs: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """``p`` and ``1 - p``, each made from the smaller of the two.

    In single precision ``1 - p`` is zero from a logit of 17 on, and with it the variance.
    """
    complement = (-logits).sigmoid()
    return torch.where(logits > 0, 1 - complement, probs), complement


def _binomial_moments(fn: Any) -> tuple[Tensor, Tensor]:
    success, failure = _chances(fn.probs, fn.logits)
    mean = fn.total_count * success
    return mean, mean * failure


def _geometric_moments(fn: Any) -> tuple[Tensor, Tensor]:
    success, failure = _chances(fn.probs, fn.logits)
    mean = failure / success
    return mean, mean / success


def _zero_inflated_moments(fn: Any) -> tuple[Tensor, Tensor]:
    gate, is_open = _chances(fn.gate, fn.gate_logits)
    mean, variance = fn.base_dist.mean, fn.base_dist.variance
    return is_open * mean, is_open * (variance + gate * mean.square())


#: The families whose own moments subtract a probability from 1.
_WITH_COMPLEMENTS: dict[type, Callable[[Any], tuple[Tensor, Tensor]]] = {
    **dict.fromkeys([dist.Binomial, torch.distributions.Binomial], _binomial_moments),
    **dict.fromkeys([dist.Geometric, torch.distributions.Geometric], _geometric_moments),
    dist.ZeroInflatedPoisson: _zero_inflated_moments,
    dist.ZeroInflatedNegativeBinomial: _zero_inflated_moments,
}


def defines(fn: Any, *names: str) -> bool:
    """Whether these attributes belong to the density, and not to that of a parent class.

    A subclass that truncates or censors inherits a mean that is no longer its own. Torch's and
    Pyro's subclasses only compute the same density in other ways.
    """
    missing = set(names)
    for cls in type(fn).__mro__:
        missing -= vars(cls).keys()
        if not missing:  # a mixture's moments are made from those of its components
            return not _is_built_in(cls) or all(defines(inner, *names) for inner in _inner(fn))
        if "log_prob" in vars(cls) and not _is_built_in(cls):
            break
    return False


def check_sampler(fn: Any) -> None:
    """Refuse a density whose draws would be those of its parent class."""
    for cls in type(fn).__mro__:
        if _is_built_in(cls):
            for inner in _inner(fn):
                check_sampler(inner)
        if _is_built_in(cls) or vars(cls).keys() & {"sample", "rsample"}:
            return
        if "log_prob" in vars(cls):
            raise NotImplementedError(
                f"{cls.__name__} has a log_prob of its own but no sample, so it can be scored "
                "but not drawn. Give it a sample method that draws from that density."
            )


def family(fn: Any) -> type:
    """The nearest of torch's or Pyro's classes from which the distribution derives."""
    return next(filter(_is_built_in, type(core(fn)).__mro__), object)


def support_of(fn: Any) -> Any:
    """The distribution's support, or None if it does not say."""
    try:
        return fn.support
    except (AttributeError, NotImplementedError):  # the two ways in which a class lacks one
        return None


def is_discrete(support: Any) -> bool:
    """Whether a result of :func:`support_of` is known to be discrete."""
    try:
        return support is not None and bool(support.is_discrete)
    except NotImplementedError:  # constraints.dependent cannot tell
        return False


def is_angle(fn: Any) -> bool:
    """Whether the distribution's values lie on a circle, where means and quantiles mislead."""
    return isinstance(core(fn), _ANGLES)


def class_probs(fn: Any) -> Tensor | None:
    """Each class's probability, along a last dim. None unless the values are classes."""
    fn = core(fn)
    if not isinstance(fn, Bernoulli | Categorical | OneHotCategorical):
        return None
    if not defines(fn, "probs"):
        logs = [fn.log_prob(value) for value in fn.enumerate_support()]
        return torch.stack(logs, -1).softmax(-1)
    return torch.stack([1 - fn.probs, fn.probs], -1) if isinstance(fn, Bernoulli) else fn.probs


def fresh_draw(fn: Any, like: Tensor) -> Tensor:
    """A draw from ``fn`` for each cell of the value ``like``, even where ``fn`` only broadcasts."""
    check_sampler(fn)
    cells = like.shape[: like.dim() - len(fn.event_shape)]
    shape = torch.broadcast_shapes(fn.batch_shape, cells)
    return (fn if shape == fn.batch_shape else fn.expand(shape)).sample()


def counted(message: Any) -> Tensor:
    """Where an observed site is not masked. It broadcasts against the value's elements."""
    (elements, freed), value = factorise(message["fn"]), message["value"]
    outer = True if message["mask"] is None else widen(message["mask"], freed)
    mask = torch.as_tensor(joint_mask(outer, own_mask(elements, value)), device=value.device)
    return widen(mask, len(elements.event_shape))


def _inner(fn: Any) -> list[Distribution]:
    """The distributions that this one holds, such as a mixture's components."""
    return [value for value in vars(fn).values() if isinstance(value, Distribution)]


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith(("torch.distributions.", "pyro.distributions."))
