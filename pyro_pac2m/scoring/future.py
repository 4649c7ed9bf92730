"""Leaves only the future of a series to score, and checks that the data extend their past."""

import torch
from torch import Tensor

from pyro_pac2m.structure.distributions import widen
from pyro_pac2m.structure.roles import Layout, Role
from pyro_pac2m.structure.sites import Kind, Site


def leave_future(site: Site, past: Site) -> None:
    """Mask the cells that ``past`` had. A cell that has grown is scored given its start."""
    assert site.log_prob is not None and past.log_prob is not None
    if has_grown(site, past):
        site.log_prob = site.log_prob - padded(past.log_prob, site.log_prob, site.name, rows=True)
        return
    if site.kind is Kind.FACTOR and not site.plates and site.log_prob[0].numel() == 1:
        # One number may be the sum over the whole series, or the term of one step in the past.
        site.log_prob = site.log_prob - past.log_prob
        site.present = (site.log_prob != 0).any(0, keepdim=True)
        return
    was_seen = padded(_presence(past), site.log_prob, site.name, rows=True)
    site.present = _presence(site) & ~was_seen
    site.log_prob = site.log_prob.where(site.present, 0.0)


def check_extends(site: Site, past: Site) -> None:
    """Raise unless the site's observed values begin with those of ``past``."""
    if site.value is None or past.value is None or past.value_shape is None:
        return
    padded(past.value, site.value, site.name)
    start = site.value[tuple(slice(size) for size in past.value.shape)]
    agrees = torch.isclose(start.float(), past.value.float(), 1e-4, 1e-5, equal_nan=True)
    event_dims = past.value.dim() - 1 - len(past.value_shape)
    if not (agrees | ~widen(_presence(past), event_dims)).all():
        raise _not_an_extension(site.name)
    if site.enum_ids and has_grown(site, past):
        raise _not_separable(site.name)


def check_separable(layout: Layout) -> None:
    """Masking the past would also take it out of the sum over an enumerated state."""
    data = {
        p.site.name: p.site for p in layout.placements if p.role is Role.DATA and p.site.enum_ids
    }
    for summed in (p.site for p in layout.placements if p.site.members and p.role is Role.DATA):
        members = [data[name] for name in summed.members if name in data]
        if len(members) > 1 or members[0].plates != summed.plates:
            raise _not_separable(summed.name)


def has_grown(site: Site, past: Site) -> bool:
    """Whether each of the site's cells holds more values than it did."""
    events = [
        s.value.shape[1 + len(s.value_shape or ()) :] for s in (site, past) if s.value is not None
    ]
    return len(set(events)) > 1


def _presence(site: Site) -> Tensor:
    assert site.log_prob is not None
    if site.present is not None:
        return site.present
    return torch.ones_like(site.log_prob[:1], dtype=torch.bool)


def padded(past: Tensor, new: Tensor, name: str, rows: bool = False) -> Tensor:
    """``past``, with zeros after it up to the shape of ``new``, but for the particles' ``rows``."""
    if rows:
        past = past[(slice(None),) + (None,) * (new.dim() - past.dim())]
    sizes = list(zip(past.shape[rows:][::-1], new.shape[rows:][::-1], strict=False))
    if past.dim() > new.dim() or any(old > now for old, now in sizes):
        raise _not_an_extension(name)
    return torch.nn.functional.pad(past, [n for old, now in sizes for n in (0, now - old)])


def _not_an_extension(name: str) -> ValueError:
    return ValueError(
        f"With past=..., the data must hold the training data followed by their future, but at "
        f"site '{name}' they do not begin with the training data. Pass the whole series as data."
    )


def _not_separable(name: str) -> ValueError:
    return ValueError(
        f"The future of '{name}' cannot be scored apart from its past, because an enumerated "
        "variable joins them. Write the chain as one distribution, such as DiscreteHMM, or score "
        "whole new sequences without past=..."
    )
