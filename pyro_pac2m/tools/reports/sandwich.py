"""Standard errors of a trained guide that allow for a wrong model and a mean field.

With H the Jacobian of the loss's gradient in the guide's parameters, H_kl the KL term's part of it,
and g_i point i's gradient, the parameters' covariance is ``H⁻¹ (Σ g_i g_iᵀ + H_kl) H⁻ᵀ``. That is
the linear response (Giordano, Broderick and Jordan 2018) on a right model, and the sandwich (White
1982) on a wrong one.
"""

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO
from torch import Tensor

from pyro_pac2m._runtime.autograd import without_hooks
from pyro_pac2m._runtime.messages import first_line, listed, warn
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.bounds import Bound
from pyro_pac2m.data.advice import advising
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.origin import recall
from pyro_pac2m.data.table import longest
from pyro_pac2m.engines.runner import Particles
from pyro_pac2m.losses import PAC2Bayes, PointwiseLoss
from pyro_pac2m.objective.step import Estimate, Objective
from pyro_pac2m.points.points import Points
from pyro_pac2m.points.program import Call, params_in
from pyro_pac2m.points.roles import Role, Selection
from pyro_pac2m.scoring.handlers import WholePlates
from pyro_pac2m.scoring.request import Request, Rows
from pyro_pac2m.scoring.stream import planned
from pyro_pac2m.tools.reports.derivatives import HeldTerms, gradient, jacobian
from pyro_pac2m.tools.reports.mirrored import mirrored

MAX_PARAMETERS = 2000
# H is a mean over pairs of runs, and each run takes a backward pass for each parameter. It starts
# with about the first number of passes, which are doubled while its two halves disagree.
_FIRST_PASSES, _MOST_PASSES, _MOST_PAIRS = 800, 3200, 128
_GRADIENT_PAIRS = 16
_ELBO_PARTICLES = 16
_ELBOS = (Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO)
_NOT_SMOOTH = (
    "Standard errors need a loss with second derivatives, but {}. In place of Laplace, abs or "
    "ReLU, use SoftLaplace or softplus. In place of a Gamma, Beta or Dirichlet guide, AutoNormal."
)


class Influence(NamedTuple):
    """How some targets depend on the data."""

    #: ``[points, targets]``: how far each would move if a point counted once more.
    of_points: Tensor
    #: ``[targets]``: the variance that the KL term adds, such as that of group effects.
    of_prior: Tensor


def pointwise(loss: Any, selection: Selection) -> PointwiseLoss:
    """A loss of our own with the same expected gradient, which the caller may change."""
    if isinstance(loss, _ELBOS):
        loss = PAC2Bayes(variance_weight=0, max_plate_nesting=loss.max_plate_nesting)
        loss.data_plates, loss.data_sites = selection
    if not isinstance(loss, PointwiseLoss):
        raise TypeError(
            "loss must be the loss that trained the guide, and either Trace_ELBO() or one of this "
            f"package's, such as PACmBayes(). Got {loss!r}."
        )
    loss = copy.copy(loss)
    loss.particle_chunk = None  # chunks have no second derivative
    if type(loss.stepper.objective.bound) is Bound and not loss.robustness:
        loss.num_particles = _ELBO_PARTICLES  # which change only the ELBO's noise
    return loss


