"""Names for the elements of a site, as the rows of a table show them."""

from collections.abc import Collection, Mapping, Sequence
from itertools import product
from typing import Any

#: An error lists at most so many sites, since a Python loop may make thousands.
_MAX_NAMES = 30


def element_labels(name: str, shape: Sequence[int], labels: Mapping[str, Any] | None) -> list[str]:
    """A label for each element of a site, such as "weight[2]" or "weight[age]", in flat order.

    :param shape: That of the site's value. Dims of size 1 do not count.
    :param labels: The user's. ``labels[name]`` names the elements of a vector, or holds such names
        (or None) for each dim.
    """
    sizes = [size for size in shape if size != 1]
    given = None if labels is None else labels.get(name)
    axes: list[Any] = [None] * len(sizes)
    if given is not None:
        sizes = sizes or [1]
        axes = [given] if len(sizes) == 1 else list(given)
        if len(axes) != len(sizes) or not all(map(_fits, axes, sizes)):
            raise ValueError(
                f"labels['{name}'] does not fit that site, whose shape is {tuple(sizes)}. Give a "
                "list with a name for each element, or for a matrix one such list for each dim."
            )
    names = (range(n) if axis is None else axis for axis, n in zip(axes, sizes, strict=True))
    return [f"{name}[{', '.join(map(str, at))}]" if at else name for at in product(*names)]


def check_labelled_sites(labels: Mapping[str, Any] | None, sites: Collection[str]) -> None:
    """Raise unless every key of ``labels`` is one of the sites."""
    if not isinstance(labels, Mapping | None):
        raise TypeError("labels must be a dict by site, such as {'weight': frame.columns}.")
    if unknown := [name for name in labels or () if name not in sites]:
        raise ValueError(f"labels names '{unknown[0]}'. Choose from {list(sites)[:_MAX_NAMES]}.")


def _fits(axis: Any, size: int) -> bool:
    """Whether ``axis`` is None, or a list of ``size`` names."""
    is_list = isinstance(axis, Collection) and not isinstance(axis, str)
    return axis is None or (is_list and len(axis) == size)
