"""The search for the normal that maximises the ELBO."""

import sys

import pytest
import torch

from pyro_pac2m.tools.reports.gaussian import corrected, frozen_noise


def test_as_few_pairs_as_latents_have_the_identity_as_covariance():
    noise = frozen_noise(3, 3)
    torch.testing.assert_close(noise.T @ noise / 6, torch.eye(3, dtype=torch.double))


def test_fewer_pairs_than_latents_are_refused():
    with pytest.raises(ValueError, match="at least 3 pairs, not 2"):
        frozen_noise(2, 3)


@pytest.mark.parametrize("length", [0, 2, sys.getrecursionlimit() + 1], ids=["none", "few", "many"])
def test_a_memory_of_any_length_gives_the_dense_bfgs_update(length):
    generator = torch.Generator().manual_seed(0)
    moves = torch.randn(length, 3, generator=generator, dtype=torch.double)
    curvature = torch.tensor([0.5, 1.0, 4.0], dtype=torch.double)
    memory = [(move, curvature * move) for move in moves]
    inverse = identity = torch.eye(3, dtype=torch.double)
    for move, change in memory:
        left = identity - move.outer(change) / (move @ change)
        inverse = left @ inverse @ left.T + move.outer(move) / (move @ change)
    vector = torch.ones(3, dtype=torch.double)
    torch.testing.assert_close(corrected(vector, memory), inverse @ vector)
