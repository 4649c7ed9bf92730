"""Takes over torch's random operations, to draw for many particles, or to replay such draws."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributions.dirichlet
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_pac2m._internals import vmap

_FILLS = {
    getattr(Tensor, name + "_")
    for name in ("normal", "uniform", "exponential", "cauchy", "log_normal", "geometric", "random")
} | {Tensor.bernoulli_}
_FACTORIES: dict[Any, Any] = {
    torch.rand: torch.rand_like,
    torch.randn: torch.randn_like,
}
_LIKES = {torch.rand_like, torch.randn_like, torch.randint_like}
# How many random numbers these use depends on their arguments' values.
_REJECTION_SAMPLERS = {torch._standard_gamma, torch.poisson, torch.binomial}
_ELEMENTWISE = _REJECTION_SAMPLERS | {torch.bernoulli, Tensor.bernoulli, torch.normal}
_DIRICHLET = torch.distributions.dirichlet._Dirichlet


class TapeMismatch(Exception):
    """A replayed run asked for other draws than the recorded one made."""


class Noise(TorchFunctionMode):
    """Reduces every random operation to :meth:`draw`."""

    def draw(
        self, sampler: Callable[..., Tensor], *inputs: Tensor, rejects: bool = False
    ) -> Tensor:
        """Call ``sampler``, which accepts any leading dims on its inputs and keeps them."""
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = _HANDLERS.get(func)
        if handler is None:
            return func(*args, **(kwargs or {}))
        return handler(self, func, *args, **(kwargs or {}))

    @contextmanager
    def owning_dirichlet(self) -> Iterator[None]:
        """Dirichlet and Beta draw through an autograd function, which no mode sees."""
        noise = self

        class Dirichlet:
            @staticmethod
            def apply(concentration: Tensor) -> Tensor:
                return noise.draw(_DIRICHLET.apply, concentration, rejects=True)

        module: Any = torch.distributions.dirichlet
        previous, module._Dirichlet = module._Dirichlet, Dirichlet
        try:
            yield
        finally:
            module._Dirichlet = previous


def _fill(noise: Noise, func: Any, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    drawn = noise.draw(lambda like: func(like.new_empty(like.shape), *args, **kwargs), target)
    if vmap.is_batched(drawn) and not vmap.is_batched(target):
        return drawn  # it cannot hold a batch; code that ignores the result fails the guard
    return target.copy_(drawn)


def _like(noise: Noise, func: Any, template: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return noise.draw(lambda like: func(like.contiguous(), *args, **kwargs), template)


def _factory(noise: Noise, func: Any, *size: Any, generator: Any = None, **kwargs: Any) -> Tensor:
    if generator is not None or kwargs.get("requires_grad"):
        return func(*size, generator=generator, **kwargs)
    return _like(noise, _FACTORIES[func], torch.empty(*size, **kwargs))


def _elementwise(noise: Noise, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or not args or not all(isinstance(arg, Tensor) for arg in args):
        return func(*args, **kwargs)
    inputs = torch.broadcast_tensors(*args) if len(args) > 1 else args
    return noise.draw(func, *inputs, rejects=func in _REJECTION_SAMPLERS)


def _multinomial(noise: Noise, func: Any, probs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    def sampler(p: Tensor) -> Tensor:
        return func(p.reshape(-1, p.shape[-1]), *args, **kwargs).reshape(*p.shape[:-1], -1)

    return noise.draw(sampler, probs)


def _dropout(
    noise: Noise, func: Any, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if not training or p == 0:
        return x
    keep = noise.draw(lambda like: func(like.new_ones(like.shape), p), x)
    return x.mul_(keep) if inplace else x * keep


def _new(noise: Noise, func: Any, template: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """``rsample`` makes its buffers with ``Tensor.new``, which vmap lacks."""
    return func(vmap.unbatch(template), *args, **kwargs)


def _data(noise: Noise, func: Any, tensor: Tensor) -> Tensor:
    """vmap forbids ``Tensor.data``, which Pyro's enumeration reads."""
    return tensor.detach() if vmap.is_batched(tensor) else func(tensor)


