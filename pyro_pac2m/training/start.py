"""Finds where ``"auto"`` begins: at the ELBO's optimum if it can, and in units that suit it."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_pac2m._runtime.autograd import quiet_gradients
from pyro_pac2m.bounds import Bound
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.engines.runner import Particles, Runners
from pyro_pac2m.objective.step import Estimate, Objective, Step
from pyro_pac2m.points.program import Call
from pyro_pac2m.training.coordinates import (
    Coordinates,
    GuideParts,
    Snapshot,
    exploring,
    guide_parts,
)
from pyro_pac2m.training.elbo import (
    INVALID,
    BalancedNoise,
    BatchScale,
    FrozenElbo,
    Part,
    parts_of,
    prior_scale,
    spaced,
)
from pyro_pac2m.training.newton import Basis, measured_basis, minimise

#: With more numbers than these, in all or outside the guide's normals, a fit is left to Adam.
_MOST_NUMBERS, _MOST_OTHERS = 5000, 100
#: The most coordinates whose whole Hessian is measured, and the same for a full covariance.
_MOST_MIXED, _MOST_CORRELATED = 200, 1000
_DRAWS, _MOST_DENSITIES, _MOST_EVALUATIONS = 32, 300_000, 2000
#: A gain below this, in nats, is none.
_SETTLED = 0.05


class Optimum(NamedTuple):
    """The ELBO's optimum."""

    values: Snapshot
    space: Coordinates
    #: It moves the locations alone.
    basis: Basis
    parts: list[Part]
    #: What one nat amounts to in the loss, where the whole model is scaled.
    nat: float
    kl_weight: float


class Start(NamedTuple):
    """Where Adam begins."""

    space: Coordinates
    point: Tensor
    #: Moves that cost the ELBO about half a nat at its optimum.
    basis: Basis
    guide: GuideParts
    #: Whether L-BFGS has served, if only on some of the data.
    is_near: bool = False
    #: Whether Adam could not come nearer to the ELBO's optimum.
    is_exact: bool = False
    optimum: Optimum | None = None


def find_start(
    call: Call,
    params: list[Tensor],
    data: Batches,
    scale: BatchScale | None,
    objective: Objective,
    tick: Any,
) -> Start:
    """The start for ``params``, which end as they were. ``call`` is the first batch of ``data``.

    :param objective: The loss's, which says what the points are and how much the KL counts.
    :param tick: Called at each evaluation of the ELBO.
    """
    with exploring(call, params):
        guide = guide_parts(call, params)
        order = sorted(params, key=lambda p: (p in guide.shapes, p in guide.spreads, p.numel()))
        space, free = Coordinates(order), Coordinates(p for p in order if p not in guide.shapes)
        plain = Objective(Bound(), objective.kl_weight or 1.0, objective.selection, is_pyros=False)
        start = Start(free, free.read(), Basis.of(torch.ones_like(free.read())), guide)
        with suppress(*INVALID):  # another loss may train a model that has no ELBO
            start = _search(call, start, data, scale, plain, tick) if free.params else start
        free.write(start.point)
        point, units = space.read(), free.split(start.basis.units)
    if free.is_held is not None:
        held = free.split(free.is_held)
        space.is_held = space.joined(held.get(p, torch.zeros_like(p)) for p in order).bool()
    for matrix, rows in guide.correlations.items():  # the noise of a whole row adds up
        units[matrix] = (1.7 * units[rows][:, None]).clamp(max=1).expand_as(matrix) / len(
            matrix
        ) ** 0.5
    basis = space.joined(units.get(param, torch.ones_like(param)) for param in order)
    return start._replace(
        space=space, point=point, basis=Basis(basis, start.basis.matrix.to(basis))
    )


