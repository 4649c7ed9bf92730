"""Finds leaks from arguments that are no tensors, such as a frame under ``convert=False``.

The tape cannot follow what pandas, NumPy or Python compute. But these values are ours to pass, so
they are changed: once to the lowest value of their column, and once to the highest. What differs
between the two runs has read them.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyro
import torch
from torch import Tensor

from pyro_pac2m._runtime.autograd import quiet_gradients
from pyro_pac2m._runtime.containers import arrays_in, map_arrays
from pyro_pac2m._runtime.messages import is_out_of_memory
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.rows import longest
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.points.sites import Kind
from pyro_pac2m.points.tape import MANY, NONE
from pyro_pac2m.scoring.cells import data_of_points, elements_by_cell, point_of_each_cell
from pyro_pac2m.scoring.plan import Located
from pyro_pac2m.tools.comparison.data_tape import have_equal_values
from pyro_pac2m.tools.comparison.leaks import counted_cells, mark
from pyro_pac2m.tools.comparison.masks import Masks
from pyro_pac2m.tools.comparison.starting import Make
from pyro_pac2m.tools.comparison.survey import Survey
from pyro_pac2m.tools.comparison.whole_run import WholeRun, whole_run

# Threads may add up a sum in another order from one run to the next. This is relative to the
# largest number of a tensor, in single precision.
_ROUNDING = 1e-5


class _Column(NamedTuple):
    """One column of an argument."""

    array: Any
    position: int
    #: For each row, the rank of its value among the column's distinct ones, or -1 if it is missing.
    ranks: np.ndarray


class UnconvertedOutcomes:
    """The columns of such arguments from which a model takes its outcomes, if there are any.

    :param whole: The survey of the same model on the same data.
    """

    def __init__(
        self, make: Make, data: Batches, whole: Survey, selection: Selection, seed: int
    ) -> None:
        self._make, self._data, self._whole = make, data, whole
        self._selection, self._seed = selection, seed
        self._num_rows = longest(data.single)
        arrays = [array for array in arrays_in(data.single) if len(array) == self._num_rows]
        self._columns = [c for array in arrays for c in _columns_of(array) if self._is_observed(c)]
        #: For each point, the row and the column that it observes, or else NONE or MANY.
        self._indices = [self._observed_index(dim) for dim in (0, 1)] if self._columns else []

    def located(self) -> Located:
        """The rows of the arguments that each point reads, in these columns or in tensors."""
        in_tensors = self._whole.located
        if not self._columns:
            return in_tensors
        rows = self._indices[0]
        if (rows == MANY).any():
            raise self._leak()
        first, last = (rows.where(rows != NONE, other) for other in in_tensors[1:])
        return Located(in_tensors.is_counted, first, last)

    def check_no_leak(self, is_held: Tensor, masks: Masks) -> None:
        """Refuse a fold whose fit would depend on the values that it holds out.

        :param is_held: For each point, whether it is held out.
        :param masks: Those under which the fold is trained.
        """
        if not self._columns:
            return
        is_secret = torch.zeros(self._num_rows, len(self._columns), dtype=torch.bool, device="cpu")
        mark(is_secret, [index[is_held] for index in self._indices])
        pair = self._at_extremes(self._columns, is_secret.numpy(), lambda r: _training(r, masks))
        if pair is None or len(pair[0]) != len(pair[1]) or not all(map(_agree, *pair)):
            raise self._leak()

    def _is_observed(self, column: _Column) -> bool:
        """Whether it changes the observed values. A key for sorting changes only their order."""
        every_other_row = np.arange(self._num_rows)[:, None] % 2 == 0
        pair = self._at_extremes([column], every_other_row, self._observed_values)
        return pair is not None and not have_equal_values(*(each.sort().values for each in pair))

    def _observed_index(self, dim: int) -> Tensor:
        """For each point, the index that it observes along the rows (0) or the columns (1).

        The index is found one binary digit at a time. A point that changes both with the indices
        that have a 0 there and with those that have a 1 observes several.
        """
        shape = self._num_rows, len(self._columns)
        indices = np.indices(shape)[dim]
        found = torch.zeros(len(self._whole.points.weight), dtype=torch.long, device="cpu")
        reads_some, reads_many = found.bool(), found.bool()
        for digit in range(shape[dim].bit_length()):
            has_one = (indices >> digit) % 2 == 1
            with_zeros, with_ones = map(self._changed_points, (~has_one, has_one))
            found += with_ones.long() << digit
            reads_some |= with_zeros | with_ones
            reads_many |= with_zeros & with_ones
        return found.where(reads_some, NONE).where(~reads_many, MANY)

    def _changed_points(self, is_changed: np.ndarray) -> Tensor:
        """For each point, whether its observed value follows these cells of the columns."""
        pair = self._at_extremes(self._columns, is_changed, self._observed_values)
        if pair is None:
            raise self._leak()
        return ~torch.isclose(pair[0], pair[1], rtol=0, atol=0, equal_nan=True)

    def _observed_values(self, run: WholeRun) -> Tensor:
        """For each point, the sum of the values that it observes."""
        points = run.points(self._whole.plan, self._selection)
        if len(points.weight) != len(self._whole.points.weight):
            raise ValueError("The changed values select other points.")
        sums = torch.zeros(len(points.weight), dtype=torch.float64, device="cpu")
        for placement in data_of_points(run.sites, points):
            site = placement.site
            if site.kind is not Kind.FACTOR and site.value is not None:
                by_cell = elements_by_cell(site, site.value.detach()).double().sum(-1)
                point = point_of_each_cell(placement, points).expand(by_cell.shape)
                sums.index_add_(0, point.flatten(), by_cell.flatten())
        return sums

    def _at_extremes(
        self, columns: list[_Column], is_changed: np.ndarray, read: Callable[[WholeRun], Any]
    ) -> list[Any] | None:
        """``read`` of the runs with these cells at their lowest and highest. None if one fails."""
        results = []
        for is_highest in (False, True):
            data = self._data.like(_changed(self._data.single, columns, is_changed, is_highest))
            try:
                with pyro.validation_enabled(False), torch.enable_grad(), warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # they would be about values that we made up
                    results.append(read(whole_run(self._make, data, self._whole.plan, self._seed)))
            except Exception as error:
                # The model runs on the true values, so ours are at fault, and may be in any way:
                # repeated keys break a pivot. For a column of outcomes, the callers then refuse.
                if is_out_of_memory(error):
                    raise
                return None
        return results

    def _leak(self) -> ValueError:
        return ValueError(
            f"folds cannot hold out values of '{min(self._whole.plan.data)}', because code outside "
            "torch reads them for more than their own points, as y.mean() does in NumPy or pandas. "
            "Their score would not be held-out. Give priors constants, and centre, scale or code "
            "the outcomes beforehand. Or pass test data in place of folds."
        )


def _columns_of(array: Any) -> list[_Column]:
    """Those that have different values. A tensor has none, since the tape follows it."""
    if not isinstance(array, pd.DataFrame | pd.Series | np.ndarray | list):
        return []
    columns = []
    for position, (_, values) in enumerate(_as_frame(array).items()):
        try:
            ranks = pd.factorize(values, sort=True)[0]
        except TypeError:  # its cells hold lists or other objects that have no order
            continue
        if ranks.max() > 0:
            columns.append(_Column(array, position, ranks))
    return columns


def _as_frame(array: Any) -> pd.DataFrame:
    """A copy, with a column for each element of a row."""
    if isinstance(array, pd.DataFrame | pd.Series):
        return pd.DataFrame(array).copy()
    elements = np.array(array, dtype=object if isinstance(array, list) else None)
    return pd.DataFrame(elements.reshape(len(array), -1))


def _changed(batch: Any, columns: list[_Column], is_changed: np.ndarray, is_highest: bool) -> Any:
    """A copy of the arguments, with these cells at their column's lowest or highest value.

    :param is_changed: In the shape ``[rows, columns]``. Missing values stay missing.
    """

    def changed(array: Any) -> Any:
        own = [
            (c, cells) for c, cells in zip(columns, is_changed.T, strict=True) if c.array is array
        ]
        if not own:
            return array
        frame = _as_frame(array)
        for (_, position, ranks), cells in own:
            extreme = ranks.argmax() if is_highest else (ranks == 0).argmax()
            sources = np.where(cells & (ranks >= 0), extreme, np.arange(len(ranks)))
            frame.isetitem(position, frame.iloc[:, position].array.take(sources))
        return _in_form_of(array, frame)

    return map_arrays(changed, batch)


def _in_form_of(array: Any, frame: pd.DataFrame) -> Any:
    """The inverse of :func:`_as_frame`."""
    if isinstance(array, pd.DataFrame):
        return frame
    if isinstance(array, pd.Series):
        return pd.Series(frame.iloc[:, 0].array, array.index, name=array.name)
    if isinstance(array, list):
        return frame.to_numpy(object).reshape(np.array(array, dtype=object).shape).tolist()
    return frame.to_numpy(array.dtype, copy=True).reshape(array.shape)


def _training(run: WholeRun, masks: Masks) -> list[Tensor]:
    """What a step of the fold's training sees: the terms that count, and their gradient.

    The gradient shows a term whose coefficient starts at zero.
    """
    terms = [
        site.scaled().where(counted_cells(site, masks).to(site.log_prob.device), 0.0)
        for site in run.sites
        if site.log_prob is not None
    ]
    total = torch.stack([term.sum() for term in terms]).sum()
    parameters = list(run.parameters.values())
    gradients = quiet_gradients(total, parameters) if parameters and total.requires_grad else ()
    return [tensor.detach().to_dense() for tensor in (*terms, *gradients)]


def _agree(first: Tensor, second: Tensor) -> bool:
    """Whether they are equal but for rounding, wherever our values have left both finite."""
    if first.shape != second.shape:
        return False
    is_finite = first.isfinite() & second.isfinite()
    first, second = first[is_finite], second[is_finite]
    return not len(first) or bool((first - second).abs().max() <= _ROUNDING * first.abs().max())
