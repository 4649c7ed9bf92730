"""Models and guides in every idiom. Each entry builds a fresh case."""

import functools
from dataclasses import dataclass, field

import pyro
import pyro.contrib.gp as gp
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.contrib.easyguide import easy_guide
from pyro.contrib.forecast import ForecastingModel
from pyro.distributions import constraints
from pyro.infer import autoguide as auto
from pyro.infer import config_enumerate, reparam
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn

N = 6
ZOO = {}


@dataclass
class Case:
    model: object
    guide: object
    args: tuple = ()
    points: int = N
    #: The engine that is chosen by default, and whether the particle plate can run the case.
    engine: str = "vmap"
    plate: bool = True
    options: dict = field(default_factory=dict)
    enumerates: bool = False
    #: The latents that belong to a point, with the guide's sites that draw them.
    local: tuple = ()
    #: A pattern for the warnings that the case rightly gets.
    warns: str | None = None


def case(build):
    ZOO[build.__name__] = build
    return build


def data(*shape):
    return torch.randn(shape or (N,), generator=torch.Generator().manual_seed(1)) + 0.5


def standard(name, *event):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(event).to_event(len(event)))


def normal_guide(model):
    return auto.AutoNormal(model, init_loc_fn=auto.init_to_median, init_scale=0.4)


def auto_case(model, *args, **options):
    return Case(model, normal_guide(model), args, **options)


def auto_sites(*names):
    return (*names, *(f"{name}_unconstrained" for name in names))


def location(y):
    mu = standard("mu")
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def location_guide(*args, **kwargs):
    scale = pyro.param("scale", torch.tensor(0.7), constraint=constraints.positive)
    pyro.sample("mu", dist.Normal(pyro.param("loc", torch.tensor(0.2)), scale))


def regression(x, y=None):
    weight, noise = standard("weight", x.shape[1]), pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(x @ weight, noise), obs=y)


# Data


@case
def plain():
    return Case(location, location_guide, (data(),))


@case
def matrix_product():
    return auto_case(regression, data(N, 3), data(), plate=False)


@case
def minibatch():
    def model(y):
        mu = standard("mu")
        with pyro.plate("data", len(y), subsample_size=3) as rows:
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y[rows])

    return auto_case(model, data(100), points=3)


@case
def sizeless_logistic():
    def model(x, y):
        beta = standard("beta", 3)
        with pyro.plate("data"):
            pyro.sample("y", dist.Bernoulli(logits=x.matmul(beta)), obs=y)

    return auto_case(model, data(N, 3), (data() > 0.5).to(data().dtype), plate=False)


@case
def event_latent_beside_plate():
    def model(y):
        w = standard("w", 2)
        with pyro.plate("data", 5):
            pyro.sample("y", dist.Normal(w[..., 0], w[..., 1].exp()), obs=y)

    return auto_case(model, data(5), points=5)


@case
def two_sites_with_different_scales():
    def model(y):
        mu = standard("mu")
        with pyro.plate("data", N):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y)
            with poutine.scale(scale=3.0):
                pyro.sample("count", dist.Poisson(mu.exp()), obs=y.abs().round())

    return auto_case(model, data())


@case
def plates_with_a_gap():
    def model(y):
        mu = standard("mu")
        with pyro.plate("rows", N, dim=-2):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    return auto_case(model, data(N, 2))


@case
def markov_chain():
    def model(y):
        state = standard("start")
        for t in pyro.markov(range(N)):
            state = pyro.sample(f"state_{t}", dist.Normal(state, 1.0))
            pyro.sample(f"y_{t}", dist.Normal(state, 1.0), obs=y[t])

    return auto_case(model, data())


@case
def subsampled_sequential_plate():
    def model(y):
        mu = standard("mu")
        for i in pyro.plate("data", N, subsample_size=3):
            pyro.sample(f"y_{i}", dist.Normal(mu, 1.0), obs=y[i])

    return Case(model, location_guide, (data(),), points=3)


