"""One run of a guide and its model."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import pyro
from pyro import poutine
from pyro.infer.util import is_validation_enabled
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from pyro.util import check_if_enumerated, check_model_guide_match, check_site_shape
from torch import Tensor

from pyro_pac2m.structure.sites import PARTICLE_PLATE, Kind, Lift, Shortcut, Site, read_site

#: The ``infer`` key of a guide site that picks one of this many ensemble members.
ENSEMBLE_SIZE = "ensemble_size"


class Call(NamedTuple):
    """A model, its guide, and their arguments."""

    model: Callable[..., Any]
    guide: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def add_particle_dim(tensor: Tensor, event_dims: int) -> Tensor:
    return tensor.unsqueeze(0)


def particle_plate(size: int, nesting: int) -> tuple[Lift, Callable[[], Any]]:
    """How to bring the particles to the front, and the plate that puts them left of the model's."""

    def lift(tensor: Tensor, event_dims: int) -> Tensor:
        dim = -1 - nesting - event_dims
        return tensor.movedim(dim, 0) if tensor.dim() >= -dim else tensor.unsqueeze(0)

    return lift, lambda: pyro.plate(PARTICLE_PLATE, size, dim=-1 - nesting)


class Program:
    """Runs calls to one model and guide, and remembers what those runs show of them."""

    def __init__(self, max_plate_nesting: float = math.inf) -> None:
        self.declared_nesting = max_plate_nesting
        self.nesting = 0 if math.isinf(max_plate_nesting) else int(max_plate_nesting)
        # None until a run has told. A model written for enumeration may need it from the start.
        self.enumerates: bool | None = False if math.isinf(max_plate_nesting) else None
        self.ensemble_size: int | None = None
        #: For a model that runs only under a particle plate: a plain run then has one of size 1.
        self.needs_plate = False

    def run(
        self,
        call: Call,
        index: Tensor | int = 0,
        lift: Lift = add_particle_dim,
        plate: Callable[[], AbstractContextManager[Any]] | None = None,
        shortcut: Shortcut | None = None,
    ) -> list[Site]:
        """The guide's sites and then the model's, for the particle or particles ``index``."""
        if plate is None and self.needs_plate:
            lift, plate = particle_plate(1, self.nesting)
        was_enumerating, nesting = self.enumerates is not False, self.nesting
        enumeration = None
        if was_enumerating:
            enumeration = EnumMessenger(first_available_dim=-1 - nesting - (plate is not None))
        with _Draws(self, index):
            model_trace, guide_trace = self.trace(call, plate or nullcontext, enumeration)
        guided, modelled = _samples(guide_trace), _samples(model_trace)
        self.enumerates = bool(self.enumerates) or any(
            self.should_enumerate(message) and message["name"] not in guide_trace
            for message in modelled
        )
        if math.isinf(self.declared_nesting):
            self.nesting = max([nesting, *map(_depth, guided + modelled)])
        if self.enumerates and (not was_enumerating or self.nesting > nesting):
            return self.run(call, index, lift, plate, shortcut)

        is_plain = isinstance(index, int) and plate is None
        if is_plain and is_validation_enabled():
            self.check_match(model_trace, guide_trace)
        sites = [read_site(message, True, lift, shortcut) for message in guided]
        sites += [self.read_model_site(message, lift, shortcut) for message in modelled]
        if is_plain and is_validation_enabled():
            self.check_shapes(guided + modelled, sites)
        return sites

    def trace(
        self,
        call: Call,
        plate: Callable[[], AbstractContextManager[Any]],
        enumeration: Messenger | None,
    ) -> tuple[Any, Any]:
        """The model's trace and the guide's."""
        model, guide, args, kwargs = call
        inner: Any = poutine.unwrap(guide)
        if isinstance(inner, Messenger):
            with plate():
                guide(*args, **kwargs)
            return inner.get_traces()  # type: ignore[attr-defined]
        guide_trace = poutine.trace(inside(plate, guide)).get_trace(*args, **kwargs)
        model = inside(plate, model)
        replayed = poutine.replay(enumeration(model) if enumeration else model, trace=guide_trace)
        return poutine.trace(replayed).get_trace(*args, **kwargs), guide_trace

    def read_model_site(self, message: Any, lift: Lift, shortcut: Shortcut | None) -> Site:
        return read_site(message, False, lift, shortcut)

    def should_enumerate(self, message: Any) -> bool:
        return not message["is_observed"] and message["infer"].get("enumerate") == "parallel"

    def check_match(self, model_trace: Any, guide_trace: Any) -> None:
        check_model_guide_match(model_trace, guide_trace, self._checked_nesting)
        check_if_enumerated(guide_trace)

    @property
    def _checked_nesting(self) -> Any:
        return self.nesting if self.enumerates else self.declared_nesting

    def check_shapes(self, messages: list[Any], sites: list[Site]) -> None:
        for message, site in zip(messages, sites, strict=True):
            if site.log_prob is None:
                continue
            log_prob = site.log_prob[0]
            if site.kind is Kind.OBSERVED and not site.plates:  # its elements were set apart
                log_prob = log_prob.new_empty(getattr(message["fn"], "batch_shape", ()))
            check_site_shape({**message, "log_prob": log_prob}, self._checked_nesting)


def params_in(trace: Any) -> dict[str, Tensor]:
    """The tensors that an optimiser must step, from a trace of parameter sites."""
    values = {name: node["value"] for name, node in trace.nodes.items()}
    # A module's own parameter has no such link under module_local_params.
    return {n: v.unconstrained() if hasattr(v, "unconstrained") else v for n, v in values.items()}


def inside(context: Callable[[], AbstractContextManager[Any]], fn: Any) -> Callable[..., Any]:
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with context():
            return fn(*args, **kwargs)

    return fn if context is nullcontext else wrapped


class _Draws(Messenger):
    """Makes an ensemble's members the particles, and marks the values that a site draws itself."""

    def __init__(self, program: Program, index: Tensor | int) -> None:
        super().__init__()
        self._program, self._index = program, index

    def _pyro_sample(self, msg: Any) -> None:
        msg["drawn_from_fn"] = msg["value"] is None
        size = msg["infer"].get(ENSEMBLE_SIZE)
        if size is None:
            return
        if self._program.ensemble_size not in (None, size):
            raise ValueError(
                f"Site '{msg['name']}' has {size} ensemble members, where the guide had "
                f"{self._program.ensemble_size}. Give all its ensembles the same num_members."
            )
        self._program.ensemble_size = size
        members = msg["fn"].enumerate_support(expand=False).reshape(-1)
        msg["value"], msg["done"] = members[self._index % size], True


def _samples(trace: Any) -> list[Any]:
    nodes = trace.nodes.values()
    return [node for node in nodes if node["type"] == "sample" and not site_is_subsample(node)]


def _depth(message: Any) -> int:
    frames = message["cond_indep_stack"]
    return max((-f.dim for f in frames if f.vectorized and f.name != PARTICLE_PLATE), default=0)
