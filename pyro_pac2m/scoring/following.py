"""Reads from a recording what follows the rows: which sites, along which dim, and which points."""

from dataclasses import replace

import torch
from torch import Tensor

from pyro_pac2m.points.description import Names
from pyro_pac2m.points.points import assemble, per_point
from pyro_pac2m.points.roles import Layout, Role
from pyro_pac2m.points.sites import Kind, Site
from pyro_pac2m.points.tape import NONE
from pyro_pac2m.scoring.plan import Located
from pyro_pac2m.scoring.recording import Recording

_NO_ROW = 2**62


def grown_sites(seen: Recording) -> tuple[Names, Names]:
    """The sites of which more rows give more, and those among them that a loop makes anew."""
    if seen.doubled is None:
        return frozenset(), frozenset()
    places = {site.name: seen.recorder.statements[site.name].place for site in seen.modelled}
    busier = {place for name, place in seen.doubled_places.items() if name not in places}
    in_loops = frozenset(name for name, place in places.items() if place in busier)
    sizes = {site.name: site.size for site in seen.doubled}
    return in_loops | {s.name for s in seen.modelled if sizes.get(s.name) != s.size}, in_loops


def row_dims(seen: Recording, of_points: Names) -> tuple[dict[tuple[str, str], int], Names]:
    """The plan's ``row_dims`` and ``of_all_rows``."""
    dims, of_all_rows = {}, set()
    doubled = {site.name: site for site in seen.doubled or ()}
    for site in seen.modelled:
        twice = _tensors(doubled[site.name]) if site.name in doubled else {}
        for key, tensor in _tensors(site).items():
            axes = range(1 - tensor.dim(), 0)
            if key in twice and twice[key].dim() == tensor.dim():
                found = [d for d in axes if twice[key].shape[d] != tensor.shape[d]]
                is_summed = not found and site.kind is Kind.DENSITY and key == "value"
                if len(found) > 1 or (is_summed and not _close(tensor, twice[key])):
                    of_all_rows.add(site.name)
            elif seen.doubled is None and (site.name in of_points or site.kind is Kind.DENSITY):
                # The model has the size of a batch written into it.
                found = [d for d in axes if tensor.shape[d] == seen.num_rows]
            else:
                continue
            if found:
                dims[site.name, key] = found[0]
    return dims, frozenset(of_all_rows)


def locate(seen: Recording, layout: Layout) -> Located:
    """Follow the rows of the arguments to the points."""
    recorder, points = seen.recorder, assemble(layout, 1)
    tape, sites = recorder.tape, {site.name: site for site in seen.modelled}
    keys = [key for key in recorder.row_keys if len(tape.sources[key]) == seen.num_rows]
    last = torch.full(points.weight.shape, NONE, device="cpu")
    first, largest = last + _NO_ROW, torch.full(last.shape, -torch.inf, device="cpu")
    data = [p for p in layout.placements if p.role is Role.DATA]
    groups = {name: p.group for p in data for name in p.site.members or [p.site.name] if p.group}
    observed, has_values = [], True
    for placement in (p for p in data if not p.site.members):
        site = sites[placement.site.name]
        placement = replace(placement, group=groups[site.name])
        target = site.log_prob if site.value is None else site.value
        assert target is not None
        for key in keys:
            (owner,) = tape.owners(key, 0, [target])
            negated = -owner.masked_fill(owner < 0, _NO_ROW)
            last = last.maximum(per_point(points, placement, _cells(site, owner), NONE))
            first = first.minimum(-per_point(points, placement, _cells(site, negated), -_NO_ROW))
        has_values &= site.value is not None and not recorder.latents_in(site.value)
        numbers = _counted(site, target.detach().cpu().float())
        observed.append(numbers[numbers > -torch.inf])
        largest = largest.maximum(per_point(points, placement, _cells(site, numbers), -torch.inf))
    values = (largest, torch.cat(observed).sort().values) if has_values and observed else None
    return Located(points.weight.cpu() > 0, first.where(last >= 0, NONE), last, values)


def _tensors(site: Site) -> dict[str, Tensor]:
    return site.extras | ({} if site.log_prob is None else {"log_prob": site.log_prob})


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first.detach(), second.detach(), 1e-3, 1e-6, equal_nan=True)


def _counted(site: Site, values: Tensor) -> Tensor:
    """The values, with minus infinity for those that are masked or missing."""
    values = values.masked_fill(values.isnan(), -torch.inf)
    if site.present is None or site.present.shape[1:] != site.value_shape:
        return values
    is_present = site.present.cpu().reshape(1, *site.value_shape, -1)
    cells = values.reshape(1, *site.value_shape, -1)
    return cells.masked_fill(~is_present, -torch.inf).reshape(values.shape)


def _cells(site: Site, tensor: Tensor) -> Tensor:
    """The largest entry in each cell of a tensor like the site's value, or like its log-prob."""
    assert site.log_prob is not None
    if site.value_shape is not None:
        tensor = tensor.reshape(1, *site.value_shape, -1).amax(-1)
    return tensor[(slice(None),) + (None,) * (site.log_prob.dim() - tensor.dim())]
