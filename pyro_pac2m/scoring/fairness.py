"""Decides where each latent comes from in a score, and refuses a score that would be unfair."""

from dataclasses import replace
from fnmatch import fnmatchcase

from pyro_pac2m.messages import first_line, warn
from pyro_pac2m.scoring import future
from pyro_pac2m.scoring.layout import layout_of
from pyro_pac2m.scoring.recipe import Recipe, Trial
from pyro_pac2m.scoring.request import Request
from pyro_pac2m.scoring.row_latents import TrainingLatents, check_row_latents, misfit_error
from pyro_pac2m.structure.analysis import Recording
from pyro_pac2m.structure.description import Description
from pyro_pac2m.structure.program import Call
from pyro_pac2m.structure.roles import Layout, Role
from pyro_pac2m.structure.sites import Kind, Site


def fair_recipe(call: Call, request: Request, trial: Trial, seen: Recording) -> Recipe:
    """The recipe for the call, from what a trial run has shown."""
    error = trial.guide_errors[-1] if trial.guide_errors else None
    guided = {site.name for site in seen.run.sites if site.in_guide}
    # Whether a latent belongs to one point is for the model to say, whatever the guide.
    sites = [replace(site) for site in seen.run.sites if not site.in_guide]
    if request.predicts:
        _treat_outcomes_as_data(sites, guided, seen.description)
    layout = layout_of(sites, 1, seen.description, request)
    data = {p.site.name for p in layout.placements if p.role is Role.DATA}
    if not (data or request.predicts):
        raise ValueError("The model observes nothing in these data, so there is no score.")
    if not request.predicts and request.selection.sites is None:
        _warn_of_lost_data(layout, seen.description)
    latents = [p for p in layout.placements if p.site.kind is Kind.LATENT]
    chosen, unknown = _named_latents(request.from_prior, sites, seen.description)
    if unknown and not request.may_lack_names:
        raise ValueError(
            f"from_prior names '{min(unknown)}', but the model has no such latent. Choose from "
            f"{[p.site.name for p in latents][:30]}."
        )
    recipe = Recipe(
        whole_plates=trial.whole_plates,
        may_enumerate=trial.may_enumerate,
        guide_call=trial.guide_call,
        continues=trial.continues,
        from_prior=chosen,
        unknown_names=unknown,
        weighs_guide=False,
        predicts=request.predicts,
        shared=frozenset(p.site.name for p in latents if p.role is not Role.LOCAL),
        replicated=frozenset(trial.replicable & data if request.replicates else ()),
    )
    if trial.continues:
        future.check_separable(layout)
        return recipe

    local = frozenset(p.site.name for p in latents if p.role is Role.LOCAL) - chosen
    parameters = {p.site.name for p in latents} - local - chosen
    if request.is_training_data:
        _check_trained_on(call, parameters & guided, layout, seen, request)
        return recipe
    tracked = parameters if error else parameters & guided
    _check_sizes(parameters & guided, layout, seen)
    check_row_latents(call, seen, layout, tracked, request.has_new_rows)
    if not request.predicts:
        _check_held_out(parameters & guided, data, seen.description)
    if error is not None and parameters - guided:
        _raise_guide_failure(error, min(parameters - guided), local | chosen)
    if request.local != "prior" and local:
        try:
            _check_proposals(local if error else local & guided, local, error, seen, request)
            # A score then has no replicates, since the proposal has seen the answer.
            return (
                recipe
                if request.predicts
                else replace(recipe, weighs_guide=True, replicated=frozenset())
            )
        except ValueError:
            if request.local == "guide":
                raise
    stop_after = None if error is None else frozenset(parameters)
    return replace(recipe, from_prior=local | chosen, stop_after=stop_after)


def _treat_outcomes_as_data(sites: list[Site], guided: set[str], description: Description) -> None:
    """In a prediction, the sites that nothing reads and the guide lacks are the missing data."""
    read = frozenset().union(*map(description.of, sites))
    for site in sites:
        if site.kind is Kind.LATENT and site.name not in guided | read:
            site.kind = Kind.OBSERVED


