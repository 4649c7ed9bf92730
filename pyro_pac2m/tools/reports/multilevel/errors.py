"""Fits a multilevel model, and finds the errors of its shared latents.

A grouping with many groups is treated as clusters. Its effects are integrated out, and the terms of
one group, the prior's among them, count as one observation. The sandwich of that marginal model
holds whatever is wrong inside a group, such as overdispersion or a slope that varies.
"""

from contextlib import suppress
from typing import NamedTuple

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
    spread,
)
from pyro_pac2m.tools.reports.sandwich import Parts, Sandwich, sandwich_of, warn_unless_settled

#: A grouping counts as clusters from so many groups on. With fewer, the sandwich's error of their
#: deviation would have more than 15% of noise, so their prior is trusted, as in a small model.
_LEAST_CLUSTERS = 200
#: The search goes on, up to so many times, if the measured curvature puts the optimum further away
#: than this, in standard errors. It can stop early only in a flat direction that it has not tried.
_CLOSE_ENOUGH, _MOST_SEARCHES = 0.1, 4
#: The terms' slopes are kept for about so many numbers at a time.
_MOST_SLOPES = 10_000_000


class Multilevel(NamedTuple):
    """The normal distribution that has been fitted to a multilevel model."""

    density: Density
    structure: Structure
    position: Position
    #: For the shared latents. Along its noise, the grouped latents follow them.
    sandwich: Sandwich


def multilevel_fit(density: Density, structure: Structure, ways: list[Tensor]) -> Multilevel:
    """Find the ELBO's optimum and the sandwich.

    :param ways: The user's ways of clustering, each with a code for each point.
    """
    clustered = [g for g in structure.groupings if len(g.columns) >= _LEAST_CLUSTERS]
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
    root = matrix_function(torch.rsqrt, curvatures.marginal)
    response = torch.linalg.inv(root @ curvatures.settled @ root)
    root = to_next @ root
    parts = Parts(scores @ root, root.T @ self_fit @ root, root.T @ prior @ root, response)
    gaussian = Gaussian(position.centre, position.scale.shared @ root)
    sandwich = sandwich_of(gaussian, parts, clusters.clusterings, clusters.weights)
    return Multilevel(density, structure, position, sandwich)


class _Search:
    """Finds the optimum and the curvatures there: quickly if it can, and otherwise with care."""

    def __init__(self, density: Density, structure: Structure, is_clustered: Tensor) -> None:
        self._density, self._structure, self._is_clustered = density, structure, is_clustered
        #: The best centre so far.
        self._centre = density.start

    def run(self) -> tuple[Round, Curvatures]:
        """It warns if even the careful search does not settle."""
        with suppress(NeedsCare):
            return self._with(Settler(self._density, self._structure))
        return self._with(Settler(self._density, self._structure, is_careful=True))

    def _with(self, settler: Settler) -> tuple[Round, Curvatures]:
        here = start_of(settler, self._centre, self._density.start_scale)
        memory: Memory = []
        for _ in range(_MOST_SEARCHES):
            for reached in steps_to_optimum(settler, here, memory):
                self._centre = reached.position.centre
            here, doubt = settler.settled(reached.position, ACCURACY * STEP)
            curvatures = curvatures_at(settler, here, doubt, self._is_clustered)
            root = here.shared_root
            sizes, axes = torch.linalg.eigh(curvatures.settled)
            distance = float((here.shared_gradient @ root @ axes / sizes.sqrt()).norm())
            if distance < _CLOSE_ENOUGH:
                break
            steps, changes = root @ axes, torch.linalg.solve(root.T, axes * sizes)
            memory = [*zip(steps.T, changes.T, strict=True)][::-1]  # the flattest last, to be kept
        if not settler.is_careful and max(distance, doubt) > _CLOSE_ENOUGH:
            raise NeedsCare
        warn_unless_settled(max(distance, doubt))
        return _without_bias(settler, here, curvatures), curvatures


def _without_bias(settler: Settler, here: Round, curvatures: Curvatures) -> Round:
    """The settled position after Newton's step along the gradient's bias, if that is known.

    The curvatures still hold there, since they are relative to the normal's own.
    """
    if (bias := gradient_bias(settler, here)) is None:
        return here
    step = -torch.linalg.solve(curvatures.settled, bias)
    if -step @ bias < TOLERANCE**2:  # as in a linear model
        return here
    centre, scale = settler.next_distribution(here)
    moved = settler.measured(centre + scale.shared @ step, scale)
    return here if moved is None else settler.settled(moved, ACCURACY * STEP)[0]


class _Clusters:
    """The clusters of the terms: the clustered groupings, and the user's ways of clustering.

    A way whose clusters lie within those of another adds nothing, and is left out.
    """

    def __init__(
        self, structure: Structure, clustered: list[Grouping], ways: list[Tensor], weights: Tensor
    ) -> None:
        padding = (structure.num_prior_terms, 0)
        labelled = [torch.nn.functional.pad(codes, padding, value=NONE) for codes in ways]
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
        """``[terms, latents]``, with each prior's values shared out among its cluster's points.

        A group's prior and its points have scores whose means cancel. If they stayed apart, a
        crossed grouping would take the points' mean for a correlation.
        """
        is_point = self.weights > 0
        for codes in self._ways if len(self._ways) > 1 else ():
            count = int(codes.max()) + 1
            sizes = summed(is_point.double(), codes, count)[codes]
            given = values * (~is_point & (sizes > 0))[:, None]
            shares = (is_point / sizes.clamp(min=1))[:, None]
            values = values - given + shares * summed(given, codes, count)[codes]
        return values


def _derivatives(
    density: Density,
    structure: Structure,
    position: Position,
    is_data: Tensor,
    clusters: _Clusters,
) -> tuple[Tensor, Tensor, Tensor]:
    """The terms' scores, the self-fit and the prior's curvature, in the shared noise.

    :param is_data: For each term, whether it counts among the observations, and not as prior.
    """
    table, directions = position.offsets.around(position.centre), position.scale.shared
    num_terms, size = len(is_data), directions.shape[1]
    scores, self_fit = table.new_zeros(num_terms, size), table.new_zeros(size, size)
    of_prior = density.ridge_gradients(table) @ directions
    count = 2 * max(1, _MOST_SLOPES // (2 * num_terms * max(size, 1)))
    for start in range(0, len(table) if size else 0, count):
        rows = table[start : start + count]
        changes = table.new_empty(len(rows) // 2, size, num_terms)
        for piece in density.joint.pieces(rows, unit=2, by_element=True):
            terms, own = Terms(density, piece), structure.terms_of(piece)
            pairs, is_prior = slice(piece.draws.start // 2, piece.draws.stop // 2), ~is_data[own]
            for number, direction in enumerate(directions.T):
                slopes = terms.slopes(direction)
                of_prior[start:][piece.draws, number] -= slopes[:, is_prior].sum(1)
                slopes[:, is_prior] = 0.0
                scores[own, number] += even(slopes).sum(0)
                changes[pairs, number, own] = odd(slopes).double()
        for change in changes:
            self_fit += meat(clusters.on_points(change.T), clusters.clusterings)
    noise, num_pairs = position.offsets.shared_noise, len(table) // 2
    prior = noise.T @ shared_effect(of_prior) / len(noise)
    return clusters.on_points(scores) / num_pairs, self_fit / num_pairs, (prior + prior.T) / 2
