import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import statsmodels.api as sm
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO, config_enumerate
from pyro.infer.autoguide import AutoDelta, AutoNormal, AutoNormalMessenger, init_to_feasible
from scipy import stats
from scipy.optimize import minimize

from pyro_pac2m import AutoEnsemble, PAC2Bayes, PAC2Warning, PACmBayes, fit, predict_totals, summary
from pyro_pac2m.tools.reports.sandwich import t_quantile
from regressions import counts, least_squares, line, regression, solved_guide

ELBO = Trace_ELBO()


def untrained(model, data, **options):
    """The table needs a guide only as a start."""
    guide = AutoNormal(model, init_loc_fn=init_to_feasible)
    guide(*data)
    return summary(model, guide, data, **options)


def linear(likelihood, prior=10.0):
    def model(x, y=None):
        weight = pyro.sample("weight", dist.Normal(0.0, prior).expand([x.shape[1]]).to_event(1))
        family = likelihood(x @ weight)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", family, obs=y)

    return model


def test_a_wrong_model_gets_the_sandwich_and_the_guide_its_own_spread():
    x, y = line()
    table = summary(regression, solved_guide(x, y), (x, y), loss=ELBO, prob=0.95)
    weight, covariance = least_squares(x, y)
    assert list(table.index) == ["weight[0]", "weight[1]"]
    np.testing.assert_allclose(table["estimate"], weight, atol=1e-4)
    np.testing.assert_allclose(table["se"], covariance.diag().sqrt(), rtol=0.01)
    np.testing.assert_allclose(table["spread"], x.square().sum(0).rsqrt(), rtol=0.05)
    np.testing.assert_allclose(
        table["upper"] - table["lower"], 2 * stats.t.isf(0.025, 200) * table["se"], 1e-3
    )


def test_groups_give_cluster_errors():
    x, y = line()
    groups = torch.arange(len(y)) % 20
    y = y + 2 * torch.randn(20)[groups]
    labels = pd.Series([f"school {group}" for group in groups.tolist()])
    table = summary(regression, solved_guide(x, y), (x, y), loss=ELBO, groups=labels)
    np.testing.assert_allclose(table["se"], least_squares(x, y, groups)[1].diag().sqrt(), rtol=0.02)
    renamed = summary(regression, solved_guide(x, y), (x, y), loss=ELBO, groups=7 * groups % 20)
    np.testing.assert_allclose(renamed["se"], table["se"], rtol=1e-4)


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


def test_two_columns_of_groups_are_two_ways_of_clustering():
    firm, year = np.divmod(np.arange(1600), 40)
    feature, noise = (torch.randn(40)[firm] + torch.randn(40)[year] for _ in range(2))
    x, labels = torch.stack([torch.ones(1600), feature], 1), pd.DataFrame({"a": firm, "b": year})
    table = untrained(regression, (x, noise), groups=pd.MultiIndex.from_frame(labels))
    options = {"cov_type": "cluster", "cov_kwds": {"groups": labels.to_numpy()}}
    expected = sm.OLS(noise.numpy(), x.numpy()).fit(**options).bse
    np.testing.assert_allclose(table["se"], expected, rtol=0.1)
    assert (table["se"] > 1.2 * untrained(regression, (x, noise), groups=firm)["se"]).all()


def test_the_table_is_the_glms_under_every_guide_and_loss():
    x, y = counts()
    expected = sm.GLM(y.numpy(), x.numpy(), sm.families.Poisson()).fit(cov_type="HC1")
    wide = AutoNormal(regression, init_scale=1.0, init_loc_fn=init_to_feasible)
    guides = wide, AutoEnsemble(regression, 3), AutoNormalMessenger(regression)
    for guide, loss in zip(guides, (PACmBayes(), PAC2Bayes(), None), strict=True):
        guide(x, y, True)
        for name, param in guide.named_parameters():
            if "scale" not in name:
                param.data.clamp_(-1, 1)
        table = summary(regression, guide, (x, y, True), loss=loss)
        np.testing.assert_allclose(table["estimate"], expected.params, atol=0.003)
        np.testing.assert_allclose(table["se"], expected.bse, rtol=0.02)


