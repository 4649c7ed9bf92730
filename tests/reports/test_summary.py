import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import RenyiELBO, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoMultivariateNormal, AutoNormal
from scipy.optimize import root

from pyro_pac2m import AutoEnsemble, PAC2Bayes, PAC2Warning, PACmBayes, PointwiseLoss, fit
from pyro_pac2m.tools.reports.summary import summary
from regressions import counts, least_squares, line, regression, solved_guide

ELBO = Trace_ELBO()


def test_a_wrong_model_gets_the_sandwich_and_the_guide_its_own_spread():
    x, y = line()
    table = summary(regression, solved_guide(x, y), (x, y), loss=ELBO, prob=0.95)
    weight, covariance = least_squares(x, y)
    assert list(table.index) == ["weight[0]", "weight[1]"]
    np.testing.assert_allclose(table["estimate"], weight, atol=1e-4)
    np.testing.assert_allclose(table["se"], covariance.diag().sqrt(), rtol=0.01)
    np.testing.assert_allclose(table["spread"], x.square().sum(0).rsqrt(), rtol=0.05)
    np.testing.assert_allclose(table["upper"] - table["lower"], 3.92 * table["se"], rtol=1e-4)


def test_groups_give_cluster_errors():
    x, y = line()
    groups = torch.arange(len(y)) % 20
    y = y + 2 * torch.randn(20)[groups]
    labels = pd.Series([f"school {group}" for group in groups.tolist()])
    table = summary(regression, solved_guide(x, y), (x, y), loss=ELBO, groups=labels)
    np.testing.assert_allclose(table["se"], least_squares(x, y, groups)[1].diag().sqrt(), rtol=0.01)


def test_group_effects_count_through_the_kl_term():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 100.0))
        with pyro.plate("groups", 10):
            effect = pyro.sample("effect", dist.Normal(0.0, 2.0))
            with pyro.plate("rows", 20):
                pyro.sample("y", dist.Normal(mean + effect, 1.0), obs=y)

    def guide(y):
        pyro.sample("mean", dist.Normal(pyro.param("loc", y.mean()), 200**-0.5))
        with pyro.plate("groups", 10):
            shrunk = (y.mean(0) - y.mean()) * 20 / 20.25
            pyro.sample("effect", dist.Normal(pyro.param("locs", shrunk), 20.25**-0.5))

    y = 2 * torch.randn(10) + torch.randn(20, 10)
    table = summary(model, guide, (y,), loss=ELBO, sites=["mean"])
    assert table.loc["mean", "se"] == pytest.approx(((4 + 1 / 20) / 10) ** 0.5, rel=0.01)
    assert table.loc["mean", "spread"] < 0.08


def held_without_grad(log_lik):
    with torch.no_grad():
        weight = (0.05 * log_lik.mean(0)).exp()
    return weight * log_lik.mean(0)


@pytest.mark.parametrize(
    "loss",
    [
        PAC2Bayes(kl_weight=0),
        PACmBayes(kl_weight=0, elbo_weight=0.1, robustness=0.1),
        PACmBayes(kl_weight=0, mean_weight=0.4),
        pytest.param(PointwiseLoss(kl_weight=0, bound=held_without_grad), marks=pytest.mark.slow),
    ],
    ids=["PAC2Bayes", "robustness", "mean_weight", "no_grad"],
)
def test_errors_match_refits_with_other_weights_where_terms_are_held(loss):
    y = torch.tensor([0.0, 1.0, 1.0, 2.0, 3.0, 7.0, 9.0, 12.0])

    def model(weights):
        a = pyro.sample("a", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(y)), poutine.scale(scale=weights):
            pyro.sample("y", dist.Poisson(a.exp()), obs=y)

    guide, ones = AutoEnsemble(model, 2), torch.ones(len(y))
    guide(ones)
    (members,) = guide.parameters()

    def refit(weights, start):
        def gradient(values):
            members.data.copy_(torch.as_tensor(values))
            value = loss.differentiable_loss(model, guide, weights)
            return torch.autograd.grad(value, members)[0].numpy()

        found = root(gradient, start)
        assert np.abs(gradient(found.x)).max() < 1e-6
        return found.x

    centre = refit(ones, [1.3, 1.5] if type(loss) is PointwiseLoss else [0.3, 2.2])
    moves = [(refit(ones + 1e-3 * row, centre) - centre).mean() / 1e-3 for row in torch.eye(8)]
    members.data.copy_(torch.as_tensor(centre))
    table = summary(model, guide, (ones,), loss=loss)
    assert table.loc["a", "se"] == pytest.approx(np.linalg.norm(moves) * (8 / 7) ** 0.5, rel=0.01)


