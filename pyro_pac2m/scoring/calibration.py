"""How well a predictive's intervals or class probabilities fit held-out values."""

import math
from collections import defaultdict
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m.points.points import Points, per_point
from pyro_pac2m.points.sites import Site
from pyro_pac2m.scoring.kept_draws import KeptDraws, quantiles
from pyro_pac2m.scoring.outcomes import Moments
from pyro_pac2m.scoring.stream import Chunk

_LEVELS = torch.linspace(0, 1, 21, dtype=torch.float64, device="cpu")
_BINS = 10

#: Totals over the observed elements, from which the metrics follow.
Sums = dict[str, Tensor]


class Calibration:
    """Reduces the replicates to sums over the observed elements, and to each element's errors."""

    def __init__(self, num_samples: int) -> None:
        self._sites: dict[str, _Replicates] = defaultdict(lambda: _Replicates(num_samples))
        self._errors: dict[str, list[Tensor]] = defaultdict(list)
        self.sums: Sums = {}

    def add(self, chunk: Chunk) -> None:
        for site in chunk.sites:
            if not site.varies and "observed" in site.extras:
                self._sites[site.name].add(site, chunk)
        if chunk.draws.start == 0:
            self._pooled = chunk.plan.pooled
            self._count_uncovered(chunk.points)

    def end_batch(self) -> None:
        for name, site in self._sites.items():
            is_counted, found = site.observed.isfinite(), torch.full_like(site.observed, math.nan)
            median, crps = found, found.clone()
            for cells, draws in site.draws.sorted_blocks():
                kept = is_counted[cells]
                draws = draws if kept.all() else draws[kept]
                scores = self._add_numbers(site.observed[cells][kept], draws)
                median[cells][kept], crps[cells][kept] = scores
            if not site.draws.count:
                probs = site.probs.cpu()[is_counted]
                median[is_counted] = self._add_labels(site.observed[is_counted], probs)
            if site.has_mean and is_counted.any():
                mean = site.moments.result()[0]
                mean = mean.where(~mean.isnan(), median)  # as a Cauchy has none
                columns = mean - site.observed, (median - site.observed).abs(), crps, site.observed
                self._errors[self._pooled.get(name, name)].append(
                    torch.stack(columns, 1)[is_counted]
                )
        self._sites.clear()

    def errors(self) -> dict[str, Tensor]:
        """By site, ``[elements, 4]``: the mean's error, the median's absolute one, CRPS, value."""
        return {name: torch.cat(parts) for name, parts in self._errors.items()}

    def _count_uncovered(self, points: Points) -> None:
        """Those for which nothing is drawn, or only a label that never varies, as "censored"."""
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
        self._count(points=counted.sum(), uncovered=(counted & ~covered).sum())

    def _count(self, **sums: Tensor) -> None:
        for name, value in sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value.cpu().double()

    def _add_labels(self, observed: Tensor, summed_probs: Tensor) -> Tensor:
        """Returns the most probable class."""
        confidence, guess = (summed_probs / summed_probs.sum(-1, keepdim=True)).max(-1)
        bins = torch.nn.functional.one_hot((confidence * _BINS).long().clamp(0, _BINS - 1), _BINS)
        self._count(
            labels=bins.sum(0),
            confidence=(bins * confidence[:, None]).sum(0),
            correct=(bins * (guess == observed)[:, None]).sum(0),
        )
        return guess.double()

    def _add_numbers(self, observed: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the median and the CRPS."""
        count, observed = draws.shape[1], observed[:, None].to(draws)
        # The value's rank among the draws is a span: wide for counts, which tie. An interval gets
        # credit for its share of the span, so that a calibrated model meets its level exactly.
        low = torch.searchsorted(draws, observed).double() / (count + 1)
        high = (torch.searchsorted(draws, observed, right=True).double() + 1) / (count + 1)
        half = _LEVELS / 2
        inside = (high.minimum(0.5 + half) - low.maximum(0.5 - half)).clamp(min=0) / (high - low)
        q05, q25, median, q75, q95 = quantiles(draws, [0.05, 0.25, 0.5, 0.75, 0.95])
        misses, ranks = draws - observed, 2 * torch.arange(count, device="cpu") - (count - 1)
        half_spread = (misses * ranks.to(draws)).sum(1) / max(1, count * (count - 1))
        crps = (misses.abs_().mean(1) - half_spread).double()
        self._count(
            numbers=torch.tensor(len(draws), device="cpu"),
            covered=inside.sum(0),
            width_50=(q75 - q25).sum(),
            width_90=(q95 - q05).sum(),
            crps=crps.sum(),
        )
        return median, crps


class _Replicates:
    """One site's, over the chunks of a batch."""

    def __init__(self, num_samples: int) -> None:
        self.draws, self.moments = KeptDraws(num_samples), Moments()
        self.probs: Any = 0.0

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
    """Says so if the intervals were checked on only some of the points."""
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
        totals = {"coverage_50": sums["covered"][10], "coverage_90": sums["covered"][18]}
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
