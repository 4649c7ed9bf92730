"""The error of the predicted means, which comes from the latents and from the corrected level.

There is one class for a normal with a full covariance, and one for a multilevel normal.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from pyro_pac2m.tools.reports.correction import Correction
from pyro_pac2m.tools.reports.gaussian import frozen_noise, matrix_function
from pyro_pac2m.tools.reports.multilevel.draws import error_draws, posterior_offsets
from pyro_pac2m.tools.reports.multilevel.errors import Multilevel
from pyro_pac2m.tools.reports.sandwich import Sandwich
from pyro_pac2m.tools.reports.simulation import RowMoments, Simulation

#: From values of some rows, which come first, and the slice of those rows, to sums by segment.
Sums = Callable[[Tensor, slice], Tensor]
#: The pairs of draws for the rows' moments in a multilevel model. Their noise matters only where a
#: latent is drawn afresh, and is then a tenth of that latent's own.
_MOMENT_PAIRS = 100


class MeanErrors(Protocol):
    """What the totals need to know of a fitted normal."""

    degrees_of_freedom: float

    def rows(self, simulation: Simulation) -> RowMoments:
        """The moments of the simulation's rows."""

    def correct_level(self, training: Simulation, rows: RowMoments, correction: Correction) -> None:
        """From now on, count the error of the residuals' sum, by which the level is corrected.

        :param rows: The moments of the training rows.
        """

    def variances(self, future: Simulation, rows: RowMoments, sums: Sums, shares: Tensor) -> Tensor:
        """For each segment, the variance of its predicted total.

        :param shares: For each segment, the derivative of that in the sum of the residuals.
        """

    def draws(self, widening: float) -> tuple[Tensor, Tensor]:
        """A table of latents that vary by so many errors, and beside each that sum's error."""


class FullMeanErrors:
    """The delta method, with the rows' slopes in all the latents.

    :param pairs: Half the number of draws.
    """

    def __init__(self, fitted: Sandwich, pairs: int) -> None:
        self._fitted, size = fitted, len(fitted.response)
        self.degrees_of_freedom = fitted.degrees_of_freedom
        self._noise = frozen_noise(max(pairs, 2 * size), size)
        #: That of the latents' noise, and last of the sum of the residuals.
        self._covariance = fitted.covariance(fitted.scores.new_zeros(len(fitted.scores)))

    def rows(self, simulation: Simulation) -> RowMoments:
        return simulation.rows(self._fitted.gaussian, self._noise)

    def correct_level(self, training: Simulation, rows: RowMoments, correction: Correction) -> None:
        assert correction.counts is not None
        is_used = correction.counts > 0
        slopes = correction.counts[is_used] @ rows.slopes[is_used]
        # A point adds its residual to the sum, and takes from it by moving the means.
        terms = correction.residuals - self._fitted.scores @ slopes
        self._covariance = self._fitted.covariance(terms)

    def variances(self, future: Simulation, rows: RowMoments, sums: Sums, shares: Tensor) -> Tensor:
        slopes = torch.column_stack([sums(rows.slopes, slice(None)), shares])
        return (slopes @ self._covariance * slopes).sum(1)

    def draws(self, widening: float) -> tuple[Tensor, Tensor]:
        root = widening * matrix_function(lambda values: values.relu().sqrt(), self._covariance)
        moves = torch.cat([self._noise, torch.randn_like(self._noise[:, :1])], 1) @ root
        return self._fitted.gaussian.at(moves[:, :-1]), moves[:, -1]


class MultilevelMeanErrors:
    """Runs the model at draws of the latents' error, since the rows' slopes would be too many.

    :param ways: The user's ways of clustering, each with a code for each point.
    :param pairs: Half the number of draws.
    """

    def __init__(self, fitted: Multilevel, ways: list[Tensor], pairs: int) -> None:
        self._shared, self._centre = fitted.sandwich.gaussian, fitted.position.centre
        self.degrees_of_freedom = fitted.sandwich.degrees_of_freedom
        self._offsets = posterior_offsets(fitted, _MOMENT_PAIRS)
        self._moves = error_draws(fitted, ways, pairs)
        #: Beside each move, the error of the sum of the residuals.
        self._levels = self._moves.new_zeros(len(self._moves))

    def rows(self, simulation: Simulation) -> RowMoments:
        return simulation.rows_in_pairs(self._shared, self._offsets)

    def correct_level(self, training: Simulation, rows: RowMoments, correction: Correction) -> None:
        """The corrected training total is the observed one, whose variance the residuals give.

        An efficient estimate is uncorrelated with its difference from another (Hausman 1978). So
        the residuals' sum has, on its own, the variance that the predicted total lacks of that.
        """
        assert correction.counts is not None
        counts = correction.counts

        def total(values: Tensor, rows: slice) -> Tensor:
            own = counts[rows, None]
            return (own * values).where(own > 0, 0.0).sum(0, keepdim=True)

        predicted = self._changes(training, total, 1)[0]
        wanted = float((counts.square() * correction.variances(rows))[counts > 0].sum())
        lacking = wanted - float(predicted.square().mean())
        if lacking < 0:
            self._levels = predicted * ((wanted / (wanted - lacking)) ** 0.5 - 1)
            return
        noise = torch.randn_like(predicted)
        noise -= predicted * (noise @ predicted) / (predicted @ predicted).clamp(min=1e-300)
        self._levels = noise * (lacking / noise.square().mean()).sqrt()

    def variances(self, future: Simulation, rows: RowMoments, sums: Sums, shares: Tensor) -> Tensor:
        changes = self._changes(future, sums, len(shares)).addr_(shares, self._levels)
        return changes.norm(dim=1).square() / len(self._moves)

    def draws(self, widening: float) -> tuple[Tensor, Tensor]:
        table = torch.cat([self._moves, -self._moves]).mul_(widening).add_(self._centre)
        return table, widening * torch.cat([self._levels, -self._levels])

    def _changes(self, simulation: Simulation, sums: Sums, count: int) -> Tensor:
        """``[segments, moves]``: how each move changes ``count`` sums of the rows' means."""
        changes = self._moves.new_zeros(count, len(self._moves))

        def add(side: int, draws: slice, rows: slice, means: Tensor, variances: Tensor) -> None:
            changes[:, draws] += side / 2 * sums(means.T, rows)

        simulation.run_in_pairs(self._centre, self._moves, add)
        return changes
