"""The plans that a ``Fit`` keeps, so that predicting one row after another studies the model once.

Recording a model and checking an engine take ten times as long as the prediction of a few rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyro_pac2m._runtime.tensors import leaves_in
from pyro_pac2m.data.origin import recall
from pyro_pac2m.engines.choice import Choice
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.run import RunSetup
from pyro_pac2m.scoring.plan import Plan
from pyro_pac2m.scoring.request import Request

#: A Fit keeps the plans of this many shapes of call, since each holds the sites of a run.
_MOST_KEPT_PLANS = 32


class StalePlan(Exception):
    """A plan that was kept from an earlier call does not fit this one. The Fit then plans anew."""


class FirstRun(NamedTuple):
    """What a prediction's first chunk has shown."""

    #: The engine that ran it.
    choice: Choice
    #: Each site's name, kind and shape. The plan is stale if a later call gives others.
    form: list[Any]


@dataclass
class Prepared:
    """What one shape of batch needs before it can run."""

    plan: Plan
    setup: RunSetup
    #: By the ``repr`` of the request's ``keep``, since that decides what a run computes.
    first_runs: dict[str, FirstRun] = field(default_factory=dict)


#: By the shapes of a call's arrays.
PreparedByShapes = dict[Any, Prepared]


def kept_by_fit(call: Call, request: Request, modules: Sequence[nn.Module]) -> PreparedByShapes:
    """What the Fit that is in use has kept for calls that differ from this one only in values.

    The Fit also keeps whatever the caller adds to the result. Without a Fit, or where a plan might
    depend on the values, the result is a new, empty dict.

    :param call: With all the data as one batch.
    :param modules: Those that are in training mode, on which the plan depends.
    """
    model, kept = recall(call.guide).get("plans", (None, {}))
    is_plain_prediction = request.predicts and not (request.past or request.locates)
    arguments = list(leaves_in((call.args, call.kwargs)))
    are_plain = all(isinstance(item, Tensor | int | float | str | None) for item in arguments)
    if not (model is call.model and is_plain_prediction and are_plain):
        return {}

    forms = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in arguments]
    options = vars(request) | {"keep": type(request.keep), "new_groups": {**request.new_groups}}
    modes = [id(module) for module in modules], torch.is_inference_mode_enabled()
    key = repr((forms, list(call.kwargs), options, modes))
    kept[key] = kept.pop(key, {})  # which moves it to the end, as the latest
    if len(kept) > _MOST_KEPT_PLANS:
        del kept[next(iter(kept))]
    return kept[key]
