"""Turns the captured graph of a step into machine code, with torch's compiler, Inductor.

Compiling takes seconds. So the process keeps the code that it has built, and a later graph with the
same operations and the same layout of inputs uses it again. The folds and seeds of a comparison
are such graphs. For that, no tensor of the user's may be part of the code: all are its inputs.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pyro_pac2m._runtime.random_state import PrivateStream
from pyro_pac2m._runtime.tracing import compile_graph
from pyro_pac2m.engines.precision import rounds_float32

#: A compiled graph. It takes all the graph's inputs, and returns its outputs.
MachineCode = Callable[..., Sequence[Tensor]]

_INDUCTOR_OPTIONS: dict[str, Any] = {
    # Torch's own generator gives the compiled step the very draws of the eager one.
    "fallback_random": True,
    # The code need not check its inputs' layout. ``Compiler`` has compared that of the arguments,
    # and ``Kernel.fits`` that of the other inputs.
    "size_asserts": False,
    "alignment_asserts": False,
}
#: The most pieces of code that the process keeps. That is enough for eight losses with all the
#: graphs that each may have, and bounds the memory of a process that compiles many models.
_MAX_BUILT = 64
#: The code that has been built, by ``_key_of``. The one that was asked for last comes last.
_built: dict[Hashable, MachineCode] = {}
_dtype_device_and_shape = attrgetter("dtype", "device", "shape")


class Kernel:
    """The machine code of one graph, with those of its inputs that are the same on every step.

    :param graph: The step as ``capture`` has traced it. This changes it in place.
    :param params: The graph's first inputs, which are the same tensors on every call.
    :param examples: Its other inputs. Those of each call must have the very same layout, which
        means their dtype, device, shape and strides.
    """

    def __init__(self, graph: GraphModule, params: list[Tensor], examples: list[Tensor]) -> None:
        self._params = params
        self._constants = _turn_constants_into_inputs(graph)
        self._draws, noise = _turn_draws_into_inputs(graph)
        self._held = params + self._constants
        self._layout = self._current_layout()
        with torch.no_grad():
            inputs = [tensor.detach() for tensor in (*params, *examples, *self._constants, *noise)]
            self._run = _build_or_reuse(graph, inputs)

    def __call__(self, arguments: list[Tensor]) -> Sequence[Tensor]:
        """The graph's outputs, with ``arguments`` in the place of the ``examples``."""
        with torch.no_grad():  # the gradients are among the outputs
            noise = [draw() for draw in self._draws]
            return self._run(*self._params, *arguments, *self._constants, *noise)

    def fits(self) -> bool:
        """Whether the parameters and constants still have the layout that the code was built for.

        ``module.double()``, for one, changes it in place. The kernel must not be called then.
        """
        return self._current_layout() == self._layout

    def _current_layout(self) -> list[Any]:
        # This runs on every step, and map is the quickest way through the tensors.
        return [*map(_dtype_device_and_shape, self._held), *map(Tensor.stride, self._held)]


def _turn_constants_into_inputs(module: GraphModule) -> list[Tensor]:
    """Add an input for each tensor that the graph holds, and return those tensors in that order.

    A constant is a tensor that the model has read from a closure, a global or an attribute. Left in
    the graph, its present values would become part of the code.
    """
    graph = module.graph
    input_for: dict[Tensor, Node] = {}
    # In torch.fx, a placeholder is an input, and get_attr reads what the module holds.
    last_input = graph.find_nodes(op="placeholder")[-1]
    for node in graph.find_nodes(op="get_attr"):
        held = _held_at(node, module)
        if not isinstance(held, Tensor) or _is_literal(node, held):
            continue
        if held not in input_for:
            with graph.inserting_after(last_input):
                last_input = graph.placeholder(f"held_{len(input_for)}")
            input_for[held] = last_input
        node.replace_all_uses_with(input_for[held])
        graph.erase_node(node)
    module.recompile()
    return list(input_for)


def _turn_draws_into_inputs(module: GraphModule) -> tuple[list[Callable[[], Tensor]], list[Tensor]]:
    """Add an input for each of the leading random operations that read no tensor, such as randn.

    Returns the functions that draw those inputs, in the eager step's order, and an example of each.
    Before torch 2.13, Inductor may swap two such operations, and the step then gets other draws.
    """
    graph = module.graph
    last_input = graph.find_nodes(op="placeholder")[-1]
    draws: list[Callable[[], Tensor]] = []
    for node in list(graph.nodes):
        if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
            continue
        if node.all_input_nodes:  # it must stay in the graph, and all later ones must follow it
            break
        draws.append(partial(node.target, *node.args, **node.kwargs))
        with graph.inserting_after(last_input):
            last_input = graph.placeholder(f"noise_{len(draws)}")
        node.replace_all_uses_with(last_input)
        graph.erase_node(node)
    module.recompile()
    with PrivateStream():  # the examples must not use up the step's own draws
        examples = [draw() for draw in draws]
    return draws, examples


def _held_at(node: Node, module: GraphModule) -> Any:
    """What a ``get_attr`` node reads: a tensor, or another object such as a random generator."""
    return attrgetter(str(node.target))(module)


def _is_literal(node: Node, tensor: Tensor) -> bool:
    """Whether the tensor stands for a Python number, as in ``Normal(0.0, 1.0)``.

    The tracer marks a tensor that the step itself has made from Python's values, by copying it with
    ``lift_fresh_copy``. Nothing can change such a number later, so it may be part of the code.
    """
    copy_of_new_tensor = torch.ops.aten.lift_fresh_copy.default
    is_made_by_step = all(user.target is copy_of_new_tensor for user in node.users)
    return is_made_by_step and tensor.dim() == 0


def _build_or_reuse(graph: GraphModule, inputs: list[Tensor]) -> MachineCode:
    """The graph's machine code, which is compiled only if the process does not have it yet."""
    key = _key_of(graph, inputs)
    code = _built.pop(key) if key in _built else compile_graph(graph, inputs, _INDUCTOR_OPTIONS)
    _built[key] = code
    if len(_built) > _MAX_BUILT:
        longest_unused = next(iter(_built))
        del _built[longest_unused]
    return code


def _key_of(graph: GraphModule, inputs: list[Tensor]) -> Hashable:
    """All that the machine code depends on. Graphs with equal keys can share it."""
    layouts = tuple((_dtype_device_and_shape(tensor), tensor.stride()) for tensor in inputs)
    # For each input, the first input that lies in the same memory, as views of one tensor do.
    addresses = [tensor.untyped_storage().data_ptr() for tensor in inputs]
    shared_memory = tuple(addresses.index(address) for address in addresses)
    still_held = [_held_at(node, graph) for node in graph.graph.find_nodes(op="get_attr")]
    literals = tuple(
        (held.dtype, held.item()) if isinstance(held, Tensor) else held for held in still_held
    )
    settings = (
        torch.get_num_threads(),
        torch.get_default_dtype(),
        *map(torch.is_autocast_enabled, ("cpu", "cuda")),
        rounds_float32("cuda", "matmul"),
        # Without it, Inductor lets threads add into one tensor in any order.
        torch.are_deterministic_algorithms_enabled(),
    )
    # Tests put stand-ins in the place of compile_graph, whose results must not serve other tests.
    return compile_graph, graph.code, layouts, shared_memory, literals, settings
