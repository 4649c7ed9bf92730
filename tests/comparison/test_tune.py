"""tune starts from its first row, and leaves it only on clear evidence."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal

from pyro_pac2m import PAC2Bayes, PAC2Warning, PACmBayes, compare, tune
from pyro_pac2m.tools.comparison import runs
from pyro_pac2m.tools.comparison.evidence import paired
from pyro_pac2m.tools.comparison.runs import Row
from pyro_pac2m.tools.comparison.tune import _choose
from zoo import standard

QUICK = {"num_steps": 50, "lr": 0.2, "final_lr": 0.02, "num_samples": 200, "folds": 2}
pytestmark = pytest.mark.filterwarnings("ignore:More draws")


def model(x, y):
    mean = standard("slope") * x + standard("bias")
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def make():
    return model, AutoNormal(model)


def line(noise, rows=300):
    x = torch.randn(rows)
    return x, x + noise * torch.randn(rows)


def losses():
    return {"ELBO": PAC2Bayes(variance_weight=0), "blend": PACmBayes(elbo_weight=0.1)}


@pytest.mark.parametrize(("noise", "choice"), [(1.0, "ELBO"), (2.5, "blend")])
@pytest.mark.slow
def test_it_leaves_the_first_row_only_for_a_clear_gain(noise, choice):
    result = tune(make, line(noise), losses=losses(), **QUICK)
    assert result.choice == choice and set(result.comparison.table.index) == {"ELBO", "blend"}
    test = line(noise, 1000)
    best = dist.Normal(test[0], noise).log_prob(test[1]).mean()
    loaded = pickle.loads(pickle.dumps(result))
    assert loaded.evaluate(test).mlpd == pytest.approx(float(best), abs=0.06)
    assert choice in repr(loaded) and not len(pyro.get_param_store())


@pytest.mark.slow
def test_it_picks_robustness_under_outliers():
    x, y = line(1.0)
    y[:3] += 40
    blends = {r: PACmBayes(elbo_weight=0.1, robustness=r) for r in (0.0, 0.03)}
    assert tune(make, (x, y), losses=blends, **QUICK).choice == 0.03


def test_a_robust_loss_and_its_rivals_are_ranked_on_the_same_points():
    # Both pay for a few far points, and "plain" is ahead on every point.
    gains = np.r_[np.full(4, -10.0), np.ones(196)]
    scores = pd.DataFrame({"first": 0 * gains, "robust": gains, "plain": gains + 0.05})
    evidence = SimpleNamespace(
        table=scores.T,
        pointwise=scores,
        harm=lambda name: None,
        difference=lambda a, b, trimmed: paired(scores[a], scores[b], None, 0.0, trimmed),
    )
    rows = {
        name: Row(None, make, PAC2Bayes(robustness=0.03 * (name == "robust"))) for name in scores
    }
    assert _choose(evidence, rows) == "plain"


@pytest.mark.slow
def test_by_default_it_makes_19_fits_and_the_last_on_all_rows(monkeypatch):
    sizes, run_job = [], runs.run_job

    def noted(job, *options):
        result = run_job(job, *options)
        sizes.append(len(result.loss.stepper.summands.weight))
        return result

    monkeypatch.setattr(runs, "run_job", noted)
    tune(make, line(1.0, 30), num_steps=1, num_samples=10)
    assert sizes == [20] * 18 + [30]


def test_it_names_bad_arguments():
    with pytest.raises(TypeError, match="folds="):
        tune(make, line(1.0), test=line(1.0))
    with pytest.raises(TypeError, match="such as losses and seeds, not seed"):
        tune(make, line(1.0), seed=0)
    with pytest.raises(TypeError, match="fresh .model, guide."):
        tune(model, line(1.0))


@pytest.mark.filterwarnings("ignore:More draws")
def test_the_last_fit_has_the_settings_of_the_folds():
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            for name in ("y", "twice"):
                pyro.sample(name, dist.Normal(mu, 1.0), obs=y)

    y, options = (torch.arange(6.0),), {"num_steps": 3, "lr": 0.3, "seeds": [7]}
    options |= {"losses": {"only": PACmBayes(4)}, "data_sites": ["y"], "num_samples": 9}
    with pytest.warns(PAC2Warning, match="num_particles sets the default losses only"):
        result = tune(lambda: (model, AutoNormal(model)), y, folds=2, num_particles=4, **options)
    twin = compare(lambda: (model, AutoNormal(model)), y, (-y[0],), **options).fits["only"]
    assert result.history.equals(twin.history)
    assert result.evaluate(y, seed=0).elpd == twin.evaluate(y, seed=0).elpd


def test_a_row_with_an_infinite_density_is_not_chosen():
    scores = pd.DataFrame({"first": np.r_[np.inf, np.ones(99)], "sound": np.zeros(100)})
    evidence = SimpleNamespace(
        table=scores.T,
        pointwise=scores,
        harm=lambda name: None,
        difference=lambda a, b, trimmed: paired(scores[a], scores[b], None, 0.0, trimmed),
    )
    assert _choose(evidence, dict.fromkeys(scores, Row(None, make, PAC2Bayes()))) == "sound"
