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

# What one chunk may allocate in all. Little of it is alive at one time.
_CHUNK_BYTES = 200_000_000
# The default number of draws, so that a small model is scored in one chunk.
_MAX_CHUNK = 1000
# The reducers hold about so many tensors of the size of the log-probs while they read a chunk.
_COPIES_OF_DENSITIES = 8


def make_plan(seen: Recording, request: Request) -> Plan:
    """The plan by which the recorded call is scored or predicted, as the request wants it.

    It runs nothing and changes nothing. It raises ValueError if no score would be fair.
    """
    # Whether a latent belongs to one point is for the model to say, whatever the guide.
    layout = scored_layout(seen.modelled, 1, seen.description, request.selection)
    plan = _facts(seen, layout, request)
    if not (plan.data or request.predicts):
        raise ValueError("The model observes nothing in these data, so there is no score.")
    if not request.predicts and request.selection.sites is None:
        plan = replace(plan, warnings=_lost_data(layout, seen.description))
    if request.past is not None:
        return _for_the_future(plan, seen, layout, request)
    if request.rows is Rows.TRAINING:
        return _for_training_rows(plan, seen)
    return _for_new_rows(plan, seen, layout, request)


def _for_the_future(plan: Plan, seen: Recording, layout: Layout, request: Request) -> Plan:
    """Latents keep the guide's values as far as the past goes, and go on under their priors."""
    splicing.check_separable(layout)
    if not any(site.has_past and site.value is not None for site in seen.modelled):
        assert request.past is not None
        check_begins_with(seen.call.model, Batch(*seen.call[2:]), request.past)
    if request.predicts:
        plan = replace(plan, warnings=_checked_forecast(plan, seen.modelled, request))
    local = plan.local - plan.from_prior
    return replace(plan, dependence=plan.dependence or min(local, default=None))


def _for_training_rows(plan: Plan, seen: Recording) -> Plan:
    """All latents come from the guide, but a part of the rows does not fit its local ones."""
    misfits = sources.misfits(plan.guided - plan.from_prior, seen)
    if misfits - plan.local:
        raise ValueError(sources.OTHER_PAST.format(min(misfits - plan.local)))
    return replace(plan, from_prior=plan.from_prior | misfits)


def _for_new_rows(plan: Plan, seen: Recording, layout: Layout, request: Request) -> Plan:
    """Parameters come from the guide, and local latents from their prior or from an encoder."""
    error, local = seen.recorder.guide_error, plan.local - plan.from_prior
    parameters = _latents(seen.modelled) - local - plan.from_prior
    if plan.of_rows and request.rows is Rows.NEW:
        raise sources.not_borrowed(plan.of_rows, seen, layout)
    if misfits := sources.misfits(parameters, seen):
        raise sources.other_groups(misfits, seen)
    if not request.predicts:
        sources.check_held_out(parameters & plan.guided, plan.data, seen.description)
    if error is not None and (missing := parameters - plan.guided):
        if not (redrawn := local | plan.from_prior):
            raise error
        raise sources.guide_failure(error, min(missing), min(redrawn)) from error
    if request.local != "prior" and local:
        unfit = sources.without_proposal(
            local if error else local & plan.guided, local, seen, request
        )
        if unfit is None:  # a score then has no replicates, since the proposal has seen the answer
            is_score = not request.predicts
            return replace(plan, weighs_guide=True, replicated=frozenset()) if is_score else plan
        if request.local == "guide":
            raise ValueError(
                f"local='guide' needs a guide that draws '{unfit}' from a density computed "
                "from each point's data, as an encoder does. This one's values belong to the "
                "training points, or have no density. Use local='prior'."
            ) from error
    stop_after = None if error is None else parameters | frozenset(plan.new_groups)
    return replace(plan, from_prior=local | plan.from_prior, stop_after=stop_after)


def _latents(sites: list[Site]) -> Names:
    return frozenset(site.name for site in sites if site.kind is Kind.LATENT)


