"""Models of a table of rows, each of which can be spelled in the ways that must not matter."""

import math
from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoNormal, init_to_feasible
from pyro.infer.reparam import LocScaleReparam

ROWS, GROUPS = 24, 3
#: Names that are prefixes of each other, numbered, scoped, or those of functions.
ODD_NAMES = {"w": "y_1", "y": "y", "z": "y_2", "mean": "a/load", "rows": "y_rows", "groups": "0"}


@dataclass
class Table:
    """``y`` is in ``unit``. With ``is_looped``, no fast engine can run the model."""

    kind: str
    has_odd_names: bool = False
    unit: float = 1.0
    is_looped: bool = False

    def name(self, plain):
        return ODD_NAMES.get(plain, plain) if self.has_odd_names else plain

    def __call__(self, x, y=None):
        w = pyro.sample(self.name("w"), dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        if self.is_looped and w[0] > 1e6:
            w = -w
        mean = pyro.deterministic(self.name("mean"), 0.5 + w[0] + w[1] * x[:, 0])
        if self.kind == "groups":
            with poutine.reparam(config={self.name("z"): LocScaleReparam(0.0)}):
                with pyro.plate(self.name("groups"), GROUPS):
                    effect = pyro.sample(self.name("z"), dist.Normal(0.0, 2.0))
            mean = mean + effect[x[:, 1].long()]
        with pyro.plate(self.name("rows"), len(x), subsample_size=self.subsample_size(x)) as rows:
            fn = self.likelihood(mean[rows])
            with poutine.mask(mask=x[rows, 1] < (2 if self.kind == "masked" else 9)):
                pyro.sample(self.name("y"), fn, obs=None if y is None else y[rows])

    def subsample_size(self, x):
        return 4 if self.kind == "minibatch" else None

    def likelihood(self, mean):
        if self.kind == "counts":
            return dist.Poisson(mean.exp())
        if self.kind == "local":
            mean = mean + pyro.sample(self.name("z"), dist.Normal(0.0, 0.5))
        if self.kind == "enumerated":
            infer = {"enumerate": "parallel"}
            mean = mean + pyro.sample(self.name("z"), dist.Bernoulli(0.3), infer=infer)
        return dist.Normal(self.unit * mean, self.unit)

    def guide(self):
        hidden = [self.name("z")] if self.kind == "enumerated" else []
        model = poutine.block(self, hide=hidden) if hidden else self
        return AutoNormal(model, init_loc_fn=init_to_feasible, init_scale=0.3)

    def make(self):
        return self, self.guide()

    def rows(self, seed):
        generator = torch.Generator().manual_seed(seed)
        feature, noise = torch.randn(2, ROWS, generator=generator)
        x = torch.stack([feature.clamp(-1.5, 1.5), torch.arange(ROWS) % GROUPS + 0.0], 1)
        y = 0.5 + 1.5 * noise.clamp(-1.8, 1.8)
        return x, y.abs().round() if self.kind == "counts" else self.unit * y

    @property
    def scale(self):
        return 1.0 if self.kind == "counts" else self.unit

    @property
    def log_scale(self):
        return math.log(self.scale)


KINDS = ["line", "counts", "groups", "local", "enumerated", "masked", "minibatch"]
