"""Measures the predictive means of the training rows, on frozen draws from the guide."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_pac2m._runtime.autograd import quiet_gradients
from pyro_pac2m._runtime.invalid import without_validation
from pyro_pac2m._runtime.random_state import Seeded, TorchState
from pyro_pac2m.engines.runner import ParticleRunner
from pyro_pac2m.engines.sifting import OnInvalid
from pyro_pac2m.objective.objective import Estimate
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.distributions import core, widen
from pyro_pac2m.points.minibatch import ReplayGuide
from pyro_pac2m.points.outcomes import class_probs, counted, moments, support_of
from pyro_pac2m.points.roles import Role
from pyro_pac2m.points.run import Context, RunSetup, TraceMaker, traced
from pyro_pac2m.points.sites import Kind, Lift, Site
from pyro_pac2m.scoring.sobol_noise import SobolNoise
from pyro_pac2m.training.batching.joining import bytes_per_particle
from pyro_pac2m.training.batching.parts import Part
from pyro_pac2m.training.problem import Problem

#: Many draws give the means, or some where the guide is narrow, as the ELBO's is. A few show how
#: the means change with the parameters.
MANY_DRAWS, SOME_DRAWS, FEW_DRAWS = 1024, 256, 32
#: What the draws of one run may allocate, and the most draws that it has.
_BYTES_PER_RUN, _MOST_DRAWS_PER_RUN = 50_000_000, 256
#: Only normal noise can be spread evenly. Under other noise, sets of draws are added until each
#: total is surely this near, or there are so many sets, or all have allocated so many bytes.
_TOTAL_ERROR, _MOST_SETS, _BYTES_OF_ALL_SETS = 0.012, 64, 4_000_000_000
#: An outcome that can be negative has no size but its noise, of which this share is near enough.
_SHARE_OF_NOISE = 0.05
#: By the name of a data site, the tensors that :class:`_MeanTraceMaker` has kept of it.
_Sites = dict[str, dict[str, Tensor]]


class NoMeans(Exception):
    """No outcome's distribution says what its mean is."""


class Means(NamedTuple):
    """Vectors on the CPU, with one entry for each observed number, or for each class of a part."""

    #: The predictive mean. For a class it is its expected count.
    mean: Tensor
    #: The likelihood's variance, on average over the draws.
    variance: Tensor
    #: How many points the entry counts for in all the data. It is zero where it is masked.
    weight: Tensor
    observed: Tensor
    #: Whether the outcome cannot be negative, and whether it has an upper bound too.
    is_positive: Tensor
    is_bounded: Tensor
    #: Whether it is a number of a training row, and no class or row of a new group.
    is_row: Tensor
    #: The position in ``total_names`` of the total to which it belongs.
    total: Tensor
    total_names: list[str]
    #: The largest share of the draws at which the model was invalid on some part.
    invalid_share: float


class Rough(NamedTuple):
    """What the few draws give for each entry of :class:`Means`. It can be differentiated."""

    mean: Tensor
    #: The deviation of the draws' log means, judged by the upper half, which carries the mean.
    log_spread: Tensor


