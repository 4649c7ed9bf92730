"""Every benchmark imports, and the manual's tables match the results."""

import importlib
import pkgutil

import pytest

import benchmarks
from benchmarks.common import records
from benchmarks.tables.__main__ import PAGES, with_tables

MODULES = [found.name for found in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
pytestmark = [pytest.mark.usefixtures("float32"), pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("name", MODULES)
def test_a_module_imports_without_running(name):
    if "numpyro" in name:
        pytest.importorskip("numpyro")
    assert importlib.import_module(name).__doc__


def test_a_long_benchmark_resumes_where_it_stopped(monkeypatch, tmp_path):
    monkeypatch.setattr(records, "FOLDER", tmp_path)
    records.resume("toy", [{"seed": 0}], lambda seed: [{"run": 1}])
    table = records.resume("toy", [{"seed": 0}, {"seed": 1}], lambda seed: [{"run": 2}])
    assert table["run"].tolist() == [1, 2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_tables_are_those_of_the_results(page):
    text = page.read_text("utf-8")
    assert with_tables(text) == text
