"""Removes the bias that a normal's shape gives the shared latents, where the groups are nested.

The posterior of a group with a few binary outcomes or small counts is skewed. A normal in its place
makes the groups' deviation a few percent too low. That bias does not shrink with more groups, as
the standard error does, so among thousands of groups it spoils the interval.

Given the shared latents, the outermost groups are independent *blocks*. Importance sampling within
each block gives the gradient of the exact marginal density, along which one step then goes.
"""

import torch
from torch import Tensor

from pyro_pac2m.tools.reports.multilevel.derivatives import terms_in
from pyro_pac2m.tools.reports.multilevel.noise import frozen_noise
from pyro_pac2m.tools.reports.multilevel.settling import Round, Settler
from pyro_pac2m.tools.reports.multilevel.structure import is_nested, spread

#: The pairs of draws for the importance sampling.
_PAIRS = 48
#: A skewed posterior has a longer tail than the normal. So the draws' variance is raised by this
#: number over the block's number of latents, which costs any block about a quarter of its draws.
_WIDENING = 2.0
#: The weights are of use if on average they leave this share of the draws effective. They do not in
#: blocks of many hundred groups.
_LEAST_EFFECTIVE = 0.25
#: Weights that differ from the normal's by less than this in all are those of a linear model.
_ROUNDING = 1e-3


def gradient_bias(settler: Settler, here: Round) -> Tensor | None:
    """What the ELBO's gradient in the shared noise lacks of the marginal density's.

    Both are gradients of negative logarithms. It is None if there is no bias, as in a linear model,
    and also where the groups are crossed or the blocks too large.
    """
    density, structure, position = settler.density, settler.structure, here.position
    groupings = structure.groupings
    block_of_term = spread(groupings[-1].group_of_term, groupings)
    if not all(is_nested(grouping.group_of_term, block_of_term) for grouping in groupings):
        return None
    num_blocks = int(block_of_term.max()) + 2  # the last is for latents that no term reads
    block_of_column = block_of_term.new_full([len(position.centre) + 1], num_blocks - 1)
    block_of_column[structure.reads] = block_of_term
    block_of_column = block_of_column[:-1]

    def by_block(values: Tensor) -> Tensor:
        """From ``[draws, columns]`` to ``[draws, blocks]``."""
        return values.new_zeros(len(values), num_blocks).index_add_(1, block_of_column, values)

    def draws_for(noise: Tensor) -> Tensor:
        return _around(position.centre, position.scale.grouped.draw(noise)[0].T)

    noise = frozen_noise(structure, seed=2, least_quartets=_PAIRS).grouped
    widening = _WIDENING / block_of_column.bincount()[block_of_column].double()
    table = draws_for(noise * (1 + widening[:, None]).sqrt())
    squares = noise.T.square().repeat(2, 1)
    logs = by_block(squares - density.ridge_gradients(table) * (table - density.start)) / 2
    for piece in density.joint.pieces(table, by_element=True):
        terms = terms_in(density, piece).detach().double()
        logs[piece.draws].index_add_(1, block_of_term[structure.terms_of(piece)], terms)
    # The weights that make these draws stand for the posterior, and those that make them stand for
    # the normal. Most of the noise of the draws cancels in their difference.
    weights, of_normal = logs.softmax(0), by_block(-widening * squares / 2).softmax(0)
    effective = 1 / (len(table) * weights.square().sum(0))
    weights -= of_normal
    if not effective[block_of_column].mean() > _LEAST_EFFECTIVE:
        return None
    if weights.abs().sum(0)[block_of_column].mean() < _ROUNDING:
        return None

    bias = torch.zeros_like(position.centre)
    for piece in density.joint.pieces(table, by_element=True):
        terms = terms_in(density, piece)
        own = weights[piece.draws].to(terms)[:, block_of_term[structure.terms_of(piece)]]
        bias -= piece.gradient(terms * own).sum(0)
    # The search's few draws have a small bias of their own, even for the normal.
    bias += density.energy(draws_for(noise))[1].mean(0)
    bias -= density.energy(_around(position.centre, position.offsets.grouped))[1].mean(0)
    return bias @ here.scale.shared if bias.isfinite().all() else None


def _around(centre: Tensor, offsets: Tensor) -> Tensor:
    return torch.cat([centre + offsets, centre - offsets])
