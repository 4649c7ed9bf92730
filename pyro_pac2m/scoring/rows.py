"""Finds out what in a model follows the rows of its data, by giving it more of them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.structure.program import Call, Program
from pyro_pac2m.structure.sites import Site
from pyro_pac2m.tensors import map_tensors

# The lengths of most cycles, such as weeks and years, divide this. A model of more sites than the
# next number has a loop over its rows, and gets only a few.
_ADDED_ROWS, _MANY_SITES = 840, 40


def num_rows(call: Call, data: list[Site]) -> int:
    """The leading size of the arguments that hold the data."""
    lengths = {len(tensor) for tensor in call.tensors() if tensor.dim()}
    sizes = {size for s in data if s.log_prob is not None for size in s.log_prob.shape[1:]}
    return max(lengths & (sizes | {len(data)}) or lengths, default=0)


def with_more_rows(call: Call, program: Program, rows: int, num_sites: int) -> list[Site] | None:
    """The sites of a run in which the first rows come again. None if the model cannot take that."""

    def longer(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] != (rows,):
            return tensor
        return torch.cat([tensor, tensor[: 2 if num_sites > _MANY_SITES else _ADDED_ROWS]])

    recipe: Any = program.tracer
    program = replace(program, tracer=replace(recipe, guide_call=recipe.guide_call or call))
    try:
        with sandbox(call), torch.enable_grad():
            more = Call(call.model, call.guide, *map_tensors(longer, call[2:]))
            return program.run_until_known(more).sites
    except Exception:
        return None