@case
def residuals():
    def model(y):
        mu = standard("mu")
        with pyro.plate("data", N):
            pyro.sample("residual", dist.Normal(0.0, 1.0), obs=y - mu)

    return auto_case(model, data())


@case
def multivariate_likelihood():
    def model(y):
        mean = standard("mu")[..., None].expand(*standard("other").shape, N)
        pyro.sample("y", dist.MultivariateNormal(mean, torch.eye(N) + 0.5), obs=y)

    return auto_case(model, data(), points=1, warns="one point")


@case
def continuous_obs_mask():
    def model(y, seen):
        mu = standard("mu")
        with pyro.plate("data", N):
            filled = pyro.sample("y", dist.Normal(mu, 1.0), obs=y, obs_mask=seen)
            pyro.sample("later", dist.Normal(filled, 1.0), obs=-y)

    return auto_case(model, data(), torch.arange(N) < 4, points=N, local=auto_sites("y_unobserved"))


@case
def nan_masked_multivariate():
    def model(y):
        mu = standard("mu", 2)
        with pyro.plate("data", N):
            pyro.sample("y", dist.NanMaskedMultivariateNormal(mu, torch.eye(2)), obs=y)

    y = data(N, 2)
    y[0], y[1, 0] = torch.nan, torch.nan
    return auto_case(model, y, points=N - 1)


@case
def learned_scale():
    def model(y):
        mu = standard("mu")
        scale = pyro.param("weights", torch.linspace(1, 2, N), constraints.positive)
        with pyro.plate("data", N), poutine.scale(scale=scale):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    return Case(model, location_guide, (data(),))


@case
def factors_everywhere():
    def model(y):
        mu = standard("mu")
        pyro.factor("penalty", -mu.abs())
        pyro.deterministic("twice", 2 * mu, event_dim=0)
        with pyro.plate("data", N):
            pyro.factor("likelihood", -(y - mu).abs())

    def guide(y):
        free = pyro.sample(
            "free",
            dist.Normal(pyro.param("loc", torch.tensor(0.1)), 0.5),
            infer={"is_auxiliary": True},
        )
        pyro.factor("jacobian", -free, has_rsample=True)
        pyro.sample("mu", dist.Delta(free.exp()))

    return Case(model, guide, (data(),))


@case
def sites_that_come_and_go():
    def model(y):
        mu = standard("mu")
        if mu > 0.2:
            mu = mu + standard("extra")
        with pyro.plate("data", N):
            pyro.sample(
                "wide" if mu > 0 else "narrow", dist.Normal(mu, 2.0 if mu > 0 else 1.0), obs=y
            )

    def guide(y):
        loc = pyro.param("loc", torch.tensor(0.2))
        if pyro.sample("mu", dist.Normal(loc, 1.0)) > 0.2:
            pyro.sample("extra", dist.Normal(loc, 1.0))

    return Case(model, guide, (data(),), engine="loop", plate=False)


@case
def random_number_of_latents():
    def parts(count, loc):
        with pyro.plate("parts", int(count) + 1):
            return pyro.sample("part", dist.Normal(loc, 1.0)).sum()

    def model(y):
        total = parts(pyro.sample("count", dist.Poisson(2.0)), 0.0)
        with pyro.plate("data", N):
            pyro.sample("y", dist.Normal(total, 1.0), obs=y)

    def guide(y):
        parts(
            pyro.sample("count", dist.Poisson(pyro.param("rate", torch.tensor(2.0)))),
            pyro.param("loc", torch.tensor(0.1)),
        )

    return Case(model, guide, (data(),), engine="loop", plate=False)


# Reparameterisers


def schools(y):
    mu, tau = standard("mu"), pyro.sample("tau", dist.HalfNormal(1.0))
    with pyro.plate("schools", len(y)):
        theta = pyro.sample("theta", dist.Normal(mu, tau))
        pyro.sample("y", dist.Normal(theta, 1.0), obs=y)


@case
def loc_scale_latent():
    return auto_case(
        poutine.reparam(schools, {"theta": reparam.LocScaleReparam()}),
        data(),
        local=auto_sites("theta_decentered"),
    )


