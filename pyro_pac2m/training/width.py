"""Tells whether a guide that could correlate its latents is far too narrow or too wide.

The usual check of convergence looks for a slope along which the loss still falls. But a flow, or a
guide with a full covariance, can stall where no slope shows, or where noise hides every slope. So
where stochastic steps have trained such a guide, its width is tested too.

The test rests on this fact. At the ELBO's optimum, the guide's covariance times the posterior's
mean curvature is near the identity matrix, unless the guide's form forbids that. So each eigenvalue
of the product is the guide's variance in some direction, as a multiple of the right one. By Stein's
lemma, the product is the covariance of the guide's draws with the gradients of minus the log
posterior at those draws, and so it needs no second derivatives.
"""

from collections.abc import Iterable
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m._runtime.random_state import TorchState
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.distributions import core
from pyro_pac2m.training.batching.parts import Part
from pyro_pac2m.training.convergence import Verdict
from pyro_pac2m.training.problem import Problem
from pyro_pac2m.training.snapshot import exploring

#: With this many draws for each latent, the estimate of an eigenvalue is right to a factor of four.
_DRAWS_PER_LATENT = 4
#: These are added, since a handful of draws would say little even of a single latent.
_SPARE_DRAWS = 32
#: Each draw takes a plain run, so more latents than this are not tested.
_MOST_LATENTS = 250
#: An eigenvalue below this means a deviation that is surely less than half of the posterior's.
_TOO_NARROW = 0.05
#: One above this means a deviation of more than twice the posterior's, since an estimate from so
#: many draws is at most 2.25 times too large.
_TOO_WIDE = 9.0
#: A guide's form can force that on it in a few directions. But every guide can shrink as a whole,
#: so at its optimum the eigenvalues' mean is one. A mean above this is beyond that mean's noise.
_TOO_WIDE_ON_AVERAGE = 1.5
#: The curvature is a sum over the rows, which a few parts of the data estimate well enough.
_MOST_PARTS = 4

_CURE = "Centre and scale the columns, or use AutoMultivariateNormal."
_UNTESTED = Verdict(None, "the guide's correlations could not be tested.")


def check_width(problem: Problem, is_under_elbo: bool) -> Verdict:
    """Judge the guide's spread against the posterior's. The parameters end as they were.

    The verdict is False for a guide that is far too wide, and True for one that passes. It is None
    if the test cannot be made, and for a guide that is far too narrow, since its form may allow no
    better.

    :param is_under_elbo: Whether the ELBO has trained the guide. Only then can it be too wide,
        since our losses widen a guide on purpose.
    """
    parts = problem.data.kept.of_at_most(_MOST_PARTS).parts
    draws: list[Tensor] = []
    gradients: list[Tensor] = []
    with exploring(problem.state):
        num_draws = _SPARE_DRAWS  # until the first draw shows how many latents there are
        try:
            weights = _weights_of_sites(problem, parts)
            while len(draws) < num_draws:
                problem.tick()
                draw, gradient = _draw_and_gradient_on(parts, weights)
                if len(draw) == 0:  # a guide of discrete latents has no width
                    return Verdict(True)
                if len(draw) > _MOST_LATENTS:
                    reason = "there are too many latents to test the guide's correlations."
                    return Verdict(None, reason)
                num_draws = _DRAWS_PER_LATENT * len(draw) + _SPARE_DRAWS
                draws.append(draw)
                gradients.append(gradient)
        except Exception as error:  # a model refuses an invalid draw with errors of many classes
            if not is_invalid_here(error):
                raise
            return _UNTESTED
    # A poutine.scale around the whole model multiplies the gradients, but moves no optimum.
    in_nats = torch.stack(gradients) / problem.size.loss_per_nat
    return _judge(torch.stack(draws), in_nats, is_under_elbo)


