"""Connects the cells of a run's sites with the points that they are part of.

A cell is one entry of a site's log-prob. A point is one unit of the score, which adds up the cells
of one or more sites. All tensors that are returned here lie on the CPU.

A *placement* is a site with its role and its *group*, which is the points of one set of plates.
Each group takes a *span* of the positions 0 to N - 1 that the N points of a run have.

For example, a site in a plate of 3 subjects and a plate of 2 visits has 6 cells. If a point is a
subject, the group has 3 points, and both cells of a subject have that subject's position.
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
    """Give a placement for each site that has a density and is part of the points.

    The layout holds one sum in place of the sites that share an enumerated latent. Here they are
    given one by one, each with its own density and the group of the sum.

    :param sites: The sites of the run, before anything was summed out.
    :param points: What ``assemble`` has made of that run.
    """
    by_name = {(site.in_guide, site.name): site for site in sites}
    placements = points.layout.placements
    group_of_member = {name: p.group for p in placements for name in p.site.summed_sites}
    for placement in placements:
        if placement.site.summed_sites:  # a sum, whose members have placements of their own
            continue
        site = by_name[placement.site.in_guide, placement.site.name]
        group = group_of_member.get(site.name) if site.enum_ids else placement.group
        if group is not None and site.log_prob is not None:
            yield replace(placement, site=site, group=group)


def data_of_points(sites: Sequence[Site], points: Points) -> list[Placement]:
    """Return those of :func:`parts_of_points` that count as data: observed sites and factors."""
    return [
        placement for placement in parts_of_points(sites, points) if placement.role is Role.DATA
    ]


def point_of_each_cell(placement: Placement, points: Points) -> Tensor:
    """Return the position among the N points of each cell's point.

    The result broadcasts against one particle's log-prob. It has size 1 along a dim whose cells
    all belong to one point.

    :param placement: One of :func:`parts_of_points`.
    """
    if placement.group is None:
        raise ValueError(f"The site '{placement.site.name}' is not part of any point.")
    point_plates, span = points.layout.groups[placement.group], points.spans[placement.group]
    positions = torch.arange(span.start, span.stop, device="cpu")
    # ``project`` wants a first dim for the particles, which is dropped again after it.
    positions = positions.reshape(1, *cell_shape(point_plates))
    site_plates = tuple(sorted(vectorised(placement.plates), key=lambda plate: plate.dim or 0))
    positions = project(positions, point_plates, site_plates)[0]
    # There is now one dim for each plate, but the site's plates may leave dims between them unused.
    site_dims = [plate.dim or 0 for plate in site_plates]  # negative, and never None here
    size_of_dim = dict(zip(site_dims, positions.shape, strict=True))
    leftmost_dim = min(site_dims, default=0)
    return positions.reshape([size_of_dim.get(dim, 1) for dim in range(leftmost_dim, 0)])


def present_cells(site: Site) -> Tensor:
    """Return for each cell of the site whether it is unmasked in at least one particle."""
    shape = _shape_of_cells(site)
    if site.present is None:
        return torch.ones(shape, dtype=torch.bool, device="cpu")
    # A mask is the same for all values of an enumerated latent.
    return _at_first_enumerated_values(site.present, shape).any(0).cpu()


def elements_by_cell(site: Site, tensor: Tensor) -> Tensor:
    """Return the first particle of ``tensor``, as ``[*cells, elements of a cell]``.

    The elements of a cell are those of the event dims, flattened. A scalar or a factor has one. A
    value that is broadcast over several cells is repeated for each, as a view.

    :param tensor: In the shape of the site's value, or for a factor in that of its log-prob. Its
        first dim is that of the particles.
    """
    shape = _shape_of_cells(site)
    if site.value_shape is None:  # a factor has no value
        return _at_first_enumerated_values(tensor, shape)[0].cpu()[..., None]
    event_shape = tensor.shape[1 + len(site.value_shape) :]
    event_size = event_shape.numel()
    by_value = tensor[0].cpu().reshape(*site.value_shape, event_size)
    return by_value.expand(*shape, event_size)


def _at_first_enumerated_values(tensor: Tensor, shape: torch.Size) -> Tensor:
    """Cut a tensor in the shape of the log-prob down to ``[particles, *shape]``."""
    all_particles = slice(None)
    return tensor[(all_particles, *(slice(size) for size in shape))]


def _shape_of_cells(site: Site) -> torch.Size:
    """Return the shape of one particle's log-prob, with size 1 for enumerated latents' dims."""
    if site.log_prob is None:
        raise ValueError(f"The site '{site.name}' has no density, and so no cells.")
    shape = list(site.log_prob.shape[1:])
    # Pyro enumerates to the left of all plates, so those dims are the first of a size over 1.
    large_dims = [dim for dim, size in enumerate(shape) if size > 1]
    for dim in large_dims[: len(site.enum_ids)]:
        shape[dim] = 1
    return torch.Size(shape)
