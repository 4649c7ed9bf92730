"""Gradients for our own checks and graphs, which the user's hooks must not see.

A tensor's hooks have no public list. Without it they would fire on each of our checks.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


def leaves_of(outputs: Iterable[Tensor]) -> list[Tensor]:
    """The tensors in which a backward pass from ``outputs`` would accumulate."""
    pending = [output.grad_fn for output in outputs]
    seen, leaves = set(), []
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.append(node.variable)
    return leaves


def is_in_backward() -> bool:
    """Whether autograd is calling, as it does to recompute a checkpoint."""
    return torch._C._current_graph_task_id() != -1


def is_in_function() -> bool:
    """Whether this is the forward pass of an autograd function, such as a reentrant checkpoint."""
    is_off = not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled())
    return is_off and not torch.is_inference_mode_enabled()


def has_hooks(tensor: Tensor) -> bool:
    """Whether the user has registered a gradient hook on the tensor."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def quiet_gradients(output: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The gradient of ``output`` in each of the ``inputs``, which is zero where it is unused.

    The inputs' hooks do not fire, and the graph is kept.
    """
    with without_hooks(inputs):
        return torch.autograd.grad(output, inputs, retain_graph=True, materialize_grads=True)


@contextmanager
def without_hooks(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Inside this, the tensors' gradient hooks do not fire."""
    # Autograd holds these very dicts, so they are emptied in place.
    paused = [(t._backward_hooks, dict(t._backward_hooks)) for t in tensors if t._backward_hooks]
    try:
        for hooks, _ in paused:
            hooks.clear()
        yield
    finally:
        for hooks, saved in paused:
            hooks.update(saved)
