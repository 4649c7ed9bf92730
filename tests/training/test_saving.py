"""A pickled fit predicts alike in another process."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pyro
import pytest
import torch
from pyro.infer.autoguide import AutoNormal

from pyro_pac2m import fit
from zoo import data, location, location_guide

SCRIPT = """
import pickle, sys, torch
torch.set_default_dtype(torch.float64)
fits, test = pickle.load(sys.stdin.buffer)
print(*(fit.evaluate(test, num_samples=50, seed=0).mlpd for fit in fits))
"""


@pytest.mark.filterwarnings("ignore:More draws")
def test_a_fit_takes_its_parameters_to_another_process():
    test, fits, scores = (data() + 3,), [], []
    for guide in (AutoNormal(location), location_guide):
        pyro.clear_param_store()
        fits.append(fit(location, guide, test, num_steps=20, lr=0.2))
        scores.append(fits[-1].evaluate(test, num_samples=50, seed=0).mlpd)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    printed = subprocess.check_output(
        [sys.executable, "-c", SCRIPT], input=pickle.dumps((fits, test)), env=environment
    )
    assert list(map(float, printed.split())) == pytest.approx(scores)


def with_offset(y):
    offset = pyro.param("offset", torch.zeros(()))
    pyro.poutine.trace(location)(y - offset)
    return offset


def test_a_loaded_model_keeps_its_own_parameters():
    result = fit(with_offset, AutoNormal(with_offset), (data() + 3,), num_steps=3, lr=0.2)
    offset, saved = pyro.param("offset").item(), pickle.dumps(result)
    pyro.clear_param_store()
    assert pickle.loads(saved).model(data()).item() == offset != 0
