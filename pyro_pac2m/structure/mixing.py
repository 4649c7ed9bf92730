"""Finds latents that a model reads across the cells of their own plate, as a random walk does.

Such a model overstates its independence. The ELBO does not mind, but the latent is not local.
"""

from contextlib import suppress
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_pac2m.isolation.random_state import RandomState
from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.structure.dependencies import Dependencies
from pyro_pac2m.structure.minibatch import Minibatch
from pyro_pac2m.structure.plates import Plate, project, vectorised
from pyro_pac2m.structure.program import Call, Program
from pyro_pac2m.structure.sites import Kind, Site


def mixed_latents(
    program: Program, call: Call, sites: list[Site], dependencies: Dependencies
) -> set[str]:
    """Redraw the latents in half of a plate's cells, and look for a change in the other half."""
    modelled = [site for site in sites if not site.in_guide]
    observed = {p for s in modelled if s.kind in (Kind.OBSERVED, Kind.FACTOR) for p in s.plates}
    # An encoder's code belongs to its point, even if a batch norm blurs that a little.
    observed -= {p for s in modelled if dependencies.reads.get(s.name) for p in s.plates}
    candidates: dict[Plate, set[str]] = {}
    for site in (site for site in modelled if site.kind is Kind.LATENT):
        for plate in vectorised(site.plates):
            if plate in observed and plate.size > 1:
                candidates.setdefault(plate, set()).add(site.name)

    mixed: set[str] = set()
    for plate, names in candidates.items():
        if _reaches_other_cells(program, call, plate, kept=set()):
            mixed |= {n for n in names if _reaches_other_cells(program, call, plate, names - {n})}
    return mixed


def _reaches_other_cells(program: Program, call: Call, plate: Plate, kept: set[str]) -> bool:
    splice = _Splice(plate, kept)
    # Spliced values can be invalid for a model, which then tells nothing.
    with sandbox(call), suppress(ValueError, RuntimeError), Minibatch(), splice:
        program.run(call)
        start = RandomState()

        def run(redrawn: Tensor) -> dict[str, Site]:
            start.restore()
            splice.redrawn = redrawn
            sites = program.run(call)
            return {s.name: s for s in sites if not s.in_guide and plate in s.plates}

        half = torch.randperm(plate.size, device="cpu") < plate.size // 2
        before = run(torch.zeros_like(half))
        for redrawn in (half, ~half):
            for name, site in run(redrawn).items():
                old, new = before.get(name, site).log_prob, site.log_prob
                if old is not None and new is not None:
                    differs = ~torch.isclose(old, new, rtol=1e-4, atol=1e-5, equal_nan=True)
                    if project(differs, site.plates, (plate,), torch.any)[0].cpu()[~redrawn].any():
                        return True
    return False


class _Splice(Messenger):
    """Keeps each latent's first value, but in a plate's ``redrawn`` cells unless it is ``kept``."""

    def __init__(self, plate: Plate, kept: set[str]) -> None:
        super().__init__()
        self._plate, self._kept, self._first = plate, kept, dict[str, Tensor]()
        self.redrawn: Tensor | None = None

    def _pyro_post_sample(self, msg: Any) -> None:
        if not msg.get("drawn_from_fn") or site_is_subsample(msg):
            return
        value = self._first.setdefault(msg["name"], msg["value"])
        dims = [f.dim for f in msg["cond_indep_stack"] if f.name == self._plate.name and f.dim]
        if dims and self.redrawn is not None and msg["name"] not in self._kept:
            cells = self.redrawn.reshape(-1, *[1] * (msg["fn"].event_dim - dims[0] - 1))
            value = torch.where(cells.to(value.device), msg["value"], value)
        msg["value"] = value
