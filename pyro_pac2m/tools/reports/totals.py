"""Totals over new rows, with intervals that the training rows have calibrated."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import constraints

from pyro_pac2m._runtime.arguments import checked_count
from pyro_pac2m._runtime.autograd import without_hooks
from pyro_pac2m._runtime.dispatch import without_dispatch_modes
from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.messages import warn
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m.data.origin import batches_for
from pyro_pac2m.data.table import Table
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.scoring.intervals import limits, summed, tail_of, variance_of_sum
from pyro_pac2m.scoring.outcomes import Moments
from pyro_pac2m.scoring.predict_rows import Outcome
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.stream import Chunk, Function, Stream
from pyro_pac2m.tools.reports.derivatives import jacobian
from pyro_pac2m.tools.reports.mirrored import mirrored
from pyro_pac2m.tools.reports.sandwich import Sandwich, pointwise

# A new row is named once its variance is this many times the largest in training.
_WILD = 10
_NOT_INDEPENDENT = (
    "A total's interval needs one value for each row, and rows that are independent given the "
    "parameters, but {}. Use predict, and sum its draws. Under our losses they are too wide."
)


def predict_totals(
    model: Function,
    guide: Function,
    data: Any,
    *,
    train: Any,
    loss: Any,
    by: Any = None,
    weights: Any = None,
    groups: Any = None,
    prob: float = 0.9,
    site: str | None = None,
    num_samples: int = 1000,
    seed: int | None = 0,
    data_plates: Iterable[str] | None = None,
    data_sites: Iterable[str] | None = None,
    convert: bool = True,
) -> pd.DataFrame:
    """The outcome's total over new rows, with an interval that allows for a wrong model.

    The frame has a row for each label of ``by``, or one in all. Its columns are ``predicted``,
    ``lower`` and ``upper``, and ``observed`` if the data hold the outcome. The training rows
    correct the level and the rows' variances, so ``predicted`` is not quite the sum of the means.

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
    >>> result = fit(model, guide, (x, y), num_steps="auto", seed=0)
    >>> list(predict_totals(model, guide, (x[:10],), train=(x, y), loss=result.loss).columns)
    ['predicted', 'lower', 'upper']

    :param train: All the data that trained the guide, and ``loss`` the loss that did.
    :param by: A label for each row of ``data``, or a frame of several.
    :param weights: A number for each row of ``data``, by which its outcome is multiplied.
    :param groups: A label for each row of ``train``, as for :func:`summary`. The new rows are taken
        to come in groups like these.

    The other arguments are those of :func:`predict_rows`.
    """
    tail, count = tail_of(prob), -(-checked_count("num_samples", num_samples) // 2)
    loss = pointwise(loss, Selection.of(data_plates, data_sites))
    new, old = batches_for(guide, data, convert), batches_for(guide, train, convert, "train")
    new_index, old_index = Table(new), Table(old)
    old, new = old.fixed(), new.fixed()

    def stream(batches: Any, like: Stream | None) -> Stream:
        outcome, selection = Outcome(for_totals=True), loss.stepper.objective.selection
        wanted: Any = {"predicts": True, "replicates": False, "differentiates": True}
        request = Request(selection=selection, keep=outcome, **wanted)
        found = Stream(model, guide, batches, count, request, like=like)
        outcome.choose(found.plan, site)
        if found.plan.dependence:
            raise ValueError(_NOT_INDEPENDENT.format(f"'{found.plan.dependence}' ties them"))
        return found

    with Restoring(), Seeded(seed):
        training = stream(old, None)
        sandwich = Sandwich(model, guide, old, loss)
        first, rows, num_old = sandwich.locate()
        if (rows < 0).any() or (first != rows).any():
            raise ValueError(_NOT_INDEPENDENT.format("this model's points are not single rows"))
        clusters, counts = old_index.clusters(groups, num_old), sandwich.weights.double()
        counts = summed(counts, rows, num_old) / summed(1.0 * (counts > 0), rows, num_old).clamp(1)
        seen = _sums(training, torch.zeros_like(clusters), counts, sandwich.params)

        future = stream(new, training)
        num_new = sum(future.plan_of(call)[0].num_rows for call in future.calls())
        whole = torch.zeros(num_new, dtype=torch.long, device="cpu"), pd.Index(["total"])
        codes, labels = whole if by is None else new_index.coded("by", by, num_new)
        factors = _checked_weights(weights, new_index, num_new)
        ahead = _sums(future, codes, factors, sandwich.params)

        def total(values: Tensor) -> Tensor:
            return summed(factors * values, codes, len(labels))

        if seen.observed is None or seen.observed[counts > 0].isnan().any():
            raise ValueError(
                "Totals are calibrated on the training rows, but train does not give the outcome "
                "of all that count, as when some are censored. Use predict, and sum its draws."
            )
        if not seen.observed[counts > 0].diff().any():
            raise ValueError(
                f"'{seen.name}' has the same value in every training row, so those rows cannot "
                "tell how far a total may vary. Use predict, and sum its draws."
            )
        # The level is corrected in proportion to the means, or where values can be negative evenly.
        is_amount = _is_never_negative(training.plan.supports[seen.name])
        old_base, new_base = (
            r.mean if is_amount else torch.ones_like(r.mean) for r in (seen, ahead)
        )
        misses = (counts * (seen.observed - seen.mean)).where(counts > 0, 0.0)
        shift = misses.sum() / (counts * old_base).sum()
        misses = misses - shift * counts * old_base
        share = total(new_base) / (counts * old_base).sum()
        slopes = (ahead.slopes - share[:, None] * seen.slopes) * (1 + shift * is_amount)

        squares = (misses.square() / counts)[counts > 0].sum()
        design = (variance_of_sum(misses, clusters) / misses.square().sum()).clamp(min=1)
        dispersion = design * squares / (counts * seen.variance).sum()
        of_rows = dispersion * total(factors * ahead.variance)
        is_wild = ahead.variance > _WILD * seen.variance.max()
        is_wild &= dispersion * factors.square() * ahead.variance > of_rows[codes] / 2
        if is_wild.any():
            row = new_index.index(num_new)[int((ahead.variance * is_wild).argmax())]
            warn(
                f"Row {row} of data is far less certain than any training row, and makes most of "
                "a total's width. Under a log link, a wide guide does that where a feature is "
                "extreme. Clip such features or take their logarithm, or fit with Trace_ELBO."
            )
        of_level = share.square() * misses.square().sum()
        influence = sandwich.influence(slopes, labels, beside=of_rows + of_level)
    terms = summed(influence.of_points, rows, num_old) + misses[:, None] * share
    error = (variance_of_sum(terms, clusters) + influence.of_prior + of_rows).sqrt()
    predicted = total(ahead.mean + shift * new_base)
    ends = limits(predicted, error, tail, is_amount and bool((factors >= 0).all()))
    columns = {"predicted": predicted, **ends}
    if ahead.observed is not None:
        columns["observed"] = total(ahead.observed.where(factors != 0, 0.0))
    return pd.DataFrame({name: column.numpy() for name, column in columns.items()}, labels)


def _is_never_negative(support: Any) -> bool:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support is constraints.boolean or bool(
        torch.as_tensor(getattr(support, "lower_bound", -1) >= 0).all()
    )


def _checked_weights(weights: Any, index: Table, count: int) -> Tensor:
    if weights is None:
        return torch.ones(count, dtype=torch.double, device="cpu")
    frame = index.column("weights", weights, count)
    numbers = pd.to_numeric(frame.iloc[:, 0], errors="coerce").to_numpy(float)
    if frame.shape[1] > 1 or not np.isfinite(numbers).all():
        raise ValueError("weights must hold one finite number for each row.")
    return torch.tensor(numbers, device="cpu")


class _Rows(NamedTuple):
    name: str
    #: Each row's predictive mean and variance, and its value, which is NaN where it is masked.
    mean: Tensor
    variance: Tensor
    observed: Tensor | None
    #: The Jacobian of each segment's weighted sum of the means, in the parameters.
    slopes: Tensor


def _sums(stream: Stream, codes: Tensor, weights: Tensor, params: list[Tensor]) -> _Rows:
    outcome: Any = stream.request.keep
    reducer = _Sums(outcome, codes, weights, params)
    for is_second in (False, True):
        reducer.start = 0
        with without_hooks(params), mirrored(is_second):
            stream.feed(reducer)
    parts = zip(*(moments.result() for moments in reducer.moments.values()), strict=True)
    mean, variance = map(torch.cat, parts)
    mean, variance = mean.where(weights != 0, 0.0), variance.where(weights != 0, 0.0)
    if not (mean + variance).isfinite().all():
        raise ValueError(
            f"Totals need a finite mean and variance, which '{outcome.name}' lacks in some rows. "
            "Classes have none, nor has a Cauchy, or a StudentT whose df can be 2 or less."
        )
    observed = torch.cat(list(reducer.observed.values())) if reducer.observed else None
    return _Rows(outcome.name, mean, variance, observed, reducer.slopes / (2 * stream.num_samples))


class _Sums:
    """Reduces the draws to each row's moments, and to the slopes of the segments' sums."""

    def __init__(self, outcome: Outcome, codes: Tensor, weights: Tensor, params: Any) -> None:
        self._outcome, self._codes, self._weights, self._params = outcome, codes, weights, params
        #: By each batch's first row.
        self.moments: dict[int, Moments] = {}
        self.observed: dict[int, Tensor] = {}
        self.start, self.slopes = 0, weights.new_zeros(())

    def add(self, chunk: Chunk) -> None:
        kept, self._stop = self._outcome.of(chunk), self.start + chunk.plan.num_rows
        if "mean" not in kept:
            raise ValueError(f"Totals need the mean and variance of '{self._outcome.name}'.")
        if kept["mean"].shape[1:] != (chunk.plan.num_rows, 1):
            raise ValueError(_NOT_INDEPENDENT.format(f"'{self._outcome.name}' has more or fewer"))
        rows, means = slice(self.start, self._stop), kept["mean"][..., 0]
        with without_dispatch_modes(), torch.enable_grad():
            self.moments.setdefault(self.start, Moments()).add(means, kept["variance"][..., 0])
            if "observed" in kept:
                self.observed[self.start] = kept["observed"][0, :, 0].detach().cpu().double()
            weighted = self._weights[rows] * means.sum(0).cpu()
            totals = summed(weighted, self._codes[rows], int(self._codes.max()) + 1)
            self.slopes = self.slopes + jacobian(totals, self._params, means.numel())

    def end_batch(self) -> None:
        self.start = self._stop
