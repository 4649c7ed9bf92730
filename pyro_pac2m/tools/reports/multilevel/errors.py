"""Fits a multilevel model, and finds the errors of its shared latents.

A grouping with many groups is treated as clusters. Its effects are integrated out, and the terms of
one group, the prior's among them, count as one observation. The sandwich of that marginal model
holds whatever is wrong inside a group, such as overdispersion or a slope that varies.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_pac2m.points.tape import NONE
from pyro_pac2m.tools.reports.clusters import Clusterings, clusterings_of, meat
from pyro_pac2m.tools.reports.density import Density
from pyro_pac2m.tools.reports.gaussian import Gaussian, Memory, matrix_function
from pyro_pac2m.tools.reports.multilevel.derivatives import Terms
from pyro_pac2m.tools.reports.multilevel.noise import even, odd, shared_effect
from pyro_pac2m.tools.reports.multilevel.response import (
    ACCURACY,
    STEP,
    Curvatures,
    curvatures_at,
)
from pyro_pac2m.tools.reports.multilevel.search import optimum, start_of
from pyro_pac2m.tools.reports.multilevel.settling import Position, Round, Settler
from pyro_pac2m.tools.reports.multilevel.structure import (
    Grouping,
    Structure,
    common_labels,
    is_nested,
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
    here, curvatures = _optimum_and_curvatures(Settler(density, structure), is_clustered)
    position = here.position

    clusterings = _clusterings(structure, clustered, ways)
    scores, self_fit, prior = _derivatives(density, structure, position, is_data, clusterings)
    # The curvatures are for the next round's noise, which differs a little from that of the draws.
    to_next = torch.linalg.solve(position.scale.shared[structure.shared], here.shared_root)
    # The sandwich wants coordinates in which the marginal model's curvature is one.
    root = matrix_function(torch.rsqrt, curvatures.marginal)
    response = torch.linalg.inv(root @ curvatures.settled @ root)
    root = to_next @ root
    parts = Parts(scores @ root, root.T @ self_fit @ root, root.T @ prior @ root, response)
    gaussian = Gaussian(position.centre, position.scale.shared @ root)
    weights = torch.nn.functional.pad(density.weights, (structure.num_prior_terms, 0))
    return Multilevel(
        density, structure, position, sandwich_of(gaussian, parts, clusterings, weights)
    )


def _optimum_and_curvatures(settler: Settler, is_clustered: Tensor) -> tuple[Round, Curvatures]:
    here = start_of(settler)
    memory: Memory = []
    for _ in range(_MOST_SEARCHES):
        here = optimum(settler, here, memory)
        here, doubt = settler.settled(here.position, ACCURACY * STEP)
        curvatures = curvatures_at(settler, here, is_clustered)
        root = here.shared_root
        sizes, axes = torch.linalg.eigh(curvatures.settled)
        distance = float((here.shared_gradient @ root @ axes / sizes.sqrt()).norm())
        if distance < _CLOSE_ENOUGH:
            break
        steps, changes = root @ axes, torch.linalg.solve(root.T, axes * sizes)
        memory = [*zip(steps.T, changes.T, strict=True)][::-1]  # the flattest last, to be kept
    warn_unless_settled(max(distance, doubt))
    return here, curvatures


def _clusterings(
    structure: Structure, clustered: list[Grouping], ways: list[Tensor]
) -> Clusterings:
    """For the terms: the clustered groupings and the user's ways, but for those inside another."""
    padding = (structure.num_prior_terms, 0)
    labelled = [torch.nn.functional.pad(codes, padding, value=NONE) for codes in ways]
    kept: list[Tensor] = []
    for labels in [*labelled, *(grouping.group_of_term for grouping in clustered)]:
        codes = _spread(labels, clustered)
        if not any(is_nested(codes, other) for other in kept):
            kept = [other for other in kept if not is_nested(other, codes)] + [codes]
    return clusterings_of(kept, structure.reads.shape[1])


def _spread(labels: Tensor, clustered: list[Grouping]) -> Tensor:
    """A code for each term, from labels that only some have.

    A term takes the label on which the others of its group agree. So a school's prior joins the
    district of its pupils, or the pupils join the district that the school's prior reads. A term
    that finds none is a cluster by itself.
    """
    for _ in clustered:  # each pass reaches one level further
        for _, groups in clustered:
            agreed = common_labels(groups, labels)[groups]
            labels = agreed.where((labels == NONE) & (groups != NONE) & (agreed >= 0), labels)
    is_alone = labels == NONE
    return labels.where(~is_alone, labels.max() + is_alone.cumsum(0))


def _derivatives(
    density: Density,
    structure: Structure,
    position: Position,
    is_data: Tensor,
    clusterings: Clusterings,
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
            self_fit += meat(change.T, clusterings)
    noise, num_pairs = position.offsets.shared_noise, len(table) // 2
    prior = noise.T @ shared_effect(of_prior) / len(noise)
    return scores / num_pairs, self_fit / num_pairs, (prior + prior.T) / 2
