"""All that touches the private side of ``torch.func.vmap``."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.vmap import lazy_load_decompositions, vmap_increment_nesting

is_batched = _functorch.is_batchedtensor


class outside_vmap:
    """Random operations inside this block run plainly, once."""

    def __enter__(self) -> None:
        self._layers = []
        while _functorch.peek_interpreter_stack() is not None:
            self._layers.append(_functorch.pop_dynamic_layer_stack())

    def __exit__(self, *exception: object) -> None:
        while self._layers:
            _functorch.push_dynamic_layer_stack(self._layers.pop())


def unbatch(tensor: Tensor) -> Tensor:
    """The plain tensor behind one seen under vmap: particles first, size 1 if they share it."""
    if not is_batched(tensor):
        return tensor.unsqueeze(0)
    plain, dim = _functorch.get_unwrapped(tensor), _functorch.maybe_get_bdim(tensor)
    return plain if dim == 0 else plain.movedim(dim, 0)


def batch(tensor: Tensor) -> Tensor:
    """The inverse of :func:`unbatch`."""
    return _functorch._add_batch_dim(tensor, 0, _functorch.current_level())


def run(function: Callable[[Tensor], None], index: Tensor) -> None:
    """Call ``function`` once for all of ``index``, and leave no batched tensor behind.

    A batched tensor that the model keeps (on ``self``, in a cache) would crash the next plain
    run. Each such tensor becomes the last particle's value, as a loop would have left it. With
    the collector paused, all of them are among its youngest objects.
    """
    collecting = gc.isenabled()
    gc.disable()
    counts = gc.get_count()[1:]
    _functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]
    try:
        lazy_load_decompositions()
        with vmap_increment_nesting(len(index), "error"):  # torch.func.vmap, less its pytrees
            function(batch(index))
    finally:
        _functorch._set_vmap_fallback_warning_enabled(True)  # type: ignore[attr-defined]
        candidates = gc.get_objects(0) if gc.get_count()[1:] == counts else gc.get_objects()
        for escaped in [x for x in candidates if type(x) is Tensor and is_batched(x)]:
            torch._C._swap_tensor_impl(escaped, unbatch(escaped)[-1])
        if collecting:
            gc.enable()
