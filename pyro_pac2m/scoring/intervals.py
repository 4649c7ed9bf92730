"""The arithmetic of intervals."""

from statistics import NormalDist
from typing import Any

from torch import Tensor

from pyro_pac2m._runtime.arguments import checked_number


def tail_of(prob: Any) -> float:
    """The probability on each side of a central interval."""
    if not 0 < checked_number("prob", prob) < 1:
        raise ValueError(f"prob must lie between 0 and 1, such as 0.9, not {prob!r}.")
    return (1 - float(prob)) / 2


def limits(
    centre: Tensor, error: Tensor, tail: float, is_amount: bool = False
) -> dict[str, Tensor]:
    """The ends of a normal interval. An amount is skewed, so there its square root is normal."""
    reach = -NormalDist().inv_cdf(tail) * error
    if not is_amount:
        return {"lower": centre - reach, "upper": centre + reach}
    root = centre.sqrt()
    reach = (reach / (2 * root)).minimum(reach.sqrt()).nan_to_num(0.0)
    return {"lower": (root - reach).clamp(min=0).square(), "upper": (root + reach).square()}


def summed(values: Tensor, codes: Tensor, count: int) -> Tensor:
    """For each code below ``count``, the sum of the values that have it."""
    return values.new_zeros(count, *values.shape[1:]).index_add(0, codes, values)


def variance_of_sum(terms: Tensor, codes: Tensor) -> Tensor:
    """From terms of mean zero, with the usual correction for the number of clusters."""
    used, codes = codes.unique(return_inverse=True)
    return summed(terms, codes, len(used)).square().sum(0) * (len(used) / max(len(used) - 1, 1))
