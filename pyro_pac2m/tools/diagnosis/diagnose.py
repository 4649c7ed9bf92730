"""The diagnosis of a trained guide."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.lock import exclusive
from pyro_pac2m._runtime.messages import first_line
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m.data.origin import batches_for
from pyro_pac2m.points.labels import check_labelled_sites
from pyro_pac2m.points.outcomes import is_discrete
from pyro_pac2m.scoring.calibration import curve
from pyro_pac2m.scoring.evaluate import evaluate_stream
from pyro_pac2m.scoring.plan import Plan
from pyro_pac2m.scoring.preparing import in_eval_mode, modules_in_training
from pyro_pac2m.scoring.request import Request, Rows
from pyro_pac2m.scoring.stream import Function, Stream, plan_call
from pyro_pac2m.tools.diagnosis import expansion
from pyro_pac2m.tools.diagnosis.gains import gains
from pyro_pac2m.tools.diagnosis.result import Diagnosis, Findings
from pyro_pac2m.tools.diagnosis.surface import CannotApply, Surface
from pyro_pac2m.tools.joint.joining import in_few_calls, kept

_COLUMNS = ["gain", "spread", "p_value"]
#: The test's level, and the fewest points for which its p-values mean anything.
_LEVEL, _LEAST_POINTS = 0.05, 20
#: So many of the worst points are listed, or all the outliers if those are more.
_WORST = 10
#: An outlier lies this many nats below the median point, and this many times as far as all but a
#: share of the points do.
_OUTLIER_NATS, _OUTLIER_FACTOR, _OUTLIER_SHARE = 12.0, 4.0, 0.03
#: Log-likelihoods that are multiples of this are rounded too coarsely for second differences.
_COARSE_NATS = 1 / 16


@exclusive
@torch.inference_mode(False)
def diagnose(
    model: Function,
    guide: Function,
    data: Any,
    *,
    num_samples: int = 300,
    seed: int | None = 0,
    converged: bool | None = None,
    data_plates: Iterable[str] | None = None,
    data_sites: Iterable[str] | None = None,
    convert: bool = True,
    labels: Mapping[str, Any] | None = None,
) -> Diagnosis:
    """Test whether some latent wants to vary from point to point, as a second-order loss lets it.

    An ordinary Trace_ELBO fit will do. The guide and its parameters stay as they are.

    >>> import pyro, torch
    >>> from pyro.distributions import Normal
    >>> from pyro.infer.autoguide import AutoNormal
    >>> def model(x, y=None):
    ...     slope = pyro.sample("slope", Normal(0.0, 3.0))
    ...     with pyro.plate("rows", len(x)):
    ...         pyro.sample("y", Normal(slope * x, 1.0), obs=y)
    >>> x = torch.linspace(1, 2, 200)
    >>> y = x * (1 + 3 * torch.randn(200))  # the slope varies from row to row
    >>> from pyro_pac2m import fit
    >>> guide = AutoNormal(model)
    >>> _ = fit(model, guide, (x, y), loss=pyro.infer.Trace_ELBO(), num_steps="auto")
    >>> diagnose(model, guide, (x, y)).suspects
    ['slope']

    :param data: The training data.
    :param num_samples: The draws for the worst points and the calibration.
    :param converged: Whether the training had converged, if you know. The verdict also says if
        the guide's centre lies far from the best one.
    :param labels: Names for the elements of sites, such as ``{"weight": frame.columns}``.

    The other arguments are those of :func:`log_likelihood`.
    """
    request = Request.of("prior", data_plates, data_sites, None, rows=Rows.TRAINING, locates=True)
    batches = kept(batches_for(guide, data, convert))
    with Restoring(), Seeded(seed):
        whole = in_few_calls(model, guide, batches)
        stream = Stream(model, guide, whole, num_samples, request)
        check_labelled_sites(labels, stream.plan.supports)
        labels = batches.labels_in_order(labels)
        evaluation = evaluate_stream(stream)
        scores = evaluation.pointwise.cpu().double()
        findings = Findings(len(scores), converged)
        try:
            if len(scores) < _LEAST_POINTS and not stream.plan.weighted:
                raise CannotApply(
                    f"the data form {len(scores)} points, and it needs {_LEAST_POINTS}"
                )
            _note_model(stream.plan, findings)
            with torch.enable_grad(), in_eval_mode(modules_in_training(stream.pair), request):
                table, outliers = _test(Surface(stream), findings, labels)
        except (CannotApply, NotImplementedError) as error:
            findings.obstacle = first_line(error)
            table, outliers = pd.DataFrame(columns=_COLUMNS, dtype=float), _outliers(scores)
        worst = _worst_points(stream, scores, outliers)
    if batches.is_shuffled:
        worst = worst.rename_axis("shuffled row")
    findings.outliers = worst.index[worst["is_outlier"]]
    text = findings.verdict(table)
    return Diagnosis(table, findings.suspects, worst, text, curve(evaluation.sums))


def _note_model(plan: Plan, findings: Findings) -> None:
    """Note what the verdict says of the model, and stop if a latent is local already."""
    for name in sorted(plan.local):
        if name in plan.guided or not is_discrete(plan.supports[name]):
            raise CannotApply(f"'{name}' already varies from point to point")
    findings.families = {plan.families[name] for name in plan.data}
    findings.weighted = min(plan.weighted, default=None)


def _test(
    surface: Surface, findings: Findings, labels: Mapping[str, Any] | None
) -> tuple[pd.DataFrame, Tensor]:
    """The table, and which points are outliers."""
    weights = surface.weights
    findings.num_points = round(float(weights.sum()))
    if findings.num_points < _LEAST_POINTS or (findings.weighted and weights.frac().any()):
        raise CannotApply(
            f"the scale of '{findings.weighted}' does not count {_LEAST_POINTS} or more whole rows "
            "(without poutine.scale, each point counts once)"
        )
    twins = [part.log_lik for part in surface.parts(surface.centre.expand(2, -1), 2)]
    if not all(torch.allclose(first, second, equal_nan=True) for first, second in twins):
        raise CannotApply("the likelihood is random even for fixed latents, as under dropout")
    candidates, directions = expansion.candidates_of(surface, labels)
    start = expansion.first_expansion(surface, directions)
    # A difference of two large numbers is a multiple of their last digit.
    if ((start.log_lik / _COARSE_NATS).frac().eq(0) & start.log_lik.ne(0)).double().mean() > 0.5:
        raise CannotApply(
            "the log-likelihoods are rounded too coarsely, as with huge counts (use float64)"
        )
    candidates += expansion.group_effects(candidates, start)
    # The likelihood does not read a hyperparameter, so nothing asks that to vary or to move.
    is_free = start.units.isfinite()
    candidates = [candidate for candidate in candidates if is_free[candidate.rows].any()]
    if not candidates:
        raise CannotApply("the likelihood reads no continuous latent")
    for whole in (candidate for candidate in candidates if candidate.is_large):
        is_free[whole.rows], findings.has_whole_sites = False, True
    base = expansion.refitted(surface, directions, is_free, start)
    findings.centre_gap, findings.num_free = base.value - start.value, int(is_free.sum())

    gain, spread = gains(surface, directions, is_free, base, candidates)
    p_value = _p_values(base, candidates, gain, weights)
    columns = dict(zip(_COLUMNS, (gain.numpy(), spread.numpy(), p_value.numpy()), strict=True))
    table = pd.DataFrame(columns, index=[candidate.label for candidate in candidates])
    table = table.sort_values("gain", ascending=False, kind="stable")
    if table["p_value"].min() < _LEVEL:
        is_suspect = (table["p_value"] < _LEVEL) & (table["gain"] >= table["gain"].iloc[0] / 2)
        findings.suspects = [table.index[0], *table.index[1:][is_suspect.iloc[1:]]]

    outliers = _outliers(base.log_lik)
    if outliers.any():
        rest = expansion.refitted(surface, directions, is_free, base, weights * ~outliers)
        smallest = expansion.p_values(rest, candidates, weights * ~outliers).min()
        findings.rest_fits = bool(smallest * len(candidates) >= _LEVEL)
    return table, outliers


def _p_values(
    base: expansion.Expansion, candidates: list[expansion.Candidate], gain: Tensor, weights: Tensor
) -> Tensor:
    """Corrected for the number of candidates.

    Under a right model, twice the gain is zero half of the time, and otherwise χ² with one degree
    of freedom. That test keeps its level where the score test does not, as in small networks. A
    large site's gain is too rough for it, so that gets the better of the two.
    """
    of_gains = torch.special.erfc(gain.sqrt()) / 2
    of_both = 2 * of_gains.minimum(expansion.p_values(base, candidates, weights))
    is_large = torch.tensor([candidate.is_large for candidate in candidates], device="cpu")
    return (len(gain) * of_both.where(is_large & (gain > 1), of_gains)).clamp(max=1)


def _outliers(scores: Tensor) -> Tensor:
    """For each point, whether it lies far below all but a few of the others."""
    depth = scores.median() - scores
    usual = np.quantile(depth.nan_to_num().numpy(), max(0, 1 - max(_OUTLIER_SHARE, 2 / len(depth))))
    return scores.isinf() | (depth > max(_OUTLIER_NATS, _OUTLIER_FACTOR * usual))


def _worst_points(stream: Stream, scores: Tensor, outliers: Tensor) -> pd.DataFrame:
    """The table of the worst points, by their rows if each has one, and else by their positions."""
    rows, offset, unit = [], 0, "row"
    for number, call in enumerate(stream.calls()):
        plan = plan_call(call, stream.request)[0] if number else stream.plan
        assert plan.located is not None
        found, count = plan.located.rows, plan.located.num_points
        rows.append(offset + (found[0] if found else torch.arange(count, device="cpu")))
        offset += plan.num_rows if found else count
        unit = unit if found else "point"
    index = torch.cat(rows).numpy() if sum(map(len, rows)) == len(scores) else None
    table = pd.DataFrame({"score": scores.numpy(), "is_outlier": outliers.numpy()}, index=index)
    table = table.rename_axis(unit).sort_values(["is_outlier", "score"], ascending=[False, True])
    return table.head(max(_WORST, int(outliers.sum())))
