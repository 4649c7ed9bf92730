"""Finds parameters with a value for each point, which test points must not borrow."""

import torch

from pyro_pac2m.messages import warn
from pyro_pac2m.structure.analysis import Recording
from pyro_pac2m.structure.roles import Layout, Role


def warn_of_latents_by_row(seen: Recording, layout: Layout, parameters: frozenset[str]) -> None:
    """Warn of a parameter whose last value along some dim is read by one point alone."""
    for site in (p.site for p in layout.placements if p.role is Role.DATA):
        if site.log_prob is None or site.log_prob.numel() < 3:
            continue
        for name in sorted(parameters & seen.description.of(site)):
            shape = seen.tape.sources[name].shape
            for dim in (dim for dim, size in enumerate(shape) if size == site.log_prob.numel()):
                last = torch.zeros(shape, dtype=torch.bool).index_fill(dim, torch.tensor(-1), True)
                if seen.tape.reach(name, last, [site.log_prob], by_label=False)[0].sum() == 1:
                    return warn(
                        f"'{name}' has one value for each point of '{site.name}', but is no local "
                        "latent, so test point i is scored with the value of training point i. If "
                        "each point has a value of its own, put both sites in one plate object."
                    )
