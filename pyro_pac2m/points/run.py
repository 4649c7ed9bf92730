"""One run of a guide and its model."""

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
from torch.overrides import TorchFunctionMode

from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m._runtime.pyro_runtime import HANDLERS
from pyro_pac2m._runtime.tensors import tensors_in
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.minibatch import ReplayGuide
from pyro_pac2m.points.sites import PARTICLE_PLATE, Kind, Lift, Shortcut, Site, read_site

#: The ``infer`` key of a guide site that picks one of this many ensemble members.
ENSEMBLE_SIZE = "ensemble_size"
#: So many draws tell a model that is invalid nearly everywhere from one that was unlucky.
ENOUGH_DRAWS = 16
#: Makes a context to run code in.
Context = Callable[[], AbstractContextManager[Any]]


class ModelRun(NamedTuple):
    """What running a setup gave."""

    #: The guide's sites, and then the model's.
    sites: list[Site]
    #: The setup, with what this run has shown of it.
    setup: "RunSetup"
    #: One number for each sequence of operations that the model performed, if they were listed.
    operations: frozenset[int]


class OutdatedSetup(Exception):
    """A run has shown that it had to be made otherwise, namely as ``setup``."""

    def __init__(self, setup: "RunSetup") -> None:
        super().__init__("the model's enumerated sites or ensemble have changed")
        self.setup = setup


@dataclass(frozen=True)
class TraceMaker:
    """How the guide's draws reach the model. This is as in training; scoring has its own."""

    #: Whether to check that guide and model match, and their shapes, as Trace_ELBO does.
    validates: bool = field(default=True, kw_only=True)
    may_enumerate: bool = field(default=True, kw_only=True)

    def trace(
        self, call: Call, plate: Context, enumeration: Messenger | None, around_model: Any
    ) -> tuple[Trace, Trace]:
        """The model's trace and the guide's. ``around_model`` is a context for the model's code."""
        model, guide, args, kwargs = call
        inner: Any = poutine.unwrap(guide)
        if isinstance(inner, Messenger):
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
    """The lift of a plain run."""
    return tensor.unsqueeze(0)


def particle_plate(size: int, nesting: int) -> tuple[Lift, Callable[[], Any]]:
    """How to bring the particles to the front, and the plate that puts them left of the model's."""

    def lift(tensor: Tensor, event_dims: int) -> Tensor:
        dim = -1 - nesting - event_dims
        return tensor.movedim(dim, 0) if tensor.dim() >= -dim else tensor.unsqueeze(0)

    return lift, lambda: pyro.plate(PARTICLE_PLATE, size, dim=-1 - nesting)


@dataclass(frozen=True)
class RunSetup:
    """How to run one model and guide."""

    trace_maker: TraceMaker = TraceMaker()
    declared_nesting: float = math.inf
    deepest_plate: int = 0
    #: None until a run has told.
    enumerates: bool | None = None
    ensemble_size: int | None = None
    #: For a model that runs only under a particle plate: a plain run then has one of size 1.
    needs_plate: bool = False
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
        """Run the particle or particles ``index``."""
        if plate is None and self.needs_plate:
            lift, plate = particle_plate(1, self.nesting)
        # A model written for enumeration may need it from the start.
        is_unknown = self.enumerates is None and math.isfinite(self.declared_nesting)
        enumeration = None
        if self.trace_maker.may_enumerate and (self.enumerates or is_unknown):
            enumeration = EnumMessenger(first_available_dim=-1 - self.nesting - (plate is not None))
        operations = Operations() if self.lists_operations else None
        with _Members(index) as members:
            model_trace, guide_trace = self.trace_maker.trace(
                call, plate or nullcontext, enumeration, operations or nullcontext()
            )
        guided, modelled = _samples(guide_trace), _samples(model_trace)
        asks = any(_asks_for_enumeration(m) and m["name"] not in guide_trace for m in modelled)
        setup = replace(
            self,
            deepest_plate=max([self.deepest_plate, *map(_depth, guided + modelled)]),
            enumerates=bool(self.enumerates) or (asks and self.trace_maker.may_enumerate),
            ensemble_size=members.size,
        )
        lacked_dims = setup.enumerates and (not enumeration or setup.nesting > self.nesting)
        if lacked_dims or (self.enumerates is not None and members.size != self.ensemble_size):
            raise OutdatedSetup(setup)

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

    def run_until_known(self, call: Call) -> ModelRun:
        """A plain run, repeated while it shows that the setup is outdated.

        If the model is invalid at the draw, the next particle is tried, up to ``ENOUGH_DRAWS``.
        """
        setup, particle = self, 0
        while True:
            try:
                with Restoring():
                    return setup.run(call, particle)
            except OutdatedSetup as news:
                setup = news.setup
            except Exception as error:
                particle += 1
                if particle == ENOUGH_DRAWS or not is_invalid_here(error):
                    raise


