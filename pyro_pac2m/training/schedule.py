"""The arguments that say how long to train, and with which optimiser."""

from typing import Any

from pyro.optim import PyroOptim

from pyro_pac2m._runtime.arguments import checked_count, checked_number
from pyro_pac2m._runtime.pyro_runtime import fresh_copy
from pyro_pac2m.training.auto import MAX_STEPS, AutoUpdate
from pyro_pac2m.training.updates import Adam, PyroUpdate, TorchUpdate, Update


class Schedule:
    """Checks those arguments of ``fit``, and makes the optimiser that they ask for."""

    def __init__(self, num_steps: Any, optim: Any, lr: Any, final_lr: Any) -> None:
        self.is_auto, self._optim = isinstance(num_steps, str), optim
        if self.is_auto and num_steps != "auto":
            raise ValueError(f'num_steps must be an integer or "auto", not {num_steps!r}.')
        self.max_steps = MAX_STEPS if self.is_auto else checked_count("num_steps", num_steps)
        options = {"optim": optim, "lr": lr, "final_lr": final_lr}
        given = [name for name, value in options.items() if value is not None]
        if self.is_auto and given:
            raise ValueError(
                f'num_steps="auto" chooses its own optimiser and rates, so it cannot use '
                f"{given[0]}. Leave that out, or give a number of steps."
            )
        if optim is not None and len(given) > 1:
            raise ValueError(
                "lr and final_lr set the default optimiser. With optim, set them there."
            )
        if not (optim is None or callable(optim)):
            raise TypeError(
                "optim must be a pyro.optim optimiser, or a function that builds a torch one, such "
                f"as `lambda params: torch.optim.Adam(params)`. Got {type(optim)}."
            )
        self._lr = checked_number("lr", 0.01 if lr is None else lr)
        self._final_lr = self._lr if final_lr is None else checked_number("final_lr", final_lr)
        if min(self._lr, self._final_lr) <= 0:
            raise ValueError(f"lr and final_lr must be above zero, not {lr} and {final_lr}.")

    @property
    def known_steps(self) -> int | None:
        """The number of steps, if that is known beforehand."""
        return None if self.is_auto else self.max_steps

    def update(self, is_fresh: bool = True) -> Update:
        """An optimiser for one fit. Unless ``is_fresh``, a Pyro one goes on from its state."""
        if self.is_auto:
            return AutoUpdate()
        if self._optim is None:
            decay = (self._final_lr / self._lr) ** (1 / max(1, self.max_steps - 1))
            return Adam(self._lr, decay)
        if isinstance(self._optim, PyroOptim):
            return PyroUpdate(fresh_copy(self._optim) if is_fresh else self._optim)
        return TorchUpdate(self._optim)
