"""The normal distribution that maximises the ELBO, by Newton's method on frozen draws.

The curvature is the regression of the gradients on the draws (Stein's lemma), so a model needs no
second derivative, and a kink does no harm. All tensors here are doubles on the CPU.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

#: From ``[draws, latents]`` to the draws' mean negative log density, and the gradient at each.
Energy = Callable[[Tensor], tuple[float, Tensor]]

#: L-BFGS's steps, each with the change that it made in the gradient.
Memory = list[tuple[Tensor, Tensor]]

NOT_FINITE = (
    "The model's density is not finite near the guide. Check that these are the data that "
    "trained the guide, and that its fit has finished."
)
#: A search takes about ten evaluations from a trained guide, and a hundred from a poor start.
_MAX_EVALUATIONS, _MEMORY = 300, 20
#: A step believes no curvature below a floor, which falls as steps gain and rises as they fail.
_FIRST_FLOOR, _LOWEST_FLOOR, _HIGHEST_FLOOR = 0.05, 1e-4, 0.4
#: Within this distance of the optimum, rounding spoils the value sooner than the gradient. So a
#: step that comes closer is taken even if the value rises by up to so many nats.
_NEAR, _ROUNDED_NATS = 0.3, 0.5
#: L-BFGS remembers steps only while the logarithm of each curvature is smaller than this. Further
#: out, the coordinates change too much from one step to the next.
_STEADY_LOG_CURVATURE = 1.5
#: The linear response is measured in the few directions whose variance it raises by a tenth or
#: more. Each takes a search, under a tilt that moves the centre by a tenth of a deviation.
_BENT, _MAX_BENT, _TILT = 0.1, 6, 0.1


class Gaussian(NamedTuple):
    """The distribution of ``centre + scale @ noise``, for standard normal noise.

    Once it is fitted, the density's curvature is one in the coordinates of the noise.
    """

    centre: Tensor
    scale: Tensor

    def at(self, noise: Tensor) -> Tensor:
        """A draw for each row of the noise."""
        return self.centre + noise @ self.scale.T

    def moved(self, step: Tensor) -> "Gaussian":
        """After a step in the centre and in the log of the scale, whose curvatures are then one."""
        size = len(self.centre)
        growth = matrix_function(torch.exp, step[size:].view(size, size) / math.sqrt(2))
        return Gaussian(self.at(step[:size]), self.scale @ growth)


def matrix_function(function: Callable[[Tensor], Tensor], matrix: Tensor) -> Tensor:
    """Applies the function to the eigenvalues of the matrix's symmetric part."""
    values, vectors = torch.linalg.eigh((matrix + matrix.T) / 2)
    return vectors * function(values) @ vectors.T


def frozen_noise(pairs: int, size: int) -> Tensor:
    """Normal draws and then their negatives, with a covariance of exactly one."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(pairs, size, generator=generator, dtype=torch.double, device="cpu")
    noise = noise @ matrix_function(torch.rsqrt, noise.T @ noise / pairs)
    return torch.cat([noise, -noise])


class Search(NamedTuple):
    """Where a search stands. The derivatives are in the coordinates of the noise."""

    gaussian: Gaussian
    #: The negative ELBO, and each draw's gradient.
    value: float
    gradients: Tensor
    #: The eigenvalues and eigenvectors of the curvature.
    curvatures: Tensor
    axes: Tensor

    def step(self, floor: float = _LOWEST_FLOOR) -> Tensor:
        """Newton's, for the centre and for the log of the scale, each as if the other stood."""
        values, axes = self.curvatures, self.axes
        of_centre = axes @ (self.gradients.mean(0) @ axes / values.abs().clamp(min=floor))
        of_scale = axes * values.clamp(min=floor).log() @ axes.T / math.sqrt(2)
        return -torch.cat([of_centre, of_scale.flatten()])


