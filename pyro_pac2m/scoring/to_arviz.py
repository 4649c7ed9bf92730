"""A guide's draws in the form that ArviZ reads."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.lock import exclusive
from pyro_pac2m._runtime.messages import warn
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m._runtime.tensors import tensor_of
from pyro_pac2m.points.distributions import widen
from pyro_pac2m.points.outcomes import is_discrete
from pyro_pac2m.points.sites import Kind, Site
from pyro_pac2m.scoring.joint_draws import Sharing, drawn, mixed
from pyro_pac2m.scoring.plan import Plan
from pyro_pac2m.scoring.replay import rows_of
from pyro_pac2m.scoring.request import Request, Rows
from pyro_pac2m.scoring.stream import Chunk, Function, Stream
from pyro_pac2m.scoring.values import Values, prediction_stream

#: By the key under which a tensor of a data site is kept, its group.
_GROUPS = {"log_prob": "log_likelihood", "draw": "posterior_predictive", "value": "observed_data"}
#: A variable of such a name would be taken for the dim's labels.
_OWN_DIMS = ("chain", "draw")


@exclusive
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
    per_row: bool | None = None,
    train: Any = None,
    eval_mode: bool = False,
) -> Any:
    """An ``xarray.DataTree`` with one chain and the plates as named dims.

    ArviZ 1.x reads it as it is, and ArviZ 0.23 after ``arviz.from_datatree``. Its groups are
    ``posterior``, ``posterior_predictive`` and ``log_likelihood``, all of the same draws, and
    ``observed_data``. A site that is given no values goes to ``predictions``. Masked cells are NaN.

    PSIS-LOO does not apply to these draws: it assumes a Bayesian posterior, which a guide fitted
    to predict is not. Score held-out data instead.

    >>> import pyro, torch
    >>> from pyro.distributions import Normal
    >>> from pyro.infer.autoguide import AutoNormal
    >>> def model(x, y=None):
    ...     slope = pyro.sample("slope", Normal(0.0, 3.0))
    ...     with pyro.plate("rows", len(x)):
    ...         pyro.sample("y", Normal(slope * x, 1.0), obs=y)
    >>> x, guide = torch.linspace(0, 1, 50), AutoNormal(model)
    >>> _ = guide(x, 2 * x)  # in place of training
    >>> to_arviz(model, guide, (x, 2 * x), num_samples=100)["posterior_predictive"]["y"].dims
    ('chain', 'draw', 'rows')

    The arguments are those of :func:`predict`.
    """
    try:
        import xarray
    except ImportError as error:
        raise ImportError(
            "to_arviz needs xarray, the `arviz` extra of pyro-pac2m: pip install xarray"
        ) from error
    request = Request.of("prior", data_plates, data_sites, from_prior, eval_mode=eval_mode)
    with Restoring(), Seeded(seed):
        stream = prediction_stream(model, guide, data, num_samples, request, past, convert)
        plan, sharing = stream.plan, Sharing.of(stream, per_row, train)
        values = drawn(stream, partial(_kept, plan=plan), sharing)
        if plan.enumerated and plan.data - plan.outcomes:
            _sum_out(stream, values)
        found = mixed(stream, values, sharing)
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for (name, key), tensor in found.items():
        site, group = values.sites[name], "predictions" if name in plan.outcomes else "posterior"
        group = _GROUPS[key] if site.is_data and name in plan.data else group
        is_whole = key != "log_prob" and is_discrete(plan.supports[name])
        dims, array = _labelled(site, _plain(tensor[:num_samples], is_whole), key)
        dims = [f"{dim}_dim" if dim in {*values.sites, *_OWN_DIMS} else dim for dim in dims]
        dims, is_data = list(map(_spelled, dims)), group == "observed_data"
        variable = (dims, array[0]) if is_data else (["chain", "draw", *dims], array[None])
        while name in _OWN_DIMS or _spelled(name) in groups[group]:
            name += "_"
        groups[group][_spelled(name)] = variable
    datasets = {group: xarray.Dataset(variables) for group, variables in groups.items()}
    numbered = {
        g: d.assign_coords({k: range(n) for k, n in d.sizes.items()}) for g, d in datasets.items()
    }
    return xarray.DataTree.from_dict(numbered)


def _kept(site: Site, plan: Plan) -> dict[str, Tensor]:
    if not (site.is_data and site.name in plan.data) or site.log_prob is None:
        is_shown = "value" in site.extras and site.kind is not Kind.FACTOR
        return {"value": site.extras["value"]} if is_shown else {}
    kept = {"log_prob": site.log_prob}
    if "draw" in site.extras:
        kept["draw"] = site.extras["draw"]
        if not site.varies:  # as a residual does
            kept["value"] = site.extras["value"][0].expand(kept["draw"].shape[1:])[None]
    if site.present is None:
        return kept
    # What is masked because it is past has no score, but its replicates are of interest.
    shown = {"draw": site.extras.get("unmasked", site.present)}
    for key, tensor in kept.items():
        present = widen(shown.get(key, site.present)[:1], tensor.dim() - site.present.dim())
        kept[key] = torch.where(present, tensor, math.nan)
    return kept


def _sum_out(stream: Stream, values: Values) -> None:
    """Score the same draws with the enumerated latents summed out, and drop their prior draws."""
    plan, summed = stream.plan, stream.plan.enumerated
    latents = {s.name for s in values.sites.values() if s.kind is Kind.LATENT}
    request = replace(stream.request, predicts=False, replicates=False, past=None)
    for batch, kept in zip(stream.batches, values.batches, strict=True):
        tables = {n: t for (n, _), t in kept.items() if n in latents - summed - plan.outcomes}
        for name, key in list(kept):
            is_read = name in summed or summed & plan.reads.get(name, frozenset())
            if is_read and (key == "log_prob" or name not in plan.data):
                del kept[name, key]
        call = *stream.pair, stream.batches.like(batch), stream.num_samples
        try:
            again = Stream(
                *call, replace(request, rows=Rows.TRAINING), given=partial(rows_of, tables)
            )
        except ValueError as error:
            warn(f"The tree lacks the log-likelihood of what reads '{min(summed)}'. {error}")
            continue
        again.feed(scores := _Summed(again))
        kept.update(scores.batches[0])
        for (name, key), tensor in scores.batches[0].items():
            values.sites[name] = replace(values.sites[name], plates=scores.sites[name].plates)
            values.row_dims[name, key] = 1 - tensor.dim()


class _Summed(Values):
    """Keeps the log-probs of the sites into which enumerated latents were summed."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream, self._of)

    def add(self, chunk: Chunk) -> None:
        sites = [p.site for p in chunk.points.layout.placements if p.site.summed_sites]
        super().add(chunk._replace(sites=[site for site in sites if site.is_data]))

    @staticmethod
    def _of(site: Site) -> dict[str, Tensor]:
        assert site.log_prob is not None
        present = True if site.present is None else site.present
        return {"log_prob": site.log_prob.where(tensor_of(present), math.nan)}


