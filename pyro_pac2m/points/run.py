"""One run of a guide and its model, from a call to its sites.

:class:`RunSetup` makes the run, and holds what earlier runs have shown of the model. Its
    :class:`TraceMaker` makes the two Pyro traces, from which the sites are read. An engine decides
    whether the run stands for one particle or for many.
"""

import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.infer.util import is_validation_enabled
from pyro.poutine import Trace
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from pyro.util import check_if_enumerated, check_model_guide_match, check_site_shape
from torch import Tensor

from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m._runtime.pyro_runtime import HANDLERS
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.minibatch import ReplayGuide
from pyro_pac2m.points.operations import Operations
from pyro_pac2m.points.sites import PARTICLE_PLATE, Kind, Lift, Shortcut, Site, read_site

#: The ``infer`` key of a guide site that picks one of this many ensemble members.
ENSEMBLE_SIZE = "ensemble_size"
#: So many draws tell a model that is invalid nearly everywhere from one that was unlucky.
ENOUGH_DRAWS = 16
#: Makes a context to run code in, such as the particle plate.
Context = Callable[[], AbstractContextManager[Any]]


class ModelRun(NamedTuple):
    """The result of :meth:`RunSetup.run`, or of several such runs joined."""

    #: The guide's sites, and then the model's.
    sites: list[Site]
    #: The setup, with what this run has shown of it.
    setup: "RunSetup"
    #: One number for each sequence of operations that the model performed, if they were listed.
    operations: frozenset[int]


class OutdatedSetup(Exception):
    """A run has shown that it needed another setup, and must be repeated with ``setup``."""

    def __init__(self, setup: "RunSetup") -> None:
        super().__init__("the model's enumerated sites or ensemble have changed")
        self.setup = setup


@dataclass(frozen=True)
class TraceMaker:
    """Makes the traces of one run: the guide's, and the model's on the guide's draws.

    This class does that as Trace_ELBO does. A subclass can take the latents from elsewhere, as
    scoring does, or keep more of each site, as the mean term does.
    """

    #: Whether to check that guide and model match, and their shapes, as Trace_ELBO does.
    validates: bool = field(default=True, kw_only=True)
    #: Whether the latents that ask for it are enumerated, rather than drawn.
    may_enumerate: bool = field(default=True, kw_only=True)

    def trace(
        self, call: Call, plate: Context, enumeration: Messenger | None, around_model: Any
    ) -> tuple[Trace, Trace]:
        """Return the model's trace and the guide's.

        :param plate: Makes the particle plate, which goes around both.
        :param enumeration: The handler that enumerates the model's latents, if it has such.
        :param around_model: A context for the model's own code.
        """
        model, guide, args, kwargs = call
        inner: Any = poutine.unwrap(guide)
        if isinstance(inner, Messenger):  # such a guide runs the model itself
            with plate(), around_model:
                guide(*args, **kwargs)
            return inner.get_traces()  # type: ignore[attr-defined]
        guide_trace = traced(guide, call, plate())
        replay = ReplayGuide(guide_trace)
        return traced(model, call, replay, enumeration, plate(), around_model), guide_trace

    def finish(self, site: Site, message: Any, lift: Lift) -> None:
        """Change or add to a site of the model, once it has been read from its message."""


def traced(function: Callable[..., Any], call: Call, *contexts: Any) -> Trace:
    """The function's trace on the call's arguments, inside those contexts that are not None."""

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for context in filter(None, contexts):
                stack.enter_context(context)
            return function(*args, **kwargs)

    handler = poutine.trace(wrapped)
    handler(*call.args, **call.kwargs)  # which adds the sites' shapes to an error
    return handler.trace


def add_particle_dim(tensor: Tensor, event_dims: int) -> Tensor:
    """The ``Lift`` of a plain run, whose tensors have no particle dim yet."""
    return tensor.unsqueeze(0)


def particle_plate(size: int, nesting: int) -> tuple[Lift, Callable[[], Any]]:
    """The ``Lift`` and the plate for ``size`` particles, left of the model's ``nesting`` dims."""

    def lift(tensor: Tensor, event_dims: int) -> Tensor:
        dim = -1 - nesting - event_dims
        return tensor.movedim(dim, 0) if tensor.dim() >= -dim else tensor.unsqueeze(0)

    return lift, lambda: pyro.plate(PARTICLE_PLATE, size, dim=-1 - nesting)


