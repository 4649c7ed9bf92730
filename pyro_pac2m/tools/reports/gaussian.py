"""The normal distribution that maximises the ELBO, by Newton's method on frozen draws.

The curvature is the regression of the gradients on the draws (Stein's lemma), so a model needs no
second derivative, and a kink does no harm. All tensors here are doubles on the CPU.

The draws are *frozen*: each evaluation uses the same standard normal noise, so the ELBO is an
ordinary function with no randomness. :func:`optimum` is the way in. Lengths are in the *coordinates
of the noise*, whose unit is one standard deviation of the present normal.

A *step* is one flat vector. For n latents, its first n entries move the centre, and the other n²
are a matrix that changes the logarithm of the scale.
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
_MAX_EVALUATIONS = 300
#: L-BFGS keeps this many steps beside the newest, which is the whole of a usual search.
_EARLIER_STEPS_KEPT = 20
#: A step believes no curvature below a floor, since a flat direction would send it far away. The
#: floor starts at the first value, and stays between the other two.
_FIRST_FLOOR, _LOWEST_FLOOR, _HIGHEST_FLOOR = 0.05, 1e-4, 0.4
#: The floor falls by the first factor after a step that gains, and rises by the second after one
#: that fails. It rises faster, since each failure wastes an evaluation.
_FLOOR_FALL, _FLOOR_RISE = 3, 8
#: No step is longer than a radius. A step that gains is trusted to the first multiple of its
#: length, and after one that fails the radius is its length over the second.
_RADIUS_GROWTH, _RADIUS_CUT = 2, 3
#: The search gives up once the tolerance is this many radii, as such steps get it nowhere.
_HOPELESS_RADII = 10
#: Within this distance of the optimum, rounding spoils the value sooner than the gradient. So a
#: step that comes closer is taken even if the value rises by up to so many nats.
_NEAR, _ROUNDED_NATS = 0.3, 0.5
#: L-BFGS remembers steps only while the logarithm of each curvature is smaller than this. Further
#: out, the coordinates change too much from one step to the next.
_STEADY_LOG_CURVATURE = 1.5
#: The linear response is measured only in directions whose variance it raises by this share.
_BENT = 0.1
#: Each such direction takes a search of its own, so only this many of the most bent are measured.
_MAX_BENT = 6
#: The tilt moves the centre by this many deviations: little enough for a linear response, and ten
#: times the tolerance of the search.
_TILT = 0.1
#: An untrained guide may be so wide that some draws are invalid. Its scale is then divided by each
#: of these in turn.
_START_DIVISORS = (1, 10, 100, 1_000, 10_000)
#: At the optimum, the negative ELBO has the curvature two in the logarithm of the scale. A step
#: holds that logarithm times this factor, so that the curvature is one for all its entries.
_LOG_SCALE_FACTOR = math.sqrt(2)


class Gaussian(NamedTuple):
    """The distribution of ``centre + scale @ noise``, for standard normal noise.

    Once it is fitted, the density's curvature is one in the coordinates of the noise.
    """

    #: ``[latents]``: the mean.
    centre: Tensor
    #: ``[latents, entries of the noise]``: a root of the covariance, which need not be triangular.
    scale: Tensor

    def at(self, noise: Tensor) -> Tensor:
        """Return a draw for each row of the noise, as ``[draws, latents]``."""
        return self.centre + noise @ self.scale.T

    def moved(self, step: Tensor) -> "Gaussian":
        """Return the normal after a step, which has the form that :meth:`Search.step` gives."""
        size = len(self.centre)
        of_centre, of_log_scale = step[:size], step[size:].view(size, size)
        growth = matrix_function(torch.exp, of_log_scale / _LOG_SCALE_FACTOR)
        return Gaussian(self.at(of_centre), self.scale @ growth)


def matrix_function(function: Callable[[Tensor], Tensor], matrix: Tensor) -> Tensor:
    """Apply the function to the eigenvalues of the matrix's symmetric part.

    With ``torch.sqrt`` this gives the root of the matrix, and with ``torch.rsqrt`` the
    inverse of that root.
    """
    values, vectors = torch.linalg.eigh((matrix + matrix.T) / 2)
    return (vectors * function(values)) @ vectors.T


def frozen_noise(pairs: int, size: int) -> Tensor:
    """Return ``[2 * pairs, size]`` normal draws, whose second half is the negative of the first.

    Their mean is exactly zero and their covariance exactly the identity, which takes at least
    ``size`` pairs. They are the same in each call, and use none of torch's global random numbers.
    """
    if pairs < size:
        raise ValueError(f"Noise for {size} latents needs at least {size} pairs, not {pairs}.")
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(pairs, size, generator=generator, dtype=torch.double, device="cpu")
    noise = noise @ matrix_function(torch.rsqrt, noise.T @ noise / pairs)
    return torch.cat([noise, -noise])


class Search(NamedTuple):
    """Where a search stands. The derivatives are in the coordinates of the noise."""

    gaussian: Gaussian
    #: The negative ELBO, up to a constant.
    value: float
    #: ``[draws, latents]``: the gradient of the negative log density at each draw.
    gradients: Tensor
    #: The eigenvalues of the curvature from the lowest up, and its eigenvectors as columns.
    curvatures: Tensor
    axes: Tensor

    def step(self, floor: float = _LOWEST_FLOOR) -> Tensor:
        """Return Newton's step for the centre and for the scale, each as if the other stood still.

        Its length is the distance to the optimum, as far as this position can tell.

        :param floor: A curvature that is lower counts as this.
        """
        values, axes = self.curvatures, self.axes
        gradient_along_axes = self.gradients.mean(0) @ axes
        # The absolute value sends the step downhill where the curvature is negative too.
        of_centre = axes @ (gradient_along_axes / values.abs().clamp(min=floor))
        log_curvature = (axes * values.clamp(min=floor).log()) @ axes.T
        # The scale must shrink by the curvature's root. Half its log, times the factor, is this.
        of_scale = log_curvature / _LOG_SCALE_FACTOR
        return -torch.cat([of_centre, of_scale.flatten()])


def optimum(energy: Energy, start: Gaussian, noise: Tensor, tolerance: float = 0.01) -> Search:
    """Search for the normal that maximises the ELBO, and return where the search has ended.

    It also ends, with no error, if no step gains or the evaluations run out. The length of the
    result's :meth:`Search.step` tells the caller whether it has arrived.

    :param energy: The negative log density, with its gradients.
    :param start: The first guess.
    :param noise: Draws in the form of :func:`frozen_noise`.
    :param tolerance: The search has arrived when a step is shorter than this many deviations.
    :raises FloatingPointError: If the density is not finite even very near the start's centre.
    """
    here = _first_measured(energy, start, noise)
    memory: Memory = []
    floor, radius = _FIRST_FLOOR, math.inf
    for _ in range(_MAX_EVALUATIONS):
        newton_step = here.step(floor)
        distance = float(newton_step.norm())
        step = corrected(newton_step, memory)
        has_arrived = max(float(step.norm()), distance) < tolerance
        if has_arrived or radius < tolerance / _HOPELESS_RADII:
            break
        step = step * min(1.0, radius / float(step.norm()))
        length = float(step.norm())
        there = _measured(energy, here.gaussian.moved(step), noise)
        lowest_curvature = float(here.curvatures[0])
        if there is not None and _is_better(there, here, distance):
            # Newton's step stands in for the negative gradient, and L-BFGS learns what it lacks.
            change = newton_step - there.step(floor)
            is_steady = here.curvatures.log().abs().max() < _STEADY_LOG_CURVATURE
            is_kept = is_steady and step @ change > 0
            memory = [*memory[-_EARLIER_STEPS_KEPT:], (step, change)] if is_kept else []
            here = there
            floor = max(floor / _FLOOR_FALL, _LOWEST_FLOOR)
            radius = max(radius, _RADIUS_GROWTH * length)
        # The step has failed. Blame a flat direction first, then the memory, and then its length.
        elif max(floor, lowest_curvature) < _HIGHEST_FLOOR and not memory:
            floor = min(_HIGHEST_FLOOR, _FLOOR_RISE * max(floor, lowest_curvature))
        elif memory and length < distance:
            memory = []
        else:
            radius = length / _RADIUS_CUT
    return here


def _is_better(there: Search, here: Search, distance: float) -> bool:
    """Say whether to move there from here, which is ``distance`` away from the optimum."""
    is_near_and_closer = float(there.step().norm()) < distance < _NEAR
    allowed_rise = _ROUNDED_NATS if is_near_and_closer else 0.0
    return there.value < here.value + allowed_rise


def linear_response(energy: Energy, found: Search, noise: Tensor) -> Tensor:
    """Measure how far the centre follows when a linear term, a *tilt*, is added to the log density.

    That is the covariance without the bias of a normal's shape (Giordano, Broderick and Jordan
    2018). It exceeds one where the scale follows the centre, as that of group effects follows their
    deviation. Those *bent* directions show in the part of the gradients that is even in the noise.

    :param found: What :func:`optimum` has returned for this energy and this noise.
    :return: ``[latents, latents]``, in the coordinates of the noise. For a normal density it is
        the identity.
    """
    gaussian = found.gaussian
    at_noise, at_opposite_noise = found.gradients.chunk(2)
    even = (at_noise + at_opposite_noise) / 2
    bends, directions = torch.linalg.eigh(even.T @ even / len(even))
    directions = directions[:, bends > _BENT][:, -_MAX_BENT:]

    # For each direction, how much further the centre moves than the normal alone would say.
    excess = torch.zeros_like(directions)
    for number, direction in enumerate(directions.T):
        tilt = _TILT * torch.linalg.solve(gaussian.scale.T, direction)
        shift = optimum(_tilted(energy, tilt), gaussian, noise).gaussian.centre - gaussian.centre
        excess[:, number] = torch.linalg.solve(gaussian.scale, shift) / _TILT - direction

    # Nyström's extension makes a whole symmetric matrix of these few columns.
    inverse = matrix_function(_reciprocal_where_bent, directions.T @ excess)
    identity = torch.diag(torch.ones_like(bends))
    return identity + excess @ inverse @ excess.T


def _tilted(energy: Energy, tilt: Tensor) -> Energy:
    """Return the energy of the density times ``exp(latents @ tilt)``."""

    def tilted_energy(draws: Tensor) -> tuple[float, Tensor]:
        value, gradients = energy(draws)
        return value - float(draws.mean(0) @ tilt), gradients - tilt

    return tilted_energy


def _reciprocal_where_bent(values: Tensor) -> Tensor:
    """Return one over each value, or zero where it is too small to count."""
    return (values > _BENT) / values.clamp(min=_BENT)


def corrected(
    vector: Tensor, memory: Memory, solve: Callable[[Tensor], Tensor] = torch.clone
) -> Tensor:
    """Return the inverse curvature times the vector, by the two loops of L-BFGS.

    :param memory: The steps that have shown the curvature, with the oldest first.
    :param solve: The guess at that product, which the memory corrects. By default the curvature is
        guessed to be the identity.
    """
    shares = []
    for move, change in reversed(memory):
        shares.append(move @ vector / (move @ change))
        vector = vector - shares[-1] * change
    result = solve(vector)
    for (move, change), share in zip(memory, reversed(shares), strict=True):
        result = result + move * (share - change @ result / (move @ change))
    return result


def _first_measured(energy: Energy, start: Gaussian, noise: Tensor) -> Search:
    """Measure the start, with its scale shrunk until the model is valid at all the draws."""
    for divisor in _START_DIVISORS:
        here = _measured(energy, Gaussian(start.centre, start.scale / divisor), noise)
        if here is not None:
            return here
    raise FloatingPointError(NOT_FINITE)


def _measured(energy: Energy, gaussian: Gaussian, noise: Tensor) -> Search | None:
    """Measure the ELBO and its derivatives. Return None if they are not finite at some draw."""
    mean_energy, gradients = energy(gaussian.at(noise))
    entropy = float(gaussian.scale.slogdet().logabsdet)  # up to a constant
    value = mean_energy - entropy
    gradients = gradients @ gaussian.scale  # in the coordinates of the noise
    if not (math.isfinite(value) and gradients.isfinite().all()):
        return None
    curvature = noise.T @ gradients / len(noise)
    eigenvalues, axes = torch.linalg.eigh((curvature + curvature.T) / 2)
    return Search(gaussian, value, gradients, eigenvalues, axes)
