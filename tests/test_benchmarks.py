"""Every benchmark imports, and runs one small job. The manual's tables match the results."""

import importlib
import math
import pkgutil

import numpy as np
import pytest
import torch

import benchmarks
from benchmarks.common import records
from benchmarks.tables.__main__ import PAGES, with_tables
from pyro_pac2m.training import schedule

MODULES = [found.name for found in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
pytestmark = [pytest.mark.usefixtures("float32"), pytest.mark.filterwarnings("ignore")]


def uci_job(uci):
    return uci.run(".", "toy", 0)


def peers_job(contenders):
    rows = torch.randn(30, 2), torch.randn(30)
    score, *_ = contenders.ensemble(contenders.Task("toy", rows, rows, 3, 1, 0.1))
    return [{"mlpd": score(rows).mean().item()}]


def known_models_job(known_models):
    model, guide, data = known_models.lstm_cell()
    return known_models.svi_steps(model, guide, known_models.PAC2Bayes(), data)(1)


def fashion_job(fashion):
    rows = torch.rand(100, 5), torch.randint(10, (100,))
    return fashion.run_blend("classification", "mean field", 2, rows, rows)


#: By module, a job that returns a number, or rows with numbers.
JOBS = {
    "accuracy.bias": lambda m: m.run("censored", 0, "mean term"),
    "accuracy.modes": lambda m: m.run("Old Faithful", 0, "mixture"),
    "accuracy.panel": lambda m: m.run_row("quakes", 0, "mean term"),
    "networks.contenders": peers_job,
    "reports.diagnosis": lambda m: m.run("normal", "none", 0),
    "speed.known_models": known_models_job,
    "speed.reach": lambda m: float(m.engine_of(next(iter(m.ZOO))) == "vmap"),
    "speed.scaling": lambda m: m.milliseconds(m.plates, 1),
    "speed.steps": lambda m: m.svi_runner("linear", m.make_data(8, 1), m.PAC2Bayes, False)(1),
    "training.convergence": lambda m: m.run("raw", "short", 0),
    "training.raw_data": lambda m: m.run("Auto", "AutoNormal", "default", 0),
}
SLOW_JOBS = {
    "accuracy.outliers": lambda m: m.run("fixed", 0),
    "accuracy.paper": lambda m: m.run("line", "16 particles, blend", 0),
    "accuracy.vae_particles": lambda m: m.run(0),
    "networks.fashion": fashion_job,
    "networks.steps": lambda m: m.steps((784, 5, 10), True, m.PAC2Bayes())(1),
    "networks.uci": uci_job,
    "reports.errors": lambda m: m.errors("quakes"),
    "reports.verdicts": lambda m: m.run("rare", 0),
    "speed.distributions": lambda m: float(m.engine(m.likelihood, "Normal")[0] == "vmap"),
    "speed.memory": lambda m: m.measure("linear", 10, 2, None)[1],
    "speed.ordinary_code": lambda m: m.measure(m.sum_in_place)["ours_ms"],
    "speed.scoring": lambda m: [dict(m.of_a_regression())],
    "training.raw_compare": lambda m: m.run("CPS1985", "default"),
    "training.raw_panel": lambda m: m.run("cars", "standardised"),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_imports_without_running(name):
    if "numpyro" in name:
        pytest.importorskip("numpyro")
    assert importlib.import_module(name).__doc__


@pytest.mark.parametrize(
    "name", [*JOBS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_JOBS)]
)
def test_a_small_job_gives_numbers(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    np.savetxt("toy.csv", np.random.default_rng(0).normal(size=(150, 3)), delimiter=",")
    np.savetxt("toy.test.txt", [range(10), range(10, 20)], fmt="%d")
    monkeypatch.setattr(schedule, "checked_count", lambda name, count: 3)  # steps for every fit
    found = (JOBS | SLOW_JOBS)[name](importlib.import_module(f"benchmarks.{name}"))
    if isinstance(found, float):
        assert found > 0
    else:
        numbers = [value for value in found[0].values() if isinstance(value, float | bool)]
        assert any(map(math.isfinite, numbers))


def test_a_long_benchmark_resumes_where_it_stopped(monkeypatch, tmp_path):
    monkeypatch.setattr(records, "FOLDER", tmp_path)
    records.resume("toy", [{"seed": 0}], lambda seed: [{"run": 1}])
    table = records.resume("toy", [{"seed": 0}, {"seed": 1}], lambda seed: [{"run": 2}])
    assert table["run"].tolist() == [1, 2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_tables_are_those_of_the_results(page):
    text = page.read_text("utf-8")
    assert with_tables(text) == text
