"""The losses: a bound from :mod:`pyro_pac2m.bounds` behind the interface of Trace_ELBO."""

import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from pyro.infer import ELBO
from pyro.infer.enum import get_importance_trace
from torch import Tensor

from pyro_pac2m import bounds
from pyro_pac2m._runtime.arguments import (
    checked_count,
    checked_number,
    checked_share,
    checked_weight,
)
from pyro_pac2m._runtime.stored import Stored
from pyro_pac2m.engines.choice import Settings
from pyro_pac2m.engines.sifting import OnInvalid
from pyro_pac2m.objective.objective import Objective
from pyro_pac2m.objective.stepper import Stepper
from pyro_pac2m.objective.terms import Summands, Terms
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.explanation import Explanation
from pyro_pac2m.points.roles import Selection

Function = Callable[..., Any]
#: The settings that are checked as they are set, so that a refused value leaves the old one.
_CHECKS = {
    **dict.fromkeys(["kl_weight", "variance_weight"], checked_weight),
    **dict.fromkeys(["elbo_weight", "mean_weight", "robustness"], checked_share),
}


class PointwiseLoss(Stored, ELBO):
    r"""A loss made of any bound :math:`f` on a point's log predictive density.

    With :math:`l_{ki}` the log-likelihood of point :math:`i` under particle :math:`k`,

    .. math::

        \text{loss} = -\sum_i w_i f(l_{\cdot i}) + \mathrm{KL}(q \,\|\, p).

    This one is the ELBO:

    >>> import torch
    >>> loss = PointwiseLoss(bound=lambda log_lik: log_lik.mean(0))
    >>> loss.bound(torch.tensor([[-1.0], [-3.0]]))
    tensor([-2.])

    A particle at which the model is invalid is left out, so the bound may get fewer than
    ``num_particles`` rows, and the guide is pushed away from it.

    Every keyword argument is also an attribute, which can be changed between steps. The positional
    arguments that are not listed here are those of :class:`pyro.infer.ELBO`.

    :param num_particles: Draws from the guide. An ensemble's members replace them.
    :param vectorize_particles: ``None`` picks the fastest engine that agrees with the loop,
        ``True`` is Pyro's particle plate, and ``False`` the loop.
    :param bound: Any callable from log-likelihoods ``[K, N]`` to one value per point, ``[N]``.
        A subclass may define it as a method instead.
    :param kl_weight: Multiplies the KL term of the parameters.
    :param data_plates: The plates whose cells are the points. By default, all of a data site's.
    :param data_sites: The observed sites or factors that are data. Others count as prior.
    :param compile: Compile loss and gradient into one graph, with torch's inductor.
    :param particle_chunk: Keep the activations of only this many particles in memory.
    :param robustness: From 0 to 1. Weighs each point by its likelihood to this power, so that
        outliers count less. 0.03 suits points of one value. Rare values that are right count less
        too, which biases the fit, so use it only against outliers.
    """

    bound: Any
    _is_changed: bool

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
        bound: Callable[[Tensor], Tensor] | None = None,
        kl_weight: float = 1.0,
        data_plates: Iterable[str] | None = None,
        data_sites: Iterable[str] | None = None,
        compile: bool = False,
        particle_chunk: int | None = None,
        robustness: float = 0.0,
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
        self.vectorize_particles: Any = vectorize_particles
        if bound is not None:
            self.bound = bound
        self.kl_weight, self.robustness = kl_weight, robustness
        self.data_plates, self.data_sites = Selection.of(data_plates, data_sites)
        self.compile, self.particle_chunk = compile, particle_chunk
        self._restore({})

    def __setattr__(self, name: str, value: Any) -> None:
        """Every setting passes through here, so that none can go stale."""
        if name in _CHECKS:
            value = _CHECKS[name](name, value)
        super().__setattr__(name, value)
        vars(self)["_is_changed"] = True

    @property
    def stepper(self) -> Stepper:
        """Takes this loss's steps, with its current settings. It is for the package's own use."""
        # A user's subclass may compute a setting in a property, which changes unseen.
        if self._is_changed or type(self).__module__ != __name__:
            objective = self._objective()
            self._stepper.configure(objective, self._settings(objective), bool(self.compile))
            vars(self)["_is_changed"] = False
        return self._stepper

    @property
    def terms(self) -> Terms | None:
        """The terms of the last loss, or None before the first."""
        return None if self._stepper.summands is None else self._stepper.summands.terms()

    def loss(self, model: Function, guide: Function, /, *args: Any, **kwargs: Any) -> float:
        """An estimate of the loss."""
        return self.stepper.eager_step(Call(model, guide, args, kwargs))[1]

    def differentiable_loss(
        self, model: Function, guide: Function, /, *args: Any, **kwargs: Any
    ) -> Tensor:
        """An estimate of the loss, whose ``backward()`` gives the training gradient."""
        call = Call(model, guide, args, kwargs)
        known = self.stepper.compiled_step(call)
        return self.stepper.eager_step(call)[0] if known is None else known.differentiable_loss()

    def loss_and_grads(
        self, model: Function, guide: Function, /, *args: Any, **kwargs: Any
    ) -> float:
        """Add the training gradient to the parameters' ``.grad``, and return the loss."""
        call = Call(model, guide, args, kwargs)
        known = self.stepper.compiled_step(call)
        if known is not None:
            known.backward(self.retain_graph)
            return known.value
        return self.stepper.eager_step(call, backward=True, retain_graph=self.retain_graph)[1]

    def explain(
        self, model: Function, guide: Function, /, *args: Any, **kwargs: Any
    ) -> Explanation:
        """Show each site's role, the data points, and the engine with the reason for it."""
        return self.stepper.explain(Call(model, guide, args, kwargs))

    def _get_trace(self, model: Function, guide: Function, args: Any, kwargs: Any) -> Any:
        """The traces of one particle, as ELBO requires."""
        return get_importance_trace("flat", self.max_plate_nesting, model, guide, args, kwargs)

    def _checked_bound(self) -> bounds.Bound:
        """``self.bound`` as a ``Bound``, which refuses what is no function.

        A method of the loss may read any of its attributes, so a compiled graph must watch them
        all.
        """
        bound = getattr(self, "bound", None)
        if not callable(bound) or isinstance(bound, type):
            raise TypeError(f"bound must be a function from [K, N] to [N], not {bound!r}.")
        if getattr(bound, "__self__", None) is not self:
            return bound if isinstance(bound, bounds.Bound) else bounds.Custom(bound)
        reads = [v for name, v in vars(self).items() if name not in ("_stepper", "_is_changed")]
        version = [value if isinstance(value, int | float) else id(value) for value in reads]
        return bounds.Custom(bound, (type(self), *reads), tuple(version))

    def _objective(self) -> Objective:
        """The formula that the loss's current settings give."""
        selection = Selection.of(self.data_plates, self.data_sites)
        return Objective(
            self._checked_bound(), self.kl_weight, selection, self.robustness, self.robustness > 0
        )

    def _settings(self, objective: Objective) -> Settings:
        """What those settings ask of the engines."""
        vectorize, chunk = self.vectorize_particles, self.particle_chunk
        if not (vectorize is None or isinstance(vectorize, numbers.Integral)):
            raise ValueError(f"vectorize_particles must be None, True or False, not {vectorize!r}.")
        return Settings(
            checked_count("num_particles", self.num_particles),
            None if vectorize is None else bool(vectorize),
            None if chunk is None else checked_count("particle_chunk", chunk),
            self.max_plate_nesting,
            selection=objective.selection,
            on_invalid=OnInvalid.RAISE if objective.is_elbo else OnInvalid.PUSH_BACK,
            is_stratified=objective.has_mean_term,
        )

    def _stored_state(self) -> dict[str, Any]:
        """The attributes to pickle. Of the stepper, only what a user can see is kept."""
        state = dict(vars(self))
        stepper = state.pop("_stepper")
        summands = stepper.summands and tuple(stepper.summands)
        return state | {"_summands": summands, "_has_advised": stepper.has_advised}

    def _restore(self, state: dict[str, Any]) -> None:
        """Take over stored attributes, and start a new stepper."""
        summands, has_advised = state.pop("_summands", None), state.pop("_has_advised", False)
        vars(self).update(state)
        objective = self._objective()
        self._stepper = Stepper(objective, self._settings(objective))
        self._stepper.summands = summands and Summands(*summands)
        self._stepper.has_advised = has_advised


