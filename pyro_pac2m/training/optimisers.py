"""One training step: a loss's gradients, and an optimiser's update."""

import math
from collections.abc import Callable
from operator import is_
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import ELBO
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pyro_pac2m._internals.adam import fused_adam
from pyro_pac2m._internals.autograd import has_hooks
from pyro_pac2m.losses import PointwiseLoss
from pyro_pac2m.structure.program import Call, params_in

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


def take_step(loss: Any, update: Update, call: Call) -> float:
    """As ``SVI.step``, but a NaN loss or a bad gradient raises before the parameters change."""
    compiles = isinstance(loss, PointwiseLoss) and loss.compile
    if compiles and (step := loss.stepper.compiled(call)):
        value, params = step.value, step.inputs[: step.num_params]
        if isinstance(update, FusedAdam) and not any(map(has_hooks, params)):
            update.apply(params, step.gradients[: step.num_params])
            torch.clear_autocast_cache()
            return value
        step.backward(loss.retain_graph)
    else:
        with poutine.trace(param_only=True) as captured:
            value = _loss_and_grads(loss, call)
        params = list(dict.fromkeys(params_in(captured.trace).values()))
    try:
        if math.isnan(value):
            raise FloatingPointError("the loss is NaN. Try a smaller learning rate.")
        _check_gradients(params)
        update(params)
        torch.clear_autocast_cache()  # or autocast would go on using its copies of the old values
        if isinstance(update, PyroLRScheduler):
            watches_loss = update.pt_scheduler_constructor is ReduceLROnPlateau
            update.step(*[value] if watches_loss else [])
    finally:
        for param in params:
            param.grad = None
    return value


def _check_gradients(params: list[Tensor]) -> None:
    zeros = {p: (p.grad * 0).sum() for p in params if p.grad is not None}  # or NaN, if not finite
    if sum(zeros.values()) != 0:
        bad = next(param for param, zero in zeros.items() if zero != 0)
        name = pyro.get_param_store().param_name(bad) or "a parameter"
        raise FloatingPointError(
            f"the gradient of '{name}' is not finite. Try a smaller learning rate, or look for a "
            "root or a logarithm of zero in the model."
        )


def _loss_and_grads(loss: Any, call: Call) -> float:
    model, guide, args, kwargs = call
    if isinstance(loss, PointwiseLoss) and loss.compile:  # its graph has declined this step
        value: Any = loss.stepper.eager(call, backward=True, retain_graph=loss.retain_graph)[1]
    elif isinstance(loss, ELBO):
        value = loss.loss_and_grads(model, guide, *args, **kwargs)  # type: ignore[attr-defined]
    else:
        value = loss(model, guide, *args, **kwargs)
        value.backward()
    value = value[0] if isinstance(value, tuple) else value
    return value.item() if isinstance(value, Tensor) else float(value)
