"""Turns a captured graph into machine code."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pyro_pac2m._runtime.tracing import compile_graph

#: Torch's own generator gives the compiled step the very draws of the eager one. The signature and
#: ``Kernel.fits`` have checked the inputs' layout already.
_OPTIONS: dict[str, Any] = {
    "fallback_random": True,
    "size_asserts": False,
    "alignment_asserts": False,
}
#: The most kernels that the process keeps for use by other graphs. The last used comes last.
_MAX_BUILT = 64
_built: dict[Any, Callable[..., Sequence[Tensor]]] = {}
_form = attrgetter("dtype", "device", "shape")


class Kernel:
    """A graph as machine code. Call it with the graph's inputs, but for the parameters.

    :param params: The graph's first inputs, which are the same tensors on every call.
    :param examples: Its other inputs. Those of each call must have the very same layout.
    """

    def __init__(
        self, graph: GraphModule, params: list[Tensor], examples: list[Tensor], is_cuda: bool
    ) -> None:
        self._params, self._constants = params, _lift_constants(graph)
        self._held = params + self._constants
        self._layout = self._current_layout()
        with torch.no_grad():
            inputs = [tensor.detach() for tensor in (*params, *examples, *self._constants)]
            self._run = _build_for_cuda(graph) if is_cuda else _build(graph, inputs)

    def __call__(self, arguments: list[Tensor]) -> Sequence[Tensor]:
        with torch.no_grad():
            return self._run(*self._params, *arguments, *self._constants)

    def fits(self) -> bool:
        """Whether the held tensors still have their layout. ``module.double()`` changes it."""
        return self._current_layout() == self._layout

    def _current_layout(self) -> list[Any]:
        return [*map(_form, self._held), *map(Tensor.stride, self._held)]


def _lift_constants(module: GraphModule) -> list[Tensor]:
    """Make inputs of the tensors that the graph holds, or the compiler would bake them in."""
    graph, constants = module.graph, dict[Tensor, Node]()
    last = graph.find_nodes(op="placeholder")[-1]
    for node in graph.find_nodes(op="get_attr"):
        tensor = attrgetter(node.target)(module)
        if isinstance(tensor, Tensor) and not _is_literal(node, tensor):
            if tensor not in constants:
                with graph.inserting_after(last):
                    last = constants[tensor] = graph.placeholder(f"held_{len(constants)}")
            node.replace_all_uses_with(constants[tensor])
            graph.erase_node(node)
    module.recompile()
    return list(constants)


def _is_literal(node: Node, tensor: Tensor) -> bool:
    """Whether it is a Python number, as in ``Normal(0.0, 1.0)``, which may be baked in."""
    is_fresh = all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
    return is_fresh and tensor.dim() == 0


def _build(graph: GraphModule, inputs: list[Tensor]) -> Callable[..., Sequence[Tensor]]:
    """The graph's machine code. Other seeds, folds and weights share it."""
    literals = [attrgetter(node.target)(graph) for node in graph.graph.find_nodes(op="get_attr")]
    memory = [tensor.untyped_storage().data_ptr() for tensor in inputs]
    sharing = map(memory.index, memory)  # which inputs are views of one another
    layouts = [(_form(t), t.stride(), first) for t, first in zip(inputs, sharing, strict=True)]
    values = [(t.dtype, t.item()) if isinstance(t, Tensor) else t for t in literals]
    settings = torch.get_num_threads(), torch.get_default_dtype(), torch.is_autocast_enabled("cpu")
    key = (compile_graph, graph.code, *layouts, *values, *settings)
    _built[key] = _built.pop(key) if key in _built else compile_graph(graph, inputs, _OPTIONS)
    if len(_built) > _MAX_BUILT:
        del _built[next(iter(_built))]
    return _built[key]


def _build_for_cuda(graph: GraphModule) -> Callable[..., Sequence[Tensor]]:
    """The graph as a CUDA graph, which spares the launch of each of its kernels."""
    options = {**_OPTIONS, "triton.cudagraphs": True}
    compiled = torch.compile(graph.forward, fullgraph=True, dynamic=False, options=options)

    def run(*inputs: Tensor) -> list[Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        # A CUDA graph writes to the same memory on each run.
        return [output.clone() for output in compiled(*inputs)]

    return run
