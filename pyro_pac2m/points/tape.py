"""Which elements of a result read which elements of a tensor.

One plain run is recorded. Marks on a tensor's elements are then passed through the recorded
operations. The answer does not depend on the values, so a coefficient that is zero for now, or a
mask that hides every row, cannot conceal a path. The model never sees an altered value.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_pac2m._runtime.dispatch import DispatchMode, traits_of, without_dispatch_modes
from pyro_pac2m._runtime.tensors import map_tensors, tensors_in

#: What :meth:`Tape.owners` gives for an element that reads no slice, or several.
NONE, MANY = -1, -2
#: The tag of tensors that the run did not compute from scratch, such as the data.
_GIVEN = object()
#: The operations that pick from a table by index.
_PICKS = {"index", "index_select", "gather", "embedding"}
#: Reductions whose results cannot carry a NaN.
_REDUCES_TO_INTEGERS = {"any", "all", "argmax", "argmin"}


class _Entry(NamedTuple):
    """One recorded operation."""

    op: Any
    arguments: dict[str, Any]
    outputs: list[Tensor]
    #: Whether the operation picks by integers that come from the data, as ``effect[group]`` does.
    picks_by_label: bool


class Tape(DispatchMode):
    """Records the operations that read the tensors that it is told to :meth:`follow`."""

    def __init__(self) -> None:
        super().__init__()
        #: By a piece of memory: the keys of the followed tensors that it was computed from.
        self._tags: dict[Any, frozenset[Any]] = {}
        self._entries: dict[Hashable, list[_Entry]] = defaultdict(list)
        #: The followed tensors, by their keys.
        self.sources: dict[Hashable, Tensor] = {}
        #: How many random operations have run.
        self.num_draws = 0
        #: The keys for which an answer of :meth:`reach` could have differed under other labels.
        self.steered_by_labels: set[Hashable] = set()

    def follow(self, key: Hashable, tensor: Tensor) -> None:
        """From here on, record what reads ``tensor``. The other methods know it by ``key``."""
        self.sources[key], self._entries[key] = tensor, []
        self._tags[_memory(tensor)] = self._tags_of(tensor) | {key}

    def picks_by_label(self, key: Hashable) -> bool:
        """Whether indices from the data decide which results read the followed tensor."""
        return any(entry.picks_by_label for entry in self._entries[key])

    def reach(
        self,
        key: Hashable,
        marked: Tensor,
        targets: Sequence[Tensor],
        is_lenient: bool = False,
    ) -> list[Tensor]:
        """Which elements of each target read a ``marked`` element of the followed tensor.

        :param is_lenient: If True, batch norm counts as keeping elements apart, and an operation
            that cannot be followed as reading nothing, rather than everything.
        """
        marks = _Marks()
        with torch.no_grad(), without_dispatch_modes():
            marks.add(self.sources[key], marked)
            for entry in _leading_to(targets, self._entries[key]):
                if entry.picks_by_label and not _all_picks_are_alike(entry, marks):
                    self.steered_by_labels.add(key)
                found = _pass_on(entry, marks)
                if is_lenient and "batch_norm" in traits_of(entry.op).name:
                    found = [marks.of(entry.arguments["input"])]
                if not found:  # the operation cannot be followed
                    found = [_flag(not is_lenient)] * len(entry.outputs)
                for output, flags in zip(entry.outputs, found, strict=False):
                    marks.add(output, flags)
            return [marks.of(target) for target in targets]

    def owners(
        self, key: Hashable, dim: int, targets: Sequence[Tensor], is_lenient: bool = False
    ) -> list[Tensor]:
        """For each element of each target, the one slice of the followed tensor that it reads.

        The result holds the slice's index along ``dim``, or ``NONE``, or ``MANY``.

        :param is_lenient: As for :meth:`reach`.
        """
        source = self.sources[key]
        trailing = source.dim() - 1 - dim % source.dim()
        index = torch.arange(source.shape[dim], device="cpu").reshape(-1, *[1] * trailing)
        owners = [torch.zeros(target.shape, dtype=torch.long, device="cpu") for target in targets]
        # Two slices differ in some bit, so whatever reads both is reached from both of its halves.
        num_bits = max(1, (len(index) - 1).bit_length())
        for bit in (2**power for power in range(num_bits)):
            from_low = self.reach(key, (index & bit) == 0, targets, is_lenient)
            from_high = self.reach(key, (index & bit) != 0, targets, is_lenient)
            for owner, low, high in zip(owners, from_low, from_high, strict=True):
                owner += bit * (high & (owner >= 0))
                owner.masked_fill_(low & high, MANY).masked_fill_(~(low | high), NONE)
        return owners

    def perform(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the operation, and record it under each followed tensor that it reads."""
        result, traits = op(*args, **kwargs), traits_of(op)
        if traits.is_random and "attention" not in traits.name:  # tagged even without dropout
            self.num_draws += 1
        if not (traits.allocates or traits.writes):
            return result
        lends_only_shape = traits.name.endswith("_like") or traits.name.startswith("new_")
        inputs = [] if lends_only_shape else list(tensors_in([args, kwargs]))
        outputs = list(tensors_in(result))
        tags = frozenset().union(*map(self._tags_of, inputs))
        self._tags.update({_memory(output): tags for output in outputs})
        if outputs and tags - {_GIVEN}:
            arguments = traits.named(args, kwargs)
            is_label = [_GIVEN in self._tags_of(i) and not _is_mask(i) for i in _indices(arguments)]
            # Aliases, since a tensor's shape may be changed in place later.
            arguments, outputs = map_tensors(Tensor.detach, (arguments, outputs))
            entry = _Entry(op, arguments, outputs, any(is_label))
            for key in tags - {_GIVEN}:
                self._entries[key].append(entry)
        return result

    def _tags_of(self, tensor: Tensor) -> frozenset[Any]:
        return self._tags.get(_memory(tensor), frozenset([_GIVEN]))


