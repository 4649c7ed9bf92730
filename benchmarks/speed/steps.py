"""Times a training step beside Pyro's own losses and NumPyro's, in one run on one core."""

import argparse
import os
import tempfile
import warnings

import pandas as pd
import torch
from pyro.infer import JitTrace_ELBO, RenyiELBO, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

from benchmarks.common.records import write
from benchmarks.common.timing import race, repeating, svi_steps, use_one_core
from benchmarks.common.workloads import SHAPES, make_data, make_model
from pyro_pac2m import AutoMixture, PAC2Bayes, PACmBayes, fit

K = 16
#: By name: the loss, whether it needs the model rewritten to broadcast, and any other guide.
LOSSES = {
    "Trace_ELBO, 1 particle": (Trace_ELBO, False),
    "JitTrace_ELBO, 1 particle": (JitTrace_ELBO, False),
    "Trace_ELBO, loop": (lambda: Trace_ELBO(K), False),
    "Trace_ELBO, vectorised": (lambda: Trace_ELBO(K, vectorize_particles=True), True),
    "RenyiELBO, vectorised": (lambda: RenyiELBO(num_particles=K, vectorize_particles=True), True),
    "PAC2Bayes": (PAC2Bayes, False),
    "PACmBayes": (PACmBayes, False),
    "PACmBayes, robustness": (lambda: PACmBayes(robustness=0.03), False),
    "PACmBayes, AutoMixture": (PACmBayes, False, AutoMixture),
    "PAC2Bayes, compiled": (lambda: PAC2Bayes(compile=True), False),
}


def svi_runner(name, data, make_loss, broadcasting, guide=AutoNormal):
    model = make_model(name, broadcasting)
    return svi_steps(model, guide(model), make_loss(), data)


def fit_runner(name, data):
    model, loss = make_model(name), PAC2Bayes(compile=True)
    guide = AutoNormal(model)

    def run(count):
        result = fit(model, guide, data, loss=loss, num_steps=count, progress=False)
        return result.stages.loc["train", "seconds"]

    return run


def measure(name, rounds, with_numpyro):
    data = make_data(SHAPES[name][0], SHAPES[name][2])
    runners = {label: svi_runner(name, data, *entry) for label, entry in LOSSES.items()}
    runners["fit, compiled"] = fit_runner(name, data)
    if with_numpyro:
        from benchmarks.speed.numpyro_baseline import make_scan, make_step

        runners["NumPyro, jitted"] = repeating(make_step(name, data, K))
        runners["NumPyro, scanned"] = make_scan(name, data, K)
    # `fit` has a cost for each call, so it and its rivals get longer turns.
    table = race(runners, rounds, lambda label: 0.2 if label in LOSSES else 0.5)
    return table.assign(model=name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-numpyro", action="store_true")
    args = parser.parse_args()
    use_one_core()
    warnings.simplefilter("ignore", torch.jit.TracerWarning)
    warnings.filterwarnings("ignore", "The fit has not converged")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # so that start-up is a cold compile
        table = pd.concat([measure(name, args.rounds, not args.no_numpyro) for name in SHAPES])
    write("speed", table.rename_axis("step").reset_index())


if __name__ == "__main__":
    main()
