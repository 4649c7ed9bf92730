"""Chooses a loss by cross-validation, and refits it on all the data."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import pyro
from pyro.optim import PyroOptim

from pyro_pac2m._internals.pyro_runtime import fresh_copy
from pyro_pac2m.arguments import checked_count
from pyro_pac2m.comparison.compare import checked_seeds, compare, crossed
from pyro_pac2m.comparison.preflight import Make, start
from pyro_pac2m.comparison.result import Comparison
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.isolation.random_state import Seeded
from pyro_pac2m.losses import PAC2Bayes, PACmBayes
from pyro_pac2m.training.fit import fit, progress_bar
from pyro_pac2m.training.result import Fit

# The share of points, at each end, that is set aside when a robust loss is judged. The outliers
# that it ignores are among the held-out rows too, and would count against it.
_TRIMMED = 0.02


def tune(
    make: Make | Mapping[str, Make],
    data: Any,
    *,
    folds: Any = 3,
    losses: Mapping[str, Any] | None = None,
    num_steps: int = 2000,
    lr: float | None = None,
    final_lr: float | None = None,
    num_particles: int = 16,
    progress: bool = True,
    **options: Any,
) -> Fit:
    """Cross-validate some losses, and return the chosen one's fit on all the data.

    The choice is the first row, unless another is clearly better or the first harms the predictive
    mean. The fit's ``choice`` names it, and its ``comparison`` holds the evidence. Like those of
    :func:`compare`, the fit has a parameter store of its own.

    :param losses: By name. By default six, which with three folds make 19 fits: first the blend
        ``PACmBayes(elbo_weight=0.1)``; then it with robustness, and with a larger ``elbo_weight``;
        plain ``PACmBayes`` with two smaller values of ``kl_weight``; and the ELBO.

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
    losses = _default_losses(num_particles, shared) if losses is None else losses
    training: Any = {
        "num_steps": checked_count("num_steps", num_steps),
        "lr": lr,
        "final_lr": final_lr,
    }
    options["seeds"] = checked_seeds(options.get("seeds", 1))
    rows = crossed(make, losses, options.get("compile", False))
    with progress_bar(num_steps, progress) as bar:
        evidence = compare(
            make, data, folds=folds, losses=losses, progress=bar, **training, **options
        )
        choice = _choose(evidence, rows)
        bar.set_description(f"{choice}, on all rows")
        optim, (chosen_make, loss) = options.get("optim"), rows[choice]
        training["optim"] = fresh_copy(optim) if isinstance(optim, PyroOptim) else optim
        convert = options.get("convert", True)
        with pyro.get_param_store().scope() as store, Seeded(options["seeds"][0]):
            model, guide, _ = start(chosen_make, Batches(data, convert=convert).first(0))
            training |= {"loss": copy.deepcopy(loss), "progress": bar, "convert": convert}
            result = fit(model, guide, data, **training)
    result = result.in_store(store)
    result.comparison, result.choice = evidence, choice
    return result


def _default_losses(num_particles: int, shared: dict[str, Any]) -> dict[str, Any]:
    def blend(elbo_weight: float = 0.1, **options: Any) -> PACmBayes:
        return PACmBayes(num_particles, elbo_weight=elbo_weight, **options, **shared)

    return {
        "blend": blend(),
        "blend(robustness=0.03)": blend(robustness=0.03),
        "blend(elbo_weight=0.3)": blend(0.3),
        # For networks. Under so weak a prior, the blend's mean term would collapse the guide.
        "PACmBayes(kl_weight=0.2)": blend(0.0, kl_weight=0.2),
        "PACmBayes(kl_weight=0.04)": blend(0.0, kl_weight=0.04),
        "Trace_ELBO": PAC2Bayes(num_particles, variance_weight=0, **shared),
    }


def _choose(evidence: Comparison, rows: Mapping[Any, tuple[Make, Any]]) -> Any:
    """Picking the best score outright did no better, and often ruined the mean."""
    ranked = [name for name in evidence.table.index if name in evidence.pointwise]
    sound = [name for name in ranked if evidence.harm(name) is None]
    first = next(iter(rows))
    start = first if first in sound else sound[0]

    def trimmed(name: Any) -> float:
        own, usual = (getattr(rows[row][1], "robustness", 0) for row in (name, start))
        return _TRIMMED if own > usual else 0.0

    differences = {name: evidence.difference(name, start, trimmed(name)) for name in sound}
    better = [name for name, found in differences.items() if found.is_clear and found.gain > 0]
    share = max(map(trimmed, better), default=0.0)  # all must be ranked by one measure
    return max(better, key=lambda name: evidence.difference(name, start, share).gain, default=start)
