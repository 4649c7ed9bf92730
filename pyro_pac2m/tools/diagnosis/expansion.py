"""Whether any latent wants to vary from point to point.

If an element varied with a small variance s², a point's log-likelihood would rise by
½ s² (l″ + l′²). The sum over the points is White's (1982) information-matrix test, which Chesher
(1984) showed to be the score test for neglected heterogeneity.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m.points.labels import element_labels
from pyro_pac2m.tools.diagnosis.surface import CannotApply, Surface

#: A site with more elements is tested as a whole, and so are the largest while the rest have more
#: than the second number together.
MAX_SITE, MAX_ELEMENTS = 32, 64
#: A site that is tested as a whole gets so many random directions.
_DIRECTIONS = 8
#: Newton's method ends when a step promises less than half of the second number in nats, or when
#: its reach has shrunk to the third.
_MAX_NEWTON_STEPS, _LEAST_DECREMENT, _LEAST_REACH = 50, 0.02, 1e-3
#: A difference quotient's step changes a typical point's log-likelihood by this much.
_STEP = 0.25
#: No point's log-likelihood counts as changing by more, so that its exponential stays finite.
_MOST_NATS = 50.0


@dataclass(frozen=True)
class Candidate:
    """An element of a latent, or a whole site."""

    label: str
    site: str
    #: Its elements in the vector of all latents, and its rows among the directions.
    span: slice
    rows: slice
    #: Whether it is a site that is too large for a direction along each element.
    is_large: bool = False


@dataclass(frozen=True)
class Expansion:
    """The log-likelihood around a centre, along each direction."""

    centre: Tensor
    #: ``[N]``, and the log posterior density of the counted points.
    log_lik: Tensor
    value: float
    #: ``[directions, N]``: l′, and l″ + l′².
    slopes: Tensor
    seconds: Tensor
    #: Along the directions: the log posterior's gradient and Hessian.
    gradient: Tensor
    hessian: Tensor
    #: Along each direction, the distance that changes a typical point's log-likelihood by one.
    units: Tensor


def candidates_of(
    surface: Surface, labels: Mapping[str, Any] | None
) -> tuple[list[Candidate], Tensor]:
    """The candidates, and ``[directions, elements]``: one for each element, or a few at random."""
    small = sorted(
        (x for x in surface.latents if x.shape.numel() <= MAX_SITE), key=lambda x: x.shape.numel()
    )
    while (
        sum(latent.shape.numel() for latent in small) > MAX_ELEMENTS and small[-1].shape.numel() > 1
    ):
        small.pop()
    candidates, directions = [], list[Tensor]()
    for latent in surface.latents:
        start, count = latent.span.start, len(directions)
        if not any(latent is other for other in small):
            rows = surface.centre.new_zeros(_DIRECTIONS, len(surface.centre))
            rows[:, latent.span].bernoulli_().mul_(2).sub_(1)
            directions += rows
            own = slice(count, len(directions))
            candidates.append(Candidate(latent.name, latent.name, latent.span, own, is_large=True))
            continue
        is_elementwise = latent.is_elementwise
        names = element_labels(latent.name, latent.shape, labels if is_elementwise else None)
        for offset, label in enumerate(names):
            if not is_elementwise:
                label = f"{latent.name} (unconstrained coordinate {offset})"
            span, rows_ = (slice(first + offset, first + offset + 1) for first in (start, count))
            candidates.append(Candidate(label, latent.name, span, rows_))
            directions.append(torch.zeros_like(surface.centre))
            directions[-1][span] = 1
    return candidates, torch.stack(directions)


def group_effects(candidates: list[Candidate], expansion: Expansion) -> list[Candidate]:
    """The small sites of which no point reads two elements, each as one more candidate.

    Variation that all groups share is too faint in any one of them. Moving such a site's elements
    together is the same, for each point, as moving them apart.
    """
    wholes = []
    for site, members in groupby(candidates, lambda candidate: candidate.site):
        first, *others = members
        if others:
            span = slice(first.span.start, others[-1].span.stop)
            rows = slice(first.rows.start, others[-1].rows.stop)
            if (expansion.slopes[rows] != 0).sum(0).max() == 1:
                wholes.append(Candidate(site, site, span, rows))
    return wholes


def expand(
    surface: Surface,
    directions: Tensor,
    centre: Tensor,
    steps: Tensor,
    counts: Tensor | None = None,
) -> Expansion:
    """From the particles ``centre ± steps · directions``. ``counts`` weighs the points."""
    counts = surface.weights if counts is None else counts
    moves = steps[:, None] * directions
    table = torch.cat([centre[None], centre + moves, centre - moves])
    totals, gradients = table.new_zeros(len(table)), torch.zeros_like(table)
    blocks: dict[int, list[Tensor]] = {}
    for piece, points, log_lik, log_prior in surface.parts(table):
        own = counts[points].to(log_lik)
        total = log_prior + (log_lik.where(own > 0, 0.0) * own).sum(1)
        gradients[piece.draws] += piece.gradient(total)
        totals[piece.draws] += total.detach()
        blocks.setdefault(piece.batch, []).append(log_lik.detach())
    log_lik = torch.cat([torch.cat(parts) for parts in blocks.values()], 1)
    if not log_lik[0].isfinite().all():
        raise CannotApply("some points are impossible at the guide's centre")
    # As quotients of likelihoods, both have mean zero under a right model, whatever the step.
    up, down = (log_lik[1:] - log_lik[0]).double().clamp(max=_MOST_NATS).expm1().chunk(2)
    along, step = gradients @ directions.T, steps[:, None]
    hessian = torch.sub(*along[1:].chunk(2)) / (2 * step)
    change = torch.sub(*log_lik[1:].double().chunk(2))
    change = change.nan_to_num(0.0, _MOST_NATS, -_MOST_NATS) / (2 * step)
    readers, squares = (change != 0).double() @ surface.weights, change.square() @ surface.weights
    return Expansion(
        centre=centre,
        log_lik=log_lik[0].double(),
        value=float(totals[0]),
        slopes=(up - down) / (2 * step),
        seconds=(up + down) / step.square(),
        gradient=along[0],
        hessian=(hessian + hessian.T) / 2,
        units=(readers / squares).sqrt(),
    )


def refitted(
    surface: Surface,
    directions: Tensor,
    is_free: Tensor,
    start: Expansion,
    counts: Tensor | None = None,
) -> Expansion:
    """The expansion at the best centre, by Newton's method along the free directions."""
    best, reach = expand(surface, directions, start.centre, steps_of(start), counts), 1.0
    for _ in range(_MAX_NEWTON_STEPS):
        white = whitening(best, is_free)
        move = white @ (white.T @ best.gradient)
        if move @ best.gradient < _LEAST_DECREMENT:
            break
        length = float((move / best.units).nan_to_num().abs().max())
        move *= min(1.0, reach / length)
        centre = best.centre + move @ directions
        try:
            tried = expand(surface, directions, centre, steps_of(best), counts)
        except (CannotApply, ArithmeticError, RuntimeError, ValueError) as error:
            # The step has left the region where the model is valid, so a shorter one follows.
            if not (isinstance(error, CannotApply) or is_invalid_here(error)):
                raise
            tried = best
        is_better = tried.value > best.value
        best, reach = (tried, 4 * reach) if is_better else (best, min(reach, length) / 4)
        if reach < _LEAST_REACH:
            break
    return best


