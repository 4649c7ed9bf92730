"""A held-out point never gets a training point's latent, and a right model gets no alarm."""

import ast
import re
from contextlib import nullcontext

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoDelta, AutoNormal, init_to_value
from pyro.infer.reparam import LocScaleReparam

from pyro_pac2m import evaluate, log_likelihood, predict
from zoo import N, data, standard


def in_plate(name, size):
    with pyro.plate(name, size):
        return standard("z")


#: Each gives n values that are standard normal under the prior, or a random walk of such steps.
SPELLINGS = {
    "event": lambda n: standard("z", n),
    "columns": lambda n: standard("z", n, 4).sum(-1) / 2,
    "rows last": lambda n: standard("z", 4, n).sum(-2) / 2,
    "another plate": lambda n: in_plate("rows", n),
    "a Python loop": lambda n: torch.stack([standard(f"z{i}") for i in range(n)]),
    "walk": lambda n: standard("z", n).cumsum(-1),
    "walk in a plate": lambda n: in_plate("time", n).cumsum(-1),
    "walk in a loop": lambda n: torch.stack([standard(f"z{i}") for i in range(n)]).cumsum(-1),
    "walk by a matrix": lambda n: torch.ones(n, n).tril() @ standard("z", n),
}


def far_off(model, *args):
    """A guide whose values would ruin any score that borrowed them."""
    guide = AutoDelta(model, init_loc_fn=lambda site: torch.full(site["fn"].shape(), 30.0))
    guide(*args)
    return guide


@pytest.mark.filterwarnings("ignore:More draws")
@pytest.mark.parametrize(("rows", "is_baked"), [(N, False), (N, True), (N - 2, False)])
@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.sweep
def test_a_latent_for_each_row_is_named_with_a_cure_that_works(name, rows, is_baked):
    if is_baked and name == "walk by a matrix":
        pytest.skip("with its size fixed, nothing tells it from a regression on as many weights")

    def model(y):
        size = N if is_baked else len(y)
        likelihood = dist.Normal(SPELLINGS[name](size), 1.0)
        with pyro.plate("data", size) if rows == N else nullcontext():
            pyro.sample("y", likelihood if rows == N else likelihood.to_event(1), obs=y)

    guide, y = far_off(model, data()), data(rows)
    with pytest.raises(ValueError, match="'z0?'") as message:
        evaluate(model, guide, (y,))
    names = ast.literal_eval(re.search(r"from_prior=(\[.*?'\])", str(message.value))[1])
    got = evaluate(model, guide, (y,), from_prior=names, num_samples=4000).pointwise
    variance = 1 + (torch.arange(1, rows + 1) if "walk" in name else 1)
    exact = dist.Normal(0.0, torch.as_tensor(variance).double().sqrt()).log_prob(y)
    torch.testing.assert_close(got, exact, atol=0.1, rtol=0)


@pytest.mark.parametrize("is_baked", [False, True])
def test_a_loop_of_sites_with_their_own_latents_is_named(is_baked):
    def model(y):
        for i in range(N if is_baked else len(y)):
            pyro.sample(f"y{i}", dist.Normal(standard(f"z{i}"), 1.0), obs=y[i])

    with pytest.raises(ValueError, match=r"'z0' and 5 more.*from_prior=\['z\*'\]"):
        evaluate(model, far_off(model, data()), (data(),))


def weights(x, y):
    mean = x @ standard("weight", x.shape[1])
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def by_label(group, y):
    effect = in_plate("groups", N)
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(effect[group], 1.0), obs=y)


def by_feature(y):
    pyro.sample("y", dist.Normal(standard("mean", N), 1.0).expand(y.shape).to_event(2), obs=y)


def by_feature_in_a_loop(y):
    mean, features = standard("mean", N), pyro.plate("features", N)
    for i in pyro.plate("rows", len(y)):
        with features:
            pyro.sample(f"y{i}", dist.Normal(mean, 1.0), obs=y[i])


def autoregression(y):
    mean = torch.cat([standard("start")[None], standard("rho") * y[:-1]])
    with pyro.plate("time", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def trend_by_time(time, y):
    level = in_plate("time", 20).cumsum(-1)
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(level[time], 1.0), obs=y)