@case
def loc_scale_observed():
    return auto_case(poutine.reparam(location, {"y": reparam.LocScaleReparam(0.0)}), data())


@case
def transform_observed():
    def model(y):
        mu = pyro.sample("mu", dist.LogNormal(0.0, 1.0))
        with pyro.plate("data", N):
            pyro.sample("y", dist.LogNormal(mu, 1.0), obs=y)

    config = dict.fromkeys(["mu", "y"], reparam.TransformReparam())
    return auto_case(poutine.reparam(model, config), data().exp())


def series(y):
    level = standard("steps", N).cumsum(-1)
    pyro.sample("y", dist.Normal(level, 1.0).to_event(1), obs=y)


@case
def haar_latent():
    return auto_case(poutine.reparam(series, {"steps": reparam.HaarReparam()}), data())


@case
def haar_observed():
    model = poutine.reparam(series, {"y": reparam.HaarReparam()})
    return auto_case(model, data(), points=1, warns="one point")


@case
def neutra():
    flow = auto.AutoIAFNormal(schools)
    flow(data())
    model = reparam.NeuTraReparam(flow).reparam(schools)
    return auto_case(model, data(), plate=False)


@case
def stable_observed():
    def model(y):
        mu = standard("mu")
        with pyro.plate("data", N):
            pyro.sample("y", dist.Stable(1.5, 0.3, 1.0, mu), obs=y)

    return auto_case(
        poutine.reparam(model, {"y": reparam.StableReparam()}),
        data(),
        local=auto_sites(*(f"y_{a}_{b}" for a in "zt" for b in ("uniform", "exponential"))),
    )


# Contributed modules


def sparse_gp(likelihood, y):
    x = torch.linspace(0, 3, N)
    model = gp.models.VariationalSparseGP(
        x, y, gp.kernels.RBF(1), x[::2].clone(), likelihood, num_data=60
    )
    return model.model, model.guide


@case
def variational_gp_gaussian():
    return Case(*sparse_gp(gp.likelihoods.Gaussian(), data()), warns="same likelihood")


@case
def variational_gp_binary():
    y = (data() > 0.5).to(data().dtype)
    return Case(*sparse_gp(gp.likelihoods.Binary(), y), plate=False)


@case
def exact_gp():
    model = gp.models.GPRegression(torch.linspace(0, 3, N), data(), gp.kernels.RBF(1))
    model.kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
    model.kernel.autoguide("lengthscale", dist.Normal)
    return Case(model.model, model.guide, points=1, plate=False, warns="one point")


@case
def forecast():
    class Trend(ForecastingModel):
        def model(self, zero_data, covariates):
            with self.time_plate:
                drift = pyro.sample("drift", dist.Normal(zero_data, 0.1).to_event(1))
            self.predict(dist.Normal(0.0, 1.0), standard("bias", 1) + drift.cumsum(-2))

    return auto_case(Trend(), data(N, 1), torch.zeros(N, 0))


# Networks


class Network(PyroModule):
    def __init__(self, middle=None):
        super().__init__()
        self.first, self.last = PyroModule[nn.Linear](2, 3), nn.Linear(3, 1)
        self.first.weight = PyroSample(dist.Normal(0.0, 1.0).expand([3, 2]).to_event(2))
        self.noise = PyroParam(torch.tensor(1.0), constraints.positive)
        self.middle = middle or nn.Tanh()

    def forward(self, x, y=None):
        mean = self.last(self.middle(self.first(x))).squeeze(-1)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, self.noise), obs=y)


@case
def pyro_sample_network():
    return auto_case(Network(), data(N, 2), data(), plate=False)


@case
def dropout_network():
    return auto_case(Network(nn.Dropout(0.3)), data(N, 2), data(), plate=False)


@case
def value_kept_on_self():
    class Keeper(PyroModule):
        def forward(self, y):
            self.mu = standard("mu")
            self.twice = 2 * self.mu
            with pyro.plate("data", N):
                pyro.sample("y", dist.Normal(self.twice, 1.0), obs=y)

    return auto_case(Keeper(), data())


