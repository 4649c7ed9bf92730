"""Makes each batch stand for all the data, unless the model does that itself.

A model does so with a plate's full size, with a ``poutine.scale`` by one number, or with weights
that fall as the batch grows. Weights that stay the same whatever the batch's size belong to the
rows. To tell these apart, the model is run once more with every row twice.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.scale_messenger import ScaleMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_pac2m._runtime.containers import map_arrays, picked
from pyro_pac2m._runtime.invalid import without_validation
from pyro_pac2m._runtime.messages import is_out_of_memory
from pyro_pac2m._runtime.pyro_runtime import HANDLERS
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.data.rows import doubled, longest
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.minibatch import SeededBatches
from pyro_pac2m.points.sites import Kind, Site
from pyro_pac2m.scoring.trial import Trial

#: The spread of the latents in the runs here. It is small, so that raw columns do not overflow.
_SPREAD = 1e-3
#: A constant scale above this share of the number of batches is taken to stand for them. It
#: is the size of the data over that of a batch, and the last batch may be nearly empty.
_LEAST_SHARE_OF_BATCHES = 0.5
#: The growth of a batch that has each row twice.
_DOUBLED = 2.0
#: Two sums in single precision are the same if they agree to this share.
_ROUNDING = 1e-4


class Rescale(Messenger):
    """Multiplies the scales of some sites by their own factors, and all others by ``of_rows``."""

    def __init__(self, of_priors: dict[str, float], of_rows: float) -> None:
        super().__init__()
        self._of_priors, self._of_rows = of_priors, of_rows

    def _pyro_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            msg["scale"] = msg["scale"] * self._of_priors.get(msg["name"], self._of_rows)


@dataclass(frozen=True)
class Scaling:
    """How a model weighs a batch against its priors. The defaults leave it as it is."""

    num_batches: int = 1
    #: The sites of the model and the guide that count once, however many batches there are.
    priors: frozenset[str] = frozenset()
    #: Those of them that lie inside the batch's own scale, as a Bayesian network's KL may.
    scaled_priors: frozenset[str] = frozenset()
    #: Whether the model's own scale makes a batch stand for all the data.
    is_scaled: bool = True
    #: Whether the rows' scale falls in proportion as the batch grows.
    follows_size: bool = True
    #: The latents that have a value for each row.
    row_latents: frozenset[str] = frozenset()
    #: Whether any of the guide's sites may need a factor. If not, a loss gets the guide itself.
    scales_guide: bool = False

    def share_of(self, batch: Batch) -> float:
        """In proportion to what the batch must count, for all rows to get the same weight."""
        return max(1, longest(batch)) if self.follows_size else 1

    def applied(self, call: Call, num_parts: int) -> Call:
        """The call with the model and the guide for data in so many parts, of one or more batches.

        Use the same two for all the parts, since an engine is chosen for each pair of objects.
        """
        of_rows, of_scaled_priors = float(num_parts), 1.0
        if self.is_scaled and self.follows_size:
            of_rows, of_scaled_priors = 1.0, 1 / num_parts
        elif self.is_scaled:
            of_rows, of_scaled_priors = num_parts / self.num_batches, 1 / self.num_batches
        of_priors = dict.fromkeys(self.priors, 1.0)
        of_priors |= dict.fromkeys(self.scaled_priors, of_scaled_priors)
        if {of_rows, *of_priors.values()} == {1.0}:
            return call
        handler = Rescale(of_priors, of_rows)
        guide = handler(call.guide) if self.scales_guide else call.guide
        return call._replace(model=handler(call.model), guide=guide)


class _Run(NamedTuple):
    """The model's sites in one run, by name."""

    sites: dict[str, Site]
    #: For each site, the product of the scales around it that are one number.
    scalars: dict[str, float]


