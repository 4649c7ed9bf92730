"""However the rows are held, batched and scaled, and on either route, a fit has the closed form."""

import itertools
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import RenyiELBO, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal
from torch.optim import SGD
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

from pyro_pac2m import PAC2Bayes, fit
from pyro_pac2m.training.batching import joining, reading
from pyro_pac2m.training.optimum import whole_passes
from zoo import standard

slow = pytest.mark.slow
#: Tight enough for a wrong weight of the prior to show.
PRIOR = 0.3


def elbo():
    return PAC2Bayes(8, variance_weight=0)


@dataclass
class Case:
    """A regression with known noise, and an effect for each group. Rows are sorted by group."""

    num_rows: int
    num_groups: int
    has_weights: bool
    scaling: str
    batch_size: int
    subsample_size: int | None = None

    def rows(self):
        group = torch.arange(self.num_rows) * self.num_groups // self.num_rows
        x = torch.randn(self.num_rows)
        weight = 0.5 + torch.rand(self.num_rows) if self.has_weights else torch.ones(self.num_rows)
        # The last rows are the largest, so that a short last batch must get its right weight.
        y = 2 * x + torch.linspace(-2, 4, self.num_groups)[group] + torch.randn(self.num_rows)
        return group, x, weight, y

    def __call__(self, group, x, weight, y):
        slope = pyro.sample("slope", dist.Normal(0.0, PRIOR))
        effect = pyro.sample(
            "effect", dist.Normal(0.0, PRIOR).expand([self.num_groups]).to_event(1)
        )
        size, options, scale = len(y), {}, nullcontext()
        if self.subsample_size:
            options = {"subsample_size": self.subsample_size}
        elif self.scaling == "plate":
            size, options = self.num_rows, {"subsample_size": len(y)}
        elif self.scaling == "by size":
            scale = poutine.scale(scale=self.num_rows / len(y))
        elif self.scaling == "in the weights":
            weight = weight * self.num_rows / len(y)
        with pyro.plate("rows", size, **options) as index, scale:
            if self.subsample_size:
                group, x, weight, y = group[index], x[index], weight[index], y[index]
            is_weighted = self.has_weights or self.scaling == "in the weights"
            with poutine.scale(scale=weight) if is_weighted else nullcontext():
                pyro.sample("y", dist.Normal(slope * x + effect[group], 1.0), obs=y)

    def best_guide(self, group, x, weight, y):
        """The means, and the deviations of the best independent normals."""
        design = torch.column_stack([x, torch.nn.functional.one_hot(group)])
        precision = design.T * weight @ design + torch.eye(1 + self.num_groups) / PRIOR**2
        return torch.linalg.solve(precision, design.T @ (weight * y)), precision.diag().rsqrt()


class Unsized(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def pieces(rows, size):
    return list(zip(*(column.split(size) for column in rows), strict=True))


CONTAINERS = {
    "tuple": lambda rows, size: rows,
    "subsampled plate": lambda rows, size: rows,
    "list": pieces,
    "generator": lambda rows, size: iter(pieces(rows, size)),
    "iterable": lambda rows, size: DataLoader(Unsized(pieces(rows, size)), None),
    "sorted loader": lambda rows, size: DataLoader(TensorDataset(*rows), size),
    "shuffled loader": lambda rows, size: DataLoader(TensorDataset(*rows), size, shuffle=True),
}
ROUTES = {
    "joined": {},
    "a few calls": {"MOST_BYTES_PER_CALL": 30_000},
    "whole passes": {"MOST_BYTES_PER_CALL": 1},
    "steps from a sample": {"MOST_BYTES_PER_CALL": 1, "MOST_PARTS": 2},
    "stochastic steps": {"MOST_BYTES_PER_CALL": 1, "MOST_COORDINATES": 0},
}


def force(route, monkeypatch):
    from pyro_pac2m.training.batching import subsampling

    for name, value in ROUTES[route].items():
        for module in (joining, subsampling, whole_passes):
            if hasattr(module, name):
                monkeypatch.setattr(module, name, value)


def assert_closed_form(case, container, loss):
    rows = case.rows()
    if container == "subsampled plate":
        case.subsample_size = case.batch_size
    guide = AutoNormal(case)
    result = fit(case, guide, CONTAINERS[container](rows, case.batch_size), loss=loss, seed=0)
    locs, scales = (
        torch.cat([part.slope[None], part.effect]).detach() for part in (guide.locs, guide.scales)
    )
    means, deviations = case.best_guide(*rows)
    assert result.converged
    assert float(((locs - means) / deviations).abs().max()) < 1 / 3
    assert float((scales / deviations - 1).abs().max()) < 0.2
    return result


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(s, marks=slow) for s in range(8, 70))])
def test_any_container_batch_size_scale_and_route_give_the_closed_form(seed, monkeypatch):
    rng, is_quick = np.random.default_rng(seed), seed < 8
    torch.manual_seed(seed)
    num_rows = int(rng.integers(40, 100 if is_quick else 600))
    case = Case(
        num_rows,
        num_groups=int(rng.choice([1, 5] if is_quick else [1, 5, 30])),
        has_weights=bool(rng.integers(2)),
        scaling=rng.choice(["none", "plate", "by size", "in the weights"]),
        batch_size=int(num_rows / rng.uniform(1.5, 5 if is_quick else 30)),
    )
    force(list(ROUTES)[seed % (3 if is_quick else len(ROUTES))], monkeypatch)
    loss = elbo() if is_quick else rng.choice([elbo, Trace_ELBO, TraceMeanField_ELBO])()
    assert_closed_form(case, list(CONTAINERS)[seed % len(CONTAINERS)], loss)


