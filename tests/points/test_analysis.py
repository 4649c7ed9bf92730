"""The loss depends on the model and the call, and never on the calls before."""

from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI
from pyro.infer.autoguide import AutoNormal
from pyro.optim import Adam
from torch.nn.functional import conv1d, one_hot, pad

from pyro_pac2m import PAC2Bayes, PAC2Warning, PACmBayes
from zoo import N, data, location_guide, standard


def series(y, mean, *args, seen=True):
    with pyro.plate("time", len(y)):
        shock = standard("shock")
        with poutine.mask(mask=seen):
            pyro.sample("y", dist.Normal(mean(shock, *args), 0.3), obs=y)


def shock_guide(y, *args, **kwargs):
    with pyro.plate("time", len(y)):
        pyro.sample("shock", dist.Normal(pyro.param("loc", torch.tensor(0.5)), 0.4))


def role(mean, *args):
    return PACmBayes().explain(series, shock_guide, data(), mean, *args).sites["role"]["shock"]


def lagged(z):
    return pad(z, (1, 0))[..., :-1]


def written_in_place(z):
    mean = z.clone()
    mean[4] += 0 * z[1]
    return mean


MIXES = {
    "a zero coefficient": lambda z: z + 0.0 * lagged(z),
    "a dead unit": lambda z: z + (lagged(z) - 100).relu(),
    "a closed gate": lambda z: torch.where(z < 100, z, lagged(z)),
    "a comparison": lambda z: z + (lagged(z) > 100),
    "a detached value": lambda z: z + lagged(z).detach(),
    "a matrix of zeros": lambda z: z + torch.zeros(N, N) @ z,
    "a filter": lambda z: conv1d(z[None], torch.tensor([[[0.0, 1.0, 0.0]]]), padding=1)[0],
    "one pair of cells": written_in_place,
    "an index": lambda z: torch.tensor([0.0, 1.0])[(lagged(z) > 100).long()],
    "a maximum": lambda z: z + (z.argmax() > 100),
    "NumPy": lambda z: torch.from_numpy(np.cumsum(z.detach().numpy())),
}
KEEPS_APART = {
    "arithmetic": lambda z: z.exp() * data() - 1,
    "a network": lambda z: (z[:, None] @ torch.ones(1, 3)).softmax(-1) @ data(3),
    "its own index": lambda z: z[torch.arange(N)],
    "twice reversed": lambda z: z.flip(0).tanh().flip(0),
    "a table": lambda z: torch.tensor([0.0, 1.0])[(z > 0).long()],
    "one hot": lambda z: one_hot((z > 0).long(), 2).to(z) @ data(2),
    "rows stacked": lambda z: torch.stack([z, -z], -1).max(-1).values,
    "an assertion": lambda z: z if z.isfinite().all() else None,
}


@pytest.mark.parametrize("name", MIXES)
def test_a_path_between_cells_counts_whatever_the_values(name):
    assert role(MIXES[name]) == "parameter"


@pytest.mark.parametrize("name", KEEPS_APART)
def test_a_latent_that_stays_in_its_cell_is_local(name):
    assert role(KEEPS_APART[name]) == "local"


def moving_average(z, rho):
    return z + rho * lagged(z)


def if_needed(z, rho):
    return moving_average(z, rho) if rho else z


def gathered(z, index):
    return z.gather(0, index)


ROWS = torch.arange(N)
#: Pairs of calls, as (y, mean, its argument, seen). Only the second has a latent that is not local.
CALLS = {
    "one row": ((data(1), moving_average, 0.9, True), (data(), moving_average, 0.9, True)),
    "a branch": ((data(), if_needed, 0.0, True), (data(), if_needed, 0.9, True)),
    "a lag": ((data(), torch.roll, 0, True), (data(), torch.roll, 1, True)),
    "indices": ((data(), torch.take, ROWS, True), (data(), torch.take, ROWS.flip(0), True)),
    "gathered": (
        (data(), gathered, ROWS, True),
        (data(), gathered, ROWS.flip(0), True),
    ),
    "all masked": (
        (data(), moving_average, 0.9, ROWS < 0),
        (data(), moving_average, 0.9, ROWS >= 0),
    ),
}


def seeded(loss, *call):
    *args, seen = call
    pyro.set_rng_seed(1)
    return loss.loss(series, shock_guide, *args, seen=seen)


@pytest.mark.filterwarnings("ignore:All the data")
@pytest.mark.parametrize("vectorize", [None, False])
@pytest.mark.parametrize("name", CALLS)
def test_a_used_loss_gives_what_a_fresh_one_gives(name, vectorize):
    used = PACmBayes(4, vectorize_particles=vectorize)
    for call in 2 * CALLS[name]:
        assert seeded(used, *call) == seeded(PACmBayes(4, vectorize_particles=vectorize), *call)


