"""Draws that add up: the rows share the guide's draws only as far as the fit is uncertain.

Our losses fit the guide as if each row drew parameters of its own, so most of its spread says how
rows differ. Each row therefore keeps a shared draw only with some chance, and otherwise takes one
of the other draws. No row's own distribution changes.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_pac2m._runtime.messages import warn
from pyro_pac2m.data.origin import batches_for, recall
from pyro_pac2m.points.description import Names
from pyro_pac2m.points.distributions import widen
from pyro_pac2m.points.outcomes import moments
from pyro_pac2m.points.sites import Kind, Lift, Site
from pyro_pac2m.scoring.chance import chance_to_share, digests_of
from pyro_pac2m.scoring.replay import rows_of
from pyro_pac2m.scoring.stream import Stream
from pyro_pac2m.scoring.values import DrawsBySite, Pick, SiteValues

#: So many draws, over all rows, are put in their new order at a time. That bounds the memory.
_DRAWS_AT_A_TIME = 1_000_000
#: The width of a band of neighbouring draws, in standard deviations. Swaps within such a band lose
#: about 2% of the variance that rows share.
_BAND_WIDTH = 0.35
#: More bands than the normal scores of any number of draws can fill.
_MOST_BANDS = 64


class Sharing(NamedTuple):
    """How far the rows share the guide's draws."""

    #: The chance that a row keeps the shared draw. None leaves each draw whole, in a forecast too.
    chance: float | None
    #: Whether to refuse a model whose draws must stay whole.
    is_required: bool = False

    @classmethod
    def of(cls, stream: Stream, per_row: bool | None, train: Any) -> "Sharing":
        """From the arguments ``per_row`` and ``train`` of :func:`predict`, or else from the last
        fit.
        """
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


def draw_values(stream: Stream, pick: Pick, sharing: Sharing) -> SiteValues:
    """Feed the stream, and return what ``pick`` takes of each site.

    Where an outcome feeds the next, each such step gets a new draw from the guide. A model draws
    its parameters only once, so each step takes a run, in which the earlier steps are held.
    """
    values = SiteValues(stream, pick)
    stream.feed(values)
    steps = _steps_ahead(stream, values)
    if sharing.chance is None or stream.plan.of_rows or len(values.batches) > 1 or not steps:
        return values

    names, result = list(values.sites), values.batches[0]
    to_hold = {*steps, *_latents_from_prior(stream, values)}
    held: dict[str, Tensor] = {}
    ends = [names.index(step) + 1 for step in steps[:-1]]
    for start, stop in pairwise([0, *ends, len(names)]):
        of_this_step = set(names[start:stop])
        continued = stream.continued(partial(rows_of, dict(held)))
        for_result = SiteValues(continued, partial(_pick_among, of_this_step, pick))
        for_holding = SiteValues(continued, partial(_pick_among, of_this_step & to_hold, _value))
        continued.feed(for_result, for_holding)
        result |= {key: tensor for key, tensor in for_result.batches[0].items() if key in result}
        held |= {name: tensor for (name, _), tensor in for_holding.batches[0].items()}
    return values


def mix_draws(stream: Stream, values: SiteValues, sharing: Sharing) -> DrawsBySite:
    """The draws of all batches, with each row's draws in an order that is partly its own.

    :param values: The result of :func:`draw_values`, whose tensors may be changed in place.
    """
    draws, plan = values.result(), stream.plan
    if sharing.chance is None or sharing.chance == 1:
        return draws
    is_loop = plan.has_site_for_each_row or not plan.steps <= _sites_with_rows(values)
    mix = _mix_sites if is_loop else _mix_rows
    obstacle = mix(stream, values, draws, sharing.chance)
    if obstacle and sharing.is_required:
        raise ValueError(
            f"per_row=True needs a model whose rows are independent given the parameters, but "
            f"{obstacle}. Use per_row=False, which keeps each draw whole."
        )
    return draws


def _mix_sites(stream: Stream, values: SiteValues, draws: DrawsBySite, chance: float) -> str | None:
    """Mix a model with a site for each row. Returns what keeps the draws whole, if anything."""
    plan, ahead = stream.plan, _steps_ahead(stream, values)
    if ties := plan.of_rows | _latents_from_prior(stream, values):
        # The steps that lie ahead have had draws of their own already.
        return _tied_by(ties) if plan.of_rows or not ahead else None
    by_step: dict[str, list[Tensor]] = {name: [] for name in sorted(plan.steps.difference(ahead))}
    for (name, _), tensor in draws.items():
        if name in by_step:
            by_step[name].append(tensor[:, None])  # as a table of one row
    for tensors in by_step.values():
        _reorder(tensors, (stream.num_samples, 1), chance)
    return None


