"""The table of effects."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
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
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.labels import check_labelled_sites, element_labels
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.scoring.plan import Plan
from pyro_pac2m.scoring.request import Rows
from pyro_pac2m.scoring.stream import Function, plan_call
from pyro_pac2m.tools.joint.joining import kept
from pyro_pac2m.tools.reports.clusters import ways_of
from pyro_pac2m.tools.reports.density import Density
from pyro_pac2m.tools.reports.estimates import LatentErrors, estimates
from pyro_pac2m.tools.reports.method import fitted_normal, structure_for
from pyro_pac2m.tools.reports.multilevel.draws import error_draws
from pyro_pac2m.tools.reports.multilevel.errors import Multilevel
from pyro_pac2m.tools.reports.sandwich import Sandwich, t_quantile

#: The table may have so many rows, or so many for each latent if that is more. The slopes of every
#: row in every direction must fit in memory.
_MOST_ROWS, _ROWS_PER_LATENT = 10_000, 3
#: In a multilevel model, the errors of all that reads the groups come from so many draws, which
#: leave them 4% of noise. A site with more elements takes its intervals' ends from the draws too.
_ERROR_DRAWS = 256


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
        that do follow them. A ``pyro.param`` of the model can be named too.
    :param at: The model's arguments for the rows at which to take deterministic sites. One site
        with one value for each row gets the rows' index.
    :param labels: By site, names for its elements, such as ``{"weight": frame.columns}``.

    ``data_plates`` and ``data_sites`` serve Pyro's losses, since ours have their own.
    """
    tail, wanted = tail_of(prob), checked_names("sites", sites)
    frames = Table(batches := batches_for(guide, data, convert), [groups])
    with Restoring():
        density = Density(model, guide, batches, loss, Selection.of(data_plates, data_sites))
        structure = structure_for(density)
        place = _place(density, guide, at, convert)
        names, offered = _chosen_sites(density, place, wanted)
        check_labelled_sites(labels, offered)
        examples = place.values_by_site(density.guide_draws[:1], names)
        _check_values(density, place, examples)
        index = _index(examples, batches.labels_in_order(labels), place.plan, place.rows)
        ways = _ways_of_points(density, frames, groups)

        fitted = fitted_normal(density, structure, ways)
        if isinstance(fitted, Multilevel):
            columns = _multilevel_estimates(fitted, ways, place, examples, tail)
        else:
            columns = _estimates(fitted, place, names, tail)
        columns["spread"] = place.values(density.guide_draws, names).std(0, correction=0)
    return pd.DataFrame({name: column.numpy() for name, column in columns.items()}, index)


@dataclass(frozen=True)
class _Place:
    """The call in which the sites are read: that of ``at``, or else the first training batch."""

    density: Density
    call: Call
    plan: Plan
    #: The index of the rows of ``at``, and the latents that keep their values there. Without
    #: ``at``, both are None.
    rows: pd.Index | None = None
    known: list[str] | None = None

    def values_by_site(self, table: Tensor, names: list[str]) -> dict[str, Tensor]:
        """The sites' values at each row of the table."""
        found = self.density.joint.values(table, names, self.call, self.known)
        return {name: found[name] for name in names}

    def values(self, table: Tensor, names: list[str]) -> Tensor:
        """The same side by side, as ``[rows of the table, elements]``."""
        found = self.values_by_site(table, names).values()
        return torch.cat([value.reshape(len(table), -1).cpu().double() for value in found], 1)


def _place(density: Density, guide: Function, at: Any, convert: bool) -> _Place:
    joint = density.joint
    if at is None:
        return _Place(density, next(joint.calls()), density.plan)
    frames = Table(batches := batches_for(guide, at, convert, "at"))
    fixed = kept(batches)
    if (whole := fixed.single or joined(fixed, math.inf)) is None:
        raise TypeError("The batches of at differ in more than their rows. Pass one tuple.")
    call = joint.call(whole)
    with advising(call.model, batches):
        plan, _ = plan_call(call, replace(density.request, rows=Rows.NEW))
    joint.chunk = min(joint.chunk, plan.largest_chunk)
    return _Place(density, call, plan, frames.index(plan.num_rows), _of_no_point(density))


def _of_no_point(density: Density) -> list[str]:
    """The latents that do not belong to a single data point."""
    return [name for name in density.columns.latents if name not in density.plan.local]


