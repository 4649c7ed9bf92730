"""The workloads in NumPyro, under its Trace_ELBO."""

import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

from benchmarks.common.workloads import BATCH, SHAPES


def standard_normal(name, *shape):
    return numpyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))


def linear(x, y):
    mean = x @ standard_normal("weight", x.shape[1]) + standard_normal("bias")
    noise = numpyro.sample("noise", dist.LogNormal(0.0, 1.0))
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(mean, noise), obs=y)


def make_network(inputs, hidden, outputs):
    def network(x, y):
        w1, b1 = standard_normal("w1", hidden, inputs), standard_normal("b1", hidden)
        w2, b2 = standard_normal("w2", outputs, hidden), standard_normal("b2", outputs)
        noise = numpyro.sample("noise", dist.LogNormal(0.0, 1.0)) if outputs == 1 else None
        with numpyro.plate("data", len(x), subsample_size=BATCH) as index:
            output = jax.nn.relu(x[index] @ w1.T + b1) @ w2.T + b2
            if outputs == 1:
                numpyro.sample("y", dist.Normal(output[:, 0], noise), obs=y[index])
            else:
                numpyro.sample("y", dist.Categorical(logits=output), obs=y[index])

    return network


def make_svi(name, data, num_particles):
    model = linear if SHAPES[name][1] is None else make_network(*SHAPES[name])
    data = [jax.numpy.asarray(tensor.numpy()) for tensor in data]
    return SVI(model, AutoNormal(model), numpyro.optim.Adam(0.01), Trace_ELBO(num_particles)), data


def make_scan(name, data, num_particles, length=100):
    """The scan inside ``svi.run``, compiled once, where that would compile on every call."""
    svi, data = make_svi(name, data, num_particles)
    state = svi.init(jax.random.PRNGKey(0), *data)
    scan = jax.jit(lambda s: jax.lax.scan(lambda s, _: svi.update(s, *data), s, length=length))

    def run(count):
        nonlocal state
        scans, start = max(1, count // length), time.perf_counter()
        for _ in range(scans):
            state, _ = jax.block_until_ready(scan(state))
        return (time.perf_counter() - start) * count / (scans * length)

    return run


def run_whole(name, data, num_particles, num_steps):
    svi, data = make_svi(name, data, num_particles)
    jax.block_until_ready(svi.run(jax.random.PRNGKey(0), num_steps, *data, progress_bar=False))


def make_step(name, data, num_particles):
    svi, data = make_svi(name, data, num_particles)
    state, update = svi.init(jax.random.PRNGKey(0), *data), jax.jit(svi.update)

    def step():
        nonlocal state
        state, loss = update(state, *data)
        return float(loss)

    return step


def poisson(x, y=None):
    weight = numpyro.sample("weight", dist.Normal(0.0, 3.0).expand([x.shape[1]]).to_event(1))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Poisson(jax.numpy.exp(x @ weight)), obs=y)


def poisson_answer(kind, train, x):
    """A fit of 1,000 steps, each row's quantiles from 1,000 draws, or the weights' quantiles."""
    key, levels = jax.random.PRNGKey(0), [0.05, 0.5, 0.95]

    def trained():
        guide = AutoNormal(poisson, init_loc_fn=numpyro.infer.init_to_feasible)
        svi = SVI(poisson, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
        return guide, jax.block_until_ready(svi.run(key, 1000, *train, progress_bar=False).params)

    if kind == "fit":
        return trained
    guide, params = trained()
    if kind == "summary":
        return lambda: jax.block_until_ready(guide.quantiles(params, levels))
    draw = jax.jit(Predictive(poisson, guide=guide, params=params, num_samples=1000))
    return lambda: np.quantile(np.asarray(draw(key, x)["y"]), levels, axis=0)
