"""The table of effects."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m._runtime.arguments import checked_names
from pyro_pac2m._runtime.autograd import without_hooks
from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m._runtime.tensors import tensor_of
from pyro_pac2m.data.origin import batches_for
from pyro_pac2m.data.table import Table
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.engines.runner import Runner
from pyro_pac2m.points.labels import check_labelled_sites, element_labels
from pyro_pac2m.points.points import Points
from pyro_pac2m.points.program import Call, Program, Tracer
from pyro_pac2m.points.roles import Role, Selection
from pyro_pac2m.points.sites import Kind, Lift, Site
from pyro_pac2m.scoring.intervals import limits, tail_of, variance_of_sum
from pyro_pac2m.scoring.plan import Plan
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.tools.reports.derivatives import jacobian
from pyro_pac2m.tools.reports.mirrored import mirrored
from pyro_pac2m.tools.reports.sandwich import MAX_PARAMETERS, Sandwich, pointwise

# The draws for the means, those of them that also give the slopes, and the most in one run.
_DRAWS, _SLOPE_DRAWS, _CHUNK = 4096, 512, 1024
_ELEMENTS = 4_000_000


def summary(
    model: Function,
    guide: Function,
    data: Any,
    *,
    loss: Any,
    groups: Any = None,
    prob: float = 0.9,
    sites: Iterable[str] | None = None,
    labels: Mapping[str, Any] | None = None,
    data_plates: Iterable[str] | None = None,
    data_sites: Iterable[str] | None = None,
    convert: bool = True,
) -> pd.DataFrame:
    """Estimates, with standard errors that allow for a wrong model and a mean-field guide.

    The frame has a row for each element of a site. ``estimate`` is its mean under the guide, ``se``
    the standard error of that mean, ``lower`` and ``upper`` the ends of the interval, and
    ``spread`` the guide's own deviation. Under a log link and one of our losses, ``estimate`` need
    not be the ELBO's coefficient.

    >>> import pyro, torch
    >>> from pyro.distributions import Normal
    >>> from pyro.infer.autoguide import AutoNormal
    >>> from pyro_pac2m import fit
    >>> def model(x, y=None):
    ...     slope = pyro.sample("slope", Normal(0.0, 3.0))
    ...     with pyro.plate("rows", len(x)):
    ...         pyro.sample("y", Normal(slope * x, 1.0), obs=y)
    >>> x, guide = torch.linspace(0, 1, 50), AutoNormal(model)
    >>> y = 2 * x + torch.randn(50)
    >>> result = fit(model, guide, (x, y), num_steps="auto", seed=0)
    >>> list(summary(model, guide, (x, y), loss=result.loss).columns)
    ['estimate', 'se', 'lower', 'upper', 'spread']

    :param data: All the data that trained the guide.
    :param loss: The loss that trained it: one of ours, or ``Trace_ELBO()``.
    :param groups: A label for each row. Rows with the same label may depend on each other.
    :param prob: The probability of the intervals.
    :param sites: By default every latent that the points share, and every deterministic site
        outside the data's plates, such as a contrast or an average effect.
    :param labels: By site, names for its elements, such as ``{"weight": frame.columns}``.

    ``data_plates`` and ``data_sites`` serve ``Trace_ELBO``, since our losses have their own.
    """
    tail, wanted = tail_of(prob), checked_names("sites", sites)
    loss = pointwise(loss, Selection.of(data_plates, data_sites))
    frames = Table(batches := batches_for(guide, data, convert))
    with Restoring():
        sandwich = Sandwich(model, guide, batches.fixed(), loss)
        codes = _clusters(sandwich, frames, groups)
        offered = _reportable(sandwich.points, sandwich.plan)
        check_labelled_sites(labels, offered)
        labels = batches.labels_in_order(labels)
        if not (offered and set(offered).issuperset(wanted or ())):
            raise ValueError(
                "summary reports shared latents, and deterministic sites outside the data's "
                f"plates. Here those are {offered[:30]}, and sites is {wanted}."
            )
        with without_hooks(sandwich.params), torch.enable_grad():
            values, slopes = _draw(sandwich, list(dict.fromkeys(wanted or offered)))
    index = [row for name, v in values.items() for row in element_labels(name, v.shape[1:], labels)]
    draws = torch.cat([value.reshape(len(value), -1) for value in values.values()], 1).double()
    influence = sandwich.influence(slopes, index)
    error = (variance_of_sum(influence.of_points, codes) + influence.of_prior).sqrt()
    estimate, spread = draws.mean(0), draws.std(0, correction=0)
    error[(slopes == 0).all(1) & (spread > 0)] = torch.nan  # a step function, such as `a > 0`
    columns = {"estimate": estimate, "se": error, **limits(estimate, error, tail), "spread": spread}
    return pd.DataFrame({name: column.numpy() for name, column in columns.items()}, index)


def _clusters(sandwich: Sandwich, frames: Table, groups: Any) -> Tensor:
    """A code for each point."""
    if groups is not None:
        first, last, count = sandwich.locate()
    if groups is None or (last < 0).any():  # the model keeps its data to itself
        return frames.clusters(groups, len(sandwich.weights))
    codes = frames.clusters(groups, count)
    if (codes[first] != codes[last]).any():
        raise ValueError("groups must give all the rows of one data point the same label.")
    return codes[last]


def _reportable(points: Points, plan: Plan) -> list[str]:
    """The guide's shared latents, and what the model derives from them for all rows at once."""
    placements = [p for p in points.layout.placements if not p.site.in_guide]
    shared = {p.site.name for p in placements if p.role is Role.PARAMETER} & plan.guided
    data_plates = {plate.name for key in points.layout.groups for plate in key}

    def is_derived(site: Site) -> bool:
        is_of_rows = (site.name, "value") in plan.row_dims
        is_outside = data_plates.isdisjoint(frame.name for frame in site.frames) and not is_of_rows
        is_known = plan.enumerated.isdisjoint(plan.reads.get(site.name, ()))
        return site.kind is Kind.DENSITY and site.is_point_mass and is_outside and is_known

    return [p.site.name for p in placements if p.site.name in shared or is_derived(p.site)]


