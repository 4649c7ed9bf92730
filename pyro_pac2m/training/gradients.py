"""One step of any Pyro loss, as in ``SVI.step``, but safe from numbers that are not finite."""

import math
from typing import Any

import torch
from pyro import poutine
from pyro.infer import ELBO
from torch import Tensor

from pyro_pac2m._runtime.autograd import has_hooks
from pyro_pac2m.losses import PointwiseLoss
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.run import params_in
from pyro_pac2m.training.updates import Update


class NotFinite(FloatingPointError):
    """A step's loss is NaN, or its gradient is not finite. The parameters have not changed."""


def take_step(
    loss: Any, call: Call, update: Update, named_params: dict[str, Tensor], weight: float
) -> float:
    """Compute the loss and its gradient, update the parameters, and return the loss.

    :param named_params: Gains the parameters that the step has used.
    :param weight: What the call counts for among the batches, for an optimiser that takes that.
    """
    compiled = loss.stepper.compiled_step(call) if _is_compiled(loss) else None
    if compiled is None:
        value, used = loss_and_grads(loss, call)
    else:
        value, used = compiled.value, compiled.params
    named_params.update(used)
    params = list(dict.fromkeys(used.values()))
    try:
        if compiled is not None and update.takes_gradients and not any(map(has_hooks, params)):
            update.apply(params, compiled.gradients[: len(params)], weight)  # which are finite
        else:
            if compiled is not None:
                compiled.backward(loss.retain_graph)
            _check_finite(value, used)
            update(params, weight)
        torch.clear_autocast_cache()  # or autocast would go on using the old values
    finally:
        for param in params:
            param.grad = None
    return value


def loss_and_grads(loss: Any, call: Call) -> tuple[float, dict[str, Tensor]]:
    """Add the gradient to ``.grad``. Returns the loss, and by name the parameters that it used."""
    model, guide, args, kwargs = call
    with poutine.trace(param_only=True) as traced:
        if _is_compiled(loss):  # its graph has declined this step
            value: Any = loss.stepper.eager_step(
                call, backward=True, retain_graph=loss.retain_graph
            )[1]
        elif isinstance(loss, ELBO):
            value = loss.loss_and_grads(model, guide, *args, **kwargs)  # type: ignore[attr-defined]
        else:
            value = loss(model, guide, *args, **kwargs)
            value.backward(retain_graph=getattr(loss, "retain_graph", None))
    value = value[0] if isinstance(value, tuple) else value
    return value.item() if isinstance(value, Tensor) else float(value), params_in(traced.trace)


def _is_compiled(loss: Any) -> bool:
    """A subclass with its own ``loss_and_grads`` must be called, and then compiles by itself."""
    is_ours = getattr(type(loss), "loss_and_grads", None) is PointwiseLoss.loss_and_grads
    return is_ours and loss.compile


def _check_finite(value: float, params: dict[str, Tensor]) -> None:
    if math.isnan(value):
        raise NotFinite("the loss is NaN")
    # Each of these is NaN if the gradient is not finite. Their sum needs one read from the device.
    zeros = {name: (p.grad * 0).sum() for name, p in params.items() if p.grad is not None}
    if sum(zeros.values()) != 0:
        name = next(name for name, zero in zeros.items() if zero != 0)
        raise NotFinite(
            f"the gradient of '{name}' is not finite, as at a root or a logarithm of zero"
        )