def _facts(seen: Recording, layout: Layout, request: Request) -> Plan:
    """The plan in which the guide gives every latent that ``from_prior`` does not name."""
    sites, recorder, description = seen.modelled, seen.recorder, seen.description
    data = frozenset(p.site.name for p in layout.placements if p.role is Role.DATA)
    of_points = frozenset(p.site.name for p in layout.placements if p.role is Role.LOCAL)
    of_points, guided = of_points & _latents(sites), frozenset(s.name for s in seen.guided)
    # Where neither has a density, as in GPyTorch, the guide holds all that was learned.
    local = of_points - (guided - recorder.unmasked)
    chosen, unknown = sources.named_latents(request.from_prior, sites, description)
    if unknown and not request.may_lack_names:
        raise ValueError(
            f"from_prior names '{min(unknown)}', but the model has no such latent. Choose from "
            f"{[site.name for site in sites if site.kind is Kind.LATENT][:30]}."
        )
    grown, in_loops = grown_sites(seen)
    # What a label picks belongs to groups, though there may be as many of those as rows.
    tape = recorder.tape
    labelled = set(filter(tape.picks_by_label, (grown & tape.sources.keys()) - of_points))
    grown -= labelled
    borrowed = _latents(sites) & (_latents(sites) if recorder.guide_error else guided)
    own = {*of_points, *seen.outcomes, *(chosen & grown), *(grown & description.amortised.keys())}
    for site in reversed(seen.guided):  # with the guide's steps towards them
        if site.name in own:
            own |= description.of(site) - {s.name for s in sites}
    drawn = [s for s in (*seen.guided, *sites) if s.kind is Kind.LATENT]
    densities = sum(site.log_prob.nbytes for site in sites if site.log_prob is not None)
    largest = _CHUNK_BYTES // max(1, recorder.allocated + _COPIES_OF_DENSITIES * densities)
    fns = {site.name: recorder.statements[site.name].fn for site in sites}
    dims, of_all_rows = row_dims(seen, data | own)
    tying = (description.mixed.keys() | grown | chosen) & {s.name for s in drawn} - of_points
    return replace(
        seen.provisional,
        from_prior=chosen,
        new_groups=sources.new_groups(request, seen),
        weighs_guide=False,
        replicated=frozenset(
            s.name for s in sites if s.name in data and s.extras.keys() & {"observed", "draw"}
        ),
        shared=frozenset(site.name for site in drawn) - own,
        needs_autograd=recorder.calls_autograd,
        largest_chunk=max(1, min(_MAX_CHUNK, largest)),
        description=description,
        data=data,
        outcomes=seen.outcomes,
        guided=guided,
        local=local,
        of_rows=sources.of_rows(borrowed - local - chosen, grown, seen),
        enumerated=frozenset(n for n in fns if recorder.statements[n].is_enumerated) - guided,
        weighted=frozenset(s.name for s in sites if s.name in data and _varies(s.scale)),
        residuals=frozenset(s.name for s in sites if s.name in data and _is_residual(s, seen)),
        observed_elsewhere=frozenset() if request.predicts else _observed_elsewhere(data, seen),
        pooled=_pooled([site for site in sites if site.name in data], in_loops, seen),
        observed_parts=_observed_parts(sites),
        steps=_steps(data, seen) - guided,
        families={name: type(core(fn)).__name__ for name, fn in fns.items()},
        supports={name: support_of(fn) for name, fn in fns.items()},
        measures={name: _measure(fns[name]) for name in data},
        reads={s.name: recorder.latents_in([s.log_prob, s.extras.get("value")]) for s in sites},
        parameters=recorder.parameters,
        unknown_names=unknown,
        num_rows=seen.num_rows,
        row_dims={key: dim for key, dim in dims.items() if key[0] not in labelled},
        of_all_rows=of_all_rows,
        has_site_for_each_row=bool(in_loops),
        dependence=min(tying, default=None),
        located=locate(seen, layout) if request.locates else None,
    )


def _is_residual(site: Site, seen: Recording) -> bool:
    """Whether the site observes something that is computed from latents or parameters."""
    if site.value is None:
        return False
    return site.value.requires_grad or bool(seen.recorder.latents_in(site.value))


def _observed_elsewhere(data: Names, seen: Recording) -> Names:
    """The data sites whose values come from no tensor or frame among the arguments."""
    recorder, values = seen.recorder, {}
    of_arguments = recorder.tags(seen.call.tensors())
    for site in seen.modelled:
        if site.name in data and site.value is not None and not _is_residual(site, seen):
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
            found |= {site.name: part} if part else {}
            part = None
        elif site.kind is Kind.OBSERVED:
            part = site.name
    return found


def _varies(scale: Tensor | float) -> bool:
    """Whether each cell has a scale of its own. A single number that is broadcast has no stride."""
    if not isinstance(scale, Tensor):
        return False
    return any(step and size > 1 for step, size in zip(scale.stride(), scale.shape, strict=True))


def _steps(data: Names, seen: Recording) -> Names:
    """All sites of each statement that is run several times and makes a data site."""
    loops: dict[Hashable, set[str]] = defaultdict(set)
    for site in seen.modelled:
        loops[seen.recorder.statements[site.name].place].add(site.name)
    return frozenset().union(*(own for own in loops.values() if len(own) > 1 and own & data))


def _pooled(data: list[Site], in_loops: Names, seen: Recording) -> dict[str, str]:
    """For each data site, the name under which its errors are reported.

    The sites of one statement share a name, unless each of them is a column of all the rows.
    """
    statements = seen.recorder.statements
    loops: dict[Hashable, list[str]] = defaultdict(list)
    for site in data:
        is_step = statements[site.name].is_markov or any(p.dim is None for p in site.plates)
        is_cell = not site.plates and site.log_prob is not None and site.log_prob.numel() == 1
        if is_step or site.name in in_loops or is_cell:
            loops[statements[site.name].place].append(site.name)
    pools = [own for own in loops.values() if len(own) > 1 or own[0] in in_loops]
    titles = [re.sub(r"_?\d+", "", own[0]) or own[0] for own in pools]  # only to word them
    taken = Counter([*titles, *(site.name for site in data)])
    named = zip(pools, titles, strict=True)
    found = {name: title if taken[title] == 1 else own[0] for own, title in named for name in own}
    return {site.name: found.get(site.name, site.name) for site in data}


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
    return tuple(splicing.cannot_forecast(name) for name in lacking[: request.redraws_future])


def _lost_data(layout: Layout, description: Description) -> tuple[str, ...]:
    """A warning for each factor that reads the data and still does not count in the score."""
    data = list(dict.fromkeys(p.site.name for p in layout.placements if p.role is Role.DATA))
    return tuple(
        f"The factor '{site.name}' reads the data, but lies outside every plate, so it is "
        "left out of the score as a regulariser. If it is the likelihood of some rows, put "
        f"it in a plate over those rows. If it is not, pass data_sites={data[:5]}."
        for site in (p.site for p in layout.placements if p.role is Role.REGULARISER)
        if site.kind is Kind.FACTOR and site.name in description.reads_arguments
    )
