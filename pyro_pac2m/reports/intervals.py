"""What the tables share: the size of an interval, and sums within labelled groups."""

from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m.arguments import checked_number
from pyro_pac2m.messages import warn

_FEW_GROUPS = 15


def tail_of(prob: Any) -> float:
    """The probability on each side of a central interval."""
    if not 0 < checked_number("prob", prob) < 1:
        raise ValueError(f"prob must lie between 0 and 1, such as 0.9, not {prob!r}.")
    return (1 - float(prob)) / 2


def limits(centre: Tensor, error: Tensor, tail: float) -> dict[str, Tensor]:
    """The ends of a normal interval."""
    reach = -NormalDist().inv_cdf(tail) * error
    return {"lower": centre - reach, "upper": centre + reach}


def coded(name: str, labels: Any, count: int) -> tuple[Tensor, pd.Index]:
    """A number for each row's label, and the labels in order. A frame's rows are labels too."""
    labels = labels.cpu().numpy() if isinstance(labels, Tensor) else labels
    frame = pd.DataFrame(labels) if np.ndim(labels) else pd.DataFrame()
    if len(frame) != count or frame.isna().any(axis=None):
        raise ValueError(f"{name} needs one label, not missing, for each of the {count} rows.")
    grouped = frame.reset_index(drop=True).groupby(list(frame.columns), observed=True)
    index = grouped.size().index
    index.names = [None if column == 0 else column for column in index.names]
    return torch.tensor(grouped.ngroup().to_numpy(), device="cpu"), index


def summed(values: Tensor, codes: Tensor) -> Tensor:
    """The sums of ``values``' rows that have the same code."""
    return values.new_zeros(int(codes.max()) + 1, *values.shape[1:]).index_add(0, codes, values)


def clusters(groups: Any, count: int) -> Tensor:
    """A code for each row. Rows are taken to be independent only where their codes differ."""
    if groups is None:
        return torch.arange(count, device="cpu")
    codes, labels = coded("groups", groups, count)
    if len(labels) < 2:
        raise ValueError("groups has a single label, and errors need several independent groups.")
    if len(labels) < _FEW_GROUPS:
        warn(
            f"groups has only {len(labels)} labels, so the errors are rough, and likely too small."
        )
    return codes


def variance_of_sum(terms: Tensor, codes: Tensor) -> Tensor:
    """From terms of mean zero, with the usual correction for the number of clusters."""
    totals = summed(terms, codes)
    return totals.square().sum(0) * (len(totals) / max(len(totals) - 1, 1))
