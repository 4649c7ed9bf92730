"""A stand-in for an accelerator without float64, such as Apple's MPS.

Its tensors lie on torch's meta device, so all code sees that they are not on the CPU. Their values
are kept aside on the CPU, where a dispatch mode does the arithmetic. The mode refuses what torch
documents that such a device refuses: float64, operands on two devices, and the CPU's generators.
NumPy refuses meta tensors by itself.
"""

import sys
import weakref
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from pyro_pac2m._runtime.dispatch import DispatchMode, traits_of, with_generator
from pyro_pac2m._runtime.random_state import PrivateStream
from pyro_pac2m._runtime.tensors import map_tensors, tensors_in

DEVICE, CPU = torch.device("meta"), torch.device("cpu")
#: By the storage of a tensor on the device, the storage that holds its values.
_VALUES = weakref.WeakKeyDictionary()
#: These take their indices from the CPU for a tensor on any device.
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


@contextmanager
def stand_in_device():
    """Inside this, ``tensor.to(DEVICE)`` keeps its values."""
    with torch.device(CPU):  # torch lists its factories on first use, and must not see ours
        torch.empty(0)
    with ExitStack() as contexts:
        for name in ("tensor", "as_tensor"):
            contexts.enter_context(mock.patch.object(torch, name, _by_way_of_cpu(name)))
        contexts.enter_context(mock.patch.object(torch.Tensor, "new_tensor", _new_tensor))
        contexts.enter_context(mock.patch.object(torch.Tensor, "data_ptr", _data_ptr))
        for module in [m for name, m in sys.modules.items() if name.startswith("pyro_pac2m.")]:
            if vars(module).get("without_dispatch_modes") is torch._C._DisableTorchDispatch:
                patch = mock.patch.object(module, "without_dispatch_modes", _with_arithmetic_alone)
                contexts.enter_context(patch)
        contexts.enter_context(_Arithmetic())
        yield DEVICE


class _Arithmetic(DispatchMode):
    def perform(self, op, args, kwargs):
        tensors = list(tensors_in((args, kwargs)))
        target = kwargs.get("device")
        reads_device = any(tensor.is_meta for tensor in tensors)
        if not (reads_device or target == DEVICE):
            return op(*args, **kwargs)
        traits = traits_of(op)
        if not traits.allocates and not traits.writes:  # a view shares its storage, and so values
            return op(*args, **kwargs)
        _check_operands(traits.name, args, kwargs, tensors)

        cpu_args, cpu_kwargs = map_tensors(_on_cpu, (args, kwargs), torch.Tensor | torch.device)
        if traits.is_random and (stream := PrivateStream.innermost()) and with_generator(op):
            op, cpu_kwargs["generator"] = with_generator(op), stream.generator(CPU)
        result = op(*cpu_args, **cpu_kwargs)
        if not traits.writes:
            return result if target == CPU else map_tensors(_on_device, result)
        originals = dict(zip(tensors_in((cpu_args, cpu_kwargs)), tensors, strict=True))
        return map_tensors(lambda t: originals[t] if t in originals else _on_device(t), result)


def _check_operands(name, args, kwargs, tensors):
    if kwargs.get("dtype") is torch.float64:  # also on the way to the CPU, in a single step
        raise TypeError(f"{name}: this device has no float64")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{name}: the generator is on the CPU, and the tensor is not")
    if name in _INDEXING and args[0].is_meta:
        tensors = [args[0], *args[2:3]]
    is_in_place_on_cpu = name.endswith("_") and torch.is_tensor(args[0]) and args[0].is_cpu
    is_on_cpu = is_in_place_on_cpu or any(tensor.is_cpu and tensor.dim() for tensor in tensors)
    if name != "copy_" and is_on_cpu and any(tensor.is_meta for tensor in tensors):
        raise RuntimeError(f"{name}: expected all tensors to be on the same device")


def _on_cpu(item):
    if isinstance(item, torch.device):
        return CPU
    if not item.is_meta:
        return item
    if not item.numel():
        return torch.empty(item.shape, dtype=item.dtype, device=CPU)
    storage = _VALUES[item.untyped_storage()]
    empty = torch.empty(0, dtype=item.dtype, device=CPU)
    return empty.set_(storage, item.storage_offset(), item.shape, item.stride())


def _on_device(values):
    if values.dtype in (torch.float64, torch.complex128):
        raise TypeError("this device has no float64")
    size = values.untyped_storage().nbytes() // values.element_size()
    memory = torch.empty(size, dtype=values.dtype, device=DEVICE)
    _VALUES[memory.untyped_storage()] = values.untyped_storage()
    return memory.as_strided(values.shape, values.stride(), values.storage_offset())


def _by_way_of_cpu(name):
    """Torch would drop the numbers before any mode has seen them."""
    make = getattr(torch, name)

    def made(data, dtype=None, device=None, **options):
        if torch.is_tensor(data) or torch.device(device or torch.empty(0).device) != DEVICE:
            return make(data, dtype=dtype, device=device, **options)
        requires_grad = options.pop("requires_grad", False)
        tensor = make(data, dtype=dtype, device=CPU).to(DEVICE)
        return tensor.requires_grad_() if requires_grad else tensor

    return made


def _new_tensor(self, data, dtype=None, device=None):
    return torch.tensor(data, dtype=dtype or self.dtype, device=device or self.device)


def _data_ptr(tensor):
    if not tensor.is_meta:
        return torch._C.TensorBase.data_ptr(tensor)
    return tensor.untyped_storage()._cdata + tensor.storage_offset() * tensor.element_size()


@contextmanager
def _with_arithmetic_alone():
    """A real device goes on computing where all modes are off. Ours is the outermost."""
    num_others = torch._C._len_torch_dispatch_stack() - 1
    others = [torch._C._pop_torch_dispatch_stack(None) for _ in range(num_others)]
    try:
        yield
    finally:
        for mode in reversed(others):
            torch._C._push_on_torch_dispatch_stack(mode)
