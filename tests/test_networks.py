"""to_bayesian gives the network that PyroSample and a normal guide give."""

import copy
import gc
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, RenyiELBO, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample
from pyro.nn.module import to_pyro_module_
from pyro.optim import Adam
from torch import nn
from torch.distributions import kl_divergence
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from harness import compiled_steps, gradients, load_store
from pyro_pac2m import PAC2Bayes, PACmBayes, compare, fit, log_likelihood, predict, to_torch
from pyro_pac2m.engines.compiling import kernel
from pyro_pac2m.guides.networks import BayesianLinear, to_bayesian
from pyro_pac2m.scoring.predict_rows import predict_rows

ROWS, WIDTH = 4, 8


def no_guide(*args):
    pass


def mlp(*between):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *between, nn.Tanh(), nn.Linear(WIDTH, 1))


def regression(net, x, y=None):
    mean = net(x).squeeze(-1)
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def rows(count=ROWS):
    x = torch.randn(count, WIDTH)
    return x, x[:, 0]


@pytest.fixture
def output_draws(monkeypatch):
    """The names of the layers that have drawn their outputs."""
    names, original = set(), BayesianLinear._draw_outputs
    spy = lambda layer, *args: names.add(layer.name) or original(layer, *args)  # noqa: E731
    monkeypatch.setattr(BayesianLinear, "_draw_outputs", spy)
    return names


