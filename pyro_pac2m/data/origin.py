"""What a guide was trained on, as far as later data must be matched against it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pyro_pac2m._runtime.containers import arrays_in, digest, map_arrays
from pyro_pac2m._runtime.reachable import ORIGIN_ATTRIBUTE
from pyro_pac2m._runtime.tensors import leaves_in
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.conversion import Batch

#: Plain data, which a guide carries and a Fit stores. Any of these keys may be missing.
#:
#: - ``convert``: whether arrays and frames became tensors.
#: - ``columns``: those of each frame among the arguments.
#: - ``hashes`` and ``shapes``: those of the arrays, if the data were one batch.
#: - ``chance``: how often a row keeps a shared draw. ``chance_is_for`` has the digests of the
#:   parameters for which that was found, and ``why_no_chance`` the reason if none was.
#: - ``is_certain`` and ``plans``: only while a Fit is in use. The guide is then as it left it.
Origin = dict[str, Any]


def origin_of(batches: Batches) -> Origin:
    """The origin of a guide that is trained on these batches. Call it once they have been read."""
    origin = {"convert": batches.convert, "columns": dict(batches.columns), "hashes": None}
    with suppress(TypeError):  # a source need not know its length
        if only := batches.single or (len(batches.source) == 1 and batches.first(0)):
            return origin | {"hashes": _hashes(only), "shapes": _shapes(only)}
    return origin


def remember(guide: Any, origin: Origin) -> None:
    """Put the origin on the guide, so that functions and pickles that get only a guide know it."""
    _attributes(guide)[ORIGIN_ATTRIBUTE] = origin


def recall(guide: Any) -> Origin:
    """The origin of the guide's last fit. It is empty if there was none."""
    return _attributes(guide).get(ORIGIN_ATTRIBUTE) or {}


@contextmanager
def using_origin(guide: Any, origin: Origin) -> Iterator[None]:
    """In the block, the guide has the origin of a past fit, whose columns the data must have."""
    latest = recall(guide)
    try:
        remember(guide, origin | {"is_certain": True})
        yield
    finally:
        remember(guide, latest)


def _attributes(guide: Any) -> dict[str, Any]:
    """The dict that holds a guide's origin.

    For a method it is that of its object. A callable without attributes gets a new one, and
    forgets.
    """
    return getattr(getattr(guide, "__self__", guide), "__dict__", {})


def batches_for(guide: Any, data: Any, convert: bool, name: str = "data") -> Batches:
    """The data, in order, and with their columns in the order of the guide's last fit.

    Other columns are an error only for a ``Fit``, since a guide can be trained by other means too.
    """
    if isinstance(data, Batches):
        return data.in_order()
    origin = recall(guide)
    known = origin.get("columns", {})
    columns: Any = dict(known)
    if "is_certain" not in origin:
        # Under keys that no argument has, they are claimed only by a frame that shares a name.
        columns = {f"trained {key}": names for key, names in known.items()}
    return Batches(data, name, convert, columns).in_order()


def was_trained_on(batch: Batch, origin: Origin) -> bool | None:
    """Whether the fit had every array of the batch. None if that is not known."""
    known = origin.get("hashes")
    if known is None or (found := _hashes(batch)) is None:
        return None
    return found <= known and bool(found or not known)


def check_split_by_rows(batch: Batch, origin: Origin) -> None:
    """Refuse one of several batches, if it is the training data's size along the wrong axis."""
    for new, old in zip(_shapes(batch), origin.get("shapes", ()), strict=False):
        if len(new) == len(old) and new[0] == old[0] and new != old:
            raise ValueError(
                f"All batches are joined along their first axis, but one has the shape {new}, "
                f"where the training data had {old}. Split them along that axis, or pass one tuple."
            )


def _shapes(batch: Batch) -> list[tuple[int, ...]]:
    return [tuple(getattr(array, "shape", [len(array)])) for array in arrays_in(batch)]


def are_the_same(first: Batch, second: Batch) -> bool:
    """Whether the calls have the same arguments, but for those that the first leaves out."""
    ours, theirs = (_digests([*arrays_in(b), *_other_values(b)]) for b in (first, second))
    return ours is not None and theirs is not None and ours <= theirs and bool(ours or not theirs)


def _hashes(batch: Batch) -> set[str] | None:
    """The digests of the batch's data, or None if some cannot be read.

    Numbers such as a batch size count as settings, unless the call has nothing else.
    """
    values = _other_values(batch)
    held = [*arrays_in(batch), *(v for v in values if not isinstance(v, int | float | str))]
    return _digests(held or values)


def _other_values(batch: Batch) -> list[Any]:
    return [leaf for leaf in leaves_in(map_arrays(lambda _: None, batch)) if leaf is not None]


def _digests(values: Iterable[Any]) -> set[str] | None:
    found = set(map(digest, values))
    return None if None in found else set(filter(None, found))
