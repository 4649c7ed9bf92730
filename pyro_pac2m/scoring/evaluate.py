"""Held-out scores of a trained guide."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m._runtime.containers import arrays_in, digest, map_arrays
from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.lock import exclusive
from pyro_pac2m._runtime.messages import warn
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m._runtime.stored import Stored
from pyro_pac2m._runtime.tensors import leaves_in
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.origin import batches_for, recall, was_trained_on
from pyro_pac2m.points.sites import Kind, Site
from pyro_pac2m.scoring.calibration import Calibration, Sums, coverage_note, curve, metrics
from pyro_pac2m.scoring.cells import data_of_points, point_of_each_cell, present_cells
from pyro_pac2m.scoring.densities import LogLikelihoods, Scores
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.stream import Chunk, Function, Stream
from pyro_pac2m.scoring.subject import Subject, Subjects

#: A Monte Carlo error matters only if it passes both: so many nats per point, which is less than
#: models are told apart by, and this share of the error that the choice of test points makes.
_NOTABLE_NATS, _NOTABLE_SHARE_OF_SE = 0.01, 0.25


@dataclass(repr=False)
class Evaluation(Stored):
    """Held-out scores, in nats; higher is better. What the likelihood does not allow is None."""

    #: Each point's log predictive density.
    pointwise: Tensor
    #: The Monte Carlo standard error of ``elpd``.
    mcse: float
    #: About how much ``elpd`` would rise with unlimited draws.
    mc_bias: float
    num_samples: int
    #: The share of values inside the central 50% and 90% intervals, and their mean widths.
    coverage_50: float | None = None
    coverage_90: float | None = None
    width_50: float | None = None
    width_90: float | None = None
    #: The mean continuous ranked probability score; lower is better.
    crps: float | None = None
    accuracy: float | None = None
    #: The expected calibration error of the most probable class, over ten bins.
    calibration_error: float | None = None
    #: What ``Calibration`` has collected, from which the properties below follow.
    sums: Sums = field(default_factory=dict)
    errors: dict[str, Tensor] = field(default_factory=dict)
    # The rest says what the score is of, for Comparison.of. Earlier releases did not store it.
    subject: Subject | None = None
    parameter_digests: dict[str, str | None] = field(default_factory=dict)
    is_of_training_data: bool = False
    observed_elsewhere: tuple[str, ...] = ()

    @property
    def elpd(self) -> float:
        """The log predictive density, summed over the points."""
        return float(self.pointwise.cpu().double().sum())

    @property
    def mlpd(self) -> float:
        """Its mean over the points."""
        return self.elpd / len(self.pointwise)

    @property
    def se(self) -> float:
        """The standard error of ``elpd`` that comes from the choice of test points."""
        count = len(self.pointwise)
        return (
            float(self.pointwise.cpu().double().std()) * math.sqrt(count) if count > 1 else math.nan
        )

    @property
    def calibration(self) -> pd.DataFrame | None:
        """The ``claimed`` against the ``observed`` frequency, of coverage or of right guesses."""
        return curve(self.sums)

    @property
    def rmse(self) -> float | dict[str, float] | None:
        """The root mean squared error of the predictive mean. With several sites, one for each."""
        return self._by_site(lambda errors: errors[:, 0].square().mean().sqrt())

    @property
    def mae(self) -> float | dict[str, float] | None:
        """The mean absolute error of the predictive median, like ``rmse``."""
        return self._by_site(lambda errors: errors[:, 1].mean())

    @property
    def bias(self) -> float | dict[str, float] | None:
        """The predictive mean less the observed value, on average, like ``rmse``."""
        return self._by_site(lambda errors: errors[:, 0].mean())

    @property
    def needs_more_samples(self) -> bool:
        """Whether more draws would move the score by a quarter of ``se`` and 0.01 per point."""
        tolerance = max(_NOTABLE_NATS * len(self.pointwise), _NOTABLE_SHARE_OF_SE * self.se)
        return abs(self.mc_bias) + self.mcse > tolerance

    def _by_site(self, measure: Callable[[Tensor], Tensor]) -> float | dict[str, float] | None:
        found = {name: float(measure(errors)) for name, errors in self.errors.items()}
        return found if len(found) > 1 else next(iter(found.values()), None)

    def _stored_state(self) -> dict[str, Any]:
        return vars(self) | {"subject": self.subject and tuple(self.subject)}

    def _restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state, subject=state["subject"] and Subject(*state["subject"]))

    def __repr__(self) -> str:
        shown = metrics(self.sums)
        for name, value in {"rmse": self.rmse, "mae": self.mae, "bias": self.bias}.items():
            if isinstance(value, dict):
                shown |= {f"{name}[{site}]": number for site, number in value.items()}
            elif value is not None:
                shown[name] = value
        extras = "".join(f"\n{name} {value:.3g}" for name, value in shown.items())
        extras += f"\n{note}" if (note := coverage_note(self.sums)) else ""
        return (
            f"elpd {self.elpd:.1f} ± {self.se:.1f} on {len(self.pointwise)} points "
            f"(Monte Carlo error {self.mcse:.2g})\nmlpd {self.mlpd:.3f}{extras}"
        )


@exclusive
def log_likelihood(
    model: Function,
    guide: Function,
    data: Any,
    *,
    num_samples: int = 1000,
    local: str = "prior",
    data_plates: Iterable[str] | None = None,
    data_sites: Iterable[str] | None = None,
    seed: int | None = None,
    from_prior: Iterable[str] | None = None,
    past: Any = None,
    convert: bool = True,
    eval_mode: bool = False,
) -> Tensor:
    """Each point's log-likelihood under each draw from the guide, as ``[samples, points]``.

    Every point is scored once: subsampling and scales are ignored, and masked points dropped.

    >>> import pyro, torch
    >>> from pyro.distributions import Normal
    >>> from pyro.infer.autoguide import AutoNormal
    >>> def model(x, y=None):
    ...     slope = pyro.sample("slope", Normal(0.0, 3.0))
    ...     with pyro.plate("rows", len(x)):
    ...         pyro.sample("y", Normal(slope * x, 1.0), obs=y)
    >>> x, guide = torch.linspace(0, 1, 50), AutoNormal(model)
    >>> _ = guide(x, 2 * x)  # in place of training
    >>> log_likelihood(model, guide, (x, 2 * x), num_samples=100).shape
    torch.Size([100, 50])

    :param data: The model's arguments: a tuple, a dict, or an iterable of either.
    :param num_samples: For an ensemble, this is rounded up to a multiple of its size.
    :param local: Local latents come from their ``"prior"``, or from an amortised ``"guide"``, in
        which case the entries include the log importance weights. ``"either"`` takes the guide if
        it is amortised.
    :param data_plates: As for :class:`PAC2Bayes`, like ``data_sites``.
    :param seed: If given, the result is repeatable and the global random state is left alone.
    :param from_prior: Latents to draw from their prior, such as the effects of new groups, with
        all whose priors read them. A name may be a pattern, as in ``"z_*"``. With
        ``{"effect": [20, 21]}``, only those groups are new, and the others keep the guide's values.
    :param past: The training data, if ``data`` holds them followed by their future. Latents then
        keep the guide's values for the past and go on from there, and only the future is scored.
        If nothing follows, the training rows are scored, with every latent from the guide.
    :param convert: Whether NumPy arrays and pandas objects in the data become tensors.
    :param eval_mode: Run all networks as under ``eval()``, and so without dropout. Batch norm uses
        its running statistics in any case. The networks' own modes stay as they are.
    """
    request = Request.of(local, data_plates, data_sites, from_prior, replicates=False)
    request = replace(request, eval_mode=eval_mode).with_past(past, guide, convert)
    with Restoring(), Seeded(seed):
        stream = Stream(model, guide, batches_for(guide, data, convert), num_samples, request)
        stream.feed(matrix := LogLikelihoods(stream.num_samples))
    return matrix.result()


@exclusive
def evaluate(
    model: Function,
    guide: Function,
    data: Any,
    *,
    num_samples: int = 1000,
    local: str = "prior",
    data_plates: Iterable[str] | None = None,
    data_sites: Iterable[str] | None = None,
    seed: int | None = None,
    from_prior: Iterable[str] | None = None,
    past: Any = None,
    convert: bool = True,
    eval_mode: bool = False,
) -> Evaluation:
    """Score a trained guide on held-out data, without ever holding all draws in memory.

    >>> import pyro, torch
    >>> from pyro.distributions import Normal
    >>> from pyro.infer.autoguide import AutoNormal
    >>> def model(x, y=None):
    ...     slope = pyro.sample("slope", Normal(0.0, 3.0))
    ...     with pyro.plate("rows", len(x)):
    ...         pyro.sample("y", Normal(slope * x, 1.0), obs=y)
    >>> x, guide = torch.linspace(0, 1, 50), AutoNormal(model)
    >>> _ = guide(x, 2 * x)  # in place of training
    >>> scores = evaluate(model, guide, (x, 2 * x))
    >>> len(scores.pointwise), scores.mlpd < 0
    (50, True)

    The arguments are those of :func:`log_likelihood`. A :class:`PAC2Warning` says when more draws
    would change the answer. :meth:`Comparison.of` judges several results against each other.
    """
    request = Request.of(local, data_plates, data_sites, from_prior, eval_mode=eval_mode)
    request = request.with_past(past, guide, convert)
    with Restoring(), Seeded(seed):
        stream = Stream(model, guide, batches_for(guide, data, convert), num_samples, request)
        result = evaluate_stream(stream)
    result.parameter_digests = {name: digest(p) for name, p in stream.plan.parameters.items()}
    result.is_of_training_data = _is_of_training_data(stream)
    result.observed_elsewhere = tuple(sorted(stream.plan.observed_elsewhere))
    if len(spikes := (result.pointwise == math.inf).nonzero()):
        warn(
            f"The score is +inf, since the model's density is infinite at point {int(spikes[0])} "
            f"({len(spikes)} in all). That is a fault of the model. If the values are rounded, "
            "score the probability of each one's bin."
        )
    if note := coverage_note(result.sums):
        warn(note)
    if result.needs_more_samples:
        warn(
            f"More draws would change this score: with num_samples={result.num_samples}, elpd is "
            f"about {result.mc_bias:.2g} too low, with a Monte Carlo error of {result.mcse:.2g}. "
            "Raise num_samples, or with an amortised guide use local='guide'."
        )
    return result


def score(
    model: Function,
    guide: Function,
    data: Batches,
    num_samples: int,
    request: Request,
    seed: int | None,
) -> Evaluation:
    """:func:`evaluate` for a request that is already checked, and without its warnings."""
    with Restoring(), Seeded(seed):
        return evaluate_stream(Stream(model, guide, data, num_samples, request))


def evaluate_stream(stream: Stream) -> Evaluation:
    """Feed the stream once, and return its scores, its calibration and what it has scored."""
    scores, subjects = Scores(stream), Subjects()
    calibration = _CalibrationWithoutFactors(stream.num_samples)
    stream.feed(scores, calibration, subjects)
    pointwise, mcse, bias = scores.summary()
    found: dict[str, Any] = metrics(calibration.sums)
    return Evaluation(
        pointwise,
        mcse,
        bias,
        stream.num_samples,
        **found,
        sums=calibration.sums if found else {},  # factors may have left nothing to check
        errors=calibration.errors(),
        subject=subjects.result(),
    )


def _is_of_training_data(stream: Stream) -> bool:
    """Whether the scored data are known to be those on which ``fit`` has trained the guide."""
    batch = stream.batches.single
    if batch is None or not arrays_in(batch) or stream.request.past is not None:
        return False
    # A fit remembers only its arrays, and another argument may choose other rows from those.
    others = leaves_in(map_arrays(lambda _: None, batch))
    if any(other is not None for other in others):
        return False
    return bool(was_trained_on(batch, recall(stream.pair[1])))


class _CalibrationWithoutFactors(Calibration):
    """Leaves out the points whose likelihood has a factor, as under a truncation.

    The mean and the draws of an observed site are not those of the model at such a point.
    """

    def add(self, chunk: Chunk) -> None:
        data = data_of_points(chunk.sites, chunk.points)
        has_factor = torch.zeros(len(chunk.points.weight), dtype=torch.bool, device="cpu")
        for factor in (placement for placement in data if placement.site.kind is Kind.FACTOR):
            is_present = present_cells(factor.site)
            point = point_of_each_cell(factor, chunk.points).expand(is_present.shape)
            has_factor[point[is_present]] = True
        if not has_factor.any():
            return super().add(chunk)

        masked = {
            p.site.name: _masked(p.site, has_factor[point_of_each_cell(p, chunk.points)])
            for p in data
            if "observed" in p.site.extras
        }
        placements = [
            replace(p, site=masked.get(p.site.name, p.site)) for p in chunk.points.layout.placements
        ]
        points = replace(chunk.points, layout=replace(chunk.points.layout, placements=placements))
        super().add(chunk._replace(sites=list(masked.values()), points=points))


def _masked(site: Site, is_left_out: Tensor) -> Site:
    """A copy of a site with replicates, in which these cells count as not observed."""
    observed = site.extras["observed"]
    is_present = (present_cells(site) & ~is_left_out)[None].to(observed.device)
    by_cell = observed.reshape(1, is_present.numel(), -1)
    observed = by_cell.where(is_present.reshape(1, -1, 1), math.nan).reshape(observed.shape)
    return replace(site, present=is_present, extras=site.extras | {"observed": observed})
