"""Jacobians, and in particular that of a gradient in which some terms are held fixed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_pac2m._runtime.tensors import tensors_in

# A batch of backward passes holds about this many elements in each intermediate tensor.
_ELEMENTS = 500_000


def gradient(output: Tensor, inputs: Sequence[Tensor], create_graph: bool = False) -> Tensor:
    """The gradient of a scalar, with the inputs' elements in a row."""
    if not output.requires_grad:
        return torch.cat([torch.zeros_like(tensor).flatten() for tensor in inputs])
    parts = torch.autograd.grad(
        output, inputs, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )
    return torch.cat([part.flatten() for part in parts])


def jacobian(outputs: Tensor, inputs: Sequence[Tensor], width: int) -> Tensor:
    """A row for each of the outputs. The largest tensor in their graph has about ``width``."""
    sizes = [tensor.numel() for tensor in inputs]
    if len(outputs) > 2 * sum(sizes):  # a pass for each input, through the gradient's own graph
        probe = torch.zeros_like(outputs, requires_grad=True)
        return jacobian(gradient(outputs @ probe, inputs, create_graph=True), [probe], width).T
    result = outputs.new_zeros(len(outputs), sum(sizes))
    count = _ELEMENTS // max(width, 1)
    basis = torch.eye(len(outputs), dtype=outputs.dtype, device=outputs.device)
    for start in range(0, len(outputs) * outputs.requires_grad, max(count, 1)):
        rows = slice(start, start + count) if count > 1 else start
        parts = torch.autograd.grad(
            outputs, inputs, basis[rows], True, allow_unused=True, is_grads_batched=count > 1
        )
        for target, part in zip(result[rows].split(sizes, -1), parts, strict=True):
            if part is not None:
                target.copy_(part.reshape(target.shape))
    return result


class HeldTerms(TorchFunctionMode):
    """Keeps the graph behind ``detach`` and ``no_grad``, closed until ``is_open`` is set.

    A first backward pass gives the gradient that trains. A second, with the graph open, then
    includes how the held terms move with the parameters.
    """

    is_open = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.detach, torch.detach):
            result = args[0]
        elif torch.is_grad_enabled() or not any(t.requires_grad for t in tensors_in(args)):
            return func(*args, **kwargs)
        else:
            with torch.enable_grad():
                result = func(*args, **kwargs)
        if not (isinstance(result, Tensor) and result.requires_grad):
            return result
        with torch.enable_grad():
            return _Gate.apply(result, self)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, held: HeldTerms) -> Tensor:
        ctx.held = held
        ctx.set_materialize_grads(False)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient if ctx.held.is_open else None, None
