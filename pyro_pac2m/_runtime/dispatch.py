"""Torch's operations, as its dispatcher sees them.

Torch documents dispatch modes, but under a private module's name. A public function mode misses
operations that are made of others, so extra runs of a model would move the global random state.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

#: Inside these, no mode of that kind runs.
without_function_modes = torch._C.DisableTorchFunction
without_dispatch_modes = torch._C._DisableTorchDispatch
#: The samplers behind Gamma and Dirichlet.
GAMMA_SAMPLERS = (torch._standard_gamma, torch._sample_dirichlet)
#: What distributions validate with, in later versions. Unlike ``bool`` it works under vmap.
is_all_true = torch._is_all_true


class DispatchMode(TorchDispatchMode):
    """Sees each operation of this thread, and passes it to :meth:`perform`."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.perform(op, args, kwargs or {})

    def perform(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the result of ``op(*args, **kwargs)``. A subclass watches or changes it."""
        return op(*args, **kwargs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # saves importing Dynamo, which takes seconds


class Traits(NamedTuple):
    """What an operation's schema and tags say of it."""

    #: Such as ``"add_"``.
    name: str
    argument_names: tuple[str, ...]
    #: The names of the arguments whose values it changes in place.
    writes: tuple[str, ...]
    #: Whether its results have memory of their own.
    allocates: bool
    is_random: bool
    is_pointwise: bool

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments of a call, by name."""
        return dict(zip(self.argument_names, args, strict=False)) | kwargs


@cache
def traits_of(op: Any) -> Traits:
    """The traits of an operation that a dispatch mode is given. Cached, since modes ask often."""
    name, schema = op.__name__.partition(".")[0], op._schema
    writes = tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    if "batch_norm" in name and "backward" not in name:  # its schema omits them
        writes = ("running_mean", "running_var")
    is_view = name == "_unsafe_view" or any(result.alias_info for result in schema.returns)
    return Traits(
        name=name,
        argument_names=tuple(argument.name for argument in schema.arguments),
        writes=() if torch.Tag.inplace_view in op.tags else writes,
        allocates=name == "lift_fresh" or not is_view,  # that one brings in a new torch.tensor()
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        is_pointwise=torch.Tag.pointwise in op.tags,
    )


def with_generator(op: Any) -> Any:
    """The overload of a random operation that takes a ``generator``.

    It is None if there is none, or while a graph is traced, since that would keep the generator.
    """
    is_tracing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    return None if is_tracing else _generator_form(op)


@cache
def _generator_form(op: Any) -> Any:
    forms = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    wanted = {*traits_of(op).argument_names, "generator"}
    return next((f for f in (op, *forms) if set(traits_of(f).argument_names) == wanted), None)


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of, or None if it is no view."""
    return tensor._base
