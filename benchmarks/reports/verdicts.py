"""How often compare names a gain, a wrong level or low coverage, for a Poisson regression."""

import argparse

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal

from benchmarks.common.records import resume
from pyro_pac2m import PAC2Bayes, PACmBayes, compare

FEATURES = 3
#: By kind of counts: the rows that train, as many as test, and the log of the typical rate.
KINDS = {"well specified": (300, 1.2), "overdispersed": (300, 1.2), "rare": (5000, -2.5)}
#: Only with --coverage. The intervals of PAC2Bayes cannot reach the spread of such counts.
LARGE = "large and overdispersed"
#: The rows that stand beside the ELBO when the coverage is judged.
RIVALS = {"PAC2Bayes": [PAC2Bayes], "PAC2Bayes and PACmBayes": [PAC2Bayes, PACmBayes]}


def model(x, y):
    weight = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([FEATURES]).to_event(1))
    bias = pyro.sample("bias", dist.Normal(0.0, 3.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Poisson((x @ weight + bias).exp()), obs=y)


def simulated(counts, seed):
    """Training and test data, and the true means of all their rows."""
    torch.manual_seed(seed)
    rows, level = (300, 3.5) if counts == LARGE else KINDS[counts]
    x = torch.randn(2 * rows, FEATURES)
    rate = mean = (x @ (0.3 * torch.randn(FEATURES)) + level).exp()
    if "overdispersed" in counts:
        rate = rate * dist.Gamma(2.0, 2.0).sample([2 * rows])
    train, test = zip(x.split(rows), torch.poisson(rate).split(rows), strict=True)
    return train, test, mean


def compared(train, test, losses, seed):
    options = {"losses": losses, "seeds": [seed], "progress": False}
    return compare(lambda: (model, AutoNormal(model)), train, test, **options)


def run_coverage(counts, losses, seed):
    train, test, _ = simulated(counts, seed)
    rows = {"Trace_ELBO": PAC2Bayes(variance_weight=0)}
    rows |= {loss.__name__: loss() for loss in RIVALS[losses]}
    result = compared(train, test, rows, seed)
    coverage = result.table.loc[result.best, "coverage_90"]
    return [{"coverage": coverage, "is_named": "cover only" in result.verdict}]


def run(counts, seed):
    train, test, mean = simulated(counts, seed)
    rows, losses = len(train[1]), None
    if counts == "rare":  # which robustness takes for outliers
        losses = {"Trace_ELBO": PAC2Bayes(4, variance_weight=0)}
        losses["robust"] = PACmBayes(4, robustness=0.1)
    result = compared(train, test, losses, seed)
    # How far each row's predicted total is from the total of the true means.
    off = ((result.table["bias"] + float(test[1].mean())) / float(mean[rows:].mean()) - 1).abs()
    off = off.drop(result.reference)
    named = off.index.map(lambda name: result.level(name) is not None).to_numpy(bool)
    found = {"claims_gain": bool(result.winners), "converged": "converged" not in result.verdict}
    for kind, is_so in {"sound": off < 0.05, "off": off > 0.15}.items():
        found |= {kind: is_so.sum(), f"{kind}_named": (is_so & named).sum()}
    return [found]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=20)
    parser.add_argument("--coverage", action="store_true", help="judge the intervals instead")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.coverage:
        cases = [("well specified", "PAC2Bayes"), *((LARGE, losses) for losses in RIVALS)]
        jobs = [{"counts": c, "losses": n, "seed": s} for s in range(args.sets) for c, n in cases]
        found = resume("coverage_verdicts", jobs, run_coverage)
        print(found.drop(columns="seed").groupby(["counts", "losses"]).mean())
        return
    jobs = [{"counts": counts, "seed": seed} for seed in range(args.sets) for counts in KINDS]
    print(resume("verdicts", jobs, run).drop(columns="seed").groupby("counts").sum())


if __name__ == "__main__":
    main()
