"""Takes over torch's random operations, to draw for many particles, or to replay such draws."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pyro_pac2m._runtime import vmap
from pyro_pac2m._runtime.attention import attention_weights, opened
from pyro_pac2m._runtime.dispatch import GAMMA_SAMPLERS, without_function_modes
from pyro_pac2m._runtime.tensors import map_tensors
from pyro_pac2m.engines.random_numbers import RandomNumbers, Sampler
from pyro_pac2m.engines.substitutes import FUNCTIONS, RECURRENT
from pyro_pac2m.engines.writes import Writes

#: The random methods of a tensor that fill it in place, without their final underscore.
_FILLS = "normal uniform exponential cauchy log_normal geometric random bernoulli"
#: The random functions that take a shape, each with its twin that takes a tensor.
_FACTORIES: dict[Any, Any] = {torch.rand: torch.rand_like, torch.randn: torch.randn_like}


class Noise(TorchFunctionMode):
    """A mode that turns each of torch's random operations into a call of :meth:`draw`."""

    def draw(self, sampler: Sampler, *inputs: Tensor, reads_inputs: bool = False) -> Tensor:
        """The result of ``sampler(*inputs)``, on the subclass's source of random numbers.

        :param reads_inputs: Whether the sampler reads its inputs' values, as a Poisson's does.
            Otherwise it takes only their shape and type.
        """
        raise NotImplementedError

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Call a function that draws nothing."""
        return func(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RANDOM:
            given = {key: value for key, value in (kwargs or {}).items() if value is not None}
            return _RANDOM[func](self, func, *args, **given)
        return self.call(func, args, kwargs or {})


class FreshNoise(Noise):
    """Gives each particle of a fast engine's run random numbers of its own.

    It also puts in the substitutes for operations that vmap lacks.

    :param numbers: Where those come from.
    :param is_vmapped: Whether the run is under vmap, rather than under the particle plate.
    :param writes: Watches the writes in place, if the model may need that.
    """

    def __init__(
        self, numbers: RandomNumbers, is_vmapped: bool, writes: Writes | None = None
    ) -> None:
        super().__init__()
        self._numbers, self._is_vmapped = numbers, is_vmapped
        self._writes = writes

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        run = partial(FUNCTIONS[func], func) if func in FUNCTIONS and vmap.is_active() else func
        return self._writes.call(func, run, args, kwargs) if self._writes else run(*args, **kwargs)

    def draw(self, sampler: Sampler, *inputs: Tensor, reads_inputs: bool = False) -> Tensor:
        with without_function_modes():
            inputs = inputs if reads_inputs else tuple(map(Tensor.detach, inputs))
            if not self._is_vmapped:
                return self._numbers.take(sampler, inputs, reads_inputs)
            plain = [vmap.unbatch(tensor) for tensor in inputs]
            each = [t.expand(len(self._numbers.particles), *t.shape[1:]) for t in plain]
            differs = reads_inputs and any(map(vmap.is_batched, inputs))
            return vmap.batch(vmap.outside(self._numbers.take, sampler, each, differs))

    def standard_normal(self, like: Tensor) -> Tensor:
        """Under vmap: plain standard normal noise of shape ``[particles, *like.shape]``.

        These are the numbers that :meth:`draw` would give, in fewer operations.
        """
        with without_function_modes():
            shape = (len(self._numbers.particles), *like.shape)
            template = torch.empty(shape, dtype=like.dtype, device=like.device)
            return vmap.outside(self._numbers.take, _standard_normal, [template], False)


class ReplayedNoise(Noise):
    """Gives a plain run the draws that ``particle`` had in a recorded run of ``total``."""

    def __init__(self, record: list[Tensor], particle: int, total: int) -> None:
        super().__init__()
        self._record, self._particle, self._total = iter(record), particle, total

    def draw(self, sampler: Sampler, *inputs: Tensor, reads_inputs: bool = False) -> Tensor:
        with without_function_modes():
            drawn, recorded = sampler(*inputs), next(self._record, None)
            if recorded is None or recorded.numel() != drawn.numel() * self._total:
                raise RuntimeError("the particles do not each get random numbers of their own")
            # Writing beneath autograd keeps the implicit gradients of Gamma and Dirichlet.
            drawn.data.copy_(recorded.reshape(self._total, *drawn.shape)[self._particle])
            return drawn


def _standard_normal(like: Tensor) -> Tensor:
    return torch.randn(like.shape, dtype=like.dtype, device=like.device)


def _fill(noise: Noise, func: Any, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For ``target.normal_()`` and the like."""
    drawn = noise.draw(lambda like: func(like.new_empty(like.shape), *args, **kwargs), target)
    if vmap.is_batched(drawn) and not vmap.is_batched(target):
        return drawn  # it cannot hold a batch; code that ignores the result fails the guard
    return target.copy_(drawn)


