"""PACmBayes on the panel's raw columns, against a fit to standardised ones.

Both have wide priors. The raw targets keep their units too, and scores are brought to the same.
A mean-field guide is another family once the columns are centred, so "centred" columns, which keep
their units, tell that difference from the optimiser's.
"""

import warnings
from functools import partial

import pyro
import torch
from pyro.infer.autoguide import AutoNormal

from benchmarks.common.panel_data import SETS, load, model
from benchmarks.common.records import resume
from pyro_pac2m import PACmBayes, fit


def run(name, columns):
    family, is_raw = SETS[name][0], columns != "standardised"
    train, test = load(name, 0, standardise=not is_raw)
    if columns == "centred":
        middle = train[0].mean(0) * (torch.arange(train[0].shape[1]) > 0)
        train, test = ((x - middle, *rest) for x, *rest in (train, test))
    unit = {"normal": train[1].std(correction=0), "exponential": train[1].mean()}.get(family)
    unit = unit if is_raw and unit else torch.ones(())
    width = 100.0 * (unit.item() if family == "normal" else 1.0)
    regression = partial(model, family=family, widths=(width, 10.0))
    pyro.clear_param_store()
    options = {"loss": PACmBayes(), "seed": 0, "progress": False}
    result = fit(regression, AutoNormal(regression), train, **options)
    mlpd = result.evaluate(test, num_samples=4000, seed=0).mlpd + unit.log().item()
    return [{"mlpd": mlpd, "steps": len(result.history), "converged": result.converged}]


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    names = [name for name, (*_, is_of_panel) in SETS.items() if is_of_panel]
    jobs = [
        {"name": name, "columns": c} for c in ("standardised", "raw", "centred") for name in names
    ]
    print(resume("raw_panel", jobs, run).pivot(index="name", columns="columns"))


if __name__ == "__main__":
    main()
