"""Tries a model on a batch of held-out data, to learn how to run it there."""

from dataclasses import dataclass, replace

import torch

from pyro_pac2m.isolation.sandbox import sandbox
from pyro_pac2m.scoring.fairness import fair_recipe
from pyro_pac2m.scoring.layout import PlateDoesNotFit
from pyro_pac2m.scoring.recipe import Recipe, Trial
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.structure.analysis import record
from pyro_pac2m.structure.description import Description
from pyro_pac2m.structure.minibatch import Minibatch
from pyro_pac2m.structure.program import Call, Program
from pyro_pac2m.structure.sites import Kind

# What one chunk may allocate in all. Little of it is alive at one time.
_CHUNK_BYTES = 200_000_000
_MAX_CHUNK = 250


@dataclass(frozen=True)
class Survey:
    """How to score batches of one shape."""

    recipe: Recipe
    program: Program
    description: Description
    needs_autograd: bool
    #: How many draws may run at once.
    largest_chunk: int


def survey(call: Call, request: Request) -> Survey:
    """Learn how to score ``call``, or raise why no score would be fair."""
    past = None if request.past is None else Call(call.model, call.guide, *request.past)
    if past is not None:  # raises unless the guide's latents belong to it
        survey(past, replace(request, past=None, is_training_data=True, may_lack_names=True))
    first = Trial(
        guide_call=past,
        continues=past is not None,
        may_enumerate=not request.predicts,
        predicts=request.predicts,
    )
    trial, allocated = _fitting_plates(first, call)
    needs_autograd = trial.monitors[-1].calls_autograd
    with sandbox(call), Minibatch(), torch.set_grad_enabled(needs_autograd):
        seen = record(Program(trial := replace(trial)), call)
        is_given_enumerated = any(s.kind is Kind.LATENT and s.enum_ids for s in seen.run.sites)
        if request.local != "guide" and is_given_enumerated:  # drawing it needs a value of that
            seen = record(Program(trial := replace(trial, may_enumerate=False)), call)
    recipe = fair_recipe(call, request, trial, seen)
    largest = max(1, min(_MAX_CHUNK, _CHUNK_BYTES // max(1, allocated)))
    program = replace(seen.run.program, tracer=recipe)
    return Survey(recipe, program, seen.description, needs_autograd, largest)


def _fitting_plates(first: Trial, call: Call) -> tuple[Trial, int]:
    """A trial whose plates fit the data, and the bytes that its run allocated."""
    allocated = _attempt(trial := replace(first), call)
    if isinstance(allocated, Exception):
        # A plate that only scales a DataLoader's batch must keep its subsample_size.
        as_written = replace(first, whole_plates=frozenset())
        if not isinstance(_attempt(as_written, call), Exception):
            indexing = frozenset(as_written.monitors[-1].indexing_plates)
            allocated = _attempt(trial := replace(first, whole_plates=indexing), call)
    plates = trial.monitors[-1].plates if trial.monitors else {}
    for name, length in trial.monitors[-1].misfits.items() if plates else ():
        raise PlateDoesNotFit.named(name, plates[name][0], f"its indices pick from {length} rows")
    if not isinstance(allocated, Exception):
        return trial, allocated
    # A plate is to blame if the model runs once that plate has a size of the data.
    lengths = {length for shape in call.shapes() for length in shape if length > 1}
    for name, (size, _) in reversed(plates.items()):
        for length in sorted(lengths) if size not in lengths else ():
            if not isinstance(_attempt(replace(first, sizes={name: length}), call), Exception):
                found = f"of shapes {list(call.shapes())}"
                raise PlateDoesNotFit.named(name, size, found) from allocated
    raise allocated


def _attempt(trial: Trial, call: Call) -> int | Exception:
    try:
        with sandbox(call), torch.enable_grad():
            sites = Program(trial).run_until_known(call).sites
    except Exception as error:
        return error
    densities = sum(site.log_prob.nbytes for site in sites if site.log_prob is not None)
    return trial.monitors[-1].allocated + 8 * densities
