"""Each point's log-likelihood as a function of the latents, in unconstrained space."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to

from pyro_pac2m.data.batches import Batches, size_of
from pyro_pac2m.data.rows import joined, longest
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.engines.runner import Runner
from pyro_pac2m.points.points import assemble
from pyro_pac2m.points.program import Call
from pyro_pac2m.points.sites import Kind, Lift, Site
from pyro_pac2m.scoring.plan import Plan, scored_layout
from pyro_pac2m.scoring.replay import Replay
from pyro_pac2m.scoring.separable import are_separable
from pyro_pac2m.scoring.stream import Function, Stream
from pyro_pac2m.tools.reports.latents import Substitute


class CannotApply(Exception):
    """Why the test does not apply to this model."""


@dataclass(frozen=True)
class Latent:
    """A continuous latent's place in the vector of all of them."""

    name: str
    transform: Transform
    shape: torch.Size
    span: slice


@dataclass(eq=False)
class _OnTable:
    """The model, with its latents from a table. Engines search all it holds, so it holds little."""

    model: Any
    like: dict[str, Tensor]
    table: Tensor

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return Substitute(self.table, self.like).run(self.model, *args, **kwargs)


class Surface:
    """Runs the model on rows of unconstrained values, as particles of the usual engines.

    :param stream: That of the score, whose plans this follows.
    :param draws: The guide's, from :func:`unconstrained`. Discrete latents keep the first.
    """

    def __init__(self, stream: Stream, draws: dict[str, Tensor]) -> None:
        self._stream, supports = stream, dict[str, Any](stream.plan.supports)
        self._fixed = {name: v[0] for name, v in draws.items() if supports[name].is_discrete}
        self.latents: list[Latent] = []
        columns: list[Tensor] = []
        for name in (name for name in draws if name not in self._fixed):
            transform, start = biject_to(supports[name]), sum(c.shape[1] for c in columns)
            free = draws[name]
            columns.append(free.reshape(len(free), -1))
            span = slice(start, start + columns[-1].shape[1])
            self.latents.append(Latent(name, transform, free.shape[1:], span))
        if not columns:
            raise CannotApply("the guide draws no continuous latent")
        #: The guide's centre and spread.
        self.spread, self.centre = torch.std_mean(torch.cat(columns, 1), 0)
        like, table = {one.name: draws[one.name][0] for one in self.latents}, self.centre[None]
        self._model = _OnTable(stream.pair[0], like, table)
        self._runners: dict[Plan, Runner] = {}
        #: For each point, how many times it counts.
        self.weights = torch.cat(
            [self._run(call, table)[2].detach().cpu().double() for call in stream.calls()]
        )

    def parts(self, table: Tensor, unit: int = 1) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
        """Some rows of ``table`` and some points, their log-likelihoods, and the rows' log prior.

        The prior comes with the first batch only. Rows come in multiples of ``unit``.
        """
        start = 0
        for number, call in enumerate(self._stream.calls()):
            size = max(1, self._stream.plan_of(call)[0].largest_chunk // unit) * unit
            for first in range(0, len(table), size):
                rows = slice(first, min(first + size, len(table)))
                log_lik, log_prior, _ = self._run(call, table[rows])
                points = slice(start, start + log_lik.shape[1])
                yield rows, points, log_lik, log_prior * (not number)
            start = points.stop

    def _run(self, call: Call, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (plan, program), count, self._model.table = self._stream.plan_of(call), len(table), table
        request = replace(self._stream.request, replicates=False, keep=_log_det)
        call = call._replace(model=self._model)
        if plan not in self._runners:
            tracer = Replay(replace(plan, replicated=frozenset()), request, lambda _: self._fixed)
            settings = Settings(2, is_training=False, reports_loop=False, allows_plate=False)
            program = replace(program, tracer=tracer, ensemble_size=None)
            self._runners[plan] = Runner(program, settings)
            noise = torch.randn_like(self.spread.expand(3, -1))
            self._model.table = self.centre + self.spread * noise
            self._runners[plan].run(call, range(3))  # the engine is checked on rows that differ
            self._model.table = table
        sites = self._runners[plan].run(call, range(count)).sites
        layout = scored_layout(sites, count, plan.description, request.selection, plan.weighted)
        points = assemble(layout, count)
        log_prior: Any = sum((site.extras.get("log_det", 0.0) for site in sites), -points.kl)
        is_counted = points.weight > 0
        return points.log_lik[:, is_counted], log_prior, points.weight[is_counted]


def unconstrained(message: Any, site: Site, lift: Lift) -> dict[str, Tensor]:
    """A latent's ``free`` value. Its support may follow other latents, so each run has its own."""
    if site.kind is not Kind.LATENT or site.in_guide:
        return {}
    support, value = message["fn"].support, message["value"]
    return {"free": lift(value if support.is_discrete else biject_to(support).inv(value), 0)}


def _log_det(message: Any, site: Site, lift: Lift) -> dict[str, Tensor]:
    return {"log_det": lift(message["log_det"], 0)} if "log_det" in message else {}


_MOST_BYTES = 100_000_000


def as_one_call(model: Function, guide: Function, batches: Batches) -> Batches:
    """The batches as one, if that gives each point the same likelihood. Otherwise as they are."""
    if batches.single is not None:
        return batches
    first = batches.first(0)
    whole = joined(batches, _MOST_BYTES * longest(first) // size_of(first))
    if whole is None:
        return batches
    parts = [Call(model, guide, *batch) for batch in batches]
    return batches.like(whole) if are_separable(Call(model, guide, *whole), parts) else batches
