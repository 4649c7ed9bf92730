"""Finds what the move of the means may change, and which latents belong to groups."""

from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor
from torch.distributions import biject_to

from pyro_pac2m._runtime.autograd import quiet_gradients
from pyro_pac2m._runtime.reachable import Reachable
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.guides.networks import BayesianLinear
from pyro_pac2m.objective.objective import Estimate
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.minibatch import Minibatch
from pyro_pac2m.points.recorder import Recorder
from pyro_pac2m.points.roles import Role
from pyro_pac2m.points.sites import Kind
from pyro_pac2m.training.coordinates import Coordinates
from pyro_pac2m.training.problem import Problem

#: Two derivatives are the same if they agree to this share, which allows for single precision.
_SAME_DERIVATIVE = 1e-3


class Movable(NamedTuple):
    """Masks over the coordinates."""

    #: They shift the draws and leave their spread. A point estimate of the model is one too.
    locations: Tensor
    #: The logs of scales, which may only fall.
    scales: Tensor
    #: For a guide without such scales, as a flow is, all that sets its spread.
    others: Tensor


def movable_in(problem: Problem, space: Coordinates, call: Call, estimate: Estimate) -> Movable:
    """Sort the coordinates. ``estimate`` is a step on ``call``."""
    guide = problem.guide_params
    layers = [item for item in Reachable(call[:2]).objects if isinstance(item, BayesianLinear)]
    layer_locations: set[Any] = {p for layer in layers for p in (layer.weight_loc, layer.bias_loc)}
    layer_scales: set[Any] = {
        p for layer in layers for p in (layer.weight_log_scale, layer.bias_log_scale)
    }
    of_model = set(space.params) - guide.locations - guide.spreads - layer_scales
    guided = {site.name for site in estimate.particles.sites if site.in_guide}
    if any(s.kind is Kind.LATENT and s.name not in guided for s in estimate.particles.sites):
        of_model = set()  # such a parameter may be the spread of the latent that its prior draws
    locations = space.mask(guide.locations | layer_locations | of_model)
    if guide.others and not guide.scales:
        locations |= space.mask(guide.others) & _shifts_draws(space, call)
    scales = space.mask(guide.scales.keys() | layer_scales)
    others = space.mask(() if guide.scales else guide.others) & ~locations
    is_free = ~space.mask(()) if space.is_held is None else ~space.is_held
    return Movable(locations & is_free, scales & is_free, others & is_free)


def _shifts_draws(space: Coordinates, call: Call) -> Tensor:
    """The coordinates in which the unconstrained draws' derivative does not depend on the noise."""
    derivatives = []
    for _ in range(2):
        guide = poutine.trace(call.guide).get_trace(*call.args, **call.kwargs)
        model = poutine.trace(poutine.replay(call.model, guide)).get_trace(
            *call.args, **call.kwargs
        )
        generator, total = torch.Generator().manual_seed(0), torch.zeros((), requires_grad=True)
        site: Any
        for name, site in prune_subsample_sites(model).iter_stochastic_nodes():
            if name in guide and site["value"].requires_grad:
                free = biject_to(site["fn"].support).inv(site["value"])
                # The same random mix in both runs, so that no two derivatives cancel.
                mix = torch.randn(free.shape, generator=generator, device="cpu")
                total = total + (free * mix.to(free)).sum().to(total)
        derivatives.append(space.gradient(quiet_gradients(total, space.params)))
    first, second = derivatives
    return (first != 0) & torch.isclose(first, second, _SAME_DERIVATIVE, 0.0)


def latents_of_groups(call: Call, estimate: Estimate) -> list[frozenset[str]]:
    """For each kind of group, the latents that a new one would draw from their prior.

    Rows pick such a latent by a label, or it lies in some of their plates.
    """
    placements, description = estimate.points.layout.placements, estimate.particles.description
    guided = {p.site.name for p in placements if p.site.in_guide}
    latents = [
        p.site
        for p in placements
        if p.site.kind is Kind.LATENT and p.role is Role.PARAMETER and not p.site.in_guide
        if p.site.name in guided and p.site.size > 1 and p.site.name not in description.mixed
    ]
    if not latents:
        return []
    recorder = Recorder(call)
    with sandbox(call, 0), Minibatch(), recorder.watching():
        estimate.particles.setup.run_until_known(call)
    kinds: dict[object, set[str]] = {}
    for site in latents:
        is_in_data_plates = site.plates and any(
            set(site.plates) < group for group in estimate.points.layout.groups
        )
        if is_in_data_plates or recorder.tape.picks_by_label(site.name):
            kinds.setdefault(site.plates[:1] or site.name, set()).add(site.name)
    return list(map(frozenset, kinds.values()))