def _asks_for_enumeration(message: Any) -> bool:
    return not message["is_observed"] and message["infer"].get("enumerate") == "parallel"


def _check_shapes(messages: list[Any], sites: list[Site], nesting: Any) -> None:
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
    """The ``index`` of the run that is under way."""
    return next(h for h in reversed(HANDLERS) if isinstance(h, _Members)).index


class _Members(Messenger):
    """Makes an ensemble's members the particles, and notes how each site came about."""

    def __init__(self, index: Tensor | int) -> None:
        super().__init__()
        self.index = index
        self.size: int | None = None

    def _pyro_sample(self, msg: Any) -> None:
        msg["drawn_from_fn"] = msg["value"] is None
        msg["is_nested"] = _is_nested()
        size = msg["infer"].get(ENSEMBLE_SIZE)
        if size is None:
            return
        if self.size not in (None, size):
            raise ValueError(
                f"Site '{msg['name']}' has {size} ensemble members, where the guide had "
                f"{self.size}. Give all its ensembles the same num_members."
            )
        self.size = size
        members = msg["fn"].enumerate_support(expand=False).reshape(-1)
        # In older versions of torch, vmap cannot index by a tensor that has no dims.
        index = torch.as_tensor(self.index % size, device=members.device)
        msg["value"], msg["done"] = members[index[None]][0], True


def _is_nested() -> bool:
    """Whether the site that is being sent lies inside the ``pyro.sample`` call of another."""
    frame: Any = inspect.currentframe()
    calls = []
    while frame is not None and frame.f_code is not _RUN:
        if frame.f_code is _SAMPLE:
            calls.append(frame)
        frame = frame.f_back
    return len(calls) > 1 and calls[0].f_locals["name"] != calls[-1].f_locals["name"]


_RUN, _SAMPLE = RunSetup.run.__code__, pyro.sample.__code__


def _samples(trace: Any) -> list[Any]:
    nodes = trace.nodes.values()
    return [node for node in nodes if node["type"] == "sample" and not site_is_subsample(node)]


def _depth(message: Any) -> int:
    frames = message["cond_indep_stack"]
    return max((-f.dim for f in frames if f.vectorized and f.name != PARTICLE_PLATE), default=0)


# Their whole-number arguments decide which cells reach which.
_MOVES_CELLS = {"roll", "narrow", "pad", "diff", "unfold", "__getitem__", "__setitem__"}


class Operations(TorchFunctionMode):
    """Lists the torch functions that are called inside it."""

    def __init__(self) -> None:
        super().__init__()
        self._listed: list[Any] = []

    def digest(self) -> int:
        """Equal for two runs that took the same path."""
        return hash(tuple(self._listed))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self._listed.append(name)
        # A single index is left out, since it is how a loop picks its rows from a minibatch.
        if name in _MOVES_CELLS and not (name.startswith("__") and type(args[1]) is int):
            self._listed.append(_numbers([args, kwargs and list(kwargs.values())]))
            if name == "roll":  # it wraps around, so some sizes leave each cell in its place
                self._listed.append(next(tensors_in([args, kwargs])).shape)
        return func(*args, **(kwargs or {}))


def _numbers(value: Any) -> Any:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list):
        return tuple(map(_numbers, value))
    return value if type(value) is int else None
