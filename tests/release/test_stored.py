"""What each release stored opens whole."""

import json
import pickle
import subprocess
import sys
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
import torch

from harness import load_store
from pyro_pac2m import AutoEnsemble, AutoMixture, Comparison, PAC2Bayes, evaluate
from release.contents import contents
from release.programs_3 import OfNetwork, no_guide
from zoo import data, location, location_guide

HERE = Path(__file__).parent
PICKLES = sorted(HERE.glob("format_*/*.pickle"))
needs_pandas_3 = pytest.mark.skipif(
    int(pd.__version__.split(".")[0]) < 3, reason="pandas 2 cannot open the frames of pandas 3"
)


def recorded(folder, name):
    return json.loads((folder / "contents.json").read_text())[name]


def assert_same(got, want, key=None):
    if isinstance(want, dict):
        assert got.keys() == want.keys()
        for key in want:
            assert_same(got[key], want[key], key)
        return
    tolerance = {"abs": 0.06, "rel": 0.04} if key == "rough" else {"rel": 1e-9}
    close = [pytest.approx(x, nan_ok=True, **tolerance) if type(x) is float else x for x in want]
    assert got == close, key


@needs_pandas_3
@pytest.mark.filterwarnings("ignore:A batch norm")
@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_pickle_holds_what_it_held_and_can_be_stored_again(path):
    item = pickle.loads(path.read_bytes())
    again = pickle.dumps(item)
    assert b"pyro_pac2m." not in again.replace(b"pyro_pac2m.bounds", b"")
    for opened in (item, pickle.loads(again)):
        assert_same(contents(opened), recorded(path.parent, path.stem))
    if hasattr(item, "plot"):
        import matplotlib.pyplot as plt

        assert "<table" in item._repr_html_()
        plt.close(item.plot())


@pytest.mark.parametrize("source", ["param_store", "state_dict"])
@pytest.mark.parametrize(
    ("number", "name"),
    [(1, "guide"), (2, "guide"), *product([3, 4], ["guide", "mixture", "network"])],
)
def test_a_new_module_takes_the_stored_parameters(number, name, source):
    folder = HERE / f"format_{number}"
    path = folder / f"{'' if name == 'guide' else f'{name}_'}{source}.pt"
    if source == "param_store":
        load_store(path)
    if name == "network":
        model = OfNetwork()
        PAC2Bayes().loss(model, no_guide, data(6, 2), data())
        module = model.net
    else:
        members = 3 if number == 1 else 5
        module = AutoMixture(location) if name == "mixture" else AutoEnsemble(location, members)
        module(data())
    if source == "state_dict":
        module.load_state_dict(torch.load(path))
    assert_same(contents(module), recorded(folder, name))


def test_an_old_pickle_opens_before_the_package_is_imported():
    program = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).elpd)"
    path = HERE / "format_1" / "evaluation.pickle"
    output = subprocess.check_output([sys.executable, "-c", program, path])
    assert float(output) == recorded(path.parent, "evaluation")[0]


class Annealed(PAC2Bayes):
    pass


def test_a_users_subclass_stays_one():
    assert type(pickle.loads(pickle.dumps(Annealed(kl_weight=0.5)))) is Annealed


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="Upgrade pyro-pac2m"):
        PAC2Bayes().__setstate__({"_format": 99})


def stored_evaluation(number):
    return pickle.loads((HERE / f"format_{number}" / "evaluation.pickle").read_bytes())


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_a_stored_evaluation_can_be_compared_with_such_checks_as_it_allows(number):
    old, better = stored_evaluation(number), stored_evaluation(number)
    with pytest.raises(ValueError, match="same scores.*clear_param_store"):
        Comparison.of({"old": old, "twin": better})
    better.pointwise = old.pointwise + 1
    result = Comparison.of({"old": old, "better": better})
    assert result.table.loc["better", "elpd_diff"] == pytest.approx(len(old.pointwise))
    assert "An earlier release stored the evaluation of old and better" in result.verdict
    better.pointwise = better.pointwise[1:]
    with pytest.raises(ValueError, match="score different points"):
        Comparison.of({"old": old, "shorter": better})


@pytest.mark.filterwarnings("ignore:More draws")
def test_the_values_of_a_stored_evaluation_are_held_against_a_new_ones():
    old = stored_evaluation(4)
    y = old.errors["y"][:, 3]
    new, other = (evaluate(location, location_guide, (v,), num_samples=20) for v in (y, y + 1))
    assert len(Comparison.of({"old": old, "new": new}).table) == 2
    with pytest.raises(ValueError, match="observe other values"):
        Comparison.of({"old": old, "other": other})