def first_expansion(surface: Surface, directions: Tensor) -> Expansion:
    """At the guide's centre, with steps that are only a first guess."""
    spread = (directions * surface.spread).norm(dim=1) / directions.norm(dim=1).square()
    size = (directions * surface.centre).abs().amax(1).clamp(min=0.1)
    steps = spread.maximum(1e-3 * size / directions.norm(dim=1))
    return expand(surface, directions, surface.centre, steps)


def steps_of(expansion: Expansion) -> Tensor:
    """A direction that no point reads has no unit, and does not need a step."""
    return (_STEP * expansion.units).nan_to_num(1e-3, 1e-3)


def whitening(expansion: Expansion, is_free: Tensor) -> Tensor:
    """``[directions, free]``: moves along which the log posterior has a curvature of one."""
    units = expansion.units[is_free]
    curvature = (
        -expansion.hessian[is_free][:, is_free].nan_to_num(0.0, 0.0, 0.0) * units * units[:, None]
    )
    sizes, axes = torch.linalg.eigh(curvature)
    white = torch.zeros(len(is_free), len(units), dtype=torch.float64, device="cpu")
    white[is_free] = units[:, None] * axes / sizes.abs().clamp(min=1e-4).sqrt()
    return white


def p_values(expansion: Expansion, candidates: list[Candidate], counts: Tensor) -> Tensor:
    """One-sided, for each candidate alone.

    What the slopes explain is taken out first, since refitting the centre would absorb it: a
    varying intercept is only more noise.
    """
    kept = counts > 0
    slopes = expansion.slopes[expansion.units.isfinite()].T[kept]
    seconds = torch.stack([expansion.seconds[c.rows].mean(0) for c in candidates], 1)[kept]
    total = float(counts.sum())
    shares = counts[kept, None] / total

    def centred(table: Tensor) -> Tensor:
        """Its columns' norms are their standard deviations."""
        return (table - (shares * table).sum(0)) * shares.sqrt()

    slopes = slopes / centred(slopes).norm(dim=0).clamp(min=1e-300)
    fitted = torch.linalg.lstsq(centred(slopes), centred(seconds), 1e-6, driver="gelsd")
    rest = seconds - slopes @ fitted.solution
    spread = centred(rest).norm(dim=0) * math.sqrt(total / (total - 1))
    t = (shares * rest).sum(0) / spread * math.sqrt(max(0, total - slopes.shape[1] - 1))
    return torch.special.ndtr(-t).where(spread > 1e-3 * centred(seconds).norm(dim=0), 1.0)
