"""A regression whose fit and errors have closed forms, for the tests of the reports."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal


def regression(x, y=None, is_count=False):
    weight = pyro.sample("weight", dist.Normal(0.0, 100.0).expand([x.shape[1]]).to_event(1))
    link = (x * weight).sum(-1)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Poisson(link.exp()) if is_count else dist.Normal(link, 1.0), obs=y)
    return weight


def line(rows=200):
    """The noise grows with the feature, which is correlated with the constant."""
    feature = 1 + torch.randn(rows)
    x = torch.stack([torch.ones(rows), feature], 1)
    return x, 1 - feature + feature * torch.randn(rows)


def counts(rows=200):
    """Overdispersed."""
    x = torch.stack([torch.ones(rows), torch.randn(rows)], 1)
    return x, torch.poisson((1 + 0.3 * x[:, 1]).exp() * dist.Gamma(2.0, 2.0).sample([rows]))


def least_squares(x, y, groups=None):
    """The weights, and their sandwich covariance with what each cluster fits of itself."""
    groups = torch.arange(len(x)) if groups is None else groups
    bread = torch.linalg.pinv(x.T @ x)
    weight, count = bread @ x.T @ y, int(groups.max()) + 1
    scores = x.new_zeros(count, x.shape[1]).index_add(0, groups, x * (y - x @ weight)[:, None])
    curvatures = torch.stack([x[groups == g].T @ x[groups == g] for g in range(count)])
    meat, self_fit = scores.T @ scores, (curvatures @ bread @ curvatures).sum(0)
    dispersion = (bread @ meat).trace() / (x.shape[1] - (bread @ self_fit).trace())
    return weight, bread @ (meat + dispersion * self_fit) @ bread


def solved_guide(x, y):
    """The mean-field guide at the ELBO's optimum."""
    guide = AutoNormal(regression)
    guide(x, y)
    guide.locs.weight.data.copy_(least_squares(x.double(), y.double())[0])
    guide.scales.weight = x.square().sum(0).rsqrt()
    return guide
