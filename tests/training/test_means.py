"""The kept means against closed forms and the ELBO's own fit."""

import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Predictive, autoguide
from pyro.infer.autoguide import AutoNormal, init_to_value
from torch.utils.data import DataLoader, TensorDataset

from harness import assert_unchanged, snapshot
from pyro_pac2m import PAC2Bayes, PAC2Warning, PACmBayes, evaluate, fit, keep_means, predict
from pyro_pac2m.training.batching import joining
from pyro_pac2m.training.means import moving
from pyro_pac2m.training.optimum import whole_passes

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:More draws")


def arms(x, y=None, likelihood=lambda link: dist.Poisson(link.exp())):
    weight = pyro.sample("weight", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", likelihood(weight[0] + weight[1] * x), obs=y)


def overdispersed():
    x = torch.arange(300.0) % 2
    return x, torch.poisson((1.5 + 0.5 * x).exp() * dist.Gamma(1.0, 1.0).sample([300]))


def arm_means(guide):
    locs, scales = guide.locs.weight.detach(), guide.scales.weight.detach()
    return (locs.cumsum(0) + scales.square().cumsum(0) / 2).exp()


@pytest.mark.parametrize(
    ("loss", "batched"),
    [(PAC2Bayes, False), (PACmBayes, True), pytest.param(PACmBayes, False, marks=pytest.mark.slow)],
)
def test_each_arm_keeps_its_sample_mean_and_a_wider_spread(loss, batched):
    x, y = overdispersed()
    data = list(zip(x.split(100), y.split(100), strict=True)) if batched else (x, y)
    result = fit(arms, AutoNormal(arms), data, loss=loss(), seed=0)
    means = y.view(-1, 2).mean(0)
    assert result.kept_means and result.converged
    torch.testing.assert_close(arm_means(result.guide), means, rtol=0.01, atol=0)
    rows = pickle.loads(pickle.dumps(result)).predict_rows((x[:2],))
    assert rows["mean"].tolist() == pytest.approx(means.tolist(), rel=0.01)
    assert (rows["sd"] ** 2 > 1.3 * rows["mean"]).all()


def test_amounts_keep_the_total_that_their_few_large_rows_carry():
    x = torch.empty(200).exponential_()
    y = dist.Gamma(2.0, 2.0 / (1 + 3 * x.square())).sample()
    totals = []
    for loss in PAC2Bayes(variance_weight=0), PACmBayes():
        pyro.clear_param_store()
        data = x, y, lambda link: dist.Gamma(10.0, 10.0 / link.exp())
        result = fit(arms, AutoNormal(arms), data, loss=loss, seed=0)
        totals.append(result.predict_rows(data, seed=0)["mean"].sum())
    assert totals[1] == pytest.approx(totals[0], rel=0.03)


def test_without_the_step_the_means_drift():
    x, y = overdispersed()
    result = fit(arms, AutoNormal(arms), (x, y), keep_means=False, seed=0)
    assert not result.kept_means
    assert (arm_means(result.guide) / y.view(-1, 2).mean(0) - 1).abs().max() > 0.03


@pytest.mark.parametrize(
    ("case", "reason"), [("robust", "Robustness"), ("no mean", "finite mean"), ("local", "own 'z'")]
)
def test_the_stage_is_skipped_where_it_has_no_meaning(case, reason):
    (x, y), loss = overdispersed(), PAC2Bayes(4, robustness=0.03 * (case == "robust"))
    likelihood = {
        "robust": lambda link: dist.Poisson(link.exp()),
        "no mean": lambda link: dist.Cauchy(link, 1.0),
        "local": lambda link: dist.Normal(link + pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0),
    }[case]
    options = {"loss": loss, "seed": 0, "callback": lambda step, loss: step == 5}
    result = fit(arms, AutoNormal(arms), (x[:20], y[:20], likelihood), **options)
    status, note = result.stages.loc["keep the means", ["status", "note"]]
    assert not result.kept_means and status == "skipped" and reason in note


def widened(model, *rows, scale=0.6):
    """A guide at about the right place, as wide as our losses leave it."""
    guide = AutoNormal(model, init_scale=scale)
    guide(*rows)
    for name, location in guide.locs.named_parameters():
        location.data.fill_(0.5 * (name != "tau"))
    return guide


ROUTES = {
    "joined": {},
    "apart": {"MOST_BYTES_PER_CALL": 1},
    "stochastic steps": {"MOST_BYTES_PER_CALL": 1, "MOST_COORDINATES": 0},
}


@pytest.mark.parametrize("route", ["joined", "apart", pytest.param("stochastic steps", marks=slow)])
def test_one_call_keeps_the_means_on_any_route_and_leaves_the_spread(route, monkeypatch):
    for name, value in ROUTES[route].items():
        monkeypatch.setattr(joining if "BYTES" in name else whole_passes, name, value)
    x, y = overdispersed()
    guide, order = widened(arms, x, y), x.argsort()
    assert keep_means(arms, guide, DataLoader(TensorDataset(x[order], y[order]), 130))
    torch.testing.assert_close(arm_means(guide), y.view(-1, 2).mean(0), rtol=0.015, atol=0)
    assert guide.scales.weight.tolist() == pytest.approx([0.6, 0.6])


def test_it_serves_data_in_globals_after_a_loop_and_makes_draws_add_up():
    x, y = overdispersed()

    def model(rows=(x, y)):
        arms(*rows)

    guide = AutoNormal(model)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), PACmBayes())
    for _ in range(100):
        svi.step()
    assert keep_means(model, guide, ())
    torch.testing.assert_close(arm_means(guide), y.view(-1, 2).mean(0), rtol=0.02, atol=0)
    totals = predict(model, guide, (), num_samples=300)["y"].sum(-1)
    assert 0.7 < totals.std() / (y.std() * (2 * len(y)) ** 0.5) < 2

    svi.step()
    with pytest.warns(PAC2Warning, match="trained further.*keep_means"):
        predict(model, guide, (), num_samples=2)
    keep_means(model, guide, ())
    predict(model, guide, (), num_samples=2)