def scaling_of(
    call: Call, other: Batch | None, num_batches: int | None, max_plate_nesting: float
) -> Scaling:
    """Find out how the model weighs its batches, or refuse where that cannot be known.

    :param call: On the first batch.
    :param other: Another batch, if there is one.
    :param num_batches: None for a stream.
    """
    trial = Trial(0, _SPREAD, max_plate_nesting=max_plate_nesting)
    with sandbox(call, 0), without_validation():
        with SeededBatches(0, 0) as minibatch:
            first = _run(trial, call)
        resized, growth = _resized_run(trial, call)
        second = None if other is None else _run(trial, Call(call.model, call.guide, *other))
        guided = _guide_sites(call)

    data = [n for n, site in first.sites.items() if _holds_rows(site, first, resized, second)]
    plates = _plates_of_rows(first, resized, data)
    row_latents = frozenset(
        name
        for name, site in first.sites.items()
        if site.kind in (Kind.LATENT, Kind.ENUMERATED)
        and (plates & _plate_names(site.frames) or _has_grown(site, resized))
    )
    with_density = {name for name, site in first.sites.items() if site.log_prob is not None}
    priors = {name: first.scalars[name] for name in with_density - {*data} - row_latents}
    # A plate that draws its rows from within the batch makes them stand for the batch alone.
    within_batch = set(minibatch.drawn) if resized else set()
    by_site = {
        name: _site_scaling(name, first, resized, growth, priors, within_batch, num_batches)
        for name in data
    }
    scaling = _agreed(by_site)

    if num_batches is None:
        # A model that takes only one number of rows has given its plate the size of the data.
        has_fixed_size = resized is None and growth > 0
        if scaling.scaled_priors or not (scaling.is_scaled or has_fixed_size):
            raise _stream_needs_its_size(data[0])
        return Scaling(row_latents=row_latents)
    of_guide = {name for name in guided.plates if not plates & guided.plates[name]}
    of_guide -= {*data, *row_latents}
    inner_scales = {priors[name] for name in scaling.scaled_priors}
    inner = {name for name in of_guide if guided.scalars[name] in inner_scales}
    is_all_prior = guided.plates.keys() <= of_guide and not (row_latents or scaling.scaled_priors)
    return replace(
        scaling,
        num_batches=num_batches,
        priors=frozenset(priors) | of_guide,
        scaled_priors=scaling.scaled_priors | inner,
        row_latents=row_latents,
        scales_guide=call.guide is not None and not is_all_prior,
    )


def _site_scaling(
    name: str,
    first: _Run,
    resized: _Run | None,
    growth: float,
    priors: dict[str, float],
    within_batch: set[str],
    num_batches: int | None,
) -> Scaling:
    """How the model weighs one data site. ``priors`` has the scale of each of its priors."""
    site, scalar = first.sites[name], first.scalars[name]
    if _is_a_mean_over_rows(site, resized, growth):
        return Scaling()
    scaled = Scaling(follows_size=_follows_size(site, resized, growth))
    scalar_changes = resized is not None and resized.scalars.get(name, scalar) != scalar
    has_full_size = any(p.ratio != 1 and p.name not in within_batch for p in site.plates)
    has_falling_weights = scaled.follows_size and not scalar_changes
    if has_full_size or has_falling_weights or not priors:
        return scaled
    alike = frozenset(prior for prior in priors if math.isclose(priors[prior], scalar))
    if alike and scalar > 1:
        return replace(scaled, scaled_priors=alike)
    relative = scalar / min(priors.values())
    if math.isclose(relative, 1):
        return replace(scaled, is_scaled=False)
    stands_for_batches = relative > max(1, _LEAST_SHARE_OF_BATCHES * (num_batches or 0))
    if not alike and (scaled.follows_size or stands_for_batches):
        return scaled
    if num_batches is None:
        raise _stream_needs_its_size(name)
    raise ValueError(
        f"The model scales '{name}' by {relative:g} against the prior of "
        f"'{min(priors, key=priors.__getitem__)}', and the data have {num_batches} batches. It is "
        "not known whether that scale stands for the other batches, or weighs the rows. Give the "
        "plate the size of all the data, as in pyro.plate(name, size, subsample_size=len(batch)). "
        "Every other scale then counts as it would on all the data at once."
    )


class _Scalars(Messenger):
    """Notes for each site the product of the scales around it that are one number."""

    def __init__(self) -> None:
        super().__init__()
        self.scalars: dict[str, float] = {}
        self.plates: dict[str, set[str]] = {}

    def _pyro_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            scales = [handler.scale for handler in HANDLERS if isinstance(handler, ScaleMessenger)]
            self.scalars[msg["name"]] = math.prod(
                float(s) for s in scales if not getattr(s, "ndim", 0)
            )
            self.plates[msg["name"]] = _plate_names(msg["cond_indep_stack"])


def _run(trial: Trial, call: Call) -> _Run:
    with _Scalars() as seen:
        sites = trial.run(call)
    return _Run({site.name: site for site in sites}, seen.scalars)


def _guide_sites(call: Call) -> _Scalars:
    with _Scalars() as seen:
        if call.guide is not None:
            poutine.trace(call.guide)(*call.args, **call.kwargs)
    return seen


