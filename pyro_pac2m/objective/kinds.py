"""Sorts the points into kinds, within which their likelihoods have the same units."""

from collections.abc import Hashable

import torch
from torch import Tensor

from pyro_pac2m.points.plates import cell_shape, project
from pyro_pac2m.points.points import Points
from pyro_pac2m.points.roles import GroupKey, Placement, Role


def kinds_of(points: Points) -> Tensor | None:
    """``[N]``: labels below N, equal for points with the same unmasked data sites.

    None if there is only one kind. No shape depends on a mask's values, so a graph can hold this.
    """
    groups: dict[GroupKey, list[Placement]] = {key: [] for key in points.layout.groups}
    for placement in points.layout.placements:
        if placement.role is Role.DATA and placement.group is not None:
            groups[placement.group].append(placement)
    forms: dict[Hashable, int] = {}
    numbers = [forms.setdefault(_form(key, sites), len(forms)) for key, sites in groups.items()]
    # A point's only site is either there, or the point has no weight.
    masked = {
        position
        for sites in groups.values()
        for position, placement in enumerate(sites)
        if len(sites) > 1 and placement.site.present is not None
    }
    if len(forms) < 2 and not masked:
        return None

    labels = torch.zeros_like(points.weight, dtype=torch.long)
    for number, span in zip(numbers, points.spans.values(), strict=True):
        labels[span] = number
    for position in sorted(masked):
        # Each mask splits the kinds in two. Their ranks then bring the labels below N again.
        labels = 2 * labels + torch.cat([_is_masked(points, s, position) for s in groups.values()])
        labels = torch.searchsorted(labels.sort().values, labels)
    return labels


def _form(key: GroupKey, sites: list[Placement]) -> Hashable:
    """What two groups must share for their points to be of one kind.

    In a Python loop each point has sites of its own, so there only their sorts can tell.
    """
    if all(plate.dim is not None for plate in key):
        return key
    declared = frozenset(plate.name for plate in key if plate in sites[0].site.plates)
    return declared, tuple(placement.site.kind for placement in sites)


def _is_masked(points: Points, sites: list[Placement], position: int) -> Tensor:
    """For each point of one group: whether it lacks the group's site at ``position``."""
    assert sites[0].group is not None
    plates = points.layout.groups[sites[0].group]
    present = sites[position].site.present if position < len(sites) else None
    if present is None:
        return points.weight.new_zeros(cell_shape(plates), dtype=torch.bool).reshape(-1)
    present = project(present, sites[position].plates, plates, torch.any).any(0)
    return ~present.expand(cell_shape(plates)).reshape(-1)