@pytest.mark.parametrize("after", [3, 40, 70])
def test_an_error_at_any_time_leaves_the_guide_as_it_was(after):
    calls = []

    def model(x, y):
        calls.append(None)
        if len(calls) >= after:
            raise torch.OutOfMemoryError("full")
        arms(x, y)

    rows = overdispersed()
    guide = widened(arms, *rows)
    before = snapshot()
    with pytest.raises(torch.OutOfMemoryError):
        keep_means(model, guide, rows)
    assert_unchanged(before)


def test_a_move_that_misses_its_total_is_not_made_and_says_so(monkeypatch):
    monkeypatch.setattr(moving, "_MOST_ROUNDS", 0)
    rows = overdispersed()
    guide = widened(arms, *rows)
    before = snapshot()
    with pytest.warns(PAC2Warning, match="not kept.*total of 'y'.*where the ELBO's is"):
        assert not keep_means(arms, guide, rows)
    assert_unchanged(before)


@pytest.mark.parametrize("form", ["Bernoulli", "Categorical", "OneHotCategorical"])
def test_each_class_keeps_its_expected_count_where_masked_rows_do_not_count(form):
    def model(y, is_seen):
        logits = pyro.sample("logits", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
        logits = logits[0] if form == "Bernoulli" else torch.cat([logits.new_zeros(1), logits])
        with pyro.plate("rows", len(y)), pyro.poutine.mask(mask=is_seen):
            pyro.sample("y", getattr(dist, form)(logits=logits), obs=y)

    labels = torch.tensor([0] * 360 + [1] * 30 + [2] * 10 + [1] * 100)
    y = {"Bernoulli": 1.0 * (labels == 1), "Categorical": labels}.get(form, torch.eye(3)[labels])
    rows = y, torch.arange(500) < 400
    guide = widened(model, *rows, scale=1.0)
    assert keep_means(model, guide, rows)
    logits = guide.locs.logits + guide.scales.logits * torch.randn(400_000, 2)
    if form == "Bernoulli":
        assert 400 * logits[:, 0].sigmoid().mean().item() == pytest.approx(30, rel=0.02)
    else:
        counts = 400 * torch.nn.functional.pad(logits, (1, 0)).softmax(1).mean(0)
        assert counts.tolist() == pytest.approx([360, 30, 10], rel=0.02)


def test_a_new_group_gets_the_elbos_mean():
    def model(group, y):
        level = pyro.sample("level", dist.Normal(0.0, 5.0))
        with pyro.plate("groups", 12):
            effect = pyro.sample("effect", dist.Normal(0.0, 0.3))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Poisson((level + effect[group]).exp()), obs=y)

    def level_of(guide):
        return (guide.locs.level + guide.scales.level**2 / 2).exp().item()

    group = torch.arange(240) % 12
    rows = group, torch.poisson((2 + 0.3 * torch.randn(12))[group].exp())
    want = level_of(fit(model, AutoNormal(model), rows, loss=PAC2Bayes(variance_weight=0)).guide)
    pyro.clear_param_store()
    guide = widened(model, *rows)
    assert keep_means(model, guide, rows)
    assert level_of(guide) == pytest.approx(want, rel=0.03)