@case
def recurrent_network():
    rnn = nn.GRU(1, 1)

    def model(y):
        pyro.module("rnn", rnn)
        mean = rnn(standard("inputs", N, 1))[0][:, 0]
        with pyro.plate("data", N):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    return auto_case(model, data(), plate=False)


@case
def derivative_in_the_model():
    def model(y):
        x = torch.linspace(0, 1, N).requires_grad_()
        slope = torch.autograd.grad((standard("mu") * x).sin().sum(), x, create_graph=True)[0]
        with pyro.plate("data", N):
            pyro.sample("y", dist.Normal(slope + standard("z"), 1.0), obs=y)

    return auto_case(model, data(), engine="loop", plate=False, local=auto_sites("z"))


# Local latents


def autoencoder(beta=1.0, pixels="event"):
    encoder, decoder = nn.Linear(3, 2), nn.Linear(2, 3)

    def model(x):
        pyro.module("decoder", decoder)
        images = pyro.plate("images", len(x), dim=-2 if pixels == "plate" else -1)
        with images, poutine.scale(scale=beta):
            mean = decoder(standard("z", 2))
        if pixels == "plate":
            with images, pyro.plate("pixels", 3, dim=-1):
                pyro.sample("x", dist.Normal(mean.squeeze(-2), 1.0), obs=x)
        elif pixels == "event":
            with images:
                pyro.sample("x", dist.Normal(mean, 1.0).to_event(1), obs=x)
        else:
            pyro.sample("x", dist.Normal(mean, 1.0).to_event(2), obs=x)

    def guide(x):
        pyro.module("encoder", encoder)
        loc = encoder(x[:, None] if pixels == "plate" else x)
        with pyro.plate("images", len(x), dim=-2 if pixels == "plate" else -1):
            with poutine.scale(scale=beta):
                pyro.sample("z", dist.Normal(loc, 0.7).to_event(1))

    return Case(model, guide, (data(N, 3),), plate=pixels != "none", local=("z",))


ZOO["vae"] = autoencoder
ZOO["beta_vae"] = functools.partial(autoencoder, beta=4.0)
ZOO["vae_with_pixel_plate"] = functools.partial(autoencoder, pixels="plate")
ZOO["vae_without_data_plate"] = functools.partial(autoencoder, pixels="none")


def groups(y, batch=None):
    mu = standard("mu")
    with pyro.plate("groups", len(y), subsample_size=batch, dim=-2) as rows:
        effect = pyro.sample("effect", dist.Normal(mu, 1.0))
        with pyro.plate("items", y.shape[1], dim=-1):
            pyro.sample("y", dist.Normal(effect, 1.0), obs=y[rows])


@case
def hierarchical():
    return auto_case(groups, data(3, 2))


@case
def subsampled_groups():
    return auto_case(groups, data(5, 3), 2)


@case
def groups_as_points():
    return auto_case(
        groups,
        data(5, 3),
        2,
        points=2,
        options={"data_plates": ["groups"]},
        local=auto_sites("effect"),
    )


@case
def matrix_factorisation():
    def model(y):
        rows, columns = pyro.plate("rows", 3, dim=-2), pyro.plate("columns", 2, dim=-1)
        with rows:
            u = standard("u", 2)
        with columns:
            v = standard("v", 2)
        with rows, columns:
            pyro.sample("y", dist.Normal((u * v).sum(-1), 1.0), obs=y)

    return auto_case(model, data(3, 2))


# Discrete latents


def coins(y, batch=None):
    mu = standard("mu")
    with pyro.plate("data", len(y), subsample_size=batch) as rows:
        z = pyro.sample("z", dist.Bernoulli(0.3))
        pyro.sample("y", dist.Normal(mu + z, 1.0), obs=y[rows])


