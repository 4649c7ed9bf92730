"""The table of predictions, with a line for each row of the data."""

import math
from collections.abc import Iterable
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m.data.origin import batches_for
from pyro_pac2m.data.table import Table
from pyro_pac2m.scoring.intervals import tail_of
from pyro_pac2m.scoring.outcomes import Moments, Outcome
from pyro_pac2m.scoring.quantiles import Quantiles
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.stream import Chunk, Function
from pyro_pac2m.scoring.values import prediction_stream


def predict_rows(
    model: Function,
    guide: Function,
    data: Any,
    *,
    prob: float = 0.9,
    site: str | None = None,
    num_samples: int = 1000,
    seed: int | None = 0,
    from_prior: Iterable[str] | None = None,
    past: Any = None,
    local: str = "prior",
    data_plates: Iterable[str] | None = None,
    data_sites: Iterable[str] | None = None,
    convert: bool = True,
    eval_mode: bool = False,
) -> pd.DataFrame:
    """Each row's prediction and interval, without keeping any draw of the parameters.

    The frame has the data's index, and the columns ``mean``, ``sd``, ``median``, ``lower`` and
    ``upper``. For classes it has ``prob[0]``, ``prob[1]`` and so on, their ``entropy`` in nats, and
    ``mutual_information``, the part of the entropy that comes from the guide's spread. Where a row
    holds several values, a second level of the index counts them.

    >>> import pyro, torch
    >>> from pyro.distributions import Normal
    >>> from pyro.infer.autoguide import AutoNormal
    >>> def model(x, y=None):
    ...     slope = pyro.sample("slope", Normal(0.0, 3.0))
    ...     with pyro.plate("rows", len(x)):
    ...         pyro.sample("y", Normal(slope * x, 1.0), obs=y)
    >>> x, guide = torch.linspace(0, 1, 50), AutoNormal(model)
    >>> _ = guide(x, 2 * x)  # in place of training
    >>> list(predict_rows(model, guide, (x,)).columns)
    ['mean', 'sd', 'median', 'lower', 'upper']

    :param prob: The probability of the intervals.
    :param site: The outcome, if the model has several.

    The other arguments are those of :func:`predict`.
    """
    tail, outcome = tail_of(prob), Outcome(for_totals=False)
    wishes = {"replicates": False, "keep": outcome, "eval_mode": eval_mode}
    request = Request.of(local, data_plates, data_sites, from_prior, **wishes)
    index = Table(batches := batches_for(guide, data, convert))
    with Restoring(), Seeded(seed):
        stream = prediction_stream(model, guide, batches, num_samples, request, past, convert)
        outcome.choose(stream.plan, site)
        stream.feed(table := _Table(outcome, stream.num_samples, tail))
    stream.check_modes()
    columns = {name: torch.cat([part[name] for part in table.parts]) for name in table.parts[0]}
    count, width = next(iter(columns.values())).shape
    rows = index.index(count)
    frame = pd.DataFrame({name: column.flatten().numpy() for name, column in columns.items()})
    if width == 1:
        return frame.set_axis(rows)
    elements = pd.Index(list(range(width)) * count, name="element")
    return frame.set_axis(rows.repeat(width)).set_index(elements, append=True)


class _Table:
    """Reduces each batch to its columns, each ``[rows, elements]``."""

    def __init__(self, outcome: Outcome, count: int, tail: float) -> None:
        self._outcome, self._count = outcome, count
        self._levels = {"median": 0.5, "lower": tail, "upper": 1 - tail}
        self.parts: list[dict[str, Tensor]] = []

    def add(self, chunk: Chunk) -> None:
        kept = {key: tensor.detach() for key, tensor in self._outcome.of(chunk).items()}
        if chunk.draws.start == 0:
            self._moments, self._entropy = Moments(), torch.zeros((), device="cpu")
            self._quantiles = None
            if "draw" in kept:
                support = chunk.plan.supports[self._outcome.name or ""]
                is_discrete = getattr(support, "is_discrete", False)
                self._quantiles = Quantiles(self._count, kept["draw"][0].numel(), is_discrete)
        if self._quantiles is None:
            self._moments.add(kept["probs"], None)
            self._entropy = self._entropy + _entropy(kept["probs"]).sum(0).cpu().double()
        else:
            self._moments.add(kept.get("mean", kept["draw"]), kept.get("variance"))
            self._quantiles.add(kept["draw"].flatten(1))

    def end_batch(self) -> None:
        mean, variance = self._moments.result()
        if self._quantiles is None:
            columns = {f"prob[{number}]": prob for number, prob in enumerate(mean.unbind(-1))}
            columns["entropy"] = _entropy(mean.clamp(min=0))
            excess = columns["entropy"] - self._entropy / self._count
            columns["mutual_information"] = excess.clamp(min=0)
        else:
            ends = self._quantiles.result(list(self._levels.values())).double()
            columns = {"mean": mean, "sd": variance.sqrt().where(~mean.isnan(), math.nan)}
            columns |= zip(self._levels, ends.reshape(-1, *mean.shape), strict=True)
        self._quantiles = None
        self.parts.append(columns)


def _entropy(probs: Tensor) -> Tensor:
    return torch.special.entr(probs).sum(-1)
