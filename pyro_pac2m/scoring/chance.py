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
from pyro_pac2m.scoring.outcomes import as_real, read_outcome
from pyro_pac2m.scoring.request import Request, Rows
from pyro_pac2m.scoring.stream import Function, Stream
from pyro_pac2m.scoring.values import SiteValues

#: The chance is one number that scales a spread, so a rough estimate is enough. It comes from so
#: many draws, on a sample of at most so many batches, and of so many of each site's elements.
_DRAWS, _MOST_BATCHES, _MOST_ELEMENTS = 128, 16, 10_000
#: The main directions hold this share of the variance of the draws' means. The others are too
#: noisy to be judged from so few draws.
_MAIN_VARIANCE = 0.9


class Chance(NamedTuple):
    """How often a row must keep the shared draw, for sums of draws to count the fit's error."""

    value: float
    #: The digests of the parameters for which that holds, by name.
    parameters: dict[str, str | None]


def for_joint_draws(
    model: Function, guide: Function, sample: Batches, fraction: float, selection: Selection
) -> Origin:
    """The entries of a guide's origin that tell its predictions how far rows share a draw.

    :param sample: Some of the training rows.
    :param fraction: Their share of all the training rows.
    :param selection: Which sites and plates count as data.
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
    """How often a row must keep the shared draw, from a sample of the training data.

    :param selection: Which sites and plates count as data.
    """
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
    """Predict the sample twice under the same parameters, and hold the means against its values."""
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
        first = SiteValues(stream, _some_elements)
        second = SiteValues(stream, _some_elements)
        stream.feed(first)
        stream.with_other_noise().feed(second)

    parts = []
    for one, other in zip(first.batches, second.batches, strict=True):
        for name, key in one:
            if key == "moments" and (name, key) in other:
                weight = float(one[name, "weight"][0]) / fraction
                parts.append(_standardised(one[name, key], other[name, key], weight))
    if not parts:
        return Chance(1.0, digests)
    means, again, residuals = (torch.cat(tensors, -1) for tensors in zip(*parts, strict=True))
    return Chance(least_chance(means, again, residuals), digests)


def least_chance(means: Tensor, again: Tensor, residuals: Tensor) -> float:
    """The least chance p at which sums of draws count the noise once, and the fit's error once.

    That is ``p² = max_j (2 Σ_i w_ji² z_i² - 1) / λ_j``. Here j runs over the main principal
    directions of the means, with the variances λ_j and the unit vectors w_j, and z_i are the
    residuals.

    :param means: ``[draws, elements]``, centred, and in units of the predictive deviation.
    :param again: The same under other noise of the rows' own, which so drops out of their products.
    :param residuals: Each element's, in the same units.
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
    """The centred means of both runs, and the residuals, in predictive deviations.

    :param first: The ``moments`` from :func:`_some_elements`, like ``second``.
    :param weight: For how many elements of the training data each one stands.
    """
    first = first.cpu().double()
    means, variances, observed = first.where(first.isfinite(), math.nan).unbind(1)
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
        if count % step == 0:
            sample.append(batch)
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
            return read_outcome(message, lift, draws=class_probs(message["fn"]) is not None)
        except NotImplementedError:  # a site with neither moments nor draws tells nothing
            return {}


def _some_elements(site: Site) -> dict[str, Tensor]:
    """Under ``moments``, the mean, variance and value of some elements, along dim 1.

    The ``weight`` says for how many of the site's elements each one stands.
    """
    found = site.extras
    if "observed" not in found:
        return {}
    observed = found["observed"][:1]
    if "mean" not in found:  # each class is a question of yes or no
        probs, observed = found["probs"], observed[..., None]
        is_chosen = observed == torch.arange(probs.shape[-1], device=probs.device)
        observed = as_real(is_chosen).where(observed.isfinite(), math.nan)
        found = {"mean": probs, "variance": probs * (1 - probs)}
    parts = [part.reshape(len(part), -1) for part in (found["mean"], found["variance"], observed)]
    if (count := observed.numel()) > _MOST_ELEMENTS:
        chosen = np.random.default_rng(0).choice(count, _MOST_ELEMENTS, replace=False)
        parts = [part[:, chosen] for part in parts]
    weight = torch.full((1,), max(1.0, count / _MOST_ELEMENTS), device="cpu")
    return {"moments": torch.stack(torch.broadcast_tensors(*parts), 1), "weight": weight}
