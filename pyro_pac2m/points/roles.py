"""Decides what is data, what makes a point, and which latents belong to one."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import NamedTuple

from pyro_pac2m._runtime.arguments import checked_names
from pyro_pac2m.points.description import Description
from pyro_pac2m.points.plates import Plate, Plates, compact, vectorised
from pyro_pac2m.points.sites import Kind, Site, nested_sites_of


class Role(enum.Enum):
    """How a site counts in the loss."""

    #: Its cells make the points, and the bound applies to them.
    DATA = "data"
    #: A latent that belongs to one point. Its log p - log q joins that point's log-likelihood.
    LOCAL = "local"
    #: A latent that points share. It counts in the KL term.
    PARAMETER = "parameter"
    #: An observed site or factor that is no data. It counts with the prior.
    REGULARISER = "regulariser"
    #: It has no density, as a deterministic site.
    IGNORED = "ignored"


#: The plates whose cells are one group's points.
GroupKey = frozenset[Plate]


class Selection(NamedTuple):
    """The user's ``data_plates`` and ``data_sites``. None leaves each to the default rule."""

    plates: tuple[str, ...] | None = None
    sites: tuple[str, ...] | None = None

    @classmethod
    def of(cls, plates: Iterable[str] | None, sites: Iterable[str] | None) -> "Selection":
        """The selection for these arguments as the user gave them. It refuses what is no name."""
        return cls(checked_names("data_plates", plates), checked_names("data_sites", sites))


@dataclass
class Placement:
    """A site, with its role and its place among the points."""

    site: Site
    role: Role
    #: The site's plates, or for plate-free data those that stand for its elements.
    plates: Plates
    #: The group of points that a data or local site joins.
    group: GroupKey | None = None
    #: Why it has this place, for ``explain``, if that is not plain.
    note: str = ""


@dataclass
class Layout:
    """The placements of all sites, and the groups of points that they form.

    A group is the points of one set of plates, with a point for each of their cells.
    """

    placements: list[Placement]
    #: Each group's plates, in the order of its tensors' dims.
    groups: dict[GroupKey, Plates] = field(default_factory=dict)


def assign_roles(sites: Sequence[Site], description: Description, selection: Selection) -> Layout:
    """Give each site its role and its place, by the rules of the manual's page on data points.

    :param sites: Those of one run, with any enumerated variables summed out.
    :param description: Which latents each site reads.
    """
    data = _select_data(sites, selection)
    latents = [site for site in sites if site.kind is Kind.LATENT and site.plates]
    encoded = [s for s in latents if not s.in_guide and description.amortised.get(s.name)]
    layout = Layout([Placement(site, _default_role(site), site.plates) for site in sites])
    for placement in layout.placements:
        site = placement.site
        if not site.in_guide and site.name in data:
            placement.role = Role.DATA
            if site.log_prob is not None:
                encoders = [s for s in encoded if s.name in description.of(site)]
                _place_data(placement, encoders, selection, layout)
    if latents:
        _place_locals(layout, description)
    _check_summed_sites(layout, selection)
    return layout


def _default_role(site: Site) -> Role:
    """The role of a site that is neither data nor shown to be local."""
    if site.kind is Kind.ENUMERATED:
        return Role.LOCAL if site.plates else Role.PARAMETER
    if site.kind is Kind.LATENT:
        return Role.PARAMETER
    return Role.IGNORED if site.log_prob is None and not site.enum_ids else Role.REGULARISER


def _select_data(sites: Sequence[Site], selection: Selection) -> set[str]:
    """The names of the data sites. It refuses a selection that names what the model lacks."""
    observed = [s for s in sites if not s.in_guide and s.kind in (Kind.OBSERVED, Kind.FACTOR)]
    if selection.sites is None:
        names = {site.name for site in observed if site.is_data}
    else:
        names = set().union(*(_resolve(name, sites, observed) for name in selection.sites))
        names |= {site.name for site in observed if names.intersection(site.summed_sites)}
    if selection.plates is not None:
        known = {plate.name for site in observed if site.name in names for plate in site.plates}
        for name in selection.plates:
            if name not in known:
                raise ValueError(
                    f"data_plates names '{name}', but no data site lies in such a plate. "
                    f"Choose from {sorted(known)}."
                )
    return names


