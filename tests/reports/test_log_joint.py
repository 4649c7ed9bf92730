"""The log joint and its coordinates, against Pyro's own traces and against autograd."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoNormal
from torch.autograd.functional import jacobian
from torch.distributions import biject_to, constraints

from pyro_pac2m.data.batches import Batches
from pyro_pac2m.points.roles import Selection
from pyro_pac2m.tools.joint import joining
from pyro_pac2m.tools.joint.coordinates import bijection_onto
from pyro_pac2m.tools.reports.density import Density
from pyro_pac2m.tools.reports.multilevel.derivatives import terms_in


@pytest.mark.parametrize("support", [constraints.positive_definite, constraints.lower_cholesky])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_matrixs_bijection_has_the_determinant_of_its_jacobian(support, size):
    transform, free = bijection_onto(support), torch.randn(3, size * (size + 1) // 2)
    matrices, lower = transform(free), tuple(torch.tril_indices(size, size))
    assert support.check(matrices).all()
    torch.testing.assert_close(transform.inv(matrices), free)
    expected = torch.stack([jacobian(lambda v: transform(v)[lower], v).slogdet()[1] for v in free])
    torch.testing.assert_close(transform.log_abs_det_jacobian(free, matrices), expected)


@pytest.mark.parametrize("kind", ["interval", "greater_than", "less_than"])
@pytest.mark.parametrize("margin", [0.2, 5.0])
def test_soft_bounds_are_a_bijection_onto_the_support(kind, margin):
    bounds = {"interval": [1.0, 3.0], "greater_than": [1.0], "less_than": [3.0]}[kind]
    support = constraints.independent(getattr(constraints, kind)(*torch.tensor(bounds)), 1)
    transform, free = bijection_onto(support, torch.tensor(margin)), torch.linspace(-1, 5, 13)
    values = transform(free)
    assert support.check(values).all()
    torch.testing.assert_close(transform.inv(values), free)
    expected = jacobian(transform, free).diagonal().log().sum()
    torch.testing.assert_close(transform.log_abs_det_jacobian(free, values).sum(), expected)


def test_a_model_in_single_precision_keeps_the_fast_engine(float32):
    def counts(group, y):
        runs.append(None)
        effect = pyro.sample("effect", dist.Normal(0.0, 1.0).expand([50]).to_event(1))
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Poisson((level + effect[group]).exp()).to_event(1), obs=y)

    runs, guide = [], AutoNormal(counts)
    guide(*(data := (torch.arange(2000) % 50, torch.poisson(torch.full([2000], 3.0)))))
    density = Density(counts, guide, Batches(data), None, Selection())
    density.find_start()
    runs.clear()
    density.energy(density.guide_draws[:100])
    assert len(runs) == 1


def model(group, y):
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
    rates = pyro.sample("rates", dist.Gamma(2.0, 1 + shares[0]).expand([4]).to_event(1))
    pyro.factor("penalty", -rates.sum() / 10)
    with pyro.plate("rows", len(y)), poutine.mask(mask=y < 4):
        pyro.sample("y", dist.Poisson(rates[group] * shares[1]), obs=y)


@pytest.mark.parametrize("most_bytes", [0, 10_000, 10**8])
def test_the_density_is_pyros_however_the_batches_are_joined(most_bytes, monkeypatch):
    monkeypatch.setattr(joining, "_MOST_BYTES", most_bytes)
    data, guide = (torch.arange(20) % 4, torch.poisson(torch.full([20], 2.0))), AutoNormal(model)
    guide(*data)
    batches = Batches(list(zip(*(part.split(6) for part in data), strict=True)))
    density = Density(model, guide, batches, None, Selection())
    density.find_start()
    assert len(list(density.joint.calls())) == {0: 4, 10_000: 2, 10**8: 1}[most_bytes]

    row = torch.randn(6, requires_grad=True)
    simplex = biject_to(constraints.simplex)
    values = {"shares": simplex(row[:2]), "rates": row[2:].exp()}
    expected = poutine.trace(poutine.condition(model, values)).get_trace(*data).log_prob_sum()
    expected = expected + simplex.log_abs_det_jacobian(row[:2], values["shares"]) + row[2:].sum()
    energy, gradients = density.energy(row.detach()[None])
    assert -energy == pytest.approx(expected.item())
    torch.testing.assert_close(-gradients[0], torch.autograd.grad(expected, row)[0])
    pieces = density.joint.pieces(row[None], by_element=True)
    torch.testing.assert_close(sum(terms_in(density, piece).sum() for piece in pieces), expected)
