"""The three methods of peers.py.

Each takes a task, and returns a function that scores rows, the setting that it chose, and the CPU
seconds that it spent. All train by Adam on batches of 100, at a rate that falls twentyfold.
"""

import copy
import math
import os
import time
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pyro_pac2m import PAC2Bayes, PACmBayes, fit, to_bayesian

BATCH, CLASSES, FALL, CHECKPOINTS = 100, 10, 20, 10
#: The peers' penalty on the weights, as the precision of a normal prior.
PRECISIONS = [0.01, 0.3, 10.0]


class Task(NamedTuple):
    name: str
    train: tuple
    validation: tuple
    hidden: int
    splits: int
    seconds: float

    @property
    def has_classes(self):
        return not self.train[1].is_floating_point()

    @property
    def lr(self):
        return 0.003 if self.has_classes else 0.02

    def network(self, outputs):
        inputs, outputs = self.train[0].shape[1], CLASSES if self.has_classes else outputs
        layers = nn.Linear(inputs, self.hidden), nn.ReLU(), nn.Linear(self.hidden, outputs)
        return nn.Sequential(*layers)


def clock():
    """CPU seconds, with those of the C++ compiler."""
    return sum(os.times()[:4])


def likelihood(output):
    """Class probabilities, a mean with unit noise, or a mean and a deviation."""
    if output.shape[-1] == CLASSES:
        return dist.Categorical(logits=output, validate_args=False)
    scale = nn.functional.softplus(output[..., 1]) + 1e-3 if output.shape[-1] == 2 else 1.0
    return dist.Normal(output[..., 0], scale, validate_args=False)


@torch.no_grad()
def mixture_scores(nets, rows):
    scores = torch.stack([likelihood(net(rows[0])).log_prob(rows[1]) for net in nets])
    return scores.logsumexp(0) - math.log(len(nets))


def trained_together(task, nets, precision, seconds):
    """Each network has batches of its own. They end at their best checkpoint as a mixture."""
    (x, y), start, best, checked = task.train, clock(), (-math.inf, nets), 0
    params = [param for net in nets for param in net.parameters()]
    adam = torch.optim.Adam(params, weight_decay=precision / len(x), fused=True)
    while checked < CHECKPOINTS:
        share = (clock() - start) / seconds
        adam.param_groups[0]["lr"] = task.lr / FALL**share
        for net, rows in zip(nets, torch.randint(len(x), (len(nets), BATCH)), strict=True):
            likelihood(net(x[rows])).log_prob(y[rows]).mean().neg().backward()
        adam.step()
        adam.zero_grad()
        if share * CHECKPOINTS > checked + 1:
            checked, score = checked + 1, mixture_scores(nets, task.validation).mean()
            best = (score, copy.deepcopy(nets)) if score > best[0] else best
    return best[1]


def best_of(task, scorers, start):
    choice = max(scorers, key=lambda key: scorers[key](task.validation).mean().nan_to_num(-1e9))
    return scorers[choice], str(choice), clock() - start


def ensemble(task):
    """Five networks that each give a mean and a deviation (Lakshminarayanan et al. 2017)."""
    start, scorers = clock(), {}
    for precision in PRECISIONS:
        nets = [task.network(2) for _ in range(5)]
        nets = trained_together(task, nets, precision, task.seconds / len(PRECISIONS))
        scorers[precision] = partial(mixture_scores, nets)
    return best_of(task, scorers, start)


def laplace(task):
    """The best of three networks, with a Laplace approximation."""
    start = clock()
    seconds = 0.85 * task.seconds / len(PRECISIONS)  # the rest is for the approximation
    nets = [trained_together(task, [task.network(1)], p, seconds)[0] for p in PRECISIONS]
    net = max(nets, key=lambda net: mixture_scores([net], task.validation).mean())
    return with_laplace(task, net, start)


