"""Turns a Bayesian network back into plain torch."""

import copy
from typing import Any, NoReturn

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from pyro_pac2m._runtime import vmap
from pyro_pac2m._runtime.arguments import checked_count
from pyro_pac2m._runtime.stored import Stored
from pyro_pac2m.guides.mirror import take_loaded
from pyro_pac2m.guides.networks import BayesianLinear


def to_torch(module: nn.Module, num_samples: int | None = None) -> nn.Module:
    """A copy of a network from :func:`to_bayesian` for serving, in ``eval()`` mode.

    It draws nothing and uses no state of Pyro's, so threads can share it and ``torch.export``
    takes it.

    >>> import torch
    >>> from pyro_pac2m import to_bayesian, to_torch
    >>> net = to_bayesian(torch.nn.Linear(4, 3))
    >>> to_torch(net)
    Linear(in_features=4, out_features=3, bias=True)
    >>> to_torch(net, num_samples=32)(torch.ones(2, 4)).shape
    torch.Size([32, 2, 3])

    :param module: A converted module, or one that holds some.
    :param num_samples: By default the copy has the mean weights. Given a number, it holds that
        many fixed draws of them, and stacks their outputs on a new dim 0.
    """
    count = None if num_samples is None else checked_count("num_samples", num_samples)
    if not isinstance(module, nn.Module) or not _layers(module):
        raise ValueError("module must be a torch.nn.Module with a layer from to_bayesian.")
    for network in {layer.network for layer in _layers(module).values()}:
        take_loaded(network)
    plain, paths = copy.deepcopy(module).eval(), []
    for path, layer in _layers(plain).items():
        network = vars(layer).pop("network")
        vars(network.module).pop("forward", None)
        if network.hook:
            network.hook.remove()
        layer.__class__ = layer.plain_class
        del layer.name, layer.prior_scale, layer.plain_class
        for part in ("weight", "bias"):
            held = vars(layer)["_parameters"]
            value, log_scale = held.pop(f"{part}_loc"), held.pop(f"{part}_log_scale")
            if count and value is not None:
                noise = torch.randn_like(value.expand(count, *value.shape))
                value = nn.Parameter(value + log_scale.exp() * noise, requires_grad=False)
                paths.append(f"{path}.{part}".removeprefix("."))
            layer.register_parameter(part, value)
    return DrawnNetwork(plain, paths).eval() if count else plain


def _layers(module: nn.Module) -> dict[str, Any]:
    return {path: m for path, m in module.named_modules() if isinstance(m, BayesianLinear)}


class DrawnNetwork(Stored, nn.Module):
    """Runs a module whose parameters at ``paths`` each hold a stack of draws."""

    def __init__(self, module: nn.Module, paths: list[str]) -> None:
        super().__init__()
        self.module, self.paths = module, paths

    def forward(self, input: Any = ..., *args: Any, **kwargs: Any) -> Any:
        # With a name for the first argument, export's dynamic_shapes need no nesting.
        args = args if input is ... else (input, *args)

        def run(draws: Any) -> Any:
            return torch.func.functional_call(self.module, draws, args, kwargs)

        stacks = {path: self.module.get_parameter(path) for path in self.paths}
        if torch.compiler.is_compiling():
            with _PlainBatchNorm():
                return torch.vmap(run)(stacks)
        return vmap.over_stacks(self.module, list(stacks.values()), args, kwargs)

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise ValueError(
            "nn.DataParallel would join the devices' outputs along dim 0, which holds the draws of "
            "to_torch(net, num_samples=...) and not the rows. Give each device a copy, as in "
            "copy.deepcopy(served).to(device), and join their outputs along dim 1."
        )


class _PlainBatchNorm(TorchFunctionMode):
    """vmap's own rule for batch norm would fix the number of rows in an exported graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not nn.functional.batch_norm or kwargs["training"]:
            return func(*args, **kwargs)
        (x, mean, variance), weight, bias = args, kwargs["weight"], kwargs["bias"]
        x = (x.movedim(1, -1) - mean) * (variance + kwargs["eps"]).rsqrt()
        return (x * (1 if weight is None else weight) + (0 if bias is None else bias)).movedim(
            -1, 1
        )
