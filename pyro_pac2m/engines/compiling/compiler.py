"""Finds the graph that fits a call, makes one when that pays, and otherwise says why not."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_pac2m._runtime.messages import NotCompilable, first_line, warn
from pyro_pac2m._runtime.pyro_runtime import HANDLERS
from pyro_pac2m._runtime.random_state import TorchState
from pyro_pac2m._runtime.reachable import SCALARS
from pyro_pac2m.engines.compiling.graph import FailedExample, Graph, KnownGradients, TensorStep
from pyro_pac2m.engines.compiling.watch import Watch
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.minibatch import SeededBatches

#: Each graph takes seconds to compile. This many serve a last short batch, ``eval()`` and the like.
_MAX_GRAPHS = 8
#: After more calls in a row without a graph, the user is told. Signatures that take turns each
#: have an eager call first, and the call that then compiles one has found no graph either.
_PATIENCE = _MAX_GRAPHS + 1
#: After so many, no more graphs are tried, since looking for one adds to each step's time.
_GIVE_UP = 64
#: A graph may decline so many steps, or half of all, before it counts as useless.
_MAX_BROKEN_ASSUMPTIONS = 3


@dataclass(eq=False)
class _Entry:
    """The graphs for one signature: one for each state of the model, such as train and eval."""

    signature: list[Any]
    graphs: list[Graph] = field(default_factory=list)
    #: The state for which a graph is to be made, if it lasts for another step.
    candidate: Watch | None = None


class Compiler:
    """Keeps the graphs of one loss object, and finds or makes the one for each call.

    A call's signature is its model and guide, its arguments' shapes, and the values of those that
    are no tensors. The first call of a signature runs eagerly, and the second is compiled.
    """

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        #: The entries of the latest calls.
        self._recent: deque[_Entry] = deque(maxlen=2 * _MAX_GRAPHS)
        self._num_graphs = 0
        #: The calls in a row that have found no graph.
        self._misses = 0
        #: Whether we have stopped making graphs. Those that exist go on.
        self._is_closed = False
        self._has_warned = False
        #: How many steps have run compiled.
        self.compiled_steps = 0
        #: The graph that has declined the step that is under way.
        self._declined: Graph | None = None

    def step(
        self,
        call: Call,
        form: Any,
        weights: dict[str, float],
        make_step: Callable[[Call], TensorStep | None],
    ) -> KnownGradients | None:
        """Run the call compiled, or return None to have it run eagerly.

        :param form: Equal for steps that differ in their ``weights`` alone.
        :param make_step: Gives the function to compile, or None if it is too early for that.
        """
        self._declined = None
        if not torch.is_grad_enabled():
            return None
        others = [handler for handler in HANDLERS if not getattr(handler, "param_only", False)]
        if others and list(map(type, others)) != [SeededBatches]:
            self._warn("a Pyro handler around the step could change the model")
            return None
        tensors: list[Tensor] = []
        objects: list[Any] = []
        signature = [call.model, call.guide, form, len(others), *_global_settings()]
        try:
            _take_apart((call.args, call.kwargs), signature, tensors, objects)
            graph, entry = self._find(signature)
            if entry is not None and (step := make_step(call)) is not None:
                graph = self._compile(entry, step, call, weights, tensors, [form, *objects])
            result = None if graph is None else self._run(graph, call, tensors, weights)
        except Exception as error:
            # Torch's tracer and compiler raise many classes. No gradient has been touched, and the
            # eager step that follows is always right, and raises any fault of the model's own.
            self._entries, self._is_closed = [], True
            self._warn(str(error) if isinstance(error, NotCompilable) else _failure(error))
            return None
        return result

    def excuse_step(self) -> None:
        """The step ran eagerly because of an invalid particle, which is no fault of its graph."""
        if self._declined is not None:
            self._declined.misses -= 1
        self._declined = None

    def _run(
        self, graph: Graph, call: Call, tensors: list[Tensor], weights: dict[str, float]
    ) -> KnownGradients | None:
        """Run the graph, or return None if it declines this step."""
        graph.runs += 1
        start = TorchState()
        if graph.runs.bit_count() == 1:  # at runs 1, 2, 4, 8 and so on
            result = graph.run_and_verify(call, tensors, weights)
        else:
            result = graph.run(tensors, weights)
        if result is None:
            # The eager step gets the same draws, and raises the real error if there is one.
            start.restore()
            graph.misses, self._declined = graph.misses + 1, graph
            if graph.misses > max(_MAX_BROKEN_ASSUMPTIONS, graph.runs // 2):
                raise NotCompilable(
                    "the model reads a tensor's value in Python, and that value changes"
                )
            return None
        graph.announce_params()
        self._misses = 0
        self.compiled_steps += 1
        return result

    def _find(self, signature: list[Any]) -> tuple[Graph | None, _Entry | None]:
        """The graph that fits, or else the entry to compile for, or neither."""
        entry = next((entry for entry in self._entries if entry.signature == signature), None)
        self._recent.append(entry or _Entry(signature))
        change: str | None = "the shape or value of an argument"
        for graph in entry.graphs if entry else ():
            change = graph.change()
            if change is None:
                return graph, None
        if self._is_closed:
            return None, None
        self._misses += 1
        if self._misses > _PATIENCE or self._num_graphs == _MAX_GRAPHS:
            cure = "pass what changes as a tensor argument, and pad batches to one size"
            self._warn(f"{change} keeps changing ({cure})")
            self._is_closed = self._misses > _GIVE_UP or self._num_graphs == _MAX_GRAPHS
        if entry is None:  # its first step is eager, and initialises and checks the model
            self._entries.append(self._recent[-1])
            unused = [entry for entry in self._entries if not entry.graphs]
            self._entries = [e for e in self._entries if e.graphs or e in unused[-_GIVE_UP:]]
        is_due = entry is not None and not self._is_closed and self._recurs_enough(entry)
        return None, entry if is_due else None

    def _recurs_enough(self, entry: _Entry) -> bool:
        """False among more signatures than there can be graphs, unless this is the usual one.

        Batches of random sizes repeat a size now and then. Its graph would serve too few steps.
        """
        are_few = len(set(self._recent)) <= _MAX_GRAPHS
        return are_few or 2 * self._recent.count(entry) >= len(self._recent)

    def _compile(
        self,
        entry: _Entry,
        step: TensorStep,
        call: Call,
        weights: dict[str, float],
        tensors: list[Tensor],
        objects: list[Any],
    ) -> Graph | None:
        """Make a graph for the entry, or return None if it is too early for that.

        :param objects: The arguments that are neither tensors nor scalars, which must be watched.
        """
        # After a change, wait for one eager step: a value that changes on each is not worth it.
        watch = entry.candidate
        if watch is None or watch.change() is not None:
            try:
                watch = entry.candidate = Watch(lambda: step(call, weights), call, objects)
            except NotCompilable:
                raise
            except Exception:  # from the model, so the eager step mends it or raises it again
                self._postpone()
                return None
            if entry.graphs:
                return None
        try:
            entry.graphs.insert(0, Graph(step, call, weights, tensors, watch))
        except FailedExample:
            self._postpone()
            return None
        entry.candidate = None
        self._num_graphs += 1
        return entry.graphs[0]

    def _postpone(self) -> None:
        """Do not count this call as a miss, since its trial step has failed.

        That happens on an invalid particle or a cleared parameter store. The eager step mends or
        reports it, and it is no sign that the call keeps changing.
        """
        self._misses -= 1

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"compile=True is set, but steps run eagerly, because {reason}.")


def _global_settings() -> list[Any]:
    """The settings of torch and Pyro that a graph bakes in."""
    return [
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        dist.is_validation_enabled(),
        *map(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")),
    ]


def _failure(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)
    return f"compilation failed ({type(cause).__name__}: {first_line(cause)})"


class _Same:
    """Equal to nothing but a wrapper of the same object."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.item is self.item


def _take_apart(
    value: Any, signature: list[Any], tensors: list[Tensor], objects: list[Any]
) -> None:
    """Add an argument's form to ``signature``, and its tensors and other objects to those lists."""
    if isinstance(value, Tensor):
        if value.layout is not torch.strided:
            raise NotCompilable("an argument is a sparse tensor")
        tensors.append(value)
        signature += (value.shape, value.stride(), value.dtype, value.device, value.requires_grad)
    elif type(value) in (tuple, list, dict):
        is_dict = type(value) is dict
        signature += (type(value), list(value) if is_dict else len(value))
        for item in value.values() if is_dict else value:
            _take_apart(item, signature, tensors, objects)
    elif isinstance(value, SCALARS):
        signature += (type(value), value)
    else:
        signature.append(_Same(value))
        objects.append(value)
