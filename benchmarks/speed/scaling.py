"""Costs that could grow faster than the job, each at one size and at ten times that size."""

import time
from contextlib import ExitStack
from functools import partial

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoNormal

from benchmarks.common.records import write
from benchmarks.common.timing import repeating, use_one_core
from benchmarks.common.workloads import linear, make_data
from pyro_pac2m import PAC2Bayes, evaluate, predict


def later_step(step):
    repeating(step)(5)
    return min(repeating(step)(2) for _ in range(5)) / 2


def chunks(particles, chunk=4):
    loss, data = PAC2Bayes(particles, particle_chunk=chunk), make_data(20_000, 1, rows=10)
    return later_step(partial(loss.loss_and_grads, linear, AutoNormal(linear), *data))


def plates(count):
    def model(y):
        for index in range(count):
            with pyro.plate(f"plate_{index}", len(y)):
                z = pyro.sample(f"z_{index}", dist.Normal(0.0, 1.0))
                pyro.sample(f"y_{index}", dist.Normal(z, 1.0), obs=y)

    start = time.perf_counter()
    PAC2Bayes().loss_and_grads(model, AutoNormal(model), torch.randn(10))
    return time.perf_counter() - start


def nesting(depth):
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)), ExitStack() as stack:
            for index in range(depth - 1):
                stack.enter_context(pyro.plate(f"plate_{index}", 1))
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    return later_step(partial(PAC2Bayes().loss_and_grads, model, AutoNormal(model), torch.randn(9)))


def wrappers(rows, is_new=True):
    (x, y), loss = make_data(8, 1, rows), PAC2Bayes()

    def wrap():
        return partial(poutine.condition(linear, {"y": y}), y=None)

    model = wrap()
    guide = AutoNormal(model)
    return later_step(lambda: loss.loss_and_grads(wrap() if is_new else model, guide, x))


def scoring(function, rows):
    guide, data = AutoNormal(linear), make_data(8, 1, rows)
    guide(*data)
    return min(repeating(partial(function, linear, guide, data))(1) for _ in range(2))


#: By case: what is timed, and the smaller size.
CASES = {
    "A step with particle_chunk=4, by particles": (chunks, 32),
    "The same without chunks": (partial(chunks, chunk=None), 32),
    "The first step, by plates with a local latent": (plates, 5),
    "A step, by depth of nested plates": (nesting, 2),
    "A step with a new condition and partial each time, by rows": (wrappers, 1000),
    "The same with one model": (partial(wrappers, is_new=False), 1000),
    "evaluate, by rows": (partial(scoring, evaluate), 1000),
    "predict, by rows": (partial(scoring, predict), 1000),
}


def milliseconds(function, size):
    with pyro.get_param_store().scope():
        return 1000 * function(size)


if __name__ == "__main__":
    use_one_core()
    milliseconds(plates, 1)  # loads torch's lazy parts
    rows = [(c, n, milliseconds(f, n), milliseconds(f, 10 * n)) for c, (f, n) in CASES.items()]
    write("scaling", pd.DataFrame(rows, columns=["case", "size", "ms", "tenfold_ms"]))
