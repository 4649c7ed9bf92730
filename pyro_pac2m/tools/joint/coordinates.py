"""Bijections from unconstrained numbers onto the support of a latent.

Torch's ``biject_to`` serves most supports. This file adds covariance matrices, and a map for bounds
that move with other latents.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints
from torch.distributions.transforms import IndependentTransform
from torch.nn.functional import logsigmoid, softplus


def bijection_onto(support: Any, margin: Tensor | None = None) -> Transform:
    """The map from unconstrained numbers onto the support.

    :param margin: For a support with bounds, the margin of :class:`SoftBounds`, which then takes
        the place of torch's map.
    :raises NotImplementedError: If there is none, as for a discrete support.
    """
    if isinstance(support, constraints.independent):
        inner = bijection_onto(support.base_constraint, margin)
        return IndependentTransform(inner, support.reinterpreted_batch_ndims)
    if margin is not None:
        return SoftBounds(*bounds_of(support), margin)
    if isinstance(support, type(constraints.lower_cholesky)):
        return LowerTriangle(is_squared=False)
    matrices = type(constraints.positive_definite), type(constraints.positive_semidefinite)
    if isinstance(support, matrices):
        return LowerTriangle(is_squared=True)
    return biject_to(support)


def bounds_of(support: Any) -> tuple[Any, Any]:
    """The lower and the upper bound of each element. One that it does not declare is None."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)


class LowerTriangle(Transform):
    """From a vector to a lower triangular matrix L with a positive diagonal, or on to ``L Lᵀ``.

    The vector holds the triangle row by row, with the logarithms of the diagonal.
    """

    domain = constraints.real_vector
    bijective = True

    def __init__(self, is_squared: bool) -> None:
        super().__init__()
        self._is_squared = is_squared
        self.codomain = constraints.positive_definite if is_squared else constraints.lower_cholesky

    def _call(self, x: Tensor) -> Tensor:
        entries = x[..., _triangle_positions(x)]
        root = entries.tril(-1) + entries.diagonal(0, -2, -1).exp().diag_embed()
        return root @ root.mT if self._is_squared else root

    def _inverse(self, y: Tensor) -> Tensor:
        root = torch.linalg.cholesky(y) if self._is_squared else y
        entries = root.tril(-1) + root.diagonal(0, -2, -1).log().diag_embed()
        rows, columns = torch.tril_indices(*y.shape[-2:], device=y.device)
        return entries[..., rows, columns]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        logs, size = x[..., _triangle_positions(x).diagonal()], y.shape[-1]
        if not self._is_squared:
            return logs.sum(-1)
        # Squaring has the determinant 2ⁿ Π L[i, i]ⁿ⁻ⁱ, and the exponential adds one to each power.
        powers = torch.arange(size + 1, 1, -1, device=x.device)
        return (logs * powers).sum(-1) + size * math.log(2)


def _triangle_positions(vector: Tensor) -> Tensor:
    """For each entry of the matrix, its position in the vector. Those above the diagonal repeat."""
    steps = torch.arange(math.isqrt(2 * vector.shape[-1]), device=vector.device)
    return (steps * (steps + 1) // 2)[:, None] + torch.minimum(steps, steps[:, None])


class SoftBounds(Transform):
    """The identity inside the bounds, except within about ``margin`` of them, where it bends.

    Torch's coordinate for a bounded value is its position relative to the bounds. If a bound is an
    uncertain latent and the data pin the value down, the posterior is then a thin curved ridge,
    which no normal distribution fits. Here the value is its own coordinate, so the ridge is
    straight.

    :param lower: None if there is no such bound, and likewise ``upper``.
    """

    domain = constraints.real
    codomain = constraints.real
    bijective = True

    def __init__(self, lower: Any, upper: Any, margin: Tensor) -> None:
        super().__init__()
        self._lower, self._upper, self._margin = lower, upper, margin

    def _call(self, x: Tensor) -> Tensor:
        lower, upper, margin = self._lower, self._upper, self._margin
        # Each form is exact near its own bound, where the other would round to beyond it.
        if upper is None:
            return lower + margin * softplus((x - lower) / margin)
        if lower is None:
            return upper - margin * softplus((upper - x) / margin)
        above = softplus((x - lower) / margin) - softplus((x - upper) / margin)
        below = softplus((upper - x) / margin) - softplus((lower - x) / margin)
        return torch.where(above < below, lower + margin * above, upper - margin * below)

    def _inverse(self, y: Tensor) -> Tensor:
        x = y
        if self._lower is not None:
            x = x + self._margin * _log_one_minus_exp((self._lower - y) / self._margin)
        if self._upper is not None:
            x = x - self._margin * _log_one_minus_exp((y - self._upper) / self._margin)
        return x

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        lower, upper, margin = self._lower, self._upper, self._margin
        logs = torch.zeros_like(x)
        if lower is not None:
            logs = logs + logsigmoid((x - lower) / margin)
        if upper is not None:
            logs = logs + logsigmoid((upper - x) / margin)
        if lower is not None and upper is not None:
            logs = logs + _log_one_minus_exp((lower - upper) / margin)
        return logs


def _log_one_minus_exp(x: Tensor) -> Tensor:
    """It stays finite for a value that has been rounded onto its bound."""
    return (-x.expm1()).clamp(min=torch.finfo(x.dtype).eps).log()
