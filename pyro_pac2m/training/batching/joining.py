"""Joins small batches into fewer calls, where the exact check allows it.

A call costs about the same for ten rows as for a thousand, and a pass over one call has no noise.
"""

import math
from typing import Any

import numpy as np
import torch

from pyro_pac2m._runtime.dispatch import DispatchMode, traits_of
from pyro_pac2m._runtime.indices import CheckedIndices
from pyro_pac2m._runtime.invalid import without_validation
from pyro_pac2m._runtime.messages import is_out_of_memory
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m._runtime.tensors import tensors_in
from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.data.rows import joined, longest
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.run import RunSetup
from pyro_pac2m.scoring.separable import are_separable
from pyro_pac2m.training.batching.parts import Part
from pyro_pac2m.training.batching.scaling import Scaling

#: What one particle may allocate in a joined call. At this size the arithmetic outweighs Python's
#: time, so a larger call would only take more memory.
MOST_BYTES_PER_CALL = 2_000_000


def joined_parts(
    call: Call, batches: list[Batch], scaling: Scaling, setup: RunSetup, seed: int
) -> list[Part] | None:
    """The batches in as few parts as fit in memory, or None if they must stay as they are."""
    largest = max(batches, key=longest)
    bytes_per_batch = bytes_per_particle(Call(call.model, call.guide, *largest), setup)
    num_parts = math.ceil(len(batches) * bytes_per_batch / MOST_BYTES_PER_CALL)
    if 2 * num_parts > len(batches) and num_parts > 1:
        return None
    # Each part gets batches from all over the data, which may be sorted.
    order = np.random.default_rng(seed).permutation(len(batches))
    scaled, parts = scaling.applied(call, num_parts), []
    for positions in np.array_split(order, num_parts):
        own = [batches[position] for position in sorted(positions)]
        if (whole := joined(own, math.inf)) is None:
            return None
        together, *apart = (Call(call.model, call.guide, *batch) for batch in (whole, *own))
        if not are_separable(together, apart, scaling.row_latents):
            return None
        parts.append(Part(Call(scaled.model, scaled.guide, *whole), scaling.share_of(whole)))
    return parts if guide_takes(parts[0].call, setup) else None


def bytes_per_particle(call: Call, setup: RunSetup) -> int:
    """How much memory one plain run of the guide and the model allocates."""
    with sandbox(call, 0), without_validation(), _Allocations() as allocations:
        setup.run_until_known(call)
    return max(1, allocations.num_bytes)


def guide_takes(call: Call, setup: RunSetup) -> bool:
    """False for a guide whose latents have the size of one batch."""
    try:
        with sandbox(call, 0), CheckedIndices(), without_validation():
            setup.run_until_known(call)
    except Exception as error:  # these arguments are ours, so the guide may fail in any way
        if is_out_of_memory(error):
            raise
        return False
    return True


class _Allocations(DispatchMode):
    """Adds up the sizes of all the tensors that are made inside it."""

    num_bytes = 0

    def perform(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if traits_of(op).allocates:
            self.num_bytes += sum(t.nbytes for t in tensors_in(result) if t.layout is torch.strided)
        return result