class Net(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.use = use

    def forward(self, x):
        return self.use(self, x).reshape(len(x), -1).mean(1, keepdim=True) * 4


def tokens(x):
    return torch.stack([x, x + 0.1], 1)


#: How a network uses its layers, and those that may then draw their outputs.
USES = {
    "plain": (lambda net, x: net.second(net.first(x).tanh()), {"first", "second"}),
    "tokens": (lambda net, x: net.first(tokens(x)), set()),
    "flat tokens": (lambda net, x: net.first(tokens(x).flatten(0, 1)), set()),
    "pooled tokens": (lambda net, x: net.second(net.first(tokens(x)).mean(1)), {"second"}),
    "twice": (lambda net, x: net.second(net.first(x) - net.first(0.9 * x)), {"second"}),
    "weight read": (lambda net, x: net.first(x) - x @ net.first.weight.T, set()),
    "centred": (lambda net, x: (h := net.first(x + 3)) - h.mean(0), set()),
}


@pytest.mark.parametrize("use", USES)
def test_loss_and_gradient_are_those_of_pyro_sample_in_expectation(use, output_draws):
    twin, args = Net(USES[use][0]), rows()
    net = to_bayesian(copy.deepcopy(twin), prior_scale=0.7, init_scale=0.5)
    to_pyro_module_(twin)
    for layer in (twin.first, twin.second):
        for name, param in list(layer.named_parameters()):
            prior = dist.Normal(0.0, 0.7).expand(param.shape).to_event(param.dim())
            setattr(layer, name, PyroSample(prior))
    used = [n for n, s in poutine.trace(twin).get_trace(args[0]).iter_stochastic_nodes()]

    def guide(x, y):
        for name in used:
            loc, log_scale = (net.get_parameter(name + end) for end in ("_loc", "_log_scale"))
            pyro.sample(name, dist.Normal(loc, log_scale.exp()).to_event(loc.dim()))

    def estimates(model, guide):
        loss = PACmBayes(250, kl_weight=0.01, mean_weight=0.1)
        values = [loss.differentiable_loss(model, guide, *args) for _ in range(40)]
        params = list(net.parameters())
        return torch.stack([torch.cat([v.detach()[None], gradients(v, params)]) for v in values])

    ours = estimates(partial(regression, net), no_guide)
    theirs = estimates(partial(regression, twin), guide)
    error = ((ours.var(0) + theirs.var(0)) / len(ours)).sqrt()
    assert ((ours.mean(0) - theirs.mean(0)).abs() <= 4.5 * error).all()
    assert error[0] < 0.06 and output_draws == USES[use][1]


def test_points_that_are_groups_of_rows_get_weights(output_draws):
    net = to_bayesian(mlp())

    def model(x, y):
        with pyro.plate("groups", 2, dim=-2), pyro.plate("items", 2, dim=-1):
            pyro.sample("y", dist.Normal(net(x).reshape(2, 2), 1.0), obs=y.reshape(2, 2))

    PAC2Bayes(data_plates=["groups"]).loss(model, no_guide, *rows())
    assert not output_draws
    PAC2Bayes().loss(model, no_guide, *rows())
    assert output_draws == {"0"}


@pytest.mark.parametrize("change", ["batch norm", "second use"])
def test_a_later_change_that_ties_rows_together_is_noticed(change, output_draws):
    net, loss, calls = to_bayesian(mlp(nn.BatchNorm1d(WIDTH))).eval(), PAC2Bayes(), [1]
    model = partial(regression, lambda x: sum(net(x) for _ in calls))
    loss.loss(model, no_guide, *rows())
    assert output_draws == {"0"}
    net.train() if change == "batch norm" else calls.append(2)
    loss.loss(model, no_guide, *rows())
    output_draws.clear()
    assert loss.explain(model, no_guide, *rows()).engine == "vmap" and not output_draws


@pytest.mark.parametrize(
    "around",
    [
        lambda: pyro.plate("rows", 100, subsample_size=ROWS),
        lambda: poutine.mask(mask=torch.arange(ROWS) > 0),
        lambda: poutine.scale(scale=torch.arange(1.0, ROWS + 1)),
    ],
)
def test_the_kl_is_exact_and_counts_once(around):
    net = to_bayesian(nn.Linear(WIDTH, 1), prior_scale=2.0, init_scale=0.3)
    locs = torch.cat([net.weight_loc[0], net.bias_loc])
    kl = kl_divergence(dist.Normal(locs, 0.3), dist.Normal(0.0, 2.0)).sum().item()

    def model(x):
        with around():
            net(x), net(x)

    x = rows()[0]
    assert Trace_ELBO().loss(model, no_guide, x) == pytest.approx(kl)
    assert Trace_ELBO(3, 1, vectorize_particles=True).loss(model, no_guide, x) == pytest.approx(kl)
    assert Trace_ELBO().loss(poutine.scale(model, 0.5), no_guide, x) == pytest.approx(kl / 2)


def test_the_kl_takes_kl_weight_and_shows_in_the_terms():
    net, args, values = to_bayesian(mlp()), rows(), []
    kl = Trace_ELBO().loss(net, no_guide, args[0])
    for weight in (1.0, 0.25):
        pyro.set_rng_seed(0)
        values.append(PAC2Bayes(kl_weight=weight).loss(partial(regression, net), no_guide, *args))
    assert values[0] - values[1] == pytest.approx(0.75 * kl)
    loss = PAC2Bayes()
    loss.loss(partial(regression, net), no_guide, *args)
    assert loss.terms.kl.item() == pytest.approx(kl)


@pytest.mark.parametrize("loss", [Trace_ELBO(), PAC2Bayes(8, variance_weight=0)])
@pytest.mark.slow
def test_svi_finds_the_exact_posterior_beside_a_guide_for_another_latent(loss, output_draws):
    x = 2 * torch.eye(2)  # orthogonal, so that the posterior has independent weights
    y, net = torch.tensor([[3.0, -1.0], [0.0, 2.0]]), nn.Linear(2, 2, bias=False)
    to_bayesian(net, init_scale=0.3)

    def model():
        pyro.sample("other", dist.Normal(2.0, 0.1))
        with pyro.plate("data", 2):
            pyro.sample("y", dist.Normal(net(x), 1.0).to_event(1), obs=y)

    guide, is_elbo = AutoNormal(model), isinstance(loss, Trace_ELBO)
    steps = 600 if is_elbo else 150
    optim = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.03 ** (1 / steps), "clip_norm": 1e9})
    svi = SVI(model, guide, optim, loss)
    for _ in range(steps):
        svi.step()
    assert (net.weight_loc - 0.4 * y.T).abs().max() < 0.12
    assert (net.weight_log_scale.exp() - 0.2**0.5).abs().max() < 0.1
    assert abs(guide.locs.other - 2) < 0.1 and bool(output_draws) != is_elbo


