"""Engines search what a model can reach, so a tool must not let its model reach the engine."""

import pytest
from pyro.infer.autoguide import AutoNormal

from pyro_pac2m import diagnose, fit
from pyro_pac2m._runtime.reachable import Reachable
from pyro_pac2m.engines.escapes import Escapes
from zoo import data, location


@pytest.mark.filterwarnings("ignore:More draws")
def test_the_model_of_a_diagnosis_does_not_reach_its_own_engine(monkeypatch):
    found, prepare = [], Escapes.prepare

    def noted(self, call):
        found.append(any(one is self for one in Reachable([call.model, call.guide]).objects))
        prepare(self, call)

    guide, rows = AutoNormal(location), (data().repeat(10),)
    fit(location, guide, rows, progress=False)
    monkeypatch.setattr(Escapes, "prepare", noted)
    diagnose(location, guide, rows)
    assert found and not any(found)
