"""When a model fails on its data, adds to the error what is known of their form."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m._runtime.containers import is_array
from pyro_pac2m.data.batches import Batches

#: What code raises when it is given another kind of object than it was written for.
_OF_KIND = (AttributeError, LookupError, TypeError)
_MARK = "\n\nAbout the data: "


@contextmanager
def advising(model: Callable[..., Any], batches: Batches) -> Iterator[None]:
    """Add the likely causes in the latest batch to an error in the block. It keeps its type."""
    try:
        yield
    except Exception as error:
        causes = [] if _MARK in str(error) else list(_causes(error, batches))
        if causes:
            error.args = (f"{error}{_MARK}{' '.join(causes[:3])}",)
        raise


def _causes(error: Exception, batches: Batches) -> Iterator[str]:
    if batches.latest is None:
        return
    args, kwargs = batches.latest
    if kwargs and isinstance(error, TypeError) and "argument" in str(error):
        yield (
            f"{batches.name} holds a mapping, so its keys {list(kwargs)} are keyword arguments. To "
            "pass it as one argument, put it in a tuple."
        )
    for key, value in (*enumerate(args), *kwargs.items()):
        if cause := _cause(error, value, batches.convert):
            yield f"{batches.name}[{key!r}] {cause}"


def _cause(error: Exception, value: Any, is_converted: bool) -> str | None:
    is_of_kind = isinstance(error, _OF_KIND) or "must be a Tensor" in str(error)
    if is_array(value) and hasattr(value, "to_pandas"):
        library = type(value).__module__.partition(".")[0]
        return f"is a {library} object: for a tensor, pass it .to_numpy()." if is_of_kind else None
    if isinstance(value, list | tuple):
        cure = f"is a {type(value).__name__}: for a tensor, pass numpy.array(...) of it."
        return cure if is_of_kind else None
    if not is_array(value):
        return None
    if not len(value):
        return "has no rows in this batch. Leave out the empty batches."
    if isinstance(error, FloatingPointError | ValueError | torch.linalg.LinAlgError):
        return _missing(value)
    if is_of_kind and is_converted and not isinstance(value, Tensor):
        is_lost = not isinstance(error, AttributeError) or hasattr(value, error.name or "")
        cure = f"was made a tensor. To keep it a {type(value).__name__}, pass convert=False."
        return cure if is_lost else None
    return _of_dtype(value) if isinstance(error, RuntimeError) else None


def _of_dtype(value: Any) -> str | None:
    dtype, wanted = getattr(value, "dtype", None), torch.get_default_dtype()
    is_other = dtype != wanted if isinstance(value, Tensor) else getattr(dtype, "kind", "f") != "f"
    return f"holds {dtype}. If the model needs {wanted} there, convert it." if is_other else None


def _missing(value: Any) -> str | None:
    if isinstance(value, Tensor):
        value = value.detach().to_dense().cpu().double().numpy()
    gaps = np.asarray(pd.isna(value))
    if not (is_missing := gaps.any()):
        gaps = np.asarray((value == np.inf) | (value == -np.inf))
    if not gaps.any():
        return None
    row, *rest = np.argwhere(gaps)[0].tolist()
    column: Any = rest[0] if rest else getattr(value, "name", None)
    column = value.columns.tolist()[column] if isinstance(value, pd.DataFrame) else column
    row = value.index.tolist()[row] if isinstance(value, pd.DataFrame | pd.Series) else row
    place = f"row {row!r}" if column is None else f"column {column!r}, row {row!r}"
    if not is_missing:
        return f"has an infinite value in {place} ({gaps.sum()} in all), as the log of zero is."
    return (
        f"has a missing value in {place} ({gaps.sum()} in all). Drop those rows or fill them in. "
        "A missing outcome can also be filled with any valid value and hidden by poutine.mask. "
        "The future of a series stays NaN: pass past=train, and let each step read the value that "
        "pyro.sample returned for the one before."
    )
