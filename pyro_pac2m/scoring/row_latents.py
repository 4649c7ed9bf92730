"""Keeps other rows from borrowing the latents that belong to the training rows."""

import os
from collections import defaultdict
from collections.abc import Collection

import torch

from pyro_pac2m.points.plates import cell_shape
from pyro_pac2m.points.roles import Layout, Role
from pyro_pac2m.points.sites import Site
from pyro_pac2m.scoring.following import grown_sites
from pyro_pac2m.scoring.recording import Recording
from pyro_pac2m.scoring.request import Rows


class TrainingLatents(ValueError):
    """Held-out points would get the latents of training points."""

    def __init__(self, message: str, site: str = "") -> None:
        super().__init__(message)
        self.site = site


def check_sizes(names: set[str], seen: Recording, layout: Layout) -> None:
    """Refuse the latents of which the guide has another number than these data need."""
    trained = {site.name: site.size for site in seen.guided}
    needed = {site.name: site for site in seen.modelled}
    if misfits := sorted(name for name in names if trained[name] != needed[name].size):
        name = misfits[0]
        detail = f"The guide has {trained[name]} values of '{name}', and these data need "
        detail += f"{needed[name].size}."
        if name not in seen.description.mixed and _is_of_groups(needed[name], layout):
            plates = [plate.name for plate in needed[name].plates]
            detail += f" To score each new group as one point, pass data_plates={plates}."
        raise TrainingLatents(f"{detail} {_cures(misfits, seen)}", name)


def check_borrowing(
    names: set[str], seen: Recording, layout: Layout, rows: Rows
) -> tuple[str, ...]:
    """Refuse those of these latents that grow with the rows. Returns a warning of the doubtful."""
    data = {p.site.name for p in layout.placements if p.role is Role.DATA}
    sites = [site for site in seen.modelled if site.name in data and site.log_prob is not None]
    num_points = sum(torch.Size(cell_shape(plates)).numel() for plates in layout.groups.values())
    grown, tied, doubtful = grown_sites(seen)[0], set[str](), set[str]()
    for latent in (site for site in seen.modelled if site.name in names and sites):
        name, is_of_groups = latent.name, _is_of_groups(latent, layout)
        is_labelled = name in seen.recorder.tape.sources and seen.recorder.tape.picks_by_label(name)
        if name in seen.description.mixed and not is_labelled:
            (doubtful if is_of_groups and name not in grown else tied).add(name)
        elif name in grown and (rows is Rows.NEW or not is_of_groups):
            # Where a row holds several points, it may be a known unit with new values.
            is_sure = rows is Rows.NEW or (num_points <= seen.num_rows and not is_labelled)
            (tied if is_sure else doubtful).add(name)
        elif not (is_of_groups or is_labelled) and _is_read_last(name, sites, seen):
            doubtful.add(name)
    if tied:
        raise TrainingLatents(
            f"{_subject(tied)} one value for each training point or step in time, which these "
            f"points must not borrow. {_cures(tied, seen)}",
            min(tied),
        )
    if not doubtful:
        return ()
    places = {seen.recorder.statements[name].place for name in doubtful}
    doubtful |= {name for name in names if seen.recorder.statements[name].place in places}
    return (
        f"{_subject(doubtful)} one value for each row or step of the data, and these data get "
        f"the guide's values by position. That is right only if they are of the same units "
        f"or times as the training data. {_cures(doubtful, seen)}",
    )


def _is_of_groups(latent: Site, layout: Layout) -> bool:
    return any(latent.plates and set(latent.plates) < group for group in layout.groups)


def _is_read_last(name: str, sites: list[Site], seen: Recording) -> bool:
    """Whether only the last cell of the data reads the latent, or one of its slices.

    That holds for a latent of a fixed size that is handed out by position, be it one value for each
    row or the steps of a walk.
    """
    tape, last = seen.recorder.tape, sites[-1]
    readers = [site for site in sites if name in seen.description.of(site)]
    assert last.log_prob is not None
    if seen.num_rows == 1 and seen.doubled is not None:  # its cells are the columns of that row
        return False
    if name not in tape.sources or len(readers) != 1 or readers[0] is not last:
        return False
    lengths = [size for size in last.log_prob.shape if size > 1][len(last.enum_ids) :]
    if not lengths:  # a loop has made a site for each row
        place = seen.recorder.statements[last.name].place
        return len(sites) > 1 and seen.recorder.statements[sites[-2].name].place == place
    shape = tape.sources[name].shape
    for dim, size in enumerate(shape or [1]):
        marked = torch.zeros(shape or [1], dtype=torch.bool, device="cpu")
        marked.select(dim, min(size, lengths[-1]) - 1).fill_(True)
        (reached,) = tape.reach(name, marked.reshape(shape), [last.log_prob])
        cells = reached.reshape(-1, *lengths).any(0)
        steps = cells.reshape(-1, lengths[-1]).any(0)
        if not steps[-1] or steps.sum() > 1:
            continue
        if len(lengths) == 1:
            return True
        marked.fill_(False).select(dim, 0).fill_(True)  # a column's own mean reaches no other
        (reached,) = tape.reach(name, marked.reshape(shape), [last.log_prob])
        if reached.reshape(-1, lengths[-1]).any(0).sum() > 1:
            return True
    return False


def _subject(names: set[str]) -> str:
    return f"'{min(names)}' " + ("has" if len(names) == 1 else f"and {len(names) - 1} more have")


def _cures(names: Collection[str], seen: Recording) -> str:
    loops = defaultdict(list)
    for name in sorted(names):
        loops[seen.recorder.statements[name].place].append(name)
    others = [site.name for site in seen.modelled if site.name not in names]
    patterns = []
    for own in loops.values():
        start = os.path.commonprefix(own)
        is_exact = len(own) > 1 and not any(name.startswith(start) for name in others)
        patterns += [f"{start}*"] if is_exact else own
    return (
        f"For new and unrelated points, groups or series, pass from_prior={patterns}. For the "
        "future of the training data, pass the whole series as data, and the training data as "
        "past=... For the same units again, index the latent by a label from the data."
    )
