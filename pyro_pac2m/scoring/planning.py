"""Makes the plan of a batch from its recording, or refuses a score that would be unfair."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from pyro.distributions import ZeroInflatedDistribution
from torch import Tensor

from pyro_pac2m.data.conversion import Batch
from pyro_pac2m.data.rows import check_begins_with
from pyro_pac2m.points.description import Description, Names
from pyro_pac2m.points.distributions import core
from pyro_pac2m.points.outcomes import defines, support_of
from pyro_pac2m.points.roles import Layout, Role
from pyro_pac2m.points.sites import Kind, Site
from pyro_pac2m.scoring import sources, splicing
from pyro_pac2m.scoring.plan import Measure, Plan, scored_layout
from pyro_pac2m.scoring.recording import Recording
from pyro_pac2m.scoring.request import Request, Rows
from pyro_pac2m.scoring.row_tracking import grown_sites, locate, row_dims

#: What one chunk may allocate in all. Little of it is alive at one time.
_CHUNK_BYTES = 200_000_000
#: The default number of draws, so that a small model is scored in one chunk.
_MAX_CHUNK = 1000
#: The reducers hold about so many tensors of the size of the log-probs while they read a chunk.
_COPIES_OF_DENSITIES = 8
#: A message lists at most so many of the model's sites.
_MOST_NAMES_SHOWN = 30


def make_plan(recording: Recording, request: Request) -> Plan:
    """The plan by which the recorded call is scored or predicted, as the request wants it.

    It runs nothing and changes nothing. It raises ValueError if no score would be fair.
    """
    # Whether a latent belongs to one point is for the model to say, whatever the guide.
    layout = scored_layout(recording.modelled, 1, recording.description, request.selection)
    plan = _basic_plan(recording, layout, request)
    if not (plan.data or request.predicts):
        raise ValueError("The model observes nothing in these data, so there is no score.")
    if not request.predicts and request.selection.sites is None:
        plan = replace(plan, warnings=_warnings_of_lost_data(layout, recording.description))
    if request.past is not None:
        return _for_the_future(plan, recording, layout, request)
    if request.rows is Rows.TRAINING:
        return _for_training_rows(plan, recording)
    return _for_new_rows(plan, recording, layout, request)


def _for_the_future(plan: Plan, recording: Recording, layout: Layout, request: Request) -> Plan:
    """Latents keep the guide's values as far as the past goes, and go on under their priors."""
    splicing.check_separable(layout)
    if not any(site.has_past and site.value is not None for site in recording.modelled):
        assert request.past is not None
        check_begins_with(recording.call.model, Batch(*recording.call[2:]), request.past)
    if request.predicts:
        plan = replace(plan, warnings=_checked_forecast(plan, recording.modelled, request))
    local = plan.local - plan.from_prior
    return replace(plan, dependence=plan.dependence or min(local, default=None))


def _for_training_rows(plan: Plan, recording: Recording) -> Plan:
    """All latents come from the guide, but a part of the rows does not fit its local ones."""
    misfits = sources.misfits(plan.guided - plan.from_prior, recording)
    if misfits - plan.local:
        raise sources.other_past(misfits - plan.local)
    return replace(plan, from_prior=plan.from_prior | misfits)