class Sandwich:
    """The derivatives of a loss on its training data, with the noise frozen."""

    def __init__(self, model: Any, guide: Any, batches: Batches, loss: PointwiseLoss) -> None:
        self._loss, self._is_batched = loss, batches.single is None
        selection, self._batches = loss.stepper.objective.selection, batches
        self._request = Request(selection=selection, rows=Rows.TRAINING, predicts=True)
        _check_all_rows(batches, (recall(guide) or {}).get("rows"))
        with advising(model, batches):
            #: The first batch's.
            self.plan, _ = planned(Call(model, guide, *next(iter(batches))), self._request)
        self._pair = [WholePlates(self.plan.whole_plates)(part) for part in (model, guide)]
        first = self._first = next(self.calls())
        with poutine.trace(param_only=True) as seen, sandbox(first, 0):
            #: The first batch's points, which show the role of each site.
            self.points = loss.stepper.step_for(first)(first).points
        found = {p: name for name, p in params_in(seen.trace).items() if p.requires_grad}
        self.params: list[Tensor] = list(found)
        self._names = [name for param, name in found.items() for _ in range(param.numel())]
        _check_supported(self.points, len(self._names), self._is_batched)
        size, self._pairs = len(self._names), 0
        # Sums over the runs: of H in two halves, of H_kl, and of each point's gradient.
        self._halves = torch.zeros(2, size, size, dtype=torch.double, device="cpu")
        self._prior, self._scores = torch.zeros_like(self._halves[0]), torch.zeros((), device="cpu")
        self._gradients = self._prior.new_zeros(_GRADIENT_PAIRS, size)
        with without_hooks(self.params), torch.enable_grad():
            try:
                self._add_pairs(min(_GRADIENT_PAIRS, 2 * max(1, _FIRST_PASSES // (4 * size))))
            except NotImplementedError as error:
                raise ValueError(_NOT_SMOOTH.format(first_line(error))) from error
            self._check_smooth()

    def calls(self) -> Iterator[Call]:
        """One for each batch, with no subsampling inside it."""
        model, guide = self._pair
        return (Call(model, guide, *batch) for batch in self._batches)

    def locate(self) -> tuple[Tensor, Tensor, int]:
        """Each point's first and last row, which are -1 if it has none, and the number of rows."""
        request, spans, count = replace(self._request, predicts=False, locates=True), [], 0
        for call in self.calls():
            plan, _ = planned(call, request)
            assert plan.located is not None
            span = torch.stack([plan.located.first_row, plan.located.last_row])
            spans.append((span + count).where(span >= 0, -1))
            count += plan.num_rows
        first, last = torch.cat(spans, 1)
        return first, last, count

    def influence(self, slopes: Tensor, labels: Iterable[Any], beside: Any = 0.0) -> Influence:
        """For targets whose Jacobian in the parameters is ``slopes``, by the delta method.

        :param beside: Their variance from other sources, against which a flaw may be harmless.
        """
        slopes = slopes.double().cpu().T

        def error(solved: Tensor) -> Tensor:
            of_points, of_prior = self._through(solved)
            return (of_points.square().sum(0) + of_prior + beside).sqrt()

        while True:
            first, second = (error(self._solve(2 * half, slopes)) for half in self._halves)
            ratio = (first / second).log().abs()
            is_spent = self._pairs >= min(_MOST_PAIRS, _MOST_PASSES / (2 * len(slopes)))
            if is_spent or not (ratio > 0.15).any():
                break
            with without_hooks(self.params), torch.enable_grad():
                self._add_pairs(self._pairs)

        # A direction that changes nothing, as in a simplex, matters only if a target feels it.
        solved, other = (self._solve(self._halves.sum(0), slopes, ridge) for ridge in (1, 2))
        response, changed = (slopes * solved).sum(0), (slopes * other).sum(0)
        if loose := _where((response - changed).abs() > 0.1 * response.abs(), labels):
            raise ValueError(
                f"The loss's curvature is singular, so the data do not determine {loose}. Columns "
                "that are collinear, or far from zero like a year, do this under a wide prior. "
                "Drop or centre such columns, or narrow the prior."
            )
        steps = self._gradients @ solved  # Newton's, from each pair of runs
        distance = steps.mean(0).abs() - 4 * steps.std(0) / math.sqrt(len(steps))
        if moving := _where(distance > error(solved), labels):
            warn(
                f"The fit is unfinished: more training would move {moving} by more than a standard "
                "error, so the intervals do not hold. Train for longer with a falling rate, or "
                "with num_steps='auto'. Check too that these are the fit's own data and loss."
            )
        elif rough := _where(ratio > math.log(2), labels):
            warn(
                f"The errors of {rough} are rough: they change by a factor of two with the draws. "
                "An unfinished fit, a few extreme points or a guide with several modes can do that."
            )
        return self._through(solved)

    def _solve(self, total: Tensor, slopes: Tensor, ridge: int = 1) -> Tensor:
        """``H⁻ᵀ slopes``, from a sum over the runs. The ridge is of the size of rounding errors."""
        scaled = self._unit[:, None] * total.T * self._unit / (2 * self._pairs)
        scaled.diagonal().add_(ridge * max(1e-10, 4 * torch.finfo(self._scores.dtype).eps))
        return self._unit[:, None] * torch.linalg.solve(scaled, self._unit[:, None] * slopes)

    def _through(self, solved: Tensor) -> Influence:
        mean = solved / (2 * self._pairs)
        of_prior = (solved * (self._prior @ mean)).sum(0).clamp(min=0)
        return Influence(-self._scores.double() @ mean, of_prior)

    def _add_pairs(self, count: int) -> None:
        """The first call goes on with runs that give only the gradient, which cost little."""
        start, size = self._pairs, len(self._names)
        self._pairs, scores, weights = start + count, [], []
        for batch, call in enumerate(self.calls()):
            total: Any = 0.0
            for run in range(2 * start, 2 * (self._pairs if start else _GRADIENT_PAIRS)):
                held, pair = HeldTerms(), run // 2
                data, kl, estimate = self._terms(call, run, held)
                of_data = gradient(data, self.params, create_graph=pair < self._pairs)
                of_kl = gradient(kl * (batch == 0), self.params, create_graph=pair < self._pairs)
                if not start:
                    self._gradients[pair] += (of_data + of_kl).detach().cpu() / 2
                if pair >= self._pairs:
                    continue
                held.is_open, points = True, estimate.points
                rows = jacobian(of_data, [*self.params, points.weight], points.log_lik.numel())
                prior = jacobian(of_kl, self.params, size * len(points.log_lik)).cpu()
                self._halves[pair % 2] += rows[:, :size].cpu().double() + prior
                self._prior += prior
                total = total + (rows[:, size:] * points.weight.detach()).T.cpu()
            scores.append(total)
            weights.append(points.weight.detach().cpu() * self._share(points))
        #: Each point's weight in the loss, over all batches. A masked point's is zero.
        self.weights, self._scores = torch.cat(weights), self._scores + torch.cat(scores)
        if not (self._halves.isfinite().all() and self._scores.isfinite().all()):
            raise FloatingPointError(
                "The loss's derivatives are not finite. Check that these are the data that trained "
                "the guide, and that its fit has finished."
            )
        curvature = self._halves.sum(0).diagonal().abs() / (2 * self._pairs)
        #: About each parameter's deviation given the others, which makes H free of units.
        self._unit = curvature.rsqrt().where(curvature > 0, 1.0)

    def _terms(self, call: Call, run: int, held: HeldTerms) -> tuple[Tensor, Tensor, Estimate]:
        """The loss's data term and its KL term."""
        step = self._loss.stepper.step_for(call)
        settings = {field.name: getattr(step.objective, field.name) for field in fields(Objective)}
        with mirrored(run % 2 == 1), sandbox(call, run // 2):
            particles = step.run(call)
        with held:
            estimate = replace(_Reweighted(**settings), kl_weight=0.0)(particles)
        kl = step.objective.kl_weight * estimate.points.kl.mean()
        return estimate.loss * self._share(estimate.points), kl, estimate

    def _share(self, points: Points) -> float:
        """Undoes the scale by which a minibatch stands for all the data."""
        sites = [p.site for p in points.layout.placements if p.role is Role.DATA]
        scales = [
            site.scale if isinstance(site.scale, float) else math.prod(p.ratio for p in site.plates)
            for site in sites
            if site.log_prob is not None
        ]
        return 1 / min(scales) if self._is_batched else 1.0

    def _check_smooth(self) -> None:
        """Autograd misses the curvature in a kink, as that of ``abs``. A finite step does not.

        This tries the ELBO, since in a single run a tighter bound can bend sharply by itself.
        """
        start = torch.cat([param.detach().flatten() for param in self.params])
        sizes, unit = [param.numel() for param in self.params], self._unit.to(start)
        elbo = Objective(Bound(), selection=self._request.selection)

        def move_to(position: Tensor) -> None:
            for param, part in zip(self.params, position.split(sizes), strict=True):
                param.data.copy_(part.view_as(param))

        def gradient_at(position: Tensor) -> Tensor:
            move_to(position)
            with sandbox(self._first, 0):
                particles = self._loss.stepper.step_for(self._first).run(self._first)
            return gradient(elbo(particles).loss, self.params, create_graph=position is start)

        try:
            for length in (0.01, 0.1):  # rounding may spoil the one, and curvature the other
                high, low = start + length * unit, start - length * unit
                seen = (gradient_at(high) - gradient_at(low)) * unit
                expected = gradient(gradient_at(start) @ (high - low), self.params) * unit
                parts = (part.split(sizes) for part in (seen - expected, seen.abs() + length))
                misses = torch.stack([a.norm() / b.norm() for a, b in zip(*parts, strict=True)])
                if misses.max() <= 0.2:
                    return
        finally:
            move_to(start)
        name = self._names[sum(sizes[: misses.argmax()])]
        raise ValueError(_NOT_SMOOTH.format(f"its gradient jumps with '{name}'"))


class _Reweighted(Objective):
    """The gradient's derivative in a point's weight is that point's own gradient."""

    def points(self, particles: Particles) -> Points:
        points = super().points(particles)
        return replace(points, weight=points.weight.clone().requires_grad_())


def _check_all_rows(batches: Batches, known: int | None) -> None:
    count = sum(map(longest, batches))  # too high, if each batch also has a longer array
    if known and (count < known or (batches.single and count != known)):
        warn(
            f"{batches.name} has {count:,} rows, but the guide's last fit had {known:,}. The "
            "intervals hold only if you pass all the training rows, and no others."
        )


def _check_supported(points: Points, size: int, is_batched: bool) -> None:
    if not (points.weight > 0).any():
        raise ValueError("The model observes no data here. Pass the data that trained the guide.")
    if not 0 < size <= MAX_PARAMETERS:
        raise ValueError(
            f"The guide and the model have {size:,} parameters, and standard errors need from 1 to "
            f"{MAX_PARAMETERS:,}. AutoNormal has two for each latent value. For intervals of "
            "single rows, which need none, use predict_rows."
        )
    for site in (placement.site for placement in points.layout.placements):
        if not is_batched and (parts := [plate.name for plate in site.plates if plate.ratio > 1]):
            raise ValueError(
                f"These data are only a minibatch of plate '{parts[0]}'. Pass all the data that "
                "trained the guide, at once or as an iterable of batches."
            )
        if site.score_function is not None and site.score_function.requires_grad:
            raise ValueError(
                f"Standard errors need draws that are smooth in the guide's parameters, and those "
                f"of '{site.name}' are not. Leave it out of the guide, and enumerate it in the "
                "model with infer={'enumerate': 'parallel'}."
            )


def _where(flags: Tensor, labels: Iterable[Any]) -> str:
    found = [f"'{label}'" for label, flag in zip(labels, flags.tolist(), strict=True) if flag]
    return listed(found[:3] + [f"{len(found) - 3} more"] * (len(found) > 3)) if found else ""
