"""Goes through all the rows of a plate that has a ``subsample_size``, in one call or a few."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_pac2m._runtime.invalid import without_validation
from pyro_pac2m._runtime.plate_rows import set_plate_rows
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.run import RunSetup
from pyro_pac2m.points.sites import Kind
from pyro_pac2m.scoring.separable import are_separable
from pyro_pac2m.training.batching.joining import (
    MOST_BYTES_PER_CALL,
    bytes_per_particle,
    guide_takes,
)
from pyro_pac2m.training.batching.parts import Part

#: By name, the plates that draw their own rows: the size, the subsample_size and the device.
DrawnPlates = dict[str, tuple[int, int, Any]]

#: The keyword under which a part carries its rows. As an argument, they can change from one step
#: of a compiled graph to the next.
_ROWS = "_rows_of_plates"
#: The plate has declared its rows independent, so the exact check cuts them into only a few pieces.
_CHECKED_PIECES = 4


def whole_plate_parts(
    call: Call, plates: DrawnPlates, setup: RunSetup, seed: int
) -> list[Part] | None:
    """Parts that hold each row of the plates once, or None if the model takes no other size.

    The plate with the most minibatches is split among the parts, and the others are taken whole.
    """
    name = max(plates, key=lambda plate: plates[plate][0] / plates[plate][1])
    size, subsample_size, device = plates[name]
    num_minibatches = math.prod(size / subsample for size, subsample, _ in plates.values())
    num_bytes = num_minibatches * bytes_per_particle(call, setup)
    num_parts = min(math.ceil(num_bytes / MOST_BYTES_PER_CALL), math.ceil(size / subsample_size))
    model, guide = (partial(_with_rows, None, function) for function in call[:2])
    whole = {
        plate: torch.arange(size, device=device) for plate, (size, _, device) in plates.items()
    }

    def on(rows: Tensor) -> Call:
        return Call(model, guide, call.args, call.kwargs | {_ROWS: whole | {name: rows}})

    order = np.random.default_rng(seed).permutation(size)
    pieces = [torch.as_tensor(np.sort(p), device=device) for p in np.array_split(order, num_parts)]
    row_latents = _latents_in(name, call, setup)
    for rows in pieces:
        apart = [on(piece) for piece in rows.chunk(_CHECKED_PIECES)]
        if not are_separable(on(rows), apart, row_latents):
            return None
    if not guide_takes(on(pieces[0]), setup):
        return None
    return [Part(on(rows), share=len(rows)) for rows in pieces]


def _latents_in(plate: str, call: Call, setup: RunSetup) -> set[str]:
    with sandbox(call, 0), without_validation():
        sites = setup.run_until_known(call).sites
    latents = (site for site in sites if site.kind is Kind.LATENT)
    return {site.name for site in latents if any(frame.name == plate for frame in site.frames)}


def _with_rows(_: None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a model or a guide. ``poutine.unwrap`` finds it as the second argument of a partial."""
    with _GivenRows(kwargs.pop(_ROWS)):
        return function(*args, **kwargs)


class _GivenRows(Messenger):
    """Gives each of the named plates its rows."""

    def __init__(self, rows: dict[str, Tensor]) -> None:
        super().__init__()
        self._rows = rows

    def _pyro_sample(self, msg: Any) -> None:
        if site_is_subsample(msg) and msg["name"] in self._rows:
            set_plate_rows(msg, self._rows[msg["name"]])
