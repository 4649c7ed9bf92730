"""The first stage of a fit: finds the parameters, reads the data, and tries the ELBO on them."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from pyro import poutine
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO
from torch import Tensor

from pyro_pac2m._runtime.invalid import without_validation
from pyro_pac2m._runtime.messages import first_line, is_out_of_memory
from pyro_pac2m._runtime.random_state import PrivateStream
from pyro_pac2m._runtime.sandbox import Quiet, sandbox
from pyro_pac2m.bounds import Bound
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.engines.runner import Particles, RunnerCache
from pyro_pac2m.engines.sifting import OnInvalid
from pyro_pac2m.losses import PointwiseLoss
from pyro_pac2m.objective.objective import Estimate, Objective
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.minibatch import SeededBatches
from pyro_pac2m.points.roles import Role
from pyro_pac2m.points.run import RunSetup, params_in
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.training.batching.parts import TrainingData
from pyro_pac2m.training.batching.reading import Reader
from pyro_pac2m.training.guide_parameters import GuideParameters, guide_parameters
from pyro_pac2m.training.snapshot import Snapshot
from pyro_pac2m.training.stores import buffers_of

#: Pyro's losses that are the ELBO, whatever their estimator of it.
_ELBOS = (Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO)
#: The particles with which a fit under one of Pyro's losses is measured.
_MEASURING_PARTICLES = 16
#: The size of the data is the mean over so many parts, of which the last may be short.
_PARTS_FOR_SIZE = 8
#: Tolerances are per point. This many are assumed where the points cannot be counted.
_ASSUMED_POINTS = 100.0


@dataclass(frozen=True)
class Size:
    """How large the loss is."""

    #: The number of points in all the data, each counted by its weight.
    num_points: float = _ASSUMED_POINTS
    #: What one nat amounts to in the loss. It is one unless the whole model is scaled.
    loss_per_nat: float = 1.0


@dataclass
class Problem:
    """What every later stage works on."""

    #: The user's model and guide, on the first batch.
    call: Call
    loss: Any
    data: TrainingData
    #: The trainable tensors, by name. Training adds those that only later steps use.
    named_params: dict[str, Tensor]
    #: Running statistics and the like, which extra runs must leave as they were.
    buffers: list[Tensor]
    #: Called for each evaluation, to move a progress bar.
    tick: Callable[[], Any]
    #: Why this package cannot compute the model's ELBO, if it cannot. Another loss may train it.
    why_no_elbo: str | None = None
    _runners: RunnerCache = field(default_factory=RunnerCache)
    _size: Size | None = None

    @property
    def params(self) -> list[Tensor]:
        """The trainable tensors."""
        return [p for p in dict.fromkeys(self.named_params.values()) if p.requires_grad]

    @property
    def state(self) -> list[Tensor]:
        """All tensors that training changes."""
        return [*self.params, *self.buffers]

    @property
    def objective(self) -> Objective | None:
        """What the loss computes. None for a loss of which nothing is known."""
        if isinstance(self.loss, PointwiseLoss):
            return self.loss.stepper.objective
        return Objective(Bound()) if type(self.loss) in _ELBOS else None

    @property
    def num_pushed_steps(self) -> int:
        """How often the loss has pushed the guide back from where the model is invalid."""
        return self.loss.stepper.num_pushed_steps if isinstance(self.loss, PointwiseLoss) else 0

    @property
    def loss_is_elbo(self) -> bool:
        """Whether the ELBO's optimum is the loss's too."""
        return bool((known := self.objective) and known.is_elbo and known.kl_weight > 0)

    @property
    def elbo(self) -> Objective:
        """The ELBO with the loss's points and ``kl_weight``. Without any KL it has no optimum."""
        known = self.objective or Objective(Bound())
        return Objective(Bound(), known.kl_weight or 1.0, known.selection, counts_imputations=False)

    @cached_property
    def guide_params(self) -> GuideParameters:
        """The guide's parameters, by what they do."""
        with sandbox(self.call, 0), without_validation(), torch.enable_grad():
            return guide_parameters(self.call, self.params)

    @property
    def size(self) -> Size:
        """The number of points and the loss's unit, or a guess while they cannot be measured."""
        self._size = self._size or self._measured_size()
        return self._size or Size()

    def _measured_size(self) -> Size | None:
        weight = loss_per_nat = 0.0
        for part in self.data.kept.of_at_most(_PARTS_FOR_SIZE).parts:
            with part.running() as call:
                if (estimate := self.measured(call)) is None:
                    return None
            weight += part.share * float(estimate.summands.weight.sum())
            loss_per_nat += part.share * _scale_of_priors(estimate)
        num_points = weight / loss_per_nat
        return Size(num_points if num_points > 1 else _ASSUMED_POINTS, loss_per_nat)

    def settings(self, num_particles: int) -> Settings:
        """For our own runs of the model, within the loss's limit on memory."""
        return Settings(
            num_particles,
            chunk=getattr(self.loss, "particle_chunk", None),
            max_plate_nesting=_nesting(self.loss),
            reports_loop=False,
            selection=self.elbo.selection,
        )

    def estimate(self, call: Call) -> Estimate:
        """The loss's own estimate, or for Pyro's losses the ELBO's on the fastest engine."""
        if isinstance(self.loss, PointwiseLoss):
            return self.loss.stepper.estimate(call)
        return (self.objective or self.elbo).estimate(self._measuring_particles(call))

    def elbo_estimate(self, call: Call) -> Estimate:
        """The ELBO's estimate, with which any fit is measured. It leaves out invalid draws."""
        return self.elbo.estimate(self._measuring_particles(call))

    def _measuring_particles(self, call: Call) -> Particles:
        settings = replace(self.settings(_MEASURING_PARTICLES), on_invalid=OnInvalid.MARK)
        return self._runners.get(call, settings).run(call)

    def measured(self, call: Call) -> Estimate | None:
        """The ELBO's estimate on fixed draws. None if there is no ELBO, or none at these values."""
        if self.why_no_elbo is not None:
            return None
        with sandbox(call, 0):
            estimate = self.elbo_estimate(call)
        return estimate if estimate.particles.count else None


