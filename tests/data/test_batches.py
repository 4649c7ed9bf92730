"""Data as people hold them give the result of clean data, or a message that names the cause."""

import gc
import itertools
import weakref
from collections import UserDict

import numpy as np
import pandas as pd
import polars
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from pyro_pac2m import PAC2Warning, compare, evaluate, fit
from pyro_pac2m._runtime.reachable import Reachable
from pyro_pac2m.data import batches
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.table import Table
from zoo import data, location, location_guide, regression, standard

QUICK = {"num_steps": 3, "lr": 0.5, "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore:More draws")


def frames():
    x = pd.DataFrame(data(8, 2).numpy(), columns=["a", "b"])
    return x, 3 * x["a"] - x["b"]


def make():
    return regression, AutoNormal(regression)


def test_columns_in_another_order_are_matched():
    x, y = frames()
    trained, swapped = fit(*make(), (x, y), **QUICK), x[["b", "a"]]
    want = trained.evaluate((x, y), seed=0).elpd
    assert trained.evaluate((swapped, y), seed=0).elpd == want
    assert trained.evaluate({"x": swapped, "y": y}, seed=0).elpd == want
    assert evaluate(trained.model, trained.guide, (swapped, y), seed=0).elpd == want
    first, second = (compare(make, (x, y), (t, -y), num_samples=9, **QUICK) for t in (x, swapped))
    pd.testing.assert_frame_equal(first.pointwise, second.pointwise)
    torch.testing.assert_close(*(batch.args for batch in Batches([(x, y), (swapped, y)])))


def test_other_columns_are_named():
    x, y = frames()
    trained = fit(*make(), (x, y), **QUICK)
    for columns in (["b", "c"], ["a"]):
        with pytest.raises(ValueError, match=r"data\[0\] has other columns.*lacks"):
            trained.evaluate((x.assign(c=1.0)[columns], y))
    with pytest.warns(PAC2Warning, match="matched by position"):
        trained.evaluate((x.set_axis(["A", "B"], axis=1), y))


@pytest.mark.parametrize(("trained", "given"), [("aab", "ab"), ("aab", "aba"), ("ab", "aab")])
def test_columns_that_share_a_name_are_not_matched_by_it(trained, given):
    first, second = (pd.DataFrame([range(len(c))], columns=list(c)) for c in (trained, given))
    with pytest.raises(ValueError, match="several are called 'a'"):
        list(Batches([(first,), (second,)]))
    in_the_same_order = list(Batches([(first,), (first + 1,)]))[1]
    assert in_the_same_order.args[0].tolist() == (first + 1).to_numpy().tolist()


def test_complex_columns_are_refused_and_not_cut_to_their_real_parts():
    with pytest.raises(TypeError, match=r"data\[0\] holds complex numbers"):
        Batches((pd.Series([1 + 2j, 3]),))


@pytest.mark.parametrize("container", [np.asarray, pd.Series])
def test_numbers_beyond_a_tensors_range_are_refused_and_the_cures_work(container, float32):
    ids = container(np.array([2**63, 1], np.uint64))
    with pytest.raises(ValueError, match=r"data\[0\] holds integers that are too large"):
        Batches((ids,))
    assert Batches((pd.factorize(ids)[0],)).single.args[0].tolist() == [0, 1]
    assert Batches((ids.astype(float),)).single.args[0].tolist() == [2.0**63, 1]

    assert Batches((container([np.inf, 1.0]),)).single.args[0].tolist() == [np.inf, 1]
    with pytest.raises(ValueError, match=r"holds 1e\+40"):
        Batches((container([-1e40, 1.0]),))
    torch.set_default_dtype(torch.float64)
    assert Batches((container([-1e40, 1.0]),)).single.args[0].tolist() == [-1e40, 1]


def test_indexes_that_disagree_are_named_and_both_cures_work():
    x, y = frames()
    x = x.sort_values("a")
    with pytest.raises(ValueError, match=r"data\[0\] and data\[1\].*not the same index"):
        Batches((x, y))
    assert Batches((x, y.loc[x.index])).single.args[1].tolist() == (3 * x["a"] - x["b"]).tolist()
    Batches((x, y.to_numpy()))


