"""Clusters of data points, within which errors may depend on each other."""

from itertools import combinations
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m.data.table import Table

#: Each way of clustering, and each intersection of ways, as a code for each point. Beside it is
#: the sign with which its sums count.
Clusterings = list[tuple[int, Tensor]]


def ways_of(groups: Any, table: Table, count: int) -> list[Tensor]:
    """For each column of the user's ``groups``, a code for each of ``count`` rows."""
    if groups is None:
        return []
    frame = table.column("groups", groups, count)
    return [table.clusters(column.to_numpy(), count) for _, column in frame.items()]


def clusterings_of(ways: list[Tensor], count: int) -> Clusterings:
    """Each way counts, less their intersection (Cameron, Gelbach and Miller 2011).

    Without any way, each of the ``count`` points is a cluster.
    """
    if not ways:
        return [(1, torch.arange(count, device="cpu"))]
    subsets = (subset for size in range(len(ways)) for subset in combinations(ways, size + 1))
    return [(1 if len(subset) % 2 else -1, _intersection(subset)) for subset in subsets]


def meat(terms: Tensor, clusterings: Clusterings) -> Tensor:
    """``Σ g gᵀ``, where each g is a cluster's sum of the rows of ``terms``."""
    sums = ((sign, summed(terms, codes, int(codes.max()) + 1)) for sign, codes in clusterings)
    return torch.stack([sign * part.T @ part for sign, part in sums]).sum(0)


def summed(values: Tensor, codes: Tensor, count: int) -> Tensor:
    """For each code below ``count``, the sum of the values that have it."""
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, codes, values)


def renumbered(codes: Tensor) -> Tensor:
    """The codes from zero on, in order of appearance, so that the clusters' names do not matter."""
    return torch.from_numpy(pd.factorize(codes.numpy())[0])


def _intersection(ways: tuple[Tensor, ...]) -> Tensor:
    codes = renumbered(ways[0])
    for other in ways[1:]:
        codes = renumbered(codes * (other.max() + 1) + other)
    return codes
