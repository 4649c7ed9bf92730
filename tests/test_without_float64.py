"""Every public call, with the data and the parameters on a device that has no float64."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from torch import nn

from pyro_pac2m import (
    AutoEnsemble,
    AutoMixture,
    PAC2Bayes,
    PACmBayes,
    compare,
    diagnose,
    evaluate,
    fit,
    keep_means,
    log_likelihood,
    predict,
    predict_rows,
    predict_totals,
    summary,
    to_arviz,
    to_bayesian,
    to_torch,
)
from pyro_pac2m.guides import networks
from stand_in_device import DEVICE, stand_in_device

pytestmark = [
    pytest.mark.usefixtures("float32"),
    pytest.mark.filterwarnings("ignore::pyro_pac2m.PAC2Warning"),  # the fits are short
]
ROWS, GROUPS = 60, 20


def linear(x):
    return x @ pyro.sample("weight", dist.Normal(x.new_zeros(2), 3.0).to_event(1))


def counts(x, group, y=None):
    log_rate = linear(x)
    with pyro.plate("rows", len(x), device=x.device):
        pyro.sample("y", dist.Poisson(log_rate.exp()), obs=y)


def large_counts(x, group, y=None):
    log_rate = 0.01 * linear(x) + 12
    with pyro.plate("rows", len(x), device=x.device):
        pyro.sample("y", dist.Poisson(log_rate.exp()), obs=y)


def classes(x, group, y=None):
    logit = linear(x)
    logits = torch.stack([logit, 0 * logit, -logit], -1)
    with pyro.plate("rows", len(x), device=x.device):
        pyro.sample("y", dist.Categorical(logits=logits), obs=y)


def multilevel(x, group, y=None):
    mean, zero = linear(x), x.new_zeros(())
    spread = pyro.sample("spread", dist.LogNormal(zero, 0.5))
    with pyro.plate("groups", GROUPS, device=x.device):
        effect = pyro.sample("effect", dist.Normal(zero, spread))
    with pyro.plate("rows", len(x), device=x.device):
        pyro.sample("y", dist.Normal(mean + effect[group], 1.0), obs=y)


def data_of(model, device, seed=0):
    pyro.set_rng_seed(seed)
    x, group = torch.stack([torch.ones(ROWS), torch.randn(ROWS)], 1), torch.arange(ROWS) % GROUPS
    truth = pyro.condition(model, {"weight": torch.tensor([0.5, 0.7])})
    y = pyro.poutine.trace(truth).get_trace(x, group).nodes["y"]["value"]
    return x.to(device), group.to(device), y.to(device)


def near_the_truth(model, data):
    pyro.clear_param_store()
    start = {"weight": data[0].new_tensor([0.5, 0.7])}
    guide = AutoNormal(model, init_loc_fn=pyro.infer.autoguide.init_to_value(values=start))
    guide(*data)
    return guide


def assert_same_on_both(answer, tolerance=1e-3):
    """``answer`` takes a device, and returns numbers. The stand-in draws as the CPU does."""
    expected = np.asarray(answer("cpu"), float)
    pyro.clear_param_store()
    with stand_in_device() as device:
        found = np.asarray(answer(device), float)
    assert np.isfinite(expected).any()
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def test_the_stand_in_computes_and_refuses_as_such_a_device_does():
    with stand_in_device():
        x = torch.tensor([1.0, 2.0], device=DEVICE, requires_grad=True)
        x.square().sum().backward()
        assert x.grad.is_meta and x.grad.cpu().double().tolist() == [2, 4]
        for to_double in (x.double, lambda: x.to("cpu", torch.float64)):
            with pytest.raises(TypeError, match="no float64"):
                to_double()
        for mix in (lambda: x + torch.ones(2), lambda: torch.ones(3)[x.long()]):
            with pytest.raises(RuntimeError, match="same device"):
                mix()


CALLS = {
    "evaluate": lambda *call: evaluate(*call, num_samples=40, seed=0).pointwise.cpu(),
    "log_likelihood": lambda *call: log_likelihood(*call, num_samples=8, seed=0).cpu(),
    "predict": lambda *call: predict(*call, num_samples=8, seed=0, train=call[2])["y"].cpu(),
    "predict_rows": lambda model, guide, data: predict_rows(model, guide, data[:2], num_samples=40),
    "to_arviz": lambda *call: to_arviz(*call, num_samples=8, seed=0)["log_likelihood"]["y"],
}
MODELS = [counts, large_counts, classes, multilevel]


@pytest.mark.sweep
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_prediction_is_that_of_the_cpu(call, model):
    def answer(device):
        data = data_of(model, device)
        return call(model, near_the_truth(model, data), data)

    assert_same_on_both(answer)


def test_new_groups_and_a_forecast_are_those_of_the_cpu():
    def answer(device):
        data = data_of(multilevel, device)
        guide, past = near_the_truth(multilevel, data), tuple(part[:40] for part in data)
        options = {"num_samples": 8, "seed": 0, "per_row": True}
        new = predict(multilevel, guide, data, from_prior={"effect": [3, 4]}, **options)
        return torch.cat(
            [new["y"], predict(multilevel, guide, data, past=past, **options)["y"]]
        ).cpu()

    assert_same_on_both(answer)


REPORTS = {
    "summary": lambda *call: summary(*call, loss=PAC2Bayes(variance_weight=0)),
    "predict_totals": lambda model, guide, data: predict_totals(
        model, guide, data[:2], train=data, loss=PAC2Bayes(variance_weight=0)
    ),
    "summary by cluster": lambda *call: summary(*call, groups=call[2][1]),
    "totals by segment": lambda model, guide, data: predict_totals(
        model, guide, data[:2], train=data, by=data[1] % 2, weights=data[0][:, 1], groups=data[1]
    ),
    "diagnose": lambda *call: diagnose(*call, num_samples=50).table.select_dtypes("number"),
}


@pytest.mark.slow
@pytest.mark.parametrize("model", [counts, large_counts, multilevel])
@pytest.mark.parametrize("report", REPORTS.values(), ids=REPORTS)
def test_a_report_is_that_of_the_cpu(report, model):
    def answer(device):
        data = data_of(model, device)
        return report(model, near_the_truth(model, data), data).select_dtypes("number")

    assert_same_on_both(answer, 0.02)


def fitted_score(model, make_guide, device, batches=1, **options):
    data = data_of(model, device)
    train = list(zip(*(part.chunk(batches) for part in data), strict=True))
    result = fit(model, make_guide(model), train, seed=0, progress=False, **options)
    assert not (result.stages["status"] == "failed").any(), result.stages["note"].tolist()
    return result.evaluate(data_of(model, device, 1), num_samples=200, seed=0).mlpd


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "guide", "options"),
    [
        (counts, AutoNormal, {}),
        (counts, AutoMultivariateNormal, {"loss": PACmBayes(), "batches": 3}),
        (classes, AutoNormal, {"num_steps": 20, "keep_means": True}),
        (multilevel, AutoNormal, {}),
        (counts, AutoEnsemble, {"num_steps": 20}),
        (counts, AutoMixture, {"num_steps": 20}),
    ],
)
def test_a_fit_is_that_of_the_cpu(model, guide, options):
    assert_same_on_both(lambda device: fitted_score(model, guide, device, **options), 0.02)


@pytest.mark.slow
def test_keep_means_moves_the_guide_as_on_the_cpu():
    def answer(device):
        data = data_of(counts, device)
        guide = near_the_truth(counts, data)
        keep_means(counts, guide, data)
        return guide.median()["weight"].cpu()

    assert_same_on_both(answer, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sliced", "grouped", "masked"])
def test_folds_are_those_of_the_cpu(kind):
    def answer(device):
        data = data_of(counts, device)

        def centred(x, group, y):  # which reads all rows at once, so that they cannot be sliced
            counts(x - x.mean(0), group, y)

        def make():
            model = centred if kind == "masked" else counts
            return model, AutoNormal(model)

        options = {"groups": data[1]} if kind == "grouped" else {}
        options |= {"folds": 2, "num_steps": 3, "num_samples": 20, "progress": False}
        return compare(make, data, **options).pointwise

    assert_same_on_both(answer, 0.02)


def test_a_network_is_trained_and_served_as_on_the_cpu(monkeypatch):
    def answer(device):
        x, _, y = data_of(classes, device)
        net = nn.Sequential(
            nn.Linear(2, 4, device=device), nn.Tanh(), nn.Linear(4, 3, device=device)
        )
        with monkeypatch.context() as patch:  # it refuses meta tensors, as the stand-in's are
            patch.setattr(networks, "_obstacle", lambda *_: None)
            to_bayesian(net)

        def model(x, y=None):
            with pyro.plate("rows", len(x), device=x.device):
                pyro.sample("y", dist.Categorical(logits=net(x)), obs=y)

        fit(model, lambda x, y=None: None, (x, y), num_steps=3, seed=0, progress=False)
        return to_torch(net)(x).detach().cpu()

    assert_same_on_both(answer)
