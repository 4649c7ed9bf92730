"""A plate takes the rows that it is given, whatever its subsample_size."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from pyro_pac2m._runtime.plate_rows import set_plate_rows

ROWS = torch.tensor([1, 4, 7, 8])


class GivesRows(Messenger):
    def _pyro_sample(self, msg):
        if site_is_subsample(msg):
            set_plate_rows(msg, ROWS)


@pytest.mark.parametrize("subsample_size", [None, 0, 2, 10])
def test_the_plate_has_the_rows_and_scales_up_from_them(subsample_size):
    with poutine.trace() as tracer, GivesRows():
        plate = pyro.plate("data", 10, subsample_size=subsample_size)
        with plate as rows:
            draws = pyro.sample("z", dist.Normal(0.0, 1.0))
    assert torch.equal(rows, ROWS)
    assert draws.shape == (4,)
    assert tracer.trace.nodes["z"]["scale"] == 10 / 4
    assert type(plate) is pyro.plate


def test_a_message_from_outside_a_constructor_is_refused_by_name():
    with pytest.raises(RuntimeError, match="plate 'data' cannot be set"):
        set_plate_rows({"name": "data"}, ROWS)
