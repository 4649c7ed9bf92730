"""The record of a fit's stages, which ``Fit.stages`` shows."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any

import pandas as pd

PREPARE, OPTIMUM, TRAIN, MEANS, CHECK = "prepare", "optimum", "train", "keep the means", "check"


@dataclass
class Stage:
    """What became of one stage."""

    name: str
    #: "done"; "skipped" where the model or an argument leaves no use for it; or "failed".
    status: str = "done"
    #: For the training its steps, and for the other stages their runs of the model's particles.
    steps: int = 0
    seconds: float = 0.0
    #: How it was done, or why it was not.
    note: str = ""

    def end(self, status: str, note: str) -> None:
        """Say how it has ended."""
        self.status, self.note = status, note


class Stages:
    """Gives the time and the evaluations to the stage that is under way."""

    def __init__(self, bar: Any) -> None:
        self._stages = {name: Stage(name) for name in (PREPARE, OPTIMUM, TRAIN, MEANS, CHECK)}
        self._bar = bar
        self._current: Stage | None = None

    def __getitem__(self, name: str) -> Stage:
        return self._stages[name]

    @contextmanager
    def running(self, name: str) -> Iterator[Stage]:
        """The block belongs to this stage, also if it lies within the block of another."""
        outer, stage, began = self._current, self._stages[name], time.perf_counter()
        self._current = stage
        self._bar.set_description_str(name, refresh=False)
        try:
            yield stage
        finally:
            seconds = time.perf_counter() - began
            stage.seconds += seconds
            if outer is not None:
                outer.seconds -= seconds
                self._bar.set_description_str(outer.name, refresh=False)
            self._current = outer

    def tick(self) -> None:
        """Count one step or evaluation."""
        if self._current is not None:
            self._current.steps += 1
        if self._bar.total is None or self._current is self._stages[TRAIN]:
            self._bar.update()

    def show(self, scores: dict[str, float]) -> None:
        """Put a checkpoint's scores on the progress bar."""
        self._bar.set_postfix({name: f"{x:.3f}" for name, x in scores.items()}, refresh=False)

    def seconds_without(self, name: str) -> float:
        """The time of all the other stages."""
        return sum(stage.seconds for stage in self._stages.values() if stage.name != name)

    def as_tuples(self) -> tuple[tuple[Any, ...], ...]:
        """As plain data, for a fit to store."""
        return tuple(astuple(stage) for stage in self._stages.values())


def table_of(stages: Iterable[tuple[Any, ...]]) -> pd.DataFrame:
    """The frame for what :meth:`Stages.as_tuples` gave."""
    columns = ["stage", "status", "steps", "seconds", "note"]
    return pd.DataFrame(list(stages), columns=columns).set_index("stage")
