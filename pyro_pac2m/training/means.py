"""Moves a trained guide's locations until each row's mean is the one that the ELBO gave it.

The target is the model's own mean and not the data, so shrinkage and a robust likelihood keep
their effect.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_pac2m._runtime.autograd import quiet_gradients
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.engines.runner import Runner
from pyro_pac2m.objective.step import Estimate, Step
from pyro_pac2m.points.distributions import core, widen
from pyro_pac2m.points.outcomes import class_probs, counted, moments
from pyro_pac2m.points.program import Call, Program, Tracer
from pyro_pac2m.points.roles import Role
from pyro_pac2m.points.sites import Kind, Lift, Site
from pyro_pac2m.scoring.quiet import QuietNoise
from pyro_pac2m.training.coordinates import Snapshot, exploring
from pyro_pac2m.training.elbo import INVALID, Part, spaced
from pyro_pac2m.training.newton import Basis, minimise
from pyro_pac2m.training.start import Optimum

#: Many draws give the means, or some where the guide is narrow, as the ELBO's is. A few show how
#: the means change with the locations.
_MANY, _SOME, _FEW = 1024, 256, 32
#: The cost of a move, as a share of the ELBO's. It holds still what the means do not depend on.
_STIFFNESS = 0.01
#: By how many nats per point the moved guide may trail the ELBO's optimum, under its own loss.
_MOST_HARM = 0.5


class _Rows(NamedTuple):
    """The observed elements of all data sites, as vectors."""

    mean: Tensor
    variance: Tensor
    weight: Tensor
    is_positive: Tensor


def keep_means(optimum: Optimum, step: Step, call: Call, tick: Any) -> bool:
    """Move the locations, if the model has means to keep. ``step`` is the loss's, for ``call``."""
    moved, space = None, optimum.space
    with exploring(call, optimum.values.tensors), suppress(*INVALID):
        if _has_own_latents(estimate := step(call)):
            return False
        trained, point = Snapshot(optimum.values.tensors), space.read()
        means = _Means(parts := spaced(optimum.parts, 32), estimate, tick)
        optimum.values.restore()
        target, limit = means.of(_SOME), _loss_per_point(step, parts) + _MOST_HARM
        trained.restore()
        if (found := _moved(means, target, optimum, point)) is not None:
            # Where a few far draws make the means, no location is right for the other draws.
            space.write(found)
            moved = found if _loss_per_point(step, parts) < limit else None
    if moved is not None:
        space.write(moved)
    return moved is not None


def _loss_per_point(step: Step, parts: list[Part]) -> float:
    loss = points = 0.0
    for part in parts:
        with part.minibatch():
            estimate = step(part.call)
        loss, points = loss + estimate.loss.item(), points + float(estimate.summands.weight.sum())
    return loss / max(1.0, points)


def _has_own_latents(estimate: Estimate) -> bool:
    """A row's own latents would take up the move, and new rows do not have them."""
    return any(
        p.site.kind is Kind.ENUMERATED or (p.role is Role.LOCAL and p.site.in_guide)
        for p in estimate.points.layout.placements
    )


def _moved(means: "_Means", target: _Rows, optimum: Optimum, point: Tensor) -> Tensor | None:
    space, basis, amounts = optimum.space, optimum.basis, torch.zeros_like(point)
    if not (target.weight.any() and (target.mean + target.variance).isfinite().all()):
        return None

    def misfit(amounts: Tensor) -> tuple[float, Tensor] | None:
        space.write(point + basis.move(amounts))
        rough = means.of(_FEW, differentiable=True).mean
        mean = torch.where(target.is_positive, rough * ratio, rough + shift)
        value = _deviance(target, mean) / (2 * optimum.nat)
        slopes = basis.slopes(space.gradient(quiet_gradients(value, space.params)))
        total = value.item() + _STIFFNESS * float(amounts @ amounts) / 2
        is_finite = value.isfinite() and slopes.isfinite().all()
        return (total, slopes + _STIFFNESS * amounts) if is_finite else None

    for _ in range(2):  # the few draws' error hardly changes under an identity or a log link
        space.write(point + basis.move(amounts))
        steady, rough = means.of(_MANY).mean, means.of(_FEW).mean
        if not steady.isfinite().all():
            return None
        ratio, shift = (steady / rough).where(target.is_positive & (rough > 0), 1.0), steady - rough
        amounts = minimise(misfit, amounts, Basis.of(torch.ones_like(point)), space.mask(()))
    return point + basis.move(amounts)


