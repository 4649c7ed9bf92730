"""What the verdict claims, on scores that are made up so that the truth is known."""

import math

import numpy as np
import pandas as pd
import pytest
import torch

from pyro_pac2m import PAC2Bayes, PACmBayes
from pyro_pac2m.scoring.evaluate import Evaluation
from pyro_pac2m.tools.comparison.folds import Places
from pyro_pac2m.tools.comparison.result import Comparison
from pyro_pac2m.tools.comparison.runs import Run
from pyro_pac2m.tools.fitted import Fit


def comparison(observed=None, losses=None, coverages=None, converged=True, **rows):
    """Each row is scores, or those and the errors of the mean. The first is the reference."""
    runs = []
    for name, row in rows.items():
        scores, errors = row if isinstance(row, tuple) else (row, torch.ones(len(row)))
        loss = (losses or {}).get(name, PACmBayes(mean_weight=0))
        columns = [errors] * 3 + ([] if observed is None else [observed])
        history = pd.DataFrame({"log_predictive": [math.nan]})
        fit = Fit(None, None, loss, history, 0.0, converged, (), {}, None, None)
        evaluation = Evaluation(scores, 0.0, 0.0, 1000, errors={"y": torch.stack(columns, 1)})
        if coverages:
            evaluation.sums = sums_with_coverage(coverages[name], len(scores))
        runs.append(Run(name, 0, 0, fit, evaluation))
    return Comparison(runs, [Places()], list(rows), next(iter(rows)))


def sums_with_coverage(coverage, count):
    sums = dict.fromkeys(["numbers", "width_50", "width_90", "crps"], torch.tensor(float(count)))
    return sums | {"covered": torch.full((21,), coverage * count)}


def noise(count=200):
    return 0.1 * torch.randn(count)


def test_it_leads_with_the_finding():
    result = comparison(ELBO=noise(), a=noise() + 1, b=noise() + 2, c=noise() - 1, d=noise())
    assert result.winners == ["b", "a"] and result.best == "b"
    first, second, third, _ = result.verdict.split(". ")
    assert first.startswith("b predicts held-out data better than ELBO, by ")
    assert second.startswith("So does a, by ") and third.startswith("c is worse, by ")


@pytest.mark.parametrize("count", [2, 9, 10, 99, 100])
def test_few_points_are_named(count):
    result = comparison(ELBO=noise(count), a=noise(count) + 5)
    assert result.winners == ["a"] * (count >= 10)
    assert ("too few" in result.verdict) == (count < 100)


def test_a_difference_that_two_points_carry_is_named():
    lucky = noise().index_fill(0, torch.tensor([3, 7]), 40.0)
    assert "One or two points carry" in comparison(ELBO=noise(), a=lucky).verdict
    assert "One or two" not in comparison(ELBO=noise(), a=noise() + 0.1).verdict


@pytest.mark.parametrize("is_shared", [True, False])
def test_an_infinite_score_is_named_and_the_other_points_still_count(is_shared):
    reference, other = noise(), noise() + 1
    reference[0], other[0] = -math.inf, -math.inf if is_shared else 0.0
    result = comparison(ELBO=reference, a=other)
    assert "infinite" in result.verdict and result.winners == ["a"]
    assert result.table.index[0] == "a"


def test_harm_from_one_huge_error_is_named_though_a_t_test_misses_it():
    errors = torch.randn(200)
    ruined = errors.index_fill(0, torch.tensor([5]), 1500.0)
    excess = (ruined**2 - errors**2).numpy()
    assert excess.sum() < 2 * excess.std() * np.sqrt(200)
    result = comparison(ELBO=(noise(), errors), a=(noise() + 2, ruined), b=(noise() + 1, errors))
    assert result.winners == ["a", "b"] and result.best == "b"
    size = f"{math.sqrt(float((ruined**2).mean() / (errors**2).mean())):.0f} times"
    assert all(
        words in result.verdict for words in ("But a harms", size, "mean_weight=0.4", "ship b")
    )


@pytest.mark.parametrize(("factor", "is_harm"), [(1.04, False), (1.15, True), (0.5, False)])
def test_a_small_harm_needs_clear_evidence(factor, is_harm):
    errors = torch.randn(200)
    result = comparison(ELBO=(noise(), errors), a=(noise() + 1, factor * errors))
    assert ("harms" in result.verdict) == is_harm and result.best == ("ELBO" if is_harm else "a")


@pytest.mark.parametrize("factor", [1, 2])
def test_a_larger_mean_weight_is_the_cure_only_if_the_one_in_the_table_harms_too(factor):
    errors = torch.randn(200)
    rows = {"ELBO": (noise(), errors), "a": (noise() + 2, 2 * errors)}
    rows["b"] = noise() + 1, factor * errors
    verdict = comparison(losses={"b": PACmBayes(mean_weight=0.4)}, **rows).verdict
    assert "mean_weight=0.4" not in verdict and "robustness" not in verdict
    assert ("try PACmBayes(mean_weight=0.7)." in verdict) == (factor == 2)


def test_no_cure_is_named_when_a_sound_row_gains_as_much():
    errors = torch.randn(200)
    result = comparison(
        ELBO=(noise(), errors), a=(noise() + 1, 2 * errors), b=(noise() + 2, errors)
    )
    assert "But a harms" in result.verdict and "try" not in result.verdict


