"""Programs of the second release give its numbers, and what it stored still opens."""

import json
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch

from harness import load_store
from pyro_pac2m import AutoEnsemble, PACmBayes
from release.programs_2 import OBJECTS, PROGRAMS, run, seeded_loss
from release.test_promises import needs_pandas_3
from zoo import data, location

FOLDER = Path(__file__).parent / "format_2"
RECORD = json.loads((FOLDER / "record.json").read_text())
same = partial(pytest.approx, rel=1e-6, abs=1e-9, nan_ok=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_the_released_numbers(name):
    assert run(PROGRAMS[name]) == same(RECORD["numbers"][name])


@needs_pandas_3
@pytest.mark.parametrize("is_stored_again", [False, True])
@pytest.mark.parametrize("name", OBJECTS)
def test_a_stored_object_shows_what_it_showed(name, is_stored_again):
    item = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    item = pickle.loads(pickle.dumps(item)) if is_stored_again else item
    assert run(partial(OBJECTS[name][1], item)) == same(RECORD["stored"][name])
    assert repr(item)


@pytest.mark.parametrize("source", ["param store", "state_dict"])
def test_a_guide_takes_its_stored_parameters(source):
    guide = AutoEnsemble(location)
    if source == "param store":
        load_store(FOLDER / "param_store.pt")
    else:
        guide(data())
        guide.load_state_dict(torch.load(FOLDER / "state_dict.pt"))
    assert [seeded_loss(PACmBayes(), guide)] == same(RECORD["stored"]["guide"])
