"""Draws that add up: the rows share the guide's draws only as far as the fit is uncertain.

Our losses fit the guide as if each row drew parameters of its own, so most of its spread says how
rows differ. Each row therefore keeps a shared draw only with some chance, and otherwise takes one
of the other draws. No row's own distribution changes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_pac2m._runtime.messages import warn
from pyro_pac2m.data.origin import batches_for, recall
from pyro_pac2m.points.description import Names
from pyro_pac2m.points.outcomes import moments
from pyro_pac2m.points.sites import Kind, Lift, Site
from pyro_pac2m.scoring.chance import chance_to_share, digests_of
from pyro_pac2m.scoring.replay import rows_of
from pyro_pac2m.scoring.stream import Stream
from pyro_pac2m.scoring.values import Found, Pick, Values

# So many draws are put in their new order at a time.
_BLOCK = 1_000_000
# Swaps within a band of so many deviations lose about 2% of the variance that rows share.
_BAND = 0.35
# More than the normal scores of any number of draws can fill.
_MOST_BANDS = 64


class Sharing(NamedTuple):
    """How far the rows share the guide's draws."""

    #: That a row keeps the shared draw. None leaves each draw whole, in a forecast too.
    chance: float | None
    #: Whether to refuse a model whose draws must stay whole.
    is_required: bool = False

    @classmethod
    def of(cls, stream: Stream, per_row: bool | None, train: Any) -> "Sharing":
        """From the public arguments, or else from the guide's last fit."""
        if per_row is not None and train is not None:
            raise ValueError("train decides how far rows share draws, so leave per_row at None.")
        if per_row is not None:
            return cls(0.0 if per_row else None, bool(per_row))
        (model, guide), request = stream.pair, stream.request
        if train is None:
            return cls(_remembered_chance(stream))
        batches = batches_for(guide, train, stream.batches.convert, "train")
        return cls(chance_to_share(model, guide, batches, request.selection, request.eval_mode))


def _remembered_chance(stream: Stream) -> float | None:
    """The chance that the guide's last fit found, unless its parameters have changed since."""
    origin = recall(stream.pair[1])
    if why := origin.get("why_no_chance"):
        warn(
            "All rows share each draw, so sums over them are too wide. The fit could not predict "
            f"its own rows ({why}). Pass rows that it can as train=..., or per_row=False."
        )
    found_for = origin.get("chance_is_for", {})
    if found_for and not origin.get("is_certain"):  # a Fit keeps the values that it ended with
        now = digests_of(stream.plan.parameters)
        if any(now[name] != found_for[name] for name in now.keys() & found_for.keys()):
            warn(
                "The guide has been trained further or anew since its fit, so all rows share each "
                "draw again. That is right under the ELBO. Under this package's losses, pass "
                "train=... or call keep_means, or sums of draws will be too wide. per_row=False "
                "silences this."
            )
            return None
    return origin.get("chance")


def drawn(stream: Stream, pick: Pick, sharing: Sharing) -> Values:
    """The stream's values, with a new draw from the guide for each outcome that feeds the next.

    A model draws its parameters once, so each such step takes a run, with the earlier ones held.
    """
    stream.feed(values := Values(stream, pick))
    steps = _steps_ahead(stream, values)
    if sharing.chance is None or stream.plan.of_rows or len(values.batches) > 1 or not steps:
        return values
    names, kept, held = list(values.sites), values.batches[0], dict[str, Tensor]()
    lasting = {*steps, *_from_prior(stream, values)}
    ends = [0, *(names.index(step) + 1 for step in steps[:-1]), len(names)]
    for start, stop in pairwise(ends):
        part, run = set(names[start:stop]), stream.continued(partial(rows_of, dict(held)))
        shown = Values(run, partial(_within, part, pick))
        own = Values(run, partial(_within, part & lasting, _value))
        run.feed(shown, own)
        kept |= {key: tensor for key, tensor in shown.batches[0].items() if key in kept}
        held |= {name: tensor for (name, _), tensor in own.batches[0].items()}
    return values


def mixed(stream: Stream, values: Values, sharing: Sharing) -> Found:
    """The values of all batches, with each row's draws in an order that is partly its own."""
    found, plan = values.result(), stream.plan
    if sharing.chance is None or sharing.chance == 1:
        return found
    is_loop = plan.has_site_for_each_row or not plan.steps <= _with_rows(values)
    obstacle = (_mix_sites if is_loop else _mix_rows)(stream, values, found, sharing.chance)
    if obstacle and sharing.is_required:
        raise ValueError(
            f"per_row=True needs a model whose rows are independent given the parameters, but "
            f"{obstacle}. Use per_row=False, which keeps each draw whole."
        )
    return found


def _mix_sites(stream: Stream, values: Values, found: Found, chance: float) -> str | None:
    """For a model with a site for each row. Returns what keeps the draws whole, if anything."""
    plan, ahead = stream.plan, _steps_ahead(stream, values)
    if ties := plan.of_rows | _from_prior(stream, values):
        return _tied_by(ties) if plan.of_rows or not ahead else None
    rows: dict[str, list[Tensor]] = {name: [] for name in sorted(plan.steps.difference(ahead))}
    for (name, _), tensor in found.items():
        rows.get(name, []).append(tensor[:, None])
    for tensors in rows.values():
        _reorder(tensors, (stream.num_samples, 1), chance)
    return None


