"""Draws from an observed site's distribution, for calibration."""

import math
from typing import Any

import torch
from pyro.distributions import DirichletMultinomial
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Multinomial, OneHotCategorical

from pyro_pac2m.structure.distributions import core, factorise, joint_mask, own_mask, widen
from pyro_pac2m.structure.sites import Lift


def is_possible(message: Any) -> bool:
    """Whether the site can draw values like those observed."""
    inner, value = core(message["fn"]), message["value"]
    try:
        observed = draw(message, lambda tensor, _: tensor.unsqueeze(0))["observed"]
    except (RuntimeError, AttributeError, AssertionError, TypeError, ValueError):
        return False
    if isinstance(inner, Multinomial | DirichletMultinomial):  # log_prob ignores total_count
        return bool((value.sum(-1) == inner.total_count).all())
    has_fractions = isinstance(inner, Bernoulli) and bool((observed.nan_to_num().frac() != 0).any())
    return observed.numel() > 0 and not has_fractions


def draw(message: Any, lift: Lift) -> dict[str, Tensor]:
    """The ``observed`` elements, NaN where masked, and for each a ``draw`` or a label's ``probs``.

    Each is ``[particles, elements, columns]``.
    """
    fn, freed = factorise(message["fn"])
    inner, value = core(fn), message["value"]
    mask = True if message["mask"] is None else widen(message["mask"], freed)
    mask, event_dims = joint_mask(mask, own_mask(fn, value)), freed
    if isinstance(inner, Bernoulli):
        name, predicted = "probs", torch.stack([1 - inner.probs, inner.probs], -1)
    elif isinstance(inner, Categorical | OneHotCategorical):
        name, predicted = "probs", inner.probs
        value = value.argmax(-1) if isinstance(inner, OneHotCategorical) else value
    else:
        name, predicted = "draw", inner.sample().unsqueeze(-1)
        mask, event_dims = widen(mask, fn.event_dim), freed + fn.event_dim
    value = value.to(predicted.dtype)
    if mask is not True:
        value = torch.where(torch.as_tensor(mask, device=value.device), value, math.nan)
    value, predicted = torch.broadcast_tensors(value.unsqueeze(-1), predicted)
    lifted = {
        "observed": lift(value[..., :1], event_dims + 1)[:1],
        name: lift(predicted, event_dims + 1),
    }
    return {
        key: tensor.reshape(len(tensor), -1, tensor.shape[-1]) for key, tensor in lifted.items()
    }
