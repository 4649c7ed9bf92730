"""Takes the likelihood's own moments and probabilities out of a run, row by row."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, OneHotCategorical, StudentT

from pyro_pac2m._runtime.tensors import tensor_of
from pyro_pac2m.points.distributions import core, factorise, joint_mask, own_mask, widen
from pyro_pac2m.points.sites import Kind, Lift, Site
from pyro_pac2m.scoring.plan import Plan
from pyro_pac2m.scoring.replicates import fresh_draw
from pyro_pac2m.scoring.stream import Chunk


class Outcome:
    """The ``keep`` of a request. It keeps nothing until :meth:`choose` has seen the plan.

    Each tensor is ``[particles, rows, elements]``, and ``probs`` has the classes after that.

    :param for_totals: Whether to keep the ``observed`` values, in place of ``probs`` or a ``draw``.
    """

    def __init__(self, for_totals: bool) -> None:
        self._for_totals = for_totals
        self.name: str | None = None

    def choose(self, plan: Plan, site: str | None) -> None:
        """Follow this site, or else the only one that the model observes or predicts."""
        if plan.has_site_for_each_row:
            raise ValueError(
                "The model makes a site for each row, as a loop over time does, and this table "
                "needs one site for all rows. Use predict."
            )
        names = sorted(name for name in plan.data if plan.families[name] != "Unit")
        if site not in names and not (site is None and len(names) == 1):
            raise ValueError(
                f"site must name the outcome, a sample site that the model observes or that "
                f"nothing reads. Here those are {names}, and site is {site!r}."
            )
        self.name = site or names[0]
        self._row_dim = plan.row_dims.get((self.name, "value"))

    def __call__(self, message: Any, site: Site, lift: Lift) -> dict[str, Tensor]:
        if site.name != self.name:
            return {}
        fn, value = message["fn"], tensor_of(message["value"])
        inner, shape = core(fn), torch.broadcast_shapes(fn.shape(), value.shape)
        dim = 0 if self._row_dim is None else len(shape) + self._row_dim

        def by_row(tensor: Tensor, *classes: int) -> Tensor:
            whole = tensor.expand(*(shape or (1,)), *classes).movedim(dim, 0)
            return lift(whole.reshape(len(whole), -1, *classes), 0)

        if isinstance(inner, Bernoulli | Categorical | OneHotCategorical) and not self._for_totals:
            probs = inner.probs
            probs = torch.stack([1 - probs, probs], -1) if isinstance(inner, Bernoulli) else probs
            shape = shape[:-1] if isinstance(inner, OneHotCategorical) else shape
            return {"probs": by_row(probs, probs.shape[-1])}
        found = _moments(inner)
        if not self._for_totals:
            found["draw"] = fresh_draw(fn, value) if site.kind is Kind.OBSERVED else value
        elif site.kind is Kind.OBSERVED:
            elements, freed = factorise(fn)
            outer = True if message["mask"] is None else widen(message["mask"], freed)
            mask = tensor_of(joint_mask(outer, own_mask(elements, value)))
            found["observed"] = (1.0 * value).where(widen(mask, elements.event_dim), math.nan)
        return {key: by_row(tensor) for key, tensor in found.items()}

    def of(self, chunk: Chunk) -> dict[str, Tensor]:
        """The tensors, with one row for each of the chunk's draws, and with their gradients."""
        (site,) = (site for site in chunk.sites if site.name == self.name and not site.in_guide)
        count, extras = len(chunk.draws), site.extras.items()
        return {key: t[:count].expand(count, *t.shape[1:]) for key, t in extras if key != "value"}


def _moments(fn: Any) -> dict[str, Tensor]:
    if isinstance(fn, StudentT):  # its own write in place, which vmap cannot
        variance = (fn.scale**2 * fn.df / (fn.df - 2)).where(fn.df > 2, math.inf)
        return {"mean": fn.loc.where(fn.df > 1, math.nan), "variance": variance}
    try:
        return {"mean": fn.mean, "variance": fn.variance}
    except (AttributeError, NotImplementedError):
        return {}


class Moments:
    """The mean and the variance of a mixture over draws, without the draws."""

    def __init__(self) -> None:
        self._count = 0

    def add(self, means: Tensor, variances: Tensor | None) -> None:
        """Take in the components of some more draws."""
        means = means.detach()
        if not self._count:  # sums about a value near the mean lose no digits
            self._origin = 1.0 * means[0]
            self._sums = torch.zeros(2, *means.shape[1:], dtype=torch.double, device="cpu")
        centred = means - self._origin
        self._count += len(means)
        self._sums[0] += centred.sum(0).cpu()
        self._sums[1] += centred.square_().sum(0).cpu()
        if variances is not None:
            self._sums[1] += variances.detach().sum(0).cpu()

    def result(self) -> tuple[Tensor, Tensor]:
        """In double precision, on the CPU."""
        shift, square = self._sums / self._count
        return self._origin.cpu() + shift, (square - shift.square()).clamp(min=0)
