"""Which latent wants to vary: the nats gained when it alone may, with the centre refitted.

The score test cannot rank them, because its statistic saturates.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m.tools.diagnosis.expansion import Candidate, Expansion, whitening
from pyro_pac2m.tools.diagnosis.surface import CannotApply, Surface

#: A latent that varies is integrated over so many evenly spaced nodes, out to so many deviations.
_NODES, _FURTHEST_NODE = 15, 3.5
#: The steps of the search for the best spread and centre.
_ITERATIONS = 30
#: A search that gains more nats than this with nothing varying did not start at the best centre.
_MAX_IDLE_GAIN = 2.0


def gains(
    surface: Surface,
    directions: Tensor,
    is_free: Tensor,
    base: Expansion,
    candidates: list[Candidate],
) -> tuple[Tensor, Tensor]:
    """For each candidate, the gain in nats and the standard deviation that brings it."""
    candidates = [*candidates, replace(candidates[0], span=slice(0, 0))]  # a control
    centre, count = base.centre, len(candidates)
    nodes, log_weights = map(
        torch.stack, zip(*(_nodes(c, centre) for c in candidates), strict=True)
    )
    moves = whitening(base, is_free).T @ directions
    start = torch.stack([_first_spread(base, candidate) for candidate in candidates])
    # The centre may move by a standard error or by a whole unit, which is about √N of those.
    reach = math.sqrt(surface.weights.sum())
    shifts, stretches = centre.new_zeros(count, len(moves)), centre.new_zeros(count, 1, 1)
    optimiser = torch.optim.Rprop(
        [
            {"params": [shifts.requires_grad_()], "lr": 0.5, "step_sizes": (1e-3, reach)},
            {"params": [stretches.requires_grad_()], "lr": 0.2, "step_sizes": (1e-3, 0.5)},
        ]
    )
    best, spreads = torch.zeros(count, dtype=torch.float64, device="cpu"), torch.zeros_like(start)
    for _ in range(_ITERATIONS):
        spread = start[:, None, None] * stretches.exp()
        table = ((centre + shifts @ moves)[:, None] + spread * nodes).flatten(0, 1)
        try:
            values, gradient = _mixtures(surface, table.detach(), log_weights)
        except (ArithmeticError, RuntimeError, ValueError) as error:
            if not is_invalid_here(error):
                raise
            break  # the search has left the region where the model is valid, and keeps its best
        optimiser.zero_grad()
        table.backward(-gradient.nan_to_num(0.0, 0.0, 0.0))
        is_better = values - base.value > best
        best = best.where(~is_better, values - base.value)
        spreads = spreads.where(~is_better, spread.detach().flatten())
        optimiser.step()
    if best[-1] > _MAX_IDLE_GAIN:
        raise CannotApply(
            "the fit has not converged, and no best centre was found near the guide's (train for "
            "longer, or standardise the data)"
        )
    return (best[:-1] - best[-1]).clamp(min=0), spreads[:-1]


def _mixtures(surface: Surface, table: Tensor, log_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each candidate's log posterior density with its nodes mixed, and the table's gradient."""
    values = torch.zeros(len(log_weights), dtype=torch.float64, device="cpu")
    gradient = torch.zeros_like(table)
    for piece, points, log_lik, log_prior in surface.parts(table, _NODES):
        own = slice(piece.draws.start // _NODES, piece.draws.stop // _NODES)
        weights = log_weights[own, :, None].to(log_lik)
        mixed = (log_lik.unflatten(0, (-1, _NODES)) + weights).logsumexp(1)
        total = (mixed * surface.weights[points].to(mixed)).sum(1)
        total = total + log_prior[_NODES // 2 :: _NODES]  # the middle node is the centre
        gradient[piece.draws] += piece.gradient(total)
        values[own] += total.detach()
    return values, gradient


def _nodes(candidate: Candidate, like: Tensor) -> tuple[Tensor, Tensor]:
    """Points that stand for a standard normal on the candidate's elements, with log weights."""
    nodes = like.new_zeros(_NODES, len(like))
    if candidate.is_large:
        half = nodes[: _NODES // 2, candidate.span].normal_()
        nodes[_NODES // 2 + 1 :, candidate.span] = -half
        return nodes, like.new_zeros(_NODES).log_softmax(0)
    grid = torch.linspace(-_FURTHEST_NODE, _FURTHEST_NODE, _NODES, dtype=like.dtype, device="cpu")
    nodes[:, candidate.span] = grid[:, None]
    return nodes, (-grid.square() / 2).log_softmax(0)


def _first_spread(base: Expansion, candidate: Candidate) -> Tensor:
    """From the data's own scale, which a misfit makes smaller than the spread that it wants."""
    unit = base.units[candidate.rows].nanmean()
    curvature = (base.slopes[candidate.rows].square() - base.seconds[candidate.rows]).mean()
    excess = base.seconds[candidate.rows].mean().clamp(min=0).sqrt() / curvature.abs()
    return excess.nan_to_num(0.0, 0.0).clamp(0.5 * unit, 10 * unit)
