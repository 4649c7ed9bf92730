"""The README's and the manual's code, and the examples, for a few steps each."""

import importlib
import re
from pathlib import Path

import matplotlib
import pytest

from pyro_pac2m import compare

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


def has_winner(names):
    return names["result"].best != "Trace_ELBO"


def follows_the_recipes(names):
    sizes = len(names["future"].pointwise), len(names["censored"].pointwise)
    spreads = names["forecast"].std(0)
    is_wider = names["new_schools"].std(0).min() > 1.2 * names["known_schools"].std(0).max()
    return sizes == (10, 200) and spreads[-1] > spreads[0] and is_wider


#: For each page, what its text claims of the names that its code defines.
CLAIMS = {
    "README.md": has_winner,
    "comparing.md": lambda names: has_winner(names) and names["predictions"].shape == (100, 5),
    "data-points.md": lambda names: "Points: 20" in names["out"] and "Points: 4" in names["out"],
    "getting-started.md": lambda names: names["predictions"].std(0).mean() > 1.2,
    "using-a-fit.md": lambda names: names["draws"].shape == (100, 5),
    "predicting.md": lambda names: (
        names["draws"].sum(1).std() > 3 * names["replicates"].sum(1).std()
    ),
    "diagnosing.md": lambda names: names["diagnosis"].suspects[0] == "weight[2]",
    "recipes.md": follows_the_recipes,
    "networks.md": lambda names: "accuracy 0.9" in names["out"],
    "reporting.md": lambda names: (names["effects"]["se"] < names["effects"]["spread"]).all(),
    "contributing.md": lambda names: names["loss"].terms.correction > 0,
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore:Coverage")  # which the recipe for censoring announces
def test_a_pages_code_does_what_the_page_says(page, capsys):
    names = {}
    exec(compile("\n".join(BLOCK.findall(page.read_text("utf-8"))), page.name, "exec"), names)
    assert CLAIMS[page.name](names | {"out": capsys.readouterr().out})


@pytest.mark.parametrize(
    ("name", "lr", "least_gain"),
    [
        ("quickstart", 0.1, 0.3),
        ("sunspots", 0.1, 0.03),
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
    example.main(num_steps=50, lr=lr)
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
