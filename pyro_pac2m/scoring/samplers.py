"""Samplers for large predictions on the CPU. They draw from torch's laws, several times sooner.

Torch's own would take most of the time of a large prediction of counts or of classes.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from pyro_pac2m._runtime.random_state import Samplers, random_seed

#: Below so many draws, torch is done before our fixed costs have paid off.
_LEAST_DRAWS = 100_000
#: The table ends at this rate. Beyond it, torch's own method no longer slows down with the rate.
_LARGEST_RATE = 32
#: A box spans 1 / 64 in the rate and 1 / 1024 in the uniform number. About 3% of the draws then
#: need a search, and the table takes 2 MB. Both are powers of two, so the edges are exact.
_BOXES_PER_UNIT, _UNIFORM_BITS = 64, 10
#: Marks a box that holds several counts. No rate in the table gives a count that is nearly so high.
_UNDECIDED = 255
#: So many draws are made at a time, so that what they need stays in the processor's cache.
_DRAWS_AT_A_TIME = 2**15


def draw_poisson(rate: Tensor, generator: torch.Generator) -> Tensor:
    """A count for each rate, in place of ``torch.poisson(rate, generator)``.

    Torch takes about one random number for each unit of the rate. Here a count is the quantile of
    one uniform number. That quantile rises with both the rate and the uniform number. So if it is
    the same at two opposite corners of a small box of the two, it is the same in all of the box,
    and a table can hold it. Only the few draws that fall into other boxes need a search.
    """
    if not _is_worthwhile(rate):
        return torch.poisson(rate, generator)
    rates = rate.detach().reshape(-1).numpy()
    if not (rates.min() >= 0 and rates.mean() < _LARGEST_RATE):  # torch names an invalid rate
        return torch.poisson(rate, generator)

    random = np.random.default_rng(random_seed(generator))
    # Each raw number has 64 bits, which serve four draws.
    bits = random.bit_generator.random_raw(len(rates) // 4 + 1).view(np.uint16)[: len(rates)]
    bits >>= 16 - _UNIFORM_BITS
    looked_up = _look_up(rates, bits)
    counts = looked_up.astype(rates.dtype)

    undecided = np.flatnonzero(looked_up == _UNDECIDED)
    is_beyond_table = rates[undecided] >= _LARGEST_RATE
    beyond, within = undecided[is_beyond_table], undecided[~is_beyond_table]
    counts[beyond] = torch.poisson(torch.from_numpy(rates[beyond]), generator).numpy()
    uniform = (bits[within] + random.random(len(within))) / 2**_UNIFORM_BITS
    counts[within] = _quantiles(rates[within].astype(float), uniform)
    return torch.from_numpy(counts).reshape(rate.shape)


def fill_exponential(target: Tensor, rate: float = 1.0, *, generator: torch.Generator) -> Tensor:
    """In place of ``target.exponential_(rate)``, of which a class takes one for each candidate."""
    if not (_is_worthwhile(target) and target.is_contiguous() and rate == 1):
        return target.exponential_(rate, generator=generator)
    random = np.random.default_rng(random_seed(generator))
    numbers = target.detach().view(-1).numpy()
    for start in range(0, len(numbers), _DRAWS_AT_A_TIME):
        part = numbers[start : start + _DRAWS_AT_A_TIME]
        # In double precision, since a rare class is drawn only where its number is tiny.
        part[:] = random.standard_exponential(len(part))
    return target


#: For a sandbox, by the operation that each replaces.
QUICK_SAMPLERS: Samplers = {
    torch.ops.aten.poisson.default: draw_poisson,
    torch.ops.aten.exponential_.default: fill_exponential,
}


def _is_worthwhile(tensor: Tensor) -> bool:
    is_plain = tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64)
    return is_plain and tensor.numel() >= _LEAST_DRAWS


def _look_up(rates: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """The table's entry for each rate and the leading ``bits`` of its uniform number."""
    table, entries = _table(), np.empty(len(rates), np.uint8)
    for start in range(0, len(rates), _DRAWS_AT_A_TIME):
        part = slice(start, start + _DRAWS_AT_A_TIME)
        boxes = (rates[part].clip(0, _LARGEST_RATE) * _BOXES_PER_UNIT).astype(np.int32)
        boxes <<= _UNIFORM_BITS
        boxes |= bits[part]
        entries[part] = table.take(boxes)
    return entries


@cache
def _table() -> np.ndarray:
    """Each box's count, with a row for each span of rates. The last row is for all beyond."""
    rates = np.arange(_LARGEST_RATE * _BOXES_PER_UNIT + 1)[:, None] / _BOXES_PER_UNIT
    ratios = np.hstack([np.exp(-rates), rates / np.arange(1, _UNDECIDED)])
    cumulative = ratios.cumprod(1).cumsum(1)
    edges = np.linspace(0, 1, 2**_UNIFORM_BITS + 1)
    corners = np.stack([row.searchsorted(edges).astype(np.uint8) for row in cumulative])
    corners[:, -1] = _UNDECIDED  # the counts have no upper end
    lowest, highest = corners[:-1, :-1], corners[1:, 1:]
    table = np.full((len(rates), 2**_UNIFORM_BITS), _UNDECIDED, np.uint8)
    table[:-1] = np.where(lowest == highest, lowest, _UNDECIDED)
    return table


def _quantiles(rates: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """For each rate, the least count whose cumulative probability reaches the uniform number."""
    counts, places = np.zeros(len(rates)), np.arange(len(rates))
    probability = np.exp(-rates)
    remainder = uniform - probability
    for count in range(1, _UNDECIDED):
        going_on = np.flatnonzero(remainder > 0)
        if not len(going_on):
            break
        places, rates = places[going_on], rates[going_on]
        counts[places] = count
        probability = probability[going_on] * rates / count
        remainder = remainder[going_on] - probability
    return counts
