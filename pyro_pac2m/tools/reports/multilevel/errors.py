"""Fits a multilevel model, and finds the standard errors of its shared latents.

A grouping with many groups is treated as clusters. Its effects are integrated out, and the terms of
one group, the prior's among them, count as one observation. The sandwich of that marginal model
holds whatever is wrong inside a group, such as overdispersion or a slope that varies.

The *terms* of the log density are the elements of the priors, followed by the data points. A
*table* has a row for each draw, and a column for each element of the latents. A term's *score* is
its gradient. ``reports/sandwich.py`` explains the *meat* and the *self-fit*, and this package's
``__init__.py`` the shared and the grouped latents.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_pac2m.points.tape import NONE
from pyro_pac2m.tools.reports.clusters import clusterings_of, meat, summed
from pyro_pac2m.tools.reports.density import Density
from pyro_pac2m.tools.reports.gaussian import Gaussian, Memory, matrix_function
from pyro_pac2m.tools.reports.multilevel.bias import gradient_bias
from pyro_pac2m.tools.reports.multilevel.derivatives import Terms
from pyro_pac2m.tools.reports.multilevel.noise import even, odd, shared_effect
from pyro_pac2m.tools.reports.multilevel.response import (
    ACCURACY,
    STEP,
    Curvatures,
    curvatures_at,
)
from pyro_pac2m.tools.reports.multilevel.search import TOLERANCE, start_of, steps_to_optimum
from pyro_pac2m.tools.reports.multilevel.settling import NeedsCare, Position, Round, Settler
from pyro_pac2m.tools.reports.multilevel.structure import (
    Grouping,
    Structure,
    is_nested,
    num_with_data,
    spread,
)
from pyro_pac2m.tools.reports.sandwich import Parts, Sandwich, sandwich_of, warn_unless_settled

#: A grouping counts as clusters if so many of its groups have data. With fewer, the sandwich's
#: error of their deviation would have more than 15% of noise, so their prior is trusted, as in a
#: small model.
_LEAST_CLUSTERS = 200
#: A search can stop early in a flat direction that it has not tried. So it is taken up again if the
#: measured curvature puts the optimum further away than this many standard errors, which is too
#: little to show in an interval.
_CLOSE_ENOUGH = 0.1
#: Each search ends with a costly measurement of the curvature, so there are no more than this many.
_MOST_SEARCHES = 4
#: The terms' slopes are taken for about this many numbers at a time, which keeps them below 100 MB.
_MOST_SLOPES = 10_000_000


class Multilevel(NamedTuple):
    """The normal distribution that has been fitted to a multilevel model."""

    #: The model's log density on the data, and which latents each of its terms reads.
    density: Density
    structure: Structure
    #: The normal over all the latents, with the derivatives that were measured at its draws.
    position: Position
    #: The covariance of the shared latents. Its normal has a row for every latent, since the
    #: grouped latents follow when the shared ones move.
    sandwich: Sandwich


def multilevel_fit(density: Density, structure: Structure, ways: list[Tensor]) -> Multilevel:
    """Fit the normal that maximises the ELBO, and estimate the covariance of its shared latents.

    It warns if the search does not settle.

    :param density: The model's log density on the data. The search starts at its guide.
    :param structure: Which latents each term of that density reads.
    :param ways: For each column of the user's ``groups``, the number of each point's cluster.
    """
    clustered = [
        grouping
        for grouping in structure.groupings
        if num_with_data(grouping, structure, density.weights) >= _LEAST_CLUSTERS
    ]
    # The first mask is over the latents' columns, and the second over the terms. The points count
    # as data, and so do the priors of the clustered groups.
    is_clustered = torch.zeros_like(density.start, dtype=torch.bool)
    is_data = torch.ones_like(structure.reads[0], dtype=torch.bool)
    is_data[: structure.num_prior_terms] = False
    for grouping in clustered:
        is_clustered[grouping.columns] = True
        is_data |= grouping.group_of_term != NONE
    here, curvatures = _Search(density, structure, is_clustered).run()
    position = here.position

    clusters = _Clusters(structure, clustered, ways, density.weights)
    scores, self_fit, prior = _derivatives(density, structure, position, is_data, clusters)
    # The curvatures are for the next round's noise, which differs a little from that of the draws.
    to_next = torch.linalg.solve(position.scale.shared[structure.shared], here.shared_root)
    # The sandwich wants coordinates in which the marginal model's curvature is one.
    whitening = matrix_function(torch.rsqrt, curvatures.marginal)
    basis = to_next @ whitening
    parts = Parts(
        scores=scores @ basis,
        self_fit=basis.T @ self_fit @ basis,
        prior=basis.T @ prior @ basis,
        response=torch.linalg.inv(whitening @ curvatures.settled @ whitening),
    )
    gaussian = Gaussian(position.centre, position.scale.shared @ basis)
    sandwich = sandwich_of(gaussian, parts, clusters.clusterings, clusters.weights)
    return Multilevel(density, structure, position, sandwich)


class _Search:
    """Finds the optimum and the curvatures there: quickly if it can, and otherwise with care."""

    def __init__(self, density: Density, structure: Structure, is_clustered: Tensor) -> None:
        self._density, self._structure, self._is_clustered = density, structure, is_clustered
        #: The best centre so far, from which a careful search takes over.
        self._centre = density.start

    def run(self) -> tuple[Round, Curvatures]:
        """Return the optimum and its curvatures, with a warning if no search settles."""
        with suppress(NeedsCare):  # the careful settler takes over, and never raises this
            return self._run_with(Settler(self._density, self._structure))
        return self._run_with(Settler(self._density, self._structure, is_careful=True))

    def _run_with(self, settler: Settler) -> tuple[Round, Curvatures]:
        """Search and measure the curvature in turn, until the optimum is close.

        :raises NeedsCare: If it stays far, and the settler is not a careful one.
        """
        here = start_of(settler, self._centre, self._density.start_scale)
        memory: Memory = []
        for _ in range(_MOST_SEARCHES):
            # The steps begin with the start itself, so there is always a last one.
            for reached in steps_to_optimum(settler, here, memory):
                self._centre = reached.position.centre
            # The doubt is how much more settling could still change the shared gradient.
            here, doubt = settler.settled(reached.position, ACCURACY * STEP)
            curvatures = curvatures_at(settler, here, doubt, self._is_clustered)
            distance = _distance_to_optimum(here, curvatures)
            if distance < _CLOSE_ENOUGH:
                break
            memory = _as_memory(here, curvatures)
        # Python's own max would drop a NaN, which must count as far.
        remaining = float(np.maximum(distance, doubt))
        if not settler.is_careful and not remaining <= _CLOSE_ENOUGH:
            raise NeedsCare
        warn_unless_settled(remaining)
        return _without_bias(settler, here, curvatures), curvatures


def _distance_to_optimum(here: Round, curvatures: Curvatures) -> float:
    """Return the length of Newton's step for the shared latents, in standard errors."""
    eigenvalues, axes = torch.linalg.eigh(curvatures.settled)
    gradient_along_axes = here.shared_gradient @ here.shared_root @ axes
    return float((gradient_along_axes / eigenvalues.sqrt()).norm())


