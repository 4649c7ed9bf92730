"""Operations that vmap lacks, each with a substitute. The guard checks these like all the rest."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from pyro_pac2m._internals import vmap
from pyro_pac2m._internals.pyro_runtime import DIRICHLET
from pyro_pac2m.messages import calling_module


def _new(func: Any, template: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """``rsample`` makes its buffers with ``Tensor.new``."""
    return func(vmap.unbatch(template), *args, **kwargs)


def _data(func: Any, tensor: Tensor) -> Tensor:
    """Pyro's enumeration reads ``Tensor.data``."""
    return tensor.detach() if vmap.is_batched(tensor) else func(tensor)


def _is_valid(func: Any, tensor: Tensor) -> bool:
    """In torch 2.6, distributions validate their arguments with a plain ``if``."""
    is_validation = calling_module() == "torch.distributions.distribution"
    return func(vmap.unbatch(tensor).all() if is_validation else tensor)


def _dirichlet(noise: Any, original: Any, concentration: Tensor) -> Tensor:
    return noise.draw(original, concentration, reads_inputs=True)


#: Each substitute gets the original and its arguments.
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    Tensor.new: _new,
    Tensor.data.__get__: _data,  # type: ignore[attr-defined]
    Tensor.__bool__: _is_valid,
}
#: Old-style autograd functions. Each substitute also gets the engine's noise first.
AUTOGRAD_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {DIRICHLET: _dirichlet}
