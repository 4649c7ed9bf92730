import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

from pyro_pac2m import evaluate, predict
from pyro_pac2m.scoring import kept_draws
from pyro_pac2m.scoring.predict_rows import predict_rows
from regressions import line, regression, solved_guide


def guide(*args, **kwargs):
    pyro.sample("a", dist.Normal(1.0, 0.5))


def model_of(likelihood):
    def model(x, y=None):
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", likelihood(a * x), obs=y)

    return model


NORMAL = model_of(lambda mean: dist.Normal(mean, 1.0))


@pytest.mark.parametrize("room", [10**7, 100], ids=["in memory", "in a file"])
def test_a_normal_matches_its_closed_form(room, monkeypatch):
    monkeypatch.setattr(kept_draws, "_MOST_BYTES_IN_MEMORY", room)
    x = torch.tensor([0.0, 1.0, -4.0])
    table = predict_rows(NORMAL, guide, (x,), prob=0.8, num_samples=4000)
    sd = (1 + (0.5 * x) ** 2).sqrt()
    expected = torch.stack([x, sd, x, x - 1.2816 * sd, x + 1.2816 * sd], 1)
    assert list(table.columns) == ["mean", "sd", "median", "lower", "upper"]
    assert ((torch.tensor(table.to_numpy()) - expected).abs() < 0.08 * sd[:, None]).all()
    assert table.loc[0, ["mean", "sd"]].tolist() == [0, 1]  # the likelihood's own, not sampled


@pytest.mark.parametrize("block", [10**6, 7000])
@pytest.mark.parametrize(
    "law",  # these fit into one byte, only at times into one or two, and into neither
    [stats.poisson(0.07), stats.poisson(215), stats.poisson(64_800), stats.cauchy(1e6, 3)],
)
def test_kept_draws_come_back_whole_in_any_blocks(law, block, monkeypatch):
    monkeypatch.setattr(kept_draws, "_MOST_BYTES_IN_MEMORY", 1000)
    monkeypatch.setattr(kept_draws, "_DRAWS_IN_A_BLOCK", block)
    draws, levels = law.rvs((1000, 50), random_state=0), [0.05, 0.5, 0.95]
    kept = kept_draws.KeptDraws(1000)
    for chunk in torch.tensor(draws).split(24):
        kept.add(chunk)
    in_order = torch.cat([part for _, part in kept.sorted_blocks()])
    assert np.array_equal(in_order, np.sort(draws.T))
    found = kept_draws.quantiles(in_order, levels)
    assert np.array_equal(found, np.quantile(draws, levels, 0, method="inverted_cdf"))


@pytest.mark.parametrize("family", ["Bernoulli", "Categorical", "OneHotCategorical"])
def test_classes_get_probabilities_and_entropies(family):
    def likelihood(logit):
        both = torch.stack([0 * logit, logit], -1)
        return getattr(dist, family)(logits=logit if family == "Bernoulli" else both)

    table = predict_rows(model_of(likelihood), guide, (torch.tensor([0.0, 4.0]),), num_samples=4000)
    probs = (4 * torch.tensor(stats.norm(1, 0.5).ppf(np.arange(0.0005, 1, 0.001)))).sigmoid()
    entropy = dist.Bernoulli(probs.mean()).entropy()
    expected = [
        1 - probs.mean(),
        probs.mean(),
        entropy,
        entropy - dist.Bernoulli(probs).entropy().mean(),
    ]
    assert list(table.columns) == ["prob[0]", "prob[1]", "entropy", "mutual_information"]
    np.testing.assert_allclose(table.loc[0], [0.5, 0.5, math.log(2), 0], atol=1e-9)
    np.testing.assert_allclose(table.loc[1], expected, atol=0.015)


def test_the_index_is_kept_however_the_rows_are_batched():
    x, y = line(30)
    trained, index = solved_guide(x, y), pd.Index([f"row {30 - i}" for i in range(30)], name="id")
    frame = pd.DataFrame(x.numpy(), index)
    whole = predict_rows(regression, trained, (frame,))
    assert whole.index.equals(index)
    parts = [(frame[:29],), (frame[29:],)]
    for data in (parts, iter(parts), {"x": frame, "y": y}):
        table = predict_rows(regression, trained, data)
        pd.testing.assert_frame_equal(table[["mean", "sd"]], whole[["mean", "sd"]])
        assert abs((table["upper"] - whole["upper"]).mean()) < 0.05


def test_the_loop_engine_gives_the_same_table():
    looped = model_of(lambda mean: dist.Normal(mean, 1.0 if mean[0].item() < 100 else 2.0))
    table = predict_rows(looped, guide, (torch.tensor([2.0, 0.0]),), num_samples=300)
    np.testing.assert_allclose(table[["mean", "sd"]], [[2, 2**0.5], [0, 1]], atol=0.15)


def test_several_values_in_a_row_get_a_second_level():
    def model(x):
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x), dim=-1), pyro.plate("columns", 3, dim=-2):
            pyro.sample("y", dist.Normal(0 * a + x + 10 * torch.arange(3.0)[:, None], 1.0))

    table = predict_rows(model, guide, (pd.Series([1.0, 2.0, 3.0], list("pqr")),), num_samples=10)
    assert table["mean"].tolist() == [1, 11, 21, 2, 12, 22, 3, 13, 23]
    assert table.loc[("q", 2), "mean"] == 22


