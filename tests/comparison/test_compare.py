import itertools
import math
import random
import sys
from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_sample, init_to_value
from pyro.optim import SGD, Adam
from sklearn.model_selection import GroupKFold, ShuffleSplit, StratifiedKFold, TimeSeriesSplit
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from harness import assert_unchanged, snapshot
from pyro_pac2m import PAC2Bayes, PACmBayes, compare, evaluate
from pyro_pac2m.engines.compiling import kernel
from pyro_pac2m.training.batching import reading
from zoo import N, Network, data, location, location_guide, regression, standard


def make():
    return location, AutoNormal(location)


def quick(make, *args, **options):
    return compare(make, *args, **{"num_steps": 4, "num_samples": 20, "progress": False} | options)


def settled(noise):
    train, test = ((noise * torch.randn(200),) for _ in range(2))
    return compare(make, train, test, num_steps=250, lr=0.2, final_lr=0.002, progress=False), test


@pytest.mark.filterwarnings("ignore:More draws")
def test_it_finds_the_gain_and_reports_it_in_loos_terms():
    result, test = settled(noise=3.0)
    table, pointwise = result.table, result.pointwise
    assert list(table.index) == ["PACmBayes", "PAC2Bayes", "Trace_ELBO"]
    assert result.winners == ["PACmBayes", "PAC2Bayes"]
    assert result.verdict.startswith("PACmBayes predicts held-out data better than Trace_ELBO, by ")
    assert "rmse" in repr(result) and "crps" in repr(result) and result.best == "PACmBayes"
    assert "<table" in result._repr_html_()
    differences = pointwise.sub(pointwise["Trace_ELBO"], axis=0)
    for column, want in {
        "elpd": pointwise.sum(),
        "mlpd": pointwise.mean(),
        "se": pointwise.std() * math.sqrt(200),
        "elpd_diff": differences.sum(),
        "dse": differences.std() * math.sqrt(200),
    }.items():
        np.testing.assert_allclose(table[column], want[table.index], atol=1e-9)
    assert table["p_better"].iloc[0] > 0.99 and table["coverage_90"].is_monotonic_decreasing

    # Each fit keeps its own parameters, however they are used and in whichever order.
    for name in [*table.index, *table.index]:
        fit = result.fits[name]
        assert evaluate(fit.model, fit.guide, test, seed=0).elpd == pytest.approx(
            table.loc[name, "elpd"], rel=0.02
        )
    spreads = [
        Predictive(f.model, guide=f.guide, num_samples=50)(*test)["mu"].std()
        for f in result.fits.values()
    ]
    assert spreads[2] > 10 * spreads[0] and not pyro.get_param_store()
    assert abs(result.fits["Trace_ELBO"].guide.median()["mu"]) < 1

    import matplotlib.pyplot as plt

    figure = result.plot()
    assert [len(axes.lines) >= 3 for axes in figure.axes] == [True] * 3
    plt.close(figure)


@pytest.mark.slow
def test_a_right_model_shows_no_clear_difference():
    result, _ = settled(noise=1.0)
    assert result.verdict.startswith(
        "Nothing predicts held-out data clearly better than Trace_ELBO."
    )
    assert result.winners == [] and result.best == "Trace_ELBO" and "mean" not in result.verdict
    assert "converged" not in result.verdict


def test_a_short_run_is_called_unconverged():
    result = quick(make, (data() + 9,), (9 - data(),), num_steps=30)
    assert "had not converged" in result.verdict and set(result.table["status"]) == {
        "not converged"
    }


@pytest.mark.parametrize("loader", [False, True])
def test_all_losses_get_the_same_start_and_batches(loader):
    seen, drawn = [], []

    def model(y):
        mu = standard("mu")
        with pyro.plate("data", len(y), subsample_size=3) as rows:
            drawn.append(y[rows].tolist())
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y[rows])

    def spying(loss):
        def spy(model, guide, y):
            start = guide.locs.mu.item()
            value = loss.differentiable_loss(model, guide, y)
            seen.append((start, drawn[-1]))
            return value

        return spy

    train = DataLoader(TensorDataset(data(40)), 20, shuffle=True) if loader else (data(40),)
    losses = {"a": spying(Trace_ELBO(3)), "b": spying(PAC2Bayes()), "c": spying(Trace_ELBO())}
    quick(
        lambda: (model, AutoNormal(model, init_loc_fn=init_to_sample)),
        train,
        (data(),),
        losses=losses,
    )
    starts, batches = zip(*seen, strict=True)
    assert starts[0] == starts[4] == starts[8] != 0
    assert batches[:4] == batches[4:8] == batches[8:] and len(set(map(tuple, batches))) == 4


