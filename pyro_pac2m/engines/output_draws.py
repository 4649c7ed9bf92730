"""Decides which Bayesian layers may draw their outputs in place of their weights.

The rows then share no weights. A point's bound depends on that point's distribution alone, so the
loss keeps its expected value if no point reads two rows of the layer. No shape shows that: the rows
of a matrix may be tokens, or pass through a batch norm. So one run is followed.
"""

from collections.abc import Hashable

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_pac2m._runtime.pyro_runtime import HANDLERS
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.points.analysis import analyse
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.enumeration import sum_out
from pyro_pac2m.points.minibatch import Minibatch
from pyro_pac2m.points.points import assemble
from pyro_pac2m.points.roles import Selection, assign_roles
from pyro_pac2m.points.run import RunSetup
from pyro_pac2m.points.sites import aligned
from pyro_pac2m.points.tape import MANY, Tape


class OutputDraws(Messenger):
    """A handler that tells each Bayesian layer whether it may draw its outputs.

    Until :meth:`decide` is called, the answer is no.
    """

    def __init__(self) -> None:
        super().__init__()
        #: The layers that have asked before the decision.
        self._asked: set[Hashable] = set()
        self._answers: dict[Hashable, bool] | None = None

    @staticmethod
    def active() -> "OutputDraws":
        """The one that this run has, or else one that says no."""
        return next((h for h in HANDLERS if isinstance(h, OutputDraws)), None) or OutputDraws()

    def allows(self, layer: Hashable) -> bool:
        """Whether the layer may draw its outputs. If that is news, the runner must choose again."""
        if self._answers is None:
            self._asked.add(layer)
            return False
        if layer not in self._answers:
            raise RuntimeError("the model now uses other Bayesian layers")
        return self._answers[layer]

    def note(self, layer: Hashable, output: Tensor | None) -> None:
        """Hear of a use of a layer's weights: their ``output``, or None if other code has them."""

    def decide(self, setup: RunSetup, call: Call, selection: Selection) -> None:
        """Answer the layers that have asked, for the points that ``selection`` makes."""
        self._answers = {}
        if not self._asked:
            return
        description, tape = analyse(setup, call), Tape()
        with sandbox(call), Minibatch(), torch.no_grad(), _Uses(tape, self._asked) as uses, tape:
            sites = sum_out(aligned(setup.run_until_known(call).sites), 1)
            points = assemble(assign_roles(sites, description, selection), 1)
        terms = [t for t in (points.log_lik, points.kl, points.outside_points) if t is not None]
        for layer in self._asked:
            is_followed = uses.are_followed.get(layer, False)
            owners = tape.owners(layer, 0, terms) if is_followed else []
            self._answers[layer] = is_followed and not any((rows == MANY).any() for rows in owners)


class _Uses(OutputDraws):
    """Has the tape follow the rows of each layer, for as long as that is its only use."""

    def __init__(self, tape: Tape, layers: set[Hashable]) -> None:
        super().__init__()
        self._tape, self._layers = tape, layers
        self.are_followed: dict[Hashable, bool] = {}

    def note(self, layer: Hashable, output: Tensor | None) -> None:
        if layer in self._layers:
            is_first = layer not in self.are_followed
            self.are_followed[layer] = is_first and output is not None
            if is_first and output is not None:
                self._tape.follow(layer, output.view(-1, output.shape[-1]))
