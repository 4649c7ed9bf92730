"""Keeps stored objects loadable, wherever their classes move.

Our pickles name no inner module, but only ``pyro_pac2m._blank`` and the class's public name.
"""

import copyreg
import importlib
import io
import pickle
from typing import Any

import torch

from pyro_pac2m._runtime.migrations import FORMAT, migrated

#: The module that holds each stored class today.
_HOMES = {
    "AutoEnsemble": "guides.ensemble",
    "AutoMixture": "guides.mixture",
    "BayesianLinear": "guides.networks",
    "BayesianNetwork": "guides.networks",
    "DrawnNetwork": "guides.serving",
    "PointwiseLoss": "losses",
    "PAC2Bayes": "losses",
    "PACmBayes": "losses",
    "Terms": "objective.terms",
    "Explanation": "points.explanation",
    "Evaluation": "scoring.evaluate",
    "Diagnosis": "tools.diagnosis.result",
    "Fit": "tools.fitted",
    "InStore": "training.stores",
    "Comparison": "tools.comparison.result",
}


def _blank(name: str, *fields: Any) -> Any:
    """An instance of the class with this public name, for pickle to fill."""
    cls = class_named(name)
    return cls.__new__(cls, *fields)


_blank.__module__ = "pyro_pac2m"


def by_public_name(item: object, *fields: Any) -> tuple[Any, tuple[Any, ...]]:
    """The function and arguments with which ``item.__reduce__()`` begins.

    A user's subclass keeps its own name.

    :param fields: The arguments of the class's ``__new__``, as a named tuple has them.
    """
    cls = type(item)
    if cls.__module__.startswith("pyro_pac2m."):
        return _blank, (cls.__name__, *fields)
    return copyreg.__newobj__, (cls, *fields)  # type: ignore[attr-defined]


class Stored:
    """A base class for what users store.

    An instance pickles as its public name, the format's number, and attributes that are plain data.
    A subclass whose attributes are not plain overrides ``_stored_state`` and ``_restore``.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        state = self._stored_state()
        state = _packed(state) if self._is_on_accelerator() else state
        return *by_public_name(self), {**state, "_format": FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        number = state.pop("_format", 1)
        if number > FORMAT:
            raise ValueError(
                f"This {type(self).__name__} was stored by a later pyro-pac2m, in format {number}. "
                "Upgrade pyro-pac2m to open it."
            )
        self._restore(migrated(type(self), _unpacked(state), number))

    def _is_on_accelerator(self) -> bool:
        """Whether it holds tensors on a device that the machine which opens it may lack."""
        return False

    def _stored_state(self) -> dict[str, Any]:
        """The attributes to store, as plain data."""
        return vars(self)

    def _restore(self, state: dict[str, Any]) -> None:
        """Take the attributes back from the state, which is in today's format."""
        vars(self).update(state)


def _packed(state: dict[str, Any]) -> dict[str, Any]:
    """The state in torch's own format, which unlike a plain pickle opens on another device."""
    file = io.BytesIO()
    try:
        torch.save(state, file)
    except (AttributeError, TypeError, pickle.PicklingError):
        return state  # deepcopy and cloudpickle can take a lambda
    return {"_packed": file.getvalue()}


def _unpacked(state: dict[str, Any]) -> dict[str, Any]:
    """The state before :func:`_packed`, with each tensor on its device if that exists."""

    def place(storage: Any, location: str) -> Any:
        try:
            return torch.serialization.default_restore_location(storage, location)
        except RuntimeError:  # this machine lacks the device, so it stays on the CPU
            return storage

    if "_packed" not in state:
        return state
    return torch.load(io.BytesIO(state["_packed"]), place, weights_only=False)


def class_named(name: str) -> Any:
    """The stored class with this public name."""
    return getattr(importlib.import_module(f"pyro_pac2m.{_HOMES[name]}"), name)
