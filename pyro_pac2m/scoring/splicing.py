"""Joins what is known to what is new: the past to its future, and known groups to new ones."""

from collections.abc import Mapping
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from pyro_pac2m._runtime.pyro_runtime import BeforeReparam
from pyro_pac2m.points.distributions import core, factorise, widen
from pyro_pac2m.points.outcomes import fresh_draw
from pyro_pac2m.points.roles import Layout, Role
from pyro_pac2m.points.sites import Kind, Site
from pyro_pac2m.scoring.plan import NewGroups

#: The data begin with the past if their values agree within this. It allows for a round trip
#: through single precision, or for a transformation of the longer series.
_SAME_VALUES = {"rtol": 1e-4, "atol": 1e-5}


class Splice(BeforeReparam):
    """Puts a latent's known values into its draw from the prior.

    :param past: By name, the sites of the model's run on the training data.
    :param guided: By name, the guide's draws.
    :param groups: By latent, the groups that are new. The others take the guide's values.
    """

    def __init__(
        self, past: Mapping[str, Any], guided: Mapping[str, Any], groups: Mapping[str, NewGroups]
    ) -> None:
        super().__init__()
        self._past, self._guided, self._groups = past, guided, groups
        #: The site that is being reparameterised, as the model wrote it, and its parts so far.
        self._original: tuple[Any, Any] | None = None
        self._parts: list[str] = []
        #: Whether one of those parts has an improper prior.
        self._lacks_prior = False
        #: The parts whose values no longer give that of their site.
        self.stale: set[str] = set()

    def before_reparam(self, message: Any) -> None:
        if self._original is None and not message["is_observed"]:
            self._original = message, message["fn"]

    def _pyro_sample(self, msg: Any) -> None:
        # The parts of SplitReparam have no prior of their own, so the whole is drawn below.
        fn = msg["fn"]
        if self._original and msg["value"] is None and isinstance(core(fn), dist.ImproperUniform):
            transform, self._lacks_prior = biject_to(fn.support), True
            msg["value"] = transform(torch.zeros(transform.inverse_shape(fn.shape())))

    def _pyro_post_sample(self, msg: Any) -> None:
        name, fn, value = msg["name"], msg["fn"], msg["value"]
        if name in self._groups:
            msg["value"] = _with_known_groups(value, self._guided[name], self._groups[name])
        if self._original is not None and msg is not self._original[0]:
            self._parts.append(name)  # a part need not be in the order of time
        elif self._original is not None:
            if self._lacks_prior:
                value = fresh_draw(self._original[1], value)
            value = self._continued(name, self._original[1], value)
            if value is not msg["value"]:
                self.stale.update(self._parts)
                msg.update(value=value, fn=dist.Delta(value, event_dim=fn.event_dim).mask(False))
            self._original, self._parts, self._lacks_prior = None, [], False
        elif name in self._guided and not (msg["is_observed"] or site_is_subsample(msg)):
            msg["value"] = self._continued(name, fn, msg["value"])

    def _continued(self, name: str, fn: Any, new: Tensor) -> Tensor:
        """The latent's values for the past, followed by those of the ``new`` draw."""
        if name not in self._past or self._past[name]["value"] is new:
            return new
        past = self._past[name]["value"]
        if past.shape == new.shape:
            is_made_of_guided_parts = self._parts and self._guided.keys() >= {*self._parts}
            return new if is_made_of_guided_parts else past
        if _is_joint_over_time(fn, past, new):
            raise ValueError(
                f"The future of '{name}' cannot be drawn given its past, because its prior is one "
                "joint distribution over time. Write it as independent steps, and sum them in the "
                "model, as in steps.cumsum(-1)."
            )
        return torch.where(_is_past(past, new, name), _padded(past, new, name), new)


class StandIns(Messenger):
    """Replaces an observed site's future values by draws, which later sites then read.

    :param past: By name, the sites of the model's run on the training data.
    :param replaces_all: If False, only NaN is replaced.
    """

    def __init__(self, past: Mapping[str, Any], replaces_all: bool) -> None:
        super().__init__()
        self._past, self._replaces_all = past, replaces_all

    def _pyro_sample(self, msg: Any) -> None:
        name, fn, given = msg["name"], msg["fn"], msg["value"]
        if not (msg["is_observed"] and isinstance(given, Tensor)):
            return
        if isinstance(core(fn), dist.Delta | dist.Unit):
            return
        past = self._past[name]["value"] if name in self._past else None
        if past is not None and _is_joint_over_time(fn, past, given):
            if given.isnan().any():
                raise ValueError(cannot_forecast(name))
            return
        is_stand_in = torch.ones_like(given, dtype=torch.bool)
        if not self._replaces_all:
            is_stand_in = given.isnan()
            if joint := len(factorise(fn)[0].event_shape):
                is_stand_in = widen(is_stand_in.flatten(-joint).any(-1), joint)
        if past is not None:
            is_stand_in = is_stand_in & ~_is_past(past, given, name)
        try:
            drawn = fresh_draw(fn, given)
        except NotImplementedError:  # the site keeps its values, and the plan warns of that
            return
        msg.update(value=torch.where(is_stand_in, drawn.to(given), given), stand_ins=is_stand_in)


def cannot_forecast(name: str) -> str:
    """The message that the observed site of this name has no future values."""
    return (
        f"The future of '{name}' cannot be drawn, as when its likelihood is one joint distribution "
        "over time. evaluate can score it. To forecast, give the model a latent for each step."
    )


