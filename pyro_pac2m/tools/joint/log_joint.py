"""The log joint density of a model on its training data, point by point."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import constraints

from pyro_pac2m._runtime.invalid import without_validation
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.rows import longest
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.engines.runner import ParticleRunner
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.enumeration import sum_out
from pyro_pac2m.points.minibatch import Minibatch
from pyro_pac2m.points.outcomes import support_of
from pyro_pac2m.points.points import Points, assemble
from pyro_pac2m.points.roles import Layout, Role, Selection, assign_roles
from pyro_pac2m.points.run import RunSetup, TraceMaker, params_in
from pyro_pac2m.points.sites import Kind, Site, aligned
from pyro_pac2m.points.tape import Tape
from pyro_pac2m.scoring.handlers import WholePlates
from pyro_pac2m.scoring.plan import Plan, scored_layout
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.tools.joint.latents import (
    BOUNDS,
    ELEMENTS,
    LOG_DET,
    VALUE,
    Asked,
    Columns,
    FromGuide,
    FromTable,
)


@dataclass
class Piece:
    """One batch under some rows of a table."""

    #: Which rows of the table, which batch, and which of all the batches' points.
    draws: slice
    batch: int
    span: slice
    #: Those rows of the table, in the model's type. All else can be differentiated in them.
    table: Tensor
    #: The log-likelihoods ``[draws, points]`` and the points' weights, on the model's device.
    points: Points
    #: For each latent, the log-determinant of its bijection, with the draws first.
    log_dets: list[Tensor]
    #: That of a ``poutine.scale`` around the latents. The guide has it too, so it is divided out.
    prior_scale: float
    #: If the piece was made ``by_element``: the terms whose sum is :meth:`log_prior`, each
    #: ``[draws or 1, elements]``.
    prior_terms: list[Tensor] = field(default_factory=list)

    def log_prior(self, is_unconstrained: bool = True) -> Tensor:
        """``[draws]`` on the CPU: all that belongs to no point. Only the first batch counts it.

        :param is_unconstrained: Whether it is the density of the table, with the bijections'
            log-determinants, or that of the model's own values.
        """
        if self.batch > 0:
            return self.table.new_zeros(len(self.table))
        total = -self.points.kl
        if self.points.outside_points is not None:
            total = total + self.points.outside_points
        total = total.cpu() / self.prior_scale
        for log_det in self.log_dets if is_unconstrained else ():
            total = total + log_det.reshape(len(log_det), -1).sum(1).cpu()
        return total

    def gradient(self, output: Tensor) -> Tensor:
        """The gradient of the output's sum, at each of the draws."""
        total = output.sum().cpu() + 0 * self.table[:, :1].sum()  # in case it reads no latent
        return torch.autograd.grad(total, self.table, retain_graph=True)[0]


