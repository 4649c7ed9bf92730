"""Finds out which sites of a model read which latents, and knows when to look again.

An analysis is one plain run under a :class:`Recorder`, and its result is a :class:`Description`.
It costs several steps' time, so a training loop keeps its results in :class:`Analyses`.
"""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import product
from operator import ge, le
from typing import NamedTuple

import torch

from pyro_pac2m._runtime.random_state import TorchState
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.description import Description, indices_in
from pyro_pac2m.points.minibatch import Minibatch, different_data
from pyro_pac2m.points.plates import Plate, vectorised
from pyro_pac2m.points.recorder import RANDOM_INDEX, Recorder
from pyro_pac2m.points.reruns import check_same_data
from pyro_pac2m.points.run import ModelRun, RunSetup
from pyro_pac2m.points.sites import Kind, Site
from pyro_pac2m.points.tape import NONE, Tape

#: The most descriptions to keep. A model that takes a new path on each step must not fill memory.
_CAPACITY = 256
#: The most runs in which to look for a site that only some particles have. A site that one run in
#: ten has is then missed once in a thousand times, and is looked for again on the next step.
_MAX_RUNS = 64


class _Situation(NamedTuple):
    """All that a description depends on, but for the indices among the call's arguments."""

    #: The model's operations, the kinds of its sites, and the names of the plates that matter.
    form: Hashable
    #: The sizes of those plates.
    sizes: tuple[int, ...]


class Analyses:
    """Keeps the descriptions of one model and guide, so that few steps need an analysis.

    One is due whenever the model performs other operations, has other sites, or picks cells by
    other indices. What a step gets therefore does not depend on earlier steps.

    A plate's size can matter too: one cell has no neighbour to read, and ``z[100:]`` may be empty.
    So new sizes are analysed unless they lie between smaller and larger ones that gave one and the
    same description. Batches of random sizes then need an analysis only for each new extreme.
    """

    def __init__(self) -> None:
        #: The one that was used last comes last.
        self._known: dict[_Situation, Description] = {}

    def describe(
        self, call: Call, run: ModelRun, start: TorchState, minibatch: Minibatch
    ) -> Description:
        """The description for ``run``, which began at the random state ``start``."""
        open_sites = [site for site in run.sites if _needs_analysis(site)]
        if not open_sites:
            return Description()
        situation = _situation_of(run, open_sites)
        wanted = {(site.in_guide, site.name) for site in open_sites}
        known = self._known.pop(situation, None)
        if known is None:
            between = self._between_known_sizes(situation)
            if between is not None and between.fits(call) and wanted <= between.parents.keys():
                return between
        if known is None or not known.fits(call):
            check_same_data(run, call)
            known = Description()
        if not wanted <= known.parents.keys():
            with sandbox(call, start), Minibatch(minibatch):
                # Sites that only some particles have show on those particles' paths.
                for _ in range(_MAX_RUNS):
                    known = _merged(known, _recorded(run.setup, call))
                    if wanted <= known.parents.keys():
                        break
        self._known[situation] = known
        if len(self._known) > _CAPACITY:
            del self._known[next(iter(self._known))]
        return known

    def _between_known_sizes(self, situation: _Situation) -> Description | None:
        """The description that the next smaller and the next larger sizes share, if they do."""
        by_sizes = {s.sizes: found for s, found in self._known.items() if s.form == situation.form}
        smaller = [sizes for sizes in by_sizes if all(map(le, sizes, situation.sizes))]
        larger = [sizes for sizes in by_sizes if all(map(ge, sizes, situation.sizes))]
        if not (smaller and larger):
            return None
        below, above = by_sizes[max(smaller, key=sum)], by_sizes[min(larger, key=sum)]
        return below if below == above else None


def _situation_of(run: ModelRun, open_sites: list[Site]) -> _Situation:
    plates = sorted({(p.name, p.size) for site in open_sites for p in vectorised(site.plates)})
    kinds = tuple((site.kind, site.varies) for site in run.sites)
    names = tuple(name for name, _ in plates)
    return _Situation((run.operations, kinds, names), tuple(size for _, size in plates))


def analyse(setup: RunSetup, call: Call) -> Description:
    """The description of one plain run of the call, which leaves no trace."""
    with sandbox(call), Minibatch():
        return _recorded(setup, call)


def _recorded(setup: RunSetup, call: Call) -> Description:
    recorder = Recorder(call)
    with recorder.watching():
        sites = setup.run_until_known(call).sites
    return described(sites, recorder, call)


