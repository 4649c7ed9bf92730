"""One compiled step, and its checks against the eager one."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from pyro_pac2m._runtime.autograd import leaves_of, quiet_gradients
from pyro_pac2m._runtime.invalid import is_invalid_here
from pyro_pac2m._runtime.messages import NotCompilable
from pyro_pac2m._runtime.pyro_runtime import HANDLERS
from pyro_pac2m._runtime.random_state import TorchState
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m._runtime.tensors import map_tensors
from pyro_pac2m.engines.compiling.capture import capture
from pyro_pac2m.engines.compiling.kernel import Kernel
from pyro_pac2m.engines.compiling.watch import Watch
from pyro_pac2m.engines.precision import COARSE_ROUNDING, is_coarse
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.minibatch import SeededBatches

#: From a call and weights to a loss, tensors to report, and conditions that must hold.
TensorStep = Callable[[Call, dict[str, Any]], tuple[Tensor, list[Tensor], list[Tensor]]]

#: The relative errors to allow a graph's loss and gradients. Inductor fuses and reorders sums, so
#: these are looser than the guard's. A stale graph is off by far more.
_LOSS_ERROR, _GRADIENT_ERROR = 1e-4, 0.01
_COARSE_GRADIENT_ERROR = 0.1
#: A gradient near zero may be off by this share of what the loss may.
_GRADIENT_FLOOR = 0.1


@dataclass
class KnownGradients:
    """The result of a compiled step: a loss whose gradients are already known."""

    #: The loss as a number.
    value: float
    #: The graph's first output, whose second entry is the loss.
    summary: Tensor
    #: The tensors that the step reports beside its loss.
    reported: list[Tensor]
    #: The tensors that need a gradient, and those gradients.
    inputs: list[Tensor]
    gradients: list[Tensor]
    #: The first of the inputs, which are Pyro's parameters, by name.
    params: dict[str, Tensor]

    def backward(self, retain_graph: bool | None) -> None:
        """Add the gradients to ``.grad``, through any hooks."""
        torch.autograd.backward(self.inputs, self.gradients, retain_graph=retain_graph)

    def differentiable_loss(self) -> Tensor:
        """The loss as a tensor with these gradients."""
        return _WithGradients.apply(self.summary[1], self.gradients, *self.inputs)


class _WithGradients(torch.autograd.Function):
    """Attaches known gradients to a loss, so that ``backward()`` passes them on."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(outer * gradient for gradient in ctx.gradients)


class FailedExample(Exception):
    """The eager step, from which the graph was to be traced, has failed on these draws."""


