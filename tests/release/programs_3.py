"""The objects that the third release stored, and the models that they name.

Run as a script, with that release on the path, this writes the files:

    PYTHONPATH=CHECKOUT:tests python -m release.programs_3 tests/release/format_3

The pickles name the functions of this module, so those must stay as they are.
"""

import pickle
import sys
import warnings
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal
from torch import nn

import pyro_pac2m as pac
from release.programs_2 import make, table, tempered, walk
from zoo import data, location, location_guide, regression, schools, standard

QUICK = {"num_steps": 12, "lr": 0.1, "final_lr": 0.05, "progress": False}
with torch.random.fork_rng():
    TOP_LEVEL = nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1)).double()


def network():
    layers = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 1))
    return pac.to_bayesian(layers, ["0", "3"], prior_scale=0.5)


class OfNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x, y=None):
        mean = self.net(x)[..., 0]
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def of_top_level(x, y=None):
    mean = standard("mu") + pyro.module("net", TOP_LEVEL)(x)[:, 0]
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def no_guide(*args):
    pass


def trained(model, rows, guide=AutoNormal, **options):
    guide = guide(model) if isinstance(guide, type) else guide
    return pac.fit(model, guide, rows, seed=0, **(options or QUICK))


def losses():
    found = [
        pac.PACmBayes(4, mean_weight=0),
        pac.PACmBayes(4, mean_weight=0.3, elbo_weight=0.1, robustness=0.03, kl_weight=0.5),
        pac.PAC2Bayes(3, tight=False, log_max=1.0, data_plates=["data"], variance_weight=2.0),
        pac.PointwiseLoss(5, bound=tempered, particle_chunk=2),
        pac.PointwiseLoss(5, bound=pac.PACmBayes(elbo_weight=0.2, mean_weight=0).bound),
    ]
    for loss in found:
        loss.loss(location, location_guide, data())
    return found


def rows():
    return {"elbo": pac.PAC2Bayes(4, variance_weight=0), "m": pac.PACmBayes(4, mean_weight=0.4)}


def overtaken():
    """A fit whose tensors have been trained on since."""
    first = trained(location, (data(),), location_guide)
    trained(location, (data() - 5,), location_guide)
    return first


OBJECTS = {
    "losses": losses,
    "terms": lambda: losses()[1].terms,
    "explanation": lambda: losses()[1].explain(location, location_guide, data()),
    "guide": lambda: trained(location, (data(),), pac.AutoEnsemble).guide,
    "mixture": lambda: trained(location, (data(),), pac.AutoMixture).guide,
    "network": lambda: trained(OfNetwork(), table(), no_guide).model.net,
    "auto_fit": lambda: trained(regression, table(), num_steps="auto", progress=False),
    "fit_of_a_function": overtaken,
    "fit_of_a_mixture": lambda: trained(location, (data(),), pac.AutoMixture),
    "fit_of_a_network": lambda: trained(OfNetwork(), table(), no_guide),
    "fit_of_a_top_level_module": lambda: trained(of_top_level, table()),
    "fit_with_locals": lambda: trained(schools, (data(),)),
    "fit_of_a_series": lambda: trained(walk, (data(),)),
    "tuned_fit": lambda: pac.tune(make, (3 * data(60),), folds=2, losses=rows(), **QUICK),
    "evaluation": lambda: pac.evaluate(location, location_guide, (data(9),)),
    "diagnosis": lambda: pac.diagnose(location, location_guide, (2 * data(60),)),
    "comparison": lambda: pac.compare(
        {"one": make}, (3 * data(120),), folds=2, groups=list(range(40)) * 3, losses=rows(), **QUICK
    ),
}


def store(folder):
    for name, build in OBJECTS.items():
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        item = build()
        if isinstance(item, nn.Module):
            prefix = "" if name == "guide" else f"{name}_"
            pyro.get_param_store().save(folder / f"{prefix}param_store.pt")
            torch.save(item.state_dict(), folder / f"{prefix}state_dict.pt")
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(item))


if __name__ == "__main__":
    from release import programs_3 as named  # so that the pickles do not name __main__

    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore")
    named.store(Path(sys.argv[1]))
