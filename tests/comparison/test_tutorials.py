"""Models in the shapes of Pyro's tutorials and examples, compared without a change to them.

Each is written anew, on simulated data, so that the best possible score is known.
"""

import math
from types import SimpleNamespace

import pyro
import pyro.contrib.gp as gp
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.contrib.forecast import ForecastingModel
from pyro.distributions import constraints
from pyro.infer import config_enumerate
from pyro.infer.autoguide import AutoDelta, AutoDiagonalNormal, AutoNormal
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroSample
from scipy import stats
from torch import nn

from pyro_pac2m import compare

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("float32"),
    pytest.mark.filterwarnings("ignore::pyro_pac2m.PAC2Warning"),
]
#: For networks and discrete latents, whose scripts choose a rate and a number of steps too.
STEPS = {"num_steps": 250, "lr": 0.05, "final_lr": 0.005}


def scores(make, train, test=None, **options):
    """The score per point of each default row. Every row must have run."""
    options = {"folds": None if test else 2, "num_samples": 500, "progress": False} | options
    table = compare(make, train, test, **options).table
    assert len(table) == 3 and table["mlpd"].notna().all(), table["status"]
    return table["mlpd"]


def assert_near(found, best, slack):
    """The ELBO's row is near the score of the true model, and no row is far above it."""
    assert found["Trace_ELBO"] > float(best) - slack, found
    assert found.max() < float(best) + slack, found


def positive(name, value):
    return pyro.param(name, lambda: torch.as_tensor(value), constraints.positive)


def test_a_coin_whose_tosses_are_a_list_of_numbers():
    """SVI, part I."""
    tosses = [torch.tensor(float(toss % 4 > 0)) for toss in range(16)]

    def model(tosses):
        fairness = pyro.sample("fairness", dist.Beta(10.0, 10.0))
        for i in range(len(tosses)):
            pyro.sample(f"toss_{i}", dist.Bernoulli(fairness), obs=tosses[i])

    def guide(tosses):
        pyro.sample("fairness", dist.Beta(positive("heads", 15.0), positive("tails", 15.0)))

    folds = [(range(8), range(8, 16))]
    exact = 0.75 * math.log(16 / 28) + 0.25 * math.log(12 / 28)
    found = scores(lambda: (model, guide), (tosses,), folds=folds)
    assert found["Trace_ELBO"] == pytest.approx(exact, abs=0.02)
    # The prior pulls towards a fair coin, so a loss may beat the posterior, but not the true coin.
    assert found.max() < 0.75 * math.log(0.75) + 0.25 * math.log(0.25)


def test_a_regression_that_is_a_module_with_priors_on_its_layer():
    """Bayesian regression, part 1."""

    class Regression(PyroModule):
        def __init__(self, width):
            super().__init__()
            self.layer = PyroModule[nn.Linear](width, 1)
            self.layer.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, width]).to_event(2))
            self.layer.bias = PyroSample(dist.Normal(0.0, 10.0).expand([1]).to_event(1))

        def forward(self, x, y=None):
            noise, mean = pyro.sample("noise", dist.Uniform(0.0, 10.0)), self.layer(x).squeeze(-1)
            with pyro.plate("countries", x.shape[0]):
                pyro.sample("income", dist.Normal(mean, noise), obs=y)
            return mean

    def make():
        model = Regression(3)
        return model, AutoDiagonalNormal(model)

    table = torch.randn(170, 4)
    truth = dist.Normal(9 + table[:, :3] @ torch.tensor([-2.0, -0.2, 0.4]), 0.9)
    table[:, 3] = truth.sample()
    best = truth.log_prob(table[:, 3]).mean()
    assert_near(scores(make, (table[:, :3], table[:, 3])), best, 0.08)


def test_schools_of_a_fixed_number_with_a_guide_for_each():
    """The example of the eight schools, with outcomes and their errors in one table."""
    count = 40
    errors = torch.linspace(9, 18, count)
    truth = dist.Normal(5.0, (errors**2 + 25).sqrt())
    table = torch.stack([truth.sample(), errors], 1)

    def model(table):
        y, error = table[:, 0], table[:, 1]
        with pyro.plate("schools", count):
            offset = pyro.sample("offset", dist.Normal(torch.zeros(count), 1.0))
        mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
        spread = pyro.sample("spread", dist.HalfCauchy(25.0))
        with pyro.plate("results", count):
            pyro.sample("y", dist.Normal(mean + spread * offset, error), obs=y)

    def guide(table):
        centres = pyro.param("centres", torch.randn(count))
        with pyro.plate("schools", count):
            pyro.sample("offset", dist.Normal(centres, positive("widths", torch.rand(count))))
        pyro.sample("mean", dist.Normal(pyro.param("level", torch.randn(())), positive("s", 0.1)))
        log_spread = dist.Normal(pyro.param("log_spread", torch.randn(())), positive("t", 0.1))
        pyro.sample(
            "spread", dist.TransformedDistribution(log_spread, dist.transforms.ExpTransform())
        )

    assert_near(scores(lambda: (model, guide), (table,)), truth.log_prob(table[:, 0]).mean(), 0.15)