def described(sites: list[Site], recorder: Recorder, call: Call) -> Description:
    """The description of the run that ``recorder`` has watched, and that gave ``sites``.

    It refuses a factor whose rows the model draws by itself, since each particle would see others.
    """
    description, tape = recorder.describe(sites), recorder.tape
    for site in sites:
        is_likelihood = site.is_data and site.kind is Kind.FACTOR
        if is_likelihood and RANDOM_INDEX in recorder.tags(site.log_prob):
            raise different_data(f"site '{site.name}'")
    mixed = dict(_mixed_across_iterations(sites, description))
    mixed |= _mixed_across_cells(sites, description, tape, recorder.read_as_numbers)
    rests_on_indices = any(site.name in tape.steered_by_labels for site in _possible_locals(sites))
    return replace(description, mixed=mixed, indices=indices_in(call) if rests_on_indices else None)


def may_have_locals(sites: list[Site]) -> bool:
    """Whether any latent's role or gradient depends on the path that the model takes."""
    return bool(_possible_locals(sites)) or any(site.score_function is not None for site in sites)


def _needs_analysis(site: Site) -> bool:
    """Whether the loss has to know what this site reads."""
    if site.kind is Kind.LATENT:
        return bool(site.plates) or site.score_function is not None
    return site.varies or (site.kind is Kind.FACTOR and site.is_data)


def _possible_locals(sites: list[Site]) -> list[Site]:
    """The model's latents that share a plate with an observed site or a factor."""
    plated = [site for site in sites if site.plates and not site.in_guide]
    observed = {p for s in plated if s.kind in (Kind.OBSERVED, Kind.FACTOR) for p in s.plates}
    return [s for s in plated if s.kind is Kind.LATENT and not observed.isdisjoint(s.plates)]


def _mixed_across_iterations(
    sites: list[Site], description: Description
) -> Iterator[tuple[str, str]]:
    """The latents that another iteration of a sequential plate reads, with that plate's name."""
    plates_of = {site.name: site.plates for site in sites if site.kind is Kind.LATENT}
    for site in sites:
        for parent in description.of(site):
            for mine, theirs in product(site.plates, plates_of.get(parent, ())):
                if mine.name == theirs.name and mine.iteration != theirs.iteration:
                    yield parent, mine.name


def _mixed_across_cells(
    sites: list[Site], description: Description, tape: Tape, read_as_numbers: set[str]
) -> Iterator[tuple[str, str]]:
    """The latents that other cells of a vectorised plate read, with that plate's name.

    A random walk's steps are read so. Such a model overstates its independence. The ELBO does not
    mind, but the latent is not local.
    """
    plates_of = {site.name: site.plates for site in sites if site.kind is Kind.LATENT}
    # An encoder's code belongs to its point, even if a batch norm blurs that a little.
    encoded = {p for name, read in description.amortised.items() if read for p in plates_of[name]}
    readers_of: dict[str, list[Site]] = {}
    for site in sites:
        for parent in () if site.in_guide else description.of(site):
            readers_of.setdefault(parent, []).append(site)
    for latent in _possible_locals(sites):
        plates = [plate for plate in vectorised(latent.plates) if plate.size != 1]
        for plate in plates:
            readers = [site for site in readers_of.get(latent.name, ()) if plate in site.plates]
            # Once Python has the numbers, nothing shows where they go.
            is_lost = latent.name in read_as_numbers and plate not in encoded
            if is_lost or _read_by_other_cells(latent, plate, readers, tape, plate in encoded):
                yield latent.name, plate.name


def _read_by_other_cells(
    latent: Site, plate: Plate, readers: list[Site], tape: Tape, is_lenient: bool
) -> bool:
    """Whether any reader's log-prob, in some cell of the plate, reads the latent of another."""
    if not readers:
        return False
    assert plate.dim is not None
    log_probs = [site.log_prob for site in readers if site.log_prob is not None]
    owners = tape.owners(latent.name, plate.dim - latent.event_dims, log_probs, is_lenient)
    for site, owner in zip(readers, owners, strict=True):
        dim = site.plates[site.plates.index(plate)].dim or 0
        own_cell = torch.arange(plate.size, device="cpu").reshape(-1, *[1] * (-1 - dim))
        if ((owner != own_cell) & (owner != NONE)).any():
            return True
    return False


def _merged(old: Description, new: Description) -> Description:
    """What two runs on different paths have shown together."""
    parents = {key: found | old.parents.get(key, found) for key, found in new.parents.items()}
    return replace(
        new,
        parents={**old.parents, **parents},
        mixed={**old.mixed, **new.mixed},
        amortised={**old.amortised, **new.amortised},
    )
