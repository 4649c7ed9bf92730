"""Times a training step beside Pyro's own losses and NumPyro's, in one run on one core.

The contenders take many short turns, so that a machine whose speed drifts treats them alike. Each
one's mean over the turns counts.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings

import pandas as pd
import pyro
import torch
from pyro.infer import SVI, JitTrace_ELBO, RenyiELBO, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from tqdm.auto import tqdm

from pyro_pac2m import PAC2Bayes, PACmBayes, fit
from results import write
from workloads import SHAPES, make_data, make_model

K = 16
#: By name: the loss, and whether it needs the model rewritten to broadcast over particles.
LOSSES = {
    "Trace_ELBO, 1 particle": (Trace_ELBO, False),
    "JitTrace_ELBO, 1 particle": (JitTrace_ELBO, False),
    "Trace_ELBO, loop": (lambda: Trace_ELBO(K), False),
    "Trace_ELBO, vectorised": (lambda: Trace_ELBO(K, vectorize_particles=True), True),
    "RenyiELBO, vectorised": (lambda: RenyiELBO(num_particles=K, vectorize_particles=True), True),
    "PAC2Bayes": (PAC2Bayes, False),
    "PACmBayes": (PACmBayes, False),
    "PAC2Bayes, compiled": (lambda: PAC2Bayes(compile=True), False),
}


def repeating(step):
    def run(count):
        start = time.perf_counter()
        for _ in range(count):
            step()
        return time.perf_counter() - start

    return run


def svi_runner(name, data, make_loss, broadcasting):
    model = make_model(name, broadcasting)
    svi = SVI(model, AutoNormal(model), pyro.optim.Adam({"lr": 0.01}), make_loss())
    return repeating(lambda: svi.step(*data))


def fit_runner(name, data):
    model, loss = make_model(name), PAC2Bayes(compile=True)
    guide = AutoNormal(model)
    return lambda count: fit(model, guide, data, loss=loss, num_steps=count, progress=False).seconds


def measure(name, rounds, with_numpyro):
    data = make_data(SHAPES[name][0], SHAPES[name][2])
    runners = {label: svi_runner(name, data, *entry) for label, entry in LOSSES.items()}
    runners["fit, compiled"] = fit_runner(name, data)
    if with_numpyro:
        from numpyro_baseline import make_step

        runners["NumPyro, jitted"] = repeating(make_step(name, data, K))
    stores = {label: {"params": {}, "constraints": {}} for label in runners}

    def run(label, count):
        with pyro.get_param_store().scope(stores[label]):
            return runners[label](count)

    start_up = {label: run(label, 3) for label in runners}
    # `fit` has a cost for each call, so it and its rival get longer turns.
    turns = {label: 0.2 if label in LOSSES else 0.6 for label in runners}
    counts = {label: max(2, round(turns[label] / (run(label, 70) / 70))) for label in runners}
    times = {label: [] for label in runners}
    for _ in tqdm(range(rounds), desc=name):
        for label, count in counts.items():
            times[label].append(run(label, count) / count)
    step = pd.Series({label: statistics.mean(values) for label, values in times.items()})
    return pd.DataFrame({"model": name, "ms": 1000 * step, "start_up_s": pd.Series(start_up)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--no-numpyro", action="store_true")
    args = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):  # JAX has no setting for its number of threads
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", torch.jit.TracerWarning)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # so that start-up is a cold compile
        table = pd.concat([measure(name, args.rounds, not args.no_numpyro) for name in SHAPES])
    write("speed", table.rename_axis("step").reset_index())


if __name__ == "__main__":
    main()
