"""Solves with the sparse precision matrix of the grouped latents, and draws from its inverse.

Gaussian elimination of a grouping against those that it is nested in adds no new entries. For
nested groups it leaves the identity, and is an exact Cholesky factorisation. For crossed groups it
leaves a well-conditioned remainder, which the Lanczos method handles by products alone.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from pyro_pac2m.tools.reports.multilevel.structure import Structure

#: Lanczos stops at this relative residual. An error that all groups share grows with the root of
#: their number, so this leaves a few hundredths of a standard error at 100,000 groups.
_TOLERANCE, _MOST_PRODUCTS = 1e-4, 300
#: Lanczos keeps a copy of its vectors for each product, so it takes about so many numbers at once.
_LANCZOS_NUMBERS = 200_000
#: The shares of its diagonal that are added in turn to a matrix, until it is positive definite.
_SHIFTS = (0.0, 1e-3, 1e-2, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)


class Precision:
    """A positive definite matrix H over the grouped latents.

    It has a row for each column of a table, and those of the shared latents are zero. Its methods
    take and give doubles on the CPU, as ``[columns of a table, vectors]``.

    :param matrix: It is symmetric. Where it is not positive enough, its diagonal is raised.
    :param least_pivots: The lowest precision of each latent, given those that follow it.
    """

    def __init__(
        self, matrix: sparse.csr_array, structure: Structure, least_pivots: Tensor
    ) -> None:
        self._is_grouped = structure.slot_of_column.numpy() >= 0
        for shift in _SHIFTS:
            shifted = matrix + shift * diagonal(abs(matrix.diagonal())) if shift else matrix
            remainder, self._whitening, pivots, added = _eliminated(
                shifted, structure, least_pivots.numpy()
            )
            #: ``K H Kᵀ`` for the whitening K. None if it is the identity.
            self._remainder = remainder if (~structure.is_nested).triu().any() else None
            if self._is_positive():
                break
        self.matrix = shifted + diagonal(added)
        self.pivots = torch.from_numpy(pivots)

    def solve(self, vectors: Tensor) -> Tensor:
        """``H⁻¹ vectors``."""
        whitened = self._whitening @ vectors.numpy()
        if self._remainder is not None:
            whitened = np.hstack([part.apply(torch.reciprocal) for part in self._lanczos(whitened)])
        return torch.from_numpy(self._whitening.T @ whitened)

    def draw(self, noise: Tensor) -> tuple[Tensor, float]:
        """From standard normal noise: draws whose covariance is ``H⁻¹``, and ``log det H``.

        For crossed groups, the log-determinant is an estimate from the same noise.
        """
        whitened, log_det = noise.numpy(), float(self.pivots.log().sum())
        if self._remainder is not None:
            parts = []
            for part in self._lanczos(whitened):
                parts.append(part.apply(torch.rsqrt))
                log_det += part.sum_of_forms(torch.log) / noise.shape[1]
            whitened = np.hstack(parts)
        return torch.from_numpy(self._whitening.T @ whitened), log_det

    def _lanczos(self, vectors: np.ndarray) -> Iterator["_Lanczos"]:
        """That of the remainder, for a few of the vectors at a time."""
        width = max(1, _LANCZOS_NUMBERS // len(vectors))
        for start in range(0, vectors.shape[1], width):
            own = vectors[:, start : start + width] * self._is_grouped[:, None]
            yield _Lanczos(self._remainder, own)

    def _is_positive(self) -> bool:
        if self._remainder is None:
            return True
        probe = np.random.default_rng(0).normal(size=(len(self._is_grouped), 1))
        return next(self._lanczos(probe)).is_positive


def diagonal(values: np.ndarray) -> sparse.csr_array:
    """The sparse matrix with this diagonal."""
    return sparse.csr_array(sparse.diags(values))


def _eliminated(
    matrix: sparse.csr_array, structure: Structure, least_pivots: np.ndarray
) -> tuple[sparse.csr_array, sparse.csr_array, np.ndarray, np.ndarray]:
    """``K H Kᵀ``, then K, the pivots, and what was added to the diagonal to keep those up."""
    slots = structure.slot_of_column.numpy()
    whitening, pivots = diagonal(1.0 * (slots >= 0)), np.ones(len(slots))
    added = np.zeros(len(slots))
    for slot, is_nested in enumerate(structure.is_nested.numpy()):
        is_own, found = slots == slot, matrix.diagonal()
        pivots[is_own] = np.maximum(found, least_pivots)[is_own]
        added[is_own] = (pivots - found)[is_own]
        matrix = matrix + diagonal(added * is_own)
        is_parent = (slots > slot) & is_nested[slots]
        multipliers = diagonal(1.0 * is_parent) @ matrix @ diagonal(is_own / pivots)
        step = diagonal(np.where(is_own, pivots**-0.5, 1.0)) - multipliers
        matrix, whitening = sparse.csr_array(step @ matrix @ step.T), step @ whitening
    return matrix, whitening, pivots, added


class _Lanczos:
    """For each vector, the matrix as a small tridiagonal one in the span of its products."""

    def __init__(self, matrix: sparse.csr_array, vectors: np.ndarray) -> None:
        self._lengths = _lengths(vectors)
        self._basis = [vectors / self._lengths]
        self._diagonal: list[np.ndarray] = []
        self._beside: list[np.ndarray] = []
        self.is_positive = True
        # The pivots of the tridiagonal matrix give the residuals of conjugate gradients.
        residuals, pivots = np.ones_like(self._lengths), np.ones_like(self._lengths)
        beside = np.zeros_like(self._lengths)
        while True:
            product = matrix @ self._basis[-1]
            own = np.einsum("ij,ij->j", product, self._basis[-1])
            product -= own * self._basis[-1]
            if self._beside:
                product -= beside * self._basis[-2]
            self._diagonal.append(own)
            pivots, beside = own - beside**2 / pivots, _lengths(product)
            is_open = residuals > _TOLERANCE
            self.is_positive = not (is_open & (pivots < 0)).any()
            pivots = np.where(pivots > 0, pivots, 1.0)  # a vector of zeros has a pivot of zero
            residuals = np.where(is_open, residuals * beside / pivots, 0.0)
            is_done = (residuals <= _TOLERANCE).all() or len(self._basis) == _MOST_PRODUCTS
            if is_done or not self.is_positive:
                return
            self._beside.append(beside)
            product /= beside
            self._basis.append(product)

    def apply(self, function: Callable[[Tensor], Tensor]) -> np.ndarray:
        """The function of the matrix, times each of the vectors."""
        result = np.zeros_like(self._basis[0])
        for weights, vectors in zip(self._weights(function), self._basis, strict=True):
            result += weights * vectors
        return result

    def sum_of_forms(self, function: Callable[[Tensor], Tensor]) -> float:
        """The sum over the vectors v of ``vᵀ function(matrix) v``."""
        return float(self._weights(function)[0] @ self._lengths)

    def _weights(self, function: Callable[[Tensor], Tensor]) -> np.ndarray:
        """``[basis, vectors]``: the result of :meth:`apply`, in the basis."""
        small = torch.from_numpy(np.stack(self._diagonal, 1)).diag_embed()
        if self._beside:
            small += torch.from_numpy(np.stack(self._beside, 1)).diag_embed(-1)
        values, axes = torch.linalg.eigh(small)  # which reads only the lower triangle
        scaled = function(values.abs().clamp(min=1e-12)) * axes[:, 0]
        return (axes @ scaled[..., None])[..., 0].numpy().T * self._lengths


def _lengths(vectors: np.ndarray) -> np.ndarray:
    """They are never zero, so that one can divide by them."""
    return np.sqrt(np.einsum("ij,ij->j", vectors, vectors)) + 1e-150