@pytest.mark.parametrize("reference", [Trace_ELBO(4), PAC2Bayes(2, variance_weight=0)])
def test_a_compiled_loss_gets_the_batches_of_an_unlike_one(reference, monkeypatch):
    graphs = []
    monkeypatch.setattr(kernel, "compile_graph", lambda graph, *_: graphs.append(graph) or graph)

    def model(y):
        mean = 0 * standard("unused") * pyro.param("weight", torch.ones(()))
        with pyro.plate("data", len(y), subsample_size=3) as rows:
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y[rows])

    def prior_guide(y):
        standard("unused")

    # With no KL and a constant likelihood, a step's loss tells its batch alone.
    losses = {"a": reference, "b": PAC2Bayes(variance_weight=0, compile=True)}
    result = quick(lambda: (model, prior_guide), (data(40),), (data(),), losses=losses)
    curves = result.history.pivot(index="step", columns="name", values="loss")
    assert curves["a"].tolist() == pytest.approx(curves["b"].tolist())
    assert curves["a"].nunique() == 4 and len(graphs) == 1


@pytest.mark.slow
def test_the_same_seeds_give_the_same_table():
    def table(seeds):
        result = quick(make, (data(),), (data(9),), seeds=seeds, optim=Adam({"lr": 0.1}))
        return result.table.drop(columns="seconds")

    first = table(2)
    pd.testing.assert_frame_equal(first, table([0, 1]))
    assert (first["seed_sd"] > 0).all() and not first.equals(table([2, 3]))


@pytest.mark.parametrize("failure", [None, KeyboardInterrupt, RuntimeError])
def test_the_users_store_and_random_state_are_left_alone(failure):
    def loss(model, guide, y):
        if failure:
            raise failure("stop")
        return (
            Trace_ELBO().differentiable_loss(model, guide, y) + np.random.rand() + random.random()
        )

    def draws():
        return torch.rand(()), np.random.rand(), random.random()

    location_guide()
    before = snapshot()
    pyro.set_rng_seed(5)
    want = draws()
    pyro.set_rng_seed(5)
    loader = DataLoader(TensorDataset(data()), 3, shuffle=True)
    arguments = lambda: (location, location_guide), loader, DataLoader(TensorDataset(-data()), 3)
    if failure:
        with pytest.raises(failure):
            quick(*arguments, losses={"only": loss})
    else:
        quick(*arguments, losses={"only": loss})
    assert draws() == want
    assert_unchanged(before)


@pytest.mark.filterwarnings("ignore:Encountered NaN")
@pytest.mark.parametrize("position", [0, 1])
def test_a_loss_that_diverges_is_marked_and_the_rest_kept(position):
    def diverging(model, guide, y):
        return Trace_ELBO().differentiable_loss(model, guide, y) * math.nan

    losses = [("ELBO", Trace_ELBO()), ("PACm", PACmBayes())]
    losses.insert(position, ("bad", diverging))
    with pyro.validation_enabled(False):
        result = quick(make, (data(),), (-data(),), losses=dict(losses))
    assert result.reference == "ELBO" and result.table.index[-1] == "bad"
    assert result.table.loc["bad", "status"] == "diverged" and "bad diverged" in result.verdict
    assert set(result.fits) == set(result.pointwise) == {"ELBO", "PACm"}
    assert result.table["elpd"].notna().sum() == 2


@pytest.mark.parametrize("grouped", [False, True])
def test_folds_score_each_row_once_and_keep_groups_together(grouped):
    trained_on = []

    def guide(y):
        pyro.sample("mu", dist.Delta(pyro.param("loc", torch.tensor(0.0)) * 0))

    def loss(model, guide, y):
        trained_on.append(set(y.tolist()))
        return Trace_ELBO().differentiable_loss(model, guide, y)

    y, labels = np.arange(12.0), list("abcdef") * 2
    result = quick(
        lambda: (location, guide),
        (y,),
        folds=3,
        groups=labels if grouped else None,
        losses={"a": loss},
        num_steps=1,
    )
    np.testing.assert_allclose(
        result.pointwise["a"], dist.Normal(0.0, 1.0).log_prob(torch.tensor(y))
    )
    assert sorted(row for rows in trained_on for row in set(y) - rows) == list(y)
    assert all((row + 6) % 12 in rows for rows in trained_on for row in rows) == grouped


