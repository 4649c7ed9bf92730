"""Takes the steps of one loss object, eagerly or compiled."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.messages import is_out_of_memory, warn
from pyro_pac2m._runtime.random_state import PrivateStream
from pyro_pac2m.bounds import Bound, SecondOrder
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.engines.runner import ParticleRunner, RunnerCache
from pyro_pac2m.engines.sifting import OnInvalid
from pyro_pac2m.objective import advice
from pyro_pac2m.objective.objective import Estimate, Objective
from pyro_pac2m.objective.terms import Summands
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.explanation import Explanation, site_table

if TYPE_CHECKING:
    from pyro_pac2m.engines.compiling.compiler import Compiler
    from pyro_pac2m.engines.compiling.graph import KnownGradients, TensorStep

#: The checks for a warning wait for the device, so they run at steps 1, 2, 4 and so on, and then
#: once in so many steps. Before that an ensemble's members may agree only because they began alike.
_STEPS_PER_CHECK = 256


class Stepper:
    """Takes the steps of one loss object, and holds what that remembers between them.

    A step has a runner draw the particles, and the objective turn them into a loss. A compiled step
    replays a graph of just that.
    """

    def __init__(self, objective: Objective, settings: Settings) -> None:
        #: Of the last step. ``loss.terms`` is computed from them.
        self.summands: Summands | None = None
        #: Whether we have looked if the loss can gain anything over the ELBO. That is done once.
        self.has_advised = False
        #: How many steps so far have left out a particle at which the model is invalid.
        self.num_pushed_steps = 0
        self.compiler: Compiler | None = None
        self._runners = RunnerCache()
        self._steps = 0
        self._is_ensemble = self._has_warned_in_training = False
        self.configure(objective, settings, compiles=False)

    def configure(self, objective: Objective, settings: Settings, compiles: bool) -> None:
        """Use this objective and these settings from the next step on, compiled if ``compiles``."""
        self.objective, self.settings, self._compiles = objective, settings, compiles
        self._weights = objective.weights()
        #: All that shapes a graph. The weights do not, since they are among its inputs.
        self._form = objective.with_weights(dict.fromkeys(self._weights)), settings

    def estimate(self, call: Call) -> Estimate:
        """Run the call's particles, and compute the loss on them. It leaves ``.grad`` alone."""
        return self.objective.estimate(self._runner(call).run(call))

    def _runner(self, call: Call) -> ParticleRunner:
        return self._runners.get(call, self.settings, self.objective.trace_maker)

    def eager_step(
        self, call: Call, backward: bool = False, retain_graph: bool | None = None
    ) -> tuple[Tensor, float]:
        """Take a step without a graph, and return its loss as a tensor and as a number.

        :param backward: Whether to add the gradient to the parameters' ``.grad``.
        """
        try:
            loss, value = self._forward(call)
            if backward and loss.requires_grad:
                loss.backward(retain_graph=retain_graph)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise torch.OutOfMemoryError(advice.memory_message(error, self.settings)) from error
            raise
        return loss, value

    def _forward(self, call: Call) -> tuple[Tensor, float]:
        """The loss as a tensor and as a number, with the warnings that it calls for."""
        with Restoring():
            estimate = self.estimate(call)
            has_correction = type(self.objective.bound) is not Bound
            if not self.has_advised and estimate.particles.count > 1 and has_correction:
                message = advice.why_no_gain(call, estimate)
                self.has_advised = True
                if message:
                    warn(message)

        value = self._read(estimate)
        if not math.isfinite(value) and self.settings.on_invalid is OnInvalid.PUSH_BACK:
            with Restoring():
                estimate = self._on_finite_particles(call, estimate)
            value = self._read(estimate)
        self.num_pushed_steps += bool(estimate.num_invalid)
        if self.compiler is not None and (estimate.num_invalid or not math.isfinite(value)):
            self.compiler.excuse_step()
        if math.isnan(value):
            warn(advice.nan_message(estimate.particles.sites), UserWarning)
        self._is_ensemble = (estimate.particles.setup.ensemble_size or 0) > 1
        self._keep(estimate.summands)
        return estimate.loss, value

    def _read(self, estimate: Estimate) -> float:
        """The loss as a number, in one read from the device and before any gradient is touched."""
        loss = estimate.loss
        if estimate.is_too_likely is None:
            return loss.item()
        is_broken = estimate.is_too_likely.any().to(loss)
        value, fails = torch.stack([loss.detach(), is_broken]).tolist()
        if fails:
            raise ValueError(advice.log_max_message(estimate, self.objective.bound.log_max or 0.0))
        return value

    def _on_finite_particles(self, call: Call, estimate: Estimate) -> Estimate:
        """The step again on the same draws, without the particles whose terms are not finite.

        Nothing raises for those where validation is off, or where a factor holds the likelihood.
        If too few others are left, the estimate stays as it is.
        """
        points, particles = estimate.points, estimate.particles
        others = points.kl if points.outside_points is None else points.kl + points.outside_points
        is_finite = (points.log_lik.isfinite().all(1) & others.isfinite()).tolist()
        if all(is_finite) or not any(is_finite) or particles.start is None:
            return estimate
        known = [p for p, is_ok in zip(particles.kept, is_finite, strict=True) if not is_ok]
        particles.start.restore()
        try:
            return self.objective.estimate(self._runner(call).run(call, known_invalid=known))
        except FloatingPointError:  # the runner's way to say that too few are left
            return estimate

    def compiled_step(self, call: Call) -> "KnownGradients | None":
        """The step from a compiled graph, or None if it must run eagerly."""
        if not self._compiles:
            return None
        if self.compiler is None:
            try:
                from pyro_pac2m.engines.compiling.compiler import Compiler
            except ImportError as error:  # a private name of torch is gone
                self._compiles = False
                warn(f"compile=True is set, but steps run eagerly in this torch ({error}).")
                return None
            self.compiler = Compiler()
        with Restoring():
            result = self.compiler.step(call, self._form, self._weights, self._step_for_graph)
        if result is not None:
            self._keep(Summands(*result.reported))
        return result

    def _keep(self, summands: Summands) -> None:
        """Keep a step's summands, and now and then warn if they show that training is amiss."""
        self.summands = summands
        steps = self._steps = self._steps + 1
        is_due = steps.bit_count() == 1 or steps % _STEPS_PER_CHECK == 0
        if not is_due or self._has_warned_in_training:
            return
        objective, message = self.objective, None
        if objective.is_robust:
            message = advice.concentration_message(summands, float(objective.robustness))
        may_collapse = self._is_ensemble and type(objective.bound) is SecondOrder
        if may_collapse and steps >= _STEPS_PER_CHECK:
            message = message or advice.collapse_message(summands)
        if message:
            self._has_warned_in_training = True
            warn(message)

    def _step_for_graph(self, call: Call) -> "TensorStep | None":
        """The function that a graph is traced from, or None until an engine has been chosen."""
        objective, run = self.objective, self._runner(call).for_graph()
        if run is None:
            return None

        def step(call: Call, weights: dict[str, Any]) -> tuple[Tensor, list, list]:
            estimate = objective.with_weights(weights).estimate(run(call))
            reported = [summand for summand in estimate.summands if summand is not None]
            is_too_likely = estimate.is_too_likely
            conditions = [] if is_too_likely is None else [~is_too_likely.any()]
            return estimate.loss, reported, conditions

        return step

    def explain(self, call: Call) -> Explanation:
        """How the call is read, found without moving the random state."""
        with Restoring(), PrivateStream():
            estimate = self.estimate(call)
            points, count = estimate.points, estimate.particles.count
            warning = advice.why_no_gain(call, estimate) if count > 1 else None
            warning = warning or advice.stand_in_message(estimate, self.objective)
        return Explanation(
            sites=site_table(points),
            num_points=int((points.weight > 0).sum()),
            total_weight=float(points.weight.detach().sum()),
            num_particles=count,
            engine=estimate.particles.choice.engine.name,
            reason=estimate.particles.choice.reason,
            warning=warning,
        )
