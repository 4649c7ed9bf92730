"""The one analysis of a model, and the rule for when it is due again."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from itertools import product

import torch

from pyro_pac2m._runtime.random_state import TorchState
from pyro_pac2m._runtime.sandbox import sandbox
from pyro_pac2m.points.call import Call
from pyro_pac2m.points.description import Description, indices_in
from pyro_pac2m.points.minibatch import Minibatch, different_data
from pyro_pac2m.points.plates import vectorised
from pyro_pac2m.points.recorder import RANDOM_INDEX, Recorder
from pyro_pac2m.points.reruns import check_same_data
from pyro_pac2m.points.run import ModelRun, RunSetup
from pyro_pac2m.points.sites import Kind, Site
from pyro_pac2m.points.tape import NONE, Tape

_CAPACITY = 256
_MAX_PATHS = 64


class Analyses:
    """Keeps descriptions.

    One is due whenever the model performs other operations, has other sites or plate sizes, or
    picks cells by other indices. What a step gets therefore does not depend on earlier steps.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, Description] = {}

    def describe(
        self, call: Call, run: ModelRun, start: TorchState, minibatch: Minibatch
    ) -> Description:
        """The description for ``run``, which began at ``start``."""
        open_sites = [site for site in run.sites if _needs_analysis(site)]
        if not open_sites:
            return Description()
        plates = frozenset(plate for site in open_sites for plate in vectorised(site.plates))
        key = (run.operations, plates, tuple((site.kind, site.varies) for site in run.sites))
        known = self._known.pop(key, None)
        if known is None or not known.fits(call):
            check_same_data(run, call)
            known = Description()
        wanted = {(site.in_guide, site.name) for site in open_sites}
        if not wanted <= known.parents.keys():
            with sandbox(call, start), Minibatch(minibatch):
                # Sites that only some particles have show on those particles' paths.
                for _ in range(_MAX_PATHS):
                    known = _merged(known, _recorded(run.setup, call))
                    if wanted <= known.parents.keys():
                        break
        self._known[key] = known
        if len(self._known) > _CAPACITY:
            del self._known[next(iter(self._known))]
        return known


def analyse(setup: RunSetup, call: Call) -> Description:
    """The description of one plain run, which leaves no trace."""
    with sandbox(call), Minibatch():
        return _recorded(setup, call)


def _recorded(setup: RunSetup, call: Call) -> Description:
    recorder = Recorder(call)
    with recorder.watching():
        sites = setup.run_until_known(call).sites
    return described(sites, recorder, call)


def described(sites: list[Site], recorder: Recorder, call: Call) -> Description:
    """The description of the run that gave these sites."""
    description, tape = recorder.describe(sites), recorder.tape
    for site in sites:
        is_factor = site.is_data and site.kind is Kind.FACTOR
        if is_factor and RANDOM_INDEX in recorder.tags(site.log_prob):
            raise different_data(f"site '{site.name}'")
    mixed = dict(_mixed(sites, description, tape, recorder.read_as_numbers))
    local = [s.name for s in _candidates(sites)]
    indices = indices_in(call) if any(map(tape.picks_by_label, local)) else None
    return replace(description, mixed=mixed, indices=indices)


def may_have_locals(sites: list[Site]) -> bool:
    """Whether any latent's role or gradient depends on the path that the model takes."""
    return bool(_candidates(sites)) or any(site.score_function is not None for site in sites)


def _needs_analysis(site: Site) -> bool:
    if site.kind is Kind.LATENT:
        return bool(site.plates) or site.score_function is not None
    return site.varies or (site.kind is Kind.FACTOR and site.is_data)


def _candidates(sites: list[Site]) -> list[Site]:
    """The model's latents that share a plate with an observed site or a factor."""
    plated = [site for site in sites if site.plates and not site.in_guide]
    observed = {p for s in plated if s.kind in (Kind.OBSERVED, Kind.FACTOR) for p in s.plates}
    return [s for s in plated if s.kind is Kind.LATENT and not observed.isdisjoint(s.plates)]


def _mixed(
    sites: list[Site], description: Description, tape: Tape, read_as_numbers: set[str]
) -> Iterable[tuple[str, str]]:
    """Latents that are read across the cells of a plate, as a random walk's steps are.

    Such a model overstates its independence. The ELBO does not mind, but the latent is not local.
    """
    plates = {site.name: site.plates for site in sites if site.kind is Kind.LATENT}
    readers: dict[str, list[Site]] = {}
    for site in sites:
        for parent in description.of(site):
            readers.setdefault(parent, []).append(site)
            for mine, theirs in product(site.plates, plates.get(parent, ())):
                if mine.name == theirs.name and mine.iteration != theirs.iteration:
                    yield parent, mine.name
    # An encoder's code belongs to its point, even if a batch norm blurs that a little.
    encoded = {p for name, read in description.amortised.items() if read for p in plates[name]}
    for latent in _candidates(sites):
        for plate in vectorised(latent.plates):
            found = [
                s for s in readers.get(latent.name, ()) if plate in s.plates and not s.in_guide
            ]
            if plate.size == 1 or plate.dim is None:
                continue
            if (
                latent.name in read_as_numbers and plate not in encoded
            ):  # nothing shows where those go
                yield latent.name, plate.name
            elif found:
                targets = [site.log_prob for site in found if site.log_prob is not None]
                owners = tape.owners(
                    latent.name, plate.dim - latent.event_dims, targets, plate in encoded
                )
                for site, owner in zip(found, owners, strict=True):
                    dim = site.plates[site.plates.index(plate)].dim or 0
                    cell = torch.arange(plate.size, device="cpu").reshape(-1, *[1] * (-1 - dim))
                    if ((owner != cell) & (owner != NONE)).any():
                        yield latent.name, plate.name


def _merged(old: Description, new: Description) -> Description:
    parents = {key: found | old.parents.get(key, found) for key, found in new.parents.items()}
    return replace(
        new,
        parents={**old.parents, **parents},
        mixed={**old.mixed, **new.mixed},
        amortised={**old.amortised, **new.amortised},
    )