#: Each keeps the cells apart at some sizes, and mixes them at others.
BY_SIZE = {
    "beyond a threshold": lambda z: torch.cat([z[:8], z[8:].cumsum(0)]),
    "a season": lambda z: z.roll(12),
}


@pytest.mark.parametrize("name", BY_SIZE)
def test_a_role_that_depends_on_the_size_is_that_of_a_fresh_loss(name):
    used, roles = PACmBayes(4), set()
    for size in (4, 12, 8, 16, 9, 10, 6, 14):
        found, fresh = (
            loss.explain(series, shock_guide, data(size), BY_SIZE[name]).sites["role"]["shock"]
            for loss in (used, PACmBayes(4))
        )
        assert found == fresh
        roles.add(found)
    assert roles == {"local", "parameter"}


def test_sizes_between_known_ones_and_new_class_labels_need_no_further_run():
    runs = []

    def model(y):
        runs.append(len(y))
        with pyro.plate("time", len(y)):
            logits = standard("shock")[:, None] * torch.arange(3.0)
            pyro.sample("y", dist.Categorical(logits=logits), obs=y)

    loss = PAC2Bayes(4)
    for size in (5, 5, 40):
        loss.loss(model, shock_guide, torch.randint(3, (size,)))
    runs.clear()
    sizes = [17, 5, 33, 40, 6]
    for size in sizes:
        loss.loss(model, shock_guide, torch.randint(3, (size,)))
    assert runs == sizes


def test_a_reader_that_appears_later_changes_the_role():
    box, loss = SimpleNamespace(has_summary=False), PACmBayes()

    def model(y):
        with pyro.plate("time", N):
            shock = standard("shock")
            pyro.sample("y", dist.Normal(shock, 1.0), obs=y)
        if box.has_summary:
            pyro.sample("total", dist.Normal(shock.sum(), 1.0), obs=y.sum())

    roles = []
    for box.has_summary in (False, True, False):
        roles.append(loss.explain(model, shock_guide, data()).sites["role"]["shock"])
    assert roles == ["local", "parameter", "local"]


def test_an_interrupted_first_step_leaves_no_half_analysis():
    for runs_before in range(8):
        box, loss = SimpleNamespace(left=runs_before), PACmBayes(4)

        def mean(z, rho, box=box):
            box.left -= 1
            if box.left == -1:
                raise KeyboardInterrupt
            return moving_average(z, rho)

        try:
            seeded(loss, data(), mean, 0.9, True)
        except KeyboardInterrupt:
            assert seeded(loss, data(), mean, 0.9, True) == seeded(
                PACmBayes(4), data(), mean, 0.9, True
            )
        else:
            assert runs_before > 4


@pytest.mark.parametrize("vectorize", [None, False])
@pytest.mark.parametrize("kind", ["enumerated", "NumPy"])
def test_one_seed_gives_one_loss_on_the_first_call_too(kind, vectorize):
    def model(y):
        mu = standard("mu") + (np.random.rand() if kind == "NumPy" else 0)
        with pyro.plate("data", N):
            if kind == "enumerated":
                mu = mu + pyro.sample("z", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    loss, values = PAC2Bayes(4, vectorize_particles=vectorize), []
    for _ in range(2):
        pyro.set_rng_seed(1)
        values.append(loss.loss(model, location_guide, data()))
    assert values[0] == values[1]


@pytest.mark.parametrize("has_plates", [False, True])
def test_a_guide_that_overrides_the_given_rows_is_told_the_cure(has_plates, recwarn):
    def plate(index, y):
        return pyro.plate("rows", 60, subsample=index)

    def model(index, y):
        with plate(index, y):
            pyro.sample("y", dist.Normal(standard("z"), 0.3), obs=y)

    guide = AutoNormal(model, create_plates=plate if has_plates else None)
    SVI(model, guide, Adam({}), PAC2Bayes()).step(ROWS, data())
    told = [w for w in recwarn if w.category is PAC2Warning and "create_plates" in str(w.message)]
    assert bool(told) != has_plates


@pytest.mark.parametrize(
    ("decode", "expected"),
    [
        (lambda z: z.cumsum(0), "parameter"),
        (
            lambda z: torch.nn.functional.batch_norm(z[:, None], None, None, training=True)[:, 0],
            "local",
        ),
    ],
)
def test_an_encoders_code_stays_local_under_batch_norm_but_not_in_a_walk(decode, expected):
    def encoder(y, mean):
        with pyro.plate("time", N):
            pyro.sample("shock", dist.Normal(y, 0.4))

    assert PACmBayes().explain(series, encoder, data(), decode).sites["role"]["shock"] == expected
