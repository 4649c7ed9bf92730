"""Chooses between a full covariance matrix and the method for multilevel models, and fits."""

from typing import Any

import torch
from torch import Tensor

from pyro_pac2m._runtime.sandbox import Quiet
from pyro_pac2m.tools.reports.clusters import clusterings_of
from pyro_pac2m.tools.reports.density import Density
from pyro_pac2m.tools.reports.gaussian import frozen_noise
from pyro_pac2m.tools.reports.multilevel.draws import posterior_offsets
from pyro_pac2m.tools.reports.multilevel.errors import Multilevel, multilevel_fit
from pyro_pac2m.tools.reports.multilevel.structure import (
    FEW_ELEMENTS,
    MOST_SLOTS,
    Structure,
    structure_of,
)
from pyro_pac2m.tools.reports.sandwich import Sandwich, full_sandwich

#: The most latents that can have a full covariance. Its time grows with their cube, and is about
#: half a minute at this number.
MOST_SHARED = 1000
#: Up to so many latents always get a full covariance, which takes a few seconds at most.
ALWAYS_FULL = 500
#: The pairs of draws from a first fit, whose deviations set the margins of moving bounds.
_MARGIN_PAIRS = 100


def structure_for(density: Density) -> Structure | None:
    """The density's structure if that is the way to fit it, or None for a full covariance.

    :raises ValueError: If neither way can serve the model.
    """
    size = density.columns.size
    if size <= ALWAYS_FULL:
        return None
    structure = structure_of(density)
    num_shared = len(structure.shared)
    if size <= MOST_SHARED and num_shared > size / 4:  # the groups would save too little
        return None
    if num_shared > MOST_SHARED:
        raise ValueError(_refusal(density, structure))
    return structure


def fitted_normal(
    density: Density, structure: Structure | None, ways: list[Tensor]
) -> Sandwich | Multilevel:
    """The normal distribution that maximises the ELBO, with the covariance of its centre.

    :param structure: From :func:`structure_for`.
    :param ways: The user's ways of clustering, each with a code for each point.
    """
    density.find_start()
    if density.with_moving_bounds:
        # The first fit only measures how well those latents are known, so it need not settle.
        with Quiet():
            density.soften_bounds(_draws_from(_fit(density, structure, [])))
    return _fit(density, structure, ways)


def _fit(
    density: Density, structure: Structure | None, ways: list[Tensor]
) -> Sandwich | Multilevel:
    if structure is None:
        return full_sandwich(density, clusterings_of(ways, len(density.weights)))
    return multilevel_fit(density, structure, ways)


def _draws_from(fitted: Sandwich | Multilevel) -> Tensor:
    if isinstance(fitted, Multilevel):
        offsets = posterior_offsets(fitted, _MARGIN_PAIRS)
        return fitted.position.centre + torch.cat([offsets, -offsets])
    size = len(fitted.response)
    return fitted.gaussian.at(frozen_noise(size + _MARGIN_PAIRS, size))


def _refusal(density: Density, structure: Structure) -> str:
    examples = density.columns.examples
    names: dict[Any, str] = {param: name for name, param in density.parameters.items()}
    largest = max(structure.shared_keys, key=lambda key: examples[key].numel())
    name, size = names.get(largest, largest), examples[largest].numel()
    start = (
        f"The model has {len(structure.shared):,} latent values and parameters that do not fall "
        f"into groups, and standard errors can serve {MOST_SHARED:,} of that kind."
    )
    if size <= FEW_ELEMENTS:
        return (
            f"{start} They lie in {len(structure.shared_keys):,} small sites, such as '{name}'. If "
            "a loop makes a site for each group, make one site in a pyro.plate instead, and pick "
            "from it by index, as in effect[group]."
        )
    return (
        f"{start} Of those, '{name}' has {size:,}. A site falls into groups if each data point and "
        f"each prior reads only one group's values, as in effect[group], and at most {MOST_SLOTS} "
        "such values in all. A product with dummy columns, a mean over all the groups and a "
        "cumulative sum read every value. Pick by index in place of dummy columns, leave the mean "
        "to an intercept, and give a random walk fewer steps, as in steps.cumsum(-1)[day // 7]. "
        "For a network, take intervals from predict_rows."
    )
