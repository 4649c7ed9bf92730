"""Keeps a fit's parameters in a store of its own."""

from collections.abc import Callable
from typing import Any

import pyro
from pyro.params.param_store import ParamStoreDict, StateDict

from pyro_pac2m._internals.stored import Stored


def picklable(state: StateDict) -> StateDict:
    """Without the weak references that ``pyro.param`` leaves on the tensors."""
    store = ParamStoreDict()
    store.set_state(state)
    return store.get_state()


class InStore(Stored):
    """A model or guide that runs, methods included, on its own parameters.

    Without this, two autoguides would take each other's parameters from the global store.
    """

    def __init__(self, wrapped: Callable[..., Any], store: StateDict) -> None:
        self.__wrapped__, self._store = wrapped, store

    @property
    def own_store(self) -> StateDict:
        """The parameters and their constraints."""
        return self._store

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with pyro.get_param_store().scope(self._store):
            return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self.__wrapped__, name)
        return InStore(value, self._store) if callable(value) else value

    def _stored_state(self) -> dict[str, Any]:
        return vars(self) | {"_store": picklable(self._store)}
