"""Tells which row of the data each scored point belongs to, and what it observes."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.scoring.layout import layout_of
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.survey import survey
from pyro_pac2m.structure.minibatch import Minibatch
from pyro_pac2m.structure.points import assemble, per_point
from pyro_pac2m.structure.program import Call
from pyro_pac2m.structure.roles import Role
from pyro_pac2m.structure.sites import Site
from pyro_pac2m.structure.stacking import same_values
from pyro_pac2m.structure.tape import NONE, Tape

_NO_ROW = 2**62


class Located(NamedTuple):
    """Each tensor has one entry for each of the points that are not masked."""

    num_points: int
    #: The first and the last row whose values the point observes. None if that cannot be told.
    rows: tuple[Tensor, Tensor] | None
    #: The largest value that it observes. None for a factor or a residual, which show no data.
    values: Tensor | None
    #: The names in ``from_prior`` that this model lacks.
    unknown_names: frozenset[str]


def locate(call: Call, request: Request, num_rows: int | None) -> Located:
    """Follow the rows of the arguments that have ``num_rows`` of them to the points."""
    found, tape = survey(call, request), Tape()
    arrays = [tensor for tensor in call.tensors() if tensor.shape[:1] == (num_rows,)]
    for key, array in enumerate(arrays):
        tape.follow(key, array)
    with sandbox(call), Minibatch(), torch.set_grad_enabled(found.needs_autograd):
        with tape:
            sites = found.program.run(call).sites
        other = {site.name: site.value for site in found.program.run(call).sites}
    raw = {site.name: site for site in sites if not site.in_guide}
    shown = {
        name: site.log_prob if site.value is None else site.value for name, site in raw.items()
    }
    points = assemble(layout_of(sites, 1, found.description, request), 1)
    last = torch.full(points.weight.shape, NONE, device="cpu")
    first, values = last + _NO_ROW, torch.full(last.shape, -torch.inf, device="cpu")
    data = [p for p in points.layout.placements if p.role is Role.DATA]
    groups = {name: p.group for p in data for name in p.site.members or [p.site.name] if p.group}
    has_values = True
    for placement in (p for p in data if not p.site.members):
        site = raw[placement.site.name]
        placement.group, target = groups[site.name], shown[site.name]
        assert target is not None
        for key in range(len(arrays)):
            (owner,) = tape.owners(key, 0, [target])
            negated = -owner.masked_fill(owner < 0, _NO_ROW)
            last = last.maximum(per_point(points, placement, _cells(site, owner), NONE))
            first = first.minimum(-per_point(points, placement, _cells(site, negated), -_NO_ROW))
        again = other.get(site.name)
        has_values &= site.value is not None and again is not None and same_values(target, again)
        numbers = _cells(site, target.detach().cpu().float().nan_to_num(0.0))
        values = values.maximum(per_point(points, placement, numbers, -torch.inf))
    counted = points.weight.cpu() > 0
    rows = (first[counted], last[counted]) if bool((last[counted] >= 0).all()) else None
    shown_values = values[counted] if has_values else None
    return Located(int(counted.sum()), rows, shown_values, found.recipe.unknown_names)


def _cells(site: Site, tensor: Tensor) -> Tensor:
    """The largest entry in each cell of a tensor like the site's value, or like its log-prob."""
    assert site.log_prob is not None
    if site.value_shape is not None:
        tensor = tensor.reshape(1, *site.value_shape, -1).amax(-1)
    return tensor[(slice(None),) + (None,) * (site.log_prob.dim() - tensor.dim())]
