"""Tries a model on a batch. These are the only runs from which a plan is made."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from pyro_pac2m._runtime.containers import arrays_in
from pyro_pac2m._runtime.indices import CheckedIndices
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.data.rows import doubled
from pyro_pac2m.points.analysis import described
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.description import Description, Names
from pyro_pac2m.points.minibatch import Minibatch
from pyro_pac2m.points.recorder import Recorder, place
from pyro_pac2m.points.run import RunSetup
from pyro_pac2m.points.sites import Kind, Site
from pyro_pac2m.scoring.handlers import PlateDoesNotFit
from pyro_pac2m.scoring.plan import Plan
from pyro_pac2m.scoring.replay import Given, Replay
from pyro_pac2m.scoring.request import Request


class Recording(NamedTuple):
    """One plain run, and another on the same latents with all rows twice."""

    call: Call
    #: The guide's sites, and the model's. In a prediction, the ``outcomes`` count as observed.
    guided: list[Site]
    modelled: list[Site]
    #: In a prediction, the sites that were given no values and are to be predicted.
    outcomes: Names
    #: Which latents each site reads.
    description: Description
    #: It has watched the run's operations, and holds their tape.
    recorder: Recorder
    #: The settings with which the model ran.
    setup: RunSetup
    #: The plan that this run followed, which says only how to run.
    provisional: Plan
    num_rows: int
    #: The model's sites with more rows. None if it cannot take them, or its data did not grow.
    doubled: list[Site] | None = None
    #: For each of those sites, the statement that made it.
    doubled_places: Mapping[str, Hashable] = {}


def record(call: Call, request: Request, given: Given | None = None) -> Recording:
    """Run the call as a score would, or raise why it cannot run so.

    Usually this makes one plain run, and one with every row twice. It makes more where a plate must
    keep its ``subsample_size``, or where a latent cannot be enumerated.

    :param given: Values that take the place of the guide's draws.
    """
    plan = Plan(may_enumerate=not request.predicts)
    recorder = Recorder(call, follows_rows=request.locates)
    try:
        recording = _record(call, request, plan, given, recorder)
    except Exception as error:
        if not recorder.has_widened_plate:
            raise
        # A plate that only scales a DataLoader's batch must keep its subsample_size. Without it,
        # the model may have failed in any way.
        try:
            recording = _record(call, request, replace(plan, whole_plates=frozenset()), given)
        except Exception as other:
            # The first error is the model's own, unless this one says what does not fit.
            raise (other if isinstance(other, PlateDoesNotFit) else error) from error.__cause__
        if indexing := frozenset(recording.recorder.indexing_plates):
            recording = _record(call, request, replace(plan, whole_plates=indexing), given)
    is_given_enumerated = any(s.kind is Kind.LATENT and s.enum_ids for s in recording.modelled)
    if request.local != "guide" and is_given_enumerated:  # drawing it needs a value of that
        recording = _record(
            call, request, replace(recording.provisional, may_enumerate=False), given
        )
    return _with_doubled_rows(call, request, recording)


def _record(
    call: Call, request: Request, plan: Plan, given: Given | None, recorder: Recorder | None = None
) -> Recording:
    """One plain run under the plan."""
    recorder = recorder or Recorder(call, follows_rows=request.locates)
    setup = RunSetup(Replay(plan, request, given, recorder), lists_operations=False)
    # With its plates widened, the model may pick rows that these data do not have.
    with sandbox(call), CheckedIndices(), Minibatch(), torch.enable_grad():
        try:
            with recorder.watching():
                sites, setup, _ = setup.run_until_known(call)
        finally:  # a plate that does not fit explains whatever error the run has raised
            for name, (size, length) in recorder.misfits.items():
                raise PlateDoesNotFit.named(name, size, f"its indices pick from {length} rows")
        outcomes = _outcomes(sites, recorder) if request.predicts else frozenset()
        sites = [replace(s, kind=Kind.OBSERVED) if s.name in outcomes else s for s in sites]
        description = described(sites, recorder, call)
    guided = [site for site in sites if site.in_guide]
    modelled = [site for site in sites if not site.in_guide]
    rows = request.num_rows or _num_rows(call, modelled)
    return Recording(call, guided, modelled, outcomes, description, recorder, setup, plan, rows)


def _outcomes(sites: list[Site], recorder: Recorder) -> Names:
    """The sites that nothing reads and the guide lacks are the data that are to be predicted."""
    read = {name for s in sites for name in recorder.latents_in(s.log_prob) if name != s.name}
    read |= recorder.steering
    guided = {site.name for site in sites if site.in_guide}
    return frozenset(site.name for site in sites if site.kind is Kind.LATENT) - read - guided


def _num_rows(call: Call, sites: list[Site]) -> int:
    """The length of the arguments that hold the data. The doubled run puts it to the test."""
    data = [site for site in sites if site.is_data and site.log_prob is not None]
    lengths = {len(array) for array in arrays_in((call.args, call.kwargs))}
    sizes_of_data = {size for s in data if s.log_prob is not None for size in s.log_prob.shape[1:]}
    sizes_of_data.add(len(data))  # for a model with a site for each row
    if lengths:
        return max(lengths & sizes_of_data or lengths)
    # The arguments may also hide their rows, in objects of the user's own.
    sizes = (plate.size for site in data for plate in site.plates if plate.dim is not None)
    return next(sizes, 0)


def _with_doubled_rows(call: Call, request: Request, recording: Recording) -> Recording:
    """The recording with a run on every row twice, which shows what grows with the rows."""
    sources = recording.recorder.tape.sources
    latents = {s.name: sources.get(s.name) for s in recording.modelled if s.kind is Kind.LATENT}
    values = {name: value for name, value in latents.items() if value is not None}
    setup = replace(
        recording.setup, trace_maker=Replay(recording.provisional, request, lambda _: values)
    )
    # A model of a fixed size may fail on these rows in any way. It has run on its own, and the
    # plan then does without this run.
    with suppress(Exception), sandbox(call), CheckedIndices(), Minibatch(), _Places() as places:
        more = Call(
            call.model, call.guide, *doubled(Batch(call.args, call.kwargs), recording.num_rows)
        )
        with torch.set_grad_enabled(recording.recorder.calls_autograd):
            sites = setup.run_until_known(more).sites
        if _size(sites) != _size(recording.modelled) or (
            recording.num_rows and not _has_data(sites)
        ):
            return recording._replace(doubled=sites, doubled_places=places.of_site)
    return recording


class _Places(Messenger):
    """Notes the statement that makes each site."""

    def __init__(self) -> None:
        super().__init__()
        self.of_site: dict[str, Hashable] = {}

    def _pyro_post_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            self.of_site[msg["name"]] = place()


def _has_data(sites: list[Site]) -> bool:
    return any(site.is_data or site.plates for site in sites)


def _size(sites: list[Site]) -> int:
    """The number of elements in all the values and densities."""
    return sum(site.size + site.log_prob.numel() for site in sites if site.log_prob is not None)
