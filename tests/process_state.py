"""All that an interrupted step could leave changed in the process."""

import gc
import re
import warnings

import torch
from pyro.poutine.runtime import _DIM_ALLOCATOR, _PYRO_STACK
from torch.distributions import Distribution, dirichlet


def has_saved_tensor_hooks():
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("some are on"):
            return False
    except RuntimeError:
        return True


def process_state():
    return {
        "collector": gc.isenabled(),
        "validation": Distribution._validate_args,
        "gradients": torch.is_grad_enabled(),
        "vmap levels": torch._C._functorch.get_dynamic_layer_stack_depth(),
        "function modes": torch._C._len_torch_function_stack(),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "saved tensor hooks": has_saved_tensor_hooks(),
        "handlers": len(_PYRO_STACK),
        "plate dims": len(_DIM_ALLOCATOR._stack),
        "Dirichlet": (dirichlet._Dirichlet, "apply" in vars(dirichlet._Dirichlet)),
        "ignored warnings": sum(
            not isinstance(f[1], re.Pattern | str | None) for f in warnings.filters
        ),
    }