def test_a_masked_array_is_refused_and_the_cure_works():
    def model(y, seen):
        mu = standard("mu")
        with pyro.plate("rows", len(y)), poutine.mask(mask=seen):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    y = np.ma.masked_equal([0.1, -999.0, 0.3], -999.0)
    with pytest.raises(ValueError, match=r"data\[0\] is a masked array"):
        evaluate(location, location_guide, (y,))
    cured = evaluate(model, location_guide, (y.filled(0), ~y.mask), seed=0)
    assert cured.elpd == evaluate(location, location_guide, (y[[0, 2]],), seed=0).elpd


def logistic(x, y):
    logits = x @ standard("weight", 2)
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


@pytest.mark.parametrize("dtype", [bool, int])
def test_a_boolean_or_integer_target(dtype):
    x, y = frames()
    results = []
    for target in ((y > 0).astype(dtype), (y > 0).astype(float)):
        pyro.clear_param_store()
        trained = fit(logistic, AutoNormal(logistic), (x, target), seed=0, **QUICK)
        results.append(trained.evaluate((x, target), seed=0))
    assert (results[0].elpd, results[0].accuracy) == (results[1].elpd, results[1].accuracy)
    with pytest.raises(RuntimeError, match=r"data\[1\] holds (bool|int64).*float64"):
        fit(logistic, AutoNormal(logistic), (x, (y > 0).astype(dtype)), loss=Trace_ELBO(), **QUICK)


@pytest.mark.parametrize("run", ["fit", "evaluate", "compare"])
@pytest.mark.parametrize(
    ("held", "message"),
    [
        (lambda x: x.to_numpy().tolist(), r"\[0\] is a list.*numpy.array"),
        (lambda x: polars.DataFrame(x.to_dict("list")), r"\[0\] is a polars object.*to_numpy"),
    ],
)
def test_lists_and_polars_frames_are_named(run, held, message):
    x, y = frames()
    with pytest.raises((AttributeError, TypeError), match=message):
        if run == "compare":
            compare(make, (held(x), y), folds=2, **QUICK)
        else:
            {"fit": fit, "evaluate": evaluate}[run](*make(), (held(x), y))


@pytest.mark.parametrize("library", [pd, polars])
@pytest.mark.slow
def test_a_model_can_read_a_frame(library):
    def model(table):
        location(torch.tensor(table["a"].to_list()))

    table = library.DataFrame(frames()[0].to_dict("list"))
    if library is pd:
        with pytest.raises((IndexError, TypeError), match="convert=False"):
            fit(model, location_guide, (table,), **QUICK)
    trained = fit(model, location_guide, (table,), convert=False, **QUICK)
    want = evaluate(location, location_guide, (frames()[0]["a"],), seed=0).elpd
    assert trained.evaluate((table,), seed=0).elpd == want and not trained.convert
    options = {"folds": 2, "convert": False, "num_samples": 9}
    assert (
        len(compare(lambda: (model, location_guide), (table,), **options, **QUICK).pointwise) == 8
    )


@pytest.mark.parametrize("library", [pd, polars])
def test_the_search_for_state_stays_out_of_a_frames_library(library):
    assert len(Reachable([library.DataFrame({"a": [1.0]})]).objects) < 10


def test_a_bug_in_the_model_stays_the_models():
    with pytest.raises(AttributeError, match="nonsense'$"):
        fit(lambda x, y: x.nonsense, lambda x, y: None, frames(), **QUICK)


def test_a_generator_is_kept_and_an_endless_one_is_not(monkeypatch):
    monkeypatch.setattr(batches, "MOST_KEPT_BYTES", 100_000)

    def numbers(count):
        return Batches((torch.full((3,), i),) for i in itertools.islice(itertools.count(), count))

    assert [int(b.args[0][0]) for b in itertools.islice(numbers(9).epochs(0), 18)] == [
        *range(9)
    ] * 2
    stream = numbers(None).epochs(None)
    seen = [weakref.ref(batch.args[0]) for batch in itertools.islice(stream, 100)]
    gc.collect()
    assert sum(ref() is not None for ref in seen) <= 2
    with pytest.raises(ValueError, match="too large to keep for another pass"):
        list(itertools.islice(numbers(50).epochs(0), 51))