def _resolve(name: str, sites: Sequence[Site], observed: list[Site]) -> set[str]:
    """The observed sites that one name in ``data_sites`` stands for."""
    if any(site.name == name for site in observed):
        return {name}
    if moved := {site.name for site in nested_sites_of(name, sites)} & {
        site.name for site in observed
    }:
        return moved
    raise ValueError(
        f"data_sites names '{name}', but the model has no such observed site or factor. "
        f"Choose from {sorted({site.name for site in observed})}."
    )


def _place_data(
    placement: Placement, encoders: list[Site], selection: Selection, layout: Layout
) -> None:
    """Decide which of a data site's plates make its points, and add their group to the layout.

    :param encoders: The latents that the site reads, and that the guide computes from the data. The
        cells that share such a latent are one point, as the pixels of a VAE's picture are.
    """
    site = placement.site
    if site.shape_fault:
        raise ValueError(site.shape_fault)
    if not site.plates:
        placement.plates = _element_plates(site, encoders)
    point = tuple(plate for plate in placement.plates if plate.name in (selection.plates or ()))
    if not point:
        point = placement.plates
        for latent in encoders:
            shared = tuple(plate for plate in point if plate in latent.plates)
            if 0 < len(shared) < len(point) and set(latent.plates) <= set(placement.plates):
                point = shared
                placement.note = f"grouped by '{latent.name}', whose guide reads the data"
    placement.group = frozenset(point)
    if placement.group not in layout.groups:
        layout.groups[placement.group] = compact(point)


def _element_plates(site: Site, encoders: list[Site]) -> Plates:
    """Plates that make each element of a plate-free site a point.

    If the site's leading dims have the sizes of an encoded latent's plates, they are those plates.
    """
    assert site.log_prob is not None
    shape = site.log_prob.shape
    dims = [dim for dim in range(1 - len(shape), 0) if shape[dim] != 1]
    plates = [Plate(f"{site.name}[{dim}]", shape[dim], dim=dim) for dim in dims]
    for latent in encoders:
        theirs = compact(latent.plates)
        sizes = [plate.size for plate in theirs if plate.size > 1]
        if vectorised(theirs) != theirs or sizes != [plate.size for plate in plates[: len(sizes)]]:
            continue
        large_dims = iter(dims)
        single_dims = iter(dim for dim in range(1 - len(shape), 0) if dim not in dims)
        placed = [(p, next(large_dims if p.size > 1 else single_dims, None)) for p in theirs]
        if all(dim is not None for _, dim in placed):
            # The site is outside these plates, so their ratio is no part of its scale.
            borrowed = tuple(replace(plate, dim=dim, ratio=1.0) for plate, dim in placed)
            return borrowed + tuple(plates[len(sizes) :])
    return tuple(plates) or (Plate(f"{site.name}[]", iteration=0),)


def _home(plates: Plates, layout: Layout) -> GroupKey | None:
    """The finest group of which each cell of ``plates`` lies in a single point."""
    # A Python loop makes a group for each row, and then the subsets of the plates are fewer.
    if 2 ** len(plates) > len(layout.groups):
        found = [key for key in layout.groups if key.issubset(plates)]
    else:
        subsets = (c for size in range(len(plates)) for c in combinations(plates, size + 1))
        found = [key for key in map(frozenset, subsets) if key in layout.groups]

    def finest_then_first(key: GroupKey) -> tuple[int, list[int]]:
        return -len(key), sorted(map(plates.index, key))

    return min(found, key=finest_then_first, default=None)


