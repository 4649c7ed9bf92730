"""Makes a fresh model and guide for each run of a comparison."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyro
from pyro import poutine
from torch import Tensor

from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m.data.advice import advising
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.run import RunSetup, params_in
from pyro_pac2m.scoring.stream import Function

#: The user's function that returns a fresh model and its guide.
Make = Callable[[], tuple[Function, Function]]


class Started(NamedTuple):
    """A model and guide that have been called once, and so have their parameters."""

    model: Function
    guide: Function
    #: The name of each parameter's tensor.
    parameter_names: dict[Tensor, str]


@contextmanager
def started(make: Make, train: Batches, seed: int) -> Iterator[Started]:
    """Make a model and guide, and call them on the first batch of ``train``.

    The block runs in a parameter store of its own and under the seed. The user's store and random
    state come back after it.
    """
    with Restoring(), pyro.get_param_store().scope(), Seeded(seed):
        model, guide = _checked_pair(make)
        with advising(model, train), poutine.trace(param_only=True) as traced:
            RunSetup().run_until_known(Call(model, guide, *train.first(seed)))
        names = {param: name for name, param in params_in(traced.trace).items()}
        for param in names:  # it may be a view of a tensor of the user's, as under init_to_value
            param.data = param.data.clone()
        yield Started(model, guide, names)


def check_fresh(make: Make, train: Batches, seed: int) -> None:
    """Refuse a ``make`` whose results share a parameter."""
    with started(make, train, seed) as first, started(make, train, seed) as second:
        for param, name in first.parameter_names.items():
            if param in second.parameter_names:
                raise ValueError(
                    f"make() returns the same parameter '{name}' each time, so one run would leak "
                    "into the next. Create the guide and every module inside make, and give "
                    "pyro.param a fresh initial tensor."
                )


def _checked_pair(make: Make) -> tuple[Function, Function]:
    pair = make() if _takes_no_arguments(make) else None
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(map(callable, pair))):
        raise TypeError(
            "make must be a function that returns a fresh (model, guide), such as "
            "`lambda: (model, AutoNormal(model))`, or a dict of such functions by name."
        )
    return pair[0], pair[1]


def _takes_no_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:  # it is no function, or needs arguments, and the caller says so
        return False
    return True
