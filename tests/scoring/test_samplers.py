"""The quick samplers draw from the same laws as torch's."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

from pyro_pac2m import predict, predict_rows
from pyro_pac2m.scoring import samplers

# On and between the table's edges, at its end, and beyond it.
RATES = [0.003, 0.5, 3.31, 17.0, 31.999, 32.0, 80.0]


def fits_the_law(counts, rate):
    """The p-value of a chi-squared test, with the rare counts pooled at both ends."""
    low, high = stats.poisson.ppf([1e-4, 1 - 1e-4], rate).astype(int)
    observed = np.bincount(counts.clip(low, high).astype(int) - low, minlength=high - low + 1)
    expected = np.diff(np.r_[0, stats.poisson.cdf(np.arange(low, high), rate), 1])
    return stats.chisquare(observed, expected * len(counts)).pvalue


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_rate_gets_its_own_law(dtype):
    rates = torch.tensor([0.0, *RATES], dtype=dtype).expand(300_000, -1)
    counts = samplers.draw_poisson(rates, torch.Generator().manual_seed(0))
    assert (counts.dtype, counts.shape) == (dtype, rates.shape) and not counts[:, 0].any()
    for rate, column in zip(RATES, counts[:, 1:].T.numpy(), strict=True):
        assert fits_the_law(column, rate) > 1e-3
    assert np.abs(np.corrcoef(counts[:, 1:].T) - np.eye(len(RATES))).max() < 0.01


def test_the_table_and_the_search_give_scipys_quantiles():
    random = np.random.default_rng(0)
    rates, uniform = 32 * random.random(20_000), random.random(20_000)
    expected = stats.poisson.ppf(uniform, rates)
    assert np.array_equal(samplers._quantiles(rates, uniform), expected)
    entries = samplers._look_up(rates, (1024 * uniform).astype(np.uint16))
    is_decided = entries != samplers._UNDECIDED
    assert is_decided.mean() > 0.9 and np.array_equal(entries[is_decided], expected[is_decided])


@pytest.mark.parametrize("bad", [-1.0, np.nan])
def test_an_invalid_rate_gets_torchs_own_error(bad):
    rates = torch.ones(200_000).index_fill(0, torch.tensor(7), bad)
    with pytest.raises(RuntimeError, match="invalid Poisson rate"):
        samplers.draw_poisson(rates, torch.Generator())


def test_a_large_prediction_uses_it_and_follows_its_seed():
    def model(x):
        rate = pyro.sample("rate", dist.Gamma(4.0, 2.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Poisson(rate * x))

    def guide(x):
        pyro.sample("rate", dist.Delta(torch.tensor(3.0)))

    samplers._table.cache_clear()
    x = torch.ones(200)
    draws = predict(model, guide, (x,), seed=0)["y"]
    assert samplers._table.cache_info().currsize == 1
    assert fits_the_law(draws.flatten().numpy(), 3.0) > 1e-3
    assert draws.equal(predict(model, guide, (x,), seed=0)["y"])
    assert not draws.equal(predict(model, guide, (x,), seed=1)["y"])
    assert predict_rows(model, guide, (x,)).median().tolist()[2:] == [3, 1, 6]


def test_exponentials_have_their_law():
    numbers = torch.empty(4, 50_001, dtype=torch.float32)
    samplers.fill_exponential(numbers, generator=torch.Generator().manual_seed(0))
    assert stats.kstest(numbers.flatten(), "expon").pvalue > 1e-3


@pytest.mark.parametrize("is_observed", [False, True])
@pytest.mark.parametrize("num_rows", [10, 200])  # on both sides of the samplers' limit
def test_classes_are_drawn_at_their_probabilities(num_rows, is_observed):
    probs = torch.tensor([0.6, 0.0, 0.39, 0.01])

    def model(x, y=None):
        shift = pyro.sample("shift", dist.Normal(0.0, 100.0))  # which changes no probability
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Categorical(logits=probs.log() + shift), obs=y)

    def guide(x, y=None):
        pyro.sample("shift", dist.Normal(0.0, 100.0))

    data = (torch.zeros(num_rows),) * (1 + is_observed)
    counts = predict(model, guide, data, seed=0)["y"].flatten().bincount(minlength=4)
    assert counts[1] == 0
    assert stats.chisquare(counts[probs > 0], probs[probs > 0] * counts.sum()).pvalue > 1e-3
