"""The handler that hides some of a model's points, so that ``fit`` need know nothing of folds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_pac2m._runtime.pyro_runtime import HANDLERS
from pyro_pac2m.points.distributions import core, factorise
from pyro_pac2m.scoring.stream import Function


class SiteMask(NamedTuple):
    """Which cells of one site count."""

    #: It broadcasts against the site's log-prob when no plate is subsampled.
    counts: Tensor
    #: By name, the index of each sequential plate in whose loop the site lies.
    iterations: Mapping[str, int]


@dataclass(frozen=True)
class Masks:
    """The masks of one side of a fold, for a model and its guide."""

    #: By the site's name. A latent that belongs to one point is masked with it, in both functions.
    of_sites: Mapping[str, SiteMask] = field(default_factory=dict)
    #: The names of all the sites that the model and the guide had when the masks were made.
    known_sites: frozenset[str] = frozenset()
    #: Whether any of the masked sites is the guide's.
    reaches_guide: bool = False

    def on_model(self, model: Function) -> Function:
        """The model under the masks. It can be pickled if the model can."""
        return _Masking(self)(model) if self.of_sites else model

    def on_guide(self, guide: Function) -> Function:
        """The guide under the masks, if any of them concerns it."""
        runs_the_model = isinstance(poutine.unwrap(guide), Messenger)
        return self.on_model(guide) if self.reaches_guide or runs_the_model else guide


NO_MASKS = Masks()


class _Masking(Messenger):
    """Applies the masks. It keeps no state, so every engine can run it."""

    def __init__(self, masks: Masks) -> None:
        super().__init__()
        self.masks = masks

    def _pyro_sample(self, msg: Any) -> None:
        if site_is_subsample(msg):
            return
        name = msg["name"]
        if name not in self.masks.of_sites:
            if _may_be_data(msg) and name not in self.masks.known_sites:
                raise _sites_change(name)
            return
        mask = _for_this_minibatch(self.masks.of_sites[name], msg)
        is_outside_plates = msg["is_observed"] and not msg["cond_indep_stack"]
        elements, num_event_dims = factorise(msg["fn"]) if is_outside_plates else (None, 0)
        if num_event_dims:
            # Here each element is a point, and a site's own mask cannot reach into its event.
            msg["fn"] = dist.MaskedDistribution(elements, mask).to_event(num_event_dims)
        elif msg["mask"] is not False:
            msg["mask"] = mask if msg["mask"] is None else msg["mask"] & mask


def _may_be_data(message: Any) -> bool:
    """Whether it is an observed site or a factor."""
    is_deterministic = isinstance(core(message["fn"]), dist.Delta)
    return message["is_observed"] and not is_deterministic


def _for_this_minibatch(site_mask: SiteMask, message: Any) -> Tensor:
    """The mask's entries for the cells that the site's plates have drawn."""
    mask = site_mask.counts
    for frame in message["cond_indep_stack"]:
        if frame.dim is None:
            is_subsampled = frame.size != frame.full_size
            if is_subsampled and _iteration(frame) != site_mask.iterations.get(frame.name):
                raise _sites_change(message["name"])
            continue
        whole_size = mask.shape[frame.dim] if -frame.dim <= mask.dim() else 1
        if whole_size > frame.size > 0:  # a plate without a size has a negative one
            indices = torch.as_tensor(_indices_of(frame), device=mask.device)
            mask = mask.index_select(frame.dim, indices)
    return mask


def _indices_of(frame: Any) -> Any:
    """A site's frame names its plate, but only the plate itself has the indices."""
    plates = (handler for handler in HANDLERS if isinstance(handler, pyro.plate))
    return next(plate.indices for plate in plates if plate.name == frame.name)


def _iteration(frame: Any) -> int:
    return int(_indices_of(frame)[(frame.counter - 1) % frame.size])


def _sites_change(name: str) -> ValueError:
    return ValueError(
        f"folds cannot hold out '{name}', because the model gives its observed sites other names "
        "from one run to the next. Let each name always stand for the same values, or pass test "
        "data in place of folds."
    )
