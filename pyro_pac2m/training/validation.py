"""Scores held-out data during a fit, and keeps the parameters that did best."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from pyro_pac2m._runtime.invalid import is_invalid_here, without_validation
from pyro_pac2m._runtime.messages import is_out_of_memory
from pyro_pac2m._runtime.sandbox import Quiet
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.points.call import Call
from pyro_pac2m.scoring.densities import Scores
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.stream import Stream, needs_past
from pyro_pac2m.training.snapshot import Snapshot

#: The draws of a score. Since they are always the same, a few serve to rank the checkpoints.
_DRAWS = 200


class Validation:
    """Uses the same draws at every check, so that only the parameters move the score.

    :param data: The held-out data, in any form that ``fit`` takes.
    :param train: The training data, which set the order of the columns.
    :param patience: After so many checks without a better score, it has stalled.
    :param keeps_best: Whether to keep the best parameters, as it always does with a patience.
    """

    def __init__(
        self, data: Any, train: Batches, request: Request, patience: int | None, keeps_best: bool
    ) -> None:
        Batches(data, "validation", False)  # refuses what is no data, before any training
        self.keeps_best = keeps_best or patience is not None
        self._data, self._train = data, train
        self._request, self._patience = request, patience
        self._stream: Stream | None = None
        self._last, self._best, self._at_start = math.nan, -math.inf, -math.inf
        self._checks_since_best, self._saved = 0, Snapshot(())

    def afresh(self) -> "Validation":
        """For another training on the same data."""
        data = self._data if self._stream is None else self._stream.batches.source
        return Validation(data, self._train, self._request, self._patience, self.keeps_best)

    @property
    def has_stalled(self) -> bool:
        """Whether the patience has run out."""
        return self._patience is not None and self._checks_since_best >= self._patience

    @property
    def is_finite(self) -> bool:
        """Whether the parameters that the fit ends with have a finite score."""
        return math.isfinite(self._best if self.keeps_best else self._last)

    @property
    def prefers_start(self) -> bool:
        """Whether no checkpoint has beaten the values that the fit was given."""
        return self._best == self._at_start

    def check(self, call: Call, state: Iterable[Tensor]) -> float:
        """The score per point now. If it is the best so far, the ``state`` is kept."""
        score = self._last = self._score(call)
        if math.isfinite(self._best):  # until then, none could have been better
            self._checks_since_best += 1
        if score > self._best:
            self._best, self._checks_since_best = score, 0
            if self.keeps_best:
                self._saved = Snapshot(state)
        return score

    def check_start(self, call: Call, state: Iterable[Tensor]) -> None:
        """Make the values that the fit was given a checkpoint, unless they overflow."""
        try:
            with Quiet(), without_validation():
                self.check(call, state)
        except Exception as error:
            if not is_invalid_here(error):
                raise
        self._at_start = self._best

    def beats_start(self, call: Call) -> bool:
        """Whether the present values score better than those that the fit was given."""
        return self._score(call) > self._at_start

    def restore_best(self) -> None:
        """Put back the parameters and running statistics of the best check, if they were kept."""
        self._saved.restore()

    def open(self, call: Call) -> Stream:
        """Read the held-out data and try the model on them, unless that has been done."""
        if self._stream is None:
            train = self._train
            batches = Batches(self._data, "validation", train.convert, dict(train.columns)).fixed()
            try:
                self._stream = self._new_stream(call, batches)
            except (IndexError, RuntimeError, ValueError) as error:
                if is_out_of_memory(error):
                    raise
                reason = f"The model fails on validation. {_shapes(call, batches)}\n{error}"
                raise ValueError(reason) from error
        return self._stream

    def _score(self, call: Call) -> float:
        stream = self.open(call)
        stream.feed(scores := Scores(stream))
        return float(scores.summary()[0].mean())

    def _new_stream(self, call: Call, batches: Batches) -> Stream:
        stream = partial(
            Stream, call.model, call.guide, batches, _DRAWS, seed=0, warns_of_invalid=False
        )
        if (latent := needs_past(call, self._request)) is None:
            return stream(self._request)
        try:
            return stream(replace(self._request, past=self._train.single))
        except ValueError as error:
            raise ValueError(
                f"The validation data cannot borrow the training points' '{latent}'. For a "
                "time series, pass the training data followed by their future as validation. For "
                "new and unrelated points, call evaluate with from_prior in a callback instead."
            ) from error


def _shapes(call: Call, batches: Batches) -> str:
    held = Call(call.model, call.guide, *batches.first(0)).shapes()
    return f"The shapes in validation are {list(held)}, and in training {list(call.shapes())}."
