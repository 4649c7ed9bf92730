"""One run of a fresh model and guide as in training, but with no plate subsampled.

Folds that work by masks need such a run, since it shows every point and all that training reads.
``leaks.py`` watches one to see where the held-out values go, and ``unconverted.py`` compares
several in which those values differ.
"""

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

#: It is a plain run, with one draw from the guide.
_NUM_PARTICLES = 1


class WholeRun(NamedTuple):
    """The sites and the parameters of one run on all the rows."""

    #: The guide's sites, and then the model's.
    sites: list[Site]
    #: By name, the unconstrained parameters at their initial values.
    parameters: dict[str, Tensor]

    def points(self, plan: Plan, selection: Selection) -> Points:
        """The run's data points. Those that the model itself masks are among them.

        :param plan: The plan of the same model, which says which latents each site reads.
        :param selection: The loss's ``data_plates`` and ``data_sites``.
        """
        sites = sum_out(aligned(self.sites), _NUM_PARTICLES)
        layout = assign_roles(sites, plan.description, selection)
        return assemble(layout, _NUM_PARTICLES)


def whole_run(make: Make, data: Batches, plan: Plan, seed: int) -> WholeRun:
    """Make a model and guide, and run them once on all the rows.

    The user's parameter store and random state end as they were.

    :param make: The user's function that returns a fresh model and its guide.
    :param data: All the rows, as a single batch. Folds accept no other data.
    :param plan: The plan of the same model, which names the plates that subsample.
    :param seed: It fixes the initial values and the draw, so that two runs can be compared.
    """
    with started(make, data, seed) as fresh:
        model = WholePlates(plan.whole_plates)(fresh.model)
        guide = WholePlates(plan.whole_plates)(fresh.guide)
        # ``started`` has just run the pair with Pyro's checks, so they are not repeated.
        setup = RunSetup(TraceMaker(validates=False), lists_operations=False)
        run = setup.run_until_known(Call(model, guide, *data.first(seed)))
        # Under module_local_params the store lacks the modules' parameters. It alone has those
        # that only this run has made, for the rows that the first run's minibatch left out.
        of_first_run = {name: param for param, name in fresh.parameter_names.items()}
        in_store = dict(pyro.get_param_store().named_parameters())
        return WholeRun(run.sites, of_first_run | in_store)
