"""The whole time of a 2,000-step fit in a fresh process, with an empty compiler cache.

The clock starts after the imports.
"""

import multiprocessing
import os
import tempfile
import time

import pandas as pd
from pyro.infer.autoguide import AutoNormal

from benchmarks.common.records import write
from benchmarks.common.timing import use_one_core
from benchmarks.common.workloads import SHAPES, make_data, make_model
from pyro_pac2m import fit

STEPS, WAYS = 2000, ["fit", "fit, compiled", "NumPyro, svi.run"]


def measure(name, way):
    use_one_core()
    data, model = make_data(SHAPES[name][0], SHAPES[name][2]), make_model(name)
    if way.startswith("NumPyro"):
        from benchmarks.speed.numpyro_baseline import run_whole

        start = time.perf_counter()
        run_whole(name, data, 16, STEPS)
        return time.perf_counter() - start
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        start, options = time.perf_counter(), {"compile": "compiled" in way, "progress": False}
        fit(model, AutoNormal(model), data, num_steps=STEPS, **options)
        return time.perf_counter() - start


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [(name, way, pool.apply(measure, (name, way))) for name in SHAPES for way in WAYS]
    write("cold_start", pd.DataFrame(rows, columns=["model", "way", "seconds"]))
