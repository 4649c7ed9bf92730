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
    """Whatever has a particle dim has it first."""

    #: ``[K, N]``. Zero for a point that is masked or has no weight.
    log_lik: Tensor
    #: ``[N]``
    weight: Tensor
    #: ``[K]``: log q - log p of the parameters, less the regularisers.
    kl: Tensor
    #: ``[K]``: terms of local latents that belong to no point, and count as in the ELBO.
    outside_points: Tensor | None
    layout: Layout
    #: Where each group lies along N.
    spans: dict[GroupKey, slice]


def assemble(layout: Layout, count: int) -> Points:
    """Add up the sites of ``count`` particles as ``layout`` places them."""
    dense = [p for p in layout.placements if p.site.log_prob is not None]
    example = dense[0].site.log_prob if dense else None
    like = torch.zeros(()) if example is None else example.new_zeros(())
    guided = {p.site.name for p in layout.placements if p.site.in_guide}
    members: dict[GroupKey, list[Placement]] = {key: [] for key in layout.groups}
    kl, outside_points = like.expand(count), []
    for placement in dense:
        site = placement.site
        if placement.group is None:
            kl = kl + _total(site) if site.in_guide else kl - _total(site)
        elif site.kind is Kind.LATENT and site.name not in guided:
            # Drawn from its prior, so log p - log q is zero. Trace_ELBO counts log p all the same.
            outside_points.append(_total(site))
        else:
            members[placement.group].append(placement)

    log_liks, weights, spans, start = [], [], {}, 0
    for key, plates in layout.groups.items():
        log_lik, weight, rest = _group(members[key], plates)
        shape = cell_shape(plates)
        log_liks.append(log_lik.expand(count, *shape).reshape(count, -1))
        weights.append(weight.expand(shape).reshape(-1))
        outside_points += rest
        spans[key] = slice(start, start + math.prod(shape))
        start = spans[key].stop
    return Points(
        log_lik=_join(log_liks) if log_liks else like.new_zeros(count, 0),
        weight=_join(weights) if weights else like.new_zeros(0),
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


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _total(site: Site) -> Tensor:
    assert site.log_prob is not None
    if isinstance(site.scale, Tensor):
        return project(site.scaled(), (), ())
    return site.scaled(project(site.log_prob, (), ()))


def _group(members: list[Placement], plates: Plates) -> tuple[Tensor, Tensor, list[Tensor]]:
    """One group's log-likelihoods and weights, and the terms of its cells that hold no data.

    A point's weight is the largest of its data's, and all other scales count relative to it.
    """
    site_weights = [_weight(p, plates) for p in members if p.role is Role.DATA]
    fixed = max((w for w in site_weights if isinstance(w, float)), default=0.0)
    varying = [w for w in site_weights if isinstance(w, Tensor)]
    if not varying:
        log_lik = _sum_in_cells(members, plates, unit=fixed)
        return log_lik, log_lik.new_full((), fixed), []
    weight = reduce(torch.maximum, varying).clamp(min=fixed)
    total, counts = _sum_in_cells(members, plates, unit=1.0), weight > 0
    log_lik = torch.where(counts, total, 0.0) / torch.where(counts, weight, 1.0)
    return log_lik, weight, [project(torch.where(counts, 0.0, total), (), ())]


def _sum_in_cells(members: list[Placement], plates: Plates, unit: float) -> Tensor:
    terms = []
    for placement in members:
        site = placement.site
        assert site.log_prob is not None
        factor = (-1.0 if site.in_guide else 1.0) / unit
        if isinstance(site.scale, Tensor):
            term = project(site.scaled(), placement.plates, plates)
        else:
            term = project(site.log_prob, placement.plates, plates)
            factor = math.copysign(site.scale / unit, factor)
        terms.append(term if factor == 1 else term * factor)
    return reduce(add, terms)


def _weight(placement: Placement, plates: Plates) -> Tensor | float:
    site = placement.site
    assert site.log_prob is not None
    # Subsampling inside a point estimates its log-likelihood, and is no part of its weight.
    weight = site.scale / math.prod(p.ratio for p in placement.plates if p not in plates)
    if site.present is not None:
        weight = site.present.to(site.log_prob.dtype) * weight
    if isinstance(weight, Tensor):
        return project(weight, placement.plates, plates, torch.amax).amax(0)
    return weight
