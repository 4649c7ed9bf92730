"""The examples, for a few steps each."""

import importlib
from pathlib import Path

import matplotlib
import pytest

from pyro_pac2m import compare

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(float32, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")


@pytest.mark.parametrize(
    ("name", "lr", "least_gain"),
    [
        ("quickstart", 0.1, 0.3),
        pytest.param("sunspots", None, 0.03, marks=pytest.mark.slow),
        pytest.param("line", 0.2, 3.0, marks=pytest.mark.slow),
        pytest.param("sinusoid", 0.2, 3.0, marks=pytest.mark.slow),
        pytest.param("ensembles", 0.2, 3.0, marks=pytest.mark.slow),
        pytest.param("hierarchical", 0.2, 0.03, marks=pytest.mark.slow),
        ("vae", 0.02, 0.0),
    ],
)
@pytest.mark.filterwarnings("ignore:More draws")
@pytest.mark.filterwarnings("ignore:The fit is unfinished", "ignore:The errors of")
def test_a_short_run_of_an_example_shows_its_gain(name, lr, least_gain, monkeypatch):
    toys, example, results = importlib.import_module("toys"), importlib.import_module(name), []

    def kept(*args, **options):
        results.append(compare(*args, **options | {"num_samples": 100}))
        return results[-1]

    monkeypatch.setattr(toys.sinusoid_data, "__defaults__", (600,))
    monkeypatch.setattr(toys.two_modes_data, "__defaults__", (1.0, 600))
    monkeypatch.setattr(example, "compare", kept)
    example.main(**{"num_steps": 50, "lr": lr} if lr else {})
    table = results[-1].table
    assert table["elpd_diff"].max() / len(results[-1].pointwise) > least_gain
    assert table["elpd"].notna().all()
    assert name == "vae" or Path("figures", f"{name}.png").stat().st_size > 10_000


def test_only_the_second_order_bounds_mix_misspecified_models():
    curves = importlib.import_module("bound_picture").curves
    assert set(curves(0.6, 0.4).idxmin()) == {1.0}
    table = curves(0.7, 0.45)
    assert table.idxmin()[["first order", "cross-entropy"]].tolist() == [1.0, 0.6]
    assert 0.6 <= table.idxmin()["second order, tight"] < 1
    assert (table.diff(axis=1).iloc[:, 1:] <= 1e-6).all().all()
