"""All that the losses share: Trace_ELBO's interface around a bound."""

import math
import numbers
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import torch
from pyro.infer import ELBO
from pyro.infer.enum import get_importance_trace
from torch import Tensor

from pyro_pac2m._internals.stored import Stored
from pyro_pac2m.arguments import checked_count, checked_weight
from pyro_pac2m.compilation.compiler import GraphCache
from pyro_pac2m.compilation.graph import Step
from pyro_pac2m.engines.runner import Plan, Plans, Settings
from pyro_pac2m.isolation.random_state import preserved_random_state
from pyro_pac2m.messages import warn
from pyro_pac2m.objective import advice
from pyro_pac2m.objective.step import (
    Outcome,
    Parts,
    Terms,
    Weights,
    evaluate_objective,
    read_points,
)
from pyro_pac2m.structure.explanation import Explanation, site_table
from pyro_pac2m.structure.points import Points
from pyro_pac2m.structure.program import Call
from pyro_pac2m.structure.roles import Selection
from pyro_pac2m.structure.sites import Site

Function = Callable[..., Any]


class PointwiseLoss(Stored, ELBO):
    """``loss = -Σ_i w_i · f(l[:, i]) + kl_weight · KL``, where a subclass gives ``f``."""

    def __init__(
        self,
        num_particles: int = 16,
        max_plate_nesting: float = math.inf,
        max_iarange_nesting: float | None = None,
        vectorize_particles: bool | None = None,
        strict_enumeration_warning: bool = True,
        ignore_jit_warnings: bool = False,
        jit_options: dict[str, Any] | None = None,
        retain_graph: bool | None = None,
        tail_adaptive_beta: float = -1.0,
        *,
        kl_weight: float = 1.0,
        data_plates: Iterable[str] | None = None,
        data_sites: Iterable[str] | None = None,
        compile: bool = False,
        particle_chunk: int | None = None,
    ) -> None:
        super().__init__(
            checked_count("num_particles", num_particles),
            max_plate_nesting,
            max_iarange_nesting,
            False,  # or ELBO would count the particle plate into max_plate_nesting
            strict_enumeration_warning,
            ignore_jit_warnings,
            jit_options,
            retain_graph,
            tail_adaptive_beta,
        )
        if not (vectorize_particles is None or isinstance(vectorize_particles, numbers.Integral)):
            raise ValueError(
                f"vectorize_particles must be None, True or False, not {vectorize_particles!r}."
            )
        self.vectorize_particles = (
            None if vectorize_particles is None else bool(vectorize_particles)
        )
        self.kl_weight = kl_weight
        self.data_plates, self.data_sites = Selection.of(data_plates, data_sites)
        self.compile = compile
        self.particle_chunk = particle_chunk
        self._settings()
        self._parts: Parts | None = None
        self._plans, self._graphs = Plans(), GraphCache()
        self._has_advised = False

    @property
    def terms(self) -> Terms | None:
        """The parts of the last loss, or None before the first."""
        return None if self._parts is None else self._parts.terms()

    @property
    def kl_weight(self) -> float:
        """The weight of the parameters' KL term. It can be changed between steps."""
        return self._kl_weight

    @kl_weight.setter
    def kl_weight(self, value: float) -> None:
        self._kl_weight = checked_weight("kl_weight", value)

    def loss(self, model: Function, guide: Function, /, *args: Any, **kwargs: Any) -> float:
        """An estimate of the loss."""
        return self._eager(Call(model, guide, args, kwargs))[1]

    def differentiable_loss(
        self, model: Function, guide: Function, /, *args: Any, **kwargs: Any
    ) -> Tensor:
        """An estimate of the loss, whose ``backward()`` gives the training gradient."""
        call = Call(model, guide, args, kwargs)
        step = self._compiled(call)
        return self._eager(call)[0] if step is None else step.differentiable_loss()

    def loss_and_grads(
        self, model: Function, guide: Function, /, *args: Any, **kwargs: Any
    ) -> float:
        """Add the training gradient to the parameters' ``.grad``, and return the loss."""
        call = Call(model, guide, args, kwargs)
        step = self._compiled(call)
        if step is not None:
            step.backward(self.retain_graph)
            return step.value
        return self._eager(call, backward=True)[1]

    def explain(
        self, model: Function, guide: Function, /, *args: Any, **kwargs: Any
    ) -> Explanation:
        """Show each site's role, the data points, and the engine with the reason for it."""
        call = Call(model, guide, args, kwargs)
        plan = self._plan(call)
        with preserved_random_state():
            sites = plan.run(call)
            points = self._points(plan, sites)
            warning = advice.why_no_gain(plan, call, sites, points) if plan.count > 1 else None
        return Explanation(
            sites=site_table(points),
            num_points=int((points.weight > 0).sum()),
            total_weight=float(points.weight.detach().sum()),
            num_particles=plan.count,
            engine=plan.engine.name if plan.engine else "loop",
            reason=plan.reason,
            warning=warning,
        )

    def _stored_state(self) -> dict[str, Any]:
        parts = None if self._parts is None else tuple(self._parts)
        return vars(self) | {"_parts": parts, "_plans": None, "_graphs": None}

    def _restore(self, state: dict[str, Any]) -> None:
        parts = None if state["_parts"] is None else Parts(*state["_parts"])
        vars(self).update(state, _parts=parts, _plans=Plans(), _graphs=GraphCache())

    @abstractmethod
    def _bound(self, log_lik: Tensor, weights: Weights, ddof: int) -> Tensor:
        """``f``: from ``[K, N]`` to ``[N]``. ``ddof`` is 0 when the particles are exact."""

    @abstractmethod
    def _advantage(self, log_lik: Tensor, weights: Weights) -> Tensor | None:
        """``[K, N]``: ``f`` less the mean, minus the same without particle k. None if zero."""

    def _weights(self) -> dict[str, float]:
        return {"kl_weight": self.kl_weight}

    def _options(self) -> tuple[Any, ...]:
        """Everything but the weights that shapes the objective."""
        return (self._selection(),)

    def _has_correction(self) -> bool:
        return True

    def _is_valid(self, points: Points) -> Tensor | None:
        """False if the bound does not hold for these points. None if it always does."""
        return None

    def _invalid_message(self, points: Points) -> str:
        raise NotImplementedError

    def _get_trace(self, model: Function, guide: Function, args: Any, kwargs: Any) -> Any:
        """The traces of one particle, as ELBO requires."""
        return get_importance_trace("flat", self.max_plate_nesting, model, guide, args, kwargs)

    def _selection(self) -> Selection:
        return Selection.of(self.data_plates, self.data_sites)

    def _settings(self) -> Settings:
        chunk = self.particle_chunk
        return Settings(
            checked_count("num_particles", self.num_particles),
            self.vectorize_particles,
            None if chunk is None else checked_count("particle_chunk", chunk),
        )

    def _plan(self, call: Call) -> Plan:
        return self._plans.get(call, self._settings(), self.max_plate_nesting)

    def _points(self, plan: Plan, sites: list[Site]) -> Points:
        return read_points(sites, plan.count, plan.dependencies, self._selection())

    def _outcome(self, plan: Plan, sites: list[Site], weights: Weights) -> Outcome:
        device = next((s.log_prob.device.type for s in sites if s.log_prob is not None), "cpu")
        with torch.autocast(device, enabled=False):
            ddof = 0 if plan.program.ensemble_size else 1
            points = self._points(plan, sites)
            return evaluate_objective(self, points, plan.dependencies, weights, ddof)

    def _compiled(self, call: Call) -> Step | None:
        """The step from a compiled graph, or None if it must run eagerly."""
        return self._graphs.step(self, call) if self.compile else None

    def _eager(self, call: Call, backward: bool = False) -> tuple[Tensor, float]:
        plan = self._plan(call)
        sites = plan.run(call)
        outcome = self._outcome(plan, sites, dict(self._weights()))
        if not self._has_advised and plan.count > 1 and self._has_correction():
            self._has_advised = True
            if message := advice.why_no_gain(plan, call, sites, outcome.points):
                warn(message)

        # One read from the device, and before any gradient is touched.
        loss, is_valid = outcome.loss, self._is_valid(outcome.points)
        if is_valid is None:
            value = loss.item()
        else:
            value, holds = torch.stack([loss.detach(), is_valid.to(loss)]).tolist()
            if not holds:
                raise ValueError(self._invalid_message(outcome.points))
        if math.isnan(value):
            warn(advice.nan_message(sites), UserWarning)
        self._parts = outcome.parts
        if backward and loss.requires_grad:
            loss.backward(retain_graph=self.retain_graph)
        return loss, value
