"""A model's log density on its training data, point by point, as a function of its latents."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.infer import ELBO
from torch import Tensor

from pyro_pac2m._runtime.invalid import without_validation
from pyro_pac2m._runtime.messages import is_out_of_memory
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m._runtime.tensors import map_tensors
from pyro_pac2m.bounds import robust_factors
from pyro_pac2m.data.advice import advising
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.engines.runner import Runner
from pyro_pac2m.losses import PointwiseLoss
from pyro_pac2m.objective.kinds import kinds_of
from pyro_pac2m.points.enumeration import sum_out
from pyro_pac2m.points.points import Points, assemble
from pyro_pac2m.points.program import Call, Program, Tracer, params_in
from pyro_pac2m.points.roles import Role, Selection, assign_roles
from pyro_pac2m.points.sites import Site, aligned
from pyro_pac2m.scoring.handlers import WholePlates
from pyro_pac2m.scoring.request import Request, Rows
from pyro_pac2m.scoring.stream import Function, planned
from pyro_pac2m.tools.reports.gaussian import Gaussian
from pyro_pac2m.tools.reports.latents import Asked, FromGuide, FromTable

MAX_LATENTS = 1000
_GUIDE_DRAWS, _CANDIDATES = 1000, 16


class Piece(NamedTuple):
    """One batch under some of the draws."""

    draws: slice
    points: slice
    #: The draws, in which the rest can be differentiated.
    table: Tensor
    #: ``[draws, points]``, weighted.
    log_lik: Tensor
    #: ``[draws]``, which only the first batch counts.
    log_prior: Tensor

    def gradient(self, output: Tensor) -> Tensor:
        """Of the output's sum, at each draw."""
        total = output.sum() + 0 * self.table.sum()
        return torch.autograd.grad(total, self.table, retain_graph=True)[0]


