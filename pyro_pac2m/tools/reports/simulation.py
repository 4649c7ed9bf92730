"""Each row's outcome under given values of the latents."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import MixtureSameFamily

from pyro_pac2m._runtime.indices import CheckedIndices
from pyro_pac2m._runtime.messages import is_out_of_memory
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.origin import recall, remember
from pyro_pac2m.data.rows import joined
from pyro_pac2m.engines.guard import close
from pyro_pac2m.points.distributions import core, widen
from pyro_pac2m.points.outcomes import class_probs, counted, is_angle, moments, support_of
from pyro_pac2m.points.run import current_particles
from pyro_pac2m.points.sites import Lift, Site
from pyro_pac2m.scoring.plan import Plan
from pyro_pac2m.scoring.replay import row_of
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.splicing import StandIns
from pyro_pac2m.scoring.stream import Chunk, Function, Stream, plan_call
from pyro_pac2m.tools.joint.coordinates import bounds_of
from pyro_pac2m.tools.joint.joining import batches_like, runs_of
from pyro_pac2m.tools.joint.latents import Substitute
from pyro_pac2m.tools.reports.density import Density
from pyro_pac2m.tools.reports.gaussian import Gaussian

#: Takes a slice of the draws, a slice of the rows, and their means and variances ``[draws, rows]``.
Add = Callable[[slice, slice, Tensor, Tensor], None]


class RowMoments(NamedTuple):
    """What the fitted normal says of each row."""

    mean: Tensor
    #: The variance of its noise, and that which its mean has from the latents.
    variance: Tensor
    explained: Tensor
    #: ``[rows, directions]``: the mean's slopes in the noise of the sandwich.
    slopes: Tensor


class Simulation:
    """Runs the model on some rows, with its latents from a table.

    One run, which is made at once, finds the outcome and what the data say of it.

    :param density: That of the training data, which knows the table's columns.
    :param site: The user's name for the outcome, if any.
    """

    def __init__(
        self,
        model: Function,
        guide: Function,
        density: Density,
        batches: Batches,
        request: Request,
        site: str | None,
    ) -> None:
        self._model, self._density, self._batches, self._request = model, density, batches, request
        self._origin, self._names = recall(guide), list[str]()
        stream = self._stream(density.guide_draws[:1], self._as_given, redraws=False)
        # Where the data are the past itself, the stream has dropped that.
        plan, self._request, self._batches = stream.plan, stream.request, stream.batches
        self.name, self._names = _chosen(plan, density.plan, site)
        #: Whether the outcome is the only one, and has moments, so that it need not be drawn.
        self._is_plain = plan.data == {self.name}
        self._is_derived = self.name in plan.reads.keys() - plan.data - density.plan.data
        found: list[Any] = []
        self._feed(stream, lambda draws, rows, *parts: found.append(parts))
        values, masks, *bounds = (torch.cat(parts, 1)[0] for parts in zip(*found, strict=True))
        given = plan.data - plan.outcomes
        is_drawn = plan.reads[self.name] if self._is_derived else {*self._names} - given
        #: For each row: the lowest and the highest possible outcome, and whether it is masked.
        self.bounds, self.is_masked = bounds, masks > 0
        #: The outcomes, if the data hold them.
        self.observed = None if is_drawn else values.masked_fill(self.is_masked, math.nan)
        #: Whether an outcome may feed the next.
        self.is_serial = self._request.past is not None or plan.has_site_for_each_row
        known = 0
        if self._request.past is not None:
            known = plan_call(density.joint.call(self._request.past), density.request)[0].num_rows
        #: For each row, whether it comes after the past.
        self.is_future = torch.arange(len(values), device="cpu") >= known % len(values)

    def rows(self, gaussian: Gaussian, noise: Tensor) -> RowMoments:
        """The rows' moments under a normal with a full covariance, by regression on its noise."""
        mean, square, variance, least = noise.new_zeros(4, len(self.is_future))
        slopes = noise.new_zeros(len(mean), noise.shape[1])

        def add(draws: slice, rows: slice, means: Tensor, variances: Tensor) -> None:
            mean[rows] += means.sum(0) / len(noise)
            square[rows] += means.square().sum(0) / len(noise)
            variance[rows] += variances.sum(0) / len(noise)
            slopes[rows] += means.T @ noise[draws] / len(noise)
            least[rows] = least[rows].minimum(means.amin(0))

        self.run(gaussian.at(noise), add)
        self._note_least_mean(least)
        explained = slopes.square().sum(1)
        unexplained = square - mean.square() - explained
        return RowMoments(mean, variance + unexplained.relu(), explained, slopes)

    def rows_in_pairs(self, shared: Gaussian, offsets: Tensor) -> RowMoments:
        """The rows' moments under a multilevel normal, from pairs of draws around its centre.

        The two draws of a pair have the same fresh noise, such as that of a latent for each row. So
        they differ only by what the fitted latents explain.

        :param shared: The normal's part along the shared noise.
        :param offsets: Draws of the whole normal, less its centre.
        """
        count, moves = len(offsets), torch.cat([offsets, shared.scale.T])
        first = moves.new_empty(len(moves), len(self.is_future))
        mean, square, variance, least = moves.new_zeros(4, len(self.is_future))

        def add(side: int, draws: slice, rows: slice, means: Tensor, variances: Tensor) -> None:
            drawn = slice(max(count - draws.start, 0))  # the other moves only give the slopes
            mean[rows] += means[drawn].sum(0) / (2 * count)
            square[rows] += means[drawn].square().sum(0) / (2 * count)
            variance[rows] += variances[drawn].sum(0) / (2 * count)
            least[rows] = least[rows].minimum(means.amin(0))
            first[draws, rows] = means if side > 0 else (first[draws, rows] - means) / 2

        self.run_in_pairs(shared.centre, moves, add)
        self._note_least_mean(least)
        explained = first[:count].norm(dim=0).square() / count
        unexplained = square - mean.square() - explained
        return RowMoments(mean, variance + unexplained.relu(), explained, first[count:].T.clone())

    def run(self, table: Tensor, add: Add, is_drawn: bool = False, seed: int | None = None) -> None:
        """Give ``add`` the rows' means and variances under each row of the table.

        :param is_drawn: Whether to draw the outcomes, which then have no variance left.
        """

        def read(message: Any) -> Any:
            found = None if is_drawn or self._is_derived else moments(message["fn"])
            return found or (message["value"], 0.0)

        self._feed(self._stream(table, read, is_drawn or not self._is_plain, seed), add)

    def run_in_pairs(self, centre: Tensor, moves: Tensor, add: Callable[..., None]) -> None:
        """Run at ``centre + moves``, and then with the same fresh noise at ``centre - moves``.

        :param add: As for :meth:`run`, with the side first, which is 1 or -1.
        """
        seed = int(torch.randint(2**62, (), device="cpu"))
        for side in (1, -1):
            self.run(torch.add(centre, moves, alpha=side), partial(add, side), seed=seed)

    def join_batches(self) -> None:
        """Run on fewer and larger batches from now on, if that gives each row the same moments.

        New rows have no likelihood, by which the training batches are checked.
        """
        batches = self._batches
        wholes = [] if batches.single else [joined(run, math.inf) for run in runs_of(batches)]
        if not wholes or None in wholes or self.is_serial:
            return
        apart, is_same = self._moments_at_two_draws(), False
        self._batches = batches_like(batches, [whole for whole in wholes if whole is not None])
        try:
            with CheckedIndices():
                is_same = close(self._moments_at_two_draws().float(), apart.float())
        except (LookupError, RuntimeError, ValueError) as error:
            # The model cannot take the joined rows. It has just run on them as they were.
            if is_out_of_memory(error):
                raise
        if not is_same:
            self._batches = batches

    def _moments_at_two_draws(self) -> Tensor:
        """``[2, draws, rows]``: the means and the variances. A row that no run reaches has NaN."""
        table = self._density.guide_draws[:2]
        found = table.new_full([2, len(table), len(self.is_future)], math.nan)

        def add(draws: slice, rows: slice, means: Tensor, variances: Tensor) -> None:
            found[:, draws, rows] = torch.stack([means, variances])

        self.run(table, add)
        return found

    def _note_least_mean(self, least: Tensor) -> None:
        """A deterministic site declares no support. If no draw was negative, it is an amount."""
        if self._is_derived and not least.any():
            self.bounds[0].zero_()

    def _as_given(self, message: Any) -> Any:
        """The values, whether they are masked, and the ends of their support."""
        fn, value = message["fn"], message["value"]
        self._is_plain &= moments(fn) is not None
        if is_angle(fn) or (class_probs(fn) is not None and moments(fn) is None):
            raise ValueError(f"'{self.name}' holds classes or angles, which have no total.")
        if "stand_ins" in message:
            value = (1.0 * value).masked_fill(message["stand_ins"], math.nan)
        outer = message["mask"] if self._is_derived else counted(message)
        return (
            value,
            False if outer is None else ~_beside(value, outer),
            *_ends_of_support(fn, value),
        )

    def _stream(self, table: Tensor, read: Any, redraws: bool, seed: int | None = None) -> Stream:
        """Predictions whose guide gives the table's latents, and which keep what ``read`` gives.

        :param read: From the outcome's message to some tensors that broadcast to its value.
        :param redraws: Whether observed values are replaced by draws, which later sites then read.
        """
        columns = self._density.columns
        latents = self._density.joint.values(table, columns.latents)

        def guide(*args: Any, **kwargs: Any) -> None:
            for name, values in latents.items():
                value = row_of(values, current_particles())
                pyro.sample(name, dist.Delta(value, event_dim=value.dim()))

        own = self._model
        if redraws and self._request.past is None:  # after a past, the stream redraws
            own = StandIns({}, True)(own)

        @wraps(getattr(self._model, "forward", self._model), (), ())
        def model(*args: Any, **kwargs: Any) -> None:
            Substitute(table, columns, only=()).run(own, *args, **kwargs)

        def keep(message: Any, site: Site, lift: Lift) -> dict[str, Tensor]:
            if site.name not in self._names:
                return {}
            parts = [_beside(message["value"], part) for part in read(message)]
            parts = torch.broadcast_tensors(message["value"], *parts)[1:]
            return {f"part {i}": lift(part.flatten(), 0) for i, part in enumerate(parts)}

        remember(guide, self._origin)
        forecasts = redraws and self._request.past is not None
        request = replace(self._request, keep=keep, redraws_future=forecasts, replicates=forecasts)
        return Stream(model, guide, self._batches, len(table), request, seed)

    def _feed(self, stream: Stream, add: Callable[..., None]) -> None:
        """Give ``add`` each chunk's draws, its rows, and what the stream has kept of it."""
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


