"""The points of held-out data."""

import math
from collections.abc import Collection
from dataclasses import replace

from pyro_pac2m.structure.description import Description
from pyro_pac2m.structure.enumeration import sum_out
from pyro_pac2m.structure.roles import Layout, Role, Selection, assign_roles
from pyro_pac2m.structure.sites import Kind, Site, aligned


def scored_layout(
    sites: list[Site],
    count: int,
    description: Description,
    selection: Selection,
    weighted: Collection[str] = (),
) -> Layout:
    """Regularisers are no part of a score, nor are scales, but for those of ``weighted`` sites."""

    def unscaled(site: Site) -> Site:
        ratio = math.prod(plate.ratio for plate in site.plates)
        plates = site.plates if ratio == 1 else tuple(replace(p, ratio=1.0) for p in site.plates)
        scale = site.scale / ratio if site.name in weighted else 1.0
        return replace(site, scale=scale, plates=plates)

    summed = sum_out(aligned(list(map(unscaled, sites))), count)
    layout = assign_roles(summed, description, selection)
    for placement in layout.placements:
        site = placement.site
        is_counted = placement.role is Role.DATA or site.kind is Kind.LATENT
        if not (is_counted or site.in_guide or site.members):
            placement.group = None
    return layout
