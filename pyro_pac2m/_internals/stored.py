"""Keeps stored objects loadable, wherever their classes move.

A pickle names a class by its module. Ours name only ``pyro_pac2m._blank`` and the class's public
name. Those of format 1 name the modules of that release, which are stood in for here.
"""

import copyreg
import importlib
import io
import pickle
import sys
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

FORMAT = 3
#: The module that holds each stored class today.
_HOMES = {
    "AutoEnsemble": "ensemble",
    "AutoMixture": "mixture",
    "BayesianLinear": "networks",
    "BayesianNetwork": "networks",
    "PointwiseLoss": "losses",
    "PAC2Bayes": "losses",
    "PACmBayes": "losses",
    "Terms": "objective.terms",
    "Explanation": "structure.explanation",
    "Evaluation": "scoring.evaluate",
    "Diagnosis": "diagnosis.result",
    "Fit": "training.result",
    "InStore": "training.stores",
    "Comparison": "comparison.result",
}


class _Fields(tuple):
    """A named tuple that has lost its class."""

    def __new__(cls, *fields: Any) -> "_Fields":
        return super().__new__(cls, fields)


#: By module, the classes of format 1. None means that the class still exists.
_FORMAT_1: dict[str, dict[str, Any]] = {
    **{package: {} for package in ("particles", "points", "evaluation")},
    "objective": {"Terms": None, "Parts": _Fields},
    "explanation": {"Explanation": None},
    "particles.plan": {"Plans": dict},
    "particles.minibatch": {"DifferentData": ValueError},
    "points.roles": {"Selection": _Fields},
    "compilation.cache": {"GraphCache": dict},
    "evaluation.calibration": {"Calibration": SimpleNamespace},
    "evaluation.fitting": {"Fit": None},
    "evaluation.report": {"Comparison": None, "Run": SimpleNamespace},
    "evaluation.scoring": {"Evaluation": None},
    "evaluation.stores": {"InStore": None},
    "evaluation.whole_data": {"PlateDoesNotFit": ValueError},
}


def _blank(name: str, *fields: Any) -> Any:
    """An instance of the class with this public name, for pickle to fill."""
    cls = _class(name)
    return cls.__new__(cls, *fields)


_blank.__module__ = "pyro_pac2m"


def by_public_name(item: object, *fields: Any) -> tuple[Any, tuple[Any, ...]]:
    """The start of ``item.__reduce__()``. A user's subclass keeps its own name."""
    cls = type(item)
    if cls.__module__.startswith("pyro_pac2m."):
        return _blank, (cls.__name__, *fields)
    return copyreg.__newobj__, (cls, *fields)  # type: ignore[attr-defined]


class Stored:
    """Pickles as its public name, the format's number, and attributes that are plain data."""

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
        state = _unpacked(state)
        state = self._from_format_1(state) if number == 1 else state
        self._restore(self._from_format_2(state) if number <= 2 else state)

    def _is_on_accelerator(self) -> bool:
        return False

    def _stored_state(self) -> dict[str, Any]:
        return vars(self)

    def _from_format_1(self, state: dict[str, Any]) -> dict[str, Any]:
        return state

    def _from_format_2(self, state: dict[str, Any]) -> dict[str, Any]:
        return state

    def _restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _packed(state: dict[str, Any]) -> dict[str, Any]:
    """In torch's own format, which unlike a plain pickle can be opened on another device."""
    file = io.BytesIO()
    try:
        torch.save(state, file)
    except (AttributeError, TypeError, pickle.PicklingError):
        return state  # deepcopy and cloudpickle can take a lambda
    return {"_packed": file.getvalue()}


def _unpacked(state: dict[str, Any]) -> dict[str, Any]:
    def place(storage: Any, location: str) -> Any:
        try:
            return torch.serialization.default_restore_location(storage, location)
        except RuntimeError:  # this machine lacks the device, so it stays on the CPU
            return storage

    if "_packed" not in state:
        return state
    return torch.load(io.BytesIO(state["_packed"]), place, weights_only=False)


def register_old_modules() -> None:
    """Let pickle find the classes of format 1 under the names that it stored."""
    for path, classes in _FORMAT_1.items():
        name = f"pyro_pac2m.{path}"
        module: Any = sys.modules.setdefault(name, ModuleType(name))
        module.__getattr__ = partial(_old_class, classes)


def _class(name: str) -> Any:
    return getattr(importlib.import_module(f"pyro_pac2m.{_HOMES[name]}"), name)


def _old_class(classes: dict[str, Any], name: str) -> Any:
    if name not in classes:
        raise AttributeError(name)
    return classes[name] or _class(name)
