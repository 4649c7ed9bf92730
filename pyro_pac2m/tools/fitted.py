"""What ``fit`` returns."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from pyro_pac2m._runtime.lock import exclusive
from pyro_pac2m._runtime.stored import Stored
from pyro_pac2m._runtime.tensors import default_dtype
from pyro_pac2m.data.origin import Origin, remember, using_origin
from pyro_pac2m.scoring.evaluate import Evaluation, evaluate
from pyro_pac2m.scoring.kept_plans import StalePlan
from pyro_pac2m.scoring.predict import predict
from pyro_pac2m.scoring.predict_rows import predict_rows
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.scoring.to_arviz import to_arviz
from pyro_pac2m.tools.diagnosis.diagnose import diagnose
from pyro_pac2m.tools.diagnosis.result import Diagnosis
from pyro_pac2m.tools.reports.summary import summary
from pyro_pac2m.tools.reports.totals import predict_totals
from pyro_pac2m.training.stages import table_of
from pyro_pac2m.training.stores import Parameters, carrying, unwrapped


@dataclass(repr=False)
class Fit(Stored):
    """A trained model and guide.

    Its methods always answer with the values that the parameters had when the fit ended, whatever
    is trained or cleared later, and a pickle takes those values along.

    The methods are the functions of the same names, with the same defaults. They use the fit's
    dtype, ``data_plates``, ``data_sites`` and ``convert``, and match the columns of frames to those
    of the training data.
    """

    model: Function
    guide: Function
    #: A copy of the loss, with the settings that it had when the fit ended.
    loss: Any
    #: Indexed by step: ``loss``, and at checkpoints ``log_predictive``, the training data's log
    #: predictive density per point. Unlike the loss, that can be compared between losses. Where it
    #: comes from a sample of the batches, ``log_predictive_se`` is its standard error. With
    #: validation data, ``validation`` is their score per point.
    history: pd.DataFrame
    #: The time of all the stages but the check.
    seconds: float
    #: False if more training would still gain, and None if that could not be checked.
    converged: bool | None
    _selection: tuple[Any, ...]
    _origin: Origin
    #: None where format 1 did not store them. The methods then use the current store.
    _parameters: Parameters | None
    #: torch's default dtype during the fit, if that is known.
    _dtype: torch.dtype | None
    #: From :func:`tune`: the cross-validation, and the name of its row that was chosen.
    comparison: Any = None
    choice: Any = None
    #: Whether ``fit`` ended by giving the predictions the ELBO's means.
    kept_means: bool = False
    _stages: tuple[tuple[Any, ...], ...] = ()

    @property
    def stages(self) -> pd.DataFrame:
        """One row for each stage of the fit. A fit that an earlier release stored has none.

        ``status`` is "done", "skipped" or "failed", and ``note`` says how or why. ``steps`` counts
        the runs of the model's particles, and ``seconds`` is the time.
        """
        return table_of(self._stages)

    @property
    def convert(self) -> bool:
        """Whether arrays and frames in its data become tensors."""
        return self._origin["convert"]

    def predict(self, data: Any, **options: Any) -> dict[str, Tensor]:
        """:func:`predict` for this fit."""
        return self._call(predict, data, options)

    def to_arviz(self, data: Any, **options: Any) -> Any:
        """:func:`to_arviz` for this fit."""
        return self._call(to_arviz, data, options)

    def diagnose(self, data: Any, **options: Any) -> Diagnosis:
        """:func:`diagnose` for this fit, which knows whether it has converged."""
        return self._call(diagnose, data, {"converged": self.converged} | options)

    def evaluate(self, data: Any, **options: Any) -> Evaluation:
        """:func:`evaluate` for this fit."""
        return self._call(evaluate, data, options)

    def summary(self, data: Any, **options: Any) -> pd.DataFrame:
        """:func:`summary` for this fit and its loss. ``data`` are its training data."""
        return self._call(summary, data, {"loss": self.loss} | options)

    def predict_rows(self, data: Any, **options: Any) -> pd.DataFrame:
        """:func:`predict_rows` for this fit."""
        return self._call(predict_rows, data, options)

    def predict_totals(self, data: Any, **options: Any) -> pd.DataFrame:
        """:func:`predict_totals` for this fit and its loss."""
        return self._call(predict_totals, data, {"loss": self.loss} | options)

    @contextmanager
    def in_use(self) -> Iterator[tuple[Function, Function]]:
        """The model and guide, as they were when the fit ended. For the package's own use."""
        if self._parameters and self._parameters.lost:  # its modules may have been made since
            self._place_parameters(self._parameters.as_opened)
        model, guide = unwrapped(self.model), unwrapped(self.guide)
        parameters = self._parameters.in_use() if self._parameters else nullcontext()
        with default_dtype(self._dtype), using_origin(guide, self._origin), parameters:
            yield model, guide

    def __copy__(self) -> "Fit":
        return replace(self)

    def __repr__(self) -> str:
        state = {True: "converged", False: "not converged", None: "not checked"}[self.converged]
        text = f"Fit({type(self.loss).__name__}, {len(self.history)} steps, {state})"
        if self.comparison is None:
            return text
        return (
            f"{text}, of the row '{self.choice}' in this cross-validation:\n\n{self.comparison!r}"
        )

    @exclusive
    def _call(self, function: Any, data: Any, options: dict[str, Any]) -> Any:
        plates, sites = self._selection
        options = {"data_plates": plates, "data_sites": sites, "convert": self.convert} | options
        with (
            self.in_use() as pair,
            using_origin(pair[1], self._origin | {"plans": (pair[0], self._plans)}),
        ):
            try:
                return function(*pair, data, **options)
            except StalePlan:
                self._plans.clear()
            return function(*pair, data, **options)

    @cached_property
    def _plans(self) -> dict[Any, Any]:
        """What its predictions have found out about the model, for the next to use."""
        return {}

    def _is_on_accelerator(self) -> bool:
        return bool(self._parameters and not all(t.is_cpu for t in self._parameters.values))

    def _stored_state(self) -> dict[str, Any]:
        roots = [unwrapped(self.model), unwrapped(self.guide)]
        state = {name: value for name, value in vars(self).items() if name != "_plans"}
        return state | {"_parameters": self._parameters and self._parameters.stored(roots)}

    def _restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["_parameters"]:
            self._place_parameters(state["_parameters"])
        remember(self.guide, self._origin)

    def _place_parameters(self, stored: dict[str, Any]) -> None:
        """Find the stored parameters' modules in this process."""
        roots = [unwrapped(self.model), unwrapped(self.guide)]
        self._parameters, outside = Parameters.restored(stored, roots)
        store = self._parameters.store
        modules = [part for part in roots if isinstance(part, nn.Module)]
        held = {param for module in modules for param in module.parameters()}
        if outside or not held.issuperset(store["params"].values()):  # they would start afresh
            self.model, self.guide = carrying(roots, store.copy(), outside)
            remember(self.guide, self._origin)
