"""The paper's Fashion-MNIST tasks at its own settings: 20 hidden units, 2 particles, 100 epochs.

DIR holds the four IDX files of Fashion-MNIST (Xiao, Rasul and Vollgraf), as Debian's
dataset-fashion-mnist installs them.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoDelta, AutoNormal

from benchmarks.common.records import resume, summarise
from pyro_pac2m import AutoEnsemble, PAC2Bayes, PACmBayes, compare

BATCH, HIDDEN, VALIDATION = 100, 20, 10_000
# The larger an image's log-likelihood, the larger the weight at which the KL begins to matter.
KL_WEIGHTS = {
    "classification": [0.3, 1.0, 3.0],
    "binary pixels": [0.1, 1.0, 10.0, 100.0],
    "normal pixels": [1e2, 1e4, 1e5, 1e6],
}
LIKELIHOODS = {
    "classification": lambda output: dist.Categorical(logits=output),
    "binary pixels": lambda output: dist.Bernoulli(logits=output).to_event(1),
    "normal pixels": lambda output: dist.Normal(output, 1 / 255).to_event(1),
}


def load(folder, part, task):
    def read(kind, header):
        with gzip.open(Path(folder, f"{part}-{kind}-ubyte.gz")) as file:
            return torch.tensor(np.frombuffer(file.read(), np.uint8, offset=header))

    images = read("images-idx3", 16).reshape(-1, 784)
    if task == "classification":
        return images / 255, read("labels-idx1", 8).long()
    top, bottom = images[:, :392], images[:, 392:]
    return top / 255, (bottom >= 128).float() if task == "binary pixels" else bottom / 255


class Shuffled:
    """As a shuffling DataLoader, without its cost for each row."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return ((self.x[rows], self.y[rows]) for rows in torch.randperm(len(self.x)).split(BATCH))


def make_model(task, activation, train_size):
    def layer(name, x, outputs):
        prior = dist.Normal(0.0, 1.0)
        weight = pyro.sample(f"{name}_weight", prior.expand([outputs, x.shape[1]]).to_event(2))
        return x @ weight.T + pyro.sample(f"{name}_bias", prior.expand([outputs]).to_event(1))

    def model(x, y):
        hidden = activation(layer("first", x, HIDDEN))
        output = layer("second", hidden, 10 if task == "classification" else 392)
        with pyro.plate("images", len(x)), pyro.poutine.scale(scale=train_size / len(x)):
            pyro.sample("y", LIKELIHOODS[task](output), obs=y)

    return model


def start_small(site):
    return 0.05 * torch.randn(site["fn"].shape())


GUIDES = {
    "mean field": lambda model: AutoNormal(model, init_loc_fn=start_small, init_scale=0.01),
    "MAP": lambda model: AutoDelta(model, start_small),
    "ensemble of 3": lambda model: AutoEnsemble(model, 3, init_loc_fn=start_small),
}


def train_and_score(task, guide, losses, train, test, epochs):
    model = make_model(
        task, torch.tanh if guide.startswith("ensemble") else torch.relu, len(train[0])
    )
    return compare(
        lambda: (model, GUIDES[guide](model)),
        Shuffled(*train),
        test,
        losses=losses,
        num_steps=epochs * len(train[0]) // BATCH,
        lr=0.001,
        num_samples=20,
        compile=True,
    )


def elbo(kl_weight=1.0):
    return PAC2Bayes(2, variance_weight=0, kl_weight=kl_weight)


def run(task, guide, epochs, train, test):
    log_max = 0.0 if task == "classification" else None
    losses = {
        "Trace_ELBO": elbo(),
        "PAC²": PAC2Bayes(2, tight=False, log_max=log_max),
        "PAC2Bayes": PAC2Bayes(2, log_max=log_max),
        "PACmBayes": PACmBayes(2, mean_weight=0),
    }
    if guide == "MAP":
        losses = {"Trace_ELBO": PAC2Bayes(1, variance_weight=0)}
    return summarise(train_and_score(task, guide, losses, train, test, epochs))


def run_tempered(task, guide, epochs, train, test):
    """Choose kl_weight on the last training images, then train on all of them."""
    rest, validation = zip(
        *(t.split([len(t) - VALIDATION, VALIDATION]) for t in train), strict=True
    )
    candidates = {weight: elbo(weight) for weight in KL_WEIGHTS[task]}
    best = train_and_score(task, guide, candidates, rest, validation, epochs).table.index[0]
    losses = {"Trace_ELBO": elbo(), "tempered ELBO": elbo(best)}
    rows = summarise(train_and_score(task, guide, losses, train, test, epochs))
    return [row | {"kl_weight": best} for row in rows if row["loss"] == "tempered ELBO"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="DIR", required=True)
    parser.add_argument("--epochs", type=int, default=100)
    args = parser.parse_args()
    torch.set_num_threads(1)

    def report(name, function, cases):
        def run_job(task, guide, epochs):
            train, test = (load(args.data, part, task) for part in ("train", "t10k"))
            return function(task, guide, epochs, train, test)

        jobs = [{"task": task, "guide": guide, "epochs": args.epochs} for task, guide in cases]
        print(resume(name, jobs, run_job).to_string(index=False))

    cases = [*((task, "mean field") for task in LIKELIHOODS), ("classification", "ensemble of 3")]
    report("fashion", run, cases + [(task, "MAP") for task in LIKELIHOODS])
    report("fashion_tempered", run_tempered, cases)


if __name__ == "__main__":
    main()
