"""How far two results may differ by rounding.

That depends on whether torch keeps only about three digits, as in half precision or TF32.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_pac2m._runtime.dispatch import DispatchMode, traits_of
from pyro_pac2m._runtime.tensors import tensors_in

#: The relative errors to allow a result: about half of its type's digits.
_ROUNDING_OF_DOUBLE, _ROUNDING_OF_SINGLE = 1e-8, 1e-4
#: The same where torch keeps only about three digits.
COARSE_ROUNDING = 1e-2
#: A tensor that is all but zero counts as this large, since larger terms may have cancelled in it.
_LEAST_MAGNITUDE = 1e-2
#: The operations that torch may round, by the name of their setting.
_KINDS = {
    **dict.fromkeys(["mm", "bmm", "addmm", "addbmm", "baddbmm", "mv", "addmv"], "matmul"),
    **dict.fromkeys(["convolution", "_convolution", "cudnn_convolution"], "conv"),
    **dict.fromkeys(["_cudnn_rnn", "mkldnn_rnn_layer"], "rnn"),
}


def rounds_float32(device: str, kind: str) -> bool:
    """Whether torch is set to round a float32 "matmul", "conv" or "rnn" on this type of device."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):  # before torch 2.9
        if kind == "matmul":
            return torch.get_float32_matmul_precision() != "highest"
        return device == "cuda" and backends.cudnn.allow_tf32
    on_cuda = backends.cuda if kind == "matmul" else backends.cudnn
    setting = getattr(on_cuda if device == "cuda" else backends.mkldnn, kind)
    return setting.fp32_precision in ("tf32", "bf16")


def is_autocast_on(device: str) -> bool:
    """Whether autocast is on for this type of device. Some types, such as "meta", have none."""
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def is_coarse(tensor: Tensor) -> bool:
    """Whether the tensor may have been rounded coarsely, by its type and torch's settings."""
    device = tensor.device.type
    if tensor.element_size() < torch.float32.itemsize:
        return True
    if is_autocast_on(device):
        return True
    kinds = set(_KINDS.values())
    return tensor.dtype is torch.float32 and any(rounds_float32(device, kind) for kind in kinds)


def close(first: Tensor, second: Tensor, coarse: bool | None = None) -> bool:
    """Whether they are equal up to rounding. ``coarse`` says how they were computed, if known."""
    return within(first, second, tolerance_for(second, coarse))


def tolerance_for(tensor: Tensor, coarse: bool | None = None) -> float:
    """The relative error to allow a result. ``coarse`` says how it was computed, if known."""
    coarse = is_coarse(tensor) if coarse is None else coarse
    return COARSE_ROUNDING if coarse else rounding_of(tensor)


def rounding_of(tensor: Tensor) -> float:
    """The relative error to allow a result of this type: about half of its digits."""
    return _ROUNDING_OF_DOUBLE if tensor.dtype is torch.float64 else _ROUNDING_OF_SINGLE


def within(first: Tensor, second: Tensor, tolerance: float, noise: float = 0.0) -> bool:
    """Whether each entry agrees within ``noise`` and the relative ``tolerance``.

    The tolerance is relative to the entry, and also to the largest finite one.
    """
    first, second = torch.broadcast_tensors(first.to(second), second)
    floor = tolerance * (_LEAST_MAGNITUDE + largest_finite(second)) + noise
    return torch.allclose(first, second, rtol=tolerance, atol=floor, equal_nan=True)


def largest_finite(tensor: Tensor) -> float:
    """The largest absolute value among the finite entries, or 0."""
    return float(tensor.detach().nan_to_num(0.0, 0.0, 0.0).abs().max()) if tensor.numel() else 0.0


class Precision(DispatchMode):
    """Sees whether any operation of a run is coarse.

    The settings alone cannot tell. CUDA rounds convolutions by default, which most models lack,
    and a model may turn autocast on for a few lines.
    """

    is_coarse = False

    def perform(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, kind = op(*args, **kwargs), _KINDS.get(traits_of(op).name)
        for tensor in tensors_in(result):
            if tensor.is_floating_point() and tensor.element_size() < torch.float32.itemsize:
                self.is_coarse = True
            elif kind and tensor.dtype is torch.float32:
                self.is_coarse |= rounds_float32(tensor.device.type, kind)
        return result


class WithoutAutocast(TorchFunctionMode):
    """Undoes autocast for each operation, also where the model turns it on by itself."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with ExitStack() as contexts:
            for device in {tensor.device.type for tensor in tensors_in(args)}:
                if is_autocast_on(device):
                    contexts.enter_context(torch.autocast(device, enabled=False))
            return func(*args, **(kwargs or {}))