def _search(
    call: Call, start: Start, data: Batches, scale: BatchScale | None, plain: Objective, tick: Any
) -> Start:
    space, guide = start.space, start.guide
    others = {*space.params} - guide.locations - guide.scales.keys()
    is_small = len(start.point) <= _MOST_NUMBERS and int(space.mask(others).sum()) <= _MOST_OTHERS
    step = _elbo_step(plain, _DRAWS if is_small else None)
    parts, is_whole = [Part(scale.around(call) if scale else call)], False
    if is_small:
        parts, is_whole = parts_of(call, data, scale, step)
    with parts[0].minibatch():
        estimate = step(parts[0].call)
    space.is_held = _unread(estimate, space, guide) if len(parts) == 1 else None
    # With twice as many draws as latents, no frozen noise is left for the scales to exploit.
    draws = max(_DRAWS, 2 * int(space.mask(guide.scales).sum()))
    is_cheap = draws * (len(estimate.summands.weight) + len(start.point)) <= _MOST_DENSITIES
    if is_balanced := is_small and (draws == _DRAWS or is_cheap):
        step = step if draws == _DRAWS else _elbo_step(plain, draws)
    nat, weights = prior_scale(estimate) * float(plain.kl_weight), estimate.summands.weight
    elbo = FrozenElbo(step, spaced(parts, 8), space, nat, tick)
    tamed = _tamed(elbo, start.point, guide, enough=max(1.0, float(weights.sum()) / nat))
    if elbo(tamed) is None:
        return start  # the first step will say what is wrong
    basis = measured_basis(elbo, tamed, Basis.of(0.01 * start.basis.units), space.is_log)
    widened = _widened(space, tamed, basis, guide)
    far = start._replace(point=widened.minimum(start.point).where(space.is_log, tamed), basis=basis)

    scores = (site.score_function for site in estimate.particles.sites)
    is_discrete = any(score is not None and score.requires_grad for score in scores)
    has_few_rows = not is_whole and len(weights) * len(elbo.parts) < 5 * len(tamed)
    if not is_small or is_discrete or has_few_rows:
        return far
    fresh = FrozenElbo(
        _elbo_step(plain, draws if is_balanced else _DRAWS, seed=1), elbo.parts, space, nat, tick
    )
    near = _descended(elbo, start._replace(point=tamed, basis=basis))
    if len(near.basis.matrix) == (~space.mask(guide.spreads)).sum():
        near = near._replace(is_exact=guide.spreads == guide.scales.keys() | guide.factors)
        if guide.factors or not is_balanced:
            near = _with_solved_spreads(elbo, fresh, near)
    # A flexible guide can learn its frozen noise.
    if others and not fresh.value(near.point) < elbo.value(near.point) + 10 + len(tamed):
        return far
    if len(parts) > len(elbo.parts):
        elbo = FrozenElbo(step, parts, space, nat, tick)
        near = near._replace(point=minimise(elbo, near.point, near.basis, space.is_log))
    return _finished(elbo, near, list(parts)) if is_whole else near._replace(is_exact=False)


def _elbo_step(objective: Objective, balanced_draws: int | None, seed: int = 0) -> Step:
    """With that many draws of balanced noise, or else with a few of the guide's own."""
    settings = Settings(balanced_draws or 16, reports_loop=False, selection=objective.selection)
    noise, runners, guides = (
        BalancedNoise(settings.num_particles, seed),
        Runners(),
        dict[int, Any](),
    )

    def run(call: Call) -> Particles:
        if balanced_draws:
            call = call._replace(guide=guides.setdefault(id(call.guide), noise(call.guide)))
        return runners.get(call, settings).run(call)

    return Step(objective, run)


def _unread(estimate: Estimate, space: Coordinates, guide: GuideParts) -> Tensor | None:
    """The normals of latents that the model masks. Their entropy would make them grow for ever."""
    sites = [
        s for s in estimate.particles.sites if s.log_prob is not None and s.log_prob.requires_grad
    ]
    if not (guide.scales and {site.in_guide for site in sites} == {True, False}):
        return None
    totals: Any = (sum(s.scaled().sum() for s in sites if s.in_guide == side) for side in (0, 1))
    of_model, of_guide = (quiet_gradients(total, [*guide.scales]) for total in totals)
    found = {}
    for (scale, location), read, drawn in zip(
        guide.scales.items(), of_model, of_guide, strict=True
    ):
        found[scale] = found[location] = (read == 0) & (drawn != 0)
    is_held = space.joined(found.get(p, torch.zeros_like(p)) for p in space.params).bool()
    return is_held if is_held.any() else None


def _tamed(elbo: FrozenElbo, point: Tensor, guide: GuideParts, enough: float) -> Tensor:
    """Shrinks scales, and locations drawn from a wide prior, where a raw column blows them up."""
    is_scale = elbo.space.mask(guide.scales) & elbo.space.is_log
    is_drawn = elbo.space.mask(guide.drawn)
    for _ in range(20):
        narrower = point - math.log(10) * is_scale
        tries = [narrower, *(at.where(~is_drawn, at / 10) for at in (point, narrower))]
        if elbo(point) is None:
            point = tries[-1]
        elif elbo.value(best := min(tries, key=elbo.value)) < elbo.value(point) - enough:
            point = best
        else:
            break
    return point


def _widened(space: Coordinates, point: Tensor, basis: Basis, guide: GuideParts) -> Tensor:
    """With scales that suit the curvature. Under tiny ones, a hierarchy's spread would collapse."""
    point, units = point.clone(), space.split(basis.units)
    logs, is_log = space.split(point), space.split(space.is_log)
    for scale, location in guide.scales.items():
        best = units[location].log()
        logs[scale].copy_(best.where(is_log[scale] & (logs[scale] < best - 1), logs[scale]))
    return point


