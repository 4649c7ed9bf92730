"""Runs a trained guide and its model on new data, as a plan says."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from pyro import poutine
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_pac2m._runtime.pyro_runtime import on_known_sites
from pyro_pac2m.points.program import Call, Context, Tracer, current_particles, traced
from pyro_pac2m.points.recorder import Recorder
from pyro_pac2m.points.sites import Kind, Lift, Site, read_site
from pyro_pac2m.scoring import replicates, splicing
from pyro_pac2m.scoring.handlers import (
    GuideFinished,
    GuideRecorder,
    OriginalObservations,
    ReplayWhatFits,
    WholePlates,
)
from pyro_pac2m.scoring.plan import Plan
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.shared_draws import SharedDraws
from pyro_pac2m.scoring.splicing import Splice, StandIns

#: In place of a guide: from the index of the particles to the latents' values.
Given = Callable[[Tensor | int], dict[str, Tensor]]


def row_of(table: Tensor, index: Tensor | int) -> Tensor:
    """The particle's row. The table repeats for particles beyond its end, as a check's may be."""
    index = torch.as_tensor(index, device="cpu" if isinstance(index, int) else None)
    return table[(index % len(table)).to(table.device)[None]][0]


@dataclass(frozen=True, eq=False)
class Replay(Tracer):
    """Takes parameters from the guide, and the plan's other latents from their prior."""

    plan: Plan
    request: Request
    given: Given | None = None
    #: Only in the run from which the plan is made. Its guide may fail, since one with a latent for
    #: each training point cannot run to its end on other data.
    recorder: Recorder | None = None
    draws: SharedDraws | None = None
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
                self.draws and self.draws.around(plan.shared, in_guide=False),
                ReplayWhatFits(kept, is_strict=self.draws is not None and not past_call),
                StandIns(past, request.redraws_future) if is_filled else None,
                *(enumeration, OriginalObservations(), plate()),
                *(WholePlates(plan.whole_plates, self.recorder), around_model),
            )
        for name, node in trace.nodes.items():
            node.update(past=past.get(name), is_stale=name in splice.stale)
        guide_trace = Trace()
        for name, node in kept.items() if plan.weighs_guide and self.given is None else ():
            guide_trace.add_node(name, **node)
        return trace, guide_trace

    def finish(self, site: Site, message: Any, lift: Lift) -> None:
        plan, request, is_whole, mask = self.plan, self.request, True, site.present
        site.has_past = message["past"] is not None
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
            replicated = is_plain and request.replicates and replicates.can_draw(message, as_given)
        if "stand_ins" in message:
            site.varies = False
        if request.predicts and not message["is_stale"]:
            site.extras = replicates.values(message, lift, replicated)
            if site.present is not mask and site.present is not None:
                site.extras["unmasked"] = torch.ones_like(site.present) if mask is None else mask
        elif replicated:
            site.extras = replicates.draw(message, lift, site.present)
        if request.keep is not None:
            site.extras |= request.keep(message, site, lift)

    def _draw_guide(self, call: Call, plate: Context) -> dict[str, Any]:
        """By name, the messages of the guide's draws and factors."""
        plan, (_, guide, args, kwargs) = self.plan, call
        drawn = GuideRecorder(plan.stop_after, isinstance(poutine.unwrap(guide), Messenger))
        guide = on_known_sites(guide) if self.request.predicts else guide
        seeds = self.draws.around(plan.shared, in_guide=True) if self.draws else nullcontext()
        try:
            with seeds, suppress(GuideFinished), drawn, plate(), WholePlates(plan.whole_plates):
                if plan.stop_after != frozenset():
                    guide(*args, **kwargs)
        except Exception as error:
            if self.recorder is None or self.request.past is not None:
                raise
            self.recorder.guide_error = error
        return {message["name"]: message for message in drawn.messages}
