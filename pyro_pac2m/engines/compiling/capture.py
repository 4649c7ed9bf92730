"""Traces one step, from the arguments to the loss and its gradients, into a graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from pyro_pac2m._runtime.autograd import quiet_gradients
from pyro_pac2m._runtime.messages import NotCompilable
from pyro_pac2m._runtime.tracing import make_fx
from pyro_pac2m.engines.compiling.assumptions import Assumptions

#: With this many times as many rows as particles, a product is worth turning round.
_TALL = 4


def capture(
    step: Callable[[list[Tensor]], tuple[Tensor, list[Tensor], list[Tensor]]],
    inputs: list[Tensor],
    num_differentiable: int,
) -> GraphModule:
    """Trace ``step``, which returns a loss, tensors to report, and conditions that must hold.

    The graph returns ``[conditions hold, loss]`` as one tensor, the gradients for the first
    ``num_differentiable`` inputs, and the reported tensors.
    """

    def traced(*tensors: Tensor) -> tuple[Tensor, ...]:
        with Assumptions() as assumptions, assumptions.hidden_reads:
            loss, reported, conditions = step(list(tensors))
        gradients = quiet_gradients(loss, tensors[:num_differentiable])
        # A loss or a gradient that is not finite is for the eager path to deal with.
        zero_if_finite = sum((gradient * 0).sum() for gradient in gradients)
        holds = loss.detach().isfinite() & (zero_if_finite == 0)
        for condition in conditions + assumptions.conditions():
            holds = holds & condition.to(holds.device)
        summary = torch.stack([holds.to(loss.dtype), loss.detach()])
        # An output keeps its layout, and vmap's would put the particles last in all the loops.
        reported = [tensor.contiguous() if tensor.dim() > 1 else tensor for tensor in reported]
        return summary, *(g.contiguous() for g in gradients), *reported

    graph = make_fx(traced, _REWRITES)(*inputs)
    for node in graph.graph.nodes:
        if _has_dynamic_shape(node):
            raise NotCompilable(f"the shape of a result of {node.target} depends on the data")
    return graph


def _bmm_with_shared_operand(left: Tensor, right: Tensor) -> Any:
    """vmap multiplies shared data by each particle's weights in turn. One product is faster."""
    if left.stride(0) == 0:
        product = right.mT.reshape(-1, right.shape[1]) @ left[0].T
        return product.view(len(right), right.shape[2], left.shape[1]).mT.contiguous()
    if right.stride(0) == 0:
        return (left.reshape(-1, left.shape[2]) @ right[0]).view(*left.shape[:2], right.shape[2])
    return NotImplemented


def _tall_mm(left: Tensor, right: Tensor) -> Any:
    """vmap's ``x @ w`` puts the particles last, and all that follows wants them first."""
    if len(left) > _TALL * right.shape[1] and right.stride(0) == 1 and right.stride(1) != 1:
        return (right.T @ left.T).T.contiguous()
    return NotImplemented


def _bernoulli(probs: Tensor, generator: Any = None) -> Tensor:
    """Spelled so that inductor keeps torch's sampler, and with it the eager step's draws."""
    return probs.new_empty(probs.shape).bernoulli_(probs, generator=generator)


_OWN_OPERATIONS = torch.library.Library("pyro_pac2m", "FRAGMENT")


def _left_to_torch(name: str, function: Callable[[Tensor], Tensor]) -> Any:
    """The elementwise function as an operation of our own, which inductor calls as it is.

    Inductor computes an elementwise function anew wherever it is read. That would be the counts'
    ``lgamma`` once for each particle, and a normal's quantiles one number at a time.
    """
    if not hasattr(torch.ops.pyro_pac2m, name):  # it has, if this module is loaded again
        _OWN_OPERATIONS.define(f"{name}(Tensor x) -> Tensor")
        _OWN_OPERATIONS.impl(name, function, "CompositeExplicitAutograd")
    return getattr(torch.ops.pyro_pac2m, name).default


#: Operations that are spelled otherwise in the graph. ``NotImplemented`` leaves one as it is.
_REWRITES: Any = {
    torch.ops.aten.lgamma.default: _left_to_torch("lgamma", torch.lgamma),
    torch.ops.aten.erfinv.default: _left_to_torch("erfinv", torch.erfinv),
    torch.ops.aten.bernoulli.default: _bernoulli,
    torch.ops.aten.bmm.default: _bmm_with_shared_operand,
    torch.ops.aten.mm.default: _tall_mm,
}


def _has_dynamic_shape(node: torch.fx.Node) -> bool:
    """Whether the shape of the node's result depends on values, as that of ``x[mask]`` does."""
    if node.target is torch.ops.aten.index.Tensor:
        indices: Any = node.args[1]
        return any(i is not None and i.meta["val"].dtype is torch.bool for i in indices)
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())
