"""How well a predictive's intervals or class probabilities fit held-out values."""

from collections import defaultdict

import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m.scoring.stream import Chunk

_LEVELS = torch.linspace(0, 1, 21, dtype=torch.float64, device="cpu")
_BINS = 10
# Replicates kept for one site, in numbers, but never fewer than this many draws.
_MAX_STORED, _MIN_DRAWS = 20_000_000, 100
_BLOCK = 5_000

#: Totals over the observed elements, from which the metrics follow.
Sums = dict[str, Tensor]


class Calibration:
    """Reduces the replicates to sums over the observed elements."""

    def __init__(self) -> None:
        self._observed: dict[str, Tensor] = {}
        self._probs: dict[str, Tensor] = {}
        self._draws: dict[str, list[Tensor]] = defaultdict(list)
        self.sums: Sums = {}

    def add(self, chunk: Chunk) -> None:
        for site in chunk.sites:
            if site.varies or "observed" not in site.extras:
                continue
            name, observed = site.name, site.extras["observed"][0, :, 0]
            self._observed[name] = observed.detach()
            if "probs" in site.extras:
                self._probs[name] = self._probs.get(name, 0) + chunk.rows(site.extras["probs"]).sum(
                    0
                )
            elif sum(map(len, self._draws[name])) < max(_MIN_DRAWS, _MAX_STORED // len(observed)):
                self._draws[name].append(chunk.rows(site.extras["draw"])[..., 0])

    def end_batch(self) -> None:
        for name, observed in self._observed.items():
            for block in filter(len, observed.isfinite().nonzero()[:, 0].split(_BLOCK)):
                if name in self._probs:
                    self._add_labels(observed[block], self._probs[name][block])
                else:
                    draws = torch.cat([part[:, block] for part in self._draws[name]])
                    self._add_numbers(observed[block].cpu().double(), draws.T.cpu().double())
        self._observed, self._probs, self._draws = {}, {}, defaultdict(list)

    def _count(self, **sums: Tensor) -> None:
        for name, value in sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value.cpu().double()

    def _add_labels(self, observed: Tensor, summed_probs: Tensor) -> None:
        confidence, guess = (summed_probs / summed_probs.sum(-1, keepdim=True)).max(-1)
        bins = torch.nn.functional.one_hot((confidence * _BINS).long().clamp(0, _BINS - 1), _BINS)
        self._count(
            labels=bins.sum(0),
            confidence=(bins * confidence[:, None]).sum(0),
            correct=(bins * (guess == observed)[:, None]).sum(0),
        )

    def _add_numbers(self, observed: Tensor, draws: Tensor) -> None:
        count, observed = draws.shape[1], observed[:, None]
        draws = draws.contiguous().sort().values
        # The value's rank among the draws is a span: wide for counts, which tie. An interval gets
        # credit for its share of the span, so that a calibrated model meets its level exactly.
        low = (draws < observed).sum(1, keepdim=True) / (count + 1)
        high = ((draws <= observed).sum(1, keepdim=True) + 1) / (count + 1)
        half = _LEVELS / 2
        inside = (high.minimum(0.5 + half) - low.maximum(0.5 - half)).clamp(min=0) / (high - low)
        ranks = 2 * torch.arange(count, device=draws.device) - (count - 1)
        half_spread = (draws * ranks).sum(1) / max(1, count * (count - 1))
        q05, q25, q75, q95 = draws.quantile(draws.new_tensor([0.05, 0.25, 0.75, 0.95]), dim=1)
        self._count(
            numbers=torch.tensor(len(draws)),
            covered=inside.sum(0),
            width_50=(q75 - q25).sum(),
            width_90=(q95 - q05).sum(),
            crps=((draws - observed).abs().mean(1) - half_spread).sum(),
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