def test_a_point_that_fits_itself_keeps_its_error():
    model = linear(lambda link: dist.Binomial(2000, logits=link))
    table = untrained(model, (torch.tensor([[1.0, 0], [1, 1]]), torch.tensor([120.0, 150])))
    error = (1 / 120 + 1 / 1880 + 1 / 150 + 1 / 1850) ** 0.5
    assert table.loc["weight[1]", "se"] == pytest.approx(error, rel=0.05)
    assert table["upper"].iloc[1] - table["lower"].iloc[1] == pytest.approx(3.29 * error, rel=0.05)


def test_many_weights_on_few_rows_get_the_intervals_of_least_squares():
    x, y = torch.randn(30, 15), torch.randn(30)
    model = linear(lambda link: dist.Normal(link, pyro.sample("noise", dist.LogNormal(0.0, 3.0))))
    table = untrained(model, (x, y), sites=["weight"])
    expected = np.diff(sm.OLS(y.numpy(), x.numpy()).fit().conf_int(0.1))[:, 0]
    assert ((table["upper"] - table["lower"]) / expected).mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("family", ["zero counts", "separation"])
def test_where_residuals_vanish_the_error_is_the_posteriors(family):
    if family == "separation":
        x = torch.linspace(-2, 2, 40)[:, None]
        y, likelihood = 1.0 * (x[:, 0] > 0), lambda link: dist.Bernoulli(logits=link)
    else:
        x, y, likelihood = torch.ones(8, 1), torch.zeros(8), lambda link: dist.Poisson(link.exp())
    grid = torch.linspace(-60, 60, 2001)
    logs = likelihood(grid[:, None] * x.T).log_prob(y).sum(1) - grid**2 / 200
    posterior = logs.softmax(0)
    deviation = (posterior @ grid**2 - (posterior @ grid) ** 2).sqrt()
    row = untrained(linear(likelihood), (x, y)).iloc[0]
    assert row["se"] == pytest.approx(float(deviation), rel=0.2)
    assert posterior[(grid > row["lower"]) & (grid < row["upper"])].sum() > 0.85


