"""Sorts a guide's parameters by what they do: locations, scales, and all that shapes it further."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pyro.distributions as dist
from pyro import poutine
from pyro.infer.autoguide import (
    AutoContinuous,
    AutoDelta,
    AutoGuide,
    AutoIAFNormal,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
    AutoNormalizingFlow,
    init_to_median,
    init_to_sample,
    init_to_uniform,
)
from pyro.infer.autoguide.effect import AutoMessenger
from torch import Tensor, nn
from torch.distributions import Normal, TransformedDistribution, constraints

from pyro_pac2m._runtime.autograd import leaves_of
from pyro_pac2m.guides.ensemble import AutoEnsemble
from pyro_pac2m.guides.mixture import AutoMixture
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.distributions import core
from pyro_pac2m.training.coordinates import constraints_of_params

#: The ways to start a guide that choose no particular value.
_RANDOM_STARTS = (init_to_median, init_to_sample, init_to_uniform)


@dataclass
class GuideParameters:
    """The tensors of a guide. Those of the model, such as a network's weights, are in no field."""

    locations: set[Tensor] = field(default_factory=set)
    #: Each scale of a normal, with its location.
    scales: dict[Tensor, Tensor] = field(default_factory=dict)
    #: The guide's other parameters: correlations, flows, encoders, a Gamma's concentration.
    others: set[Tensor] = field(default_factory=set)
    #: Those of the others that belong to an autoguide, which is a valid guide while they stand.
    shapes: set[Tensor] = field(default_factory=set)
    #: The shapes that are the Cholesky factor of a full covariance, each with its rows' scale.
    cholesky_factors: dict[Tensor, Tensor] = field(default_factory=dict)
    #: The shapes that are the factor of a low-rank covariance, each with its rows' scale.
    low_rank_factors: dict[Tensor, Tensor] = field(default_factory=dict)
    #: The shapes that set a mixture's components apart. The ELBO would merge those.
    components: set[Tensor] = field(default_factory=set)
    #: The weights of a normalising flow.
    flow_weights: set[Tensor] = field(default_factory=set)
    #: The locations of an ensemble's members.
    members: set[Tensor] = field(default_factory=set)
    #: The locations that began at draws from the prior, and not at values of the user's choice.
    started_at_random: set[Tensor] = field(default_factory=set)

    @property
    def spreads(self) -> set[Tensor]:
        """All that are no locations."""
        return self.others | self.scales.keys()


def guide_parameters(call: Call, params: Iterable[Tensor]) -> GuideParameters:
    """Sort ``params``. Autoguides name theirs, and one run shows those of any other guide."""
    found, trained = GuideParameters(), set(params)
    inner = poutine.unwrap(call.guide)
    for module in inner.modules() if isinstance(inner, nn.Module) else ():
        if isinstance(module, AutoGuide | AutoMessenger):
            _read_autoguide(module, found, trained)
    found.shapes -= found.locations | found.scales.keys()
    found.others |= found.shapes
    unknown = trained - found.locations - found.spreads
    if unknown and call.guide is not None:
        trace = poutine.trace(call.guide).get_trace(*call.args, **call.kwargs)
        for _, site in trace.iter_stochastic_nodes():
            _read_site(site["fn"], found, unknown)
        found.locations -= found.others | found.scales.keys()
        found.scales = {s: loc for s, loc in found.scales.items() if loc in found.locations}
        found.others -= found.scales.keys()
    return found


def _read_autoguide(guide: Any, found: GuideParameters, trained: set[Tensor]) -> None:
    own = {name: param for name, param in guide.named_parameters() if param in trained}
    found.shapes.update(own.values())
    if isinstance(guide, AutoIAFNormal | AutoNormalizingFlow):
        found.flow_weights.update(own.values())
    for name, param in own.items():
        head, _, site = name.partition(".")
        scale = own.get(f"scales.{site}" if head == "locs" else "scale_unconstrained")
        if head in ("loc", "locs") or isinstance(guide, AutoDelta | AutoEnsemble):
            found.locations.add(param)
            if _starts_at_random(guide):
                found.started_at_random.add(param)
            if isinstance(guide, AutoEnsemble):
                found.members.add(param)
            if scale is not None and scale.shape == param.shape:
                found.scales[scale] = param
        elif scale is None or param is scale:
            continue
        elif isinstance(guide, AutoMultivariateNormal):
            found.cholesky_factors[param] = scale
        elif isinstance(guide, AutoLowRankMultivariateNormal):
            found.low_rank_factors[param] = scale
        elif isinstance(guide, AutoMixture):
            found.components.add(param)


def _starts_at_random(guide: Any) -> bool:
    start = getattr(guide, "init_loc_fn", None)
    if isinstance(guide, AutoContinuous):  # which keeps it only in the handler around its model
        handler = getattr(getattr(guide, "model", None), "args", [None])[0]
        start = getattr(handler, "init_fn", None)
    return getattr(start, "func", start) in _RANDOM_STARTS  # given options, it is a partial


def _read_site(fn: Any, found: GuideParameters, unknown: set[Tensor]) -> None:
    """Sort the parameters from which the arguments of one of the guide's distributions come."""
    while isinstance(fn := core(fn), TransformedDistribution):
        for transform in fn.transforms:
            if isinstance(transform, nn.Module):
                found.flow_weights |= unknown & {*transform.parameters()}
        fn = fn.base_dist
    locations, others = set[Tensor](), set[Tensor]()
    for name, value in vars(fn).items():
        if isinstance(value, Tensor) and value.requires_grad:
            is_location = name == "loc" or isinstance(fn, dist.Delta)
            (locations if is_location else others).update(unknown & {*leaves_of([value.clone()])})
    found.locations |= locations
    found.others |= others
    if isinstance(fn, Normal) and len(locations) == len(others) == 1:
        (location,), (scale,) = locations, others
        is_positive = constraints_of_params().get(scale) is constraints.positive
        if location.shape == scale.shape and is_positive:
            found.scales[scale] = location
