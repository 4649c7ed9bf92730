"""Finds from the training rows how much of the guide's spread is the fit's own error."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_pac2m._runtime.containers import digest
from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.messages import first_line, is_out_of_memory
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m._runtime.sandbox import Quiet
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.origin import Origin
from pyro_pac2m.points.outcomes import class_probs, is_angle
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.points.sites import Lift, Site
from pyro_pac2m.scoring.outcomes import read
from pyro_pac2m.scoring.request import Request, Rows
from pyro_pac2m.scoring.stream import Function, Stream
from pyro_pac2m.scoring.values import Values

# So many draws are enough, of a sample of the batches and of each site's elements.
_DRAWS, _MOST_BATCHES, _MOST_ELEMENTS = 128, 16, 10_000
# The main directions hold this share of the variance of the draws' means.
_MAIN_VARIANCE = 0.9


class Chance(NamedTuple):
    """How often a row must keep the shared draw, for sums of draws to count the fit's error."""

    value: float
    #: The digests of the parameters for which that holds, by name.
    parameters: dict[str, str | None]


def for_joint_draws(
    model: Function, guide: Function, sample: Batches, fraction: float, selection: Selection
) -> Origin:
    """What a trained guide is to remember of its joint draws.

    :param sample: Some of the training rows, and ``fraction`` their share of all.
    """
    try:
        chance = _chance(model, guide, sample, fraction, selection, eval_mode=False)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        # The model has just been trained on these rows, so it fails only at being predicted. That
        # must not cost the user the fit, and a later prediction gives this reason.
        return {"why_no_chance": first_line(error)}
    return {"chance": chance.value, "chance_is_for": chance.parameters}


def chance_to_share(
    model: Function, guide: Function, train: Batches, selection: Selection, eval_mode: bool = False
) -> float:
    """The value of :class:`Chance`, from all the training data."""
    with Seeded(0, only_torch=True):
        sample, fraction = _sample_of(train)
    return _chance(model, guide, sample, fraction, selection, eval_mode).value


def digests_of(parameters: Mapping[str, Tensor]) -> dict[str, str | None]:
    """For each parameter, a digest of its values, which is the same in either precision."""
    return {name: digest(p if p.is_complex() else p.float()) for name, p in parameters.items()}


def _chance(
    model: Function,
    guide: Function,
    sample: Batches,
    fraction: float,
    selection: Selection,
    eval_mode: bool,
) -> Chance:
    keep = _Observed()
    request = Request("prior", selection, rows=Rows.TRAINING, replicates=False, predicts=True)
    request = replace(request, keep=keep, eval_mode=eval_mode)
    with Restoring(), Seeded(0, only_torch=True), Quiet():
        stream = Stream(model, guide, sample, _DRAWS, request)
        digests = digests_of(stream.plan.parameters)
        if stream.plan.of_rows:  # the rows are not independent
            return Chance(1.0, digests)
        if stream.plan.local & stream.plan.guided:  # whose values have seen the outcomes
            stream = Stream(model, guide, sample, _DRAWS, replace(request, rows=Rows.NEW))
        keep.is_on = True
        stream.feed(first := Values(stream, _some_elements))
        stream.with_other_noise().feed(second := Values(stream, _some_elements))
    parts = [
        _standardised(one[key], other[key], float(one[key[0], "weight"][0]) / fraction)
        for one, other in zip(first.batches, second.batches, strict=True)
        for key in one
        if key[1] == "moments" and key in other
    ]
    joined = [torch.cat(part, -1) for part in zip(*parts, strict=True)]
    return Chance(least_chance(*joined) if parts else 1.0, digests)


def least_chance(means: Tensor, again: Tensor, residuals: Tensor) -> float:
    """``p² = max_j (2 Σ_i w_ji² z_i² - 1) / λ_j``, over the means' main principal directions.

    A sum along any of those then counts the noise once, and the fit's error once. The two copies of
    the means, each ``[draws, elements]``, differ in the rows' own noise, which so drops out.
    """
    products = means @ again.T / len(means)
    variances, directions = torch.linalg.eigh((products + products.T) / 2)
    noise = (-variances[0]).clamp(min=0)  # only noise can make a variance negative
    variances, directions = variances.flip(0), directions.flip(1)
    signal = (variances - noise).clamp(min=0)
    is_main = signal.cumsum(0) - signal < _MAIN_VARIANCE * signal.sum()
    if not is_main.any():
        return 1.0
    main = directions[:, is_main].T
    squares = (main @ means) * (main @ again) / (len(means) * variances[is_main, None])
    needed = (2 * squares @ residuals.square() - 1) / signal[is_main]
    return math.sqrt(float(needed.max().clamp(0, 1)))


def _standardised(first: Tensor, second: Tensor, weight: float) -> tuple[Tensor, Tensor, Tensor]:
    """The centred means twice, and the residuals, in predictive deviations."""
    means, variances, observed = first.cpu().double().nan_to_num(*[math.nan] * 3).unbind(1)
    centre, again = means.nanmean(0), second[:, 0].cpu().double()
    means, again = ((each - centre).nan_to_num(0, 0, 0) for each in (means, again))
    deviation = (variances.nanmean(0) + means.square().mean(0)).sqrt()
    residuals, scale = (observed[0] - centre) / deviation, weight**0.5 / deviation
    is_usable = residuals.isfinite()
    return (means * scale)[:, is_usable], (again * scale)[:, is_usable], residuals[is_usable]


def _sample_of(train: Batches) -> tuple[Batches, float]:
    """Some evenly spaced batches, and their share of all."""
    if train.single is not None:
        return train, 1.0
    sample, step, count = [], 1, 0
    for batch in train.in_order():
        sample += [batch] * (count % step == 0)
        count += 1
        if len(sample) > _MOST_BATCHES:
            sample, step = sample[::2], 2 * step
    return Batches(sample, train.name, False), len(sample) / count


@dataclass
class _Observed:
    """The ``keep`` that reads each observed site, once the plan has been made."""

    is_on: bool = False

    def __call__(self, message: Any, site: Site, lift: Lift) -> dict[str, Tensor]:
        if not self.is_on or site.value is None or site.varies or is_angle(message["fn"]):
            return {}
        try:
            return read(message, lift, draws=class_probs(message["fn"]) is not None)
        except NotImplementedError:
            return {}


def _some_elements(site: Site) -> dict[str, Tensor]:
    """The ``moments`` and values of some elements, and for how many each one stands."""
    found = site.extras
    if "observed" not in found:
        return {}
    observed = found["observed"][:1]
    if "mean" not in found:  # each class is a question of yes or no
        probs, observed = found["probs"], observed[..., None]
        is_chosen = observed == torch.arange(probs.shape[-1], device=probs.device)
        observed = (1.0 * is_chosen).where(observed.isfinite(), math.nan)
        found = {"mean": probs, "variance": probs * (1 - probs)}
    parts = [part.reshape(len(part), -1) for part in (found["mean"], found["variance"], observed)]
    if (count := observed.numel()) > _MOST_ELEMENTS:
        chosen = np.random.default_rng(0).choice(count, _MOST_ELEMENTS, replace=False)
        parts = [part[:, chosen] for part in parts]
    weight = torch.full((1,), max(1.0, count / _MOST_ELEMENTS), device="cpu")
    return {"moments": torch.stack(torch.broadcast_tensors(*parts), 1), "weight": weight}
