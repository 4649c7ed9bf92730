"""The handler that hides some of a model's points, so that ``fit`` need know nothing of folds.

Where a model's arguments cannot be sliced, each fold runs it on all its data. One set of masks then
hides the held-out points from training, and another hides all the others from the score.
``masking.py`` makes those masks, and this module applies them.
"""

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
    """Which cells of one site count, and which are hidden."""

    #: Booleans that are True where a cell counts. They broadcast against the site's log-prob when
    #: no plate is subsampled.
    counts: Tensor
    #: For each sequential plate around the site, by its name: the index at which the site lay.
    iterations: Mapping[str, int]


@dataclass(frozen=True)
class Masks:
    """The masks for a model and its guide, either to train a fold or to score it."""

    #: By the site's name. A point's local latents are masked with it, in the model and the guide.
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
        # A guide that is itself a handler, such as AutoNormalMessenger, runs the model's sites.
        runs_the_model = isinstance(poutine.unwrap(guide), Messenger)
        return self.on_model(guide) if self.reaches_guide or runs_the_model else guide


#: For a fold that is made by slicing, and for test data. It leaves both functions as they are.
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
            # New data would have no mask, and so would be both trained on and scored.
            if _may_be_data(msg) and name not in self.masks.known_sites:
                raise _new_site_error(name)
            return
        mask = _for_this_minibatch(self.masks.of_sites[name], msg)
        if msg["is_observed"] and not msg["cond_indep_stack"]:
            # Outside every plate, each independent element of an event is a point. A site's own
            # mask cannot reach into its event, so the mask goes into the distribution.
            elements, num_event_dims = factorise(msg["fn"])
            if num_event_dims:
                msg["fn"] = dist.MaskedDistribution(elements, mask).to_event(num_event_dims)
                return
        if msg["mask"] is None:
            msg["mask"] = mask
        elif msg["mask"] is not False:  # False is how the model hides the whole site already
            msg["mask"] = msg["mask"] & mask


def _may_be_data(message: Any) -> bool:
    """Whether the site is an observation or a factor. Pyro calls a deterministic one observed."""
    is_deterministic = isinstance(core(message["fn"]), dist.Delta)
    return message["is_observed"] and not is_deterministic


def _for_this_minibatch(site_mask: SiteMask, message: Any) -> Tensor:
    """The mask's entries for the cells that the site's plates have drawn."""
    mask = site_mask.counts
    # A frame is Pyro's record of one plate around the site. Its size is that of the minibatch.
    for frame in message["cond_indep_stack"]:
        is_sequential = frame.dim is None
        if is_sequential:
            _check_same_iteration(message["name"], site_mask, frame)
            continue
        size_of_mask = mask.shape[frame.dim] if -frame.dim <= mask.dim() else 1
        has_size = frame.size > 0  # Pyro gives -1 to a plate that was declared without one
        if has_size and frame.size < size_of_mask:
            indices = torch.as_tensor(_indices_of(frame), device=mask.device)
            mask = mask.index_select(frame.dim, indices)
    return mask


def _check_same_iteration(name: str, site_mask: SiteMask, frame: Any) -> None:
    """Refuse a site of a subsampled loop whose name now stands for another index of the plate.

    Its mask is found by its name, and so would be that of another row.
    """
    if frame.size == frame.full_size:
        return
    # The counter starts at one, and goes on counting if the model loops over the plate again.
    position = (frame.counter - 1) % frame.size
    index = int(_indices_of(frame)[position])
    if index != site_mask.iterations.get(frame.name):
        raise ValueError(
            f"folds cannot hold out '{name}', because that name stands for another index of the "
            f"subsampled plate '{frame.name}' from one run to the next. Name the site by the index "
            "that the plate gives, as in `for i in pyro.plate(...): pyro.sample(f'y_{i}', ...)`, "
            "or pass test data in place of folds."
        )


def _indices_of(frame: Any) -> Any:
    """The indices that the frame's plate has drawn. Only the plate itself has them."""
    plates = (handler for handler in HANDLERS if isinstance(handler, pyro.plate))
    return next(plate.indices for plate in plates if plate.name == frame.name)


def _new_site_error(name: str) -> ValueError:
    """The refusal of a data site that the model did not have when the masks were made."""
    return ValueError(
        f"folds cannot hold out '{name}', because the model gives its observed sites other names "
        "from one run to the next. Let each name always stand for the same values, or pass test "
        "data in place of folds."
    )
