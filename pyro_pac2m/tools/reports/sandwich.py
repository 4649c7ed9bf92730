"""The latents' covariance, for a model that may be wrong and a sample that may be small.

Everything is in the coordinates of the fitted normal's noise, where the whole curvature H is one.
With g and F the gradient and curvature of a point or a cluster, the covariance is ``M + φ B + P``:
``M = Σ g gᵀ`` is the sandwich's meat (White 1982), ``B = Σ F F`` is what each fits of itself, φ is
the dispersion, and P is the prior's curvature.
"""

from itertools import combinations
from statistics import NormalDist
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m._runtime.messages import warn
from pyro_pac2m.data.table import Table
from pyro_pac2m.tools.reports.density import Density
from pyro_pac2m.tools.reports.gaussian import (
    Gaussian,
    frozen_noise,
    linear_response,
    matrix_function,
    optimum,
)

#: A code for each point, in each way of clustering, with the sign that its terms get.
Clusterings = list[tuple[int, Tensor]]

# Small data get more pairs of draws, as long as all of them make no more than so many densities.
_SPARE_PAIRS, _MOST_PAIRS, _DENSITIES = 32, 500, 150_000


class Sandwich(NamedTuple):
    """The ELBO's optimum, and the parts of its covariance."""

    gaussian: Gaussian
    #: ``[points, latents]``: the gradients of the log likelihoods.
    scores: Tensor
    clusterings: Clusterings
    #: ``φ B + P``, and the root of the linear response.
    beside_meat: Tensor
    response: Tensor
    degrees_of_freedom: float

    def covariance(self, terms: Tensor | None = None) -> Tensor:
        """With ``terms``, one for each point, it has a last row and column for their sum."""
        extra = self.scores[:, :0] if terms is None else terms[:, None]
        one = extra.new_ones(extra.shape[1]).diag()
        total = meat(torch.cat([self.scores, extra], 1), self.clusterings)
        total = matrix_function(torch.relu, total + torch.block_diag(self.beside_meat, 0 * one))
        response = torch.block_diag(self.response, one)
        return response @ total @ response


