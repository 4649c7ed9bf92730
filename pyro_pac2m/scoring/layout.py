"""The points of held-out data."""

from dataclasses import replace

from pyro_pac2m.scoring.request import Request
from pyro_pac2m.structure.description import Description
from pyro_pac2m.structure.enumeration import sum_out
from pyro_pac2m.structure.roles import Layout, Role, assign_roles
from pyro_pac2m.structure.sites import Kind, Site, aligned


class PlateDoesNotFit(ValueError):
    """A plate has the size of the training data."""

    @classmethod
    def named(cls, name: str, size: int, found: str) -> "PlateDoesNotFit":
        """The error for this plate, where ``found`` says what the data are like."""
        return cls(
            f"Plate '{name}' has size {size}, which does not fit the data being scored ({found}). "
            f"Take its size from the data, as in pyro.plate('{name}', len(x))."
        )


def layout_of(sites: list[Site], count: int, description: Description, request: Request) -> Layout:
    """The points to score. Scales and regularisers are no part of a score."""
    for site in sites:
        site.scale = 1.0
        site.plates = tuple(replace(plate, ratio=1.0) for plate in site.plates)
    layout = assign_roles(sum_out(aligned(sites), count), description, request.selection)
    for placement in layout.placements:
        site = placement.site
        if placement.role is Role.DATA:
            _check_fit(site)
        elif not (site.kind is Kind.LATENT or site.in_guide or site.members):
            placement.group = None
    return layout


def _check_fit(site: Site) -> None:
    """One test row against a plate of the training size broadcasts without an error."""
    shape = site.value_shape or ()
    for plate in site.plates:
        if plate.dim and -plate.dim <= len(shape) and shape[plate.dim] < plate.size:
            raise PlateDoesNotFit.named(plate.name, plate.size, f"'{site.name}' has one value")