def test_converted_data_go_to_the_default_device():
    given = frames()
    with torch.device("meta"):
        assert all(tensor.is_meta for tensor in Batches(given).single.args)


def test_the_cures_for_group_labels_and_for_a_list_of_arguments():
    labels, y = pd.Series(["b", None, "a"], name="school"), np.ones(3)
    with pytest.raises(TypeError, match=r"factorize\(labels, use_na_sentinel=False\)"):
        Batches((labels, y), "data", True)
    arguments = [pd.factorize(labels, use_na_sentinel=False)[0], y]
    with pytest.raises(TypeError, match=r"pass tuple\(data\)"):
        Batches(arguments, "data", True)
    index = Batches(tuple(arguments), "data", True).single.args[0]
    assert index.tolist() == [0, 1, 2]


def test_any_mapping_is_keyword_arguments():
    x, y = frames()
    trained = fit(*make(), [UserDict(x=x, y=y)], **QUICK)
    want = trained.evaluate((x, y), seed=0).elpd
    assert trained.evaluate(UserDict(y=y, x=x), seed=0).elpd == want
    with pytest.raises(TypeError, match="keyword arguments.*put it in a tuple"):
        fit(location, location_guide, UserDict(table=y), **QUICK)


def test_the_training_data_set_the_order_of_the_columns():
    x, y = frames()
    swapped = x[["b", "a"]]
    assert Batches((x, swapped)).single.args[1].tolist() == swapped.to_numpy().tolist()
    scores = []
    for train, held in [((x, y), (x, y)), ([(x, y)], {"x": swapped, "y": y})]:
        pyro.clear_param_store()
        trained = fit(*make(), train, validation=held, seed=0, **QUICK)
        scores.append([*trained.history["validation"], *trained.guide.median()["weight"]])
    assert scores[0] == scores[1]
    with pytest.raises(ValueError, match=r"data\['x'\] has other columns"):
        trained.evaluate({"x": swapped.rename(columns={"a": "c"}), "y": y})


@pytest.mark.parametrize("run", ["fit", "batches", "auto", "validation", "evaluate", "compare"])
@pytest.mark.parametrize(("argument", "column"), [(0, "b"), (1, "outcome")])
def test_a_missing_value_is_located(run, argument, column):
    x, y = (part.set_axis(list("stuvwxyz")) for part in frames())
    clean, table = (x, y), x.assign(outcome=y)
    table.loc["v", column] = np.nan
    held = table[["a", "b"]], table["outcome"]
    calls = {
        "fit": lambda: fit(*make(), held, **QUICK),
        "batches": lambda: fit(*make(), [clean, held], **QUICK),
        "auto": lambda: fit(*make(), held, num_steps="auto"),
        "validation": lambda: fit(*make(), clean, validation=held, **QUICK),
        "evaluate": lambda: fit(*make(), clean, **QUICK).evaluate(held),
        "compare": lambda: compare(make, held, folds=2, **QUICK),
    }
    name = {"validation": "validation", "compare": "train"}.get(run, "data")
    with pytest.raises(ValueError, match=rf"{name}\[{argument}\].*column '{column}', row 'v'"):
        calls[run]()


def test_an_infinite_value_is_located():
    x, y = frames()
    x.iloc[3, 0] = -np.inf
    with pytest.raises((ValueError, FloatingPointError), match="infinite value in column 'a'"):
        fit(*make(), (x, y))


@pytest.mark.parametrize("run", [fit, evaluate])
def test_an_empty_batch_is_named(run):
    x, y = frames()
    with pytest.raises(Exception, match=r"data\[0\] has no rows"):
        run(*make(), (x[:0], y[:0]))


def test_validation_data_of_the_wrong_width_change_nothing():
    x, y = (part.to_numpy() for part in frames())
    model, guide = make()
    with pytest.raises(ValueError, match=r"validation.*\(8, 1\).*\(8, 2\)"):
        fit(model, guide, (x, y), validation=(x[:, :1], y), **QUICK)
    assert guide.median()["weight"].tolist() == [0, 0]