@dataclass(frozen=True)
class RunSetup:
    """What must be known to run one model and guide: their plates, enumeration and ensemble.

    It starts out knowing nothing. Each run returns the setup for the next.
    """

    trace_maker: TraceMaker = TraceMaker()
    #: The loss's ``max_plate_nesting``, and the most dims that plates have taken in any run so far.
    declared_nesting: float = math.inf
    deepest_plate: int = 0
    #: Whether the model has latents to enumerate. None until a run has told.
    enumerates: bool | None = None
    #: The number of members, if the guide is an ensemble. They are then the particles.
    ensemble_size: int | None = None
    #: For a model that runs only under a particle plate: a plain run then has one of size 1.
    needs_plate: bool = False
    #: Whether to fill ``ModelRun.operations``, which slows each of the model's operations.
    lists_operations: bool = True

    @property
    def nesting(self) -> int:
        """The number of dims that the model's plates take."""
        is_declared = math.isfinite(self.declared_nesting)
        return int(self.declared_nesting) if is_declared else self.deepest_plate

    def run(
        self,
        call: Call,
        index: Tensor | int = 0,
        lift: Lift = add_particle_dim,
        plate: Context | None = None,
        shortcut: Shortcut | None = None,
    ) -> ModelRun:
        """Run the guide and the model once, and read their sites. By default it is a plain run.

        It raises :class:`OutdatedSetup` if the run shows that it needed another setup.

        :param index: The particle's number, or under vmap or the plate those of all the particles.
        :param lift: Brings the engine's particle dim to the front of a site's tensors.
        :param plate: Makes the particle plate, if the run is to have one.
        :param shortcut: The engine's quicker way to some log-probs.
        """
        if plate is None and self.needs_plate:
            lift, plate = particle_plate(1, self.nesting)
        enumeration = self._enumeration(has_plate=plate is not None)
        operations = Operations() if self.lists_operations else None
        with _ParticleIndex(index) as particles:
            model_trace, guide_trace = self.trace_maker.trace(
                call, plate or nullcontext, enumeration, operations or nullcontext()
            )
        guided, modelled = _samples(guide_trace), _samples(model_trace)
        setup = self._after_run(guided, modelled, particles.ensemble_size, enumeration is not None)

        is_plain = isinstance(index, int) and plate is None
        validates = is_plain and self.trace_maker.validates and is_validation_enabled()
        nesting = setup.nesting if setup.enumerates else self.declared_nesting
        if validates:
            check_model_guide_match(model_trace, guide_trace, nesting)
            check_if_enumerated(guide_trace)
        sites = [read_site(message, True, lift, shortcut) for message in guided]
        for message in modelled:
            sites.append(read_site(message, False, lift, shortcut))
            self.trace_maker.finish(sites[-1], message, lift)
        if validates:
            _check_shapes(guided + modelled, sites, nesting)
        return ModelRun(sites, setup, frozenset([operations.digest()] if operations else []))

    def _enumeration(self, has_plate: bool) -> Messenger | None:
        """The handler that enumerates, on the dims left of all plates, if the run needs one."""
        # A model written for enumeration may need it from the start.
        may_need_it = self.enumerates is None and math.isfinite(self.declared_nesting)
        if not (self.trace_maker.may_enumerate and (self.enumerates or may_need_it)):
            return None
        plate_dims = self.nesting + 1 if has_plate else self.nesting
        return EnumMessenger(first_available_dim=-1 - plate_dims)

    def _after_run(
        self, guided: list[Any], modelled: list[Any], ensemble_size: int | None, enumerated: bool
    ) -> "RunSetup":
        """This setup with what a run's messages have shown. It raises if that run cannot stand.

        :param enumerated: Whether the run had a handler that enumerates.
        """
        asking = {message["name"] for message in modelled if _asks_for_enumeration(message)}
        asking.difference_update(message["name"] for message in guided)
        enumerates = bool(self.enumerates or (asking and self.trace_maker.may_enumerate))
        deepest_plate = max([self.deepest_plate, *map(_depth, guided + modelled)])
        known = self.deepest_plate, self.enumerates, self.ensemble_size
        setup = self
        if (deepest_plate, enumerates, ensemble_size) != known:
            setup = replace(
                self,
                deepest_plate=deepest_plate,
                enumerates=enumerates,
                ensemble_size=ensemble_size,
            )
        lacked_dims = enumerates and (not enumerated or setup.nesting > self.nesting)
        has_other_ensemble = self.enumerates is not None and ensemble_size != self.ensemble_size
        if lacked_dims or has_other_ensemble:
            raise OutdatedSetup(setup)
        return setup

    def run_until_known(self, call: Call) -> ModelRun:
        """A plain run, repeated for as long as it shows that its setup is outdated.

        If the model is invalid at the draw, the next particle is tried, up to ``ENOUGH_DRAWS``.
        """
        setup, particle = self, 0
        while True:
            try:
                with Restoring():
                    return setup.run(call, particle)
            except OutdatedSetup as news:
                setup = news.setup
            except Exception as error:  # all but an invalid draw are raised again
                particle += 1
                if particle == ENOUGH_DRAWS or not is_invalid_here(error):
                    raise


