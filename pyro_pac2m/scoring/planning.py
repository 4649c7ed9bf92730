"""Makes the plan of a batch from its recording, or refuses a score that would be unfair."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from pyro_pac2m._runtime.messages import first_line
from pyro_pac2m.points.description import Description, Names
from pyro_pac2m.points.distributions import core
from pyro_pac2m.points.roles import Layout, Role
from pyro_pac2m.points.sites import Kind, Site, parts_of
from pyro_pac2m.scoring import row_latents, splicing
from pyro_pac2m.scoring.following import grown_sites, locate, row_dims
from pyro_pac2m.scoring.plan import NewGroups, Plan, scored_layout
from pyro_pac2m.scoring.recording import Recording
from pyro_pac2m.scoring.request import Request, Rows

# What one chunk may allocate in all. Little of it is alive at one time.
_CHUNK_BYTES = 200_000_000
_MAX_CHUNK = 250


def make_plan(seen: Recording, request: Request) -> Plan:
    """It runs nothing, and changes nothing."""
    # Whether a latent belongs to one point is for the model to say, whatever the guide.
    layout = scored_layout(seen.modelled, 1, seen.description, request.selection)
    plan = _facts(seen, layout, request)
    if not (plan.data or request.predicts):
        raise ValueError("The model observes nothing in these data, so there is no score.")
    if not request.predicts and request.selection.sites is None:
        plan = replace(plan, warnings=_lost_data(layout, seen.description))
    guided = {site.name for site in seen.guided}
    local = plan.local - plan.from_prior
    parameters = {s.name for s in seen.modelled if s.kind is Kind.LATENT} - local - plan.from_prior
    if request.past is not None:
        splicing.check_separable(layout)
        if request.predicts:
            plan = replace(plan, warnings=_checked_forecast(plan, seen.modelled, request))
        return replace(plan, dependence=plan.dependence or min(local, default=None))
    row_latents.check_sizes(parameters & guided, seen, layout)
    if request.rows is Rows.TRAINING:  # but a part of them does not fit the guide's local latents
        sizes = {site.name: site.size for site in seen.guided}
        misfits = {s.name for s in seen.modelled if sizes.get(s.name, s.size) != s.size}
        return replace(plan, from_prior=plan.from_prior | (local & misfits))

    error = seen.recorder.guide_error
    borrowed = parameters if error else parameters & guided
    doubts = row_latents.check_borrowing(borrowed, seen, layout, request.rows)
    plan = replace(plan, warnings=plan.warnings + doubts)
    if not request.predicts:
        _check_held_out(parameters & guided, plan.data, seen.description)
    if error is not None and parameters - guided:
        _raise_guide_failure(error, min(parameters - guided), local | plan.from_prior)
    if request.local != "prior" and local:
        unfit = _without_proposal(local if error else local & guided, local, seen, request)
        if unfit is None:  # a score then has no replicates, since the proposal has seen the answer
            is_score = not request.predicts
            return replace(plan, weighs_guide=True, replicated=frozenset()) if is_score else plan
        if request.local == "guide":
            raise ValueError(
                f"local='guide' needs a guide that draws '{unfit}' from a density computed "
                "from each point's data, as an encoder does. This one's values belong to the "
                "training points, or have no density. Use local='prior'."
            ) from error
    stop_after = None if error is None else frozenset(parameters) | frozenset(plan.new_groups)
    return replace(plan, from_prior=local | plan.from_prior, stop_after=stop_after)


def _facts(seen: Recording, layout: Layout, request: Request) -> Plan:
    """The plan in which the guide gives every latent that ``from_prior`` does not name."""
    sites, recorder, description = seen.modelled, seen.recorder, seen.description
    data = frozenset(p.site.name for p in layout.placements if p.role is Role.DATA)
    latents = [p for p in layout.placements if p.site.kind is Kind.LATENT]
    local = frozenset(p.site.name for p in latents if p.role is Role.LOCAL)
    chosen, unknown = _named_latents(request.from_prior, sites, description)
    if unknown and not request.may_lack_names:
        raise ValueError(
            f"from_prior names '{min(unknown)}', but the model has no such latent. Choose from "
            f"{[p.site.name for p in latents][:30]}."
        )
    grown, in_loops = grown_sites(seen)
    # What a label picks belongs to groups, though there may be as many of those as rows.
    tape = recorder.tape
    labelled = {name for name in (grown & tape.sources.keys()) - local if tape.picks_by_label(name)}
    grown -= labelled
    own = {*local, *seen.outcomes, *(chosen & grown)}
    for site in reversed(seen.guided):  # with the guide's steps towards them
        if site.name in own:
            own |= description.of(site) - {s.name for s in sites}
    guided = frozenset(site.name for site in seen.guided)
    drawn = [s for s in (*seen.guided, *sites) if s.kind is Kind.LATENT]
    densities = sum(site.log_prob.nbytes for site in sites if site.log_prob is not None)
    largest = _CHUNK_BYTES // max(1, recorder.allocated + 8 * densities)
    fns = {site.name: recorder.statements[site.name].fn for site in sites}
    dims, of_all_rows = row_dims(seen, data | own)
    tying = (description.mixed.keys() | grown | chosen) & {s.name for s in drawn} - local
    return replace(
        seen.provisional,
        from_prior=chosen,
        new_groups=_new_groups(request, seen),
        weighs_guide=False,
        replicated=frozenset(
            s.name for s in sites if s.name in data and s.extras.keys() & {"observed", "draw"}
        ),
        shared=frozenset(site.name for site in drawn) - own,
        needs_autograd=recorder.calls_autograd or request.differentiates,
        largest_chunk=max(1, min(_MAX_CHUNK, largest)),
        description=description,
        data=data,
        outcomes=seen.outcomes,
        guided=guided,
        local=local,
        enumerated=frozenset(n for n in fns if recorder.statements[n].is_enumerated) - guided,
        weighted=frozenset(s.name for s in sites if s.name in data and _varies(s.scale)),
        pooled=_pooled([site for site in sites if site.name in data], in_loops, seen),
        families={name: type(core(fn)).__name__ for name, fn in fns.items()},
        supports={name: _support(fn) for name, fn in fns.items()},
        reads={s.name: recorder.latents_in([s.log_prob, s.extras.get("value")]) for s in sites},
        unknown_names=unknown,
        num_rows=seen.num_rows,
        row_dims={key: dim for key, dim in dims.items() if key[0] not in labelled},
        of_all_rows=of_all_rows,
        has_site_for_each_row=bool(in_loops),
        dependence=min(tying, default=None),
        located=locate(seen, layout) if request.locates else None,
    )


def _support(fn: Any) -> Any:
    try:
        return fn.support
    except (AttributeError, NotImplementedError):
        return None


def _varies(scale: Tensor | float) -> bool:
    """A single number has been broadcast, and has no stride along the cells."""
    if not isinstance(scale, Tensor):
        return False
    return any(step and size > 1 for step, size in zip(scale.stride(), scale.shape, strict=True))


def _pooled(data: list[Site], in_loops: Names, seen: Recording) -> dict[str, str]:
    """The sites of one statement count as one, unless each is a column of all the rows."""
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


def _named_latents(
    patterns: tuple[str, ...], sites: list[Site], description: Description
) -> tuple[Names, Names]:
    """The latents that ``from_prior`` names or whose priors read those, and its idle patterns."""
    chosen, unknown = set[str](), set[str]()
    for pattern in patterns:
        named = [s for s in sites if s.name == pattern]
        named = named or [s for s in sites if fnmatchcase(s.name, pattern)]
        named += [p for s in named if s.kind is Kind.DENSITY for p in parts_of(s.name, sites)]
        found = {site.name for site in named if site.kind is Kind.LATENT}
        if not found:
            unknown.add(pattern)
        chosen |= found
    for site in sites:
        if site.kind is Kind.LATENT and chosen & description.of(site):
            chosen.add(site.name)
    return frozenset(chosen), frozenset(unknown)


def _new_groups(request: Request, seen: Recording) -> dict[str, NewGroups]:
    """A name's positions hold for its parts too, and for what reads it in the same plate."""
    sites, description = seen.modelled, seen.description
    by_name, found = {site.name: site for site in sites}, dict[str, NewGroups]()
    whole = tuple(name for name in request.from_prior if name not in request.new_groups)
    reached = {name: _named_latents((name,), sites, description)[0] for name in request.new_groups}
    for pattern, positions in request.new_groups.items():
        members = [site for site in sites if site.name in reached[pattern]]
        parts = {part.name for part in parts_of(pattern, sites)}
        for site in members:
            is_named = fnmatchcase(site.name, pattern) or site.name in parts
            outer = members[0].plates[:1]
            shared = [plate for plate in site.plates if plate in outer and plate.dim is not None]
            if is_named or (shared and site.name not in request.new_groups):
                found[site.name] = _checked_groups(site, shared, positions, seen)
    redrawn = _named_latents(whole, sites, description)[0]
    for name in frozenset().union(*reached.values()) - found.keys() - redrawn:
        if any(by_name[name].plates == site.plates != () for site in sites if site.is_data):
            continue  # each row has its own, which comes from the prior in any case
        raise ValueError(
            f"The prior of '{name}' reads new groups, so some of its own are new too. Name them, "
            f"as in from_prior={{..., '{name}': [positions]}}, or all of them with None."
        )
    return {name: groups for name, groups in found.items() if name not in redrawn}


