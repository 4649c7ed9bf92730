"""The private side of ``torch.func.vmap``, and torch's own spellings of what it cannot run.

The public function cannot draw random numbers for a chunk of particles, replay them, or return
Pyro's sites. Without these names the vmap engine steps aside.

Torch keeps the spellings of recurrent layers for its compiler, with no public route to them. If one
is missing, a model whose recurrent layer holds or reads a latent runs in the loop.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

_C: Any = getattr(torch._C, "_functorch", None)
_NEEDED = (
    *("is_batchedtensor", "get_unwrapped", "maybe_get_bdim", "_add_batch_dim", "current_level"),
    *("_vmap_increment_nesting", "_vmap_decrement_nesting"),
    *("get_dynamic_layer_stack_depth", "pop_dynamic_layer_stack", "push_dynamic_layer_stack"),
)
_thread = threading.local()

#: Whether a tensor that is seen under vmap differs between the particles.
is_batched: Callable[[Tensor], bool] = getattr(_C, "is_batchedtensor", lambda tensor: False)


def missing_name() -> str | None:
    """A name that this module needs and this torch lacks, if there is one."""
    paths = [f"_C._functorch.{name}" for name in _NEEDED]
    for path in [*paths, "_functorch.vmap.lazy_load_decompositions"]:
        try:
            attrgetter(path)(torch)
        except AttributeError:  # which is the answer
            return f"torch.{path}"
    return None


def is_active() -> bool:
    """Whether this thread is inside :func:`run`."""
    return getattr(_thread, "is_active", False)


def run(function: Callable[[Tensor], Any], index: Tensor) -> Any:
    """Call ``function`` once under vmap, with a batched scalar that holds each number of ``index``.

    It must not return batched tensors. A random operation inside it is an error, unless it goes
    through :func:`outside`.
    """
    torch._functorch.vmap.lazy_load_decompositions()
    was_active, depth = is_active(), _C.get_dynamic_layer_stack_depth()
    try:
        _thread.is_active = True
        _C._vmap_increment_nesting(len(index), "error")
        return function(batch(index))
    finally:
        _thread.is_active = was_active
        while _C.get_dynamic_layer_stack_depth() > depth:
            _C._vmap_decrement_nesting()


def outside(function: Callable[..., Any], *args: Any) -> Any:
    """Call ``function`` as if there were no vmap, so that its random operations run once."""
    layers = []
    try:
        while is_active() and _C.get_dynamic_layer_stack_depth():
            layers.append(_C.pop_dynamic_layer_stack())
        return function(*args)
    finally:
        while layers:
            _C.push_dynamic_layer_stack(layers.pop())


def unbatch(tensor: Tensor) -> Tensor:
    """The plain tensor behind one seen under vmap: particles first, size 1 if they share it."""
    if not is_batched(tensor):
        return tensor.unsqueeze(0)
    plain, dim = _C.get_unwrapped(tensor), _C.maybe_get_bdim(tensor)
    return plain if dim == 0 else plain.movedim(dim, 0)


def batch(tensor: Tensor) -> Tensor:
    """The tensor as vmap sees it, with its first dim hidden as that of the particles."""
    return _C._add_batch_dim(tensor, 0, _C.current_level())


def spread(tensor: Tensor, count: int) -> Tensor:
    """Make a shared tensor a batch of its copies, for all who hold it. Return the old tensor.

    ``torch.utils.swap_tensors`` would refuse a tensor that has a view, or is being traced.
    """
    other = batch(tensor.expand(count, *tensor.shape).clone())
    torch._C._swap_tensor_impl(tensor, other)
    return other


def over_stacks(module: nn.Module, stacks: list[Any], args: Any, kwargs: Any) -> Any:
    """The module's outputs for each slice of these parameters of its own, stacked.

    ``vmap`` over ``functional_call`` takes twice as long for a small network, and swaps the
    parameters under the eyes of other threads.
    """

    def call(part: Callable[[Tensor], Tensor]) -> Any:
        return _with_params(module, {id(stack): part(stack) for stack in stacks})(*args, **kwargs)

    def whole(output: Any) -> Any:
        if output is None:
            return None
        plain = unbatch(output)
        return plain.expand(count, *plain.shape[1:])

    count = len(stacks[0])
    with suppress(RuntimeError, AttributeError):  # the loop runs anything, or shows the real fault
        return run(lambda _: tree_map(whole, call(batch)), stacks[0])
    outputs = [call(itemgetter(index)) for index in range(count)]
    return tree_map(lambda *parts: None if parts[0] is None else torch.stack(parts), *outputs)


def _with_params(module: Any, params: dict[int, Tensor]) -> Any:
    """A shallow copy of the module, with ``params`` in place of the parameters with those ids."""
    twin = object.__new__(type(module))
    own = {key: params.get(id(param), param) for key, param in module._parameters.items()}
    parts = {key: m if m is None else _with_params(m, params) for key, m in module._modules.items()}
    vars(twin).update(vars(module), _parameters=own, _modules=parts)
    return twin


def decomposed(kind: str, *args: Any) -> Any:
    """A recurrent layer such as ``torch.gru(*args)``, in plain operations that vmap can run.

    :param kind: "gru", "lstm", "rnn_tanh" or "rnn_relu".
    """
    is_packed = isinstance(args[1], Tensor) and not args[1].is_floating_point()
    if kind == "lstm" and not is_packed:
        return _lstm(*args)
    overload = getattr(getattr(torch.ops.aten, kind), "data" if is_packed else "input")
    return import_module("torch._decomp").decomposition_table[overload](*args)


def _lstm(x: Tensor, state: Any, params: Any, has_biases: bool, *options: Any) -> Any:
    """Torch's own spelling would choose a fused kernel, which has no gradient under vmap."""
    parts = import_module("torch._decomp.decompositions")
    layers = parts.gather_params(params, has_biases, state[0].size(2) != state[1].size(2))
    starts = list(zip(*state, strict=True))
    output, ends = parts._rnn_helper(x, starts, layers, has_biases, *options, parts.one_layer_lstm)
    hidden, cells = map(torch.stack, zip(*ends, strict=True))
    return output, hidden.view_as(state[0]), cells.view_as(state[1])  # torch 2.6 adds a dim
