"""Programs written against the second release, and the objects that they store.

Run as a script, with that release on the path, this writes its numbers and files:

    PYTHONPATH=CHECKOUT:tests python -m release.programs_2 tests/release/format_2

The stored objects name the functions of this module, so those must stay as they are.
"""

import json
import pickle
import sys
import warnings
from functools import partial
from pathlib import Path

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI
from pyro.infer.autoguide import AutoNormal
from pyro.optim import Adam

import pyro_pac2m as pac
from zoo import data, location, location_guide, regression, schools, standard

QUICK = {"num_steps": 12, "lr": 0.1, "final_lr": 0.05, "progress": False}


def tempered(log_lik):
    return 2 * (log_lik / 2).logsumexp(0)


def walk(y):
    with pyro.plate("time", len(y)):
        pyro.sample("y", dist.Normal(standard("step").cumsum(-1), 1.0), obs=y)


def by_group(group, y):
    with pyro.plate("groups", 3):
        effect = standard("effect")
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(effect[group], 1.0), obs=y)


def make():
    return location, AutoNormal(location)


def table(columns="ab"):
    frame = pd.DataFrame(data(40, 2).numpy(), columns=["a", "b"])
    return frame[list(columns)], frame["a"] * (1 + data(40).flip(0).numpy())


def losses():
    return [
        pac.PACmBayes(4, elbo_weight=0.1, robustness=0.03, kl_weight=0.5),
        pac.PAC2Bayes(3, tight=False, robustness=0.1, data_plates=["data"]),
        pac.PointwiseLoss(5, bound=tempered, particle_chunk=2),
    ]


def flat(*items):
    return [x for item in items for x in torch.as_tensor(item).reshape(-1).tolist()]


def train(number):
    loss = losses()[number]
    svi = SVI(location, location_guide, Adam({"lr": 0.1}), loss)
    return flat([svi.step(data()) for _ in range(3)], list(loss.terms))


def scores(result):
    names = "elpd mlpd se mcse mc_bias coverage_50 coverage_90 width_50 width_90 crps rmse mae bias"
    return flat([getattr(result, name) for name in names.split()], result.pointwise)


def validated_fit():
    options = {"validation": table("ba"), "patience": 3, "callback": lambda step, loss: step == 9}
    result = pac.fit(regression, AutoNormal(regression), table(), seed=0, **QUICK, **options)
    return flat(result.history.to_numpy().copy(), scores(result.evaluate(table("ba"), seed=1)))


def future():
    guide, past = AutoNormal(walk), (data(9)[:6],)
    pac.fit(walk, guide, past, seed=0, **QUICK)
    return scores(pac.evaluate(walk, guide, (data(9),), past=past, seed=0))


def new_groups():
    guide, rows = AutoNormal(by_group), (torch.arange(6) % 3, data())
    pac.fit(by_group, guide, rows, seed=0, **QUICK)
    options = {"from_prior": ["effect"], "num_samples": 3, "seed": 0}
    return flat(pac.log_likelihood(by_group, guide, rows, **options))


def draws():
    options = {"num_samples": 3, "seed": 0}
    found = pac.predict(location, location_guide, (data(),), **options)
    tree = pac.to_arviz(location, location_guide, (data(),), **options)
    groups = "log_likelihood", "posterior_predictive", "observed_data"
    return flat(found["mu"], found["y"], *(tree[group]["y"].values for group in groups))


def diagnosis():
    return pac.diagnose(location, location_guide, (2 * data(60),))


def diagnosed():
    found = diagnosis()
    frames = found.table, found.worst_points.reset_index(), found.calibration
    return flat(*(frame.to_numpy(float).copy() for frame in frames))


def comparison():
    rows = {"elbo": pac.PAC2Bayes(4, variance_weight=0), "blend": losses()[0]}
    options = {"folds": 2, "groups": list(range(40)) * 3, "losses": rows, "num_samples": 50}
    return pac.compare({"one": make}, (3 * data(120),), **options, **QUICK)


