"""The gradient and the sparse curvature of the log density, averaged over frozen draws.

As for a small model, a curvature is the regression of slopes on the draws (Stein's lemma). Here
each term's slopes are regressed on only the few grouped latents that it reads.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from pyro_pac2m.tools.joint.log_joint import Piece
from pyro_pac2m.tools.reports.density import Density
from pyro_pac2m.tools.reports.multilevel.noise import Offsets, odd, shared_effect
from pyro_pac2m.tools.reports.multilevel.precision import diagonal
from pyro_pac2m.tools.reports.multilevel.structure import Structure


def terms_in(density: Density, piece: Piece) -> Tensor:
    """``[draws, terms]`` on the CPU: the piece's parts of the log density."""
    parts = [*piece.prior_terms, density.log_lik(piece)]
    return torch.cat([part.cpu().expand(len(piece.table), -1) for part in parts], 1)


class Terms:
    """The terms of one piece, and their derivatives.

    The gradient of a weighted sum of the terms is linear in the weights. Its derivative in the
    weights therefore holds each term's own slope, at the cost of one more backward pass.

    :param only_priors: Whether to leave the points out.
    :param has_slopes: Whether :meth:`slopes` will be asked for.
    """

    def __init__(
        self, density: Density, piece: Piece, only_priors: bool = False, has_slopes: bool = True
    ) -> None:
        count = len(piece.table)
        parts = [*piece.prior_terms, *([] if only_priors else [density.log_lik(piece)])]
        #: The sum of all the terms at all the draws.
        self.total = sum(
            float(part.detach().sum(1).cpu().double().mean()) * count for part in parts
        )
        self._weights = [
            part.new_ones(()).expand(count, part.shape[1]).requires_grad_(part.requires_grad)
            for part in parts
        ]
        self._moving = [weights for weights in self._weights if weights.requires_grad]
        outputs = [part.expand(count, -1) for part in parts if part.requires_grad]
        self._gradients = torch.zeros_like(piece.table)
        if outputs:
            (self._gradients,) = torch.autograd.grad(
                outputs, piece.table, self._moving, create_graph=has_slopes
            )

    @property
    def gradients(self) -> Tensor:
        """``[draws, columns]``: the gradient of the terms' sum."""
        return self._gradients.detach()

    def slopes(self, direction: Tensor) -> Tensor:
        """``[draws, terms]`` on the CPU: each term's derivative along the direction."""
        found: dict[Tensor, Tensor] = {}
        if self._gradients.requires_grad:
            along = direction.to(self._gradients).expand_as(self._gradients)
            slopes = torch.autograd.grad(
                self._gradients, self._moving, along, retain_graph=True, materialize_grads=True
            )
            found = dict(zip(self._moving, slopes, strict=True))
        parts = [found[w] if w in found else torch.zeros_like(w) for w in self._weights]
        return torch.cat([part.cpu() for part in parts], 1)


class Derivatives(NamedTuple):
    """Those of the negative log density."""

    #: Its mean over the draws, and ``[draws, columns]``: its gradient at each.
    energy: float
    gradients: Tensor
    #: The curvature among the grouped latents.
    grouped: sparse.csr_array
    #: ``[columns, shared latents]``: that of the grouped latents with the shared noise.
    across: Tensor
    #: That within the shared noise.
    shared: Tensor


