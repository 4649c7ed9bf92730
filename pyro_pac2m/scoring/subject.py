"""What a score is of, so that only scores of the same thing are compared."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_pac2m.points.points import Points
from pyro_pac2m.points.sites import Kind, Site
from pyro_pac2m.scoring.cells import (
    data_of_points,
    elements_by_cell,
    point_of_each_cell,
    present_cells,
)
from pyro_pac2m.scoring.plan import Measure, Plan
from pyro_pac2m.scoring.stream import Chunk


class Subject(NamedTuple):
    """A digest of the scored points. Each tensor has one entry for each, and lies on the CPU."""

    #: The sum of the values that the point observes. It is NaN where the model does not show them:
    #: for a residual, and where a factor may be the Jacobian of other units.
    values: Tensor
    #: 1 if the point's score is a log density, 0 if it is a log probability, and NaN if the model
    #: does not say.
    is_density: Tensor

    def only(self, chosen: Tensor) -> "Subject":
        """The digest of the points that a mask or positions choose."""
        return Subject(self.values[chosen], self.is_density[chosen])


def subject_of(sites: Sequence[Site], points: Points, plan: Plan) -> Subject:
    """The digest of all the points of one run, the masked ones included.

    :param sites: The run's sites, before anything was summed out.
    """
    values = torch.zeros(len(points.weight), dtype=torch.float64, device="cpu")
    num_densities, num_observed = torch.zeros_like(values), torch.zeros_like(values)
    for placement in data_of_points(sites, points):
        site, is_present = placement.site, present_cells(placement.site)
        point = point_of_each_cell(placement, points).expand(is_present.shape)[is_present]
        if site.kind is Kind.FACTOR or site.value is None:
            values[point] = math.nan
            continue
        # Single precision first, so that the same data give the same sums in either precision.
        elements = elements_by_cell(site, site.value.detach())[is_present].float().double()
        is_known = not (site.varies or site.name in plan.residuals)
        values.index_add_(0, point, elements.nansum(-1) + (0.0 if is_known else math.nan))
        measure = plan.measures.get(site.name, Measure.UNKNOWN)  # only some draws may have the site
        num_densities.index_add_(0, point, _is_density(measure, elements))
        num_observed[point] = 1.0
    is_density = num_densities.clamp(max=1).where(num_observed > 0, math.nan)
    return Subject(values, is_density.float())


def _is_density(measure: Measure, elements: Tensor) -> Tensor:
    """For each cell: 1 for a density, 0 for a probability, and NaN if that is unknown."""
    if measure is Measure.DENSITY_BUT_AT_ZERO:
        return (elements != 0).any(-1).double()
    number = {Measure.DENSITY: 1.0, Measure.PROBABILITY: 0.0, Measure.UNKNOWN: math.nan}[measure]
    return elements.new_full(elements.shape[:1], number)


class Subjects:
    """A reducer that keeps the digest of the stream's points, without those that are masked."""

    def __init__(self) -> None:
        self._of_batches: list[Subject] = []
        self._of_this_batch: Subject | None = None
        self._is_counted = torch.zeros((), dtype=torch.bool, device="cpu")

    def add(self, chunk: Chunk) -> None:
        is_counted = chunk.points.weight.cpu() > 0
        if self._of_this_batch is None:
            self._of_this_batch = subject_of(chunk.sites, chunk.points, chunk.plan)
            self._is_counted = is_counted
        self._is_counted = self._is_counted | is_counted  # a mask may follow the draws

    def end_batch(self) -> None:
        assert self._of_this_batch is not None
        self._of_batches.append(self._of_this_batch.only(self._is_counted))
        self._of_this_batch = None

    def result(self) -> Subject:
        """The digest of all the batches."""
        return joined_subjects(self._of_batches)


def joined_subjects(parts: Sequence[Subject]) -> Subject:
    """The digest of the parts' points, one part after another."""
    return Subject(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))