def _as_memory(here: Round, curvatures: Curvatures) -> Memory:
    """Hand the measured curvature to L-BFGS, as if it had taken a step along each axis.

    The flattest axis comes last, because L-BFGS forgets its oldest steps first.
    """
    eigenvalues, axes = torch.linalg.eigh(curvatures.settled)
    steps = here.shared_root @ axes
    gradient_changes = torch.linalg.solve(here.shared_root.T, axes * eigenvalues)
    flattest_first = list(zip(steps.T, gradient_changes.T, strict=True))
    return flattest_first[::-1]


def _without_bias(settler: Settler, here: Round, curvatures: Curvatures) -> Round:
    """Move from the ELBO's optimum towards that of the exact marginal density, and settle there.

    It stays if the bias of the ELBO's gradient is unknown or tiny, or if the model is invalid after
    the step. The curvatures still hold afterwards, since they are relative to the normal's own.
    """
    if (bias := gradient_bias(settler, here)) is None:
        return here
    step = -torch.linalg.solve(curvatures.settled, bias)
    squared_length = -step @ bias
    if squared_length < TOLERANCE**2:  # as in a linear model
        return here
    centre, scale = settler.next_distribution(here)
    moved = settler.measured(centre + scale.shared @ step, scale)
    if moved is None:
        return here
    settled, _ = settler.settled(moved, ACCURACY * STEP)
    return settled


