"""Says where each latent of held-out rows may come from, and refuses those with no fair source."""

import os
from collections import defaultdict
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger

from pyro_pac2m._runtime.messages import first_line
from pyro_pac2m.points.description import Description, Names
from pyro_pac2m.points.roles import Layout, Role
from pyro_pac2m.points.sites import Kind, Site, nested_sites_of
from pyro_pac2m.scoring.plan import NewGroups, scored_layout
from pyro_pac2m.scoring.recording import Recording
from pyro_pac2m.scoring.request import Request

#: A message lists at most so many positions of groups.
_MOST_POSITIONS_SHOWN = 10


def of_rows(names: Names, grown: Names, recording: Recording) -> Names:
    """Those of the named latents whose values in the guide belong to the training rows.

    :param grown: The sites of which more rows give more.
    """
    tape, mixed = recording.recorder.tape, recording.description.mixed.keys()
    by_position = {name for name in names & tape.sources.keys() if not tape.picks_by_label(name)}
    if recording.doubled is None and recording.num_rows > 1 and recording.call.tensors():
        # The model has a fixed size. A statement makes latents for rows if its last is the last
        # row's alone.
        places = {name: recording.recorder.statements[name].place for name in by_position}
        last = {places[site.name]: site.name for site in recording.modelled if site.name in places}
        serving = {place for place, name in last.items() if _serves_last_row(name, recording)}
        grown = frozenset(name for name in by_position if places[name] in serving)
    # A guide that runs the model reads the data through the priors, and encodes nothing.
    runs_model = isinstance(poutine.unwrap(recording.call.guide), Messenger)
    encoded = () if runs_model else recording.description.amortised
    return frozenset(by_position & (grown.difference(encoded) | mixed))


