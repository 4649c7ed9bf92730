"""Operations that vmap lacks run on it all the same, with Trace_ELBO's value and gradient."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI
from pyro.nn import PyroModule, PyroSample
from pyro.optim import Adam
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from harness import Draws, K, compiled_steps
from pyro_pac2m import PAC2Bayes, predict
from pyro_pac2m._runtime.vmap import is_batched
from pyro_pac2m.engines.compiling import kernel
from pyro_pac2m.engines.noise import Noise
from zoo import N, data, location_guide, normal_guide, standard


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


def add_in_place(mu):
    mean = torch.zeros(N)
    mean += mu
    mean *= mu
    return mean


def add_through_another_name(mu):
    mean = same = (pyro.param("w", torch.ones(N, 1)) * 2).squeeze(-1)
    same.add_(mu)
    return mean


def fill_a_buffer(mu):
    state = torch.ones(N)
    for step in range(1, N):
        state[step] = mu * state[step - 1].clone()
    state[:2] += mu
    return state


@pytest.mark.parametrize("write", [add_in_place, add_through_another_name, fill_a_buffer])
def test_a_latent_is_written_into_a_tensor_that_the_run_has_made(write):
    assert_fast_and_right(with_mean(lambda: write(standard("mu"))))


@pytest.mark.parametrize("alias", [lambda t: t, lambda t: t[:], Tensor.detach, torch.as_tensor])
def test_a_write_into_a_tensor_that_outlives_the_run_is_left_to_the_loop(alias):
    total = torch.zeros(N)

    def mean():
        mu = standard("mu")
        alias(total).add_(mu.detach())
        return mu

    explanation = PAC2Bayes().explain(model := with_mean(mean), normal_guide(model), data())
    assert explanation.engine != "vmap" and "outlives the run" in explanation.reason
    assert not is_batched(total)


@pytest.mark.parametrize("writes_view", [True, False])
def test_a_write_that_another_view_should_see_is_not_lost(writes_view):
    def model():
        whole = torch.zeros(3)
        written, read = (whole[1:], whole) if writes_view else (whole, whole[1:])
        written += standard("mu")
        pyro.deterministic("total", read.sum())  # no density shows it to the guard

    draws = predict(model, normal_guide(model), (), num_samples=4)
    torch.testing.assert_close(draws["total"].flatten(), 2 * draws["mu"].flatten())


def test_a_write_that_starts_later_stays_on_vmap():
    steps, loss = [torch.sin], PAC2Bayes(K)
    model = with_mean(lambda: steps[-1](standard("mu")))
    loss.loss(model, location_guide, data())
    steps.append(add_in_place)
    assert loss.explain(model, location_guide, data()).engine == "vmap"


def test_a_write_in_place_compiles(monkeypatch):
    monkeypatch.setattr(kernel, "compile_graph", lambda graph, *_: graph)
    model, ends = with_mean(lambda: add_through_another_name(standard("mu"))), []
    for loss in (PAC2Bayes(K), PAC2Bayes(K, compile=True)):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        svi = SVI(model, location_guide, Adam({"lr": 0.1}), loss)
        ends.append([svi.step(data()) for _ in range(4)])
    assert ends[0] == pytest.approx(ends[1]) and compiled_steps(loss)


@pytest.mark.parametrize(
    "family",
    [
        lambda z: dist.OrderedLogistic(z[0] * torch.linspace(-1, 1, N), z.exp().cumsum(0)),
        lambda z: dist.Geometric(z[0].sigmoid()),
        lambda z: dist.MultivariateNormal(z, torch.eye(3) + torch.outer(z, z)),
    ],
)
def test_a_likelihood_that_torch_cannot_vmap(family):
    def model(y):
        likelihood = family(standard("z", 3))
        with pyro.plate("data", N):
            pyro.sample("y", likelihood, obs=y)

    assert_fast_and_right(model, family(torch.zeros(3)).expand([N]).sample())


def test_an_invalid_argument_of_one_particle_is_still_refused():
    def model(y):
        pyro.sample("y", dist.Geometric(standard("mu").sign().clamp(min=0) * 0.5), obs=y)

    def guide(y, loc):
        pyro.sample("mu", dist.Normal(loc, 1.0))

    loss, y, wrapped = PAC2Bayes(100, variance_weight=0), torch.ones(3), lambda y, loc: model(y)
    assert loss.explain(wrapped, guide, y, 9.0).engine == "vmap"
    with pytest.raises(ValueError, match="probs"):
        loss.loss(wrapped, guide, y, 1.5)


PADDING = torch.tensor([False, False, True]).expand(N, 3)
#: Layers with dropout inside, and how each is called on a batch of three steps of four features.
NOISY = {
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), None),
    "padded": (
        lambda: nn.TransformerEncoderLayer(4, 2, 4, 0.4, batch_first=True),
        lambda layer, x: layer(x, src_key_padding_mask=PADDING),
    ),
    "attention": (lambda: nn.MultiheadAttention(4, 2, 0.4), lambda layer, x: layer(x, x, x)[0]),
    "causal": (nn.Identity, lambda _, x: attend(x, x, x, dropout_p=0.4, is_causal=True, scale=2)),
    "masked": (nn.Identity, lambda _, x: attend(x, x, x, ~PADDING[:, None], 0.4)),
    "grouped": (
        nn.Identity,
        lambda _, x: attend(x.repeat(2, 1, 1), x, x, dropout_p=0.4, enable_gqa=True)[::2],
    ),
    "lstm": (
        lambda: nn.LSTM(4, 2, 3, dropout=0.4, bidirectional=True),
        lambda layer, x: layer(x)[0],
    ),
    "batch first": (
        lambda: nn.RNN(4, 2, 2, dropout=1.0, batch_first=True),
        lambda layer, x: layer(x)[0],
    ),
    "in place": (lambda: nn.Dropout(inplace=True), lambda layer, x: layer(2 * x)),
    "packed gru": (
        lambda: nn.GRU(4, 2, 2, dropout=0.4),
        lambda layer, x: layer(PackedSequence(x.flatten(0, 1), torch.tensor([N] * 3)))[1].transpose(
            0, 1
        ),
    ),
    "channels 1d": (nn.Dropout1d, None),
    "channels 2d": (nn.Dropout2d, lambda layer, x: layer(x.reshape(N, 3, 2, 2))),
    "channels 3d": (nn.Dropout3d, lambda layer, x: layer(x.reshape(N, 3, 2, 2))),
    "gumbel": (nn.Identity, lambda _, x: nn.functional.gumbel_softmax(x)),
}


@pytest.mark.parametrize("reads_latent", [True, False])
@pytest.mark.parametrize("name", NOISY)
@pytest.mark.sweep
def test_noise_inside_a_layer(name, reads_latent):
    make, call = NOISY[name]
    layer, x, call = make(), data(N, 3, 4), call or (lambda layer, x: layer(x))

    def mean():
        mu = standard("mu")
        output = call(pyro.module("layer", layer), x * mu if reads_latent else x)
        return mu + output.flatten(1)[:, :3].sum(1)

    assert_fast_and_right(with_mean(mean))


class InLogicalOrder(TorchDispatchMode):
    """Torch would fill a transposed mask in the order of its memory."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.bernoulli_.float:
            return args[0].copy_(func(args[0].contiguous(), *args[1:]))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", NOISY)
def test_a_layer_whose_noise_is_taken_over_computes_what_torch_does(name):
    """The guard cannot show this, since its replay takes the noise over in the same way."""

    class Passed(Noise):
        def draw(self, sampler, *inputs, reads_inputs=False):
            return sampler(*inputs)

    make, call = NOISY[name]
    layer, x, call = make(), data(N, 3, 4), call or (lambda layer, x: layer(x))
    torch.manual_seed(1)
    with InLogicalOrder():
        expected = call(layer, x)
    torch.manual_seed(1)
    with Passed():
        torch.testing.assert_close(call(layer, x), expected)
