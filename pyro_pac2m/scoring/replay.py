"""Runs a trained guide and its model on new data, as a plan says."""

import math
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.torch_distribution import TorchDistributionMixin
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, OneHotCategorical

from pyro_pac2m._runtime.pyro_runtime import on_known_sites
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.distributions import core
from pyro_pac2m.points.outcomes import (
    check_sampler,
    fresh_draw,
)
from pyro_pac2m.points.recorder import Recorder
from pyro_pac2m.points.run import Context, TraceMaker, current_particles, traced
from pyro_pac2m.points.sites import Kind, Lift, Site, read_site
from pyro_pac2m.scoring import outcomes, splicing
from pyro_pac2m.scoring.handlers import (
    GuideFinished,
    GuideRecorder,
    OriginalObservations,
    ReplayWhatFits,
    SharedDraws,
    WholePlates,
)
from pyro_pac2m.scoring.large_counts import has_large_counts, precise_log_prob
from pyro_pac2m.scoring.plan import Plan
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.splicing import Splice, StandIns

#: In place of a guide: from the index of the particles to the latents' values.
Given = Callable[[Tensor | int], dict[str, Tensor]]
#: The families whose probabilities can be listed, even for a subclass that cannot be drawn.
_CLASSES = (Bernoulli, Categorical, OneHotCategorical)


def row_of(table: Tensor, index: Tensor | int) -> Tensor:
    """The particle's row. The table repeats for particles beyond its end, as a check's may be."""
    index = torch.as_tensor(index, device="cpu" if isinstance(index, int) else None)
    return table[(index % len(table)).to(table.device)[None]][0]


def rows_of(tables: dict[str, Tensor], index: Tensor | int) -> dict[str, Tensor]:
    """With the tables bound, a ``Given``."""
    return {name: row_of(table, index) for name, table in tables.items()}


@dataclass(frozen=True, eq=False)
class Replay(TraceMaker):
    """Takes parameters from the guide, and the plan's other latents from their prior."""

    plan: Plan
    request: Request
    given: Given | None = None
    #: Only in the run from which the plan is made. Its guide may fail, since one with a latent for
    #: each training point cannot run to its end on other data.
    recorder: Recorder | None = None
    draws: SharedDraws | None = None
    #: A handler that draws the guide's noise.
    noise: Messenger | None = None
    #: Values of the model's sites that an earlier run has drawn.
    held: Given | None = None
    #: The guide leaves sites out on purpose, and the rules for points check the data's shapes.
    validates: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "may_enumerate", self.plan.may_enumerate)

    def trace(
        self, call: Call, plate: Context, enumeration: Messenger | None, around_model: Any
    ) -> tuple[Trace, Trace]:
        plan, request = self.plan, self.request
        past_call = request.past and Call(call.model, call.guide, *request.past)
        if self.given is None:
            drawn = self._draw_guide(past_call or call, plate)
        else:
            values = self.given(current_particles())
            drawn = {name: {"value": value, "infer": {}} for name, value in values.items()}
        kept = {name: node for name, node in drawn.items() if name not in plan.from_prior}
        past: dict[str, Any] = {}
        if past_call and self.given is None:
            handlers = OriginalObservations(), plate(), WholePlates(plan.whole_plates)
            nodes = traced(call.model, past_call, ReplayWhatFits(kept), *handlers).nodes
            past = {name: node for name, node in nodes.items() if name not in plan.from_prior}
        is_filled = request.predicts and past_call
        splice = Splice(past, drawn, plan.new_groups)
        with splice:  # around the trace, which must see the spliced values
            trace: Any = traced(
                call.model,
                call,
                self.draws and self.draws.around(in_guide=False),
                _Classes(plan.outcomes, request.draws_classes) if plan.outcomes else None,
                self.held and _Holding(self.held(current_particles())),
                ReplayWhatFits(kept, is_strict=self.draws is not None and not past_call),
                StandIns(past, request.redraws_future) if is_filled else None,
                *(enumeration, OriginalObservations(), plate()),
                *(WholePlates(plan.whole_plates, self.recorder), around_model),
            )
        # A prediction reads no density of a value that was drawn. Only an engine's check does.
        spares = request.predicts and self.draws is not None and self.draws.is_under_way
        for name, node in trace.nodes.items():
            node.update(past=past.get(name), is_stale=name in splice.stale)
            is_drawn = (
                isinstance(node.get("fn"), TorchDistributionMixin) and not node["is_observed"]
            )
            if spares and is_drawn:
                node.update(fn=node["fn"].mask(False), own_fn=node["fn"])
        guide_trace = Trace()
        for name, node in kept.items() if plan.weighs_guide and self.given is None else ():
            guide_trace.add_node(name, **node)
        return trace, guide_trace

    def finish(self, site: Site, message: Any, lift: Lift) -> None:
        plan, request, is_whole, mask = self.plan, self.request, True, site.present
        site.has_past = message["past"] is not None
        message["fn"] = message.pop("own_fn", message["fn"])
        if has_large_counts(site, message):
            site.log_prob = precise_log_prob(message, lift)
        is_given = site.kind in (Kind.OBSERVED, Kind.FACTOR)
        if is_given and site.has_past and message["past"]["is_observed"]:
            past = read_site(message["past"], False, lift)
            if self.recorder is not None:
                splicing.check_extends(site, past)
            is_whole = not splicing.has_grown(site, past)
            splicing.leave_future(site, past)
        if plan.replicated is not None:
            replicated = site.name in plan.replicated
        else:
            is_plain = is_whole and site.value is not None and not site.enum_ids
            as_given = not request.predicts
            replicated = is_plain and request.replicates and outcomes.can_draw(message, as_given)
        if site.name in plan.outcomes and not isinstance(core(message["fn"]), _CLASSES):
            check_sampler(message["fn"])
        if "stand_ins" in message:
            site.varies = False
        if request.predicts and not message["is_stale"]:
            site.extras = _values(message, lift, replicated)
            if site.present is not mask and site.present is not None:
                site.extras["unmasked"] = torch.ones_like(site.present) if mask is None else mask
        elif replicated:
            site.extras = _elements(outcomes.read(message, lift), site.present)
        if request.keep is not None:
            site.extras |= request.keep(message, site, lift)

    def _draw_guide(self, call: Call, plate: Context) -> dict[str, Any]:
        """By name, the messages of the guide's draws and factors."""
        plan, (_, guide, args, kwargs) = self.plan, call
        drawn = GuideRecorder(plan.stop_after, isinstance(poutine.unwrap(guide), Messenger))
        guide = on_known_sites(guide) if self.request.predicts else guide
        seeds = self.draws.around(in_guide=True) if self.draws else nullcontext()
        noise, whole = self.noise or nullcontext(), WholePlates(plan.whole_plates)
        try:
            with seeds, noise, suppress(GuideFinished), drawn, plate(), whole:
                if plan.stop_after != frozenset():
                    guide(*args, **kwargs)
        except Exception as error:
            if self.recorder is None or self.request.past is not None:
                raise
            self.recorder.guide_error = error
        return {message["name"]: message for message in drawn.messages}