def _checked_groups(
    site: Site, plates: list[Any], positions: tuple[int, ...], seen: Recording
) -> NewGroups:
    name, guided = site.name, {s.name: s.shape for s in seen.guided}
    shape = site.shape
    dim = plates[0].dim - site.event_dims if plates else -len(shape)
    if not dim or name not in guided or len(guided[name]) < -dim:
        raise ValueError(
            f"from_prior names some groups of '{name}', but the guide gives no values for the "
            f"others. Pass from_prior=['{name}'] to draw all of it from the prior."
        )
    size, known = shape[dim], guided[name][dim]
    if max(positions, default=0) >= size:
        raise ValueError(
            f"from_prior['{name}'] holds position {max(positions)}, but in these data the model "
            f"makes only {size} groups. Give it as many as the data have, in a plate or along the "
            "latent's first dim."
        )
    if missing := sorted(set(range(known, size)) - set(positions)):
        raise ValueError(
            f"The guide has {known} groups of '{name}', and these data have {size}. Add the "
            f"positions {missing[:10]} to from_prior['{name}'], as in range({known}, {size})."
        )
    return NewGroups(dim, positions)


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
    data = list(dict.fromkeys(p.site.name for p in layout.placements if p.role is Role.DATA))
    return tuple(
        f"The factor '{site.name}' reads the data, but lies outside every plate, so it is "
        "left out of the score as a regulariser. If it is the likelihood of some rows, put "
        f"it in a plate over those rows. If it is not, pass data_sites={data[:5]}."
        for site in (p.site for p in layout.placements if p.role is Role.REGULARISER)
        if site.kind is Kind.FACTOR and site.name in description.reads_arguments
    )