def optimum(energy: Energy, start: Gaussian, noise: Tensor, tolerance: float = 0.01) -> Search:
    """Search until a step is shorter than ``tolerance`` deviations, or none gains."""
    here = _first_measured(energy, start, noise)
    memory: Memory = []
    floor, radius = _FIRST_FLOOR, math.inf
    for _ in range(_MAX_EVALUATIONS):
        plain = here.step(floor)
        step, distance = corrected(plain, memory), float(plain.norm())
        if max(float(step.norm()), distance) < tolerance or radius < tolerance / 10:
            break
        step = step * min(1.0, radius / float(step.norm()))
        there, length = _measured(energy, here.gaussian.moved(step), noise), float(step.norm())
        is_closer = there is not None and there.step().norm() < distance < _NEAR
        if there and there.value < here.value + _ROUNDED_NATS * is_closer:
            change = plain - there.step(floor)
            is_steady = here.curvatures.log().abs().max() < _STEADY_LOG_CURVATURE
            is_kept = is_steady and step @ change > 0
            memory = [*memory[-_MEMORY:], (step, change)] if is_kept else []
            here, floor, radius = there, max(floor / 3, _LOWEST_FLOOR), max(radius, 2 * length)
        # The step has failed. Blame a flat direction first, then the memory, and then its length.
        elif here.curvatures[0] < _HIGHEST_FLOOR > floor and not memory:
            floor = min(_HIGHEST_FLOOR, 8 * max(floor, float(here.curvatures[0])))
        elif memory and length < distance:
            memory = []
        else:
            radius = length / 3
    return here


def linear_response(energy: Energy, found: Search, noise: Tensor) -> Tensor:
    """How the centre follows a tilt of the density, which is the covariance without the bias of a
    normal's shape (Giordano, Broderick and Jordan 2018). In the coordinates of the noise.

    It exceeds one where the scale follows the centre, as that of group effects follows their
    deviation. Those directions show in the part of the gradients that is even in the noise.
    """
    gaussian, even = found.gaussian, torch.stack(found.gradients.chunk(2)).mean(0)
    sizes, directions = torch.linalg.eigh(even.T @ even / len(even))
    directions = directions[:, sizes > _BENT][:, -_MAX_BENT:]
    excess = torch.zeros_like(directions)
    for column, direction in zip(excess.T, directions.T, strict=True):
        tilt = _TILT * torch.linalg.solve(gaussian.scale.T, direction)

        def tilted(draws: Tensor, tilt: Tensor = tilt) -> tuple[float, Tensor]:
            value, gradients = energy(draws)
            return value - float(draws.mean(0) @ tilt), gradients - tilt

        shift = optimum(tilted, gaussian, noise).gaussian.centre - gaussian.centre
        column += torch.linalg.solve(gaussian.scale, shift) / _TILT - direction
    inverse = matrix_function(lambda v: (v > _BENT) / v.clamp(min=_BENT), directions.T @ excess)
    return torch.diag(torch.ones_like(sizes)) + excess @ inverse @ excess.T  # Nyström's extension


def corrected(
    vector: Tensor, memory: Memory, solve: Callable[[Tensor], Tensor] = torch.clone
) -> Tensor:
    """The inverse curvature times the vector, by the recursion of L-BFGS.

    :param solve: The guess at that product, which the memory corrects.
    """
    if not memory:
        return solve(vector)
    move, change = memory[-1]
    share = move @ vector / (move @ change)
    result = corrected(vector - share * change, memory[:-1], solve)
    return result + move * (share - change @ result / (move @ change))


def _first_measured(energy: Energy, start: Gaussian, noise: Tensor) -> Search:
    """At the start, with its scale shrunk until the model is valid at all the draws."""
    for power in range(5):
        if here := _measured(energy, Gaussian(start.centre, start.scale / 10**power), noise):
            return here
    raise FloatingPointError(NOT_FINITE)


def _measured(energy: Energy, gaussian: Gaussian, noise: Tensor) -> Search | None:
    """None if the density is not finite at some draw."""
    value, gradients = energy(gaussian.at(noise))
    value, gradients = value - float(gaussian.scale.slogdet()[1]), gradients @ gaussian.scale
    if not (math.isfinite(value) and gradients.isfinite().all()):
        return None
    curvature = noise.T @ gradients / len(noise)
    return Search(gaussian, value, gradients, *torch.linalg.eigh((curvature + curvature.T) / 2))
