"""Sums the model's enumerated latents out, point by point, with Pyro's contraction."""

from collections import OrderedDict
from dataclasses import replace

import torch
from opt_einsum import get_symbol
from pyro.ops.contract import contract_tensor_tree
from torch import Tensor

from pyro_pac2m._runtime.pyro_runtime import DIM_NAMES
from pyro_pac2m.points.plates import Plates, cell_shape, compact, project, vectorised
from pyro_pac2m.points.sites import Kind, Site

_PARTICLES = "particles"


def sum_out(sites: list[Site], count: int) -> list[Site]:
    """Replace each set of sites that share enumerated variables with one site for their sum.

    The members stay in the list, without a density.
    """
    if not any(site.enum_ids for site in sites):
        return sites
    emptied = [replace(site, log_prob=None) if site.enum_ids else site for site in sites]
    return emptied + [_contract(members, count) for members in _components(sites)]


def _components(sites: list[Site]) -> list[list[Site]]:
    components: list[tuple[set[int], list[int]]] = []
    for position, site in enumerate(sites):
        if site.enum_ids:
            ids, positions = set(site.enum_ids), [position]
            for linked in [c for c in components if c[0] & ids]:
                components.remove(linked)
                ids, positions = ids | linked[0], positions + linked[1]
            components.append((ids, positions))
    return [[sites[p] for p in sorted(positions)] for _, positions in components]


def _contract(members: list[Site], count: int) -> Site:
    plates = compact(tuple(p for p in members[0].plates if all(p in m.plates for m in members)))
    data = [m for m in members if m.is_data]
    _check(members, data, plates)
    symbols: dict[object, str] = {}

    def symbol(key: object) -> str:
        return symbols.setdefault(key, get_symbol(len(symbols)))

    tree: OrderedDict[frozenset[str], list[Tensor]] = OrderedDict()
    for member in members:
        outer = symbol(_PARTICLES) + "".join(map(symbol, vectorised(member.plates)))
        term = _pack(member, count)
        setattr(term, DIM_NAMES, outer + "".join(map(symbol, member.enum_ids)))
        tree.setdefault(frozenset(outer), []).append(term)
    enum_symbols = {symbol(i) for member in members for i in member.enum_ids}
    ((result,),) = contract_tensor_tree(tree, enum_symbols).values()
    names = getattr(result, DIM_NAMES)
    order = [names.index(symbol(key)) for key in (_PARTICLES, *vectorised(plates))]

    present = None
    if data and all(member.present is not None for member in data):
        present = result.new_zeros((count, *cell_shape(plates)), dtype=torch.bool)
        for member in data:
            assert member.present is not None
            present = present | project(member.present, member.plates, plates, torch.any)
    return Site(
        name=(data or members)[0].name,
        in_guide=False,
        kind=Kind.OBSERVED if data else Kind.DENSITY,
        plates=plates,
        log_prob=result.permute(order),
        scale=_common_scale(members, plates),
        present=present,
        summed_sites=tuple(member.name for member in members),
        shape_fault=next((m.shape_fault for m in members if m.shape_fault), None),
    )


def _pack(site: Site, count: int) -> Tensor:
    """The log-prob as ``[particles, *plates, *enumerated variables]``."""
    log_prob = site.log_prob
    assert log_prob is not None
    dims = range(1 - log_prob.dim(), 0)
    enum_dims = [dim for dim in dims if log_prob.shape[dim] > 1][: len(site.enum_ids)]
    kept = [plate.dim for plate in site.plates if plate.dim is not None] + enum_dims
    log_prob = log_prob.permute(0, *kept, *(dim for dim in dims if dim not in kept))
    shape = log_prob.shape[1 : 1 + len(kept)]
    return log_prob.reshape(len(log_prob), *shape, -1).sum(-1).expand(count, *shape)


def _check(members: list[Site], data: list[Site], plates: Plates) -> None:
    plated = next((member for member in data if member.plates), None)
    if plated is not None and not plates:
        shared = min((m for m in members if m.kind is Kind.ENUMERATED), key=lambda m: len(m.plates))
        raise ValueError(
            f"The enumerated site '{shared.name}' cannot be summed out per data point, because "
            f"it ties together all the points of '{plated.name}' in plate "
            f"'{plated.plates[0].name}'. Sample '{shared.name}' in the guide instead, or move it "
            "into a plate of independent groups or sequences."
        )


def _common_scale(members: list[Site], plates: Plates) -> Tensor | float:
    first = members[0]
    scales = [member.scale for member in members]
    if all(isinstance(scale, float) and scale == first.scale for scale in scales):
        return first.scale
    # Tensor scales may differ between points, but not within one.
    bounds = [
        project(m.scale, m.plates, plates, reduce)
        if isinstance(m.scale, Tensor)
        else torch.tensor(m.scale, dtype=torch.float64, device="cpu")
        for m in members
        for reduce in (torch.amin, torch.amax)
    ]
    common = max(bounds, key=Tensor.dim)
    for position, bound in enumerate(bounds):
        if not common.dim() or not bool(torch.isclose(bound.to(common), common).all()):
            odd = next((m for m in members if m.scale is not first.scale), members[position // 2])
            raise ValueError(
                f"Sites '{first.name}' and '{odd.name}' share an enumerated variable but not "
                "their scale, so it cannot be summed out per data point. Subsample and scale "
                "only the plates that hold the enumerated site."
            )
    return common
