"""What it costs for the predictive means to miss those of the ELBO.

The target is the model's own mean and not the data, so shrinkage and a robust likelihood keep
their effect. All costs are in nats.
"""

import math

import torch
from torch import Tensor

from pyro_pac2m.training.means.measuring import Means, Rough

#: A total weighs this many times what its rows say about it, and at least as much as so many
#: counts, since the prior would otherwise outweigh a rare class.
_TOTAL_WEIGHT, _LEAST_COUNT = 10.0, 100.0
#: A row is far off beyond this log ratio, and the square of the excess then costs so much.
_ROW_TOLERANCE, _STEEPNESS = 0.2, 100.0
#: Where the draws' log means spread more than this, a few far draws carry the mean. A thousand
#: draws would then miss it by more than a few percent.
_MOST_LOG_SPREAD = 2.0
#: The ELBO underfits if its squared residuals exceed ours by this factor, and by so many errors.
_UNDERFIT_RATIO, _UNDERFIT_ERRORS = 1.03, 2.0


class Targets:
    """The ELBO's means, and the cost of missing them.

    :param elbo: The means at the ELBO's optimum, and ``elbo_rough`` those of its few draws.
    :param trained: The means that the training has left.
    """

    def __init__(self, elbo: Means, elbo_rough: Rough, trained: Means) -> None:
        self._names, self._total = elbo.total_names, elbo.total
        self._is_positive = elbo.is_positive & (elbo.mean > 0)
        is_unbounded = self._is_positive & ~elbo.is_bounded
        # A new group has no mean to speak of if its prior is as wide as a fixed effect's.
        # One row's spread is too rough to tell that, so the mean over its total decides.
        spread = self._sum(elbo.weight * elbo_rough.log_spread) / self._sum(elbo.weight)
        is_wild = ~elbo.is_row & is_unbounded & (spread[self._total] > _MOST_LOG_SPREAD)
        has_mean = self._sum(1.0 * ((elbo.weight > 0) & (is_wild | ~elbo.mean.isfinite()))) == 0
        self._weight = elbo.weight.where(has_mean[self._total], 0.0)
        self._counts = self._weight > 0
        self._mean = elbo.mean.where(self._counts, 0.0)
        self._variance = self._variances(elbo, is_unbounded)
        #: Whether the rows are targets too, and not only the totals.
        self.holds_rows = not self._elbo_underfits(elbo, trained)
        self._is_row = elbo.is_row & self._counts & self.holds_rows
        self._may_spread = elbo_rough.log_spread.clamp(min=_MOST_LOG_SPREAD)
        self._may_spread[~(elbo.is_row & self._counts & is_unbounded)] = math.inf

    @property
    def is_empty(self) -> bool:
        """Whether no outcome has a finite mean."""
        return not self._counts.any()

    def corrected(self, rough: Tensor, steady: Tensor, now: Tensor) -> Tensor:
        """The few draws' means ``now``, less the error that they had at an earlier point.

        That error hardly changes with the locations under an identity or a log link.
        """
        is_ratio = self._is_positive & (rough > 0)
        ratio, shift = (steady / rough).where(is_ratio, 1.0), (steady - rough).where(~is_ratio, 0.0)
        return now.where(self._counts, 0.0) * ratio.nan_to_num(1.0) + shift.nan_to_num(0.0)

    def cost(self, mean: Tensor) -> Tensor:
        """Half the deviance of the rows and of the totals."""
        mean = mean.where(self._counts, 0.0)
        ratio = self._ratio(mean)
        # Poisson's deviance has the normal's curvature here, but it keeps a total under a log link.
        poisson = self._mean.square() * (ratio - 1 - ratio.log())
        squares = torch.where(self._is_positive, poisson, (mean - self._mean).square() / 2)
        of_rows = (self._weight * squares / self._variance).where(self._is_row, 0.0).sum()
        information = self._sum(self._weight * self._size().square() / self._variance)
        weights = _TOTAL_WEIGHT * information.clamp(min=_LEAST_COUNT)
        return of_rows + (weights * self._total_errors(mean).square()).sum() / 2

    def cost_of_far_rows(self, mean: Tensor, log_spread: Tensor) -> Tensor:
        """For the rows that are far off, or whose mean a few far draws carry."""
        excess = (self._ratio(mean).log().abs() - _ROW_TOLERANCE).relu().where(self._is_row, 0.0)
        too_wide = (log_spread - self._may_spread).relu()
        return _STEEPNESS * (excess.square() + too_wide.square()).sum()

    def worst_total(self, mean: Tensor) -> tuple[float, str]:
        """The largest share by which a total is off, and the name of that total."""
        errors = self._total_errors(mean.where(self._counts, 0.0)).abs().nan_to_num(math.inf)
        return float(errors.max()), self._names[int(errors.argmax())]

    def described(self, mean: Tensor, name: str) -> str:
        """The total of that name beside the ELBO's, in words."""
        ours, elbos = (
            float(self._sum(self._weight * each.where(self._counts, 0.0))[self._names.index(name)])
            for each in (mean, self._mean)
        )
        return f"{ours:.4g}, where the ELBO's is {elbos:.4g}"

    def worst_row(self, mean: Tensor) -> float:
        """The largest factor by which the mean of a positive outcome is off."""
        logs = self._ratio(mean).log().abs().where(self._is_row, 0.0)
        return math.exp(float(logs.nan_to_num(math.inf).max().clamp(max=700)))

    def is_too_spread(self, log_spread: Tensor) -> bool:
        """Whether a few far draws carry the mean of some row."""
        return bool((log_spread > self._may_spread + _ROW_TOLERANCE).any())

    def _ratio(self, mean: Tensor) -> Tensor:
        """Each positive mean over its target, and one for the others."""
        is_defined = self._is_positive & self._counts & (mean > 0)
        return mean.where(is_defined, 1.0) / self._mean.where(is_defined, 1.0)

    def _size(self) -> Tensor:
        """What an entry's miss is measured against: its mean, or else the noise's deviation."""
        return self._mean.where(self._is_positive, self._variance.sqrt().where(self._counts, 0.0))

    def _total_errors(self, mean: Tensor) -> Tensor:
        """Each total's miss, as a share of its size. For a positive one it is the log ratio."""
        size = self._sum(self._weight * self._size())
        has_size = size > 0
        size = size.where(has_size, 1.0)
        is_positive = has_size & (self._sum(1.0 * (self._counts & ~self._is_positive)) == 0)
        # A total that has underflowed to zero must cost more than any that has not.
        ratio = (self._sum(self._weight * mean) / size).clamp(min=torch.finfo(size.dtype).tiny)
        share = self._sum(self._weight * (mean - self._mean)) / size
        return torch.where(is_positive, ratio.log(), share)

    def _sum(self, values: Tensor) -> Tensor:
        """Over the entries of each total."""
        return values.new_zeros(len(self._names)).index_add(0, self._total, values)

    def _variances(self, elbo: Means, is_unbounded: Tensor) -> Tensor:
        """Those by which the rows' misses are weighed. All are above zero."""
        # Heavy tails leave none, and the residuals stand in.
        squares = (elbo.observed - self._mean).square()
        typical = self._sum(self._weight * squares) / self._sum(self._weight)
        variance = elbo.variance.where(elbo.variance.isfinite(), typical[self._total])
        # Only a variance in proportion to the mean keeps a total under a log link.
        dispersion = self._sum(self._weight * variance) / self._sum(self._weight * self._mean)
        variance = variance.where(~is_unbounded, dispersion[self._total] * self._mean)
        return variance.where(self._counts & (variance > 0), 1.0)

    def _elbo_underfits(self, elbo: Means, trained: Means) -> bool:
        """Whether its means miss the data by clearly more than ours, as they can in a network."""
        is_used = elbo.is_row & self._counts
        theirs, ours = (
            (self._weight * (elbo.observed - mean).square() / self._variance)[is_used]
            for mean in (self._mean, trained.mean)
        )
        if len(ours) < 2 or not theirs.sum() > _UNDERFIT_RATIO * ours.sum():
            return False
        gains = theirs - ours
        return bool(gains.mean() > _UNDERFIT_ERRORS * gains.std() / math.sqrt(len(gains)))