class _Marks:
    """One flag for each element of memory, so that views and writes in place need no rule."""

    def __init__(self) -> None:
        self._flags: dict[Any, Tensor] = {}

    def of(self, tensor: Tensor) -> Tensor:
        """The flags of the tensor's elements, in its shape, on the CPU."""
        flags = self._flags.get(_memory(tensor))
        if flags is None or tensor.layout is not torch.strided:
            return _flag(flags is not None).expand(tensor.shape)
        return flags.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def add(self, tensor: Tensor, marked: Tensor) -> None:
        """Set the flags of the tensor's elements wherever ``marked`` is true."""
        if not marked.any():
            return
        is_dense = tensor.layout is torch.strided
        size = tensor.untyped_storage().nbytes() // tensor.element_size() if is_dense else 0
        self._flags.setdefault(_memory(tensor), torch.zeros(size, dtype=torch.bool, device="cpu"))
        if is_dense and tensor.is_contiguous():
            self.of(tensor).logical_or_(marked.cpu())
        elif is_dense:
            flags = self.of(tensor)[None]  # by index, since elements may share their memory
            flags[marked.cpu().expand(flags.shape).nonzero(as_tuple=True)] = True


def _leading_to(targets: Sequence[Tensor], entries: list[_Entry]) -> list[_Entry]:
    """The entries that some target reads, which leaves out the validation of arguments."""
    needed, kept = set(map(_memory, targets)), []
    for entry in reversed(entries):
        if not needed.isdisjoint(map(_memory, entry.outputs)):
            needed.update(map(_memory, tensors_in(entry.arguments)))
            kept.append(entry)
    return kept[::-1]


def _all_picks_are_alike(entry: _Entry, marks: _Marks) -> bool:
    """Whether any label would pick the same marks, as a class does among its own row's logits."""
    name, (table, *_) = traits_of(entry.op).name, entry.arguments.values()
    if name not in ("gather", "nll_loss_forward"):
        return False
    flags, dim = marks.of(table), entry.arguments.get("dim", -1)
    return torch.equal(flags.any(dim), flags.all(dim))