def _beside(tensor: Tensor, part: Any) -> Tensor:
    """A number or a tensor, on the tensor's device."""
    if isinstance(part, Tensor):
        return part.to(tensor.device)
    return torch.tensor(part, device=tensor.device)


def _ends_of_support(fn: Any, value: Tensor) -> tuple[Any, Any]:
    """The lowest and the highest value of each element. They are infinite if it does not say."""
    fn = core(fn)
    if isinstance(fn, MixtureSameFamily):
        parts = fn.component_distribution
        shape, dim = parts.batch_shape + parts.event_shape, -1 - len(parts.event_shape)
        low, high = (_beside(value, end).expand(shape) for end in _ends_of_support(parts, value))
        return low.amin(dim), high.amax(dim)
    if isinstance(fn, dist.MaskedMixture):
        first, second = (_ends_of_support(part, value) for part in (fn.component0, fn.component1))
        is_second = widen(vars(fn)["mask"], len(fn.event_shape))
        low, high = (
            _beside(value, b).where(is_second, _beside(value, a))
            for a, b in zip(first, second, strict=True)
        )
        return low, high
    support = support_of(fn)
    lower, upper = (0, 1) if support is dist.constraints.boolean else bounds_of(support)
    return -math.inf if lower is None else lower, math.inf if upper is None else upper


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
