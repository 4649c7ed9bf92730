"""Adam's fused kernel.

The public ``torch.optim.adam.adam`` sorts its tensors on each call. That adds 0.1 ms, and nearly
doubles a small model's compiled step. It takes over if the kernel is missing.
"""

from typing import Any

import torch

#: None if this version of torch lacks it.
fused_adam: Any = getattr(torch, "_fused_adam_", None)
