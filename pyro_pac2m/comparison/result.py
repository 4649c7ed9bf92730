"""The result of a comparison: its table and its verdict."""

import html
import math
import textwrap
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from pyro_pac2m._internals.stored import Stored
from pyro_pac2m.comparison.folds import Split
from pyro_pac2m.comparison.plots import plot_comparison
from pyro_pac2m.scoring.calibration import curve, metrics, pooled
from pyro_pac2m.scoring.evaluate import Evaluation
from pyro_pac2m.training.fit import Fit

# A difference is clear beyond this many errors. Below 4 nats the error itself is unreliable, by
# the rule of thumb used with R's loo.
_CLEAR_ERRORS, _CLEAR_NATS = 2.0, 4.0
_COLUMNS = ["elpd", "se", "elpd_diff", "dse", "p_better", "mlpd", "seed_sd", "mcse"]
_METRICS = ["coverage_50", "coverage_90", "crps", "accuracy", "calibration_error"]
_DECIMALS = {"elpd": 1, "se": 1, "elpd_diff": 1, "dse": 1, "seed_sd": 1, "mcse": 1, "seconds": 1}


@dataclass
class Run:
    name: str
    seed: int
    fold: int
    fit: Fit | None = None
    evaluation: Evaluation | None = None
    error: Exception | None = None
    failure: str = ""


