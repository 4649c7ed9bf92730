"""What one plain run of an untrained model and guide shows of the points that it would score."""

from dataclasses import replace
from typing import NamedTuple

from pyro_pac2m.data.advice import advising
from pyro_pac2m.data.batches import Batches
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.points import Points, assemble
from pyro_pac2m.scoring.plan import Located, Plan, scored_layout
from pyro_pac2m.scoring.planning import make_plan
from pyro_pac2m.scoring.preparing import in_eval_mode, modules_in_training
from pyro_pac2m.scoring.recording import Recording, record
from pyro_pac2m.scoring.request import Request, Rows
from pyro_pac2m.scoring.stream import Function
from pyro_pac2m.scoring.subject import Subject, subject_of


class Survey(NamedTuple):
    """One recorded run, and what follows from it."""

    recording: Recording
    plan: Plan
    #: All the points, the masked ones included.
    points: Points
    #: The rows of the arguments that each of those reads.
    located: Located
    #: The digest of the points that are not masked.
    subject: Subject


def survey(model: Function, guide: Function, data: Batches, request: Request, seed: int) -> Survey:
    """Run the first batch as a score would. This raises whatever the score would refuse."""
    request = replace(request, locates=True, replicates=False)
    with advising(model, data), in_eval_mode(modules_in_training((model, guide)), request):
        recording = record(Call(model, guide, *data.in_order().first(seed)), request)
        plan = make_plan(recording, request)
    assert plan.located is not None
    layout = scored_layout(recording.modelled, 1, plan.description, request.selection)
    points = assemble(layout, 1)
    subject = subject_of(recording.modelled, points, plan).only(plan.located.is_counted)
    return Survey(recording, plan, points, plan.located, subject)


def for_training_rows(request: Request) -> Request:
    """The request for a survey of the data that train the guide, in which no group is new."""
    return replace(request, rows=Rows.TRAINING, new_groups={})