@pytest.mark.parametrize("is_centred", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_variance_component_and_its_error_are_those_of_the_marginal_likelihood(is_centred):
    def model(y):
        scale = pyro.sample("scale", dist.LogNormal(0.0, 3.0))
        with pyro.plate("groups", len(y)):
            effect = pyro.sample("effect", dist.Normal(0.0, scale if is_centred else 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(effect * (1 if is_centred else scale), 1.0), obs=y)

    y = torch.randn(80)
    y = y * (2 / y.square().mean()).sqrt()  # so the effects have a variance of one
    row = untrained(model, (y,), sites=["scale"]).iloc[0]
    assert row["estimate"] == pytest.approx(1, abs=0.05)
    assert row["se"] == pytest.approx((2 / 80) ** 0.5, rel=0.25)
    assert row["lower"] * row["upper"] == pytest.approx(row["estimate"] ** 2, rel=1e-3)


def test_kl_weight_and_robustness_move_the_optimum_as_they_move_the_loss():
    x, y = torch.ones(60, 1), 2 + torch.randn(60)
    model = linear(lambda link: dist.Normal(link, 1.0), prior=0.2)
    table = untrained(model, (x, y), loss=PAC2Bayes(kl_weight=0.25))
    assert table["estimate"].item() == pytest.approx(float(y.sum()) / (60 + 25 / 4), abs=2e-3)

    y[:6] = 9.0
    table = untrained(regression, (x, y), loss=PACmBayes(robustness=0.3))
    found = minimize(lambda m: -np.exp(-0.15 * (y.numpy() - m) ** 2).sum(), 2.0)
    assert table["estimate"].item() == pytest.approx(found.x.item(), abs=0.01)


def test_a_scale_on_the_whole_model_changes_nothing():
    x, y = line()
    guide, batches = solved_guide(x, y), [(x[:150], y[:150]), (x[150:], y[150:])]
    expected = summary(regression, guide, (x, y))
    for scale in (0.01, torch.tensor(0.01), torch.tensor([0.01])):
        for data in ((x, y), batches):
            scaled = summary(poutine.scale(regression, scale), guide, data)
            pd.testing.assert_frame_equal(scaled, expected)


def test_rows_keep_their_weights_in_batches_that_cannot_be_joined():
    def model(x, y, weights, number=0):
        weight = pyro.sample("weight", dist.Normal(0.0, 0.3).expand([2]).to_event(1))
        with pyro.plate("rows", len(x)), poutine.scale(scale=weights):
            pyro.sample("y", dist.Normal(x @ weight, 1.0), obs=y)

    data = *line(20), torch.linspace(0.1, 4, 20)
    batches = [(*(part[rows] for part in data), rows.start) for rows in (slice(19), slice(19, 20))]
    guide = AutoNormal(model)
    guide(*data)
    found = summary(poutine.scale(model, 0.5), guide, batches)
    pd.testing.assert_frame_equal(found, summary(model, guide, data))


def test_the_models_own_parameters_are_fitted_and_left_as_they_were():
    layer = torch.nn.Linear(1, 1)

    def model(x, y):
        pyro.deterministic("slope", pyro.module("layer", layer).weight)
        noise = pyro.param("noise", torch.tensor(1.0), constraint=dist.constraints.positive)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(layer(x[:, 1:])[:, 0], noise), obs=y)

    (x, y), before = line(), layer.weight.clone()
    row = summary(model, lambda x, y: None, (x, y)).loc["slope"]
    weight, covariance = least_squares(x, y)
    assert row["estimate"] == pytest.approx(float(weight[1]), abs=0.005)
    assert row["se"] == pytest.approx(float(covariance[1, 1].sqrt()), rel=0.03)
    assert torch.equal(layer.weight, before) and pyro.param("noise") == 1


def test_enumerated_and_masked_latents_are_served():
    @config_enumerate
    def model(y):
        share = pyro.sample("share", dist.Beta(1.0, 1.0))
        with poutine.mask(mask=False):
            pyro.sample("unused", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(20 * pyro.sample("z", dist.Bernoulli(share)), 1.0), obs=y)

    y, guide = 20.0 * (torch.arange(400) < 100), AutoNormal(poutine.block(model, hide=["z"]))
    guide(y)
    row = summary(model, guide, (y,), sites=["share"]).iloc[0]
    np.testing.assert_allclose(row[["estimate", "se"]], [0.25, 0.1875**0.5 / 20], rtol=0.02)


def test_a_site_of_each_row_is_reported_at_new_rows():
    def model(x, y=None):
        pyro.deterministic("chance", (x @ regression(x, y)).sigmoid())

    (x, y), new = line(), pd.DataFrame({"one": 1.0, "dose": [0.0, 1.0, 9.0]}, ["a", "b", "c"])
    weight, covariance = least_squares(x, y)
    table = summary(model, solved_guide(x, y), (x, y), sites=["chance"], at=(new,))
    rows = torch.tensor(new.to_numpy())
    reach = stats.t.isf(0.05, 200) * (rows @ covariance * rows).sum(1).sqrt()
    assert table.index.equals(new.index)
    for name, side in (("estimate", 0), ("lower", -1), ("upper", 1)):
        np.testing.assert_allclose(table[name], (rows @ weight + side * reach).sigmoid(), rtol=0.02)
    both = summary(model, solved_guide(x, y), (x, y), sites=["weight", "chance"], at=(new,))
    assert list(both.index[1:3]) == ["weight[1]", "chance[a]"]
    with pytest.raises(ValueError, match=r"with at=rows also \['chance'\]"):
        summary(model, solved_guide(x, y), (x, y), sites=["chance"])


def test_t_quantiles_match_scipys():
    for freedom in (4, 9.5, 100, 1e9):
        for tail in (0.25, 0.05, 0.001, 1e-7):
            assert stats.t.sf(t_quantile(tail, freedom), freedom) == pytest.approx(tail, rel=1e-5)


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
    loss, guide = PACmBayes(), AutoNormal(regression, init_loc_fn=init_to_feasible)
    guide(x, y, True)
    state, before = torch.get_rng_state(), [p.clone() for p in guide.parameters()]
    table = summary(regression, guide, (x, y, True), loss=loss)
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(torch.equal, before, guide.parameters()))
    assert all(param.grad is None or not param.grad.any() for param in guide.parameters())
    frames = {"x": pd.DataFrame(x.numpy()), "y": y.numpy(), "is_count": True}
    for data in (frames, iter([(x[:70], y[:70], True), (x[70:], y[70:], True)])):
        with torch.no_grad():
            pd.testing.assert_frame_equal(summary(regression, guide, data, loss=loss), table)
    with torch.inference_mode():
        for data in ((x.clone(), y.clone(), True), [(x.clone(), y.clone(), True)]):
            pd.testing.assert_frame_equal(summary(regression, guide, data, loss=loss), table)


