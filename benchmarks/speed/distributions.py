"""The engine on which each of Pyro's distributions runs, as a likelihood and as a prior."""

import logging
import warnings

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_sample

from benchmarks.common.records import write
from pyro_pac2m import PAC2Bayes

ROWS, STEPS = 5, 4
#: Base classes and helpers. The conditional distributions are left out too.
LEFT_OUT = {
    "Distribution",
    "ExpandedDistribution",
    "ExponentialFamily",
    "TorchDistribution",
    "Unit",
}


def groups(z):
    """Names of distributions, with arguments that depend on the three reals ``z``."""
    real, size, chance = z[0], z[1].exp() + 1, z[2].sigmoid()
    sizes, chances, eye = z.exp() + 1, z.softmax(-1), torch.eye(3)
    cov = eye + 0.1 * torch.outer(z, z)
    moves, times = z + eye, torch.arange(3.0)
    return {
        "Cauchy Gumbel Laplace LogNormal Logistic Normal SoftLaplace VonMises": (real, size),
        "Beta FisherSnedecor Gamma GammaPoisson InverseGamma Kumaraswamy": (size, size + 1),
        "Weibull": (size, size + 1),
        "Chi2 Exponential HalfCauchy HalfNormal Poisson": (size,),
        "Bernoulli ContinuousBernoulli Geometric": (chance,),
        "Binomial ExtendedBinomial NegativeBinomial": (5, chance),
        "AffineBeta": (size, size, -1.0, 2.0),
        "AsymmetricLaplace SkewLogistic SoftAsymmetricLaplace": (real, size, size),
        "BetaBinomial ExtendedBetaBinomial": (size, size, 5),
        "Categorical OneHotCategorical OneHotCategoricalStraightThrough": (chances,),
        "Dirichlet": (sizes,),
        "DirichletMultinomial": (sizes, 5),
        "Multinomial": (5, chances),
        "OrderedLogistic": (real, sizes.cumsum(0) - 4),
        "Delta": (0 * real,),
        "Empirical": (times, z),
        "GeneralizedPareto": (0.0, size, chance),
        "GaussianScaleMixture": (sizes, z, sizes),
        "GroupedNormalNormal": (z[:2], sizes[:2], sizes, torch.tensor([0, 0, 1])),
        "ImproperUniform": (dist.constraints.real, (), ()),
        "LKJ LKJCholesky LKJCorrCholesky": (3, size),
        "LogNormalNegativeBinomial": (size, real, chance),
        "LogisticNormal": (z, sizes),
        "LowRankMultivariateNormal": (z, z[:, None], sizes),
        "MultivariateNormal": (z, cov),
        "MultivariateStudentT": (size + 2, z, eye * size),
        "OMTMultivariateNormal": (z, eye * size),
        "AVFMultivariateNormal": (z, eye * size, torch.zeros(2, 1, 3)),
        "NanMaskedNormal": (real, size),
        "NanMaskedMultivariateNormal": (z, cov),
        "Pareto": (0.1, size),
        "ProjectedNormal VonMises3D": (z,),
        "RelaxedBernoulli RelaxedBernoulliStraightThrough": (torch.tensor(1.0), chance),
        "RelaxedOneHotCategorical RelaxedOneHotCategoricalStraightThrough": (size, chances),
        "SineBivariateVonMises": (real, real, size, size, chance),
        "Stable StableWithLogProb": (1.2 + chance / 2, 0.0, size, real),
        "StudentT": (size + 2, real, size),
        "Uniform": (-9 - size, 9 + size),
        "Wishart InverseWishart": (size + 4, cov),
        "TruncatedPolyaGamma": (real,),
        "ZeroInflatedPoisson": (size, {"gate": chance}),
        "ZeroInflatedNegativeBinomial": (size, {"probs": chance, "gate": chance}),
        "MixtureOfDiagNormals": (moves, moves.exp(), z),
        "MixtureOfDiagNormalsSharedCovariance": (moves, sizes, z),
        "SpanningTree": (z,),
        "OneOneMatching": (moves,),
        "OneTwoMatching": (torch.outer(torch.arange(6.0), z) / 6,),
        "CoalescentTimes": (times, size),
        "CoalescentTimesWithRate": (times, sizes),
    }


def normal(z, event_dims=0):
    return dist.Normal(z, 1.0).to_event(event_dims)


def full(z, copies=1):
    return dist.MultivariateNormal(z.repeat(copies), torch.eye(3 * copies))


def chain(z, outputs=3):
    emission = torch.eye(3)[:, :outputs], normal(z[:outputs], 1)
    return normal(z, 1), torch.diag(z), normal(z, 1), *emission, {"duration": STEPS}


