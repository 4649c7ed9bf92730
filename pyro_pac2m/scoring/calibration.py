"""How well a predictive's intervals or class probabilities fit held-out values."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m.points.points import Points, per_point
from pyro_pac2m.points.sites import Site
from pyro_pac2m.scoring.kept_draws import KeptDraws, quantiles
from pyro_pac2m.scoring.moments import Moments
from pyro_pac2m.scoring.stream import Chunk

#: The probabilities of the central intervals whose coverage is counted: 0, 0.05 and so on to 1.
_LEVELS = torch.linspace(0, 1, 21, dtype=torch.float64, device="cpu")
#: The places of 0.5 and of 0.9 among those.
_LEVEL_50, _LEVEL_90 = 10, 18
#: The bins of confidence for the calibration error of classes, as the docs state it.
_BINS = 10

#: Totals over the observed elements, from which the metrics follow. ``points`` counts the points,
#: and ``uncovered`` those without replicates. Numbers add ``numbers``, ``covered`` (by level),
#: ``width_50``, ``width_90`` and ``crps``. Classes add ``labels``, ``confidence`` and ``correct``,
#: each by bin.
Sums = dict[str, Tensor]


class Calibration:
    """A reducer that holds the replicates against the observed values.

    It gives :attr:`sums` over all observed elements, and each element's :meth:`errors`.
    """

    def __init__(self, num_samples: int) -> None:
        #: Those of the current batch, by site.
        self._sites: dict[str, _Replicates] = defaultdict(lambda: _Replicates(num_samples))
        self._reported_names: Mapping[str, str] = {}
        self._errors: dict[str, list[Tensor]] = defaultdict(list)
        self.sums: Sums = {}

    def add(self, chunk: Chunk) -> None:
        for site in chunk.sites:
            if not site.varies and "observed" in site.extras:
                self._sites[site.name].add(site, chunk)
        if chunk.draws.start == 0:
            self._reported_names = chunk.plan.pooled
            self._count_uncovered(chunk.points)

    def end_batch(self) -> None:
        for name, replicates in self._sites.items():
            observed = replicates.observed
            is_counted = observed.isfinite()
            median, crps = self._add_site(replicates, is_counted)
            if replicates.has_mean and is_counted.any():
                mean = replicates.moments.result()[0]
                mean = mean.where(~mean.isnan(), median)  # as a Cauchy has none
                errors = torch.stack(
                    [mean - observed, (median - observed).abs(), crps, observed], 1
                )
                self._errors[self._reported_names.get(name, name)].append(errors[is_counted])
        self._sites.clear()

    def errors(self) -> dict[str, Tensor]:
        """By site, a row for each observed element.

        Its columns are the mean's error, the median's absolute error, the CRPS and the value.
        """
        return {name: torch.cat(parts) for name, parts in self._errors.items()}

    def _count_uncovered(self, points: Points) -> None:
        """Count the points, and those whose intervals cannot be checked.

        For those nothing is drawn, or only a label that never varies, such as "censored".
        """
        covered = torch.zeros_like(points.weight, dtype=torch.bool)
        for placement in points.layout.placements:
            site = placement.site
            if site.name not in self._sites or placement.group is None or site.log_prob is None:
                continue
            observed = self._sites[site.name].observed
            if "draw" in site.extras or len(observed[observed.isfinite()].unique()) > 1:
                present = (
                    torch.ones_like(site.log_prob[:1]) if site.present is None else site.present
                )
                covered |= per_point(points, placement, present.float(), 0.0) > 0
        counted = points.weight > 0
        self._add_to_sums(points=counted.sum(), uncovered=(counted & ~covered).sum())

    def _add_to_sums(self, **sums: Tensor) -> None:
        for name, value in sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value.cpu().double()

    def _add_site(self, replicates: "_Replicates", is_counted: Tensor) -> tuple[Tensor, Tensor]:
        """Add a site to the sums. Returns each element's median or likeliest class, and CRPS."""
        observed = replicates.observed
        median, crps = torch.full_like(observed, math.nan), torch.full_like(observed, math.nan)
        if not replicates.draws.count:
            probs = replicates.probs.cpu()[is_counted]
            median[is_counted] = self._add_labels(observed[is_counted], probs)
        for cells, draws in replicates.draws.sorted_blocks():
            kept = is_counted[cells]
            draws = draws if kept.all() else draws[kept]
            median[cells][kept], crps[cells][kept] = self._add_numbers(observed[cells][kept], draws)
        return median, crps

    def _add_labels(self, observed: Tensor, summed_probs: Tensor) -> Tensor:
        """Add observed classes to the sums. Returns each one's most probable class."""
        confidence, guess = (summed_probs / summed_probs.sum(-1, keepdim=True)).max(-1)
        bins = torch.nn.functional.one_hot((confidence * _BINS).long().clamp(0, _BINS - 1), _BINS)
        self._add_to_sums(
            labels=bins.sum(0),
            confidence=(bins * confidence[:, None]).sum(0),
            correct=(bins * (guess == observed)[:, None]).sum(0),
        )
        return guess.double()

    def _add_numbers(self, observed: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Add observed numbers to the sums. Returns each one's median and CRPS.

        :param draws: ``[elements, draws]``, each row in rising order.
        """
        count, observed = draws.shape[1], observed[:, None].to(draws)
        # The value's rank among the draws is a span: wide for counts, which tie. An interval gets
        # credit for its share of the span, so that a calibrated model meets its level exactly.
        low = torch.searchsorted(draws, observed).double() / (count + 1)
        high = (torch.searchsorted(draws, observed, right=True).double() + 1) / (count + 1)
        half = _LEVELS / 2
        inside = (high.minimum(0.5 + half) - low.maximum(0.5 - half)).clamp(min=0) / (high - low)
        q05, q25, median, q75, q95 = quantiles(draws, [0.05, 0.25, 0.5, 0.75, 0.95])
        # The CRPS is E|X - y| - E|X - X'| / 2. For sorted draws, the second is a weighted sum.
        misses = draws - observed
        weights = 2 * torch.arange(count, device="cpu") - (count - 1)
        half_spread = (misses * weights.to(draws)).sum(1) / max(1, count * (count - 1))
        crps = (misses.abs_().mean(1) - half_spread).double()
        self._add_to_sums(
            numbers=torch.tensor(len(draws), device="cpu"),
            covered=inside.sum(0),
            width_50=(q75 - q25).sum(),
            width_90=(q95 - q05).sum(),
            crps=crps.sum(),
        )
        return median, crps


class _Replicates:
    """Collects one site's draws, moments or probabilities over the chunks of a batch."""

    def __init__(self, num_samples: int) -> None:
        self.draws, self.moments = KeptDraws(num_samples), Moments()
        #: The classes' probabilities, summed over the draws.
        self.probs: Any = 0.0
        #: NaN where the site is masked.
        self.observed = torch.empty(0, device="cpu")
        self.has_mean = False

    def add(self, site: Site, chunk: Chunk) -> None:
        found = {key: chunk.rows(tensor) for key, tensor in site.extras.items()}
        self.observed, self.has_mean = found["observed"][0].cpu().double(), "mean" in found
        if "probs" in found:
            self.probs = self.probs + found["probs"].sum(0)
        else:
            self.draws.add(found["draw"])
        if self.has_mean:
            self.moments.add(found["mean"], found["variance"], found.get("draw"))


def coverage_note(sums: Sums) -> str | None:
    """A note for the user if the intervals were checked on only some of the points, or None."""
    if "numbers" not in sums or not sums.get("uncovered"):
        return None
    total, left_out = int(sums["points"]), int(sums["uncovered"])
    return (
        f"Coverage, CRPS and RMSE are over only {total - left_out} of the {total} points, since no "
        "value can be drawn for the others. If those are censored, even a right model misses its "
        "levels."
    )


def pooled(parts: list[Sums]) -> Sums:
    """The totals of several evaluations together."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: torch.stack([p[name] for p in parts if name in p]).sum(0) for name in names}


def metrics(sums: Sums) -> dict[str, float]:
    """Coverage, widths and CRPS for numbers; accuracy and calibration error for labels."""
    found: dict[str, float] = {}
    if "numbers" in sums and sums["numbers"] > 0:
        totals = {
            "coverage_50": sums["covered"][_LEVEL_50],
            "coverage_90": sums["covered"][_LEVEL_90],
        }
        totals |= {name: sums[name] for name in ("width_50", "width_90", "crps")}
        found |= {name: float(total / sums["numbers"]) for name, total in totals.items()}
    if "labels" in sums and sums["labels"].sum() > 0:
        gaps = (sums["confidence"] - sums["correct"]).abs()
        found["accuracy"] = float(sums["correct"].sum() / sums["labels"].sum())
        found["calibration_error"] = float(gaps.sum() / sums["labels"].sum())
    return found


def curve(sums: Sums) -> pd.DataFrame | None:
    """Claimed against observed frequency: of intervals that cover, or else of right guesses."""
    if "numbers" in sums:
        claimed, observed = _LEVELS, sums["covered"] / sums["numbers"]
    elif "labels" in sums:
        claimed, observed = (
            sums["confidence"] / sums["labels"],
            sums["correct"] / sums["labels"],
        )
    else:
        return None
    return pd.DataFrame({"claimed": claimed.numpy(), "observed": observed.numpy()}).dropna()
