"""Runs a trained guide and its model on data that the guide was not trained on."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pyro import poutine
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from pyro_pac2m.scoring import replicates
from pyro_pac2m.scoring.whole_data import RunMonitor, whole_data
from pyro_pac2m.structure.program import Call, Program, inside
from pyro_pac2m.structure.sites import Lift, Shortcut, Site


class HeldOutProgram(Program):
    """Takes parameters from the guide, and local latents from their prior.

    It starts as a survey, in which the guide may fail and only values that fit are replayed: a
    guide with a latent for each training point cannot run to its end on other data.
    """

    def __init__(self) -> None:
        super().__init__()
        self.monitor: RunMonitor | None = None
        self.may_enumerate = True
        #: The observed sites that are class labels.
        self.labels: set[str] = set()
        self.start_survey()

    def start_survey(self) -> None:
        self.is_survey = True
        self.guide_error: Exception | None = None
        #: The plates that lose their ``subsample_size``. None means all.
        self.widened: set[str] | None = None
        #: Latents whose values in the guide are not used.
        self.from_prior: set[str] = set()
        #: Whether the guide's auxiliary sites count, as they do in an importance weight.
        self.keeps_auxiliary = True
        #: If set, the guide is stopped once it has drawn these.
        self.stop_after: set[str] | None = None
        #: The observed sites for which to draw replicates.
        self.replicated: set[str] = set()

    def trace(
        self,
        call: Call,
        plate: Callable[[], AbstractContextManager[Any]],
        enumeration: Messenger | None,
    ) -> tuple[Any, Any]:
        with whole_data(lambda name: self.widened is None or name in self.widened):
            guide_trace = self._trace_guide(call, plate)
            model = inside(plate, call.model)
            replay = _ReplayWhatFits if self.is_survey else poutine.replay_messenger.ReplayMessenger
            model = replay(guide_trace)(enumeration(model) if enumeration else model)
            monitor = self.monitor
            with monitor or nullcontext(), monitor.messenger if monitor else nullcontext():
                return poutine.trace(model).get_trace(*call.args, **call.kwargs), guide_trace

    def _trace_guide(self, call: Call, plate: Callable[[], AbstractContextManager[Any]]) -> Trace:
        recorder = _GuideRecorder(
            self.stop_after, isinstance(poutine.unwrap(call.guide), Messenger)
        )
        try:
            if self.stop_after != set():
                with recorder, plate():
                    call.guide(*call.args, **call.kwargs)
        except _Enough:
            pass
        except Exception as error:
            if not self.is_survey:
                raise
            self.guide_error = error
        trace = Trace()
        for message in recorder.messages:
            is_auxiliary = message["infer"].get("is_auxiliary") or message["is_observed"]
            if message["name"] not in self.from_prior and (
                self.keeps_auxiliary or not is_auxiliary
            ):
                trace.add_node(message["name"], **message)
        return trace

    def read_model_site(self, message: Any, lift: Lift, shortcut: Shortcut | None) -> Site:
        site = super().read_model_site(message, lift, shortcut)
        if site.value is not None and self.is_survey:
            if not site.enum_ids and replicates.is_possible(message):
                self.replicated.add(site.name)
            if replicates.is_label(message["fn"]):
                self.labels.add(site.name)
        elif site.name in self.replicated:
            site.replicate = replicates.draw(message, lift)
        return site

    def should_enumerate(self, message: Any) -> bool:
        return self.may_enumerate and super().should_enumerate(message)

    def check_match(self, model_trace: Any, guide_trace: Any) -> None:
        """Here the guide leaves sites out on purpose."""

    def check_shapes(self, messages: list[Any], sites: list[Site]) -> None:
        """The rules for points check the data sites' shapes, whatever nesting training used."""


class _Enough(Exception):
    pass


class _GuideRecorder(Messenger):
    def __init__(self, stop_after: set[str] | None, runs_model: bool) -> None:
        super().__init__()
        self.messages: list[Any] = []
        self._missing = None if stop_after is None else set(stop_after)
        self._runs_model = runs_model

    def _pyro_post_sample(self, msg: Any) -> None:
        # Of observed sites, only a guide's own factors are part of log q.
        is_factor = msg["infer"].get("is_auxiliary") and not self._runs_model
        if site_is_subsample(msg) or (msg["is_observed"] and not is_factor):
            return
        self.messages.append(msg.copy())
        if self._missing is not None:
            self._missing.discard(msg["name"])
            if not self._missing:
                raise _Enough


class _ReplayWhatFits(poutine.replay_messenger.ReplayMessenger):
    def _pyro_sample(self, msg: Any) -> None:
        assert self.trace is not None
        if msg["name"] in self.trace and not site_is_subsample(msg):
            value: Any = self.trace.nodes[msg["name"]]["value"]
            if not msg["cond_indep_stack"] or value.shape == msg["fn"].shape():
                super()._pyro_sample(msg)
