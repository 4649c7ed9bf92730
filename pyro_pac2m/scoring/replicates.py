"""Draws from an observed site's distribution, for calibration."""

import math
from typing import Any

import torch
from pyro.distributions import DirichletMultinomial
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Multinomial, OneHotCategorical

from pyro_pac2m.structure.distributions import both, core, factorise, own_mask, widen
from pyro_pac2m.structure.sites import Lift


def is_label(fn: Any) -> bool:
    return isinstance(core(fn), Bernoulli | Categorical | OneHotCategorical)


def is_possible(message: Any) -> bool:
    """Whether the site can draw values like those observed."""
    inner, value = core(message["fn"]), message["value"]
    try:
        observed = draw(message, lambda tensor, _: tensor.unsqueeze(0))[0, :, 0]
    except (NotImplementedError, RuntimeError, AttributeError):
        return False
    if isinstance(inner, Multinomial | DirichletMultinomial):  # log_prob ignores total_count
        return bool((value.sum(-1) == inner.total_count).all())
    is_grey = isinstance(inner, Bernoulli) and bool((observed.nan_to_num().frac() != 0).any())
    return len(observed) > 0 and not is_grey


def draw(message: Any, lift: Lift) -> Tensor:
    """``[particles, elements, 1 + columns]``: each observed element, then its prediction.

    The prediction is one draw, or for a label the class probabilities. A masked element is NaN.
    """
    fn, freed = factorise(message["fn"])
    inner, value = core(fn), message["value"]
    mask = True if message["mask"] is None else widen(message["mask"], freed)
    mask, event_dims = both(mask, own_mask(fn, value)), freed
    if isinstance(inner, Bernoulli):
        predicted = torch.stack([1 - inner.probs, inner.probs], -1)
    elif is_label(inner):
        predicted = inner.probs
        value = value.argmax(-1) if isinstance(inner, OneHotCategorical) else value
    else:
        predicted = inner.sample().unsqueeze(-1)
        mask, event_dims = widen(mask, fn.event_dim), freed + fn.event_dim
    value = value.to(predicted.dtype)
    if mask is not True:
        value = torch.where(torch.as_tensor(mask, device=value.device), value, math.nan)
    value, predicted = torch.broadcast_tensors(value.unsqueeze(-1), predicted)
    joined = lift(torch.cat([value[..., :1], predicted], -1), event_dims + 1)
    return joined.reshape(len(joined), -1, joined.shape[-1])
