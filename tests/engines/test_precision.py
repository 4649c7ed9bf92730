"""The guard allows for coarse arithmetic only where it ran, and never for a wrong gradient."""

from contextlib import nullcontext

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

from pyro_pac2m import PAC2Bayes
from pyro_pac2m._runtime.vmap import is_batched
from pyro_pac2m.engines.precision import Precision, close, rounds_float32
from zoo import N, data, normal_guide, standard

pytestmark = pytest.mark.usefixtures("float32")


@pytest.fixture
def settings():
    def choose(matmul, cudnn):
        torch.set_float32_matmul_precision(matmul)
        torch.backends.cudnn.allow_tf32 = cudnn

    yield choose
    choose("highest", True)


@pytest.mark.parametrize("cudnn", [True, False])
@pytest.mark.parametrize("matmul", ["highest", "high"])
def test_cuda_is_coarse_only_where_an_operation_may_use_tf32(settings, matmul, cudnn):
    def is_coarse(operation, dtype=torch.float32):
        with FakeTensorMode(), Precision() as precision:
            operation(torch.ones(2, 2, 2, dtype=dtype, device="cuda"))
        return precision.is_coarse

    settings(matmul, cudnn)
    assert not is_coarse(torch.exp) and not is_coarse(lambda x: x.bmm(x), torch.float64)
    assert is_coarse(lambda x: x.bmm(x)) == (matmul == "high")
    assert is_coarse(lambda x: torch.convolution(x, x, None, [1], [0], [1], False, [0], 1)) == cudnn
    assert rounds_float32("cuda", "rnn") == cudnn and not rounds_float32("cpu", "conv")


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_a_setting_for_one_back_end_leaves_the_others_fine(settings):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert rounds_float32("cuda", "matmul") and not rounds_float32("cpu", "matmul")


def test_where_the_run_was_not_seen_the_settings_decide(settings):
    first, second = torch.ones(3), torch.full((3,), 1.002)
    assert not close(first, second)
    settings("high", True)
    assert close(first, second) and not close(first.double(), second.double())


def engine_with_gradient_times(factor, arithmetic):
    """The engine of a network whose gradient is wrong under vmap alone."""
    dtype = torch.bfloat16 if arithmetic == "bfloat16 weights" else torch.float32
    x, readout = data(N, 3).to(dtype), torch.randn(8).to(dtype)

    def model(y):
        weight, shift = pyro.param("weight", torch.randn(8, 3).to(dtype)), standard("shift", 8)
        if is_batched(shift):
            weight = weight.detach() + factor * (weight - weight.detach())
        with torch.autocast("cpu", torch.bfloat16) if arithmetic == "autocast" else nullcontext():
            mean = F.linear(x, weight, shift.to(dtype)).tanh() @ readout
        with pyro.plate("data", N):
            pyro.sample("y", dist.Normal(mean.float(), 1.0), obs=y)

    return PAC2Bayes().explain(model, normal_guide(model), data()).engine


@pytest.mark.parametrize("factor", [1.0, 0.65, 1.2, 1.35])
@pytest.mark.parametrize("arithmetic", ["tf32", "autocast", "bfloat16 weights"])
def test_coarse_arithmetic_passes_and_a_wrong_gradient_does_not(settings, arithmetic, factor):
    settings("high" if arithmetic == "tf32" else "highest", True)
    assert (engine_with_gradient_times(factor, arithmetic) == "vmap") == (factor == 1)


def test_fine_arithmetic_shows_a_gradient_that_is_one_percent_off():
    assert engine_with_gradient_times(1.01, "float32") != "vmap"


def test_large_logits_under_autocast_stay_on_the_fast_engine():
    def model(x, y):
        with torch.autocast("cpu", torch.bfloat16):
            logits = F.linear(x, 20 + standard("weight", 3, 2), standard("bias", 3))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Categorical(logits=logits.float()), obs=y)

    args = data(50, 2), torch.zeros(50, dtype=torch.long)
    assert PAC2Bayes().explain(model, normal_guide(model), *args).engine == "vmap"
