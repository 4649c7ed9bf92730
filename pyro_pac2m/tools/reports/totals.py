"""The table of totals."""

import math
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
from pyro_pac2m.tools.joint.joining import kept
from pyro_pac2m.tools.reports.clusters import clusterings_of, summed, ways_of
from pyro_pac2m.tools.reports.correction import Correction, correction_from, limits
from pyro_pac2m.tools.reports.density import Density
from pyro_pac2m.tools.reports.mean_errors import FullMeanErrors, MeanErrors, MultilevelMeanErrors
from pyro_pac2m.tools.reports.method import fitted_normal, structure_for
from pyro_pac2m.tools.reports.multilevel.errors import Multilevel
from pyro_pac2m.tools.reports.sandwich import t_quantile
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
    :param by: A label for each row of ``data``, the name of a column, or a frame of several.
    :param weights: A number for each row of ``data``, by which its outcome is multiplied. It is
        needed if the model masks some of them.
    :param groups: A label for each row of ``train``, as for :func:`summary`. The new rows are taken
        to come in groups like these.
    :param site: An outcome, or a deterministic site with a value for each row, such as a number of
        claims times their mean size. Sites that a loop makes, as ``y_1`` and ``y_2``, are ``"y"``.
    :param past: The training data, if ``data`` continue them. Only the rows after them count.

    The other arguments are those of :func:`predict_rows`.
    """
    tail, pairs = tail_of(prob), math.ceil(checked_count("num_samples", num_samples) / 2)
    new, old = batches_for(guide, data, convert), batches_for(guide, train, convert, "train")
    new_table, old_table = Table(new, [by, weights]), Table(old, [groups])
    with Restoring(), Seeded(seed):
        density = Density(model, guide, old, loss, Selection.of(data_plates, data_sites))
        structure, selection = structure_for(density), density.request.selection
        request = Request.of("prior", *selection, from_prior, predicts=True)
        request = request.with_past(past, guide, convert)
        future = Simulation(model, guide, density, kept(new), request, site)
        segments = _Segments(by, weights, new_table, future)

        first_row, last_row, num_rows = density.locate()
        has_rows = bool((last_row >= 0).all())
        ways = ways_of(groups, old_table, num_rows if has_rows else len(last_row))
        ways = [codes[last_row] for codes in ways] if has_rows else ways
        fitted = fitted_normal(density, structure, ways)
        errors: MeanErrors
        if isinstance(fitted, Multilevel):
            future.join_batches()
            errors = MultilevelMeanErrors(fitted, ways, pairs)
        else:
            errors = FullMeanErrors(fitted, pairs)

        # Residuals can correct only rows that are independent given the latents.
        are_rows_points = has_rows and torch.equal(first_row, last_row)
        is_tied = not are_rows_points or future.is_serial or density.plan.dependence is not None
        correction = Correction(torch.zeros_like(density.weights))
        if not is_tied:
            plain = Request(selection=selection, predicts=True)
            training = Simulation(model, guide, density, density.joint.batches, plain, site)
            rows, clusterings = errors.rows(training), clusterings_of(ways, len(last_row))
            if found := correction_from(training, rows, clusterings, last_row, density.weights):
                correction = found
                errors.correct_level(training, rows, correction)

        if is_tied or request.from_prior:
            columns = _by_draws(segments, future, errors, correction, tail, is_tied)
        else:
            columns = _by_formula(segments, future, errors, correction, tail)
    low, high = segments.bounds()
    columns = {name: column.clamp(low, high) for name, column in columns.items()}
    if future.observed is not None:
        columns["observed"] = segments.sums(future.observed)
    return pd.DataFrame({name: column.numpy() for name, column in columns.items()}, segments.labels)


class _Segments:
    """Takes weighted sums of the new rows, for each label of ``by``."""

    def __init__(self, by: Any, weights: Any, table: Table, future: Simulation) -> None:
        count = len(future.is_future)
        self._codes = torch.zeros(count, dtype=torch.long, device="cpu")
        self.labels: pd.Index = pd.Index(["total"])
        if by is not None:
            self._codes, self.labels = table.coded("by", by, count)
        self._factors = _checked_weights(weights, table, future) * future.is_future
        self._future = future

    def sums(self, values: Tensor, rows: slice = slice(None), power: int = 1) -> Tensor:
        """Those of values that have the rows first.

        :param rows: Which rows they are, if not all.
        :param power: That of the weights, which for a variance is two.
        """
        factors = (self._factors[rows] ** power).reshape(-1, *[1] * (values.dim() - 1))
        weighted = (factors * values).masked_fill_(factors == 0, 0.0)  # such a row may be NaN
        return summed(weighted, self._codes[rows], len(self.labels))

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The least and the most that the outcome's support allows."""
        low, high = self._future.bounds
        is_positive = self._factors > 0
        return self.sums(low.where(is_positive, high)), self.sums(high.where(is_positive, low))


