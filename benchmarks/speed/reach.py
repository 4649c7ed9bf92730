"""Which engine runs each model and guide of the tests' collection."""

import warnings

import pandas as pd
import pyro

from benchmarks.common.records import write
from pyro_pac2m import PAC2Bayes
from tests.zoo import ZOO


def engine_of(name):
    pyro.clear_param_store()
    case = ZOO[name]()
    return PAC2Bayes().explain(case.model, case.guide, *case.args).engine


def main():
    warnings.simplefilter("ignore")
    pyro.set_rng_seed(0)
    rows = [(name, engine_of(name)) for name in ZOO]
    table = pd.DataFrame(rows, columns=["case", "engine"])
    write("reach", table, show=False)
    print(table[table["engine"] != "vmap"], table["engine"].value_counts(normalize=True), sep="\n")


if __name__ == "__main__":
    main()
