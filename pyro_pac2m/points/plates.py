"""Plates, and how a tensor is moved from one set of plates to another."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Plate:
    """A vectorised plate, or one iteration of a sequential one.

    Plates are equal when they index the same cells, on whichever dim they lie.
    """

    name: str
    #: Its number of cells in this run.
    size: int = 1
    #: A sequential plate has an iteration, and a vectorised one a negative dim.
    iteration: int | None = None
    dim: int | None = field(default=None, compare=False)
    #: Full size over minibatch size: the plate's share in a site's scale.
    ratio: float = field(default=1.0, compare=False)


Plates = tuple[Plate, ...]


def vectorised(plates: Iterable[Plate]) -> Plates:
    """Those of the plates that take a dim, which sequential ones do not."""
    return tuple(plate for plate in plates if plate.dim is not None)


def cell_shape(plates: Plates) -> tuple[int, ...]:
    """The sizes of the vectorised plates, in their order."""
    return tuple(plate.size for plate in vectorised(plates))


def compact(plates: Plates) -> Plates:
    """The same plates, sequential ones first, and the others on the last dims in their order."""
    by_dim = sorted(vectorised(plates), key=lambda plate: plate.dim or 0)
    sequential = tuple(plate for plate in plates if plate.dim is None)
    return sequential + tuple(
        plate if plate.dim == dim else replace(plate, dim=dim)
        for dim, plate in enumerate(by_dim, -len(by_dim))
    )


def project(
    tensor: Tensor, source: Plates, target: Plates, reduce: Callable[..., Tensor] = torch.sum
) -> Tensor:
    """Lay ``[particles, *source dims]`` out as ``[particles, *target plates]``.

    Plates that the source lacks get size 1. With no target, the result is one number a particle.

    :param reduce: Reduces the dims that the target lacks, as ``torch.sum`` or ``torch.amax`` does.
    """
    source_dims = {plate: plate.dim for plate in source if plate.dim is not None}
    wanted = [source_dims.get(plate) for plate in target if plate.dim is not None]
    dims = list(range(1 - tensor.dim(), 0))
    if wanted == dims:
        return tensor
    kept = [dim for dim in wanted if dim is not None]
    rest = [dim for dim in dims if dim not in kept]
    shape = [tensor.shape[0], *(1 if dim is None else tensor.shape[dim] for dim in wanted)]
    if rest:
        tensor = reduce(tensor, rest, keepdim=True)
    if kept != sorted(kept):
        tensor = tensor.permute(0, *kept, *rest)
    return tensor.reshape(shape)
