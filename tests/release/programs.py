"""Programs written against the first release, and the objects that they store.

Run as a script, with a release on the path, this writes that release's numbers and files:

    PYTHONPATH=CHECKOUT:tests python -m release.programs tests/release/format_1

The stored objects name `zoo.location`, so that must stay as it is.
"""

import json
import pickle
import sys
import warnings
from functools import partial
from pathlib import Path

import pyro
import torch
from pyro.infer import SVI
from pyro.infer.autoguide import AutoNormal
from pyro.optim import Adam
from torch.utils.data import DataLoader, TensorDataset

from pyro_pac2m import AutoEnsemble, PAC2Bayes, PACmBayes, compare, evaluate, fit, log_likelihood
from zoo import ZOO, data, location, location_guide, regression

QUICK = {"num_steps": 12, "lr": 0.1, "final_lr": 0.05, "progress": False}
LOSSES = {
    "PAC2Bayes": partial(PAC2Bayes, 4, kl_weight=0.5, variance_weight=2.0),
    "PACmBayes": partial(PACmBayes, 4),
    "loop": partial(PAC2Bayes, 3, vectorize_particles=False, tight=False),
    "chunks": partial(PACmBayes, 5, particle_chunk=2),
}
IDIOMS = ["minibatch", "vae", "subsampled_bernoulli", "enumerated_mixture", "Beta_guide"]


def train(idiom, loss):
    case = ZOO[idiom]()
    svi = SVI(case.model, case.guide, Adam({"lr": 0.1}), LOSSES[loss]())
    return [svi.step(*case.args) for _ in range(3)]


def fit_and_score():
    guide, rows = AutoNormal(regression), (data(20, 2), data(20))
    history = fit(regression, guide, rows, seed=1, **QUICK).history
    result = evaluate(regression, guide, rows, num_samples=300)
    matrix = log_likelihood(regression, guide, rows, num_samples=2, seed=3)
    scores = [result.elpd, result.mcse, result.crps, result.coverage_90, result.width_50]
    return [*history.to_numpy().ravel().tolist(), *scores, *matrix[:, 0].tolist()]


def make_comparison(train, **options):
    return compare(
        lambda: (location, AutoNormal(location)), train, num_samples=50, **QUICK, **options
    )


def compare_on(train, **options):
    table = make_comparison(train, **options).table.sort_index()
    return table[["elpd", "se", "dse", "mcse", "crps"]].to_numpy().ravel().tolist()


PROGRAMS = {
    **{f"{idiom}, {loss}": partial(train, idiom, loss) for idiom in IDIOMS for loss in LOSSES},
    "fit and score": fit_and_score,
    "folds": lambda: compare_on((3 * data(24),), folds=2, groups=list(range(12)) * 2),
    "loader": lambda: compare_on(
        DataLoader(TensorDataset(3 * data(24)), 8, shuffle=True), test=(data(9),), seeds=2
    ),
}


def run(name):
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return PROGRAMS[name]()


def seeded_loss(loss, guide):
    pyro.set_rng_seed(0)
    return loss.loss(location, guide, data())


def store(folder):
    """Write one object of each kind, and return what each of them showed."""
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    ensemble = AutoEnsemble(location, 3)
    loss = PAC2Bayes(4, tight=False, log_max=1.0, kl_weight=0.5, data_sites=["y"], particle_chunk=2)
    trained = fit(location, ensemble, (data(),), loss=loss, **QUICK)
    pyro.get_param_store().save(folder / "param_store.pt")
    torch.save(ensemble.state_dict(), folder / "state_dict.pt")
    evaluation = trained.evaluate((data(9),), num_samples=30, seed=0)
    comparison = make_comparison((3 * data(120),), folds=2, groups=list(range(40)) * 3)
    losses = [loss, PACmBayes(3, compile=True), PAC2Bayes(variance_weight=0.5)]
    shown = {
        "ensemble": seeded_loss(loss, ensemble),
        "losses": [seeded_loss(each, location_guide) for each in losses],
        "terms": [float(term) for term in loss.terms],
        "elpd": evaluation.elpd,
        "crps": evaluation.crps,
        "calibration": evaluation.calibration["observed"].tolist(),
        "table": comparison.table.select_dtypes("number").dropna(axis=1).to_dict(),
        "winners": comparison.winners,
        "refit": comparison.fits["PACmBayes"].evaluate((data(9),), seed=0).elpd,
    }
    objects = {
        "losses": losses,
        "terms": loss.terms,
        "explanation": loss.explain(location, ensemble, data()),
        "guide": ensemble,
        "fit": trained,
        "evaluation": evaluation,
        "comparison": comparison,
    }
    for name, item in objects.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(item))
    return shown


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    target = Path(sys.argv[1])
    record = {"numbers": {name: run(name) for name in PROGRAMS}, "stored": store(target)}
    (target / "record.json").write_text(json.dumps(record, indent=1) + "\n")
