"""Held-out data under a guide's draws, as a stream of chunks that reducers consume."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pyro_pac2m._runtime.arguments import checked_count
from pyro_pac2m._runtime.messages import warn
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.data.advice import advising
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.data.origin import are_the_same, check_split_by_rows, recall, was_trained_on
from pyro_pac2m.data.table import joined, longest
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.engines.runner import Runner
from pyro_pac2m.points.points import assemble
from pyro_pac2m.points.program import Call, Program
from pyro_pac2m.points.sites import Site
from pyro_pac2m.scoring import sources
from pyro_pac2m.scoring.plan import Plan, scored_layout
from pyro_pac2m.scoring.planning import make_plan
from pyro_pac2m.scoring.preparing import in_eval_mode, in_training, mixes_rows, set_up
from pyro_pac2m.scoring.recording import record
from pyro_pac2m.scoring.replay import Given, Replay
from pyro_pac2m.scoring.request import Request, Rows
from pyro_pac2m.scoring.shared_draws import SharedDraws

Function = Callable[..., Any]


class Chunk(NamedTuple):
    """One batch under some of the draws."""

    plan: Plan
    draws: range
    sites: list[Site]
    #: None in a prediction.
    points: Any

    def rows(self, tensor: Tensor) -> Tensor:
        """A tensor of these sites or points, with one row for each of the draws."""
        return tensor.detach()[: len(self.draws)].expand(len(self.draws), *tensor.shape[1:])


class Reducer(Protocol):
    """Keeps what it needs of each chunk."""

    def add(self, chunk: Chunk) -> None:
        """Take in the next draws of the current batch."""

    def end_batch(self) -> None:
        """The batch has had all its draws."""


def planned(call: Call, request: Request, given: Given | None = None) -> tuple[Plan, Program]:
    """The plan of a call, and the program that follows it. Raises if no score would be fair."""
    if request.past is not None and given is None:
        check_past(Call(call.model, call.guide, *request.past), request)
    switches = request.eval_mode or request.evaluates_norms
    with in_eval_mode(in_training(call[:2]) if switches else [], request):
        seen = record(call, request, given)
    plan = make_plan(seen, request)
    return plan, replace(seen.program, tracer=Replay(plan, request, given), lists_operations=True)


def _training_plan(train: Call, request: Request) -> Plan:
    request = replace(request, past=None, new_groups={}, may_lack_names=True, locates=False)
    set_up(train, request)
    return planned(train, replace(request, rows=Rows.TRAINING))[0]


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


class Stream:
    """The chunks of all batches. Each batch gets the same draws of the parameters.

    :param like: A stream that has been fed, and whose draws of the parameters this one repeats.
    :param given: Values that take the place of the guide's draws.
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
        like: "Stream | None" = None,
        given: Given | None = None,
    ) -> None:
        num_samples = checked_count("num_samples", num_samples)
        if request.past is not None:
            whole = batches.single or joined(batches.in_order(), longest(request.past))
            if whole and are_the_same(whole, request.past):  # no future follows
                check_past(Call(model, guide, *request.past), request)
                request = replace(request, rows=Rows.TRAINING, past=None)
                batches = batches.like(whole)
        self.pair, self.batches, self.request = (model, guide), batches.in_order(), request
        self._given = given
        unread = iter(self.batches)
        batch = next(unread)
        self._unread: Iterator[Batch] | None = chain([batch], unread)
        self._planned: dict[Any, tuple[Plan, Program]] = {}
        self._runners: dict[Plan, Runner] = {}
        self._warned: set[str] = set()
        self._modules = in_training((model, guide))
        with advising(model, self.batches):
            set_up(Call(model, guide, *(request.past or batch)), request)
            #: The first batch's.
            self.plan, self.program = self.plan_of(Call(model, guide, *batch))

        #: An ensemble's members take turns, so each round of this many draws is exact.
        self.round = self.program.ensemble_size or 1
        self.num_samples = math.ceil(num_samples / self.round) * self.round
        size = math.ceil(self.num_samples / math.ceil(self.num_samples / self.plan.largest_chunk))
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        seeds = torch.randint(2**62, (self.num_samples,), generator=generator, device="cpu")
        self._size, self._seeds, self._first_number = size, seeds[::size].tolist(), 0
        self._draws = SharedDraws(request.predicts, batches.single is not None)
        if like is not None:
            self._size, self._seeds, self._draws, self._first_number = like.draws_to_repeat()

    def draws_to_repeat(self) -> tuple[int, list[int], SharedDraws, int]:
        """The size and seeds of the chunks, their shared draws, and a batch number beyond ours."""
        return self._size, self._seeds, self._draws, self._first_number + 2**32

    def feed(self, *reducers: Reducer) -> None:
        """Give every chunk to every reducer."""
        batches, self._unread = self._unread or self.batches, None
        for number, batch in enumerate(batches, self._first_number):
            if self.request.predicts and number > self._first_number:
                check_split_by_rows(batch, recall(self.pair[1]))
            for chunk in self._chunks(Call(*self.pair, *batch), number):
                for reducer in reducers:
                    reducer.add(chunk)
            for reducer in reducers:
                reducer.end_batch()

    def check_modes(self) -> None:
        """Warn if a row's result would depend on its batch."""
        modules = () if self.request.eval_mode else self._modules
        if any(module.training and mixes_rows(module) for module in modules):
            warn(
                "A batch norm is in training mode, so each point's result depends on the others in "
                "its batch. To use the running statistics, call .eval() on its network first, or "
                "pass eval_mode=True."
            )

    def calls(self) -> Iterator[Call]:
        """One for each batch."""
        return (Call(*self.pair, *batch) for batch in self.batches)

    def plan_of(self, call: Call) -> tuple[Plan, Program]:
        """Batches of one shape share a plan, so its ``located`` is that of the first of them."""
        key = call.shapes()
        if key not in self._planned:
            self._planned[key] = planned(call, self.request, self._given)
        plan, program = self._planned[key]
        for message in (message for message in plan.warnings if message not in self._warned):
            self._warned.add(message)
            warn(message)
        return plan, program

    def _chunks(self, call: Call, number: int) -> Iterator[Chunk]:
        (plan, program), size, request = self.plan_of(call), self._size, self.request
        if plan not in self._runners:
            allows_plate = not request.predicts and self._given is None
            settings = Settings(
                size, is_training=False, reports_loop=False, allows_plate=allows_plate
            )
            tracer = Replay(plan, request, self._given, draws=self._draws)
            self._runners[plan] = Runner(replace(program, tracer=tracer), settings)
        for start, seed in zip(range(0, self.num_samples, size), self._seeds, strict=True):
            modes = in_eval_mode(self._modules, request)
            with sandbox(call, seed), torch.set_grad_enabled(plan.needs_autograd), modes:
                self._draws.begin(seed, number)
                sites = self._runners[plan].run(call, range(start, start + size)).sites
                points = None
                if not request.predicts:
                    layout = scored_layout(sites, size, plan.description, request.selection)
                    points = assemble(layout, size)
            yield Chunk(plan, range(start, min(start + size, self.num_samples)), sites, points)
