"""Random streams: the global ones, and private ones that leave those alone."""

import random
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_pac2m._runtime.arguments import checked_count
from pyro_pac2m._runtime.dispatch import DispatchMode, traits_of, with_generator
from pyro_pac2m._runtime.interrupts import Scope
from pyro_pac2m._runtime.tensors import tensors_in

_CPU = torch.device("cpu")
#: NumPy's global generator takes only seeds below this.
_NUM_SEEDS = 2**32
#: By random operation, a function of its arguments and a ``generator`` that draws in its place.
Samplers = Mapping[Any, Callable[..., Tensor]]


def random_seed(generator: torch.Generator | None = None) -> int:
    """A seed from this CPU generator, or from the global one. It leaves room to add a count."""
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))


class TorchState:
    """A snapshot of the generators that torch draws from in this thread.

    Those are the innermost :class:`PrivateStream`'s, or else the global ones.
    """

    def __init__(self) -> None:
        self._stream: PrivateStream | None = PrivateStream.innermost()
        self.states = {device: self._get(device) for device in _devices_in_use()}

    def restore(self) -> None:
        """Put the generators back to the snapshot."""
        for device, state in self.states.items():
            if self._stream is None:
                _set_global(device, state)
            else:
                self._stream.generator(device).set_state(state)

    def has_moved(self) -> bool:
        """Whether anything has drawn from the generators since the snapshot."""
        return not all(self._get(device).equal(state) for device, state in self.states.items())

    def _get(self, device: torch.device) -> Tensor:
        return self._stream.generator(device).get_state() if self._stream else _get_global(device)


class OtherState:
    """A snapshot of the global generators outside torch: Python's and NumPy's."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()

    def restore(self) -> None:
        """Put the generators back to the snapshot."""
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    def has_moved(self) -> bool:
        """Whether anything, in any thread, has drawn from the generators since the snapshot."""
        now: Any = np.random.get_state()
        # Its key is an array. The rest holds the position in that, and a cached normal number.
        same_numpy = now[2:] == self._numpy[2:] and now[1].tobytes() == self._numpy[1].tobytes()
        return not same_numpy or random.getstate() != self._python


class PrivateStream(Scope, DispatchMode):
    """Gives this thread's random operations generators of their own.

    :param start: A seed or a state, at which the generators begin. By default the current state.
    :param samplers: They take the place of some of torch's own.
    """

    def __init__(
        self, start: TorchState | int | None = None, samplers: Samplers | None = None
    ) -> None:
        DispatchMode.__init__(self)
        self._samplers = samplers or {}
        self.reseed(TorchState() if start is None else start)

    def __enter__(self) -> Any:
        Scope.__enter__(self)
        return DispatchMode.__enter__(self)

    def __exit__(self, *exception: Any) -> None:
        DispatchMode.__exit__(self, *exception)
        Scope.__exit__(self)

    def reseed(self, start: TorchState | int) -> None:
        """Start again from a seed or a state."""
        self._start = start.states if isinstance(start, TorchState) else start
        self._generators: dict[torch.device, torch.Generator] = {}

    def generator(self, device: torch.device) -> torch.Generator:
        """The generator for tensors on ``device``."""
        if device not in self._generators:
            generator = self._generators[device] = torch.Generator(device)
            if isinstance(self._start, int):
                generator.manual_seed(self._start)
            else:
                generator.set_state(self._start.get(device, generator.get_state()))
        return self._generators[device]

    def perform(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not traits_of(op).is_random:
            return op(*args, **kwargs)
        named = traits_of(op).named(args, kwargs)
        device = named.get("device") or next((t.device for t in tensors_in(args)), _CPU)
        if named.get("generator") is not None or device.type == "meta":
            return op(*args, **kwargs)
        generator = self.generator(torch.empty(0, device=device).device)  # with its index
        if form := with_generator(op):
            return self._samplers.get(op, form)(*args, **kwargs | {"generator": generator})
        before = _get_global(device)  # such an operation borrows the global generator
        try:
            _set_global(device, generator.get_state())
            return op(*args, **kwargs)
        finally:
            generator.set_state(_get_global(device))
            _set_global(device, before)


class Seeded(Scope):
    """Draws from a stream that ``seed`` starts, and that goes on each time this is entered.

    A model or a loader may draw from NumPy or ``random``, so this borrows the global generators.
    Without a seed it does nothing.

    :param only_torch: Leave those two alone, since another thread may be drawing from them.
    """

    def __init__(self, seed: int | None, only_torch: bool = False) -> None:
        self._seed = None if seed is None else checked_count("seed", seed, least=0) % _NUM_SEEDS
        self._only_torch = only_torch
        #: Where its own stream stood when it was last left.
        self._own: tuple[TorchState | OtherState, ...] = ()
        #: Where the global generators stood when it was entered.
        self._outer: tuple[TorchState | OtherState, ...] = ()
        #: The seed with which an accelerator that has not started would have begun.
        self._pending: int | None = None

    def begin(self) -> None:
        if self._seed is None:
            return
        self._outer, self._pending = self._states(), torch.initial_seed()
        if unstarted := _unstarted_accelerator():
            unstarted.manual_seed_all(self._seed)  # which waits for its start
        else:
            self._pending = None
        if not self._own:
            for device in _devices_in_use():
                _set_global(device, torch.Generator(device).manual_seed(self._seed).get_state())
            if not self._only_torch:
                random.seed(self._seed)
                np.random.seed(self._seed)
        for state in self._own:
            state.restore()

    def end(self) -> None:
        if self._outer:
            self._own = self._states()
        for state in self._outer:
            state.restore()
        if self._outer and self._pending is not None:  # as torch.manual_seed had left it
            torch.get_device_module(_accelerator()).manual_seed_all(self._pending)
        self._outer = ()

    def _states(self) -> tuple[TorchState | OtherState, ...]:
        return (TorchState(),) if self._only_torch else (TorchState(), OtherState())


def _devices_in_use() -> list[torch.device]:
    """The CPU, and each device of an accelerator that has started.

    One that has not started holds no tensor, and asking for its state would start it.
    """
    accelerator = _accelerator()
    if not accelerator or _unstarted_accelerator():
        return [_CPU]
    count = torch.get_device_module(accelerator).device_count()
    return [_CPU, *(torch.device(accelerator.type, i) for i in range(count))]


def _unstarted_accelerator() -> Any:
    """The module of an accelerator that has yet to start, such as ``torch.cuda``, or None."""
    module = _accelerator() and torch.get_device_module(_accelerator())
    return None if getattr(module, "is_initialized", lambda: True)() else module


@cache
def _accelerator() -> Any:
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None


def _get_global(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_global(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
