"""Finds which latents belong to groups, and which of them each term of the log density reads.

The *terms* are the elements of the priors, and after them the data points. The answer comes from
the tape of one run, so it does not depend on the latents' values.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_pac2m.points.tape import MANY, NONE, Tape
from pyro_pac2m.tools.joint.log_joint import Piece
from pyro_pac2m.tools.reports.density import Density

#: A site with no more elements than this counts as shared, which is exact and costs little.
FEW_ELEMENTS = 16
#: The most grouped latents that one term may read. Time and memory go with its square.
MOST_SLOTS = 24


class Grouping(NamedTuple):
    """A latent site or parameter of which each term reads at most one group's elements."""

    #: ``[groups, elements of a group]``: their columns in a table.
    columns: Tensor
    #: For each term, the group that it reads, or ``NONE``.
    group_of_term: Tensor


@dataclass(frozen=True)
class Structure:
    """How the terms read the latents. All tensors are on the CPU.

    A *slot* is one element of a group in one grouping, such as "the slope of the school". No term
    reads two latents of one slot, so one derivative along a whole slot tells each term's own.
    """

    #: Those with the most groups come first, so each precedes those that it is nested in.
    groupings: list[Grouping]
    #: The sites and parameters that are shared, and the columns of their elements.
    shared_keys: list[Any]
    shared: Tensor
    #: For each column, its slot, or ``NONE`` if it is shared.
    slot_of_column: Tensor
    #: ``[slots, terms]``: the column that the term reads, or one past the last column for none.
    reads: Tensor
    #: ``[slots, slots]``: whether each latent of the first meets at most one of the second.
    is_nested: Tensor
    num_prior_terms: int

    def terms_of(self, piece: Piece) -> slice:
        """The positions of the piece's terms."""
        start = 0 if piece.batch == 0 else self.num_prior_terms + piece.span.start
        return slice(start, self.num_prior_terms + piece.span.stop)


def structure_of(density: Density) -> Structure:
    """The structure of the density. A site that does not fit it is simply left shared."""
    examples, spans = density.columns.examples, density.columns.spans()
    large = [key for key, example in examples.items() if example.numel() > FEW_ELEMENTS]
    # For each site and each of its dims, the slice that each term reads, batch by batch.
    owners: list[dict[int, list[Tensor]]] = [
        {dim: [] for dim, size in enumerate(examples[key].shape) if size > 1} for key in large
    ]
    num_prior_terms = num_points = 0
    for piece, tape in density.joint.taped_pieces(density.guide_draws[0], large):
        num_prior_terms += sum(term.shape[1] for term in piece.prior_terms)
        num_points = piece.span.stop
        for number, by_dim in enumerate(owners):
            _add_owners(by_dim, tape, number, piece)

    found = {
        key: _grouping(examples[key].shape, spans[key], by_dim)
        for key, by_dim in zip(large, owners, strict=True)
        if by_dim
    }
    groupings = _within_slots(found)
    slot_of_column = torch.full([density.columns.size], NONE, device="cpu")
    reads = slot_of_column.new_empty(0, num_prior_terms + num_points)
    grouping_of_slot = []
    for number, (columns, group_of_term) in enumerate(groupings.values()):
        for own in columns.T:
            slot_of_column[own] = len(reads)
            read = own[group_of_term].where(group_of_term != NONE, len(slot_of_column))
            reads = torch.cat([reads, read[None]])
            grouping_of_slot.append(number)
    ordered = list(groupings.values())
    nested = [[is_nested(a.group_of_term, b.group_of_term) for b in ordered] for a in ordered]
    by_slot = [[nested[a][b] for b in grouping_of_slot] for a in grouping_of_slot]
    return Structure(
        groupings=ordered,
        shared_keys=[key for key in examples if key not in groupings],
        shared=(slot_of_column == NONE).nonzero()[:, 0],
        slot_of_column=slot_of_column,
        reads=reads,
        is_nested=torch.tensor(by_slot, dtype=torch.bool, device="cpu"),
        num_prior_terms=num_prior_terms,
    )


