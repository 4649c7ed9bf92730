"""Puts given values in place of a model's latents and parameters, and reads those of a guide.

The values are unconstrained, and lie side by side in one vector. A *table* has one such vector in
each row, and the engines run its rows as their particles. Tables are doubles on the CPU, whatever
the model's device and type.
"""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyro.distributions as dist
from pyro.distributions.util import scale_and_mask
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Transform
from torch.overrides import TorchFunctionMode

from pyro_pac2m._runtime.tensors import map_tensors, tensor_of
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.distributions import factorise, widen
from pyro_pac2m.points.outcomes import support_of
from pyro_pac2m.points.run import Context, TraceMaker, current_particles, traced
from pyro_pac2m.points.sites import Lift, Site
from pyro_pac2m.scoring.handlers import OriginalObservations
from pyro_pac2m.scoring.large_counts import has_large_counts, precise_log_prob
from pyro_pac2m.scoring.replay import row_of
from pyro_pac2m.tools.joint.coordinates import bijection_onto, bounds_of

#: The keys of what the tracers add to a site's ``extras``: the site's value, the log-determinant
#: of its bijection, its log-prob with independent event dims left apart, and its bounds.
VALUE, LOG_DET, ELEMENTS, BOUNDS = "value", "log_det", "elements", "bounds"


@dataclass(eq=False)
class Columns:
    """What the columns of a table stand for."""

    #: An unconstrained value of each continuous latent, by its name, and then of each of the
    #: model's own parameters, by its tensor. They give the shapes, types and devices.
    examples: dict[Any, Tensor] = field(default_factory=dict)
    #: The latents that have no bijection, such as discrete ones, with the one value that they keep.
    held: dict[str, Tensor] = field(default_factory=dict)
    #: The guide's support, for latents whose distribution in the model does not declare one.
    supports: dict[str, Any] = field(default_factory=dict)
    #: For latents whose bounds move with other latents: the margins of ``SoftBounds``.
    margins: dict[str, Tensor] = field(default_factory=dict)

    @property
    def latents(self) -> list[str]:
        """The names of the continuous latents."""
        return [key for key in self.examples if isinstance(key, str)]

    @property
    def size(self) -> int:
        """The number of columns."""
        return sum(example.numel() for example in self.examples.values())

    def spans(self) -> dict[Any, slice]:
        """The columns of each latent and parameter."""
        spans, start = {}, 0
        for key, example in self.examples.items():
            spans[key] = slice(start, start + example.numel())
            start += example.numel()
        return spans

    def unflattened(self, vector: Tensor) -> dict[Any, Tensor]:
        """The vector's parts, each in its own shape and type and on its own device."""
        parts = vector.split([example.numel() for example in self.examples.values()])
        # The type comes first, so that neither a value nor its gradient is ever a double on MPS.
        return {
            key: part.reshape(example.shape).to(example.dtype).to(example.device)
            for (key, example), part in zip(self.examples.items(), parts, strict=True)
        }

    def bijection(self, name: str, support: Any) -> Transform:
        """The map from the latent's columns onto its support in the model."""
        return bijection_onto(self.supports.get(name, support), self.margins.get(name))


