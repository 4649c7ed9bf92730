"""Finds latents whose values belong to the training rows, which other rows must not borrow."""

import re
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from pyro_pac2m.messages import warn
from pyro_pac2m.scoring.rows import num_rows, with_more_rows
from pyro_pac2m.structure.analysis import Recording
from pyro_pac2m.structure.plates import cell_shape
from pyro_pac2m.structure.program import Call, Program
from pyro_pac2m.structure.roles import Layout, Role
from pyro_pac2m.structure.sites import Kind, Site


class TrainingLatents(ValueError):
    """Held-out points would get the latents of training points."""

    def __init__(self, message: str, site: str = "") -> None:
        super().__init__(message)
        self.site = site


def check_row_latents(
    call: Call, seen: Recording, layout: Layout, names: set[str], has_new_rows: bool
) -> None:
    """Refuse the parameters in ``names`` that are tied to rows, and warn of those that may be."""
    data = {p.site.name for p in layout.placements if p.role is Role.DATA}
    modelled = [site for site in seen.run.sites if not site.in_guide and site.log_prob is not None]
    sites = [site for site in modelled if site.name in data]
    latents = [site for site in modelled if site.name in names and site.kind is Kind.LATENT]
    if not (latents and sites):
        return
    rows = num_rows(call, sites)
    grown = _growing(call, seen.run.program, seen.run.sites, rows)
    num_points = sum(torch.Size(cell_shape(plates)).numel() for plates in layout.groups.values())
    tied = _one_for_each_point(seen, latents, sites) if grown is None else set()
    doubtful: set[str] = set()
    for latent in latents:
        name, plates = latent.name, set(latent.plates)
        is_labelled = seen.tape.picks_by_label(name)
        is_declared = any(plates and plates < group for group in layout.groups)
        if name in seen.description.mixed and not is_labelled:
            (doubtful if is_declared and name not in (grown or ()) else tied).add(name)
        elif name in (grown or ()) and not (is_declared and not has_new_rows):
            is_sure = has_new_rows or (num_points <= rows and not is_labelled)
            (tied if is_sure else doubtful).add(name)
        elif not is_declared and (rows > 1 or grown is None):
            readers = [site for site in sites if name in seen.description.of(site)]
            # Where several groups of points read it, as the rows of a loop do, it is shared.
            is_shared = len({frozenset(site.plates) for site in readers}) > 1
            is_shared |= len(readers) > 1 and not readers[0].plates and len(sites) == rows
            found = {_pattern(seen, name, site) for site in readers if not is_shared}
            if found & {"private", "runs"}:
                (tied if "private" in found else doubtful).add(name)
    if tied:
        raise TrainingLatents(
            f"{_subject(tied)} one value for each training point or step in time, which these "
            f"points must not borrow. {_cures(tied)}",
            min(tied),
        )
    if doubtful:
        warn(
            f"{_subject(doubtful)} one value for each row or step of the data, and these data get "
            f"the guide's values by position. That is right only if they are of the same units "
            f"or times as the training data. {_cures(doubtful)}"
        )


def misfit_error(names: Iterable[str], detail: str) -> TrainingLatents:
    """For latents of which the guide has another number than these data need."""
    return TrainingLatents(f"{detail} {_cures(names)}", min(names))


def _subject(names: set[str]) -> str:
    return f"'{min(names)}' " + ("has" if len(names) == 1 else f"and {len(names) - 1} more have")


def _cures(names: Iterable[str]) -> str:
    numbered = {name: re.sub(r"\d+", "[0-9]*", name) for name in names}
    counts = Counter(numbered.values())
    patterns = sorted({pattern if counts[pattern] > 1 else n for n, pattern in numbered.items()})
    return (
        f"For new and unrelated points, groups or series, pass from_prior={patterns}. For the "
        "future of the training data, pass the whole series as data, and the training data as "
        "past=... For the same units again, index the latent by a label from the data."
    )


def _growing(call: Call, program: Program, sites: list[Site], rows: int) -> set[str] | None:
    """The latents that grow when rows are repeated, or None if the model cannot take more rows."""
    more = with_more_rows(call, program, rows, len(sites))
    if more is None:
        return None
    before, after = (_sizes(run) for run in (sites, more))
    if before[None] == after[None]:  # the data did not grow, so those arguments do not hold them
        return None
    stems = {_stem(name) for name in after.keys() - before.keys() if name}
    return {n for n in before if n and (after.get(n) != before[n] or _stem(n) in stems)}


def _sizes(sites: list[Site]) -> dict[str | None, int]:
    """The number of elements of each latent, and under None those of all the log-probs."""
    modelled = [site for site in sites if not site.in_guide and site.log_prob is not None]
    sizes: dict[str | None, int] = {s.name: s.size for s in modelled if s.kind is Kind.LATENT}
    return sizes | {
        None: sum(s.size + s.log_prob.numel() for s in modelled if s.log_prob is not None)
    }


def _stem(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _pattern(seen: Recording, name: str, site: Site) -> str:
    """How the site's cells read the latent's slices along a dim that is as long as one of theirs.

    It is "private" if a slice has a single reader, and "runs" if later cells read earlier slices.
    """
    assert site.log_prob is not None
    shape = seen.tape.sources[name].shape
    lengths = [size for size in site.log_prob.shape if size > 1][len(site.enum_ids) :]

    def readers(dim: int, index: int) -> Tensor:
        marked = torch.zeros(shape, dtype=torch.bool, device="cpu")
        marked.select(dim, index).fill_(True)
        (found,) = seen.tape.reach(name, marked, [site.log_prob], by_label=False)  # type: ignore[list-item]
        return found.reshape(-1, *lengths).any(0)

    pattern = ""
    for dim, size in enumerate(shape):
        for axis, length in enumerate(lengths):
            if size < max(2, length - 1):
                continue
            first, last = readers(dim, 0), readers(dim, min(size, length) - 1)
            spans = [
                int(r.movedim(axis, 0).reshape(length, -1).any(1).sum()) for r in (first, last)
            ]
            if 1 in (int(first.sum()), int(last.sum())) or (spans[0] > spans[1] == 1 and not axis):
                return "private"
            if spans[0] > spans[1] == 1:
                pattern = "runs"
    return pattern


def _one_for_each_point(seen: Recording, latents: list[Site], sites: list[Site]) -> set[str]:
    """Latents from a Python loop: many with one stem, which different points read."""
    families: dict[str, list[str]] = {}
    for latent in latents:
        families.setdefault(_stem(latent.name), []).append(latent.name)
    num_points = sum(site.log_prob.numel() for site in sites if site.log_prob is not None)
    targets = [site.log_prob for site in sites if site.log_prob is not None]
    tied: set[str] = set()
    for names in families.values():
        if len(names) >= max(2, num_points - 1):
            everything = torch.tensor(True, device="cpu")
            ends = (seen.tape.reach(n, everything, targets, False) for n in (names[0], names[-1]))
            if not all(map(torch.equal, *ends)):
                tied.update(names)
    return tied