def _deviance(target: _Rows, mean: Tensor) -> Tensor:
    """A normal's. For positive means it is Poisson's with that curvature, which keeps a total."""
    wanted, is_positive = target.mean, target.is_positive & (target.mean > 0)
    ratio = (mean / wanted.where(is_positive, 1.0)).where(is_positive & (mean > 0), 1.0)
    squares = torch.where(
        is_positive, 2 * wanted**2 * (ratio - 1 - ratio.log()), (mean - wanted) ** 2
    )
    return (target.weight * squares / target.variance.where(target.variance > 0, torch.inf)).sum()


class _Means:
    """The predictive means of the training rows, on frozen draws."""

    def __init__(self, parts: list[Part], estimate: Estimate, tick: Any) -> None:
        self._parts, self._tick = parts, tick
        self._members = estimate.particles.program.ensemble_size
        self._only_torch = not estimate.particles.choice.engine.draws_outside_torch
        names = frozenset(
            p.site.name for p in estimate.points.layout.placements if p.role is Role.DATA
        )
        settings = Settings(_FEW, is_training=False, reports_loop=False, allows_plate=False)
        self._runner = Runner(Program(_MeanTracer(names)), settings)
        self._guides = {n: QuietNoise([n], 0)(parts[0].call.guide) for n in (_MANY, _SOME, _FEW)}
        self._chunk = _FEW if len(estimate.points.weight) > 4000 else 8 * _FEW

    def of(self, draws: int, differentiable: bool = False) -> _Rows:
        """With the likelihood's mean variance."""
        guide, draws, found = self._guides[draws], self._members or draws, []
        with Seeded(0, self._only_torch), torch.set_grad_enabled(differentiable):
            for part in self._parts:
                part = part._replace(call=part.call._replace(guide=guide))
                chunks = (
                    range(draws)[at : at + self._chunk] for at in range(0, draws, self._chunk)
                )
                total: Any = sum(len(chunk) * self._mean_over(chunk, part) for chunk in chunks)
                found.append(total / draws)
        mean, variance, weight, is_positive = torch.cat(found, 1)
        return _Rows(mean, variance.detach(), weight.detach() / len(self._parts), is_positive > 0)

    def _mean_over(self, particles: range, part: Part) -> Tensor:
        self._tick()
        with part.minibatch():
            sites = self._runner.run(part.call, particles).sites
        tables = [
            torch.stack(
                [site.extras[name].mean(0).cpu().double().flatten() for name in _Rows._fields]
            )
            for site in sites
            if "mean" in site.extras
        ]
        return torch.cat([torch.empty(4, 0, dtype=torch.double, device="cpu"), *tables], 1)


@dataclass(frozen=True)
class _MeanTracer(Tracer):
    """Carries the fields of :class:`_Rows` out of the run. Classes have no mean to keep."""

    names: frozenset[str]

    def finish(self, site: Site, message: Any, lift: Lift) -> None:
        fn = message["fn"]
        if site.kind is not Kind.OBSERVED or site.name not in self.names:
            return
        if class_probs(fn) is not None or (found := moments(fn)) is None:
            return
        event_dims, is_counted = len(fn.event_shape), counted(message)
        mean, variance = (moment.where(is_counted, 0.0) for moment in found)
        weight = is_counted.to(mean) * widen(message["scale"], event_dims)
        support = getattr(core(fn).support, "base_constraint", core(fn).support)
        is_positive = (torch.as_tensor(getattr(support, "lower_bound", -1)) >= 0).to(mean)
        if not hasattr(support, "upper_bound"):
            # Only a variance in proportion to the mean keeps a total under a log link.
            dispersion = ((weight * variance).sum() / (weight * mean).sum()).detach()
            variance = torch.where((is_positive > 0) & (mean > 0), dispersion * mean, variance)
        fields = mean, variance, weight, is_positive
        shape = torch.broadcast_shapes(message["value"].shape, *(field.shape for field in fields))
        for name, field in zip(_Rows._fields, fields, strict=True):
            site.extras[name] = lift(field.expand(shape), event_dims)