def _judge(draws: Tensor, gradients: Tensor, is_under_elbo: bool) -> Verdict:
    """The verdict from the draws and the gradients at them, each of shape ``[draws, latents]``."""
    centred = draws - draws.mean(0)
    covariance_times_curvature = centred.T @ gradients / len(draws)
    if not covariance_times_curvature.isfinite().all():
        return _UNTESTED
    relative_variances = torch.linalg.eigvals(covariance_times_curvature).abs()
    could_shrink = relative_variances.mean() > _TOO_WIDE_ON_AVERAGE
    if is_under_elbo and could_shrink and relative_variances.max() > _TOO_WIDE:
        return Verdict(False, f"the guide is far wider than the posterior. {_CURE}")
    if relative_variances.min() > _TOO_NARROW:
        return Verdict(True)
    return Verdict(
        None,
        "the guide is far narrower than the posterior in some direction, and its correlations "
        f"may have stalled. {_CURE}",
    )


def _weights_of_sites(problem: Problem, parts: list[Part]) -> dict[str, float]:
    """By name, the weight in the loss of each site whose weight is not one.

    Those are the sites of the KL term, under a ``kl_weight``. The data and the local latents belong
    to points, which that weight does not touch.
    """
    kl_weight = float(problem.elbo.kl_weight)
    if kl_weight == 1:
        return {}
    weights: dict[str, float] = {}
    for part in parts:
        with part.running() as call:
            estimate = problem.measured(call)
        placements = [] if estimate is None else estimate.points.layout.placements
        weights |= {each.site.name: kl_weight for each in placements if each.group is None}
    return weights


def _draw_and_gradient_on(parts: list[Part], weights: dict[str, float]) -> tuple[Tensor, Tensor]:
    """One draw from the guide, and the gradient at it for the data of all these parts."""
    start, gradient = TorchState(), torch.zeros((), device="cpu")
    for part in parts:
        start.restore()  # so that every part sees the same draw
        with part.running() as call:
            draw, gradient_of_part = _draw_and_gradient(call, weights)
        gradient = gradient + part.share * gradient_of_part
    return draw, gradient


def _draw_and_gradient(call: Call, weights: dict[str, float]) -> tuple[Tensor, Tensor]:
    """The guide's continuous random values as one vector, and the gradient at them.

    It is the gradient of minus the log posterior, in which each site has its weight in the loss.
    """
    guide = poutine.trace(call.guide).get_trace(*call.args, **call.kwargs)
    model = poutine.trace(poutine.replay(call.model, guide)).get_trace(*call.args, **call.kwargs)
    guide, model = prune_subsample_sites(guide), prune_subsample_sites(model)

    def is_computed(name: str, site: Any) -> bool:
        # An autoguide draws unconstrained values, and computes each of the model's latents from
        # them in a Delta, whose log-density holds the change of variables.
        return isinstance(core(site["fn"]), dist.Delta)

    model.compute_log_prob()
    guide.compute_log_prob(is_computed)
    log_posterior: Any = 0.0
    values: dict[str, Tensor] = {}
    for name, site in model.nodes.items():
        if site["type"] == "sample":
            log_posterior = log_posterior + weights.get(name, 1.0) * site["log_prob_sum"]
    for name, site in guide.iter_stochastic_nodes():
        if is_computed(name, site):
            log_posterior = log_posterior - weights.get(name, 1.0) * site["log_prob_sum"]
        elif isinstance(value := site["value"], Tensor) and value.requires_grad:
            values[name] = value
    if not values:
        return torch.zeros(0, device="cpu"), torch.zeros(0, device="cpu")
    gradients = torch.autograd.grad(-log_posterior, list(values.values()), materialize_grads=True)
    # The loss gives a latent's entropy its weight too, and the optimum balances the two.
    per_entropy = (
        gradient / weights.get(name, 1.0) for name, gradient in zip(values, gradients, strict=True)
    )
    return _as_one_vector(values.values()), _as_one_vector(per_entropy)


def _as_one_vector(tensors: Iterable[Tensor]) -> Tensor:
    """All the tensors' numbers in double precision, on the CPU, which always has that."""
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])
