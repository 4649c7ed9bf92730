"""The parameters as one vector, in which the optimisers work."""

from collections.abc import Iterable
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints, transform_to

_SOFTPLUS = type(dist.constraints.softplus_positive)
_ONE_SIDED = (constraints.greater_than, constraints.greater_than_eq, constraints.less_than)
#: A vector with more numbers stays on the parameters' device, in their precision. A shorter one is
#: in double precision on the CPU, where copying it costs less than a step.
_MOST_ON_THE_CPU = 50_000


class Coordinates:
    """Reads and writes some parameters as one real vector, called a point.

    A value with one bound, such as a scale, is the log of its distance from that bound, also where
    Pyro stores it through a softplus. A complex number has two coordinates.
    """

    def __init__(self, params: Iterable[Tensor]) -> None:
        self.params = list(dict.fromkeys(params))
        self._sizes = [_as_real(param.detach()).numel() for param in self.params]
        known = constraints_of_params()
        self._softplus = {
            p: transform_to(known[p]) for p in self.params if isinstance(known.get(p), _SOFTPLUS)
        }
        self._like = torch.empty(0, dtype=torch.double, device="cpu")
        if self.size > _MOST_ON_THE_CPU:
            largest = _as_real(max(self.params, key=Tensor.numel).detach())
            self._like = largest.new_empty(0, dtype=torch.promote_types(largest.dtype, torch.float))
        one_sided = {p for p in self.params if isinstance(known.get(p), _ONE_SIDED)}
        #: Which coordinates are logarithms.
        self.is_log = self.mask(one_sided | self._softplus.keys())
        #: The coordinates whose gradient is taken for zero, if any.
        self.is_held: Tensor | None = None

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return sum(self._sizes)

    def read(self) -> Tensor:
        """The point at which the parameters are."""
        maps = self._softplus
        return self.joined([maps[p](p.detach()).log() if p in maps else p for p in self.params])

    def write(self, point: Tensor) -> None:
        """Move the parameters to the point."""
        for param, part in self.split(point).items():
            transform = self._softplus.get(param)
            value = part if transform is None else transform.inv(part.exp())
            target = _as_real(param.data)
            target.copy_(value.to(target.dtype))  # not every device can take in a double
        torch.clear_autocast_cache()  # or autocast would go on using the old values

    def gradient(self, by_param: Iterable[Tensor]) -> Tensor:
        """The gradient in these coordinates, from that of each parameter."""
        parts = dict(zip(self.params, by_param, strict=True))
        for param, transform in self._softplus.items():
            per_log = transform(param.detach()) / param.detach().sigmoid()
            parts[param] = parts[param] * per_log.nan_to_num(1.0, 1.0)
        found = self.joined(parts.values())
        return found if self.is_held is None else found.masked_fill_(self.is_held, 0.0)

    def mask(self, chosen: Iterable[Tensor]) -> Tensor:
        """Which coordinates belong to the ``chosen`` parameters."""
        known = set(chosen)
        flags = [param in known for param in self.params]
        device = self._like.device
        sizes = torch.tensor(self._sizes, dtype=torch.long, device=device)
        return torch.tensor(flags, dtype=torch.bool, device=device).repeat_interleave(sizes)

    def joined(self, parts: Iterable[Tensor]) -> Tensor:
        """One vector, from a tensor for each parameter."""
        flat = (
            _as_real(part.detach().to_dense()).to(self._like.device).flatten() for part in parts
        )
        return torch.cat([self._like, *(part.to(self._like.dtype) for part in flat)])

    def split(self, vector: Tensor) -> dict[Tensor, Tensor]:
        """The reverse of :meth:`joined`, as views. A complex parameter gets a last dim of two."""
        pairs = zip(self.params, vector.split(self._sizes), strict=True)
        return {
            p: part.view(*p.shape, 2) if p.is_complex() else part.view(p.shape) for p, part in pairs
        }

    def extended(self, vector: Tensor, other: "Coordinates", fill: float) -> Tensor:
        """A vector of ``other``'s in these coordinates, with ``fill`` for what that lacks."""
        result = self._like.new_full((self.size,), fill)
        own = self.split(result)
        for param, part in other.split(vector).items():
            own[param].copy_(part.to(result.dtype))
        return result.to(vector.dtype) if vector.dtype is torch.bool else result


def constraints_of_params() -> dict[Tensor, Any]:
    """The constraint of each tensor in the store."""
    state = pyro.get_param_store().get_state()
    return {param: state["constraints"][name] for name, param in state["params"].items()}


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
