"""The state of torch's, NumPy's and Python's global random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


class TorchState:
    def __init__(self) -> None:
        self._cpu = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None

    def restore_torch(self) -> None:
        torch.set_rng_state(self._cpu)
        if self._cuda is not None:
            torch.cuda.set_rng_state_all(self._cuda)


class RandomState(TorchState):
    def __init__(self) -> None:
        super().__init__()
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()

    def restore(self) -> None:
        self.restore_torch()
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    def moved_outside_torch(self) -> bool:
        now: Any = np.random.get_state()
        same_numpy = now[2:] == self._numpy[2:] and now[1].tobytes() == self._numpy[1].tobytes()
        return not same_numpy or random.getstate() != self._python


@contextmanager
def preserved_random_state() -> Iterator[RandomState]:
    state = RandomState()
    try:
        yield state
    finally:
        state.restore()