def _like(noise: Noise, func: Any, template: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For ``torch.rand_like`` and the like."""
    kwargs["memory_format"] = torch.contiguous_format
    return noise.draw(lambda like: func(like, *args, **kwargs), template)


def _factory(noise: Noise, func: Any, *size: Any, generator: Any = None, **kwargs: Any) -> Tensor:
    """For ``torch.rand`` and ``torch.randn``. A generator of the user's own is left to torch."""
    if generator is not None or kwargs.get("requires_grad"):
        return func(*size, generator=generator, **kwargs)
    return _like(noise, _FACTORIES[func], torch.empty(*size, **kwargs))


def _elementwise(noise: Noise, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """For the samplers that read a tensor of parameters.

    Bernoulli and Normal are spelled as torch computes them, from noise that chunks can share.
    """
    if kwargs or not args or not all(isinstance(arg, Tensor) for arg in args):
        return func(*args, **kwargs)
    inputs = torch.broadcast_tensors(*args) if len(args) > 1 else args
    if func in (torch.bernoulli, Tensor.bernoulli):
        return (_like(noise, torch.rand_like, inputs[0]) < inputs[0]).to(inputs[0].dtype)
    if func is torch.normal and len(inputs) == 2:
        return (noise.draw(_standard_normal, inputs[0]) * inputs[1] + inputs[0]).detach()
    return noise.draw(func, *inputs, reads_inputs=True)


def _multinomial(noise: Noise, func: Any, probs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For ``torch.multinomial``, with any leading dims."""

    def sampler(p: Tensor) -> Tensor:
        return func(p.reshape(-1, p.shape[-1]), *args, **kwargs).reshape(*p.shape[:-1], -1)

    if args[:1] == (1,) and "generator" not in kwargs:  # torch's own race of exponentials
        times = noise.draw(lambda like: like.new_empty(like.shape).exponential_(), probs)
        return (probs / times).argmax(-1, keepdim=True)
    return noise.draw(sampler, probs, reads_inputs=True)


def _dropout(
    noise: Noise, func: Any, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """For ``functional.dropout``: a mask of ones is dropped out, and multiplies ``x``."""
    if not training or p == 0:
        return x
    keep = noise.draw(lambda like: func(like.new_ones(like.shape), p), x)
    return noise.call(Tensor.mul_, (x, keep), {}) if inplace else x * keep


def _plain_dropout(noise: Noise, func: Any, x: Tensor, p: float, train: bool) -> Tensor:
    """For ``torch.dropout``, whose arguments have other names."""
    return _dropout(noise, functional.dropout, x, p, train)


def _channel_dropout(
    kept_dims: int, noise: Noise, func: Any, x: Tensor, p: float, training: bool, inplace: bool
) -> Tensor:
    """For the dropout of whole channels: one draw for each cell of ``x.shape[:kept_dims]``."""
    if not training or p == 0:
        return x
    shape = x.shape[:kept_dims]
    ones = x.new_ones(*shape, *[1] * (x.dim() - len(shape)))
    keep = _dropout(noise, functional.dropout, ones, p)
    return noise.call(Tensor.mul_, (x, keep), {}) if inplace else x * keep


def _from_inside(noise: Noise, func: Any, *args: Any, **kwargs: Any) -> Any:
    """For a function that is written in Python, and draws with the others here."""
    with noise:
        return opened(func)(*args, **kwargs)


def _attention(
    noise: Noise,
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """For attention with dropout, whose fused kernel draws out of sight."""
    if dropout_p == 0:
        return func(query, key, value, attn_mask, dropout_p, is_causal, **options)
    weights = attention_weights(query, key, attn_mask, is_causal=is_causal, **options)
    if options.get("enable_gqa"):
        value = value.repeat_interleave(query.size(-3) // value.size(-3), -3)
    return _dropout(noise, functional.dropout, weights, dropout_p) @ value


def _recurrent(noise: Noise, func: Any, x: Tensor, *args: Any) -> Any:
    """For recurrent layers with dropout: one layer at a time, with dropout between them."""
    lengths = () if isinstance(args[2], bool) else args[:1]  # of packed sequences
    state, params, has_biases, layers, p, train, both_ways, *rest = args[len(lengths) :]
    if not (train and p):
        return noise.call(func, (x, *args), {})
    size, ends = len(params) // layers, []
    for layer in range(layers):
        x = _dropout(noise, functional.dropout, x, p, training=layer > 0)
        start = map_tensors(partial(_of_layer, layer, layers), state)
        own = params[layer * size : (layer + 1) * size]
        one_layer = x, *lengths, start, own, has_biases, 1, 0.0, train, both_ways, *rest
        x, *end = noise.call(func, one_layer, {})
        ends.append(end)
    return x, *map(torch.cat, zip(*ends, strict=True))


def _of_layer(layer: int, num_layers: int, state: Tensor) -> Tensor:
    return state.chunk(num_layers)[layer]


#: For each random function of torch, how to spell it with ``Noise.draw``. Each spelling gets the
#: mode, the original function and its arguments.
_RANDOM: dict[Any, Callable[..., Tensor]] = {
    **{getattr(Tensor, name + "_"): _fill for name in _FILLS.split()},
    **dict.fromkeys([torch.rand_like, torch.randn_like, torch.randint_like], _like),
    **dict.fromkeys(_FACTORIES, _factory),
    **dict.fromkeys([torch.bernoulli, Tensor.bernoulli, torch.normal], _elementwise),
    **dict.fromkeys([*GAMMA_SAMPLERS, torch.poisson, torch.binomial], _elementwise),
    **dict.fromkeys([torch.multinomial, Tensor.multinomial], _multinomial),
    functional.dropout: _dropout,
    torch.dropout: _plain_dropout,
    functional.dropout1d: partial(_channel_dropout, -1),
    functional.dropout2d: partial(_channel_dropout, 2),
    functional.dropout3d: partial(_channel_dropout, -3),
    functional.gumbel_softmax: _from_inside,
    functional.multi_head_attention_forward: _from_inside,
    functional.scaled_dot_product_attention: _attention,
    **{getattr(torch, kind): _recurrent for kind in RECURRENT},
}
