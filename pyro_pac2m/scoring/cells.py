"""Connects the cells of a run's sites with the points that they are part of.

A cell is one entry of a site's log-prob. A point is one unit of the score, which adds up the cells
of one or more sites. All tensors that are returned here lie on the CPU.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pyro_pac2m.points.plates import cell_shape, project, vectorised
from pyro_pac2m.points.points import Points
from pyro_pac2m.points.roles import Placement, Role
from pyro_pac2m.points.sites import Site


def parts_of_points(sites: Sequence[Site], points: Points) -> Iterator[Placement]:
    """A placement for each site that has a density and is part of the points.

    The layout holds one sum in place of the sites that share an enumerated latent. Here they are
    given one by one, each with its own density and the group of the sum.

    :param sites: The sites of the run, before anything was summed out.
    """
    by_name = {(site.in_guide, site.name): site for site in sites}
    placements = points.layout.placements
    group_of_member = {name: p.group for p in placements for name in p.site.summed_sites}
    for placement in placements:
        if placement.site.summed_sites:
            continue
        site = by_name[placement.site.in_guide, placement.site.name]
        group = group_of_member.get(site.name) if site.enum_ids else placement.group
        if group is not None and site.log_prob is not None:
            yield replace(placement, site=site, group=group)


def data_of_points(sites: Sequence[Site], points: Points) -> list[Placement]:
    """Those of :func:`parts_of_points` that count as data: observed sites and factors."""
    return [
        placement for placement in parts_of_points(sites, points) if placement.role is Role.DATA
    ]


def point_of_each_cell(placement: Placement, points: Points) -> Tensor:
    """The positions of the cells' points, which broadcast against one particle's log-prob."""
    assert placement.group is not None
    point_plates, span = points.layout.groups[placement.group], points.spans[placement.group]
    positions = torch.arange(span.start, span.stop, device="cpu")
    positions = positions.reshape(1, *cell_shape(point_plates))
    site_plates = tuple(sorted(vectorised(placement.plates), key=lambda plate: plate.dim or 0))
    positions = project(positions, point_plates, site_plates)[0]
    # The site's plates may leave dims between them unused.
    sizes = dict(zip((plate.dim or 0 for plate in site_plates), positions.shape, strict=True))
    return positions.reshape([sizes.get(dim, 1) for dim in range(min(sizes, default=0), 0)])


def present_cells(site: Site) -> Tensor:
    """For each cell of the site, whether no mask hides it."""
    shape = _shape_of_cells(site)
    if site.present is None:
        return torch.ones(shape, dtype=torch.bool, device="cpu")
    # A mask is the same for all values of an enumerated latent.
    return site.present.any(0).cpu()[tuple(slice(size) for size in shape)]


def elements_by_cell(site: Site, tensor: Tensor) -> Tensor:
    """The first particle of ``tensor``, as ``[*cells, elements of a cell]``.

    :param tensor: In the shape of the site's value, or for a factor in that of its log-prob.
    """
    shape = _shape_of_cells(site)
    if site.value_shape is None:
        return tensor[0].cpu()[tuple(slice(size) for size in shape)][..., None]
    event_size = tensor.shape[1 + len(site.value_shape) :].numel()
    return tensor[0].cpu().reshape(*site.value_shape, event_size).expand(*shape, event_size)


def _shape_of_cells(site: Site) -> torch.Size:
    """That of one particle's log-prob, with size 1 along the dims of enumerated latents."""
    assert site.log_prob is not None
    shape = list(site.log_prob.shape[1:])
    large_dims = [dim for dim, size in enumerate(shape) if size > 1]
    for dim in large_dims[: len(site.enum_ids)]:
        shape[dim] = 1
    return torch.Size(shape)