def test_frames_go_in_and_predictions_come_out():
    x, y = pd.DataFrame(data(N, 2).numpy()), pd.Series(data().numpy())
    result = quick(lambda: (regression, AutoNormal(regression)), (x, y), {"x": x, "y": -y})
    assert result.fits["PAC2Bayes"].predict((x[:2],), num_samples=5)["y"].shape == (5, 2)
    assert set(result.history) == {"name", "seed", "fold", "step", "loss", "log_predictive"}


def test_shared_objects_are_refused():
    guide, network = AutoNormal(location), Network()
    with pytest.raises(ValueError, match="same parameter 'AutoNormal.locs.mu'"):
        quick(lambda: (location, guide), (data(),), (-data(),))
    with pytest.raises(ValueError, match="same parameter"):
        quick(lambda: (network, AutoNormal(network)), (data(N, 2), data()), folds=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either test data or folds"),
        ({"test": (), "folds": 2}, "either test data or folds"),
        ({"folds": 7}, "more than the 6 rows"),
        ({"folds": 2, "groups": [1, 2]}, "each of the 6 rows"),
        ({"folds": 2, "reference": "x"}, "reference='x'"),
        ({"folds": 2, "losses": [Trace_ELBO()]}, "losses must be a dict"),
        ({"folds": 2, "seeds": [1, 1]}, "seeds"),
        ({"folds": 2, "seeds": 10**9}, "seeds must be at most"),
        ({"folds": 2, "seeds": range(10**9)}, "seeds must be at most"),
        ({"folds": 2, "num_steps": 10**9}, "num_steps must be at most"),
        ({"folds": [([0, 1], [1, 2])]}, "row 1 in both"),
        ({"folds": [([0, 1], [9])]}, "no pair of train and test positions"),
        ({"folds": iter([])}, "used up"),
        ({"folds": 2, "local": "posterior"}, "local must be"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quick(make, (data(),), **options)


def test_plotting_without_matplotlib_says_what_to_install(monkeypatch):
    result = quick(make, (data(),), (-data(),))
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        result.plot()


def test_folds_split_every_site_that_counts_as_data():
    def model(parts, extra):
        location(parts["y"])
        pyro.sample("extra", dist.Normal(0.0, 1.0).expand([2]).to_event(1), obs=extra)

    arguments = lambda: (model, location_guide), ({"y": data()}, data(2))
    result = quick(*arguments, folds=2, losses={"PAC2Bayes": PAC2Bayes(2)})
    exact = dist.Normal(0.0, 1.0).log_prob(data(2))
    assert len(result.pointwise) == N + 2
    np.testing.assert_allclose(result.pointwise["PAC2Bayes"][N:], exact)
    result = quick(*arguments, folds=2, data_sites=["y"])
    assert len(result.pointwise) == N
    assert len(result.fits["PAC2Bayes"].evaluate(arguments[1], seed=0).pointwise) == N


@pytest.mark.slow
def test_folds_seeds_and_weights_share_one_compilation(monkeypatch):
    built = []
    monkeypatch.setattr(kernel, "compile_graph", lambda graph, *_: built.append(0) or graph)
    losses = {weight: PACmBayes(kl_weight=weight) for weight in (1, 2)}
    result = quick(make, (data(),), folds=2, seeds=2, losses=losses, compile=True)
    eager = quick(make, (data(),), folds=2, seeds=2, losses=losses)
    assert len(built) == 1
    pd.testing.assert_frame_equal(result.pointwise, eager.pointwise)


TWINS = {"a": PAC2Bayes(4), "b": PAC2Bayes(4)}


@pytest.mark.parametrize("source", ["own sampler", "endless", "reused tensor"])
def test_twins_tie_whatever_the_source_of_batches(source, monkeypatch):
    monkeypatch.setattr(reading, "MOST_BATCHES_READ_AHEAD", 300)
    rows, rng, buffer = TensorDataset(data(40)), np.random.default_rng(0), torch.zeros(5)
    train = {
        "own sampler": DataLoader(
            rows, 5, sampler=RandomSampler(rows, generator=torch.Generator())
        ),
        "endless": ((rng.normal(size=5),) for _ in itertools.count()),
        "reused tensor": ((buffer.normal_(),) for _ in itertools.count()),
    }[source]

    def model(y):
        mu = standard("mu")
        with pyro.plate("data", 40, subsample_size=len(y)):  # a stream has no size of its own
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    result = quick(lambda: (model, AutoNormal(model)), train, (data(40),), losses=TWINS)
    assert result.pointwise["a"].equals(result.pointwise["b"])


def test_a_shuffled_test_loader_gives_the_same_table():
    rows, tables = TensorDataset(3 * data(20)), []
    for shuffle in (False, True):
        test = DataLoader(rows, 10, shuffle=shuffle, generator=torch.Generator())
        tables.append(quick(make, (data(),), test, seeds=2).table[["elpd", "se", "dse"]])
    np.testing.assert_allclose(*tables, rtol=0.05)


def test_no_run_shares_memory_with_another_or_with_the_user():
    start = {"mu": torch.tensor(0.5)}
    guide = partial(AutoNormal, location, init_loc_fn=init_to_value(values=start))
    result = quick(lambda: (location, guide()), (3 * data(),), (data(),), optim=SGD({"lr": 0.1}))
    assert start["mu"] == 0.5
    assert len({fit.guide.median()["mu"].item() for fit in result.fits.values()}) == 3


def masked(y, seen):
    mu = standard("mu")
    with pyro.plate("rows", len(y)), poutine.mask(mask=seen):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def two_columns(y, seen):
    mu = standard("mu")
    with pyro.plate("rows", len(y), dim=-1), pyro.plate("columns", 2, dim=-2):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=torch.stack([y, y]))


def by_factor(y, seen):
    mu = standard("mu")
    with pyro.plate("rows", int(seen.sum())):
        pyro.factor("y", dist.Normal(mu, 1.0).log_prob(y[seen].flip(0)))


@pytest.mark.parametrize(
    ("model", "copies", "first_row"),
    [(masked, 1, 1), (two_columns, 2, 0), (by_factor, 1, 1), (lambda y, s: location(y[s]), 1, 1)],
)
def test_groups_count_in_the_errors_however_rows_map_to_points(model, copies, first_row):
    def guide(y, seen):
        pyro.sample("mu", dist.Delta(0 * pyro.param("loc", torch.tensor(0.0))))

    labels = torch.arange(12).repeat(3)
    y, seen = 2 * data(12)[labels], torch.arange(36) > 0
    options = {"folds": 3, "groups": labels, "losses": {"a": Trace_ELBO()}, "num_steps": 1}
    result = quick(lambda: (model, guide), (y, seen), **options)
    scores = dist.Normal(0.0, 1.0).log_prob(y)[first_row:]
    totals = torch.zeros(12).index_add(0, labels[first_row:], copies * (scores - scores.mean()))
    assert result.table.loc["a", "se"] == pytest.approx(float(totals.std()) * math.sqrt(12))


@pytest.mark.parametrize(
    "splitter",
    [
        TimeSeriesSplit(2),
        StratifiedKFold(2),
        GroupKFold(2),
        ShuffleSplit(3, test_size=6, random_state=0),
    ],
)
def test_a_splitter_and_its_pairs_give_the_same_folds(splitter):
    y = (data(12) > 0.5).double()
    labels = np.arange(12) // 2 if isinstance(splitter, GroupKFold) else None
    pairs = list(splitter.split(y[:, None], y, labels))
    options = {"groups": labels, "losses": {"a": PAC2Bayes(2)}, "num_steps": 1}
    first, second = (quick(make, (y,), folds=folds, **options) for folds in (splitter, pairs))
    pd.testing.assert_frame_equal(first.pointwise, second.pointwise)
    assert len(first.pointwise) == sum(len(test) for _, test in pairs)


@pytest.mark.slow
def test_new_groups_across_folds_are_scored_from_the_prior():
    def model(group, y):
        with pyro.plate("groups", 4):
            effect = standard("effect")
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(effect[group], 1.0), obs=y)

    group, y = torch.arange(8) % 4, data(8)
    options = {"folds": 2, "groups": group, "losses": {"a": PAC2Bayes()}, "num_samples": 20_000}
    result = quick(lambda: (model, AutoNormal(model)), (group, y), from_prior=["effect"], **options)
    exact = dist.Normal(0.0, math.sqrt(2)).log_prob(y)
    np.testing.assert_allclose(result.pointwise["a"], exact, atol=0.03)

    def pooled(group, y):
        location(y)

    makes = {
        "pooled": lambda: (pooled, AutoNormal(pooled)),
        "grouped": lambda: (model, AutoNormal(model)),
    }
    result = quick(makes, (group, y), from_prior=["effect"], **options)
    np.testing.assert_allclose(result.pointwise["grouped with a"], exact, atol=0.03)
    with pytest.raises(ValueError, match="'efect', but none of the models"):
        quick(makes, (group, y), from_prior=["effect", "efect"], **options)

    with pytest.raises(ValueError, match=r"fixed test set.*folds=\[\(train_positions"):
        quick(makes, (group, y), (group, y), groups=group)
    options["folds"] = [([0, 1, 4, 5], [2, 3, 6, 7])]
    result = quick(makes, (group, y), from_prior=["effect"], **options)
    np.testing.assert_allclose(result.pointwise["grouped with a"], exact[[2, 3, 6, 7]], atol=0.03)


