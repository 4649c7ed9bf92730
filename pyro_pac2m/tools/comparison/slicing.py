"""Folds that call the model on some of the rows of its arguments.

That is quicker than masking, and the held-out values are out of the model's reach. But it is right
only if the model reads a row the same whatever other rows come with it, which is checked exactly.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_pac2m._runtime.containers import arrays_in
from pyro_pac2m._runtime.dispatch import DispatchMode
from pyro_pac2m._runtime.indices import CheckedIndices
from pyro_pac2m._runtime.messages import is_out_of_memory
from pyro_pac2m._runtime.tensors import tensors_in
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.rows import longest, taken
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.sites import Kind
from pyro_pac2m.scoring.handlers import WholePlates
from pyro_pac2m.scoring.preparing import in_eval_mode, modules_in_training
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.row_tracking import grown_sites
from pyro_pac2m.scoring.separable import are_separable
from pyro_pac2m.tools.comparison.data_tape import have_equal_values
from pyro_pac2m.tools.comparison.folds import Fold, Places
from pyro_pac2m.tools.comparison.splitting import Split, Splitting
from pyro_pac2m.tools.comparison.starting import Make, started
from pyro_pac2m.tools.comparison.survey import Survey, survey


def sliced_folds(
    make: Make, data: Batches, whole: Survey, splitting: Splitting, request: Request, seed: int
) -> list[Fold] | None:
    """One model's folds, or None if slices would change the model.

    :param whole: Its survey on all the data.
    """
    num_rows = longest(data.single)
    if not (num_rows and _data_follow_the_rows(whole)):
        return None
    splits = splitting.splits(num_rows, _rows_of_points(whole, np.arange(num_rows)), whole.subject)
    # A latent that runs through time, or one joint likelihood, can only be continued.
    continues = bool(whole.plan.of_rows) or whole.located.num_points == 1
    if continues and not all(map(_is_continued, splits)):
        return None

    codes, folds = splitting.group_codes(num_rows), []
    for split in splits:
        tested_rows = np.concatenate(split) if continues else split.held
        train, test = taken(data, split.kept), taken(data, tested_rows)
        fold = Fold(train, test, replace(request, past=train.single if continues else None))
        tested = _tried_slices(make, data, whole, split, fold, seed)
        if tested is None:
            return None
        folds.append(replace(fold, places=_places(tested, tested_rows, codes)))
    return folds


def _data_follow_the_rows(whole: Survey) -> bool:
    """Whether more rows give each data site more points. Any other would train and be scored."""
    return whole.plan.data <= grown_sites(whole.recording)[0]


def _is_continued(split: Split) -> bool:
    """Whether the training rows are consecutive, and the test rows follow them directly."""
    return bool((np.diff(np.concatenate(split)) == 1).all())


def _tried_slices(
    make: Make, data: Batches, whole: Survey, split: Split, fold: Fold, seed: int
) -> Survey | None:
    """The survey of the fold's test data. None if the model cannot be sliced in this way."""
    try:
        if _reads_outcomes_elsewhere(make, fold.train, whole, seed):
            return None
        with started(make, fold.train, seed) as (model, guide, _):
            if fold.request.past is None:
                both = taken(data, np.concatenate(split))
                if not _is_separable(model, guide, both, fold, whole):
                    return None
            request = replace(fold.request, num_rows=longest(fold.test.single))
            return survey(model, guide, fold.test, request, seed)
    except Exception as error:
        # The model and guide have run on all the rows, so the slices are at fault, as when a plate
        # or a parameter has a fixed size. Masks need no slices, and raise what is truly wrong.
        if is_out_of_memory(error):
            raise
        return None


def _is_separable(model: Any, guide: Any, both: Batches, fold: Fold, whole: Survey) -> bool:
    latents = {site.name for site in whole.recording.modelled if site.kind is Kind.LATENT}
    unsubsampled = WholePlates(whole.plan.whole_plates)(model)
    together, *parts = (
        Call(unsubsampled, guide, *batches.first(0)) for batches in (both, fold.train, fold.test)
    )
    with in_eval_mode(modules_in_training((model, guide)), fold.request):
        return are_separable(together, parts, of_rows=latents - whole.plan.shared)


def _reads_outcomes_elsewhere(make: Make, train: Batches, whole: Survey, seed: int) -> bool:
    """Whether a start on the slice reaches the outcomes of all the rows, as a closure may.

    Masks then take over, whose check tells whether it reads the held-out ones.
    """
    ids = _ids_of_outcomes(whole)
    passed = [tensor for tensor in whole.recording.call.tensors() if id(tensor) in ids]
    with CheckedIndices(), _Touches(ids, passed) as watch, started(make, train, seed):
        return watch.was_touched


def _ids_of_outcomes(whole: Survey) -> set[Any]:
    """The ids of the tensors from which the model, given all the rows, takes its outcomes."""
    recording = whole.recording
    arrays = arrays_in(recording.call[2:])
    sliced = {id(array) for array in arrays if len(array) == recording.num_rows}
    ids: set[Any] = set()
    for site in recording.modelled:
        if site.name in whole.plan.data and site.value is not None:
            ids |= recording.recorder.tags(site.value)
        elif site.name in whole.plan.data:  # a factor does not show which of its inputs they are
            ids |= recording.recorder.tags(site.log_prob) & sliced
    return ids


class _Touches(DispatchMode):
    """Notes whether an operation takes one of the arrays of outcomes.

    :param ids: Those of the arrays.
    :param passed: Those among them that are arguments. The script may hold another conversion of
        the same column, so they are also known by their values.
    """

    def __init__(self, ids: set[Any], passed: list[Tensor]) -> None:
        super().__init__()
        self._ids, self._passed, self.was_touched = ids, passed, False

    def perform(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.was_touched |= any(map(self._is_watched, tensors_in([args, kwargs])))
        return op(*args, **kwargs)

    def _is_watched(self, tensor: Tensor) -> bool:
        if tensor.layout is not torch.strided or tensor.numel() < 2:
            return False
        return id(tensor) in self._ids or any(have_equal_values(tensor, t) for t in self._passed)


def _rows_of_points(surveyed: Survey, rows: np.ndarray) -> np.ndarray | None:
    """Each point's row, for a survey of these rows. None if that cannot be told."""
    if surveyed.located.rows is not None:
        return rows[surveyed.located.rows[0].numpy()]
    return rows if surveyed.located.num_points == len(rows) else None


def _places(tested: Survey, rows: np.ndarray, codes: np.ndarray | None) -> Places:
    """Where the points of a survey of these rows lie, and in which groups."""
    first = _rows_of_points(tested, rows)
    if codes is None:
        return Places(first)
    last = first if tested.located.rows is None else rows[tested.located.rows[1].numpy()]
    if first is None or (codes[first] != codes[last]).any():
        raise ValueError(
            "groups cannot count in the errors, because the scored points do not each come from "
            "one group's rows of the data. Let the model observe tensors that it takes from its "
            "arguments."
        )
    return Places(first, codes[first])
