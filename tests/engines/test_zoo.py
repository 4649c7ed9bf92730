"""Every idiom, on every engine that applies, against Pyro's own ELBO and traces."""

import math
import warnings
from collections import defaultdict

import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO, TraceEnum_ELBO

from harness import FORMULAS, LOSSES, Draws, K, gradients
from pyro_pac2m import PointwiseLoss
from pyro_pac2m.bounds import Bound
from zoo import ZOO


@pytest.fixture(params=ZOO)
def case(request):
    case = ZOO[request.param]()
    if case.warns:
        warnings.filterwarnings("ignore", f"(?s).*{case.warns}")
    return case


def engines(case):
    """The values of vectorize_particles that apply, with the engine that each must give."""
    return {None: case.engine, False: "loop"} | ({True: "plate"} if case.plate else {})


def data_of(trace):
    """For each set of cells: the scaled log-prob, scale and size of each observed site."""
    groups = defaultdict(list)
    for name in trace.observation_nodes:
        site = trace.nodes[name]
        fn, frames, log_prob = site["fn"], site["cond_indep_stack"], site["log_prob"]
        while isinstance(fn, torch.distributions.Independent | dist.MaskedDistribution):
            fn = fn.base_dist
        if isinstance(fn, dist.Delta) or (isinstance(fn, dist.Unit) and not frames):
            continue
        if not frames and isinstance(fn, dist.Normal | dist.Bernoulli):  # each element is a point
            log_prob = site["scale"] * fn.log_prob(site["value"])
        cells = tuple((f.name, f.counter) for f in frames) or name
        dims = [f.dim for f in frames if f.vectorized] if frames else range(log_prob.dim())
        count = math.prod(log_prob.shape[dim] for dim in dims)
        groups[cells].append((log_prob, torch.as_tensor(site["scale"]) + 0.0, count))
    return list(groups.values())


def points_of(case, model_trace, guide_trace):
    """One particle's log-likelihood of each point, and the points' weights."""
    log_liks, weights = [], []
    for sites in data_of(model_trace):
        log_probs, scales, (num_cells, *_) = zip(*sites, strict=True)
        local = [model_trace.nodes[n]["log_prob"] for n in case.local if n in model_trace]
        local += [-guide_trace.nodes[n]["log_prob"] for n in case.local]
        count = local[0].numel() if local else num_cells
        is_masked = sum(term.reshape(count, -1).sum(1) for term in log_probs) == 0
        weights.append(max(scales) * ~is_masked)
        total = sum(term.reshape(count, -1).sum(1) for term in (*log_probs, *local))
        log_liks.append(total / max(scales))
    return torch.cat(log_liks), torch.cat(weights)


def corrections_without_each(make, point):
    """What the other particles alone add to the mean."""
    others = [torch.cat([point[:k], point[k + 1 :]]) for k in range(K)]
    return torch.stack([FORMULAS[make](rest) - rest.mean() for rest in others])


def score_term(make, traces, log_lik, corrections, weights):
    """Zero, with the score-function gradient of the corrections."""
    baselines = torch.stack([corrections_without_each(make, point) for point in log_lik.T], 1)
    total = torch.zeros(())
    for reward, (_, guide) in zip(
        (weights * (corrections - baselines)).detach(), traces, strict=True
    ):
        for site in (guide.nodes[name] for name in guide.stochastic_nodes):
            if not site["fn"].has_rsample:
                total = total + (reward * site["fn"].log_prob(site["value"])).sum()
    return total - total.detach()


def test_the_loss_is_the_elbo_less_each_points_correction(case):
    elbo = TraceEnum_ELBO(max_plate_nesting=2) if case.enumerates else Trace_ELBO()
    for vectorize, engine in engines(case).items():
        # One loss object, with each bound in turn, so that the engine is checked only once.
        loss = PointwiseLoss(K, vectorize_particles=vectorize, bound=Bound(), **case.options)
        draws = Draws(loss, case.model, case.guide, *case.args)
        assert draws.explanation.engine == engine, draws.explanation.reason
        assert draws.explanation.num_points == case.points
        expected_elbo, traces = draws.elbo(elbo), None if case.enumerates else draws.traces()
        draws.assert_matches(expected_elbo)
        for make in LOSSES:
            loss.bound = make().stepper.objective.bound
            loss.loss(case.model, case.guide, *case.args)  # a first step, as the ELBO has had
            draws.again(loss)
            assert torch.isfinite(gradients(draws.loss, draws.params)).all()
            assert loss.terms.correction >= -1e-9
            if traces:  # a trace has no sum over a latent; test_points.py writes those out
                draws.assert_matches(expected_elbo - correction(case, make, traces))


def correction(case, make, traces):
    log_liks, (weights, *_) = zip(*(points_of(case, *pair) for pair in traces), strict=True)
    log_lik = torch.stack(log_liks)
    corrections = torch.stack([FORMULAS[make](point) - point.mean() for point in log_lik.T])
    return weights @ corrections + score_term(make, traces, log_lik, corrections, weights)