def _for_new_rows(plan: Plan, recording: Recording, layout: Layout, request: Request) -> Plan:
    """Parameters come from the guide, and local latents from their prior or from an encoder."""
    error, local = recording.recorder.guide_error, plan.local - plan.from_prior
    parameters = _latents(recording.modelled) - local - plan.from_prior
    if plan.of_rows and request.rows is Rows.NEW:
        raise sources.not_borrowed(plan.of_rows, recording, layout)
    if misfits := sources.misfits(parameters, recording):
        raise sources.other_groups(misfits, recording)
    if not request.predicts:
        sources.check_held_out(parameters & plan.guided, plan.data, recording.description)
    if error is not None and (missing := parameters - plan.guided):
        if not (redrawn := local | plan.from_prior):
            raise error
        raise sources.guide_failure(error, min(missing), min(redrawn)) from error
    if request.local != "prior" and local:
        candidates = local if error else local & plan.guided
        unfit = sources.without_proposal(candidates, local, recording, request)
        if unfit is None and request.predicts:
            return plan
        if unfit is None:  # there are no replicates, since the proposal has seen the answer
            return replace(plan, weighs_guide=True, replicated=frozenset())
        if request.local == "guide":
            raise ValueError(
                f"local='guide' needs a guide that draws '{unfit}' from a density computed "
                "from each point's data, as an encoder does. This one's values belong to the "
                "training points, or have no density. Use local='prior'."
            ) from error
    # A guide that fails at its local latents is stopped before it gets to them.
    stop_after = None if error is None else parameters | frozenset(plan.new_groups)
    return replace(plan, from_prior=local | plan.from_prior, stop_after=stop_after)


def _latents(sites: list[Site]) -> Names:
    return frozenset(site.name for site in sites if site.kind is Kind.LATENT)


def _basic_plan(recording: Recording, layout: Layout, request: Request) -> Plan:
    """The plan in which the guide gives every latent that ``from_prior`` does not name."""
    sites, recorder, description = recording.modelled, recording.recorder, recording.description
    latents, guided = _latents(sites), frozenset(site.name for site in recording.guided)
    data = _with_role(Role.DATA, layout)
    of_one_point = _with_role(Role.LOCAL, layout) & latents
    # Where neither has a density, as in GPyTorch, the guide holds all that was learned.
    local = of_one_point - (guided - recorder.unmasked)
    from_prior, unknown_names = _named_in_from_prior(recording, request)

    grown, in_loops = grown_sites(recording)
    # What a label picks belongs to groups, though there may be as many of those as rows.
    may_be_labelled = (grown & recorder.tape.sources.keys()) - of_one_point
    labelled = {name for name in may_be_labelled if recorder.tape.picks_by_label(name)}
    grown -= labelled
    # A guide that has failed might have drawn any of the latents.
    from_guide = (latents if recorder.guide_error else latents & guided) - local - from_prior
    redrawn_for_rows = grown & (from_prior | description.amortised.keys())
    of_each_batch = _with_guides_steps(
        of_one_point | recording.outcomes | redrawn_for_rows, recording
    )
    all_latents = latents | _latents(recording.guided)
    tying_rows = ((description.mixed.keys() | grown | from_prior) & all_latents) - of_one_point
    dims, of_all_rows = row_dims(recording, data | of_each_batch)

    data_sites = [site for site in sites if site.name in data]
    fns = {site.name: recorder.statements[site.name].fn for site in sites}
    return replace(
        recording.provisional,
        from_prior=from_prior,
        new_groups=sources.new_groups(request, recording),
        weighs_guide=False,
        replicated=frozenset(s.name for s in data_sites if s.extras.keys() & {"observed", "draw"}),
        shared=all_latents - of_each_batch,
        needs_autograd=recorder.calls_autograd,
        largest_chunk=_largest_chunk(recording),
        description=description,
        data=data,
        outcomes=recording.outcomes,
        guided=guided,
        local=local,
        of_rows=sources.of_rows(from_guide, grown, recording),
        enumerated=frozenset(n for n in fns if recorder.statements[n].is_enumerated) - guided,
        weighted=frozenset(site.name for site in data_sites if _varies(site.scale)),
        residuals=frozenset(site.name for site in data_sites if _is_residual(site, recording)),
        observed_elsewhere=frozenset()
        if request.predicts
        else _observed_elsewhere(data, recording),
        pooled=_reported_names(data_sites, in_loops, recording),
        observed_parts=_observed_parts(sites),
        steps=_steps(data, recording) - guided,
        families={name: type(core(fn)).__name__ for name, fn in fns.items()},
        supports={name: support_of(fn) for name, fn in fns.items()},
        measures={name: _measure(fns[name]) for name in data},
        reads={s.name: recorder.latents_in([s.log_prob, s.extras.get("value")]) for s in sites},
        parameters=recorder.parameters,
        unknown_names=unknown_names,
        num_rows=recording.num_rows,
        row_dims={(name, key): dim for (name, key), dim in dims.items() if name not in labelled},
        of_all_rows=of_all_rows,
        has_site_for_each_row=bool(in_loops),
        dependence=min(tying_rows, default=None),
        located=locate(recording, layout) if request.locates else None,
    )