@pytest.mark.parametrize("size", [1e-3, 1.0])
def test_it_starts_at_the_present_weights_and_stays_noisy_under_eval(size):
    net, x = nn.Linear(WIDTH, 3, bias=False), rows(200)[0]
    net.weight.data *= size
    before = net(x)
    assert to_bayesian(net).eval() is net
    assert 0.01 < (net(x) - before).std() / before.std() < 0.04


def test_the_start_does_not_depend_on_the_units_of_the_inputs():
    net, x, units = nn.Linear(WIDTH, 1), rows()[0], torch.logspace(-3, 4, WIDTH)
    raw = copy.deepcopy(net)
    raw.weight.data /= units
    with torch.random.fork_rng():
        expected = to_bayesian(net)(x)
    torch.testing.assert_close(to_bayesian(raw)(x * units), expected)


@pytest.mark.parametrize("zeros", [1, WIDTH])
def test_weights_and_a_bias_of_zero_start_with_some_spread(zeros):
    net = nn.Linear(WIDTH, 2)
    net.weight.data[:, :zeros], net.bias.data[:] = 0, 0
    assert all(param.isfinite().all() for param in to_bayesian(net).parameters())


@torch.no_grad()
def test_a_transformer_in_eval_mode_draws_all_its_linear_layers(float32):
    x = torch.randn(3, 5, WIDTH)
    for name in ("linear1", "linear2", "self_attn"):
        net = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True).eval()
        assert not torch.equal(to_bayesian(net, name)(x), net(x))


def test_other_layers_train_unless_frozen_and_two_networks_stay_apart():
    first, second = (mlp(nn.LayerNorm(WIDTH)) for _ in range(2))
    second[0].requires_grad_(False)
    nets = nn.ModuleList([to_bayesian(first, ["3"]), to_bayesian(second, ["3"])])
    before = copy.deepcopy(nets)
    model = partial(regression, lambda x: first(x) + second(x))
    SVI(model, no_guide, Adam({}), PAC2Bayes()).step(*rows())
    for old, new in zip(before.parameters(), nets.parameters(), strict=True):
        assert torch.equal(old, new) != new.requires_grad
    assert type(first[0]) is nn.Linear


def in_model(net):
    """Its parameters' names in the store, after a run of a model."""
    trace = poutine.trace(net).get_trace(rows()[0])
    return [name for name, node in trace.nodes.items() if node["type"] == "param"]


@pytest.fixture
def saved(tmp_path):
    """Saves the store with these networks and clears it. What it returns loads it."""

    def save(*nets):
        for net in nets:
            in_model(net)
        pyro.get_param_store().save(tmp_path / "store")
        pyro.clear_param_store()
        return partial(load_store, tmp_path / "store")

    return save


