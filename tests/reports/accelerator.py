"""A stand-in for an accelerator, on a machine without one.

Its tensors lie on torch's meta device, and their values in a twin on the CPU. Like CUDA it refuses
to mix its tensors with the CPU's, and like Apple's MPS it has no float64.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("meta")
aten = torch.ops.aten
#: These may read the CPU's tensors: copies, and indices.
CROSSING = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


@contextmanager
def accelerator(may_be_double=lambda: False):
    """Gives the device. ``may_be_double`` can excuse code that knows MPS by its name."""
    with _Operations(may_be_double), _Literals():
        yield DEVICE


class _Operations(TorchDispatchMode):
    def __init__(self, may_be_double):
        super().__init__()
        self.may_be_double = may_be_double
        self.values = torch.utils.weak.WeakIdKeyDictionary()  # by the device's storage

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        ours, target = [t for t in tensors if t.is_meta], kwargs.get("device")
        if not ours and target != DEVICE:
            return op(*args, **kwargs)
        if ours and op.overloadpacket not in CROSSING:
            read = [args[0]] if op.overloadpacket in INDEXING else tensors
            assert all(t.is_meta or not t.dim() for t in read), f"{op} mixes devices"
        is_leaving = target not in (None, DEVICE) or (op is aten.copy_.default and args[0].is_cpu)
        if target is not None:
            kwargs["device"] = torch.device("cpu")
        twins = {id(t): self._twin(t) for t in ours}
        args, kwargs = tree_map(lambda t: twins.get(id(t), t), (args, kwargs))
        result = op(*args, **kwargs)
        if is_leaving:
            is_widened = result.dtype is torch.float64 and ours[0].dtype is not torch.float64
            assert not is_widened, "MPS cannot convert to float64 as it copies"
            return result
        return tree_map(lambda t: self._on_device(t, ours, twins), result)

    def _twin(self, tensor):
        storage = self.values[tensor.untyped_storage()]
        return _view(storage, tensor)

    def _on_device(self, result, inputs, twins):
        if not isinstance(result, torch.Tensor):
            return result
        assert result.dtype is not torch.float64 or self.may_be_double(), (
            "the device has no float64"
        )
        for tensor in inputs:
            if result is twins[id(tensor)]:
                return tensor.as_strided_(result.shape, result.stride(), result.storage_offset())
        for tensor in inputs:
            if result.untyped_storage() is self.values[tensor.untyped_storage()]:
                return _view(tensor.untyped_storage(), result)
        storage = torch.UntypedStorage(result.untyped_storage().nbytes(), device=DEVICE)
        self.values[storage] = result.untyped_storage()
        return _view(storage, result)


def _view(storage, like):
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


class _Literals(TorchFunctionMode):
    """Torch drops Python's numbers on their way to the meta device, before any operation runs."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.new_tensor and args[0].is_meta:
            func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": DEVICE}
        is_literal = func in (torch.tensor, torch.as_tensor) and not torch.is_tensor(args[0])
        if is_literal and torch.device(kwargs.get("device") or "cpu") == DEVICE:
            return func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if func is torch.Tensor.__setitem__ and args[0].is_meta and not torch.is_tensor(args[2]):
            args = (*args[:2], torch.tensor(args[2], dtype=args[0].dtype, device="cpu").to(DEVICE))
        return func(*args, **kwargs)