def _asks_for_enumeration(message: Any) -> bool:
    return not message["is_observed"] and message["infer"].get("enumerate") == "parallel"


def _check_shapes(messages: list[Any], sites: list[Site], nesting: Any) -> None:
    """Pyro's own check that each site's log-prob has the shape that its plates declare."""
    for message, site in zip(messages, sites, strict=True):
        if site.log_prob is None:
            continue
        log_prob = site.log_prob[0]
        if site.kind is Kind.OBSERVED and not site.plates:  # its elements were set apart
            log_prob = log_prob.new_empty(getattr(message["fn"], "batch_shape", ()))
        check_site_shape({**message, "log_prob": log_prob}, nesting)


def params_in(trace: Any) -> dict[str, Tensor]:
    """The tensors that an optimiser must step, from a trace of parameter sites."""
    return {name: unconstrained_of(node["value"]) for name, node in trace.nodes.items()}


def unconstrained_of(value: Any) -> Tensor:
    """The tensor that is trained, for the value of a parameter site."""
    # A module's own parameter has no such link under module_local_params.
    return value.unconstrained() if hasattr(value, "unconstrained") else value


def current_particles() -> Tensor | int:
    """From inside a run: its particle's number, or a tensor of its particles' numbers."""
    return next(h for h in reversed(HANDLERS) if isinstance(h, _ParticleIndex)).index


class _ParticleIndex(Messenger):
    """Holds the ``index`` of a run, by which it picks an ensemble's member.

    It also notes in each message what Pyro does not: whether the value was drawn from the site's
    own distribution, and whether the site is nested in another.
    """

    def __init__(self, index: Tensor | int) -> None:
        super().__init__()
        self.index = index
        self.ensemble_size: int | None = None

    def _pyro_sample(self, msg: Any) -> None:
        msg["drawn_from_fn"] = msg["value"] is None
        msg["is_nested"] = _is_nested()
        if (size := msg["infer"].get(ENSEMBLE_SIZE)) is not None:
            self._pick_member(msg, size)

    def _pick_member(self, msg: Any, size: int) -> None:
        if self.ensemble_size not in (None, size):
            raise ValueError(
                f"Site '{msg['name']}' has {size} ensemble members, where the guide had "
                f"{self.ensemble_size}. Give all its ensembles the same num_members."
            )
        self.ensemble_size = size
        members = msg["fn"].enumerate_support(expand=False).reshape(-1)
        # In older versions of torch, vmap cannot index by a tensor that has no dims.
        index = torch.as_tensor(self.index % size, device=members.device)
        msg["value"], msg["done"] = members[index[None]][0], True


def _is_nested() -> bool:
    """Whether the site that is being sent lies inside the ``pyro.sample`` call of another."""
    frame: Any = inspect.currentframe()
    calls = []
    while frame is not None and frame.f_code is not _CODE_OF_RUN:
        if frame.f_code is _CODE_OF_SAMPLE:
            calls.append(frame)
        frame = frame.f_back
    return len(calls) > 1 and calls[0].f_locals["name"] != calls[-1].f_locals["name"]


_CODE_OF_RUN, _CODE_OF_SAMPLE = RunSetup.run.__code__, pyro.sample.__code__


def _samples(trace: Any) -> list[Any]:
    """The messages of a trace's sample sites, without those that hold a plate's indices."""
    nodes = trace.nodes.values()
    return [node for node in nodes if node["type"] == "sample" and not site_is_subsample(node)]


def _depth(message: Any) -> int:
    """How many dims the site's own plates take."""
    frames = message["cond_indep_stack"]
    return max((-f.dim for f in frames if f.vectorized and f.name != PARTICLE_PLATE), default=0)
