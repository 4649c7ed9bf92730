"""The workloads in NumPyro, as a jitted step of its Trace_ELBO."""

import jax
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

from workloads import BATCH, SHAPES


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


def make_step(name, data, num_particles):
    model = linear if SHAPES[name][1] is None else make_network(*SHAPES[name])
    data = [jax.numpy.asarray(tensor.numpy()) for tensor in data]
    svi = SVI(model, AutoNormal(model), numpyro.optim.Adam(0.01), Trace_ELBO(num_particles))
    state, update = svi.init(jax.random.PRNGKey(0), *data), jax.jit(svi.update)

    def step():
        nonlocal state
        state, loss = update(state, *data)
        return float(loss)

    return step