_HANDLERS: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys(_FILLS, _fill),
    **dict.fromkeys(_LIKES, _like),
    **dict.fromkeys(_FACTORIES, _factory),
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    torch.multinomial: _multinomial,
    Tensor.multinomial: _multinomial,
    torch.nn.functional.dropout: _dropout,
    Tensor.new: _new,
    Tensor.data.__get__: _data,  # type: ignore[attr-defined]
}


class FreshNoise(Noise):
    """Draws for a run of ``particles`` out of ``total``, under vmap or a particle plate.

    A chunk draws for all particles and keeps its own rows. Started from one random state, the
    chunks therefore see the draws that a single run would.
    """

    def __init__(self, particles: range, total: int, vmapped: bool, tape: list | None) -> None:
        super().__init__()
        self._particles, self._total, self._vmapped, self._tape = particles, total, vmapped, tape

    def draw(
        self, sampler: Callable[..., Tensor], *inputs: Tensor, rejects: bool = False
    ) -> Tensor:
        with torch._C.DisableTorchFunction():
            if not self._vmapped:
                return self._draw_rows(sampler, inputs, rejects)
            plain = [vmap.unbatch(tensor) for tensor in inputs]
            rows = tuple(t.expand(len(self._particles), *t.shape[1:]) for t in plain)
            with vmap.outside_vmap():
                drawn = self._draw_rows(sampler, rows, rejects and any(len(t) > 1 for t in plain))
            return vmap.batch(drawn)

    def standard_normal(self, like: Tensor) -> Tensor:
        """Under vmap, a plain ``[particles, *like.shape]``: the draws of :meth:`draw`, sooner."""
        particles = self._particles
        with torch._C.DisableTorchFunction(), vmap.outside_vmap():
            drawn = torch.randn(self._total, *like.shape, dtype=like.dtype, device=like.device)
            if len(particles) < self._total:
                drawn = drawn[particles.start : particles.stop].clone()
        if self._tape is not None:
            self._tape.append(drawn.clone())
        return drawn

    def _draw_rows(
        self, sampler: Callable[..., Tensor], inputs: tuple[Tensor, ...], rejects: bool
    ) -> Tensor:
        particles, first = self._particles, inputs[0]
        if len(particles) == self._total:
            drawn = sampler(*inputs)
        elif rejects or first.shape[:1] != (len(particles),):
            # No chunk can know the others' draws here, so each moves to a stream of its own.
            seeds = torch.randint(2**62, (self._total,), device="cpu")
            torch.manual_seed(int(seeds[particles.start]))
            drawn = sampler(*inputs)
        else:
            rows = (torch.arange(self._total, device=first.device) - particles.start) % len(first)
            drawn = sampler(*(t[rows] for t in inputs))[particles.start : particles.stop].clone()
        if self._tape is not None:
            self._tape.append(drawn.detach().clone())
        return drawn


class ReplayedNoise(Noise):
    """Gives a plain run the draws that ``particle`` had in a recorded run of ``total``."""

    def __init__(self, tape: list[Tensor], particle: int, total: int) -> None:
        super().__init__()
        self._tape, self._particle, self._total = iter(tape), particle, total

    def draw(
        self, sampler: Callable[..., Tensor], *inputs: Tensor, rejects: bool = False
    ) -> Tensor:
        with torch._C.DisableTorchFunction():
            drawn, recorded = sampler(*inputs), next(self._tape, None)
            if recorded is None or recorded.numel() != drawn.numel() * self._total:
                raise TapeMismatch("the particles do not each get random numbers of their own")
            # Writing beneath autograd keeps the implicit gradients of Gamma and Dirichlet.
            drawn.data.copy_(recorded.reshape(self._total, *drawn.shape)[self._particle])
            return drawn
