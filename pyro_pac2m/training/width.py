"""Tells whether a guide that could correlate its latents is far too narrow or too wide.

Such a guide can stall in a valley where no slope shows, or where noise hides every slope. But at
the ELBO's optimum, a guide's covariance times the posterior's mean curvature is near the identity,
unless its form forbids that. By Stein's lemma, that product is the covariance of the draws with
the gradients at them.
"""

from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.distributions import core
from pyro_pac2m.training.convergence import Verdict
from pyro_pac2m.training.problem import Problem
from pyro_pac2m.training.snapshot import exploring

#: With this many draws for each latent, the estimate of an eigenvalue is right to a factor of four.
_DRAWS_PER_LATENT, _SPARE_DRAWS = 4, 32
#: Each draw takes a plain run, so more latents than this are not tested.
_MOST_LATENTS = 250
#: An eigenvalue below this means a deviation that is surely less than half of the posterior's.
_TOO_NARROW = 0.05
#: One above this means a deviation that is surely several times that of the ELBO's optimum.
_TOO_WIDE = 50.0
#: The curvature is a sum over the rows, which a few parts estimate well enough.
_MOST_PARTS = 4

_CURE = "Centre and scale the columns, or use AutoMultivariateNormal."


def check_width(problem: Problem, is_under_elbo: bool) -> Verdict:
    """Judge the guide's spread against the posterior's.

    :param is_under_elbo: Whether the ELBO has trained it. Our losses widen a guide on purpose.
    """
    draws, gradients = list[Tensor](), list[Tensor]()
    parts = problem.data.kept.of_at_most(_MOST_PARTS).parts
    with exploring(problem.state):
        while not draws or len(draws) < _DRAWS_PER_LATENT * len(draws[0]) + _SPARE_DRAWS:
            problem.tick()
            state, gradient = torch.get_rng_state(), torch.zeros(())
            try:
                for part in parts:
                    torch.set_rng_state(state)
                    with part.running() as call:
                        draw, own = _draw_and_gradient(call)
                    gradient = gradient + part.share * own
            except Exception as error:
                if not is_invalid_here(error):
                    raise
                return Verdict(None, "the guide's correlations could not be tested.")
            if len(draw) > _MOST_LATENTS:
                return Verdict(None, "there are too many latents to test the guide's correlations.")
            draws.append(draw)
            gradients.append(gradient)
    centred = torch.stack(draws) - torch.stack(draws).mean(0)
    loss_per_nat = problem.size.loss_per_nat * float(problem.elbo.kl_weight)
    product = centred.T @ torch.stack(gradients) / (len(draws) * loss_per_nat)
    if not product.isfinite().all():
        return Verdict(None, "the guide's correlations could not be tested.")
    sizes = torch.linalg.eigvals(product).abs()
    if is_under_elbo and sizes.max() > _TOO_WIDE:
        return Verdict(False, f"the guide is far wider than the posterior. {_CURE}")
    if sizes.min() > _TOO_NARROW:
        return Verdict(True)
    return Verdict(  # the guide's form may be the reason, or not
        None,
        "the guide is far narrower than the posterior in some direction, and its correlations "
        f"may have stalled. {_CURE}",
    )


def _draw_and_gradient(call: Call) -> tuple[Tensor, Tensor]:
    """The guide's random values as one vector, and the gradient of minus their log posterior."""
    guide = poutine.trace(call.guide).get_trace(*call.args, **call.kwargs)
    model = poutine.trace(poutine.replay(call.model, guide)).get_trace(*call.args, **call.kwargs)
    log_density: Any = prune_subsample_sites(model).log_prob_sum()
    values: list[Tensor] = []
    site: Any
    for _, site in prune_subsample_sites(guide).iter_stochastic_nodes():
        if isinstance(core(site["fn"]), dist.Delta):  # which holds the change of variables
            log_density = log_density - (site["scale"] * site["fn"].log_prob(site["value"])).sum()
        elif site["value"].requires_grad:
            values.append(site["value"])
    gradients = torch.autograd.grad(-log_density, values, materialize_grads=True)
    return _flat(values), _flat(gradients)


def _flat(tensors: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])
