"""The log joint as the diagnosis reads it: of the points that count, around the guide's centre."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_pac2m.scoring.stream import Stream
from pyro_pac2m.tools.joint.log_joint import LogJoint, Piece, SiteComesAndGoes

#: So many of the guide's draws give its centre, which the test then refits.
_CENTRE_DRAWS = 100


class CannotApply(Exception):
    """Why the test does not apply to this model."""


@dataclass(frozen=True)
class Latent:
    """A continuous latent's place in the vector of all of them."""

    name: str
    #: Its unconstrained shape, and whether each such element stands for one of its own.
    shape: torch.Size
    is_elementwise: bool
    span: slice


class Part(NamedTuple):
    """Some points under some rows of a table. All tensors are on the CPU."""

    piece: Piece
    #: Which of the points that count.
    points: slice
    #: ``[rows, points]``, and ``[rows]``, which only the first batch has.
    log_lik: Tensor
    log_prior: Tensor


class Surface:
    """Each point's log-likelihood, as a function of the unconstrained latents.

    The model's own parameters keep their values, and discrete latents keep one draw of the guide.

    :param stream: That of the score, whose points these are.
    """

    def __init__(self, stream: Stream) -> None:
        plan, selection = stream.plan, stream.request.selection
        self._joint = joint = LogJoint(
            *stream.pair, stream.batches, plan, selection, as_scored=True
        )
        try:
            draws = joint.draw_guide(_CENTRE_DRAWS)
        except SiteComesAndGoes as error:
            raise CannotApply(f"only some draws have '{error.name}'") from error
        if not joint.columns.size:
            raise CannotApply("the guide draws no continuous latent")
        self.latents = [
            Latent(name, joint.columns.examples[name].shape, self._is_elementwise(name), span)
            for name, span in joint.columns.spans().items()
        ]
        #: The guide's spread and centre.
        self.spread, self.centre = torch.std_mean(draws, 0)
        weights = [piece.points.weight.detach().cpu() for piece in joint.pieces(self.centre[None])]
        self._is_counted = torch.cat(weights) > 0
        #: For each point that counts, how many times it does.
        self.weights = torch.cat(weights).double()[self._is_counted]

    def parts(self, table: Tensor, unit: int = 1) -> Iterator[Part]:
        """All the points under all the rows of the table, which come in multiples of ``unit``."""
        for piece in self._joint.pieces(table, unit):
            log_lik, is_counted = piece.points.log_lik.cpu(), self._is_counted[piece.span]
            log_lik = log_lik if is_counted.all() else log_lik[:, is_counted]
            start = int(self._is_counted[: piece.span.start].sum())
            yield Part(piece, slice(start, start + log_lik.shape[1]), log_lik, piece.log_prior())

    def _is_elementwise(self, name: str) -> bool:
        transform = self._joint.columns.bijection(name, self._joint.plan.supports[name])
        return getattr(transform, "base_transform", transform).codomain.event_dim == 0
