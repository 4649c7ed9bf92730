"""Runs a trained guide and its model on new data, as a plan says."""

import math
from collections.abc import Callable, Collection, Mapping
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
from pyro_pac2m.scoring import splicing
from pyro_pac2m.scoring.handlers import (
    GuideFinished,
    GuideRecorder,
    OriginalObservations,
    ReplayWhatFits,
    SharedDraws,
    WholePlates,
)
from pyro_pac2m.scoring.large_counts import has_large_counts, precise_log_prob
from pyro_pac2m.scoring.outcomes import cache_class_probs, can_draw, read_outcome
from pyro_pac2m.scoring.plan import Plan
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.splicing import Splice, StandIns

#: A function from the numbers of a run's particles to the values of some sites, by name.
Given = Callable[[Tensor | int], dict[str, Tensor]]
#: The families whose probabilities can be listed, even for a subclass that cannot be drawn.
_CLASSES = (Bernoulli, Categorical, OneHotCategorical)


def row_of(table: Tensor, index: Tensor | int) -> Tensor:
    """The row of ``table`` for the particle with this number, also under vmap.

    The table repeats for particles beyond its end, as those of an engine's check may be.
    """
    index = torch.as_tensor(index, device="cpu" if isinstance(index, int) else None)
    return table[(index % len(table)).to(table.device)[None]][0]


def rows_of(tables: dict[str, Tensor], index: Tensor | int) -> dict[str, Tensor]:
    """Each table's row for the particle. With the tables bound, this is a ``Given``."""
    return {name: row_of(table, index) for name, table in tables.items()}


