"""How to run a trained guide and its model on data that the guide was not trained on."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pyro import poutine
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_pac2m.scoring import replicates
from pyro_pac2m.scoring.handlers import (
    GuideFinished,
    GuideRecorder,
    OriginalObservations,
    ReplayWhatFits,
    WholePlates,
)
from pyro_pac2m.scoring.monitor import Monitor
from pyro_pac2m.structure.program import Call, Context, Tracer, traced
from pyro_pac2m.structure.sites import Lift

Names = frozenset[str]


@dataclass(frozen=True)
class Recipe(Tracer):
    """Takes parameters from the guide, and local latents from their prior."""

    #: The guide leaves sites out on purpose, and the rules for points check the data's shapes.
    validates: bool = field(default=False, kw_only=True)
    #: The plates that lose their ``subsample_size``. None means all.
    whole_plates: Names | None = None
    #: Latents whose values in the guide are not used.
    from_prior: Names = frozenset()
    #: Whether the guide's auxiliary sites count, as they do in an importance weight.
    keeps_auxiliary: bool = True
    #: If set, the guide is stopped once it has drawn these.
    stop_after: Names | None = None
    #: The observed sites for which to draw replicates.
    replicated: Names = frozenset()

    def trace(
        self, call: Call, plate: Context, enumeration: Messenger | None, around_model: Any
    ) -> tuple[Trace, Trace]:
        guide_trace = self.trace_guide(call, plate, failures=None)
        handlers = poutine.replay(trace=guide_trace), enumeration, OriginalObservations()
        plates = WholePlates(self.whole_plates, {})
        return traced(call.model, call, *handlers, plate(), plates, around_model), guide_trace

    def trace_guide(self, call: Call, plate: Context, failures: list[Exception] | None) -> Trace:
        """The guide's sites that count. An error is added to ``failures``, if that is given."""
        recorder = GuideRecorder(self.stop_after, isinstance(poutine.unwrap(call.guide), Messenger))
        try:
            if self.stop_after != frozenset():
                with suppress(GuideFinished), recorder, plate(), WholePlates(self.whole_plates, {}):
                    call.guide(*call.args, **call.kwargs)
        except Exception as error:
            if failures is None:
                raise
            failures.append(error)
        trace = Trace()
        for message in recorder.messages:
            is_auxiliary = message["infer"].get("is_auxiliary") or message["is_observed"]
            if message["name"] not in self.from_prior and (
                self.keeps_auxiliary or not is_auxiliary
            ):
                trace.add_node(message["name"], **message)
        return trace

    def extras(self, message: Any, lift: Lift) -> dict[str, Tensor]:
        return replicates.draw(message, lift) if message["name"] in self.replicated else {}


@dataclass(frozen=True)
class Trial(Recipe):
    """A run to learn the recipe from.

    The guide may fail, and only values that fit are replayed: a guide with a latent for each
    training point cannot run to its end on other data.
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
        guide_trace = self.trace_guide(call, plate, self.guide_errors)
        handlers = ReplayWhatFits(guide_trace), enumeration, OriginalObservations()
        plates = WholePlates(self.whole_plates, self.sizes)
        self.monitors.append(Monitor(plates))
        return traced(call.model, call, *handlers, plates, self.monitors[-1]), guide_trace

    def extras(self, message: Any, lift: Lift) -> dict[str, Tensor]:
        if message["is_observed"] and replicates.is_possible(message):
            self.replicable.add(message["name"])
        return {}
