"""A model that reads a frame itself is checked as one that gets tensors."""

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_pac2m import PAC2Warning, diagnose, evaluate, log_likelihood, predict
from zoo import data, location_guide, standard

READERS = {
    "tensor": lambda column: torch.tensor(column.to_numpy()),
    "from_numpy": lambda column: torch.from_numpy(column.to_numpy().copy()).float().double(),
    "list": lambda column: torch.tensor(column.tolist()),
}
pytestmark = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


def frame(rows=6):
    return pd.DataFrame(data(rows, 2).abs().numpy(), columns=["x", "y"])


def observe(mean, y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def test_censored_rows_outside_a_plate_are_noticed(read):
    def model(table):
        mu = standard("mu")
        observe(mu, read(table.y[table.x < 1]))
        pyro.factor("censored", -mu.exp() * read(table.y[table.x >= 1]).sum())

    with pytest.warns(PAC2Warning, match="'censored' reads the data"):
        log_likelihood(model, location_guide, (frame(),), convert=False, num_samples=2)


def test_borrowed_latents_are_refused(read):
    def model(table):
        observe(standard("z", len(table)), read(table.y))

    with pytest.raises(ValueError, match="'z' has one value for each training row"):
        evaluate(model, pyro.infer.autoguide.AutoNormal(model), (frame(),), convert=False)


def test_a_guide_may_read_the_features_but_not_the_scored_values(read):
    def model(table):
        observe(standard("mu"), read(table.y))

    def guide(column):
        return lambda table: pyro.sample("mu", dist.Normal(read(table[column]).mean(), 0.1))

    assert len(evaluate(model, guide("x"), (frame(),), convert=False).pointwise) == 6
    with pytest.raises(ValueError, match="computes 'mu' from the values observed at 'y'"):
        evaluate(model, guide("y"), (frame(),), convert=False)


def test_batches_are_joined_and_rows_are_named(read):
    def model(table):
        observe(standard("mu"), read(table.y))

    table = frame(30)
    table.loc[23, "y"] = 50.0
    batches = [(table[:20],), (table[20:],)]
    kept = predict(model, location_guide, batches, convert=False, observed="keep", num_samples=2)
    assert kept["y"][1].tolist() == pytest.approx(table.y.tolist())
    worst = diagnose(model, location_guide, batches, convert=False, num_samples=20).worst_points
    assert (worst.index.name, worst.index[0]) == ("row", 23)
