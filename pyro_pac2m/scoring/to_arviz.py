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
from pyro_pac2m.scoring.joint_draws import Sharing, draw_values, mix_draws
from pyro_pac2m.scoring.plan import Plan
from pyro_pac2m.scoring.replay import rows_of
from pyro_pac2m.scoring.request import Request, Rows
from pyro_pac2m.scoring.stream import Chunk, Function, Stream
from pyro_pac2m.scoring.values import DrawsBySite, SiteValues, prediction_stream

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
        values = draw_values(stream, partial(_tensors_for_tree, plan=plan), sharing)
        if plan.enumerated and plan.data - plan.outcomes:
            _sum_out(stream, values)
        draws = mix_draws(stream, values, sharing)
    datasets = {}
    for group, variables in _variables(draws, values.sites, plan, num_samples).items():
        dataset = xarray.Dataset(variables)
        datasets[group] = dataset.assign_coords({d: range(n) for d, n in dataset.sizes.items()})
    return xarray.DataTree.from_dict(datasets)


def _variables(
    draws: DrawsBySite, sites: dict[str, Site], plan: Plan, num_samples: int
) -> dict[str, dict[str, Any]]:
    """By group and by name, each variable's dims and array, as ``xarray.Dataset`` takes them."""
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    taken_names = {*sites, *_OWN_DIMS}
    for (name, key), tensor in draws.items():
        site = sites[name]
        if site.is_data and name in plan.data:
            group = _GROUPS[key]
        else:
            group = "predictions" if name in plan.outcomes else "posterior"
        is_whole = key != "log_prob" and is_discrete(plan.supports[name])
        dims, array = _labelled(site, _for_numpy(tensor[:num_samples], is_whole), key)
        dims = [_without_slash(f"{dim}_dim" if dim in taken_names else dim) for dim in dims]
        label = _without_slash(name)
        while label in _OWN_DIMS or label in groups[group]:
            label += "_"
        if group == "observed_data":
            groups[group][label] = dims, array[0]
        else:
            groups[group][label] = [*_OWN_DIMS, *dims], array[None]
    return groups


def _tensors_for_tree(site: Site, plan: Plan) -> dict[str, Tensor]:
    """A site's value, or for a data site its log-prob, replicates and value, NaN where masked."""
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


def _sum_out(stream: Stream, values: SiteValues) -> None:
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
        try:
            again = Stream(
                *stream.pair,
                stream.batches.like(batch),
                stream.num_samples,
                replace(request, rows=Rows.TRAINING),
                given=partial(rows_of, tables),
            )
        except ValueError as error:  # the plan refuses the score, and the draws are still of use
            warn(f"The tree lacks the log-likelihood of what reads '{min(summed)}'. {error}")
            continue
        scores = _Summed(again)
        again.feed(scores)
        kept.update(scores.batches[0])
        for (name, key), tensor in scores.batches[0].items():
            values.sites[name] = replace(values.sites[name], plates=scores.sites[name].plates)
            values.row_dims[name, key] = 1 - tensor.dim()


class _Summed(SiteValues):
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


def _for_numpy(tensor: Tensor, is_whole: bool) -> Tensor:
    """The tensor on the CPU, in a type that NumPy has.

    :param is_whole: Whether the site is discrete. ArviZ tells counts from real numbers by type.
    """
    tensor = tensor.cpu()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    has_fractions = is_whole and tensor.is_floating_point() and bool(tensor.frac().any())
    return tensor.long() if is_whole and not has_fractions else tensor


def _without_slash(name: str) -> str:
    """A name for the tree, in which a slash would part the groups."""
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
    # Any other dim of size one only pads.
    dims = [
        dim
        for dim in range(1 - tensor.dim(), 0)
        if dim in plates or dim >= -event_dims or tensor.shape[dim] > 1
    ]
    unnamed = [dim for dim in dims if dim not in plates]
    names = [plates[d] if d in plates else f"{site.name}_dim_{unnamed.index(d)}" for d in dims]
    return names, tensor.reshape(len(tensor), *(tensor.shape[dim] for dim in dims)).numpy()