def test_batting_averages_that_are_partly_pooled():
    """The baseball example."""
    at_bats = torch.full((60,), 45.0)
    truth = dist.BetaBinomial(13.0, 37.0, at_bats)
    hits = truth.sample()

    def model(at_bats, hits):
        level = pyro.sample("level", dist.Uniform(0.0, 1.0))
        strength = pyro.sample("strength", dist.Pareto(1.0, 1.5))
        with pyro.plate("players", at_bats.shape[0]):
            chance = pyro.sample("chance", dist.Beta(level * strength, (1 - level) * strength))
            return pyro.sample("hits", dist.Binomial(at_bats, chance), obs=hits)

    found = scores(lambda: (model, AutoNormal(model)), (at_bats, hits))
    assert_near(found, truth.log_prob(hits).mean(), 0.12)


def test_a_mixture_that_starts_from_its_data_is_refused_until_it_starts_from_constants():
    """The Gaussian mixture."""
    values = torch.cat([torch.randn(40), 10 + torch.randn(60)])

    @config_enumerate
    def model(values):
        shares = pyro.sample("shares", dist.Dirichlet(0.5 * torch.ones(2)))
        width = pyro.sample("width", dist.LogNormal(0.0, 2.0))
        with pyro.plate("components", 2):
            centres = pyro.sample("centres", dist.Normal(0.0, 10.0))
        with pyro.plate("values", len(values)):
            component = pyro.sample("component", dist.Categorical(shares))
            pyro.sample("value", dist.Normal(centres[component], width), obs=values)

    def maker(centres):
        def start(site):
            others = {"shares": torch.ones(2) / 2, "width": torch.tensor(3.0)}
            return centres() if site["name"] == "centres" else others[site["name"]]

        global_part = poutine.block(model, expose=["shares", "width", "centres"])
        return lambda: (model, AutoDelta(global_part, init_loc_fn=start))

    with pytest.raises(ValueError, match="initial value of 'AutoDelta.centres'.*from a constant"):
        scores(maker(lambda: torch.stack([values.min(), values.max()])), (values,))
    is_held = torch.arange(100) % 2 == 0
    clusters = values[:40][~is_held[:40]], values[40:][~is_held[40:]]
    centres = torch.stack([cluster.mean() for cluster in clusters])
    width = torch.cat([cluster - cluster.mean() for cluster in clusters]).std(correction=0)
    shares = dist.Categorical(torch.tensor([0.4, 0.6]))
    by_hand = dist.MixtureSameFamily(shares, dist.Normal(centres, width)).log_prob(values[is_held])
    found = scores(maker(lambda: torch.tensor([2.0, 7.0])), (values,), folds=[(~is_held, is_held)])
    assert_near(found, by_hand.mean(), 0.02)


def two_patterns(count, size=12):
    """Noisy images of two kinds, and their true log-probability per image."""
    patterns = 0.1 + 0.8 * (torch.arange(size) < size // 2).float()
    images = dist.Bernoulli(torch.stack([patterns, 1 - patterns])).to_event(1)
    truth = dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), images)
    drawn = truth.sample([count])
    return drawn, truth.log_prob(drawn).mean()


def test_an_autoencoder_whose_model_and_guide_are_methods():
    """The variational autoencoder."""

    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Linear(12, 4)
            self.decoder = nn.Sequential(nn.Linear(2, 12), nn.Sigmoid())

        def model(self, images):
            pyro.module("decoder", self.decoder)
            with pyro.plate("images", images.shape[0]):
                prior = dist.Normal(images.new_zeros(images.shape[0], 2), 1.0)
                probs = self.decoder(pyro.sample("code", prior.to_event(1)))
                pixels = dist.Bernoulli(probs, validate_args=False).to_event(1)
                pyro.sample("pixels", pixels, obs=images.reshape(-1, 12))

        def guide(self, images):
            pyro.module("encoder", self.encoder)
            with pyro.plate("images", images.shape[0]):
                centre, log_width = self.encoder(images.reshape(-1, 12)).chunk(2, -1)
                pyro.sample("code", dist.Normal(centre, log_width.exp()).to_event(1))

    def make():
        network = Autoencoder()
        return network.model, network.guide

    images, best = two_patterns(300)
    assert_near(scores(make, (images.reshape(-1, 1, 3, 4),), local="guide", **STEPS), best, 0.6)