class Substitute(Messenger):
    """Gives the model the current particle's row of a table.

    :param only: If given, the other latents are left alone. Parameters are always replaced.
    """

    def __init__(
        self, table: Tensor, columns: Columns, only: Collection[str] | None = None
    ) -> None:
        super().__init__()
        values = columns.unflattened(row_of(table, current_particles()))
        self._columns = columns
        self._free = {name: values[name] for name in columns.latents}
        if only is not None:
            self._free = {name: free for name, free in self._free.items() if name in only}
        self._params = {key: value for key, value in values.items() if isinstance(key, Tensor)}

    def run(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the model."""
        with self, _SwapTensors(self._params) if self._params else nullcontext():
            return model(*args, **kwargs)

    def swapped(self, value: Any) -> Any:
        """The particle's value of a parameter, if this is one. Otherwise the value itself."""
        return self._params.get(value, value) if isinstance(value, Tensor) else value

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if name in self._free:
            free = self._free[name]
            transform = self._columns.bijection(name, support_of(msg["fn"]))
            msg.update(value=transform(free), done=True)
            while hasattr(transform, "base_transform"):  # which would sum over the elements
                transform = transform.base_transform
            msg[LOG_DET] = transform.log_abs_det_jacobian(free, msg["value"])
        elif name in self._columns.held:
            msg.update(value=self._columns.held[name], done=True)
        else:  # as in pyro.deterministic(name, parameter), where no operation reads it
            msg["value"] = self.swapped(msg["value"])


class _SwapTensors(TorchFunctionMode):
    """Replaces tensors wherever an operation reads them.

    A handler would miss the parameters that a module reads for itself.
    """

    def __init__(self, values: dict[Tensor, Tensor]) -> None:
        super().__init__()
        self._values = values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(lambda t: self._values.get(t, t), (args, kwargs or {}))
        return func(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class FromGuide(TraceMaker):
    """Keeps the value of each latent that the guide gives, unconstrained if it has a bijection."""

    columns: Columns
    #: Runs add to this the names of the latents that have none.
    without_bijection: set[str] = field(default_factory=set)

    def trace(
        self, call: Call, plate: Context, enumeration: Messenger | None, around_model: Any
    ) -> tuple[Trace, Trace]:
        model, guide = super().trace(call, plate, enumeration, around_model)
        kept = Trace()
        for name, node in model.iter_stochastic_nodes():
            is_summed = (node["infer"] or {}).get("enumerate") == "parallel"
            if name in guide and not is_summed and hasattr(node["fn"], "batch_shape"):
                kept.add_node(name, **_without_density(node, self._unconstrained(node)))
        return kept, Trace()

    def finish(self, site: Site, message: Any, lift: Lift) -> None:
        site.extras[VALUE] = lift(message["value"], 0)

    def _unconstrained(self, node: Any) -> Tensor:
        try:
            transform = self.columns.bijection(node["name"], support_of(node["fn"]))
        except NotImplementedError:  # the caller reads the name, and decides what follows
            self.without_bijection.add(node["name"])
            return node["value"]
        return transform.inv(node["value"])


@dataclass(eq=False)
class Asked:
    """What the next run of :class:`FromTable` is to do."""

    table: Tensor = field(init=False)
    #: The sites and parameters whose values are wanted. With none, the densities are.
    names: tuple[str, ...] = ()
    #: The latents that the table may set, if not all.
    only: Collection[str] | None = None
    #: Whether the densities of the latents' single elements are wanted too.
    by_element: bool = False


@dataclass(frozen=True, eq=False)
class FromTable(TraceMaker):
    """Runs the model without a guide, at the rows of a table."""

    columns: Columns
    asked: Asked

    def trace(
        self, call: Call, plate: Context, enumeration: Messenger | None, around_model: Any
    ) -> tuple[Trace, Trace]:
        substitute = Substitute(self.asked.table, self.columns, self.asked.only)
        model = partial(substitute.run, call.model)
        trace = traced(model, call, enumeration, OriginalObservations(), plate(), around_model)
        if not self.asked.names:
            return trace, Trace()
        kept = Trace()
        for name in (name for name in self.asked.names if name in trace):
            node = trace.nodes[name]
            kept.add_node(name, **_without_density(node, substitute.swapped(node["value"])))
        return kept, Trace()

    def finish(self, site: Site, message: Any, lift: Lift) -> None:
        if self.asked.names:
            site.extras[VALUE] = lift(message["value"], 0)
            return
        if has_large_counts(site, message):
            site.log_prob = precise_log_prob(message, lift)
        if _is_one_number(message["scale"], site, lift):
            site.scale = float(message["scale"])
        if LOG_DET not in message:
            return
        site.extras[LOG_DET] = lift(message[LOG_DET], 0)
        bounds = [b for b in bounds_of(support_of(message["fn"])) if isinstance(b, Tensor)]
        for number, bound in enumerate(bounds):
            site.extras[f"{BOUNDS} {number}"] = lift(bound, 0)
        if self.asked.by_element:
            elements, freed = factorise(message["fn"])
            if freed:
                mask, scale = widen(message["mask"], freed), widen(message["scale"], freed)
                log_prob = scale_and_mask(elements.log_prob(message["value"]), scale, mask)
                site.extras[ELEMENTS] = lift(log_prob, 0)


def _is_one_number(scale: Any, site: Site, lift: Lift) -> bool:
    """Whether the site's scale is a tensor that means the same as a plain number would.

    A vector of length one, at the data of a batch of one row, is that row's weight instead.
    """
    if not isinstance(scale, Tensor) or site.log_prob is None:
        return False
    scales = lift(scale, 0)
    is_row_weight = scale.dim() > 0 and site.is_data and site.log_prob[0].numel() == 1
    return scales.numel() == 1 and not (scales.requires_grad or is_row_weight)


def _without_density(node: Any, value: Any) -> dict[str, Any]:
    """A sample site that only carries the value, from a sample site or a parameter's."""
    value = tensor_of(value)
    fn = dist.Delta(value, event_dim=value.dim(), validate_args=False).mask(False)
    return {**node, "type": "sample", "fn": fn, "value": value, "is_observed": True}
