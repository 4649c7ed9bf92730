"""Optimisers that take whichever parameters a step has used."""

from collections.abc import Callable
from operator import is_
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor
from torch.optim.adam import adam

from pyro_pac2m._internals.adam import fused_adam
from pyro_pac2m.arguments import checked_number

_ADAM: Any = {
    **{"beta1": 0.9, "beta2": 0.999, "eps": 1e-8},
    **{"weight_decay": 0.0, "amsgrad": False, "maximize": False},
}


class FusedAdam:
    """Adam for whichever parameters a step used, in one kernel, with a geometric decay."""

    def __init__(self, lr: float, final_lr: float, num_steps: int) -> None:
        self._lr, self._decay = lr, (final_lr / lr) ** (1 / max(1, num_steps - 1))
        self._states: dict[Tensor, tuple[Tensor, Tensor, Tensor]] = {}
        self._params: list[Tensor] = []
        self._select([])

    def __call__(self, params: list[Tensor]) -> None:
        used = [param for param in params if param.grad is not None]
        self.apply(used, [param.grad.to_dense() for param in used])  # type: ignore[union-attr]

    def apply(self, params: list[Tensor], gradients: list[Tensor]) -> None:
        """One update, from gradients that need not be in ``.grad``."""
        if len(params) != len(self._params) or not all(map(is_, params, self._params)):
            self._select(params)
        means, squares, steps = self._selected
        state: Any = params, gradients, means, squares, [], steps
        with torch.no_grad():
            if fused_adam and self._is_uniform and all(map(Tensor.is_contiguous, gradients)):
                self._counts.add_(1.0)
                fused_adam(*state, lr=self._lr, **_ADAM)
            else:
                adam(*state, lr=self._lr, **_ADAM)
        self._lr *= self._decay

    def _select(self, params: list[Tensor]) -> None:
        for param in params:
            if param not in self._states:
                step = torch.zeros((), dtype=torch.float32, device=param.device)
                self._states[param] = (torch.zeros_like(param), torch.zeros_like(param), step)
        # torch's `adam` sorts tensors by kind on each call, which takes longer than the kernel.
        kinds = {(param.dtype, param.device) for param in params}
        self._is_uniform = len(kinds) == 1 and all(
            p.is_contiguous() and p.is_floating_point() and (p.is_cpu or p.is_cuda) for p in params
        )
        if self._is_uniform:  # the step counts become views of one tensor, to rise together
            self._counts = torch.stack([self._states[param][2] for param in params])
            for param, step in zip(params, self._counts, strict=True):
                self._states[param] = (*self._states[param][:2], step)
        self._params = params
        self._selected = [[self._states[param][i] for param in params] for i in range(3)]


class TorchOptimiser:
    """Builds a torch optimiser once the parameters exist, and adds those that come later."""

    def __init__(self, build: Callable[[list[Tensor]], torch.optim.Optimizer]) -> None:
        self._build, self._known = build, set[Tensor]()
        self._optimiser: torch.optim.Optimizer | None = None

    def __call__(self, params: list[Tensor]) -> None:
        new = [param for param in params if param not in self._known]
        self._known.update(new)
        if new and self._optimiser is None:
            self._optimiser = self._build(new)
        elif new and self._optimiser is not None:
            self._optimiser.add_param_group({"params": new})
        if self._optimiser is not None:
            self._optimiser.step()


Update = FusedAdam | TorchOptimiser | PyroOptim


def make_update(optim: Any, lr: float | None, final_lr: float | None, num_steps: int) -> Update:
    """The optimiser that the arguments of ``fit`` ask for."""
    if optim is None:
        first = checked_number("lr", 0.01 if lr is None else lr)
        last = first if final_lr is None else checked_number("final_lr", final_lr)
        if min(first, last) <= 0:
            raise ValueError(f"lr and final_lr must be above zero, not {lr} and {final_lr}.")
        return FusedAdam(first, last, num_steps)
    if lr is not None or final_lr is not None:
        raise ValueError("lr and final_lr set the default optimiser. With optim, set them there.")
    if not callable(optim):
        raise TypeError(
            "optim must be a pyro.optim optimiser, or a function that builds a torch one, such as "
            f"`lambda params: torch.optim.Adam(params)`. Got {type(optim)}."
        )
    return optim if isinstance(optim, PyroOptim) else TorchOptimiser(optim)
