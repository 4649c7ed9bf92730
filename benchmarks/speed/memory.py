"""Peak memory and time against points and particles. Linux only: it reads /proc.

Each case runs in a fresh process. Memory is the peak resident size above that before the first
step, so it includes the guard's runs.
"""

import multiprocessing
import re
import time
from pathlib import Path

import pandas as pd
import pyro
import torch
from pyro.infer import SVI
from pyro.infer.autoguide import AutoNormal
from tqdm.auto import tqdm

from benchmarks.common.records import write
from benchmarks.common.workloads import Network, linear, make_data
from pyro_pac2m import PAC2Bayes, evaluate

#: What is measured, points, particles or draws, and particle_chunk.
CASES = [
    *(("linear", points, 16, None) for points in (10_000, 100_000, 1_000_000)),
    *(("linear", 100_000, particles, None) for particles in (2, 8, 64, 256)),
    *(("8-500-1 network", 10_000, 64, chunk) for chunk in (None, 4)),
    ("evaluate, linear", 100_000, 1000, None),
    ("evaluate, 8-50-1 network", 100_000, 1000, None),
    ("growth over 10,000 steps", 1000, 16, None),
    ("growth over 10,000 compiled steps", 1000, 16, None),
]


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(case, points, particles, chunk):
    torch.set_num_threads(1)
    data = make_data(8, 1, points)
    hidden = re.search(r"8-(\d+)-1", case)
    model = Network(8, int(hidden[1]), 1, batch=None) if hidden else linear
    guide, optim = AutoNormal(model), pyro.optim.Adam({"lr": 0.01})
    SVI(model, guide, optim, PAC2Bayes()).step(*make_data(8, 1, 10))  # loads torch's lazy parts
    svi = SVI(
        model, guide, optim, PAC2Bayes(particles, particle_chunk=chunk, compile="compiled" in case)
    )
    is_leak_test, is_scoring = case.startswith("growth"), case.startswith("evaluate")
    for _ in range(1100 if is_leak_test else 0):
        svi.step(*data)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, times = megabytes("VmRSS"), []
    for _ in range(10_000 if is_leak_test else 1 if is_scoring else 4):
        start = time.perf_counter()
        evaluate(model, guide, data, num_samples=particles) if is_scoring else svi.step(*data)
        times.append(time.perf_counter() - start)
    milliseconds = None if is_leak_test or is_scoring else 1000 * min(times)
    return megabytes("VmRSS" if is_leak_test else "VmHWM") - before, milliseconds


def main():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [(*case, *pool.apply(measure, case)) for case in tqdm(CASES)]
    write(
        "memory", pd.DataFrame(rows, columns=["case", "points", "particles", "chunk", "MB", "ms"])
    )


if __name__ == "__main__":
    main()
