"""Times compare and tune against one fit, in this checkout and in that of an earlier release.

    python -m benchmarks.speed.comparing --earlier PATH

The two take turns, each in a process of its own, so that a drift in the machine's speed treats
them alike. The earlier one runs this very file, which therefore uses only names that it has too.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
from pyro.infer.autoguide import AutoNormal

import pyro_pac2m
from benchmarks.common.records import write
from benchmarks.common.timing import use_one_core
from pyro_pac2m import compare, fit, tune

ROWS, COLUMNS = 1000, 10
HERE = Path(__file__).resolve()


def model(x, y=None):
    weight = pyro.sample("weight", dist.Normal(0.0, 3.0).expand([COLUMNS]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Poisson((x @ weight).exp()), obs=y)


def make():
    return model, AutoNormal(model)


def counts():
    """Training and test data, which vary more than a Poisson allows."""
    rng = np.random.default_rng(0)
    weight = np.r_[1.0, 0.5 * rng.normal(size=COLUMNS - 1) / np.sqrt(COLUMNS)]
    x = np.c_[np.ones(2 * ROWS), rng.normal(size=(2 * ROWS, COLUMNS - 1))]
    y = rng.poisson(np.exp(x @ weight) * rng.gamma(2.0, 0.5, 2 * ROWS)).astype(float)
    return (x[:ROWS], y[:ROWS]), (x[ROWS:], y[ROWS:])


def seconds_of_calls():
    """The processor's time for each call with its defaults, in whichever release was imported."""
    use_one_core()
    train, test = counts()

    def one_fit():
        pyro.clear_param_store()
        return fit(*make(), train, seed=0, progress=False)

    trained = one_fit()
    calls = {
        "fit": one_fit,
        "evaluate": lambda: trained.evaluate(test),
        "compare": lambda: compare(make, train, test, progress=False),
        "tune": lambda: tune(make, train, progress=False),
    }
    calls["compare"]()  # the first call of each loss loads more of torch
    seconds = {}
    for name, call in calls.items():
        start = time.process_time()
        call()
        seconds[name] = time.process_time() - start
    return seconds


def in_checkout(checkout):
    """One round, in a process that imports the package from there."""
    program = f"import runpy; runpy.run_path({str(HERE)!r})['report']()"
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=checkout, env=environment)
    package, seconds = json.loads(output.splitlines()[-1])
    if not Path(package).resolve().is_relative_to(checkout):
        raise RuntimeError(f"{checkout} holds no pyro_pac2m, so {package} was timed.")
    return seconds


def report():
    print(json.dumps([pyro_pac2m.__file__, seconds_of_calls()]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--earlier", type=Path, help="a checkout of the release to time as well")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    checkouts = {"earlier": args.earlier.resolve()} if args.earlier else {}
    checkouts["this"] = HERE.parents[2]
    rounds = [
        {"release": release} | in_checkout(checkout)
        for _ in range(args.rounds)
        for release, checkout in checkouts.items()
    ]
    write("comparing", pd.DataFrame(rounds).groupby("release", as_index=False).median())


if __name__ == "__main__":
    main()
