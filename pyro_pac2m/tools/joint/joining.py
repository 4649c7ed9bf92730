"""Makes fewer and larger batches, where that changes no point's likelihood.

Each call of a model evaluates its priors too. With many latents and small batches, that would be
most of the work.
"""

from collections.abc import Iterator

from pyro_pac2m._runtime.tensors import map_tensors
from pyro_pac2m.data.batches import Batches, size_of
from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.data.rows import joined
from pyro_pac2m.points.call import Call
from pyro_pac2m.scoring.separable import are_separable
from pyro_pac2m.scoring.stream import Function

#: The most data in a joined batch. A run's intermediate tensors are several times as large.
_MOST_BYTES = 100_000_000


def kept(batches: Batches) -> Batches:
    """One pass over the data, in a form that can be read again and be differentiated through.

    A tensor from inference mode can be no part of a graph, but its copy can.
    """
    if batches.single is None:
        return batches.fixed()
    return batches.like(map_tensors(lambda t: t.clone() if t.is_inference() else t, batches.single))


def in_few_calls(model: Function, guide: Function, batches: Batches) -> Batches:
    """The same rows in the same order, joined if the model reads them the same either way."""
    if batches.single is not None:
        return batches
    wholes = []
    for parts in runs_of(batches):
        whole = joined(parts, float("inf"))
        calls = [Call(model, guide, *part) for part in parts]
        if whole is None or not (
            len(parts) == 1 or are_separable(Call(model, guide, *whole), calls)
        ):
            return batches
        wholes.append(whole)
    return batches_like(batches, wholes)


def runs_of(batches: Batches) -> Iterator[list[Batch]]:
    """Lists of consecutive batches, each small enough to be one call."""
    parts, num_bytes = list[Batch](), 0
    for batch in batches:
        if parts and num_bytes + size_of(batch) > _MOST_BYTES:
            yield parts
            parts, num_bytes = [], 0
        parts.append(batch)
        num_bytes += size_of(batch)
    yield parts


def batches_like(batches: Batches, others: list[Batch]) -> Batches:
    """Other batches that have been through the same conversion."""
    if len(others) == 1:
        return batches.like(others[0])
    return Batches(others, batches.name, False, batches.columns)