def _named_latents(
    patterns: tuple[str, ...], sites: list[Site], description: Description
) -> tuple[frozenset[str], frozenset[str]]:
    """The latents that ``from_prior`` names or whose priors read those, and its idle patterns."""
    latents = [site for site in sites if site.kind is Kind.LATENT]
    chosen, unknown = set[str](), set[str]()
    for pattern in patterns:
        named = [s for s in sites if s.name == pattern or fnmatchcase(s.name, pattern)]
        # A reparameteriser leaves a Delta under the name, and moves the latent.
        moved = tuple(site.name + "_" for site in named if site.kind is Kind.DENSITY)
        found = {s.name for s in latents if any(s is n for n in named) or s.name.startswith(moved)}
        if not found:
            unknown.add(pattern)
        chosen |= found
    for site in latents:
        if chosen & description.of(site):
            chosen.add(site.name)
    return frozenset(chosen), frozenset(unknown)


def _warn_of_lost_data(layout: Layout, description: Description) -> None:
    data = list(dict.fromkeys(p.site.name for p in layout.placements if p.role is Role.DATA))
    for site in (p.site for p in layout.placements if p.role is Role.REGULARISER):
        if site.kind is Kind.FACTOR and site.name in description.reads_arguments:
            warn(
                f"The factor '{site.name}' reads the data, but lies outside every plate, so it is "
                "left out of the score as a regulariser. If it is the likelihood of some rows, put "
                f"it in a plate over those rows. If it is not, pass data_sites={data[:5]}."
            )


def _raise_guide_failure(error: Exception, missing: str, local: frozenset[str]) -> None:
    if not local:
        raise error
    raise ValueError(
        f"The guide failed on these data before it drew '{missing}' ({first_line(error)}). If "
        f"that is because its '{min(local)}' belongs to the training points, let it draw "
        f"'{missing}' and the other global latents first."
    ) from error


def _check_held_out(parameters: set[str], data: set[str], description: Description) -> None:
    for name in sorted(parameters):
        if read := description.amortised.get(name, frozenset()) & data:
            raise ValueError(
                f"The guide computes '{name}' from the values observed at '{min(read)}', "
                "which are the very values being scored, so the score would not be held-out. "
                f"Let the guide keep what it learned in parameters, or pass from_prior=['{name}']."
            )


def _check_trained_on(
    call: Call, parameters: set[str], layout: Layout, seen: Recording, request: Request
) -> None:
    """Refuse data that pass for the training data, if they would borrow other rows' latents."""
    try:
        _check_sizes(parameters, layout, seen)
        if request.has_other_past:
            learned = parameters - seen.description.amortised.keys()
            check_row_latents(call, seen, layout, learned, has_new_rows=False)
    except TrainingLatents as error:
        raise ValueError(
            f"The data given as past=..., or as the training data, are not those that the guide "
            f"was trained on, and its values of '{error.site}' belong to those alone. Pass the "
            "very training data. To take in new observations, fit a new guide on them all."
        ) from None


def _check_sizes(parameters: set[str], layout: Layout, seen: Recording) -> None:
    trained = {site.name: site.size for site in seen.run.sites if site.in_guide}
    needed = {site.name: site for site in seen.run.sites if not site.in_guide}
    if misfits := sorted(name for name in parameters if trained[name] != needed[name].size):
        name, plates = misfits[0], needed[misfits[0]].plates
        detail = f"The guide has {trained[name]} values of '{name}', and these data need "
        detail += f"{needed[name].size}."
        if name not in seen.description.mixed and any(
            {*plates} < g for g in layout.groups if plates
        ):
            names = [plate.name for plate in plates]
            detail += f" To score each new group as one point, pass data_plates={names}."
        raise misfit_error(misfits, detail)


def _check_proposals(
    proposed: frozenset[str],
    local: frozenset[str],
    error: Exception | None,
    seen: Recording,
    request: Request,
) -> None:
    placements = layout_of(seen.run.sites, 1, seen.description, request).placements
    joined = {p.site.name for p in placements if p.role is Role.LOCAL}
    for name in sorted(proposed):
        parents = seen.description.parents.get((True, name), frozenset())
        is_encoded = seen.description.amortised.keys() & ({name} | (parents & local))
        if error or not is_encoded or name not in joined:
            raise ValueError(
                f"local='guide' needs a guide that draws '{name}' from a density computed "
                "from each point's data, as an encoder does. This one's values belong to the "
                "training points, or have no density. Use local='prior'."
            ) from error