@dataclass(frozen=True, eq=False)
class Replay(TraceMaker):
    """Makes the traces of a score or a prediction.

    Parameters come from the guide, and the plan's other latents from their prior. With a past, the
    model first runs on that, and its sites' values are spliced into the run on the whole data.
    """

    plan: Plan
    request: Request
    #: Values of the latents, in place of a run of the guide.
    given: Given | None = None
    #: Only in the run from which the plan is made. Its guide may fail, since one with a latent for
    #: each training point cannot run to its end on other data.
    recorder: Recorder | None = None
    #: Only in a stream's runs, where it seeds each site.
    shared_draws: SharedDraws | None = None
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
        """The model's trace, and the guide's as far as its densities count."""
        plan, request = self.plan, self.request
        past_call = request.past and Call(call.model, call.guide, *request.past)
        if self.given is None:
            drawn = self._draw_guide(past_call or call, plate)
        else:
            values = self.given(current_particles())
            drawn = {name: {"value": value, "infer": {}} for name, value in values.items()}
        kept = self._without_redrawn(drawn)

        past: dict[str, Any] = {}
        if past_call and self.given is None:
            handlers = OriginalObservations(), plate(), WholePlates(plan.whole_plates)
            past_trace = traced(call.model, past_call, ReplayWhatFits(kept), *handlers)
            past = self._without_redrawn(past_trace.nodes)

        is_in_stream = self.shared_draws is not None
        splice = Splice(past, drawn, plan.new_groups)
        with splice:  # the trace must see spliced values
            trace: Any = traced(
                call.model,
                call,
                # From the outermost handler to the innermost, which sees each site first.
                self.shared_draws and self.shared_draws.around(in_guide=False),
                _Classes(plan.outcomes, request.draws_classes) if plan.outcomes else None,
                self.held and _Holding(self.held(current_particles())),
                ReplayWhatFits(kept, is_strict=is_in_stream and not past_call),
                StandIns(past, request.redraws_future) if request.predicts and past_call else None,
                enumeration,
                OriginalObservations(),
                plate(),
                WholePlates(plan.whole_plates, self.recorder),
                around_model,
            )
        for name, node in trace.nodes.items():
            node.update(past=past.get(name), is_stale=name in splice.stale)
        if request.predicts and self.shared_draws is not None and self.shared_draws.is_under_way:
            _spare_densities_of_draws(trace)

        guide_trace = Trace()
        if plan.weighs_guide and self.given is None:
            for name, node in kept.items():
                guide_trace.add_node(name, **node)
        return trace, guide_trace

    def finish(self, site: Site, message: Any, lift: Lift) -> None:
        """Leave the past out of the site's log-prob, and fill its ``extras`` for the reducers."""
        request, own_mask = self.request, site.present
        site.has_past = message["past"] is not None
        message["fn"] = message.pop("own_fn", message["fn"])
        if has_large_counts(site, message):
            site.log_prob = precise_log_prob(message, lift)
        has_grown = self._leave_out_past(site, message, lift)
        is_replicated = self._is_replicated(site, message, has_grown)
        if site.name in self.plan.outcomes and not isinstance(core(message["fn"]), _CLASSES):
            check_sampler(message["fn"])
        if "stand_ins" in message:
            site.varies = False

        if request.predicts and not message["is_stale"]:
            site.extras = _values(message, lift, is_replicated)
            if site.present is not own_mask and site.present is not None:  # the past is masked
                everywhere = torch.ones_like(site.present)
                site.extras["unmasked"] = everywhere if own_mask is None else own_mask
        elif is_replicated:
            site.extras = _by_element(read_outcome(message, lift), site.present)
        if request.keep is not None:
            site.extras |= request.keep(message, site, lift)

    def _leave_out_past(self, site: Site, message: Any, lift: Lift) -> bool:
        """Take what the past observed out of the log-prob. Returns whether its cells have grown."""
        is_given = site.kind in (Kind.OBSERVED, Kind.FACTOR)
        if not (is_given and site.has_past and message["past"]["is_observed"]):
            return False
        past = read_site(message["past"], False, lift)
        if self.recorder is not None:
            splicing.check_extends(site, past)
        splicing.leave_future(site, past)
        return splicing.has_grown(site, past)

    def _is_replicated(self, site: Site, message: Any, has_grown: bool) -> bool:
        """Whether to draw new values for the site. The recorded run finds out, for the plan."""
        if self.plan.replicated is not None:
            return site.name in self.plan.replicated
        if has_grown or site.value is None or site.enum_ids or not self.request.replicates:
            return False
        return can_draw(message, for_score=not self.request.predicts)

    def _without_redrawn(self, messages: Mapping[str, Any]) -> dict[str, Any]:
        return {name: m for name, m in messages.items() if name not in self.plan.from_prior}

    def _draw_guide(self, call: Call, plate: Context) -> dict[str, Any]:
        """By name, the messages of the guide's draws and factors."""
        plan, guide = self.plan, call.guide
        runs_model = isinstance(poutine.unwrap(guide), Messenger)
        if self.request.predicts:
            guide = on_known_sites(guide)
        drawn = GuideRecorder(plan.stop_after, runs_model)
        try:
            with (
                self.shared_draws.around(in_guide=True) if self.shared_draws else nullcontext(),
                self.noise or nullcontext(),
                suppress(GuideFinished),
                drawn,
                plate(),
                WholePlates(plan.whole_plates),
            ):
                if plan.stop_after != frozenset():
                    guide(*call.args, **call.kwargs)
        except Exception as error:
            if self.recorder is None or self.request.past is not None:
                raise
            # A guide with latents for the training rows may fail on other rows in any way. The
            # plan raises this error, unless the guide had drawn all that new rows need.
            self.recorder.guide_error = error
        return {message["name"]: message for message in drawn.messages}


def _spare_densities_of_draws(trace: Any) -> None:
    """Mask the sites that were drawn, since a prediction reads only their values.

    :meth:`Replay.finish` gives each its own distribution back.
    """
    for node in trace.nodes.values():
        if isinstance(node.get("fn"), TorchDistributionMixin) and not node["is_observed"]:
            node.update(fn=node["fn"].mask(False), own_fn=node["fn"])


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
            cache_class_probs(fn)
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
        cache_class_probs(fn)
        drawn = fresh_draw(fn, value)
        if "stand_ins" in message:  # which have been drawn, and read by later sites
            drawn = torch.where(message["stand_ins"], value, drawn)
        found["draw"] = lift(drawn, 0)
    return found


def _by_element(outcome: dict[str, Tensor], present: Tensor | None) -> dict[str, Tensor]:
    """The result of ``read_outcome`` as ``[particles, elements]``, and for classes one more dim.

    :param present: The site's mask. Where it is False, the observed values become NaN.
    """
    observed = outcome["observed"][:1]
    if present is not None:
        is_counted = present.any(0).reshape(1, -1, 1)
        observed = observed.reshape(1, is_counted.numel(), -1).where(is_counted, math.nan)
    flat = {}
    for key, tensor in (outcome | {"observed": observed}).items():
        classes = tensor.shape[-1:] if key == "probs" else ()
        flat[key] = tensor.reshape(len(tensor), -1, *classes)
    return flat
