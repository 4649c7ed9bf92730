"""The README's and the manual's code, and the examples, for a few steps each."""

import importlib
import re
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text("utf-8"))
]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(float32, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_prints(page, capsys):
    exec(compile("\n".join(BLOCK.findall(page.read_text("utf-8"))), page.name, "exec"), {})
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    "name", ["quickstart", "line", "sinusoid", "ensembles", "hierarchical", "vae"]
)
@pytest.mark.filterwarnings("ignore:More draws")
def test_an_example_runs(name, capsys, monkeypatch):
    toys = importlib.import_module("toys")
    monkeypatch.setattr(toys.sinusoid_data, "__defaults__", (600,))
    monkeypatch.setattr(toys.two_modes_data, "__defaults__", (1.0, 600))
    importlib.import_module(name).main(num_steps=2)
    assert re.search(r"PAC.*-\d+\.\d", capsys.readouterr().out)
    assert name == "vae" or Path("figures", f"{name}.png").stat().st_size > 10_000


def test_only_the_second_order_bounds_mix_misspecified_models():
    curves = importlib.import_module("bound_picture").curves
    assert set(curves(0.6, 0.4).idxmin()) == {1.0}
    table = curves(0.7, 0.45)
    assert table.idxmin()[["first order", "cross-entropy"]].tolist() == [1.0, 0.6]
    assert 0.6 <= table.idxmin()["second order, tight"] < 1
    assert (table.diff(axis=1).iloc[:, 1:] <= 1e-6).all().all()
