"""Held-out data under a guide's draws, as a stream of chunks that reducers consume."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pyro_pac2m._runtime.arguments import checked_count
from pyro_pac2m._runtime.messages import warn
from pyro_pac2m._runtime.reachable import Reachable
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m._runtime.tensors import leaves_in
from pyro_pac2m.data.advice import advising
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.data.origin import are_the_same, check_split_by_rows, recall, was_trained_on
from pyro_pac2m.data.rows import joined, longest
from pyro_pac2m.engines.choice import UNDECIDED, Choice, Settings, choose_engine
from pyro_pac2m.engines.runner import ParticleRunner, Particles
from pyro_pac2m.engines.sifting import OnInvalid
from pyro_pac2m.engines.vmap import Vmap
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.points import assemble
from pyro_pac2m.points.run import ENOUGH_DRAWS, RunSetup
from pyro_pac2m.points.sites import Site
from pyro_pac2m.scoring import sources
from pyro_pac2m.scoring.handlers import SharedDraws
from pyro_pac2m.scoring.invalid_draws import InvalidDraws
from pyro_pac2m.scoring.plan import Plan, scored_layout
from pyro_pac2m.scoring.planning import make_plan
from pyro_pac2m.scoring.poisson import draw_poisson
from pyro_pac2m.scoring.preparing import in_eval_mode, modules_in_training, set_up
from pyro_pac2m.scoring.recording import record
from pyro_pac2m.scoring.replay import Given, Replay
from pyro_pac2m.scoring.request import Keep, Request, Rows
from pyro_pac2m.scoring.sobol_noise import NoNoise, SobolNoise

Function = Callable[..., Any]
# The most draws in a chunk, unless one call runs under vmap. A later batch may be larger than the
# first, and the plate's check runs a whole chunk in the loop.
_CAUTIOUS_CHUNK = 250
#: A score's draws come in this many sets, from whose differences its error is estimated.
_INDEPENDENT_SETS = 10
#: A Fit keeps the plans of this many shapes of call, since each holds the sites of a run.
_MOST_KEPT_PLANS = 32
#: Stands among a stream's past warnings for the one on invalid draws, whose number may change.
_INVALID = "invalid draws"
#: They draw from the same laws as torch's own, but sooner.
_QUICK_SAMPLERS = {torch.ops.aten.poisson.default: draw_poisson}


class Chunk(NamedTuple):
    """One batch under some of the draws."""

    plan: Plan
    draws: range
    sites: list[Site]
    #: None in a prediction.
    points: Any
    #: Those of the ``draws`` at which the model is invalid. Other draws stand in their rows.
    replaced: Sequence[int] = ()

    def rows(self, tensor: Tensor) -> Tensor:
        """A tensor of these sites or points, with one row for each of the draws."""
        return tensor.detach()[: len(self.draws)].expand(len(self.draws), *tensor.shape[1:])


class Reducer(Protocol):
    """Keeps what it needs of each chunk."""

    def add(self, chunk: Chunk) -> None:
        """Take in the next draws of the current batch."""

    def end_batch(self) -> None:
        """The batch has had all its draws."""


def plan_call(call: Call, request: Request, given: Given | None = None) -> tuple[Plan, RunSetup]:
    """The plan of a call, and the setup that follows it. Raises if no score would be fair."""
    if request.past is not None and given is None:
        check_past(Call(call.model, call.guide, *request.past), request)
    with in_eval_mode(modules_in_training(call), request):
        seen = record(call, request, given)
    plan = make_plan(seen, request)
    return plan, replace(
        seen.setup, trace_maker=Replay(plan, request, given), lists_operations=True
    )


def _training_plan(train: Call, request: Request) -> Plan:
    request = replace(request, past=None, new_groups={}, may_lack_names=True, locates=False)
    set_up(train, request)
    return plan_call(train, replace(request, rows=Rows.TRAINING))[0]


def needs_past(train: Call, request: Request) -> str | None:
    """A latent of the training rows for whose sake held-out data must continue those rows."""
    return min(_training_plan(train, request).of_rows, default=None)


def check_past(past: Call, request: Request) -> None:
    """Refuse data that are said to be the training data, if they would borrow other latents."""
    plan = _training_plan(past, request)
    # What the guide computes from the data is right for any data.
    own = (plan.of_rows | plan.local & plan.guided) - plan.description.amortised.keys()
    if own and was_trained_on(Batch(*past[2:]), recall(past.guide)) is False:
        raise ValueError(sources.OTHER_PAST.format(min(own)))


class StalePlan(Exception):
    """A plan that was kept from an earlier call does not fit this one."""


@dataclass
class _Prepared:
    """What one shape of batch needs before it can run."""

    plan: Plan
    setup: RunSetup
    #: For each ``keep`` of a prediction: the engine, and the sites of its first run.
    engines: dict[Any, tuple[Choice, list[Any]]] = field(default_factory=dict)


class Stream:
    """The chunks of all batches. Each batch gets the same draws of the parameters.

    A draw at which the model is invalid on a batch is replaced there by a valid one, so reducers
    always get ``num_samples`` draws.

    :param given: Values that take the place of the guide's draws.
    :param warns_of_invalid: Whether to say how many draws were invalid, once, after a feed.
    """

    def __init__(
        self,
        model: Function,
        guide: Function,
        batches: Batches,
        num_samples: int,
        request: Request,
        seed: int | None = None,
        *,
        given: Given | None = None,
        warns_of_invalid: bool = True,
    ) -> None:
        num_samples = checked_count("num_samples", num_samples)
        if request.past is not None:
            whole = batches.single or joined(batches.in_order(), longest(request.past))
            if whole and are_the_same(whole, request.past):  # no future follows
                check_past(Call(model, guide, *request.past), request)
                request = replace(request, rows=Rows.TRAINING, past=None)
                batches = batches.like(whole)
        self.pair, self.batches, self.request = (model, guide), batches.in_order(), request
        unread = iter(self.batches)
        batch = next(unread)
        self._unread: Iterator[Batch] | None = chain([batch], unread)
        self._given, self._warned = given, set[str]()
        self._held: Given | None = None
        self._warns_of_invalid = warns_of_invalid
        self._runners: dict[Plan, tuple[ParticleRunner, SharedDraws]] = {}
        reachable = Reachable.of(Call(model, guide, *batch))
        self._modules = modules_in_training(reachable)
        self._prepared = self._kept_by_fit(batch)
        self._is_from_earlier = bool(self._prepared)
        # With a kept plan nothing runs before the first chunk, so that needs no second walk.
        self._reachable = reachable if self._is_from_earlier else None
        with advising(model, self.batches):
            set_up(Call(model, guide, *(request.past or batch)), request)
            #: The first batch's.
            self.plan, self.setup = self.plan_of(Call(model, guide, *batch))

        # An ensemble's members take turns, so each round of that many draws is exact.
        each = self.setup.ensemble_size or 1
        rounds = math.ceil(num_samples / each)
        num_sets = 1 if request.predicts else min(rounds, _INDEPENDENT_SETS)
        #: The sizes of runs of draws that are independent of each other, for a score's error.
        self.sets = [each * len(range(first, rounds, num_sets)) for first in range(num_sets)]
        self.num_samples = rounds * each
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        self._seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
        self._size, self._first_number, self._is_centred = 0, 0, False

    def with_other_noise(self) -> "Stream":
        """The same parameters, with new draws of all that belongs to the rows."""
        return self._varied(_first_number=self._first_number + 2**32)

    def at_centre(self, keep: Keep) -> "Stream":
        """The same draws from the priors, with the guide's normal latents held at their centres."""
        return self._varied(_is_centred=True, request=replace(self.request, keep=keep))

    def continued(self, held: Given) -> "Stream":
        """New draws from the guide, under which the model's sites in ``held`` keep their values."""
        return self._varied(_held=held, _seed=int(torch.randint(2**62, (), device="cpu")))

    def feed(self, *reducers: Reducer) -> None:
        """Give every chunk to every reducer."""
        batches, self._unread = self._unread or self.batches, None
        #: Those of the last feed.
        self.invalid_draws = InvalidDraws(self.num_samples)
        for number, batch in enumerate(batches, self._first_number):
            if self.request.predicts and number > self._first_number:
                check_split_by_rows(batch, recall(self.pair[1]))
            for chunk in self._chunks(Call(*self.pair, *batch), number):
                for reducer in reducers:
                    reducer.add(chunk)
            for reducer in reducers:
                reducer.end_batch()
        if self.invalid_draws.numbers and self._warns_of_invalid and _INVALID not in self._warned:
            self._warned.add(_INVALID)
            warn(self.invalid_draws.message())

    def calls(self) -> Iterator[Call]:
        """One for each batch."""
        return (Call(*self.pair, *batch) for batch in self.batches)

    def plan_of(self, call: Call) -> tuple[Plan, RunSetup]:
        """Batches of one shape share a plan, so its ``located`` is that of the first of them."""
        if (key := call.shapes()) not in self._prepared:
            self._prepared[key] = _Prepared(*plan_call(call, self.request, self._given))
        plan = self._prepared[key].plan
        for message in (message for message in plan.warnings if message not in self._warned):
            self._warned.add(message)
            warn(message)
        return plan, self._prepared[key].setup

    def _varied(self, **attributes: Any) -> "Stream":
        other = copy.copy(self)
        vars(other).update(attributes, _runners={}, _unread=None, _reachable=None)
        return other

    def _kept_by_fit(self, batch: Batch) -> dict[Any, _Prepared]:
        """A ``Fit`` keeps a prediction's plan for single calls that differ only in values."""
        (model, kept), request = recall(self.pair[1]).get("plans", (None, {})), self.request
        leaves = list(leaves_in(batch))
        is_plain = all(isinstance(leaf, Tensor | int | float | str | None) for leaf in leaves)
        is_alone = self.batches.single is not None and not (request.past or self._given)
        if (
            model is not self.pair[0]
            or not (is_plain and is_alone and request.predicts)
            or request.locates
        ):
            return {}
        forms = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in leaves]
        wishes = vars(request) | {"keep": type(request.keep), "new_groups": {**request.new_groups}}
        modes = list(map(id, self._modules)), torch.is_inference_mode_enabled()
        key = repr((forms, list(batch.kwargs), wishes, modes))
        kept[key] = kept.pop(key, {})
        if len(kept) > _MOST_KEPT_PLANS:
            del kept[next(iter(kept))]
        return kept[key]

    def _chunks(self, call: Call, number: int) -> Iterator[Chunk]:
        """The chunks of the batch with this ``number``."""
        plan = self.plan_of(call)[0]
        if plan not in self._runners:
            self._runners[plan] = self._runner(call)
        # Where a whole chunk is invalid, as a chunk of one draw can be, further draws serve.
        spares = count(self.num_samples + self._size, self._size)
        for start in range(0, self.num_samples, self._size):
            draws = range(start, min(start + self._size, self.num_samples))
            particles, points = self._chunk_from(start, call, plan, number)
            replaced = self.invalid_draws.add(particles, draws)
            for _ in range(ENOUGH_DRAWS):
                if not particles.count:
                    particles, points = self._chunk_from(next(spares), call, plan, number)
            if not particles.count and particles.error is not None:
                raise particles.error
            yield Chunk(plan, draws, particles.sites, points, replaced)

    def _chunk_from(
        self, start: int, call: Call, plan: Plan, number: int, known_invalid: Sequence[int] = ()
    ) -> tuple[Particles, Any]:
        """A chunk's worth of draws from ``start`` on, and for a score their points."""
        (runner, draws), size, request = self._runners[plan], self._size, self.request
        with self._running(call, self._seed + start):
            draws.begin(self._seed + start, number)
            particles = self._run(runner, call, range(start, start + size), known_invalid)
            if request.predicts or not particles.count:
                return particles, None
            layout = scored_layout(particles.sites, size, plan.description, request.selection)
            points = assemble(layout, size)
        # Nothing raises for an invalid draw where validation is off, or in a factor.
        is_nan = points.log_lik.detach().sum(1).isnan()
        if known_invalid or not is_nan.any() or is_nan.all():
            return particles, points
        known_invalid = [particles.kept[row] for row in is_nan.nonzero().flatten().tolist()]
        return self._chunk_from(start, call, plan, number, known_invalid)

    @contextmanager
    def _running(self, call: Call, seed: int) -> Iterator[None]:
        needs_autograd = self._prepared[call.shapes()].plan.needs_autograd
        roots, self._reachable = self._reachable or call, None
        with sandbox(roots, seed, _QUICK_SAMPLERS), torch.set_grad_enabled(needs_autograd):
            with in_eval_mode(self._modules, self.request):
                yield

    def _runner(self, call: Call) -> tuple[ParticleRunner, SharedDraws]:
        """The first runner also sets the size of the chunks."""
        prepared, request = self._prepared[call.shapes()], self.request
        plan, draws = prepared.plan, SharedDraws(prepared.plan.shared)
        noise = SobolNoise(self.sets, self._seed, plan.shared)
        noise = NoNoise(plan.shared) if self._is_centred else noise
        trace_maker = Replay(plan, request, self._given, None, draws, noise, self._held)
        setup = replace(prepared.setup, trace_maker=trace_maker, lists_operations=False)
        settings = Settings(
            self.num_samples,
            is_training=False,
            reports_loop=False,
            allows_plate=False,
            on_invalid=OnInvalid.REPLACE,
        )
        choice: Choice | None = prepared.engines.get(repr(request.keep), (None,))[0]
        if choice is None:
            with self._running(call, self._seed):
                choice = choose_engine(setup, call, settings)
        is_vmapped = isinstance(choice.engine, Vmap)
        if not self._size:
            is_free = is_vmapped and self.batches.single is not None
            most = plan.largest_chunk if is_free else min(plan.largest_chunk, _CAUTIOUS_CHUNK)
            self._size = math.ceil(self.num_samples / math.ceil(self.num_samples / most))
        settings = replace(settings, num_particles=self._size)
        if not (is_vmapped or request.predicts or self._given):
            setup = replace(setup, lists_operations=True)
            return ParticleRunner(setup, replace(settings, allows_plate=True)), draws
        return ParticleRunner(setup, settings, None if choice is UNDECIDED else choice), draws

    def _run(
        self, runner: ParticleRunner, call: Call, particles: range, known_invalid: Sequence[int]
    ) -> Particles:
        """A plan from an earlier call is trusted while its runs give the same sites as they did."""
        try:
            result = runner.run(call, particles, known_invalid)
        except Exception as error:
            if self._is_from_earlier:
                raise StalePlan from error
            raise
        if particles.start == 0 and self.request.predicts and result.count:
            engines, form = self._prepared[call.shapes()].engines, _form(result.sites)
            known = engines.setdefault(repr(self.request.keep), (result.choice, form))
            if self._is_from_earlier and known[1] != form:
                raise StalePlan
        return result


def _form(sites: list[Site]) -> list[Any]:
    return [(site.name, site.kind, site.shape) for site in sites]
