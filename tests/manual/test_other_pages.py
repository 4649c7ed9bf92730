"""What the manual says of its own code."""

import math
from pathlib import Path

import pytest
import statsmodels.api as sm
import torch


def test_readme(run_page):
    names = run_page("README.md")
    assert names["result"].best != "Trace_ELBO"


def test_comparing(run_page):
    names = run_page("docs/comparing.md")
    assert names["result"].best != "Trace_ELBO"
    assert names["predictions"].shape == (100, 5)
    assert names["diagnosis"].suspects[0] == "weight[dose]"


def test_data_points(run_page):
    names = run_page("docs/data-points.md")
    assert "Points: 20" in names["out"] and "Points: 4" in names["out"]


def test_getting_started(run_page):
    names = run_page("docs/getting-started.md")
    assert names["predictions"].std(0).mean() > 1.2
    assert names["Comparison"].of(names["scores"]).winners == ["PAC2Bayes"]


def test_contributing(run_page):
    names = run_page("docs/contributing.md")
    value = names["tempered"](torch.tensor([[0.0], [-2.0]]))
    assert value.item() == pytest.approx(2 * math.log((1 + math.exp(-1)) / 2))


@pytest.mark.filterwarnings("ignore:Coverage")  # which the recipe for censoring announces
def test_recipes(run_page):
    names = run_page("docs/recipes.md")
    assert (len(names["future"].pointwise), len(names["censored"].pointwise)) == (10, 200)
    forecast, deviations = names["forecast"]["sd"], names["marks"]["sd"]
    assert forecast.iloc[-1] > forecast.iloc[0]
    assert deviations[2:].min() > 1.2 * deviations[:2].max()
    glm = sm.GLM(names["people"]["visits"], names["x"], sm.families.Poisson()).fit()
    assert names["effects"].index.tolist() == [f"weight[{name}]" for name in names["x"].columns]
    assert names["effects"]["estimate"].tolist() == pytest.approx(glm.params.tolist(), abs=0.02)


def test_every_page_with_code_is_run():
    here = Path(__file__).parent
    tests = "".join(path.read_text("utf-8") for path in here.glob("test_*.py"))
    for page in here.parents[1].glob("docs/*.md"):
        assert "```python" not in page.read_text("utf-8") or f'"docs/{page.name}"' in tests
