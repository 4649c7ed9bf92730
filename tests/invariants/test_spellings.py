"""No entry point's answer depends on how the same question is spelled.

Each answer is checked against brute force with Pyro's own traces, or for ``diagnose`` against the
plainest spelling. ``make test`` runs a sample that has every pair of levels of any two factors. The
slow tests add each model and entry point with each other level alone.
"""

import math
import pickle
import subprocess
import sys
from functools import cache
from itertools import combinations, product
from random import Random

import pandas as pd
import pyro
import pytest
import torch
from pyro import poutine
from torch.utils.data import DataLoader

import pyro_pac2m as pac
from invariants.tables import KINDS, ROWS, Table

pytestmark = pytest.mark.filterwarnings("ignore:More draws", "ignore:.*is a local latent")

DRAWS = 120
GROUPS_OF_DRAWS = "log_likelihood", "posterior_predictive"
#: The first level of each is the plain one.
FACTORS = {
    "kind": KINDS,
    "entry": ["log_likelihood", "evaluate", "predict", "to_arviz", "diagnose", "compare"],
    "engine": ["fastest", "loop"],
    "batching": ["whole", "list", "shuffled"],
    "container": ["tensors", "arrays", "frames", "mapping"],
    "names": ["plain", "odd"],
    "route": ["function", "fit", "comparison", "pickle"],
    "unit": [1.0, 1000.0],
}
# The guide stays where it starts, so that every spelling has the same one.
STILL = {"num_steps": 1, "lr": 1e-12, "progress": False}


def pairs_in(case):
    return set(combinations(enumerate(case), 2))


def covering_sample():
    """Greedy, and the same on every run."""
    random, levels = Random(0), list(FACTORS.values())
    missing = set().union(*map(pairs_in, product(*levels)))
    sample = []
    for kind, entry in product(*levels[:2]):
        tried = [(kind, entry, *map(random.choice, levels[2:])) for _ in range(60)]
        # Of equals, the one with the fewest runs on the loop.
        sample.append(max(tried, key=lambda c: (len(pairs_in(c) & missing), "loop" not in c)))
        missing -= pairs_in(sample[-1])
    for case in product(*levels):
        if missing and pairs_in(case) & missing:
            sample.append(case)
            missing -= pairs_in(case)
    return sample


def single_departures():
    plain = [levels[0] for levels in FACTORS.values()]
    for kind, entry in product(KINDS, FACTORS["entry"]):
        for at, levels in list(enumerate(FACTORS.values()))[2:]:
            for level in levels[1:]:
                yield kind, entry, *plain[2:at], level, *plain[at + 1 :]


def held(x, y, container):
    if container == "arrays":
        return x.numpy(), y.numpy()
    if container == "frames":
        return pd.DataFrame(x.numpy(), columns=["feature", "group"]), pd.Series(y.numpy())
    return {"y": y, "x": x} if container == "mapping" else (x, y)


def spelled(rows, batching, container):
    def part(positions):
        return held(*(column[positions] for column in rows), container)

    if batching == "shuffled":
        return DataLoader(range(ROWS), 14, shuffle=True, collate_fn=part)
    return [part(slice(14)), part(slice(14, None))] if batching == "list" else part(slice(None))


@cache
def brute_force(kind):
    """By Pyro's own handlers: each counted row's score, and the draws of ``y``."""
    model = Table("line" if kind == "minibatch" else kind)
    (x, y), guide, log_liks, draws = model.rows(1), model.guide(), [], []
    hidden = ["z"] if kind == "local" else []
    with pyro.get_param_store().scope(), torch.no_grad():
        guide(x, y)
        for _ in range(1200):
            latents = {name: value for name, value in guide(x, y).items() if name not in hidden}
            fn = poutine.trace(poutine.condition(model, latents)).get_trace(x).nodes["y"]["fn"]
            log_liks.append(fn.log_prob(y))
            draws.append(fn.sample())
    is_counted = x[:, 1] < (2 if kind == "masked" else 9)
    return torch.stack(log_liks)[:, is_counted], torch.stack(draws), is_counted


def assert_scores(got, kind):
    likelihood = brute_force(kind)[0].exp()
    error = likelihood.std(0) / likelihood.mean(0) * math.sqrt(1 / DRAWS + 1 / len(likelihood))
    assert got.shape == error.shape
    assert ((got - likelihood.mean(0).log()).abs() < 5 * error + 0.02).all()


def assert_draws(got, kind, rows=slice(None)):
    truth = brute_force(kind)[1][:, rows]
    assert got.shape == (DRAWS, truth.shape[1]) and len(got.unique(dim=0)) == DRAWS
    assert ((got.mean(0) - truth.mean(0)).abs() < 5 * truth.std(0) / math.sqrt(DRAWS)).all()
    assert got.std(0).mean() == pytest.approx(float(truth.std(0).mean()), rel=0.12)


