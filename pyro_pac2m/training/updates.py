"""Optimisers that take whichever parameters a step has used, and the arguments that choose one."""

from collections.abc import Callable
from operator import is_
from typing import Any

import torch
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adam import adam
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from pyro_pac2m._runtime.adam import fused_adam
from pyro_pac2m._runtime.arguments import checked_count, checked_number

#: Without ``"auto"``, the number of steps and the learning rate unless they are given.
_DEFAULT_STEPS, _DEFAULT_RATE = 2000, 0.01


class Update:
    """Moves parameters along their gradients."""

    #: Whether it has :meth:`apply`, which spares a compiled step the way through ``.grad``.
    takes_gradients = True

    def __call__(self, params: list[Tensor], weight: float) -> None:
        """One update from the parameters' ``.grad``.

        :param weight: What this batch counts for. It is one, but for a short batch under "auto".
        """
        used = [param for param in params if param.grad is not None]
        self.apply(used, [p.grad.to_dense() for p in used], weight)  # type: ignore[union-attr]

    def apply(self, params: list[Tensor], gradients: list[Tensor], weight: float = 1.0) -> None:
        """One update from these gradients."""
        raise NotImplementedError

    def watch(self, score: float) -> None:
        """Take in a checkpoint's score, of which more is better."""


class Adam(Update):
    """torch's fused Adam, with a rate that changes by the factor ``decay`` on each step."""

    def __init__(self, lr: float, decay: float = 1.0, beta2: float = 0.999) -> None:
        self.lr, self._decay = lr, decay
        self._options: Any = {"beta1": 0.9, "beta2": beta2, "eps": 1e-8, "weight_decay": 0.0}
        self._options |= {"amsgrad": False, "maximize": False}
        self._states: dict[Tensor, tuple[Tensor, Tensor, Tensor]] = {}
        self._select([])

    def apply(self, params: list[Tensor], gradients: list[Tensor], weight: float = 1.0) -> None:
        if len(params) != len(self._params) or not all(map(is_, params, self._params)):
            self._select(params)
        means, squares, steps = self._selected
        state: Any = params, gradients, means, squares, [], steps
        with torch.no_grad():
            if fused_adam and self._can_fuse and all(map(Tensor.is_contiguous, gradients)):
                self._counts.add_(1.0)
                fused_adam(*state, lr=self.lr, **self._options)
            else:
                adam(*state, lr=self.lr, **self._options)
        self.lr *= self._decay

    def _select(self, params: list[Tensor]) -> None:
        for param in params:
            if param not in self._states:
                step = torch.zeros((), dtype=torch.float32, device=param.device)
                self._states[param] = (torch.zeros_like(param), torch.zeros_like(param), step)
        self._can_fuse = len({(param.dtype, param.device) for param in params}) == 1 and all(
            p.is_contiguous() and p.is_floating_point() and (p.is_cpu or p.is_cuda) for p in params
        )
        if self._can_fuse:  # the step counts become views of one tensor, to rise together
            self._counts = torch.stack([self._states[param][2] for param in params])
            for param, step in zip(params, self._counts, strict=True):
                self._states[param] = (*self._states[param][:2], step)
        self._params = params
        self._selected = [[self._states[param][i] for param in params] for i in range(3)]


class TorchUpdate(Update):
    """Builds a torch optimiser or scheduler once the parameters exist, and adds later ones."""

    takes_gradients = False

    def __init__(self, build: Callable[[list[Tensor]], Any]) -> None:
        self._build, self._known = build, set[Tensor]()
        self._optimiser: Any = None
        self._scheduler: Any = None

    def __call__(self, params: list[Tensor], weight: float) -> None:
        if new := [param for param in params if param not in self._known]:
            self._add(new)
        if self._optimiser is not None:
            self._optimiser.step()
        if not (self._scheduler is None or isinstance(self._scheduler, ReduceLROnPlateau)):
            self._scheduler.step()

    def watch(self, score: float) -> None:
        _report([self._scheduler], score)

    def _add(self, params: list[Tensor]) -> None:
        if self._scheduler is not None:
            raise ValueError(
                "optim has built a torch scheduler, which cannot take in the parameters that first "
                "appear after step 0. Use a scheduler from pyro.optim."
            )
        self._known.update(params)
        if self._optimiser is not None:
            self._optimiser.add_param_group({"params": params})
            return
        self._optimiser = built = self._build(params)
        if isinstance(built, LRScheduler):
            self._optimiser, self._scheduler = built.optimizer, built
        elif not (isinstance(built, Optimizer) or hasattr(built, "step")):
            raise TypeError(f"optim must return a torch optimiser or scheduler, not {built!r:.80}.")


class PyroUpdate(Update):
    """An optimiser or scheduler from ``pyro.optim``."""

    takes_gradients = False

    def __init__(self, optim: PyroOptim) -> None:
        self._optim = optim

    def __call__(self, params: list[Tensor], weight: float) -> None:
        optim = self._optim
        optim(params)
        if isinstance(optim, PyroLRScheduler) and not any(
            isinstance(scheduler, ReduceLROnPlateau) for scheduler in optim.optim_objs.values()
        ):
            optim.step()

    def watch(self, score: float) -> None:
        _report(self._optim.optim_objs.values(), score)


def _report(schedulers: Any, score: float) -> None:
    for scheduler in schedulers:
        if isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step(score if scheduler.mode == "max" else -score)


def schedule(num_steps: Any, optim: Any, lr: Any, final_lr: Any) -> tuple[int, Update] | None:
    """The number of steps and the optimiser that ``fit`` is asked for, or None for ``"auto"``."""
    options = {"optim": optim, "lr": lr, "final_lr": final_lr}
    given = [name for name, value in options.items() if value is not None]
    if num_steps is None:
        num_steps = _DEFAULT_STEPS if given else "auto"
    if isinstance(num_steps, str):
        if num_steps != "auto":
            raise ValueError(f'num_steps must be an integer or "auto", not {num_steps!r}.')
        if given:
            raise ValueError(
                f'num_steps="auto" chooses its own optimiser and rates, so it cannot use '
                f"{given[0]}. Leave that out, or give a number of steps."
            )
        return None
    num_steps = checked_count("num_steps", num_steps)
    if optim is None:
        lr = checked_number("lr", _DEFAULT_RATE if lr is None else lr)
        last = lr if final_lr is None else checked_number("final_lr", final_lr)
        if min(lr, last) <= 0:
            raise ValueError(f"lr and final_lr must be above zero, not {lr} and {final_lr}.")
        return num_steps, Adam(lr, (last / lr) ** (1 / max(1, num_steps - 1)))
    if len(given) > 1:
        raise ValueError("lr and final_lr set the default optimiser. With optim, set them there.")
    if not callable(optim):
        raise TypeError(
            "optim must be a pyro.optim optimiser, or a function that builds a torch one, such "
            f"as `lambda params: torch.optim.Adam(params)`. Got {type(optim)}."
        )
    return num_steps, PyroUpdate(optim) if isinstance(optim, PyroOptim) else TorchUpdate(optim)
