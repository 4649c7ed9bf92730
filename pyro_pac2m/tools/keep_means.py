"""Keeps the ELBO's means after a training loop of the user's own."""

from typing import Any

from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.lock import exclusive
from pyro_pac2m._runtime.messages import MeansNotKept, warn
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.origin import origin_of, remember
from pyro_pac2m.losses import PAC2Bayes
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.tools.fit import checked_loss, progress_bar
from pyro_pac2m.training.pipeline import Job, keep_means_of
from pyro_pac2m.training.stages import MEANS, Stages
from pyro_pac2m.training.stores import opened


@exclusive
def keep_means(
    model: Function,
    guide: Function,
    data: Any = (),
    loss: Any = None,
    *,
    convert: bool = True,
    progress: bool = True,
) -> bool:
    """Move a trained guide in place, until its predictions have the means of the ELBO's fit.

    This package's losses widen the guide, and under a log link that raises the means. :func:`fit`
    ends with this move, and after a loop of your own it takes this one call. It also finds how far
    the rows of :func:`predict` must share their draws. If it raises, nothing has changed.

    >>> import pyro, torch
    >>> from pyro.distributions import Normal, Poisson
    >>> from pyro.infer.autoguide import AutoNormal
    >>> from pyro_pac2m import PAC2Bayes
    >>> def model(y):
    ...     level = pyro.sample("level", Normal(0.0, 3.0))
    ...     with pyro.plate("rows", len(y)):
    ...         pyro.sample("y", Poisson(level.exp()), obs=y)
    >>> y, guide = torch.tensor([0.0, 1, 2, 9] * 25), AutoNormal(model)
    >>> svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), PAC2Bayes())
    >>> losses = [svi.step(y) for _ in range(50)]
    >>> keep_means(model, guide, (y,))
    True

    :param data: All the data that trained the guide, in any form that :func:`fit` takes. For a
        model that takes its data from elsewhere, leave this out.
    :param loss: The loss that trained the guide. Only its ``kl_weight``, ``robustness``,
        ``data_plates``, ``data_sites`` and ``particle_chunk`` count.
    :param convert: Whether NumPy arrays and pandas objects in the data become tensors.
    :return: Whether the means were kept. If not, a warning says why, and the guide has not moved.
    """
    loss = checked_loss(PAC2Bayes() if loss is None else loss, compile=False)
    batches = Batches(data, "data", convert)
    with Restoring(), opened(model, guide) as pair, Seeded(0, only_torch=True):
        with progress_bar(None, progress) as bar:
            stages = Stages(bar)
            sharing = keep_means_of(Job(*pair, batches, loss), stages)
        remember(guide, origin_of(batches) | sharing)
    if stages[MEANS].status != "done":
        warn(f"The means were not kept. {stages[MEANS].note}", MeansNotKept)
    return stages[MEANS].status == "done"