def assert_rows_share_their_parameters(mean, w, x):
    torch.testing.assert_close(mean, 0.5 + w[:, :1] + w[:, 1:] * x[:, 0])


def trained(model, route, container):
    """The fit, and a function that calls an entry point by this route."""
    train, loss = held(*model.rows(0), container), pac.PAC2Bayes(2, variance_weight=0)
    if route == "comparison":
        options = {"losses": {"only": loss}, "num_samples": 2}
        result = pac.compare(model.make, train, model.rows(1), **options, **STILL).fits["only"]
    else:
        result = pac.fit(*model.make(), train, loss=loss, **STILL)
    if route == "pickle":
        result = pickle.loads(pickle.dumps(result))
        pyro.clear_param_store()

    def call(entry, data, **options):
        options = {"num_samples": DRAWS, "seed": 0} | options
        if route == "function" or not hasattr(result, entry):
            return getattr(pac, entry)(result.model, result.guide, data, **options)
        return getattr(result, entry)(data, **options)

    return result, call


@cache
def plain_diagnosis(kind):
    with pyro.get_param_store().scope():
        return trained(Table(kind), "function", "tensors")[1]("diagnose", Table(kind).rows(0))


def log_mean_exp(matrix):
    return matrix.logsumexp(0) - math.log(len(matrix))


CASES = covering_sample()
SLOW = [pytest.param(*case, marks=pytest.mark.slow) for case in single_departures()]


@pytest.mark.parametrize(list(FACTORS), CASES + SLOW)
def test_the_answer_is_the_same(kind, entry, engine, batching, container, names, route, unit):
    model = Table(kind, names == "odd", unit, engine == "loop")
    rows = model.rows(1)
    data, is_counted = spelled(rows, batching, container), brute_force(kind)[2]
    if entry == "compare":
        options = {"losses": {"only": pac.PACmBayes(2)}, "num_samples": DRAWS}
        found = pac.compare(model.make, held(*model.rows(0), container), data, **options, **STILL)
        found = pickle.loads(pickle.dumps(found)) if route == "pickle" else found
        assert_scores(torch.tensor(found.pointwise["only"].tolist()) + model.log_scale, kind)
        return
    _, call = trained(model, route, container)
    if entry == "log_likelihood":
        assert_scores(log_mean_exp(call(entry, data)) + model.log_scale, kind)
    elif entry == "evaluate":
        found = call(entry, data)
        assert_scores(found.pointwise + model.log_scale, kind)
        if kind != "enumerated":  # which is summed out, and not drawn
            errors = (brute_force(kind)[1].mean(0) - Table(kind).rows(1)[1])[is_counted]
            assert found.rmse / model.scale == pytest.approx(
                float(errors.square().mean()) ** 0.5, 0.05
            )
    elif entry == "predict":
        found = call(entry, data, observed="draw")
        assert_draws(found[model.name("y")] / model.scale, kind)
        mean, w = (found[model.name(name)].reshape(DRAWS, -1) for name in ("mean", "w"))
        assert_rows_share_their_parameters(mean, w, rows[0])
    elif entry == "to_arviz":
        tree = call(entry, data)

        def read(group, name):
            return torch.tensor(tree[group][model.name(name).replace("/", ".")].values[0])

        log_lik, draws = (read(g, "y")[:, is_counted] for g in GROUPS_OF_DRAWS)
        assert_scores(log_mean_exp(log_lik) + model.log_scale, kind)
        assert_draws(draws / model.scale, kind, is_counted)
        mean, w = read("posterior", "mean"), read("posterior", "w")
        assert_rows_share_their_parameters(mean, w, rows[0])
    else:
        found = call(entry, spelled(model.rows(0), batching, container))
        plain = plain_diagnosis(kind)
        gains = [sorted(each.table["gain"]) for each in (found, plain)]
        assert gains[0] == pytest.approx(gains[1], rel=0.05, abs=0.1)
        assert found.worst_points.index.name == "row"
        assert found.worst_points.index[0] in plain.worst_points.index[:6]


@pytest.mark.slow
def test_pickled_fits_answer_alike_in_a_new_process():
    fits, answers = [], []
    for kind in KINDS:
        pyro.clear_param_store()
        model = Table(kind)
        result, call = trained(model, "fit", "frames")
        fits.append((result, model.rows(0)))
        answers.append(call("predict", model.rows(0), observed="draw")["y"].sum().item())
    program = f"""
import pickle, sys, torch
sys.path[:0] = {sys.path}
torch.set_default_dtype(torch.float64)
for fit, rows in pickle.load(sys.stdin.buffer):
    print(fit.predict(rows, num_samples={DRAWS}, seed=0, observed="draw")["y"].sum().item())
"""
    output = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(fits))
    assert list(map(float, output.split())) == pytest.approx(answers)