def _plain(tensor: Tensor, is_whole: bool) -> Tensor:
    """In a type that NumPy has. ArviZ tells counts from real numbers by their type."""
    tensor = tensor.cpu()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    has_fractions = is_whole and tensor.is_floating_point() and bool(tensor.frac().any())
    return tensor.long() if is_whole and not has_fractions else tensor


def _spelled(name: str) -> str:
    """In a DataTree, a slash parts the groups."""
    return name.replace("/", ".")


def _labelled(site: Site, tensor: Tensor, key: str) -> tuple[list[str], Any]:
    """The names of the dims after the first, and the array without those that only pad."""
    event_dims = 0 if key == "log_prob" else site.event_dims
    frames: Any = [f for f in (site.plates if key == "log_prob" else site.frames) if f.dim]
    if site.kind is Kind.DENSITY and frames and tensor.dim() - 1 == event_dims:
        # pyro.deterministic takes all dims for event dims, those of its plates too.
        for spare in range(event_dims + min(frame.dim for frame in frames), -1, -1):
            if all(tensor.shape[frame.dim - spare] == frame.size for frame in frames):
                event_dims = spare
                break
    plates = {frame.dim - event_dims: frame.name for frame in frames}
    is_kept = [
        dim in plates or dim >= -event_dims or tensor.shape[dim] > 1
        for dim in range(1 - tensor.dim(), 0)
    ]
    dims = [dim for dim, kept in zip(range(1 - tensor.dim(), 0), is_kept, strict=True) if kept]
    others = [dim for dim in dims if dim not in plates]
    names = [plates[d] if d in plates else f"{site.name}_dim_{others.index(d)}" for d in dims]
    return names, tensor.reshape(len(tensor), *(tensor.shape[dim] for dim in dims)).numpy()
