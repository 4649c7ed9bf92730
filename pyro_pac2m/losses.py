"""The losses. Each is one bound from :mod:`pyro_pac2m.bounds` on the shared base."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pyro_pac2m import bounds
from pyro_pac2m.arguments import checked_number, checked_weight
from pyro_pac2m.base import PointwiseLoss
from pyro_pac2m.objective.step import Weights
from pyro_pac2m.structure.points import Points
from pyro_pac2m.structure.roles import Role

# A log-probability of zero can come out a little above it.
_LOG_MAX_SLACK = 1e-5


class PAC2Bayes(PointwiseLoss):
    r"""The second-order PAC-Bayes loss, a replacement for :class:`~pyro.infer.Trace_ELBO`.

    With :math:`l_{ki}` the log-likelihood of point :math:`i` under particle :math:`k`,

    .. math::

        \text{loss} = -\sum_i w_i \left[\operatorname{mean}_k l_{ki}
        + h_i \operatorname{var}_k e^{l_{ki} - M_i}\right] + \mathrm{KL}(q \,\|\, p).

    :math:`M` and :math:`h` carry no gradient, so the loss can rise while predictions improve.
    Watch ``terms.log_predictive`` instead. ::

        svi = SVI(model, guide, Adam({"lr": 0.01}), loss=PAC2Bayes())

    Masegosa (2020), *Learning under Model Misspecification*, arXiv:1912.08335.

    :param num_particles: Draws from the guide, at least 2. An ensemble's members replace them.
    :param vectorize_particles: ``None`` picks the fastest engine that agrees with the loop,
        ``True`` is Pyro's particle plate, and ``False`` the loop. The other positional arguments
        are those of :class:`pyro.infer.ELBO`.
    :param tight: The paper's PAC²\ :sub:`T`. ``False`` gives its PAC², with :math:`h = 1/2`.
    :param variance_weight: Multiplies the variance term; 0 gives Trace_ELBO.
    :param log_max: A known upper bound :math:`M` on each point's log-likelihood, such as 0 for
        discrete data. By default :math:`M` lies just above the best particle.
    :param kl_weight: Multiplies the KL term of the parameters.
    :param data_plates: The plates whose cells are the points. By default, all of a data site's.
    :param data_sites: The observed sites or factors that are data. Others count as prior.
    :param compile: Compile loss and gradient into one graph with :func:`torch.compile`.
    :param particle_chunk: Keep the activations of only this many particles in memory.
    """

    def __init__(
        self,
        num_particles: int = 16,
        max_plate_nesting: float = math.inf,
        max_iarange_nesting: float | None = None,
        vectorize_particles: bool | None = None,
        strict_enumeration_warning: bool = True,
        ignore_jit_warnings: bool = False,
        jit_options: dict[str, Any] | None = None,
        retain_graph: bool | None = None,
        tail_adaptive_beta: float = -1.0,
        *,
        tight: bool = True,
        variance_weight: float = 1.0,
        log_max: float | None = None,
        kl_weight: float = 1.0,
        data_plates: Iterable[str] | None = None,
        data_sites: Iterable[str] | None = None,
        compile: bool = False,
        particle_chunk: int | None = None,
    ) -> None:
        super().__init__(
            num_particles,
            max_plate_nesting,
            max_iarange_nesting,
            vectorize_particles,
            strict_enumeration_warning,
            ignore_jit_warnings,
            jit_options,
            retain_graph,
            tail_adaptive_beta,
            kl_weight=kl_weight,
            data_plates=data_plates,
            data_sites=data_sites,
            compile=compile,
            particle_chunk=particle_chunk,
        )
        self.tight = tight
        self.log_max = None if log_max is None else checked_number("log_max", log_max)
        self.variance_weight = variance_weight

    @property
    def variance_weight(self) -> float:
        """The weight of the variance term. It can be changed between steps."""
        return self._variance_weight

    @variance_weight.setter
    def variance_weight(self, value: float) -> None:
        self._variance_weight = self._checked_variance_weight(value)

    def _checked_variance_weight(self, value: float) -> float:
        weight = checked_weight("variance_weight", value)
        if weight and self.num_particles == 1:
            raise ValueError(
                "num_particles=1 leaves no variance to estimate. Use num_particles of 2 or more "
                "(the default is 16), or variance_weight=0 for the plain ELBO."
            )
        return weight

    def _bound(self, log_lik: Tensor, weights: Weights, ddof: int) -> Tensor:
        mean = log_lik.sum(0) / len(log_lik)  # Tensor.mean's backward pass divides all K rows
        if "variance_weight" not in weights:
            return mean
        term = bounds.variance_term(log_lik, tight=self.tight, log_max=self.log_max, ddof=ddof)
        return mean + weights["variance_weight"] * term

    def _advantage(self, log_lik: Tensor, weights: Weights) -> Tensor | None:
        if "variance_weight" not in weights or len(log_lik) == 1:
            return None
        term = bounds.variance_term(log_lik, tight=self.tight, log_max=self.log_max)
        others = bounds.variance_term_without_each(log_lik, tight=self.tight, log_max=self.log_max)
        return weights["variance_weight"] * (term - others)

    def _weights(self) -> dict[str, float]:
        weight = self._checked_variance_weight(self.variance_weight)
        return super()._weights() | ({"variance_weight": weight} if weight else {})

    def _options(self) -> tuple[Any, ...]:
        return (*super()._options(), self.tight, self.log_max)

    def _has_correction(self) -> bool:
        return self.variance_weight > 0

    def _excess(self, points: Points) -> Tensor:
        assert self.log_max is not None
        return torch.where(points.weight > 0, points.log_lik.detach().amax(0) - self.log_max, 0.0)

    def _is_valid(self, points: Points) -> Tensor | None:
        return None if self.log_max is None else ~(self._excess(points) > _LOG_MAX_SLACK).any()

    def _invalid_message(self, points: Points) -> str:
        worst = int(self._excess(points).nan_to_num(0.0).argmax())
        group = next(key for key, span in points.spans.items() if span.start <= worst < span.stop)
        members = [p for p in points.layout.placements if p.group == group]
        name = next(p.site.name for p in members if p.role is Role.DATA)
        has_locals = any(p.role is Role.LOCAL for p in members)
        return (
            f"A point at site '{name}' has log-likelihood "
            f"{points.log_lik[:, worst].max().item():.6g}"
            + (" (with log p - log q of its local latents)" if has_locals else "")
            + f", above log_max={self.log_max:g}. Raise log_max, or leave it at None."
        )


class PACmBayes(PointwiseLoss):
    r"""The multi-sample PAC-Bayes loss, a replacement for :class:`~pyro.infer.Trace_ELBO`.

    .. math::

        \text{loss} = -\sum_i w_i \log \operatorname{mean}_k e^{l_{ki}} + \mathrm{KL}(q \,\|\, p)

    For local latents this is the importance-weighted bound, and with one particle the ELBO. It
    takes the arguments of :class:`PAC2Bayes`, without ``tight``, ``variance_weight`` and
    ``log_max``.

    Morningstar, Alemi and Dillon (2020), arXiv:2010.09629.
    """

    def _bound(self, log_lik: Tensor, weights: Weights, ddof: int) -> Tensor:
        return bounds.log_mean_exp(log_lik)

    def _advantage(self, log_lik: Tensor, weights: Weights) -> Tensor | None:
        if len(log_lik) == 1:
            return None
        mean = log_lik.mean(0)
        mean_of_others = mean + (mean - log_lik) / (len(log_lik) - 1)
        others = bounds.log_mean_exp_without_each(log_lik) - mean_of_others
        return bounds.log_mean_exp(log_lik) - mean - others