def test_nullable_arrays_become_tensors():
    whole, gappy = Batches((pd.array([1, 2]), pd.array([1.5, None]))).single.args
    assert whole.dtype is torch.long and gappy.isnan().tolist() == [False, True]


def test_values_that_float32_would_merge_are_named_and_both_cures_work(float32):
    table = pd.DataFrame({"one": 1.0, "year": 2000.0 + np.arange(20), "at": 1.7e9 + np.arange(20)})
    with pytest.warns(PAC2Warning, match="column 'at', has 20 different values.*float32"):
        Batches(table)
    assert len(Batches(table - table.min()).single.args[0][:, 2].unique()) == 20
    torch.set_default_dtype(torch.float64)
    assert len(Batches(table).single.args[0][:, 2].unique()) == 20


def test_a_distributed_sampler_gets_its_epoch():
    rows = TensorDataset(torch.arange(20))
    sampler = DistributedSampler(rows, num_replicas=2, rank=0)
    stream = Batches(DataLoader(rows, 10, sampler=sampler)).epochs(0)
    seen = [next(stream).args[0].tolist() for _ in range(3)]
    stream.close()
    assert sampler.epoch == 0
    for epoch, batch in enumerate(seen):
        sampler.set_epoch(epoch)
        assert batch == list(sampler)


class Spy:
    def split(self, positions, values, groups):
        self.values, self.groups = values, groups
        return [(slice(4), slice(4, None))]


@pytest.mark.parametrize("shape", [(8,), (8, 1)])
def test_a_splitter_gets_the_observed_values(shape):
    def model(y, other):
        location(y.reshape(-1))

    y, spy = data(8).reshape(shape), Spy()
    compare(lambda: (model, location_guide), (y, data(8) + 9), folds=spy, num_samples=9, **QUICK)
    assert spy.values.tolist() == pytest.approx(y.flatten().tolist())


@pytest.mark.parametrize("form", ["shuffled", "longer", "name"])
def test_a_splitter_gets_each_rows_own_label(form):
    x, y = frames()
    x["a"], spy = [2020, 2020, 1999, 1999, 7, 7, 8, 8], Spy()
    longer = pd.concat([pd.Series({99: 1}), x["a"]])
    groups = {"shuffled": x["a"][::-1], "longer": longer, "name": "a"}[form]
    compare(make, (x, y), folds=spy, groups=groups, num_samples=9, **QUICK)
    assert spy.groups.tolist() == x["a"].tolist()
    with pytest.raises(ValueError, match="groups='school' is no column"):
        compare(make, (x, y), folds=2, groups="school")


@pytest.mark.parametrize("seed", range(5))
def test_a_column_is_matched_to_the_rows_by_index_however_they_are_batched(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.normal(size=30), "g": np.arange(30)}, list(map(str, range(30))))
    rows = frame.sample(20, replace=bool(seed % 2), random_state=seed)
    for source in ((rows[["x"]],), [(rows[["x"]][:7],), (rows[["x"]][7:],)]):
        table = Table(Batches(source))
        assert table.index(20).equals(rows.index)
        for given in (frame["g"], frame["g"][::-1], rows["g"], rows["g"].to_numpy()):
            assert table.column("groups", given, 20).iloc[:, 0].tolist() == rows["g"].tolist()
        with pytest.raises(ValueError, match=r"another index.*groups.to_numpy\(\)"):
            table.column("groups", rows["g"].reset_index(drop=True), 20)


def test_batches_that_were_split_along_another_axis_are_refused():
    def model(x, y=None):
        slope = standard("slope")
        with pyro.plate("time", len(x), dim=-2), pyro.plate("series", x.shape[1]):
            pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)

    x = torch.randn(5, 8)
    result = fit(model, AutoNormal(model), (x, x), num_steps=1)
    with pytest.raises(ValueError, match="joined along their first axis"):
        result.predict([(part,) for part in x.split(4, 1)], num_samples=2)
    assert result.predict([(part,) for part in x.split(3)], num_samples=2)["y"].shape == (2, 5, 8)