def _descended(elbo: FrozenElbo, start: Start) -> Start:
    """Rounds of L-BFGS, each in the basis that holds where it begins."""
    space, point, basis, guide = start[:4]
    is_spread, before = space.mask(guide.spreads), math.inf
    sizes = torch.tensor([p.numel() for p in space.params if p not in guide.spreads]).cumsum(0)
    most = _MOST_CORRELATED if guide.factors else _MOST_MIXED
    num_mixed = int(max(sizes[sizes <= most], default=0))
    for factor in guide.factors if num_mixed == (~is_spread).sum() else ():
        factor.data.zero_()  # correlations would tie the scales together; they are solved for below
        elbo.forget()
    while True:
        point = min(point, _widened(space, point, basis, guide), key=elbo.value)
        point = minimise(elbo, point, basis, space.is_log)
        if before - elbo.value(point) < _SETTLED or elbo.evaluations > _MOST_EVALUATIONS:
            break
        before, basis = (
            elbo.value(point),
            measured_basis(elbo, point, basis, space.is_log, num_mixed),
        )
    return start._replace(point=point, basis=basis, is_near=True)


def _with_solved_spreads(elbo: FrozenElbo, fresh: FrozenElbo, start: Start) -> Start:
    """The best normal's precision is the mean Hessian, which takes no account of frozen noise."""
    space, guide, is_free = start.space, start.guide, ~start.space.mask(start.guide.spreads)
    while True:
        before = fresh.value(start.point)
        factors = {factor: factor.detach().clone() for factor in guide.factors}
        point = _solved_spreads(start)
        fresh.forget()
        if not fresh.value(point) < before:  # as where a kink has misled the Hessian
            for factor, value in factors.items():
                factor.data.copy_(value)
            return start
        elbo.forget()
        basis = start.basis._replace(units=start.basis.units * is_free)
        moved = minimise(elbo, point, basis, space.is_log)
        is_settled = elbo.value(point) - elbo.value(moved) < _SETTLED / 5
        num_mixed = 0 if is_settled else len(basis.matrix)
        basis = measured_basis(elbo, moved, start.basis, space.is_log, num_mixed)
        if is_settled:
            return start._replace(point=moved, basis=start.basis._replace(units=basis.units))
        start = start._replace(point=moved, basis=basis)
        if elbo.evaluations > _MOST_EVALUATIONS:
            return start._replace(is_exact=False)


def _solved_spreads(start: Start) -> Tensor:
    """The point with the best scales. The best Cholesky factors are written into the guide."""
    space, guide, point = start.space, start.guide, start.point.clone()
    inverse = start.basis.matrix.inverse()
    logs, places = space.split(point), space.split(torch.arange(len(point), device="cpu"))
    factors = {guide.correlations[factor]: factor for factor in guide.factors}
    for scale, location in guide.scales.items():
        root = inverse[:, places[location].flatten()]
        if scale in factors:
            lower = torch.linalg.cholesky((root.T @ root).inverse())
            factors[scale].data.copy_((lower / lower.diag()[:, None]).tril(-1))
            logs[scale].copy_(lower.diag().log())
        else:
            logs[scale].copy_(-root.norm(dim=0).log().view(scale.shape))
    return point if space.is_held is None else start.point.where(space.is_held, point)


def _finished(elbo: FrozenElbo, start: Start, parts: list[Part]) -> Start:
    """After Newton's last steps, which need no value and so are not stopped by its rounding."""
    space, point, guide = start.space, start.point, start.guide
    basis = start.basis._replace(units=start.basis.units * ~space.mask(guide.spreads))

    def gain_left(point: Tensor) -> float:
        found = elbo(point)
        return math.inf if found is None else float(basis.slopes(found[1]).square().sum()) / 2

    for _ in range(3):
        if gain_left(point) > _SETTLED / 10 and (found := elbo(point)):
            point = min(point, point + basis.newton_step(found[1]), key=gain_left)
    if gain_left(point) > 0.5 + _SETTLED * len(point):
        return start._replace(is_exact=False)
    if has_noise := elbo.has_drawn():  # a parameter of the model may then be a spread as well
        is_location = space.mask(guide.locations)
        matrix = basis.matrix * is_location[: len(basis.matrix), None]
        basis = Basis(basis.units * is_location, matrix)
    kl_weight = float(elbo.step.objective.kl_weight)
    space.write(point)
    values = Snapshot([*space.params, *guide.shapes])
    optimum = Optimum(values, space, basis, parts, elbo.nat / kl_weight, kl_weight)
    # The members of an ensemble have all found the same optimum.
    apart = space.mask(guide.members) * start.basis.move(torch.randn_like(point))
    is_exact = start.is_exact and not has_noise and not guide.members
    return start._replace(point=point + apart, is_exact=is_exact, optimum=optimum)
