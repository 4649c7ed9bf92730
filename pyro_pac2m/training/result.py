"""What ``fit`` returns."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import pyro
from torch import Tensor, nn

from pyro_pac2m._internals.stored import Stored
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.origin import remember
from pyro_pac2m.diagnosis.diagnose import diagnose
from pyro_pac2m.diagnosis.result import Diagnosis
from pyro_pac2m.messages import warn
from pyro_pac2m.scoring.evaluate import Evaluation, evaluate
from pyro_pac2m.scoring.predict import predict
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.scoring.to_arviz import to_arviz
from pyro_pac2m.training.convergence import MAX_SHORTFALL, has_settled
from pyro_pac2m.training.stores import InStore, picklable


@dataclass(repr=False)
class Fit(Stored):
    """A trained model and guide. Pickled, it takes its parameters along.

    Its methods are the functions of the same names. They use the fit's ``data_plates``,
    ``data_sites`` and ``convert``, and match the columns of frames to those of the training data.
    """

    model: Function
    guide: Function
    loss: Any
    #: Indexed by step: ``loss``, and at checkpoints ``log_predictive``, the training data's log
    #: predictive density per point. Unlike the loss, that can be compared between losses. With
    #: validation data, ``validation`` is their score per point.
    history: pd.DataFrame
    #: The time spent in training steps.
    seconds: float
    _selection: tuple[Any, Any] = (None, None)
    _details: dict[str, Any] = field(default_factory=dict)
    #: From :func:`tune`: the cross-validation, and the name of its row that was chosen.
    comparison: Any = None
    choice: Any = None

    @property
    def convert(self) -> bool:
        """Whether arrays and frames in its data become tensors."""
        return self._origin["convert"]

    @property
    def converged(self) -> bool:
        """False if ``log_predictive`` still moved at the end, or more training would still gain."""
        if self._details.get("stopped_early"):
            return True
        falls_short = self._details.get("shortfall", 0.0) > MAX_SHORTFALL
        return has_settled(self.history["log_predictive"]) and not falls_short

    def predict(self, data: Any, *, num_samples: int = 1000, **options: Any) -> dict[str, Tensor]:
        """:func:`predict` for this fit, with two defaults that follow Pyro's ``Predictive``.

        A site that is given its values returns them, so pass None for the values to predict, or
        ``observed="draw"``. An amortised guide gives the local latents.
        """
        options.pop("parallel", None)  # the engine is chosen by itself
        defaults = {"num_samples": num_samples, "observed": "keep", "local": "either"}
        return self._call(predict, data, defaults | options)

    def to_arviz(self, data: Any, **options: Any) -> Any:
        """:func:`to_arviz` for this fit."""
        return self._call(to_arviz, data, options)

    def diagnose(self, data: Any, **options: Any) -> Diagnosis:
        """:func:`diagnose` for this fit, which knows whether it has converged."""
        return self._call(diagnose, data, {"converged": self.converged} | options)

    def evaluate(self, data: Any, **options: Any) -> Evaluation:
        """:func:`evaluate` for this fit."""
        return self._call(evaluate, data, options)

    def in_store(self, store: Any) -> "Fit":
        """This fit, with a model and a guide that carry ``store``. For the package's own use."""
        model, guide = InStore(self.model, store), InStore(self.guide, store)
        remember(guide, self._origin)
        details = self._details | {"params": None}
        return Fit(model, guide, self.loss, self.history, self.seconds, self._selection, details)

    def __repr__(self) -> str:
        state = "converged" if self.converged else "not converged"
        text = f"Fit({type(self.loss).__name__}, {len(self.history)} steps, {state})"
        if self.comparison is None:
            return text
        return (
            f"{text}, of the row '{self.choice}' in this cross-validation:\n\n{self.comparison!r}"
        )

    @property
    def _origin(self) -> dict[str, Any]:
        return self._details.get("origin") or {"convert": True, "columns": {}, "digests": None}

    def _call(self, function: Any, data: Any, options: dict[str, Any]) -> Any:
        plates, sites = self._selection
        options = {"data_plates": plates, "data_sites": sites, "convert": self.convert} | options
        columns = dict(self._origin["columns"])
        if options.get("past") is not None:
            options["past"] = Batches(options["past"], "past", options["convert"], columns)
        batches = Batches(data, "data", options["convert"], columns)
        with self._own_parameters() as (model, guide):
            remember(guide, self._origin)
            return function(model, guide, batches, **options)

    @contextmanager
    def _own_parameters(self) -> Iterator[tuple[Function, Function]]:
        """The model and guide, with the fit's parameters wherever the store has lost them."""
        store = pyro.get_param_store()
        if isinstance(self.model, InStore) and isinstance(self.guide, InStore):
            with store.scope(self.guide.own_store):
                yield self.model.__wrapped__, self.guide.__wrapped__
            return
        own = self._details.get("params") or {"params": {}, "constraints": {}}
        now: Any = store.get_state()
        replaced = [n for n, p in own["params"].items() if now["params"].get(n, p) is not p]
        if replaced and not self._details.get("is_loaded"):
            warn(
                f"The parameter store now has another '{replaced[0]}' than this fit trained, and "
                "that is used. To keep fits apart, run each inside its own "
                "`with pyro.get_param_store().scope():`."
            )
        first, second = (now, own) if self._details.get("is_loaded") else (own, now)
        merged: Any = {part: first[part] | second[part] for part in own}
        with store.scope(merged):
            yield self.model, self.guide

    def _stored_state(self) -> dict[str, Any]:
        params = self._details.get("params")
        return vars(self) | {"_details": self._details | {"params": params and picklable(params)}}

    def _from_format_1(self, state: dict[str, Any]) -> dict[str, Any]:
        return state | {"_selection": tuple(state["_selection"]), "_details": {}}

    def _restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _details=state["_details"] | {"is_loaded": True})
        params = self._details.get("params")
        modules = [part for part in (self.model, self.guide) if isinstance(part, nn.Module)]
        held = {param for module in modules for param in module.parameters()}
        if params and not held.issuperset(params["params"].values()):  # those would start afresh
            vars(self).update(vars(self.in_store(params)))
        remember(self.guide, self._origin)
