"""What ``explain`` returns."""

import html
import textwrap
from dataclasses import dataclass

import pandas as pd

from pyro_pac2m._runtime.stored import Stored
from pyro_pac2m.points.plates import Plates
from pyro_pac2m.points.points import Points
from pyro_pac2m.points.roles import Layout, Placement, Role
from pyro_pac2m.points.sites import Kind

#: A longer table prints only its start and its end, so that it fits a screen.
_MAX_ROWS = 40
_LINE_WIDTH = 100


@dataclass(repr=False)
class Explanation(Stored):
    """How a loss reads a model. It prints as a table, in a terminal and in a notebook."""

    #: One row a site, indexed by its name: ``role``, ``plates`` and ``note``.
    sites: pd.DataFrame
    #: The number of points in this call that are not masked.
    num_points: int
    #: Their summed weight: with minibatches, the size of the whole data set.
    total_weight: float
    num_particles: int
    #: ``"vmap"``, ``"plate"`` or ``"loop"``.
    engine: str
    #: Why that engine, and why not a faster one.
    reason: str
    #: Why the loss cannot help here, if so.
    warning: str | None

    def _lines(self) -> list[str]:
        lines = [
            f"Points: {self.num_points}, of total weight {self.total_weight:g}",
            f"Particles: {self.num_particles}",
            f"Engine: {self.engine} ({self.reason})",
        ]
        return lines + ([f"Warning: {self.warning}"] if self.warning else [])

    def __repr__(self) -> str:
        rows = [("site", *self.sites.columns), *self.sites.itertuples(name=None)]
        if len(rows) > _MAX_ROWS:
            hidden = (f"({len(rows) - _MAX_ROWS} more)", "", "", "")
            rows = [*rows[: _MAX_ROWS // 2], hidden, *rows[-_MAX_ROWS // 2 :]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines = [textwrap.fill(line, _LINE_WIDTH, subsequent_indent="  ") for line in self._lines()]
        return "\n".join([*table, "", *lines])

    def _repr_html_(self) -> str:
        lines = "<br>".join(map(html.escape, self._lines()))
        return f"{self.sites.to_html(max_rows=_MAX_ROWS, justify='left')}<p>{lines}</p>"


def site_table(points: Points) -> pd.DataFrame:
    """The table of an :class:`Explanation`: a row for each site that the user wrote."""
    layout = points.layout
    placements = [p for p in layout.placements if not p.site.summed_sites]
    guided = {p.site.name for p in placements if p.site.in_guide}
    modelled = {p.site.name for p in placements if not p.site.in_guide}
    # An autoguide's auxiliary draws are steps towards the model's latents, and need no rows.
    shown = [p for p in placements if not p.site.in_guide] + [
        p for p in placements if p.site.name not in modelled and p.site.kind is not Kind.LATENT
    ]
    rows = [
        (p.site.name, p.role.value, _plates_as_text(p.site.plates), _note(p, layout, guided))
        for p in shown
    ]
    return pd.DataFrame(rows, columns=["site", "role", "plates", "note"]).set_index("site")


def _plates_as_text(plates: Plates) -> str:
    return " × ".join(
        f"{p.name}[{p.iteration}]" if p.dim is None else f"{p.name} ({p.size})" for p in plates
    )


def _note(placement: Placement, layout: Layout, guided: set[str]) -> str:
    """What a reader may not expect of this site, or an empty text."""
    site = placement.site
    if placement.note:
        return placement.note
    if site.kind is Kind.ENUMERATED:
        return "summed out exactly"
    if site.in_guide:
        return "in the guide: part of log q"
    if placement.role is Role.IGNORED:
        return "deterministic"
    if site.kind is Kind.LATENT and site.name not in guided:
        return "not in the guide: drawn from its prior"
    if placement.role is Role.DATA and not site.plates:
        return "each independent element is a point"
    is_shared = site.plates and any(set(site.plates) < key for key in layout.groups)
    if placement.role is Role.PARAMETER and is_shared:
        return f"shared by points; data_plates={[p.name for p in site.plates]} makes it local"
    return ""
