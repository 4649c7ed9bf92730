"""Torch's tracer and compiler back end. Only ``compile=True`` imports this.

The public ``torch.compile`` cannot trace Pyro's handlers. Given our graph it works, but its checks
add a fifth to a small step. Without these names, steps run eagerly, with a warning.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._inductor
from torch import Tensor
from torch._inductor import config
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import _disable_current_modes as untraced

__all__ = ["compile_graph", "make_fx", "untraced"]


def compile_graph(
    graph: GraphModule, inputs: list[Any], options: dict[str, Any]
) -> Callable[..., Sequence[Tensor]]:
    """Compile the graph to machine code for inputs of exactly the layout of ``inputs``.

    :param options: Settings of Inductor. Those that this version of torch lacks are dropped.
    """
    options = {name: value for name, value in options.items() if hasattr(config, name)}
    if not hasattr(torch._inductor, "standalone_compile"):  # as in torch 2.6
        return torch._inductor.compile(graph, inputs, options)
    return torch._inductor.standalone_compile(
        graph, inputs, dynamic_shapes="from_example_inputs", options={"config_patches": options}
    )
