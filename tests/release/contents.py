"""What a stored object holds, as plain data that no random stream enters.

Run as a script, with the release that wrote a folder's files on the path, this records them:

    PYTHONPATH=CHECKOUT:tests python -m release.contents tests/release/format_3
"""

import json
import pickle
import sys
import warnings
from pathlib import Path

import pyro
import torch
from torch import nn

from release.programs_2 import table
from release.programs_3 import OfNetwork, of_top_level
from release.programs_4 import of_converted
from zoo import data, regression

SETTINGS = """
    num_particles kl_weight robustness tight variance_weight log_max elbo_weight mean_weight
    data_plates data_sites particle_chunk compile
"""
SCORES = "elpd mlpd se mcse mc_bias coverage_50 coverage_90 width_50 width_90 crps rmse mae bias"
LOG_LIK = -torch.arange(12.0, dtype=torch.float64).reshape(4, 3).sqrt()


def numbers(*items):
    return [x for item in items for x in torch.as_tensor(item).double().reshape(-1).tolist()]


def frame(found):
    values = found.select_dtypes(["number", "bool"]).to_numpy(float).copy()
    return [*map(str, found.index[:5]), *map(str, found.columns), *numbers(values)]


def of_loss(loss):
    settings = [str(getattr(loss, name, None)) for name in SETTINGS.split()]
    return [type(loss).__name__, *settings, *numbers(*loss.terms or (), loss.bound(LOG_LIK))]


def of_module(module):
    state = dict(sorted(module.state_dict().items()))
    return [*state, *numbers(*state.values())]


def of_fit(fit):
    """Under ``rough`` is what its methods answer, from so many draws that any seed will do."""
    model = getattr(fit.model, "__wrapped__", fit.model)
    has_features = model in (regression, of_top_level, of_converted) or isinstance(model, OfNetwork)
    rows = table("ba") if has_features else (data(),)
    options = {"past": rows, "num_samples": 20_000, "observed": "draw", "eval_mode": True}
    draws = fit.predict(rows, return_sites=["y"], **options)["y"]
    found = {"history": frame(fit.history), "loss": of_loss(fit.loss)}
    found |= {"facts": [fit.converged, fit.seconds, str(fit.choice)]}
    found |= {"rough": numbers(draws.mean(0), draws.std(0))}
    with pyro.get_param_store().scope():
        if hasattr(fit.guide, "state_dict"):
            found["guide"] = of_module(fit.guide)
    return found | ({"comparison": contents(fit.comparison)} if fit.comparison else {})


def of_comparison(found):
    return {
        "table": frame(found.table),
        "pointwise": frame(found.pointwise[:10]),
        "facts": [len(found.history), found.best, found.reference, *found.winners],
        "fits": {name: of_fit(fit) for name, fit in found.fits.items()},
    }


READERS = {
    "list": lambda losses: [x for loss in losses for x in of_loss(loss)],
    "Terms": lambda terms: numbers(*terms),
    "Explanation": lambda e: [e.num_points, e.total_weight, e.engine, *e.sites.to_numpy().flat],
    "Evaluation": lambda e: [
        *(getattr(e, name) for name in SCORES.split()),
        *numbers(e.pointwise),
        *frame(e.calibration),
    ],
    "Diagnosis": lambda d: [*frame(d.table), *frame(d.worst_points), *d.suspects, d.verdict],
    "Fit": of_fit,
    "Comparison": of_comparison,
}


def contents(item):
    return of_module(item) if isinstance(item, nn.Module) else READERS[type(item).__name__](item)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore")
    for folder in map(Path, sys.argv[1:]):
        paths = sorted(folder.glob("*.pickle"))
        record = {path.stem: contents(pickle.loads(path.read_bytes())) for path in paths}
        (folder / "contents.json").write_text(json.dumps(record) + "\n")
