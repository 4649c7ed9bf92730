"""One fold of a comparison: what trains, what is scored, and how the two are kept apart."""

from dataclasses import dataclass

import numpy as np

from pyro_pac2m.data.batches import Batches
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.tools.comparison.masks import NO_MASKS, Masks


@dataclass(frozen=True)
class Places:
    """Where the points that a fold scores lie in the data. Test data have no places."""

    #: For each point, its row. Where single cells of a table are held out, its position among
    #: all the points. None if that could not be told.
    rows: np.ndarray | None = None
    #: With ``groups``: for each point, a number for its group.
    groups: np.ndarray | None = None


@dataclass(frozen=True)
class Fold:
    """A fold of one model. If it has masks, then ``train`` and ``test`` are both all the data."""

    train: Batches
    test: Batches
    #: How ``test`` is scored.
    request: Request
    places: Places = Places()
    train_masks: Masks = NO_MASKS
    test_masks: Masks = NO_MASKS
