"""The exact check says yes to rows that are independent, and no to each way of tying them."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pyro_pac2m import to_bayesian
from pyro_pac2m._runtime.indices import CheckedIndices
from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.data.rows import joined
from pyro_pac2m.points.call import Call
from pyro_pac2m.scoring.separable import are_separable
from zoo import standard

GLOBAL_ROWS = torch.linspace(0, 1, 12)


def observe(mean, y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def line(x, y):
    observe(standard("slope") * x, y)


def raw_counts(x, y):
    rate = (standard("slope") * 30_000 * x.abs()).exp()
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Poisson(rate), obs=y.abs().round())


def with_dropout(x, y):
    observe(standard("slope") * torch.nn.functional.dropout(x), y)


def in_a_loop(x, y):
    slope = standard("slope")
    for row in pyro.plate("rows", len(y)):
        pyro.sample(f"y_{row}", dist.Normal(slope * x[row], 1.0), obs=y[row])


def with_calibration(x, y):
    slope = standard("slope")
    pyro.sample("calibration", dist.Normal(slope, 0.1), obs=torch.tensor(1.0))
    observe(slope * x, y)


def summed_factor(x, y):
    pyro.factor("fit", -(y - standard("slope") * x).square().sum())


def mixture(x, y):
    centres = standard("centres", 2)
    with pyro.plate("rows", len(y)):
        which = pyro.sample("z", dist.Categorical(torch.ones(2)), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(centres[which], 1.0), obs=y)


def with_locals(x, y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(standard("own") + x, 1.0), obs=y)


def by_position(x, y):
    observe(standard("trend") * torch.arange(len(y)), y)


def by_position_at_zero(x, y):
    observe(pyro.param("trend", torch.zeros(())) * torch.arange(len(y)), y)


def centred(x, y):
    observe(standard("slope") * (x - x.mean()), y)


def lagged(x, y):
    observe(standard("slope") * torch.cat([y.new_zeros(1), y[:-1]]), y)


def walk(x, y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(standard("own").cumsum(-1), 1.0), obs=y)


def from_a_global(x, y):
    observe(standard("slope"), GLOBAL_ROWS.to(y))


def of_a_fixed_size(x, y):
    with pyro.plate("rows", 4):
        pyro.sample("y", dist.Normal(standard("slope") * x, 1.0), obs=y)


SEPARABLE = [line, raw_counts, with_dropout, in_a_loop, with_calibration, summed_factor]
SEPARABLE += [mixture, with_locals]
TIED = [by_position, by_position_at_zero, centred, lagged, walk, from_a_global, of_a_fixed_size]


def check(model):
    x, y = torch.randn(2, 12)
    parts = [Call(model, None, rows, {}) for rows in zip(x.split(4), y.split(4), strict=True)]
    return are_separable(Call(model, None, (x, y), {}), parts, of_rows=["own"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("model", SEPARABLE + TIED)
def test_it_tells_independent_rows_from_tied_ones(model, dtype):
    torch.set_default_dtype(dtype)
    assert check(model) == (model in SEPARABLE)


@pytest.mark.parametrize("has_batch_norm", [False, True])
def test_a_bayesian_network_is_separable_unless_it_normalises_its_batch(has_batch_norm):
    last = torch.nn.BatchNorm1d(1) if has_batch_norm else torch.nn.Identity()
    net = to_bayesian(torch.nn.Sequential(torch.nn.Linear(1, 1), last))
    assert check(lambda x, y: observe(net(x[:, None])[:, 0], y)) != has_batch_norm


@pytest.mark.parametrize("other", [1, torch.tensor(1), "b", torch.ones(2), None])
def test_batches_that_differ_beside_their_rows_are_not_joined(other):
    rows = torch.ones(3)
    assert joined([Batch((other, rows), {}), Batch((other, rows), {})], 9).args[1].shape == (6,)
    assert joined([Batch((other, rows), {}), Batch((0, rows), {})], 9) is None


@pytest.mark.parametrize(
    "pick",
    [
        lambda table, index: table[index],
        lambda table, index: table[None][:, index],
        lambda table, index: table.index_select(0, index),
        lambda table, index: table.gather(0, index),
        lambda table, index: table.index_add(0, index, table[:1]),
        lambda table, index: table.clone().index_put_((index,), table[:1]),
        lambda table, index: table.take(index),
        lambda table, index: torch.nn.functional.embedding(index, table[:, None]),
    ],
)
def test_no_kernel_sees_an_index_out_of_bounds(pick):
    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            try:
                return op(*args, **(kwargs or {}))
            except (IndexError, RuntimeError):
                pytest.fail(f"{op} has seen the index")

    table, inside, outside = torch.arange(3.0), torch.tensor([2]), torch.tensor([3])
    want = pick(table, inside)
    with Kernels(), CheckedIndices():
        assert torch.equal(pick(table, inside), want)
        with pytest.raises(IndexError):
            pick(table, outside)
