"""Each point's log-likelihood as a function of the latents, in unconstrained space."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Transform, biject_to

from pyro_pac2m.data.batches import Batches
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.engines.runner import Runner
from pyro_pac2m.scoring.layout import layout_of
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.scoring.survey import Survey, survey
from pyro_pac2m.structure.distributions import core
from pyro_pac2m.structure.points import assemble
from pyro_pac2m.structure.program import ENSEMBLE_SIZE, Call


class CannotApply(Exception):
    """Why the test does not apply to this model."""


@dataclass(frozen=True)
class Latent:
    """A continuous latent's place in the vector of all of them."""

    name: str
    transform: Transform
    shape: torch.Size
    span: slice


class Distributions(Messenger):
    """Notes each site's distribution, as the model last gave it."""

    def __init__(self) -> None:
        super().__init__()
        self.supports: dict[str, Any] = {}
        #: The observed sites' families, such as "Poisson".
        self.families: dict[str, str] = {}

    def _pyro_post_sample(self, msg: Any) -> None:
        if msg["is_observed"]:
            self.families[msg["name"]] = type(core(msg["fn"])).__name__
        elif isinstance(msg["fn"], torch.distributions.Distribution):
            self.supports[msg["name"]] = msg["fn"].support


@dataclass
class _RowGuide:
    """A guide whose particles are the rows of a table, as an ensemble's are its members."""

    latents: list[Latent]
    fixed: dict[str, Tensor]
    table: Tensor

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        count = len(self.table)
        choice = dist.Categorical(logits=self.table.new_zeros(count)).mask(False)
        infer: Any = {"is_auxiliary": True, ENSEMBLE_SIZE: count}
        row = self.table[pyro.sample("_row", choice, infer=infer)[None]][0]
        values = {x.name: x.transform(row[x.span].reshape(x.shape)) for x in self.latents}
        for name, value in (values | self.fixed).items():
            pyro.sample(name, dist.Delta(value, event_dim=value.dim()))


class Surface:
    """Runs the model on rows of unconstrained values, as particles of the usual engines.

    :param draws: For each latent that the guide draws, its draws. Discrete ones keep the first.
    """

    def __init__(
        self,
        model: Function,
        batches: Batches,
        request: Request,
        draws: dict[str, Tensor],
        supports: dict[str, Any],
    ) -> None:
        self._model, self._batches, self._request = model, batches, request
        fixed = {name: v[0] for name, v in draws.items() if supports[name].is_discrete}
        self.latents: list[Latent] = []
        columns: list[Tensor] = []
        for name in (name for name in draws if name not in fixed):
            transform, start = biject_to(supports[name]), sum(c.shape[1] for c in columns)
            free = transform.inv(draws[name])
            columns.append(free.reshape(len(free), -1))
            span = slice(start, start + columns[-1].shape[1])
            self.latents.append(Latent(name, transform, free.shape[1:], span))
        if not columns:
            raise CannotApply("the guide draws no continuous latent")
        #: The guide's centre and spread.
        self.spread, self.centre = torch.std_mean(torch.cat(columns, 1), 0)
        self._guide = _RowGuide(self.latents, fixed, self.centre[None])
        self._surveys: dict[Any, Survey] = {}
        self._runners: dict[Any, Runner] = {}

    def parts(self, table: Tensor, unit: int = 1) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
        """Some rows of ``table`` and some points, their log-likelihoods, and the rows' log prior.

        The prior comes with the first batch only. Rows come in multiples of ``unit``.
        """
        start = 0
        for number, batch in enumerate(self._batches):
            call = Call(self._model, self._guide, *batch)
            if call.shapes() not in self._surveys:
                self._guide.table = self.centre[None]
                self._surveys[call.shapes()] = survey(call, self._request)
            size = max(1, self._surveys[call.shapes()].largest_chunk // unit) * unit
            size = min(size, len(table))
            for first in range(0, len(table), size):
                rows = slice(first, min(first + size, len(table)))
                log_lik, log_prior = self._run(call, table[rows])
                yield (
                    rows,
                    slice(start, start + log_lik.shape[1]),
                    log_lik,
                    log_prior * (not number),
                )
            start += log_lik.shape[1]

    def _run(self, call: Call, table: Tensor) -> tuple[Tensor, Tensor]:
        found, count, self._guide.table = self._surveys[call.shapes()], len(table), table
        settings = Settings(count, is_training=False, reports_loop=False, allows_plate=False)
        runner = self._runners.setdefault((call.shapes(), count), Runner(found.program, settings))
        sites = runner.run(call).sites
        points = assemble(layout_of(sites, count, found.description, self._request), count)
        log_prior = -points.kl
        for latent in self.latents:  # its density in unconstrained space
            free = table[:, latent.span].reshape(count, *latent.shape)
            jacobian = latent.transform.log_abs_det_jacobian(free, latent.transform(free))
            log_prior = log_prior + jacobian.reshape(count, -1).sum(1)
        return points.log_lik[:, points.weight > 0], log_prior