def compared():
    return flat(comparison().table[["elpd", "se", "dse", "crps", "rmse"]].to_numpy().copy())


def tuned():
    rows = {"elbo": pac.PAC2Bayes(4, variance_weight=0), "m": pac.PACmBayes(4)}
    return pac.tune(make, (3 * data(60),), folds=2, losses=rows, num_samples=50, **QUICK)


PROGRAMS = {
    **{f"loss {number}": partial(train, number) for number in range(3)},
    **{f.__name__: f for f in (validated_fit, future, new_groups, draws, diagnosed, compared)},
    "tuned": lambda: flat(tuned().history.to_numpy().copy()),
}


def run(program):
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return program()


def seeded_loss(loss, guide=location_guide):
    pyro.set_rng_seed(0)
    return loss.loss(location, guide, data())


def used_losses():
    found = losses()
    for loss in found:
        seeded_loss(loss)
    return found


def trained(model, rows, guide=AutoNormal):
    guide = guide(model) if isinstance(guide, type) else guide
    return pac.fit(model, guide, rows, seed=0, **QUICK)


def score(fit, rows):
    return [fit.evaluate(rows, seed=0).elpd, len(fit.history), float(fit.converged)]


def own_latents(fit, name):
    return flat(fit.predict((data(),), num_samples=3, seed=0)[name])


def of_comparison(found):
    numbers = found.table[["elpd", "se", "dse", "rmse"]].to_numpy().copy()
    fit = found.fits[found.best]
    return flat(numbers, found.pointwise.to_numpy().copy()[:5], score(fit, (data(9),)))


#: By file: how the object is made, and the numbers that it shows.
OBJECTS = {
    "losses": (
        used_losses,
        lambda found: flat(*(list(loss.terms) for loss in found), list(map(seeded_loss, found))),
    ),
    "terms": (lambda: used_losses()[0].terms, lambda found: flat(list(found))),
    "explanation": (
        lambda: losses()[0].explain(location, location_guide, data()),
        lambda found: [found.num_points, found.total_weight, len(found.sites), len(repr(found))],
    ),
    "guide": (
        lambda: trained(location, (data(),), pac.AutoEnsemble).guide,
        lambda guide: [seeded_loss(pac.PACmBayes(), guide)],
    ),
    "fit_of_frames": (lambda: trained(regression, table()), lambda fit: score(fit, table("ba"))),
    "fit_of_a_function": (
        lambda: trained(location, (data(),), location_guide),
        lambda fit: score(fit, (data(9),)),
    ),
    "fit_with_locals": (lambda: trained(schools, (data(),)), partial(own_latents, name="theta")),
    "fit_of_a_series": (lambda: trained(walk, (data(),)), partial(own_latents, name="step")),
    "tuned_fit": (tuned, lambda fit: score(fit, (data(9),)) + of_comparison(fit.comparison)),
    "evaluation": (lambda: pac.evaluate(location, location_guide, (data(9),)), scores),
    "diagnosis": (
        diagnosis,
        lambda found: flat(found.table.to_numpy().copy(), len(found.suspects), len(repr(found))),
    ),
    "comparison": (comparison, of_comparison),
}


def store(folder):
    """Write each object, and return the numbers that it showed before it was stored."""
    shown = {}
    for name, (build, show) in OBJECTS.items():
        item = run(build)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(item))
        if name == "guide":
            pyro.get_param_store().save(folder / "param_store.pt")
            torch.save(item.state_dict(), folder / "state_dict.pt")
        shown[name] = run(partial(show, item))
    return shown


if __name__ == "__main__":
    from release import programs_2 as named  # so that the pickles do not name __main__

    torch.set_default_dtype(torch.float64)
    target = Path(sys.argv[1])
    numbers = {name: run(program) for name, program in named.PROGRAMS.items()}
    record = {"numbers": numbers, "stored": named.store(target)}
    (target / "record.json").write_text(json.dumps(record) + "\n")
