"""What ``compare`` and ``Comparison.of`` return."""

import html
import math
import textwrap
from collections.abc import Callable, Mapping
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_pac2m._runtime.messages import listed
from pyro_pac2m._runtime.stored import Stored
from pyro_pac2m.losses import PACmBayes
from pyro_pac2m.scoring.calibration import coverage_note, curve, metrics, pooled
from pyro_pac2m.scoring.evaluate import Evaluation
from pyro_pac2m.scoring.subject import joined_subjects
from pyro_pac2m.tools.comparison import evidence
from pyro_pac2m.tools.comparison.folds import Places
from pyro_pac2m.tools.comparison.likeness import (
    check_evaluations,
    check_same_subject,
    subject_or_stand_in,
)
from pyro_pac2m.tools.comparison.plots import plot_comparison
from pyro_pac2m.tools.comparison.runs import Run
from pyro_pac2m.tools.comparison.verdict import Harm, Undercoverage, Verdict
from pyro_pac2m.tools.fitted import Fit

_COLUMNS = ["elpd", "se", "elpd_diff", "dse", "p_better", "mlpd", "seed_sd", "mcse"]
_METRICS = ["coverage_50", "coverage_90", "crps", "accuracy", "calibration_error"]
_ERRORS = ("rmse", "crps[", "bias")
_HISTORY = ["step", "loss", "log_predictive", "name", "seed", "fold"]
# The values of mean_weight that are suggested in turn against harm to the mean: the default of
# PACmBayes, and the larger one that tune tries.
_MEAN_WEIGHTS = (0.4, 0.7)
_DECIMALS = {"elpd": 1, "se": 1, "elpd_diff": 1, "dse": 1, "seed_sd": 1, "mcse": 1, "seconds": 1}


