"""Each section's code, against the real package where that is installed."""

import pyro
import pytest

import pyro_pac2m
from pyro_pac2m import PAC2Bayes, fit

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PAGE = "docs/libraries.md"


@pytest.mark.parametrize(("package", "block"), [("tyxe", 0), ("gpytorch", 1), ("chirho", 2)])
def test_the_swap_gains(package, block, run_page, monkeypatch):
    pytest.importorskip(package)
    scores = []
    for weight in (1, 0):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        loss = {"loss": PAC2Bayes(variance_weight=weight, retain_graph=True)}
        monkeypatch.setattr(pyro_pac2m, "fit", lambda *a, loss_=loss, **k: fit(*a, **k | loss_))
        scores.append(run_page(PAGE, block)["score"])
    assert scores[0] > scores[1] + 0.02


@pytest.mark.parametrize(("package", "block"), [("scvi", 3), ("py_irt", 4), ("pyro", 5)])
def test_the_librarys_own_loop_trains_under_our_loss(package, block, run_page, monkeypatch):
    pytest.importorskip(package)
    made = []
    monkeypatch.setattr(
        pyro_pac2m, "PAC2Bayes", lambda **options: made.append(PAC2Bayes(**options)) or made[-1]
    )
    run_page(PAGE, block)
    assert made[0].terms.correction > 0
