"""Every idiom, on every engine that applies, against Pyro's ELBO and against the loop."""

import warnings

import pytest
import torch
from pyro.infer import Trace_ELBO, TraceEnum_ELBO

from harness import LOSSES, Draws, K, gradients
from pyro_pac2m import PAC2Bayes
from pyro_pac2m.structure.program import Call
from pyro_pac2m.structure.stacking import stack
from zoo import ZOO


@pytest.fixture(params=ZOO)
def case(request):
    case = ZOO[request.param]()
    if case.warns:
        warnings.filterwarnings("ignore", f"(?s).*{case.warns}")
    return case


def engines(case):
    """The values of vectorize_particles that apply, with the engine that each must give."""
    return {None: case.engine, False: "loop"} | ({True: "plate"} if case.plate else {})


def test_without_the_variance_term_it_is_the_elbo(case):
    elbo = TraceEnum_ELBO(max_plate_nesting=2) if case.enumerates else Trace_ELBO()
    for vectorize, engine in engines(case).items():
        loss = PAC2Bayes(K, vectorize_particles=vectorize, variance_weight=0, **case.options)
        draws = Draws(loss, case.model, case.guide, *case.args)
        assert draws.explanation.engine == engine, draws.explanation.reason
        assert draws.explanation.num_points == case.points
        draws.assert_matches(draws.elbo(elbo))


@pytest.mark.parametrize("make", LOSSES)
def test_each_engine_gives_the_loss_of_plain_runs(case, make):
    call = Call(case.model, case.guide, case.args, {})
    for vectorize in engines(case):
        loss = make(K, vectorize_particles=vectorize, **case.options)
        draws = Draws(loss, case.model, case.guide, *case.args)
        plan = loss._plan(call)
        runs = draws.each(lambda *_, program=plan.program: program.run(call))
        draws.assert_matches(loss._outcome(plan, stack(runs, [1] * K), loss._weights()).loss)
        assert torch.isfinite(gradients(draws.loss, draws.params)).all()
        assert loss.terms.correction >= -1e-9