def _common_labels(groups: Tensor, labels: Tensor) -> Tensor:
    """For each group, the label that its terms agree on, or ``NONE`` or ``MANY``.

    Both arguments have an entry for each term, which is ``NONE`` where it has no group or label.
    """
    has_both = (groups != NONE) & (labels != NONE)
    empty = torch.full([max(int(groups.max()), 0) + 1], NONE, device="cpu")
    lowest, highest = (
        empty.scatter_reduce(0, groups[has_both], labels[has_both], how, include_self=False)
        for how in ("amin", "amax")
    )
    return lowest.where(lowest == highest, MANY)


def is_nested(groups: Tensor, labels: Tensor) -> bool:
    """Whether the terms of each group agree on their label."""
    return bool((_common_labels(groups, labels) != MANY).all())


def spread(labels: Tensor, groupings: list[Grouping]) -> Tensor:
    """A code for each term, from labels that only some have.

    A term takes the label on which the others of its group agree. So a school's prior joins the
    district of its pupils, or the pupils join the district that the school's prior reads. A term
    that finds none is a cluster by itself.
    """
    for _ in groupings:  # each pass reaches one level further
        for _, groups in groupings:
            agreed = _common_labels(groups, labels)[groups]
            labels = agreed.where((labels == NONE) & (groups != NONE) & (agreed >= 0), labels)
    is_alone = labels == NONE
    return labels.where(~is_alone, labels.max() + is_alone.cumsum(0))


def num_with_data(grouping: Grouping, structure: Structure, weights: Tensor) -> int:
    """How many of its groups have a point that counts, in themselves or in a group within them.

    :param weights: Those of the points. A masked point's is zero.
    """
    groups = grouping.group_of_term
    of_points = spread(groups, structure.groupings)[structure.num_prior_terms :][weights > 0]
    return len(of_points[of_points <= groups.max()].unique())


def _add_owners(by_dim: dict[int, list[Tensor]], tape: Tape, key: int, piece: Piece) -> None:
    """Add the piece's terms, and drop the dims along which one of them reads several slices."""
    targets = [term.detach() for term in (*piece.prior_terms, piece.points.log_lik)]
    for dim in list(by_dim):
        *of_priors, of_points = (owner[0] for owner in tape.owners(key, dim, targets))
        of_points = of_points.where(piece.points.weight.cpu() > 0, NONE)  # padding reads any group
        by_dim[dim].append(torch.cat([*of_priors, of_points]))
        if (by_dim[dim][-1] == MANY).any():
            del by_dim[dim]


def _grouping(shape: torch.Size, span: slice, by_dim: dict[int, list[Tensor]]) -> Grouping:
    """The dims of ``by_dim`` tell the groups apart, and the others lie within a group."""
    dims = sorted(by_dim)
    columns = torch.arange(span.start, span.stop, device="cpu").view(shape)
    columns = columns.movedim(dims, list(range(len(dims))))
    owners = [torch.cat(by_dim[dim]) for dim in dims]
    group = torch.zeros_like(owners[0])
    for dim, owner in zip(dims, owners, strict=True):
        group = group * shape[dim] + owner
    num_groups = math.prod(shape[dim] for dim in dims)
    return Grouping(columns.reshape(num_groups, -1), group.where(owners[0] != NONE, NONE))


def _within_slots(found: dict[Any, Grouping]) -> dict[Any, Grouping]:
    """As many groupings as fit ``MOST_SLOTS``, in the order of their numbers of groups."""
    chosen, num_slots = {}, 0
    for key, grouping in sorted(found.items(), key=lambda item: -len(item[1].columns)):
        if num_slots + grouping.columns.shape[1] <= MOST_SLOTS:
            chosen[key] = grouping
            num_slots += grouping.columns.shape[1]
    return chosen
