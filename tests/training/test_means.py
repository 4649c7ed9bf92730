"""The kept means against a Poisson regression's closed form."""

import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal

from pyro_pac2m import PAC2Bayes, PACmBayes, fit

pytestmark = pytest.mark.filterwarnings("ignore:More draws")


def arms(x, y=None, likelihood=lambda link: dist.Poisson(link.exp())):
    weight = pyro.sample("weight", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", likelihood(weight[0] + weight[1] * x), obs=y)


def overdispersed():
    x = torch.arange(300.0) % 2
    return x, torch.poisson((1.5 + 0.5 * x).exp() * dist.Gamma(1.0, 1.0).sample([300]))


def arm_means(guide):
    locs, scales = guide.locs.weight.detach(), guide.scales.weight.detach()
    return (locs.cumsum(0) + scales.square().cumsum(0) / 2).exp()


@pytest.mark.parametrize(
    ("loss", "batched"),
    [(PAC2Bayes, False), (PACmBayes, True), pytest.param(PACmBayes, False, marks=pytest.mark.slow)],
)
def test_each_arm_keeps_its_sample_mean_and_a_wider_spread(loss, batched):
    x, y = overdispersed()
    data = list(zip(x.split(100), y.split(100), strict=True)) if batched else (x, y)
    result = fit(arms, AutoNormal(arms), data, loss=loss(), seed=0)
    means = y.view(-1, 2).mean(0)
    assert result.kept_means and result.converged
    torch.testing.assert_close(arm_means(result.guide), means, rtol=0.01, atol=0)
    rows = pickle.loads(pickle.dumps(result)).predict_rows((x[:2],))
    assert rows["mean"].tolist() == pytest.approx(means.tolist(), rel=0.01)
    assert (rows["sd"] ** 2 > 1.3 * rows["mean"]).all()


def test_amounts_keep_the_total_that_their_few_large_rows_carry():
    x = torch.empty(200).exponential_()
    y = dist.Gamma(2.0, 2.0 / (1 + 3 * x.square())).sample()
    totals = []
    for loss in PAC2Bayes(variance_weight=0), PACmBayes():
        pyro.clear_param_store()
        data = x, y, lambda link: dist.Gamma(10.0, 10.0 / link.exp())
        result = fit(arms, AutoNormal(arms), data, loss=loss, seed=0)
        totals.append(result.predict_rows(data, seed=0)["mean"].sum())
    assert totals[1] == pytest.approx(totals[0], rel=0.03)


def test_without_the_step_the_means_drift():
    x, y = overdispersed()
    result = fit(arms, AutoNormal(arms), (x, y), keep_means=False, seed=0)
    assert not result.kept_means
    assert (arm_means(result.guide) / y.view(-1, 2).mean(0) - 1).abs().max() > 0.03


@pytest.mark.parametrize("case", ["classes", "robust", "no mean"])
def test_the_step_is_skipped_where_it_has_no_meaning(case):
    (x, y), loss = overdispersed(), PAC2Bayes(4, robustness=0.03 * (case == "robust"))
    data = {
        "classes": (x, 1.0 * (y > 3), lambda link: dist.Bernoulli(logits=link)),
        "robust": (x, y),
        "no mean": (x, y, lambda link: dist.Cauchy(link, 1.0)),
    }[case]
    assert not fit(arms, AutoNormal(arms), data, loss=loss, seed=0).kept_means


def test_a_move_that_would_ruin_the_predictions_is_undone():
    x = torch.arange(200.0) % 2
    y, scores = torch.poisson(5 * dist.Gamma(0.03, 0.03).sample([200])), []
    for keep_means in True, False:
        pyro.clear_param_store()
        options = {"loss": PACmBayes(mean_weight=0), "keep_means": keep_means, "seed": 0}
        result = fit(arms, AutoNormal(arms), (x, y), **options)
        scores.append(result.evaluate((x, y), seed=0).mlpd)
        assert not result.kept_means
    assert scores[0] == pytest.approx(scores[1])
