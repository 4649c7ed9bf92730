"""Double precision on devices that may lack it, as Apple's MPS does.

Sums and small tables are kept on the CPU, as ``tensor.cpu().double()``. The order of the two calls
matters, since such a device also refuses to convert on the way. This module is for large tensors,
which should stay on their device if they can.
"""

import torch
from torch import Tensor


def has_float64(device: torch.device) -> bool:
    """Whether tensors on this device can have double precision."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:  # how torch says that the device has no such type
        return False
    return True


def moved_to(device: torch.device, tensor: Tensor) -> Tensor:
    """The tensor on the device, and in single precision if that has no more."""
    is_too_wide = tensor.dtype is torch.float64 and not has_float64(device)
    return (tensor.float() if is_too_wide else tensor).to(device)
