"""The terms that make up a loss."""

from typing import Any, NamedTuple

from torch import Tensor

from pyro_pac2m._runtime.stored import by_public_name
from pyro_pac2m.bounds import log_mean_exp


class Terms(NamedTuple):
    """The parts of a loss, as detached scalars on the scale of the whole data set.

    ``loss = -expected_log_likelihood - correction + kl_weight * kl``
    """

    #: The ELBO's data term, with log p - log q of the local latents.
    expected_log_likelihood: Tensor
    #: What the bound adds to that, with ``variance_weight`` and ``robustness``.
    correction: Tensor
    #: The parameters' KL divergence from the prior, less the regularisers.
    kl: Tensor
    #: The log predictive density of the training data. Watch this rather than the loss.
    log_predictive: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return by_public_name(self, *self)


class Summands(NamedTuple):
    """What the terms are computed from, detached. Most steps never ask for them."""

    #: ``[K, N]`` and ``[N]``, as in ``Points``.
    log_lik: Tensor
    weight: Tensor
    #: ``[N]``: the bound's value at each point.
    per_point: Tensor
    #: Scalars: those of ``Points``, averaged over the particles.
    kl: Tensor
    outside_points: Tensor
    #: What robustness has multiplied each point's weight by.
    factors: Tensor | None = None

    def terms(self) -> Terms:
        """The sums over the points."""
        mean = self.log_lik.mean(0)
        return Terms(
            expected_log_likelihood=(self.weight * mean).sum() + self.outside_points,
            correction=(self.weight * (self.per_point - mean)).sum(),
            kl=self.kl,
            log_predictive=(self.weight * log_mean_exp(self.log_lik)).sum(),
        )