def wide(y, transform=lambda y: y):
    mu = standard("mu")
    with pyro.plate("cases", len(transform(y))):
        pyro.sample("outcome", dist.Normal(mu, 3.0), obs=transform(y))


def test_models_are_crossed_with_losses():
    train, test = (3 * data(60),), (3 * data(120),)
    makes = {"narrow": make, "wide": lambda: (wide, AutoNormal(wide))}
    losses = {"PAC2Bayes": PAC2Bayes(), "Trace_ELBO": PAC2Bayes(variance_weight=0)}
    result = quick(makes, train, test, losses=losses)
    assert result.reference == "narrow with Trace_ELBO" and len(result.table) == 4
    assert set(result.winners) >= {"wide with PAC2Bayes", "wide with Trace_ELBO"}
    alone = quick(makes["wide"], train, test, losses=losses).pointwise["PAC2Bayes"]
    assert result.pointwise["wide with PAC2Bayes"].tolist() == alone.tolist()


@pytest.mark.parametrize(
    ("transform", "why"), [(torch.exp, "observe other values"), (lambda y: y[1:], "6 against 5")]
)
def test_models_that_score_different_points_are_refused(transform, why):
    other = partial(wide, transform=transform)
    with pytest.raises(ValueError, match=f"'a' and 'b' score different points.*{why}"):
        quick({"a": make, "b": lambda: (other, AutoNormal(other))}, (data(),), (-data(),))