def _raise_guide_failure(error: Exception, missing: str, local: Names) -> None:
    if not local:
        raise error
    raise ValueError(
        f"The guide failed on these data before it drew '{missing}' ({first_line(error)}). If "
        f"that is because its '{min(local)}' belongs to the training points, let it draw "
        f"'{missing}' and the other global latents first."
    ) from error


def _check_held_out(parameters: set[str], data: Names, description: Description) -> None:
    for name in sorted(parameters):
        if read := description.amortised.get(name, frozenset()) & data:
            raise ValueError(
                f"The guide computes '{name}' from the values observed at '{min(read)}', "
                "which are the very values being scored, so the score would not be held-out. "
                f"Let the guide keep what it learned in parameters, or pass from_prior=['{name}']."
            )


def _without_proposal(names: Names, local: Names, seen: Recording, request: Request) -> str | None:
    """The first of these latents that the guide does not compute from each point's data."""
    description = seen.description
    layout = scored_layout(seen.guided + seen.modelled, 1, description, request.selection)
    joined = {p.site.name for p in layout.placements if p.role is Role.LOCAL}
    for name in sorted(names):
        parents = description.parents.get((True, name), frozenset())
        is_encoded = description.amortised.keys() & ({name} | (parents & local))
        if seen.recorder.guide_error or not is_encoded or name not in joined:
            return name
    return None