def assert_same_weights(net, other):
    torch.testing.assert_close(net.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("use", [in_model, lambda net: net(rows()[0]), to_torch])
@pytest.mark.parametrize("loads_first", [True, False])
def test_a_loaded_store_restores_the_network_in_place(loads_first, use, saved):
    load = saved(old := to_bayesian(mlp(), "0"))
    loads_first and load()
    new = to_bayesian(mlp(), "0")
    params = list(new.parameters())
    loads_first or load()
    use(new)
    assert_same_weights(new, old)
    assert list(map(id, map(pyro.param, in_model(new)))) == list(map(id, params))


def test_a_loaded_store_rewinds_a_network_in_training(saved):
    load = saved(start := to_bayesian(mlp()))
    net = copy.deepcopy(start)
    svi = SVI(partial(regression, net), no_guide, Adam({"lr": 0.1}), loss := PAC2Bayes())
    svi.step(*rows())
    load()
    loss.loss(svi.model, no_guide, *rows())
    assert_same_weights(net, start)


def test_a_loaded_store_that_does_not_fit_is_refused(saved):
    saved(to_bayesian(mlp()))()
    with pytest.raises(ValueError, match="has the shape.*another name"):
        in_model(to_bayesian(nn.Sequential(nn.Linear(WIDTH, 2))))
    with pytest.raises(ValueError, match="which this network lacks"):
        in_model(to_bayesian(nn.Linear(WIDTH, 2)))
    assert in_model(to_bayesian(nn.Linear(WIDTH, 2), name="other"))[0] == "other.weight_loc"


def test_a_store_that_could_mean_two_networks_needs_a_name(saved):
    olds = [to_bayesian(mlp()), to_bayesian(mlp()), to_bayesian(nn.Linear(WIDTH, 2))]
    saved(*olds)()
    with pytest.raises(ValueError, match=r"\['to_bayesian', 'to_bayesian_2'\].*name="):
        in_model(to_bayesian(mlp()))
    assert_same_weights(to_bayesian(nn.Linear(WIDTH, 2)), olds[2])
    assert_same_weights(to_bayesian(mlp(), name="to_bayesian_2"), olds[1])


def test_a_name_belongs_to_its_latest_network_and_to_one_in_a_run(saved):
    first, second = (to_bayesian(mlp(), name="model.net") for _ in range(2))
    saved(first, second)()
    assert_same_weights(to_bayesian(mlp(), name="model.net"), second)
    with pytest.raises(ValueError, match="Two networks are named 'model.net'"):
        in_model(lambda x: first(x) + second(x))


CHANGES = {
    "assignment": lambda net, other: net.__setitem__(2, other[2]),
    "load": lambda net, other: net.load_state_dict(other.state_dict()),
    "load by assignment": lambda net, other: net.load_state_dict(other.state_dict(), assign=True),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("before", ["a run", "a loaded store"])
def test_the_store_follows_what_is_put_into_the_module(before, change, saved):
    if before == "a loaded store":
        saved(to_bayesian(mlp(), "0"))()
    net, other = to_bayesian(mlp(), "0"), to_bayesian(mlp(), "0")
    before == "a run" and in_model(net)
    head = other[2].weight.detach().clone()
    CHANGES[change](net, other)
    in_model(net)
    assert torch.equal(net[2].weight, head) and pyro.param("to_bayesian.2.weight") is net[2].weight
    assert len(pyro.get_param_store()) == 6


def test_changes_after_a_store_was_loaded_are_kept_or_refused(saved):
    load = saved(old := to_bayesian(mlp(), "0"))
    net, other = to_bayesian(mlp(), "0"), to_bayesian(mlp(), "0")
    load()
    net.load_state_dict(other.state_dict())
    in_model(net)
    assert_same_weights(net, other)
    net[2] = nn.Linear(WIDTH, 1)
    load()
    with pytest.raises(ValueError, match="'to_bayesian.2.weight'.*call the network once"):
        in_model(net)
    pyro.clear_param_store()
    net(rows()[0]), load(), in_model(net)
    assert_same_weights(net, old)


def test_functional_call_uses_the_given_tensors_and_leaves_the_module():
    net = to_bayesian(mlp(), "0")
    in_model(net)
    before, given = copy.deepcopy(net), {"2.weight": 0 * net[2].weight, "2.bias": torch.ones(1)}
    assert poutine.trace(partial(functional_call, net, given))(rows()[0]).eq(1).all()
    in_model(net)
    assert_same_weights(net, before)


def test_a_convolution_trains_in_any_memory_format():
    parts = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(3, 1)
    net = to_bayesian(nn.Sequential(*parts)).to(memory_format=torch.channels_last)
    weight, before = net[1].weight, net[1].weight.detach().clone()
    SVI(partial(regression, net), no_guide, Adam({}), PAC2Bayes()).step(*rows())
    assert net[1].weight is weight and not weight.is_contiguous() and (weight != before).all()


def test_outside_a_model_threads_can_call_it_and_the_store_stays_empty():
    net, x = to_bayesian(Net(lambda net, x: net.first(x) - net.first(x))), rows()[0]
    with ThreadPoolExecutor(4) as pool:
        assert not torch.stack(list(pool.map(net, [x] * 200))).any()
    assert not pyro.get_param_store()


@pytest.mark.parametrize("loss", [Trace_ELBO(), PAC2Bayes(2)])
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_may_hold_only_plain_layers(reentrant, loss):
    def gradient(net, around):
        pyro.set_rng_seed(0)
        net.zero_grad()
        model = partial(regression, lambda x: net[2](around(net[:2], x.requires_grad_())))
        loss.loss_and_grads(model, no_guide, *rows())
        return [param.grad for param in net.parameters()]

    checkpointed, net = partial(checkpoint, use_reentrant=reentrant), to_bayesian(mlp(), "2")
    with pytest.raises(ValueError, match="checkpoint.*Leave it out"):
        gradient(to_bayesian(mlp()), checkpointed)
    gc.collect()  # torch 2.6 keeps a checkpoint's hooks for as long as its error lives
    if isinstance(loss, Trace_ELBO):
        torch.testing.assert_close(gradient(net, checkpointed), gradient(net, lambda f, x: f(x)))


def test_a_loss_that_compares_vectorised_particles_is_refused():
    model, args = partial(regression, to_bayesian(mlp())), rows()
    with pytest.raises(ValueError, match="Leave vectorize_particles out"):
        RenyiELBO(max_plate_nesting=1, vectorize_particles=True).loss(model, no_guide, *args)
    assert RenyiELBO().loss(model, no_guide, *args) > 0


def test_frozen_layers_stay_unless_they_are_named():
    net = mlp()
    net[0].requires_grad_(False)
    assert type(to_bayesian(copy.deepcopy(net))[0]) is nn.Linear
    trained = in_model(to_bayesian(net, "0", name="net"))
    assert trained == [
        "net.0.weight_log_scale",
        "net.0.bias_log_scale",
        "net.2.weight",
        "net.2.bias",
    ]


def test_a_batch_norm_sees_in_training_the_noise_that_it_passes_on_under_eval():
    norm = nn.BatchNorm1d(1, momentum=None)
    net, x = to_bayesian(nn.Sequential(nn.Linear(WIDTH, 1), norm), init_scale=2.0), rows(200)[0] + 3
    with torch.no_grad():
        training = torch.stack([net(x) for _ in range(200)])
        served = torch.stack([net.eval()(x) for _ in range(200)])
    assert served.std().item() == pytest.approx(training.std().item(), rel=0.2)


class Described(nn.Linear):
    def size(self):
        return self.in_features


def test_a_subclass_of_linear_keeps_its_methods():
    net = to_bayesian(Described(WIDTH, 1))
    for twin in (net, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert twin.size() == WIDTH and not torch.equal(twin.weight, twin.weight)
    assert type(to_torch(net)) is Described
    assert type(to_torch(to_bayesian(PyroModule[nn.Linear](2, 2)))) is nn.Linear


def test_to_torch_gives_back_the_plain_network_and_leaves_the_bayesian_one():
    plain, x = nn.ModuleList([mlp(nn.Dropout()), Net(USES["plain"][0])]), rows()[0]
    nets = nn.ModuleList(map(to_bayesian, copy.deepcopy(plain)))
    in_model(nets[0])
    served = to_torch(nets)
    assert_same_weights(served, plain)
    assert torch.equal(served[0](x), plain.eval()[0](x))
    assert b"pyro" not in pickle.dumps(served[0])
    assert nets.training and not torch.equal(nets[1](x), nets[1](x))
    with pytest.raises(ValueError, match="a layer from to_bayesian"):
        to_torch(plain)


def branching(net, x):
    hidden = net.first(x)
    return net.second(hidden) if hidden.sum() > 0 else hidden


@pytest.mark.parametrize("use", [*(use for use, _ in USES.values()), branching])
def test_each_fixed_draw_is_one_whole_network(use):
    plain, x = Net(use), rows()[0]
    served = to_torch(to_bayesian(copy.deepcopy(plain), init_scale=0.5), 3)
    stacks = served.module.state_dict()
    draws = [functional_call(plain, {k: v[i] for k, v in stacks.items()}, x) for i in range(3)]
    torch.testing.assert_close(served(x), torch.stack(draws))


def test_fixed_draws_follow_the_posterior_in_threads_and_pickles():
    net, x = to_bayesian(nn.Linear(WIDTH, 1), init_scale=0.5), torch.ones(1, WIDTH)
    draws = (served := to_torch(net, 4000))(x)
    assert draws.mean().item() == pytest.approx(to_torch(net)(x).item(), abs=0.1)
    assert draws.std().item() == pytest.approx(1.5, rel=0.05)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(draws, again) for again in pool.map(served, [x] * 200))
    assert torch.equal(pickle.loads(pickle.dumps(served))(x), draws)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@torch.no_grad()
def test_fixed_draws_of_a_transformer(float32):
    layer = to_bayesian(nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True))
    draws = to_torch(layer, 3)(x := torch.randn(2, 5, WIDTH))
    assert 0 < (draws - to_torch(layer)(x)).abs().max() < 0.2 and draws.shape == (3, 2, 5, WIDTH)


@pytest.mark.parametrize("count", [None, 3])
@pytest.mark.slow
def test_an_exported_network_runs_without_pyro(count, float32):
    if count and torch.__version__ < "2.13":
        pytest.skip("torch 2.6 cannot export vmap, and 2.11 cannot save it")
    net, x, file = mlp(nn.BatchNorm1d(WIDTH)), torch.ones(5, WIDTH), io.BytesIO()
    net(torch.randn(9, WIDTH) + 3)
    served, shapes = to_torch(to_bayesian(net), count), ({0: torch.export.Dim("rows")},)
    torch.export.save(torch.export.export(served, (x,), dynamic_shapes=shapes), file)
    program = (
        "import io, sys; sys.modules.update(pyro=None, pyro_pac2m=None); import torch\n"
        "net = torch.export.load(io.BytesIO(sys.stdin.buffer.read())).module()\n"
        f"print(net(torch.ones(2, {WIDTH})).sum().item())"
    )
    output = subprocess.check_output([sys.executable, "-c", program], input=file.getvalue())
    assert float(output) == pytest.approx(served(x[:2]).sum().item(), rel=1e-4)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("loss", [Trace_ELBO, PAC2Bayes])
def test_a_reentrant_checkpoint_is_refused_even_if_no_input_needs_a_gradient(loss):
    net = partial(checkpoint, to_bayesian(mlp()), use_reentrant=True)
    with pytest.raises(ValueError, match="inside torch.utils.checkpoint"):
        fit(partial(regression, net), lambda *_: None, rows(), loss=loss(), num_steps=2)


def test_a_new_head_is_converted_by_itself():
    net, args = to_bayesian(mlp()), rows()
    net[2] = nn.Linear(WIDTH, 1)
    with pytest.raises(ValueError, match="Convert a new head by itself"):
        to_bayesian(net)
    before = to_bayesian(net[2]).weight_log_scale.clone()
    fit(partial(regression, net), lambda *_: None, args, num_steps=2)
    assert not torch.equal(net[2].weight_log_scale, before)


class Model(PyroModule):
    def __init__(self):
        super().__init__()
        self.net = to_bayesian(mlp(), init_scale=0.1)
        self.noise = PyroSample(dist.LogNormal(0.0, 1.0))

    def forward(self, x, y=None):
        likelihood = dist.Normal(self.net(x).squeeze(-1), self.noise)
        with pyro.plate("data", len(x)):
            pyro.sample("y", likelihood, obs=y)


@pytest.mark.filterwarnings("ignore:More draws")
def test_a_fit_and_a_network_survive_pickling():
    model, args = Model(), rows()
    result = fit(model, AutoNormal(model), args, num_steps=3, progress=False)
    score = result.evaluate(args, num_samples=8, seed=0).pointwise
    stored = pickle.dumps(model.net), pickle.dumps(result)
    pyro.clear_param_store()
    net, loaded = map(pickle.loads, stored)
    assert b"pyro_pac2m.guides.networks" not in b"".join(stored)
    torch.testing.assert_close(net.state_dict(), model.net.state_dict())
    torch.testing.assert_close(loaded.evaluate(args, num_samples=8, seed=0).pointwise, score)


def test_compare_trains_a_fresh_network_for_each_loss():
    def make():
        return partial(regression, to_bayesian(mlp(), init_scale=0.1)), no_guide

    losses = {"Trace_ELBO": Trace_ELBO(), "ours": PAC2Bayes()}
    options = {"num_steps": 40, "lr": 0.03, "seeds": 1, "num_samples": 16, "progress": False}
    table = compare(make, rows(200), rows(200), losses=losses, **options).table
    assert (table["mlpd"] > -1.15).all()  # the start has -1.4, and the truth -0.92


def test_none_is_no_guide_and_the_cure_works():
    model, options = partial(regression, to_bayesian(mlp())), {"num_steps": 2, "progress": False}
    with pytest.raises(TypeError, match="empty guide, pass lambda"):
        fit(model, None, rows(), **options)
    assert len(fit(model, lambda *args, **kwargs: None, rows(), **options).history) == 2


def test_scoring_draws_whole_functions():
    model, (x, y) = partial(regression, to_bayesian(mlp(), init_scale=0.5)), rows(1)
    twins = x.expand(ROWS, -1), y.expand(ROWS)
    draws = log_likelihood(model, no_guide, [twins, twins], num_samples=10)
    assert draws.std(0).min() > 0.01 and draws.std(1).max() < 1e-9


def test_predictions_have_the_spread_of_the_weights():
    net, x = to_bayesian(nn.Linear(WIDTH, 1), init_scale=0.5), torch.ones(ROWS, WIDTH)
    draws = predict(partial(regression, net), no_guide, (x,), num_samples=2000)["y"]
    torch.testing.assert_close(
        draws.T.cov(), 0.25 * (WIDTH + 1) + torch.eye(ROWS), atol=0.3, rtol=0
    )
    with pytest.raises(ValueError, match="parallel=False"):
        Predictive(partial(regression, net), num_samples=3, parallel=True)(x)


@pytest.mark.parametrize("options", [{"compile": True}, {"particle_chunk": 2}])
def test_compiled_and_chunked_steps_are_the_plain_ones(options, monkeypatch, output_draws):
    monkeypatch.setattr(kernel, "compile_graph", lambda graph, *_: graph)
    start, args, ends = to_bayesian(mlp(), init_scale=0.1), rows(), []
    for loss in (PAC2Bayes(4), PAC2Bayes(4, **options)):
        net = copy.deepcopy(start)
        svi = SVI(partial(regression, net), no_guide, Adam({"lr": 0.1}), loss)
        pyro.set_rng_seed(0)
        ends.append(([svi.step(*args) for _ in range(4)], net.state_dict()))
    torch.testing.assert_close(*ends)
    assert output_draws == {"0"} and bool(compiled_steps(loss)) == ("compile" in options)


def test_a_row_of_zeros_without_a_bias_has_a_finite_gradient(output_draws):
    net = to_bayesian(Net(lambda net, x: net.second(x)))
    x, y = rows()
    x[0] = 0
    PAC2Bayes().loss_and_grads(partial(regression, net), no_guide, x, y)
    assert output_draws and net.second.weight_log_scale.grad.isfinite().all()


def tied():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net[1].weight = net[0].weight
    return net


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (mlp, {"layers": ["1"]}, r"names '1'.*\['0', '2'\]"),
        (mlp, {"layers": "head"}, "names 'head'"),
        (mlp, {"prior_scale": 0}, "prior_scale must be above zero"),
        (mlp, {"init_scale": float("nan")}, "init_scale must be a finite"),
        (mlp, {"name": 3}, "name must be None or a string"),
        (lambda: mlp().requires_grad_(False), {}, r"frozen.*layers=\['0', '2'\]"),
        (nn.Tanh, {}, "holds no torch.nn.Linear"),
        (tied, {}, "'0' shares a parameter"),
        (lambda: mlp(nn.LazyLinear(2)), {}, "'1' has no weights until"),
        (lambda: mlp(nn.Linear(2, 2, device="meta")), {}, "'1' is on the meta device"),
        pytest.param(
            lambda: mlp(nn.Linear(0, 2)),
            {},
            "'1' has no inputs",
            marks=pytest.mark.filterwarnings("ignore:Initializing zero-element"),
        ),
        (
            lambda: mlp(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))),
            {},
            "'1' has its own",
        ),
        (lambda: nn.Sequential(to_bayesian(mlp())), {}, "converted already"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(make, options, message):
    net = make()
    names = list(net.state_dict())
    with pytest.raises(ValueError, match=message):
        to_bayesian(net, **options)
    assert list(net.state_dict()) == names


def test_a_layer_from_the_meta_device_converts_once_its_weights_are_loaded():
    layer, trained = nn.Linear(2, 2, device="meta"), nn.Linear(2, 2)
    layer.load_state_dict(trained.state_dict(), assign=True)
    assert torch.equal(to_bayesian(layer).weight_loc, trained.weight)


def test_every_batch_of_a_prediction_gets_the_same_weights():
    net, x = to_bayesian(mlp(), init_scale=0.5), torch.ones(1, WIDTH)

    def model(x):
        with pyro.plate("data", len(x)):
            pyro.deterministic("mean", net(x).squeeze(-1), event_dim=0)

    draws = predict(model, no_guide, [(x,), (x,)], num_samples=10)["mean"]
    assert draws.std(0).min() > 0.01 and draws.std(1).max() < 1e-9


def test_predict_rows_gives_each_rows_exact_mean_and_deviation():
    net, x = to_bayesian(nn.Linear(WIDTH, 1), init_scale=0.5), rows()[0]
    table = predict_rows(partial(regression, net), no_guide, (x,), num_samples=4000)
    mean = (x @ net.weight_loc[0] + net.bias_loc).detach()
    deviation = (1 + 0.25 * (x.square().sum(1) + 1)).sqrt()
    assert table["mean"].tolist() == pytest.approx(mean.tolist(), abs=0.12)
    assert table["sd"].tolist() == pytest.approx(deviation.tolist(), rel=0.05)


def replicas_of(module, monkeypatch):
    """What nn.DataParallel makes of the module for two devices, with the CPU for both."""

    def broadcast(tensors, devices, detach=False):
        return [[tensor.clone() for tensor in tensors] for _ in devices]

    source = sys.modules["torch.nn.parallel.replicate"]
    monkeypatch.setattr(source, "_broadcast_coalesced_reshape", broadcast)
    return nn.parallel.replicate(module, [0, 1])


@pytest.mark.parametrize("only_head", [False, True])
def test_data_parallel_is_refused_and_its_cures_for_serving_work(only_head, monkeypatch):
    net, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(6, 3)
    to_bayesian(net[2] if only_head else net)
    with pytest.raises(ValueError, match=r"DistributedDataParallel.*DataParallel\(to_torch"):
        replicas_of(net, monkeypatch)

    plain = to_torch(net)
    expected, (first, second) = plain(x), replicas_of(plain, monkeypatch)
    nn.init.zeros_(plain[2].weight)  # a replica must compute with its own copies
    torch.testing.assert_close(torch.cat([first(x[:3]), second(x[3:])]), expected)

    served = to_torch(net, num_samples=5)
    with pytest.raises(ValueError, match="along dim 1"):
        replicas_of(served, monkeypatch)
    parts = [copy.deepcopy(served).to("cpu")(rows) for rows in x.chunk(2)]
    torch.testing.assert_close(torch.cat(parts, 1), served(x))
