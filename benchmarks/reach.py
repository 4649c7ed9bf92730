"""Which engine runs each model and guide of the tests' collection and of the examples."""

import sys
import warnings
from pathlib import Path

import pandas as pd
import pyro
import torch
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal

from pyro_pac2m import PAC2Bayes
from results import write

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "examples")]


def cases():
    import bound_picture
    import data_parallel
    import ensembles
    import hierarchical
    import quickstart
    import sinusoid
    import toys
    import vae
    from zoo import ZOO

    def auto(model, *args, guide=AutoNormal):
        return model, guide(model), args

    for name, build in ZOO.items():
        pyro.clear_param_store()
        case = build()
        yield name, (case.model, case.guide, case.args)
    examples = {
        "quickstart": lambda: auto(quickstart.model, *quickstart.load()[0]),
        "hierarchical": lambda: auto(hierarchical.model, *hierarchical.load()),
        "vae": lambda: (*vae.make(), (vae.bars(10),)),
        "bound_picture": lambda: auto(
            bound_picture.model, bound_picture.FLIPS, guide=bound_picture.AutoEnsemble
        ),
        "line": lambda: auto(toys.line, *toys.line_data(5), guide=AutoMultivariateNormal),
        "sinusoid": lambda: (*sinusoid.make(), toys.sinusoid_data(10)),
        "ensembles": lambda: (*ensembles.make(), toys.two_modes_data()),
        "data_parallel": lambda: auto(
            data_parallel.Regression(), torch.randn(9, 2), torch.randn(9)
        ),
    }
    for name, build in examples.items():
        pyro.clear_param_store()
        yield f"examples/{name}", build()


def main():
    warnings.simplefilter("ignore")
    pyro.set_rng_seed(0)
    rows = [
        (name, PAC2Bayes().explain(model, guide, *args).engine)
        for name, (model, guide, args) in cases()
    ]
    table = pd.DataFrame(rows, columns=["case", "engine"])
    write("reach", table, show=False)
    print(table[table["engine"] != "vmap"], table["engine"].value_counts(normalize=True), sep="\n")


if __name__ == "__main__":
    main()