def with_laplace(task, net, start, noise_factors=(0.8, 1.0, 1.3, 1.7)):
    """By laplace-torch (Daxberger et al. 2021), tuned on the validation rows.

    A regression gets the full Hessian of all weights, and a classifier the library's default,
    which is a Kronecker-factored last layer.
    """
    from laplace import Laplace
    from laplace.curvature import GGNInterface

    x, y = task.train
    if task.has_classes:
        posterior = Laplace(net, "classification")
    else:  # the default backend rounds to single precision, where the Hessian can be indefinite
        net, x, y = net.double(), x.double(), y.double()[:, None]
        posterior = Laplace(net, "regression", "all", "full", backend=GGNInterface)
    # Small batches, because the cost of its Jacobians grows with the square of a batch.
    posterior.fit(DataLoader(TensorDataset(x, y), 1000 if task.has_classes else BATCH))

    def scores(precision, factor, rows):
        posterior.prior_precision = precision
        if task.has_classes:
            probs = posterior(rows[0], pred_type="nn", link_approx="mc", n_samples=50)
            return dist.Categorical(probs).log_prob(rows[1])
        posterior.sigma_noise = noise = factor * residual
        batches = zip(*map(posterior, rows[0].double().split(BATCH)), strict=True)
        mean, variance = (torch.cat(parts).flatten().detach() for parts in batches)
        return dist.Normal(mean, (variance + noise**2).sqrt()).log_prob(rows[1])

    residual = None if task.has_classes else (net(x) - y).detach().std().item()
    factors = [1.0] if task.has_classes else noise_factors
    grid = product([0.1, 1.0, 10.0, 100.0, 1000.0, 10_000.0], factors)
    return best_of(task, {pair: partial(scores, *pair) for pair in grid}, start)


def model(net, x, y, batch=None):
    with pyro.plate("rows", len(x), subsample_size=batch) as rows:
        pyro.sample("y", likelihood(net(x[rows])), obs=y[rows])


def guide(x, y, batch=None):
    pass


class Bayesian:
    """One converted network for all the splits of a set, so that it is compiled once."""

    def __init__(self, task):
        start, self.store = clock(), {"params": {}, "constraints": {}}
        self.net = to_bayesian(task.network(2))
        self.model = partial(model, self.net)
        self.loss = PAC2Bayes(4) if task.has_classes else PACmBayes(mean_weight=0, compile=True)
        times = []
        self.train(task, 1.0, 100, lambda *_: times.append(time.process_time()))
        #: About what a step takes. Each longer fit corrects it.
        self.step_seconds, self.set_up_seconds = (
            1.3 * np.quantile(np.diff(times), 0.2),
            clock() - start,
        )

    def train(self, task, kl_weight, steps, callback=None):
        self.net.load_state_dict(to_bayesian(task.network(2)).state_dict())
        self.loss.kl_weight = kl_weight
        options = {"num_steps": steps, "lr": task.lr, "final_lr": task.lr / FALL, "progress": False}
        options |= {"loss": self.loss, "callback": callback}
        with pyro.get_param_store().scope(self.store):
            return fit(self.model, guide, (*task.train, BATCH), **options)


_BY_SET = {}


def ours(task):
    """One converted network like those of the ensemble, under three weights of the KL term."""
    if task.name not in _BY_SET:
        _BY_SET[task.name] = Bayesian(task)
    bayesian, scorers = _BY_SET[task.name], {}
    start = clock() - bayesian.set_up_seconds / task.splits
    weights = [0.3, 0.03, 0.003] if task.has_classes else [0.7, 0.4, 0.2]
    for left, kl_weight in zip((3, 2, 1), weights, strict=True):
        seconds = (0.92 * task.seconds - (clock() - start)) / left  # the rest is for validation
        steps, before = max(2, round(seconds / bayesian.step_seconds)), clock()
        result = bayesian.train(task, kl_weight, steps)
        bayesian.step_seconds = (clock() - before) / steps
        scorers[kl_weight] = partial(_pointwise, result, 20 if task.has_classes else 300)
    return best_of(task, scorers, start)


def _pointwise(result, draws, rows):
    return result.evaluate(rows, num_samples=draws, seed=0).pointwise


METHODS = {"deep ensemble": ensemble, "laplace-torch": laplace, "to_bayesian": ours}
