"""When a model fails on its data, finds out whether it would run on them in another form."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyro_pac2m.data.batches import Batches, is_foreign_frame
from pyro_pac2m.data.conversion import Batch, converted
from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.messages import first_line


@contextmanager
def advising(model: Callable[..., Any], batches: Batches) -> Iterator[None]:
    """Turn an error in the block into one that names the data's form, if that is its cause."""
    try:
        yield
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        cure = None
        with suppress(Exception):
            cure = _cure(model, batches)
        if cure is None:
            raise
        raise TypeError(
            f"The model fails on {batches.name} ({first_line(error)}). {cure}"
        ) from error


def _cure(model: Callable[..., Any], batches: Batches) -> str | None:
    given = batches.given
    assert given is not None
    used = converted(given, batches.name, dict(batches.columns)) if batches.convert else given
    if _runs(model, used):
        return None
    if _runs(model, given):
        return "Its frames and arrays were made tensors. Pass convert=False to keep them."
    named: dict[Any, Any] = {**dict(enumerate(used.args)), **used.kwargs}
    changes = {key: change for key, value in named.items() if (change := _other_form(value))}
    # Lists and foreign frames first, and then each integer or boolean tensor beside them.
    foreign = [key for key in changes if not isinstance(named[key], Tensor)]
    for keys in [foreign, *([*foreign, key] for key in changes if key not in foreign)]:
        tried = named | {key: changes[key][0] for key in keys}
        args = tuple(tried.pop(position) for position in range(len(used.args)))
        if keys and _runs(model, Batch(args, tried)):
            return " ".join(f"{batches.name}[{key!r}] {changes[key][1]}" for key in keys)
    return None


def _other_form(value: Any) -> tuple[Tensor, str] | None:
    dtype = torch.get_default_dtype()
    if is_foreign_frame(value):
        cure = f"is a {type(value).__module__.partition('.')[0]} object: pass it .to_numpy()."
        return converted(Batch((value.to_numpy(),), {}), "", {}).args[0], cure
    if isinstance(value, list | tuple):
        with suppress(TypeError, ValueError):
            return torch.tensor(value), f"is a {type(value).__name__}: pass numpy.array(...) of it."
    if isinstance(value, Tensor) and value.dtype is not dtype:
        return value.to(dtype), f"holds {value.dtype}, where the model needs {dtype}: convert it."
    return None


def _runs(model: Callable[..., Any], batch: Batch) -> bool:
    store = pyro.get_param_store()
    try:
        with store.scope(store.get_state()), sandbox(model), poutine.block():
            poutine.trace(model).get_trace(*batch.args, **batch.kwargs).compute_log_prob()
    except Exception:
        return False
    return True