def _serves_last_row(name: str, recording: Recording) -> bool:
    """For a model of a fixed size: whether only the last row reads the latent's last value."""
    tape, data = recording.recorder.tape, [site for site in recording.modelled if site.is_data]
    marked = torch.zeros(tape.sources[name].shape, dtype=torch.bool, device="cpu")
    marked.view(-1)[-1:] = True
    reached = tape.reach(name, marked, [s.log_prob for s in data if s.log_prob is not None])
    by_statement = defaultdict(list)
    for site, cells in zip(data, reached, strict=True):
        by_statement[recording.recorder.statements[site.name].place].append(cells.flatten())
    read = [cells for cells in map(torch.cat, by_statement.values()) if cells.any()]
    before_last_row = (cells[: len(cells) - len(cells) // recording.num_rows] for cells in read)
    return bool(read) and not any(cells.any() for cells in before_last_row)


def misfits(names: Names, recording: Recording) -> Names:
    """Those of the named latents of which the guide has another number than these data need."""
    sizes = {site.name: site.size for site in recording.guided if site.name in names}
    return frozenset(s.name for s in recording.modelled if sizes.get(s.name, s.size) != s.size)


def other_past(names: Collection[str]) -> ValueError:
    """The refusal of a ``past`` that is not the training data, to which these latents belong."""
    return ValueError(
        "These are not the data that the guide was trained on, and its values of "
        f"'{min(names)}' belong to those alone. Pass the very training data, as past=... too. To "
        "take in new observations, fit a new guide on them all."
    )


def not_borrowed(names: Names, recording: Recording, layout: Layout) -> ValueError:
    """The refusal of these latents, which belong to the training rows, for new rows."""
    first = next(site for site in recording.modelled if site.name == min(names))
    subject = f"'{first.name}' has"
    if len(names) > 1:
        subject = f"'{first.name}' and {len(names) - 1} more have"
    # Such as a subject's effect, where each of the subject's trials is a point.
    is_of_units = any(first.plates and set(first.plates) < group for group in layout.groups)
    as_one_point = ""
    if is_of_units and first.name not in recording.description.mixed:
        plates = [plate.name for plate in first.plates]
        as_one_point = f" To score each as one point, pass data_plates={plates}."
    patterns = _patterns(names, recording)
    return ValueError(
        f"{subject} one value for each training row or step in time, which new rows must not "
        f"borrow. For new and unrelated rows or series, pass from_prior={patterns}."
        f"{as_one_point} For the training rows, their masked cells or their future, pass the "
        "training data as past=... For some of the same units again, index the latent by a label "
        "from the data."
    )


def other_groups(names: Names, recording: Recording) -> ValueError:
    """The refusal of group effects of which the data need another number than the guide has."""
    trained, added = {site.name: site for site in recording.guided}, {}
    sites = [site for site in recording.modelled if site.name in names]
    for site in sites:
        dim, shape = _dim_of_groups(site, site.plates[:1]), trained[site.name].shape
        if 0 < -dim <= len(shape) and shape[dim] < site.shape[dim]:
            added[site.name] = range(shape[dim], site.shape[dim])
    first = sites[0]
    cure = "Give the model as many columns and groups as it had in training."
    if len(added) == len(sites) and (
        first.plates or recording.recorder.tape.picks_by_label(first.name)
    ):
        cure = f"To keep those and add the new groups, pass from_prior={added}."
    return ValueError(
        f"The guide has {trained[first.name].size} values of '{first.name}', and these data need "
        f"{first.size}. {cure} If all are of new groups, pass "
        f"from_prior={_patterns(names, recording)}."
    )


def _patterns(names: Collection[str], recording: Recording) -> list[str]:
    """The names, with one pattern for those that a loop makes."""
    loops = defaultdict(list)
    for name in sorted(names):
        loops[recording.recorder.statements[name].place].append(name)
    others = [site.name for site in recording.modelled if site.name not in names]
    patterns = []
    for own in loops.values():
        start = os.path.commonprefix(own)
        is_exact = len(own) > 1 and not any(name.startswith(start) for name in others)
        patterns += [f"{start}*"] if is_exact else own
    return patterns


def _dim_of_groups(site: Site, plates: Any) -> int:
    """The dim of the groups, from the right: that of the first plate, or else the first of all."""
    return plates[0].dim - site.event_dims if plates and plates[0].dim else -len(site.shape)


def named_latents(
    patterns: tuple[str, ...], sites: list[Site], description: Description
) -> tuple[Names, Names]:
    """The latents to draw from the prior, and the patterns that match no latent.

    They are those that the patterns of ``from_prior`` name, and all whose priors read those.
    """
    chosen, unknown = set[str](), set[str]()
    for pattern in patterns:
        named = [s for s in sites if s.name == pattern]
        named = named or [s for s in sites if fnmatchcase(s.name, pattern)]
        reparameterised = [site for site in named if site.kind is Kind.DENSITY]
        named += [part for site in reparameterised for part in nested_sites_of(site.name, sites)]
        found = {site.name for site in named if site.kind is Kind.LATENT}
        if not found:
            unknown.add(pattern)
        chosen |= found
    for site in sites:
        if site.kind is Kind.LATENT and chosen & description.of(site):
            chosen.add(site.name)
    return frozenset(chosen), frozenset(unknown)


def new_groups(request: Request, recording: Recording) -> dict[str, NewGroups]:
    """By latent, the groups that ``from_prior`` says are new.

    A name's positions hold for its parts too, and for the latents that read it in the same plate.
    """
    sites, description = recording.modelled, recording.description
    by_name, found = {site.name: site for site in sites}, dict[str, NewGroups]()
    whole = tuple(name for name in request.from_prior if name not in request.new_groups)
    reached = {name: named_latents((name,), sites, description)[0] for name in request.new_groups}
    for pattern, positions in request.new_groups.items():
        members = [site for site in sites if site.name in reached[pattern]]
        parts = {part.name for part in nested_sites_of(pattern, sites)}
        for site in members:
            is_named = fnmatchcase(site.name, pattern) or site.name in parts
            outer = members[0].plates[:1]
            shared = [plate for plate in site.plates if plate in outer and plate.dim is not None]
            if is_named or (shared and site.name not in request.new_groups):
                found[site.name] = _checked_groups(site, shared, positions, recording)
    redrawn = named_latents(whole, sites, description)[0]
    for name in frozenset().union(*reached.values()) - found.keys() - redrawn:
        if any(by_name[name].plates == site.plates != () for site in sites if site.is_data):
            continue  # each row has its own, which comes from the prior in any case
        raise ValueError(
            f"The prior of '{name}' reads new groups, so some of its own are new too. Name them, "
            f"as in from_prior={{..., '{name}': [positions]}}, or all of them with None."
        )
    return {name: groups for name, groups in found.items() if name not in redrawn}


def _checked_groups(
    site: Site, plates: list[Any], positions: tuple[int, ...], recording: Recording
) -> NewGroups:
    """The site's new groups, if the guide has values for all its others."""
    name, guided = site.name, {s.name: s.shape for s in recording.guided}
    shape, dim = site.shape, _dim_of_groups(site, plates)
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
            f"positions {missing[:_MOST_POSITIONS_SHOWN]} to from_prior['{name}'], as in "
            f"range({known}, {size})."
        )
    return NewGroups(dim, positions)


def guide_failure(error: Exception, missing: str, local: str) -> ValueError:
    """The refusal of a guide that fails at its latent ``local``, before it draws ``missing``."""
    return ValueError(
        f"The guide failed on these data before it drew '{missing}' ({first_line(error)}). If "
        f"that is because its '{local}' belongs to the training points, let it draw "
        f"'{missing}' and the other global latents first."
    )


def check_held_out(parameters: Names, data: Names, description: Description) -> None:
    """Refuse a guide that computes one of the ``parameters`` from the values of a ``data`` site."""
    for name in sorted(parameters):
        if read := description.amortised.get(name, frozenset()) & data:
            raise ValueError(
                f"The guide computes '{name}' from the values observed at '{min(read)}', "
                "which are the very values being scored, so the score would not be held-out. "
                f"Let the guide keep what it learned in parameters, or pass from_prior=['{name}']."
            )


def without_proposal(
    names: Names, local: Names, recording: Recording, request: Request
) -> str | None:
    """The first of ``names`` that the guide does not compute from each point's data, or None.

    :param local: All local latents. One that is drawn given a computed one counts as computed.
    """
    description = recording.description
    layout = scored_layout(recording.guided + recording.modelled, 1, description, request.selection)
    joined = {p.site.name for p in layout.placements if p.role is Role.LOCAL}
    for name in sorted(names):
        parents = description.parents.get((True, name), frozenset())
        is_encoded = description.amortised.keys() & ({name} | (parents & local))
        if recording.recorder.guide_error or not is_encoded or name not in joined:
            return name
    return None