def _place_locals(layout: Layout, description: Description) -> None:
    """Make local each latent that lies in one point and that nothing outside that point reads."""
    latents = [p for p in layout.placements if p.site.kind is Kind.LATENT]
    in_model = {p.site.name: p for p in latents if not p.site.in_guide}
    for placement in latents:
        twin = in_model.get(placement.site.name, placement)
        if twin is not placement and _same_cells(placement, twin):
            placement.plates = twin.plates  # a guide may name its plates otherwise
    homes = _homes(latents, layout)
    notes = _demote_shared(homes, layout, description)
    for placement in layout.placements:
        site = placement.site
        if site.kind is Kind.LATENT:
            placement.group, placement.note = homes.get(site.name), notes.get(site.name, "")
        elif placement.role is Role.REGULARISER and site.log_prob is not None:
            home = _home(site.plates, layout)
            if home and any(homes.get(name) == home for name in description.of(site)):
                placement.group = home
        if placement.group is not None and placement.role is not Role.DATA:
            placement.role = Role.LOCAL


def _demote_shared(
    homes: dict[str, GroupKey], layout: Layout, description: Description
) -> dict[str, str]:
    """Remove from ``homes`` each latent that is read outside its point, and return the reasons."""
    reasons = {}

    def demote(name: str, why: str) -> None:
        del homes[name]
        reasons[name] = why

    for name in description.mixed.keys() & homes.keys():
        if description.mixed[name] in {plate.name for plate in homes[name]}:
            demote(name, "other cells of its plate read it")
    readers = [p for p in layout.placements if p.group is not None or p.site.kind is Kind.LATENT]
    # A latent that has lost its point now reads its parents from outside theirs, so this repeats.
    num_before = None
    while homes and num_before != len(homes):
        num_before = len(homes)
        for reader in readers:
            site = reader.site
            home = reader.group or homes.get(site.name)
            parents = [name for name in description.of(site) if name in homes]
            for name in parents:
                if homes[name] != home:
                    demote(name, f"'{site.name}' reads it from outside its point")
            is_delta = site.in_guide and site.is_point_mass and site.name in homes
            if is_delta and not any(name in homes for name in parents):
                demote(site.name, "the guide gives it no density of its own for each point")
    return reasons


def _same_cells(first: Placement, second: Placement) -> bool:
    """Whether their plates have the same dims and sizes, whatever their names."""
    cells = [{(p.dim, p.size) for p in vectorised(x.plates)} for x in (first, second)]
    return cells[0] == cells[1]


def _homes(latents: list[Placement], layout: Layout) -> dict[str, GroupKey]:
    """By name, the group that could hold each latent, where guide and model agree on it."""
    found: dict[str, set[GroupKey | None]] = {}
    for placement in latents:
        found.setdefault(placement.site.name, set()).add(_home(placement.plates, layout))
    agreed = {name: homes.pop() for name, homes in found.items() if len(homes) == 1}
    return {name: home for name, home in agreed.items() if home is not None}


def _check_summed_sites(layout: Layout, selection: Selection) -> None:
    """Refuse points that are finer than a sum over enumerated variables allows."""
    for summed in (p for p in layout.placements if p.site.summed_sites and p.role is Role.DATA):
        own = {plate.name for plate in summed.plates}
        for member in (p for p in layout.placements if p.site.name in summed.site.summed_sites):
            name = member.site.name
            finer = {p.name for p in member.plates}.intersection(selection.plates or ()) - own
            if finer:
                raise ValueError(
                    f"data_plates names '{finer.pop()}', but an enumerated variable ties the cells "
                    f"of '{name}' together along that plate. Name only {sorted(own)}."
                )
            if member.site.kind is Kind.LATENT and member.role is not Role.LOCAL and member.plates:
                raise ValueError(
                    f"Site '{name}' shares an enumerated variable with the data, so it must "
                    f"belong to one data point, but {member.note or 'its plates do not allow it'}"
                    ". Use a guide that factorises over the points, such as AutoNormal."
                )
