"""The table of totals."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m._runtime.arguments import checked_count, tail_of
from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.lock import exclusive
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m.data.origin import batches_for
from pyro_pac2m.data.table import Table
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.tools.reports.correction import Correction, correction_from, limits
from pyro_pac2m.tools.reports.density import Density, kept
from pyro_pac2m.tools.reports.gaussian import frozen_noise, matrix_function
from pyro_pac2m.tools.reports.sandwich import (
    Sandwich,
    clusterings_of,
    sandwich,
    summed,
    t_quantile,
)
from pyro_pac2m.tools.reports.simulation import Simulation


@exclusive
@torch.inference_mode(False)
def predict_totals(
    model: Function,
    guide: Function,
    data: Any,
    *,
    train: Any,
    loss: Any = None,
    by: Any = None,
    weights: Any = None,
    groups: Any = None,
    prob: float = 0.9,
    site: str | None = None,
    from_prior: Iterable[str] | None = None,
    past: Any = None,
    num_samples: int = 1000,
    seed: int | None = 0,
    data_plates: Iterable[str] | None = None,
    data_sites: Iterable[str] | None = None,
    convert: bool = True,
) -> pd.DataFrame:
    """The outcome's total over new rows, with an interval that allows for a wrong model.

    Like :func:`summary`, it works from the ELBO's optimum, whichever loss trained the guide. The
    frame has a row for each label of ``by``, or one in all. Its columns are ``predicted``,
    ``lower`` and ``upper``, and ``observed`` if the data hold the outcome. Where the training rows
    are independent given the parameters, they correct the level and the rows' variances.

    >>> import pyro, torch
    >>> from pyro.distributions import Normal
    >>> from pyro.infer.autoguide import AutoNormal
    >>> from pyro_pac2m import fit
    >>> def model(x, y=None):
    ...     slope = pyro.sample("slope", Normal(0.0, 3.0))
    ...     with pyro.plate("rows", len(x)):
    ...         pyro.sample("y", Normal(slope * x, 1.0), obs=y)
    >>> x, guide = torch.linspace(0, 1, 50), AutoNormal(model)
    >>> y = 2 * x + torch.randn(50)
    >>> _ = fit(model, guide, (x, y), seed=0)
    >>> list(predict_totals(model, guide, (x[:10],), train=(x, y)).columns)
    ['predicted', 'lower', 'upper']

    :param train: All the data that trained the guide. ``loss`` is as for :func:`summary`.
    :param by: A label for each row of ``data``, or a frame of several.
    :param weights: A number for each row of ``data``, by which its outcome is multiplied. It is
        needed if the model masks some of them.
    :param groups: A label for each row of ``train``, as for :func:`summary`. The new rows are taken
        to come in groups like these.
    :param site: An outcome, or a deterministic site with a value for each row, such as a number of
        claims times their mean size. Sites that a loop makes, as ``y_1`` and ``y_2``, are ``"y"``.
    :param past: The training data, if ``data`` continue them. Only the rows after them count.

    The other arguments are those of :func:`predict_rows`.
    """
    tail, pairs = tail_of(prob), -(-checked_count("num_samples", num_samples) // 2)
    new, old = batches_for(guide, data, convert), batches_for(guide, train, convert, "train")
    new_index, old_index = Table(new), Table(old)
    with Restoring(), Seeded(seed):
        density = Density(model, guide, kept(old), loss, Selection.of(data_plates, data_sites))
        plain = Request(selection=density.request.selection, predicts=True)
        request = Request.of("prior", *plain.selection, from_prior, predicts=True)
        request = request.with_past(past, guide, convert)
        future = Simulation(model, guide, density, kept(new), request, site)
        count = len(future.is_future)
        whole = torch.zeros(count, dtype=torch.long, device="cpu"), pd.Index(["total"])
        codes, labels = whole if by is None else new_index.coded("by", by, count)
        factors = _checked_weights(weights, new_index, future) * future.is_future

        first, rows, num_old = density.locate()
        has_rows = bool((rows >= 0).all())
        clusterings = clusterings_of(groups, old_index, num_old if has_rows else len(rows))
        fitted = sandwich(density, [(s, c[rows] if has_rows else c) for s, c in clusterings])
        noise = frozen_noise(max(pairs, 2 * len(fitted.response)), len(fitted.response))
        correction = Correction(fitted.covariance(0 * density.weights))
        are_single = has_rows and torch.equal(first, rows)
        is_tied = not are_single or future.is_serial or density.plan.dependence is not None
        if not is_tied:
            training = Simulation(model, guide, density, density.batches, plain, site)
            seen = training.rows(fitted.gaussian, noise)
            found = correction_from(training, seen, fitted, rows, density.weights)
            correction = found or correction

        totals = _Totals(factors, codes, len(labels), future)
        if is_tied or request.from_prior:
            columns = totals.by_draws(fitted, correction, noise, tail, is_tied)
        else:
            columns = totals.by_formula(fitted, correction, noise, tail)
    low, high = totals.bounds()
    columns = {name: column.clamp(low, high) for name, column in columns.items()}
    if future.observed is not None:
        columns["observed"] = totals.of(future.observed)
    return pd.DataFrame({name: column.numpy() for name, column in columns.items()}, labels)


class _Totals:
    """The weighted sums of the new rows, by segment."""

    def __init__(self, factors: Tensor, codes: Tensor, count: int, future: Simulation) -> None:
        self._factors, self._codes, self._count, self._future = factors, codes, count, future

    def of(self, values: Tensor, power: int = 1, rows: slice = slice(None)) -> Tensor:
        """Of values that have the rows first. A variance takes the weights to the power of two."""
        factors = (self._factors[rows] ** power).reshape(-1, *[1] * (values.dim() - 1))
        return summed((factors * values).where(factors != 0, 0.0), self._codes[rows], self._count)

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The least and the most that the outcome's support allows."""
        low, high = self._future.bounds
        is_positive = self._factors > 0
        return self.of(low.where(is_positive, high)), self.of(high.where(is_positive, low))

    def by_formula(
        self, fitted: Sandwich, correction: Correction, noise: Tensor, tail: float
    ) -> dict[str, Tensor]:
        """The delta method for the means, plus the variances of rows that are independent."""
        rows = self._future.rows(fitted.gaussian, noise)
        shift = self.of(correction.base(rows.mean)) * correction.shift
        predicted = self.of(rows.mean) + shift
        _check_finite(predicted, self._future)
        share = self.of(correction.base(rows.mean)) * correction.share
        slopes = torch.cat([self.of(rows.slopes), share[:, None]], 1)
        of_means = (slopes @ correction.covariance * slopes).sum(1)
        error = (of_means + self.of(correction.variances(rows), 2)).sqrt()
        _check_finite(error, self._future)
        reach = t_quantile(tail, fitted.degrees_of_freedom) * error
        return {"predicted": predicted, **limits(predicted, reach, self.bounds()[0] >= 0)}

    def by_draws(
        self, fitted: Sandwich, correction: Correction, noise: Tensor, tail: float, is_tied: bool
    ) -> dict[str, Tensor]:
        """The latents vary as the sandwich says, and the model does the rest."""
        widening = t_quantile(tail, fitted.degrees_of_freedom) / t_quantile(tail, 1e9)
        root = widening * matrix_function(lambda v: v.relu().sqrt(), correction.covariance)
        moves = torch.cat([noise, torch.randn_like(noise[:, :1])], 1) @ root
        means, variances, bases = noise.new_zeros(3, self._count, len(noise))

        def add(draws: slice, rows: slice, mean: Tensor, variance: Tensor) -> None:
            means[:, draws] += self.of(mean.T, 1, rows)
            bases[:, draws] += self.of(correction.base(mean.T), 1, rows)
            variances[:, draws] += self.of(variance.T, 2, rows)

        self._future.run(fitted.gaussian.at(moves[:, :-1]), add, is_tied)
        means += bases * (correction.shift + correction.share * moves[:, -1])
        draws = means + (correction.dispersion * variances).sqrt() * torch.randn_like(means)
        _check_finite(draws, self._future)
        lower, upper = torch.from_numpy(np.quantile(draws.numpy(), [tail, 1 - tail], axis=1))
        return {"predicted": means.mean(1), "lower": lower, "upper": upper}


def _check_finite(values: Tensor, future: Simulation) -> None:
    if not values.isfinite().all():
        raise ValueError(
            f"Totals need a finite mean and variance, which '{future.name}' lacks in some rows. "
            "A Cauchy has none, nor has a StudentT whose df can be 2 or less."
        )


def _checked_weights(weights: Any, index: Table, future: Simulation) -> Tensor:
    if weights is None and (future.is_masked & future.is_future).any():
        raise ValueError(
            f"The model masks some rows of '{future.name}', so pass weights to say whether they "
            "count: 0 for a row that is padding, and 1 for a row whose outcome is only unknown."
        )
    if weights is None:
        return future.is_future.double()
    frame = index.column("weights", weights, len(future.is_future))
    numbers = pd.to_numeric(frame.iloc[:, 0], errors="coerce").to_numpy(float)
    if frame.shape[1] > 1 or not np.isfinite(numbers).all():
        raise ValueError("weights must hold one finite number for each row.")
    return torch.tensor(numbers, device="cpu")