def test_deterministic_sites_give_contrasts_and_labels_name_elements():
    def model(x, y):
        weight = regression(x, y)
        pyro.deterministic("gap", weight[0] - weight[1])
        pyro.deterministic("rises", (weight[1] > least_squares(x, y)[0][1]).double())

    x, y = line()
    options = {"sites": ["gap", "weight", "rises"], "labels": {"weight": ["one", "age"]}}
    table = summary(model, solved_guide(x, y), (x, y), loss=ELBO, **options)
    contrast = torch.tensor([1.0, -1.0])
    assert list(table.index) == ["gap", "weight[one]", "weight[age]", "rises"]
    expected = (contrast @ least_squares(x, y)[1] @ contrast).sqrt().item()
    assert table.loc["gap", "se"] == pytest.approx(expected, rel=0.01)
    assert np.isnan(table.loc["rises", "se"])


def test_the_table_ignores_batches_containers_and_the_random_state():
    x, y = counts()
    loss, guide = PACmBayes(elbo_weight=0.1), AutoNormal(regression)
    fit(regression, guide, (x, y, True), loss=loss, num_steps=200, lr=0.1, final_lr=0.002, seed=0)
    state, before = torch.get_rng_state(), [p.clone() for p in guide.parameters()]
    table = summary(regression, guide, (x, y, True), loss=loss)
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(torch.equal, before, guide.parameters()))
    assert all(param.grad is None or not param.grad.any() for param in guide.parameters())
    frames = {"x": pd.DataFrame(x.numpy()), "y": y.numpy(), "is_count": True}
    for data in (frames, iter([(x[:70], y[:70], True), (x[70:], y[70:], True)])):
        with torch.no_grad():
            pd.testing.assert_frame_equal(summary(regression, guide, data, loss=loss), table)


@pytest.mark.parametrize("vectorize", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_engine_changes_nothing(vectorize):
    x, y = line(50)
    loss = PAC2Bayes(variance_weight=0, vectorize_particles=vectorize, particle_chunk=2)
    table = summary(regression, solved_guide(x, y), (x, y), loss=loss)
    np.testing.assert_allclose(table["se"], least_squares(x, y)[1].diag().sqrt(), rtol=0.02)


def test_raw_columns_in_single_precision_give_the_same_errors(float32):
    x, y = line()
    x = x * torch.tensor([1.0, 1e4]) + torch.tensor([0.0, 3e5])
    table = summary(regression, solved_guide(x, y), (x, y), loss=ELBO)
    expected = least_squares(x.double(), y.double())[1].diag().sqrt()
    np.testing.assert_allclose(table["se"], expected, rtol=0.02)


def test_minibatches_count_each_point_once():
    x, y = line()
    guide, expected = solved_guide(x, y), least_squares(x, y)[1].diag().sqrt()

    def model(rows=None):
        weight = pyro.sample("weight", dist.Normal(0.0, 100.0).expand([2]).to_event(1))
        with pyro.plate("rows", len(x), None if rows is not None else 10, rows) as rows:
            pyro.sample("y", dist.Normal(x[rows] @ weight, 1.0), obs=y[rows])

    for data in ((), [(rows,) for rows in torch.arange(len(x)).split(150)]):
        np.testing.assert_allclose(summary(model, guide, data, loss=ELBO)["se"], expected, 0.01)
    with pytest.raises(ValueError, match="only a minibatch of plate 'rows'"):
        summary(model, guide, (torch.arange(50),), loss=ELBO)


def test_parameters_that_change_nothing_are_no_fault():
    def model(y):
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Categorical(shares), obs=y)

    y, guide = torch.arange(400) % 4 % 3, AutoDelta(model)
    guide(y)
    guide.shares = torch.tensor([0.5, 0.25, 0.25])
    table = summary(model, guide, (y,), loss=ELBO)
    np.testing.assert_allclose(table["se"], np.sqrt([0.25, 0.1875, 0.1875]) / 20, rtol=0.01)