class Comparison(Stored):
    """Held-out scores of several losses. It prints as its table and its verdict."""

    def __init__(self, runs: list[Run], splits: list[Split], reference: str) -> None:
        #: The name of the loss that the others are measured against.
        self.reference = reference
        self._runs: dict[str, list[Run]] = {}
        for run in runs:
            self._runs.setdefault(run.name, []).append(run)
        self._failures = {run.name: run.failure for run in reversed(runs) if run.error}
        finished = {name: own for name, own in self._runs.items() if name not in self._failures}
        #: By name, the fit of the first seed and fold.
        self.fits: dict[str, Fit] = {n: own[0].fit for n, own in self._runs.items() if own[0].fit}

        by_seed = {name: _scores_by_seed(own) for name, own in finished.items()}
        #: Each held-out point's score under each loss, averaged over the seeds.
        self.pointwise = pd.DataFrame({name: seeds.mean(0) for name, seeds in by_seed.items()})
        self._groups: pd.Series | None = None
        self._index_by_row(splits, next(iter(finished.values()), []))
        self._calibrations = {
            name: pooled([run.evaluation.sums for run in own if run.evaluation])
            for name, own in finished.items()
        }
        self._totals = {name: seeds.sum(1) for name, seeds in by_seed.items()}

        table = pd.DataFrame.from_dict({name: self._row(name) for name in self._runs}, "index")
        order = [*_COLUMNS, *(c for c in _METRICS if c in table), "seconds", "status"]
        #: One row a loss, best first. ``elpd_diff`` is a loss's ``elpd`` minus the reference's.
        self.table = table.reindex(columns=order).sort_values(
            "elpd", ascending=False, kind="stable"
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

    def _index_by_row(self, splits: list[Split], runs: list[Run]) -> None:
        """Under cross-validation, put points that are rows of the data back in their order."""
        counts = [len(run.evaluation.pointwise) for run in runs[: len(splits)] if run.evaluation]
        rows = [split.rows for split in splits if split.rows is not None]
        if rows and counts == list(map(len, rows)):
            self.pointwise = self.pointwise.set_axis(np.concatenate(rows))
            groups = [split.groups for split in splits if split.groups is not None]
            if groups:
                self._groups = pd.Series(np.concatenate(groups), self.pointwise.index)
            self.pointwise = self.pointwise.sort_index()

    def _error_of_sum(self, scores: pd.Series) -> float:
        """Rows of one group are not independent, so a group counts as one unit."""
        centred = scores - scores.mean(skipna=False)
        units = centred if self._groups is None else centred.groupby(self._groups).sum()
        return float(units.std(skipna=False) * math.sqrt(len(units)))

    def _row(self, name: str) -> dict[str, Any]:
        if name in self._failures:
            return {"status": "diverged"}
        scores, totals = self.pointwise[name], self._totals[name]
        fits = [run.fit for run in self._runs[name] if run.fit]
        errors = [run.evaluation.mcse for run in self._runs[name] if run.evaluation]
        row: dict[str, Any] = {
            "elpd": scores.sum(),
            "se": self._error_of_sum(scores),
            "mlpd": scores.mean(),
            "seed_sd": totals.std(ddof=1) if len(totals) > 1 else math.nan,
            "mcse": math.hypot(*errors) / len(totals),
            "seconds": sum(fit.seconds for fit in fits),
            "status": "ok" if all(fit.converged for fit in fits) else "not converged",
        }
        if self.reference in self.pointwise:
            differences = scores - self.pointwise[self.reference]
            gain, error = differences.sum(skipna=False), self._error_of_sum(differences)
            chance = NormalDist().cdf(gain / error) if error > 0 else math.nan
            row |= {"elpd_diff": gain, "dse": error, "p_better": chance}
        return row | metrics(self._calibrations[name])

    def _is_clear(self, name: str) -> bool:
        """Whether the difference stands out from the test points', seeds' and draws' noise."""
        row: Any = self.table.loc[name]
        by_seed = self._totals[name] - self._totals[self.reference]
        seed_error = by_seed.std(ddof=1) / math.sqrt(len(by_seed)) if len(by_seed) > 1 else 0.0
        draw_errors = self.table.loc[[name, self.reference], "mcse"].fillna(0.0)
        error = math.hypot(row["dse"], seed_error, *draw_errors)
        size = abs(row["elpd_diff"])
        return bool(math.isinf(size) or (size > _CLEAR_NATS and size > _CLEAR_ERRORS * error))

    @property
    def winners(self) -> list[str]:
        """The losses that predict clearly better than the reference, best first."""
        gains = self.table["elpd_diff"]
        return [name for name in gains.index[gains > 0] if self._is_clear(name)]

    @property
    def verdict(self) -> str:
        """The comparison in one sentence."""
        caveats = [f"{name} diverged ({why})" for name, why in self._failures.items()]
        if moving := list(self.table.index[self.table["status"] == "not converged"]):
            caveats.append(f"{_listed(moving)} had not converged, so raise num_steps or lr")
        rough = [
            name
            for name, runs in self._runs.items()
            if any(run.evaluation and run.evaluation.needs_more_samples for run in runs)
        ]
        if rough:
            caveats.append(f"more draws would move the score of {_listed(rough)} (num_samples)")
        return "; ".join([self._finding(), *caveats]) + "."

    def _finding(self) -> str:
        reference = self.reference
        others = [name for name in self.table.index if name in self._totals and name != reference]
        if reference in self._failures or not others:
            return "There is nothing to compare"

        def with_margins(names: list[str]) -> str:
            per_point: Any = self.table[["elpd_diff", "dse"]].abs() / len(self.pointwise)
            margins = (per_point.loc[name].tolist() for name in names)
            return _listed([f"{gain:.3f} ± {error:.3f}" for gain, error in margins])

        if names := self.winners:
            side = "better"
        elif len(names := [name for name in others if self._is_clear(name)]) == len(others):
            side = "worse"
        else:
            tied = _listed([name for name in others if name not in names])
            worse = f", which beats {_listed(names)}" if names else ""
            return (
                f"There is no clear difference between {tied} and the reference, {reference}{worse}"
            )
        verb = "predicts" if len(names) == 1 else "predict"
        return (
            f"{_listed(names)} {verb} held-out data {side} than {reference}, "
            f"by {with_margins(names)} nats a point"
        )

    def plot(self) -> Any:
        """A matplotlib figure of the differences, the calibration and the training curves."""
        curves = {name: curve(sums) for name, sums in self._calibrations.items()}
        return plot_comparison(self.table, self.history, curves, self.reference)

    def _stored_state(self) -> dict[str, Any]:
        return vars(self) | {"_runs": {n: list(map(vars, own)) for n, own in self._runs.items()}}

    def _from_format_1(self, state: dict[str, Any]) -> dict[str, Any]:
        runs = {name: list(map(vars, own)) for name, own in state["_runs"].items()}
        sums = {name: vars(old)["_sums"] for name, old in state["_calibrations"].items()}
        return state | {"_runs": runs, "_calibrations": sums}

    def _restore(self, state: dict[str, Any]) -> None:
        runs = {name: [Run(**run) for run in own] for name, own in state["_runs"].items()}
        vars(self).update(state, _runs=runs)

    def _rounded(self) -> pd.DataFrame:
        shown = self.table.dropna(axis=1, how="all")
        return shown.round({column: _DECIMALS.get(column, 3) for column in shown.columns})

    def __repr__(self) -> str:
        shown = self._rounded().drop(columns=["mcse", "coverage_50", "crps"], errors="ignore")
        return f"{shown.to_string(na_rep='-')}\n\n{textwrap.fill(self.verdict, 100)}"

    def _repr_html_(self) -> str:
        return f"{self._rounded().to_html(na_rep='')}<p>{html.escape(self.verdict)}</p>"


def _scores_by_seed(runs: list[Run]) -> np.ndarray:
    folds: dict[int, list[np.ndarray]] = {}
    for run in runs:
        assert run.evaluation is not None
        folds.setdefault(run.seed, []).append(run.evaluation.pointwise.cpu().numpy())
    return np.stack([np.concatenate(parts) for parts in folds.values()])


def _listed(names: list[str]) -> str:
    *most, last = map(str, names)
    return f"{', '.join(most)} and {last}" if most else last