def _resized_run(trial: Trial, call: Call) -> tuple[_Run | None, float]:
    """A run with each row twice, or else with half of the rows, and the factor between the sizes.

    The run is None if the model takes neither. The factor is zero if the arguments show no rows.
    """
    batch = Batch(call.args, call.kwargs)
    if not (num_rows := longest(batch)):
        return None, 0.0
    kept = np.arange(num_rows // 2)
    half = map_arrays(lambda a: picked(a, kept) if len(a) == num_rows else a, batch)
    tries = [(doubled(batch, num_rows), _DOUBLED), (half, len(kept) / num_rows)]
    for resized, growth in tries if len(kept) else tries[:1]:
        try:
            with SeededBatches(0, 0):
                return _run(trial, Call(call.model, call.guide, *resized)), growth
        except Exception as error:  # these arguments are ours, so the model may fail in any way
            if is_out_of_memory(error):
                raise
    return None, 1.0


def _holds_rows(site: Site, first: _Run, resized: _Run | None, second: _Run | None) -> bool:
    """Whether the site observes the batch, and not something that is the same for all batches."""
    if site.kind not in (Kind.OBSERVED, Kind.FACTOR) or site.log_prob is None:
        return False
    if resized is None and site.is_data:
        return True
    for run in filter(None, [resized, second]):
        other = run.sites[site.name].log_prob if site.name in run.sites else None
        if other is None or other.shape != site.log_prob.shape:
            return True
        if not torch.allclose(other, site.log_prob, equal_nan=True):
            return True
    # In a loop over the rows, a site stays the same when more rows follow it.
    return site.is_data and resized is not None and len(resized.sites) != len(first.sites)


def _plates_of_rows(first: _Run, resized: _Run | None, data: list[str]) -> set[str]:
    """The names of the plates that run over the batch's rows."""
    frames = {frame.name: frame for name in data for frame in first.sites[name].frames}
    if resized is None:
        return set(frames)
    others = {frame.name: frame for site in resized.sites.values() for frame in site.frames}
    sizes = {name: (frame.size, frame.full_size) for name, frame in others.items()}
    return {name for name, f in frames.items() if sizes.get(name) != (f.size, f.full_size)}


def _plate_names(frames: Any) -> set[str]:
    return {frame.name for frame in frames}


def _has_grown(site: Site, resized: _Run | None) -> bool:
    return resized is not None and resized.sites.get(site.name, site).size != site.size


def _follows_size(site: Site, resized: _Run | None, growth: float) -> bool:
    """Whether the site's scale has fallen by the factor by which the batch has grown."""
    if resized is None or site.name not in resized.sites:
        return False
    scale = _mean_scale(resized.sites[site.name])
    return math.isclose(scale * growth, _mean_scale(site), rel_tol=_ROUNDING)


def _is_a_mean_over_rows(site: Site, resized: _Run | None, growth: float) -> bool:
    """Whether twice the rows give the same total, as ``size * log_prob.mean()`` in a factor does.

    The model has then scaled the values themselves, so each batch stands for all the data.
    """
    other = resized.sites.get(site.name) if resized and growth == _DOUBLED else None
    if other is None or other.log_prob is None or site.log_prob is None:
        return False
    total, doubled_total = site.log_prob.sum().item(), other.log_prob.sum().item()
    return total != 0 and math.isclose(total, doubled_total, rel_tol=_ROUNDING)


def _mean_scale(site: Site) -> float:
    return float(site.scale.mean()) if isinstance(site.scale, Tensor) else site.scale


def _agreed(found: dict[str, Scaling]) -> Scaling:
    """What the data sites have in common. They must all be scaled, or none."""
    scaled = [name for name in found if found[name].is_scaled]
    if scaled and (unscaled := [name for name in found if name not in scaled]):
        raise ValueError(
            f"The model scales '{scaled[0]}' up to all the data, but not '{unscaled[0]}', so no "
            "one scale makes a batch stand for all. Give the plates of both the size of all the "
            "data, or neither."
        )
    return next(iter(found.values()), Scaling())


def _stream_needs_its_size(site: str) -> ValueError:
    return ValueError(
        f"The data are a stream whose length is not known, so a batch of '{site}' cannot be scaled "
        "up to all of them. Give the plate the size of all the data, as in pyro.plate(name, size, "
        "subsample_size=len(batch)), or pass the batches as a list."
    )
