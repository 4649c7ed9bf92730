"""The latents' covariance, for a model that may be wrong and a sample that may be small.

Everything is in the coordinates of the fitted normal's noise, where the whole curvature H is one.
With g and F the gradient and curvature of a point or a cluster, the covariance is ``M + φ B + P``:

- ``M = Σ g gᵀ`` is the sandwich's *meat* (White 1982),
- ``B = Σ F F`` is the *self-fit*, the noise that each has fitted, which no residual shows,
- φ is the *dispersion* of the residuals, and
- P is the prior's curvature.
"""

from typing import NamedTuple

import torch
from scipy.special import stdtrit
from torch import Tensor

from pyro_pac2m._runtime.messages import warn
from pyro_pac2m.tools.reports.clusters import Clusterings, meat
from pyro_pac2m.tools.reports.density import Density
from pyro_pac2m.tools.reports.gaussian import (
    Gaussian,
    frozen_noise,
    linear_response,
    matrix_function,
    optimum,
)

#: The regression for the curvature needs a pair of draws for each latent, and gets some to spare.
#: Small data get more, as long as all the pairs make no more than so many points' densities.
_SPARE_PAIRS, _MOST_PAIRS, _DENSITIES = 32, 500, 150_000
#: A search that ends further from the optimum than this, in deviations, is warned of.
_SETTLED = 0.3


class Parts(NamedTuple):
    """What the covariance is made from, in the coordinates of the noise."""

    #: ``[points, latents]``: the gradients of the log-likelihoods.
    scores: Tensor
    #: B and P.
    self_fit: Tensor
    prior: Tensor
    #: The covariance under a right model. It exceeds one where the scale follows the centre.
    response: Tensor


class Sandwich(NamedTuple):
    """The ELBO's optimum, and the covariance of its centre."""

    gaussian: Gaussian
    scores: Tensor
    clusterings: Clusterings
    #: ``φ B + P``, and the root of the linear response.
    beside_meat: Tensor
    response: Tensor
    degrees_of_freedom: float

    def covariance(self, terms: Tensor | None = None) -> Tensor:
        """In the coordinates of the noise.

        :param terms: One for each point. If given, a last row and column are those of their sum.
        """
        extra = self.scores[:, :0] if terms is None else terms[:, None]
        one = extra.new_ones(extra.shape[1]).diag()
        total = meat(torch.cat([self.scores, extra], 1), self.clusterings)
        total = matrix_function(torch.relu, total + torch.block_diag(self.beside_meat, 0 * one))
        response = torch.block_diag(self.response, one)
        return response @ total @ response


def full_sandwich(density: Density, clusterings: Clusterings) -> Sandwich:
    """Fit a normal with a full covariance to all the latents, and take the derivatives there."""
    size = len(density.start)
    pairs = max(size + _SPARE_PAIRS, min(_MOST_PAIRS, _DENSITIES // len(density.weights)))
    noise = frozen_noise(pairs, size)
    found = optimum(density.energy, Gaussian(density.start, density.start_scale.diag()), noise)
    warn_unless_settled(float(found.step().norm()))
    response = linear_response(density.energy, found, noise)
    parts = Parts(*_derivatives(density, found.gaussian, noise, clusterings), response)
    return sandwich_of(found.gaussian, parts, clusterings, density.weights)


def sandwich_of(
    gaussian: Gaussian, parts: Parts, clusterings: Clusterings, weights: Tensor
) -> Sandwich:
    """Put the parts together.

    :param weights: For each row of the scores, the weight of its point.
    """
    scores, self_fit, prior, response = parts
    # Nothing fits more than all of itself, though a strongly bent likelihood makes it seem so.
    self_fit = matrix_function(lambda values: values.clamp(0, 1), self_fit)
    count = min(len(codes[weights > 0].unique()) for _, codes in clusterings)
    fitted, own = len(prior) - float(prior.trace()), float(self_fit.trace())
    # Effects inside the clusters use up none of them, which the second form allows for.
    left = max(count - fitted, min(count - 1, (fitted - own) / max(own, 1e-9)), 0)
    usual, observed = usual_weight(weights), meat(scores, clusterings)
    phi = dispersion(float(observed.trace()) / usual, fitted - own, left) * usual
    beside = phi * self_fit + prior
    beside += vanished_meat(observed + beside, response)
    root = matrix_function(torch.sqrt, response)
    return Sandwich(gaussian, scores, clusterings, beside, root, degrees_of_freedom(left))


def warn_unless_settled(distance: float) -> None:
    """Warn if a search has ended this many deviations from the optimum, and that is too far."""
    if not distance <= _SETTLED:
        warn(
            "The search for the ELBO's optimum did not settle, so the intervals may not hold. "
            "Centre columns that are far from zero, narrow a very wide prior, or use float64."
        )


def usual_weight(weights: Tensor) -> float:
    """The factor by which these weights raise the meat of a right model above its curvature."""
    return float(weights.square().sum() / weights.sum())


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
    """The value that Student's t exceeds with the probability ``tail``."""
    return -float(stdtrit(freedom, tail))


def _derivatives(
    density: Density, gaussian: Gaussian, noise: Tensor, clusterings: Clusterings
) -> tuple[Tensor, Tensor, Tensor]:
    """The scores, B and P.

    With a random sign s for each cluster, the gradients of ``Σ s log_lik`` at a pair of draws ±ε
    differ by ``2 Σ s F ε``, whose outer product has the mean 4 B.
    """
    table, pairs = gaussian.at(noise), len(noise) // 2
    scores = noise.new_zeros(len(density.weights), noise.shape[1])
    of_prior = density.ridge_gradients(table)
    signed = noise.new_zeros(len(clusterings), *noise.shape)
    # A middle bit of the product of two random keys is a sign, which no batching can change.
    generator = torch.Generator().manual_seed(0)
    keys = torch.randint(2**31, (pairs + len(scores),), generator=generator, device="cpu")
    by_draw, by_cluster = keys[:pairs].repeat(2), keys[pairs:]
    for piece in density.joint.pieces(table):
        log_lik = density.log_lik(piece).cpu()
        scores[piece.span] += log_lik.detach().double().T @ noise[piece.draws]
        of_prior[piece.draws] -= piece.gradient(piece.log_prior())
        for total, (_, codes) in zip(signed, clusterings, strict=True):
            bits = by_draw[piece.draws, None] * by_cluster[codes[piece.span]] >> 24 & 1
            total[piece.draws] += piece.gradient(log_lik * (2 * bits.to(log_lik) - 1))
    odd = (signed[:, :pairs] - signed[:, pairs:]) @ gaussian.scale / 2
    signs = noise.new_tensor([sign for sign, _ in clusterings])
    self_fit = (signs[:, None, None] * odd.mT @ odd).sum(0) / pairs
    prior = noise.T @ of_prior @ gaussian.scale / len(noise)
    return scores / len(noise), self_fit, (prior + prior.T) / 2