class Comparison(Stored):
    """Held-out scores of several losses or models. It prints as its table and its verdict."""

    def __init__(
        self, runs: list[Run], places: list[Places], names: list[Any], reference: Any
    ) -> None:
        #: The name of the row that the others are measured against.
        self.reference = reference
        self._runs = {name: [run for run in runs if run.name == name] for name in names}
        finished = [name for name in names if not any(run.error for run in self._runs[name])]
        self._check_same_points(finished)
        #: By name, the fit of the first seed and fold. :meth:`of` gives none.
        self.fits: dict[str, Fit] = {n: own[0].fit for n, own in self._runs.items() if own[0].fit}

        by_seed = {name: self._by_seed(name, lambda result: result.pointwise) for name in finished}
        #: Each held-out point's score in each row of the table, averaged over the seeds. Under
        #: cross-validation with at most one point per row of the data, the index is that row.
        self.pointwise = pd.DataFrame({name: seeds.mean(0) for name, seeds in by_seed.items()})
        # By the name of each row that has finished, its summed score under each seed.
        self._totals = {name: seeds.sum(1) for name, seeds in by_seed.items()}
        # Where points are not independent: each one's unit, in the order of ``pointwise`` and in
        # that of the folds, and what the units are.
        self._units: np.ndarray | None = None
        self._fold_units: np.ndarray | None = None
        self._unit = "points"
        self._place_points(places)

        #: One row for each loss and model, best first. ``elpd_diff`` is a row's ``elpd`` minus the
        #: reference's.
        self.table = self._ranked_table()
        curves = [
            run.fit.history.reset_index().assign(name=run.name, seed=run.seed, fold=run.fold)
            for run in runs
            if run.fit is not None
        ]
        #: All runs' training curves, with the columns ``name``, ``seed``, ``fold`` and ``step``.
        self.history = (
            pd.concat(curves, ignore_index=True) if curves else pd.DataFrame(columns=_HISTORY)
        )

    @classmethod
    def of(cls, evaluations: Mapping[str, Evaluation]) -> "Comparison":
        """The table, verdict and plot of :func:`compare`, for guides that you have trained.

        >>> import pyro, torch
        >>> from pyro.distributions import Normal
        >>> from pyro.infer import SVI, Trace_ELBO
        >>> from pyro.infer.autoguide import AutoNormal
        >>> from pyro_pac2m import PAC2Bayes, evaluate
        >>> def model(y):
        ...     level = pyro.sample("level", Normal(0.0, 3.0))
        ...     with pyro.plate("rows", len(y)):
        ...         pyro.sample("y", Normal(level, 1.0), obs=y)
        >>> train, test = 2 * torch.randn(2, 200)  # twice the noise that the model assumes
        >>> scores = {}
        >>> for name, loss in {"ELBO": Trace_ELBO(), "PAC2Bayes": PAC2Bayes()}.items():
        ...     pyro.clear_param_store()
        ...     guide = AutoNormal(model)
        ...     svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), loss)
        ...     for step in range(100):
        ...         _ = svi.step(train)
        ...     scores[name] = evaluate(model, guide, (test,))
        >>> Comparison.of(scores).best
        'PAC2Bayes'

        :param evaluations: By name, results of :func:`evaluate` on the same held-out data. The
            first is the reference.
        :raises ValueError: If they are of different points, or some of densities and others of
            probabilities, or if two were made with the same parameters.
        """
        is_dict = isinstance(evaluations, Mapping) and len(evaluations) > 0
        if not (is_dict and all(isinstance(each, Evaluation) for each in evaluations.values())):
            raise TypeError(
                "Comparison.of takes a dict of the results of evaluate, such as "
                "{'ELBO': evaluate(model, guide, test), 'ours': ...}."
            )
        check_evaluations(evaluations)
        runs = [Run(name, seed=0, fold=0, evaluation=each) for name, each in evaluations.items()]
        return cls(runs, [Places()], list(evaluations), reference=next(iter(evaluations)))

    @property
    def winners(self) -> list[str]:
        """The rows whose log score is clearly better than the reference's, best first."""
        return [name for name, found in self._differences().items() if found.is_clear_gain]

    @property
    def best(self) -> str:
        """The row to ship: the best winner that does not harm the mean, or else the reference."""
        for name in self.winners:
            if self.harm(name) is None:
                return name
        is_usable = self.reference in self._totals and self.reference not in self._spikes()
        return self.reference if is_usable else self.table.index[0]

    @property
    def verdict(self) -> str:
        """The comparison in a few sentences, of which the first is the finding."""
        differences, best, means = self._differences(), self.best, None
        if best in differences:
            means = evidence.means(self._errors(best), self._errors(self.reference))
        num_impossible = (self.pointwise == -math.inf).sum()
        return Verdict(
            reference=self.reference,
            best=best,
            differences=differences,
            num_points=len(self.pointwise),
            unit=self._unit,
            harms={n: Harm(*harm, self._cure(n)) for n in differences if (harm := self.harm(n))},
            levels={name: level for name in differences if (level := self.level(name))},
            means=means,
            undercoverage=self._undercoverage(best),
            impossible={name: int(count) for name, count in num_impossible.items() if count},
            spikes=self._spikes(),
            caveats=self._caveats(),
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

    def _check_same_points(self, names: list[Any]) -> None:
        """Before training, only the first batch of the test data was looked at."""
        subjects = {}
        for name in names:
            for seed in dict.fromkeys(run.seed for run in self._runs[name]):
                own = [run.evaluation for run in self._runs[name] if run.seed == seed]
                subject = joined_subjects([subject_or_stand_in(each) for each in own if each])
                subjects[name if name not in subjects else f"{name}, seed {seed}"] = subject
        check_same_subject(subjects)

    def _place_points(self, places: list[Places]) -> None:
        """Under cross-validation, put the points in their rows' order, and find the units."""
        rows_of_folds = [fold.rows for fold in places if fold.rows is not None]
        groups_of_folds = [fold.groups for fold in places if fold.groups is not None]
        if len(rows_of_folds) < len(places) or self.pointwise.empty:
            return
        rows = np.concatenate(rows_of_folds)
        groups = np.concatenate(groups_of_folds) if groups_of_folds else None
        if len(rows) != len(self.pointwise):  # a mask that follows the latents has moved them
            if groups is not None:
                raise ValueError("groups cannot count, because the draws change the points' mask.")
            return
        self._fold_units = rows if groups is None else groups
        num_rows, order = len(np.unique(rows)), np.arange(len(rows))
        if num_rows == len(rows):
            order = rows.argsort()
            self.pointwise = self.pointwise.set_axis(rows).iloc[order]
        if groups is not None:
            self._units, self._unit = groups[order], "groups"
        elif num_rows < len(rows):  # a row has several points, or several folds test it
            self._units, self._unit = rows, "rows"

    def _ranked_table(self) -> pd.DataFrame:
        table = pd.DataFrame.from_dict({name: self._row(name) for name in self._runs}, "index")
        errors = [column for column in table.columns if column.startswith(_ERRORS)]
        columns = [*_COLUMNS, *(c for c in _METRICS if c in table), *errors, "seconds", "status"]
        table = table.reindex(columns=columns)
        # A score of +inf ranks below all others, and above the rows that have no score.
        ranks = table[["elpd", "elpd_diff"]].assign(
            is_scored=table.index.isin(list(self._totals)),
            is_sound=~table.index.isin(list(self._spikes())),
        )
        keys = ["is_scored", "is_sound", "elpd", "elpd_diff"]
        return table.loc[ranks.sort_values(keys, ascending=False, kind="stable").index]

    def _spikes(self) -> dict[Any, list[Any]]:
        """By row, the labels of the points at which its density is infinite, if it has any."""
        is_infinite = self.pointwise == math.inf
        return {
            name: list(self.pointwise.index[is_infinite[name]])
            for name in self.pointwise
            if is_infinite[name].any()
        }

    def _evaluations(self, name: Any) -> list[Evaluation]:
        return [run.evaluation for run in self._runs[name] if run.evaluation]

    def _by_seed(self, name: Any, part: Callable[[Evaluation], torch.Tensor]) -> np.ndarray:
        """``part`` of each evaluation, joined over the folds and stacked over the seeds."""
        folds: dict[int, list[torch.Tensor]] = {}
        for run in self._runs[name]:
            assert run.evaluation is not None
            folds.setdefault(run.seed, []).append(part(run.evaluation).cpu().double())
        return np.stack([torch.cat(parts).numpy() for parts in folds.values()])

    def _errors(self, name: Any) -> dict[str, evidence.Errors]:
        """By site, how the row's predictions miss, for the sites that every fold could check."""
        first, *others = self._evaluations(name)
        sites = [site for site in first.errors if all(site in other.errors for other in others)]
        found = {}
        for site in sites:
            columns = self._by_seed(name, partial(_errors_at, site))
            misses, _, crps, *values = columns.T  # the earliest releases did not keep the values
            observed = values[0][:, 0] if values else None
            squares = np.square(misses).mean(1)
            found[site] = evidence.Errors(misses.mean(1), squares, crps.mean(), observed)
        return found

    def _sums(self, name: Any) -> Any:
        return pooled([result.sums for result in self._evaluations(name)])

    def _mcse(self, name: Any) -> float:
        return math.hypot(*(e.mcse for e in self._evaluations(name))) / len(self._totals[name])

    def _differences(self) -> dict[Any, evidence.Difference]:
        """Those from the reference, best first, for the rows that can be judged."""
        if self.reference not in self._totals:
            return {}
        left_out = {self.reference, *self._spikes()}
        names = [name for name in self.table.index if name in self._totals and name not in left_out]
        return {name: self.difference(name, self.reference) for name in names}

    def _row(self, name: Any) -> dict[str, Any]:
        if name not in self._totals:
            return {"status": self._status(name)}
        scores, totals = self.pointwise[name], self._totals[name]
        fits = [run.fit for run in self._runs[name] if run.fit]
        with np.errstate(invalid="ignore"):  # the scores may be infinite on both sides
            row: dict[str, Any] = {"elpd": scores.sum(), "mlpd": scores.mean()}
        row |= {
            "se": evidence.error_of_sum(scores, self._units),
            "seed_sd": pd.Series(totals).where(np.isfinite).std(),
            "mcse": self._mcse(name),
            "seconds": sum(fit.seconds for fit in fits) if fits else math.nan,
            "status": self._status(name),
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

    def _status(self, name: Any) -> str:
        runs = self._runs[name]
        if name not in self._totals:
            return "diverged" if all(run.has_diverged for run in runs if run.error) else "failed"
        if name in self._spikes():
            return "infinite"
        convergence = [run.fit.converged if run.fit else None for run in runs]
        if False in convergence:
            return "not converged"
        return "not checked" if None in convergence else "ok"

    def _cure(self, name: Any) -> str | None:
        """A loss that guards the mean more than this row's, unless a row does that well enough."""
        if not self.fits:  # the user has run the loops
            return "keep_means(model, guide, train) after the loop"
        tried = {n: getattr(fit.loss, "mean_weight", 0.0) for n, fit in self.fits.items()}
        own = tried[name]
        if any(weight > own and self.harm(n) is None for n, weight in tried.items()):
            return None
        untried = (weight for weight in _MEAN_WEIGHTS if weight > max(tried.values()))
        cure = next((f"PACmBayes(mean_weight={weight})" for weight in untried), None)
        return cure or "a likelihood with heavier tails"

    def _coverage(self, name: Any) -> float:
        """That of the row's 90% intervals. NaN if it has none, or if censoring would bias it."""
        if name not in self._totals or coverage_note(sums := self._sums(name)):
            return math.nan
        return metrics(sums).get("coverage_90", math.nan)

    def _undercoverage(self, best: Any) -> Undercoverage | None:
        """The coverage of the best row and what to do, if its intervals miss far too often."""
        coverage = self._coverage(best)
        num_units = len(self.pointwise) if self._units is None else len(np.unique(self._units))
        if not evidence.covers_far_less(coverage, num_units):
            return None
        for name in self.table.index:
            if self._coverage(name) > evidence.FAR_LESS_COVERAGE and name not in self._spikes():
                return Undercoverage(coverage, f"Those of {name} cover {self._coverage(name):.0%}")
        wider = "a likelihood with more spread, such as a negative binomial or a Student-t"
        if not any(isinstance(fit.loss, PACmBayes) for fit in self.fits.values()):
            wider = f"PACmBayes(), or {wider}"
        return Undercoverage(coverage, f"To widen them, try {wider}")

    def _caveats(self) -> list[str]:
        """Sentences on the runs themselves."""
        caveats = []
        for name, runs in self._runs.items():
            if failed := next((run for run in runs if run.error), None):
                outcome = "diverged" if failed.has_diverged else "failed with an error"
                caveats.append(f"{name} {outcome} ({failed.failure})")
        status = self.table["status"]
        if moving := list(status.index[status == "not converged"]):
            caveats.append(
                f"{listed(moving)} had not converged, so the ranking may change; raise num_steps, "
                'or set it to "auto"'
            )
        if unchecked := [n for n in status.index[status == "not checked"] if n in self.fits]:
            caveats.append(
                f"It could not be checked whether {listed(unchecked)} had converged, so look at "
                "the training curves in plot()"
            )
        evaluations = {name: self._evaluations(name) for name in self._runs}
        if rough := [n for n, own in evaluations.items() if any(e.needs_more_samples for e in own)]:
            caveats.append(f"More draws would move the score of {listed(rough)}; raise num_samples")
        if not self.fits:
            caveats += self._caveats_on_evaluations()
        notes = (coverage_note(self._sums(name)) for name in self._totals)
        return caveats + list(filter(None, notes))[:1]

    def _caveats_on_evaluations(self) -> list[str]:
        """What :meth:`of` could not check of the evaluations that it was given."""
        evaluations = {name: each for name in self._runs for each in self._evaluations(name)}
        caveats = []
        if old := [name for name, each in evaluations.items() if each.subject is None]:
            caveats.append(
                f"An earlier release stored the evaluation of {listed(old)}, so it could not be "
                "fully checked that all rows score the same values, and by densities or by "
                "probabilities alike"
            )
        if sites := [site for each in evaluations.values() for site in each.observed_elsewhere]:
            caveats.append(
                f"The values of '{sites[0]}' did not come from the data that evaluate was given. "
                "If the model holds its training outcomes, as under poutine.condition, then these "
                "scores are not held-out, so let compare cross-validate it"
            )
        return caveats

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


def _errors_at(site: str, evaluation: Evaluation) -> torch.Tensor:
    return evaluation.errors[site]