def _with_role(role: Role, layout: Layout) -> Names:
    return frozenset(each.site.name for each in layout.placements if each.role is role)


def _named_in_from_prior(recording: Recording, request: Request) -> tuple[Names, Names]:
    """The latents that ``from_prior`` selects, and those of its names that this model lacks."""
    chosen, unknown = sources.named_latents(
        request.from_prior, recording.modelled, recording.description
    )
    if unknown and not request.may_lack_names:
        latents = [site.name for site in recording.modelled if site.kind is Kind.LATENT]
        raise ValueError(
            f"from_prior names '{min(unknown)}', but the model has no such latent. Choose from "
            f"{latents[:_MOST_NAMES_SHOWN]}."
        )
    return chosen, unknown


def _with_guides_steps(names: Names, recording: Recording) -> Names:
    """The names, and the sites that only the guide has and from which it computes those."""
    found, in_model = set(names), {site.name for site in recording.modelled}
    for site in reversed(recording.guided):
        if site.name in found:
            found |= recording.description.of(site) - in_model
    return frozenset(found)


def _largest_chunk(recording: Recording) -> int:
    """How many draws fit into a chunk's memory, by what the recorded run has allocated."""
    densities = sum(
        site.log_prob.nbytes for site in recording.modelled if site.log_prob is not None
    )
    bytes_of_a_draw = max(1, recording.recorder.allocated + _COPIES_OF_DENSITIES * densities)
    return max(1, min(_MAX_CHUNK, _CHUNK_BYTES // bytes_of_a_draw))


def _is_residual(site: Site, recording: Recording) -> bool:
    """Whether the site observes something that is computed from latents or parameters."""
    if site.value is None:
        return False
    return site.value.requires_grad or bool(recording.recorder.latents_in(site.value))


def _observed_elsewhere(data: Names, recording: Recording) -> Names:
    """The data sites whose values come from no tensor or frame among the arguments."""
    recorder, values = recording.recorder, {}
    of_arguments = recorder.tags(recording.call.tensors())
    for site in recording.modelled:
        if site.name in data and site.value is not None and not _is_residual(site, recording):
            tags = recorder.tags(site.value)
            is_from_a_frame = any(isinstance(tag, bytes) for tag in tags)
            if not (is_from_a_frame or tags & of_arguments):
                values[site.name] = site.value.cpu().double().flatten()
    is_constant = not values or len(torch.cat(list(values.values())).unique()) < 2
    return frozenset() if is_constant else frozenset(values)


def _measure(fn: Any) -> Measure:
    """Whether the distribution has a density or probabilities, by what its support says."""
    fn = core(fn)
    support = support_of(fn)
    # A subclass with a log_prob of its own, such as a rounded normal, inherits a support too.
    if support is None or not defines(fn, "support"):
        return Measure.UNKNOWN
    try:
        is_discrete = support.is_discrete
    except NotImplementedError:  # how a dependent support says that it does not know
        return Measure.UNKNOWN
    if is_discrete:
        return Measure.PROBABILITY
    is_inflated = isinstance(fn, ZeroInflatedDistribution)
    return Measure.DENSITY_BUT_AT_ZERO if is_inflated else Measure.DENSITY


def _observed_parts(sites: list[Site]) -> dict[str, str]:
    """For each site that Pyro has split into parts, the name of its observed part.

    Such a site comes right after its parts.
    """
    found: dict[str, str] = {}
    part = None
    for site in (site for site in sites if not site.in_guide):
        if not site.is_nested:
            if part is not None:
                found[site.name] = part
            part = None
        elif site.kind is Kind.OBSERVED:
            part = site.name
    return found


def _varies(scale: Tensor | float) -> bool:
    """Whether each cell has a scale of its own. A single number that is broadcast has no stride."""
    if not isinstance(scale, Tensor):
        return False
    return any(step and size > 1 for step, size in zip(scale.stride(), scale.shape, strict=True))


def _steps(data: Names, recording: Recording) -> Names:
    """All sites of each statement that is run several times and makes a data site."""
    loops: dict[Hashable, set[str]] = defaultdict(set)
    for site in recording.modelled:
        loops[recording.recorder.statements[site.name].place].add(site.name)
    of_data = (names for names in loops.values() if len(names) > 1 and names & data)
    return frozenset().union(*of_data)


def _reported_names(data: list[Site], in_loops: Names, recording: Recording) -> dict[str, str]:
    """For each data site, the name under which its errors are reported.

    The sites of one statement share a name, unless each of them is a column of all the rows.
    """
    statements = recording.recorder.statements
    loops: dict[Hashable, list[str]] = defaultdict(list)
    for site in data:
        is_step = statements[site.name].is_markov or any(p.dim is None for p in site.plates)
        is_cell = not site.plates and site.log_prob is not None and site.log_prob.numel() == 1
        if is_step or site.name in in_loops or is_cell:
            loops[statements[site.name].place].append(site.name)
    pools = [names for names in loops.values() if len(names) > 1 or names[0] in in_loops]
    # A pool of y_0 and y_1 is called y, unless another pool or a site has that name.
    titles = [re.sub(r"_?\d+", "", pool[0]) or pool[0] for pool in pools]
    uses = Counter([*titles, *(site.name for site in data)])
    reported = {site.name: site.name for site in data}
    for pool, title in zip(pools, titles, strict=True):
        reported |= dict.fromkeys(pool, title if uses[title] == 1 else pool[0])
    return reported


def _checked_forecast(plan: Plan, sites: list[Site], request: Request) -> tuple[str, ...]:
    """Refuse a state that would start afresh. Returns a warning for what cannot be drawn."""
    for state in (site for site in sites if site.name in plan.enumerated and site.has_past):
        readers = [site for site in sites if state.name in plan.description.of(site)]
        if state.name not in plan.local or not all(site.has_past for site in readers):
            raise ValueError(
                f"The future depends on '{state.name}', which the model enumerates, so the guide "
                "has no value for it to go on from. To forecast, let the guide draw it, as "
                "AutoDiscreteParallel does, or infer it with pyro.infer.infer_discrete."
            )
    observed = [s.name for s in sites if s.value is not None and s.name not in plan.outcomes]
    lacking = [name for name in observed if name not in (plan.replicated or ())]
    return (splicing.cannot_forecast(lacking[0]),) if lacking and request.redraws_future else ()


def _warnings_of_lost_data(layout: Layout, description: Description) -> tuple[str, ...]:
    """A warning for each factor that reads the data and still does not count in the score."""
    data = list(dict.fromkeys(p.site.name for p in layout.placements if p.role is Role.DATA))
    return tuple(
        f"The factor '{site.name}' reads the data, but lies outside every plate, so it is "
        "left out of the score as a regulariser. If it is the likelihood of some rows, put "
        f"it in a plate over those rows. If it is not, pass data_sites={data[:5]}."
        for site in (p.site for p in layout.placements if p.role is Role.REGULARISER)
        if site.kind is Kind.FACTOR and site.name in description.reads_arguments
    )
