"""Programs of the first release give its numbers, and what it stored still opens."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from harness import load_store
from pyro_pac2m import AutoEnsemble, PAC2Bayes
from release.programs import PROGRAMS, run, seeded_loss
from zoo import data, location, location_guide

FOLDER = Path(__file__).parent / "format_1"
RECORD = json.loads((FOLDER / "record.json").read_text())
STORED = RECORD["stored"]
needs_pandas_3 = pytest.mark.skipif(
    int(pd.__version__.split(".")[0]) < 3, reason="pandas 2 cannot open the frames of pandas 3"
)


@pytest.fixture(params=["as stored", "stored again"])
def load(request):
    def load(name):
        item = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
        return item if request.param == "as stored" else pickle.loads(pickle.dumps(item))

    return load


# Corrected since: its first step used other draws than later steps did under the same seed.
CORRECTED = {"enumerated_mixture, loop"}


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in CORRECTED])
def test_a_program_gives_the_released_numbers(name):
    assert run(name) == pytest.approx(RECORD["numbers"][name], rel=1e-7, abs=1e-9)


def test_losses_keep_their_settings_and_terms(load):
    losses = load("losses")
    assert [float(term) for term in losses[0].terms] == pytest.approx(STORED["terms"])
    assert [float(term) for term in load("terms")] == STORED["terms"]
    assert [seeded_loss(loss, location_guide) for loss in losses] == pytest.approx(STORED["losses"])
    assert (losses[0].particle_chunk, losses[0].data_sites, losses[1].compile) == (2, ("y",), True)


@pytest.mark.parametrize("source", ["param store", "state_dict", "pickle"])
def test_a_guide_keeps_its_parameters(source, load):
    guide = load("guide") if source == "pickle" else AutoEnsemble(location, 3)
    if source == "param store":
        load_store(FOLDER / "param_store.pt")
    elif source == "state_dict":
        guide(data())
        guide.load_state_dict(torch.load(FOLDER / "state_dict.pt"))
    loss = PAC2Bayes(tight=False, log_max=1.0, kl_weight=0.5)
    assert seeded_loss(loss, guide) == pytest.approx(STORED["ensemble"])


def test_an_evaluation_is_whole(load):
    result = load("evaluation")
    assert (result.elpd, result.crps) == (STORED["elpd"], STORED["crps"])
    assert result.calibration["observed"].tolist() == STORED["calibration"]
    assert "coverage_90" in repr(result)


@needs_pandas_3
def test_a_fit_and_an_explanation_are_whole(load):
    trained = load("fit")
    assert len(trained.history) == 12 and trained.loss.kl_weight == 0.5
    assert repr(trained) == "Fit(PAC2Bayes, 12 steps, not converged)"
    score = trained.evaluate((data(9),), num_samples=30, seed=0)
    assert score.elpd == pytest.approx(STORED["elpd"])
    assert trained.predict((data(),), num_samples=4)["mu"].shape == (4, 1)
    assert "Engine: vmap" in repr(load("explanation"))


@needs_pandas_3
def test_a_comparison_is_whole(load):
    import matplotlib.pyplot as plt

    result = load("comparison")
    assert result.table[list(STORED["table"])].to_dict() == STORED["table"]
    assert result.winners == STORED["winners"] and "PACmBayes" in result.verdict
    assert result.pointwise.shape == (120, 3) and len(result.history) == 72
    score = result.fits["PACmBayes"].evaluate((data(9),), seed=0)
    assert score.elpd == pytest.approx(STORED["refit"])
    assert "<table" in result._repr_html_()
    plt.close(result.plot())


@needs_pandas_3
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.pickle")), ids=lambda path: path.stem)
def test_what_is_stored_today_names_no_inner_module(path):
    stored = pickle.dumps(pickle.loads(path.read_bytes()))
    assert b"pyro_pac2m" in stored and b"pyro_pac2m." not in stored


def test_an_old_pickle_opens_before_the_package_is_imported():
    program = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).elpd)"
    output = subprocess.check_output([sys.executable, "-c", program, FOLDER / "evaluation.pickle"])
    assert float(output) == STORED["elpd"]


class Annealed(PAC2Bayes):
    pass


def test_a_users_subclass_stays_one():
    assert type(pickle.loads(pickle.dumps(Annealed(kl_weight=0.5)))) is Annealed


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="Upgrade pyro-pac2m"):
        PAC2Bayes().__setstate__({"_format": 99})
