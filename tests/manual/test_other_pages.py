"""What the manual says of its own code."""

from pathlib import Path

import pytest


def test_readme(run_page):
    names = run_page("README.md")
    assert names["result"].best != "Trace_ELBO"


def test_comparing(run_page):
    names = run_page("docs/comparing.md")
    assert names["result"].best != "Trace_ELBO"
    assert names["predictions"].shape == (100, 5)


def test_data_points(run_page):
    names = run_page("docs/data-points.md")
    assert "Points: 20" in names["out"] and "Points: 4" in names["out"]


def test_getting_started(run_page):
    names = run_page("docs/getting-started.md")
    assert names["predictions"].std(0).mean() > 1.2


def test_diagnosing(run_page):
    names = run_page("docs/diagnosing.md")
    assert names["diagnosis"].suspects[0] == "weight[2]"


def test_contributing(run_page):
    names = run_page("docs/contributing.md")
    assert names["loss"].terms.correction > 0


@pytest.mark.filterwarnings("ignore:Coverage")  # which the recipe for censoring announces
def test_recipes(run_page):
    names = run_page("docs/recipes.md")
    assert (len(names["future"].pointwise), len(names["censored"].pointwise)) == (10, 200)
    assert names["forecast"].std(0)[-1] > names["forecast"].std(0)[0]
    assert names["new_schools"].std(0).min() > 1.2 * names["known_schools"].std(0).max()


def test_every_page_with_code_is_run():
    here = Path(__file__).parent
    tests = "".join(path.read_text("utf-8") for path in here.glob("test_*.py"))
    for page in here.parents[1].glob("docs/*.md"):
        assert "```python" not in page.read_text("utf-8") or f'"docs/{page.name}"' in tests