@pytest.mark.parametrize(
    "route", ["joined", *(pytest.param(route, marks=slow) for route in list(ROUTES)[1:])]
)
def test_hundreds_of_groups_in_a_sorted_loader(route, monkeypatch):
    force(route, monkeypatch)
    assert_closed_form(Case(1500, 300, False, "none", 64), "sorted loader", elbo())


@pytest.mark.parametrize("route", ["whole passes", "stochastic steps"])
def test_a_last_batch_of_two_rows_gets_the_weight_of_two_rows(route, monkeypatch):
    force(route, monkeypatch)
    assert_closed_form(Case(42, 21, False, "plate", 40), "list", elbo())


def test_a_shuffled_loader_that_drops_its_last_batch_has_all_rows():
    case = Case(50, 25, False, "none", 30)
    rows, guide = case.rows(), AutoNormal(case)
    fit(case, guide, DataLoader(TensorDataset(*rows), 30, True, drop_last=True), loss=elbo())
    means, deviations = case.best_guide(*rows)
    assert ((guide.locs.effect - means[1:]) / deviations[1:]).abs().max() < 1 / 3


def level(y, size=None, scale=1.0):
    mean = pyro.sample("mean", dist.Normal(0.0, PRIOR))
    with pyro.plate("rows", size or len(y), subsample_size=len(y)), poutine.scale(scale=scale):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def level_of(total, count):
    return pytest.approx(float(total) / (count + PRIOR**-2), abs=0.04)


def fitted_level(model, data, **options):
    pyro.clear_param_store()
    result = fit(model, AutoNormal(model), data, **{"loss": elbo(), "seed": 0} | options)
    return result.guide.median()["mean"].item()


def test_batches_that_differ_in_more_than_their_rows_stay_apart():
    def model(shift, y):
        level(y - shift)

    batches = [(shift, torch.full((10,), 2.0 + shift)) for shift in (0.0, 5.0, 9.0)]
    assert fitted_level(model, batches) == level_of(60, 30)


def test_a_time_that_starts_anew_in_each_batch_stays_so():
    def model(y):
        level(y - torch.arange(len(y)))

    assert fitted_level(model, [(2 + torch.arange(10.0),)] * 3) == level_of(60, 30)


