"""Draws of the error of all the latents, which stand in for their covariance matrix.

The covariance is ``H⁻¹ (M + φ B + P) H⁻¹``, as for a small model. A sum of the points' gradients
with random signs has the covariance ``M + φ B`` (the wild bootstrap), and a draw with the
covariance P is added to it. The shared latents' part is then corrected to have exactly the
covariance that ``errors`` has found.
"""

import math

import torch
from torch import Tensor

from pyro_pac2m.tools.reports.clusters import renumbered
from pyro_pac2m.tools.reports.gaussian import matrix_function
from pyro_pac2m.tools.reports.multilevel.derivatives import Derivatives, derivatives_at
from pyro_pac2m.tools.reports.multilevel.errors import Multilevel
from pyro_pac2m.tools.reports.multilevel.noise import even, frozen_noise, odd
from pyro_pac2m.tools.reports.multilevel.precision import Precision
from pyro_pac2m.tools.reports.sandwich import dispersion, usual_weight

#: The prior is taken to have at least this share of a latent's precision. One that is flat, or
#: bends the wrong way in its tails, has no inverse to draw from.
_LEAST_PRIOR = 1e-3
#: So many draws are solved for at a time, which keeps the copies of them small.
_BLOCK = 64


def error_draws(fitted: Multilevel, ways: list[Tensor], least_count: int) -> Tensor:
    """``[draws, columns]``: vectors whose mean outer product is the covariance of the centre.

    :param ways: The user's ways of clustering, each with a code for each point.
    :param least_count: There are at least so many draws.
    """
    density, structure, position, _ = fitted
    scale, generator = position.scale, torch.Generator().manual_seed(0)
    count = max(least_count, 4 * len(structure.shared))  # or their covariance would be singular
    prior = derivatives_at(
        density, structure, position.centre, scale.shared, position.offsets, only_priors=True
    )
    codes, phi = _clusters_and_dispersion(fitted, ways, prior, generator)
    draws = _signed_sums(fitted, codes, generator, count, math.sqrt(phi))
    shared = draws @ scale.shared

    precision = Precision(prior.grouped, structure, _LEAST_PRIOR * scale.grouped.pivots)
    of_prior = torch.zeros_like(shared)
    for start in range(0, len(draws), _BLOCK):
        own = slice(start, start + _BLOCK)
        # If d has the covariance P⁻¹, then P d has the covariance P.
        effects = precision.draw(_normal(generator, *draws[own].T.shape))[0]
        of_prior[own] = effects.T @ prior.across
        sums = draws[own].T + torch.from_numpy(precision.matrix @ effects.numpy())
        draws[own] = scale.grouped.solve(sums).T
    lacking = prior.shared - of_prior.T @ of_prior / len(draws)
    root = matrix_function(lambda values: values.clamp(min=1e-6).sqrt(), lacking)
    shared += of_prior + _normal(generator, *shared.shape) @ root
    return draws.addmm_(_with_exact_covariance(fitted, shared), scale.shared.T)


def posterior_offsets(fitted: Multilevel, least_count: int) -> Tensor:
    """``[draws, columns]``: at least so many draws of the fitted normal, less its centre."""
    noise = frozen_noise(fitted.structure, seed=1, least_quartets=least_count)
    offsets = fitted.position.scale.offsets(noise)
    return offsets.shared + offsets.grouped.repeat(len(offsets.shared) // len(offsets.grouped), 1)


def _clusters_and_dispersion(
    fitted: Multilevel, ways: list[Tensor], prior: Derivatives, generator: torch.Generator
) -> tuple[Tensor, float]:
    """The points' codes and φ. Of several ways of clustering, that with the most meat counts.

    Draws cannot subtract the intersection of two ways, and their sum would count each point twice.
    """
    density, _, position, _ = fitted
    scale, table = position.scale, position.offsets.around(position.centre)
    of_points = odd(position.derivatives.gradients - prior.gradients)
    fitted_in_all = float((of_points * odd(table)).sum(1).mean())

    def trace(sums: Tensor) -> float:
        """That of the sums' covariance, in the coordinates of the noise."""
        squares = (sums @ scale.shared).square().sum() + (
            sums.T * scale.grouped.solve(sums.T)
        ).sum()
        return float(squares) / len(sums)

    found, usual = [], usual_weight(density.weights)
    for codes in map(renumbered, ways or [torch.arange(len(density.weights), device="cpu")]):
        signs = _signs(generator, len(table) // 2, int(codes.max()) + 1)
        gradients = torch.zeros_like(table)
        for piece in density.joint.pieces(table, unit=2):
            own = signs[:, codes[piece.span]].repeat_interleave(2, 0)[piece.draws]
            gradients[piece.draws] += piece.gradient(density.log_lik(piece).cpu() * own)
        observed, expected = trace(even(gradients)), fitted_in_all - trace(odd(gradients))
        found.append((observed, codes, dispersion(observed / usual, expected, max(expected, 0))))
    _, codes, phi = max(found, key=lambda entry: entry[0])
    return codes, phi * usual


def _signed_sums(
    fitted: Multilevel, codes: Tensor, generator: torch.Generator, count: int, root_phi: float
) -> Tensor:
    """``[draws, columns]``: at least ``count`` vectors with the covariance ``M + φ B``.

    Within a pair of draws, the even part of a gradient is the score, and the odd part is what the
    point fits of itself. Each run of the model serves many rounds of signs.
    """
    density, _, position, _ = fitted
    table, num_clusters = position.offsets.around(position.centre), int(codes.max()) + 1
    by_pair = _signs(generator, len(table) // 2, num_clusters)
    by_round = _signs(generator, math.ceil(count / len(by_pair)), num_clusters)
    sums = table.new_zeros(len(by_round), len(by_pair), table.shape[1])
    for piece in density.joint.pieces(table, unit=2):
        log_lik, own = density.log_lik(piece).cpu(), codes[piece.span]
        if not log_lik.requires_grad:
            continue
        pairs = slice(piece.draws.start // 2, piece.draws.stop // 2)
        signs = by_pair[pairs][:, own].repeat_interleave(2, 0).to(log_lik)
        for total, flips in zip(sums, by_round, strict=True):
            weights = signs * flips[own]
            (gradients,) = torch.autograd.grad(log_lik, piece.table, weights, retain_graph=True)
            total[pairs] += torch.lerp(gradients[1::2], gradients[0::2], (1 + root_phi) / 2)
    return sums.flatten(0, 1)


def _with_exact_covariance(fitted: Multilevel, shared: Tensor) -> Tensor:
    """Draws of the shared noise, changed as little as gives them the sandwich's covariance."""
    sandwich, columns = fitted.sandwich, fitted.structure.shared
    root = torch.linalg.solve(
        fitted.position.scale.shared[columns], sandwich.gaussian.scale[columns]
    )
    wanted = matrix_function(lambda v: v.relu().sqrt(), root @ sandwich.covariance() @ root.T)
    return shared @ matrix_function(torch.rsqrt, shared.T @ shared / len(shared)) @ wanted


def _signs(generator: torch.Generator, *shape: int) -> Tensor:
    return 2 * torch.randint(2, shape, generator=generator, dtype=torch.int8, device="cpu") - 1


def _normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").double()