def coins_guide(y, batch=None, infer=None):
    location_guide()
    logits = pyro.param("logits", torch.linspace(-1, 1, len(y)))
    with pyro.plate("data", len(y), subsample_size=batch) as rows:
        pyro.sample("z", dist.Bernoulli(logits=logits[rows]), infer=infer)


@case
def subsampled_bernoulli():
    return Case(coins, coins_guide, (data(), 3), points=3, local=("z",))


@case
def bernoulli_with_baseline():
    infer = {"baseline": {"use_decaying_avg_baseline": True}}
    return Case(coins, functools.partial(coins_guide, infer=infer), (data(),), local=("z",))


def mixture(y):
    locs = standard("locs", 2)
    weights = pyro.param("weights", torch.tensor([0.3, 0.7]), constraints.simplex)
    with pyro.plate("data", len(y)):
        z = pyro.sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(pyro.ops.indexing.Vindex(locs)[..., z], 1.0), obs=y)


@case
def enumerated_mixture():
    return Case(
        mixture, normal_guide(poutine.block(mixture, hide=["z"])), (data(),), enumerates=True
    )


@config_enumerate
def hidden_markov(y, lengths, batch=None):
    stay = pyro.sample("stay", dist.Beta(2.0, 2.0))
    with pyro.plate("sequences", len(y), subsample_size=batch, dim=-2) as rows:
        state = torch.zeros(())
        for t in pyro.markov(range(y.shape[1])):
            with poutine.mask(mask=(t < lengths[rows])[:, None]):
                probs = state * stay + (1 - state) * (1 - stay)
                state = pyro.sample(f"state_{t}", dist.Bernoulli(probs))
                with pyro.plate(f"tones_{t}", 2, dim=-1):
                    pyro.sample(f"y_{t}", dist.Normal(state, 1.0), obs=y[rows, t])


@case
def enumerated_hidden_markov():
    guide = normal_guide(poutine.block(hidden_markov, expose=["stay"]))
    args = data(5, 4, 2), torch.tensor([4, 2, 3, 1, 4]), 3
    return Case(hidden_markov, guide, args, points=3, enumerates=True)


