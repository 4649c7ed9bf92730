"""A point's result does not depend on its batch, and dropout can be turned off."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import pyro_pac2m as pac
from pyro_pac2m import PAC2Bayes, compare, fit

X = torch.linspace(4, 6, 12, dtype=torch.double)[:, None]
#: What the frozen networks below give under eval().
SCORE = dist.Normal(X[:, 0], 1.0).log_prob(torch.tensor(5.0)).mean().item()
DATA = X, torch.full_like(X[:, 0], 5.0)
pytestmark = pytest.mark.filterwarnings("ignore:More draws", "ignore:All particles")


class Functional(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5, self.training)


LAYERS = {
    "norm": lambda: nn.BatchNorm1d(1, eps=1e-12, momentum=0.0, affine=False),
    "dropout": nn.Dropout,
    "functional": Functional,
}


def pair(net):
    def model(x, y=None):
        mean = net(x)[:, 0] + 0 * pyro.param("unused", lambda: torch.zeros(()))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    return model, lambda x, y=None: None


@pytest.mark.parametrize("layer", LAYERS)
def test_eval_mode_gives_the_score_of_eval_on_every_route_and_leaves_the_modes(layer):
    net = nn.Sequential(LAYERS[layer](), nn.Dropout().eval())
    options = {"eval_mode": True, "num_samples": 4}
    training = {"num_steps": 2, "eval_mode": True}
    losses = {"ELBO": PAC2Bayes(2, variance_weight=0)}
    scores = [
        pac.evaluate(*pair(net), DATA, **options).mlpd,
        pac.log_likelihood(*pair(net), DATA, **options).mean().item(),
        pac.to_arviz(*pair(net), DATA, **options)["log_likelihood"]["y"].mean().item(),
        fit(*pair(net), DATA, validation=DATA, **training).history["validation"].iloc[-1],
        compare(lambda: pair(net), (X, DATA[1] + 1), DATA, losses=losses, **training)
        .table["mlpd"]
        .item(),
    ]
    assert scores == pytest.approx([SCORE] * 5)
    means = pac.predict_rows(*pair(net), DATA, **options)["mean"]
    assert means.tolist() == pytest.approx(X[:, 0].tolist())
    draws = pac.predict(*pair(net), (X,), eval_mode=True, seed=0)["y"]
    assert draws.std(0).mean() == pytest.approx(1, abs=0.1)
    assert [part.training for part in net.modules()] == [True, True, False]


def test_a_batch_norm_uses_its_running_statistics_and_keeps_its_mode():
    net, options = LAYERS["norm"](), {"num_samples": 4}
    scores = [
        pac.evaluate(*pair(net), DATA, **options).mlpd,
        pac.log_likelihood(*pair(net), DATA, **options).mean().item(),
        pac.to_arviz(*pair(net), DATA, **options)["log_likelihood"]["y"].mean().item(),
    ]
    assert scores == pytest.approx([SCORE] * 3)
    assert pac.predict_rows(*pair(net), (X[:1],))["mean"].item() == pytest.approx(4)
    assert pac.predict(*pair(net), (X,))["y"].mean() == pytest.approx(5, abs=0.05)
    assert net.training


def test_dropout_stays_on_unless_it_is_turned_off():
    assert pac.evaluate(*pair(nn.Dropout()), DATA, num_samples=50).mlpd < SCORE - 3
    with pytest.raises(ValueError, match="needs validation data"):
        fit(*pair(nn.Dropout()), DATA, eval_mode=True)
