"""A guide's draws in the form that ArviZ reads."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pyro_pac2m._internals.interrupts import Restoring
from pyro_pac2m.data.origin import recall
from pyro_pac2m.isolation.random_state import Seeded
from pyro_pac2m.messages import warn
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.scoring.values import Values, prediction_stream
from pyro_pac2m.structure.distributions import widen
from pyro_pac2m.structure.sites import Kind, Site


def to_arviz(
    model: Function,
    guide: Function,
    data: Any,
    *,
    num_samples: int = 1000,
    from_prior: Iterable[str] | None = None,
    seed: int | None = None,
    past: Any = None,
    data_plates: Iterable[str] | None = None,
    data_sites: Iterable[str] | None = None,
    convert: bool = True,
) -> Any:
    """An ``xarray.DataTree`` for ArviZ 1.x, with one chain and the plates as named dims.

    Its groups are ``posterior``, ``posterior_predictive`` and ``log_likelihood``, all of the same
    draws, and ``observed_data``. Masked cells are NaN. PSIS-LOO does not apply to these draws: it
    assumes a Bayesian posterior, which a guide fitted to predict is not. Score held-out data
    instead.

    The arguments are those of :func:`predict`.
    """
    try:
        import xarray
    except ImportError as error:
        raise ImportError(
            "to_arviz needs xarray, the `arviz` extra of pyro-pac2m: pip install xarray"
        ) from error
    request = Request.of("prior", data_plates, data_sites, from_prior)
    with Restoring(), Seeded(seed):
        stream = prediction_stream(model, guide, data, num_samples, request, past, convert)
        stream.feed(values := Values(stream, _groups))
        found = values.result()
    recipe = stream.survey.recipe
    if recall(guide) is None and from_prior is None and (local := recipe.from_prior):
        warn(
            f"'{min(local)}' is a local latent, so it is drawn from its prior, as for new points. "
            "If these are the training data, pass past=data to get the guide's values."
        )
    groups: dict[str, dict[str, Any]] = {}
    for (group, name), tensor in found.items():
        dims, array = _labelled(values.sites[name], tensor[:num_samples].cpu(), group)
        is_data = group == "observed_data"
        variable = (dims, array[0]) if is_data else (["chain", "draw", *dims], array[None])
        groups.setdefault(group, {})[name] = variable
    datasets = {group: xarray.Dataset(variables) for group, variables in groups.items()}
    numbered = {
        g: d.assign_coords({k: range(n) for k, n in d.sizes.items()}) for g, d in datasets.items()
    }
    return xarray.DataTree.from_dict(numbered)


def _groups(site: Site) -> dict[str, Tensor]:
    is_data = site.kind is Kind.OBSERVED or (site.kind is Kind.FACTOR and bool(site.plates))
    if not is_data or site.log_prob is None:
        is_shown = "value" in site.extras and site.kind is not Kind.FACTOR
        return {"posterior": site.extras["value"]} if is_shown else {}
    groups = {"log_likelihood": site.log_prob}
    if "draw" in site.extras:
        draw = groups["posterior_predictive"] = site.extras["draw"]
        if not site.varies:  # as a residual does
            groups["observed_data"] = site.extras["value"][0].expand(draw.shape[1:])[None]
    if site.present is not None:
        for group in groups.keys() - {"posterior_predictive"}:
            present = widen(site.present[:1], groups[group].dim() - site.present.dim())
            groups[group] = torch.where(present, groups[group], math.nan)
    return groups


def _labelled(site: Site, tensor: Tensor, group: str) -> tuple[list[str], Any]:
    """The names of the dims after the first, and the array without those that only pad."""
    event_dims = 0 if group == "log_likelihood" else site.event_dims
    plates = {frame.dim - event_dims: frame.name for frame in site.frames if frame.dim}
    is_kept = [
        dim in plates or dim >= -event_dims or tensor.shape[dim] > 1
        for dim in range(1 - tensor.dim(), 0)
    ]
    dims = [dim for dim, kept in zip(range(1 - tensor.dim(), 0), is_kept, strict=True) if kept]
    others = [dim for dim in dims if dim not in plates]
    names = [plates[d] if d in plates else f"{site.name}_dim_{others.index(d)}" for d in dims]
    return names, tensor.reshape(len(tensor), *(tensor.shape[dim] for dim in dims)).numpy()
