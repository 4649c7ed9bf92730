"""Times contenders in many short turns, so that a machine whose speed drifts treats them alike."""

import os
import statistics
import time

import pandas as pd
import pyro
import torch
from pyro.infer import SVI


def use_one_core():
    if hasattr(os, "sched_setaffinity"):  # JAX has no setting for its number of threads
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)


def repeating(step):
    """A contender: a function from a number of steps to their seconds."""

    def run(count):
        start = time.perf_counter()
        for _ in range(count):
            step()
        return time.perf_counter() - start

    return run


def svi_steps(model, guide, loss, data):
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), loss)
    return repeating(lambda: svi.step(*data))


def race(contenders, rounds, seconds=lambda label: 0.2, warm_up=70):
    """Each contender's mean milliseconds per step, and the seconds of its first three steps."""
    stores = {label: {"params": {}, "constraints": {}} for label in contenders}

    def run(label, count):
        with pyro.get_param_store().scope(stores[label]):
            return contenders[label](count)

    start_up = {label: run(label, 3) for label in contenders}
    counts = dict.fromkeys(contenders, warm_up)
    for _ in range(3):  # the first runs have one-off costs, which would make the turns too short
        counts = {c: max(2, round(seconds(c) * n / run(c, n))) for c, n in counts.items()}
    times = {label: [] for label in contenders}
    for _ in range(rounds):
        for label, count in counts.items():
            times[label].append(run(label, count) / count)
    step = pd.Series({label: statistics.mean(values) for label, values in times.items()})
    return pd.DataFrame({"ms": 1000 * step, "start_up_s": pd.Series(start_up)})