class Density:
    """The guide only says which latents there are, and where to start. The loss says what a point
    is, and gives ``kl_weight`` and ``robustness``. A model's own parameters count as latents.
    """

    def __init__(
        self, model: Function, guide: Function, batches: Batches, loss: Any, selection: Selection
    ) -> None:
        if not (loss is None or isinstance(loss, ELBO) or callable(loss)):
            raise TypeError(f"loss must be the loss that trained the guide, or None. Got {loss!r}.")
        self._kl_weight, self._robustness = 1.0, 0.0
        if isinstance(loss, PointwiseLoss):
            selection, self._robustness = loss.stepper.objective.selection, float(loss.robustness)
            self._kl_weight = max(float(loss.kl_weight), 1e-3)
        self.request = Request(selection=selection, rows=Rows.TRAINING, predicts=True)
        self.batches, self._nesting = batches, getattr(loss, "max_plate_nesting", math.inf)
        with advising(model, batches):
            #: The first batch's.
            self.plan, _ = planned(Call(model, guide, *next(iter(batches))), self.request)
        self._pair = [WholePlates(self.plan.whole_plates)(part) for part in (model, guide)]
        #: The most draws in one run.
        self.chunk, first = self.plan.largest_chunk, next(self.calls())

        drawn = self._values(self._runner(FromGuide(validates=False)), first, _GUIDE_DRAWS)
        self.asked = Asked({name: values[0] for name, values in drawn.items()})
        self._from_table = self._runner(FromTable(self.asked, validates=False))
        #: ``[draws, latents]``
        self.guide_draws = _in_a_row(drawn, _GUIDE_DRAWS)
        with poutine.trace(param_only=True) as seen:
            self.asked.table = self.guide_draws[:1]
            self._check(self._points(self._sites(self._from_table, first, 1), 1), drawn)
        params = {p: p.detach() for p in params_in(seen.trace).values() if p.requires_grad}
        self.asked.like |= params
        fixed = _in_a_row({key: value[None] for key, value in params.items()}, 1)
        self.guide_draws = torch.cat([self.guide_draws, fixed.expand(_GUIDE_DRAWS, -1)], 1)
        if not 0 < (size := self.guide_draws.shape[1]) <= MAX_LATENTS:
            raise ValueError(
                f"The model has {size:,} latent values and parameters, and standard errors need "
                f"from 1 to {MAX_LATENTS:,}. For intervals of single rows, use predict_rows."
            )
        self._begin(size - fixed.shape[1])

    def calls(self) -> Iterator[Call]:
        """One for each batch, with no subsampling inside it."""
        return (self.call(batch) for batch in self.batches)

    def call(self, batch: Any) -> Call:
        """For these arguments."""
        return Call(self._pair[0], self._pair[1], *batch)

    def locate(self) -> tuple[Tensor, Tensor, int]:
        """Each point's first and last row, which are -1 if it has none, and the number of rows."""
        request, spans, count = replace(self.request, predicts=False, locates=True), [], 0
        for call in self.calls():
            plan, _ = planned(call, request)
            assert plan.located is not None
            span = torch.stack([plan.located.first_row, plan.located.last_row])
            spans.append((span + count).where(span >= 0, -1))
            count += plan.num_rows
        first, last = torch.cat(spans, 1)
        return first, last, count

    def values(
        self, table: Tensor, names: Any, call: Call | None = None, only: Any = None
    ) -> dict[str, Tensor]:
        """The sites' values at each row of the table. ``only`` limits the latents that it sets."""
        self.asked.names, self.asked.only = tuple(names), only
        try:
            return self._values(self._from_table, call or next(self.calls()), len(table), table)
        finally:
            self.asked.names, self.asked.only = (), None

    def energy(self, table: Tensor) -> tuple[float, Tensor]:
        """The draws' mean negative log density, and its gradient at each."""
        value, gradients = 0.0, torch.zeros_like(table)
        try:
            for piece in self.pieces(table):
                total = piece.log_lik.cpu().sum(1, dtype=torch.double) + piece.log_prior
                value -= float(total.detach().sum()) / len(table)
                gradients[piece.draws] -= piece.gradient(total)
        except (ArithmeticError, RuntimeError, ValueError) as error:  # a step too far
            if is_out_of_memory(error):
                raise
            value = math.inf
        return value, gradients

    def pieces(self, table: Tensor) -> Iterator[Piece]:
        """Of each batch under all the draws."""
        done = 0
        for number, call in enumerate(self.calls()):
            for start in range(0, len(table), self.chunk):
                part = table[start : start + self.chunk].detach().requires_grad_()
                self.asked.table = part.where(self._is_read, self.start.centre)
                sites = self._sites(self._from_table, call, len(part), start)
                points = self._points(sites, len(part))
                log_lik, log_prior = self._terms(points, number)
                log_prior = log_prior + sum(
                    s.extras["log_det"].cpu() for s in sites if "log_det" in s.extras
                )
                log_prior = log_prior - (part - self.start.centre).square() @ self._ridge / 2
                draws, own = slice(start, start + len(part)), slice(done, done + log_lik.shape[1])
                yield Piece(draws, own, part, log_lik, log_prior * (number == 0))
            done = own.stop

    def _begin(self, num_latents: int) -> None:
        """Finds the start, the points' weights, and the latents that nothing reads."""
        draws, spread = self.guide_draws, self.guide_draws.std(0).nan_to_num(0.0)
        # The median of a guide with several modes may lie between them.
        table = torch.cat([draws.median(0)[0][None], draws[:_CANDIDATES], draws[:1] * 1.01 + 1e-4])
        table.requires_grad_()  # the last row is off the optimum, where a gradient may be zero
        self.asked.table, total, weights = table, table[:, 0] * 0, []
        self._offsets: list[Tensor] = []
        gradients = torch.zeros_like(table)
        for number, call in enumerate(self.calls()):
            points = self._points(self._sites(self._from_table, call, len(table)), len(table))
            log_lik, r = points.log_lik[:1].detach(), self._robustness
            factors = robust_factors(log_lik, points.weight, r, kinds_of(points))
            self._offsets.append(factors.log() - r * log_lik[0])
            log_lik, log_prior = self._terms(points, number)
            own = log_lik.sum(1).cpu() + log_prior * (number == 0) + 0 * table.sum(1)
            gradients += torch.autograd.grad(own.sum(), table)[0].abs()
            total = total + own.detach()
            weights.append(self._weights(points).detach().cpu().double())
        #: Each point's weight beside the prior, over all batches. A masked point's is zero.
        self.weights, self._is_read = torch.cat(weights), (gradients != 0).any(0)
        centre = table[total.nan_to_num(-math.inf).argmax()].detach()
        scale = spread.maximum(1e-4 * centre.abs()).clamp(min=1e-8)
        self.start = Gaussian(centre, scale.where(self._is_read, 1.0).diag())
        # A parameter has no prior, and may have directions that change nothing, as in a simplex.
        self._ridge = (100 * (1 + centre.abs())) ** -2
        self._ridge[:num_latents], self._ridge[~self._is_read] = 0.0, 1.0

    def _terms(self, points: Points, number: int) -> tuple[Tensor, Tensor]:
        log_lik, log_prior = points.log_lik, -points.kl
        if self._robustness:  # its gradient is each point's own, times its robust factor
            log_lik = (
                self._robustness * log_lik + self._offsets[number]
            ).expm1() / self._robustness
        if points.outside_points is not None:
            log_prior = log_prior + points.outside_points
        return self._weights(points) * log_lik, log_prior.cpu() / _prior_scale(points)

    def _weights(self, points: Points) -> Tensor:
        """Without the scale by which a minibatch stands for all the data."""
        scales = [
            site.scale if isinstance(site.scale, float) else math.prod(p.ratio for p in site.plates)
            for site in (p.site for p in points.layout.placements if p.role is Role.DATA)
            if site.log_prob is not None
        ]
        scale = _prior_scale(points) if self.batches.single else min(scales)
        return points.weight / (scale * self._kl_weight)

    def _runner(self, tracer: Tracer) -> Runner:
        settings = Settings(2, is_training=False, reports_loop=False, allows_plate=False)
        return Runner(Program(tracer, declared_nesting=self._nesting), settings)

    def _sites(self, runner: Runner, call: Call, count: int, seed: int = 0) -> list[Site]:
        with sandbox(call, seed), without_validation():
            return runner.run(call, range(count)).sites

    def _points(self, sites: list[Site], count: int) -> Points:
        summed = sum_out(aligned(sites), count)
        return assemble(assign_roles(summed, self.plan.description, self.request.selection), count)

    @torch.no_grad()
    def _values(
        self, runner: Runner, call: Call, count: int, table: Tensor | None = None
    ) -> dict[str, Tensor]:
        parts: dict[str, list[Tensor]] = {}
        for start in range(0, count, self.chunk):
            size = min(self.chunk, count - start)
            if table is not None:
                self.asked.table = table[start : start + size]
            for site in self._sites(runner, call, size, start):
                values = [value.expand(size, *value.shape[1:]) for value in site.extras.values()]
                parts.setdefault(site.name, []).extend(values)
        if lacking := [name for name, values in parts.items() if sum(map(len, values)) < count]:
            raise ValueError(
                f"Only some draws have '{lacking[0]}', and standard errors need it in all."
            )
        return {name: torch.cat(values) for name, values in parts.items()}

    def _check(self, points: Points, drawn: dict[str, Tensor]) -> None:
        if not (points.weight > 0).any():
            raise ValueError("The model observes no data here. Pass the data that trained it.")
        for site in (placement.site for placement in points.layout.placements):
            parts = [plate.name for plate in site.plates if plate.ratio > 1]
            if parts and self.batches.single:
                raise ValueError(
                    f"These data are only a minibatch of plate '{parts[0]}'. Pass all the data "
                    "that trained the guide, at once or as an iterable of batches."
                )
            is_own = parts or site.name in self.plan.local
            if site.name in drawn and is_own and not self.batches.single:
                raise ValueError(
                    f"Each batch has its own values of '{site.name}'. Pass all the rows at once."
                )


def kept(batches: Batches) -> Batches:
    """One pass. A tensor from inference mode can be no part of a graph, but its copy can."""
    if batches.single is None:
        return batches.fixed()
    return batches.like(map_tensors(lambda t: t.clone() if t.is_inference() else t, batches.single))


def _in_a_row(values: dict[Any, Tensor], count: int) -> Tensor:
    parts = [value.reshape(count, -1).cpu().double() for value in values.values()]
    return torch.cat([torch.zeros(count, 0, dtype=torch.double, device="cpu"), *parts], 1)


def _prior_scale(points: Points) -> float:
    """That of a ``poutine.scale`` around the latents, which the guide has too."""
    scales = (p.site.scale for p in points.layout.placements if "log_det" in p.site.extras)
    return max((scale for scale in scales if isinstance(scale, float)), default=1.0)
