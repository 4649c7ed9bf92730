"""The term whose gradient moves a guide away from the particles at which the model is invalid.

The chance of an invalid draw has the gradient ``E[is_invalid(θ) ∇ log q(θ)]``, with θ held fixed.
So the term is the sum of ``log q`` over the invalid particles.
"""

from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m.engines.sifting import Sifter
from pyro_pac2m.points.distributions import core
from pyro_pac2m.points.minibatch import is_guides_draw


def push_term(sifter: Sifter, is_ensemble: bool) -> Tensor | float:
    """The sum of ``log q`` over the sifter's invalid particles. Only its gradient has a meaning."""
    invalid = [_guide_at(sifter, particle) for particle in sorted(sifter.invalid)]
    total: Tensor | float = sum(density for guide in invalid for density in guide.log_densities)
    if any(guide.without_density for guide in invalid):
        valid = [_guide_at(sifter, particle) for particle in sifter.kept]
        total = total + _pull(invalid, valid, is_ensemble)
    return total


class _HeldGuide(Messenger):
    """Cuts the guide's draws off from its parameters, and keeps their log-densities."""

    def __init__(self) -> None:
        super().__init__()
        self.log_densities: list[Tensor] = []
        #: The values that still depend on the parameters, since they have no density to hold them
        #: by. They are an ensemble's members, or computed from noise, as AutoStructured's are.
        self.without_density: dict[str, Tensor] = {}

    def _pyro_post_sample(self, msg: Any) -> None:
        value = msg["value"]
        if not (is_guides_draw(msg) and isinstance(value, Tensor)):
            return
        if (density := _log_density(msg["fn"], value.detach())) is not None:
            self.log_densities.append(density)
            msg["value"] = value.detach()
        elif value.requires_grad:
            self.without_density[msg["name"]] = value


def _log_density(fn: Any, value: Tensor) -> Tensor | None:
    if isinstance(core(fn), dist.Delta):
        return None
    try:
        density = fn.log_prob(value).sum()
    except (KeyError, NotImplementedError, ValueError):
        return None  # a flow that has no inverse, or a value that was rounded onto its boundary
    return density if density.isfinite() else None


def _guide_at(sifter: Sifter, particle: int) -> _HeldGuide:
    guide = _HeldGuide()
    try:
        sifter.repeat(particle, guide)
    except Exception as error:
        if not is_invalid_here(error):  # that error is expected, and comes after the draws
            raise
    return guide


def _pull(invalid: list[_HeldGuide], valid: list[_HeldGuide], is_ensemble: bool) -> Tensor | float:
    """Draws the invalid particles' values toward the valid ones, in units of their spread.

    If the values are independent normals, this has about the gradient of their ``log q``.
    """
    total: Tensor | float = 0.0
    for name, first in invalid[0].without_density.items() if valid else ():
        found = [guide.without_density.get(name) for guide in invalid + valid]
        alike = [value for value in found if value is not None and value.shape == first.shape]
        if len(alike) < len(found):
            continue
        values = torch.stack(alike)
        centre, spread = values[len(invalid) :].detach().mean(0), values.detach().std(0)
        distances = ((values - centre) / spread.where(spread > 0, torch.inf)).square() / 2
        total = total + distances[: len(invalid)].sum()
        # Draws share their parameters, so without this baseline every spread would shrink.
        if not is_ensemble:
            total = total - len(invalid) * distances[len(invalid) :].mean(0).sum()
    return total