def test_the_scale_of_a_skewed_column_shrinks_until_no_row_is_far_off():
    x = torch.cat([torch.rand(199), torch.tensor([6.0])])
    y = torch.poisson((1 + 0.2 * x).exp())
    elbo = fit(arms, AutoNormal(arms), (x, y), loss=PAC2Bayes(variance_weight=0)).guide

    def means(guide):
        locs, scales = guide.locs.weight.detach(), guide.scales.weight.detach()
        return (locs[0] + locs[1] * x + (scales[0] ** 2 + (scales[1] * x) ** 2) / 2).exp()

    want = means(elbo)
    pyro.clear_param_store()
    guide = widened(arms, x, y)
    assert keep_means(arms, guide, (x, y))
    assert (means(guide) / want).log().abs().max().exp() < 1.4
    assert guide.scales.weight[0] > 0.4 > guide.scales.weight[1]


def test_a_mean_that_a_few_far_draws_would_carry_is_kept_by_a_narrower_guide():
    x = torch.arange(200.0) % 2
    y = torch.poisson(5 * dist.Gamma(0.03, 0.03).sample([200]))
    result = fit(arms, AutoNormal(arms), (x, y), loss=PACmBayes(mean_weight=0), seed=0)
    assert result.kept_means
    assert arm_means(result.guide).sum().item() == pytest.approx(y.sum().item() / 100, rel=0.15)
    pyro.clear_param_store()
    elbo = fit(arms, AutoNormal(arms), (x, y), loss=PAC2Bayes(variance_weight=0), seed=0)
    assert result.evaluate((x, y), seed=0).mlpd > elbo.evaluate((x, y), seed=0).mlpd + 5


def gamma_guide(y):
    shape = pyro.param("shape", torch.tensor(3.0), constraint=dist.constraints.positive)
    rate = pyro.param("rate", torch.tensor(1.0), constraint=dist.constraints.positive)
    pyro.sample("mean", dist.Gamma(shape, rate))


@pytest.mark.parametrize("kind", ["gamma", pytest.param("flow", marks=slow)])
def test_a_guide_without_a_normals_location_keeps_the_total(kind):
    def model(y):
        mean = pyro.sample("mean", dist.Gamma(1.0, 0.1))
        if kind == "flow":  # which needs two latents
            mean = mean * pyro.sample("other", dist.LogNormal(0.0, 0.1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Poisson(mean), obs=y)

    y = overdispersed()[1]
    guide = gamma_guide if kind == "gamma" else autoguide.AutoIAFNormal(model)
    result = fit(model, guide, (y,), loss=PACmBayes(), seed=0)
    rows = result.predict_rows((y[:1],), num_samples=100_000)
    assert result.kept_means and rows["mean"].item() == pytest.approx(y.mean().item(), rel=0.03)
    assert rows["sd"].item() ** 2 > 2 * y.mean()


def flow_by_hand(model):
    transform = dist.transforms.affine_autoregressive(2, hidden_dims=[4])

    def guide(y):
        pyro.module("flow", transform)
        noise = dist.Normal(torch.zeros(2), 0.1).to_event(1)
        pyro.sample("logs", dist.TransformedDistribution(noise, [transform]))

    return guide


@slow
@pytest.mark.parametrize("make_guide", [autoguide.AutoIAFNormal, flow_by_hand])
def test_a_flow_has_no_tail_that_its_kept_mean_has_missed(make_guide):
    """Fitted to a few frozen draws, a flow is free between them, and its mean can be anything."""

    def model(y):
        logs = pyro.sample("logs", dist.Normal(0.0, torch.tensor([3.0, 0.1])).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Poisson(logs.sum(-1).exp()), obs=y)

    y, guide = overdispersed()[1], make_guide(model)
    result = fit(model, guide, (y,), loss=PACmBayes(), seed=3)
    assert "The guide is a flow" in result.stages.loc["optimum", "note"]
    rows = result.predict_rows((y[:1],), num_samples=200_000)
    assert result.kept_means and rows["mean"].item() == pytest.approx(y.mean().item(), rel=0.02)


def test_the_move_leaves_hardly_a_draw_at_which_the_model_is_invalid():
    def model(y):
        rate = pyro.sample("rate", dist.Normal(3.0, 10.0))
        with pyro.plate("counts", len(y)):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    y = torch.tensor([0.0, 1.0, 5.0] * 30)
    start = init_to_value(values={"rate": torch.tensor(5.0)})
    guide = AutoNormal(model, init_loc_fn=start, init_scale=1.0)
    assert keep_means(model, guide, (y,))
    assert guide.locs.rate.item() == pytest.approx(2, abs=0.05)
    assert 3 < guide.locs.rate / guide.scales.rate < 4.5
    assert Predictive(model, guide=guide, num_samples=50)(y)["y"].shape == (50, 90)


@slow
def test_where_the_elbo_underfits_a_network_only_the_total_is_held():
    def model(x, y=None):
        for layer, shape in enumerate([(1, 20), (20, 20), (20, 1)]):
            weight = pyro.sample(f"w{layer}", dist.Normal(0.0, 1.0).expand(shape).to_event(2))
            bias = pyro.sample(f"b{layer}", dist.Normal(0.0, 1.0).expand(shape[1:]).to_event(1))
            x = (x.tanh() if layer else x) @ weight + bias
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x[:, 0], noise), obs=y)

    x = 4 * torch.rand(1400, 1) - 2
    y = (3 * x[:, 0]).sin() + 0.1 * torch.randn(1400)
    guide, train, test = AutoNormal(model), (x[:400], y[:400]), (x[400:], y[400:])
    before = fit(model, guide, train, keep_means=False, seed=0).evaluate(test, seed=0).rmse
    assert keep_means(model, guide, train)
    assert evaluate(model, guide, test, seed=0).rmse < 1.02 * before


