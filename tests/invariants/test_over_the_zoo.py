"""For every idiom, neither the engine nor a name changes the draws or the scores."""

import math
import re
import warnings

import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive

from pyro_pac2m import log_likelihood, predict, to_arviz
from pyro_pac2m.engines import choice
from zoo import ZOO

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DRAWS = 100
#: Predictive draws a new minibatch each time, or cannot stack sites that come and go.
NOT_FOR_PREDICTIVE = {
    *("minibatch", "subsampled_sequential_plate", "subsampled_groups", "groups_as_points"),
    *("subsampled_bernoulli", "enumerated_hidden_markov", "create_plates"),
    *("sites_that_come_and_go", "random_number_of_latents", "derivative_in_the_model"),
}


def some_names(offset, names=ZOO):
    """Models by routes are a cross product: ``make test`` gives each route its own sixth."""
    return [
        pytest.param(name, marks=[pytest.mark.slow] * (number % 6 != offset))
        for number, name in enumerate(names)
    ]


def started(name):
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    case = ZOO[name]()
    poutine.trace(case.guide)(*case.args)
    return case


def assert_alike(first, second, name):
    """A two-sample Kolmogorov-Smirnov test of each element, at a level of one in a million."""
    first, second = (
        t.detach().double().reshape(len(t), -1).round(decimals=7) for t in (first, second)
    )
    assert first.shape[1] == second.shape[1], name
    grid = torch.cat([first, second])[:, None]
    gap = ((first <= grid).double().mean(1) - (second <= grid).double().mean(1)).abs()
    assert not gap.numel() or gap.max() < math.sqrt(math.log(2e6) / DRAWS), name


@pytest.mark.parametrize("name", some_names(0))
def test_the_loop_and_the_fastest_engine_draw_as_predictive_does(name, monkeypatch):
    case = started(name)
    call, options = (case.model, case.guide, case.args), {"num_samples": DRAWS, "past": case.args}
    fast = predict(*call, **options)
    tree = to_arviz(*call, **options)
    monkeypatch.setattr(choice, "_candidates", lambda *_: [])
    looped = predict(*call, **options)
    assert fast.keys() == looped.keys()
    for site, draws in fast.items():
        assert_alike(draws, looped[site], site)
        if "posterior" in tree and site in tree["posterior"]:
            assert_alike(draws, torch.tensor(tree["posterior"][site].values[0]), site)
    if name not in NOT_FOR_PREDICTIVE:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            truth = Predictive(case.model, guide=case.guide, num_samples=DRAWS)(*case.args)
        kept = predict(*call, observed="keep", **options)
        for site in truth.keys() & kept.keys():
            assert_alike(kept[site], truth[site], site)


class Renamed(poutine.messenger.Messenger):
    """Numbers all sites alike, so that no name says anything."""

    def __init__(self, names):
        super().__init__()
        self.names = names

    def _pyro_sample(self, msg):
        if not poutine.util.site_is_subsample(msg):
            msg["name"] = self.names.setdefault(msg["name"], "x" + "_1" * len(self.names))


def outcome(model, guide, case):
    try:
        return log_likelihood(model, guide, case.args, num_samples=5, seed=0, **case.options)
    except ValueError as error:
        return type(error)


# Pyro itself cannot rename the sites under a messenger guide, or those of an enumerated chain.
RENAMABLE = [name for name in ZOO if not re.search("Messe|hidden", name)]


@pytest.mark.parametrize("name", some_names(3, RENAMABLE))
def test_other_names_give_the_same_scores_or_the_same_refusal(name):
    case, names = started(name), {}
    plain = outcome(case.model, case.guide, case)
    renamed = outcome(Renamed(names)(case.model), Renamed(names)(case.guide), case)
    assert renamed is plain or torch.allclose(renamed, plain)
