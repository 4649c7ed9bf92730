"""The step of small models that plain vmap cannot run, as a multiple of Trace_ELBO's."""

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn

from benchmarks.common.records import write
from benchmarks.common.timing import race, use_one_core
from benchmarks.networks.steps import cpu_timed
from pyro_pac2m import PAC2Bayes

ROWS, FEATURES = 64, 8


def standard(name, *shape):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))


def regression(likelihood, y):
    def model(x, y):
        fn = likelihood(x)
        with pyro.plate("data", ROWS):
            pyro.sample("y", fn, obs=y)

    return model, AutoNormal(model), (torch.randn(ROWS, FEATURES), y)


def with_mean(mean):
    return regression(lambda x: dist.Normal(mean(x), 1.0), torch.randn(ROWS))


def ordered_logistic():
    def likelihood(x):
        cuts = dist.transforms.OrderedTransform()(standard("cuts", 3))
        return dist.OrderedLogistic(x @ standard("weight", FEATURES), cuts)

    return regression(likelihood, torch.randint(4, [ROWS]))


def covariance_matrix():
    def likelihood(x):
        factor = standard("factor", 3, 3)
        mean = x @ standard("weight", FEATURES, 3)
        return dist.MultivariateNormal(mean, factor @ factor.T + torch.eye(3))

    return regression(likelihood, torch.randn(ROWS, 3))


def sum_in_place():
    def mean(x):
        total = torch.zeros(ROWS)
        total += standard("bias")
        total += x @ standard("weight", FEATURES)
        return total

    return with_mean(mean)


def autocast():
    def mean(x):
        first, second = standard("first", FEATURES, 16), standard("second", 16, 1)
        with torch.autocast("cpu", torch.bfloat16):
            return ((x @ first).tanh() @ second)[:, 0].float()

    return with_mean(mean)


def on_tokens(layer, output=lambda result: result):
    """Each row becomes four tokens of eight features, under a Bayesian last layer."""

    def mean(x):
        tokens = torch.stack([x.roll(shift, 1) for shift in range(4)], 1)
        features = output(pyro.module("layer", layer)(tokens)).mean(1)
        return features @ standard("weight", FEATURES)

    return with_mean(mean)


MODELS = {
    "OrderedLogistic": ordered_logistic,
    "MultivariateNormal with a covariance matrix": covariance_matrix,
    "A sum in place": sum_in_place,
    "bfloat16 autocast inside the model": autocast,
    "TransformerEncoderLayer with dropout": lambda: on_tokens(
        nn.TransformerEncoderLayer(FEATURES, 2, 16, batch_first=True)
    ),
    "LSTM of two layers with dropout": lambda: on_tokens(
        nn.LSTM(FEATURES, FEATURES, 2, batch_first=True, dropout=0.2), lambda result: result[0]
    ),
}


def measure(build):
    contenders = {}
    for label, loss in {"elbo_ms": Trace_ELBO(), "ours_ms": PAC2Bayes()}.items():
        model, guide, data = build()
        contenders[label] = cpu_timed(model, guide, loss, [data])
    times = race(contenders, rounds=10, seconds=lambda label: 0.1, warm_up=10)["ms"]
    with pyro.get_param_store().scope():
        model, guide, data = build()
        return {"engine": PAC2Bayes().explain(model, guide, *data).engine, **times}


if __name__ == "__main__":
    use_one_core()
    torch.manual_seed(0)
    table = pd.DataFrame({"model": name, **measure(build)} for name, build in MODELS.items())
    write("ordinary_code", table.assign(ratio=table["ours_ms"] / table["elbo_ms"]))