def test_hidden_markov_sequences_of_several_lengths_in_minibatches():
    """The first model of the example on hidden Markov models."""
    count, longest, tones = 24, 4, 12
    first, _ = two_patterns(count)
    states = (first[:, :6].mean(1) > 0.5).float()[:, None, None]  # which never change
    pattern = (torch.arange(tones) < 6).float()
    truth = dist.Bernoulli((0.1 + 0.8 * (states == pattern)).expand(count, longest, tones))
    sequences, lengths = truth.sample(), 2 + torch.arange(count) % 3
    is_sounded = torch.arange(longest) < lengths[:, None]
    best = (truth.log_prob(sequences).sum(-1) * is_sounded).sum(-1).mean() - math.log(2)

    def model(sequences, lengths, args, batch_size=None):
        number, most_steps, width = map(int, sequences.shape)
        assert lengths.shape == (number,) and lengths.max() <= most_steps
        moves = dist.Dirichlet(0.9 * torch.eye(args.states) + 1).to_event(1)
        moves = pyro.sample("probs_move", moves)
        sounds = dist.Beta(1.0, 1.0).expand([args.states, width]).to_event(2)
        sounds = pyro.sample("probs_sound", sounds)
        tone_plate = pyro.plate("tones", width, dim=-1)
        with pyro.plate("sequences", number, batch_size, dim=-2) as batch:
            lengths, state = lengths[batch], 0
            for t in pyro.markov(range(most_steps)):
                with poutine.mask(mask=(t < lengths).unsqueeze(-1)):
                    infer = {"enumerate": "parallel"}
                    state = pyro.sample(f"state_{t}", dist.Categorical(moves[state]), infer=infer)
                    with tone_plate:
                        fn = dist.Bernoulli(sounds[state.squeeze(-1)])
                        pyro.sample(f"tones_{t}", fn, obs=sequences[batch, t])

    def make():
        probs = poutine.block(model, expose_fn=lambda msg: msg["name"].startswith("probs_"))
        return model, AutoDelta(probs)

    arguments = sequences, lengths, SimpleNamespace(states=2), 16
    found = scores(make, arguments, num_particles=2, num_samples=10, **STEPS | {"lr": 0.2})
    assert_near(found, best, 5.0)  # without the states, a sequence loses 12 nats


def test_topics_of_documents_that_lie_along_the_last_dim():
    """Amortised latent Dirichlet allocation."""
    args = SimpleNamespace(topics=2, words=6, length=10, documents=60)
    by_topic = torch.tensor([[9.0, 9, 9, 1, 1, 1], [1, 1, 1, 9, 9, 9]])
    kinds = dist.Categorical(by_topic[torch.arange(args.documents) % 2])
    corpus = kinds.sample([args.length])

    def model(corpus, args, batch_size=None):
        with pyro.plate("topics", args.topics):
            vocabulary = pyro.sample("vocabulary", dist.Dirichlet(torch.ones(args.words)))
        with pyro.plate("documents", args.documents) as index:
            assert corpus.shape == (args.length, args.documents)
            shares = pyro.sample("shares", dist.Dirichlet(0.5 * torch.ones(args.topics)))
            with pyro.plate("words", args.length):
                topic = pyro.sample(
                    "topic", dist.Categorical(shares), infer={"enumerate": "parallel"}
                )
                pyro.sample("word", dist.Categorical(vocabulary[topic]), obs=corpus[:, index])

    def make():
        encoder = nn.Linear(args.words, args.topics)

        def guide(corpus, args, batch_size=None):
            seen = positive("seen", 1 + 5 * torch.rand(args.topics, args.words))
            with pyro.plate("topics", args.topics):
                pyro.sample("vocabulary", dist.Dirichlet(seen))
            pyro.module("encoder", encoder)
            with pyro.plate("documents", args.documents, batch_size) as index:
                words = corpus[:, index]
                counts = torch.zeros(args.words, len(index)).scatter_add(0, words, 1.0 + 0 * words)
                pyro.sample(
                    "shares", dist.Dirichlet(0.3 + nn.functional.softplus(encoder(counts.T)))
                )

        return model, guide

    best = kinds.log_prob(corpus).sum(0).mean() - math.log(2)
    found = scores(make, (corpus, args, 30), **STEPS | {"lr": 0.2})
    assert_near(found, best, 1.8)  # without the topics, a document loses 3 nats


