"""Adds the sites up into per-point log-likelihoods, their weights, and the KL."""

import math
from dataclasses import dataclass
from functools import reduce
from operator import add

import torch
from torch import Tensor

from pyro_pac2m.points.plates import Plates, cell_shape, project
from pyro_pac2m.points.roles import GroupKey, Layout, Placement, Role
from pyro_pac2m.points.sites import Kind, Site


@dataclass
class Points:
    """All that a loss needs of a run: its N points under its K particles, and the KL term."""

    #: ``[K, N]``. Zero for a point that is masked or has no weight.
    log_lik: Tensor
    #: ``[N]``: how many points of the whole data set each stands for, by its scale and mask.
    weight: Tensor
    #: ``[K]``: log q - log p of the parameters, less the regularisers.
    kl: Tensor
    #: ``[K]``: terms of local latents that belong to no point, and count as in the ELBO.
    outside_points: Tensor | None
    #: The roles and places of the sites that were added up.
    layout: Layout
    #: Where each group lies along N.
    spans: dict[GroupKey, slice]


def assemble(layout: Layout, count: int) -> Points:
    """Add up the sites of ``count`` particles as ``layout`` places them."""
    with_density = [p for p in layout.placements if p.site.log_prob is not None]
    example = with_density[0].site.log_prob if with_density else None
    zero = torch.zeros(()) if example is None else example.new_zeros(())
    guided = {p.site.name for p in layout.placements if p.site.in_guide}
    by_group: dict[GroupKey, list[Placement]] = {key: [] for key in layout.groups}
    kl, outside_points = zero.expand(count), []
    for placement in with_density:
        site = placement.site
        if placement.group is None:
            kl = kl + _total(site) if site.in_guide else kl - _total(site)
        elif site.kind is Kind.LATENT and site.name not in guided:
            # Drawn from its prior, so log p - log q is zero. Trace_ELBO counts log p all the same.
            outside_points.append(_total(site))
        else:
            by_group[placement.group].append(placement)

    log_liks, weights, spans, start = [], [], {}, 0
    for key, plates in layout.groups.items():
        log_lik, weight, rest = _group(by_group[key], plates)
        shape = cell_shape(plates)
        log_liks.append(log_lik.expand(count, *shape).reshape(count, -1))
        weights.append(weight.expand(shape).reshape(-1))
        outside_points += rest
        spans[key] = slice(start, start + math.prod(shape))
        start = spans[key].stop
    return Points(
        log_lik=_join(log_liks) if log_liks else zero.new_zeros(count, 0),
        weight=_join(weights) if weights else zero.new_zeros(0),
        kl=kl,
        outside_points=reduce(add, outside_points) if outside_points else None,
        layout=layout,
        spans=spans,
    )


def per_point(points: Points, placement: Placement, tensor: Tensor, fill: float) -> Tensor:
    """``[N]``: the largest entry in each point of a tensor over the site's cells, or ``fill``."""
    assert placement.group is not None
    plates = points.layout.groups[placement.group]
    largest = project(tensor, placement.plates, plates, torch.amax).amax(0)
    result = tensor.new_full(points.weight.shape, fill)
    result[points.spans[placement.group]] = largest.expand(cell_shape(plates)).reshape(-1)
    return result


def _join(groups: list[Tensor]) -> Tensor:
    return groups[0] if len(groups) == 1 else torch.cat(groups, -1)


def _total(site: Site) -> Tensor:
    """``[K]``: the site's scaled log-prob, summed over all its cells."""
    assert site.log_prob is not None
    if isinstance(site.scale, Tensor):
        return project(site.scaled(), (), ())
    return site.scaled(project(site.log_prob, (), ()))


def _group(placements: list[Placement], plates: Plates) -> tuple[Tensor, Tensor, list[Tensor]]:
    """One group's log-likelihoods and weights, and the terms of its cells that hold no data.

    A point's weight is the largest of its data's, and all other scales count relative to it.
    """
    site_weights = [_weight(p, plates) for p in placements if p.role is Role.DATA]
    fixed = max((w for w in site_weights if isinstance(w, float)), default=0.0)
    varying = [w for w in site_weights if isinstance(w, Tensor)]
    if not varying:
        log_lik = _sum_in_cells(placements, plates, unit=fixed)
        return log_lik, log_lik.new_full((), fixed), []
    weight = reduce(torch.maximum, varying).clamp(min=fixed)
    total, has_data = _sum_in_cells(placements, plates, unit=1.0), weight > 0
    log_lik = torch.where(has_data, total, 0.0) / torch.where(has_data, weight, 1.0)
    return log_lik, weight, [project(torch.where(has_data, 0.0, total), (), ())]


def _sum_in_cells(placements: list[Placement], plates: Plates, unit: float) -> Tensor:
    """Each point's log p - log q over these sites, with their scales divided by ``unit``."""
    terms = []
    for placement in placements:
        site = placement.site
        assert site.log_prob is not None
        sign = -1.0 if site.in_guide else 1.0
        if isinstance(site.scale, Tensor):
            term, factor = project(site.scaled(), placement.plates, plates), sign / unit
        else:
            term = project(site.log_prob, placement.plates, plates)
            factor = sign * site.scale / unit
        terms.append(term if factor == 1 else term * factor)
    return reduce(add, terms)


def _weight(placement: Placement, plates: Plates) -> Tensor | float:
    """The weight that one data site gives each of the points that ``plates`` make."""
    site = placement.site
    assert site.log_prob is not None
    # Subsampling inside a point estimates its log-likelihood, and is no part of its weight.
    weight = site.scale / math.prod(p.ratio for p in placement.plates if p not in plates)
    if site.present is not None:
        weight = site.present.to(site.log_prob.dtype) * weight
    if isinstance(weight, Tensor):
        return project(weight, placement.plates, plates, torch.amax).amax(0)
    return weight
