"""Held-out scores of a trained guide."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m._internals.stored import Stored
from pyro_pac2m.arguments import checked_count
from pyro_pac2m.data.batches import Batch, Batches, seed_everything
from pyro_pac2m.isolation.random_state import preserved_random_state
from pyro_pac2m.messages import warn
from pyro_pac2m.scoring.calibration import Calibration, Sums, curve, metrics
from pyro_pac2m.scoring.stream import Scorer
from pyro_pac2m.structure.roles import Selection

Function = Callable[..., Any]
_JACKKNIFE_GROUPS = 10


@dataclass(repr=False)
class Evaluation(Stored):
    """Held-out scores, in nats; higher is better. What the likelihood does not allow is None."""

    #: Each point's log predictive density.
    pointwise: Tensor
    #: The Monte Carlo standard error of ``elpd``.
    mcse: float
    #: About how much ``elpd`` would rise with unlimited draws.
    mc_bias: float
    num_samples: int
    #: The share of values inside the central 50% and 90% intervals, and their mean widths.
    coverage_50: float | None = None
    coverage_90: float | None = None
    width_50: float | None = None
    width_90: float | None = None
    #: The mean continuous ranked probability score; lower is better.
    crps: float | None = None
    accuracy: float | None = None
    #: The expected calibration error of the most probable class, over ten bins.
    calibration_error: float | None = None
    sums: Sums = field(default_factory=dict)

    @property
    def elpd(self) -> float:
        """The log predictive density, summed over the points."""
        return float(self.pointwise.double().sum())

    @property
    def mlpd(self) -> float:
        """Its mean over the points."""
        return self.elpd / len(self.pointwise)

    @property
    def se(self) -> float:
        """The standard error of ``elpd`` that comes from the choice of test points."""
        count = len(self.pointwise)
        return float(self.pointwise.double().std()) * math.sqrt(count) if count > 1 else math.nan

    @property
    def calibration(self) -> pd.DataFrame | None:
        """The ``claimed`` against the ``observed`` frequency, of coverage or of right guesses."""
        return curve(self.sums)

    @property
    def needs_more_samples(self) -> bool:
        """Whether more draws would move the score by a quarter of ``se`` and 0.01 a point."""
        tolerance = max(0.01 * len(self.pointwise), 0.25 * self.se)
        return abs(self.mc_bias) + self.mcse > tolerance

    def _from_format_1(self, state: dict[str, Any]) -> dict[str, Any]:
        return {"sums": vars(state.pop("_calibration"))["_sums"], **state}

    def __repr__(self) -> str:
        extras = "".join(f"\n{k} {v:.3g}" for k, v in metrics(self.sums).items())
        return (
            f"elpd {self.elpd:.1f} ± {self.se:.1f} on {len(self.pointwise)} points "
            f"(Monte Carlo error {self.mcse:.2g})\nmlpd {self.mlpd:.3f}{extras}"
        )


def log_likelihood(
    model: Function,
    guide: Function,
    data: Any,
    *,
    num_samples: int = 1000,
    local: str = "prior",
    data_plates: Iterable[str] | None = None,
    data_sites: Iterable[str] | None = None,
    seed: int | None = None,
) -> Tensor:
    """Each point's log-likelihood under each draw from the guide, as ``[samples, points]``.

    Every point is scored once: subsampling and scales are ignored, and masked points dropped.

    :param data: The model's arguments: a tuple, a dict, or an iterable of either.
    :param num_samples: For an ensemble, this is rounded up to a multiple of its size.
    :param local: Local latents come from their ``"prior"``, or from an amortised ``"guide"``, in
        which case the entries include the log importance weights.
    :param data_plates: As for :class:`PAC2Bayes`, like ``data_sites``.
    :param seed: If given, the result is repeatable and the global random state is left alone.
    """
    selection = Selection.of(data_plates, data_sites)
    with seeded(seed):
        scorer, batches = _start(model, guide, data, num_samples, local, selection, False)
        columns = []
        for batch in batches:
            log_lik = counted = None
            for chunk in scorer.chunks(batch):
                if log_lik is None:
                    log_lik = chunk.log_lik.new_empty(scorer.num_samples, len(chunk.counted))
                log_lik[chunk.draws.start : chunk.draws.stop] = chunk.log_lik
                counted = chunk.counted if counted is None else counted | chunk.counted
            assert log_lik is not None and counted is not None
            columns.append(log_lik if counted.all() else log_lik[:, counted])
    return columns[0] if len(columns) == 1 else torch.cat(columns, 1)


def evaluate(
    model: Function,
    guide: Function,
    data: Any,
    *,
    num_samples: int = 1000,
    local: str = "prior",
    data_plates: Iterable[str] | None = None,
    data_sites: Iterable[str] | None = None,
    seed: int | None = None,
) -> Evaluation:
    """Score a trained guide on held-out data, without ever holding all draws in memory.

    The arguments are those of :func:`log_likelihood`. A :class:`PAC2Warning` says when more draws
    would change the answer.
    """
    result = score(
        model, guide, data, num_samples, local, Selection.of(data_plates, data_sites), seed
    )
    if result.needs_more_samples:
        warn(
            f"More draws would change this score: with num_samples={result.num_samples}, elpd is "
            f"about {result.mc_bias:.2g} too low, with a Monte Carlo error of {result.mcse:.2g}. "
            "Raise num_samples, or with an amortised guide use local='guide'."
        )
    return result


def score(
    model: Function,
    guide: Function,
    data: Any,
    num_samples: int,
    local: str,
    selection: Selection,
    seed: int | None,
) -> Evaluation:
    with seeded(seed):
        scorer, batches = _start(model, guide, data, num_samples, local, selection, True)
        rounds = torch.arange(scorer.num_samples, device="cpu") // scorer.round
        group_of_draw = rounds % _JACKKNIFE_GROUPS
        calibration = Calibration(scorer.labels)
        sums = torch.cat([_group_sums(scorer, b, group_of_draw, calibration) for b in batches], 1)
    if not sums.shape[1]:
        raise ValueError("Every point of these data is masked, so there is no score.")
    pointwise = sums.logsumexp(0) - math.log(scorer.num_samples)
    mcse, bias = _jackknife(sums, group_of_draw.bincount().tolist(), float(pointwise.sum()))
    return Evaluation(
        pointwise,
        mcse,
        bias,
        scorer.num_samples,
        **metrics(calibration.sums),
        sums=calibration.sums,
    )


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    if seed is None:
        yield
        return
    with preserved_random_state():
        seed_everything(checked_count("seed", seed, least=0))
        yield


def _start(
    model: Function,
    guide: Function,
    data: Any,
    num_samples: int,
    local: str,
    selection: Selection,
    replicate: bool,
) -> tuple[Scorer, Iterable[Batch]]:
    num_samples = checked_count("num_samples", num_samples)
    batches = iter(Batches.of(data))
    first = next(batches)
    scorer = Scorer(model, guide, first, num_samples, local, selection, replicate)
    return scorer, chain([first], batches)


def _group_sums(
    scorer: Scorer, batch: Batch, group_of_draw: Tensor, calibration: Calibration
) -> Tensor:
    """``[groups, points]``: the log of the summed likelihood within each group of draws."""
    sums = counted = None
    for chunk in scorer.chunks(batch):
        if sums is None:
            shape = (int(group_of_draw.max()) + 1, len(chunk.counted))
            sums = chunk.log_lik.new_full(shape, -math.inf, dtype=torch.float64)
        groups = group_of_draw[chunk.draws.start : chunk.draws.stop]
        for group in groups.unique().tolist():
            sums[group] = sums[group].logaddexp(chunk.log_lik[groups == group].logsumexp(0))
        counted = chunk.counted if counted is None else counted | chunk.counted
        calibration.add(chunk.replicates)
    calibration.end_batch()
    assert sums is not None
    return sums[:, counted]


def _jackknife(sums: Tensor, sizes: list[int], elpd: float) -> tuple[float, float]:
    """The standard error of elpd and its downward bias, from leaving out each group of draws.

    All points share the draws, so their errors do not average out as independent ones would.
    """
    count = len(sizes)
    if count == 1:
        return math.nan, math.nan
    estimates = torch.stack(
        [
            (torch.cat([sums[:g], sums[g + 1 :]]).logsumexp(0) - math.log(sum(sizes) - size)).sum()
            for g, size in enumerate(sizes)
        ]
    )
    error = math.sqrt(count - 1) * float(estimates.std(correction=0))
    return error, (count - 1) * (elpd - float(estimates.mean()))
