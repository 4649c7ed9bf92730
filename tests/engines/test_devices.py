"""Autocast, host reads, and the GPU where there is one."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch.utils._python_dispatch import TorchDispatchMode

from harness import ENGINES, LOSSES, Draws, compiled_steps
from pyro_pac2m import AutoEnsemble, PAC2Bayes, evaluate, fit
from pyro_pac2m.engines.compiling import kernel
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
