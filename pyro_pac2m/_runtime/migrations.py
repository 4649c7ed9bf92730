"""Brings what earlier releases stored up to today's format, one format at a time.

A step such as ``_fit_2`` takes the state of a ``Fit`` in format 2, and returns it in format 3.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

#: The number of the format that is written today.
FORMAT = 5
#: An object's attributes, as they are pickled.
State = dict[str, Any]
#: Format 2 called a fit converged only if its check found at most this gain, in nats per point.
_SHORTFALL_OF_FORMAT_2 = 0.003


def migrated(cls: type, state: State, number: int) -> State:
    """The state of an instance of ``cls`` in today's format, from that in format ``number``."""
    for old in range(number, FORMAT):
        for base in cls.__mro__:
            if base.__module__.startswith("pyro_pac2m.") and (base.__name__, old) in _STEPS:
                state = _STEPS[base.__name__, old](state)
    return state


def _loss_1(state: State) -> State:
    """Caches are no longer stored, and the weights have become public."""
    del state["_plans"], state["_graphs"]
    renamed = {"_parts": "_summands", "_kl_weight": "kl_weight"}
    renamed["_variance_weight"] = "variance_weight"
    return {renamed.get(name, name): value for name, value in state.items()}


def _loss_3(state: State) -> State:
    return {"robustness": 0.0} | state


def _pacm_3(state: State) -> State:
    """A loss that was stored before a setting existed trained without it."""
    return {"elbo_weight": 0.0, "mean_weight": 0.0} | state


def _evaluation_1(state: State) -> State:
    """The sums lay in an object of their own, and the errors were not kept."""
    return {"sums": vars(state.pop("_calibration"))["_sums"], "errors": {}, **state}


def _evaluation_4(state: State) -> State:
    """Nothing was stored of what the score is of."""
    unknown: State = {"subject": None, "parameter_digests": {}, "observed_elsewhere": ()}
    return state | unknown | {"is_of_training_data": False}


def _comparison_1(state: State) -> State:
    """Runs were objects, and groups were the only units."""
    runs = {name: list(map(vars, own)) for name, own in state["_runs"].items()}
    groups = state.pop("_groups")
    units = None if groups is None else groups.loc[state["pointwise"].index].to_numpy()
    del state["_calibrations"], state["_failures"]
    unit = "points" if units is None else "groups"
    return state | {"_runs": runs, "_units": units, "_unit": unit}


def _comparison_4(state: State) -> State:
    """Only a comparison with folds had their units."""
    return {"_fold_units": None} | state


def _fit_1(state: State) -> State:
    return state | {"_selection": tuple(state["_selection"]), "_details": {}}


def _fit_2(state: State) -> State:
    """Convergence, the origin and the parameters lay among loose details."""
    details = state.pop("_details")
    store = getattr(state["guide"], "own_store", None) or details.get("params")
    is_level = (
        _had_settled(state["history"])
        and not details.get("shortfall", 0.0) > _SHORTFALL_OF_FORMAT_2
    )
    return state | {
        "converged": details.get("stopped_early") or is_level,
        "_origin": details.get("origin") or {"convert": True, "columns": {}},
        "_parameters": store and {"store": store, "tensors": [], "changed": []},
    }


def _fit_3(state: State) -> State:
    """The dtype was not stored, but parameters that all have one were made under it."""
    params = (state["_parameters"] or {"store": {"params": {}}})["store"]["params"]
    dtypes = {param.dtype for param in params.values()}
    is_known = dtypes in ({torch.float32}, {torch.float64})
    return state | {"_dtype": dtypes.pop() if is_known else None, "kept_means": False}


def _fit_4(state: State) -> State:
    """The stages were not recorded."""
    return state | {"_stages": ()}


def _had_settled(history: Any) -> bool:
    """Whether formats 1 and 2 called a fit with this history converged.

    This repeats their rule, so its numbers are not ours to tune. The last five checkpoints had to
    lie within the range of the fifteen before, or near the five before.
    """
    curve = history["log_predictive"].dropna().to_numpy()
    if len(curve) < 10:
        return not len(curve)
    before, after = curve[-10:-5].mean(), curve[-5:].mean()
    noise = float(np.std(np.diff(curve[-10:], n=2))) * math.sqrt(2 / 30)
    is_within = curve[-20:-5].min() <= after <= curve[-20:-5].max()
    return bool(is_within or abs(after - before) <= max(0.01, 3 * noise))


#: By class and format, the step to the next format.
_STEPS: dict[tuple[str, int], Callable[[State], State]] = {
    ("PointwiseLoss", 1): _loss_1,
    ("PointwiseLoss", 3): _loss_3,
    ("PACmBayes", 3): _pacm_3,
    ("BayesianLinear", 3): lambda state: state | {"plain_class": torch.nn.Linear},
    ("BayesianNetwork", 3): lambda state: state | {"name": None, "hook": None},
    ("Evaluation", 1): _evaluation_1,
    ("Evaluation", 4): _evaluation_4,
    ("Comparison", 1): _comparison_1,
    ("Comparison", 4): _comparison_4,
    ("Fit", 1): _fit_1,
    ("Fit", 2): _fit_2,
    ("Fit", 3): _fit_3,
    ("Fit", 4): _fit_4,
}


class _Fields(tuple):
    """A named tuple that has lost its class."""

    def __new__(cls, *fields: Any) -> "_Fields":
        return super().__new__(cls, fields)


#: Format 1 named classes by their modules. None means that the class still exists.
_MODULES_OF_FORMAT_1: dict[str, dict[str, Any]] = {
    **{package: {} for package in ("particles", "compilation", "evaluation")},
    "ensemble": {"AutoEnsemble": None},
    "objective": {"Terms": None, "Parts": _Fields},
    "explanation": {"Explanation": None},
    "particles.plan": {"Plans": dict},
    "particles.minibatch": {"DifferentData": ValueError},
    "compilation.cache": {"GraphCache": dict},
    "evaluation.calibration": {"Calibration": SimpleNamespace},
    "evaluation.fitting": {"Fit": None},
    "evaluation.report": {"Comparison": None, "Run": SimpleNamespace},
    "evaluation.scoring": {"Evaluation": None},
    "evaluation.stores": {"InStore": None},
    "evaluation.whole_data": {"PlateDoesNotFit": ValueError},
}


def register_old_modules(find_class: Callable[[str], Any]) -> None:
    """Let pickle find the classes of format 1 under the names that it stored.

    :param find_class: Gives today's class for a public name.
    """

    def old_class(classes: dict[str, Any], name: str) -> Any:
        if name not in classes:
            raise AttributeError(name)
        return classes[name] or find_class(name)

    for path, classes in _MODULES_OF_FORMAT_1.items():
        name = f"pyro_pac2m.{path}"
        module: Any = sys.modules.setdefault(name, ModuleType(name))
        module.__getattr__ = partial(old_class, classes)
