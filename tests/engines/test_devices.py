"""Autocast, host reads, and the GPU where there is one."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.common.workloads import Network, make_data
from harness import ENGINES, LOSSES, Draws, compiled_steps
from pyro_pac2m import AutoEnsemble, PAC2Bayes, PACmBayes, evaluate, fit
from pyro_pac2m.engines.compiling import kernel
from stand_in_device import stand_in_device
from zoo import ZOO, N, data, location_guide, standard

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class HostReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        self.count += (
            bool(waits.intersection(func.tags)) and func is not torch.ops.aten.index.Tensor
        )
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("make", LOSSES)
@pytest.mark.parametrize(
    "name", ["minibatch", "vae", "continuous_obs_mask", "subsampled_bernoulli"]
)
def test_a_step_reads_one_number_back(make, name):
    with pyro.validation_enabled(False):
        case, loss = ZOO[name](), make()
        for _ in range(2):
            with HostReads() as reads:
                loss.loss_and_grads(case.model, case.guide, *case.args)
    assert reads.count == 1


@pytest.mark.parametrize("make", LOSSES)
def test_under_autocast_the_bound_is_float32(make, float32):
    def model(x):
        scores = (x @ standard("w", 3, 1)).squeeze(-1)
        assert scores.dtype is torch.bfloat16
        with pyro.plate("data", N):
            pyro.factor("fit", -scores.square())

    loss, guide = make(), AutoNormal(model)
    with torch.autocast("cpu", torch.bfloat16):
        value = loss.differentiable_loss(model, guide, data(N, 3))
        assert loss.explain(model, guide, data(N, 3)).engine == "vmap"
    assert value.dtype is loss.stepper.summands.per_point.dtype is torch.float32


def on_its_datas_device(y):
    mu = pyro.sample("mu", dist.Normal(y.new_zeros(()), 1.0))
    with pyro.plate("data", len(y), subsample_size=4, device=y.device) as rows:
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y[rows])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def y(request):
    return data().to(request.param)


@pytest.mark.parametrize("vectorize", [ENGINES["vmap"], ENGINES["plate"]])
def test_it_is_the_elbo_on_the_datas_device(y, vectorize):
    loss = PAC2Bayes(4, vectorize_particles=vectorize, variance_weight=0)
    draws = Draws(loss, on_its_datas_device, AutoNormal(on_its_datas_device), y)
    draws.assert_matches(draws.elbo())
    assert draws.loss.device == y.device


@pytest.mark.parametrize("kind", [AutoNormal, AutoEnsemble])
def test_a_compiled_fit_and_its_score_stay_on_the_datas_device(y, kind, monkeypatch):
    monkeypatch.setattr(kernel, "compile_graph", lambda graph, *_: graph)  # spares the CPU its C++
    guide = kind(on_its_datas_device)
    loss = PAC2Bayes(compile=True)
    fit(on_its_datas_device, guide, (y,), loss=loss, num_steps=6, progress=False)
    assert compiled_steps(loss) == 5
    assert evaluate(on_its_datas_device, guide, (y,)).pointwise.device == y.device


def test_the_order_of_plain_draws_is_not_left_to_the_compiler(monkeypatch):
    codes = []
    monkeypatch.setattr(
        kernel, "compile_graph", lambda graph, *_: codes.append(graph.code) or graph
    )
    guide, loss = AutoNormal(on_its_datas_device), PAC2Bayes(compile=True)
    fit(on_its_datas_device, guide, (data(),), loss=loss, num_steps=6, progress=False)
    assert compiled_steps(loss) == 5 and len(codes) == 1 and "aten.rand" not in codes[0]


@needs_gpu
@pytest.mark.filterwarnings("ignore:TensorFloat32")
def test_machine_code_for_the_gpu_takes_the_eager_steps(float32):
    def losses(compile):
        pyro.clear_param_store()
        model = Network(8, 50, 1, device="cuda")
        loss = PAC2Bayes(compile=compile)
        result = fit(model, AutoNormal(model), rows, loss=loss, num_steps=10, seed=0)
        assert not compile or compiled_steps(loss) == 9
        return result.history["loss"].tolist()

    rows = make_data(8, 1, device="cuda")
    assert losses(compile=True) == pytest.approx(losses(compile=False), rel=1e-3)


@needs_gpu
def test_a_fit_and_its_reports_on_the_gpu_are_those_on_the_cpu(float32):
    def model(x, y=None):
        prior = dist.Normal(x.new_zeros(2), 3.0).to_event(1)
        rate = (x @ pyro.sample("weight", prior)).exp()
        with pyro.plate("data", len(x), device=x.device):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    def answers(device):
        pyro.clear_param_store()
        rows = x.to(device), y.to(device)
        result = fit(model, AutoNormal(model), rows, loss=PACmBayes(), seed=0)
        assert result.converged and result.kept_means
        effects, total = result.summary(rows), result.predict_totals(rows[:1], train=rows)
        score = result.evaluate(rows).mlpd
        return [*effects["estimate"], *effects["se"], *total.iloc[0], score]

    x = torch.column_stack([torch.ones(300), torch.randn(300)])
    y = torch.poisson((1 + 0.5 * x[:, 1] + 0.5 * torch.randn(300)).exp())
    assert answers("cuda") == pytest.approx(answers("cpu"), rel=0.05)


def mixture_on_its_datas_device(y):
    zero = y.new_zeros(())
    mu = pyro.sample("mu", dist.Normal(zero, 1.0))
    with pyro.plate("data", len(y), device=y.device), pyro.poutine.scale(scale=1 + y.abs()):
        side = pyro.sample("side", dist.Bernoulli(zero + 0.3), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(mu + side, 1.0), obs=y)


def locals_on_its_datas_device(y):
    with pyro.plate("data", len(y), device=y.device):
        logit = pyro.sample("logit", dist.Normal(y.new_zeros(()), 1.0))
        with pyro.poutine.mask(mask=y < 1):
            pyro.sample("y", dist.Binomial(3, logits=logit), obs=(y > 0).to(y))


@pytest.mark.filterwarnings("ignore:.*Found vars in model but not guide")
@pytest.mark.parametrize(
    "options",
    [
        {"robustness": 0.01},
        {"particle_chunk": 3},
        {"vectorize_particles": True},
        {"vectorize_particles": False},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "model", [on_its_datas_device, mixture_on_its_datas_device, locals_on_its_datas_device]
)
def test_a_step_on_a_device_without_float64_takes_the_cpus_engine(model, options, float32):
    def engine_of_a_step(device):
        pyro.clear_param_store()
        loss, y = PACmBayes(4, **options), data().to(device)
        guide = AutoNormal(pyro.poutine.block(model, hide=["side"]))
        assert math.isfinite(loss.loss_and_grads(model, guide, y))
        assert all(param.grad.device == y.device for param in guide.parameters())
        return loss.explain(model, guide, y).engine

    expected = engine_of_a_step("cpu")
    with stand_in_device() as device:
        assert engine_of_a_step(device) == expected


class AnswersForMeta(TorchDispatchMode):
    """Stands in for an accelerator: the meta device, whose numbers all read as one."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype).item()
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("vectorize", [None, False])
@pytest.mark.parametrize("scalar", ["latent", "factor"])
def test_a_scalar_on_the_cpu_may_join_tensors_on_a_device(scalar, vectorize):
    def model(y):
        mu = standard("mu") if scalar == "latent" else y.mean()
        pyro.factor("penalty", -pyro.param("shift", torch.tensor(1.0)))
        with pyro.plate("data", N):
            pyro.sample("y", dist.Normal(mu + torch.zeros_like(y), torch.ones_like(y)), obs=y)

    guide = location_guide if scalar == "latent" else lambda y: None
    loss = PAC2Bayes(4, vectorize_particles=vectorize, variance_weight=0)
    with pyro.validation_enabled(False), AnswersForMeta():
        assert loss.differentiable_loss(model, guide, torch.empty(N, device="meta")).is_meta
