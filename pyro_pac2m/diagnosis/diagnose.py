"""The diagnosis of a trained guide."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m._internals.interrupts import Restoring
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.origin import batches_for
from pyro_pac2m.diagnosis import expansion, verdict
from pyro_pac2m.diagnosis.gains import gains
from pyro_pac2m.diagnosis.result import Diagnosis
from pyro_pac2m.diagnosis.surface import CannotApply, Distributions, Surface
from pyro_pac2m.isolation.random_state import Seeded
from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.messages import first_line
from pyro_pac2m.scoring.calibration import curve
from pyro_pac2m.scoring.evaluate import score
from pyro_pac2m.scoring.layout import layout_of
from pyro_pac2m.scoring.locate import locate
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.stream import Function, Stream
from pyro_pac2m.scoring.values import Values
from pyro_pac2m.structure.analysis import record
from pyro_pac2m.structure.program import Call
from pyro_pac2m.structure.roles import Role
from pyro_pac2m.structure.sites import Kind

_COLUMNS = ["gain", "spread", "p_value"]
_LEVEL, _LEAST_POINTS = 0.05, 20
_WORST, _CENTRE_DRAWS = 10, 100
# An outlier lies this many nats below the median point, and this many times as far as all but a
# share of the points do.
_OUTLIER_NATS, _OUTLIER_FACTOR, _OUTLIER_SHARE = 12.0, 4.0, 0.03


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
) -> Diagnosis:
    """Test whether some latent wants to vary from point to point, as a second-order loss lets it.

    An ordinary Trace_ELBO fit will do. The guide and its parameters stay as they are.

    :param data: The training data.
    :param num_samples: The draws for the worst points and the calibration.
    :param converged: Whether the training had converged, if you know. The verdict also says if
        the guide's centre lies far from the best one.

    The other arguments are those of :func:`log_likelihood`.
    """
    request = Request.of("prior", data_plates, data_sites, None, is_training_data=True)
    batches = batches_for(guide, data, convert).fixed()
    with Restoring(), Seeded(seed):
        evaluation = score(model, guide, batches, num_samples, request, None)
        scores = evaluation.pointwise.cpu().double()
        findings = verdict.Findings(len(scores), converged)
        try:
            if len(scores) < _LEAST_POINTS:
                raise CannotApply(
                    f"the data form {len(scores)} points, and it needs {_LEAST_POINTS}"
                )
            surface = _surface(model, guide, batches, replace(request, replicates=False), findings)
            with sandbox([model, guide]), torch.enable_grad():
                table, outliers = _test(surface, findings)
        except (CannotApply, NotImplementedError) as error:
            findings.obstacle = first_line(error)
            table, outliers = pd.DataFrame(columns=_COLUMNS, dtype=float), _outliers(scores)
        worst = _worst_points(model, guide, batches, request, scores, outliers)
    if batches.is_shuffled:
        worst = worst.rename_axis("shuffled row")
    findings.outliers = worst.index[worst["is_outlier"]]
    text = findings.verdict(table)
    return Diagnosis(table, findings.suspects, worst, text, curve(evaluation.sums))


def _surface(
    model: Function, guide: Function, batches: Batches, request: Request, findings: verdict.Findings
) -> Surface:
    first = batches.like(batches.first(0))
    stream = Stream(model, guide, first, _CENTRE_DRAWS, replace(request, predicts=True))
    call, seen = Call(model, guide, *batches.first(0)), Distributions()
    program = replace(
        stream.survey.program, tracer=replace(stream.survey.recipe, weighs_guide=True)
    )
    with sandbox(call), seen:
        run, description, _ = record(program, call)
    guided = {site.name for site in run.sites if site.in_guide}
    layout = layout_of([site for site in run.sites if not site.in_guide], 1, description, request)
    for placement in (p for p in layout.placements if p.site.kind is Kind.LATENT):
        name = placement.site.name
        is_summed = name not in guided and seen.supports[name].is_discrete
        if placement.role is Role.LOCAL and not is_summed:
            raise CannotApply(f"'{name}' already varies from point to point")
    data = [p.site.name for p in layout.placements if p.role is Role.DATA]
    findings.families = {seen.families.get(name, "") for name in data}
    stream.feed(values := Values(stream, lambda s: s.extras if s.kind is Kind.LATENT else {}))
    draws = {name: value for (_, name), value in values.result().items() if name in guided}
    return Surface(model, batches, request, draws, seen.supports)


def _test(surface: Surface, findings: verdict.Findings) -> tuple[pd.DataFrame, Tensor]:
    """The table, and which points are outliers."""
    twins = [part[2] for part in surface.parts(surface.centre.expand(2, -1), 2)]
    if not all(torch.allclose(first, second, equal_nan=True) for first, second in twins):
        raise CannotApply("the likelihood is random even for fixed latents, as under dropout")
    candidates, directions = expansion.candidates_of(surface)
    start = expansion.first_expansion(surface, directions)
    # A difference of two large numbers is a multiple of their last digit.
    if ((16 * start.log_lik).frac().eq(0) & start.log_lik.ne(0)).double().mean() > 0.5:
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
    p_value = _p_values(base, candidates, gain)
    columns = dict(zip(_COLUMNS, (gain.numpy(), spread.numpy(), p_value.numpy()), strict=True))
    table = pd.DataFrame(columns, index=[candidate.label for candidate in candidates])
    table = table.sort_values("gain", ascending=False, kind="stable")
    if table["p_value"].min() < _LEVEL:
        is_suspect = (table["p_value"] < _LEVEL) & (table["gain"] >= table["gain"].iloc[0] / 2)
        findings.suspects = [table.index[0], *table.index[1:][is_suspect.iloc[1:]]]

    outliers = _outliers(base.log_lik)
    if outliers.any():
        rest = expansion.refitted(surface, directions, is_free, base, ~outliers)
        smallest = expansion.p_values(rest, candidates, ~outliers).min()
        findings.rest_fits = bool(smallest * len(candidates) >= _LEVEL)
    return table, outliers


def _p_values(
    base: expansion.Expansion, candidates: list[expansion.Candidate], gain: Tensor
) -> Tensor:
    """Corrected for the number of candidates.

    Under a right model, twice the gain is zero half of the time, and otherwise χ² with one degree
    of freedom. That test keeps its level where the score test does not, as in small networks. A
    large site's gain is too rough for it, so that gets the better of the two.
    """
    of_gains = torch.special.erfc(gain.sqrt()) / 2
    of_both = 2 * of_gains.minimum(expansion.p_values(base, candidates))
    is_large = torch.tensor([candidate.is_large for candidate in candidates], device="cpu")
    return (len(gain) * of_both.where(is_large & (gain > 1), of_gains)).clamp(max=1)


def _outliers(scores: Tensor) -> Tensor:
    depth = scores.median() - scores
    usual = np.quantile(depth.nan_to_num().numpy(), max(0, 1 - max(_OUTLIER_SHARE, 2 / len(depth))))
    return scores.isinf() | (depth > max(_OUTLIER_NATS, _OUTLIER_FACTOR * usual))


def _worst_points(
    model: Function,
    guide: Function,
    batches: Batches,
    request: Request,
    scores: Tensor,
    outliers: Tensor,
) -> pd.DataFrame:
    rows, offset, unit = [], 0, "row"
    for batch in batches:
        call = Call(model, guide, *batch)
        count = max((len(tensor) for tensor in call.tensors() if tensor.dim()), default=0)
        located = locate(call, request, count)
        rows.append(
            offset + (located.rows[0] if located.rows else torch.arange(located.num_points))
        )
        offset += count if located.rows else located.num_points
        unit = unit if located.rows else "point"
    index = torch.cat(rows).numpy() if sum(map(len, rows)) == len(scores) else None
    table = pd.DataFrame({"score": scores.numpy(), "is_outlier": outliers.numpy()}, index=index)
    table = table.rename_axis(unit).sort_values(["is_outlier", "score"], ascending=[False, True])
    return table.head(max(_WORST, int(outliers.sum())))