class LogJoint:
    """Runs a model at the rows of a table of unconstrained latents, on the usual engines.

    The guide only says which latents there are, and gives draws of them. No plate is subsampled.

    :param batches: They must be the same on each pass.
    :param plan: That of the first batch.
    :param as_scored: If True, scales count as they do in a score, so only those that differ from
        row to row. Otherwise they count as in training.
    :param validates: If False, distributions check no arguments, which is quicker. The density is
        then as a rule NaN where the model is invalid.
    """

    def __init__(
        self,
        model: Function,
        guide: Function,
        batches: Batches,
        plan: Plan,
        selection: Selection,
        *,
        max_plate_nesting: float = math.inf,
        as_scored: bool = False,
        validates: bool = True,
    ) -> None:
        self.batches, self.plan = batches, plan
        self._selection, self._as_scored = selection, as_scored
        self._validation = nullcontext if validates else without_validation
        self._pair = [WholePlates(plan.whole_plates)(part) for part in (model, guide)]
        #: The most draws in one run. The plan's number is for the size of the first batch.
        lengths = [max(1, longest(batch)) for batch in batches]
        self.chunk = max(1, plan.largest_chunk * lengths[0] // max(lengths))
        self.columns, self._asked = Columns(), Asked()
        #: If set, a value for each column that the densities keep whatever the table says, or NaN.
        self.pinned: Tensor | None = None
        self._guide_trace_maker = FromGuide(self.columns, validates=False)
        self._table_trace_maker = FromTable(self.columns, self._asked, validates=False)
        self._nesting = max_plate_nesting
        self._from_guide = self._runner(self._guide_trace_maker)
        self._from_table = self._runner(self._table_trace_maker)
        self._take_missing_supports_from_guide()

    def calls(self) -> Iterator[Call]:
        """One for each batch."""
        return (self.call(batch) for batch in self.batches)

    def call(self, batch: Any) -> Call:
        """The call on these arguments."""
        return Call(self._pair[0], self._pair[1], *batch)

    def draw_guide(self, count: int, start: int = 0) -> Tensor:
        """A table of the guide's draws from number ``start`` on. The first call finds the columns.

        The columns of parameters hold their present values.
        """
        drawn = self._values(self._from_guide, next(self.calls()), count, first_seed=start)
        columns = self.columns
        if not (columns.examples or columns.held):
            for name, values in drawn.items():
                is_held = name in self._guide_trace_maker.without_bijection
                (columns.held if is_held else columns.examples)[name] = values[0].clone()
        table = torch.empty(count, columns.size, dtype=torch.double, device="cpu")
        for key, span in columns.spans().items():
            values = drawn[key] if isinstance(key, str) else columns.examples[key][None]
            table[:, span] = values.reshape(len(values), -1).cpu()
        return table

    def add_parameters(self, table: Tensor) -> tuple[Piece, dict[str, Tensor]]:
        """Give the model's own trainable parameters columns too, after those of the latents.

        Returns the first batch's piece at the table's first row, and the parameters by name.
        """
        with poutine.trace(param_only=True) as seen:
            piece = next(self.pieces(table[:1]))
        params = {name: p for name, p in params_in(seen.trace).items() if p.requires_grad}
        self.columns.examples |= {param: param.detach() for param in params.values()}
        return piece, params

    def pieces(self, table: Tensor, unit: int = 1, by_element: bool = False) -> Iterator[Piece]:
        """Each batch under all the rows of the table, in as few pieces as memory allows.

        :param unit: Each piece has a multiple of so many rows.
        :param by_element: Whether the pieces must know their ``prior_terms``.
        """
        size, first_point = max(1, self.chunk // unit) * unit, 0
        for batch, call in enumerate(self.calls()):
            for start in range(0, len(table), size):
                rows = self._ask(table[start : start + size], by_element)
                with sandbox(call, start), self._validation():
                    sites = self._from_table.run(call, range(len(rows))).sites
                piece = self._piece(sites, rows, start, batch, first_point)
                yield piece
            first_point = piece.span.stop

    def taped_pieces(self, vector: Tensor, keys: Iterable[Any]) -> Iterator[tuple[Piece, Tape]]:
        """Each batch at one vector, with a tape that follows these latents and parameters.

        The tape knows each of them by its position among ``keys``.
        """
        keys, spans, first_point = list(keys), self.columns.spans(), 0
        setup = RunSetup(self._table_trace_maker, self._nesting, lists_operations=False)
        for batch, call in enumerate(self.calls()):
            row, tape = self._ask(vector[None].clone(), by_element=True), Tape()
            for number, key in enumerate(keys):
                shape = self.columns.examples[key].shape
                tape.follow(number, row.detach()[0, spans[key]].view(shape))
            with sandbox(call, 0), self._validation(), Minibatch(), tape:
                sites, setup, _ = setup.run_until_known(call)
                piece = self._piece(sites, row, 0, batch, first_point)
            yield piece, tape
            first_point = piece.span.stop

    def values(
        self,
        table: Tensor,
        names: Iterable[str],
        call: Call | None = None,
        only: Collection[str] | None = None,
    ) -> dict[str, Tensor]:
        """The values of these sites or parameters, at each row of the table.

        :param call: By default that of the first batch.
        :param only: The latents that the table may set, if not all.
        """
        self._asked.names, self._asked.only = tuple(names), only
        try:
            if not self._asked.names:
                return {}
            return self._values(self._from_table, call or next(self.calls()), len(table), table)
        finally:
            self._asked.names, self._asked.only = (), None

    def _runner(self, trace_maker: TraceMaker) -> ParticleRunner:
        # Two particles make it choose a fast engine. Each run says how many it really has.
        settings = Settings(2, is_training=False, reports_loop=False, allows_plate=False)
        return ParticleRunner(RunSetup(trace_maker, declared_nesting=self._nesting), settings)

    def _take_missing_supports_from_guide(self) -> None:
        """A guide must draw only valid values, so its support will do where the model has none."""
        supports = self.plan.supports
        names = [name for name in self.plan.guided & supports.keys() if _is_unknown(supports[name])]
        if names:
            call = next(self.calls())
            with sandbox(call, 0), torch.no_grad():
                trace = TraceMaker().trace(call, nullcontext, None, nullcontext())[1]
            self.columns.supports |= {name: support_of(trace.nodes[name]["fn"]) for name in names}

    def _ask(self, rows: Tensor, by_element: bool) -> Tensor:
        """Make these rows the next run's. Returns the tensor in which it can be differentiated."""
        # An engine is checked to the precision of this tensor, which must be the model's own.
        dtypes = (example.dtype for example in self.columns.examples.values())
        rows = rows.detach().to(reduce(torch.promote_types, dtypes, torch.float32)).requires_grad_()
        self._asked.table, self._asked.by_element = rows, by_element
        if self.pinned is not None:
            self._asked.table = rows.where(self.pinned.isnan(), self.pinned.to(rows))
        return rows

    def _piece(
        self, sites: list[Site], rows: Tensor, first_row: int, batch: int, first_point: int
    ) -> Piece:
        layout = self._layout(sites, len(rows))
        points = assemble(layout, len(rows))
        latents = [p.site for p in layout.placements if LOG_DET in p.site.extras]
        scales = [site.scale for site in latents if isinstance(site.scale, float)]
        piece = Piece(
            draws=slice(first_row, first_row + len(rows)),
            batch=batch,
            span=slice(first_point, first_point + len(points.weight)),
            table=rows,
            points=points,
            log_dets=[site.extras[LOG_DET] for site in latents],
            prior_scale=max(scales, default=1.0),
        )
        if self._asked.by_element and batch == 0:
            piece.prior_terms = _prior_terms(piece)
        return piece

    def _layout(self, sites: list[Site], count: int) -> Layout:
        plan = self.plan
        if self._as_scored:
            return scored_layout(sites, count, plan.description, self._selection, plan.weighted)
        layout = assign_roles(sum_out(aligned(sites), count), plan.description, self._selection)
        if self._asked.by_element:  # a regulariser is then a term of its own, and in no point
            layout.placements = [
                p if p.role is Role.DATA or p.site.kind is Kind.LATENT else replace(p, group=None)
                for p in layout.placements
            ]
        return layout

    @torch.no_grad()
    def _values(
        self,
        runner: ParticleRunner,
        call: Call,
        count: int,
        table: Tensor | None = None,
        first_seed: int = 0,
    ) -> dict[str, Tensor]:
        parts: dict[str, list[Tensor]] = {}
        for start in range(0, count, self.chunk):
            size = min(self.chunk, count - start)
            if table is not None:
                self._asked.table = table[start : start + size]
            with sandbox(call, first_seed + start), without_validation():  # no density is read
                sites = runner.run(call, range(size)).sites
            for site in sites:
                found = [site.extras[VALUE]] if VALUE in site.extras else []
                parts.setdefault(site.name, []).extend(v.expand(size, *v.shape[1:]) for v in found)
        if lacking := [name for name, values in parts.items() if sum(map(len, values)) < count]:
            raise SiteComesAndGoes(lacking[0])
        return {name: torch.cat(values) for name, values in parts.items()}


class SiteComesAndGoes(ValueError):
    """The model has a site under some values of its latents, and not under others."""

    def __init__(self, name: str) -> None:
        super().__init__(f"Only some draws have '{name}', and standard errors need it in all.")
        self.name = name


def has_moving_bounds(site: Site) -> bool:
    """Whether this site of a piece is a latent with a bound that reads a latent or parameter."""
    return any(key.startswith(BOUNDS) and t.requires_grad for key, t in site.extras.items())


def _prior_terms(piece: Piece) -> list[Tensor]:
    sites = [p.site for p in piece.points.layout.placements if p.role is not Role.DATA]
    terms = [
        (site.extras[ELEMENTS] if ELEMENTS in site.extras else site.scaled()) / piece.prior_scale
        for site in sites
        if site.log_prob is not None
    ]
    terms += [log_det for log_det in piece.log_dets if log_det.requires_grad]
    return [term.reshape(len(term), -1) for term in terms]


def _is_unknown(support: Any) -> bool:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support is None or constraints.is_dependent(support)