@pytest.mark.slow
def test_a_model_that_only_the_loop_can_run_gets_the_same_table():
    def model(x, y):
        assert regression(x, y)[0].item() < 1e9

    x, y = line(50)
    table = summary(model, solved_guide(x, y), (x, y))
    expected = summary(regression, solved_guide(x, y), (x, y))
    pd.testing.assert_frame_equal(table, expected, rtol=0.1)
    pd.testing.assert_series_equal(table["se"], expected["se"], rtol=1e-3)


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
    np.testing.assert_allclose(table["se"], np.sqrt([0.25, 0.1875, 0.1875]) / 20, rtol=0.02)


def test_collinear_columns_are_as_uncertain_as_their_prior(float32):
    x, y = line()
    table = untrained(regression, (torch.cat([x, x[:, 1:]], 1), y))
    np.testing.assert_allclose(table["se"][1:], 100 / 2**0.5, rtol=0.02)


def test_a_kink_gets_the_error_of_a_median():
    y = dist.Normal(0.0, 1.0).icdf(torch.linspace(0.001, 0.999, 400))
    table = untrained(linear(lambda link: dist.Laplace(link, 1.0)), (torch.ones(400, 1), y))
    assert table["se"].item() == pytest.approx((np.pi / 2 / 400) ** 0.5, rel=0.05)


@pytest.mark.slow
def test_an_optimum_that_does_not_exist_is_named():
    def model(y):
        a = pyro.sample("a", dist.Normal(0.0, 1.0).mask(False))
        with pyro.plate("rows", len(y)):
            pyro.factor("rises", a.expand(len(y)))

    with pytest.warns(PAC2Warning, match="did not settle"):
        untrained(model, (torch.ones(3),))


def test_a_discrete_latent_of_the_guide_is_refused():
    def guide(y):
        return pyro.sample("z", dist.Bernoulli(0.5))

    def model(y):
        z = guide(y)
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(z, 1.0), obs=y)

    with pytest.raises(ValueError, match="'z' is none.*enumerate"):
        summary(model, guide, (torch.randn(20),))


