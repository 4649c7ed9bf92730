"""One run of a fresh model and guide as in training, but with no plate subsampled."""

from typing import NamedTuple

import pyro
from torch import Tensor

from pyro_pac2m.data.batches import Batches
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.enumeration import sum_out
from pyro_pac2m.points.points import Points, assemble
from pyro_pac2m.points.roles import Selection, assign_roles
from pyro_pac2m.points.run import RunSetup, TraceMaker
from pyro_pac2m.points.sites import Site, aligned
from pyro_pac2m.scoring.handlers import WholePlates
from pyro_pac2m.scoring.plan import Plan
from pyro_pac2m.tools.comparison.starting import Make, started


class WholeRun(NamedTuple):
    """What the run gave."""

    #: The guide's sites, and then the model's.
    sites: list[Site]
    #: By name, the unconstrained parameters at their initial values.
    parameters: dict[str, Tensor]

    def points(self, plan: Plan, selection: Selection) -> Points:
        """All its points, the masked ones included."""
        summed = sum_out(aligned(self.sites), 1)
        return assemble(assign_roles(summed, plan.description, selection), 1)


def whole_run(make: Make, data: Batches, plan: Plan, seed: int) -> WholeRun:
    """Make a model and guide, and run them on all the rows of ``data``.

    :param plan: That of the same model, which names the plates that subsample.
    """
    with started(make, data, seed) as (model, guide, _):
        model, guide = (WholePlates(plan.whole_plates)(part) for part in (model, guide))
        setup = RunSetup(TraceMaker(validates=False), lists_operations=False)
        sites = setup.run_until_known(Call(model, guide, *data.first(seed))).sites
        return WholeRun(sites, dict(pyro.get_param_store().named_parameters()))
