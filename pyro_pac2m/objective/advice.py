"""Says when a loss cannot help, and where a bad value came from."""

import torch

from pyro_pac2m._runtime.messages import first_line
from pyro_pac2m.bounds import log_mean_exp
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.objective.mean_term import ELBO_PER_MEAN_WEIGHT
from pyro_pac2m.objective.objective import Estimate, Objective
from pyro_pac2m.objective.terms import Summands
from pyro_pac2m.points.analysis import analyse
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.roles import Role
from pyro_pac2m.points.sites import Kind, Site

#: Robust weights are too concentrated if their effective number falls below this share.
_LEAST_SHARE = 0.1
#: Among fewer points than this, one can take nearly all the weight by chance.
_LEAST_POINTS = 8
#: Particles agree if their log-likelihoods differ by no more than rounding in single precision.
_AGREEMENT = 1e-6
#: After running out of memory, advise this many times fewer particles at a time.
_CHUNK_DIVISOR = 4
#: An ensemble has collapsed if it beats its average member by less than this, in nats per point.
_LEAST_GAIN = 0.002


def why_no_gain(call: Call, estimate: Estimate) -> str | None:
    """Why this loss will do little or nothing beyond the ELBO, with the cure. Otherwise None."""
    points = estimate.points
    data = [p for p in points.layout.placements if p.role is Role.DATA]
    if not data:
        return (
            "The model has no data, so this loss is the plain ELBO. Pass the observations to "
            "pyro.sample(..., obs=...), or name a likelihood's pyro.factor in data_sites=[...]."
        )
    name = data[0].site.name
    if _particles_agree(call, estimate):
        return (
            f"All particles give '{name}' the same likelihood, so this loss is the plain ELBO. "
            "The guide is a point estimate (AutoDelta, AutoLaplaceApproximation), or the model "
            "integrates its latents out (a Gaussian-likelihood GP). Use a guide with spread, such "
            "as AutoNormal or AutoEnsemble, over latents that the likelihood reads."
        )
    is_subsampled = any(p.ratio != 1 for plates in points.layout.groups.values() for p in plates)
    if points.weight.numel() == 1 and not is_subsampled:
        return (
            f"All the data at '{name}' form one point, so there is little to gain over the ELBO. "
            "If the likelihood factorises, declare that with pyro.plate, or name finer plates in "
            "data_plates=[...]."
        )
    return None


def _particles_agree(call: Call, estimate: Estimate) -> bool:
    """Whether the particles give the data the same likelihood, now and whatever they draw."""
    points, sites, setup = estimate.points, estimate.particles.sites, estimate.particles.setup
    log_lik = points.log_lik.detach()
    if setup.ensemble_size or not torch.allclose(log_lik, log_lik[:1], rtol=_AGREEMENT, atol=0):
        return False
    # They may agree only for now, as under a layer that starts at zero, or on a masked batch.
    description = analyse(setup, call)
    guided = {site.name for site in sites if site.in_guide}
    random: set[str] = set()
    for site in sites:
        is_drawn_here = site.kind is Kind.LATENT and (site.in_guide or site.name not in guided)
        if is_drawn_here and (not site.is_point_mass or random & description.of(site)):
            random.add(site.name)
    readers = (p.site for p in points.layout.placements if p.group is not None)
    return bool(points.weight.any()) and not any(
        site.name in random or random & description.of(site) for site in readers
    )


def stand_in_message(estimate: Estimate, objective: Objective) -> str | None:
    """A message if ``mean_weight`` acts as an ``elbo_weight``, and otherwise None."""
    if estimate.why_no_mean_term is None:
        return None
    return (
        f"mean_weight={objective.mean_weight:g} acts as elbo_weight="
        f"{ELBO_PER_MEAN_WEIGHT * objective.mean_weight:g} here, because "
        f"{estimate.why_no_mean_term}."
    )


def log_max_message(estimate: Estimate, log_max: float) -> str:
    """Names the point that lies furthest above ``log_max``."""
    points = estimate.points
    assert estimate.is_too_likely is not None
    best = points.log_lik.detach().amax(0)
    worst = int(best.where(estimate.is_too_likely, -torch.inf).argmax())
    group = next(key for key, span in points.spans.items() if span.start <= worst < span.stop)
    members = [p for p in points.layout.placements if p.group == group]
    name = next(p.site.name for p in members if p.role is Role.DATA)
    has_locals = any(p.role is Role.LOCAL for p in members)
    return (
        f"A point at site '{name}' has log-likelihood {best[worst].item():.6g}"
        + (" (with log p - log q of its local latents)" if has_locals else "")
        + f", above log_max={log_max:g}. Raise log_max, or leave it at None."
    )


def nan_message(sites: list[Site]) -> str:
    """Pyro's warning about a NaN loss, with the sites to blame."""
    with_density = [site for site in sites if site.log_prob is not None]
    names = [s.name for s in with_density if s.scaled().isnan().any()]
    names = names or [s.name for s in with_density if s.scaled().isinf().any()]
    where = ", ".join(f"'{name}'" for name in dict.fromkeys(names))
    return "Encountered NaN: loss" + (f", from the log-prob at site {where}" if where else "")


def memory_message(error: Exception, settings: Settings) -> str:
    """The message for a step that ran out of memory, with a ``particle_chunk`` to try."""
    held = min(settings.num_particles, settings.chunk or settings.num_particles)
    cure = f"Pass particle_chunk={max(1, held // _CHUNK_DIVISOR)}, or use" if held > 1 else "Use"
    return (
        f"A step that holds {held} particles at a time ran out of memory ({first_line(error)}). "
        f"{cure} smaller batches or fewer particles."
    )


def collapse_message(summands: Summands) -> str | None:
    """A message if an ensemble's members have come to predict alike, and otherwise None."""
    gains = log_mean_exp(summands.log_lik) - summands.log_lik.mean(0)
    if not (summands.weight * gains).sum() < _LEAST_GAIN * summands.weight.sum():
        return None
    return (
        "The ensemble's members have collapsed onto one fit, so this loss is the plain ELBO. "
        "Either the model is right, or PAC2Bayes does not push the members apart enough. "
        "PACmBayes(mean_weight=0) pushes harder."
    )


def concentration_message(summands: Summands, robustness: float) -> str | None:
    """A message if robustness has left nearly all the weight on a few points, and else None."""
    assert summands.factors is not None
    weight, robust = summands.weight, summands.weight * summands.factors
    before, after = (float(w.sum().square() / w.square().sum()) for w in (weight, robust))
    if not (before >= _LEAST_POINTS and after < 1 + _LEAST_SHARE * before):
        return None
    return (
        f"robustness={robustness:g} puts nearly all the weight on about {after:.1f} of these "
        f"{before:.0f} points, because their log-likelihoods lie far apart. Lower it: for points "
        "of many values, such as images, divide it by their number. If the fit has only just begun "
        "far from the data, raise it from zero during training."
    )