def levels(observed, **means):
    """Rows that each predict one mean throughout. Later rows score better."""
    rows = {n: (noise(len(observed)) + i, m - observed) for i, (n, m) in enumerate(means.items())}
    return comparison(observed, **rows)


def test_a_wrong_level_is_given_in_percent_with_the_best_sound_row():
    observed = (torch.arange(4000) % 10 == 0).double()
    result = levels(observed, ELBO=0.101, sound=0.098, low=0.08)
    assert result.best == "low" and result.table.loc["low", "bias"] == pytest.approx(-0.02)
    assert result.verdict.endswith(
        "The predicted total of 'y' is 20% too low under low, against 1.0% too high under ELBO. "
        "The best row with no sign of a wrong level is sound. For any row, predict_totals corrects "
        "the level."
    )


def test_wrong_levels_share_a_sentence_and_limit_what_to_ship():
    observed = (torch.arange(4000) % 10 == 0).double()
    verdict = levels(observed, ELBO=0.101, ruined=0.6, low=0.08).verdict
    assert "is 20% too low under low and 500% too high under ruined, against" in verdict
    assert "ship low for single points." in verdict


@pytest.mark.parametrize(
    ("count", "reference", "other"),
    [(100, 0.1, 0.08), (4000, 0.08, 0.07), (400_000, 0.1, 0.098)],
    ids=["within chance", "the reference is off too", "too small to matter"],
)
def test_other_levels_pass(count, reference, other):
    observed = (torch.arange(count) % 10 == 0).double()
    assert "wrong level" not in levels(observed, ELBO=reference, a=other).verdict


def test_the_level_of_signed_values_is_not_a_percentage():
    verdict = levels(torch.linspace(-1, 1, 1000), ELBO=0.01, a=0.2).verdict
    assert "too high by 0.2 per value" in verdict and "%" not in verdict


def test_a_winner_with_a_sound_mean_is_said_to_have_one():
    errors, observed = torch.tensor([1.0, -1.0] * 100), torch.full((200,), 10.0)
    result = comparison(observed, ELBO=(noise(), errors - 0.1), a=(noise() + 1, errors + 0.2))
    words = "a keeps the mean of 'y': its RMSE is 1.01 times that of ELBO, and its predicted total"
    assert f"{words} is 2.0% too high, against 1.0% too low." in result.verdict


@pytest.mark.parametrize("spiked", [["a"], ["ELBO"], ["ELBO", "a", "b"]])
def test_a_score_of_plus_infinity_wins_nothing_and_its_point_is_named(spiked):
    rows = {"ELBO": noise(), "a": noise() + 2, "b": noise() + 1}
    for name in spiked:
        rows[name][17] = math.inf
    result = comparison(**rows)
    sound = [name for name in ("a", "b") if name not in spiked]
    assert result.winners == sound and result.best == next(iter(sound), "a")
    assert set(result.table.index[-len(spiked) :]) == set(spiked)
    assert set(result.table.loc[spiked, "status"]) == {"infinite"}
    assert "infinite at point 17" in result.verdict and "zero density" not in result.verdict
    assert result.table.loc["b", "elpd_diff"] == pytest.approx(200, rel=0.05)


def test_a_reference_with_an_infinite_density_is_not_the_row_to_ship():
    reference = noise().index_fill(0, torch.tensor([3]), math.inf)
    result = comparison(ELBO=reference, a=noise() - 1)
    assert result.best == "a"
    assert result.verdict.startswith("ELBO has no usable score, and a ranks first of the others.")


@pytest.mark.parametrize(
    ("coverage", "count", "is_named"),
    [(0.5, 200, True), (0.79, 200, True), (0.81, 2000, False), (0.79, 20, False), (0.1, 9, False)],
)
def test_intervals_that_cover_far_less_than_they_claim_are_named(coverage, count, is_named):
    rows = {"ELBO": noise(count), "a": noise(count) + 1}
    verdict = comparison(coverages={"ELBO": coverage, "a": coverage}, **rows).verdict
    assert (f"cover only {coverage:.0%}" in verdict) == is_named


def test_the_advice_on_coverage_is_what_has_not_been_tried():
    rows = {"ELBO": noise(), "a": noise() + 2, "b": noise() + 1}
    low = {"ELBO": 0.2, "a": 0.5, "b": 0.6}
    second_order = dict.fromkeys(rows, PAC2Bayes())
    assert "try PACmBayes(), or a" in comparison(None, second_order, low, **rows).verdict
    assert "try a likelihood with more spread" in comparison(coverages=low, **rows).verdict
    verdict = comparison(coverages=low | {"b": 0.88}, **rows).verdict
    assert "intervals of a cover only 50% of the held-out values. Those of b cover 88%." in verdict


@pytest.mark.parametrize(
    ("converged", "status", "words"),
    [(False, "not converged", "had not converged"), (None, "not checked", "could not be checked")],
)
def test_a_failed_check_of_convergence_is_not_taken_for_either_answer(converged, status, words):
    result = comparison(converged=converged, ELBO=noise(), a=noise())
    assert set(result.table["status"]) == {status} and words in result.verdict
    assert result.verdict.count("converged") == 1
