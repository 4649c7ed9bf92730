"""The table of effects."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m._runtime.arguments import checked_names, tail_of
from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.lock import exclusive
from pyro_pac2m.data.advice import advising
from pyro_pac2m.data.origin import batches_for
from pyro_pac2m.data.rows import joined
from pyro_pac2m.data.table import Table
from pyro_pac2m.points.labels import check_labelled_sites, element_labels
from pyro_pac2m.points.program import Call
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.scoring.plan import Plan
from pyro_pac2m.scoring.request import Rows
from pyro_pac2m.scoring.stream import Function, planned
from pyro_pac2m.tools.reports.density import Density, kept
from pyro_pac2m.tools.reports.sandwich import (
    Clusterings,
    Sandwich,
    clusterings_of,
    sandwich,
    t_quantile,
)

_MAX_ROWS, _BLOCK = 10_000, 500
# Of the differences that give a site's slopes, in the latents' deviations.
_STEP = 0.1


@exclusive
@torch.inference_mode(False)
def summary(
    model: Function,
    guide: Function,
    data: Any,
    *,
    loss: Any = None,
    groups: Any = None,
    prob: float = 0.9,
    sites: Iterable[str] | None = None,
    at: Any = None,
    labels: Mapping[str, Any] | None = None,
    data_plates: Iterable[str] | None = None,
    data_sites: Iterable[str] | None = None,
    convert: bool = True,
) -> pd.DataFrame:
    """The model's parameters, with standard errors that allow for a wrong model.

    It finds the ELBO's optimum itself, whichever loss trained the guide, and leaves the guide as it
    was. The frame has a row for each element of a site. ``estimate`` is its value at the latents'
    centre, ``se`` the standard error, ``lower`` and ``upper`` the ends of the interval, and
    ``spread`` the guide's own deviation.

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
    >>> _ = fit(model, guide, (x, y), seed=0)
    >>> list(summary(model, guide, (x, y)).columns)
    ['estimate', 'se', 'lower', 'upper', 'spread']

    :param data: All the data that trained the guide.
    :param loss: Only its ``kl_weight``, ``robustness``, ``data_plates`` and ``data_sites`` count.
    :param groups: A label for each row. Rows with the same label may depend on each other. Each
        column of a frame is one way of clustering.
    :param prob: The probability of the intervals.
    :param sites: By default every latent that the points share, and every deterministic site
        that does not follow the rows, such as a contrast or an average effect. With ``at``, those
        that do follow them.
    :param at: The model's arguments for the rows at which to take deterministic sites. One site
        with one value for each row gets the rows' index.
    :param labels: By site, names for its elements, such as ``{"weight": frame.columns}``.

    ``data_plates`` and ``data_sites`` serve Pyro's losses, since ours have their own.
    """
    tail, wanted = tail_of(prob), checked_names("sites", sites)
    frames = Table(batches := batches_for(guide, data, convert))
    with Restoring():
        density = Density(model, guide, kept(batches), loss, Selection.of(data_plates, data_sites))
        call, plan, rows = _place(density, guide, at, convert)
        shared, of_rows = _reportable(density, plan)
        names = list(dict.fromkeys(wanted or (shared if at is None else of_rows or shared)))
        offered = shared if at is None else shared + of_rows
        if not (names and set(offered).issuperset(names)):
            with_rows = f", and with at=rows also {of_rows[:30]}" if of_rows else ""
            raise ValueError(
                f"sites is {wanted}, but summary reports shared latents and deterministic sites. "
                f"Here those are {shared[:30]}{with_rows}."
            )
        check_labelled_sites(labels, offered)
        labels, only = batches.labels_in_order(labels), None if at is None else shared
        first = density.values(density.start.centre[None], names, call, only)
        _check_values(density, first, others=[] if at is not None else list(density.calls())[1:])
        index = _index(first, labels, plan, rows)

        def values(table: Tensor) -> Tensor:
            found = density.values(table, names, call, only)
            return torch.cat([found[n].reshape(len(table), -1).cpu().double() for n in names], 1)

        columns = _estimates(values, sandwich(density, _clusterings(density, frames, groups)), tail)
        columns["spread"] = values(density.guide_draws).std(0, correction=0)
    return pd.DataFrame({name: column.numpy() for name, column in columns.items()}, index)


def _estimates(values: Any, fitted: Sandwich, tail: float) -> dict[str, Tensor]:
    """The delta method. An interval's ends are the values at latents that lie on either side of
    the centre, in the direction that moves that value most, so they are within its support.
    """
    gaussian, covariance = fitted.gaussian, fitted.covariance()
    steps = torch.diag(torch.full_like(gaussian.centre, _STEP))
    near = values(gaussian.at(torch.cat([0 * steps[:1], steps, -steps])))
    estimate, (above, below) = near[0], near[1:].chunk(2)
    slopes = (above - below).T / (2 * _STEP)
    error = (slopes @ covariance * slopes).sum(1).sqrt()
    moves = slopes @ covariance * t_quantile(tail, fitted.degrees_of_freedom) / error[:, None]
    ends = estimate.repeat(3, 1)
    for start in range(0, len(moves), _BLOCK):
        own = slice(start, start + _BLOCK)
        found = values(gaussian.at(torch.cat([moves[own], -moves[own]]).nan_to_num(0.0)))
        ends[:2, own] = torch.stack([side[:, own].diagonal() for side in found.chunk(2)])
    # A step function, such as `a > 0`, is flat on one side at least.
    is_flat = ((above == estimate) | (below == estimate)).all(0)
    columns = {"se": error, "lower": ends.amin(0), "upper": ends.amax(0)}
    is_step = is_flat & (values(gaussian.at(torch.cat([steps, -steps]) * 40)) != estimate).any(0)
    return {"estimate": estimate} | {
        k: v.masked_fill(is_step, math.nan) for k, v in columns.items()
    }


def _place(density: Density, guide: Function, at: Any, convert: bool) -> tuple[Call, Plan, Any]:
    """The call in which to read the sites, its plan, and the index of the rows of ``at``."""
    if at is None:
        return next(density.calls()), density.plan, None
    index = Table(batches := batches_for(guide, at, convert, "at"))
    if (whole := kept(batches).single or joined(kept(batches), math.inf)) is None:
        raise TypeError("The batches of at differ in more than their rows. Pass one tuple.")
    call = density.call(whole)
    with advising(call.model, batches):
        plan, _ = planned(call, replace(density.request, rows=Rows.NEW))
    density.chunk = min(density.chunk, plan.largest_chunk)
    return call, plan, index.index(plan.num_rows)


def _reportable(density: Density, plan: Plan) -> tuple[list[str], list[str]]:
    """The shared latents and what the model derives from them; and what it derives for each row."""
    shared = density.asked.like.keys() - density.plan.local
    known = shared if plan is not density.plan else density.asked.like.keys()
    derived = [n for n, family in plan.families.items() if family == "Delta" and n not in plan.data]
    derived = [name for name in derived if plan.reads[name] <= known]
    of_rows = [name for name in derived if (name, "value") in plan.row_dims]
    return [n for n in plan.families if n in shared or n in {*derived} - {*of_rows}], of_rows


def _index(values: dict[str, Tensor], labels: Any, plan: Plan, rows: Any) -> Any:
    index = []
    for name, value in values.items():
        shape, dim = value.shape[1:], plan.row_dims.get((name, "value"))
        if rows is not None and dim is not None and shape[dim] == len(rows):
            if len(values) == 1 and value.numel() == len(rows):
                return rows
            axes = [rows if d == dim else None for d in range(-len(shape), 0) if shape[d] != 1]
            labels = {name: axes if len(axes) > 1 else axes[0] if axes else rows} | labels
        index += element_labels(name, shape, labels)
    return index


def _clusterings(density: Density, frames: Table, groups: Any) -> Clusterings:
    """For the points."""
    if groups is not None:
        first, last, count = density.locate()
    if groups is None or (last < 0).any():  # the model keeps its data to itself
        return clusterings_of(groups, frames, len(density.weights))
    found = clusterings_of(groups, frames, count)
    if any((codes[first] != codes[last]).any() for _, codes in found):
        raise ValueError("groups must give all the rows of one data point the same label.")
    return [(sign, codes[last]) for sign, codes in found]


def _check_values(density: Density, values: dict[str, Tensor], others: list[Call]) -> None:
    sizes = {name: value.numel() for name, value in values.items()}
    if sum(sizes.values()) > _MAX_ROWS:
        raise ValueError(
            f"The table would have more than {_MAX_ROWS:,} rows, most of them for "
            f"'{max(sizes, key=sizes.__getitem__)}'. Name fewer sites, or pass fewer rows as at."
        )
    for call in others:
        other = density.values(density.start.centre[None], values, call)
        for name in (name for name in values if not torch.equal(values[name], other[name])):
            raise ValueError(
                f"Site '{name}' differs from batch to batch. Pass all the rows at once, as a "
                "tuple, or leave it out of sites."
            )
