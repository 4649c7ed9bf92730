"""What the training rows' residuals say about the level and the noise of new rows."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_pac2m.tools.reports.sandwich import Sandwich, dispersion, meat, summed
from pyro_pac2m.tools.reports.simulation import RowMoments, Simulation


class Correction(NamedTuple):
    """The defaults leave the model as it is."""

    #: Of the latents, and last of the sum of the training rows' residuals.
    covariance: Tensor
    #: The level is corrected in proportion to the means, or where they can be negative evenly.
    base: Callable[[Tensor], Tensor] = torch.ones_like
    #: The correction for one unit of the base, and its derivative in that sum.
    shift: float = 0.0
    share: float = 0.0
    #: The factor for the model's variances, in all and for each row.
    dispersion: float = 1.0
    relative_noise: Callable[[RowMoments], Tensor | float] = lambda rows: 1.0

    def variances(self, rows: RowMoments) -> Tensor:
        """Of each row's noise."""
        return self.dispersion * self.relative_noise(rows) * rows.variance


def correction_from(
    training: Simulation, rows: RowMoments, fitted: Sandwich, row_of_point: Tensor, weights: Tensor
) -> Correction | None:
    """None unless all training rows that count show their outcome, which censored ones do not."""
    points = summed(1.0 * (weights > 0).double(), row_of_point, len(rows.mean))
    counts = summed(weights, row_of_point, len(points)) / points.clamp(min=1)
    is_used = counts > 0
    if training.observed is None or not (observed := training.observed[is_used]).isfinite().all():
        return None
    rows, counts = (
        RowMoments(*(part[is_used] for part in rows)),
        counts[is_used] / counts[is_used].mean(),
    )
    if not (observed.diff().any() and rows.variance.isfinite().all()):
        return None
    base = torch.clone if (training.bounds[0] >= 0).all() else torch.ones_like
    share = 1 / float(counts @ base(rows.mean))
    shift = share * float(counts @ (observed - rows.mean))
    misses = observed - rows.mean - shift * base(rows.mean)

    # A point adds its residual to their sum, and takes from it by moving the means.
    spread = torch.zeros_like(points).masked_scatter(is_used, counts * misses / points[is_used])
    residuals = spread[row_of_point] * (weights > 0)
    terms = residuals - fitted.scores @ (counts @ rows.slopes)
    clustered = float(meat(residuals[:, None], fitted.clusterings))
    design = max(1.0, clustered / float((counts * misses).square().sum()))

    variances = rows.variance.clamp(min=1e-12 * float(rows.variance.mean()))
    own = rows.slopes.square().sum(1).minimum(variances)  # the noise that a row fits itself
    left = float((1 - own / variances).sum())
    phi = dispersion(float(counts @ misses.square()), float(counts @ (variances - own)), left)
    noise = relative_noise(rows, (misses.square() / phi + own) / variances, counts)
    return Correction(fitted.covariance(terms), base, shift, share, design * phi, noise)


def relative_noise(
    rows: RowMoments, ratios: Tensor, counts: Tensor
) -> Callable[[RowMoments], Tensor]:
    """A gamma regression of the squared residuals' ratios to their variances, with a ridge.

    Its features are a row's slopes in the latents, which for a regression are its own features,
    and the logs of its variance and its leverage. New rows stay within the training rows' range.
    """

    def features(of: RowMoments) -> Tensor:
        variances = of.variance.clamp(min=1e-12 * float(rows.variance.mean()))[:, None]
        slopes = of.slopes * (len(ratios) / of.slopes.shape[1] / variances).sqrt()
        leverage = slopes.square().sum(1, keepdim=True) + 0.01
        return torch.cat([slopes, variances.log(), leverage.log()], 1)

    middle = features(rows).mean(0)
    x = features(rows) - middle
    square, weight = x.T * counts @ x, torch.zeros_like(middle)
    for _ in range(50):
        errors = ratios * (-x @ weight).exp()
        errors = errors / (counts @ errors / counts.sum()) - 1
        ridge = torch.full_like(weight, 1 + float(errors.square().mean()))
        weight += (
            torch.linalg.solve(square + ridge.diag(), x.T @ (counts * errors) - ridge * weight) / 2
        )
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
