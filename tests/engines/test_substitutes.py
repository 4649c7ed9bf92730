"""Operations that vmap lacks run on it all the same, with Trace_ELBO's value and gradient."""

import logging

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroSample
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from harness import Draws, K
from pyro_pac2m import PAC2Bayes
from zoo import N, data, normal_guide, standard


def with_mean(mean):
    def model(y):
        value = mean()
        with pyro.plate("data", N):
            pyro.sample("y", dist.Normal(value, 1.0), obs=y)

    return model


def assert_fast_and_right(model, y=None, tolerance=1e-8):
    y = data() if y is None else y
    draws = Draws(PAC2Bayes(K, variance_weight=0), model, normal_guide(model), y)
    assert draws.explanation.engine == "vmap", draws.explanation.reason
    draws.assert_matches(draws.elbo(), tolerance)


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (nn.RNN, {"nonlinearity": "relu", "bias": False}),
        (nn.RNN, {"batch_first": True}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True}),
        (nn.LSTM, {"proj_size": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_recurrent_layer_that_reads_a_latent(layer, options, float32):
    rnn = layer(1, 3, **options)
    model = with_mean(lambda: pyro.module("rnn", rnn)(standard("x", N, 1))[0].sum(1))
    assert_fast_and_right(model, tolerance=1e-4)  # float32, for which torch has fused kernels


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_a_recurrent_layer_that_holds_a_latent_on_packed_sequences(layer):
    rnn = PyroModule[layer](1, 2)
    rnn.weight_hh_l0 = PyroSample(dist.Normal(0.0, 1.0).expand(rnn.weight_hh_l0.shape).to_event(2))
    packed = pack_sequence([data(4, 1), data(2, 1)])
    assert_fast_and_right(with_mean(lambda: rnn(packed)[0].data.sum(1)))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("cell", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_a_recurrent_cell(cell, bias):
    rnn, features = cell(1, 2, bias), data(N, 1)

    def mean():
        x = standard("mu") * features
        state = pyro.module("cell", rnn)(x, rnn(x))
        return sum(state).sum(1) if cell is nn.LSTMCell else state.sum(1)

    assert_fast_and_right(with_mean(mean))


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_on_a_latent(training):
    norm = nn.BatchNorm1d(2).train(training)
    assert_fast_and_right(with_mean(lambda: pyro.module("n", norm)(standard("z", N, 2)).sum(1)))


@pytest.mark.parametrize("momentum", [0.3, None])
def test_running_statistics_take_in_the_particles_mean_once_per_step(momentum):
    norm, loss = nn.BatchNorm1d(2, momentum=momentum), PAC2Bayes(K)
    model = with_mean(lambda: norm(standard("z", N, 2, 3).exp()).sum((1, 2)))
    draws = Draws(loss, model, normal_guide(model), data())
    norm.reset_running_stats()
    draws.again(loss)
    got = {name: value.clone() for name, value in norm.state_dict().items()}

    def plain_statistics(model, guide, args, kwargs):
        norm.reset_running_stats()
        pyro.poutine.replay(model, pyro.poutine.trace(guide).get_trace(*args))(*args)
        return torch.stack([norm.running_mean, norm.running_var])

    expected = torch.stack(draws.each(plain_statistics)).mean(0)
    torch.testing.assert_close(torch.stack([got["running_mean"], got["running_var"]]), expected)
    assert got["num_batches_tracked"] == 1


def test_a_multinomial_likelihood():
    def model(y):
        logits = standard("logits", 3)
        with pyro.plate("data", N):
            pyro.sample("y", dist.Multinomial(5, logits=logits), obs=y)

    assert_fast_and_right(model, dist.Multinomial(5, torch.ones(3)).sample([N]))


def test_a_hidden_markov_likelihood():
    def model(y):
        emission = dist.Normal(standard("means", 2), 1.0)
        with pyro.plate("data", N):
            pyro.sample("y", dist.DiscreteHMM(torch.zeros(2), moves, emission), obs=y)

    moves = torch.tensor([[0.9, 0.1], [0.0, 1.0]]).log()
    assert_fast_and_right(model, data(N, 5))


@pytest.mark.parametrize("seed", range(5))
def test_a_bias_whose_true_gradient_is_zero(seed, float32):
    torch.manual_seed(seed)
    body, x = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8)), 5 * torch.randn(N, 3)
    model = with_mean(lambda: 30 * pyro.module("body", body)(x) @ standard("weight", 8))
    assert PAC2Bayes().explain(model, normal_guide(model), data()).engine == "vmap"


def test_the_loop_is_logged_once_with_the_operation_to_blame(caplog):
    model, loss = with_mean(lambda: standard("z", 9).unique()[:N]), PAC2Bayes(K)
    with caplog.at_level(logging.WARNING, "pyro_pac2m"), torch.no_grad():
        guide = normal_guide(model)
        for _ in range(3):
            loss.loss(model, guide, data())
    assert len(caplog.records) == 1 and "unique" in caplog.text
