import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

from pyro_pac2m.scoring import quantiles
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


@pytest.mark.parametrize("room", [10**7, 100], ids=["kept draws", "histogram"])
def test_a_normal_matches_its_closed_form(room, monkeypatch):
    monkeypatch.setattr(quantiles, "_MAX_KEPT", room)
    x = torch.tensor([0.0, 1.0, -4.0])
    table = predict_rows(NORMAL, guide, (x,), prob=0.8, num_samples=4000)
    sd = (1 + (0.5 * x) ** 2).sqrt()
    expected = torch.stack([x, sd, x, x - 1.2816 * sd, x + 1.2816 * sd], 1)
    assert list(table.columns) == ["mean", "sd", "median", "lower", "upper"]
    assert ((torch.tensor(table.to_numpy()) - expected).abs() < 0.08 * sd[:, None]).all()
    assert table.loc[0, ["mean", "sd"]].tolist() == [0, 1]  # the likelihood's own, not sampled


@pytest.mark.parametrize(
    ("law", "is_discrete"),
    [
        (stats.poisson(0.07), True),
        (stats.nbinom(2, 0.1), True),
        (stats.cauchy(1e6, 3), False),
        (stats.lognorm(1, scale=1e-5), False),
    ],
)
def test_the_histogram_agrees_with_exact_quantiles(law, is_discrete, monkeypatch):
    monkeypatch.setattr(quantiles, "_MAX_KEPT", 32 * 50)
    draws, levels = law.rvs((1000, 50), random_state=0).astype(float), [0.05, 0.5, 0.95]
    found = quantiles.Quantiles(1000, 50, is_discrete)
    for chunk in torch.tensor(draws).split(24):
        found.add(chunk)
    exact = np.quantile(draws, levels, 0, method="inverted_cdf")
    assert (
        abs(found.result(levels).numpy() - exact) / (law.ppf(0.95) - law.ppf(0.05))
    ).mean() < 0.01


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
