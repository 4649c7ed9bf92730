"""Held-out data under a guide's draws, as a stream of chunks that reducers consume."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pyro_pac2m._runtime.arguments import checked_count
from pyro_pac2m._runtime.messages import warn
from pyro_pac2m._runtime.random_state import random_seed
from pyro_pac2m._runtime.reachable import Reachable
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.data.advice import advising
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.data.origin import are_the_same, check_split_by_rows, recall, was_trained_on
from pyro_pac2m.data.rows import joined, longest
from pyro_pac2m.engines.choice import UNDECIDED, Settings, choose_engine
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
from pyro_pac2m.scoring.kept_plans import (
    FirstRun,
    Prepared,
    PreparedByShapes,
    StalePlan,
    kept_by_fit,
)
from pyro_pac2m.scoring.plan import Plan, scored_layout
from pyro_pac2m.scoring.planning import make_plan
from pyro_pac2m.scoring.preparing import in_eval_mode, modules_in_training, set_up
from pyro_pac2m.scoring.recording import record
from pyro_pac2m.scoring.replay import Given, Replay
from pyro_pac2m.scoring.request import Keep, Request, Rows
from pyro_pac2m.scoring.samplers import QUICK_SAMPLERS
from pyro_pac2m.scoring.sobol_noise import NoNoise, SobolNoise

Function = Callable[..., Any]
#: The most draws in a chunk, unless the data are one batch that runs under vmap. A later batch may
#: be larger than the first, and the particle plate's check runs a whole chunk in the loop.
_CAUTIOUS_CHUNK = 250
#: A score's draws come in this many sets, from whose differences its error is estimated.
_INDEPENDENT_SETS = 10
#: A batch's number seeds its own noise. Numbers from this one on give a second pass other noise.
_BEYOND_ALL_BATCHES = 2**32
#: Stands among a stream's past warnings for the one on invalid draws, whose number may change.
_INVALID = "invalid draws"


class Chunk(NamedTuple):
    """One batch under some of the draws."""

    plan: Plan
    #: The numbers of the draws. The sites may have more particles, to fill the last chunk.
    draws: range
    sites: list[Site]
    #: The ``Points`` of a score. None in a prediction.
    points: Any
    #: Those of the ``draws`` at which the model is invalid. Other draws stand in their rows.
    replaced: Sequence[int] = ()

    def rows(self, tensor: Tensor) -> Tensor:
        """A tensor of these sites or points, detached, and with one row for each of the draws."""
        return tensor.detach()[: len(self.draws)].expand(len(self.draws), *tensor.shape[1:])


class Reducer(Protocol):
    """Keeps what it needs of each chunk."""

    def add(self, chunk: Chunk) -> None:
        """Take in the next draws of the current batch."""

    def end_batch(self) -> None:
        """The batch has had all its draws."""


def plan_call(call: Call, request: Request, given: Given | None = None) -> tuple[Plan, RunSetup]:
    """The plan of a call, and the setup whose runs follow it.

    This runs the model a few times, in a sandbox. It raises ValueError if no score would be fair.

    :param given: Values that take the place of the guide's draws.
    """
    if request.past is not None and given is None:
        _check_past(Call(call.model, call.guide, *request.past), request)
    with in_eval_mode(modules_in_training(call), request):
        recording = record(call, request, given)
    plan = make_plan(recording, request)
    replay = Replay(plan, request, given)
    return plan, replace(recording.setup, trace_maker=replay, lists_operations=True)


def _training_plan(train: Call, request: Request) -> Plan:
    """The plan under which these data are the training rows, and keep all their latents."""
    request = replace(request, past=None, new_groups={}, may_lack_names=True, locates=False)
    set_up(train, request)
    return plan_call(train, replace(request, rows=Rows.TRAINING))[0]


def needs_past(train: Call, request: Request) -> str | None:
    """The name of a latent that belongs to the training rows, such as a random walk, or None.

    If there is one, held-out data can be scored only as the future of those rows.

    :param train: The model and guide with their training data.
    """
    return min(_training_plan(train, request).of_rows, default=None)


def _check_past(past: Call, request: Request) -> None:
    """Refuse data that are said to be the training data, if they would borrow other latents."""
    plan = _training_plan(past, request)
    # What the guide computes from the data is right for any data.
    of_training_rows = plan.of_rows | (plan.local & plan.guided)
    borrowed = of_training_rows - plan.description.amortised.keys()
    if borrowed and was_trained_on(Batch(past.args, past.kwargs), recall(past.guide)) is False:
        raise sources.other_past(borrowed)


class Stream:
    """Runs a model on all batches under the guide's draws, and feeds the chunks to reducers.

    Each batch gets the same draws of the parameters. A draw at which the model is invalid on a
    batch is replaced there by a valid one, so reducers always get ``num_samples`` draws.

    :param num_samples: For an ensemble, it is rounded up to a multiple of the ensemble's size.
    :param seed: Decides all draws. Without one, torch's global generator picks it.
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
                _check_past(Call(model, guide, *request.past), request)
                request = replace(request, rows=Rows.TRAINING, past=None)
                batches = batches.like(whole)
        #: The model and the guide.
        self.pair = model, guide
        self.batches, self.request = batches.in_order(), request
        self._given, self._warns_of_invalid = given, warns_of_invalid
        self._warned: set[str] = set()

        # The source may be readable only once, so the first feed goes on with this very pass.
        first_pass = iter(self.batches)
        first_batch = next(first_pass)
        self._first_pass: Iterator[Batch] | None = chain([first_batch], first_pass)
        first_call = Call(model, guide, *first_batch)

        reachable = Reachable.of(first_call)
        self._modules = modules_in_training(reachable)
        self._prepared: PreparedByShapes = {}
        if self.batches.single is not None and given is None:
            self._prepared = kept_by_fit(first_call, request, self._modules)
        self._has_kept_plan = bool(self._prepared)
        # With a kept plan nothing runs before the first chunk, so that needs no second walk.
        self._reachable = reachable if self._has_kept_plan else None
        with advising(model, self.batches):
            set_up(Call(model, guide, *(request.past or first_batch)), request)
            first = self._prepare(first_call)
        #: Those of the first batch.
        self.plan, self.setup = first.plan, first.setup

        # An ensemble's members take turns, so each round of that many draws is exact.
        round_size = self.setup.ensemble_size or 1
        rounds = math.ceil(num_samples / round_size)
        num_sets = 1 if request.predicts else min(rounds, _INDEPENDENT_SETS)
        #: The sizes of runs of draws that are independent of each other, for a score's error.
        self.sets = [round_size * len(range(first, rounds, num_sets)) for first in range(num_sets)]
        self.num_samples = rounds * round_size
        #: Those of the last feed.
        self.invalid_draws = InvalidDraws(self.num_samples)

        self._seed = random_seed(None if seed is None else torch.Generator().manual_seed(seed))
        self._runners: dict[Plan, tuple[ParticleRunner, SharedDraws]] = {}
        #: Zero until the first batch's engine is known. All batches then have the same chunks.
        self._chunk_size = 0
        # The next three methods each vary one of these.
        self._first_batch_number = 0
        self._is_centred = False
        self._held: Given | None = None

    def with_other_noise(self) -> "Stream":
        """A stream with the same parameters, and new draws of all that belongs to the rows."""
        return self._copy(_first_batch_number=self._first_batch_number + _BEYOND_ALL_BATCHES)

    def at_centre(self, keep: Keep) -> "Stream":
        """A stream with the same draws from the priors, and the guide's normal noise at zero.

        :param keep: What its runs are to keep of each site, in place of the request's ``keep``.
        """
        return self._copy(_is_centred=True, request=replace(self.request, keep=keep))

    def continued(self, held: Given) -> "Stream":
        """A stream with new draws from the guide, in which the ``held`` sites do not change."""
        return self._copy(_held=held, _seed=random_seed())

    def feed(self, *reducers: Reducer) -> None:
        """Give every chunk of every batch to every reducer."""
        batches, self._first_pass = self._first_pass or self.batches, None
        self.invalid_draws = InvalidDraws(self.num_samples)
        for number, batch in enumerate(batches, self._first_batch_number):
            if self.request.predicts and number > self._first_batch_number:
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
        """The model and guide with each batch in turn."""
        return (Call(*self.pair, *batch) for batch in self.batches)

    def _copy(self, **attributes: Any) -> "Stream":
        """A copy with these attributes, which shares the plans and the size of the chunks."""
        other = copy.copy(self)
        vars(other).update(attributes, _runners={}, _first_pass=None, _reachable=None)
        return other

    def _prepare(self, call: Call) -> Prepared:
        """The batch's plan, whose warnings are given once.

        Batches of one shape share a plan, so its ``located`` is that of the first of them.
        """
        if (shapes := call.shapes()) not in self._prepared:
            self._prepared[shapes] = Prepared(*plan_call(call, self.request, self._given))
        prepared = self._prepared[shapes]
        for message in prepared.plan.warnings:
            if message not in self._warned:
                self._warned.add(message)
                warn(message)
        return prepared

    def _chunks(self, call: Call, batch_number: int) -> Iterator[Chunk]:
        """The chunks of one batch."""
        prepared = self._prepare(call)
        if prepared.plan not in self._runners:
            self._runners[prepared.plan] = self._new_runner(call, prepared)
        run_from = partial(self._run_chunk, call, prepared, batch_number)
        size = self._chunk_size
        # Where a whole chunk is invalid, as a chunk of one draw can be, further draws serve.
        spare_starts = count(self.num_samples + size, size)
        for start in range(0, self.num_samples, size):
            draws = range(start, min(start + size, self.num_samples))
            particles, points = run_from(start)
            replaced = self.invalid_draws.add(particles, draws)
            for _ in range(ENOUGH_DRAWS):
                if particles.count:
                    break
                particles, points = run_from(next(spare_starts))
            if not particles.count and particles.error is not None:
                raise particles.error
            yield Chunk(prepared.plan, draws, particles.sites, points, replaced)

    def _run_chunk(
        self,
        call: Call,
        prepared: Prepared,
        batch_number: int,
        start: int,
        known_invalid: Sequence[int] = (),
    ) -> tuple[Particles, Any]:
        """A chunk's worth of draws from ``start`` on, and for a score their points."""
        plan, size = prepared.plan, self._chunk_size
        runner, shared_draws = self._runners[plan]
        with self._running(call, plan, self._seed + start):
            shared_draws.begin(self._seed + start, batch_number)
            try:
                particles = runner.run(call, range(start, start + size), known_invalid)
            except Exception as error:
                if self._has_kept_plan:  # under a new plan, a fault of the model's own shows again
                    raise StalePlan from error
                raise
            if self.request.predicts and particles.count and start == 0:
                self._note_first_run(prepared, particles)
            if self.request.predicts or not particles.count:
                return particles, None
            layout = scored_layout(particles.sites, size, plan.description, self.request.selection)
            points = assemble(layout, size)
        # Nothing raises for an invalid draw where validation is off, or in a factor.
        is_nan = points.log_lik.detach().sum(1).isnan()
        if known_invalid or not is_nan.any() or is_nan.all():
            return particles, points
        known_invalid = [particles.kept[row] for row in is_nan.nonzero().flatten().tolist()]
        return self._run_chunk(call, prepared, batch_number, start, known_invalid)

    def _note_first_run(self, prepared: Prepared, particles: Particles) -> None:
        """A plan from an earlier call is trusted while its runs give the same sites as they did."""
        form = [(site.name, site.kind, site.shape) for site in particles.sites]
        this_run = FirstRun(particles.choice, form)
        first_run = prepared.first_runs.setdefault(repr(self.request.keep), this_run)
        if self._has_kept_plan and first_run.form != form:
            raise StalePlan

    @contextmanager
    def _running(self, call: Call, plan: Plan, seed: int) -> Iterator[None]:
        """The surroundings of each run: a sandbox, and the modes of autograd and of networks."""
        roots, self._reachable = self._reachable or call, None
        with (
            sandbox(roots, seed, QUICK_SAMPLERS),
            torch.set_grad_enabled(plan.needs_autograd),
            in_eval_mode(self._modules, self.request),
        ):
            yield

    def _new_runner(self, call: Call, prepared: Prepared) -> tuple[ParticleRunner, SharedDraws]:
        """A runner for batches of this shape, and the handler that seeds its sites."""
        plan, request = prepared.plan, self.request
        shared_draws = SharedDraws(plan.shared)
        noise = SobolNoise(self.sets, self._seed, plan.shared)
        if self._is_centred:
            noise = NoNoise(plan.shared)
        replay = Replay(
            plan, request, self._given, shared_draws=shared_draws, noise=noise, held=self._held
        )
        setup = replace(prepared.setup, trace_maker=replay, lists_operations=False)
        settings = Settings(
            self.num_samples,
            is_training=False,
            reports_loop=False,
            allows_plate=False,
            on_invalid=OnInvalid.REPLACE,
        )
        if first_run := prepared.first_runs.get(repr(request.keep)):
            choice = first_run.choice
        else:
            with self._running(call, plan, self._seed):
                choice = choose_engine(setup, call, settings)
        is_vmapped = isinstance(choice.engine, Vmap)
        self._chunk_size = self._chunk_size or self._even_chunk_size(plan, is_vmapped)
        settings = replace(settings, num_particles=self._chunk_size)
        if is_vmapped or request.predicts or self._given:
            checked = None if choice is UNDECIDED else choice
            return ParticleRunner(setup, settings, checked), shared_draws
        # A score may still run under the particle plate, whose check needs the size of the chunks.
        setup = replace(setup, lists_operations=True)
        return ParticleRunner(setup, replace(settings, allows_plate=True)), shared_draws

    def _even_chunk_size(self, plan: Plan, is_vmapped: bool) -> int:
        """The size that splits the draws evenly into as few chunks as memory allows."""
        largest = plan.largest_chunk
        if not (is_vmapped and self.batches.single is not None):
            largest = min(largest, _CAUTIOUS_CHUNK)
        num_chunks = math.ceil(self.num_samples / largest)
        return math.ceil(self.num_samples / num_chunks)
