"""The exact check of whether a model reads its rows the same, together and apart.

Batches may be joined, and folds may be sliced, only where it does. It does not if a row's time is
its position, if a row reads its neighbours, or if the model centres a column by itself.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_pac2m._runtime.autograd import quiet_gradients
from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m._runtime.messages import is_out_of_memory
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.engines.precision import tolerance_for
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.enumeration import sum_out
from pyro_pac2m.points.run import ENOUGH_DRAWS
from pyro_pac2m.points.sites import Kind
from pyro_pac2m.scoring.trial import Trial

#: So many draws of the latents must agree. One alone might hide a difference by chance.
_NUM_DRAWS = 2
#: The spreads of the draws that are tried in turn, until enough are valid. Columns in large units
#: overflow unless the weights are small, and some models are valid only near their priors (None).
_SPREADS = (0.5, 0.5, 1e-3, 1e-3, 1e-6, 1e-6, 1e-9, 1e-9, *[None] * ENOUGH_DRAWS)
#: A gradient's rounding is judged by so many times the sizes of the parts' sums, since the terms of
#: those cancel, and by this share of the largest, for entries whose terms cancel altogether.
_TERMS_OVER_SUM, _SHARE_OF_LARGEST = 10, 0.1


class _Likelihood(NamedTuple):
    """What one run gave."""

    #: By site, the log-likelihoods of its cells, where masked cells have zero.
    of_points: dict[str, Tensor]
    #: By site, the total of a factor outside all plates, which may be a sum over the rows.
    of_factors: dict[str, Tensor]


def are_separable(whole: Call, parts: Sequence[Call], of_rows: Collection[str] = ()) -> bool:
    """Whether one call on all the rows gives each point the likelihood that its part gives it.

    The gradients must agree too, since a value hides a term whose coefficient is zero for now.
    Scales do not count, nor do priors. A site that is the same in every call, such as a fixed
    calibration, counts once. The answer is False if the model cannot take these arguments.

    :param whole: Its rows are those of the parts, in their order.
    :param of_rows: The latents that have a value for each row.
    """
    num_agreed = 0
    with torch.inference_mode(False), sandbox(whole), torch.enable_grad():
        for trial in trials(of_rows):
            try:
                if not _agree(trial, whole, parts):
                    return False
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                # Rows that we have joined or cut may make the model fail in any way. The caller
                # then leaves them as they were, where an error of the model's own shows again.
                if not is_invalid_here(error):
                    return False
                continue
            num_agreed += 1
            if num_agreed == _NUM_DRAWS:
                return True
    return False


def trials(of_rows: Collection[str] = ()) -> Iterator[Trial]:
    """Draws of the latents, to be tried until the model is valid at one.

    :param of_rows: The latents that have a value for each row.
    """
    return (Trial(seed, spread, of_rows) for seed, spread in enumerate(_SPREADS))


def _agree(trial: Trial, whole: Call, parts: Sequence[Call]) -> bool:
    """Whether the points' log-likelihoods and the gradients agree at this one draw."""
    together = _likelihood(trial, whole)
    gradients_together = _gradients(together, inputs := trial.inputs)
    # The sum of the parts' gradients, and of their sizes, by which rounding is judged.
    gradients = [torch.zeros_like(gradient) for gradient in gradients_together]
    sizes = [torch.zeros_like(gradient.abs()) for gradient in gradients_together]
    apart: list[dict[str, Tensor]] = []
    # A site that is the same in all calls does not read the rows, and counts in the first alone.
    ends = (_likelihood(trial, part) for part in (parts[0], parts[-1]))
    fixed = set.intersection(*(_same_sites(together, likelihood) for likelihood in ends))
    for part in parts:
        likelihood = _likelihood(trial, part)
        own = _without(fixed, likelihood) if apart else likelihood
        for total, size, gradient in zip(gradients, sizes, _gradients(own, inputs), strict=True):
            total += gradient
            size += gradient.abs()
        if not fixed <= _same_sites(together, likelihood):
            return False
        of_points = _without(fixed, likelihood).of_points
        apart.append({name: log_lik.detach() for name, log_lik in of_points.items()})
    rows = _without(fixed, together)
    if not (rows.of_points or rows.of_factors):  # the model takes its data from elsewhere
        return False
    return _points_agree(rows.of_points, apart) and all(
        map(_gradients_agree, gradients_together, gradients, sizes)
    )


def _likelihood(trial: Trial, call: Call) -> _Likelihood:
    """The data's log-likelihoods in one run. Raises FloatingPointError if one is not finite."""
    found = _Likelihood({}, {})
    for site in sum_out(trial.run(call), 1):
        if site.log_prob is not None and site.kind in (Kind.OBSERVED, Kind.FACTOR):
            if not site.log_prob.isfinite().all():
                raise FloatingPointError(f"the likelihood of '{site.name}' is not finite")
            (found.of_points if site.is_data else found.of_factors)[site.name] = site.log_prob
    return found


def _without(names: set[str], likelihood: _Likelihood) -> _Likelihood:
    kept = ({name: t for name, t in sites.items() if name not in names} for sites in likelihood)
    return _Likelihood(*kept)


def _same_sites(first: _Likelihood, second: _Likelihood) -> set[str]:
    ours, theirs = first.of_points | first.of_factors, second.of_points | second.of_factors
    return {name for name in ours.keys() & theirs.keys() if _close(ours[name], theirs[name])}


def _gradients(likelihood: _Likelihood, inputs: list[Tensor]) -> list[Tensor]:
    total = sum(log_prob.sum() for sites in likelihood for log_prob in sites.values())
    if not (inputs and isinstance(total, Tensor) and total.requires_grad):
        return [torch.zeros_like(tensor) for tensor in inputs]
    gradients = [gradient.to_dense() for gradient in quiet_gradients(total, inputs)]
    if not all(gradient.isfinite().all() for gradient in gradients):
        raise FloatingPointError("a gradient of the likelihood is not finite")
    return gradients


def _points_agree(together: dict[str, Tensor], apart: list[dict[str, Tensor]]) -> bool:
    if all(part.keys() == together.keys() for part in apart):
        return all(_joins_up(together[name], [part[name] for part in apart]) for name in together)
    # A loop names its sites by their position, and makes them in the order of the rows.
    flat = [[t.flatten() for t in sites.values()] for sites in (together, *apart)]
    return bool(flat[0]) and _joins_up(torch.cat(flat[0]), [t for part in flat[1:] for t in part])


def _joins_up(whole: Tensor, parts: list[Tensor]) -> bool:
    """Whether the parts, joined along one of their dims, give the whole."""
    for dim in range(whole.dim()):
        others = {(part.dim(), part.shape[:dim], part.shape[dim + 1 :]) for part in (whole, *parts)}
        if len(others) == 1 and _close(whole, torch.cat(parts, dim)):
            return True
    return False


def _close(first: Tensor, second: Tensor) -> bool:
    tolerance = tolerance_for(first)
    return first.shape == second.shape and torch.allclose(first, second, tolerance, tolerance)


def _gradients_agree(together: Tensor, apart: Tensor, size: Tensor) -> bool:
    """Whether the whole's gradient is the sum of the parts'. ``size`` sums their magnitudes."""
    if not size.numel():
        return True
    tolerance = tolerance_for(size) * (_TERMS_OVER_SUM * size + _SHARE_OF_LARGEST * size.max())
    return bool(((together - apart).abs() <= tolerance).all())