def _is_joint_over_time(fn: Any, past: Tensor, new: Tensor) -> bool:
    """Whether the values have grown along a dim in which the distribution does not factorise."""
    joint_dims = len(factorise(fn)[0].event_shape)
    return joint_dims > 0 and past.shape[-joint_dims:] != new.shape[-joint_dims:]


def _is_past(past: Tensor, new: Tensor, name: str) -> Tensor:
    """For each element of ``new``, whether ``past`` had it."""
    return _padded(torch.ones(past.shape, dtype=torch.bool, device=new.device), new, name)


def _with_known_groups(new: Tensor, guided: Any, groups: NewGroups) -> Tensor:
    """The draw from the prior for the new groups, and the guide's values for the others."""
    known, size = guided["value"], new.shape[groups.dim]
    every = torch.arange(size, device=new.device)
    is_new = torch.isin(every, torch.tensor(groups.positions, dtype=torch.long, device=new.device))
    picks = every.clamp(max=known.shape[groups.dim] - 1)
    return torch.where(widen(is_new, -1 - groups.dim), new, known.index_select(groups.dim, picks))


def leave_future(site: Site, past: Site) -> None:
    """Mask the cells of ``site`` that it had in the ``past``, in place.

    A cell that has grown, such as a whole series, is scored given its start.
    """
    assert site.log_prob is not None and past.log_prob is not None
    if has_grown(site, past):
        site.log_prob = site.log_prob - _padded(
            past.log_prob, site.log_prob, site.name, has_particles=True
        )
        return
    if site.kind is Kind.FACTOR and not site.plates and site.log_prob[0].numel() == 1:
        # One number may be the sum over the whole series, or the term of one step in the past.
        site.log_prob = site.log_prob - past.log_prob
        site.present = (site.log_prob != 0).any(0, keepdim=True)
        return
    was_seen = _padded(_presence(past), site.log_prob, site.name, has_particles=True)
    site.present = _presence(site) & ~was_seen
    site.log_prob = site.log_prob.where(site.present, 0.0)


def check_extends(site: Site, past: Site) -> None:
    """Raise unless the site's observed values begin with those of ``past``."""
    if site.value is None or past.value is None or past.value_shape is None:
        return
    _padded(past.value, site.value, site.name)
    start = site.value[tuple(slice(size) for size in past.value.shape)]
    agrees = torch.isclose(start.float(), past.value.float(), equal_nan=True, **_SAME_VALUES)
    event_dims = past.value.dim() - 1 - len(past.value_shape)
    cells: Any = (..., *map(slice, _presence(past).shape[1:]))
    is_in_both = _presence(past) & _presence(site)[cells]
    if not (agrees | ~widen(is_in_both, event_dims)).all():
        raise _not_an_extension(site.name)
    if site.enum_ids and has_grown(site, past):
        raise _not_separable(site.name)


def check_separable(layout: Layout) -> None:
    """Refuse a future that an enumerated latent joins to its past.

    Masking the past would also take it out of the sum over that latent.
    """
    of_data = [placement.site for placement in layout.placements if placement.role is Role.DATA]
    data = {site.name: site for site in of_data if site.enum_ids}
    for summed in (site for site in of_data if site.summed_sites):
        members = [data[name] for name in summed.summed_sites if name in data]
        if len(members) > 1 or members[0].plates != summed.plates:
            raise _not_separable(summed.name)


def has_grown(site: Site, past: Site) -> bool:
    """Whether each of the site's cells holds more values than it did in the ``past``."""
    events = [
        s.value.shape[1 + len(s.value_shape or ()) :] for s in (site, past) if s.value is not None
    ]
    return len(set(events)) > 1


def _presence(site: Site) -> Tensor:
    assert site.log_prob is not None
    if site.present is not None:
        return site.present
    return torch.ones_like(site.log_prob[:1], dtype=torch.bool)


def _padded(past: Tensor, new: Tensor, name: str, has_particles: bool = False) -> Tensor:
    """``past``, with zeros after it up to the shape of ``new``.

    :param name: The site's, for the error if ``new`` is smaller.
    :param has_particles: Whether both have the particles along dim 0, which is left as it is.
    """
    past_shape, new_shape = past.shape, new.shape
    if has_particles:
        past = past[(slice(None),) + (None,) * (new.dim() - past.dim())]
        past_shape, new_shape = past.shape[1:], new.shape[1:]
    # Torch's pad takes the dims from the right, each with its amounts before and after.
    growth = [now - old for old, now in zip(past_shape[::-1], new_shape[::-1], strict=False)]
    if past.dim() > new.dim() or min(growth, default=0) < 0:
        raise _not_an_extension(name)
    return torch.nn.functional.pad(past, [amount for added in growth for amount in (0, added)])


def _not_an_extension(name: str) -> ValueError:
    return ValueError(
        f"With past=..., the data must hold the training data followed by their future, but at "
        f"site '{name}' they do not begin with the training data. Pass the whole series "
        "as data, or for unrelated rows name their latents in from_prior."
    )


def _not_separable(name: str) -> ValueError:
    return ValueError(
        f"The future of '{name}' cannot be scored apart from its past, because an enumerated "
        "variable joins them. Write the chain as one distribution, such as DiscreteHMM, or score "
        "whole new sequences without past=..."
    )