def sandwich(density: Density, clusterings: Clusterings) -> Sandwich:
    """Fit the model, and take its derivatives there."""
    weights, size = density.weights, len(density.start.centre)
    noise = frozen_noise(
        max(size + _SPARE_PAIRS, min(_MOST_PAIRS, _DENSITIES // len(weights))), size
    )
    found = optimum(density.energy, density.start, noise)
    if found.step().norm() > 0.3:
        warn(
            "The search for the ELBO's optimum did not settle, so the intervals may not hold. "
            "Centre columns that are far from zero, narrow a very wide prior, or use float64."
        )
    response = linear_response(density.energy, found, noise)
    scores, self_fit, prior = _derivatives(density, found.gaussian, noise, clusterings)

    count = min(len(codes[weights > 0].unique()) for _, codes in clusterings)
    fitted, own = size - float(prior.trace()), float(self_fit.trace())
    # Effects inside the clusters use up none of them, which the second form allows for.
    left = max(count - fitted, min(count - 1, (fitted - own) / max(own, 1e-9)), 0)
    usual = float(weights.square().sum() / weights.sum())
    phi = dispersion(float(meat(scores, clusterings).trace()) / usual, fitted - own, left) * usual
    beside = phi * self_fit + prior
    beside += vanished_meat(meat(scores, clusterings) + beside, response)
    root = matrix_function(torch.sqrt, response)
    return Sandwich(found.gaussian, scores, clusterings, beside, root, degrees_of_freedom(left))


def meat(terms: Tensor, clusterings: Clusterings) -> Tensor:
    """``Σ g gᵀ`` over the clusters' sums of the terms."""
    sums = ((sign, summed(terms, codes, int(codes.max()) + 1)) for sign, codes in clusterings)
    return torch.stack([sign * part.T @ part for sign, part in sums]).sum(0)


def vanished_meat(covariance: Tensor, response: Tensor) -> Tensor:
    """What raises the covariance toward the model's own where the likelihood is far from normal.

    There, as under separation or with counts that are all zero, small residuals prove nothing.
    """
    trust = matrix_function(lambda values: (1 - values**-2).relu().sqrt(), response)
    return trust @ matrix_function(lambda values: (1 - values).relu(), covariance) @ trust


def dispersion(squares: float, expected: float, left: float) -> float:
    """The ratio, on ``left`` degrees of freedom. The model's value of one counts as one more."""
    return (left * squares / expected + 1) / (left + 1) if expected > 1e-9 else 1.0


def degrees_of_freedom(left: float) -> float:
    """Satterthwaite's, for :func:`dispersion`. They are at least 4, and endless with none left."""
    return (left + 1) ** 2 / max(left, 1e-9)


def t_quantile(tail: float, freedom: float) -> float:
    """Student's upper quantile, by Fisher's series. From 4 degrees on, it is right to 1%."""
    z = -NormalDist().inv_cdf(tail)
    terms = [
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    ]
    return sum(term / freedom**power for power, term in enumerate(terms))


def summed(values: Tensor, codes: Tensor, count: int) -> Tensor:
    """For each code below ``count``, the sum of the values that have it."""
    return values.new_zeros(count, *values.shape[1:]).index_add(0, codes, values)


def clusterings_of(groups: Any, index: Table, count: int) -> Clusterings:
    """For rows. Each column counts, less their intersection (Cameron, Gelbach and Miller 2011)."""
    if groups is None:
        return [(1, torch.arange(count, device="cpu"))]
    frame: pd.DataFrame = index.column("groups", groups, count)
    ways = (way for size in range(frame.shape[1]) for way in combinations(frame, size + 1))
    return [(-((-1) ** len(w)), index.clusters(frame[list(w)].to_numpy(), count)) for w in ways]


def _derivatives(
    density: Density, gaussian: Gaussian, noise: Tensor, clusterings: Clusterings
) -> tuple[Tensor, Tensor, Tensor]:
    """The scores, B and P.

    With a random sign s for each cluster, the gradients of ``Σ s log_lik`` at a pair of draws ±ε
    differ by ``2 Σ s F ε``, whose outer product has the mean 4 B.
    """
    scores = noise.new_zeros(len(density.weights), noise.shape[1])
    of_prior, signed = torch.zeros_like(noise), noise.new_zeros(len(clusterings), *noise.shape)
    generator, pairs = torch.Generator().manual_seed(0), len(noise) // 2
    keys = torch.randint(2**31, (pairs + len(scores),), generator=generator, device="cpu")
    by_draw, by_cluster = keys[:pairs].repeat(2), keys[pairs:]
    # In order of appearance, so that the clusters' names do not matter.
    ranks = [torch.from_numpy(pd.factorize(codes.numpy())[0]) for _, codes in clusterings]
    for piece in density.pieces(gaussian.at(noise)):
        scores[piece.points] += piece.log_lik.detach().cpu().double().T @ noise[piece.draws]
        of_prior[piece.draws] += piece.gradient(piece.log_prior)
        for total, codes in zip(signed, ranks, strict=True):
            bits = by_draw[piece.draws, None] * by_cluster[codes[piece.points]] >> 24 & 1
            total[piece.draws] += piece.gradient(piece.log_lik * (2 * bits.to(piece.log_lik) - 1))
    odd = (signed[:, :pairs] - signed[:, pairs:]) @ gaussian.scale / 2
    signs = noise.new_tensor([sign for sign, _ in clusterings])
    self_fit = (signs[:, None, None] * odd.mT @ odd).sum(0) / pairs
    # Nothing fits more than all of itself, though a strongly bent likelihood makes it seem so.
    self_fit = matrix_function(lambda values: values.clamp(0, 1), self_fit)
    prior = -noise.T @ of_prior @ gaussian.scale / len(noise)
    return scores / len(noise), self_fit, (prior + prior.T) / 2