#: The arguments of those that are made of other distributions.
NESTED = {
    "ZeroInflatedDistribution": lambda z: (dist.Poisson(z[0].exp()), {"gate": z[1].sigmoid()}),
    "FoldedDistribution": lambda z: (normal(z[0]),),
    "Independent": lambda z: (normal(z), 1),
    "MaskedDistribution": lambda z: (normal(z[0]), torch.tensor(True)),
    "TransformedDistribution": lambda z: (normal(z[0]), [dist.transforms.ExpTransform()]),
    "MaskedMixture": lambda z: (torch.tensor(True), normal(z[0]), normal(z[1])),
    "MixtureSameFamily": lambda z: (dist.Categorical(logits=z), normal(z)),
    "Rejector": lambda z: (normal(z[0]), lambda x: -torch.ones_like(x), -1.0),
    "SineSkewed": lambda z: (dist.VonMises(z[:1], 1.0).to_event(1), z[1:2].tanh()),
    "DiscreteHMM": lambda z: (z, z + torch.eye(3), normal(z), {"duration": STEPS}),
    "GaussianHMM": chain,
    "LinearHMM": chain,
    "IndependentHMM": lambda z: (dist.GaussianHMM(*chain(z, 1)[:-1], duration=STEPS).expand([2]),),
    "GammaGaussianHMM": lambda z: (dist.Gamma(2.0, 2.0), full(z), *[torch.eye(3), full(z)] * 2),
    "GaussianMRF": lambda z: (full(z), full(z, 2), full(z, 2)),
}
#: Values for those that cannot be sampled.
VALUES = {
    "CoalescentTimesWithRate": torch.tensor([-1.0, 0.5]),
    "GammaGaussianHMM": torch.ones(STEPS, 3),
    "GaussianMRF": torch.ones(STEPS, 3),
    "GroupedNormalNormal": torch.ones(3),
    "ImproperUniform": torch.ones(()),
    "LogNormalNegativeBinomial": torch.ones(()),
    "VonMises3D": torch.tensor([1.0, 0.0, 0.0]),
}


def build(name, z):
    simple = {one: args for names, args in groups(z).items() for one in names.split()}
    *args, last = NESTED[name](z) if name in NESTED else simple[name]
    cls = getattr(dist, name)
    return cls(*args, **last) if isinstance(last, dict) else cls(*args, last)


def likelihood(name):
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 0.3).expand([3]).to_event(1))
        pyro.sample("y", build(name, z), obs=y)

    start = build(name, torch.full([3], 0.1))
    y = VALUES[name] if name in VALUES else start.sample()
    return model, AutoNormal(model)


def prior(name):
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 0.3).expand([3]).to_event(1))
        value = pyro.sample("value", build(name, z))
        with pyro.plate("data", ROWS):
            pyro.sample("y", dist.Normal(value.float().sum(), 1.0), obs=torch.zeros(ROWS))

    def discrete_guide():
        pyro.sample("z", dist.Normal(pyro.param("loc", torch.zeros(3)), 0.1).to_event(1))
        pyro.sample("value", build(name, pyro.param("free", torch.full([3], 0.1))))

    if build(name, torch.full([3], 0.1)).support.is_discrete:
        return model, discrete_guide
    return model, AutoNormal(model, init_loc_fn=init_to_sample)


def engine(use, name):
    """The engine and its reason, or "none" where Trace_ELBO cannot run the model either."""
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    try:
        model, guide = use(name)
        Trace_ELBO().loss_and_grads(model, guide)
    except Exception as error:
        return "none", repr(error)[:80]
    explanation = PAC2Bayes(4).explain(model, guide)
    return explanation.engine, explanation.reason


def main():
    warnings.simplefilter("ignore")
    logging.getLogger("pyro_pac2m").setLevel(logging.ERROR)
    classes = {name: getattr(dist, name) for name in dist.__all__}
    names = [
        n for n, c in classes.items() if isinstance(c, type) and issubclass(c, dist.Distribution)
    ]
    names = sorted(n for n in names if n not in LEFT_OUT and not n.startswith("Conditional"))
    rows = [(n, use.__name__, *engine(use, n)) for n in names for use in (likelihood, prior)]
    table = pd.DataFrame(rows, columns=["distribution", "use", "engine", "reason"])
    write("distributions", table.drop(columns="reason"), show=False)
    for row in table[table["engine"] != "vmap"].itertuples(index=False):
        print(*row, sep=": ")
    print(table.groupby("use")["engine"].value_counts())


if __name__ == "__main__":
    main()