def test_a_bug_is_not_called_divergence():
    def buggy(model, guide, y):
        return {}["key"]

    result = quick(make, (data(),), (-data(),), losses={"ELBO": Trace_ELBO(), "bad": buggy})
    assert result.table.loc["bad", "status"] == "failed"
    assert "KeyError" in result.verdict and "diverged" not in result.verdict


def test_after_ctrl_c_the_finished_runs_can_be_had():
    def interrupted(model, guide, y):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match="comparison") as caught:
        quick(make, (data(),), (-data(),), losses=TWINS | {"c": interrupted})
    finished = quick(make, (data(),), (-data(),), losses=TWINS)
    pd.testing.assert_frame_equal(caught.value.comparison.pointwise, finished.pointwise)


def test_a_rows_result_does_not_depend_on_the_rows_whose_optimum_it_shares():
    losses = {
        "tempered": PAC2Bayes(4, variance_weight=0, kl_weight=20),
        "ELBO": PAC2Bayes(4, variance_weight=0),
        "ours": PAC2Bayes(4),
    }
    train, test = (3 + data(),), (2 + data(),)
    forward = compare(make, train, test, losses=losses)
    backward = compare(make, train, test, losses=dict(reversed(losses.items())))
    for name in losses:
        assert forward.pointwise[name].equals(backward.pointwise[name])
    notes = [forward.fits[name].stages.loc["optimum", "note"] for name in losses]
    assert ["shared" in note for note in notes] == [False, False, True]
