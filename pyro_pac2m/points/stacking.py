"""Joins the sites of separate runs along the particle dim."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyro_pac2m.points.plates import Plate, Plates, project
from pyro_pac2m.points.sites import Kind, Site

#: Data whose cells do not line up between the particles are pooled into this one point.
_POOL = (Plate("data that only some particles have", iteration=0),)
#: The attributes of a site that are joined in the same way.
_TENSORS = ("log_prob", "score_function", "entropy_term")


def stack(runs: list[list[Site]], counts: list[int]) -> list[Site]:
    """Join runs of ``counts`` particles each. Where a run lacks a site, its log-prob is zero."""
    if len(runs) == 1:
        return runs[0]
    columns: dict[tuple[bool, str, Kind], list[Site | None]] = {}
    for position, run in enumerate(runs):
        for site in run:
            key = (site.in_guide, site.name, site.kind)
            columns.setdefault(key, [None] * len(runs))[position] = site
    common_plates = set.intersection(*({s.plates for s in run if s.is_data} for run in runs))
    return [_stack_site(column, counts, common_plates) for column in columns.values()]


def same_values(first: Tensor | None, second: Tensor | None) -> bool:
    """Whether two tensors, or two Nones, are equal. NaN counts as equal to NaN."""
    if first is None or second is None or first.shape != second.shape:
        return first is second
    if first.data_ptr() == second.data_ptr() and first.stride() == second.stride():
        return True
    return bool(((first == second) | ((first != first) & (second != second))).all())


def _form(site: Site) -> object:
    """What must agree between runs for a site's cells to line up."""
    shape = None if site.log_prob is None else site.log_prob.shape[1:]
    return shape, [(plate, plate.dim) for plate in site.plates], site.enum_ids


def _stack_site(column: list[Site | None], counts: list[int], common_plates: set[Plates]) -> Site:
    """Join one site across the runs.

    :param column: The site in each run, or None where a run lacks it.
    :param common_plates: The plates in which every run has some data.
    """
    found = [site for site in column if site is not None]
    first, is_missing_somewhere = found[0], len(found) < len(column)
    varies = first.is_data and (
        is_missing_somewhere
        or any(site.varies for site in found)
        or not all(same_values(site.value, first.value) for site in found[1:])
        or not all(same_values(site.present, first.present) for site in found[1:])
    )
    # Points line up only if every particle has data in those very cells.
    has_common_cells = bool(first.plates) and first.plates in common_plates
    unmatched = is_missing_somewhere and first.is_data and not has_common_cells
    if unmatched or any(_form(site) != _form(first) for site in found[1:]):
        column = [site and _collapse(site) for site in column]
        first = next(site for site in column if site is not None)
    joined = replace(first, varies=varies, extras={})
    for name in _TENSORS:
        setattr(joined, name, _cat([site and getattr(site, name) for site in column], counts))
    if all(site and site.extras.keys() == first.extras.keys() for site in column):
        extras = {name: [site.extras[name] for site in column if site] for name in first.extras}
        joined.extras = {name: _cat(tensors, counts) for name, tensors in extras.items()}
    if first.log_prob is None:
        return joined

    like = first.log_prob[:1]
    if any(isinstance(s.scale, Tensor) or s.scale != first.scale for s in column if s):
        scales = [site and _filled(site.scale, like) for site in column]
        joined.scale = _cat(scales, counts)
    if first.is_data and (is_missing_somewhere or any(s.present is not None for s in column if s)):
        full = torch.ones_like(like, dtype=torch.bool)
        masks = [site and (full if site.present is None else site.present) for site in column]
        joined.present = _cat(masks, counts)
    return joined


def _filled(value: Tensor | float, like: Tensor) -> Tensor:
    return value if isinstance(value, Tensor) else torch.full_like(like, value)


def _cat(tensors: list, counts: list[int]) -> Any:
    """The runs' tensors along the particle dim, with zeros for None. None if all of them are."""
    like = next((tensor for tensor in tensors if tensor is not None), None)
    if like is None:
        return None
    blocks = []
    for tensor, count in zip(tensors, counts, strict=True):
        block = torch.zeros_like(like[:1]) if tensor is None else tensor
        blocks.append(block if len(block) == count else block.expand(count, *block.shape[1:]))
    return torch.cat(blocks)


def _collapse(site: Site) -> Site:
    """The site summed to one number a particle, for a shape that differs between particles."""
    if site.enum_ids:
        raise ValueError(
            f"Site '{site.name}' reads an enumerated variable, but its shape differs between "
            "particles, so that variable cannot be summed out. Sample it in the guide instead."
        )
    scale = site.scale if isinstance(site.scale, float) else 1.0
    relative = site.scale / scale

    def total(tensor: Tensor | None, factor: Tensor | float = relative) -> Tensor | None:
        return None if tensor is None else project(tensor * factor, (), ())

    return replace(
        site,
        plates=_POOL if site.is_data else (),
        log_prob=total(site.log_prob),
        entropy_term=total(site.entropy_term),
        score_function=total(site.score_function, 1.0),
        scale=scale,
        present=None,
        value=None,
        value_shape=None,
        extras={},
    )
