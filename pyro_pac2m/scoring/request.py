"""What the user wants scored or predicted."""

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from pyro_pac2m._runtime.arguments import checked_names
from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.data.origin import batches_for
from pyro_pac2m.data.rows import joined
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.points.sites import Lift, Site

#: From a site's message, the site and the run's lift, to more tensors for ``Site.extras``.
Keep = Callable[[Any, Site, Lift], dict[str, Tensor]]


class Rows(enum.Enum):
    """What the rows of the data are to the fit. With a ``past``, they extend the training rows."""

    #: Every latent keeps the guide's value.
    TRAINING = enum.auto()
    #: They get only those latents of the guide that belong to no row.
    NEW = enum.auto()
    #: The training rows, with other points unmasked. Latents that belong to one point are new, and
    #: all others keep the guide's values.
    MASKED_IN_TRAINING = enum.auto()


@dataclass(frozen=True, eq=False)
class Request:
    """The public arguments that shape a run on held-out data, and what the caller wants of it."""

    #: Where local latents come from. "either" takes the guide if that is amortised.
    local: str = "prior"
    #: Which sites and plates count as data.
    selection: Selection = Selection()
    #: Names or patterns of the latents to draw from their priors.
    from_prior: tuple[str, ...] = ()
    #: For those names in ``from_prior`` of which only some groups are new: their positions.
    new_groups: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    rows: Rows = Rows.NEW
    #: The training data, if the data extend them.
    past: Batch | None = None
    #: Whether to draw from the observed sites, beside scoring them.
    replicates: bool = True
    #: Whether to keep every site's value. The model then need not observe anything.
    predicts: bool = False
    #: Whether to draw a categorical outcome that nothing reads. Its probabilities need no draws.
    draws_classes: bool = True
    #: Whether all values after the past are stand-ins, and not only NaN.
    redraws_future: bool = False
    #: Whether every module runs as under ``eval()``, and so without dropout.
    eval_mode: bool = False
    #: What else the caller wants to have of each site.
    keep: Keep | None = None
    #: Whether the plan must know each point's row, and if the caller knows it, their number.
    locates: bool = False
    num_rows: int | None = None
    #: Whether ``from_prior`` also serves other models, so that this one may lack some of its names.
    may_lack_names: bool = False

    @classmethod
    def of(
        cls, local: str, data_plates: Any, data_sites: Any, from_prior: Any, **others: Any
    ) -> "Request":
        """A request from the public arguments of these names, which it checks.

        :param others: Further fields of the request.
        """
        if local not in ("prior", "guide", "either"):
            raise ValueError(f"local must be 'prior', 'guide' or 'either', not {local!r}.")
        names = checked_names("from_prior", from_prior, least=0) or ()
        by_name = from_prior if isinstance(from_prior, Mapping) else {}
        groups = {name: _positions(name, new) for name, new in by_name.items() if new is not None}
        return cls(local, Selection.of(data_plates, data_sites), names, groups, **others)

    def with_past(self, past: Any, guide: Any, convert: bool) -> "Request":
        """The request for data that extend the public argument ``past``, if that is given.

        :param guide: The frames in ``past`` are matched to the columns that it was trained on.
        """
        if past is None:
            return self
        batches = batches_for(guide, past, convert, "past")
        single = batches.single or joined(batches, math.inf)
        if single is None:
            raise TypeError("The batches of past differ in more than their rows. Pass one tuple.")
        return replace(self, past=single)


def _positions(name: str, groups: Any) -> tuple[int, ...]:
    """The positions of new groups, which the user gives as numbers or as a mask."""
    groups = groups.cpu() if isinstance(groups, Tensor) else groups
    array = np.atleast_1d(list(groups) if isinstance(groups, set) else groups)
    if array.dtype == bool and array.ndim == 1:
        array = np.flatnonzero(array)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise ValueError(
            f"from_prior['{name}'] must hold the positions of the new groups, as the model "
            f"indexes them, such as [20, 21]. Got {groups!r:.80}."
        )
    return tuple(array.tolist())
