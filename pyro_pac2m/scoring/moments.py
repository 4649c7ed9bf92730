"""The mean and the variance of the predictive distribution, which is a mixture over the draws."""

import math
from functools import reduce

import torch
from torch import Tensor

from pyro_pac2m.scoring.outcomes import as_real

#: Up to so many components, adding them one by one is faster than torch's sum.
_FEW_COMPONENTS = 4


class Moments:
    """Sums up the moments of a mixture's components, chunk by chunk, without keeping them."""

    def __init__(self) -> None:
        self._count = 0
        #: The first component's mean. Sums about a value near the mean lose no digits.
        self._origin = torch.empty(0, device="cpu")
        #: Of the means, and of their squares plus the variances, both about the origin.
        self._sums = torch.empty(0, device="cpu")
        #: How many components had no finite mean, and how many no finite variance.
        self._num_lacking = torch.empty(0, device="cpu")

    def add(self, means: Tensor, variances: Tensor | None, draws: Tensor | None = None) -> None:
        """Take in more components, which lie along the first dim of each tensor.

        :param variances: None if only the mixture's mean is wanted.
        :param draws: One from each component. It stands in for moments that are not finite.
        """
        means = means.detach()
        variances = None if variances is None else variances.detach()
        if not self._count:
            self._sums = torch.zeros(2, *means.shape[1:], dtype=torch.double, device="cpu")
            self._num_lacking = torch.zeros_like(self._sums, dtype=torch.int32)
        summed_variances = 0.0 if variances is None else _summed(variances)
        if draws is not None and not (_summed(means) + summed_variances).isfinite().all():
            assert variances is not None
            is_finite = torch.stack([means.isfinite(), variances.isfinite()])
            self._num_lacking += (~is_finite).sum(1).cpu()
            means = means.where(is_finite[0], draws)
            summed_variances = variances.where(is_finite.all(0), (draws - means).square()).sum(0)
        if not self._count:
            self._origin = as_real(means[0])
        centred = means - self._origin
        self._count += len(means)
        self._sums[0] += _summed(centred).cpu()
        self._sums[1] += (_summed(centred.square_()) + summed_variances).cpu()

    def result(self) -> tuple[Tensor, Tensor]:
        """The mixture's mean and variance, in double precision on the CPU.

        Where most components lack a mean, it is NaN. Where most lack a variance, that is infinite.
        """
        shift, mean_square = self._sums / self._count
        has_mean, has_variance = 2 * self._num_lacking <= self._count
        variance = (mean_square - shift.square()).clamp(min=0).where(has_variance, math.inf)
        mean = self._origin.cpu() + shift
        return mean.where(has_mean, math.nan), variance.where(has_mean, math.nan)


def _summed(tensor: Tensor) -> Tensor:
    """Over the components. With very many rows a chunk has only a few, side by side in memory."""
    if 1 < len(tensor) <= _FEW_COMPONENTS and tensor.is_floating_point():
        return reduce(torch.add, tensor.unbind())
    return tensor.sum(0)
