"""Ways to give a trained network its uncertainty, at equal CPU time.

A fifth of the training rows are validation rows. All methods start from one trained network, and
each may spend as long as the manual's recipe takes. --uci takes the folder of uci.py. The digits
are scikit-learn's (Alpaydin and Kaynak), and are also scored with noise of deviation 0.4 added.
"""

import argparse
import copy
import math
import warnings
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from sklearn.datasets import load_digits

from benchmarks.common.records import resume
from benchmarks.networks import uci
from benchmarks.networks.contenders import Task, clock, guide, trained_together, with_laplace
from pyro_pac2m import PACmBayes, fit, to_bayesian

SETS = ["digits", "digits, no weight decay", "concrete", "energy", "yacht", "power"]
SECONDS, PRECISION, MOST_ROWS = 1.0, 0.3, 3000
NOISE_FACTORS = [0.3, 0.45, 0.6, 0.8, 1.0, 1.3, 1.7, 2.2]
RECIPE = {"lr": 0.1, "final_lr": 0.02, "progress": False}


def load(folder, name, split):
    """The task, the test rows by their name, and the log of the target's scale."""
    if name.startswith("digits"):
        pixels, labels = load_digits(return_X_y=True)
        order = torch.randperm(len(labels))
        columns = torch.tensor(pixels / 16).float()[order], torch.tensor(labels)[order]
        train, test = zip(*(column.tensor_split([1200]) for column in columns), strict=True)
        noisy = test[0] + 0.4 * torch.randn_like(test[0]), test[1]
        tests, log_scale = {name: test, f"noisy {name}": noisy}, 0.0
    else:
        train, test = uci.load(folder, name, split)
        train, test, log_scale = uci.standardised(train[:MOST_ROWS], test)
        tests = {name: test}
    validation, rest = zip(*(part.tensor_split([len(part) // 5]) for part in train), strict=True)
    return Task(name, rest, validation, 100 if "digits" in name else 50, 1, 0), tests, log_scale


def likelihood(output, noise):
    is_one = output.shape[-1] == 1
    return dist.Normal(output[..., 0], noise) if is_one else dist.Categorical(logits=output)


@torch.no_grad()
def mixture_of(task, nets):
    """Its noise is that of nine sizes which suits the validation rows best."""

    def scores(noise, rows):
        each = torch.stack([likelihood(net(rows[0]), noise).log_prob(rows[1]) for net in nets])
        return each.detach().logsumexp(0) - math.log(len(nets))

    sizes = residual(task, nets[0]) * 2 ** torch.linspace(-1.5, 0.5, 9)
    return partial(scores, max(sizes, key=lambda noise: scores(noise, task.validation).mean()))


def residual(task, net):
    x, y = task.validation
    return (net(x)[:, 0] - y).detach().square().mean().sqrt()


def converted(task, net, frees_means):
    start = residual(task, net)
    net = to_bayesian(copy.deepcopy(net).requires_grad_(frees_means), layers=["0", "2"])

    def model(x, y):
        noise = None if task.has_classes else pyro.param("noise", start, dist.constraints.positive)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", likelihood(net(x), noise), obs=y)

    pyro.clear_param_store()
    loss = PACmBayes(8, kl_weight=0.01)
    if frees_means:
        options = {"validation": task.validation, "callback": lambda step, _: step >= 199}
        result = fit(model, guide, task.train, loss=loss, progress=False, **options)
    else:
        result = fit(model, guide, task.train, loss=loss, num_steps=200, **RECIPE)
    if not task.has_classes:
        net.requires_grad_(False)
        result = fit(model, guide, task.validation, loss=loss, num_steps=50, **RECIPE)
    return lambda rows: result.evaluate(rows, num_samples=300, seed=0).pointwise


def plainly_trained(task):
    """As in the manual, which leaves it surer of itself than weight decay and checkpoints do."""
    net, (x, y) = task.network(1), task.train
    adam = torch.optim.Adam(net.parameters(), lr=0.01)
    for _ in range(100):
        torch.nn.functional.cross_entropy(net(x), y).backward()
        adam.step()
        adam.zero_grad()
    return net


def run(folder, name, split):
    torch.manual_seed(split)
    task, tests, log_scale = load(folder, name, split)
    if name.endswith("no weight decay"):
        net = plainly_trained(task)
    else:
        (net,) = trained_together(task, [task.network(1)], PRECISION, SECONDS)
    seconds, rows = {}, []

    def ensemble():
        others = [task.network(1) for _ in range(4)]
        return mixture_of(
            task, [net, *trained_together(task, others, PRECISION, seconds["spread"])]
        )

    methods = {
        "plain": lambda: mixture_of(task, [net]),
        "spread": lambda: converted(task, net, frees_means=False),
        "means too": lambda: converted(task, net, frees_means=True),
        "ensemble": ensemble,
        "laplace-torch": lambda: with_laplace(task, copy.deepcopy(net), clock(), NOISE_FACTORS)[0],
    }
    for method, make in methods.items():
        start = clock()
        score, seconds[method] = make(), clock() - start
        for data, test in tests.items():
            mlpd = score(test).mean().item() - log_scale
            rows.append({"method": method, "data": data, "mlpd": mlpd, "seconds": seconds[method]})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uci", metavar="DIR", required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # decayed weights would slow the peers down
    warnings.filterwarnings("ignore", "More draws|The fit has not converged")
    warm_up = load(args.uci, "digits", 0)[0]  # the first step loads much of torch
    trained_together(warm_up, [warm_up.network(1)], PRECISION, SECONDS)
    jobs = [{"name": name, "split": split} for split in range(5) for name in SETS]
    table = resume("trained", jobs, partial(run, args.uci))
    print(table.pivot_table("mlpd", "data", "method", sort=False).round(3))


if __name__ == "__main__":
    main()