@pytest.mark.parametrize("route", ["joined", "whole passes"])
def test_an_observation_that_every_batch_repeats_counts_once(route, monkeypatch):
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, PRIOR))
        pyro.sample("calibration", dist.Normal(mean, 0.2), obs=torch.tensor(-1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    force(route, monkeypatch)
    y = 2 + torch.randn(30)
    assert fitted_level(model, pieces([y], 10)) == level_of(y.sum() - 25, 55)


@pytest.mark.parametrize("route", ["joined", "whole passes"])
def test_a_constant_scale_stands_for_the_batches(route, monkeypatch):
    force(route, monkeypatch)
    y = 2 + torch.randn(30)
    assert fitted_level(lambda y: level(y, scale=3.0), pieces([y], 10)) == level_of(y.sum(), 30)


@pytest.mark.parametrize("scale", [0.5, 2.0])
def test_a_scale_too_small_for_the_batches_is_refused_and_the_cure_works(scale):
    y = 2 + torch.randn(60)
    with pytest.raises(ValueError, match="scales 'y' by.*6 batches.*subsample_size"):
        fitted_level(lambda y: level(y, scale=scale), pieces([y], 10))
    cured = fitted_level(lambda y: level(y, 60, scale), pieces([y], 10))
    assert cured == level_of(scale * y.sum(), scale * 60)


def test_sites_of_which_only_one_is_scaled_are_refused():
    def model(y):
        level(y, size=30)
        with pyro.plate("others", len(y)):
            pyro.sample("other", dist.Normal(0.0, 1.0), obs=y)

    with pytest.raises(ValueError, match="scales 'y' up to all the data, but not 'other'"):
        fitted_level(model, pieces([torch.randn(30)], 10))


def test_an_endless_stream_needs_its_plates_size_and_then_counts_for_that(monkeypatch):
    monkeypatch.setattr(reading, "MOST_BATCHES_READ_AHEAD", 12)
    batches = pieces([2 + 0.1 * torch.randn(30)], 10)
    with pytest.raises(ValueError, match="stream.*Give the plate the size of all the data"):
        fitted_level(level, itertools.cycle(batches))
    assert fitted_level(lambda y: level(y, 30), itertools.cycle(batches)) == level_of(60, 30)


def test_a_loader_that_resamples_is_read_anew_in_each_epoch():
    y = torch.tensor([0.0, 4.0] * 10) + 0.001 * torch.randn(20)
    sampler = WeightedRandomSampler([1.0, 3.0] * 10, 20, generator=torch.Generator().manual_seed(3))
    loader = DataLoader(TensorDataset(y), 10, sampler=sampler)
    assert fitted_level(level, loader) == pytest.approx(60 / (20 + PRIOR**-2), abs=0.06)


@slow
def test_a_sorted_loader_that_is_too_large_to_keep_is_read_in_a_random_order(monkeypatch):
    monkeypatch.setattr(reading, "MOST_KEPT_BYTES", 20_000)
    result = assert_closed_form(Case(400, 20, False, "none", 20), "sorted loader", elbo())
    assert "as read" in result.stages.loc["prepare", "note"]


@pytest.mark.parametrize("loss", [Trace_ELBO, RenyiELBO])
@pytest.mark.parametrize("likelihood", ["noisy", "factor"])
def test_a_plain_loop_scales_batches_for_a_model_that_only_pyros_losses_take(likelihood, loss):
    def model(y):
        if likelihood == "noisy":
            return level(y + 1e-9 * torch.rand(len(y)))
        pyro.factor("y", dist.Normal(PRIOR * standard("mean"), 1.0).log_prob(y).sum())

    options = {"loss": loss(), "num_steps": 30}
    unit = 1.0 if likelihood == "noisy" else PRIOR
    options["optim"] = lambda params: SGD(params, 0.02 / unit**2)
    guide = AutoDelta(model)
    fit(model, guide, [(torch.ones(5),)] * 4, **options)
    assert unit * guide.median(torch.ones(5))["mean"].item() == level_of(20, 20)


@pytest.mark.parametrize("num_steps", [100, "auto"])
def test_the_history_and_the_verdict_speak_for_all_batches(num_steps, monkeypatch):
    force("whole passes", monkeypatch)
    y = torch.cat([torch.zeros(20), 3 * torch.randn(40)])
    result = fit(level, AutoNormal(level), pieces([y], 5), loss=elbo(), num_steps=num_steps, seed=0)
    last = result.history.iloc[-1]
    want = result.evaluate((y,), seed=0).mlpd
    assert last["log_predictive"] == pytest.approx(want, abs=0.1)
    assert last.get("log_predictive_se", 0) == 0


@pytest.mark.parametrize("route", ["a few calls", "whole passes"])
def test_a_prior_inside_the_batchs_scale_counts_once(route, monkeypatch):
    class AllInside(Case):
        def __call__(self, *rows):
            with poutine.scale(scale=self.num_rows / len(rows[0])):
                super().__call__(*rows)

    force(route, monkeypatch)
    assert_closed_form(AllInside(60, 5, False, "none", batch_size=20), "list", elbo())


@pytest.mark.parametrize("form", ["mean", "each row"])
def test_a_factor_that_scales_its_own_values_is_not_scaled_again(form):
    def model(y):
        each = dist.Normal(standard("mu"), 1.0).log_prob(y)
        with pyro.plate("rows", len(y)) if form == "each row" else nullcontext():
            pyro.factor("y", 41 * (each.mean() if form == "mean" else each / len(y)))

    y, guide = torch.linspace(0, 8, 41), AutoNormal(model)
    fit(model, guide, pieces((y,), 20), loss=elbo(), seed=0)
    assert guide.locs.mu.item() == pytest.approx(y.sum().item() / 42, abs=0.03)
    assert guide.scales.mu.item() == pytest.approx(42**-0.5, rel=0.1)
