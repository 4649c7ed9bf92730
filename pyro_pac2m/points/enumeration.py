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

#: To the contraction, the particles are one more plate.
_PARTICLES = "particles"


def sum_out(sites: list[Site], count: int) -> list[Site]:
    """Replace each set of sites that share enumerated variables with one site for their sum.

    The replaced sites stay in the list, without a density.

    :param count: The number of particles.
    """
    if not any(site.enum_ids for site in sites):
        return sites
    emptied = [replace(site, log_prob=None) if site.enum_ids else site for site in sites]
    return emptied + [_contract(linked, count) for linked in _components(sites)]


def _components(sites: list[Site]) -> list[list[Site]]:
    """The sets of sites that enumerated variables link, each in the order of the run."""
    components: list[tuple[set[int], list[int]]] = []
    for position, site in enumerate(sites):
        if site.enum_ids:
            ids, positions = set(site.enum_ids), [position]
            for their_ids, their_positions in [c for c in components if c[0] & ids]:
                components.remove((their_ids, their_positions))
                ids, positions = ids | their_ids, positions + their_positions
            components.append((ids, positions))
    return [[sites[p] for p in sorted(positions)] for _, positions in components]


def _contract(linked: list[Site], count: int) -> Site:
    """One site whose log-prob is the linked sites' sum, in each cell of the plates they share."""
    plates = compact(tuple(p for p in linked[0].plates if all(p in s.plates for s in linked)))
    data = [s for s in linked if s.is_data]
    _check_separate_points(linked, data, plates)
    symbols: dict[object, str] = {}

    def symbol(key: object) -> str:
        return symbols.setdefault(key, get_symbol(len(symbols)))

    tree: OrderedDict[frozenset[str], list[Tensor]] = OrderedDict()
    for site in linked:
        outer = symbol(_PARTICLES) + "".join(map(symbol, vectorised(site.plates)))
        term = _pack(site, count)
        setattr(term, DIM_NAMES, outer + "".join(map(symbol, site.enum_ids)))
        tree.setdefault(frozenset(outer), []).append(term)
    enum_symbols = {symbol(i) for site in linked for i in site.enum_ids}
    ((result,),) = contract_tensor_tree(tree, enum_symbols).values()
    names = getattr(result, DIM_NAMES)
    order = [names.index(symbol(key)) for key in (_PARTICLES, *vectorised(plates))]

    present = None
    if data and all(site.present is not None for site in data):
        present = result.new_zeros((count, *cell_shape(plates)), dtype=torch.bool)
        for site in data:
            assert site.present is not None
            present = present | project(site.present, site.plates, plates, torch.any)
    return Site(
        name=(data or linked)[0].name,
        in_guide=False,
        kind=Kind.OBSERVED if data else Kind.DENSITY,
        plates=plates,
        log_prob=result.permute(order),
        scale=_common_scale(linked, plates),
        present=present,
        summed_sites=tuple(site.name for site in linked),
        shape_fault=next((s.shape_fault for s in linked if s.shape_fault), None),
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


def _check_separate_points(linked: list[Site], data: list[Site], plates: Plates) -> None:
    """Refuse a sum that would turn plated data into a single point."""
    plated = next((site for site in data if site.plates), None)
    if plated is not None and not plates:
        shared = min((s for s in linked if s.kind is Kind.ENUMERATED), key=lambda s: len(s.plates))
        raise ValueError(
            f"The enumerated site '{shared.name}' cannot be summed out per data point, because "
            f"it ties together all the points of '{plated.name}' in plate "
            f"'{plated.plates[0].name}'. Sample '{shared.name}' in the guide instead, or move it "
            "into a plate of independent groups or sequences."
        )


def _common_scale(linked: list[Site], plates: Plates) -> Tensor | float:
    """The one scale that the linked sites have in each point. It refuses scales that differ."""
    first = linked[0]
    scales = [site.scale for site in linked]
    if all(isinstance(scale, float) and scale == first.scale for scale in scales):
        return first.scale
    # Tensor scales may differ between points, but not within one.
    extremes = [
        project(s.scale, s.plates, plates, reduce)
        if isinstance(s.scale, Tensor)
        else torch.tensor(s.scale, dtype=torch.float64, device="cpu")  # cast to the others' type
        for s in linked
        for reduce in (torch.amin, torch.amax)
    ]
    common = max(extremes, key=Tensor.dim)
    for position, extreme in enumerate(extremes):
        if not common.dim() or not bool(torch.isclose(extreme.to(common), common).all()):
            odd = next((s for s in linked if s.scale is not first.scale), linked[position // 2])
            raise ValueError(
                f"Sites '{first.name}' and '{odd.name}' share an enumerated variable but not "
                "their scale, so it cannot be summed out per data point. Subsample and scale "
                "only the plates that hold the enumerated site."
            )
    return common