def test_an_unfinished_fit_is_named():
    x, y = line()
    with pytest.warns(PAC2Warning, match=r"unfinished.*'weight\[0\]'"):
        summary(regression, solved_guide(x, y + 1), (x, y), loss=ELBO)


def test_collinear_columns_are_named(float32):
    x, y = line()
    x = torch.cat([x, x[:, 1:]], 1)
    with pytest.raises(ValueError, match=r"singular.*determine 'weight\[1\]' and 'weight\[2\]'"):
        summary(regression, solved_guide(x, y), (x, y), loss=ELBO)


def test_a_kink_is_refused_and_its_cure_works():
    def model(y, family):
        centre = pyro.sample("centre", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", family(centre, 1.0), obs=y)

    def guide(y, family):
        pyro.sample("centre", dist.Normal(pyro.param("loc", y.mean()), 0.07))

    y = torch.randn(200)
    with pytest.raises(ValueError, match="jumps with 'loc'"):
        summary(model, guide, (y, dist.Laplace), loss=ELBO)
    assert pyro.param("loc") == y.mean()
    table = summary(model, guide, (y, dist.SoftLaplace), loss=ELBO)
    assert table.loc["centre", "se"] == pytest.approx(200**-0.5, rel=0.2)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda p: dist.Beta(p, 1.0), "second derivatives"),
        (lambda p: dist.Gamma(p, 1.0), "second derivatives"),
        (dist.Bernoulli, "those of 'z' are not"),
    ],
)
def test_guides_without_smooth_draws_are_refused(draw, message):
    def model(y):
        z = pyro.sample("z", draw(torch.tensor(0.5)))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(z, 1.0), obs=y)

    def guide(y):
        pyro.sample("z", draw(pyro.param("p", torch.tensor(0.5))))

    with pytest.raises(ValueError, match=message):
        summary(model, guide, (torch.randn(20),), loss=ELBO)


def test_too_many_parameters_are_refused():
    data = torch.randn(5, 50), torch.randn(5)
    with pytest.raises(ValueError, match="2,600 parameters.*2,000"):
        summary(regression, AutoMultivariateNormal(regression), data, loss=ELBO)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prob": 90}, "prob must lie"),
        ({"loss": RenyiELBO()}, "loss must be"),
        ({"sites": ["y"]}, r"those are \['weight'\]"),
        ({"labels": {"w": "ab"}}, "labels names 'w'"),
        ({"groups": [1, 2]}, "each of the 20 rows"),
        ({"groups": [1] * 20}, "single label"),
    ],
)
def test_bad_arguments_are_named(options, message):
    x, y = line(20)
    with pytest.raises((TypeError, ValueError), match=message):
        summary(regression, solved_guide(x, y), (x, y), **{"loss": ELBO} | options)


def test_labels_move_with_columns_that_are_put_back_in_order():
    x, y = line()
    frame, guide = pd.DataFrame(x.numpy(), columns=["one", "age"]), solved_guide(x, y)
    result = fit(regression, guide, (frame, y), loss=ELBO, num_steps=1, lr=1e-9)
    other = frame[["age", "one"]]
    table = result.summary((other, y), labels={"weight": other.columns})
    assert list(table.index) == ["weight[one]", "weight[age]"]
    np.testing.assert_allclose(table["estimate"], least_squares(x, y)[0], atol=1e-4)
    found = result.diagnose((other, y), labels={"weight": other.columns}).table
    assert found.equals(result.diagnose((frame, y), labels={"weight": frame.columns}).table)


def test_groups_may_be_named_and_a_part_of_the_training_rows_is_noticed():
    (x, y), school = line(), np.arange(200) % 20

    def model(x, y, school):
        regression(x, y)

    data, guide = {"x": x, "y": y, "school": school}, AutoNormal(model)
    result = fit(model, guide, data, loss=ELBO, num_steps="auto")
    assert result.summary(data, groups="school").equals(result.summary(data, groups=school))
    with pytest.warns(PAC2Warning, match="data has 190 rows, but the guide's last fit had 200"):
        result.summary({name: column[:190] for name, column in data.items()})