def _by_formula(
    segments: _Segments, future: Simulation, errors: MeanErrors, correction: Correction, tail: float
) -> dict[str, Tensor]:
    """The variance of the predicted means, plus that of rows which are independent."""
    rows = errors.rows(future)
    bases = segments.sums(correction.base(rows.mean))
    predicted = segments.sums(rows.mean) + bases * correction.shift
    _check_finite(predicted, future)
    of_means = errors.variances(future, rows, segments.sums, bases * correction.share)
    error = (of_means + segments.sums(correction.variances(rows), power=2)).sqrt()
    _check_finite(error, future)
    reach = t_quantile(tail, errors.degrees_of_freedom) * error
    return {"predicted": predicted, **limits(predicted, reach, segments.bounds()[0] >= 0)}


def _by_draws(
    segments: _Segments,
    future: Simulation,
    errors: MeanErrors,
    correction: Correction,
    tail: float,
    is_tied: bool,
) -> dict[str, Tensor]:
    """The latents vary by their errors, and the model does the rest.

    :param is_tied: Whether the rows depend on each other, so that their outcomes must be drawn too.
    """
    widening = t_quantile(tail, errors.degrees_of_freedom) / t_quantile(tail, math.inf)
    table, levels = errors.draws(widening)
    means, variances, bases = table.new_zeros(3, len(segments.labels), len(table))

    def add(draws: slice, rows: slice, mean: Tensor, variance: Tensor) -> None:
        means[:, draws] += segments.sums(mean.T, rows)
        bases[:, draws] += segments.sums(correction.base(mean.T), rows)
        variances[:, draws] += segments.sums(variance.T, rows, power=2)

    future.run(table, add, is_tied)
    means += bases * (correction.shift + correction.share * levels)
    draws = means + (correction.dispersion * variances).sqrt() * torch.randn_like(means)
    _check_finite(draws, future)
    lower, upper = torch.from_numpy(np.quantile(draws.numpy(), [tail, 1 - tail], axis=1))
    return {"predicted": means.mean(1), "lower": lower, "upper": upper}


def _check_finite(values: Tensor, future: Simulation) -> None:
    if not values.isfinite().all():
        raise ValueError(
            f"Totals need a finite mean and variance, which '{future.name}' lacks in some rows. "
            "A Cauchy has none, nor has a StudentT whose df can be 2 or less."
        )


def _checked_weights(weights: Any, table: Table, future: Simulation) -> Tensor:
    if weights is None and (future.is_masked & future.is_future).any():
        raise ValueError(
            f"The model masks some rows of '{future.name}', so pass weights to say whether they "
            "count: 0 for a row that is padding, and 1 for a row whose outcome is only unknown."
        )
    if weights is None:
        return future.is_future.double()
    frame = table.column("weights", weights, len(future.is_future))
    column = frame.iloc[:, 0].infer_objects()
    if np.asarray(column).dtype.kind in "mM" or isinstance(column.dtype, pd.DatetimeTZDtype):
        raise ValueError(
            "weights holds durations or dates, which have no unit as numbers. Divide durations by "
            "the unit that the model's outcome is per, as in weights / pandas.Timedelta(days=1)."
        )
    numbers = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    if frame.shape[1] > 1 or not np.isfinite(numbers).all():
        raise ValueError("weights must hold one finite number for each row.")
    return torch.tensor(numbers, device="cpu")