class _Holding(Messenger):
    """Gives sites these values, whatever other handlers have given them."""

    def __init__(self, values: dict[str, Tensor]) -> None:
        super().__init__()
        self._values = values

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self._values:
            msg["value"], msg["done"] = self._values[msg["name"]], True


class _Classes(Messenger):
    """Spares the categorical sites among ``names`` the slow part of their draws.

    :param draws: If False, they all take the first class, since nothing will read their values.
    """

    def __init__(self, names: Collection[str], draws: bool) -> None:
        super().__init__()
        self._names, self._draws = names, draws

    def _pyro_sample(self, msg: Any) -> None:
        fn = msg["fn"]
        if msg["name"] in self._names and msg["value"] is None and type(fn) is dist.Categorical:
            outcomes.cache_class_probs(fn)
            if not self._draws:
                first = torch.zeros(fn.batch_shape, dtype=torch.long, device=fn.probs.device)
                msg["value"], msg["done"] = first, True


def _values(message: Any, lift: Lift, redraws: bool) -> dict[str, Tensor]:
    """The site's ``value``, and if it ``redraws``, a fresh ``draw`` of the same shape."""
    fn, value = message["fn"], message["value"]
    if not isinstance(value, Tensor):
        return {}
    found = {"value": lift(value, 0)}
    if redraws:
        drawn = fresh_draw(fn, value)
        if "stand_ins" in message:  # which have been drawn, and read by later sites
            drawn = torch.where(message["stand_ins"], value, drawn)
        found["draw"] = lift(drawn, 0)
    return found


def _elements(found: dict[str, Tensor], present: Tensor | None) -> dict[str, Tensor]:
    """An outcome as ``[particles, elements]``, which counts as observed only where ``present``."""
    observed = found["observed"][:1]
    if present is not None:
        is_counted = present.any(0).reshape(1, -1, 1)
        observed = observed.reshape(1, is_counted.numel(), -1).where(is_counted, math.nan)
    return {
        key: tensor.reshape(len(tensor), -1, *tensor.shape[-1:] * (key == "probs"))
        for key, tensor in (found | {"observed": observed}).items()
    }
