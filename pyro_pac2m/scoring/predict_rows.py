"""The table of predictions, with a line for each row of the data."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_pac2m._runtime.arguments import tail_of
from pyro_pac2m._runtime.interrupts import Restoring
from pyro_pac2m._runtime.lock import exclusive
from pyro_pac2m._runtime.random_state import Seeded
from pyro_pac2m.data.origin import batches_for
from pyro_pac2m.data.table import Table
from pyro_pac2m.points.sites import Lift, Site
from pyro_pac2m.scoring.kept_draws import KeptDraws, quantiles
from pyro_pac2m.scoring.moments import Moments
from pyro_pac2m.scoring.outcomes import read_outcome
from pyro_pac2m.scoring.plan import Plan
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.stream import Chunk, Function
from pyro_pac2m.scoring.values import prediction_stream


@exclusive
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
    tail, outcome = tail_of(prob), _Outcome()
    request = Request.of(
        local,
        data_plates,
        data_sites,
        from_prior,
        replicates=False,
        draws_classes=False,
        keep=outcome,
        eval_mode=eval_mode,
    )
    batches = batches_for(guide, data, convert)
    table = Table(batches)  # before the batches are read, which drops their index
    with Restoring(), Seeded(seed):
        stream = prediction_stream(model, guide, batches, num_samples, request, past, convert)
        outcome.choose(stream.plan, site)
        columns = _Columns(outcome, tail, stream.num_samples)
        stream.feed(columns)
    return _as_frame(columns.result(), table)


def _as_frame(columns: dict[str, Tensor], table: Table) -> pd.DataFrame:
    """A frame with the data's index, from columns that are each ``[rows, elements]``."""
    num_rows, num_elements = next(iter(columns.values())).shape
    index = table.index(num_rows)
    if num_elements > 1:
        elements = pd.Index(list(range(num_elements)) * num_rows, name="element")
        repeated = pd.DataFrame(index=index.repeat(num_elements))
        index = repeated.set_index(elements, append=True).index
    numbers = torch.stack([column.flatten() for column in columns.values()]).numpy()
    return pd.DataFrame(numbers.T, index=index, columns=_header(tuple(columns)).copy())


@lru_cache
def _header(names: tuple[str, ...]) -> pd.Index:
    """Cached, since pandas takes as long for an index of strings as for all the rest of a frame."""
    return pd.Index(names)


@dataclass
class _Outcome:
    """The ``keep`` of a request. It keeps nothing until :meth:`choose` has seen the plan."""

    name: str | None = None

    def choose(self, plan: Plan, site: str | None) -> None:
        """Follow this site, or else the only one that the model observes or predicts."""
        if plan.has_site_for_each_row:
            raise ValueError(
                "The model makes a site for each row, as a loop over time does, and this table "
                "needs one site for all rows. Use predict."
            )
        site = site and plan.observed_parts.get(site, site)
        names = sorted(name for name in plan.data if plan.families[name] != "Unit")
        # Without its values, an outcome that later sites read looks like a latent.
        others = sorted((plan.local | plan.from_prior) - plan.guided - plan.data)
        if site not in names + others and not (site is None and len(names) == 1):
            raise ValueError(
                f"site must name an outcome, a sample site that the guide does not draw. Here "
                f"those are {names + others}, and site is {site!r}."
            )
        self.name = site or names[0]

    def __call__(self, message: Any, site: Site, lift: Lift) -> dict[str, Tensor]:
        return read_outcome(message, lift, observes=False) if site.name == self.name else {}

    def in_chunk(self, chunk: Chunk) -> dict[str, Tensor]:
        """What ``read_outcome`` gave, as ``[draws, rows, elements]``, with classes last."""
        (site,) = (site for site in chunk.sites if site.name == self.name and not site.in_guide)
        found, num_draws = {}, len(chunk.draws)
        row_dim_from_right = chunk.plan.row_dims.get((site.name, "value"))
        for key in site.extras.keys() - {"value"}:
            tensor = site.extras[key][:num_draws].detach()
            classes = tensor.shape[-1:] if key == "probs" else ()
            if row_dim_from_right is not None:
                # A one-hot value has a dim for the classes too.
                dims_of_value = max(site.extras["value"].dim(), tensor.dim() - len(classes))
                tensor = tensor.movedim(dims_of_value + row_dim_from_right, 1)
            num_rows = tensor.shape[1] if tensor.dim() > 1 + len(classes) else 1
            tensor = tensor.reshape(len(tensor), num_rows, -1, *classes)
            found[key] = tensor.expand(num_draws, *tensor.shape[1:])
        return found


class _Columns:
    """A reducer that makes the table's columns, each ``[rows, elements]``.

    :param tail: The probability on each side of the interval.
    """

    def __init__(self, outcome: _Outcome, tail: float, num_samples: int) -> None:
        self._outcome, self._num_samples = outcome, num_samples
        self._levels = {"median": 0.5, "lower": tail, "upper": 1 - tail}
        self._of_batches: list[dict[str, Tensor]] = []
        # These are of the current batch. Only numbers have draws, and only classes an entropy.
        self._moments, self._entropy = Moments(), Moments()
        self._draws: KeptDraws | None = None

    def add(self, chunk: Chunk) -> None:
        outcome = self._outcome.in_chunk(chunk)
        if "probs" in outcome:
            self._moments.add(outcome["probs"], None)
            self._entropy.add(_entropy(outcome["probs"]), None)
        else:
            self._moments.add(outcome["mean"], outcome["variance"], outcome["draw"])
            self._draws = self._draws or KeptDraws(self._num_samples)
            self._draws.add(outcome["draw"].flatten(1))

    def end_batch(self) -> None:
        self._of_batches.append(
            self._of_numbers(self._draws) if self._draws else self._of_classes()
        )
        self._moments, self._entropy, self._draws = Moments(), Moments(), None

    def result(self) -> dict[str, Tensor]:
        """The columns of all batches, by name."""
        batches = self._of_batches
        return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}

    def _of_numbers(self, draws: KeptDraws) -> dict[str, Tensor]:
        mean, variance = self._moments.result()
        found = mean.new_empty(len(self._levels), mean.numel())
        for cells, sorted_draws in draws.sorted_blocks():
            found[:, cells] = quantiles(sorted_draws, list(self._levels.values()))
        by_level = dict(zip(self._levels, found.reshape(-1, *mean.shape), strict=True))
        return {"mean": mean, "sd": variance.sqrt(), **by_level}

    def _of_classes(self) -> dict[str, Tensor]:
        probs, mean_entropy = self._moments.result()[0], self._entropy.result()[0]
        columns = {f"prob[{number}]": prob for number, prob in enumerate(probs.unbind(-1))}
        columns["entropy"] = _entropy(probs.clamp(min=0))
        columns["mutual_information"] = (columns["entropy"] - mean_entropy).clamp(min=0)
        return columns


def _entropy(probs: Tensor) -> Tensor:
    return torch.special.entr(probs).sum(-1)