def derivatives_at(
    density: Density,
    structure: Structure,
    centre: Tensor,
    shared_scale: Tensor,
    offsets: Offsets,
    only_priors: bool = False,
    is_careful: bool = False,
) -> Derivatives:
    """Evaluate the model at the draws around the centre.

    :param shared_scale: The shared part of the scale that the offsets come from.
    :param only_priors: Whether to leave the points out.
    :param is_careful: Whether to take slopes at both signs of each grouped offset. That cancels
        what the shared offsets add to them, which is small only if their scale is about right.
    :raises FloatingPointError: If the density or its gradient is not finite at some draw.
    """
    table, size = offsets.around(centre), len(centre)
    gradients = density.ridge_gradients(table)
    energy = float((gradients * (table - density.start)).sum()) / 2
    reads = structure.reads[:, : structure.num_prior_terms if only_priors else None]
    regression = _regression_weights(offsets.grouped, reads)
    curvatures = table.new_zeros(len(reads), *reads.shape)
    across = table.new_zeros(shared_scale.shape[1], size + 1)
    for start, stop, factor in _stretches(offsets, is_careful):
        for piece in density.joint.pieces(table[start:stop], unit=2, by_element=True):
            if only_priors and piece.batch > 0:
                break
            terms = Terms(density, piece, only_priors, has_slopes=factor != 0)
            energy -= terms.total
            if not math.isfinite(energy):
                raise FloatingPointError("the model's density is not finite")
            gradients[start:stop][piece.draws] -= terms.gradients
            if factor == 0:
                continue
            own = structure.terms_of(piece)
            weights = factor * regression[:, piece.draws.start // 2 : piece.draws.stop // 2, own]
            for slot in range(len(reads)):
                slopes = terms.slopes((structure.slot_of_column == slot).double())
                curvatures[slot, :, own] -= (weights * odd(slopes)).sum(1)
            for total, direction in zip(across, shared_scale.T, strict=True):
                coefficients = (weights * odd(terms.slopes(direction))).sum(1)
                total.index_add_(0, reads[:, own].flatten(), coefficients.flatten(), alpha=-1)
    if not (gradients.sum() + curvatures.sum() + across.sum()).isfinite():
        raise FloatingPointError("the gradient of the model's density is not finite")
    ridge = density.ridge * (structure.slot_of_column >= 0)
    shared = offsets.shared_noise.T @ shared_effect(gradients @ shared_scale) / len(offsets.shared)
    return Derivatives(
        energy=energy / len(table),
        gradients=gradients,
        grouped=_summed_by_column(curvatures, reads, size) + diagonal(ridge.numpy()),
        across=across[:, :size].T + ridge[:, None] * shared_scale,
        shared=(shared + shared.T) / 2,
    )


def _stretches(offsets: Offsets, is_careful: bool) -> list[tuple[int, int, float]]:
    """Where stretches of the draws start and stop, and the factor of each in the regression.

    One pair for each grouped offset gives the slopes. The other draws need only their gradients.
    """
    regressed, half = 2 * len(offsets.grouped), 2 * len(offsets.shared)
    if not is_careful:
        return [(0, regressed, 1.0), (regressed, 2 * half, 0.0)]
    edges = (0, regressed, half, half + regressed, 2 * half)
    stretches = zip(edges, edges[1:], (0.5, 0.0, -0.5, 0.0), strict=False)
    return [(start, stop, factor) for start, stop, factor in stretches if start < stop]


def _regression_weights(offsets: Tensor, reads: Tensor) -> Tensor:
    """``[slots, pairs, terms]``: least squares for each term, on the offsets that it reads.

    Gauss-Jordan elimination on all the terms at once is several times as fast as LAPACK on each. A
    slot that a term does not read has offsets of zero, and gets weights of zero.
    """
    padded = torch.nn.functional.pad(offsets, (0, 1))
    read = torch.stack([padded.index_select(1, columns) for columns in reads])
    squares = torch.stack([(own * read).sum(1) for own in read])
    both = torch.cat([squares, read], 1)
    for slot in range(len(both)):
        pivots = both[slot, slot]
        row = both[slot] / pivots.where(pivots > 0, 1.0)
        for other in (other for other in range(len(both)) if other != slot):
            both[other] -= both[other, slot] * row
        both[slot] = row
    return both[:, len(both) :]


def _summed_by_column(curvatures: Tensor, reads: Tensor, size: int) -> sparse.csr_array:
    """The symmetric sum of the terms' ``[slots, slots, terms]``, at the columns that they read."""
    rows, columns = np.broadcast_arrays(reads.numpy()[:, None], reads.numpy()[None])
    is_read = (rows < size) & (columns < size)
    entries = (curvatures + curvatures.transpose(0, 1)).numpy() / 2
    return sparse.csr_array((entries[is_read], (rows[is_read], columns[is_read])), (size, size))