def _refuse_bound(loss: PointwiseLoss, bound: Any) -> None:
    """The setter of ``bound`` on the losses that build their own."""
    raise AttributeError(
        f"{type(loss).__name__} builds its bound from its settings. For a bound of your own, use "
        "PointwiseLoss(bound=...), or define bound(self, log_lik) in a subclass."
    )


class PAC2Bayes(PointwiseLoss):
    r"""The second-order PAC-Bayes loss, a replacement for :class:`~pyro.infer.Trace_ELBO`.

    With :math:`l_{ki}` the log-likelihood of point :math:`i` under particle :math:`k`,

    .. math::

        \text{loss} = -\sum_i w_i \left[\operatorname{mean}_k l_{ki}
        + h_i \operatorname{var}_k e^{l_{ki} - M_i}\right] + \mathrm{KL}(q \,\|\, p).

    :math:`M` and :math:`h` carry no gradient, so the loss can rise while predictions improve.
    Watch ``terms.log_predictive`` instead.

    >>> import pyro, torch
    >>> from pyro.distributions import Normal
    >>> from pyro.infer.autoguide import AutoNormal
    >>> def model(x, y=None):
    ...     slope = pyro.sample("slope", Normal(0.0, 3.0))
    ...     with pyro.plate("rows", len(x)):
    ...         pyro.sample("y", Normal(slope * x, 1.0), obs=y)
    >>> x, loss = torch.linspace(0, 1, 50), PAC2Bayes()
    >>> svi = pyro.infer.SVI(model, AutoNormal(model), pyro.optim.Adam({"lr": 0.01}), loss)
    >>> _ = svi.step(x, 2 * x)
    >>> float(loss.terms.log_predictive) < 0
    True

    Masegosa (2020), *Learning under Model Misspecification*, arXiv:1912.08335.

    It takes the arguments of :class:`PointwiseLoss`, without ``bound``, and these:

    :param tight: The paper's PAC²\ :sub:`T`. ``False`` gives its PAC², with :math:`h = 1/2`.
    :param variance_weight: Multiplies the variance term; 0 gives Trace_ELBO.
    :param log_max: A known upper bound :math:`M` on each point's log-likelihood, such as 0 for
        discrete data. By default :math:`M` lies just above the best particle.
    """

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
        tight: bool = True,
        variance_weight: float = 1.0,
        log_max: float | None = None,
        kl_weight: float = 1.0,
        data_plates: Iterable[str] | None = None,
        data_sites: Iterable[str] | None = None,
        compile: bool = False,
        particle_chunk: int | None = None,
        robustness: float = 0.0,
    ) -> None:
        self.tight, self.variance_weight, self.log_max = tight, variance_weight, log_max
        super().__init__(
            num_particles,
            max_plate_nesting,
            max_iarange_nesting,
            vectorize_particles,
            strict_enumeration_warning,
            ignore_jit_warnings,
            jit_options,
            retain_graph,
            tail_adaptive_beta,
            kl_weight=kl_weight,
            data_plates=data_plates,
            data_sites=data_sites,
            compile=compile,
            particle_chunk=particle_chunk,
            robustness=robustness,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "variance_weight" and hasattr(self, "num_particles"):
            self._check_particles(checked_weight(name, value))
        super().__setattr__(name, value)

    def _check_particles(self, variance_weight: float) -> None:
        if variance_weight and self.num_particles == 1:
            raise ValueError(
                "num_particles=1 leaves no variance to estimate. Use num_particles of 2 or more "
                "(the default is 16), or variance_weight=0 for the plain ELBO."
            )

    def _second_order(self) -> bounds.Bound:
        self._check_particles(self.variance_weight)
        log_max = None if self.log_max is None else checked_number("log_max", self.log_max)
        if not self.variance_weight:
            return bounds.Bound()
        return bounds.SecondOrder(self.variance_weight, self.tight, log_max=log_max)

    bound = property(_second_order, _refuse_bound, doc="The bound that the settings give.")


class PACmBayes(PointwiseLoss):
    r"""The multi-sample PAC-Bayes loss, a replacement for :class:`~pyro.infer.Trace_ELBO`.

    .. math::

        \text{loss} = -\sum_i w_i \left[(1 - a) \log \operatorname{mean}_k e^{l_{ki}}
        - a \frac{(y_i - \bar\mu_i)^2}{2 \bar v_i \sqrt\varphi}\right] + \mathrm{KL}(q \,\|\, p)

    With :math:`a = 0` this is the loss of Morningstar, Alemi and Dillon (2020), arXiv:2010.09629,
    and for local latents the importance-weighted bound. That asks only that some particle fits
    each point, which can ruin the predictive mean. The second term asks that their average fits:
    :math:`\bar\mu` and :math:`\bar v` are the likelihood's mean and variance, averaged over the
    particles. The dispersion :math:`\varphi \ge 1` is the batch's mean squared standard residual,
    and neither it nor :math:`\bar v` carries a gradient. With that term the particles are
    stratified, and the loss is no PAC-Bayes bound.

    >>> import pyro, torch
    >>> from pyro.distributions import Normal
    >>> from pyro.infer.autoguide import AutoNormal
    >>> def model(x, y=None):
    ...     slope = pyro.sample("slope", Normal(0.0, 3.0))
    ...     with pyro.plate("rows", len(x)):
    ...         pyro.sample("y", Normal(slope * x, 1.0), obs=y)
    >>> x, loss = torch.linspace(0, 1, 50), PACmBayes()
    >>> svi = pyro.infer.SVI(model, AutoNormal(model), pyro.optim.Adam({"lr": 0.01}), loss)
    >>> _ = svi.step(x, 2 * x)
    >>> float(loss.terms.log_predictive) < 0
    True

    It takes the arguments of :class:`PointwiseLoss`, without ``bound``, and these:

    :param elbo_weight: From 0 to 1. This share of the first term becomes the ELBO's
        :math:`\operatorname{mean}_k l_{ki}`, which asks every particle to fit.
    :param mean_weight: :math:`a`, from 0 to below 1. It needs likelihoods with a finite mean and
        variance. For classes, factors, heavy tails or local latents it acts as
        ``elbo_weight=a/4``, and :meth:`explain` says so.
    """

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
        elbo_weight: float = 0.0,
        mean_weight: float = 0.4,
        kl_weight: float = 1.0,
        data_plates: Iterable[str] | None = None,
        data_sites: Iterable[str] | None = None,
        compile: bool = False,
        particle_chunk: int | None = None,
        robustness: float = 0.0,
    ) -> None:
        self.elbo_weight, self.mean_weight = elbo_weight, mean_weight
        super().__init__(
            num_particles,
            max_plate_nesting,
            max_iarange_nesting,
            vectorize_particles,
            strict_enumeration_warning,
            ignore_jit_warnings,
            jit_options,
            retain_graph,
            tail_adaptive_beta,
            kl_weight=kl_weight,
            data_plates=data_plates,
            data_sites=data_sites,
            compile=compile,
            particle_chunk=particle_chunk,
            robustness=robustness,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mean_weight" and checked_share(name, value) == 1:
            raise ValueError("mean_weight must be below 1, or nothing would fit the data's spread.")
        super().__setattr__(name, value)

    def _objective(self) -> Objective:
        weight = self.mean_weight
        return replace(super()._objective(), mean_weight=weight, has_mean_term=weight > 0)

    def _blend(self) -> bounds.Bound:
        if self.elbo_weight in (0, 1):  # the other term may be infinite, and is not computed
            return bounds.Bound() if self.elbo_weight else bounds.LogMeanExp()
        return bounds.Blend(self.elbo_weight)

    bound = property(_blend, _refuse_bound, doc="The bound that the settings give.")