def _pass_on(entry: _Entry, marks: _Marks) -> list[Tensor] | None:
    """The marks of the operation's outputs, or None if they cannot be told."""
    op, arguments, outputs, _ = entry
    name, inputs = traits_of(op).name, list(tensors_in(arguments))
    if not any(marks.of(tensor).any() for tensor in inputs):
        return [_flag(False)] * len(outputs)
    is_draw = traits_of(op).is_random and not any(n in name for n in ("attention", "rnn"))
    if is_draw and inputs[0].shape != outputs[0].shape:  # a draw from each row's probabilities
        return [marks.of(inputs[0]).any(-1, keepdim=True)] if name == "multinomial" else None
    if traits_of(op).is_pointwise or is_draw or name in ("copy_", "_to_copy", "masked_fill_"):
        return [reduce(torch.logical_or, map(marks.of, inputs))] * len(outputs)
    try:
        if name in _REDUCES_TO_INTEGERS:
            dim, keeps = arguments.get("dim"), arguments.get("keepdim", False)
            return [marks.of(inputs[0]).sum(dim, keepdim=keeps) > 0]
        found = _by_nan(op, arguments, marks)
        if any(marks.of(i).any() and not _is_mask(i) for i in _indices(arguments)):
            return [found[0].cpu() | _by_index(op, arguments, marks)]
        return found
    except (RuntimeError, IndexError, ValueError):
        # The operation refuses NaN or floats, or has no rule. The caller then assumes the worst.
        return None


def _by_nan(op: Any, arguments: dict[str, Any], marks: _Marks) -> list[Tensor]:
    """The outputs' marks, found by running the operation with NaN in the marked elements.

    Arithmetic passes NaN on, even through a zero.
    """
    indices = {id(index) for index in _indices(arguments)}

    def poisoned(tensor: Tensor) -> Tensor:
        if id(tensor) in indices or tensor.layout is not torch.strided:
            return tensor
        numbers = tensor.nan_to_num(0, 1, -1) if tensor.is_floating_point() else tensor.float()
        return numbers.masked_fill(marks.of(tensor).to(tensor.device), torch.nan)

    (_, first), *rest = map_tensors(poisoned, arguments).items()
    others = {name: value for name, value in rest if name != "dtype"}  # an integer would drop NaN
    results = list(tensors_in(op(first, **others)))
    found = results[0].isnan()
    # The integers beside a result, as in max and sort, read what it reads.
    return [r.isnan() if r.is_floating_point() else _like(found, r) for r in results]


def _by_index(op: Any, arguments: dict[str, Any], marks: _Marks) -> Tensor:
    """The marks that an output gets from marked indices, as when a discrete latent picks a mean."""
    name, (table, *_) = traits_of(op).name, arguments.values()
    if name.startswith("scatter"):  # as in one_hot
        return marks.of(arguments["index"]).any(arguments["dim"], keepdim=True)
    if name not in _PICKS:
        raise ValueError(f"no rule for the indices of {name}")
    # A marked index picks 1, and any other picks 0, from a table that is NaN but for its 0s.
    dims = [arguments.get("dim", 0)]
    if name == "index":
        dims = [dim for dim, index in enumerate(arguments["indices"]) if index is not None]
    stand_in = torch.zeros(table.shape, device="cpu")
    for dim in dims:
        stand_in.movedim(dim, 0)[1:] = torch.nan
    _, *rest = map_tensors(lambda index: marks.of(index).long(), arguments).items()
    return op(stand_in, **dict(rest)).isnan()


def _flag(value: bool) -> Tensor:
    return torch.tensor(value, device="cpu")


def _like(marked: Tensor, tensor: Tensor) -> Tensor:
    """The marks for a tensor: these if they have its shape, and else any of them for all."""
    return marked if marked.shape == tensor.shape else marked.any()


def _indices(arguments: dict[str, Any]) -> list[Tensor]:
    """The arguments of an operation that pick elements: integer indices and masks."""
    found = tensors_in([arguments.get(name) for name in ("index", "indices", "mask", "target")])
    return [tensor for tensor in found if not tensor.is_floating_point()]


def _is_mask(index: Tensor) -> bool:
    return index.dtype is torch.bool


def _memory(tensor: Tensor) -> Any:
    """What a tensor shares with its views. A sparse one has no storage, so its shape stands in."""
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor.shape
