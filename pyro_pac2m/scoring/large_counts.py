"""Takes the log-prob of large counts in double precision.

It is a small difference of large terms, of which single precision leaves too few digits.
"""

import copy
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Binomial, Distribution

from pyro_pac2m._runtime import vmap
from pyro_pac2m._runtime.devices import has_float64
from pyro_pac2m.points.distributions import core
from pyro_pac2m.points.outcomes import is_discrete, support_of
from pyro_pac2m.points.sites import Lift, Site, read_site

#: In single precision, the log-prob of a count this large is off by about 0.01.
_LARGE_COUNT = 10_000


def has_large_counts(site: Site, message: Any) -> bool:
    """Whether the site observes counts for whose log-prob single precision is too coarse."""
    fn, value = core(message["fn"]), site.value
    is_fixed_data = value is not None and not site.varies and "stand_ins" not in message
    if not is_fixed_data or site.log_prob is None or site.log_prob.dtype is not torch.float32:
        return False
    if not is_discrete(support_of(fn)):
        return False
    is_bounded = isinstance(fn, dist.BetaBinomial | Binomial)
    largest: Any = fn.total_count if is_bounded and not vmap.is_batched(fn.total_count) else value
    return bool((largest > _LARGE_COUNT).any())


def precise_log_prob(message: Any, lift: Lift) -> Tensor:
    """The site's ``log_prob``, computed in double precision and then rounded to single.

    If the site's device has no double precision, the CPU computes it.
    """
    device = message["value"].device
    place = device if has_float64(device) else torch.device("cpu")
    precise = {key: _in_double(message[key], place) for key in ("fn", "mask", "scale")}
    precise["value"] = message["value"].to(place).double()
    log_prob = read_site(message | precise, False, lift).log_prob
    assert log_prob is not None
    return log_prob.float().to(device)


def _in_double(item: Any, device: torch.device) -> Any:
    """A copy of a tensor or a distribution on the device, with real numbers in double precision."""
    if isinstance(item, Distribution):
        item = copy.copy(item)
        vars(item).update({name: _in_double(part, device) for name, part in vars(item).items()})
    if not isinstance(item, Tensor):
        return item
    return item.to(device).double() if item.is_floating_point() else item.to(device)
