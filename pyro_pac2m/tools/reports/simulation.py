"""Each row's outcome under given values of the latents."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from types import SimpleNamespace
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_pac2m._runtime.tensors import tensor_of
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.origin import recall, remember
from pyro_pac2m.points.distributions import core
from pyro_pac2m.points.outcomes import class_probs, counted, is_angle, moments
from pyro_pac2m.points.program import current_particles
from pyro_pac2m.points.sites import Lift, Site
from pyro_pac2m.scoring.plan import Plan
from pyro_pac2m.scoring.replay import row_of
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.splicing import StandIns
from pyro_pac2m.scoring.stream import Chunk, Function, Stream, planned
from pyro_pac2m.tools.reports.density import Density
from pyro_pac2m.tools.reports.gaussian import Gaussian
from pyro_pac2m.tools.reports.latents import Substitute


class RowMoments(NamedTuple):
    """Each row's mean, its variance given the latents, and the mean's slopes in their noise."""

    mean: Tensor
    variance: Tensor
    slopes: Tensor


class Simulation:
    """One run, which is made at once, finds the outcome and what the data say of it."""

    def __init__(
        self,
        model: Function,
        guide: Function,
        density: Density,
        batches: Batches,
        request: Request,
        site: Any,
    ) -> None:
        self._model, self._density, self._batches, self._request = model, density, batches, request
        self._origin, self._names = recall(guide), list[str]()
        stream = self._stream(density.start.centre[None], self._as_given, redraws=False)
        # Where the data are the past itself, the stream has dropped that.
        plan, self._request, self._batches = stream.plan, stream.request, stream.batches
        self.name, self._names = _chosen(plan, density.plan, site)
        #: Whether the outcome is the only one, and has moments, so that it need not be drawn.
        self._is_plain = plan.data == {self.name}
        self._is_derived = self.name in plan.reads.keys() - plan.data - density.plan.data
        found: list[Any] = []
        self._feed(stream, lambda draws, rows, *parts: found.append(parts))
        values, masks, *self.bounds = (torch.cat(parts, 1)[0] for parts in zip(*found, strict=True))
        given = plan.data - plan.outcomes
        is_drawn = plan.reads[self.name] if self._is_derived else {*self._names} - given
        self.is_masked, known = masks > 0, 0
        self.observed = None if is_drawn else values.masked_fill(self.is_masked, math.nan)
        #: Whether an outcome may feed the next.
        self.is_serial = self._request.past is not None or plan.has_site_for_each_row
        if self._request.past is not None:
            known = planned(density.call(self._request.past), density.request)[0].num_rows
        self.is_future = torch.arange(len(values), device="cpu") >= known % len(values)

    def rows(self, gaussian: Gaussian, noise: Tensor) -> RowMoments:
        """By regression on the draws."""
        mean, square, variance, least = noise.new_zeros(4, len(self.is_future))
        slopes = noise.new_zeros(len(mean), noise.shape[1])

        def add(draws: slice, rows: slice, means: Tensor, variances: Tensor) -> None:
            mean[rows] += means.sum(0) / len(noise)
            square[rows] += means.square().sum(0) / len(noise)
            variance[rows] += variances.sum(0) / len(noise)
            slopes[rows] += means.T @ noise[draws] / len(noise)
            least[rows] = least[rows].minimum(means.amin(0))

        self.run(gaussian.at(noise), add)
        if self._is_derived and not least.any():  # such a site declares no support
            self.bounds[0].zero_()
        unexplained = square - mean.square() - slopes.square().sum(1)
        return RowMoments(mean, variance + unexplained.relu(), slopes)

    def run(self, table: Tensor, add: Callable[..., None], is_drawn: bool = False) -> None:
        """Calls ``add(draws, rows, means, variances)``. A drawn value has no variance left."""

        def read(message: Any) -> Any:
            found = None if is_drawn or self._is_derived else moments(message["fn"])
            return found or (message["value"], 0.0)

        self._feed(self._stream(table, read, redraws=is_drawn or not self._is_plain), add)

    def _as_given(self, message: Any) -> Any:
        """The values, whether they are masked, and the ends of their support."""
        fn, value, support = message["fn"], message["value"], None
        self._is_plain &= moments(fn) is not None
        if is_angle(fn) or (class_probs(fn) is not None and moments(fn) is None):
            raise ValueError(f"'{self.name}' holds classes or angles, which have no total.")
        with suppress(AttributeError, NotImplementedError):
            support = core(fn).support
        ends = (0, 1) if support is dist.constraints.boolean else (-math.inf, math.inf)
        low, high = map(getattr, [support] * 2, ["lower_bound", "upper_bound"], ends)
        if "stand_ins" in message:
            value = (1.0 * value).masked_fill(message["stand_ins"], math.nan)
        outer = message["mask"] if self._is_derived else counted(message)
        return value, False if outer is None else ~tensor_of(outer), low, high

    def _stream(self, table: Tensor, read: Any, redraws: bool) -> Stream:
        like = self._density.asked.like
        latents = self._density.values(table, [key for key in like if isinstance(key, str)])

        def guide(*args: Any, **kwargs: Any) -> None:
            for name, values in latents.items():
                value = row_of(values, current_particles())
                pyro.sample(name, dist.Delta(value, event_dim=value.dim()))

        own = self._model
        if redraws and self._request.past is None:  # after a past, the stream redraws
            own = StandIns({}, True)(own)

        @wraps(getattr(self._model, "forward", self._model), (), ())
        def model(*args: Any, **kwargs: Any) -> None:
            Substitute(table, like, only=()).run(own, *args, **kwargs)

        def keep(message: Any, site: Site, lift: Lift) -> dict[str, Tensor]:
            if site.name not in self._names:
                return {}
            parts = [tensor_of(part).to(message["value"].device) for part in read(message)]
            parts = torch.broadcast_tensors(message["value"], *parts)[1:]
            return {f"part {i}": lift(part.flatten(), 0) for i, part in enumerate(parts)}

        remember(guide, self._origin)
        forecasts = redraws and self._request.past is not None
        request = replace(self._request, keep=keep, redraws_future=forecasts, replicates=forecasts)
        return Stream(model, guide, self._batches, len(table), request)

    def _feed(self, stream: Stream, add: Callable[..., None]) -> None:
        stop = 0

        def pass_on(chunk: Chunk) -> None:
            nonlocal stop
            stop += chunk.plan.num_rows * (chunk.draws.start == 0)
            draws = slice(chunk.draws.start, chunk.draws.stop)
            add(draws, slice(stop - chunk.plan.num_rows, stop), *self._by_row(chunk))

        reducer: Any = SimpleNamespace(add=pass_on, end_batch=lambda: None)
        stream.feed(reducer)

    def _by_row(self, chunk: Chunk) -> list[Tensor]:
        """What was kept, as ``[draws, rows]``. A loop's sites are those of the last rows."""
        kept = {site.name: site.extras for site in chunk.sites if not site.in_guide}
        keys = [key for key in kept[self._names[0]] if key.startswith("part ")]
        parts = [
            torch.cat([chunk.rows(kept[n][k]).cpu().double() for n in self._names], 1) for k in keys
        ]
        lacking = chunk.plan.num_rows - parts[0].shape[1]
        if lacking and (lacking < 0 or len(self._names) == 1):
            raise ValueError(
                f"A total needs one value for each of the {chunk.plan.num_rows} rows, and "
                f"'{self.name}' has {parts[0].shape[1]}. Name a deterministic site that has, as "
                "site=. If an outcome feeds the next, write a loop with a site for each step."
            )
        return [torch.nn.functional.pad(part, (lacking, 0)) for part in parts]


def _chosen(plan: Plan, trained: Plan, site: str | None) -> tuple[str, list[str]]:
    """The outcome's name, and the sites that hold it."""
    site = site and plan.observed_parts.get(site, site)
    # Without its values, an outcome that later sites read looks like a latent.
    pooled = {**{n: t for n, t in trained.pooled.items() if n in plan.families}, **plan.pooled}
    outcomes = {n: title for n, title in pooled.items() if plan.families[n] != "Unit"}
    titles = sorted(set(outcomes.values()))
    derived = [n for n, family in plan.families.items() if family == "Delta"]
    if site in derived and site is not None:
        return site, [site]
    if site not in titles and not (site is None and len(titles) == 1):
        raise ValueError(
            f"site must name the outcome, which is one of {titles[:30]} or a deterministic site "
            f"with a value for each row. Got {site!r}."
        )
    return site or titles[0], [name for name in outcomes if outcomes[name] == (site or titles[0])]