def test_likelihoods_without_moments_still_get_intervals():
    x = torch.zeros(1)
    cauchy = model_of(lambda mean: dist.Cauchy(mean, 1.0))
    cauchy = predict_rows(cauchy, guide, (x,), prob=0.5, num_samples=5000)
    assert cauchy[["mean", "sd"]].isna().all(axis=None)
    assert cauchy.loc[0, "upper"] == pytest.approx(1, abs=0.12)
    student = predict_rows(model_of(lambda mean: dist.StudentT(4.0, mean)), guide, (x,))
    assert student.loc[0, "sd"] == pytest.approx(2**0.5)
    folded = model_of(lambda mean: dist.FoldedDistribution(dist.Normal(mean, 1.0)))
    assert predict_rows(folded, guide, (x,)).loc[0, "mean"] == pytest.approx(0.8, abs=0.06)


def test_one_of_several_outcomes_must_be_named():
    def model(x):
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("height", dist.Normal(a * x, 1.0))
            pyro.sample("weight", dist.Normal(a * x + 5, 1.0))

    with pytest.raises(ValueError, match=r"site must name.*\['height', 'weight'\]"):
        predict_rows(model, guide, (torch.zeros(2),))
    assert predict_rows(model, guide, (torch.zeros(2),), site="weight")["mean"].tolist() == [5, 5]


class PositivePoisson(dist.Poisson):
    def log_prob(self, value):
        return super().log_prob(value) - (-torch.expm1(-self.rate)).log()

    def sample(self, sample_shape=()):
        rate = self.rate.expand(self._extended_shape(torch.Size(sample_shape)))
        first = -torch.log1p(torch.rand_like(rate) * torch.expm1(-rate))
        return 1 + torch.poisson((rate - first).clamp(min=0))


def test_a_subclass_has_the_mean_of_its_own_draws_in_tables_and_scores():
    model, x = model_of(lambda mean: PositivePoisson(0.5 + 0 * mean)), torch.zeros(20)
    mean = 0.5 / (1 - math.exp(-0.5))
    assert predict_rows(model, guide, (x,))["mean"].mean() == pytest.approx(mean, abs=0.02)
    assert evaluate(model, guide, (x, x + 1)).bias == pytest.approx(mean - 1, abs=0.02)


def test_a_subclass_is_not_drawn_by_its_parents_sampler():
    unfinished = type("Unfinished", (dist.Poisson,), {"log_prob": lambda self, value: -self.rate})
    model, x = model_of(lambda mean: unfinished(0.5 + 0 * mean)), torch.ones(3)
    for function, data in (predict_rows, (x,)), (predict_rows, (x, x)), (predict, (x,)):
        with pytest.raises(NotImplementedError, match="Unfinished has a log_prob.*sample method"):
            function(model, guide, data, num_samples=5)
    scores = evaluate(model, guide, (x, x), num_samples=5)
    assert scores.mlpd == pytest.approx(-0.5) and scores.rmse is None


def test_a_plain_torch_likelihood_gives_the_table_of_pyros():
    plain, x = model_of(lambda mean: torch.distributions.Normal(mean, 1.0)), torch.ones(3)
    for data in (x,), (x, x):
        table, expected = (predict_rows(model, guide, data) for model in (plain, NORMAL))
        pd.testing.assert_frame_equal(table[["mean", "sd"]], expected[["mean", "sd"]])
    assert predict(plain, guide, (x,))["y"].std() == pytest.approx(1.25**0.5, abs=0.05)


def test_angles_are_scored_and_drawn_but_have_no_table():
    model, x = model_of(lambda mean: dist.VonMises(0 * mean + 3.1, 8.0)), torch.ones(3)
    with pytest.raises(ValueError, match="'y' is an angle.*predict"):
        predict_rows(model, guide, (x,), num_samples=5)
    assert (predict(model, guide, (x,), num_samples=30)["y"] - 3.1).cos().mean() > 0.85
    scores = evaluate(model, guide, (x, 3.1 * x), num_samples=10)
    assert scores.mlpd == pytest.approx(stats.vonmises(8).logpdf(0), abs=1e-4)
    assert scores.rmse is None and scores.coverage_90 is None


def test_a_few_draws_without_a_variance_leave_a_deviation_finite():
    model = model_of(lambda a: dist.StudentT(torch.where(a < -0.4, 1.9, 12.0)))
    table = predict_rows(model, guide, (torch.tensor([1.0, -4.0]),))
    assert table.loc[0, "sd"] == pytest.approx(1.2**0.5, abs=0.1) and table.loc[1, "sd"] == math.inf


def test_an_outcome_that_a_later_site_reads_can_be_named():
    def hurdle(x):
        with pyro.plate("rows", len(x)):
            buys = pyro.sample("buys", dist.Bernoulli(x))
            with pyro.poutine.mask(mask=buys.bool()):
                pyro.sample("amount", dist.LogNormal(0.0, 1.0))

    table = predict_rows(hurdle, lambda x: None, (torch.tensor([0.3, 0.9]),), site="buys")
    assert table["prob[1]"].tolist() == pytest.approx([0.3, 0.9])


@pytest.mark.parametrize(
    ("likelihood", "law"),
    [
        (lambda a: dist.Poisson(1e7 + 0 * a), stats.poisson(1e7)),
        (lambda a: dist.Binomial(10**7, 1e-5 + 0 * a), stats.binom(10**7, 1e-5)),
    ],
)
def test_large_counts_are_scored_in_enough_digits(likelihood, law, float32):
    model, y = model_of(likelihood), law.rvs(20, random_state=0)
    found = evaluate(model, guide, (np.ones(20), 1.0 * y), num_samples=10).pointwise
    np.testing.assert_allclose(found, law.logpmf(y), atol=1e-3)