def _mix_rows(stream: Stream, values: Values, found: Found, chance: float) -> str | None:
    """For a model with a dim of rows. Returns what keeps the draws whole, if anything."""
    plan, with_rows = stream.plan, _with_rows(values)
    latents = {name for name, site in values.sites.items() if site.kind is Kind.LATENT}
    along_rows = plan.description.mixed.keys() | (with_rows - plan.local - plan.data - plan.steps)
    if plan.dependence and (walks := plan.of_rows | (latents & along_rows)):
        return _tied_by(walks)
    rows = {key: found[key].movedim(d, 1) for key, d in values.row_dims.items() if key in found}
    of_data = [tensor for (name, _), tensor in rows.items() if name in plan.data]
    shapes = {tensor.shape[:2] for tensor in of_data or rows.values()}
    if len(shapes) != 1:
        return "no one dim of its sites follows the rows"
    shape, rankings = shapes.pop(), list[Tensor]()
    if ties := _from_prior(stream, values) - with_rows:
        rankings = _means_at_centre(stream)
        fits = rankings and all(ranking.shape == shape for ranking in rankings)
        if not fits or _steps_ahead(stream, values):
            return _tied_by(ties)
    tensors = [tensor for tensor in rows.values() if tensor.shape[:2] == shape]
    _reorder(tensors, shape, chance, rankings)
    return None


def _reorder(
    tensors: list[Tensor], shape: tuple[int, ...], chance: float, rankings: Sequence[Tensor] = ()
) -> None:
    """In place, each row's draws that do not stay change places at random.

    :param shape: The draws and the rows, with which each of the tensors begins.
    :param rankings: Of that shape. Only draws that are neighbours in all of them change places.
    """
    count, size = shape[0], max(1, _BLOCK // shape[0])
    positions = torch.arange(count, device="cpu") / count
    for start in range(0, shape[1], size):
        part = slice(start, start + size)
        lots = torch.rand(min(size, shape[1] - start), count, dtype=torch.float32, device="cpu")
        stays = lots < chance
        groups = stays.short()
        for ranking in rankings:
            groups = _numbered(groups.long() * _MOST_BANDS + _neighbours(ranking[:, part].T))
        # NumPy sorts several times as fast.
        target = groups.numpy().argsort(kind="stable")
        source = (groups + positions.where(stays, lots) / 2).numpy().argsort()
        order = torch.empty(lots.shape, dtype=torch.long, device="cpu")
        order.scatter_(1, torch.from_numpy(target), torch.from_numpy(source))
        for tensor in tensors:
            block = tensor[:, part]
            index = order.T.to(block.device).reshape(*block.shape[:2], *[1] * (block.dim() - 2))
            block.copy_(block.gather(0, index.expand(block.shape)))


def _neighbours(ranking: Tensor) -> Tensor:
    """Cuts each row's normal scores into narrow bands, at places of its own. Ties form one band."""
    rows, count = ranking.shape
    scores = torch.special.ndtri((ranking.argsort(1).argsort(1).float() + 0.5) / count)
    bands = (scores / _BAND + torch.rand(rows, 1, device="cpu")).floor()
    return (bands * (ranking.amax(1, True) > ranking.amin(1, True))).short()


def _numbered(labels: Tensor) -> Tensor:
    """Each row's labels as numbers below its length, in double precision to take a fraction."""
    labels = labels.contiguous()
    return torch.searchsorted(labels.sort(1).values, labels).double()


def _means_at_centre(stream: Stream) -> list[Tensor]:
    """For each outcome, ``[draws, rows]``: its mean, as only the draws from the priors move it.

    Draws that are neighbours in these agree in what the row has from the priors, such as a new
    group's effect. So that stays shared when they change places. Empty if some mean is unknown.
    """
    dims = {name: stream.plan.row_dims.get((name, "value")) for name in sorted(stream.plan.data)}
    known = {(name, "mean"): dim for name, dim in dims.items() if dim is not None}
    if len(known) < len(dims):
        return []
    centred = stream.at_centre(_MeansOf(frozenset(dims)))
    values = Values(centred, lambda site: {k: t for k, t in site.extras.items() if k == "mean"})
    values.row_dims |= known
    centred.feed(values)
    means = values.result()
    if any(key not in means or means[key].isnan().any() for key in known):
        return []
    return [means[key].movedim(dim, 1).flatten(1).cpu() for key, dim in known.items()]


@dataclass
class _MeansOf:
    """The ``keep`` that takes the mean of each of these sites."""

    names: Names

    def __call__(self, message: Any, site: Site, lift: Lift) -> dict[str, Tensor]:
        known = moments(message["fn"]) if site.name in self.names else None
        if known is None:
            return {}
        return {"mean": lift(torch.broadcast_tensors(known[0], message["value"])[0], 0)}


def _steps_ahead(stream: Stream, values: Values) -> list[str]:
    """In order, the outcomes of a loop that are drawn as it runs, if a later one may read them."""
    plan, has_future = stream.plan, stream.request.past is not None
    steps = [site for site in values.sites.values() if site.name in plan.steps]
    ahead = [s.name for s in steps if s.kind is Kind.LATENT or (has_future and not s.has_past)]
    return [] if plan.outcomes.issuperset(ahead) else ahead


def _from_prior(stream: Stream, values: Values) -> Names:
    plan = stream.plan
    latents = frozenset(name for name, site in values.sites.items() if site.kind is Kind.LATENT)
    return latents - (plan.guided - plan.from_prior) - plan.data - plan.steps


def _with_rows(values: Values) -> Names:
    return frozenset(name for name, key in values.row_dims if key == "value")


def _tied_by(latents: Any) -> str:
    return f"'{min(latents)}' ties them together"


def _within(names: set[str], pick: Pick, site: Site) -> dict[str, Tensor]:
    return pick(site) if site.name in names else {}


def _value(site: Site) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in site.extras.items() if key == "value"}