def test_too_many_latents_are_refused():
    with pytest.raises(ValueError, match="1,200 latent values.*1,000.*'weight' has 1,200"):
        untrained(regression, (torch.randn(5, 1200), torch.randn(5)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prob": 90}, "prob must lie"),
        ({"loss": "ELBO"}, "loss must be"),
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


def test_groups_may_be_named():
    (x, y), school = line(), np.arange(200) % 20

    def model(x, y, school):
        regression(x, y)

    data, guide = {"x": x, "y": y, "school": school}, solved_guide(x, y)

    def table(groups):
        return summary(model, lambda x, y, school: guide(x, y), data, groups=groups)

    assert table("school").equals(table(school))


def test_long_ids_beside_a_column_of_floats_stay_apart():
    x, y = line()
    short = pd.DataFrame({"firm": np.arange(200) // 5, "year": 2000.0 + np.arange(200) % 20})
    long = short.assign(firm=short["firm"] + 2**60).set_axis(["id", "id"], axis=1)
    tables = (summary(regression, solved_guide(x, y), (x, y), groups=g) for g in (short, long))
    pd.testing.assert_frame_equal(*tables)


@pytest.mark.parametrize(
    "bounded",
    [
        lambda bound: dist.Uniform(0.0, bound),
        pytest.param(lambda bound: dist.Pareto(bound / 10, 1.0), marks=pytest.mark.slow),
    ],
)
def test_under_a_bound_that_is_a_latent_a_mean_has_its_usual_error(bounded):
    def model(y):
        mean = pyro.sample("mean", bounded(pyro.sample("bound", dist.LogNormal(1.0, 1.0))))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    y = 2 + torch.randn(100)
    row = untrained(model, (y,)).loc["mean"]
    error = float(y.std()) / 10
    assert row["se"] == pytest.approx(error, rel=0.1)
    expected = float(y.mean()) + np.array([0, -1.66, 1.66]) * error
    np.testing.assert_allclose(row[["estimate", "lower", "upper"]], expected, atol=0.3 * error)


@pytest.mark.filterwarnings("ignore:Singular sample")
def test_a_covariance_matrix_has_the_errors_of_the_samples():
    def model(y):
        covariance = pyro.sample("covariance", dist.Wishart(torch.tensor(4.0), torch.eye(2)))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.MultivariateNormal(torch.zeros(2), covariance), obs=y)

    def guide(y):
        pyro.sample("covariance", dist.Delta(torch.eye(2), event_dim=2))

    y = torch.randn(1000, 2) @ torch.tensor([[1.0, 0.6], [0.0, 1.0]])
    products, table = (y[:, :, None] * y[:, None]).flatten(1), summary(model, guide, (y,))
    np.testing.assert_allclose(table["estimate"], products.mean(0), rtol=0.01)
    np.testing.assert_allclose(table["se"], products.std(0) / 1000**0.5, rtol=0.03)


def test_a_constrained_parameter_is_reported_by_its_name():
    def model(y, derives=False):
        root = pyro.param("root", torch.eye(3), constraint=dist.constraints.corr_cholesky)
        if derives:
            pyro.deterministic("correlation", root @ root.T)
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.MultivariateNormal(torch.zeros(3), scale_tril=root), obs=y)

    y = dist.MultivariateNormal(torch.zeros(3), (torch.eye(3) + 1) / 2).sample([600])
    row = summary(model, lambda *_: None, (y,)).loc["root[1, 0]"]
    assert row["estimate"] == pytest.approx(0.5, abs=0.08)
    assert row["se"] == pytest.approx(0.75 / (600 * 1.25) ** 0.5, rel=0.15)  # of known variances
    table = summary(model, lambda *_: None, (y, True), sites=["correlation", "root"])
    pd.testing.assert_series_equal(table.loc["correlation[1, 0]"], row, check_names=False)
    np.testing.assert_allclose(table.loc["correlation[2, 2]"], [1, 0, 1, 1, 0], atol=1e-6)


def test_supports_that_are_called_dependent_are_no_obstacle():
    class Amount(dist.LogNormal):
        support = dist.constraints.dependent

    class Outcome(dist.Normal):
        support = dist.constraints.dependent

    def model(y, prior=dist.LogNormal, likelihood=dist.Normal):
        noise = pyro.sample("noise", prior(0.0, 1.0, validate_args=False))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", likelihood(0.0, noise, validate_args=False), obs=y)

    def guide(*args):
        pyro.sample("noise", dist.LogNormal(-3.0, 0.1))

    y = torch.randn(30) / 20
    for report, options in ((summary, lambda data: {}), (predict_totals, lambda d: {"train": d})):
        tables = (report(model, guide, d, **options(d)) for d in ((y,), (y, Amount, Outcome)))
        pd.testing.assert_frame_equal(*tables)


def test_a_continuous_latent_without_a_bijection_is_not_called_discrete():
    def guide(y):
        return pyro.sample("direction", dist.ProjectedNormal(torch.ones(2)))

    def model(y):
        mean = guide(y)[0]
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    with pytest.raises(ValueError, match="none onto the support of 'direction'"):
        summary(model, guide, (torch.randn(20),))


def test_the_models_own_error_is_raised_during_the_search():
    def model(x, y):
        if regression(x, y)[0].abs().max() > 5:
            raise RuntimeError("the solver has failed")

    x, y = line(30)
    with pytest.raises(RuntimeError, match="the solver has failed"):
        untrained(model, (x, y + 100))
