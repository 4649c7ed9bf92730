"""Validation, patience, callbacks, and the sign of an unfinished fit."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal
from torch.optim import SGD, Adam, lr_scheduler

from pyro_pac2m import PAC2Bayes, PAC2Warning, fit
from pyro_pac2m.training.convergence import has_settled
from zoo import location, standard


def elbo(count=1):
    return PAC2Bayes(count, variance_weight=0)


def test_patience_stops_and_restores_the_best_parameters():
    # The mean travels from 0 to 4, past the validation data at 1.
    train, held = (torch.full((50,), 4.0),), (torch.full((5,), 1.0),)
    guide = AutoDelta(location, init_loc_fn=lambda site: torch.zeros(()))
    result = fit(
        location, guide, train, loss=elbo(), num_steps=100, lr=0.05, validation=held, patience=3
    )
    scores = result.history["validation"].dropna()
    assert len(scores) == scores.argmax() + 4 and len(result.history) < 40 and result.converged
    assert guide.median()["mu"].item() == pytest.approx(1, abs=0.06)
    assert result.evaluate(held).mlpd == pytest.approx(scores.max())


@pytest.mark.parametrize(("held", "best"), [(-1.0, 0.0), (5.0, 3.92)])
def test_auto_ends_at_the_best_checkpoint_of_which_the_start_is_one(held, best):
    result = point_fit(FOURS, num_steps="auto", validation=(torch.full((5,), held),))
    assert result.guide.median()["mu"].item() == pytest.approx(best, abs=0.1)


def test_patience_counts_the_start_in_a_plain_loop_too():
    result = point_fit(FOURS, num_steps=20, lr=1.0, validation=(torch.zeros(5),), patience=2)
    assert result.guide.median()["mu"].item() == 0


def test_validation_alone_changes_no_step():
    def losses(**options):
        pyro.clear_param_store()
        data = (torch.arange(9.0),)
        return fit(location, AutoNormal(location), data, num_steps=5, seed=0, **options).history

    watched = losses(validation=(torch.ones(3),))
    assert watched["loss"].equals(losses()["loss"]) and watched["validation"].notna().all()


@pytest.mark.parametrize("kind", [bool, np.bool_, torch.tensor])
def test_a_callback_sees_each_step_and_can_stop(kind):
    seen = []

    def callback(step, loss):
        seen.append(loss)
        return kind(step == 3)

    result = fit(location, AutoNormal(location), (torch.randn(9),), callback=callback)
    assert result.history["loss"].tolist() == seen and len(seen) == 4


def test_patience_needs_validation_data():
    with pytest.raises(ValueError, match="needs validation"):
        fit(location, AutoNormal(location), (torch.randn(9),), patience=2)


@pytest.mark.parametrize(("shared", "converged"), [(1.0, False), (0.0, True)])
@pytest.mark.slow
def test_a_falling_rate_does_not_hide_an_unfinished_fit(shared, converged):
    def model(x, y):
        mean = x @ standard("weight", 30)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, 0.3), obs=y)

    x = shared * torch.randn(80, 1) + 0.15 * torch.randn(80, 30)
    y = x @ torch.randn(30) + 0.3 * torch.randn(80)
    guide = AutoNormal(model)
    result = fit(model, guide, (x, y), loss=elbo(16), num_steps=600, lr=0.1, final_lr=1e-4)
    assert has_settled(result.history["log_predictive"])  # the curve alone shows nothing
    precision = x.T @ x / 0.09 + torch.eye(30)
    gap = guide.median()["weight"] - torch.linalg.solve(precision, x.T @ y / 0.09)
    assert result.converged == converged == (gap @ precision @ gap / 2 / 80 < 0.01)


def point_fit(y, **options):
    guide = AutoDelta(location, init_loc_fn=lambda site: torch.zeros(()))
    return fit(location, guide, y, **{"loss": elbo(), "num_steps": 100} | options)


FOURS = (torch.full((49,), 4.0),)
IMPOSSIBLE = (torch.tensor([1.0, 1e200]),)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"lr": 0.01}, "could still gain"),
        ({"lr": 1e-7}, "could still gain"),
        ({"optim": lambda p: SGD(p, 0.0)}, "could still gain"),
        ({"optim": lambda p: lr_scheduler.ExponentialLR(Adam(p, 0.1), 0.5)}, "could still gain"),
        ({"lr": 0.3, "validation": IMPOSSIBLE, "patience": 2}, "validation score is not finite"),
    ],
)
def test_an_unfinished_fit_says_why_once(options, reason):
    with pytest.warns(PAC2Warning, match=f"not converged.*{reason}") as seen:
        result = point_fit(FOURS, **options)
    assert len(seen) == 1 and not result.converged
    assert len(result.history) == 100


@pytest.mark.filterwarnings("error")
def test_auto_finishes_what_the_warning_was_about():
    with pytest.warns(PAC2Warning, match="not converged"):
        guide = point_fit(FOURS, num_steps=20).guide
    assert fit(location, guide, FOURS, loss=elbo(), num_steps="auto").converged
    assert guide.median()["mu"].item() == pytest.approx(4 * 49 / 50, abs=0.01)


def test_a_torch_scheduler_takes_its_steps():
    guide = point_fit(
        FOURS, num_steps=3, optim=lambda p: lr_scheduler.ExponentialLR(SGD(p, 0.01), 0.5)
    ).guide
    want = 0.0
    for rate in (0.01, 0.005, 0.0025):
        want += rate * (4 * 49 - 50 * want)
    assert guide.median()["mu"].item() == pytest.approx(want)


@pytest.mark.parametrize("library", ["torch", "pyro"])
@pytest.mark.parametrize(("mode", "column"), [("min", "log_predictive"), ("max", "validation")])
def test_a_plateau_scheduler_gets_the_checkpoints_scores(library, mode, column):
    made = []
    if library == "torch":

        def optim(params):
            made.append(lr_scheduler.ReduceLROnPlateau(Adam(params, 0.01), mode, threshold=0))
            return made[0]
    else:
        settings = {"optimizer": Adam, "optim_args": {"lr": 0.01}, "mode": mode, "threshold": 0}
        optim = pyro.optim.ReduceLROnPlateau(settings)
    held = (torch.ones(3),) if column == "validation" else None
    history = point_fit(FOURS, optim=optim, validation=held).history
    (scheduler,) = made or optim.optim_objs.values()
    best = history[column].max()
    assert (scheduler.last_epoch, scheduler.best) == (50, best if mode == "max" else -best)


@pytest.mark.parametrize("loss", [elbo, Trace_ELBO])
@pytest.mark.parametrize("scaled", ["nothing", "plate", "rows", "model", "model by a half"])
def test_each_batch_of_a_sized_loader_stands_for_all_rows(scaled, loss):
    def model(y):
        whole = {"model": 4.0, "model by a half": 0.5}.get(scaled, 1.0)
        with pyro.poutine.scale(scale=whole):
            mu, size = standard("mu"), 20 if scaled == "plate" else len(y)
            with pyro.poutine.scale(scale=4.0 if scaled == "rows" else 1.0):
                with pyro.plate("rows", size, subsample=torch.arange(len(y))):
                    pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    options = {"loss": loss(), "num_steps": 40, "optim": lambda p: SGD(p, 0.05)}
    result = fit(model, AutoDelta(model), [(torch.ones(5),)] * 4, **options)
    assert result.guide.median(torch.ones(5))["mu"].item() == pytest.approx(20 / 21)
