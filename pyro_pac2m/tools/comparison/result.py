"""What ``compare`` returns."""

import html
import math
import textwrap
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_pac2m._runtime.messages import listed
from pyro_pac2m._runtime.stored import Stored
from pyro_pac2m.scoring.calibration import coverage_note, curve, metrics, pooled
from pyro_pac2m.scoring.evaluate import Evaluation
from pyro_pac2m.tools.comparison import evidence
from pyro_pac2m.tools.comparison.plots import plot_comparison
from pyro_pac2m.tools.comparison.preflight import Fold
from pyro_pac2m.tools.comparison.runs import Run
from pyro_pac2m.tools.comparison.verdict import Verdict
from pyro_pac2m.tools.fitted import Fit

_COLUMNS = ["elpd", "se", "elpd_diff", "dse", "p_better", "mlpd", "seed_sd", "mcse"]
_METRICS = ["coverage_50", "coverage_90", "crps", "accuracy", "calibration_error"]
_ERRORS = ("rmse", "crps[", "bias")
_MEAN_WEIGHTS = (0.4, 0.7)
_DECIMALS = {"elpd": 1, "se": 1, "elpd_diff": 1, "dse": 1, "seed_sd": 1, "mcse": 1, "seconds": 1}


class Comparison(Stored):
    """Held-out scores of several losses or models. It prints as its table and its verdict."""

    #: Each point's unit in the order of the folds, which is that of the sites' errors.
    _fold_units: np.ndarray | None = None

    def __init__(
        self, runs: list[Run], folds: list[Fold], names: list[Any], reference: Any
    ) -> None:
        #: The name of the row that the others are measured against.
        self.reference = reference
        self._runs = {name: [run for run in runs if run.name == name] for name in names}
        finished = [name for name in names if not any(run.error for run in self._runs[name])]
        #: By name, the fit of the first seed and fold.
        self.fits: dict[str, Fit] = {n: own[0].fit for n, own in self._runs.items() if own[0].fit}

        by_seed = {name: self._by_seed(name, lambda result: result.pointwise) for name in finished}
        if len({scores.shape for scores in by_seed.values()}) > 1:
            counts = {name: scores.shape[1] for name, scores in by_seed.items()}
            raise ValueError(f"The rows score different points, so cannot be compared: {counts}.")
        #: Each held-out point's score in each row of the table, averaged over the seeds. Under
        #: cross-validation with at most one point per row of the data, the index is that row.
        self.pointwise = pd.DataFrame({name: seeds.mean(0) for name, seeds in by_seed.items()})
        self._totals = {name: seeds.sum(1) for name, seeds in by_seed.items()}
        self._units: np.ndarray | None = None
        self._unit = "points"
        self._place_points(folds)

        table = pd.DataFrame.from_dict({name: self._row(name) for name in names}, "index")
        errors = [column for column in table.columns if column.startswith(_ERRORS)]
        order = [*_COLUMNS, *(c for c in _METRICS if c in table), *errors, "seconds", "status"]
        #: One row for each loss and model, best first. ``elpd_diff`` is a row's ``elpd`` minus the
        #: reference's.
        self.table = table.reindex(columns=order).sort_values(
            ["elpd", "elpd_diff"], ascending=False, kind="stable"
        )
        #: All runs' training curves, with the columns ``name``, ``seed``, ``fold`` and ``step``.
        self.history = pd.concat(
            [
                run.fit.history.reset_index().assign(name=run.name, seed=run.seed, fold=run.fold)
                for run in runs
                if run.fit is not None
            ],
            ignore_index=True,
        )

    @property
    def winners(self) -> list[str]:
        """The rows whose log score is clearly better than the reference's, best first."""
        return [name for name, d in self._differences().items() if d.is_clear and d.gain > 0]

    @property
    def best(self) -> str:
        """The row to ship: the best winner that does not harm the mean, or else the reference."""
        sound = (name for name in self.winners if self.harm(name) is None)
        fallback = self.reference if self.reference in self._totals else self.table.index[0]
        return next(sound, fallback)

    @property
    def verdict(self) -> str:
        """The comparison in a few sentences, of which the first is the finding."""
        differences = self._differences()
        harms = {n: (*found, self._cure(n)) for n in differences if (found := self.harm(n))}
        infinite = {name: int(n) for name, n in np.isinf(self.pointwise).sum().items() if n}
        levels = {name: level for name in differences if (level := self.level(name))}
        best, means = self.best, None
        if best in differences:
            means = evidence.means(self._errors(best), self._errors(self.reference))
        return Verdict(
            *(self.reference, best, differences, len(self.pointwise), self._unit),
            *(harms, levels, means, infinite, self._caveats()),
        ).text()

    def difference(self, name: Any, other: Any, trimmed: float = 0.0) -> evidence.Difference:
        """The paired difference of two rows. It is for the package's own use."""
        with np.errstate(invalid="ignore"):
            by_seed = self._totals[name] - self._totals[other]
            seeds = by_seed.std(ddof=1) / math.sqrt(len(by_seed)) if len(by_seed) > 1 else 0.0
        noise = math.hypot(*np.nan_to_num([seeds, self._mcse(name), self._mcse(other)]))
        return evidence.paired(
            self.pointwise[name], self.pointwise[other], self._units, noise, trimmed
        )

    def harm(self, name: Any) -> tuple[str, float] | None:
        """The site whose mean the row harms, and by what factor. For the package's own use."""
        if name not in self._totals or self.reference not in self._totals:
            return None
        return evidence.harm(self._errors(name), self._errors(self.reference))

    def level(self, name: Any) -> evidence.Level | None:
        """How far the row's predicted total is off, if clearly. For the package's own use."""
        if name not in self._totals or self.reference not in self._totals:
            return None
        return evidence.level(self._errors(name), self._errors(self.reference), self._fold_units)

    def plot(self) -> Any:
        """A matplotlib figure of the differences, the calibration and the training curves."""
        curves = {name: curve(self._sums(name)) for name in self._totals}
        return plot_comparison(self.table, self.history, curves, self.reference)

    def __repr__(self) -> str:
        hidden = ["se", "p_better", "mcse", "coverage_50", "seconds"]
        shown = self._rounded().drop(columns=hidden, errors="ignore")
        return f"{shown.to_string(na_rep='-')}\n\n{textwrap.fill(self.verdict, 100)}"

    def _repr_html_(self) -> str:
        return f"{self._rounded().to_html(na_rep='')}<p>{html.escape(self.verdict)}</p>"

    def _rounded(self) -> pd.DataFrame:
        shown = self.table.dropna(axis=1, how="all")
        return shown.round({column: _DECIMALS.get(column, 3) for column in shown.columns})

    def _place_points(self, folds: list[Fold]) -> None:
        """Under cross-validation, put the points in their rows' order, and find the units."""
        labels = folds[0].split.labels
        parts = [fold.rows for fold in folds if fold.rows is not None]
        if len(parts) < len(folds) or self.pointwise.empty:
            return
        rows = np.concatenate(parts)
        if len(rows) != len(self.pointwise):  # a mask that follows the latents has moved them
            if labels is not None:
                raise ValueError("groups cannot count, because the draws change the points' mask.")
            return
        self._fold_units = rows if labels is None else labels[rows]
        if len(set(rows)) == len(rows):
            self.pointwise = self.pointwise.set_axis(rows).sort_index()
            rows = np.sort(rows)
        if labels is not None:
            self._units, self._unit = labels[rows], "groups"
        elif sum(len(set(part)) for part in parts) > len(set(rows)):
            self._units, self._unit = rows, "rows"  # the folds test some rows more than once

    def _evaluations(self, name: Any) -> list[Evaluation]:
        return [run.evaluation for run in self._runs[name] if run.evaluation]

    def _by_seed(self, name: Any, part: Any) -> np.ndarray:
        """``part`` of each evaluation, joined over the folds and stacked over the seeds."""
        folds: dict[int, list[torch.Tensor]] = {}
        for run in self._runs[name]:
            folds.setdefault(run.seed, []).append(part(run.evaluation).cpu().double())
        return np.stack([torch.cat(parts).numpy() for parts in folds.values()])

    def _errors(self, name: Any) -> dict[str, evidence.Errors]:
        first, *others = self._evaluations(name)
        sites = [site for site in first.errors if all(site in other.errors for other in others)]
        found = {}
        for site in sites:
            misses, _, crps, *values = self._by_seed(name, lambda e, s=site: e.errors[s]).T
            observed = values[0][:, 0] if values else None
            squares = np.square(misses).mean(1)
            found[site] = evidence.Errors(misses.mean(1), squares, crps.mean(), observed)
        return found

    def _sums(self, name: Any) -> Any:
        return pooled([result.sums for result in self._evaluations(name)])

    def _mcse(self, name: Any) -> float:
        return math.hypot(*(e.mcse for e in self._evaluations(name))) / len(self._totals[name])

    def _differences(self) -> dict[Any, evidence.Difference]:
        names = [n for n in self.table.index if n in self._totals and n != self.reference]
        has_reference = self.reference in self._totals
        return {name: self.difference(name, self.reference) for name in names if has_reference}

    def _row(self, name: Any) -> dict[str, Any]:
        if name not in self._totals:
            has_diverged = all(run.has_diverged for run in self._runs[name] if run.error)
            return {"status": "diverged" if has_diverged else "failed"}
        scores, totals = self.pointwise[name], self._totals[name]
        fits = [run.fit for run in self._runs[name] if run.fit]
        row: dict[str, Any] = {
            "elpd": scores.sum(),
            "se": evidence.error_of_sum(scores, self._units),
            "mlpd": scores.mean(),
            "seed_sd": pd.Series(totals).where(np.isfinite).std(),
            "mcse": self._mcse(name),
            "seconds": sum(fit.seconds for fit in fits),
            "status": "ok" if all(fit.converged for fit in fits) else "not converged",
        }
        if self.reference in self._totals:
            gain, error, *_ = self.difference(name, self.reference)
            chance = NormalDist().cdf(gain / error) if error > 0 else math.nan
            row |= {"elpd_diff": gain, "dse": error, "p_better": chance}
        errors = self._errors(name)
        for site, (misses, squares, crps, _) in errors.items():
            suffix = f"[{site}]" if len(errors) > 1 else ""
            row |= {f"rmse{suffix}": math.sqrt(squares.mean()), f"crps{suffix}": crps}
            row[f"bias{suffix}"] = misses.mean()
        return row | metrics(self._sums(name))

    def _cure(self, name: Any) -> str | None:
        """A loss that guards the mean more than this row's, unless a row does that well enough."""
        tried = {n: getattr(fit.loss, "mean_weight", 0.0) for n, fit in self.fits.items()}
        own = tried[name]
        if any(weight > own and self.harm(n) is None for n, weight in tried.items()):
            return None
        untried = (weight for weight in _MEAN_WEIGHTS if weight > max(tried.values()))
        cure = next((f"PACmBayes(mean_weight={weight})" for weight in untried), None)
        return cure or "a likelihood with heavier tails"

    def _caveats(self) -> list[str]:
        caveats = []
        for name, runs in self._runs.items():
            if failed := next((run for run in runs if run.error), None):
                outcome = "diverged" if failed.has_diverged else "failed with an error"
                caveats.append(f"{name} {outcome} ({failed.failure})")
        if moving := list(self.table.index[self.table["status"] == "not converged"]):
            caveats.append(
                f"{listed(moving)} had not converged, so the ranking may change; raise num_steps, "
                'or set it to "auto"'
            )
        if rough := [
            n for n in self._runs if any(e.needs_more_samples for e in self._evaluations(n))
        ]:
            caveats.append(f"More draws would move the score of {listed(rough)}; raise num_samples")
        notes = (coverage_note(self._sums(name)) for name in self._totals)
        return caveats + list(filter(None, notes))[:1]

    def _stored_state(self) -> dict[str, Any]:
        """An error's class may be a private one, so only its text is stored."""
        runs = {
            name: [vars(run) | {"error": run.error and RuntimeError(run.failure)} for run in own]
            for name, own in self._runs.items()
        }
        return vars(self) | {"_runs": runs}

    def _restore(self, state: dict[str, Any]) -> None:
        runs = {name: [Run(**run) for run in own] for name, own in state["_runs"].items()}
        vars(self).update(state, _runs=runs)