def prepare(
    model: Function,
    guide: Function,
    batches: Batches,
    loss: Any,
    seed: int | None,
    *,
    is_auto: bool,
    tick: Callable[[], Any],
) -> Problem:
    """Set up a fit. Parameters that do not exist yet get their initial values.

    :param is_auto: Whether it is for "auto", which may join and reorder the batches.
    """
    call = Call(model, guide, *batches.first(seed))
    buffers = buffers_of(call)
    setup = RunSetup(declared_nesting=_nesting(loss), lists_operations=False)
    before = Snapshot(buffers)
    # "auto" can start from values that overflow. A plain loop cannot, and leaves the checks on.
    tolerant = without_validation if is_auto else nullcontext
    with poutine.trace(param_only=True) as traced, SeededBatches(0, 0) as minibatch:
        # The stream is private, so that a plain loop takes the very steps of SVI.
        with PrivateStream(), Quiet(), tolerant():
            why_no_elbo = _tried(lambda: setup.run_until_known(call))
            if why_no_elbo and is_auto and not isinstance(loss, PointwiseLoss):
                getattr(loss, "loss", loss)(model, guide, *call.args, **call.kwargs)
    before.restore()
    data = Reader(call, batches, setup, minibatch.drawn, seed, is_auto).read()
    problem = Problem(call, loss, data, params_in(traced.trace), buffers, tick)
    with tolerant():
        if not isinstance(loss, PointwiseLoss):
            problem.why_no_elbo = why_no_elbo or _tried(lambda: problem.size)
        elif is_auto:  # this raises what is wrong with the model, as the loss's first step would
            _ = problem.size
    return problem


def _tried(run: Callable[[], Any]) -> str | None:
    """Why a run of ours fails, if it does.

    Another loss may train a model that we cannot run, in whatever way it fails here. If the fault
    is the model's own, the first step raises it again.
    """
    try:
        run()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return first_line(error)
    return None


def _nesting(loss: Any) -> float:
    """The depth of the model's plates, if the loss has been told it."""
    has_particle_plate = not isinstance(loss, PointwiseLoss) and (
        getattr(loss, "vectorize_particles", False) and getattr(loss, "num_particles", 1) > 1
    )
    return getattr(loss, "max_plate_nesting", math.inf) - has_particle_plate


def _scale_of_priors(estimate: Estimate) -> float:
    """The factor that the whole model has been given, as the densities outside the rows show it."""
    amortised = estimate.particles.description.amortised
    scales = {
        p.site.name: float(torch.as_tensor(p.site.scale).max())
        for p in estimate.points.layout.placements
        if p.group is None and p.role is not Role.DATA and p.site.log_prob is not None
        if not (p.site.plates and p.site.name in amortised)
    }
    guided = {site.name for site in estimate.particles.sites if site.in_guide}
    return min((scales[name] for name in scales.keys() & guided or scales), default=1.0) or 1.0
