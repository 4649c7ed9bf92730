"""Draws a guide's normal sites from a table of noise that has a row for each particle.

A particle then has the same noise on every engine, and the rows can be spread more evenly than
independent ones would be.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from pyro.distributions import MaskedDistribution
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import (
    ComposeTransform,
    Independent,
    LowRankMultivariateNormal,
    MultivariateNormal,
    Normal,
    TransformedDistribution,
)

from pyro_pac2m._runtime import vmap
from pyro_pac2m.engines import shortcuts
from pyro_pac2m.points.run import current_particles


class NoiseForm(NamedTuple):
    """A distribution's draw, as a function of standard normal noise."""

    #: A tensor with the noise's dtype and device.
    like: Tensor
    #: The noise's shape, which begins with the batch shape.
    shape: Sequence[int]
    #: From such noise to the draw.
    value_of: Callable[[Tensor], Tensor]


class HasNoiseForm:
    """A distribution of our own that can be drawn from a table."""

    def noise_form(self) -> NoiseForm:
        """Its draw as a function of standard normal noise."""
        raise NotImplementedError


class NoiseTable(Messenger):
    """A handler that gives each reparameterised normal site its value from a table of noise.

    A subclass provides the table. Sites of other families are left alone.
    """

    def serves(self, message: Any) -> bool:
        """Whether the table is for this message's site."""
        raise NotImplementedError

    def noise_of(self, name: str, width: int, like: Tensor, particles: Tensor) -> Tensor | None:
        """The site's standard normal noise, ``[particles, width]``, or None to draw it as usual.

        :param like: A tensor of the type and on the device that the noise will be given.
        :param particles: The numbers of the run's particles.
        """
        raise NotImplementedError

    def _pyro_sample(self, msg: Any) -> None:
        fn = msg["fn"]
        is_open = msg["value"] is None and not msg["args"] and getattr(fn, "has_rsample", False)
        if not (is_open and self.serves(msg)):
            return
        index = current_particles()
        index = index if isinstance(index, Tensor) else torch.tensor(index, device="cpu")
        if index.dim():  # under the particle plate, which may not have seen the site yet
            fn = fn.expand(torch.broadcast_shapes(index.shape, fn.batch_shape))
        if (form := noise_form(fn)) is None:
            return
        is_vmapped = vmap.is_batched(index)
        particles = vmap.unbatch(index) if is_vmapped else index.reshape(-1)
        noise = self.noise_of(
            msg["name"], math.prod(form.shape) // index.numel(), form.like, particles
        )
        if noise is None:
            return
        noise = noise.to(form.like.device, form.like.dtype)
        if is_vmapped:
            noise = noise.reshape(noise.shape[0], *form.shape)
            if shortcuts.draw_normal_from(msg, noise):
                return
        noise = vmap.batch(noise) if is_vmapped else noise.reshape(form.shape)
        msg["value"], msg["done"] = form.value_of(noise), True


def noise_form(fn: Any) -> NoiseForm | None:
    """How ``fn.rsample`` makes its value from normal noise, or None if it is not known to."""
    how = type(fn).rsample
    if how in (Independent.rsample, MaskedDistribution.rsample):
        return noise_form(fn.base_dist)
    if how is Normal.rsample:
        return NoiseForm(fn.loc, fn.loc.shape, lambda noise: fn.loc + fn.scale * noise)
    if how is TransformedDistribution.rsample and (base := noise_form(fn.base_dist)):
        transform, base_value_of = ComposeTransform(fn.transforms), base.value_of
        return base._replace(value_of=lambda noise: transform(base_value_of(noise)))
    if how is MultivariateNormal.rsample:
        return NoiseForm(fn.loc, fn.loc.shape, lambda noise: fn.loc + _times(fn.scale_tril, noise))
    if how is LowRankMultivariateNormal.rsample:
        size, rank = fn.cov_factor.shape[-2:]

        def low_rank(noise: Tensor) -> Tensor:
            own = fn.cov_diag.sqrt() * noise[..., rank:]
            return fn.loc + _times(fn.cov_factor, noise[..., :rank]) + own

        return NoiseForm(fn.loc, (*fn.batch_shape, rank + size), low_rank)
    return fn.noise_form() if isinstance(fn, HasNoiseForm) else None


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix @ vector.unsqueeze(-1)).squeeze(-1)