def _mix_rows(stream: Stream, values: SiteValues, draws: DrawsBySite, chance: float) -> str | None:
    """Mix a model with a dim of rows. Returns what keeps the draws whole, if anything."""
    plan, with_rows = stream.plan, _sites_with_rows(values)
    along_rows = plan.description.mixed.keys() | (with_rows - plan.local - plan.data - plan.steps)
    if plan.dependence and (walks := plan.of_rows | (_latents(values) & along_rows)):
        return _tied_by(walks)

    # Views that begin with the draws and the rows.
    by_row = {key: draws[key].movedim(d, 1) for key, d in values.row_dims.items() if key in draws}
    of_data = [tensor for (name, _), tensor in by_row.items() if name in plan.data]
    shapes = {tensor.shape[:2] for tensor in of_data or by_row.values()}
    if len(shapes) != 1:
        return "no one dim of its sites follows the rows"
    (shape,) = shapes

    rankings: list[Tensor] = []
    if shared_by_rows := _latents_from_prior(stream, values) - with_rows:
        rankings = _means_at_centre(stream)
        can_rank = rankings and all(ranking.shape == shape for ranking in rankings)
        if not can_rank or _steps_ahead(stream, values):
            return _tied_by(shared_by_rows)
    tensors = [tensor for tensor in by_row.values() if tensor.shape[:2] == shape]
    _reorder(tensors, shape, chance, rankings)
    return None


def _reorder(
    tensors: list[Tensor], shape: tuple[int, ...], chance: float, rankings: Sequence[Tensor] = ()
) -> None:
    """In place, each of a row's draws stays with this ``chance``, and the others are shuffled.

    :param shape: The draws and the rows, with which each of the tensors begins.
    :param rankings: Of that shape. Only draws that are neighbours in all of them change places.
    """
    num_draws, num_rows = shape
    rows_at_a_time = max(1, _DRAWS_AT_A_TIME // num_draws)
    for start in range(0, num_rows, rows_at_a_time):
        stop = min(start + rows_at_a_time, num_rows)
        own_rankings = [ranking[:, start:stop].T for ranking in rankings]
        order = _random_order(stop - start, num_draws, chance, own_rankings).T
        for tensor in tensors:
            block = tensor[:, start:stop]
            index = widen(order.to(block.device), block.dim() - 2)
            block.copy_(block.gather(0, index.expand(block.shape)))


def _random_order(num_rows: int, num_draws: int, chance: float, rankings: list[Tensor]) -> Tensor:
    """``[rows, draws]``: for each place, the draw that is to go there."""
    lots = torch.rand(num_rows, num_draws, dtype=torch.float32, device="cpu")
    stays = lots < chance
    groups = stays.short()  # draws change places only within their group
    for ranking in rankings:
        groups = _numbered(groups.long() * _MOST_BANDS + _bands(ranking))
    # Both sorts list the groups in turn. Within a group, the first keeps the places' order, and the
    # second goes by the lots, except for the draws that stay. NumPy sorts several times as fast.
    positions = torch.arange(num_draws, device="cpu") / num_draws
    places = groups.numpy().argsort(kind="stable")
    sources = (groups + positions.where(stays, lots) / 2).numpy().argsort()
    order = torch.empty(lots.shape, dtype=torch.long, device="cpu")
    return order.scatter_(1, torch.from_numpy(places), torch.from_numpy(sources))


def _bands(ranking: Tensor) -> Tensor:
    """For each draw of each row, the number of a narrow band of the row's normal scores.

    Each row is cut at places of its own. A row whose draws all tie is one band.
    """
    num_rows, num_draws = ranking.shape
    ranks = ranking.argsort(1).argsort(1)
    scores = torch.special.ndtri((ranks.float() + 0.5) / num_draws)
    bands = (scores / _BAND_WIDTH + torch.rand(num_rows, 1, device="cpu")).floor()
    varies = ranking.amax(1, keepdim=True) > ranking.amin(1, keepdim=True)
    return (bands * varies).short()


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
    values = SiteValues(centred, _mean)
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


def _steps_ahead(stream: Stream, values: SiteValues) -> list[str]:
    """In order, the outcomes of a loop that are drawn as it runs, if a later one may read them."""
    plan, has_future = stream.plan, stream.request.past is not None
    steps = [site for site in values.sites.values() if site.name in plan.steps]
    ahead = [s.name for s in steps if s.kind is Kind.LATENT or (has_future and not s.has_past)]
    return [] if plan.outcomes.issuperset(ahead) else ahead


def _latents(values: SiteValues) -> Names:
    return frozenset(name for name, site in values.sites.items() if site.kind is Kind.LATENT)


def _latents_from_prior(stream: Stream, values: SiteValues) -> Names:
    """Those that are drawn from their priors and are no outcomes, such as a new group's effect."""
    plan = stream.plan
    from_guide = plan.guided - plan.from_prior
    return _latents(values) - from_guide - plan.data - plan.steps


def _sites_with_rows(values: SiteValues) -> Names:
    return frozenset(name for name, key in values.row_dims if key == "value")


def _tied_by(latents: Collection[str]) -> str:
    return f"'{min(latents)}' ties them together"


def _pick_among(names: set[str], pick: Pick, site: Site) -> dict[str, Tensor]:
    return pick(site) if site.name in names else {}


def _value(site: Site) -> dict[str, Tensor]:
    return {"value": site.extras["value"]} if "value" in site.extras else {}


def _mean(site: Site) -> dict[str, Tensor]:
    return {"mean": site.extras["mean"]} if "mean" in site.extras else {}
