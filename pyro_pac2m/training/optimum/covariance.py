"""Fits the covariance of ``AutoMultivariateNormal`` and ``AutoLowRankMultivariateNormal``.

With strongly correlated latents, their own parameters lie along a narrow and bent valley. But the
best normal's precision is the mean Hessian, which gives a start, and the valley is straight in
coordinates that are relative to the present covariance.
"""

import math

import torch
from torch import Tensor

from pyro_pac2m.training.coordinates import Coordinates
from pyro_pac2m.training.curvature import Basis
from pyro_pac2m.training.guide_parameters import GuideParameters
from pyro_pac2m.training.lbfgs import minimise
from pyro_pac2m.training.optimum.descent import MOST_ROUNDS, NEGLIGIBLE_GAIN, Position
from pyro_pac2m.training.optimum.frozen import FrozenElbo

#: A column of a low-rank factor starts no smaller than this. At zero it would have no gradient.
_LEAST_FACTOR = 0.1


def from_curvature(space: Coordinates, position: Position, guide: GuideParameters) -> Tensor:
    """The point with the covariances that the basis's matrix implies, where it covers them."""
    point, matrix = position.point.clone(), position.basis.matrix
    values = space.split(point)
    places = space.split(torch.arange(len(point), device=point.device))
    root_of_precision = matrix.inverse()
    for factor, scale in (guide.cholesky_factors | guide.low_rank_factors).items():
        own = places[guide.scales[scale]]
        if own.max() >= len(matrix):
            continue
        # The singular values of a root lose half as many digits as the precision's eigenvalues.
        root = root_of_precision[:, own]
        conditional = root.norm(dim=0).reciprocal()
        _, sizes, axes = torch.linalg.svd(root * conditional, full_matrices=False)
        if factor in guide.cholesky_factors:
            upper = torch.linalg.qr(axes / sizes[:, None] * conditional).R
            _write_cholesky(values[scale], values[factor], upper.T * upper.diag().sign())
        else:
            rank = min(factor.shape)
            excess = (sizes[-rank:] ** -2 - 1).clamp(min=_LEAST_FACTOR**2)
            values[scale].copy_(conditional.log())
            values[factor][:, :rank] = axes[-rank:].T * excess.sqrt()
    return point


def descend_whitened(elbo: FrozenElbo, start: Position, guide: GuideParameters) -> Position:
    """Rounds of L-BFGS on a full covariance, each relative to the one at which it begins."""
    point = start.point
    for _ in range(MOST_ROUNDS):
        before, relative = elbo.value(point), _Relative(elbo, start._replace(point=point), guide)
        origin = torch.zeros_like(point)
        found = minimise(relative, origin, Basis.of(torch.ones_like(point)), relative.is_log)
        point = relative.point(found)
        if before - elbo.value(point) < NEGLIGIBLE_GAIN:
            return Position(point, start.basis, has_settled=True)
    return Position(point, start.basis)


class _Relative:
    """The ELBO as a function of moves from one position, in which it curves by about one.

    With L that position's Cholesky factor, the location moves by ``L a``, and the factor becomes
    ``L B``, where B is triangular. All other coordinates move by the position's basis.
    """

    def __init__(self, elbo: FrozenElbo, position: Position, guide: GuideParameters) -> None:
        self._elbo, self._space, self._origin = elbo, elbo.space, position.point
        self._normals = [(guide.scales[s], s, f) for f, s in guide.cholesky_factors.items()]
        is_own = self._space.mask({param for normal in self._normals for param in normal})
        self._others = position.basis.restricted(~is_own)
        self.is_log = self._space.mask(set(guide.cholesky_factors.values()))

    def point(self, moves: Tensor) -> Tensor:
        """Where these moves lead. It can be differentiated."""
        origin, own = self._space.split(self._origin), self._space.split(moves)
        values = self._space.split(self._origin + self._others.move(moves))
        for location, scale, factor in self._normals:
            lower = _cholesky(origin[scale], origin[factor])
            change = own[factor].tril(-1) + (own[scale] / math.sqrt(2)).exp().diag()
            moved = lower @ change
            values[location] = origin[location] + lower @ own[location]
            values[scale] = moved.diagonal().log()
            values[factor] = (moved / moved.diagonal()[:, None]).tril(-1)
        return torch.cat([value.flatten() for value in values.values()])

    def __call__(self, moves: Tensor) -> tuple[float, Tensor] | None:
        moves = moves.detach().requires_grad_()
        point = self.point(moves)
        if (found := self._elbo(point.detach())) is None:
            return None
        return found[0], torch.autograd.grad(point, moves, found[1])[0]


def _cholesky(log_scale: Tensor, factor: Tensor) -> Tensor:
    """The guide keeps the diagonal in its scale, and the rest of each row relative to that."""
    return log_scale.exp()[:, None] * (factor.tril(-1) + torch.ones_like(log_scale).diag())


def _write_cholesky(log_scale: Tensor, factor: Tensor, lower: Tensor) -> None:
    log_scale.copy_(lower.diagonal().log())
    factor.copy_((lower / lower.diagonal()[:, None]).tril(-1))