@case
def enumerated_prior_of_a_local():
    def model(y):
        with pyro.plate("data", N):
            cluster = pyro.sample("cluster", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
            z = pyro.sample("z", dist.Normal(2 * cluster, 1.0))
            pyro.sample("y", dist.Normal(z, 1.0), obs=y)

    def guide(y):
        with pyro.plate("data", N):
            pyro.sample("z", dist.Normal(pyro.param("gain", torch.tensor(0.5)) * y, 0.5))

    return Case(model, guide, (data(),), enumerates=True)


# Guides


def easy(model):
    @easy_guide(model)
    def guide(self, y):
        group = self.group(match="mu|tau")
        loc = pyro.param("loc", torch.zeros(group.event_shape))
        group.sample("shared", dist.Normal(loc, 0.3).to_event(1))
        local = self.group(match="theta")
        with self.plate("schools", len(y)):
            local.sample(
                "local",
                dist.Normal(pyro.param("gain", torch.ones(1)) * y[:, None], 0.5).to_event(1),
            )

    return guide


def guide_list(model):
    guide = auto.AutoGuideList(model)
    guide.append(auto.AutoMultivariateNormal(poutine.block(model, hide=["theta"])))
    guide.append(auto.AutoNormal(poutine.block(model, expose=["theta"])))
    return guide


def laplace_and_callable(model):
    guide = auto.AutoGuideList(model)
    guide.append(auto.AutoLaplaceApproximation(poutine.block(model, hide=["mu"])))
    guide.append(auto.AutoCallable(model, location_guide))
    return guide


def spline_flow(model):
    return auto.AutoNormalizingFlow(
        model, functools.partial(dist.transforms.iterated, 1, dist.transforms.spline)
    )


GUIDES = {
    "AutoNormal": auto.AutoNormal,
    "AutoDelta": auto.AutoDelta,
    "AutoDiagonalNormal": auto.AutoDiagonalNormal,
    "AutoMultivariateNormal": auto.AutoMultivariateNormal,
    "AutoLowRankMultivariateNormal": auto.AutoLowRankMultivariateNormal,
    "AutoIAFNormal": auto.AutoIAFNormal,
    "AutoNormalizingFlow": spline_flow,
    "AutoLaplaceApproximation": auto.AutoLaplaceApproximation,
    "AutoStructured": auto.AutoStructured,
    "AutoGaussian": auto.AutoGaussian,
    "AutoNormalMessenger": auto.AutoNormalMessenger,
    "AutoHierarchicalNormalMessenger": auto.AutoHierarchicalNormalMessenger,
    "AutoRegressiveMessenger": auto.AutoRegressiveMessenger,
    "AutoGuideList": guide_list,
    "AutoCallable": laplace_and_callable,
    "easyguide": easy,
}
LOCAL_SCHOOLS = {
    **dict.fromkeys(["AutoNormal", "AutoGuideList"], auto_sites("theta")),
    **dict.fromkeys([name for name in GUIDES if name.endswith("Messenger")], ("theta",)),
    "easyguide": ("theta", "local"),
}
POINT_ESTIMATES = {"AutoDelta", "AutoLaplaceApproximation"}


def guide_case(name):
    warns = "same likelihood" if name in POINT_ESTIMATES | {"AutoCallable"} else None
    engine = "plate" if name == "AutoNormalizingFlow" else "vmap"  # splines index by masks
    return Case(
        schools,
        GUIDES[name](schools),
        (data(),),
        engine=engine,
        warns=warns,
        local=LOCAL_SCHOOLS.get(name, ()),
    )


ZOO.update({name: functools.partial(guide_case, name) for name in GUIDES})


@case
def auto_discrete_parallel():
    guide = auto.AutoGuideList(model := config_enumerate(coins))
    guide.append(auto.AutoNormal(poutine.block(model, hide=["z"])))
    guide.append(auto.AutoDiscreteParallel(poutine.block(model, expose=["z"])))
    return Case(model, guide, (data(),), warns="use TraceEnum_ELBO", local=("z",))


@case
def create_plates():
    def plates(y, batch):
        return pyro.plate("groups", len(y), subsample_size=batch, dim=-2)

    return Case(groups, auto.AutoNormal(groups, create_plates=plates), (data(5, 3), 2))


FAMILIES = {
    "Beta": lambda a: dist.Beta(a, 2.0),
    "Dirichlet": lambda a: dist.Dirichlet(a * torch.ones(3)),
    "Gamma": lambda a: dist.Gamma(a, 2.0),
    "Exponential": dist.Exponential,
    "StudentT": lambda a: dist.StudentT(a + 3),
    "Laplace": lambda a: dist.Laplace(a, 1.0),
    "Cauchy": lambda a: dist.Cauchy(a, 0.1),
    "Uniform": lambda a: dist.Uniform(-1.0, a),
    "Weibull": lambda a: dist.Weibull(a, 2.0),
    "Categorical": lambda a: dist.Categorical(logits=a * torch.arange(3) / 4),
    "OneHotCategorical": lambda a: dist.OneHotCategorical(logits=a * torch.arange(3) / 4),
    "Poisson": dist.Poisson,
    "Binomial": lambda a: dist.Binomial(3, logits=a - 1),
    "Geometric": lambda a: dist.Geometric(logits=a - 2),
    "NormalWithoutRsample": lambda a: dist.Normal(a, 1.0).has_rsample_(False),
}


def family_case(name):
    def model(y):
        value = pyro.sample("value", FAMILIES[name](torch.tensor(2.0)))
        mean = value[..., 0] if "Dirichlet" in name or "OneHot" in name else value
        with pyro.plate("data", N):
            pyro.sample("y", dist.Normal(1.0 * mean, 2.0), obs=y)

    def guide(y):
        pyro.sample(
            "value", FAMILIES[name](pyro.param("a", torch.tensor(1.5), constraints.positive))
        )

    return Case(model, guide, (data(),))


ZOO.update({f"{name}_guide": functools.partial(family_case, name) for name in FAMILIES})