@pytest.mark.parametrize(
    ("model", "args"),
    [
        (weights, lambda: (data(N, N), data())),
        (by_label, lambda: (torch.arange(N), data())),
        (by_feature, lambda: (data(1, N),)),
        (by_feature, lambda: (data(N, N),)),
        (by_feature_in_a_loop, lambda: (data(4, N),)),
        (by_feature_in_a_loop, lambda: (data(N, N),)),
        (autoregression, lambda: (data(),)),
        (trend_by_time, lambda: (torch.arange(20), data(20))),
    ],
)
def test_a_right_model_gets_no_alarm(model, args):
    matrix = log_likelihood(model, AutoNormal(model), args(), num_samples=2)
    assert matrix.shape == (2, args()[-1].numel())


@pytest.mark.parametrize(
    "mean", [lambda y: standard("z", len(y))[:, None], lambda y: standard("z", *y.shape).cumsum(-1)]
)
def test_units_with_several_values_each_are_new_too(mean):
    def model(y):
        pyro.sample("y", dist.Normal(mean(y), 1.0).expand(y.shape).to_event(2), obs=y)

    with pytest.raises(ValueError, match="'z' has one value for each training row"):
        log_likelihood(model, AutoNormal(model), (data(3, 5),), num_samples=2)


def schools(group, y):
    mu, tau = standard("mu"), pyro.sample("tau", dist.HalfNormal(1.0))
    with pyro.plate("groups", int(group.max()) + 1):
        effect = pyro.sample("effect", dist.Normal(mu, tau))
        pupil = pyro.sample("class", dist.Normal(effect, 0.5))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(pupil[group], 1.0), obs=y)


@pytest.mark.parametrize("num_groups", [2, 3])
@pytest.mark.parametrize("is_centred", [True, False])
def test_new_groups_against_the_closed_form(num_groups, is_centred):
    model = schools if is_centred else poutine.reparam(schools, {"effect": LocScaleReparam(0.0)})
    values = {"mu": torch.tensor(0.7), "tau": torch.tensor(1.5), "class": torch.full((3,), 30.0)}
    guide = AutoDelta(model, init_loc_fn=init_to_value(values=values))
    guide(torch.arange(N) % 3, data())
    test = torch.arange(N) % num_groups, data()
    got = evaluate(model, guide, test, from_prior=["effect"], num_samples=20_000).pointwise
    exact = dist.Normal(0.7, (1.5**2 + 0.5**2 + 1) ** 0.5).log_prob(data())
    torch.testing.assert_close(got, exact, atol=0.03, rtol=0)


def test_more_groups_than_were_trained_are_not_sent_to_data_plates():
    guide = far_off(schools, torch.arange(N) % 3, data())
    with pytest.raises(ValueError, match=r"3 values of 'effect'.*from_prior=") as refusal:
        evaluate(schools, guide, (torch.arange(N), data()))
    cure = eval(re.search(r"from_prior=({.*})", str(refusal.value))[1])
    drawn = predict(schools, guide, (torch.arange(N), data()), from_prior=cure)["class"]
    assert (drawn[..., :3] == 30).all() and (drawn[..., 3:].std(0) > 1).all()
    assert "data_plates" not in str(refusal.value)
    with pytest.raises(ValueError, match=r"from_prior names 'y'.*\['mu', 'tau'"):
        evaluate(schools, guide, (torch.arange(N), data()), from_prior=["y"])


@pytest.mark.parametrize("months", [6, 12, 13, 30])
def test_a_seasonal_model_is_scored_on_any_number_of_months(months):
    def model(y):
        season = standard("season", 12)
        with pyro.plate("time", len(y)) as t:
            pyro.sample("y", dist.Normal(season[t % 12], 1.0), obs=y)

    matrix = log_likelihood(model, far_off(model, data(36)), (data(months),), num_samples=1)
    torch.testing.assert_close(matrix[0], dist.Normal(30.0, 1.0).log_prob(data(months)))


@pytest.mark.parametrize("by_handler", [False, True])
def test_a_latent_that_both_mask_comes_from_the_guide(by_handler):
    def masked(mean, scale):
        with poutine.mask(mask=not by_handler):
            return pyro.sample("f", dist.Normal(mean, scale).mask(by_handler))

    def model(x, y=None):
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(masked(0 * x, 1.0), 0.3), obs=y)

    def guide(x, y=None):
        with pyro.plate("rows", len(x)):
            masked(x, 0.4)

    x, y = data(), data() + 0.5
    got = evaluate(model, guide, (x, y), num_samples=4000).pointwise
    torch.testing.assert_close(got, dist.Normal(x, 0.5).log_prob(y), atol=0.06, rtol=0)
    means = predict(model, guide, [(x[:3],), (x[3:],)], num_samples=4000)["y"].mean(0)
    torch.testing.assert_close(means, x, atol=0.04, rtol=0)