class Meter:
    """Runs every part, as it is and with each kind of group drawn anew.

    :param estimate: A step on one of the parts, which shows the model's data sites.
    :param groups: For each kind of group, its latents.
    """

    def __init__(self, problem: Problem, estimate: Estimate, groups: list[frozenset[str]]) -> None:
        self._problem, self._parts = problem, problem.data.kept.parts
        self._members = estimate.particles.setup.ensemble_size
        self._only_torch = not estimate.particles.choice.engine.draws_outside_torch
        placements = estimate.points.layout.placements
        self._data = frozenset(p.site.name for p in placements if p.role is Role.DATA)
        settings = replace(problem.settings(FEW_DRAWS), is_training=False, selection=None)
        self._settings = replace(settings, allows_plate=False, on_invalid=OnInvalid.MARK)
        self._runners = {new: self._runner(new) for new in (frozenset[str](), *groups)}
        guide, counts = self._parts[0].call.guide, (MANY_DRAWS, SOME_DRAWS, FEW_DRAWS)
        self._guides = {count: SobolNoise([count], 0)(guide) for count in counts}
        with self._parts[0].running() as call:
            num_bytes = bytes_per_particle(call, estimate.particles.setup)
        most = min(_MOST_DRAWS_PER_RUN, self._settings.chunk or _MOST_DRAWS_PER_RUN)
        self._draws_per_run = max(1, min(most, _BYTES_PER_RUN // num_bytes))
        bytes_per_set = num_bytes * len(self._parts) * MANY_DRAWS
        self._most_sets = min(_MOST_SETS, _BYTES_OF_ALL_SETS // bytes_per_set)

    def means(self, num_draws: int) -> Means:
        """The means under one of the numbers of draws above."""
        columns, names, invalid_share = [], dict[str, int](), 0.0
        for number, (part, new) in enumerate(self._views()):
            with Seeded(number, self._only_torch):
                sites, share = self._steady(part, new, num_draws)
            invalid_share = invalid_share if new else max(invalid_share, share)
            for name, site in sites.items():
                label = f"'{name}'" + (f" with '{min(new)}' of a new group" if new else "")
                columns.append(self._columns(site, part, label, names, is_new=bool(new)))
        if not columns:
            raise NoMeans
        fields: list[Any] = [torch.cat(column) for column in zip(*columns, strict=True)]
        return Means(*fields + [list(names), invalid_share])

    def rough(self) -> Rough:
        """The means under the few draws."""
        with Seeded(0, self._only_torch):
            found = (self._rough(part, new) for part, new in self._views())
            return _joined([Rough(mean.detach(), spread.detach()) for mean, spread in found])

    def differentiated(
        self, cost: Callable[[Rough], Tensor], params: list[Tensor]
    ) -> tuple[float, list[Tensor]]:
        """The cost of the rough means, and its gradient in the parameters."""
        if len(self._parts) == 1:
            with Seeded(0, self._only_torch):
                value = cost(_joined([self._rough(part, new) for part, new in self._views()]))
            return value.item(), _gradients(value, params)
        # The cost reads totals over all the parts, whose graphs would not fit in memory together.
        # So one pass finds its slope in each mean, and a second carries that to the parameters.
        rough = Rough(*(vector.requires_grad_() for vector in self.rough()))
        value = cost(rough)
        slopes = torch.stack(torch.autograd.grad(value, rough, materialize_grads=True))
        gradients, done = [torch.zeros_like(param) for param in params], 0
        with Seeded(0, self._only_torch):
            for part, new in self._views():
                own = torch.stack(self._rough(part, new))
                total = (slopes[:, done : done + own.shape[1]] * own).sum()
                gradients = list(map(torch.add, gradients, _gradients(total, params)))
                done += own.shape[1]
        return value.item(), gradients

    def _runner(self, new: frozenset[str]) -> ParticleRunner:
        trace_maker = _MeanTraceMaker(self._data, new, validates=False)
        return ParticleRunner(
            RunSetup(trace_maker, self._settings.max_plate_nesting), self._settings
        )

    def _views(self) -> Iterator[tuple[Part, frozenset[str]]]:
        return ((part, new) for part in self._parts for new in self._runners)

    def _run(
        self, part: Part, new: frozenset[str], num_draws: int, particles: range | None
    ) -> tuple[_Sites, int]:
        """By site, what the trace_maker has kept, as ``[draws, entries]``; and how many are valid.

        Autograd stays on, since a model may take derivatives of its own.
        """
        self._problem.tick()
        with part.running() as call:
            call = call._replace(guide=self._guides[num_draws])
            result = self._runners[new].run(call, particles)
            if result.error is not None and not result.count:
                raise result.error
        sites = {
            site.name: {key: t.reshape(len(t), -1) for key, t in site.extras.items()}
            for site in result.sites
            if "mean" in site.extras
        }
        return sites, len(result.kept)

    def _steady(self, part: Part, new: frozenset[str], num_draws: int) -> tuple[_Sites, float]:
        """As :meth:`_averaged`, over as many sets of draws as the totals need."""
        before = TorchState()
        sites, invalid_share = self._averaged(part, new, num_draws)
        # A new group's effects have the same noise at every point, so their error cancels.
        if new or not before.has_moved():
            return sites, invalid_share
        sets = [sites]
        while len(sets) < self._most_sets and not _totals_agree(sets):
            sets.append(self._averaged(part, new, num_draws)[0])
        for name, site in sites.items():
            site["mean"] = torch.stack([each[name]["mean"] for each in sets]).mean(0)
        return sites, invalid_share

    def _averaged(self, part: Part, new: frozenset[str], num_draws: int) -> tuple[_Sites, float]:
        """By site, the averages over the valid draws that have a mean. Then the invalid share."""
        draws, sums = range(self._members or num_draws), dict[str, dict[str, Any]]()
        num_valid = 0
        for start in draws[:: self._draws_per_run]:
            sites, count = self._run(part, new, num_draws, draws[start:][: self._draws_per_run])
            num_valid += count
            for name, kept in sites.items():
                own = sums.setdefault(name, {"mean": 0.0, "variance": 0.0, "count": 0.0})
                mean, variance = kept.pop("mean").detach(), kept.pop("variance").detach()
                if (average := mean.mean(0)).isnan().any():
                    own["count"] -= count * _on_cpu(mean.isnan().to(mean).mean(0))
                    average = mean.nansum(0) / len(mean)
                own["count"] += count
                own["mean"] += count * _on_cpu(average)
                own["variance"] += count * _on_cpu(variance.mean(0))
                own |= {key: _on_cpu(tensor[0].detach()) for key, tensor in kept.items()}
        for own in sums.values():
            with_mean = torch.as_tensor(own.pop("count"), device="cpu")
            # What most draws lack, such as a Cauchy's mean, the mixture lacks too.
            own["mean"] = (own["mean"] / with_mean).where(2 * with_mean > num_valid, torch.nan)
            own["variance"] = own["variance"] / num_valid
        return sums, 1 - num_valid / len(draws)

    def _columns(
        self, site: dict[str, Tensor], part: Part, label: str, names: dict[str, int], is_new: bool
    ) -> list[Tensor]:
        """One site's share of the vectors of :class:`Means`. New totals are added to ``names``."""
        mean, is_class = site["mean"], "weight" not in site
        labels = [f"class {c} of {label}" for c in range(len(mean))] if is_class else [label]
        total = torch.tensor([names.setdefault(each, len(names)) for each in labels], device="cpu")
        ones = torch.ones_like(mean)
        weight = site.get("weight", ones) * part.share / self._problem.size.loss_per_nat
        return [
            *(mean, site["variance"], weight, site.get("observed", ones)),
            *(site.get(key, ones) > 0 for key in ("is_positive", "is_bounded")),
            torch.full_like(mean, not (is_class or is_new), dtype=torch.bool),
            total.expand(len(mean)),
        ]

    def _rough(self, part: Part, new: frozenset[str]) -> Rough:
        with without_validation():  # a draw that dropped out would leave a step in the means
            sites, _ = self._run(part, new, FEW_DRAWS, None)
        found = []
        for kept in sites.values():
            means = kept["mean"]
            logs = means.nan_to_num(0.0).clamp(min=torch.finfo(means.dtype).tiny).log()
            # Torch's own median is not deterministic on a GPU, and its quantile asks for float64.
            median = logs.sort(0).values[(len(logs) - 1) // 2]
            above = (logs - median).relu()
            spread = (2 * above.square().mean(0) + torch.finfo(means.dtype).eps).sqrt()
            found.append(Rough(_on_cpu(means.nanmean(0)), _on_cpu(spread)))
        return _joined(found)


def _totals_agree(sets: list[_Sites]) -> bool:
    """Whether the average over these sets of draws gives each site's total closely enough."""
    if len(sets) < 3:  # two may agree by chance
        return False
    # The error that a few sets show may be far too small. This is about Student's 99% quantile.
    caution = 2.5 + 29 / (len(sets) - 1) ** 2
    for name, site in sets[0].items():
        totals = torch.stack([each[name]["mean"] for each in sets])
        allowed = _TOTAL_ERROR * site["mean"]
        if "weight" in site:  # otherwise each entry is a class's total already
            totals = totals @ site["weight"]
            of_noise = _SHARE_OF_NOISE * site["variance"].sqrt()
            allowed = allowed.where(site["is_positive"] > 0, of_noise) @ site["weight"]
        if (caution * totals.std(0) / len(sets) ** 0.5 > allowed).any():
            return False
    return True


def _joined(parts: list[Rough]) -> Rough:
    return Rough(*map(torch.cat, zip(*parts, strict=True)))


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.cpu().double()


def _gradients(value: Tensor, params: list[Tensor]) -> list[Tensor]:
    if not value.requires_grad:
        return [torch.zeros_like(param) for param in params]
    return [gradient.to_dense() for gradient in quiet_gradients(value, params)]


@dataclass(frozen=True)
class _MeanTraceMaker(TraceMaker):
    """Carries the moments of the ``data`` sites out of a run.

    The latents in ``new`` come from their prior, as those of a new group do.
    """

    data: frozenset[str]
    new: frozenset[str]

    def trace(
        self, call: Call, plate: Context, enumeration: Messenger | None, around_model: Any
    ) -> tuple[Trace, Trace]:
        guide = traced(call.guide, call, plate())
        for name in self.new & guide.nodes.keys():
            guide.remove_node(name)
        return traced(call.model, call, ReplayGuide(guide), plate(), around_model), Trace()

    def finish(self, site: Site, message: Any, lift: Lift) -> None:
        if site.kind is not Kind.OBSERVED or site.name not in self.data:
            return
        fn, value = message["fn"], message["value"]
        if (probs := class_probs(fn)) is not None:
            site.extras["mean"] = site.extras["variance"] = lift(_counts(message, probs), 1)
        elif (found := moments(fn)) is not None:
            event_dims, is_counted = len(fn.event_shape), counted(message)
            mean, variance, observed = (t.where(is_counted, 0.0) for t in (*found, 1.0 * value))
            support = support_of(core(fn))
            support = getattr(support, "base_constraint", support)
            kept = {
                "mean": mean,
                "variance": variance,
                "observed": observed,
                "weight": is_counted.to(mean) * widen(message["scale"], event_dims),
                "is_positive": (torch.as_tensor(getattr(support, "lower_bound", -1)) >= 0).to(mean),
                "is_bounded": mean.new_full((), hasattr(support, "upper_bound")),
            }
            shape = torch.broadcast_shapes(*(tensor.shape for tensor in kept.values()))
            site.extras |= {key: lift(t.expand(shape), event_dims) for key, t in kept.items()}


def _counts(message: Any, probs: Tensor) -> Tensor:
    """Each class's probability, summed over the site's cells with their weights."""
    fn, is_counted = message["fn"], counted(message)
    weight = is_counted.to(probs) * widen(message["scale"], len(fn.event_shape))
    if not core(fn).event_shape:  # a one-hot value has the classes' dim already
        weight = weight.unsqueeze(-1)
    value = message["value"] if core(fn).event_shape else message["value"].unsqueeze(-1)
    shape = torch.broadcast_shapes(value.shape, probs.shape, weight.shape)
    return (weight * probs).where(weight > 0, 0.0).expand(shape).reshape(-1, shape[-1]).sum(0)
