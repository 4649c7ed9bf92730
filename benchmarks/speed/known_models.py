"""A step on small models of the kinds that Pyro is known for, against Trace_ELBO's."""

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample
from torch import nn

from benchmarks.common.records import write
from benchmarks.common.timing import race, svi_steps, use_one_core
from pyro_pac2m import PAC2Bayes

ROWS, HIDDEN, CODE, TIMES = 32, 32, 8, 10


def standard(*shape):
    return dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape))


def amortised(likelihood, networks, x):
    """A model with a code for each row, and a guide that computes it from the row."""
    encoder = nn.Sequential(
        nn.Linear(x.shape[1], HIDDEN), nn.Softplus(), nn.Linear(HIDDEN, 2 * CODE)
    )

    def model(x):
        pyro.module("decoder", networks)
        with pyro.plate("rows", len(x)):
            pyro.sample("x", likelihood(pyro.sample("z", standard(CODE))), obs=x)

    def guide(x):
        loc, log_scale = pyro.module("encoder", encoder)(x).chunk(2, -1)
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))

    return model, guide, (x,)


def regression(mean, networks):
    def model(x, y):
        pyro.module("networks", networks)
        values = mean(x)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(values, 1.0), obs=y)

    return model, AutoNormal(model), (torch.randn(ROWS, TIMES), torch.randn(ROWS))


def topic_model():
    topics = nn.Sequential(nn.Linear(CODE, 100, bias=False), nn.BatchNorm1d(100, affine=False))
    words = dist.Multinomial(50, torch.ones(100)).sample([ROWS])
    return amortised(
        lambda z: dist.Multinomial(50, logits=topics(z.softmax(-1))), topics, words / 1
    )


def vae(hidden=HIDDEN, pixels=64, rows=ROWS, norm=nn.BatchNorm1d):
    decoder = nn.Sequential(
        nn.Linear(CODE, hidden), norm(hidden), nn.ReLU(), nn.Linear(hidden, pixels)
    )
    pictures = torch.rand(rows, pixels).round()
    return amortised(lambda z: dist.Bernoulli(logits=decoder(z)).to_event(1), decoder, pictures)


def lstm_cell():
    cell = nn.LSTMCell(CODE, 16)

    def likelihood(z):
        state = None
        for _ in range(3):
            state = cell(z, state)
        return dist.Normal(state[0], 1.0).to_event(1)

    return amortised(likelihood, cell, torch.randn(ROWS, 16))


def bayesian_gru():
    gru, last = PyroModule[nn.GRU](1, 8, batch_first=True), nn.Linear(8, 1)
    gru.weight_ih_l0, gru.weight_hh_l0 = PyroSample(standard(24, 1)), PyroSample(standard(24, 8))
    return regression(lambda x: last(gru(x[..., None])[1][0])[:, 0], last)


def hidden_markov_model():
    def model(y):
        moves = pyro.sample("moves", dist.Dirichlet(torch.ones(3, 3)).to_event(1))
        emission = dist.Normal(pyro.sample("means", standard(3)), 1.0)
        with pyro.plate("sequences", len(y)):
            pyro.sample("y", dist.DiscreteHMM(torch.zeros(3), moves.log(), emission), obs=y)

    return model, AutoNormal(model), (torch.randn(ROWS, 2 * TIMES),)


def bayesian_last_layer():
    body = nn.Sequential(nn.Linear(TIMES, HIDDEN), nn.BatchNorm1d(HIDDEN), nn.ReLU())
    return regression(lambda x: body(x) @ pyro.sample("weight", standard(HIDDEN)), body)


MODELS = {
    "Topic model with batch norm": topic_model,
    "VAE with batch norm in its decoder": vae,
    "GRU with PyroSample weights": bayesian_gru,
    "LSTM cell that reads a latent": lstm_cell,
    "DiscreteHMM": hidden_markov_model,
    "Bias before batch norm, Bayesian last layer": bayesian_last_layer,
    "VAE with a large decoder (8-400-784, 128 rows)": lambda: vae(400, 784, 128, nn.Identity),
}


def measure(build):
    contenders = {}
    for label, loss in {"elbo_ms": Trace_ELBO(), "ours_ms": PAC2Bayes()}.items():
        model, guide, data = build()
        contenders[label] = svi_steps(model, guide, loss, data)
    times = race(contenders, rounds=10, warm_up=10)["ms"]
    with pyro.get_param_store().scope():
        model, guide, data = build()
        return {"engine": PAC2Bayes().explain(model, guide, *data).engine, **times}


if __name__ == "__main__":
    use_one_core()
    torch.manual_seed(0)
    write("known_models", pd.DataFrame({"model": n, **measure(b)} for n, b in MODELS.items()))
