"""What the training rows' residuals say about the level and the noise of new rows."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_pac2m.tools.reports.clusters import Clusterings, meat, summed
from pyro_pac2m.tools.reports.sandwich import dispersion
from pyro_pac2m.tools.reports.simulation import RowMoments, Simulation

#: No row's variance counts as lower than this share of the mean one, so that one can divide by it.
_LEAST_VARIANCE = 1e-12
#: The regression of the noise takes so many of Newton's steps, each half as long, which is stable
#: under heavy tails.
_NOISE_STEPS = 50
#: Added to a row's leverage, relative to the mean one, before its logarithm is taken.
_LEAST_LEVERAGE = 0.01


class Correction(NamedTuple):
    """How to correct the model's means and variances. The defaults leave them as they are."""

    #: For each training point, its part in the sum of the residuals, which sets the level.
    residuals: Tensor
    #: For each training row, how many times it counts in that sum. None if there is no correction.
    counts: Tensor | None = None
    #: The level is corrected in proportion to the means, or where they can be negative evenly.
    base: Callable[[Tensor], Tensor] = torch.ones_like
    #: The correction for one unit of the base, and its derivative in the sum of the residuals.
    shift: float = 0.0
    share: float = 0.0
    #: The factor for the model's variances, in all and for each row.
    dispersion: float = 1.0
    relative_noise: Callable[[RowMoments], Tensor | float] = lambda rows: 1.0

    def variances(self, rows: RowMoments) -> Tensor:
        """Those of each row's noise."""
        return self.dispersion * self.relative_noise(rows) * rows.variance


def correction_from(
    training: Simulation,
    rows: RowMoments,
    clusterings: Clusterings,
    row_of_point: Tensor,
    weights: Tensor,
) -> Correction | None:
    """None unless all training rows that count show their outcome, which censored ones do not.

    :param rows: The moments of the training rows.
    :param clusterings: Those of the training points, whose rows and weights follow.
    """
    points = summed((weights > 0).double(), row_of_point, len(rows.mean))
    all_counts = summed(weights, row_of_point, len(points)) / points.clamp(min=1)
    is_used = all_counts > 0
    if training.observed is None or not (observed := training.observed[is_used]).isfinite().all():
        return None
    all_counts = all_counts / all_counts[is_used].mean()
    rows, counts = RowMoments(*(part[is_used] for part in rows)), all_counts[is_used]
    if not (observed.diff().any() and rows.variance.isfinite().all()):
        return None
    base = torch.clone if (training.bounds[0] >= 0).all() else torch.ones_like
    share = 1 / float(counts @ base(rows.mean))
    shift = share * float(counts @ (observed - rows.mean))
    misses = observed - rows.mean - shift * base(rows.mean)

    per_point = torch.zeros_like(points).masked_scatter(is_used, counts * misses / points[is_used])
    residuals = per_point[row_of_point] * (weights > 0)
    clustered = float(meat(residuals[:, None], clusterings))
    design_effect = max(1.0, clustered / float((counts * misses).square().sum()))

    variances = rows.variance.clamp(min=_LEAST_VARIANCE * float(rows.variance.mean()))
    own = rows.explained.minimum(variances)  # the noise that a row fits itself
    left = float((1 - own / variances).sum())
    phi = dispersion(float(counts @ misses.square()), float(counts @ (variances - own)), left)
    noise = relative_noise(rows, (misses.square() / phi + own) / variances, counts)
    return Correction(residuals, all_counts, base, shift, share, design_effect * phi, noise)


def relative_noise(
    rows: RowMoments, ratios: Tensor, counts: Tensor
) -> Callable[[RowMoments], Tensor]:
    """A gamma regression of the squared residuals' ratios to their variances, with a ridge.

    Its features are a row's slopes in the latents, which for a regression are its own features,
    and the logs of its variance and its leverage. New rows stay within the training rows' range.
    """

    def features(of: RowMoments) -> Tensor:
        variances = of.variance.clamp(min=_LEAST_VARIANCE * float(rows.variance.mean()))
        units = len(ratios) / max(of.slopes.shape[1], 1) / variances
        leverage = of.explained * units + _LEAST_LEVERAGE
        slopes = of.slopes * units.sqrt()[:, None]
        return torch.column_stack([slopes, variances.log(), leverage.log()])

    middle = features(rows).mean(0)
    x = features(rows) - middle
    square, weight = x.T * counts @ x, torch.zeros_like(middle)
    for _ in range(_NOISE_STEPS):
        errors = ratios * (-(x @ weight)).exp()
        errors = errors / (counts @ errors / counts.sum()) - 1
        ridge = torch.full_like(weight, 1 + float(errors.square().mean()))
        gradient = x.T @ (counts * errors) - ridge * weight
        weight += torch.linalg.solve(square + ridge.diag(), gradient) / 2
    logs = x @ weight
    unit = counts @ rows.variance / (counts @ (rows.variance * logs.exp()))
    return lambda of: unit * ((features(of) - middle) @ weight).clamp(*logs.aminmax()).exp()


def limits(centre: Tensor, reach: Tensor, is_amount: Tensor) -> dict[str, Tensor]:
    """The ends of an interval. An amount is skewed, so there it is even about the square root."""
    root = centre.relu().sqrt()
    of_root = (reach / (2 * root)).minimum(reach.sqrt()).nan_to_num(0.0)
    return {
        "lower": (root - of_root).relu().square().where(is_amount, centre - reach),
        "upper": (root + of_root).square().where(is_amount, centre + reach),
    }
