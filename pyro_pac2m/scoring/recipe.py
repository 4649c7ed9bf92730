"""How to run a trained guide and its model on data that the guide was not trained on."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pyro import poutine
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger

from pyro_pac2m._internals.pyro_runtime import on_known_sites
from pyro_pac2m.scoring import future, replicates
from pyro_pac2m.scoring.handlers import (
    GuideFinished,
    GuideRecorder,
    OriginalObservations,
    ReplayWhatFits,
    WholePlates,
)
from pyro_pac2m.scoring.monitor import Monitor
from pyro_pac2m.structure.program import Call, Context, Tracer, traced
from pyro_pac2m.structure.sites import Kind, Lift, Site, read_site

Names = frozenset[str]


@dataclass(frozen=True, eq=False)
class Recipe(Tracer):
    """Takes parameters from the guide, and local latents from their prior."""

    #: The guide leaves sites out on purpose, and the rules for points check the data's shapes.
    validates: bool = field(default=False, kw_only=True)
    #: The plates that lose their ``subsample_size``. None means all.
    whole_plates: Names | None = None
    #: Latents whose values in the guide are not used.
    from_prior: Names = frozenset()
    #: What the user asked to take from the prior, and this model lacks.
    unknown_names: Names = frozenset()
    #: Whether the guide's densities count, as they do in an importance weight.
    weighs_guide: bool = True
    #: If set, the guide is stopped once it has drawn these.
    stop_after: Names | None = None
    #: The observed sites for which to draw replicates.
    replicated: Names = frozenset()
    #: If set, the guide gets this call's arguments in place of the model's.
    guide_call: Call | None = None
    #: Whether those are the training data, which the model's arguments extend.
    continues: bool = False
    #: Whether to keep each site's value, and in place of replicates, whole draws.
    predicts: bool = False
    #: The latents that are the same for all points.
    shared: Names = frozenset()

    def trace(
        self, call: Call, plate: Context, enumeration: Messenger | None, around_model: Any
    ) -> tuple[Trace, Trace]:
        guide_trace = self.trace_guide(call, plate, failures=None)
        plates = WholePlates(self.whole_plates, {})
        model_trace = self.trace_model(call, guide_trace, plate, enumeration, plates, around_model)
        return model_trace, guide_trace if self.weighs_guide else Trace()

    def trace_guide(self, call: Call, plate: Context, failures: list[Exception] | None) -> Trace:
        """The guide's sites that count. An error is added to ``failures``, if that is given."""
        _, guide, args, kwargs = self.guide_call or call
        recorder = GuideRecorder(self.stop_after, isinstance(poutine.unwrap(guide), Messenger))
        guide = on_known_sites(guide) if self.predicts else guide
        try:
            if self.stop_after != frozenset():
                with suppress(GuideFinished), recorder, plate(), WholePlates(self.whole_plates, {}):
                    guide(*args, **kwargs)
        except Exception as error:
            if failures is None:
                raise
            failures.append(error)
        trace = Trace()
        for message in recorder.messages:
            if message["name"] not in self.from_prior:
                trace.add_node(message["name"], **message)
        return trace

    def trace_model(
        self, call: Call, guide_trace: Trace, plate: Context, enumeration: Any, *inner: Any
    ) -> Trace:
        """The model's trace, on the guide's values where they fit."""

        def run(call: Call, *handlers: Any) -> Trace:
            return traced(call.model, call, ReplayWhatFits(guide_trace), *handlers)

        if not (self.continues and self.guide_call):
            return run(call, enumeration, OriginalObservations(), plate(), *inner)
        plates = WholePlates(self.whole_plates, {})
        past: Any = run(self.guide_call, OriginalObservations(), plate(), plates).nodes
        past = {name: node for name, node in past.items() if name not in self.from_prior}
        continuation = future.Continuation(past, set(guide_trace.nodes))
        trace: Any = run(call, continuation, enumeration, OriginalObservations(), plate(), *inner)
        for name in past.keys() & trace.nodes.keys():
            trace.nodes[name]["past"] = past[name]
        return trace

    def finish(self, site: Site, message: Any, lift: Lift) -> None:
        if past := _past_of(site, message, lift):
            future.leave_future(site, past)
        if self.predicts:
            site.extras = replicates.values(message, lift, site.name in self.replicated)
        elif site.name in self.replicated:
            site.extras = replicates.draw(message, lift, site.present)


@dataclass(frozen=True, eq=False)
class Trial(Recipe):
    """A run to learn the recipe from.

    The guide may fail: one with a latent for each training point cannot run to its end on other
    data.
    """

    #: Plates that get another size than the model gives them.
    sizes: dict[str, int] = field(default_factory=dict)
    guide_errors: list[Exception] = field(default_factory=list, init=False)
    monitors: list[Monitor] = field(default_factory=list, init=False)
    #: The observed sites whose distributions can draw values like those observed.
    replicable: set[str] = field(default_factory=set, init=False)

    def trace(
        self, call: Call, plate: Context, enumeration: Messenger | None, around_model: Any
    ) -> tuple[Trace, Trace]:
        guide_trace = self.trace_guide(call, plate, None if self.continues else self.guide_errors)
        plates = WholePlates(self.whole_plates, self.sizes)
        self.monitors.append(monitor := Monitor(plates))
        return self.trace_model(call, guide_trace, plate, enumeration, plates, monitor), guide_trace

    def finish(self, site: Site, message: Any, lift: Lift) -> None:
        is_whole = True
        if past := _past_of(site, message, lift):
            future.check_extends(site, past)
            is_whole = not future.has_grown(site, past)
        is_plain = is_whole and site.value is not None and not site.enum_ids
        if is_plain and replicates.is_possible(message, as_given=not self.predicts):
            self.replicable.add(site.name)


def _past_of(site: Site, message: Any, lift: Lift) -> Site | None:
    is_data = site.kind is Kind.OBSERVED or (site.kind is Kind.FACTOR and bool(site.plates))
    has_past = is_data and "past" in message and message["past"]["is_observed"]
    return read_site(message["past"], False, lift) if has_past else None