@dataclass(frozen=True)
class _KeepsValues(Tracer):
    names: frozenset[str]

    def finish(self, site: Site, message: Any, lift: Lift) -> None:
        if site.name in self.names:
            site.extras["value"] = lift(tensor_of(message["value"]), 0)


def _draw(sandwich: Sandwich, names: list[str]) -> tuple[dict[str, Tensor], Tensor]:
    """The sites' values under the guide, and the Jacobian of their means in its parameters."""
    width = max(sandwich.points.weight.numel(), 20 * sum(p.numel() for p in sandwich.params))
    settings = Settings(
        max(2, min(_CHUNK, _ELEMENTS // width)),
        is_training=False,
        reports_loop=False,
        allows_plate=False,
    )
    runner = Runner(Program(_KeepsValues(frozenset(names), validates=False)), settings)

    def run(call: Call, number: int) -> dict[str, Tensor]:
        with mirrored(number % 2 == 1), sandbox(call, number // 2):
            particles = runner.run(call)
        found = {site.name: site.extras["value"] for site in particles.sites if site.extras}
        if lacking := [name for name in names if name not in found]:
            raise ValueError(f"Only some draws have '{lacking[0]}'. Leave it out of sites.")
        return {name: found[name].expand(particles.count, *found[name].shape[1:]) for name in names}

    first, *others = sandwich.calls()
    runs, slopes = [], []
    for number in range(2 * -(-_DRAWS // (2 * settings.num_particles))):
        is_sloped = number // 2 * 2 * settings.num_particles < _SLOPE_DRAWS
        with torch.set_grad_enabled(is_sloped):
            values = run(first, number)
        runs.append({name: value.detach().cpu() for name, value in values.items()})
        if number == 0:
            _check_values(values, (run(call, 0) for call in others))
        if is_sloped:
            means = [(1.0 * value).mean(0).flatten() for value in values.values()]
            widths = [value.numel() for value in values.values()]
            parts = (jacobian(m, sandwich.params, w) for m, w in zip(means, widths, strict=True))
            slopes.append(torch.cat([part.cpu().double() for part in parts]))
    return {name: torch.cat([r[name] for r in runs]) for name in names}, torch.stack(slopes).mean(0)


def _check_values(values: dict[str, Tensor], of_others: Iterable[dict[str, Tensor]]) -> None:
    sizes = {name: value[0].numel() for name, value in values.items()}
    if sum(sizes.values()) > MAX_PARAMETERS:
        raise ValueError(
            f"The table would have more than {MAX_PARAMETERS:,} rows, most of them for "
            f"'{max(sizes, key=sizes.__getitem__)}'. Name the sites that you want in sites."
        )
    for other in of_others:
        for name in (name for name in values if not torch.equal(values[name], other[name])):
            raise ValueError(
                f"Site '{name}' differs from batch to batch. Pass all the rows at once, as a "
                "tuple, or leave it out of sites."
            )
