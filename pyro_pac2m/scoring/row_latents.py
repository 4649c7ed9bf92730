"""Finds parameters with a value for each point, which test points must not borrow."""

from contextlib import suppress
from typing import Any

import torch
from pyro.poutine.messenger import Messenger

from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.messages import warn
from pyro_pac2m.structure.program import Call, Program
from pyro_pac2m.structure.sites import Site


def warn_of_latents_by_row(
    program: Program, call: Call, parameters: set[str], data: set[str]
) -> None:
    """Shuffle the first rows of a parameter, and see whether only the first points change."""
    shapes = _Shapes()
    for site in _data_sites(program, call, shapes, data):
        before = _cells(site)
        if before.dim() == 0 or len(before) < 3:
            continue
        rows = max(2, len(before) // 2)
        for name in sorted(parameters & shapes.found.keys()):
            for dim in _dims_that_start(shapes.found[name], before.shape):
                for other in _data_sites(program, call, _Shuffle(name, dim, rows), {site.name}):
                    same = torch.isclose(_cells(other), before, 1e-4, 1e-5, True)
                    if same[rows:].all() and not same.all():
                        return warn(_message(name, site.name))


def _cells(site: Site) -> torch.Tensor:
    assert site.log_prob is not None
    log_prob = site.log_prob.squeeze()
    return log_prob.sum(list(range(len(site.enum_ids)))) if site.enum_ids else log_prob


def _message(latent: str, site: str) -> str:
    return (
        f"'{latent}' has one value for each point of '{site}', but lies outside their plate, so "
        "test point i is scored with the value of training point i. If each point has a value of "
        "its own, put both sites in one plate object, which can be entered twice."
    )


def _dims_that_start(shape: torch.Size, cells: torch.Size) -> list[int]:
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    sizes = [shape[dim] for dim in dims]
    return [dim for i, dim in enumerate(dims) if sizes[i : i + len(cells)] == list(cells)]


def _data_sites(program: Program, call: Call, handler: Messenger, names: set[str]) -> list[Site]:
    # Shuffled values can be invalid for a model, which then tells nothing.
    with sandbox(call), suppress(ValueError, RuntimeError):
        sites = program.run(call._replace(model=handler(call.model)))
        return [s for s in sites if s.name in names and not s.in_guide and s.log_prob is not None]
    return []


class _Shapes(Messenger):
    def __init__(self) -> None:
        super().__init__()
        self.found: dict[str, torch.Size] = {}

    def _pyro_post_sample(self, msg: Any) -> None:
        if isinstance(msg["value"], torch.Tensor):
            self.found[msg["name"]] = msg["value"].shape


class _Shuffle(Messenger):
    def __init__(self, name: str, dim: int, rows: int) -> None:
        super().__init__()
        self._name, self._dim, self._rows = name, dim, rows

    def _pyro_post_sample(self, msg: Any) -> None:
        if msg["name"] == self._name:
            first, rest = msg["value"].tensor_split([self._rows], self._dim)
            msg["value"] = torch.cat([first.roll(1, self._dim), rest], self._dim)