class Graph:
    """One step, traced and compiled for one signature and one state of the model.

    Its inputs are the parameters, the tensor arguments (trainable ones first), the loss's weights,
    and the rows that a comparison gives each subsampled plate.

    :param step: The function to compile. ``call`` and ``weights`` are its example.
    :param tensors: The tensors among the call's arguments.
    :param watch: The Python state that the graph is made for.
    """

    def __init__(
        self,
        step: TensorStep,
        call: Call,
        weights: dict[str, float],
        tensors: list[Tensor],
        watch: Watch,
    ) -> None:
        #: How many steps it has been given, and how many of those it has declined.
        self.runs = self.misses = 0
        self._watch = watch
        self._step, self._weights = step, weights
        #: The places of the tensor arguments, with those that need a gradient first.
        self._order = sorted(range(len(tensors)), key=lambda i: not tensors[i].requires_grad)

        def rebuild(arguments: list[Tensor]) -> Call:
            in_order = (arguments[self._order.index(i)] for i in range(len(arguments)))
            return Call(
                call.model,
                call.guide,
                *map_tensors(lambda _: next(in_order), (call.args, call.kwargs)),
            )

        # Copies, so that an argument is not mistaken for the same tensor in a closure.
        arguments = [_cut(tensors[i]) for i in self._order]
        try:
            with sandbox(call):
                example = step(rebuild(arguments), weights)[0]
        except Exception as error:  # from the model, so the eager step mends it or raises it again
            raise FailedExample from error
        self._params = [p for p in leaves_of([example]) if all(p is not a for a in arguments)]
        names = {param: name for name, param in watch.params.items()}
        self._params.sort(key=lambda param: param not in names)
        self._named = {names[param]: param for param in self._params if param in names}
        if not self._params:
            raise NotCompilable("the loss has no parameter to train")
        self._num_differentiable = len(self._params) + sum(t.requires_grad for t in tensors)
        self._weight_tensors = [example.new_tensor(w) for w in self._weights.values()]
        first, last = len(self._params), len(self._params) + len(arguments)

        batches = SeededBatches.active()
        self._plates = dict(batches.drawn) if batches else {}

        def flat_step(inputs: list[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
            given_weights, rows = inputs[last : last + len(weights)], inputs[last + len(weights) :]
            if batches:
                batches.indices.update(zip(self._plates, rows, strict=True))
            return step(rebuild(inputs[first:last]), dict(zip(weights, given_weights, strict=True)))

        with sandbox(call):
            carried = [slot.now() for slot in watch.rewritten]
            inputs = [*self._params, *arguments, *self._weight_tensors, *self._rows()]
            graph = capture(flat_step, inputs, self._num_differentiable)
        _refuse_carried_tensors(graph, watch, carried)
        self._kernel = Kernel(graph, self._params, inputs[first:])
        self._param_sites = [_param_site(name, param) for name, param in watch.params.items()]

    def change(self) -> str | None:
        """What has changed since the graph was captured, if anything."""
        return self._watch.change() if self._kernel.fits() else "a tensor's shape, dtype or device"

    def run(self, tensors: list[Tensor], weights: dict[str, float]) -> KnownGradients | None:
        """The step, or None if something that the graph assumes does not hold for it."""
        if weights != self._weights:
            self._weights = weights
            for tensor, weight in zip(self._weight_tensors, weights.values(), strict=True):
                tensor.fill_(weight)
        arguments = [tensors[i] for i in self._order]
        try:
            summary, *rest = self._kernel(arguments + self._weight_tensors + self._rows())
        except RuntimeError as error:
            if is_invalid_here(error):  # such as a failed factorisation, for the eager step to mend
                return None
            raise
        count = self._num_differentiable
        holds, value = summary.tolist()
        if not holds:
            return None
        inputs = (self._params + arguments)[:count]
        return KnownGradients(value, summary, rest[count:], inputs, rest[:count], self._named)

    def _rows(self) -> list[Tensor]:
        """This step's seeded minibatch for each subsampled plate."""
        batches = SeededBatches.active() if self._plates else None
        return [batches.rows(*plate) for plate in self._plates.items()] if batches else []

    def announce_params(self) -> None:
        """Add the parameters to SVI's trace, from which it learns what to step."""
        handler: Any
        for handler in HANDLERS:
            for site in self._param_sites if hasattr(handler, "trace") else ():
                handler.trace.add_node(site["name"], **site)

    def run_and_verify(
        self, call: Call, tensors: list[Tensor], weights: dict[str, float]
    ) -> KnownGradients | None:
        """:meth:`run`, which raises :class:`NotCompilable` unless the eager step agrees."""
        start = TorchState()
        known = self.run(tensors, weights)
        if known is None:
            return None
        with sandbox(call, start):
            loss, reported, _ = self._step(call, weights)
            expected = quiet_gradients(loss, known.inputs)
        if _differs(known, loss, reported, expected):
            start.restore()
            raise NotCompilable(
                "the compiled step no longer matches the eager one, so the model reads some state "
                "that the graph has frozen, or a torch before 2.13 has reordered its random draws"
            )
        return known


def _refuse_carried_tensors(graph: GraphModule, watch: Watch, carried: list[Any]) -> None:
    """Raise if the graph has read what the run before it left in a slot that each run rewrites."""
    constants = {id(t) for t in (*graph.buffers(), *graph.parameters(), *vars(graph).values())}
    for slot, value in zip(watch.rewritten, carried, strict=True):
        if isinstance(value, Tensor) and id(value) in constants:
            raise NotCompilable(f"the model carries '{slot.key}' from one run to the next")


def _differs(
    known: KnownGradients, loss: Tensor, reported: list[Tensor], gradients: Sequence[Tensor]
) -> bool:
    """Whether the graph's step is further from the eager step's results than rounding explains."""
    is_rough = is_coarse(loss)
    # Terms that cancel in the loss still round. Rows of particles are averaged.
    sizes = [t.abs().sum() / (len(t) if t.dim() > 1 else 1) for t in (loss.detach(), *reported)]
    rounding = (COARSE_ROUNDING if is_rough else _LOSS_ERROR) * (1 + float(max(sizes)))
    if abs(known.value - loss.item()) > rounding:
        return True
    relative = _COARSE_GRADIENT_ERROR if is_rough else _GRADIENT_ERROR
    return any(
        (got - want).norm() > relative * want.norm() + _GRADIENT_FLOOR * rounding
        for got, want in zip(known.gradients, gradients, strict=True)
    )


def _cut(tensor: Tensor) -> Tensor:
    """The same numbers as a new leaf, which needs a gradient if the tensor does."""
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _param_site(name: str, param: Tensor) -> dict[str, Any]:
    """A trace's node for a parameter. SVI reads nothing of its value but ``unconstrained``."""
    value: Any = torch.empty(0)
    value.unconstrained = weakref.ref(param)
    return {"name": name, "type": "param", "value": value}