def _chosen_sites(
    density: Density, place: _Place, wanted: tuple[str, ...] | None
) -> tuple[list[str], list[str]]:
    """The sites to report, and all those that could be."""
    plan, known = place.plan, set(density.columns.latents if place.known is None else place.known)
    derived = [n for n, family in plan.families.items() if family == "Delta" and n not in plan.data]
    derived = [name for name in derived if plan.reads[name] <= known]
    of_rows = [name for name in derived if (name, "value") in plan.row_dims]
    reportable = {*_of_no_point(density), *derived} - {*of_rows}
    shared, parameters = (
        [name for name in plan.families if name in reportable],
        [*density.parameters],
    )
    at_rows = [] if place.rows is None else of_rows
    names = list(dict.fromkeys(wanted or at_rows or shared or parameters))
    offered = shared + parameters + at_rows
    if not (names and set(offered).issuperset(names)):
        with_rows = f", and with at=rows also {of_rows[:30]}" if of_rows else ""
        raise ValueError(
            f"sites is {wanted}, but summary reports shared latents, parameters and deterministic "
            f"sites. Here those are {(shared + parameters)[:30]}{with_rows}."
        )
    return names, offered


def _estimates(fitted: Sandwich, place: _Place, names: list[str], tail: float) -> dict[str, Tensor]:
    """For sites that move only along the sandwich's noise."""
    errors = LatentErrors(fitted.gaussian.centre, fitted.gaussian.scale.T, fitted.covariance())
    quantile = t_quantile(tail, fitted.degrees_of_freedom)
    return estimates(partial(place.values, names=names), errors, quantile)


def _multilevel_estimates(
    fitted: Multilevel, ways: list[Tensor], place: _Place, examples: dict[str, Tensor], tail: float
) -> dict[str, Tensor]:
    """Sites that read only shared latents have exact errors, and the others get draws."""
    shared = set(fitted.structure.shared_keys)
    # The plan knows which latents a site reads, but not which parameters.
    are_parameters_shared = shared.issuperset(fitted.density.parameters.values())

    def is_shared(name: str) -> bool:
        if name in fitted.density.parameters:
            return fitted.density.parameters[name] in shared
        if name in fitted.density.columns.examples:
            return name in shared
        return are_parameters_shared and place.plan.reads[name] <= shared

    small = [name for name, value in examples.items() if value.numel() <= _ERROR_DRAWS]
    exact = [name for name in examples if is_shared(name) and examples[name].numel() <= _MOST_ROWS]
    parts = [(exact, _estimates(fitted.sandwich, place, exact, tail))] if exact else []
    if others := [name for name in examples if name not in exact]:
        draws = error_draws(fitted, ways, _ERROR_DRAWS)
        covariance = draws.new_ones(len(draws)).diag() / len(draws)
        errors = LatentErrors(fitted.position.centre, draws, covariance)
        quantile = t_quantile(tail, fitted.sandwich.degrees_of_freedom)
        for is_small in (True, False):
            if names := [name for name in others if (name in small) == is_small]:
                values = partial(place.values, names=names)
                parts.append((names, estimates(values, errors, quantile, has_own_ends=is_small)))

    columns = {}
    for column in parts[0][1]:
        by_site: dict[str, Tensor] = {}
        for names, found in parts:
            sizes = [examples[name].numel() for name in names]
            by_site |= zip(names, found[column].split(sizes), strict=True)
        columns[column] = torch.cat([by_site[name] for name in examples])
    return columns


def _index(values: dict[str, Tensor], labels: Any, plan: Plan, rows: Any) -> Any:
    """The table's index: a label for each element, or the rows' own index for one value of each."""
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


def _ways_of_points(density: Density, frames: Table, groups: Any) -> list[Tensor]:
    """For each column of ``groups``, a code for each point."""
    if groups is None:
        return []
    first, last, count = density.locate()
    if (last < 0).any():  # the model keeps its data to itself, so the labels are the points' own
        return ways_of(groups, frames, len(last))
    ways = ways_of(groups, frames, count)
    if any((codes[first] != codes[last]).any() for codes in ways):
        raise ValueError("groups must give all the rows of one data point the same label.")
    return [codes[last] for codes in ways]


def _check_values(density: Density, place: _Place, examples: dict[str, Tensor]) -> None:
    """Refuse a table that is too long, and sites that depend on the batch that is read."""
    sizes = {name: value.numel() for name, value in examples.items()}
    most = max(_MOST_ROWS, _ROWS_PER_LATENT * density.columns.size)
    if sum(sizes.values()) > most:
        raise ValueError(
            f"The table would have more than {most:,} rows, most of them for "
            f"'{max(sizes, key=sizes.__getitem__)}'. Name fewer sites, or pass fewer rows as at."
        )
    for call in list(density.joint.calls())[1:] if place.rows is None else ():
        other = density.joint.values(density.guide_draws[:1], examples, call)
        for name in (name for name in examples if not torch.equal(examples[name], other[name])):
            raise ValueError(
                f"Site '{name}' differs from batch to batch. Pass all the rows at once, as a "
                "tuple, or leave it out of sites."
            )
