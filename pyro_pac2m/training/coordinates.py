"""The parameters as coordinates in which a step of one size suits them all."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoContinuous, AutoDelta, AutoGuide
from pyro.infer.autoguide.effect import AutoMessenger
from torch import Tensor, nn
from torch.distributions import constraints, transform_to

from pyro_pac2m.guides.ensemble import AutoEnsemble

_POSITIVE = (type(constraints.positive), type(pyro.distributions.constraints.softplus_positive))
_PROBES, _MAX_PASSES, _MAX_CHANGE = 4, 8, 30.0


class GuideParts:
    """What the parameters of Pyro's autoguides stand for. Of other guides, nothing is known."""

    def __init__(self, guide: Any) -> None:
        guide = poutine.unwrap(guide)
        modules = guide.modules() if isinstance(guide, nn.Module) else ()
        guides = [module for module in modules if isinstance(module, AutoGuide | AutoMessenger)]
        #: Each location, with the function that started it.
        self.locations = {p: _init_loc_fn(g) for g in guides for p in _locations(g)}
        #: Each scale, with its location.
        self.scales = {scale: loc for g in guides for scale, loc in _scales(g)}
        self.members = {p for g in guides if isinstance(g, AutoEnsemble) for p in g.parameters()}
        mixing = "scale_tril_unconstrained", "cov_factor"
        self.correlations = {p for g in guides for p in _named(g, *mixing)}
        #: All but the locations and scales: correlations, flows, a mixture's components.
        self.shapes = {p for g in guides for p in g.parameters()} - {*self.locations, *self.scales}


def _init_loc_fn(guide: Any) -> Any:
    """The guides of one joint normal keep it only in the handler around their model."""
    if isinstance(guide, AutoContinuous):
        with suppress(AttributeError, TypeError):  # a pickle has lost its model
            return guide.model.args[0].init_fn
    return getattr(guide, "init_loc_fn", None)


def _locations(guide: nn.Module) -> Iterator[Tensor]:
    is_point = isinstance(guide, AutoDelta | AutoEnsemble)
    return guide.parameters() if is_point else _named(guide, "loc", "locs")


def _scales(guide: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    params = dict(guide.named_parameters())
    for name, loc in params.items():
        head, _, site = name.partition(".")
        scale = params.get({"loc": "scale_unconstrained", "locs": f"scales.{site}"}.get(head, ""))
        if scale is not None and scale.shape == loc.shape:
            yield scale, loc


def _named(guide: nn.Module, *attributes: str) -> Iterator[Tensor]:
    return (p for name, p in guide.named_parameters() if name.partition(".")[0] in attributes)


def positive_transforms(params: dict[str, Tensor]) -> dict[Tensor, Any]:
    """For each parameter that must be positive, the map from its tensor to its value."""
    known = pyro.get_param_store().get_state()["constraints"]
    return {
        param: transform_to(known[name])
        for name, param in params.items()
        if isinstance(known.get(name), _POSITIVE)
    }


def per_log(param: Tensor, transform: Any) -> Tensor:
    """How far a positive parameter's tensor moves when the log of its value rises by one."""
    tensor = param.detach()
    value = transform(tensor)
    return (value.log() - transform.log_abs_det_jacobian(tensor, value)).exp().nan_to_num(1.0, 1.0)


class Coordinates:
    """Parameters as one vector of doubles on the CPU, in which the positive ones are logs."""

    def __init__(self, params: dict[str, Tensor]) -> None:
        self.params = list(dict.fromkeys(params.values()))
        self.transforms = positive_transforms(params)

    def read(self) -> Tensor:
        """Where the parameters are."""
        logs = self.transforms
        return self.joined([logs[p](p).log() if p in logs else p for p in self.params])

    def write(self, point: Tensor) -> None:
        """Move the parameters there."""
        for param, part in self.split(point).items():
            transform = self.transforms.get(param)
            param.data.copy_(part if transform is None else transform.inv(part.exp()))

    def gradient(self, by_param: Any) -> Tensor:
        """The gradient in these coordinates, from that of each parameter."""
        logs, pairs = self.transforms, zip(self.params, by_param, strict=True)
        return self.joined([g * per_log(p, logs[p]) if p in logs else g for p, g in pairs])

    def mask(self, chosen: Any) -> Tensor:
        """Which coordinates belong to the ``chosen`` parameters."""
        return self.joined([torch.full_like(p, p in chosen) for p in self.params]).bool()

    def joined(self, parts: list[Tensor]) -> Tensor:
        """One vector, from a tensor for each parameter."""
        return torch.cat([part.detach().to_dense().cpu().double().flatten() for part in parts])

    def split(self, vector: Tensor) -> dict[Tensor, Tensor]:
        """The reverse of :meth:`joined`."""
        parts = vector.split([param.numel() for param in self.params])
        return {p: part.view(p.shape) for p, part in zip(self.params, parts, strict=True)}


def measured_units(
    gradient_at: Callable[[Tensor], Tensor | None], point: Tensor, units: Tensor, limits: Tensor
) -> Tensor:
    """Units in which the loss curves by about one nat along each coordinate, up to ``limits``.

    For a location that is near the best mean-field scale. The rows of the Hessian are balanced
    by Ruiz's method, from differences of the gradient, which is None where the loss is not finite.
    """
    here, generator = gradient_at(point), torch.Generator().manual_seed(0)
    if here is None:
        return units
    for _ in range(_MAX_PASSES):
        squares = torch.zeros_like(point)
        for _ in range(_PROBES):
            noise = torch.empty_like(point).uniform_(-0.5, 0.5, generator=generator)
            there = gradient_at(point + 0.1 * units * (noise + 0.75 * noise.sign()))
            if there is None:
                squares.fill_(torch.inf)
                break
            squares += (10 * units * (there - here)).square() / _PROBES
        factors = squares.pow(-0.25).clamp(1 / _MAX_CHANGE, _MAX_CHANGE)
        # A coordinate that the loss does not read would grow for ever.
        factors[(squares == 0) & (here == 0)] = 1.0
        before, units = units, torch.minimum(units * factors, limits)
        if (units / before).log().abs().max() < 1.2:
            break
    return units
