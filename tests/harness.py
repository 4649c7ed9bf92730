"""Runs a loss and an independent reference on the same draws and minibatch."""

import warnings
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import pyro
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.infer.enum import get_importance_trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from pyro_pac2m import PAC2Bayes, PACmBayes
from pyro_pac2m.engines import runner
from pyro_pac2m.engines.noise import ReplayedNoise
from pyro_pac2m.engines.random_numbers import RecordedNumbers
from pyro_pac2m.engines.strata import Strata
from pyro_pac2m.points.run import _ParticleIndex, params_in

K = 4
ENGINES = {"vmap": None, "plate": True, "loop": False}
#: The options of a loss for each way in which its particles can run.
ROUTES = {
    **{name: {"vectorize_particles": flag} for name, flag in ENGINES.items()},
    **{
        f"{n} in chunks": {"vectorize_particles": f, "particle_chunk": 3}
        for n, f in ENGINES.items()
    },
    "compiled": {"compile": True},
}
PLAIN_PACM = partial(PACmBayes, mean_weight=0)
LOSSES = [PAC2Bayes, PLAIN_PACM]


def paper_formula(log_lik, tight=True, log_max=None):
    """One point's f, from the paper's two-particle estimator averaged over all pairs."""
    count = len(log_lik)
    top = log_lik.max().detach() + 0.1 if log_max is None else log_max
    r = (log_lik - top).exp()
    pairs = [r[a] ** 2 - r[a] * r[b] for a in range(count) for b in range(count) if a != b]
    alpha = r.mean().log().detach()
    h = alpha / (1 - alpha.exp()) ** 2 + 1 / (alpha.exp() * (1 - alpha.exp())) if tight else 0.5
    return log_lik.mean() + h * sum(pairs) / len(pairs)


FORMULAS = {PAC2Bayes: paper_formula, PLAIN_PACM: lambda log_lik: log_lik.exp().mean().log()}


class Pin(Messenger):
    def __init__(self):
        super().__init__()
        self.indices = {}

    def _pyro_sample(self, msg):
        if site_is_subsample(msg) and msg["name"] in self.indices:
            msg["value"], msg["done"] = self.indices[msg["name"]], True

    def _pyro_post_sample(self, msg):
        if site_is_subsample(msg):
            self.indices.setdefault(msg["name"], msg["value"])


class Draws:
    """Runs ``loss`` once, and then lets plain code see each of its particles."""

    def __init__(self, loss, model, guide, *args, **kwargs):
        self.call = model, guide, args, kwargs
        self.explanation = loss.explain(model, guide, *args, **kwargs)
        self.count, self._tape, self._strata = self.explanation.num_particles, [], None
        loss.loss(model, guide, *args, **kwargs)
        with Pin() as self._pin, poutine.trace(param_only=True) as params:
            self._state = torch.get_rng_state()
            with self._recording():
                self.loss = loss.differentiable_loss(model, guide, *args, **kwargs)
        self.params = list(params_in(params.trace).values())

    def indices(self, plate):
        return self._pin.indices[plate]

    def again(self, loss):
        """Run ``loss`` on the same draws and minibatch."""
        model, guide, args, kwargs = self.call
        torch.set_rng_state(self._state)
        with Pin():
            self.loss = loss.differentiable_loss(model, guide, *args, **kwargs)

    @contextmanager
    def _recording(self):
        def recorded(particles):
            draws = RecordedNumbers(particles)
            self._tape = draws.record
            return draws

        def kept(count):
            self._strata = Strata(count)
            return self._strata

        with patch.object(runner, "RandomNumbers", recorded), patch.object(runner, "Strata", kept):
            yield

    def each(self, function):
        """``function(model, guide, args, kwargs)`` for each particle."""
        is_loop = self.explanation.engine == "loop"
        torch.set_rng_state(self._state)
        results = []
        if self._strata is not None and is_loop:
            self._strata.drawn.clear()  # so that it uses up the same random numbers
        with Pin() if is_loop else self._pin, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for k in range(self.count):
                with ExitStack() as contexts:
                    if not is_loop:
                        contexts.enter_context(ReplayedNoise(self._tape, k, self.count))
                    if self._strata is not None:
                        contexts.enter_context(self._strata)
                        contexts.enter_context(_ParticleIndex(k))
                    results.append(function(*self.call))
        return results

    def elbo(self, elbo=None):
        elbo = elbo or Trace_ELBO()
        losses = self.each(lambda m, g, args, kw: elbo.differentiable_loss(m, g, *args, **kw))
        return sum(losses) / self.count

    def traces(self):
        return self.each(lambda *call: get_importance_trace("flat", float("inf"), *call))

    def assert_matches(self, expected, tolerance=1e-8):
        torch.testing.assert_close(self.loss, expected, rtol=tolerance, atol=tolerance)
        got, want = (gradients(loss, self.params) for loss in (self.loss, expected))
        assert want.abs().max() > 0
        torch.testing.assert_close(got, want, rtol=100 * tolerance, atol=100 * tolerance)


def gradients(loss, params=None):
    params = params or [p for _, p in sorted(pyro.get_param_store().named_parameters())]
    grads = torch.autograd.grad(loss, params, retain_graph=True, materialize_grads=True)
    return torch.cat([g.reshape(-1) for g in grads])


def expected_loss(formula, log_lik, weights, kl):
    """From ``[K, N]`` log-likelihoods and the K particles' KL terms."""
    weights = torch.as_tensor(weights).expand(log_lik.shape[1])
    bounds = [w * formula(column) for w, column in zip(weights, log_lik.T, strict=True)]
    return sum(kl) / len(kl) - sum(bounds)


def snapshot():
    return {name: p.detach().clone() for name, p in pyro.get_param_store().named_parameters()}


def assert_unchanged(before):
    torch.testing.assert_close(snapshot(), before, rtol=0, atol=0)
    for _, param in pyro.get_param_store().named_parameters():
        assert param.grad is None or not param.grad.any()


def compiled_steps(loss):
    compiler = loss.stepper.compiler
    return 0 if compiler is None else compiler.compiled_steps


def load_store(path):
    """``ParamStoreDict.load``, which in Pyro 1.9.1 trips over torch's safe loading."""
    pyro.get_param_store().set_state(torch.load(path, weights_only=False))
