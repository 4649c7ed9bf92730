"""The frozen draws over which the search averages.

They come in *quartets*. A quartet has one offset that moves the shared latents and one that moves
only the grouped ones, with all four pairs of signs. The shared offset is far smaller than the
other, and only this design keeps their effects exactly apart.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_pac2m.tools.reports.multilevel.precision import Precision
from pyro_pac2m.tools.reports.multilevel.structure import Structure

#: The noise of the grouped latents is picked from the best twentieth of so many candidates.
_CANDIDATES = 20_000
#: With fewer frequencies, no mixture of them has the fourth moment of a normal.
_WAVES_PER_SLOT = 3


class Noise(NamedTuple):
    """Frozen standard normal noise, with a column for each quartet."""

    #: A row for each shared latent. Their covariance is exactly one.
    shared: Tensor
    #: A row for each column of a table, which for a grouped latent has a variance of exactly one.
    #: If the shared latents need more quartets than this has, it repeats.
    grouped: Tensor


def frozen_noise(
    structure: Structure, seed: int = 0, least_quartets: int = 0, spare_quartets: int = 0
) -> Noise:
    """Noise under which a few draws give the ELBO's gradient well within a standard error.

    Each slot has its own waves, of which its noise is a mixture. The latents that a term reads are
    then exactly uncorrelated, which makes a linear model with nested groups exact.

    A few draws have too thin tails as a rule, and that error would be the same in all groups. So
    the mixtures are chosen to have about the fourth moment of a normal.

    :param least_quartets: The grouped noise has at least so many quartets.
    :param spare_quartets: The shared noise has at least so many more than it needs.
    """
    generator = torch.Generator().manual_seed(seed)
    num_shared, num_slots = len(structure.shared), len(structure.reads)
    count = 2 * max(_WAVES_PER_SLOT * num_slots + 1, least_quartets // 2)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.double, device="cpu")

    grouped = torch.zeros(len(structure.slot_of_column), count, dtype=torch.double, device="cpu")
    for slot, own in enumerate(_waves(count).tensor_split(num_slots)):
        own = own.flatten(0, 1)
        candidates = torch.nn.functional.normalize(normal(_CANDIDATES, len(own))) @ own
        best = candidates[(candidates.pow(4).mean(1) - 3).abs().argsort()[: _CANDIDATES // 20]]
        is_own = structure.slot_of_column == slot
        picks = torch.randint(2 * len(best), [int(is_own.sum())], generator=generator, device="cpu")
        grouped[is_own] = torch.cat([best, -best])[picks]
    count *= max(1, math.ceil((num_shared + spare_quartets) / count))
    return Noise(torch.linalg.qr(normal(count, num_shared)).Q.T * count**0.5, grouped)


def _waves(count: int) -> Tensor:
    """``[count / 2, 2, count]``: a cosine and a sine of each frequency, of mean square one."""
    steps = torch.arange(count, dtype=torch.double, device="cpu")
    angles = 2 * math.pi / count * steps[: count // 2, None] * steps
    waves = math.sqrt(2) * torch.stack([angles.cos(), angles.sin()], 1)
    # The lowest and the highest frequency have no sine, so they make one pair.
    waves[0, 0], waves[0, 1] = 1.0, (math.pi * steps).cos()
    return waves


class Offsets(NamedTuple):
    """The two offsets of each quartet, as ``[quartets, columns]``, and the noise of the first."""

    shared: Tensor
    #: It repeats, if it has fewer rows.
    grouped: Tensor
    shared_noise: Tensor
    #: The log-determinant of the grouped latents' precision, which comes with their draws.
    log_det: float

    def around(self, centre: Tensor) -> Tensor:
        """The table of all the draws, in pairs that lie opposite each other.

        In its first half the two offsets have the same sign, and in its second opposite signs.
        """
        grouped = self.grouped.repeat(len(self.shared) // len(self.grouped), 1)
        offsets = torch.cat([self.shared + grouped, self.shared - grouped])
        return torch.stack([centre + offsets, centre - offsets], 1).flatten(0, 1)


class Scale(NamedTuple):
    """The root of a normal distribution's covariance, in two parts that are independent."""

    #: ``[columns, shared latents]``: how all the latents move with the shared ones.
    shared: Tensor
    #: The precision of the grouped latents, given the shared ones.
    grouped: Precision

    def offsets(self, noise: Noise) -> Offsets:
        """The draws for this noise."""
        grouped, log_det = self.grouped.draw(noise.grouped)
        shared = (self.shared @ noise.shared).T
        return Offsets(shared, grouped.T.contiguous(), noise.shared.T, log_det)


def odd(values: Tensor) -> Tensor:
    """From a value for each draw, to half its difference within each pair."""
    return (values[0::2] - values[1::2]) / 2


def even(values: Tensor) -> Tensor:
    """From a value for each draw, to its mean within each pair."""
    return (values[0::2] + values[1::2]) / 2


def shared_effect(values: Tensor) -> Tensor:
    """From a value for each draw of all the quartets, to how each shared offset changes it."""
    return odd(values).unflatten(0, (2, -1)).mean(0)
