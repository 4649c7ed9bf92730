"""Chooses a loss by cross-validation, and refits it on all the data."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pyro_pac2m._runtime.lock import exclusive
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.losses import PAC2Bayes, PACmBayes
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.tools.comparison.compare import (
    DEFAULT_PARTICLES,
    check_particles_are_used,
    checked_seeds,
    compare,
    crossed,
)
from pyro_pac2m.tools.comparison.result import Comparison
from pyro_pac2m.tools.comparison.runs import Row, Training, fresh_fit
from pyro_pac2m.tools.comparison.starting import Make
from pyro_pac2m.tools.fitted import Fit

# The share of points, at each end, that is set aside when a robust loss is judged. The outliers
# that it ignores are among the held-out rows too, and would count against it.
_TRIMMED = 0.02


@exclusive
def tune(
    make: Make | Mapping[str, Make],
    data: Any,
    *,
    folds: Any = 3,
    losses: Mapping[str, Any] | None = None,
    num_steps: int | Literal["auto"] | None = None,
    lr: float | None = None,
    final_lr: float | None = None,
    num_particles: int = DEFAULT_PARTICLES,
    progress: bool = True,
    **options: Any,
) -> Fit:
    """Cross-validate some losses, and return the chosen one's fit on all the data.

    The choice is the first row, unless another is clearly better or the first harms the predictive
    mean. The fit's ``choice`` names it, and its ``comparison`` holds the evidence. Like those of
    :func:`compare`, the fit has a parameter store of its own.

    >>> import pyro, torch
    >>> from pyro.distributions import Normal
    >>> from pyro.infer.autoguide import AutoNormal
    >>> def model(x, y=None):
    ...     slope = pyro.sample("slope", Normal(0.0, 3.0))
    ...     with pyro.plate("rows", len(x)):
    ...         pyro.sample("y", Normal(slope * x, 1.0), obs=y)
    >>> x = torch.linspace(1, 2, 200)
    >>> y = x * (1 + 3 * torch.randn(200))  # the slope varies from row to row
    >>> losses = {"ELBO": PAC2Bayes(variance_weight=0), "PACmBayes": PACmBayes()}
    >>> make = lambda: (model, AutoNormal(model))
    >>> tune(make, (x, y), folds=2, losses=losses).choice
    'PACmBayes'

    :param losses: By name. By default six, which with three folds make 19 fits: first
        ``PACmBayes()``; then it with robustness, with a larger ``mean_weight``, and without the
        mean term at two smaller values of ``kl_weight``; and the ELBO.

    The other arguments are those of :func:`compare`.
    """
    if "test" in options:
        raise TypeError(
            "tune cross-validates. To choose on given rows, pass folds=[(train, test)]."
        )
    if unknown := options.keys() - inspect.signature(compare).parameters.keys():
        raise TypeError(
            f"tune takes the arguments of compare, such as losses and seeds, not {min(unknown)}."
        )
    shared = {name: options.get(name) for name in ("data_plates", "data_sites")}
    check_particles_are_used(num_particles, losses)
    losses = _default_losses(num_particles, shared) if losses is None else losses
    seeds = checked_seeds(options.get("seeds", 1))
    options |= {"num_steps": num_steps, "lr": lr, "final_lr": final_lr, "progress": progress}
    options["seeds"] = seeds
    evidence = compare(make, data, folds=folds, losses=losses, **options)
    rows = crossed(make, losses, options.get("compile", False))
    choice = _choose(evidence, rows)
    train = Batches(data, "data", options.get("convert", True))
    training = Training(**{name: options[name] for name in options.keys() & Training._fields})
    try:
        result = fresh_fit(rows[choice], train, seeds[0], Selection.of(*shared.values()), training)
    except KeyboardInterrupt as interrupt:
        interrupt.comparison = evidence  # type: ignore[attr-defined]
        interrupt.args = (
            "The cross-validation had finished, and is this exception's .comparison.",
        )
        raise
    return replace(result, comparison=evidence, choice=choice)


def _default_losses(num_particles: int, shared: dict[str, Any]) -> dict[str, Any]:
    def loss(**options: Any) -> PACmBayes:
        return PACmBayes(num_particles, **options, **shared)

    return {
        "PACmBayes": loss(),
        "PACmBayes(robustness=0.03)": loss(robustness=0.03),
        "PACmBayes(mean_weight=0.7)": loss(mean_weight=0.7),
        # For networks. Under so weak a prior, the mean term did worse on validation rows.
        "PACmBayes(mean_weight=0, kl_weight=0.2)": loss(mean_weight=0, kl_weight=0.2),
        "PACmBayes(mean_weight=0, kl_weight=0.04)": loss(mean_weight=0, kl_weight=0.04),
        "Trace_ELBO": PAC2Bayes(num_particles, variance_weight=0, **shared),
    }


def _choose(evidence: Comparison, rows: Mapping[Any, Row]) -> Any:
    """The first row, unless it is unsound or another is clearly better.

    Picking the best score outright did no better, and often ruined the mean.
    """
    ranked = [name for name in evidence.table.index if name in evidence.pointwise]
    finite = [name for name in ranked if evidence.pointwise[name].max() < math.inf] or ranked
    sound = [name for name in finite if evidence.harm(name) is None] or finite
    first = next(iter(rows))
    default = first if first in sound else sound[0]

    def share_to_trim(name: Any) -> float:
        own, usual = (getattr(rows[row].loss, "robustness", 0) for row in (name, default))
        return _TRIMMED if own > usual else 0.0

    differences = {name: evidence.difference(name, default, share_to_trim(name)) for name in sound}
    better = [name for name, found in differences.items() if found.is_clear_gain]
    if not better:
        return default
    share = max(map(share_to_trim, better))  # all must be ranked by one measure
    return max(better, key=lambda name: evidence.difference(name, default, share).gain)