def test_topics_with_batch_norm_and_a_total_that_python_reads():
    """ProdLDA."""

    class Topics(nn.Module):
        def __init__(self):
            super().__init__()
            norm = nn.BatchNorm1d(4, affine=False)
            self.encoder = nn.Sequential(nn.Dropout(0.1), nn.Linear(6, 4), norm)
            self.decoder = nn.Linear(2, 6)

        def model(self, documents):
            pyro.module("decoder", self.decoder)
            with pyro.plate("documents", documents.shape[0]):
                prior = dist.Normal(documents.new_zeros(documents.shape[0], 2), 1.0)
                shares = pyro.sample("topics", prior.to_event(1)).softmax(-1)
                most = int(documents.sum(-1).max())
                words = dist.Multinomial(most, self.decoder(shares).softmax(-1))
                pyro.sample("counts", words, obs=documents)

        def guide(self, documents):
            pyro.module("encoder", self.encoder)
            with pyro.plate("documents", documents.shape[0]):
                centre, log_variance = self.encoder(documents).chunk(2, -1)
                pyro.sample("topics", dist.Normal(centre, (0.5 * log_variance).exp()).to_event(1))

    def make():
        network = Topics()
        return network.model, network.guide

    by_topic = torch.tensor([[9.0, 9, 9, 1, 1, 1], [1, 1, 1, 9, 9, 9]])
    kinds = dist.Multinomial(12, by_topic[torch.arange(200) % 2])
    documents = kinds.sample()
    best = kinds.log_prob(documents).mean() - math.log(2)
    assert_near(scores(make, (documents,), **STEPS), best, 1.5)  # without topics it loses 3.7


def test_a_forecasting_model_with_a_level_that_drifts():
    """Forecasting, part I."""

    class Drifting(ForecastingModel):
        def model(self, zero_data, covariates):
            start = pyro.sample("start", dist.Normal(0.0, 10.0).expand([1]).to_event(1))
            pace = pyro.sample("pace", dist.LogNormal(-2.0, 0.5).expand([1]).to_event(1))
            with self.time_plate, poutine.reparam(config={"drift": LocScaleReparam()}):
                drift = pyro.sample("drift", dist.Normal(zero_data, pace).to_event(1))
            noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0).expand([1]).to_event(1))
            self.predict(dist.Normal(0.0, noise), start + drift.cumsum(-2))

    def make():
        model = Drifting()
        return model, AutoNormal(model)

    level = 3 + 0.1 * torch.randn(90, 1).cumsum(0)
    series = level + torch.randn(90, 1)
    folds = [(range(60), range(60, 75)), (range(75), range(75, 90))]
    found = scores(make, (series, torch.zeros(90, 0)), folds=folds)
    assert_near(found, dist.Normal(level, 1.0).log_prob(series)[60:].mean(), 0.25)


def wave(count):
    x = 5 * torch.rand(count)
    truth = dist.Normal(0.5 * (3 * x).sin(), 0.2)
    y = truth.sample()
    return x, y, truth.log_prob(y)


def test_a_sparse_gaussian_process_that_holds_its_data():
    """Gaussian processes, the variational sparse one."""
    x, y, best = wave(120)

    def make():
        inducing, likelihood = torch.linspace(0, 5, 12), gp.likelihoods.Gaussian()
        kernel = gp.kernels.RBF(1, lengthscale=torch.tensor(0.5))
        process = gp.models.VariationalSparseGP(
            x, y, kernel, inducing, likelihood, whiten=True, jitter=1e-3
        )
        return process.model, process.guide

    assert_near(scores(make, (), num_samples=10, **STEPS), best.mean(), 0.3)


def test_an_exact_gaussian_process_is_refused_until_its_folds_go_forward():
    """Gaussian processes, the exact one. Its values form one point."""
    x, y, _ = wave(40)

    def make():
        process = gp.models.GPRegression(x, y, gp.kernels.RBF(1), noise=torch.tensor(0.1))
        return process.model, process.guide

    def make_with_arguments():
        process = gp.models.GPRegression(x[:1] * 0, None, gp.kernels.RBF(1), torch.tensor(0.1))

        def model(x, y):
            process.set_data(x, y)
            process.model()

        return model, lambda x, y: process.guide()

    with pytest.raises(ValueError, match="form one point.*pass it as an argument.*directly follow"):
        scores(make, ())
    options = {"num_steps": 1, "lr": 1e-9, "folds": [(range(30), range(30, 40))]}
    found = scores(make_with_arguments, (x, y), **options)
    covariance = (-0.5 * (x[:, None] - x) ** 2).exp() + 0.1 * torch.eye(40)
    past, whole = (
        stats.multivariate_normal.logpdf(y[:n], cov=covariance[:n, :n]) for n in (30, 40)
    )
    assert found.tolist() == pytest.approx([whole - past] * 3, abs=0.01)