def test_a_short_batch_counts_in_a_total_by_its_rows(monkeypatch):
    def model(offset, y):
        level = pyro.sample("level", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", 420, subsample_size=len(y)):
            pyro.sample("y", dist.Bernoulli(logits=level + offset), obs=y)

    monkeypatch.setattr(joining, "MOST_BYTES_PER_CALL", 1)
    offset = torch.tensor([-3.0] * 400 + [3.0] * 20)
    y = torch.tensor([1.0] * 20 + [0.0] * 380 + [1.0] * 19 + [0.0])
    guide = widened(model, offset, y, scale=1.5)
    assert keep_means(model, guide, [(offset[:400], y[:400]), (offset[400:], y[400:])])
    levels = guide.locs.level + guide.scales.level * torch.randn(20_000, 1)
    assert (levels + offset).sigmoid().mean(0).sum().item() == pytest.approx(39, rel=0.04)


def test_where_the_first_move_misses_the_total_the_guide_narrows_until_it_is_met(monkeypatch):
    run = moving._Move.run
    monkeypatch.setattr(moving._Move, "run", lambda move, with_scales: run(move, False))
    x = torch.cat([torch.rand(199), torch.tensor([40.0])])
    y = torch.poisson((1 + 0.02 * x).exp())
    guide = widened(arms, x, y)
    assert keep_means(arms, guide, (x, y))
    locs, scales = guide.locs.weight.detach(), guide.scales.weight.detach()
    means = (locs[0] + locs[1] * x + (scales[0] ** 2 + (scales[1] * x) ** 2) / 2).exp()
    assert means.sum().item() == pytest.approx(y.sum().item(), rel=0.03)


@slow
def test_a_new_groups_mean_is_kept_though_a_few_rows_draws_spread_widely():
    def model(group, y):
        level = pyro.sample("level", dist.Normal(0.0, 5.0))
        with pyro.plate("groups", 150):
            effect = pyro.sample("effect", dist.Normal(0.0, 1.6))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Poisson((level + effect[group]).exp()), obs=y)

    def level_of(guide):
        return (guide.locs.level + guide.scales.level**2 / 2).exp().item()

    group = torch.arange(300) % 150
    rows = group, torch.poisson((1 + 1.6 * torch.randn(150))[group].exp())
    guide = fit(model, AutoNormal(model), rows, loss=PAC2Bayes(variance_weight=0)).guide
    want = level_of(guide)
    guide.locs.level.data += 0.3  # no training row can tell
    guide.locs.effect.data -= 0.3
    assert keep_means(model, guide, rows)
    assert level_of(guide) == pytest.approx(want, rel=0.05)
