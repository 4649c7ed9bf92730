"""Joins small batches, since the test goes through the data some fifty times."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from pyro_pac2m.data.batches import Batches
from pyro_pac2m.data.origin import as_training_call, recall
from pyro_pac2m.data.rows import joined, longest
from pyro_pac2m.data.spool import size_of
from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.scoring.points import scored_layout
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.stream import Function, planned
from pyro_pac2m.structure.points import assemble
from pyro_pac2m.structure.program import Call

_MOST_BYTES = 100_000_000


def as_one_call(model: Function, guide: Function, batches: Batches, request: Request) -> Batches:
    """The batches as one, if that gives each point the same likelihood. Otherwise as they are."""
    if batches.single is not None:
        return batches
    if training := as_training_call(batches, recall(guide)):
        return batches.like(training)
    first = batches.first(0)
    whole = joined(batches, _MOST_BYTES * longest(first) // size_of(first))
    if whole is None:
        return batches
    with suppress(Exception):  # the model may take only batches of its own size
        call = Call(model, guide, *whole)
        plan, program = planned(call, replace(request, replicates=False, locates=False))

        def log_lik(call: Call) -> Tensor:
            with sandbox((), 0), torch.set_grad_enabled(plan.needs_autograd):
                sites = program.run(call).sites
            return assemble(scored_layout(sites, 1, plan.description, request.selection), 1).log_lik

        with sandbox(call):
            apart = torch.cat([log_lik(Call(model, guide, *batch)) for batch in batches], 1)
            if torch.allclose(log_lik(call), apart, 1e-4, 1e-4):
                return batches.like(whole)
    return batches
