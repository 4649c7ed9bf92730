"""Runs a model at given values of its latents, which are unconstrained and in one vector."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyro.distributions as dist
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import biject_to
from torch.overrides import TorchFunctionMode

from pyro_pac2m._runtime.tensors import map_tensors, tensor_of
from pyro_pac2m.points.program import Call, Context, Tracer, current_particles, traced
from pyro_pac2m.points.sites import Lift, Site
from pyro_pac2m.scoring.replay import row_of


def unflattened(vector: Tensor, like: dict[Any, Tensor]) -> dict[Any, Tensor]:
    """The vector's parts, in the shapes and types and on the devices of ``like``."""
    parts = vector.split([tensor.numel() for tensor in like.values()])
    pairs = zip(like.items(), parts, strict=True)
    return {key: part.reshape(tensor.shape).to(tensor) for (key, tensor), part in pairs}


class Substitute(Messenger):
    """Gives the model the current particle's row of a table.

    :param like: The table's columns: each latent by its name, and then each of the model's own
        parameters by its tensor.
    :param only: If given, the other latents are left alone.
    """

    def __init__(self, table: Tensor, like: dict[Any, Tensor], only: Any = None) -> None:
        super().__init__()
        values = unflattened(row_of(table, current_particles()), like)
        self._free = {k: v for k, v in values.items() if isinstance(k, str)}
        self._free = {k: v for k, v in self._free.items() if only is None or k in only}
        self._params = {k: v for k, v in values.items() if isinstance(k, Tensor)}

    def run(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the model."""
        with self, _Swap(self._params) if self._params else nullcontext():
            return model(*args, **kwargs)

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self._free:
            free, transform = self._free[msg["name"]], biject_to(msg["fn"].support)
            value = transform(free)
            log_det = transform.log_abs_det_jacobian(free, value).sum()
            msg.update(value=value, done=True, log_det=log_det)
        elif isinstance(msg["value"], Tensor):  # pyro.deterministic(name, param)
            msg["value"] = self._params.get(msg["value"], msg["value"])


class _Swap(TorchFunctionMode):
    """A handler would miss the parameters that a module reads for itself."""

    def __init__(self, values: dict[Tensor, Tensor]) -> None:
        super().__init__()
        self._values = values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(lambda t: self._values.get(t, t), (args, kwargs or {}))
        return func(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class FromGuide(Tracer):
    """Keeps the unconstrained value of each latent that the guide gives, and no density."""

    def trace(
        self, call: Call, plate: Context, enumeration: Messenger | None, around_model: Any
    ) -> tuple[Trace, Trace]:
        model, guide = super().trace(call, plate, enumeration, around_model)
        kept = Trace()
        for name, node in model.iter_stochastic_nodes():
            is_summed = (node["infer"] or {}).get("enumerate") == "parallel"
            if name in guide and not is_summed and hasattr(node["fn"], "batch_shape"):
                kept.add_node(name, **_without_density(node, _unconstrained(node)))
        return kept, Trace()

    def finish(self, site: Site, message: Any, lift: Lift) -> None:
        site.extras["value"] = lift(message["value"], 0)


@dataclass(eq=False)
class Asked:
    """What the next run of :class:`FromTable` is to do."""

    like: dict[Any, Tensor]
    table: Tensor = field(init=False)
    #: The sites whose values are wanted. With none, the densities are.
    names: tuple[str, ...] = ()
    #: The latents that the table may set, if not all.
    only: Any = None


@dataclass(frozen=True, eq=False)
class FromTable(Tracer):
    """Runs the model without a guide."""

    asked: Asked

    def trace(
        self, call: Call, plate: Context, enumeration: Messenger | None, around_model: Any
    ) -> tuple[Trace, Trace]:
        asked = self.asked
        model = partial(Substitute(asked.table, asked.like, asked.only).run, call.model)
        trace, kept = traced(model, call, enumeration, plate(), around_model), Trace()
        for name in (name for name in asked.names if name in trace):
            kept.add_node(name, **_without_density(trace.nodes[name], trace.nodes[name]["value"]))
        return kept if asked.names else trace, Trace()

    def finish(self, site: Site, message: Any, lift: Lift) -> None:
        if self.asked.names:
            site.extras["value"] = lift(message["value"], 0)
        elif "log_det" in message:
            site.extras["log_det"] = lift(message["log_det"], 0)


def _without_density(node: Any, value: Any) -> dict[str, Any]:
    value = tensor_of(value)
    fn = dist.Delta(value, event_dim=value.dim(), validate_args=False).mask(False)
    return {**node, "fn": fn, "value": value, "is_observed": True}


def _unconstrained(node: Any) -> Tensor:
    try:
        return biject_to(node["fn"].support).inv(node["value"])
    except NotImplementedError:
        raise ValueError(
            f"Standard errors need continuous latents, and '{node['name']}' is none. If it is "
            "discrete, enumerate it in the model, with infer={'enumerate': 'parallel'}."
        ) from None
