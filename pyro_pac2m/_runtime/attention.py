"""Torch's attention, in steps that a function mode can see.

A mode sees an attention layer as one call, and so misses the dropout inside it. Without these
names, a model with such dropout runs in the loop.
"""

from types import FunctionType
from typing import Any

import torch
from torch import Tensor


def opened(function: Any) -> Any:
    """A copy of a function of ``torch.nn.functional`` whose inner calls a function mode can see.

    Such a function begins by handing itself to the mode as a whole. In the copy, that check finds
    no mode. ``torch.overrides.redispatch_function`` does the same, but torch 2.6 lacks it.
    """
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = function.__globals__ | dict.fromkeys(checks, lambda *tensors: False)
    return FunctionType(function.__code__, names, None, function.__defaults__)


def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """What ``scaled_dot_product_attention`` multiplies the values by, before dropout.

    :param mask: Its ``attn_mask``.
    :param options: Its other keywords, such as ``is_causal``.
    """
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    values = key[..., :1]  # any will do, since only the weights are kept
    return torch._scaled_dot_product_attention_math(query, key, values, mask, **options)[1]