class _Clusters:
    """The clusters of the terms: the clustered groupings, and the user's ways of clustering.

    A way whose clusters lie within those of another adds nothing, and is left out.

    :param clustered: The groupings that have enough groups to count as clusters.
    :param ways: For each of the user's ways, the number of each point's cluster.
    :param weights: The weight of each point.
    """

    def __init__(
        self, structure: Structure, clustered: list[Grouping], ways: list[Tensor], weights: Tensor
    ) -> None:
        # The priors come before the points, and the user has given them no cluster.
        padding = (structure.num_prior_terms, 0)
        labelled = [torch.nn.functional.pad(codes, padding, value=NONE) for codes in ways]
        #: For each way that is kept, the number of each term's cluster.
        self._ways: list[Tensor] = []
        for labels in [*labelled, *(grouping.group_of_term for grouping in clustered)]:
            codes = spread(labels, clustered)
            if not any(is_nested(codes, other) for other in self._ways):
                self._ways = [other for other in self._ways if not is_nested(other, codes)]
                self._ways.append(codes)
        #: For each term, the weight of its point, or zero for a prior.
        self.weights = torch.nn.functional.pad(weights, padding)
        self.clusterings = clusterings_of(self._ways, len(self.weights))

    def on_points(self, values: Tensor) -> Tensor:
        """Share out each prior's row of the ``[terms, latents]`` values among its cluster's points.

        A group's prior and its points have scores whose means cancel. If they stayed apart, a
        crossed grouping would take the points' mean for a correlation.
        """
        if len(self._ways) < 2:  # nothing is crossed, and the sum of a cluster would not change
            return values
        is_point = self.weights > 0
        for codes in self._ways:
            num_clusters = int(codes.max()) + 1
            points_in_own_cluster = summed(is_point.double(), codes, num_clusters)[codes]
            gives = ~is_point & (points_in_own_cluster > 0)
            given = values * gives[:, None]
            shares = is_point / points_in_own_cluster.clamp(min=1)
            received = shares[:, None] * summed(given, codes, num_clusters)[codes]
            values = values - given + received
        return values


def _derivatives(
    density: Density,
    structure: Structure,
    position: Position,
    is_data: Tensor,
    clusters: _Clusters,
) -> tuple[Tensor, Tensor, Tensor]:
    """Measure the parts of the sandwich, in the coordinates of the shared latents' noise.

    The draws come in opposite pairs. The mean of a term's slope within a pair (its *even* part)
    estimates its score, and half the difference (its *odd* part) shows its curvature.

    :param is_data: For each term, whether it counts among the observations, and not as prior.
    :return: The scores as ``[terms, shared latents]``, and then the self-fit and the prior's
        curvature, each as ``[shared latents, shared latents]``.
    """
    directions = position.scale.shared
    num_terms, num_shared = len(is_data), directions.shape[1]
    scores = directions.new_zeros(num_terms, num_shared)
    self_fit = directions.new_zeros(num_shared, num_shared)
    if num_shared == 0:
        return scores, self_fit, torch.zeros_like(self_fit)

    table = position.offsets.around(position.centre)
    prior_gradients = density.ridge_gradients(table) @ directions
    pairs_per_block = max(1, _MOST_SLOPES // (2 * num_terms * num_shared))
    for start in range(0, len(table), 2 * pairs_per_block):
        block = slice(start, start + 2 * pairs_per_block)
        draws, block_prior_gradients = table[block], prior_gradients[block]
        odd_slopes = table.new_empty(len(draws) // 2, num_shared, num_terms)
        # A piece is some of the draws on one batch of the data. It never splits a pair.
        for piece in density.joint.pieces(draws, unit=2, by_element=True):
            terms, own_terms = Terms(density, piece), structure.terms_of(piece)
            own_pairs = slice(piece.draws.start // 2, piece.draws.stop // 2)
            is_prior = ~is_data[own_terms]
            for number, direction in enumerate(directions.T):
                slopes = terms.slopes(direction)
                block_prior_gradients[piece.draws, number] -= slopes[:, is_prior].sum(1)
                slopes[:, is_prior] = 0.0
                scores[own_terms, number] += even(slopes).sum(0)
                odd_slopes[own_pairs, number, own_terms] = odd(slopes).double()
        for of_pair in odd_slopes:
            self_fit += meat(clusters.on_points(of_pair.T), clusters.clusterings)

    # The prior's curvature is the regression of its gradients on the noise.
    noise, num_pairs = position.offsets.shared_noise, len(table) // 2
    prior = noise.T @ shared_effect(prior_gradients) / len(noise)
    return clusters.on_points(scores) / num_pairs, self_fit / num_pairs, (prior + prior.T) / 2
